"""Dropout's seeds and pattern. csrc/core/dropout.h computes the same bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_QUERY_STEP = np.uint32(0x9E3779B1)
_KEY_STEP = np.uint32(0x7FEB352D)
_PAIR_BIT = np.uint32(8)

KEY_MULTIPLE = 16  # Only a slice of the keys that starts at a multiple keeps each `_PAIR_BIT`.


@functools.partial(jax.jit, static_argnums=(1, 2))
def head_seeds(key: jax.Array, batch: int, heads: int) -> jax.Array:
    """uint32 `[batch, heads, 2]`, in which an entry depends on the key and its own index alone."""
    # Some generators give other bits under `vmap` than in a loop. Threefry does not.
    root = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    fold_each = jax.vmap(jax.random.fold_in, (None, 0))
    entries = fold_each(root, jnp.arange(batch, dtype=jnp.uint32))
    keys = jax.vmap(fold_each, (0, None))(entries, jnp.arange(heads, dtype=jnp.uint32))
    return jax.random.key_data(keys)


def shift_seeds(seeds: jax.Array, first_query: jax.Array, first_key: jax.Array | None) -> jax.Array:
    """The seeds that give a slice of the queries and the keys its part of the whole pattern."""
    step = first_query.astype(jnp.uint32) * _QUERY_STEP
    if first_key is not None:
        step += first_key.astype(jnp.uint32) * _KEY_STEP
    return seeds + jnp.broadcast_to(jnp.stack([step, jnp.zeros_like(step)]), seeds.shape)


def keeps(seeds: jax.Array, queries: jax.Array, keys: jax.Array, rate: float) -> jax.Array:
    """Which probabilities stay. Seeds are `[..., N, 2]`; indices broadcast to `[..., N, T, S]`."""
    start, salt = seeds[..., 0, None, None], seeds[..., 1, None, None]
    keys = keys.astype(jnp.uint32)
    counter = start + queries.astype(jnp.uint32) * _QUERY_STEP + (keys & ~_PAIR_BIT) * _KEY_STEP
    bits = (counter ^ (counter >> 16)) * np.uint32(0x85EBCA6B)
    last = jnp.where(keys & _PAIR_BIT != 0, np.uint32(0x27D4EB2F), np.uint32(0xC2B2AE35))
    bits = (bits ^ (bits >> 13) ^ salt) * last
    return bits >= np.uint32(int(rate * 2**32))
