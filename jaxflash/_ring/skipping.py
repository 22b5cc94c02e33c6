"""Whether a step may have a visible pair, by what is known only as it runs."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._core.operands import Arrays, Options
from jaxflash._xla import tiling
from jaxflash._xla.visibility import Visibility

BOUNDS = ("query_offsets", "windows", "query_lengths", "key_lengths")


def may_share_segment(arrays: Arrays) -> jax.Array:
    """Whether the two ranges of ids meet in some batch entry: exact when ids only ever rise."""
    query_ids, key_ids = arrays["query_segments"], arrays["key_segments"]
    lowest = (
        jnp.min(ids, -1, where=ids >= 0, initial=np.iinfo(np.int32).max)
        for ids in (query_ids, key_ids)
    )
    return jnp.any(jnp.maximum(*lowest) <= jnp.minimum(query_ids.max(-1), key_ids.max(-1)))


def has_keys_in_bounds(arrays: Arrays, options: Options) -> jax.Array:
    """Whether the windows and the lengths leave some query a key."""
    bounds = {name: arrays[name] for name in BOUNDS if name in arrays}
    start, end = Visibility(bounds, options, tiling.whole(arrays), arrays["query"].ndim).spans()
    return jnp.any(start < end)
