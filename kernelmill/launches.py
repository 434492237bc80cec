"""How a compile answer says to launch its kernels: for the service, its spec and the client."""

from typing import Literal

from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

Dimensions = list[int]  # x, y and z.


class BufferArgument(TypedDict):
    """The device address of a buffer."""

    kind: Literal["input", "output", "scratch"]
    index: int


class ScalarArgument(TypedDict):
    """An integer, passed by value."""

    kind: Literal["scalar"]
    dtype: str
    value: int


class Launch(TypedDict):
    """The arguments of one call to cuLaunchKernel."""

    entry: str
    grid: Dimensions
    block: Dimensions
    shared_bytes: int
    args: list[BufferArgument | ScalarArgument]


class LaunchStep(Launch):
    """One launch, among other steps."""

    kind: Literal["launch"]


class RepeatStep(TypedDict):
    """Make `steps` this many times."""

    kind: Literal["repeat"]
    times: int
    steps: list["Step"]


class WhileStep(TypedDict):
    """Make `steps` for as long as the first byte of `flag` is not 0. Read it before each trip."""

    kind: Literal["while"]
    flag: BufferArgument
    steps: list["Step"]


class IfStep(TypedDict):
    """Make `steps` if the first byte of `flag` is not 0, and else `otherwise`."""

    kind: Literal["if"]
    flag: BufferArgument
    steps: list["Step"]
    otherwise: list["Step"]


Step = LaunchStep | RepeatStep | WhileStep | IfStep


class Fault(TypedDict):
    """What is wrong if the status word holds `word`. Only an expression has lines."""

    word: int
    detail: str
    line: int | None
    column: int | None


class Abi(TypedDict):
    """Pass the inputs, the outputs and a uint64 n; the grid is ceil(n / elements_per_block)."""

    entry: str
    block: Dimensions
    elements_per_block: int
