"""What the sampler needs of a trained language model, whatever its family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Config = dict[str, Any]  # what config.json holds
Weights = dict[str, jax.Array]
# (layer, query, key, value) -> output. Each array is [tokens, heads, head size].
Attention = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True)
class Decoder(ABC):
    layers: int
    key_heads: int
    head_size: int
    positions: int
    epsilon: float
    end_tokens: tuple[int, ...]

    @classmethod
    @abstractmethod
    def of(cls, config: Config) -> Self:
        """Raises ValueError for a setting that `logits` would ignore."""

    @abstractmethod
    def weight_names(self) -> list[str]:
        """Those that a checkpoint must have. Without `lm_head.weight`, the embedding serves."""

    @abstractmethod
    def logits(
        self,
        weights: Weights,
        tokens: ArrayLike,
        positions: ArrayLike,
        rows: ArrayLike,
        attention: Attention,
    ) -> jax.Array:
        """Of the token after each of `tokens[rows]`. Several sequences may lie in a row."""


def require(config: Config, **settings: object) -> None:
    """Each setting must have the given value, which is also its default."""
    for name, wanted in settings.items():
        if (found := config.get(name, wanted)) != wanted:
            raise ValueError(f"its {name} is {found!r}, and only {wanted!r} is supported.")


def end_tokens(config: Config) -> tuple[int, ...]:
    found = config.get("eos_token_id")
    return () if found is None else (found,) if isinstance(found, int) else tuple(found)


def multiply(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """In the matrix's dtype, with a float32 result."""
    x = x.astype(matrix.dtype)
    return jnp.matmul(x, matrix, precision="highest", preferred_element_type=jnp.float32)
