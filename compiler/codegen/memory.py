"""Loads and stores. An element is a tuple of parts: one, or two for a complex number."""

from collections.abc import Iterable, Sequence

from compiler.codegen.emitter import Emitter
from compiler.codegen.function import UNIFORM, Lanes, llvm_type
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT64, DType
from compiler.ir.machine import convert
from compiler.ir.value import Value

Parts = Sequence[Value]


def address(out: Emitter, pointer: Pointer, index: Value, skip: int = 0) -> str:
    """The register with the address of element `index + skip`."""
    element = f"[{pointer.dtype.itemsize} x i8]"
    key = (pointer, index)
    if key not in out.bound:
        wide = convert(index, INT64)
        with out.hoisted(out.depth_of(wide)):
            step = f"getelementptr {element}, ptr {pointer.space} {pointer.name}, {out.typed(wide)}"
            out.bind(key, [out.assign(step)], 1)
    (start,) = out.bound[key].names
    if skip:
        start = out.assign(f"getelementptr {element}, ptr {pointer.space} {start}, i64 {skip}")
    return start


def shuffle(
    out: Emitter, dtype: DType, width: int, names: Sequence[str], picks: Iterable[int]
) -> str:
    """Lanes of one or two registers, by number."""
    vector, picks = llvm_type(dtype, width), list(picks)
    if len(picks) == 1:
        return out.assign(f"extractelement {vector} {names[0]}, i32 {picks[0]}")
    second = names[1] if len(names) > 1 else "poison"
    mask = ", ".join(f"i32 {pick}" for pick in picks)
    return out.assign(
        f"shufflevector {vector} {names[0]}, {vector} {second}, <{len(picks)} x i32> <{mask}>"
    )


def read(
    out: Emitter, pointer: Pointer, index: Value, lanes: Lanes = UNIFORM, mask: Value | None = None
) -> Parts:
    """Adjacent elements from `index` on. Lanes outside the host's `mask` hold anything."""
    keys = [(pointer, index, lanes, mask, part) for part in range(pointer.parts)]
    operands = [index] if mask is None else [index, mask]
    with out.hoisted(out.depth_of(*operands) if pointer.constant else out.depth):
        if pointer.constant and keys[0] in out.bound:
            names = [list(out.bound[key].names) for key in keys]
        else:
            names = _load(out, pointer, index, lanes, mask)
            for key, part_names in zip(keys, names, strict=True) if pointer.constant else ():
                out.bind(key, part_names, lanes.width)
        return [out.register(pointer.part, part_names, lanes.width) for part_names in names]


def _load(
    out: Emitter, pointer: Pointer, index: Value, lanes: Lanes, mask: Value | None
) -> list[list[str]]:
    part, parts = pointer.part, pointer.parts
    run = _run(lanes)
    vector, align = llvm_type(part, run * parts), pointer.alignment(run)
    names: list[list[str]] = [[] for _ in range(parts)]
    for copy in range(lanes.total // run):
        if mask is not None:
            loaded = out.masked_load(pointer, index, lanes, mask, copy)
        else:
            start = address(out, pointer, index, copy * run)
            load = f"load {vector}, ptr {pointer.space} {start}, align {align}"
            loaded = out.assign(load + ", !invariant.load !{}" * pointer.constant)
        if run * parts == lanes.width:
            names[0].append(loaded)
            continue
        for first in range(0, run * parts, lanes.width * parts):
            for offset in range(parts):
                picks = range(first + offset, first + lanes.width * parts, parts)
                names[offset].append(shuffle(out, part, run * parts, [loaded], picks))
    return names


def write(
    out: Emitter,
    pointer: Pointer,
    index: Value,
    values: Parts,
    lanes: Lanes = UNIFORM,
    mask: Value | None = None,
    streaming: bool = False,
) -> None:
    """Store adjacent elements. `streaming` bypasses the cache, and needs aligned registers."""
    part, run = pointer.part, _run(lanes)
    vector = llvm_type(part, run * len(values))
    copies = list(zip(*(out.names(value, lanes) for value in values), strict=True))
    for copy in range(lanes.total // run):
        if lanes.width == 1:
            packed = _pack(out, part, [name for names in copies for name in names])
        elif len(values) == 2:
            picks = (lane + run * side for lane in range(run) for side in (0, 1))
            packed = shuffle(out, part, run, copies[copy], picks)
        else:
            (packed,) = copies[copy]
        if mask is not None:
            out.masked_store(pointer, index, packed, lanes, mask, copy)
            continue
        start = address(out, pointer, index, copy * run)
        if streaming:
            out.stream(
                pointer, f"store {vector} {packed}, ptr {start}", run * pointer.dtype.itemsize
            )
        else:
            align = pointer.alignment(run)
            out.do(f"store {vector} {packed}, ptr {pointer.space} {start}, align {align}")


def _run(lanes: Lanes) -> int:
    """The elements in one access: a host register, or all of a GPU thread's scalars."""
    return lanes.width if lanes.width > 1 else lanes.copies


def _pack(out: Emitter, dtype: DType, names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    vector, packed = llvm_type(dtype, len(names)), "poison"
    for lane, name in enumerate(names):
        packed = out.assign(
            f"insertelement {vector} {packed}, {llvm_type(dtype)} {name}, i32 {lane}"
        )
    return packed
