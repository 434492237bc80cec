"""The Python client and the wire format."""

from typing import TYPE_CHECKING, Any

from kernelmill.errors import (
    AccessError,
    BusyError,
    DeadlineError,
    KernelmillError,
    RequestError,
    ServiceError,
    TransportError,
    UnavailableError,
)

if TYPE_CHECKING:
    from kernelmill.client import Client, Execution, KeptTensor, Kernel, Mill, Model, TensorType

__all__ = [
    "AccessError",
    "BusyError",
    "Client",
    "DeadlineError",
    "Execution",
    "KeptTensor",
    "Kernel",
    "KernelmillError",
    "Mill",
    "Model",
    "RequestError",
    "ServiceError",
    "TensorType",
    "TransportError",
    "UnavailableError",
]


def __getattr__(name: str) -> Any:
    """The client loads on first use: the service shares this package, and needs no httpx."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kernelmill import client

    return getattr(client, name)
