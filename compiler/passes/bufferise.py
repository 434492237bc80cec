"""Giving each stored value a buffer. A scratch buffer is reused once its last reader has run."""

from collections.abc import Sequence

from compiler.ir.loops import Access, Fusion, Nest, Store
from compiler.ir.value import Value
from compiler.passes import views
from compiler.passes.nest import Sketch
from compiler.plan import Buffer


def bufferise(
    sketches: Sequence[Sketch], outputs: Sequence[Value], all_inputs: Sequence[Value] = ()
) -> tuple[list[Fusion], tuple[int, ...]]:
    """The fusions and the scratch sizes. Each takes `all_inputs`, even those it does not read."""
    last_read = {value: step for step, sketch in enumerate(sketches) for value in sketch.reads}
    homes: dict[Value, list[Buffer]] = {}
    for position, value in enumerate(outputs):
        homes.setdefault(value, []).append(Buffer("output", position))
    scratch: list[int] = []
    busy_until: list[int] = []
    fusions = []
    for step, sketch in enumerate(sketches):
        for root, _ in sketch.roots:
            if root not in homes:
                size = root.size * root.dtype.itemsize
                free = [index for index, until in enumerate(busy_until) if until < step]
                index = min(free, key=lambda i: abs(scratch[i] - size), default=len(scratch))
                if index == len(scratch):
                    scratch.append(0)
                    busy_until.append(0)
                scratch[index], busy_until[index] = max(scratch[index], size), last_read[root]
                homes[root] = [Buffer("scratch", index)]
        fusions.append(_fusion(sketch, homes, all_inputs))
    return fusions, tuple(scratch)


def _fusion(sketch: Sketch, homes: dict[Value, list[Buffer]], inputs: Sequence[Value]) -> Fusion:
    sources = {
        value: Buffer("input", value.attr) if value.op == "input" else homes[value][0]
        for value in (*inputs, *sketch.reads)
    }
    read = sorted(sources, key=sources.__getitem__)
    loops = sketch.loops()
    counts: list[int] = []
    bodies = sketch.bodies(loops, {value: slot for slot, value in enumerate(read)}, counts)
    written = sorted(
        (buffer, view, body)
        for (root, view), body in zip(sketch.roots, bodies, strict=True)
        for buffer in homes[root]
    )
    frame = sketch.frame
    nest = Nest(
        kind=frame.kind,
        reduced=views.covered(frame.reduced, loops) if frame.reduced else (False,) * len(loops),
        buffers=(*(value.dtype for value in read), *(body.dtype for _, _, body in written)),
        stores=tuple(
            Store(Access(slot, views.covered(view, loops)), (body,))
            for slot, (_, view, body) in enumerate(written, len(read))
        ),
    )
    return Fusion(
        nest=nest,
        extents=tuple(high // low for low, high in loops),
        buffers=(*(sources[value] for value in read), *(buffer for buffer, _, _ in written)),
        counts=tuple(counts),
        splits=frame.splits,
        geometry=sketch.geometry(),
    )
