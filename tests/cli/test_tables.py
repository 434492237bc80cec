"""`kernelmill run`: CSV files, as people and their programs save them."""

from pathlib import Path

import numpy as np
import pytest

from service.array_files.base import ArrayFileError
from service.cli.arguments.array_files import Reader

TABLE = [[1.5, -2], [1250, 0.125]]


@pytest.fixture
def read(tmp_path):
    def read(text, dtype=None, column=""):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Reader(dtype).array(f"{tmp_path}/t.csv{column}", None)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n1250,.125",
        "a,b\n1.5,-2\n1250,0.125\n",
        "\ufeff1.5,-2\r\n1250,0.125\r\n",
        "a,b\r1.5,-2\r1.25E+03,0.125\r",
        '"price,\nnet","b; c"\n"1.5", "\N{MINUS SIGN}2"\n +1250 ,0.125\xa0\n',
        "Report,,\n\na,b,\n1.5,-2,\n,,\n1250,0.125,\n\n",
        "Run 7\n1.5,-2\n# a note\n1250,0.125\n",
        "a;b\n1,5;-2\n1250;0,125\n",
        "sep=;\n1.5;-2\n1250;0.125\n",
        "a\tb\n1.5\t-2\n1250\t0.125\n",
        ",a,b\n0,1.5,-2\n1,1250,0.125\n",
        ",0,1\n0,1.5,-2\n1,1250,0.125\n",
        '"","a","b"\n"r1",1.5,-2\n"r2",1250,0.125\n',
    ],
)
def test_the_same_table_however_it_was_saved(read, text):
    np.testing.assert_array_equal(read(text), np.float64(TABLE), strict=True)


@pytest.mark.parametrize("delimiter", ", \t;")
@pytest.mark.parametrize("header", [[], ["a", "b", "c"]])
def test_what_numpy_saves_comes_back_exactly(read, tmp_path, delimiter, header):
    chance = np.random.default_rng(0)
    values = chance.normal(size=(50, 3)) * 10.0 ** chance.integers(-300, 300, (50, 3))
    values[0] = np.nan, np.inf, -np.inf
    np.savetxt(tmp_path / "saved", values, delimiter=delimiter, header=delimiter.join(header))
    np.testing.assert_array_equal(read((tmp_path / "saved").read_text()), values, strict=True)


@pytest.mark.parametrize(
    ("text", "dtype", "values"),
    [
        ("v\n1\n2\n", None, [1, 2]),
        ("1,2,3\n", None, [1, 2, 3]),
        ("a,b\n1,2\n", None, [[1, 2]]),
        ("0,1\n2,3\n", "int8", [[0, 1], [2, 3]]),
        ("9007199254740993\n1e3\n9007199254740995.0", "int64", [2**53 + 1, 1000, 2**53 + 3]),
        ("TRUE\nfalse\n1\n", "bool", [True, False, True]),
        ("(1+2j)\n3\n", "complex64", [1 + 2j, 3]),
        ("1.00390625001\n", "bfloat16", [1.0078125]),
    ],
)
def test_shapes_and_dtypes(read, text, dtype, values):
    array = read(text, dtype)
    assert (array.tolist(), array.dtype.name) == (values, dtype or "float64")


@pytest.mark.parametrize(
    ("text", "dtype", "words"),
    [
        ("1,two\n3,4\n", None, "line 1, column 2: 'two' is not a plain number"),
        ("a,b\n\n1,2\n3,\n", None, "line 4, column 'b': the value is missing"),
        ("N/A\n1\n", None, "line 1, column 1: the value is missing"),
        ("1\n#DIV/0!\n2\n", None, "line 2, column 1: the value is missing"),
        ("v\n1\n\n2\n", None, "line 3: it is empty"),
        ("v\n\n2\n", None, "line 2: it is empty"),
        ("v\nabout 5\n2\n", None, "line 2, column 'v': 'about 5' is not a plain number"),
        ("a,note\n1,ok\n", None, "to read only some columns, name each"),
        ("$5\n6\n", None, "'$5' is not a plain number"),
        ("v\n1,5\n2,25\n", None, "line 2: it has 2 cells, but the header has 1"),
        ('"1,234",5\n', None, "decimal comma or a thousands separator"),
        ("1.234;5\n", None, "decimal comma or a thousands separator"),
        ("1,5;1.234\n", None, "decimal comma or a thousands separator"),
        ("1 234\n5 678\n", None, "decimal comma or a thousands separator"),
        ("0,1\n0.5,2.5\n", None, "the header that pandas gives"),
        ("9007199254740993\n", None, "float64 would round"),
        ("1e999\n", None, "too large"),
        ("70000\n", "float16", "float16 cannot hold '70000'"),
        ("256\n", "uint8", "the range is 0 to 255"),
        ("1.5\n", "int32", "not a whole number"),
        ("a,b\n", None, "no line of numbers"),
        ("1\n".encode("utf-16"), None, "save it as CSV in UTF-8"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_place(read, text, dtype, words):
    with pytest.raises(ArrayFileError) as refusal:
        read(text, dtype)
    assert words in str(refusal.value)


def test_an_error_far_down_names_its_line(read):
    with pytest.raises(ArrayFileError, match="line 40001, column 2"):
        read("1,2\n" * 40_000 + "1,x\n")


def test_columns_by_name(cli):
    orders = "day,price,qty,unit cost\n2026-01-05,1.5,2,1\n2026-01-06,4,3,2\n"
    Path("orders.csv").write_text(orders)
    Path("m.csv").write_text("1,2\n3,4\n")
    assert cli("run 'price * qty' orders.csv") == "float64 [2]\n[3.0, 12.0]\n"
    assert cli("run Neg 'orders.csv:unit cost' --dtype int8") == "int8 [2]\n[-1, -2]\n"
    assert cli("run 'sum(m)' m.csv") == cli("run Sum m.csv") == "float64 []\n10.0\n"
    assert "column 'day'" in cli.fails("run Neg orders.csv")
    assert "choose one with orders.csv:NAME" in cli.fails("run Neg orders.csv:cost")
    Path("orders.csv").write_text(orders + "Total,5.5,5,3\n")
    assert "line 4: 'Total' marks a row of totals" in cli.fails("run Sum orders.csv:qty")
