"""`flax_attention`: Flax's calling convention, with no import of Flax."""

import functools
import inspect
import traceback
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxflash._attention import layer_options
from jaxflash._core import checks, dropout
from jaxflash._core.arguments import arrange, check
from jaxflash._core.keywords import DenseOptions
from jaxflash._mods import arguments as mod_arguments
from jaxflash._mods.arguments import Mods
from jaxflash._mods.keywords import FlaxOptions
from jaxflash._primitives.derivatives import attend

_USE_FLAX = "Use Flax's own attention_fn for this layer."


def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    # linen passes only the arguments that are named here, so none may be left to `options`.
    broadcast_dropout: bool = True,
    dropout_rng: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object = None,
    *,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: object = None,
    attn_weights_value_einsum: object = None,
    **options: Unpack[FlaxOptions],
) -> jax.Array:
    """The `attention_fn` of linen's `MultiHeadDotProductAttention` or NNX's `MultiHeadAttention`.

    A query that sees no key gives zeros, where Flax gives the mean of the values.
    [The guide](layers.md#flaxs-own-layers) has examples, and the other differences.

    Args:
        query: `[batch...,T,N,H]`, with any number of batch axes.
        key: `[batch...,S,K,H]`.
        value: `[batch...,S,K,Hv]`.
        bias: Floats that broadcast to `[batch...,N,T,S]`.
        mask: Broadcasts to `[batch...,N,T,S]`. True, or not zero, where a key is visible.
        broadcast_dropout: Whether all batch entries and heads share one dropout pattern.
        dropout_rng: A JAX random key. It gives another pattern than it does in Flax.
        dropout_rate: The share of probabilities to drop.
        deterministic: Turns dropout off. It is not `deterministic_backward`.
        dtype: The query, key and value are cast to it. By default, their common dtype.
        precision: Any is met, since products are never rounded below `dtype`.
        module: Must be None: there are no attention weights to sow.
        force_fp32_for_softmax: Always met.
        qk_attn_weights_einsum: Must be None.
        attn_weights_value_einsum: Must be None.
        **options: Those of `dot_product_attention`, such as `is_causal`, which NNX passes. Bind
            them with `make_flax_attention`. Their B is the last batch axis.

    Returns:
        `[batch...,T,N,Hv]`.
    """
    del precision, force_fp32_for_softmax
    if module is not None:
        raise ValueError(
            "sow_weights=True (the module argument) needs the [T,S] attention weights, which "
            f"jaxflash never builds. {_USE_FLAX}"
        )
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError(
            "qk_attn_weights_einsum and attn_weights_value_einsum must be None, since a fused "
            f"kernel cannot call them. {_USE_FLAX}"
        )
    layer_options.check_names("flax_attention", options)
    if options.get("is_causal") is False:
        _refuse_lost_causality()

    named = {"query": query, "key": key, "value": value}
    tokens = [checks.as_array(name, array) for name, array in named.items()]
    for name, array in zip(named, tokens, strict=True):
        checks.check_length_axis(name, array)
    dtype = jnp.result_type(*tokens, float) if dtype is None else dtype
    query, key, value = (array.astype(dtype) for array in tokens)
    if not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        raise ValueError(
            "query, key and value must have the same batch axes, "
            f"got shapes {query.shape}, {key.shape} and {value.shape}"
        )
    mod_arguments.refuse_misplaced(bias, mask)
    if mask is not None:
        mask = checks.mask(mask, takes_floats=True)  # as Flax's are by default
    if bias is not None:
        bias = checks.bias(bias)
    block_mask = options.pop("block_mask", None)
    offset = mod_arguments.query_offset(block_mask, options.get("query_offset"))
    functions = options.pop("mask_mod", None), options.pop("score_mod", None)
    mods = mod_arguments.check(query.dtype, *functions, block_mask)
    if offset is None:
        offset = _default_offset(query, key, mask is not None, options, mods)
    options["query_offset"] = offset

    rate = 0.0 if checks.flag("deterministic", deterministic) else dropout_rate
    dropout_key = None
    if rate := checks.dropout_rate(rate):
        if dropout_rng is None:
            raise ValueError(f"dropout_rate={rate} needs a dropout_rng, or deterministic=True")
        dropout_key = checks.dropout_key(dropout_rng, rate)
    pairs = {
        name: _with_batch_axes(name, array, query)
        for name, array in (("bias", bias), ("mask", mask))
        if array is not None
    }
    is_shared = checks.flag("broadcast_dropout", broadcast_dropout)
    return _attend((query, key, value), pairs, rate, dropout_key, is_shared, options, mods)


def _refuse_lost_causality() -> None:
    """NNX always passes `is_causal`, which replaces one that `functools.partial` has bound.

    The arguments hold no trace of that. Only the call of the layer, up the stack, does.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = (frame for frame in frames if {"decode", "is_causal"} <= {*frame.f_code.co_varnames})
    call = next((frame.f_locals for frame in calls), {})
    function = getattr(call.get("self"), "attention_fn", None)
    is_bound = isinstance(function, functools.partial) and function.keywords.get("is_causal")
    # In decoding, Flax's mask hides the future.
    if is_bound and not (call["is_causal"] or call["decode"]):
        raise ValueError(
            "the layer's own is_causal=False replaces the is_causal=True that functools.partial "
            "has bound to its attention_fn. Pass is_causal=True to the layer's call, or use "
            "attention_fn=jaxflash.make_flax_attention(is_causal=True)."
        )


def _default_offset(
    query: jax.Array, key: jax.Array, has_mask: bool, options: DenseOptions, mods: Mods
) -> int | None:
    """Flax's `is_causal` aligns the first query with the first key. It has no window or ALiBi."""
    ours = [name for name in ("local_window_size", "alibi_slopes") if options.get(name) is not None]
    used = ours + ["is_causal"] * checks.flag("is_causal", options.get("is_causal"))
    used += ["a function of q_idx"] * mods.reads("q_idx")
    # With decode=True, Flax passes one query, its whole cache and a mask, but no position.
    if used and has_mask and query.shape[-3] == 1 and key.shape[-3] != 1:
        raise ValueError(
            f"{' and '.join(used)} would place this single query at position 0 of the keys. With "
            "decode=True, leave is_causal out, since Flax's mask hides the future, and bind "
            "query_offset to the query's position for the other options. "
            "jaxflash.nnx.MultiHeadAttention passes the position itself."
        )
    return None if ours else 0


def _with_batch_axes(name: str, array: jax.Array, query: jax.Array) -> jax.Array:
    """Gives a bias or mask the batch axes that `_attend` maps over."""
    if query.ndim <= 4:
        return array
    shape, outer = (1,) * (query.ndim - array.ndim) + array.shape, query.shape[:-4]
    fits = all(size in (1, goal) for size, goal in zip(shape, outer, strict=False))
    if array.ndim > query.ndim or not fits:
        raise ValueError(
            f"{name} must broadcast to [batch...,N,T,S] with batch axes {query.shape[:-3]}, "
            f"got {array.shape}"
        )
    return array.reshape(shape)


def _attend(
    tokens: tuple[jax.Array, ...],
    pairs: dict[str, jax.Array],
    rate: float,
    dropout_key: jax.Array | None,
    is_shared: bool,
    options: DenseOptions,
    mods: Mods,
) -> jax.Array:
    query, key, value = tokens
    if query.ndim > 4:  # Mapping, unlike flattening, expands no mask or bias.
        axis_name = object()
        shared = {name: array[0] for name, array in pairs.items() if array.shape[0] == 1}

        def entry(tokens: tuple[jax.Array, ...], mapped: dict[str, jax.Array]) -> jax.Array:
            own_key = dropout_key
            if own_key is not None and not is_shared:
                own_key = jax.random.fold_in(own_key, jax.lax.axis_index(axis_name))
            return _attend(tokens, shared | mapped, rate, own_key, is_shared, options, mods)

        mapped = {name: array for name, array in pairs.items() if name not in shared}
        return jax.vmap(entry, axis_name=axis_name)(tokens, mapped)

    bias, mask = pairs.get("bias"), pairs.get("mask")
    arrays, static = check(
        query,
        key,
        value,
        bias,
        mask,
        dropout_rate=rate,
        dropout_key=dropout_key,
        has_mods=any(mods),
        **options,
    )
    operands, static = mod_arguments.attach(mods, arrange(arrays), static)
    if dropout_key is not None and is_shared:
        seeds = dropout.head_seeds(dropout_key, 1, 1)
        operands["dropout_seeds"] = jnp.broadcast_to(seeds, (1, query.shape[-2], 2))
    output = attend(operands, static)["output"]
    return output if query.ndim == 4 else output[0]
