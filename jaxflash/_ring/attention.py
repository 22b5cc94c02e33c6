"""`ring_attention`."""

from collections.abc import Hashable
from functools import partial
from typing import Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from jaxflash._attention.results import Presented, present
from jaxflash._core import checks, dropout, segments
from jaxflash._core.arguments import arrange, check
from jaxflash._core.keywords import Implementation, MaskMod, ScoreMod, SegmentIds, Window
from jaxflash._core.operands import LARGEST_AXIS, OPEN_WINDOW, Arrays, Options, is_empty
from jaxflash._core.varying import vary, varying_axes
from jaxflash._mods import arguments as mod_arguments
from jaxflash._mods.block_mask import BlockMask
from jaxflash._mods.keywords import RingOptions
from jaxflash._primitives.derivatives import attend
from jaxflash._ring.derivatives import differentiable
from jaxflash._ring.passes import Passes
from jaxflash._ring.schedule import Schedule, size_of_ring

_REASONS = {
    "bias": "a device's rows of it would span the whole sequence. Write it as a score_mod",
    "mask": "a device's rows of it would span the whole sequence. Use segment_ids or a mask_mod",
    "descale": "it takes no FP8. Cast the tokens to bfloat16, and multiply them by their factors",
    "batch_invariant": "its merges depend on the ring's size. Use dot_product_attention",
}


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[False] = False,
    **options: Unpack[RingOptions],
) -> jax.Array: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = False,
    **options: Unpack[RingOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: bool,
    return_max_logits: Literal[False] = False,
    **options: Unpack[RingOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[True],
    **options: Unpack[RingOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: Literal[True],
    return_max_logits: Literal[True],
    **options: Unpack[RingOptions],
) -> tuple[jax.Array, jax.Array, jax.Array]: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: bool = False,
    return_max_logits: bool,
    **options: Unpack[RingOptions],
) -> Presented: ...


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    zigzag: bool = False,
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
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    bias: None = None,
    mask: None = None,
    descale: None = None,
    batch_invariant: Literal[False] = False,
) -> Presented:
    """Attention over a sequence of which each device holds a slice.

    Call it inside `jax.shard_map` or `jax.pmap`. It returns this device's slice of what
    `dot_product_attention` gives for the whole sequence, and the options mean what they do there.
    Keys and values travel from device to device, so memory stays linear in the slice.

    Only the tokens and their segment ids are slices. Every other argument is that of the whole
    sequence, in its own order, and the same on each device of the ring.

    Args:
        query: This device's queries, `[B,T,N,H]` or `[T,N,H]`.
        key: Its keys, `[B,S,K,H]` or `[S,K,H]`.
        value: Its values, `[B,S,K,Hv]` or `[S,K,Hv]`.
        axis_name: The axis that splits the sequence, or a tuple of axes in the mesh's order.
        zigzag: False if device `d` holds the sequence's slice number `d`. True if the sequence is
            in the order of `to_zigzag`, which spreads causal work evenly.
        scale: `H ** -0.5` by default. A JAX scalar has a gradient.
        is_causal: Hides the keys that come later in the whole sequence.
        query_seq_lengths: Integers `[B]`, which count the whole sequence's queries.
        key_value_seq_lengths: Likewise for its keys.
        local_window_size: `(left, right)` or one number for both. Keys travel only as far as the
            sides that are not traced need.
        implementation: The kernels for each step.
        return_residual: Whether to return the log-sum-exp too.
        return_max_logits: Whether to return each query's largest logit in the whole sequence too.
        query_offset: The position of the whole sequence's first query. `None` is 0. With a traced
            one, keys travel all the way round.
        segment_ids: This device's ids, `[B,T]` or a pair `([B,T], [B,S])`. A document may span
            devices. A negative id marks padding.
        softcap: A positive bound on the scaled dot products.
        alibi_slopes: `[N]` or `[B,N]`.
        sinks: `[N]`.
        dropout_rate: It needs `S` to be a multiple of 16, or of 32 with `zigzag`.
        dropout_key: Gives the pattern that it gives the whole sequence.
        deterministic_backward: Makes the gradients repeat bit for bit.
        mask_mod: Gets the positions in the whole sequence, so the arrays that it indexes with them
            must be whole too.
        score_mod: Likewise.
        block_mask: Made for the whole sequence.
        bias: Must be None. Use `score_mod`.
        mask: Must be None. Use `mask_mod`.
        descale: Must be None, since a ring takes no FP8.
        batch_invariant: Must be False, since the order of the merges depends on the ring's size.

    Returns:
        `[B,T,N,Hv]` in the query's dtype and order. `return_residual` appends the log-sum-exp
            `[B,T,N]`, which is differentiable too, and `return_max_logits` the largest logits.
    """
    _refuse(bias=bias, mask=mask, descale=descale)
    _refuse(batch_invariant=checks.flag("batch_invariant", batch_invariant) or None)
    query_offset = mod_arguments.query_offset(block_mask, query_offset)
    arrays, options = check(
        query,
        key,
        value,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        query_offset=0 if query_offset is None else query_offset,
        segment_ids=segment_ids,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        deterministic_backward=deterministic_backward,
        return_max_logits=return_max_logits,
        has_mods=any(given is not None for given in (mask_mod, score_mod, block_mask)),
    )
    checks.check_token_dtype("query's dtype", arrays["query"].dtype, takes_fp8=False)
    for name in ("query", "key", "value"):
        checks.check_length_axis(name, arrays[name])
    mods = mod_arguments.check(arrays["query"].dtype, mask_mod, score_mod, block_mask)
    is_placed = "query_offsets" not in arrays  # while tracing
    schedule = Schedule(
        axis_name=axis_name,
        size=size_of_ring(axis_name),
        queries=arrays["query"].shape[-3],
        keys=arrays["key"].shape[-3],
        zigzag=checks.flag("zigzag", zigzag),
        window_left=options.window_left - options.query_offset if is_placed else OPEN_WINDOW,
        window_right=options.window_right + options.query_offset if is_placed else OPEN_WINDOW,
    )
    _check_length("query", schedule.queries, schedule)
    _check_length("key", schedule.keys, schedule)
    if options.dropout_rate:
        _check_dropout(schedule)
    return_residual = checks.flag("return_residual", return_residual)
    return run_ring(arrays, mods, options, schedule, return_residual)


def _refuse(**given: object) -> None:
    for name, value in given.items():
        if value is not None:
            raise TypeError(f"ring_attention takes no {name}, since {_REASONS[name]}.")


def _check_dropout(schedule: Schedule) -> None:
    multiple = dropout.KEY_MULTIPLE * schedule.chunks
    if schedule.keys % multiple and schedule.size * schedule.chunks > 1:
        raise ValueError(
            f"with dropout_rate, each device's slice of key must have a length that is a multiple "
            f"of {multiple}, got {schedule.keys}. Pad the sequence, and pass key_value_seq_lengths."
        )


def _check_length(name: str, length: int, schedule: Schedule) -> None:
    if not isinstance(length, int):
        raise TypeError(
            f"{name} must have a fixed length, since the ring's steps are planned while tracing; "
            f"got the symbolic length {length}"
        )
    if length % schedule.chunks:
        raise ValueError(
            f"with zigzag=True, each device's slice of {name} must have an even length, got "
            f"{length}. Pad the sequence, and give the padding a negative segment id."
        )
    if length * schedule.size > LARGEST_AXIS:
        raise ValueError(
            f"the whole sequence may be no longer than {LARGEST_AXIS}, but {name} has {length} "
            f"tokens on each of {schedule.size} devices"
        )


@partial(jax.jit, static_argnums=(2, 3, 4))
def run_ring(
    arrays: Arrays,
    mods: mod_arguments.Mods,
    options: Options,
    schedule: Schedule,
    return_residual: bool,
) -> Presented:
    """Takes checked arguments."""
    operands = arrange(segments.narrow(arrays, schedule.axis_name))
    operands, options = mod_arguments.attach(mods, operands, options, schedule.size)
    if is_empty(operands):
        results = attend(operands, options)
    else:
        # Outside the custom rule, so that a replicated operand's gradient is summed over devices.
        axes = varying_axes((operands, schedule.device()))
        results = differentiable(Passes(schedule, options), vary(operands, axes))
    return present(results, arrays["query"].ndim, return_residual)
