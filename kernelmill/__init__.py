"""The Python client and the wire format."""

import importlib
from typing import TYPE_CHECKING, Any

from kernelmill.errors import (
    AccessError,
    BusyError,
    DeadlineError,
    JitError,
    KernelmillError,
    RequestError,
    ServiceError,
    TransportError,
    UnavailableError,
)
from kernelmill.profiles import Profile, profile

if TYPE_CHECKING:
    from kernelmill.client import Client, Execution, KeptTensor, Kernel, Mill, Model, TensorType
    from kernelmill.jit.tracing.libraries import (
        ops as ops,  # Not in __all__: it loads the front end.
    )

__all__ = [
    "AccessError",
    "BusyError",
    "Client",
    "DeadlineError",
    "Execution",
    "JitError",
    "KeptTensor",
    "Kernel",
    "KernelmillError",
    "Mill",
    "Model",
    "Profile",
    "RequestError",
    "ServiceError",
    "TensorType",
    "TransportError",
    "UnavailableError",
    "profile",
]


def __getattr__(name: str) -> Any:
    """The client loads on first use: the service shares this package, and needs no httpx."""
    if name not in (*__all__, "ops"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "jit.tracing.libraries" if name == "ops" else "client"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
