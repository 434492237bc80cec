"""Finding an op by any of its spellings."""

import difflib

import compiler.frontend.ops  # noqa: F401  (fills the table)
from compiler.errors import ProgramError, quoted
from compiler.frontend.table import OPS, Op

_PREFIXES = ("tf.raw_ops.", "tf.math.", "tf.nn.", "tf.", "stablehlo.", "chlo.", "np.", "numpy.")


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
    nearest = difflib.get_close_matches(word[:40], _SPELLINGS, n=1, cutoff=0.5)
    hint = f"; did you mean {_SPELLINGS[nearest[0]].name}?" if nearest else ""
    raise ProgramError(f"unknown op {quoted(spelling)}{hint}")
