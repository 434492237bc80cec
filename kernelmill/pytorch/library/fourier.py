"""Fourier transforms. ATen divides by 1, by the root of the length, or by the length."""

from kernelmill.pytorch.rules import Sizes, Tensor, helper, implements, np


@helper
def norm_for(normalization: int, forward: bool) -> str:
    return ("backward", "ortho", "forward")[normalization if forward else 2 - normalization]


@implements("_fft_c2c")
def transformed(x: Tensor, dim: Sizes, normalization: int, forward: bool) -> Tensor:
    transform = np.fft.fftn if forward else np.fft.ifftn
    return transform(x, axes=dim, norm=norm_for(normalization, forward))


@implements("_fft_r2c")
def transformed_from_real(x: Tensor, dim: Sizes, normalization: int, onesided: bool) -> Tensor:
    transform = np.fft.rfftn if onesided else np.fft.fftn
    return transform(x, axes=dim, norm=norm_for(normalization, True))


@implements("_fft_c2r", ignores="last_dim_size")
def transformed_to_real(x: Tensor, dim: Sizes, normalization: int, shape: Sizes) -> Tensor:
    return np.fft.irfftn(x, [shape[axis] for axis in dim], dim, norm_for(normalization, False))
