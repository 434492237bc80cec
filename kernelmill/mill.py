"""The calls that a `Client` and an `Engine` both have, so that code can take either."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from kernelmill.bodies import Inputs, ProgramLike
from kernelmill.model_files import Examples
from kernelmill.models import Model
from kernelmill.program_files import DeclaredInputs, Weights
from kernelmill.tensors import Keep, KeptTensor


class Mill(Protocol):
    def run(
        self,
        op: str,
        /,
        *arrays: object,
        device: str = "auto",
        keep: Keep = False,
        precision: str | None = None,
        **attrs: object,
    ) -> Any:
        """One op's value on arrays, kept tensors and numbers, with its attributes as keywords."""

    def evaluate(
        self,
        expr: str,
        inputs: Mapping[str, object],
        device: str = "auto",
        keep: Keep = False,
        *,
        precision: str | None = None,
    ) -> Any:
        """An expression's value on named inputs: an array or a kept tensor, or a tuple of them."""

    def put(self, array: object, device: str = "auto") -> KeptTensor:
        """A copy of an array that stays on the device."""

    def load(
        self,
        program: object,
        *,
        name: str | None = None,
        weights: Weights | None = None,
        inputs: DeclaredInputs | None = None,
        precision: str | None = None,
        warm: Examples | None = None,
        batching: bool | None = None,
    ) -> Model:
        """A model from its files, as the next version of `name`: by default, the file's name."""

    def model(self, name: str) -> Model:
        """The version of a model that is now the latest, or "name:version"."""

    def export(self, program: ProgramLike, inputs: Inputs = (), **options: Any) -> bytes:
        """A C library's folder, as a zip."""

    def jit(
        self,
        function: Callable[..., Any] | None = None,
        *,
        device: str = "auto",
        keep: Keep = False,
        precision: str | None = None,
    ) -> Any:
        """A NumPy function as one program. Use it as `@mill.jit`, or with options."""


class Jitting:
    """The `jit` of a client and of an engine, which needs only their `evaluate`."""

    def jit(
        self: Any,
        function: Callable[..., Any] | None = None,
        *,
        device: str = "auto",
        keep: Keep = False,
        precision: str | None = None,
    ) -> Any:
        """A NumPy function as one program. Use it as `@mill.jit`, or with options."""
        from kernelmill.jit.function import Jitted  # It loads the compiler's front end.

        if function is None:
            return lambda later: Jitted(self, later, device, keep, precision)
        return Jitted(self, function, device, keep, precision)
