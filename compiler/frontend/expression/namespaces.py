"""What a name means when the text does not define it: a module, a function or a constant."""

import math
from dataclasses import dataclass

import compiler.frontend.functions  # noqa: F401  (fills the table)
from compiler.dtypes import BOOLEAN, DTYPES, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT64
from compiler.errors import ProgramError, quoted
from compiler.frontend.functions.table import FUNCTIONS
from compiler.frontend.functions.tensorflow import op_function
from compiler.frontend.names import SPELLINGS, misspelt, normalised


@dataclass(frozen=True)
class Module:
    name: str


_DTYPES = {dtype.name: dtype for dtype in DTYPES}
CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}
_MODULES = {
    **dict.fromkeys(["np", "numpy", "jnp", "jax.numpy"], "np"),
    **dict.fromkeys(["tf", "tensorflow"], "tf"),
    **{name: name for name in ("math", "jax", "scipy", "scipy.special", "ml_dtypes")},
    **{
        name: name for name in ("np.lib", "np.lib.stride_tricks", "scipy.stats", "scipy.stats.norm")
    },
    **{f"tf.{name}": f"tf.{name}" for name in ("math", "nn", "raw_ops", "linalg", "bitwise")},
    **{name: name for name in ("np.fft", "scipy.fft", "np.linalg", "scipy.linalg")},
    "jax.scipy": "scipy",
}
_MEMBERS: dict[str, object] = {
    **{f"{module}.{name}": x for module in ("np", "math") for name, x in CONSTANTS.items()},
    **{f"{module}.{name}": x for module in ("np", "tf") for name, x in _DTYPES.items()},
    "ml_dtypes.bfloat16": _DTYPES["bfloat16"],
    "math.tau": math.tau,
    "np.euler_gamma": 0.5772156649015329,
    "np.newaxis": None,
    "tf.newaxis": None,
    "np.bool_": BOOLEAN,
    "np.half": FLOAT16,
    "np.single": FLOAT32,
    "np.double": FLOAT64,
    "np.intc": INT32,
    "np.intp": INT64,
    "np.int_": INT64,
    "np.uint": UINT64,
}
# An input may have one of these names too, and then hides it.
PREDEFINED: dict[str, object] = {
    **CONSTANTS,
    **_DTYPES,
    **{name: Module(target) for name, target in _MODULES.items() if "." not in name},
    **{name: FUNCTIONS[name] for name in ("bool", "int", "float", "complex")},
    "newaxis": None,
    "true": True,
    "false": False,
}
# With no prefix these are ops, and mean something else in NumPy.
_OPS_FIRST = ("identity", "select")
_ADVICE = {
    "print": "drop the call, and return each value that you want to see",
    "random": "random_uniform(seed, shape) and random_normal(seed, shape) draw on the device",
    "clamp": "libraries disagree on the order of its operands, so write clip(x, lo, hi)",
}


def module(dotted: str) -> Module:
    first, *rest = dotted.split(".")
    if first not in _MODULES:
        raise ProgramError(
            f"{quoted(first)} cannot be imported: the modules are numpy, jax.numpy, math, "
            "scipy.special, scipy.fft, scipy.linalg and tensorflow"
        )
    found: object = Module(_MODULES[first])
    for name in rest:
        found = member(found, name) if isinstance(found, Module) else None
    if not isinstance(found, Module):
        raise ProgramError(f"{quoted(dotted)} is not a module")
    return found


def member(owner: Module, name: str) -> object:
    dotted = f"{owner.name}.{name}"
    if dotted in FUNCTIONS:
        return FUNCTIONS[dotted]
    if dotted in _MEMBERS:
        return _MEMBERS[dotted]
    if dotted in _MODULES:
        return Module(_MODULES[dotted])
    if owner.name.partition(".")[0] == "tf":
        return op_function(name)
    siblings = [x.rpartition(".")[2] for x in FUNCTIONS if x.rpartition(".")[0] == owner.name]
    raise ProgramError(f"{quoted(dotted)} {_why_not(name, siblings)}")


def callee(name: str) -> object:
    """The function for a name with no prefix: ours or Python's, or else NumPy's, or else an op."""
    found = FUNCTIONS.get(name) or (name not in _OPS_FIRST and FUNCTIONS.get(f"np.{name}"))
    found = found or FUNCTIONS.get(f"np.fft.{name}")
    if found or name in _DTYPES:
        return found or _DTYPES[name]
    if normalised(name) in SPELLINGS:
        return op_function(name)
    if f"scipy.special.{name}" in FUNCTIONS:
        return FUNCTIONS[f"scipy.special.{name}"]
    known = [x.removeprefix("np.") for x in FUNCTIONS if "." not in x.removeprefix("np.")]
    if not misspelt(name, known) and misspelt(normalised(name), SPELLINGS):
        return op_function(name)  # Its error names the op.
    raise ProgramError(f"the function {quoted(name)} {_why_not(name, known)}")


def _why_not(name: str, alternatives: list[str]) -> str:
    if name in _ADVICE:
        return f"is not supported: {_ADVICE[name]}"
    if nearest := misspelt(name, alternatives):
        return f"is unknown; did you mean {nearest}?"
    return "is not supported; see the list of functions and ops"
