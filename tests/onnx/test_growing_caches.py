"""A kept cache grows in place, and still behaves as a tensor that never changes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from compiler.errors import ProgramError
from service.executor import prefixes
from tests.onnx.graphs import assert_close, model_of, normal, reference

DECODER = """
(float[B, 2, T, 8] x, float[B, 2, P, 8] keys, float[B, 2, P, 8] values) => (all_keys, y, all_values)
{
    k = Tanh(x)
    v = MatMul(x, w)
    all_keys = Concat<axis = -2>(keys, k)
    all_values = Concat<axis = 2>(values, v)
    turned = Transpose<perm = [0, 1, 3, 2]>(all_keys)
    scores = MatMul(x, turned)
    weights = Softmax(scores)
    y = MatMul(weights, all_values)
}
"""
LOG = """
(float16[T] x, float16[P] past, int64[1] i) => (whole, y) {
    whole = Concat<axis = 0>(past, x)
    y = Gather(past, i)
}
"""
UNLESS = """
(float[2, T] x, float[2, P] past, bool goes_last) => (whole) {
    last = Concat<axis = 1>(past, x)
    first = Concat<axis = 1>(x, past)
    whole = Where(goes_last, last, first)
}
"""


@pytest.fixture(scope="module")
def load(engine, tmp_path_factory):
    def loaded(model):
        onnx.save(model, path := tmp_path_factory.mktemp("growing") / "model.onnx")
        return engine.load(path)

    return loaded


@pytest.fixture(scope="module")
def log(load):
    model = load(model_of(LOG))
    return lambda past, *new, i=0: model(list(new), past, [i], device="cpu", keep=[0])[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.sweep)])
def test_decoding_agrees_with_onnx_runtime_and_moves_the_cache_only_when_it_is_full(
    engine, load, device, monkeypatch
):
    monkeypatch.setattr(prefixes, "_LEAST_SPARE", 4)
    graph = model_of(DECODER, w=normal(8, 8))
    model, arrays = load(graph), [normal(2, 2, 3, 8), -normal(2, 2, 3, 8)]
    cache, history, storages = [engine.put(x, device) for x in arrays], [], []
    for step, tokens in enumerate([1, 1, 1, 1, 1, 9, 1]):
        x = normal(2, 2, tokens, 8) + np.float32(step / 4)
        expected = reference(graph, dict(zip(model.inputs, [x, *arrays], strict=True)))
        keys, y, values = model(x, *cache, device=device, keep=[0, 2])
        assert_close(y, expected[1:2])
        cache, arrays = [keys, values], expected[::2]
        history.append((cache, arrays))
        storages.append(keys.backing.storage)
    assert [[x is y for y in storages].index(True) for x in storages] == [0, 0, 0, 0, 4, 5, 5]
    for kept, wanted in history:
        assert_close(tuple(x.numpy() for x in kept), wanted)
    assert_close(engine.evaluate("t * 2", {"t": keys}, device), [2 * arrays[0]])


def test_two_continuations_of_one_past_are_both_right(engine, log):
    past = log(engine.put(np.float16([1, 2]), "cpu"), 3)
    first, second = log(past, 4), log(past, 5)
    longer = [log(x, 6) for x in (first, second, past)]
    assert [x.numpy().tolist() for x in (past, first, second, *longer)] == [
        *([1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 5]),
        *([1, 2, 3, 4, 6], [1, 2, 3, 5, 6], [1, 2, 3, 6]),
    ]


def test_the_room_of_a_dropped_continuation_is_used_again(engine, log):
    past = engine.put(np.float16([1, 2]), "cpu")
    middle = log(past, 3)
    last = log(middle, 4)
    middle.delete()
    assert log(past, 5).backing.storage is not past.backing.storage
    assert last.numpy().tolist() == [1, 2, 3, 4]
    del last
    assert log(past, 5).backing.storage is past.backing.storage


def test_a_long_loop_is_right_as_its_steps_change_in_size_and_fill_their_room(
    engine, log, monkeypatch
):
    monkeypatch.setattr(prefixes, "_LEAST_SPARE", 30)
    kept, expected = engine.put(np.float16([1, 2]), "cpu"), [1, 2]
    for step, count in enumerate([1] * 40 + [2] * 20 + [3, 2, 1] * 3):
        kept, expected = log(kept, *[step] * count), expected + [step] * count
    assert kept.numpy().tolist() == expected


def test_threads_can_continue_one_past(engine, log):
    past = log(engine.put(np.float16([1, 2]), "cpu"), 3)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: log(log(past, n), -n), range(40)))
    assert [x.numpy().tolist() for x in results] == [[1, 2, 3, n, -n] for n in range(40)]


def test_a_step_that_fails_says_why_and_leaves_the_past(engine, log):
    past = log(engine.put(np.float16([1, 2]), "cpu"), 3)
    with pytest.raises(ProgramError, match="out of range"):
        log(past, 4, i=3)
    assert log(past, 5).numpy().tolist() == [1, 2, 3, 5]


def test_models_of_one_text_may_order_their_inputs_differently(engine, tmp_path):
    (path := tmp_path / "append.py").write_text("concatenate([past, x])")
    x, past, *unused = ({"name": n, "dtype": "int32", "shape": [n]} for n in ("x", "past", *"ab"))
    for inputs in ([*unused, x, past], [past, x]):
        model, kept = engine.load(path, inputs=inputs), engine.put(np.int32([1, 2]), "cpu")
        for n in (3, 4, 5):
            kept = model({name: [n] for name in model.inputs} | {"past": kept}, keep=True)
        assert kept.numpy().tolist() == [1, 2, 3, 4, 5]


def test_a_later_step_is_checked_as_the_first_is(engine, load):
    model = load(model_of(DECODER, w=normal(8, 8)))
    x, cache = normal(2, 2, 1, 8), [engine.put(normal(2, 2, 3, 8), "cpu") for _ in range(2)]
    for _ in range(3):
        cache = model(x, *cache, keep=[0, 2])[::2]
    for wrong, message in [(x[:1], "the size 'B'"), (x[0], "shape"), (x.astype(int), "float32")]:
        with pytest.raises(ProgramError, match=message):
            model(wrong, *cache, keep=[0, 2])
    with pytest.raises(ProgramError, match="must have the shape"):
        model(x, engine.put(normal(8), "cpu"), cache[1], keep=[0, 2])
    assert [type(y) for y in model(x, *cache, keep=[0])[1:]] == [np.ndarray] * 2


def test_a_cache_can_be_swapped_or_go_to_another_model(engine, load):
    graphs = [model_of(DECODER, w=normal(8, 8) * scale) for scale in (1, 2)]
    models, x = list(map(load, graphs)), normal(2, 2, 1, 8)
    cache = [engine.put(normal(2, 2, 3, 8) * scale, "cpu") for scale in (1, 2)]
    for which, order in [(0, 1), (0, 1), (1, 1), (1, 1), (1, -1), (0, 1)]:
        inputs = dict(zip(models[0].inputs, [x, *cache[::order]], strict=True))
        expected = reference(graphs[which], {name: np.asarray(y) for name, y in inputs.items()})
        outputs = models[which](inputs, keep=True)
        assert_close(tuple(y.numpy() for y in outputs), expected)
        cache = outputs[::2]


GROUPED = """
(float[B, T, 32] x, float[B, 1, P, 8] keys, float[B, 1, P, 8] values, int32[B] last,
    bool[B, L] mask) => (y, all_keys, all_values)
{
    length = Shape<start = 1>(mask)
    total = Cast<to = 6>(length)
    y, all_keys, all_values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
        x, "", "", keys, values, last, total
    )
}
"""


def test_group_query_attention_grows_in_place_unless_a_sequence_is_padded(engine, load):
    model, arrays = load(graph := model_of(GROUPED)), [normal(2, 1, 4, 8), -normal(2, 1, 4, 8)]
    cache = [engine.put(x, "cpu") for x in arrays]
    for past, padding in [(4, 0), (5, 0), (6, 0), (7, 2)]:
        x, last = normal(2, 1, 32) + np.float32(past), np.int32([past, past - padding])
        rest = last, np.ones((2, past + 1), bool)
        expected = reference(graph, dict(zip(model.inputs, [x, *arrays, *rest], strict=True)))
        outputs = model(x, *cache, *rest, keep=True)
        assert_close(tuple(y.numpy() for y in outputs), expected)
        assert (getattr(outputs[1].backing, "storage", None) is cache[0].backing.storage) == (
            not padding
        )
        cache, arrays = outputs[1:], expected[1:]


@pytest.mark.sweep
def test_a_services_cache_grows_too(client, tmp_path):
    onnx.save(model_of(LOG), tmp_path / "log.onnx")
    model, past = client.load(tmp_path / "log.onnx"), client.put(np.float16([1, 2]))
    middle = model([3], past, [0], keep=[0])[0]
    ends = [model([x], middle, [0], keep=[0])[0] for x in (4, 5)]
    assert [x.numpy().tolist() for x in (past, *ends)] == [[1, 2], [1, 2, 3, 4], [1, 2, 3, 5]]


def test_one_tensor_can_be_two_inputs_that_grow(engine, load):
    graph, x = model_of(DECODER, w=normal(8, 8)), normal(2, 2, 1, 8)
    model = load(graph)
    past = model(x, *[engine.put(normal(2, 2, 3, 8), "cpu")] * 2, keep=True)[0]
    expected = reference(graph, {"x": x, "keys": past.numpy(), "values": past.numpy()})
    assert_close(tuple(x.numpy() for x in model(x, past, past, keep=True)), expected)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_data_may_decide_that_the_new_part_goes_elsewhere(engine, load, device):
    model, past = load(model_of(UNLESS)), engine.put(np.float32([[1, 2], [3, 4]]), device)
    last, first = (model([[5], [6]], past, x, keep=True) for x in (True, False))
    assert last.backing.storage is past.backing.storage
    assert last.numpy().tolist() == [[1, 2, 5], [3, 4, 6]]
    assert first.numpy().tolist() == [[5, 1, 2], [6, 3, 4]]
