"""From results to the bytes of an answer."""
