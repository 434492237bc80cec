from tests.both_devices import devices

__all__ = ["devices"]
