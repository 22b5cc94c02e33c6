"""Llama's forward pass. The caller supplies its attention, and the residual stream is float32."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .decoder import Attention, Config, Decoder, Weights, end_tokens, multiply, require

PARTS = (  # of a layer
    "input_layernorm",
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    "post_attention_layernorm",
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)


@dataclass(frozen=True)
class Llama(Decoder):
    speeds: tuple[float, ...]  # of RoPE, in radians a position
    is_tied: bool  # whether the embedding also gives the logits

    @classmethod
    def of(cls, config: Config) -> Self:
        require(config, hidden_act="silu", attention_bias=False, mlp_bias=False)
        heads = config.get("num_attention_heads", 32)
        head_size = config.get("head_dim") or config.get("hidden_size", 4096) // heads
        return cls(
            layers=config.get("num_hidden_layers", 32),
            key_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size,
            positions=config.get("max_position_embeddings", 2048),
            epsilon=config.get("rms_norm_eps", 1e-6),
            end_tokens=end_tokens(config),
            speeds=tuple(_speeds(config, head_size).tolist()),
            is_tied=config.get("tie_word_embeddings", False),
        )

    def weight_names(self) -> list[str]:
        modules = ["embed_tokens", "norm", *([] if self.is_tied else ["lm_head"])]
        modules += [f"layers.{layer}.{part}" for layer in range(self.layers) for part in PARTS]
        return [f"{module}.weight" for module in modules]

    def logits(
        self,
        weights: Weights,
        tokens: ArrayLike,
        positions: ArrayLike,
        rows: ArrayLike,
        attention: Attention,
    ) -> jax.Array:
        embedding = weights["embed_tokens.weight"]
        x = embedding[tokens].astype(jnp.float32)
        for layer in range(self.layers):
            parts = {part: weights[f"layers.{layer}.{part}.weight"] for part in PARTS}
            x = self.layer(parts, x, positions, partial(attention, layer))
        x = self.normalise(x[rows], weights["norm.weight"])
        return multiply(x, weights.get("lm_head.weight", embedding).T)

    def layer(
        self,
        parts: Weights,
        x: jax.Array,
        positions: ArrayLike,
        attention: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    ) -> jax.Array:
        """`x` is `[..., width]`, and `positions` has its other axes."""

        def project(name: str, x: jax.Array) -> jax.Array:
            return multiply(x, parts[f"{name}_proj"].T)

        normed = self.normalise(x, parts["input_layernorm"])
        query, key, value = (
            project(f"self_attn.{name}", normed).reshape(*x.shape[:-1], -1, self.head_size)
            for name in "qkv"
        )
        inputs = self._rotate(query, positions), self._rotate(key, positions), value
        output = attention(*(array.astype(parts["self_attn.o_proj"].dtype) for array in inputs))
        x += project("self_attn.o", output.reshape(*x.shape[:-1], -1))
        normed = self.normalise(x, parts["post_attention_layernorm"])
        gated = jax.nn.silu(project("mlp.gate", normed)) * project("mlp.up", normed)
        return x + project("mlp.down", gated)

    def normalise(self, x: jax.Array, gain: ArrayLike) -> jax.Array:
        mean_square = jnp.mean(x * x, -1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.epsilon) * jnp.broadcast_to(gain, x.shape)

    def _rotate(self, x: jax.Array, positions: ArrayLike) -> jax.Array:
        """RoPE, which pairs the two halves of a head."""
        angles = jnp.outer(jnp.asarray(positions, jnp.float32), np.float32(self.speeds))
        cos, sin = (f(angles).reshape(*x.shape[:-2], 1, -1) for f in (jnp.cos, jnp.sin))
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _speeds(config: Config, head_size: int) -> np.ndarray:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 10000))
    speeds = float(base) ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return speeds
    if kind != "llama3":
        raise ValueError(f"its rope_type is {kind!r}, and only 'default' or 'llama3' is supported.")
    # Pairs that made few turns over the length of training are slowed down.
    turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
    limits = rope["low_freq_factor"], rope["high_freq_factor"]
    return speeds * np.interp(turns, limits, (1 / rope["factor"], 1))
