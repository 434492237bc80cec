import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelmill import wire

ARRAYS = [
    np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3),
    np.zeros((2, 0), np.int8),
    np.array(True),
    np.array([1 + 2j, 3j]),
]


def frame_of(arrays):
    outputs = [{"dtype": array.dtype.name, "shape": array.shape} for array in arrays]
    frame = wire.Frame({"outputs": outputs}, arrays)
    return int(frame.http_headers[wire.HEADER_LENGTH]), b"".join(frame)


@settings(derandomize=True, database=None, deadline=None)
@given(cuts=st.lists(st.integers(0, 260)))
def test_an_answer_may_arrive_in_any_pieces(cuts):
    length, body = frame_of(ARRAYS)
    edges = [0, *sorted(cuts), len(body)]
    _, outputs = wire.read_answer(length, map(body.__getitem__, map(slice, edges, edges[1:])))
    for output, array in zip(outputs, ARRAYS, strict=True):
        np.testing.assert_array_equal(output, array, strict=True)


def test_an_answer_of_the_wrong_length_is_an_error():
    length, body = frame_of(ARRAYS)
    for chunks in ([body[:-1]], [body[:5]], [body + b"x"], [body, b"x"], []):
        with pytest.raises(wire.FramingError):
            wire.read_answer(length, chunks)


def test_a_large_array_is_not_copied():
    array = np.zeros(3 * 2**20, np.uint8)
    _, *chunks = wire.Frame({}, [array])
    assert sum(map(len, chunks)) == array.nbytes
    assert all(np.shares_memory(np.frombuffer(chunk, np.uint8), array) for chunk in chunks)
