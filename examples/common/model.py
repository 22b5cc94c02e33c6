"""A small GPT with rotary positions. The caller supplies its attention."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike

from .data import VOCABULARY, Batch

# Causal attention: (query, key, value, *, segment_ids) -> output.
Attention = Callable[..., jax.Array]
# Adds up a layer's output over the devices that each hold some of its heads or hidden units.
Combine = Callable[[jax.Array], jax.Array]

INITIALIZER = nnx.initializers.normal(0.02)


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary position embedding of x, [batch, length, heads, head size]."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    real, imaginary = x[..., :half], x[..., half:]
    rotated = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, heads: int, head_size: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = heads * head_size
        linear = partial(
            nnx.Linear, use_bias=False, kernel_init=INITIALIZER, dtype=dtype, rngs=rngs
        )
        self.head_size = head_size
        self.attention_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.query = linear(width, width)
        self.key = linear(width, width)
        self.value = linear(width, width)
        self.output = linear(width, width)
        self.hidden_norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.up = linear(width, 4 * width)
        self.down = linear(4 * width, width)

    def __call__(
        self, x: jax.Array, batch: Batch, attention: Attention, combine: Combine
    ) -> jax.Array:
        normed = self.attention_norm(x)
        query, key, value = (
            projection(normed).reshape(*x.shape[:2], -1, self.head_size)
            for projection in (self.query, self.key, self.value)
        )
        query, key = rotate(query, batch.positions), rotate(key, batch.positions)
        attended = attention(query, key, value, segment_ids=batch.segment_ids)
        x += combine(self.output(attended.reshape(*x.shape[:2], -1)))
        return x + combine(self.down(nnx.gelu(self.up(self.hidden_norm(x)))))


class GPT(nnx.Module):
    """Keeps its parameters and residual stream in float32, and multiplies in `dtype`."""

    def __init__(
        self, layers: int, heads: int, head_size: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        width = heads * head_size
        self.embedding = nnx.Embed(VOCABULARY, width, embedding_init=INITIALIZER, rngs=rngs)
        self.blocks = nnx.List([Block(heads, head_size, dtype, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, dtype=dtype, rngs=rngs)
        self.logits = nnx.Linear(
            width, VOCABULARY, use_bias=False, kernel_init=INITIALIZER, dtype=dtype, rngs=rngs
        )

    def loss(self, batch: Batch, attention: Attention, combine: Combine = lambda x: x) -> jax.Array:
        """Cross-entropy in nats per byte. For part of a batch, that part's share of it."""
        x = self.embedding(batch.tokens)
        for block in self.blocks:
            x = block(x, batch, attention, combine)
        logits = self.logits(self.norm(x)).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return jnp.sum(losses * batch.weights)
