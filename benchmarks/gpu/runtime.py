"""What the runtime adds to a GPU's kernels: in a decoder's step, a model's call and a transfer.

All is timed by the host's clock, and every contender waits for its result.
"""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.gpu.cases import Case
from benchmarks.gpu.decoder import Decoder, loaded, step
from benchmarks.gpu.kernels import Row, WrongResultError
from benchmarks.gpu.peer_kernels import input_names
from benchmarks.gpu.peers import PEERS
from benchmarks.harness import Call, interleaved
from kernelmill.arrays import Array
from kernelmill.bodies import TensorType
from service.devices.cuda.discovery import import_cuda
from service.devices.cuda.process import CudaProcess
from service.engine import Engine
from tests.gpu import checks

_SAMPLE_SECONDS = 0.01

# Takes a token and a cache, and gives the scores on the host and the longer cache.
Stepper = Callable[[int, list[Any]], tuple[Array, list[Any]]]


def decoding(engine: Engine, decoder: Decoder, peers: Sequence[str], rounds: int) -> Row:
    """Each step has a cache of a length that no step before it had, after a short prompt."""
    model, first = decoder.load(engine), decoder.first_cache(decoder.positions // 16)
    expected, _ = step(model, 1, [engine.put(x, "cpu") for x in first], "cpu")
    loops = {
        "kernelmill": _loop(functools.partial(step, model, device="gpu"), map(engine.put, first))
    }
    if "torch" in peers:
        torch = importlib.import_module("torch")
        loops["torch"] = _loop(
            _torch_stepper(decoder, torch), (torch.tensor(x).cuda() for x in first)
        )
    for name, loop in loops.items():
        if found := checks.mismatch(next(loop), expected, 0.02):
            raise WrongResultError(f"{name}: {found}")
    steps = {name: functools.partial(next, loop) for name, loop in loops.items()}
    count = min(8 * rounds, decoder.positions // 2)
    return _in_ms(interleaved(steps, rounds=count, sample_seconds=0))


def _loop(stepper: Stepper, first_cache: Iterator[Any]) -> Iterator[Array]:
    cache = list(first_cache)
    for token in itertools.cycle(range(1, 8)):
        scores, cache = stepper(token, cache)
        yield scores


def _torch_stepper(decoder: Decoder, torch: Any) -> Stepper:
    w, nn = (
        {k: torch.from_numpy(x).cuda() for k, x in decoder.weights().items()},
        torch.nn.functional,
    )

    # cuDNN's attention builds a plan for each new length of the keys, and so would in every step.
    kinds = torch.nn.attention.SDPBackend
    without_cudnn = [kinds.FLASH_ATTENTION, kinds.EFFICIENT_ATTENTION, kinds.MATH]

    def norm(h: Any, suffix: str) -> Any:
        return nn.layer_norm(h, h.shape[1:], w["g" + suffix], w["s" + suffix])

    def dense(x: Any, name: str) -> Any:
        return torch.addmm(w["b_" + name], x, w["w_" + name])

    @torch.inference_mode()
    @torch.nn.attention.sdpa_kernel(without_cudnn)
    def stepper(token: int, cache: list[Any]) -> tuple[Array, list[Any]]:
        h, longer = (w["words"][token] + w["places"][cache[0].shape[1]])[None], []
        for i in range(decoder.layers):
            q, *new = dense(norm(h, f"a{i}"), f"qkv{i}").view(3, decoder.heads, 1, -1)
            longer += [torch.cat([cache[2 * i + at], x], 1) for at, x in enumerate(new)]
            heads = nn.scaled_dot_product_attention(q[None], longer[-2][None], longer[-1][None])
            h = h + dense(heads.reshape(h.shape), f"out{i}")
            h = h + dense(nn.gelu(dense(norm(h, f"b{i}"), f"up{i}")), f"down{i}")
        return nn.linear(norm(h, ""), w["words"]).cpu().numpy(), longer

    return stepper


def latency(engine: Engine, case: Case, peers: Sequence[str], rounds: int) -> Row:
    """One call of a model, from an input on the GPU to an output there."""
    arrays = case.arrays()
    (name, x), *weights = zip(input_names(case.expr), arrays, strict=True)
    model = loaded(engine, case.expr, dict(weights), {name: TensorType(case.dtype, x.shape)})
    ours = functools.partial(model, engine.put(x), keep=True)
    if found := checks.mismatch(ours().numpy(), model(x, device="cpu"), case.tolerance):
        raise WrongResultError(found)
    calls: dict[str, Call] = {"kernelmill": ours}
    others = {name: PEERS[name](case, arrays) for name in peers}
    if "torch.compile" in peers:
        others["reduce-overhead"] = _with_graphs(case, arrays)
    stream = import_cuda().get_current_stream()
    calls |= {name: functools.partial(_waited_for, x, stream) for name, x in others.items() if x}
    return _in_ms(interleaved(calls, rounds=rounds, sample_seconds=_SAMPLE_SECONDS))


def _with_graphs(case: Case, arrays: list[Array]) -> Call:
    """The weights are marked as a module's are, or each call would copy them into the graph."""
    torch, eager = importlib.import_module("torch"), PEERS["torch"](case, arrays)
    assert isinstance(eager, functools.partial)
    for weight in eager.args[1:]:
        torch._dynamo.mark_static_address(weight)
    compiled = torch.compile(eager.func, mode="reduce-overhead", dynamic=False, fullgraph=True)
    for _ in range(3):  # It records its graph only after a call or two.
        compiled(*eager.args)
    return functools.partial(compiled, *eager.args)


def _waited_for(call: Call, stream: Any) -> None:
    call()
    stream.synchronize()


def transfers(engine: Engine, nbytes: int, rounds: int, peers: Sequence[str]) -> list[Row]:
    """GB/s between an ordinary array and the GPU. Pinned memory shows the most that can be had."""
    cuda, rows = import_cuda(), []
    stream, pinned = cuda.Stream(non_blocking=True), cuda.alloc_pinned_memory(nbytes)
    on_gpu = cuda.MemoryPool().malloc(nbytes)

    def bare(copy: Callable[..., None], size: int) -> None:
        copy(pinned.ptr, size, stream)
        stream.synchronize()

    with contextlib.closing(CudaProcess()) as behind_a_process:
        engines = {"in process": engine, "through a process": Engine(gpu=behind_a_process)}
        for size in (nbytes // 256, nbytes // 16, nbytes):
            x = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8).copy()
            up = {"pinned": functools.partial(bare, on_gpu.copy_from_host_async, size)}
            down = {"pinned": functools.partial(bare, on_gpu.copy_to_host_async, size)}
            for name, one in engines.items():
                up[name], down[name] = functools.partial(one.put, x), one.put(x).numpy
                if not np.array_equal(down[name](), x):
                    raise WrongResultError(f"{size} bytes came back changed, {name}")
            if "torch" in peers:
                tensor = importlib.import_module("torch").from_numpy(x)
                up["torch"], down["torch"] = tensor.cuda, tensor.cuda().cpu
            for direction, calls in {"to the GPU": up, "to the host": down}.items():
                seconds = interleaved(calls, rounds=rounds, sample_seconds=_SAMPLE_SECONDS)
                rates = {name: size / each / 1e9 for name, each in seconds.items()}
                rows.append({"direction": direction, "MiB": size / 2**20} | rates)
    return rows


def _in_ms(seconds: dict[str, float]) -> Row:
    row = {name: 1e3 * each for name, each in seconds.items()}
    peers = [name for name in seconds if name != "kernelmill"]
    return row | {f"vs {name}": seconds[name] / seconds["kernelmill"] for name in peers}
