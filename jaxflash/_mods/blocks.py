"""The operand `blocks`, which holds whether each block of queries sees each block of keys.

Query `i` of head `h` sees key `j` if `blocks[h // block_heads, i // rows, j // keys]`, where
`(rows, keys)` is the `block_size`. Both `h` and `i` are the caller's, so sharding splits only the
batch axes.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._core import checks
from jaxflash._core.mod import Mod
from jaxflash._core.operands import Arrays, Options, Shape, ceiling
from jaxflash._mods.block_mask import BlockMask
from jaxflash._mods.sharded import replicated
from jaxflash._mods.tracing import INDEX, trace_open


def operand(mask: BlockMask, sizes: Shape, key_heads: int) -> jax.Array:
    """Checks a mask of blocks against a call's (B, N, T, S)."""
    (batch, heads, queries, keys), given = sizes, mask.blocks
    if given is None:
        given = mask.indices
    if given is None or mask.block_size is None:
        raise ValueError(
            "block_mask must come from create_block_mask, BlockMask.from_blocks or "
            "BlockMask.from_indices"
        )
    rows, columns = ceiling(queries, mask.block_size[0]), ceiling(keys, mask.block_size[1])
    allowed = [(1, batch), (1, heads, key_heads), (rows,), (columns,)]
    if mask.blocks is None:
        allowed[3] = given.shape[-1:]
    if given.ndim != 4 or any(x not in own for x, own in zip(given.shape, allowed, strict=True)):
        last = "k" if mask.blocks is None else columns
        raise ValueError(
            f"for {queries} queries and {keys} keys in blocks of {mask.block_size}, block_mask "
            f"must have shape [1 or B, 1 or N or K, {rows}, {last}] with B = {batch}, N = {heads} "
            f"and K = {key_heads}, got {given.shape}"
        )
    return _scatter(checks.to_int32(given), columns) if mask.blocks is None else given


def _scatter(indices: jax.Array, columns: int) -> jax.Array:
    """Skipped indices go to one more column."""
    indices = replicated(indices)
    places = jnp.where((indices < 0) | (indices > columns), columns, indices)
    rows = [jax.lax.broadcasted_iota(jnp.int32, indices.shape, axis) for axis in range(3)]
    hidden = jnp.zeros((*indices.shape[:3], columns + 1), bool)
    return hidden.at[*rows, places].set(True)[..., :columns]


def fold(arrays: Arrays, options: Options) -> tuple[Arrays, Options]:
    """The same call with its blocks in its `mask_mod`, for kernels that do not read them."""
    if options.block_size is None:
        return arrays, options
    rest = dict(arrays)
    blocks, first = rest.pop("blocks"), rest.pop("first_queries", None)
    added = [blocks.reshape(*blocks.shape[:-3], -1)]
    # What to add to a position, beside the static offset's opposite, for the caller's index.
    if (offsets := arrays.get("query_offsets")) is not None:
        first = -offsets if first is None else first - offsets
    if first is not None:
        added.append(first[..., None])
    mod = _with_blocks(options, blocks.shape[-3:], first is not None)
    rest |= zip(list(mod.operands)[-len(added) :], added, strict=True)
    return rest, dataclasses.replace(options, mask_mod=mod, block_size=None, block_heads=1)


@functools.lru_cache(maxsize=256)
def _with_blocks(options: Options, grid: Shape, is_shifted: bool) -> Mod:
    assert options.block_size is not None
    inner, (rows, keys) = options.mask_mod, options.block_size
    types = list(inner.operands.values()) if inner else []
    count = len(types)

    def mask_mod(captured: list[jax.Array], *indices: jax.Array) -> jax.Array:
        _, h, q_idx, kv_idx = indices
        i = q_idx - np.int32(options.query_offset) if options.query_offset else q_idx
        i = i + captured[count + 1] if is_shifted else i
        places = [
            (h if grid[0] != 1 else np.int32(0), options.block_heads),
            (i, rows),
            (kv_idx, keys),
        ]
        starts = [jax.lax.div(index, np.int32(size)) for index, size in places]
        block = jax.lax.dynamic_slice(
            captured[count], starts, (1, 1, 1), allow_negative_indices=False
        )
        is_visible = jnp.squeeze(block)
        return is_visible & inner(captured[:count], *indices) if inner else is_visible

    types += [jax.ShapeDtypeStruct(grid, bool), *[INDEX] * is_shifted]
    return trace_open(mask_mod, types, bool(inner and inner.has_x64))
