"""A model that a service stores, or that an engine holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelmill import wire
from kernelmill.arrays import Number, as_operand, cuda_device_of
from kernelmill.bodies import Json, TensorType
from kernelmill.tensors import Keep, KeptTensor


class Model:
    """One version of a model. Call it with its inputs by position, or as a dict by name.

    In the shapes of `inputs` and `outputs`, a size that varies is a name or None.
    """

    def __init__(
        self,
        description: Json,
        run: Callable[..., Sequence[Any]],
        delete: Callable[[str], None],
    ) -> None:
        self.name: str = description["name"]
        self.version: int = description["version"]
        self.inputs = _types(description["inputs"])
        self.outputs = _types(description["outputs"])
        self.precision: str = description.get("precision", "highest")
        # `batching` is what the upload asked for. `batched` is what a service does, if it knows.
        self.batching: bool | None = description.get("batching")
        self.batched: bool | None = description.get("batched")
        self.unbatched_reason: str | None = description.get("unbatched_reason")
        self._run = run
        self._delete = delete

    def __repr__(self) -> str:
        return f"Model({self.reference!r})"

    @property
    def reference(self) -> str:
        """The name by which a request asks for this version."""
        return f"{self.name}:{self.version}"

    def __call__(
        self,
        *inputs: object,
        device: str = "auto",
        keep: Keep = False,
        precision: str | None = None,
        seed: int | None = None,
    ) -> Any:
        """The output, or a tuple of several. A `precision` takes the place of the model's own.

        With a `seed`, the model's random ops draw the same numbers in each call.
        """
        is_by_name = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        arranged = self.arrange(inputs[0] if is_by_name else inputs)
        outputs = self._run(
            self, arranged, device=device, keep=keep, precision=precision, seed=seed
        )
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def delete(self) -> None:
        """Remove this version."""
        self._delete(self.reference)

    def arrange(self, inputs: Any) -> dict[str, Any]:
        """The inputs by name, in the model's order. Numbers and lists take the declared dtypes."""
        by_name = (
            inputs if isinstance(inputs, Mapping) else dict(zip(self.inputs, inputs, strict=False))
        )
        if len(inputs) != len(self.inputs) or by_name.keys() != self.inputs.keys():
            given = list(inputs) if isinstance(inputs, Mapping) else len(inputs)
            raise TypeError(f"{self!r} takes the inputs {list(self.inputs)}, but was given {given}")
        return {name: _typed(name, by_name[name], spec.dtype) for name, spec in self.inputs.items()}


def _types(specs: list[Json]) -> dict[str, TensorType]:
    return {spec["name"]: TensorType(spec["dtype"], tuple(spec["shape"])) for spec in specs}


def _typed(name: str, value: object, dtype: str) -> Any:
    """A number or a list as an array of the dtype. An array keeps its own, to lose no digits."""
    if isinstance(value, KeptTensor) or cuda_device_of(value):
        return value
    if isinstance(value, np.generic) or not isinstance(value, Number | list | tuple):
        return as_operand(value)
    target = wire.numpy_dtype(dtype)
    try:
        # As Python's own numbers, large integers stay exact beside small or negative ones.
        given = np.array(value, object if target.kind in "biu" else None)
        if target.kind in "biu":
            fits = bool(((array := given.astype(target)) == given).all())
        elif fits := given.dtype.kind in ("biufc" if target.kind == "c" else "biuf"):
            with np.errstate(over="ignore"):
                array = given.astype(target)
            fits = bool((np.isfinite(array) == np.isfinite(given)).all())
    except (OverflowError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"input {name!r} is not an array of numbers that {dtype} can hold")
    return array
