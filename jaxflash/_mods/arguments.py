"""From `mask_mod`, `score_mod` and `block_mask` to a call's operands and options.

As in _core/arguments.py, `check` comes before the jitted call and `attach` within it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash._core.keywords import MaskMod, ScoreMod
from jaxflash._core.operands import Arrays, Options, is_empty, real_type
from jaxflash._mods import blocks
from jaxflash._mods.block_mask import BlockMask
from jaxflash._mods.sharded import replicated
from jaxflash._mods.tracing import Closure, trace_mask, trace_score

_INT32 = np.iinfo(np.int32)


class Mods(NamedTuple):
    mask: Closure | None = None
    score: Closure | None = None
    block_mask: BlockMask | None = None

    def reads(self, scalar: str) -> bool:
        return any(scalar in function.mod.reads for function in self[:2] if function)


def check(
    dtype: np.dtype,
    mask_mod: MaskMod | None,
    score_mod: ScoreMod | None,
    block_mask: BlockMask | None = None,
) -> Mods:
    """`dtype` is the query's."""
    if isinstance(mask_mod, BlockMask):
        raise TypeError(
            "mask_mod must be a function, got a BlockMask. Pass it as the block_mask of "
            "dot_product_attention."
        )
    mask = None if mask_mod is None else trace_mask(mask_mod)
    score = None if score_mod is None else trace_score(score_mod, real_type(dtype))
    if block_mask is not None and (held := block_mask.mask_mod) is not None:
        if held.mod.has_x64 and not jax.config.jax_enable_x64:
            raise ValueError(
                "block_mask was made with jax_enable_x64, which this call lacks. Make it again "
                "under the call's setting."
            )
        mask = held if mask is None else _both(held, mask)
    return Mods(mask, score, block_mask)


def refuse_misplaced(bias: object, mask: object) -> None:
    """For the arguments that take arrays."""
    if callable(bias):
        raise TypeError("bias must be an array, got a function. Pass it as score_mod.")
    if callable(mask):
        raise TypeError("mask must be an array, got a function. Pass it as mask_mod.")
    if isinstance(mask, BlockMask):
        raise TypeError("mask must be an array, got a BlockMask. Pass it as block_mask.")


def _both(first: Closure, second: Closure) -> Closure:
    return trace_mask(lambda *indices: first(*indices) & second(*indices))


def query_offset(block_mask: BlockMask | None, given: ArrayLike | None) -> ArrayLike | None:
    """The call's own offset, or else that of its block mask."""
    if block_mask is None:
        return given
    if not isinstance(block_mask, BlockMask):
        hint = ". Pass a function as mask_mod" if callable(block_mask) else ""
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}{hint}")
    own = block_mask.query_offset or block_mask.query_offsets
    if isinstance(own, int) and isinstance(given, int | np.integer) and own != given:
        raise ValueError(f"block_mask was made for query_offset={own}, but the call has {given}")
    return own if given is None else given


def reindex(mods: Mods, indices: Callable[..., tuple[jax.Array, ...]], dtype: np.dtype) -> Mods:
    """The functions, on `indices(b, h, q_idx, kv_idx)` in place of those."""
    mask, score, _ = mods
    return Mods(
        mask and trace_mask(lambda *own: mask(*indices(*own))),
        score and trace_score(lambda x, *own: score(x, *indices(*own)), real_type(dtype)),
    )


def attach(
    mods: Mods, operands: Arrays, options: Options, slices: int = 1
) -> tuple[Arrays, Options]:
    """Adds to a call's operands, which have one batch axis, and to its options.

    The operands hold one of the sequence's equal `slices`.
    """
    batch, queries, heads, _ = operands["query"].shape
    queries *= slices
    mask, score = mods.mask, mods.score
    added: Arrays = {}
    if mods.block_mask is not None:
        added, options = _attach_blocks(mods.block_mask, operands, options, slices)
    if not (mask or score or added) or is_empty(operands):
        return operands, dataclasses.replace(options, block_size=None)

    last = options.query_offset + (queries - 1 if isinstance(queries, int) else 0)
    if options.query_offset < _INT32.min or last > _INT32.max:
        raise ValueError(
            "with mask_mod, score_mod or block_mask, every position must fit int32, got "
            f"query_offset={options.query_offset} and {queries} queries"
        )
    for function in filter(None, (mask, score)):
        for (name, own), array in zip(
            function.mod.operands.items(), function.captured, strict=True
        ):
            array = replicated(array if function is score else jax.lax.stop_gradient(array))
            added[name] = array.astype(own.dtype).reshape(1, array.size)
    if mods.reads("b") and "query_starts" in operands and "context_lengths" in operands:
        sequences = operands["context_lengths"].shape[-1]
        added["sequence_indices"] = jnp.arange(sequences, dtype=jnp.int32)[None]
    elif mods.reads("b"):
        added["batch_indices"] = jnp.arange(batch, dtype=jnp.int32)
    if mods.reads("h") or ("blocks" in added and added["blocks"].shape[1] != 1):
        added["query_heads"] = jnp.arange(heads, dtype=jnp.int32)[None]
    return operands | added, dataclasses.replace(
        options, mask_mod=mask.mod if mask else None, score_mod=score.mod if score else None
    )


def _attach_blocks(
    mask: BlockMask, operands: Arrays, options: Options, slices: int
) -> tuple[Arrays, Options]:
    batch, queries, heads, _ = operands["query"].shape
    _, keys, key_heads, _ = operands["key"].shape
    sizes = (batch, heads, slices * queries, slices * keys)
    if mask.shape is None:
        array = blocks.operand(mask, sizes, key_heads)
        shared = heads // array.shape[1]
        return {"blocks": array}, dataclasses.replace(
            options, block_size=mask.block_size, block_heads=shared
        )
    outer = zip(mask.shape[:2], sizes, strict=False)
    if mask.shape[2:] != sizes[2:] or any(own not in (None, 1, size) for own, size in outer):
        raise ValueError(
            f"block_mask was made for (B, N, T, S) = {mask.shape}, but the call has {sizes}"
        )
    return {}, options
