"""A call on a slice of the queries, and perhaps of the keys, that gives its part of the whole."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._core import dropout
from jaxflash._core.operands import Arrays, Options, needs_positions
from jaxflash._mods import blocks, shifting

_INT32 = np.iinfo(np.int32)


def locate(
    arrays: Arrays, options: Options, first_query: jax.Array, first_key: jax.Array | None = None
) -> tuple[Arrays, Options]:
    """`arrays` has slices of the tokens, but the whole call's lengths, offsets, seeds and blocks.

    With dropout, `first_key` must be a multiple of `dropout.KEY_MULTIPLE`.
    """
    if first_key is not None:
        arrays, options = shifting.from_key(*blocks.fold(arrays, options), first_key)
    changed = {}
    if needs_positions(arrays, options) or options.has_mods:
        none = jnp.zeros((1,) * (arrays["query"].ndim - 3), jnp.int32)
        ahead = first_query if first_key is None else first_query - first_key
        changed["query_offsets"] = _saturated_sum(arrays.get("query_offsets", none), ahead)
        if "blocks" in arrays:
            changed["first_queries"] = arrays.get("first_queries", none) + first_query
    for name, first in (("query_lengths", first_query), ("key_lengths", first_key)):
        if name in arrays and first is not None:
            changed[name] = jnp.maximum(arrays[name], 0) - first
    if "dropout_seeds" in arrays:
        seeds = arrays["dropout_seeds"]
        changed["dropout_seeds"] = dropout.shift_seeds(seeds, first_query, first_key)
    return arrays | changed, options


def _saturated_sum(array: jax.Array, step: jax.Array) -> jax.Array:
    least, most = _INT32.min - jnp.minimum(step, 0), _INT32.max - jnp.maximum(step, 0)
    return jnp.clip(array, least, most) + step
