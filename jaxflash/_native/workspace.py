"""The CUDA calls' scratch memory, in the sizes that docs/native-interface.md fixes."""

import math

import jax
import numpy as np

from jaxflash._core.operands import Arrays, ceiling, head_sizes, name_of, real_type
from jaxflash._native.heads import are_large
from jaxflash._native.programs import Programs

# A forward call splits its keys among blocks when it has few queries and many keys.
_FEW_QUERIES = 128
_MANY_KEYS = 512

_ROWS_PER_SPLIT = 16
_KEYS_PER_TILE = 64
_MOST_SPLITS = 2048
# With large heads in 16 bits, a block's warps share their keys, and a multiprocessor has one block.
_TILES_PER_BLOCK = 4
_MOST_SPLITS_OF_LARGE_HEADS = 528

_MASK_BLOCK = 64
_BLOCK_BYTES_PER_TOKEN = 16


def forward(buffers: Arrays, mods: Programs) -> jax.ShapeDtypeStruct:
    batch, queries = buffers["query"].shape[:2]
    keys = buffers["key"].shape[1]
    size = _for_masks(buffers) + _for_mods(buffers, mods, batch, keys)
    is_static = all(isinstance(extent, int) for extent in (batch, queries, keys))
    is_thin = is_static and queries <= _FEW_QUERIES and keys >= _MANY_KEYS
    if is_thin and "query_segments" not in buffers:
        size += 2048 + 32 * batch + _for_partial_results(buffers, batch, keys)
    size += _for_copies(buffers, ("key", "value"))
    if buffers["query"].dtype.itemsize == 1:  # Hopper's FP8 kernels transpose the values.
        size += batch * ceiling(keys, 16) * 16 * math.prod(buffers["value"].shape[2:])
    return _bytes(size)


def backward(buffers: Arrays, mods: Programs) -> jax.ShapeDtypeStruct:
    copies = _for_copies(buffers, ("query", "key", "output_cotangent", "lse"))
    masks = _for_masks(buffers) + _for_mods(buffers, mods, *buffers["key"].shape[:2])
    batch, _, heads, _ = buffers["query"].shape
    progress = 8 * batch * heads
    return _bytes(masks + _size_of(buffers["lse"]) + progress + copies)


def tangent(buffers: Arrays, mods: Programs) -> jax.ShapeDtypeStruct:
    copies = _for_copies(buffers, ("key", "value", "key_tangent", "value_tangent"))
    masks = _for_masks(buffers) + _for_mods(buffers, mods, *buffers["key"].shape[:2])
    return _bytes(masks + copies)


def paged(buffers: Arrays, mods: Programs) -> jax.ShapeDtypeStruct:
    (batch,) = buffers["context_lengths"].shape
    pages = buffers["block_tables"].shape[1] if "block_tables" in buffers else 1
    tokens = math.prod(buffers["query"].shape[:2])
    keys = pages * buffers["key_cache"].shape[1]
    size = _for_partial_results(buffers, batch, keys) + _for_mods(buffers, mods, batch, keys)
    return _bytes(4096 + 32 * batch + 8 * (tokens // 32) + size)


def _size_of(array: jax.Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _bytes(size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), np.uint8)


def _for_masks(buffers: Arrays) -> int:
    batch, queries = buffers["query"].shape[:2]
    size = 2048
    if "query_segments" in buffers:
        size += 17 * batch * (queries + buffers["key"].shape[1]) + 16 * batch
    if "mask" in buffers:
        *planes, rows, columns = buffers["mask"].shape
        size += math.prod(planes) * ceiling(rows, _MASK_BLOCK) * ceiling(columns, _MASK_BLOCK)
    return size


def _for_mods(buffers: Arrays, mods: Programs, batch: int, keys: int) -> int:
    """The captures' table, and what a mask function does to each block of pairs."""
    if "mask_program" not in mods.attributes:
        return 4096 if mods.attributes else 0
    entries, queries, heads, _ = buffers["query"].shape
    strips = entries * ceiling(queries, _MASK_BLOCK) + batch * ("query_starts" in buffers)
    width = ceiling(keys, _MASK_BLOCK)
    finest = strips * (heads if mods.masks_by_head else 1) * width
    most = _BLOCK_BYTES_PER_TOKEN * heads * (entries * queries + batch * keys)
    return 4096 + 8 * (strips + batch * width) + jax.core.min_dim(finest, most)


def _for_copies(buffers: Arrays, names: tuple[str, ...]) -> int:
    """Finite ones, on which the kernels run again if one segment's NaN has reached another."""
    if "query_segments" not in buffers:
        return 0
    return 1024 + sum(_size_of(buffers[name]) for name in names)


def _for_partial_results(buffers: Arrays, batch: int, keys: int) -> int:
    least = jax.core.min_dim
    _, queries, heads, _ = buffers["query"].shape
    key_heads, (_, value_size) = buffers[name_of("key", buffers)].shape[-2], head_sizes(buffers)
    group = heads // key_heads
    row_tiles = ceiling(least(queries, _FEW_QUERIES) * group, _ROWS_PER_SPLIT)
    most = _MOST_SPLITS
    if are_large(buffers) and buffers["query"].dtype.itemsize <= 2:
        row_tiles = ceiling(row_tiles, _TILES_PER_BLOCK) * _TILES_PER_BLOCK
        most = _MOST_SPLITS_OF_LARGE_HEADS
    splits = least(most, batch * key_heads * row_tiles * ceiling(keys, _KEYS_PER_TILE))
    row = (value_size + 4) * real_type(buffers["query"].dtype).itemsize
    return 2 * splits * least(_ROWS_PER_SPLIT, queries * group) * row
