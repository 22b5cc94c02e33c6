"""A case's mask function, as a user of PyTorch's FlexAttention would pass it."""

import functools
import math
from collections.abc import Callable

from benchmarks.core.contender import Tensor, Tensors
from benchmarks.dense.cases import Case


def takes(case: Case, platform: str) -> bool:
    return platform == "gpu" and bool(case.prefix or case.first_keys or case.neighbours)


def sees(case: Case, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    if case.prefix:
        return (kv_idx < case.prefix) | (kv_idx <= q_idx)
    if case.first_keys:
        return (kv_idx <= q_idx) & ((kv_idx < case.first_keys) | (q_idx - kv_idx <= case.window))
    side, reach = math.isqrt(case.length), case.neighbours // 2

    def is_near(own: Tensor, other: Tensor) -> Tensor:
        return abs(own.clip(reach, side - 1 - reach) - other) <= reach

    return is_near(q_idx // side, kv_idx // side) & is_near(q_idx % side, kv_idx % side)


@functools.cache
def _compiled(case: Case) -> Callable[..., Tensor]:
    """Its block mask is built here, and so is not timed."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return sees(case, q_idx, kv_idx)

    block_mask = create_block_mask(mask_mod, None, None, case.length, case.key_length)
    torch.cuda.empty_cache()
    return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=block_mask)


def attend(case: Case, arrays: Tensors, *tokens: Tensor) -> Tensor:
    return _compiled(case)(*(array.transpose(1, 2) for array in tokens)).transpose(1, 2)
