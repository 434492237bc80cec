"""Writes, views, strides, dtypes, errors and control flow behave as in eager mode."""

import concurrent.futures
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.nn import functional

import kernelmill
from tests.pytorch.comparing import assert_alike, assert_as_eager, compiled


def writes_in_place(x, y):
    x.mul_(2)
    x[1:, ::2] += y[1:, ::2]
    y.t()[0] = 7
    return x + y


def swaps(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def writes_by_mask_and_index(x, y):
    x[x > 0] = 0
    y[torch.tensor([2, 0])] = x[:2]
    y.diagonal().add_(1)


FUNCTIONS = [
    writes_in_place,
    swaps,
    writes_by_mask_and_index,
    lambda x, y: (x.t() * 2, (x + y)[1:, ::2], (x * y)[0].expand(3, -1), x.t().contiguous()),
    lambda x, y: (x + 1).as_strided((3, 3), (2, 1), 1) + y.as_strided((3, 3), (1, 2), 3),
    lambda x, y: torch.cat([x, y.t().t()], 1).unfold(1, 4, 3).sum(-1) * x.shape[1],
    lambda x, y: (torch.complex(x, y).conj() * 2).abs() + torch.fft.rfft(x).real.sum(),
    lambda x, y: functional.dropout(x.t(), 0.3) + torch.rand(4) + torch.randn_like(y * 2).t(),
    lambda x, y: (x > 0) + (y > 0) * 2 + x.int() // 2 + x.abs().byte() * 2.5,
    lambda x, y: (x.char() == 256, x.abs().byte() < -1, x.int() > 2**40, y.char() + 200),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS, ids=range(len(FUNCTIONS)))
def test_a_function_does_what_eager_mode_does(function, dynamic):
    assert_as_eager(function, torch.randn(4, 6), torch.randn(4, 6), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_layout_of_an_input_is_read_and_written(dynamic):
    def function(x):
        y = x.sin() * 2
        return y, y.sum(0)

    whole = torch.randn(6, 8, 10)
    views = whole.permute(2, 0, 1), whole[1:, ::2, 3:], whole[0, 0].expand(3, 4, 10), whole[:, :1]
    for x in views:
        assert_alike(compiled(function, dynamic)(x), function(x))
    twin = whole.clone()
    compiled(lambda x: x.cos_(), dynamic)(whole[2:, 1::3].transpose(0, 2))
    twin[2:, 1::3].cos_()
    assert_alike(whole, twin)


def test_results_share_memory_just_where_they_do_in_eager_mode():
    def function(x):
        y = x + 1
        return x[1], y, y.view(-1), x + 1, x.clone()

    x = torch.zeros(2, 3)
    row, y, flat, again, copied = compiled(function)(x)
    row += 5
    flat += 1
    assert x.tolist() == [[0] * 3, [5] * 3]
    assert (y.unique().item(), again.unique().item(), copied.unique().item()) == (2, 1, 0)


def appends(cache, row, at):
    cache[at] = row * 2
    return cache.sum(0)


def reads_first(cache, row, at):
    before = cache[3] + 1
    cache[3] = row
    return before, cache[2:5] * 2


def reads_the_old_value_last(cache, row, at):
    before = cache.clone()
    cache[3:5] = cache[6:8]
    return cache[3] - before[3]


def returns_a_copy(cache, row, at):
    updated = cache.index_put([at], row)
    cache.copy_(updated)
    return updated[3]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function", [appends, reads_first, reads_the_old_value_last, returns_a_copy]
)
def test_a_small_write_to_a_large_input(function, dynamic):
    cache, row = torch.randn(1024, 64), torch.randn(64)
    assert_as_eager(function, cache, row, torch.tensor([3]), dynamic=dynamic)


def test_a_small_write_does_not_copy_the_rest():
    fast, cache = compiled(appends), torch.zeros(1024, 64)
    with kernelmill.profile() as kernels:
        assert fast(cache, torch.ones(64), torch.tensor([3])).tolist() == [2] * 64
    assert not [x for x in kernels if x.entry.startswith("scatter")]


def test_arguments_that_overlap():
    def function(a, b):
        a.mul_(3)
        return a[:2] + b[:2]

    x, twin = torch.arange(6.0), torch.arange(6.0)
    assert_alike((compiled(function)(x[:4], x[1:]), x), (function(twin[:4], twin[1:]), twin))


def test_an_input_can_still_be_resized():
    x = torch.ones(3)
    compiled(torch.exp)(x)
    assert x.resize_(100).shape == (100,)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_module_of_another_dtype_is_as_exact_as_in_eager_mode(dtype):
    module = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8))
    module, x = module.to(dtype).requires_grad_(False), torch.randn(32, 64).to(dtype)
    got, exact = compiled(module)(x), copy.deepcopy(module).double()(x.double())
    assert got.dtype == dtype
    assert (got - exact).norm() <= 1.2 * (module(x) - exact).norm() + 1e-14


def test_a_large_scale_does_not_overflow_a_half():
    assert_as_eager(torch.mul, torch.full([4], 0.25).half(), torch.tensor(131072.0))


def test_numbers_that_vary_compile_nothing_more():
    def function(x, count, scale):
        return x[:count] * scale + count - x.shape[0] // 2

    fast = compiled(function, dynamic=True)
    for at, (size, count, scale) in enumerate([(9, 4, 0.5), (12, 7, 2.25), (30, 2, -1.0)]):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            assert_alike(fast(x := torch.randn(size), count, scale), function(x, count, scale))


def test_an_integer_that_varies_wraps_to_the_tensors_dtype():
    def function(x, n):
        return x + n, x > n, x.int() * n

    fast, x = compiled(function, dynamic=True), torch.tensor([0, 7, 255], dtype=torch.uint8)
    for n in (5, -1, 256, 2654435761):
        assert_alike(fast(x, n), function(x, n))


def test_sizes_and_numbers_from_data():
    def function(x):
        picked = x[x > 0]
        return picked.cumsum(0) * x.max().item(), x.nonzero().sum(0), x.long().unique()

    fast = compiled(function)
    for x in (torch.randn(5, 4) * 3, -torch.ones(5, 4), torch.eye(5, 4)):
        assert_alike(fast(x), function(x), check_stride=False)


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() @ x.t(), lambda x: x @ x.t() + 1, (x,))


def halves_until_small(x):
    return while_loop(
        lambda n, x: x.abs().max() > 0.1, lambda n, x: (n + 1, x / 2), (x.new_zeros(()), x)
    )


def scans(x):
    return scan(lambda total, row: (total * 0.5 + row, total.sum()), x.new_zeros(x.shape[1]), x)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function", [branches, halves_until_small, scans, lambda x: map_rows(torch.cos, x)]
)
def test_control_flow_is_compiled(function, dynamic):
    fast = compiled(function, dynamic)
    for x in (torch.rand(5, 3), -torch.rand(5, 3) * 9):
        assert_alike(fast(x), function(x))


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_out_of_range_is_an_error(index):
    table = nn.Embedding(5, 2)
    with pytest.raises(IndexError, match="out of range"):
        compiled(table)(torch.tensor([0, index]))


def test_a_division_of_integers_by_zero_is_an_error():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.remainder)(torch.tensor([4, 5]), torch.tensor([2, 0]))


def test_a_singular_matrix_is_an_error():
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(torch.linalg.inv)(torch.ones(3, 3))


def with_a_decomposition(x):
    return torch.linalg.svdvals(x * 2).sum() + torch.linalg.svdvals(x + 1).exp()


def test_an_op_that_we_lack_runs_in_pytorch_and_is_logged_once(fallbacks):
    for size in (3, 4):
        assert_as_eager(with_a_decomposition, torch.randn(size, size), strict=False)
    assert fallbacks() == ["aten._linalg_svd.default"]


def test_strict_names_the_op_and_the_users_line():
    with pytest.raises(Exception, match=r"(?s)aten\._linalg_svd.*in with_a_decomposition"):
        compiled(with_a_decomposition)(torch.randn(3, 3))


def test_a_custom_op_that_writes_falls_back(fallbacks):
    @torch.library.custom_op("kernelmill_tests::double", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    def function(x):
        double(y := x + 1)
        double(x)
        return x * y

    assert_as_eager(function, torch.randn(4), strict=False)
    assert fallbacks() == ["kernelmill_tests.double.default"]


@pytest.mark.parametrize("options", [{"frozen": True}, {"device": "tpu"}, {"api_key": "secret"}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(Exception, match=f"the option '{next(iter(options))}'") as raised:
        compiled(torch.exp, **options)(torch.ones(2))
    assert "secret" not in str(raised.value)


def test_pytorchs_setting_is_the_precision(monkeypatch):
    from service.engine import Engine

    asked, execute = [], Engine.execute

    def noting(self, request, *args, **options):
        asked.append(request.precision)
        return execute(self, request, *args, **options)

    monkeypatch.setattr(Engine, "execute", noting)
    fast, x = compiled(torch.mm), torch.randn(256, 256)
    try:
        for precision in ("high", "medium", "highest"):
            torch.set_float32_matmul_precision(precision)
            got = fast(x, x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert asked == ["high", "medium", "highest"]
    assert_alike(got, x @ x)


def small_cnn():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 64)
    return nn.Sequential(*layers).eval().requires_grad_(False)


def test_a_changed_parameter_is_never_stale():
    module, x = small_cnn(), torch.randn(2, 3, 8, 8)
    fast = compiled(module)
    changes = [
        lambda: None,
        lambda: module[0].weight.data.mul_(2),
        lambda: module[4].weight.numpy().__setitem__((5, 7), 9),
        lambda: setattr(module[4].weight, "data", torch.randn(64, 576)),
        lambda: module[1].running_var.data.add_(1),
        lambda: module.load_state_dict(small_cnn().state_dict(), assign=True),
    ]
    for change in changes:
        change()
        assert_alike([fast(x), fast(x)], [module(x)] * 2)


def test_frozen_parameters_are_constants_and_buffers_are_not():
    module, x = small_cnn(), torch.randn(2, 3, 8, 8)
    fast, twin = compiled(module, freeze=True), copy.deepcopy(module)
    assert_alike(fast(x), twin(x))
    for parameter in module.parameters():
        parameter.data.zero_()
    for one in (module, twin):
        one[1].train()(torch.ones(2, 16, 3, 3))
        one.eval()
    assert_alike(fast(x), twin(x))


@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_modules_that_share_a_graph_keep_their_own_frozen_parameters(in_inference_mode):
    with torch.inference_mode(in_inference_mode):
        x, first = torch.randn(2, 3, 8, 8), small_cnn()
        for _ in range(4):
            other = small_cnn()
            for module in (first, other, other, first):
                assert_alike(compiled(module, freeze=True)(x), module(x))
        other[1].running_mean += 1
        assert_alike(compiled(other, freeze=True)(x), other(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_deleted_module_is_freed(freeze):
    from service.pytorch.local import engine_for

    module, weights = small_cnn(), engine_for(torch.get_num_threads(), None).weights["cpu"]
    gc.collect()
    before, storage = weights.nbytes, weakref.ref(module[4].weight.untyped_storage())
    compiled(module, freeze=freeze)(torch.randn(2, 3, 8, 8))
    assert (weights.nbytes > before) == freeze
    del module
    gc.collect()
    assert storage() is None
    assert weights.nbytes <= before


@pytest.mark.parametrize("freeze", [False, True])
def test_threads_share_a_compiled_module_from_its_first_call(freeze):
    module, inputs = small_cnn(), [torch.randn(2 + at % 5, 3, 8, 8) for at in range(60)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        got = list(threads.map(compiled(module, True, freeze=freeze), inputs))
    assert_alike(got, list(map(module, inputs)))


def test_a_profile_lists_the_kernels():
    fast, x = compiled(lambda x: (x @ x).relu()), torch.randn(64, 64)
    fast(x)
    with kernelmill.profile() as kernels:
        fast(x)
    assert [kernel.entry.partition("_")[0] for kernel in kernels] == ["dot"]
