"""Building one loop nest: everything that its results need is pulled in, as far as it fits."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from compiler.dtypes import HALF, DType
from compiler.errors import LimitError
from compiler.ir.loops import POOLS, Access, Kind, Part, Product, Windows
from compiler.ir.value import Value, node
from compiler.passes import views
from compiler.passes.views import MisfitError, View

# These read their operands from memory, many times or out of order.
READ_BUFFERS = ("dot", *POOLS)
LOOPING = ("reduce", "partial", *READ_BUFFERS)

Visit = tuple[Value, View]

# A value is computed once for each view of it, and reshapes can multiply those exponentially.
MOST_VISITS = 30_000


def too_many_visits() -> LimitError:
    return LimitError("the program reads its values through too many broadcasts: send it in parts")


class Frame(NamedTuple):
    """What a nest iterates over. Reductions can share a frame; other anchors have their own."""

    size: int
    reduced: View = ()
    kept: View = ()
    anchor: Value | None = None
    splits: int = 1

    @classmethod
    def of(cls, anchor: Value) -> "Frame":
        if anchor.op in READ_BUFFERS:
            return cls(anchor.size, anchor=anchor)
        terms = anchor.args[0]
        flags = [axis in anchor.attr.axes for axis in range(len(terms.shape))]
        reduced = views.along(terms.shape, flags)
        kept = views.along(terms.shape, [not flag for flag in flags])
        return cls(
            terms.size, reduced, kept, None, anchor.attr.splits if anchor.op == "partial" else 1
        )

    @property
    def kind(self) -> Kind:
        if self.reduced or self.anchor is None:
            return "reduce" if self.reduced else "map"
        return "dot" if self.anchor.op == "dot" else "pool"

    def view_of(self, root: Value) -> View:
        is_whole = root.size == self.size and root.op != "partial"
        return views.whole(self.size) if is_whole else self.kept

    def holds(self, anchor: Value, view: View) -> bool:
        return Frame.of(anchor) == self and view == self.view_of(anchor)


class UnfusableError(Exception):
    """The nest can be built only if these values are stored by launches of their own."""

    def __init__(self, values: list[Value]) -> None:
        self.values = values


def source_of(operand: Value) -> Value:
    """What a dot or a pool reads from memory: it can reshape, and widen halves, as it loads."""
    while operand.op == "reshape" or (operand.op == "cast" and _widens_half(operand)):
        operand = operand.args[0]
    return operand


def _widens_half(cast: Value) -> bool:
    return cast.args[0].dtype in HALF and cast.dtype is cast.args[0].dtype.carrier


def frame_for(root: Value, stored: Container[Value]) -> Frame:
    """The frame that fuses most into `root`: a product's, else a reduction's, else none."""
    if root.op in LOOPING:
        return Frame.of(root)
    plain = Frame(root.size)
    candidates = [
        frame
        for value, view in Sketch([root], plain, stored).leaves
        if value.op in LOOPING and value not in stored
        if _fits(frame := Frame.of(value), value, view, root)
    ]
    return max(candidates, key=lambda f: (f.kind == "dot", f.size == root.size), default=plain)


def _fits(frame: Frame, anchor: Value, view: View, root: Value) -> bool:
    follows_it = anchor.size == root.size and view == views.whole(root.size)
    return follows_it or (frame.kind == "reduce" and frame.size == root.size and view == frame.kept)


class Sketch:
    """The values that a nest computes and the leaves that it loads, each under its view."""

    def __init__(self, roots: Sequence[Value], frame: Frame, stored: Container[Value]) -> None:
        self.frame = frame
        self.roots = [(root, frame.view_of(root)) for root in roots]
        self.operands: dict[Visit, list[Visit]] = {}
        self.leaves: list[Visit] = []
        self.order: list[Visit] = []
        seen: set[Visit] = set()
        stack = [(visit, False) for visit in reversed(self.roots)]
        while stack:
            visit, ready = stack.pop()
            value, view = visit
            if ready:
                self.order.append(visit)
            elif visit not in seen:
                seen.add(visit)
                if len(seen) > MOST_VISITS:
                    raise too_many_visits()
                in_memory = value.op == "input" or (value in stored and visit not in self.roots)
                if in_memory or (value.op in LOOPING and not frame.holds(value, view)):
                    self.leaves.append(visit)
                    continue
                stack.append((visit, True))
                self.operands[visit] = list(self._operands(value, view))
                stack += [(operand, False) for operand in reversed(self.operands[visit])]

    @property
    def anchors(self) -> list[Value]:
        return [value for value, _ in self.order if value.op in LOOPING]

    @property
    def reads(self) -> list[Value]:
        anchor = self.frame.anchor
        whole_buffers = anchor.args if anchor is not None and anchor.op in READ_BUFFERS else ()
        return [*(value for value, _ in self.leaves), *map(source_of, whole_buffers)]

    def _operands(self, value: Value, view: View) -> Iterator[Visit]:
        if value.op == "broadcast":
            try:
                kept = views.of_broadcast(value.args[0].shape, value.shape)
                yield value.args[0], views.compose(view, kept)
            except MisfitError:
                raise UnfusableError([value]) from None
        elif value.op in ("reduce", "partial"):
            yield from ((arg, views.whole(self.frame.size)) for arg in value.args)
        elif value.op not in READ_BUFFERS:
            yield from ((arg, view) for arg in value.args)

    def loops(self) -> View:
        frame, anchor = self.frame, self.frame.anchor
        needed = [frame.reduced, *(view for _, view in self.leaves)]
        if anchor is not None and anchor.op == "dot":
            rows, columns = anchor.shape[-2:]
            needed += [((columns, rows * columns),), *(_batches(x, anchor) for x in anchor.args)]
        try:
            loops = views.loops_for(frame.size, needed)
        except MisfitError:
            # Dense buffers fit any loops, so storing what is broadcast always ends the conflict.
            spread = [value for value, _ in self.order if value.op == "broadcast"]
            raise UnfusableError([x for x in spread if x.args[0].size > 1]) from None
        if anchor is not None and anchor.op in READ_BUFFERS:
            innermost = anchor.shape[-1] if anchor.op == "dot" else frame.size
            if loops[-1][1] != innermost:
                raise UnfusableError([anchor])
        return loops

    def bodies(self, loops: View, slots: dict[Value, int], counts: list[int]) -> list[Value]:
        """The roots as shapeless values. Appends each run-time count that they use to `counts`."""

        def load(value: Value, view: View) -> Value:
            access = Access(slots[value], views.covered(view, loops))
            return node("load", value.dtype, (), Part(access))

        def load_as(dtype: DType, operand: Value, view: View) -> Value:
            loaded = load(source_of(operand), view)
            return loaded if loaded.dtype is dtype else node("cast", dtype, (loaded,))

        built = {visit: load(*visit) for visit in self.leaves}
        for visit in self.order:
            value = visit[0]
            args = tuple(built[operand] for operand in self.operands[visit])
            match value.op:
                case "broadcast" | "reshape":
                    built[visit] = args[0]
                case "count":
                    counts += [] if value.attr in counts else [value.attr]
                    built[visit] = node("count", value.dtype, (), counts.index(value.attr))
                case "reduce" | "partial":
                    built[visit] = node("reduce", value.dtype, args, Part(value.attr.combiner))
                case op if op in READ_BUFFERS:
                    args = tuple(
                        load_as(x.dtype, x, _batches(x, value) if op == "dot" else loops)
                        for x in value.args
                    )
                    built[visit] = node(op, value.dtype, args, Part(None))
                case op:
                    built[visit] = node(op, value.dtype, args, value.attr)
        return [built[root] for root in self.roots]

    def geometry(self) -> Product | Windows | None:
        anchor = self.frame.anchor
        if anchor is None:
            return None
        if anchor.op == "dot":
            depth = anchor.args[0].shape[-2 if anchor.attr.a else -1]
            return Product(anchor.shape[-2], depth, anchor.attr)
        shape = anchor.shape
        images, channels = (
            (shape[0], shape[3]) if anchor.attr.channels_last else (shape[0] * shape[1], 1)
        )
        return Windows(anchor.attr, images, channels, anchor.op)


def _batches(operand: Value, product: Value) -> View:
    """From the index of a product's element to the number of the operand's matrix."""
    return views.of_broadcast((*operand.shape[:-2], 1, 1), product.shape)
