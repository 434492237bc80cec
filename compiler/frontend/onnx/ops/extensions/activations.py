"""Activations that are fused with a bias."""

from compiler.frontend.onnx.ops.common import add, mul, with_bias
from compiler.frontend.onnx.ops.moving import onnx_split
from compiler.frontend.onnx.ops.table import extension_op
from compiler.frontend.tracing import op
from compiler.ir.value import Value


@extension_op("Gelu", "BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Value:
    return op("Gelu", with_bias(x, bias))


@extension_op("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return op("Gelu", with_bias(x, bias), approximate=True)


@extension_op("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return mul(x, op("Sigmoid", x if alpha == 1 else mul(x, alpha)))


@extension_op("BiasSplitGelu")
def split_gelu(x: Value, bias: Value) -> Value:
    values, gates = onnx_split(add(x, bias), axis=-1, outputs=2)
    return mul(values, gelu(gates))


@extension_op("BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return add(add(x, bias), skip)
