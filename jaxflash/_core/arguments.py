"""From the public arguments to a call's operands, with one batch axis, and its options.

`check` computes nothing on a device and `arrange` can be jitted, so an eager call is one launch.
"""

from collections.abc import Mapping
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash._core import checks, dropout, segments
from jaxflash._core.keywords import CheckedOptions, PerHeadOptions
from jaxflash._core.operands import (
    LARGEST_OFFSET,
    LAYOUTS,
    Arrays,
    Options,
    Shape,
    needs_positions,
    output_type,
    real_type,
)


def check(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    has_mods: bool = False,
    return_max_logits: bool = False,
    **given: Unpack[CheckedOptions],
) -> tuple[Arrays, Options]:
    """Checks the arguments of `dot_product_attention`, and gives the arrays their names.

    Functions and block masks are left to _mods/arguments.py.
    """
    arrays = {
        "query": _tokens("query", query, "T,N,H"),
        "key": _tokens("key", key, "S,K,H"),
        "value": _tokens("value", value, "S,K,Hv"),
    }
    checks.check_tokens(*arrays.values())
    batched = arrays["query"].ndim == 4
    batch, queries, heads, head_size = checks.in_rank(4, arrays["query"].shape)
    _, keys, key_heads, _ = checks.in_rank(4, arrays["key"].shape)

    if bias is not None:
        arrays["bias"] = _pairs("bias", checks.bias(bias), (batch, heads, queries, keys))
    if mask is not None:
        arrays["mask"] = _pairs("mask", checks.mask(mask), (batch, heads, queries, keys))

    scale, scales = check_scale(given.get("scale"), batch, head_size)
    arrays |= scales
    if (descale := given.get("descale")) is not None:
        sizes = {"B": batch, "K": key_heads}
        factors = checks.descales(descale, "qkv", arrays["query"].dtype, sizes)
        arrays |= zip(("query_descales", "score_descales", "value_descales"), factors, strict=True)

    arrays |= check_per_head(given, batch, heads)

    allowed = {"[B]": (batch,)} | ({} if batched else {"[]": ()})
    if (lengths := given.get("query_seq_lengths")) is not None:
        arrays["query_lengths"] = integers("query_seq_lengths", lengths, allowed)
    if (lengths := given.get("key_value_seq_lengths")) is not None:
        arrays["key_lengths"] = integers("key_value_seq_lengths", lengths, allowed)
    if (segment_ids := given.get("segment_ids")) is not None:
        arrays |= segments.check(segment_ids, batch, queries, keys, batched)

    query_offset = given.get("query_offset")
    offsets, is_placed = None, query_offset is not None
    if query_offset is None:
        query_offset = 0
    elif isinstance(query_offset, bool) or not isinstance(query_offset, int | np.integer):
        offsets = integers("query_offset", query_offset, {"[]": (), "[B]": (batch,)})
        checks.refuse_wide_offsets(query_offset)
        query_offset = 0
    elif abs(int(query_offset)) > LARGEST_OFFSET:
        raise ValueError(f"query_offset must be at most 2**34 in size, got {query_offset}")

    if rate := checks.dropout_rate(given.get("dropout_rate", 0.0)):
        arrays["dropout_key"] = checks.dropout_key(given.get("dropout_key"), rate)

    left, right, windows = checks.window(given.get("local_window_size"))
    if windows is not None:
        arrays["windows"] = windows

    options = Options(
        implementation=checks.implementation(given.get("implementation")),
        scale=scale,
        softcap=checks.softcap(given.get("softcap")),
        window_left=left,
        window_right=0 if checks.flag("is_causal", given.get("is_causal")) else right,
        query_offset=int(query_offset),
        dropout_rate=rate,
        deterministic=checks.flag("deterministic_backward", given.get("deterministic_backward")),
        batch_invariant=checks.batch_invariant(
            given.get("batch_invariant"), given.get("implementation"), rate
        ),
        with_max_logits=checks.flag("return_max_logits", return_max_logits),
    )
    if needs_positions(arrays, options) and not is_placed:
        _refuse_fewer_queries(queries, keys)
    if offsets is not None and (needs_positions(arrays, options) or has_mods):
        arrays["query_offsets"] = offsets
    return arrays, options


def _refuse_fewer_queries(queries: int, keys: int) -> None:
    """Libraries differ on where they lie among the keys, and any place gives plausible numbers."""
    try:
        if queries >= keys:
            return
    except jax.errors.InconclusiveDimensionOperation:
        pass  # Symbolic lengths, of which the queries' may be the smaller.
    raise ValueError(
        f"with fewer queries (T = {queries}) than keys (S = {keys}), is_causal, local_window_size "
        f"and alibi_slopes need a query_offset. Pass query_offset=S - T (here {keys - queries}) to "
        "align the last query with the last key, as decoding and FlashAttention do, or "
        "query_offset=0 to align the first with the first, as jax.nn does."
    )


def check_scale(scale: ArrayLike | None, batch: int, head_size: int) -> tuple[float, Arrays]:
    """The scale that is known while tracing, and the operand for one that is not."""
    if scale is None:
        return head_size**-0.5, {}
    if not isinstance(scale, jax.Array) and np.ndim(scale) == 0:
        return checks.number("scale", scale), {}
    scales = checks.real_array("scale", scale)
    if scales.size != 1 and scales.shape != (batch, 1, 1, 1):
        raise ValueError(
            f"scale must be one number or have shape [B,1,1,1] = {(batch, 1, 1, 1)}, got shape "
            f"{scales.shape}. To scale each head or token, multiply the query."
        )
    return 1.0, {"scales": scales}


def check_per_head(given: PerHeadOptions, batch: int, heads: int) -> Arrays:
    """The operands that hold a number for each query head."""
    arrays: Arrays = {}
    if (slopes := given.get("alibi_slopes")) is not None:
        allowed = {"[N]": (heads,), "[B,N]": (batch, heads)}
        arrays["alibi_slopes"] = _per_head("alibi_slopes", slopes, allowed)
    if (sinks := given.get("sinks")) is not None:
        arrays["sinks"] = _per_head("sinks", sinks, {"[N]": (heads,)})
    return arrays


def arrange(arrays: Arrays) -> Arrays:
    """Gives checked arrays the rank and the dtype of operands."""
    query, operands = arrays["query"], {}
    for name, array in _join_descales(segments.narrow(arrays)).items():
        if name == "dropout_key":
            batch, _, heads, _ = checks.in_rank(4, query.shape)
            operands["dropout_seeds"] = dropout.head_seeds(array, batch, heads)
            continue
        layout = LAYOUTS[name]
        is_narrow_bias = name == "bias" and array.dtype == output_type(query.dtype)
        if name == "mask":
            array = array.astype(bool)
        elif not layout.differentiable:
            array = checks.to_int32(array)
        elif not (layout.has_head_dim or is_narrow_bias):
            array = _to_real(array, real_type(query.dtype), saturates=name == "bias")
        if name == "scales":
            array = array.reshape(array.size)
        operands[name] = jnp.expand_dims(array, range(1 + len(layout.axes) - array.ndim))
    for name in ("windows", "sequence_windows"):
        if name in operands:
            operands = _spoil_negative_window(operands, name)
    return operands


def _to_real(array: jax.Array, real: np.dtype, saturates: bool) -> jax.Array:
    cast = array.astype(real)
    if not saturates or array.dtype != np.float64 or real == np.float64:
        return cast
    # A finite bias hides no key, however low. The second term is zero, and carries the gradient.
    fixed, largest = jax.lax.stop_gradient(array), float(np.finfo(real).max)
    saturated = (jnp.clip(fixed, -largest, largest) + (array - fixed)).astype(real)
    return jnp.where(jnp.isfinite(array), saturated, cast)


def _spoil_negative_window(operands: Arrays, name: str) -> Arrays:
    """A traced side cannot be refused, so a negative one gives NaN.

    A NaN sink reaches every result of a row that sees a key, and costs no pass over the tokens.
    """
    others, query, windows = dict(operands), operands["query"], operands[name]
    is_negative, real = jnp.any(windows < 0, -1, keepdims=True), real_type(query.dtype)
    sinks = others.pop("sinks", jnp.full((1, query.shape[-2]), -jnp.inf, real))
    if name == "sequence_windows":
        sinks = sinks[:, None]
    spoiled = sinks + jnp.where(is_negative, real.type(np.nan), real.type(0))
    return others | {
        name: jnp.where(is_negative, np.iinfo(np.int32).max, windows),
        name.replace("windows", "sinks"): spoiled,
    }


def _join_descales(arrays: Arrays) -> Arrays:
    """The query's and the key's reach the scores only as their product."""
    if "query_descales" not in arrays:
        return arrays
    joined = dict(arrays)
    query, key = (
        jnp.atleast_2d(joined.pop(name)).astype(np.float32)
        for name in ("query_descales", "score_descales")
    )
    return joined | {"score_descales": query * key}


def _tokens(name: str, value: object, letters: str) -> jax.Array:
    array = checks.as_array(name, value)
    if array.ndim > 4:
        raise ValueError(
            f"{name} must have shape [B,{letters}] or [{letters}], got {array.shape}. "
            "Use jax.vmap for more batch axes."
        )
    return array


def _pairs(name: str, array: jax.Array, full: Shape) -> jax.Array:
    if not checks.broadcasts(array.shape, full):
        hints = {
            (full[0], full[3]): f". For a [B,S] array, pass {name}[:, None, None, :]",
            (full[0], full[2], full[3]): f". For a [B,T,S] array, pass {name}[:, None]",
        }
        raise ValueError(
            f"{name} must broadcast to [B,N,T,S] = {full}, got {array.shape}"
            + hints.get(array.shape, "")
        )
    return array


def _per_head(name: str, value: object, allowed: Mapping[str, Shape]) -> jax.Array:
    array = checks.real_array(name, value)
    checks.check_shape(name, array, allowed, ". N counts the query's heads")
    return array


def integers(name: str, value: object, allowed: Mapping[str, Shape]) -> jax.Array:
    array = checks.integer_array(name, value)
    checks.check_shape(name, array, allowed)
    return array
