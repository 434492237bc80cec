"""Finding an op by any of its spellings."""

from collections.abc import Iterable

import compiler.ops  # noqa: F401  (fills the table)
from compiler.dtypes import DTYPES
from compiler.errors import ProgramError, quoted
from compiler.ops.table import OPS, Op

_PREFIXES = ("tf.raw_ops.", "tf.math.", "tf.nn.", "tf.", "stablehlo.", "chlo.", "np.", "numpy.")
# Shorter names that differ by a letter are mostly other functions, as `erfi` and `erfc` are.
_LONG_NAME = 7


def normalised(spelling: str) -> str:
    word = spelling.strip().lower()
    word = next((word.removeprefix(p) for p in _PREFIXES if word.startswith(p)), word)
    return word.replace("_", "")


SPELLINGS = {normalised(name): op for op in OPS.values() for name in (op.name, *op.aliases)}


def all_ops() -> list[Op]:
    return sorted(OPS.values(), key=lambda op: op.name)


def find_op(spelling: str, functions: Iterable[str] = ()) -> Op:
    """The op with this spelling. `functions` are names that an error may point to instead."""
    word = normalised(spelling)
    # TensorFlow's Mod truncates, where NumPy's and Python's `mod` floors.
    if word == "mod" and spelling.strip().rpartition(".")[2] != "Mod":
        raise ProgramError(
            f"{quoted(spelling)} is ambiguous: use FloorMod (the divisor's sign, as Python's %) "
            "or TruncateMod (the dividend's sign, as C's)"
        )
    if op := SPELLINGS.get(word):
        return op
    raise ProgramError(f"unknown op {quoted(spelling)}; {_advice(word[:40], functions)}")


def _advice(word: str, functions: Iterable[str]) -> str:
    if word == "clamp":
        return "write clip(x, lo, hi): libraries disagree on the order of clamp's operands"
    if any(word == dtype.name for dtype in DTYPES):
        return f'write cast(x, to="{word}")'
    if not word.isalnum() and word:
        return 'a formula goes in "expr", not in "op"'
    for name in functions:
        if name[0] != "." and normalised(name.rpartition(".")[2]) == word:
            return f"{name} is a function of expressions, with its own library's rules"
    nearest = misspelt(word, SPELLINGS)
    return f"did you mean {SPELLINGS[nearest].name}?" if nearest else "see the list of ops"


def misspelt(word: str, names: Iterable[str]) -> str | None:
    """The name that `word` is a typo of, if there is one.

    A name that is merely similar is never given: `nanmedian` is not `nanmean`.
    """
    word = word[:40].lower()
    swapped = {word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in range(len(word) - 1)}
    undoubled = {
        word[:at] + word[at + 1 :] for at in range(2, len(word)) if word[at] == word[at - 1]
    }
    slips = {word, *swapped, *undoubled}
    for name in names:
        if abs(len(name) - len(word)) > 1:
            continue
        is_long = len(name) >= _LONG_NAME
        lacks_a_letter = any(name[:at] + name[at + 1 :] == word for at in range(2, len(name) - 1))
        ends_wrong = word[:-1] == name[:-1] and {word[-1:], name[-1:]} == {"m", "n"}
        if name in slips or (is_long and (lacks_a_letter or ends_wrong)):
            return name
    return None
