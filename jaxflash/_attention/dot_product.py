"""`dot_product_attention`."""

import functools
from typing import Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from jaxflash._attention.results import Presented, present
from jaxflash._core import checks
from jaxflash._core.arguments import arrange, check
from jaxflash._core.keywords import Implementation, MaskMod, ScoreMod, SegmentIds, Window
from jaxflash._core.operands import Arrays, Options
from jaxflash._mods import arguments as mod_arguments
from jaxflash._mods.block_mask import BlockMask
from jaxflash._mods.keywords import DotProductOptions
from jaxflash._primitives.derivatives import attend


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[False] = False,
    **options: Unpack[DotProductOptions],
) -> jax.Array: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = False,
    **options: Unpack[DotProductOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: bool,
    return_max_logits: Literal[False] = False,
    **options: Unpack[DotProductOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[True],
    **options: Unpack[DotProductOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[True],
    **options: Unpack[DotProductOptions],
) -> tuple[jax.Array, jax.Array, jax.Array]: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: bool = False,
    return_max_logits: bool,
    **options: Unpack[DotProductOptions],
) -> Presented: ...


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    return_max_logits: bool = False,
    query_offset: ArrayLike | None = None,
    segment_ids: SegmentIds = None,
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
    block_mask: BlockMask | None = None,
) -> Presented:
    """Exact attention in memory linear in the lengths. It extends `jax.nn.dot_product_attention`.

    Axes: `B` batch, `T` queries, `S` keys, `N` query heads, `K` key heads (a divisor of `N`), `H`
    and `Hv` head sizes. `B`, `T` and `S` may be zero. As in `jax.nn`, absent leading axes have size
    one. Query `i` has position `p = i + query_offset`, and sees key `j` if
    [every mask](masks.md) allows it. Their logit is

    ```text
    score_mod(softcap * tanh(scale * q·k / softcap) + bias - alibi_slopes * |p - j|, b, h, p, j)
    ```

    Static arguments must be Python values under `jax.jit`, and each new value compiles again. The
    others may be traced.

    The output and the log-sum-exp have gradients for `query`, `key`, `value`, `bias`, `scale`,
    `sinks`, `alibi_slopes` and the float arrays that `score_mod` closes over. Only those that are
    asked for are computed. Some take a slower route through plain JAX: that of the slopes, and on a
    GPU with `deterministic_backward=True` those of a broadcast bias and of `score_mod`'s arrays.

    Args:
        query: `[B,T,N,H]`, in bfloat16, float16, float32 or float64, or with no gradients in
            [float8_e4m3fn](inference.md#fp8-attention).
        key: `[B,S,K,H]`, in the query's dtype.
        value: `[B,S,K,Hv]`, in the query's dtype.
        bias: Floats or integers that broadcast to `[B,N,T,S]`, and are never expanded. `-inf` hides
            a key, and [a finite fill](masks.md#additive-masks) only lowers it.
        mask: Booleans or integers that broadcast to `[B,N,T,S]`, and are never expanded. Keeps the
            pairs that are true or not zero. Floats are refused, as in `jax.nn`: pass an additive
            mask as `bias`, and one of ones and zeros as `mask != 0`.
        scale: A number, a JAX scalar, or `[B,1,1,1]`. `H ** -0.5` by default. A Python number is
            fastest, and an array has a gradient.
        is_causal: Static. Keeps `j <= p`.
        query_seq_lengths: Integers `[B]`, clamped to the array. Later queries are padding.
        key_value_seq_lengths: Integers `[B]`, likewise. Later keys and values are padding.
        local_window_size: `(left, right)`, or one number for both. Keeps
            `p - left <= j <= p + right`. `None` leaves a side open. Sides
            [may be traced](masks.md#windows), and a negative one then gives NaN.
        implementation: Static. `None` picks the [back end](api.md#back-ends) for the device.
            `"sm90"`, `"sm80"` and `"cpu"` force those kernels, and `"xla"` is plain JAX.
        return_residual: Static. Whether to return the log-sum-exp too.
        return_max_logits: Static. Whether to return each query's largest visible logit too, as
            [QK-clip](recipes.md#qk-clip) needs.
        query_offset: An int, which is static, or integers `[]` or `[B]`. `S - T` aligns the last
            query with the last key, as [decoding](migrating.md#decoding-needs-query_offset) needs.
            `None` is 0, but is refused where `T < S` and positions matter.
        segment_ids: Integers `[B,T]` of [any dtype](api.md#wide-numbers), or a pair
            `([B,T], [B,S])`. Keeps the pairs whose ids are equal and not negative. Runs of equal
            ids are fast.
        softcap: Static, from `1e-20` to `1e20`. Bounds the scaled dot products.
        alibi_slopes: `[N]` or `[B,N]`. A penalty for each step of distance.
        sinks: `[N]`. One more logit in each head's softmax, with no value. One of `+inf` gives
            zeros.
        dropout_rate: Static, in `[0, 1)`. Drops that share of the probabilities, and scales the
            rest by `1 / (1 - rate)`.
        dropout_key: A JAX random key, needed if `dropout_rate` is not 0. The pattern depends on it
            and on `(b, n, i, j)` alone, so back ends and shardings agree.
        deterministic_backward: Static. Makes the gradients repeat bit for bit. The forward pass
            always does.
        batch_invariant: Static. Makes a query's results depend, [bit for
            bit](inference.md#batch-invariance), only on its own sequence up to what it sees. Not
            with dropout, or `"xla"`.
        descale: For float8_e4m3fn alone: factors `(query, key, value)` that each broadcast to
            `[B,K]`, and are ones by default. A real value is the stored one times its factor.
            `quantize_fp8` gives them.
        mask_mod: [A function](masks.md#functions) `(b, h, q_idx, kv_idx)` of int32 scalars: the
            batch entry, the query head, `p` and `j`. Keeps the pairs for which it is true. It may
            close over arrays, traced ones included, and new values in those never recompile.
        score_mod: Likewise, a function `(score, b, h, q_idx, kv_idx)` that gives the logit. The
            score is float32, or float64 for float64. What it returns for a hidden pair, NaN
            included, reaches nothing.
        block_mask: A [`BlockMask`](masks.md#block-masks). Keeps the pairs that it holds.

    Returns:
        The output `[B,T,N,Hv]`, in the query's dtype, or bfloat16 for FP8. With `return_residual`,
            a pair of that and the log-sum-exp `[B,T,N]`, in float32 (float64 for float64), in
            natural base, with the sink included. A query that sees no key gives zeros, zero
            gradients, and a log-sum-exp of `-inf` or of its sink. `return_max_logits` appends the
            largest logits, shaped and typed like the log-sum-exp. They have no gradient, count no
            sink, ignore dropout, and are `-inf` where no key is visible.

    Raises:
        TypeError: While tracing, for a wrong dtype or kind of argument, such as a float `mask`, a
            boolean `bias` or a static argument that is traced.
        ValueError: While tracing, for a wrong shape or value.
            [A few such calls](api.md#errors) pass in `jax.nn`.
        RuntimeError: If this build has no kernels for the GPU.
    """
    mod_arguments.refuse_misplaced(bias, mask)
    arrays, options = check(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        query_offset=mod_arguments.query_offset(block_mask, query_offset),
        segment_ids=segment_ids,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        deterministic_backward=deterministic_backward,
        batch_invariant=batch_invariant,
        return_max_logits=return_max_logits,
        descale=descale,
        has_mods=any(given is not None for given in (mask_mod, score_mod, block_mask)),
    )
    mods = mod_arguments.check(arrays["query"].dtype, mask_mod, score_mod, block_mask)
    return _attention(arrays, mods, options, checks.flag("return_residual", return_residual))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _attention(
    arrays: Arrays, mods: mod_arguments.Mods, options: Options, return_residual: bool
) -> Presented:
    results = attend(*mod_arguments.attach(mods, arrange(arrays), options))
    return present(results, arrays["query"].ndim, return_residual)
