"""What the importer tells the planner about a quantised graph's scales and zero points.

Each layer has its own. As weights, they let equal layers share kernels, but planning sees no
weight's value. So the few facts that planning needs go into the program.
"""

import re
from collections.abc import Iterable

import numpy as np
import onnx

from compiler.frontend.model import Array

_TAKES_SCALES = re.compile(r"[qQ]uantizeLinear|^QLinear|^QGemm|Integer")
# With scales in this range, a sum of int32s times a ratio of three of them is finite in float32.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-30, 2.0**30


def scale_and_zero_names(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """The tensors that may be scales or zero points, with those that exporters copy them from."""
    names, sources = set[str](), dict[str, str]()
    for node in nodes:
        if _TAKES_SCALES.search(str(node.op_type)):
            names.update(node.input[node.op_type != "QLinearConcat" :])
        elif node.op_type in ("Identity", "Cast") and node.input and node.output:
            sources[node.output[0]] = node.input[0]
    return names | {sources[name] for name in names if name in sources}


def is_trivial_zero_point(array: Array) -> bool:
    """Whether a zero point is all 0, as it is or after a change between int8 and uint8."""
    if array.dtype.kind not in "iu" or array.ndim > 1 or array.size == 0:
        return False
    return bool((array == array.flat[0]).all()) and abs(int(array.flat[0])) in (0, 128)


def is_usual_scale(array: Array) -> bool:
    """Whether a scale is positive and moderate enough to be folded into other scales.

    A scale for each channel may be as small as 0, as nothing is divided by it.
    """
    if array.dtype != np.float32 or array.ndim > 1:
        return False
    least = _LEAST_SCALE if array.size == 1 else 0
    return bool(((array >= least) & (array <= _GREATEST_SCALE)).all())
