"""`varlen_attention`: packed sequences as one batch entry with segment ids."""

import functools
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash._attention.results import Presented, present
from jaxflash._core import checks
from jaxflash._core.arguments import arrange, check
from jaxflash._core.keywords import Implementation, MaskMod, ScoreMod, VarlenOptions, Window
from jaxflash._core.operands import Arrays, Options, is_empty, needs_positions
from jaxflash._mods import arguments as mod_arguments
from jaxflash._mods.arguments import Mods
from jaxflash._native import packed
from jaxflash._primitives.derivatives import attend

# Up to here each token is compared with each offset: one kernel, where a cumulative sum is several.
_FEW_SEQUENCES = 128


@overload
def varlen_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[False] = False,
    **options: Unpack[VarlenOptions],
) -> jax.Array: ...


@overload
def varlen_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = False,
    **options: Unpack[VarlenOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def varlen_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    return_residual: bool,
    return_max_logits: Literal[False] = False,
    **options: Unpack[VarlenOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


@overload
def varlen_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[True],
    **options: Unpack[VarlenOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def varlen_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[True],
    **options: Unpack[VarlenOptions],
) -> tuple[jax.Array, jax.Array, jax.Array]: ...


@overload
def varlen_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    return_residual: bool = False,
    return_max_logits: bool,
    **options: Unpack[VarlenOptions],
) -> Presented: ...


def varlen_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: Window = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    return_max_logits: bool = False,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    deterministic_backward: bool = False,
    batch_invariant: bool = False,
    descale: tuple[ArrayLike, ArrayLike, ArrayLike] | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
) -> Presented:
    """Attention within each of several sequences that lie end to end.

    Each sequence's last query is aligned with its last key, as in FlashAttention. Sequences may be
    empty, and tokens past the last offset are padding. No maximum length is needed, and new offsets
    of the same shape never recompile. The options not listed are those of `dot_product_attention`.

    Args:
        query: `[total queries,N,H]`.
        key: `[total keys,K,H]`.
        value: `[total keys,K,Hv]`.
        cu_seqlens_q: Integers `[sequences + 1]`. Sequence `s` has the queries from
            `cu_seqlens_q[s]` up to `cu_seqlens_q[s + 1]`. An offset that falls counts as the
            largest so far, so zeros or -1 can pad the offsets to a fixed shape. Traced offsets are
            clamped to the array.
        cu_seqlens_k: The same for the keys and values.
        alibi_slopes: `[N]`.
        descale: For float8_e4m3fn alone: factors `(query, key, value)`, each a scalar or `[K]`.
        mask_mod: As in `dot_product_attention`. `b` is the sequence, `kv_idx` counts from its first
            key, and its last query has the position of its last key.
        score_mod: Likewise.

    Returns:
        The output `[total queries,N,Hv]`. `return_residual` appends the log-sum-exp and
            `return_max_logits` the largest logits, each `[total queries,N]`.

    Raises:
        ValueError: If offsets that are known while tracing do not start at 0, or leave the array.
    """
    query, key, value = _tokens("query", query), _tokens("key", key), _tokens("value", value)
    query_bounds = _bounds("cu_seqlens_q", cu_seqlens_q, "query", query.shape[0])
    key_bounds = _bounds("cu_seqlens_k", cu_seqlens_k, "key", key.shape[0])
    if query_bounds.shape != key_bounds.shape:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must both have shape [sequences + 1], "
            f"got {query_bounds.shape} and {key_bounds.shape}"
        )
    arrays, options = check(
        query,
        key,
        value,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        implementation=implementation,
        query_offset=0,  # Each sequence gets a shift of its own.
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        deterministic_backward=deterministic_backward,
        batch_invariant=batch_invariant,
        return_max_logits=return_max_logits,
        descale=descale,
    )
    is_aligned = cu_seqlens_q is cu_seqlens_k and query.shape[0] == key.shape[0]
    return_residual = checks.flag("return_residual", return_residual)
    bounds = {"query": query_bounds, "key": key_bounds}
    mods = mod_arguments.check(query.dtype, mask_mod, score_mod)
    return _varlen_attention(arrays, bounds, mods, options, is_aligned, return_residual)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _varlen_attention(
    arrays: Arrays,
    bounds: Arrays,
    mods: Mods,
    options: Options,
    is_aligned: bool,
    return_residual: bool,
) -> Presented:
    operands = arrange(arrays)
    totals = {side: arrays[side].shape[0] for side in bounds}
    bounds = {side: _rising(bounds[side], totals[side]) for side in bounds}
    # Entry s + 1 moves sequence s's last query onto its last key. Padding gets the zero.
    shifts = jnp.pad((bounds["key"] - bounds["query"])[1:], (1, 0))
    for side, offsets in bounds.items():
        segments = _segment_ids(offsets, totals[side])
        operands[f"{side}_segments"], operands[f"{side}_lengths"] = segments[None], offsets[-1:]
        if needs_positions(operands, options) and not is_aligned:
            operands[f"{side}_shifts"] = shifts[segments + 1][None]
    if any(mods) and not is_empty(operands):
        mods = _within_sequences(mods, operands, bounds)
        operands, options = mod_arguments.attach(mods, operands, options)
    elif packed.gains(totals["query"], totals["key"], bounds["key"].size - 1):
        operands |= {f"{side}_starts": offsets[None] for side, offsets in bounds.items()}
    return present(attend(operands, options), 3, return_residual)


def _within_sequences(mods: Mods, operands: Arrays, bounds: Arrays) -> Mods:
    """The functions, of indices into the packed arrays. Each side's terms depend on it alone."""
    sequences, key_sequences = (
        jnp.maximum(operands[f"{side}_segments"][0], 0) for side in ("query", "key")
    )
    starts, ends = bounds["key"], jnp.roll(bounds["key"], -1)
    origins = jnp.roll(bounds["query"], -1) - (ends - starts)  # where position 0 would lie
    positions = jnp.arange(sequences.size, dtype=jnp.int32) - origins[sequences]
    key_positions = jnp.arange(key_sequences.size, dtype=jnp.int32) - starts[key_sequences]

    def indices(_: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> tuple[jax.Array, ...]:
        load = functools.partial(
            jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
        )
        return load(sequences, i), h, load(positions, i), load(key_positions, j)

    return mod_arguments.reindex(mods, indices, operands["query"].dtype)


def _tokens(name: str, value: object) -> jax.Array:
    array = checks.as_array(name, value)
    if array.ndim != 3:
        raise ValueError(
            f"{name} must have shape [total tokens, heads, head size], got {array.shape}. "
            "For arrays with a batch axis, use dot_product_attention with segment_ids."
        )
    return array


def _bounds(name: str, value: object, tokens: str, total: int) -> jax.Array:
    """Offsets that are known are checked. Traced ones are clamped to the array."""
    bounds = checks.integer_array(name, value)
    if bounds.ndim != 1 or bounds.shape[0] == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], got {bounds.shape}")
    if all(map(_is_known, jax.tree.leaves(value))):
        known = np.asarray(jax.device_get(value))
        if known[0] != 0:
            raise ValueError(
                f"{name} must start at 0, got {known}. "
                "It holds offsets: a zero, then the cumulative sum of the lengths."
            )
        if isinstance(total, int) and known.max() > total:
            raise ValueError(f"{name} ends at {known.max()}, but {tokens} has only {total} tokens")
    return bounds


def _is_known(value: object) -> bool:
    return not isinstance(value, jax.core.Tracer) and getattr(value, "is_fully_addressable", True)


def _rising(bounds: jax.Array, total: int) -> jax.Array:
    """Each offset within the array, and at least as large as those before it."""
    return jax.lax.cummax(jnp.clip(checks.to_int32(bounds), 0, total))


def _segment_ids(bounds: jax.Array, total: int) -> jax.Array:
    """Each token's sequence, or -1 for a token in none."""
    if isinstance(bounds.size, int) and bounds.size <= _FEW_SEQUENCES:
        tokens = jnp.arange(total, dtype=jnp.int32)
        ids = jnp.sum(bounds[None, :] <= tokens[:, None], 1, jnp.int32) - 1
    else:
        starts = jnp.zeros(total + 1, jnp.int32).at[bounds].add(1)[:total]
        ids = jnp.cumsum(starts, dtype=jnp.int32) - 1
    return jnp.where(ids < bounds.size - 1, ids, -1)
