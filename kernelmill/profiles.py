"""Where a call's time went: each kernel's share, and the lines or the nodes that it came from."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

_MOST_PRINTED_NODES = 4


class Source(NamedTuple):
    """A line and a column of an expression, a file and a line under `jit`, or a model's node."""

    line: int | None = None
    column: int | None = None
    node: str | None = None
    file: str | None = None


class KernelTime(NamedTuple):
    entry: str
    calls: int
    ms: float  # The time of all its calls together.
    sources: tuple[Source, ...]


class Profile(list[KernelTime]):
    """The kernels that ran, the slowest first. It prints as a table."""

    @property
    def ms(self) -> float:
        return sum(kernel.ms for kernel in self)

    def add(self, kernels: Iterable[KernelTime]) -> None:
        """Add kernels. One that is here already gains their calls, time and sources."""
        found = {kernel.entry: kernel for kernel in self}
        for entry, calls, ms, sources in kernels:
            earlier = found.get(entry, KernelTime(entry, 0, 0.0, ()))
            sources = tuple(dict.fromkeys((*earlier.sources, *sources)))
            found[entry] = KernelTime(entry, earlier.calls + calls, earlier.ms + ms, sources)
        self[:] = sorted(found.values(), key=lambda kernel: -kernel.ms)

    def as_json(self) -> list[dict[str, Any]]:
        def given(source: Source) -> dict[str, Any]:
            return {name: x for name, x in source._asdict().items() if x is not None}

        return [
            x._asdict() | {"ms": round(x.ms, 6), "sources": list(map(given, x.sources))}
            for x in self
        ]

    @classmethod
    def of(cls, kernels: Iterable[dict[str, Any]]) -> "Profile":
        """The profile that an answer's `profile` field describes."""
        return cls(
            KernelTime(x["entry"], x["calls"], x["ms"], tuple(Source(**y) for y in x["sources"]))
            for x in kernels
        )

    def __str__(self) -> str:
        total, width = self.ms or 1.0, max(map(len, ["kernel", *(x.entry for x in self)]))
        rows = [
            f"{x.ms:10.3f} {x.ms / total:6.1%} {x.calls:6}  {x.entry:{width}}  {_in_words(x)}"
            for x in self
        ]
        head = f"{'ms':>10} {'share':>6} {'calls':>6}  {'kernel':{width}}  sources"
        return "\n".join(row.rstrip() for row in (head, *rows))


def _in_words(kernel: KernelTime) -> str:
    lines: dict[str | None, set[int]] = {}
    for source in kernel.sources:
        if source.line is not None:
            lines.setdefault(source.file, set()).add(source.line)
    parts = [
        f"{f'{file}, ' if file else ''}line{'s' * (len(numbers) > 1)} "
        + ", ".join(map(str, sorted(numbers)))
        for file, numbers in lines.items()
    ]
    nodes = [source.node for source in kernel.sources if source.node]
    more = len(nodes) - _MOST_PRINTED_NODES
    return "; ".join([*parts, *nodes[:_MOST_PRINTED_NODES], *[f"and {more} more"] * (more > 0)])


_current = ContextVar[Profile | None]("profile", default=None)
# The profile of the innermost `with profile()` of this thread or task, if there is one.
current_profile: Callable[[], Profile | None] = _current.get


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Profile every call that this thread makes in the block, through any client or engine."""
    outer, own = current_profile(), Profile()
    try:
        with collecting_in(own):
            yield own
    finally:
        if outer is not None:
            outer.add(own)


@contextlib.contextmanager
def collecting_in(profile: Profile | None) -> Iterator[None]:
    """The block's calls go to this profile alone, or with None are not profiled."""
    token = _current.set(profile)
    try:
        yield
    finally:
        _current.reset(token)
