"""Our ops as a user of NumPy and SciPy, of JAX, or of numexpr would write them."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numexpr
import numpy as np
import scipy.special

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")

Vocabulary = dict[str, Callable[..., Any]]

# NumPy and JAX both have these. Each word is our name, followed by =theirs if that differs.
_ARRAY_FUNCTIONS = """
    identity=copy where equal not_equal zeros_like ones_like add sub=subtract mul=multiply
    neg=negative abs sign square pow=power reciprocal maximum minimum clip_by_value=clip less
    less_equal greater greater_equal floor_div=floor_divide floor_mod=mod truncate_mod=fmod round
    logical_and logical_or logical_not bitwise_and bitwise_or bitwise_xor invert left_shift
    right_shift shift_right_arithmetic=right_shift shift_right_logical=right_shift
    population_count=bitwise_count real_div=divide sqrt exp expm1 log log1p sin cos tan sinh cosh
    tanh ceil floor rint is_finite=isfinite is_inf=isinf is_nan=isnan next_after=nextafter asin
    acos atan atan2 asinh acosh atanh conj angle complex_abs=abs mean max min log2 log10 exp2 cbrt
    hypot log_add_exp=logaddexp copy_sign=copysign sign_bit=signbit trunc
    exact_floor_div=floor_divide
"""
_SPECIAL_FUNCTIONS = """
    sigmoid=expit xlogy xlog1py erf erfc erfinv ndtri lgamma=gammaln digamma zeta bessel_i0e=i0e
    bessel_i1e=i1e ndtr
"""
_NUMEXPR_FUNCTIONS = """
    identity=copy where abs sign maximum minimum truncate_mod=fmod round rint=round sqrt exp expm1
    log log1p sin cos tan sinh cosh tanh ceil floor is_finite=isfinite is_inf=isinf is_nan=isnan
    next_after=nextafter asin=arcsin acos=arccos atan=arctan atan2=arctan2 asinh=arcsinh
    acosh=arccosh atanh=arctanh conj real imag complex
"""
_OPERATORS = """
    equal=eq not_equal=ne add sub mul real_div=truediv neg pow less=lt less_equal=le greater=gt
    greater_equal=ge floor_mod=mod logical_and=and_ logical_or=or_ logical_not=invert
    left_shift=lshift right_shift=rshift
"""
_NUMEXPR_DTYPES = {"bool", "int32", "int64", "float32", "float64", "complex128"}


def _named(names: str, find: Callable[[str], Any]) -> Vocabulary:
    pairs = (word.split("=") for word in names.split())
    return {pair[0]: find(pair[-1]) for pair in pairs}


def _formulas(known: Vocabulary) -> Vocabulary:
    """The ops that a library has no function for, from those that it has."""
    where, exp, expm1, sqrt = (known[name] for name in ("where", "exp", "expm1", "sqrt"))

    def conj(x: Any) -> Any:
        is_complex = x.dtype.kind == "c" if hasattr(x, "dtype") else x.astKind == "complex"
        return known["conj"](x) if is_complex else x

    return {
        "select_v2": where,
        "add_v2": operator.add,
        "square": lambda x: x * x,
        "squared_difference": lambda x, y: (d := x - y) * conj(d),
        "relu": lambda x: known["maximum"](x, 0),
        "relu6": lambda x: known["minimum"](known["maximum"](x, 0), 6),
        "relu_grad": lambda dy, x: where(x > 0, dy, 0),
        "div_no_nan": lambda x, y: where(y == 0, 0, x / y),
        "mul_no_nan": lambda x, y: where(y == 0, 0, x * y),
        "xdivy": lambda x, y: where(x == 0, 0, x / y),
        "xlogy": lambda x, y: where(x == 0, 0, x * known["log"](y)),
        "xlog1py": lambda x, y: where(x == 0, 0, x * known["log1p"](y)),
        "clip_by_value": lambda x, low, high: known["maximum"](known["minimum"](x, high), low),
        "rsqrt": lambda x: 1 / sqrt(x),
        "sigmoid": lambda x: 1 / (1 + exp(-x)),
        "sqrt_grad": lambda y, dy: 0.5 * dy / conj(y),
        "rsqrt_grad": lambda y, dy: -0.5 * dy * conj(y * y * y),
        "tanh_grad": lambda y, dy: dy * (1 - y * y),
        "sigmoid_grad": lambda y, dy: dy * y * (1 - y),
        "elu": lambda x: where(x < 0, expm1(x), x),
        "selu": lambda x: where(x < 0, 1.7580993408473766 * expm1(x), 1.0507009873554805 * x),
        "softplus": lambda x: known["log1p"](exp(x)),
        "silu": lambda x: x / (1 + exp(-x)),
        "leaky_relu": lambda x: where(x < 0, 0.2 * x, x),
        "softsign": lambda x: x / (1 + known["abs"](x)),
    } | known


def _array_vocabulary(arrays: Any, special: Any) -> Vocabulary:
    known = _named(_ARRAY_FUNCTIONS, functools.partial(getattr, arrays))
    known |= _named(_SPECIAL_FUNCTIONS, functools.partial(getattr, special))

    def divide(x: Any, y: Any) -> Any:
        return x // y if x.dtype.kind in "iu" else x / y

    def softmax(x: Any, axis: int = -1) -> Any:
        powers = arrays.exp(x - x.max(axis=axis, keepdims=True))
        return powers / powers.sum(axis=axis, keepdims=True)

    return _formulas(known) | {
        "cast": lambda x, to: x.astype(to),
        "div": divide,
        "sum": lambda x, axis=None: x.sum(axis),
        "prod": lambda x, axis=None: x.prod(axis),
        "truncate_div": lambda x, y: x // y if x.dtype.kind in "iu" else arrays.trunc(x / y),
        # NumPy's own give views, which do no work until they are read.
        "real": lambda x: x.real.copy(),
        "imag": lambda x: x.imag.copy(),
        "complex": lambda x, y: x + 1j * y,
        "gelu": lambda x: 0.5 * x * (1 + special.erf(x * 0.7071067811865476)),
        "softmax": softmax,
    }


def _numpy_max_pool(x: Any, ksize: int, strides: int, padding: str) -> Any:
    last = x.shape[1] - ksize + 1, x.shape[2] - ksize + 1
    shifted = [
        x[:, i : i + last[0] : strides, j : j + last[1] : strides]
        for i, j in np.ndindex(ksize, ksize)
    ]
    return functools.reduce(np.maximum, shifted)


def _jax_max_pool(x: Any, ksize: int, strides: int, padding: str) -> Any:
    lowest = np.array(np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf, x.dtype)
    window, steps = (1, ksize, ksize, 1), (1, strides, strides, 1)
    return jax.lax.reduce_window(x, lowest, jax.lax.max, window, steps, padding)


def _jax_max_pool_grad(x: Any, pooled: Any, dy: Any, **window: Any) -> Any:
    return jax.vjp(functools.partial(_jax_max_pool, **window), x)[1](dy)[0]


NUMPY = _array_vocabulary(np, scipy.special) | {
    "polygamma": scipy.special.polygamma,
    "max_pool": _numpy_max_pool,
}
JAX = _array_vocabulary(jnp, jax.scipy.special) | {
    "rsqrt": jax.lax.rsqrt,
    "sigmoid": jax.lax.logistic,
    "complex": jax.lax.complex,
    "div": jax.lax.div,
    "reciprocal": lambda x: jax.lax.div(jnp.ones_like(x), x),
    "polygamma": jax.lax.polygamma,
    "softplus": jax.nn.softplus,
    "max_pool": _jax_max_pool,
    "max_pool_grad": _jax_max_pool_grad,
}
NUMEXPR = _formulas(
    _named(_NUMEXPR_FUNCTIONS, numexpr.expressions.functions.__getitem__)
    | _named(_OPERATORS, functools.partial(getattr, operator))
)


def _as_function(expr: str, vocabulary: Vocabulary) -> Callable[..., Any]:
    """Our expressions are Python, so a peer runs the same text with its own functions."""
    *steps, last = expr.strip().splitlines()
    code = compile("\n".join([*steps, f"result = {last}"]), "<expression>", "exec")

    def function(**inputs: Any) -> Any:
        exec(code, vocabulary, inputs)
        return inputs["result"]

    return function


def numpy_call(expr: str, inputs: Mapping[str, Any]) -> Callable[[], Any]:
    return functools.partial(_as_function(expr, NUMPY), **inputs)


def xla_call(expr: str, inputs: Mapping[str, Any]) -> Callable[[], Any]:
    """The first call compiles. The inputs are converted to XLA's arrays beforehand."""
    function = _as_function(expr, JAX)
    jitted = jax.jit(lambda *values: function(**dict(zip(inputs, values, strict=True))))
    placed = [jax.device_put(value) for value in inputs.values()]
    if isinstance(jitted.eval_shape(*placed), tuple):
        return lambda: jax.block_until_ready(jitted(*placed))
    return lambda: jitted(*placed).block_until_ready()


def numexpr_call(expr: str, inputs: Mapping[str, Any]) -> Callable[[], Any]:
    """One pass for each output. Constants take the inputs' type, or float32 would be widened."""
    arrays = [value for value in inputs.values() if isinstance(value, np.ndarray)]
    if any(array.dtype.name not in _NUMEXPR_DTYPES for array in arrays):
        raise TypeError("numexpr has no such dtype")
    values = {
        name: value if isinstance(value, np.ndarray) else np.array(value, arrays[0].dtype)
        for name, value in inputs.items()
    }
    types = {name: numexpr.necompiler.getType(value) for name, value in values.items()}
    kinds = numexpr.expressions.type_to_kind
    nodes = {name: numexpr.expressions.VariableNode(name, kinds[types[name]]) for name in values}
    numexpr.expressions._context.set_new_context({"optimization": "aggressive", "truediv": True})
    trees = _as_function(expr, NUMEXPR)(**nodes)
    passes = []
    for tree in trees if isinstance(trees, tuple) else [trees]:
        if arrays[0].dtype == np.float32:
            _narrow(tree)
        used = {leaf.value for leaf in numexpr.necompiler.expressionToAST(tree).allOf("variable")}
        program = numexpr.NumExpr(tree, [(name, types[name]) for name in sorted(used)])
        passes.append((program, [values[name] for name in program.input_names]))
    return lambda: tuple(program(*operands, ex_uses_vml=False) for program, operands in passes)


def _narrow(tree: Any) -> None:
    if tree.astKind == "double":
        tree.astKind = "float"
    for child in tree.children:
        _narrow(child)


PEERS = {"NumPy": numpy_call, "XLA": xla_call, "numexpr": numexpr_call}
