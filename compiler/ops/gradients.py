"""Gradients from a function's output y. As in TensorFlow, those of the roots conjugate y."""

from compiler.dtypes import COMPLEX, FLOAT
from compiler.ir.machine import eq, select
from compiler.ir.value import Value
from compiler.ops.complex import conj
from compiler.ops.table import op


def _conjugate(y: Value) -> Value:
    return conj(y) if y.dtype in COMPLEX else y


@op("SqrtGrad", FLOAT | COMPLEX, max_ulps=None)
def sqrt_grad(y: Value, dy: Value) -> Value:
    """dy / (2 * y), where y is sqrt(x); 0 where dy is 0."""
    return select(eq(dy, 0), 0, dy * 0.5 / _conjugate(y))


@op("RsqrtGrad", FLOAT | COMPLEX, max_ulps=None)
def rsqrt_grad(y: Value, dy: Value) -> Value:
    """-dy * y^3 / 2, where y is rsqrt(x); 0 where dy is 0."""
    y = _conjugate(y)
    return select(eq(dy, 0), 0, (dy * y) * (y * y) * -0.5)


@op("TanhGrad", FLOAT | COMPLEX, max_ulps=None)
def tanh_grad(y: Value, dy: Value) -> Value:
    """dy * (1 - y^2), where y is tanh(x)."""
    return dy * (1 - y * y)


@op("SigmoidGrad", FLOAT | COMPLEX, max_ulps=None)
def sigmoid_grad(y: Value, dy: Value) -> Value:
    """dy * y * (1 - y), where y is sigmoid(x)."""
    return dy * y * (1 - y)
