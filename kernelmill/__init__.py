"""The Python client and the wire format."""
