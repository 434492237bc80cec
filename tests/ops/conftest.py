from tests.both_devices import devices
from tests.gpu.engines import gpu_engine

__all__ = ["devices", "gpu_engine"]
