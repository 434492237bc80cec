"""Dtypes and shapes as people write them on a command line."""

import itertools
import re

from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, quoted
from kernelmill.bodies import TensorType
from service.errors import UsageError

_SHAPE = re.compile(r"[(\[]?\s*((?:[0-9]{1,30}(?:\s*[x\u00d7,]\s*[0-9]{1,30})*\s*,?)?)\s*[)\]]?")
_TYPE = re.compile(r"([A-Za-z][\w.]*)\s*(?::(.*)|([(\[].*))?")
_SIZE = re.compile(r"[0-9]{1,30}|[A-Za-z]\w*", re.ASCII)


def read_shape(text: str) -> tuple[int, ...]:
    if text.strip().lower() == "scalar":
        return ()
    found = _SHAPE.fullmatch(text.strip().lower())
    if not found or not text.strip():
        raise UsageError(f"{quoted(text)} is not a shape: write 1024x512, or scalar")
    return tuple(map(int, re.findall("[0-9]+", found[1])))


def read_type(text: str) -> TensorType:
    """DTYPE:SHAPE, or either alone."""
    found = _TYPE.fullmatch(text.strip())
    if not found or text.strip().lower() == "scalar":
        return TensorType(None, read_shape(text))
    shape = found[2] or found[3]
    return TensorType(found[1], None if shape is None else read_shape(shape))


def read_varying_type(text: str) -> TensorType:
    """As `read_type`, where a size may be a name."""

    dtype, colon, shape = text.partition(":")
    if colon:
        return TensorType(dtype.strip(), read_varying_shape(shape))
    try:
        return TensorType(parse_dtype(text).name)
    except ProgramError:
        if re.fullmatch(r"\s*[a-z]+\d*\s*", text) and not re.search(r"^\s*scalar|x\d", text):
            raise
        return TensorType(None, read_varying_shape(text))


def read_varying_shape(text: str) -> tuple[int | str, ...]:
    """Numbers and names, between commas or, where no x could belong to a name, between x's."""
    inside = text.strip().removeprefix("(").removeprefix("[").removesuffix(")").removesuffix("]")
    if inside.lower() == "scalar" or (text.strip() and not inside.strip()):
        return ()
    has_commas = "," in inside
    words = re.split("," if has_commas else r"[x\u00d7]|(?<=\d)X(?=\d)", inside.removesuffix(","))
    words = [word.strip() for word in words]
    pairs = [] if has_commas else itertools.pairwise(words)
    is_ambiguous = any(
        re.fullmatch(r"\D*[a-z]x[a-z]\w*", "x".join(x)) and len("".join(x)) > 2 for x in pairs
    )
    if is_ambiguous or not all(map(_SIZE.fullmatch, words)):
        raise UsageError(
            f"{quoted(text)} is not a shape, or is ambiguous: write Nx512 or scalar, or use commas "
            "between names, as in batch,max_length,384"
        )
    return tuple(int(word) if word.isdecimal() else word for word in words)


def read_declared(text: str) -> dict[str, object]:
    """A model's input, as NAME=DTYPE:SHAPE. If a size's name has an x, commas go between sizes."""
    found = re.fullmatch(r"(.+)=([\w.]+):([\w,?-]+)", text)
    if not found:
        raise UsageError(f"declare an input as in x=float32:Nx512 or s=int32:scalar, not {text!r}")
    name, dtype, shape = found.groups()
    sizes = [] if shape == "scalar" else shape.rstrip(",").split("," if "," in shape else "x")
    as_json = [None if x in ("?", "-1") else int(x) if x.isdecimal() else x for x in sizes]
    return {"name": name, "dtype": dtype, "shape": as_json}


def read_example(text: str) -> list[int] | dict[str, object]:
    """A shape, or NAME=SHAPE and NAME=SIZE with commas between. A shape of one axis ends in x."""
    if not re.fullmatch(r"\d+(x\d+)*x?|[^=,]+=\d+(x\d+)*x?(,[^=,]+=\d+(x\d+)*x?)*", text):
        raise UsageError(f"write example sizes as 1x128, x=1x128 or N=1,L=128, not {text!r}")

    def shape(sizes: str) -> list[int]:
        return list(map(int, sizes.rstrip("x").split("x")))

    if "=" not in text:
        return shape(text)
    pairs = (word.split("=") for word in text.split(","))
    return {name.strip(): shape(sizes) if "x" in sizes else int(sizes) for name, sizes in pairs}
