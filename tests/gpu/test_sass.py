"""How the SASS table finds a kernel's fast path and counts it."""

from benchmarks.sass import Instruction, executed, fast_path, main_loop


def program(text):
    """Each word is an opcode, with ? before it for a guard and >position after it for a jump."""
    words = (word.partition(">") for word in text.split())
    return [Instruction(x[0] == "?", x.lstrip("?"), int(to) if to else None) for x, _, to in words]


def test_the_path_makes_every_wide_store_and_avoids_calls_and_the_tail():
    code = program("?BRA>7 LDG.E.128 ?BRA>4 CALL STG.E.128 STG.E.128 ?EXIT STG.E.U16 EXIT")
    path = fast_path(code)
    assert path == [0, 1, 2, 4, 5, 6]
    assert executed(code, path, 16) == 6


def test_a_loop_over_the_lanes_counts_once_for_each():
    code = program("LDG.E.128 FFMA FMUL ?BRA>1 STG.E.128 EXIT")
    assert executed(code, fast_path(code), 4) == 3 + 3 * 4


def test_the_main_loop_is_the_one_that_loads_waits_and_multiplies():
    code = program("LDGSTS BAR ?BRA>0 NOP BAR LDGSTS HMMA HMMA ?BRA>4 FADD ?BRA>3 STG ?BRA>11 EXIT")
    assert main_loop(code) == code[4:9]
