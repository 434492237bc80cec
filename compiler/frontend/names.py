"""Finding an op by any of its spellings."""

import difflib

import compiler.ops  # noqa: F401  (fills the table)
from compiler.dtypes import DTYPES
from compiler.errors import ProgramError, quoted
from compiler.ops.table import OPS, Op

_PREFIXES = ("tf.raw_ops.", "tf.math.", "tf.nn.", "tf.", "stablehlo.", "chlo.", "np.", "numpy.")

# Functions that people look for, whose nearest op by name would compute something else.
_FORMULAS = {
    "log2": "log(x) / log(2)",
    "log10": "log(x) / log(10)",
    "exp2": "pow(2, x)",
    "silu": "x * sigmoid(x)",
    "swish": "x * sigmoid(x)",
    "var": "mean((x - mean(x))**2)",
    "std": "sqrt(mean((x - mean(x))**2))",
    "transpose": "matmul(a, b, transpose_b=True): only a product's operands can be transposed",
    "clamp": "clip(x, lo, hi): libraries disagree on the order of clamp's operands",
}


def _normalised(spelling: str) -> str:
    word = spelling.strip().lower()
    word = next((word.removeprefix(p) for p in _PREFIXES if word.startswith(p)), word)
    return word.replace("_", "")


_SPELLINGS = {_normalised(name): op for op in OPS.values() for name in (op.name, *op.aliases)}


def all_ops() -> list[Op]:
    return sorted(OPS.values(), key=lambda op: op.name)


def find_op(spelling: str) -> Op:
    word = _normalised(spelling)
    # TensorFlow's Mod truncates, where NumPy's and Python's `mod` floors.
    if word == "mod" and spelling.strip().rpartition(".")[2] != "Mod":
        raise ProgramError(
            f"{quoted(spelling)} is ambiguous: use FloorMod (the divisor's sign, as Python's %) "
            "or TruncateMod (the dividend's sign, as C's)"
        )
    if op := _SPELLINGS.get(word):
        return op
    raise ProgramError(f"unknown op {quoted(spelling)}; {_advice(word[:40])}")


def _advice(word: str) -> str:
    if word in _FORMULAS:
        return f"write {_FORMULAS[word]}"
    if any(word == dtype.name for dtype in DTYPES):
        return f'write cast(x, to="{word}")'
    if not word.isalnum() and word:
        return 'a formula goes in "expr", not in "op"'
    # Sorted letters catch the swaps that are most of the slips in a short name.
    swapped = [name for name in _SPELLINGS if sorted(name) == sorted(word)]
    nearest = swapped or difflib.get_close_matches(word, _SPELLINGS, n=1, cutoff=0.72)
    return f"did you mean {_SPELLINGS[nearest[0]].name}?" if nearest else "see the list of ops"
