"""From `lhlo` to `scalar`, and working out scalar code at compile time."""
