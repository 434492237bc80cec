"""The ids of kept tensors. An id says where its tensor is and what type it has.

So any service can plan a request and send it to the right process, and Redis holds nothing for it.
A *holder* is a worker or a service that keeps tensors. Its id starts the id of each of them.
"""

import math
import re
import secrets
from typing import Any, NamedTuple

import numpy as np

from compiler.dtypes import DTYPES
from compiler.errors import quoted
from compiler.request import Shape
from service.devices.base import DeviceKind
from service.errors import NotFoundError, UnavailableError
from service.numbers import NUMPY_DTYPES

_DTYPES = {dtype.name: NUMPY_DTYPES[dtype] for dtype in DTYPES}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ID = re.compile(
    rf"([sw][0-9a-f]{{12}})-[0-9a-f]{{40}}-(cpu|gpu)-({'|'.join(_DTYPES)})((?:-[0-9]{{1,19}}){{0,64}})"
)


def new_holder(*, is_worker: bool) -> str:
    """A new holder id. A worker keeps its id when its process is replaced."""
    return ("w" if is_worker else "s") + secrets.token_hex(6)


def is_worker(holder: str) -> bool:
    return holder.startswith("w")


def new_prefix(holder: str) -> str:
    """The start of the ids that one process gives out. A worker's next process has another."""
    return f"{holder}-{secrets.token_hex(4)}"


class TensorRef(NamedTuple):
    id: str
    holder: str
    device: DeviceKind
    dtype: np.dtype[Any]
    shape: Shape

    @classmethod
    def new(cls, prefix: str, device: str, dtype: np.dtype[Any], shape: Shape) -> "TensorRef":
        secret = secrets.token_hex(16)
        return cls.parse("-".join([prefix + secret, device, _NAMES[dtype], *map(str, shape)]))

    @classmethod
    def parse(cls, text: str) -> "TensorRef":
        if not (found := _ID.fullmatch(text)):
            raise NotFoundError(f"there is no tensor {quoted(text)}: that is not a tensor's id")
        holder, device, dtype, sizes = found.groups()
        shape = tuple(map(int, sizes.split("-")[1:]))
        return cls(text, holder, "gpu" if device == "gpu" else "cpu", _DTYPES[dtype], shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def missing(self, why: str) -> NotFoundError:
        return NotFoundError(f"the tensor {self.id} {why}")

    def orphaned(self) -> NotFoundError:
        """The error for a tensor whose process has ended."""
        advice = "upload or compute it again"
        return self.missing(f"was lost with the {self._keeper} that kept it; {advice}")

    def out_of_reach(self) -> UnavailableError:
        return UnavailableError(
            f"the {self._keeper} that keeps the tensor {self.id} is not answering; try again later"
        )

    @property
    def _keeper(self) -> str:
        return "worker" if is_worker(self.holder) else "service"
