"""From the public arguments to a call's operands, with one batch axis, and its options."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash import _checks, _dropout
from jaxflash._operands import LARGEST_OFFSET, Arrays, Options, Shape, needs_positions, real_type


def prepare(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: Any = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    implementation: Any = None,
    query_offset: Any = 0,
    segment_ids: Any = None,
    softcap: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_key: Any = None,
    deterministic_backward: Any = False,
) -> tuple[Arrays, Options]:
    """Checks the arguments of `dot_product_attention`."""
    query = _checks.as_array("query", query)
    batched = query.ndim == 4
    operands = {
        "query": _tokens("query", query, "T,N,H"),
        "key": _tokens("key", key, "S,K,H"),
        "value": _tokens("value", value, "S,K,Hv"),
    }
    _checks.check_tokens(*operands.values())
    batch, queries, heads, head_size = operands["query"].shape
    keys, real = operands["key"].shape[1], real_type(query.dtype)

    if bias is not None:
        bias = _checks.float_array("bias", bias, ". Pass which keys are visible as mask=...")
        bias = _pairs("bias", bias, (batch, heads, queries, keys))
        operands["bias"] = jnp.asarray(bias, bias.dtype if bias.dtype == query.dtype else real)
    if mask is not None:
        mask = _pairs("mask", _checks.as_array("mask", mask), (batch, heads, queries, keys))
        operands["mask"] = mask.astype(bool)

    if isinstance(scale, jax.Array):
        _checks.check_shape("scale", scale, {"[]": ()})
        if not jnp.isdtype(scale.dtype, ("real floating", "integral")):
            raise TypeError(f"scale must be a real number, got dtype {scale.dtype}")
        operands["scales"], scale = scale.astype(real).reshape(1), 1.0
    scale = head_size**-0.5 if scale is None else _checks.number("scale", scale)

    if alibi_slopes is not None:
        allowed = {"[N]": (heads,), "[B,N]": (batch, heads)}
        operands["alibi_slopes"] = _per_head("alibi_slopes", alibi_slopes, allowed, real)
    if sinks is not None:
        operands["sinks"] = _per_head("sinks", sinks, {"[N]": (heads,)}, real)

    allowed = {"[B]": (batch,)} | ({} if batched else {"[]": ()})
    if query_seq_lengths is not None:
        operands["query_lengths"] = _per_entry("query_seq_lengths", query_seq_lengths, allowed)
    if key_value_seq_lengths is not None:
        name = "key_value_seq_lengths"
        operands["key_lengths"] = _per_entry(name, key_value_seq_lengths, allowed)
    if segment_ids is not None:
        operands |= _segments(segment_ids, batch, queries, keys, batched)

    offsets = None
    if isinstance(query_offset, bool) or not isinstance(query_offset, int | np.integer):
        offsets = _per_entry("query_offset", query_offset, {"[]": (), "[B]": (batch,)})
        query_offset = 0
    elif abs(int(query_offset)) > LARGEST_OFFSET:
        raise ValueError(f"query_offset must be at most 2**34 in size, got {query_offset}")

    if rate := _checks.dropout_rate(dropout_rate):
        dropout_key = _checks.dropout_key(dropout_key, rate)
        operands["dropout_seeds"] = _dropout.head_seeds(dropout_key, batch, heads)

    left, right = _checks.window(local_window_size)
    options = Options(
        implementation=_checks.implementation(implementation),
        scale=scale,
        softcap=_checks.softcap(softcap),
        window_left=left,
        window_right=0 if _checks.flag("is_causal", is_causal) else right,
        query_offset=int(query_offset),
        dropout_rate=rate,
        deterministic=_checks.flag("deterministic_backward", deterministic_backward),
    )
    if offsets is not None and needs_positions(operands, options):
        operands["query_offsets"] = offsets
    return operands, options


def _tokens(name: str, value: Any, letters: str) -> jax.Array:
    array = _checks.as_array(name, value)
    if array.ndim not in (3, 4):
        hint = ". Use jax.vmap for more batch axes" if array.ndim > 4 else ""
        raise ValueError(
            f"{name} must have shape [B,{letters}] or [{letters}], got {array.shape}{hint}"
        )
    return array if array.ndim == 4 else array[None]


def _pairs(name: str, array: jax.Array, full: Shape) -> jax.Array:
    shape = (1,) * (4 - array.ndim) + array.shape
    if len(shape) > 4 or any(size not in (1, goal) for size, goal in zip(shape, full, strict=True)):
        hints = {
            (full[0], full[3]): f". For a [B,S] array, pass {name}[:, None, None, :]",
            (full[0], full[2], full[3]): f". For a [B,T,S] array, pass {name}[:, None]",
        }
        raise ValueError(
            f"{name} must broadcast to [B,N,T,S] = {full}, got {array.shape}"
            + hints.get(array.shape, "")
        )
    return array.reshape(shape)


def _per_head(name: str, value: Any, allowed: dict[str, Shape], real: np.dtype) -> jax.Array:
    array = _checks.float_array(name, value)
    _checks.check_shape(name, array, allowed, ". N counts the query's heads")
    array = array.astype(real)
    return array if array.ndim == 2 else array[None]


def _per_entry(name: str, value: Any, allowed: dict[str, Shape]) -> jax.Array:
    array = _checks.int32_array(name, value)
    _checks.check_shape(name, array, allowed)
    return array if array.ndim == 1 else array[None]


def _segments(ids: Any, batch: int, queries: int, keys: int, batched: bool) -> Arrays:
    is_pair = isinstance(ids, tuple) or (
        isinstance(ids, list) and len(ids) == 2 and all(hasattr(side, "shape") for side in ids)
    )
    if is_pair and len(ids) != 2:
        raise ValueError(f"segment_ids must be an array or a pair of them, got {len(ids)} items")
    if not is_pair and queries != keys:
        raise ValueError(
            f"segment_ids is one array, but there are {queries} queries and {keys} keys. "
            "Pass a pair (query ids [B,T], key ids [B,S])."
        )
    operands = {}
    sides = (("query_segments", "T", queries), ("key_segments", "S", keys))
    for index, (operand, letter, size) in enumerate(sides):
        name = f"segment_ids[{index}]" if is_pair else "segment_ids"
        array = _checks.int32_array(name, ids[index] if is_pair else ids)
        allowed = {f"[B,{letter}]": (batch, size)} | ({} if batched else {f"[{letter}]": (size,)})
        _checks.check_shape(name, array, allowed)
        operands[operand] = array if array.ndim == 2 else array[None]
    return operands
