"""Hands buffers to PyTorch's peers and back, without copies."""

import jax

from benchmarks.core.cases import FP8
from benchmarks.core.contender import Tensor


def to_torch(array: jax.Array) -> Tensor:
    import torch

    if array.dtype == FP8:  # which older versions of DLPack lack
        return to_torch(array.view("uint8").block_until_ready()).view(torch.float8_e4m3fn)
    return torch.from_dlpack(array)


def from_torch(tensor: Tensor) -> jax.Array:
    return jax.dlpack.from_dlpack(tensor.detach().contiguous())
