"""How plain JAX cuts a call's pairs into tiles.

A tile has at most as many pairs as 128 queries have with every key. It is cut along the keys only
where that may let some be skipped, since each step of a loop costs a GPU several launches.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._core.operands import Arrays, Options, ceiling

_ROWS = 128
_FEWEST_PAIRS = _ROWS * 512  # With no more than these, a loop over keys is not worth compiling.
# Where a query may see few keys, however many there are. A fixed size keeps the time linear.
_SPARSE_PAIRS = 256 * 512

_SPARSE = ("windows", "query_segments")
_HIDING = (*_SPARSE, "mask", "query_lengths", "key_lengths")
_MOVING = ("query_offsets", "query_shifts")


class Side(NamedTuple):
    """A tile's queries, or its keys. Those before `first_live` belong to another tile."""

    start: jax.Array | int
    size: int
    first_live: jax.Array | int = 0


class Place(NamedTuple):
    queries: Side
    keys: Side
    is_first: jax.Array | bool = True  # among the tiles of these queries


class Tiling(NamedTuple):
    queries: int
    keys: int
    rows: int
    columns: int
    is_single: bool  # whether one tile holds all the keys that its queries see

    @property
    def is_whole(self) -> bool:
        return (self.rows, self.columns) == (self.queries, self.keys)

    def first_queries(self) -> jax.Array:
        """Of each block."""
        rows = self.rows if isinstance(self.rows, int) else _ROWS
        return jnp.arange(ceiling(self.queries, rows), dtype=jnp.int32) * rows

    def strip(self, query: jax.Array) -> Place:
        """The block from `query` on, against every key."""
        return Place(_fitted(query, self.rows, self.queries), Side(0, self.keys))

    def tile(self, query: jax.Array, key: jax.Array, is_first: jax.Array | bool) -> Place:
        return Place(self.strip(query).queries, _fitted(key, self.columns, self.keys), is_first)


def whole(arrays: Arrays) -> Place:
    return Place(Side(0, arrays["query"].shape[-3]), Side(0, arrays["key"].shape[-3]))


def choose(arrays: Arrays, options: Options) -> Tiling:
    queries, keys = arrays["query"].shape[-3], arrays["key"].shape[-3]
    rows = jax.core.min_dim(queries, _ROWS)
    is_sparse = bool(options.mask_mod) or any(name in arrays for name in _SPARSE)
    hides = is_sparse or options.has_window or any(name in arrays for name in _HIDING)
    is_static = isinstance(queries, int) and isinstance(keys, int)
    if not hides or arrays["query"].size == 0 or (is_static and rows * keys <= _FEWEST_PAIRS):
        return Tiling(queries, keys, rows, keys, True)
    if not is_static:
        columns = jax.core.min_dim(keys, _SPARSE_PAIRS // _ROWS)
        return Tiling(queries, keys, rows, columns, columns == keys)

    pairs = rows * keys // 2  # which leaves room for what a second loop carries
    pairs = min(pairs, _SPARSE_PAIRS) if is_sparse else pairs
    band = rows + options.window_left + options.window_right
    if band <= pairs // rows:
        return Tiling(queries, keys, rows, band, not any(name in arrays for name in _MOVING))
    # Square tiles follow a diagonal most closely.
    rows = min(queries, 1 << (pairs.bit_length() - 1) // 2)
    return Tiling(queries, keys, _even(rows, queries), _even(pairs // rows, keys), False)


def _even(most: int, total: int) -> int:
    """The least size that takes no more tiles than `most` does."""
    return ceiling(total, ceiling(total, most))


def _fitted(first: jax.Array, size: int, total: int) -> Side:
    """A tile that would pass the end is moved back."""
    return Side(jnp.minimum(first, jnp.int32(total - size)), size, first)
