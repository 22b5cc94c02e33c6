"""Keras's attention layer on jaxflash's kernels. It needs the extra `keras`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash._attention import layer_options
from jaxflash._attention.flax import flax_attention
from jaxflash._core import checks, extras
from jaxflash._core.keywords import Implementation, MaskMod, ScoreMod, SegmentIds, Window
from jaxflash._mods.block_mask import BlockMask

_CHOOSE_JAX = "Set KERAS_BACKEND=jax before Keras is first imported."

try:
    with extras.needs("keras", extra="keras"):
        import keras  # type: ignore[import-untyped]
except ModuleNotFoundError as error:
    if error.name != "keras":  # Its default back end may be absent.
        error.add_note(_CHOOSE_JAX)
    raise

__all__ = ["MultiHeadAttention"]


@dataclasses.dataclass(frozen=True)
class _Masking:
    """Takes the place of `attention_mask`, which Keras's `call` only passes between our methods."""

    pairs: ArrayLike | None
    options: dict[str, Any]
    live_queries: jax.Array | None = None


@keras.saving.register_keras_serializable(package="jaxflash")
class MultiHeadAttention(keras.layers.MultiHeadAttention):
    """`keras.layers.MultiHeadAttention`, with its constructor's arguments and its weights."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (backend := keras.config.backend()) != "jax":
            raise RuntimeError(
                f"jaxflash needs Keras on JAX, but it is on {backend}. {_CHOOSE_JAX}"
            )
        super().__init__(*args, **kwargs)
        # Mixed precision would round slopes and sinks too. The projections cast their own inputs.
        self.autocast = False

    # Keras finds tensors only among named arguments, so there can be no `**options`.
    def call(
        self,
        query: jax.Array,
        value: jax.Array,
        key: jax.Array | None = None,
        query_mask: ArrayLike | None = None,
        value_mask: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        *,
        bias: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        is_causal: bool = False,
        query_seq_lengths: ArrayLike | None = None,
        key_value_seq_lengths: ArrayLike | None = None,
        local_window_size: Window = None,
        implementation: Implementation = None,
        query_offset: ArrayLike | None = None,
        segment_ids: SegmentIds = None,
        softcap: float | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        deterministic_backward: bool = False,
        batch_invariant: bool = False,
        mask_mod: MaskMod | None = None,
        score_mod: ScoreMod | None = None,
        block_mask: BlockMask | None = None,
    ) -> jax.Array:
        """Applies the layer. The keyword-only options are those of `dot_product_attention`.

        Several `attention_axes` count as one axis of tokens, in row-major order. B is the last of
        the other axes. `return_attention_scores` is refused, since those are never built.
        """
        if return_attention_scores:
            raise ValueError(
                "return_attention_scores=True needs the [T,S] attention weights, which jaxflash "
                "never builds. Use keras.layers.MultiHeadAttention for this layer."
            )
        options = dict(
            bias=bias,
            scale=scale,
            is_causal=checks.flag("is_causal", is_causal),
            query_seq_lengths=query_seq_lengths,
            key_value_seq_lengths=key_value_seq_lengths,
            local_window_size=local_window_size,
            implementation=implementation,
            query_offset=query_offset,
            segment_ids=segment_ids,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            deterministic_backward=deterministic_backward,
            batch_invariant=batch_invariant,
            mask_mod=mask_mod,
            score_mod=score_mod,
            block_mask=block_mask,
        )
        return super().call(
            query,
            value,
            key,
            query_mask=query_mask,
            value_mask=value_mask,
            key_mask=key_mask,
            attention_mask=_Masking(attention_mask, options),
            training=training,
            use_causal_mask=use_causal_mask,
        )

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        ours = ("bias", *layer_options.NAMES)
        own = {name: value for name, value in kwargs.items() if name not in ours}
        return super().compute_output_spec(*args, **own)

    def _compute_attention_mask(
        self, query: jax.Array, value: jax.Array, *, attention_mask: _Masking, **masks: Any
    ) -> _Masking:
        """For one axis of tokens, Keras's own masks become options and build no `[T,S]` array."""
        pairs, options = attention_mask.pairs, dict(attention_mask.options)
        if query.ndim != 3:
            pairs = super()._compute_attention_mask(query, value, attention_mask=pairs, **masks)
            return _Masking(pairs, options)

        options["is_causal"] |= bool(masks["use_causal_mask"])
        if (width := self._sliding_window) is not None:
            if options["local_window_size"] is not None:
                raise ValueError("local_window_size cannot go to a layer that has a sliding_window")
            options["local_window_size"] = width - 1
            if options["query_offset"] is None and options["block_mask"] is None:
                options["query_offset"] = 0
        if pairs is not None:
            pairs = self._with_heads(pairs, 4)
        for live_keys in (masks["value_mask"], masks["key_mask"]):
            if live_keys is not None:
                live_keys = jnp.asarray(live_keys, bool)[..., None, None, :]
                pairs = live_keys if pairs is None else pairs & live_keys
        return _Masking(pairs, options, masks["query_mask"])

    def _compute_attention(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        attention_mask: _Masking,
        training: bool | None = None,
        return_attention_scores: bool = False,
    ) -> tuple[jax.Array, None]:
        axes = sorted(self.attention_axes)
        first = query.ndim - 2 - len(axes)  # where they go, just before the heads
        places = range(first, query.ndim - 2)
        query, key, value = (jnp.moveaxis(array, axes, places) for array in (query, key, value))
        mask = attention_mask.pairs
        if mask is not None:
            mask = self._with_heads(mask, first + 1 + 2 * len(axes))
        if mask is not None and len(axes) > 1:
            sides = [array.shape[first:-2] for array in (query, key)]
            outer = mask.shape[: first + 1]
            mask = jnp.broadcast_to(mask, (*outer, *sides[0], *sides[1]))
            mask = mask.reshape(*outer, *map(math.prod, sides))

        drops = bool(training) and self.dropout > 0
        flatten = functools.partial(jax.lax.collapse, start_dimension=first, stop_dimension=-2)
        output = flax_attention(
            flatten(query),
            flatten(key),
            flatten(value),
            mask=mask,
            broadcast_dropout=False,
            dropout_rng=self._dropout_layer.seed_generator.next() if drops else None,
            dropout_rate=self.dropout if drops else 0.0,
            **attention_mask.options,
        )
        output = jnp.moveaxis(output.reshape(*query.shape[:-1], value.shape[-1]), places, axes)
        if (live := attention_mask.live_queries) is not None:
            output = jnp.where(jnp.asarray(live, bool)[..., None, None], output, 0)
        return output, None

    def _with_heads(self, mask: ArrayLike, rank: int) -> jax.Array:
        """Keras adds a mask's missing axes at the heads' place."""
        mask = jnp.asarray(mask, bool)
        while mask.ndim < rank:
            mask = jnp.expand_dims(mask, max(-2 * len(self.attention_axes) - 1, -mask.ndim - 1))
        return mask
