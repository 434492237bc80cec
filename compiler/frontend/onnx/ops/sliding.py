"""The attributes that convolutions and pools share, read as a slide along each spatial axis."""

from collections.abc import Sequence

from compiler.errors import ProgramError
from compiler.frontend.onnx.ops.common import one_of, pairs_of
from compiler.ir.sizes import ceil_div, largest
from compiler.ir.windows import Slide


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
    one_of(auto_pad or "NOTSET", "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad.startswith("SAME"):
        lasts = [(ceil_div(x.size, x.stride) - 1) * x.stride for x in slides]
        totals = [largest(0, at + x.reach - x.size) for at, x in zip(lasts, slides, strict=True)]
        pairs = [halves(total, auto_pad) for total in totals]
    else:
        pairs = pairs_of(pads) if pads and auto_pad != "VALID" else [(0, 0)] * len(sizes)
    return [x._replace(before=a, after=b) for x, (a, b) in zip(slides, pairs, strict=True)]


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """The odd one goes at the end only for SAME_UPPER."""
    lesser, greater = total // 2, total - total // 2
    return (lesser, greater) if auto_pad == "SAME_UPPER" else (greater, lesser)


def our_attributes(slides: Sequence[Slide]) -> dict[str, object]:
    return {
        "strides": [x.stride for x in slides],
        "padding": "EXPLICIT",
        "explicit_paddings": [(x.before, x.after) for x in slides],
        "data_format": "NCHW",
    }
