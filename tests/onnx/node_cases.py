"""ONNX's own node tests, and the judging of an engine's answers to them."""

import functools
import warnings

import numpy as np
import onnx
import scipy.special
from onnx.backend.test.loader import load_model_tests

from compiler.errors import ProgramError


def _inverse_dft(x, axis=1):
    y = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=int(axis))
    return np.stack([y.real, y.imag], -1)


def _attention(q, k, v, visible=True):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    return scipy.special.softmax(np.where(visible, scores, -np.inf), -1) @ v


def _causal_attention(q, k, v):
    return _attention(q, k, v, np.tri(q.shape[-2], k.shape[-2]))


# The answers stored for these carry rounding errors of their own, which with ours pass the suite's
# tolerance. They are held to that tolerance of the float64 answer, and not counted as passed.
RECOMPUTED = {
    "dft_inverse": _inverse_dft,
    "dft_inverse_opset19": _inverse_dft,
    "attention_4d_causal_fp16": _causal_attention,
    "attention_4d_causal_fp16_expanded": _causal_attention,
}
# The CPU passes this one, whose stored answer is up to 1.4 ulps off. Tensor cores round the weights
# to halves, and are then within 0.9 ulps of the float64 answer, but on its other side.
_RECOMPUTED_ON = {"cpu": RECOMPUTED, "gpu": RECOMPUTED | {"attention_4d_fp16": _attention}}
# The answers stored for these are one draw from NumPy's generator, so only their types are checked.
# They are not counted as passed. test_random.py checks the distributions.
DRAWN = {
    *(f"bernoulli{x}{y}" for x in ("", "_double", "_seed") for y in ("", "_expanded")),
    *(f"training_dropout{x}" for x in ("", "_default", "_mask", "_default_mask")),
}


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def _expected(case, device):
    """The outputs for each of the case's sets of inputs."""
    if (compute := _RECOMPUTED_ON[device].get(case.name.removeprefix("test_"))) is None:
        return [outputs for _, outputs in case.data_sets]
    ((inputs, (stored,)),) = case.data_sets
    return [[compute(*(x.astype(np.float64) for x in inputs)).astype(stored.dtype)]]


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def refusal_of(engine, case, device="cpu"):
    """Run a case, and check its outputs as ONNX's runner does. None if it was not refused."""
    try:
        model = engine.load(case.model)
        answers = [model(*map(_array, inputs), device=device) for inputs, _ in case.data_sets]
    except ProgramError as error:
        return str(error)
    for answer, outputs in zip(answers, _expected(case, device), strict=True):
        results = answer if isinstance(answer, tuple) else (answer,)
        for result, expected in zip(results, map(_array, outputs), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            if case.name.removeprefix("test_") in DRAWN:
                continue
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(result, expected)
                continue
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            wide = np.complex128 if expected.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(result.astype(wide), expected.astype(wide), rtol, case.atol)
    return None
