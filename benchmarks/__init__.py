"""The benchmarks. `__main__.py` lists each one's module, which `python -m` can run alone."""

import os
import tempfile

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports its use by default.

# A first call is timed with nothing on disk, and the user's own cache is left alone.
_cache = tempfile.TemporaryDirectory(prefix="kernelmill-benchmark-")
os.environ.setdefault("KERNELMILL_CACHE_DIR", _cache.name)
