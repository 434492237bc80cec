"""From the bytes of a request's body to its fields, arrays and files."""
