"""The attributes that convolutions and pools share, read as a slide along each spatial axis."""

from collections.abc import Sequence

from compiler.errors import ProgramError, quoted
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.onnx.ops.common import before_and_after
from compiler.ir.hlo.windows import Slide, halved
from compiler.ir.value import Value


def window_of(weights: Value, kernel_shape: Sequence[int] | None) -> Sequence[int]:
    """A filter's spatial sizes, which a node may also state as an attribute."""
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise ProgramError(
            f"its kernel_shape {quoted(kernel_shape)} does not fit weights of {list(weights.shape)}"
        )
    return weights.shape[2:]


def slides_of(
    sizes: Sequence[int],
    window: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> list[Slide]:
    ones = [1] * len(sizes)
    steps = zip(sizes, window, strides or ones, dilations or ones, strict=True)
    slides = [Slide(*entries) for entries in steps]
    if not all(x.window > 0 and x.stride > 0 and x.dilation > 0 for x in slides):
        raise ProgramError("its kernel_shape, strides and dilations must be positive")
    choice(auto_pad or "NOTSET", "its auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad.startswith("SAME"):
        pairs = [halves(x.same_padding, auto_pad) for x in slides]
    else:
        pairs = before_and_after(pads) if pads and auto_pad != "VALID" else [(0, 0)] * len(sizes)
    return [x._replace(before=a, after=b) for x, (a, b) in zip(slides, pairs, strict=True)]


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Splits padding between the two ends. An odd element goes last only for SAME_UPPER."""
    lesser, greater = halved(total)
    return (lesser, greater) if auto_pad == "SAME_UPPER" else (greater, lesser)


def window_attributes(slides: Sequence[Slide]) -> dict[str, object]:
    """The attributes that give our own pools and convolutions these windows."""
    return {
        "strides": [x.stride for x in slides],
        "padding": "EXPLICIT",
        "explicit_paddings": [(x.before, x.after) for x in slides],
        "data_format": "NCHW",
    }
