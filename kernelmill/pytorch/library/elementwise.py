"""Elementwise ops. Their operands come converted to the dtype that PyTorch computes in."""

from kernelmill.pytorch.rules import DType, Tensor, helper, implements, np, same_as, tf

_AS_IN_NUMPY = """acos acosh asin asinh atan atanh bitwise_not ceil cos cosh exp exp2 expm1 floor
log log10 log1p log2 reciprocal sin sinh sqrt tan tanh trunc"""
_BINARY_AS_IN_NUMPY = """atan2 bitwise_and bitwise_or bitwise_xor fmax fmin hypot maximum minimum
nextafter"""

same_as({f"{x} prims.{x}": f"np.{x}" for x in _AS_IN_NUMPY.split()}, "x", "result")
same_as(
    {
        "digamma prims.digamma": "tf.Digamma",
        "erf prims.erf": "tf.Erf",
        "erfc prims.erfc": "tf.Erfc",
        "erfinv prims.erf_inv": "tf.Erfinv",
        "lgamma prims.lgamma": "tf.Lgamma",
        "neg prims.neg": "tf.Neg",
        "relu": "tf.Relu",
        "round.default prims.round": "tf.Round",
        "rsqrt prims.rsqrt": "tf.Rsqrt",
        "sigmoid": "tf.Sigmoid",
        "special_i0e prims.bessel_i0e": "tf.BesselI0e",
        "special_i1e prims.bessel_i1e": "tf.BesselI1e",
        "special_ndtri prims.ndtri": "tf.Ndtri",
    },
    "x",
    "result",
)
same_as(
    {
        "abs prims.abs": "np.abs",
        "_conj conj_physical _conj_physical prims.conj prims.conj_physical": "np.conj",
        "_neg_view": "np.negative",
        "isinf": "np.isinf",
        "isnan": "np.isnan",
        "logical_not": "np.logical_not",
        "prims.imag": "np.imag",
        "prims.isfinite": "np.isfinite",
        "prims.real": "np.real",
    },
    "x",
)
same_as({f"{x} prims.{x}": f"np.{x}" for x in _BINARY_AS_IN_NUMPY.split()}, "x other", "result")
same_as(
    {
        "bitwise_left_shift __lshift__ prims.shift_left": "np.left_shift",
        "bitwise_right_shift __rshift__ prims.shift_right_arithmetic": "np.right_shift",
        "copysign": "np.copysign",
        "mul prims.mul": "np.multiply",
        "special_zeta prims.zeta": "tf.Zeta",
    },
    "x other",
    "result",
)
same_as(
    {
        "eq prims.eq": "np.equal",
        "ge prims.ge": "np.greater_equal",
        "gt prims.gt": "np.greater",
        "le prims.le": "np.less_equal",
        "lt prims.lt": "np.less",
        "ne prims.ne": "np.not_equal",
    },
    "x other",
    "common",
)
same_as({f"logical_{x}": f"np.logical_{x}" for x in ("and", "or", "xor")}, "x other")
same_as({"complex": "tf.Complex"}, "x imag")


@helper
def is_whole(dtype: DType) -> bool:
    return dtype.name in (
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    )  # fmt: skip


@helper
def times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@helper
def divisor(x: Tensor, dtype: DType) -> Tensor:
    """PyTorch raises on a division of integers by 0."""
    if is_whole(dtype):
        assert np.all(x != 0), "ZeroDivisionError"
    return x


@implements("add prims.add", "result")
def add_scaled(x: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
    return x + times(other, alpha)


@implements("sub prims.sub", "result")
def subtract_scaled(x: Tensor, other: Tensor, alpha: float = 1) -> Tensor:
    return x - times(other, alpha)


@implements("prims.fma", "result")
def product_plus(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b + c


@implements("div true_divide", "result")
def quotient(x: Tensor, other: Tensor, dtype: DType, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return x // divisor(other, dtype)
    return tf.TruncateDiv(x, divisor(other, dtype))


@implements("prims.div", "result")
def own_quotient(x: Tensor, other: Tensor, dtype: DType) -> Tensor:
    return tf.Div(x, divisor(other, dtype))


@implements("remainder prims.remainder", "result")
def floored_remainder(x: Tensor, other: Tensor, dtype: DType) -> Tensor:
    return x % divisor(other, dtype)


@implements("fmod prims.fmod", "result")
def truncated_remainder(x: Tensor, other: Tensor, dtype: DType) -> Tensor:
    return np.fmod(x, divisor(other, dtype))


@implements("pow.Tensor_Tensor pow.Scalar", "result")
def raised(x: Tensor, exponent: Tensor) -> Tensor:
    return np.power(x, exponent)


@implements("prims.pow", "result")
def raised_to_other(x: Tensor, other: Tensor) -> Tensor:
    return np.power(x, other)


@implements("pow.Tensor_Scalar", "result")
def raised_to_number(x: Tensor, exponent: float) -> Tensor:
    """PyTorch takes roots for these, which differ from the power at -0 and at minus infinity."""
    if exponent == 0.5:
        return np.sqrt(x)
    if exponent == -0.5:
        return tf.Rsqrt(x)
    return x**exponent


@implements("gcd prims.gcd", "result")
def common_divisor(x: Tensor, other: Tensor) -> Tensor:
    a, b = np.broadcast_arrays(np.abs(x), np.abs(other))
    while np.any(b != 0):
        a, b = np.where(b == 0, a, b), np.where(b == 0, b, np.fmod(a, b))
    return a


@implements("sign prims.sign")
def sign_of(x: Tensor) -> Tensor:
    """It is +0 for a NaN and for -0."""
    return x if x.dtype == np.bool_ else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@implements("signbit prims.signbit")
def is_negative(x: Tensor) -> Tensor:
    if is_whole(x.dtype):
        return x < 0
    return tf.Bitcast(x, to=f"int{8 * x.dtype.itemsize}") < 0


@implements("angle")
def phase(x: Tensor, dtype: DType) -> Tensor:
    if np.iscomplexobj(x):
        return np.angle(x)
    return np.where(x != x, x.astype(dtype), np.where(x < 0, np.pi, 0).astype(dtype))


@implements("round.decimals")
def rounded(x: Tensor, decimals: int) -> Tensor:
    return np.round(x, decimals)


@implements("frexp prims.frexp")
def fraction_and_exponent(x: Tensor) -> Tensor:
    """From the bits of a float64, after a subnormal one has been scaled up."""
    is_tiny = np.abs(x.astype(np.float64)) < 1e-300
    bits = tf.Bitcast(x.astype(np.float64) * np.where(is_tiny, 2.0**64, 1), to="int64")
    exponent = (bits >> 52 & 2047) - np.where(is_tiny, 1086, 1022)
    fraction = tf.Bitcast(bits & ~(2047 << 52) | 1022 << 52, to="float64").astype(x.dtype)
    is_usual = np.isfinite(x) & (x != 0)
    return np.where(is_usual, fraction, x), np.where(is_usual, exponent, 0)


@implements("polygamma", "result")
def polygamma_of(n: int, self: Tensor) -> Tensor:
    """At a pole of an even order, PyTorch takes the limit from the right."""
    is_pole = (self <= 0) & (self == np.floor(self)) & np.isfinite(self) & (n > 0 and n % 2 == 0)
    return np.where(is_pole, -np.inf, tf.Polygamma(n, self))


@helper
def grown(scaled: Tensor, x: Tensor) -> Tensor:
    """`scaled * exp(abs(x))`, which does not overflow before its result does."""
    half = np.exp(np.abs(x) / 2)
    return scaled * half * half


@implements("i0 special_modified_bessel_i0 prims.bessel_i0", "result")
def bessel_i0(x: Tensor) -> Tensor:
    return grown(tf.BesselI0e(x), x)


@implements("special_i1 special_modified_bessel_i1 prims.bessel_i1", "result")
def bessel_i1(x: Tensor) -> Tensor:
    return grown(tf.BesselI1e(x), x)


@implements("where.self", "result")
def chosen(condition: Tensor, self: Tensor, other: Tensor) -> Tensor:
    return np.where(condition, self, other)


same_as({"prims.where": "np.where"}, "pred a b")


@implements("masked_fill", "result")
def filled_where(x: Tensor, mask: Tensor, value: Tensor, dtype: DType) -> Tensor:
    return np.where(mask, np.asarray(value).astype(dtype), x)


@implements("clamp", "result")
def clamped(x: Tensor, min: Tensor, max: Tensor) -> Tensor:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


@implements("hardtanh", "result")
def hard_tanh(x: Tensor, min_val: float, max_val: float) -> Tensor:
    return np.minimum(np.maximum(x, min_val), max_val)


@implements("hardsigmoid")
def hard_sigmoid(x: Tensor) -> Tensor:
    return tf.Relu6(x + 3) * (1 / 6)


@implements("hardswish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x)


@implements("silu")
def sigmoid_linear(x: Tensor) -> Tensor:
    return x * tf.Sigmoid(x)


@implements("gelu")
def gaussian_linear(x: Tensor, approximate: str) -> Tensor:
    return tf.Gelu(x, approximate=approximate == "tanh")


@implements("_to_copy prims.convert_element_type")
def converted(x: Tensor, dtype: DType) -> Tensor:
    """PyTorch takes a float to a narrow integer by way of int64, so that it wraps."""
    if is_whole(dtype) and not is_whole(x.dtype) and dtype != np.bool_ and dtype.itemsize < 4:
        x = tf.Cast(x, to=np.int64)
    return x if x.dtype == dtype else tf.Cast(x, to=dtype)


@implements("_assert_async", ignores="assert_msg")
def asserted(x: Tensor) -> None:
    assert np.all(x != 0), "a check of a tensor's value in the PyTorch program"


@implements("_local_scalar_dense")
def as_number(x: Tensor) -> Tensor:
    return x.item()


@implements("polar")
def from_polar(x: Tensor, angle: Tensor) -> Tensor:
    return tf.Complex(x * np.cos(angle), x * np.sin(angle))
