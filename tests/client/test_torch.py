"""Real PyTorch tensors. PyTorch is no dependency, so these run only where it is installed."""

import ml_dtypes
import numpy as np
import pytest

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "int64", "complex64"])
def test_a_transposed_tensor(client, name):
    x = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    got = client.run("Neg", x.T)
    assert got.dtype.name == name
    assert got.tolist() == [[0, -3], [-1, -4], [-2, -5]]


def test_lazy_views_gradients_and_scalars(client):
    assert client.run("Identity", torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]
    assert client.run("Identity", torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]
    assert client.run("Neg", torch.ones(2, requires_grad=True) * 2).tolist() == [-2, -2]
    assert client.run("Neg", torch.tensor(1.5, dtype=torch.bfloat16)) == -1.5


def test_torchs_dtypes_and_shapes_describe_a_kernel(client):
    x = torch.empty(4, 8, dtype=torch.bfloat16, device="meta")
    by_tensor = client.compile("Neg", [x])
    assert by_tensor.id == client.compile("Neg", dtype=x.dtype, shape=x.shape).id
    assert client.run("Cast", np.float32([1]), to=x.dtype).dtype == ml_dtypes.bfloat16
