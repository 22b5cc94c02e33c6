"""Where a tile's pairs lie, and which are visible. csrc/core/mask.h has the kernels' rules.

Arrays within a tile broadcast to `[..., N, T, S]`.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxflash._core.operands import LARGEST_AXIS, OPEN_WINDOW, Arrays, Options, layout_of
from jaxflash._xla import pairs
from jaxflash._xla.tiling import Place

_FAR = LARGEST_AXIS + 1  # beyond the distance between any query's index and any key's


def _saturated_sum(
    array: jax.Array, constant: int, side: jax.Array | int = 0, sign: int = 1
) -> jax.Array:
    """`clip(array + constant + sign * side, -_FAR, _FAR)` in int32, for a constant below 2**46."""
    # The upper and lower 16 bits are summed apart, so that nothing overflows.
    upper = (array >> 16) + (constant >> 16) + sign * (side >> 16)
    lower = (array & 0xFFFF) + (constant & 0xFFFF) + sign * (side & 0xFFFF)
    limit = (_FAR >> 16) + 3  # further than `lower` can bring back
    return jnp.clip(jnp.clip(upper, -limit, limit) * 2**16 + lower, -_FAR, _FAR)


def has_holes(arrays: Arrays, options: Options) -> bool:
    """Whether a whole tile may be hidden within `Visibility.spans`."""
    return bool(options.mask_mod) or "mask" in arrays or "query_segments" in arrays


class Visibility:
    """Reads only the operands that have no derivatives. `rank` is the query's."""

    def __init__(self, arrays: Arrays, options: Options, place: Place, rank: int) -> None:
        self.arrays, self.options, self.place, self.rank = arrays, options, place, rank
        self.queries, self.keys = (
            self._spread(side.start + jnp.arange(side.size, dtype=jnp.int32), letter)
            for side, letter in ((place.queries, "T"), (place.keys, "S"))
        )
        self.live_queries = self.queries >= place.queries.first_live
        self.live_keys = self.keys >= place.keys.first_live
        if "query_lengths" in arrays:
            self.live_queries &= self.queries < self._operand("query_lengths")
        if "key_lengths" in arrays:
            self.live_keys &= self.keys < self._operand("key_lengths")
        if "query_segments" in arrays:
            self.live_queries &= self._operand("query_segments") >= 0
            self.live_keys &= self._operand("key_segments") >= 0

    def visible(self) -> jax.Array:
        visible, ahead = self.live_queries & self.live_keys, self.keys - self.queries
        lower, upper = self._band()
        for least in lower:
            visible &= ahead >= least
        for most in upper:
            visible &= ahead <= most
        if "query_segments" in self.arrays:
            visible &= self._operand("query_segments") == self._operand("key_segments")
        if "mask" in self.arrays:
            visible &= self.arrays["mask"]
        if self.options.mask_mod:
            visible &= pairs.mask(self.options.mask_mod, self.arrays, self._indices())
        return visible

    def spans(self) -> list[jax.Array]:
        """For each batch entry, the first key that any of the queries may see, and the end."""
        lower, upper = self._band()
        starts = [jnp.zeros_like(self.queries), *(self.queries + least for least in lower)]
        ends = [jnp.int32(self.place.keys.size), *(self.queries + most + 1 for most in upper)]
        if "key_lengths" in self.arrays:
            ends.append(self._operand("key_lengths"))
        if "query_segments" in self.arrays:
            ids, key_ids = self._operand("query_segments"), self._operand("key_segments")
            least, most = _hull(ids, ids, self.live_queries, -2)
            is_near = (key_ids >= least) & (key_ids <= most)
            start, end = _hull(self.keys, self.keys + 1, is_near, -1)
            starts.append(start)
            ends.append(end)
        start, end = functools.reduce(jnp.maximum, starts), functools.reduce(jnp.minimum, ends)
        return _hull(start, end, self.live_queries & (start < end), -2)

    def _spread(self, array: jax.Array, axes: str) -> jax.Array:
        batch = array.shape[: array.ndim - len(axes)] or (1,) * (self.rank - 3)
        sizes = dict(zip(axes, array.shape[array.ndim - len(axes) :], strict=True))
        return array.reshape((*batch, *(sizes.get(letter, 1) for letter in "NTS")))

    def _operand(self, name: str) -> jax.Array:
        return self._spread(self.arrays[name], layout_of(name).axes)

    def _run_time_offset(self) -> jax.Array:
        offset = jnp.zeros((1,) * self.rank, jnp.int32)
        for name in ("query_offsets", "query_shifts"):
            if name in self.arrays:
                offset += self._operand(name)
        return offset

    def _band(self) -> tuple[list[jax.Array], list[jax.Array]]:
        """The windows' lower and upper bounds on a key's index less its query's."""
        options, offset = self.options, self._run_time_offset()
        lower, upper = [], []
        if options.window_left < OPEN_WINDOW:
            lower.append(_saturated_sum(offset, options.query_offset - options.window_left))
        if options.window_right < OPEN_WINDOW:
            upper.append(_saturated_sum(offset, options.query_offset + options.window_right))
        if "windows" in self.arrays:
            left, right = (self._spread(self.arrays["windows"][..., side], "") for side in (0, 1))
            lower.append(_saturated_sum(offset, options.query_offset, left, sign=-1))
            upper.append(_saturated_sum(offset, options.query_offset, right))
        return lower, upper

    def _indices(self) -> list[jax.Array]:
        """The b, h, q_idx and kv_idx of users' functions."""
        zero = jnp.zeros((1,) * self.rank, jnp.int32)
        b, h, offset, first_key = (
            self._operand(name) if name in self.arrays else zero
            for name in ("batch_indices", "query_heads", "query_offsets", "first_keys")
        )
        positions = self.queries + offset + self.options.query_offset
        return [b, h, positions + first_key, self.keys + first_key]

    def _distances(self, real: DTypeLike) -> jax.Array:
        offset, constant = self._run_time_offset(), self.options.query_offset
        near = jnp.abs(self.keys - self.queries - _saturated_sum(offset, constant))
        beyond = jnp.maximum(jnp.abs(offset.astype(real) + float(constant)) - float(_FAR), 0)
        return near.astype(real) + beyond


def _hull(lows: jax.Array, highs: jax.Array, counts: jax.Array, axis: int) -> list[jax.Array]:
    """The least and the greatest of those that count along an axis. With none, they cross."""
    return [
        jnp.min(jnp.where(counts, lows, jnp.iinfo(jnp.int32).max), axis, keepdims=True),
        jnp.max(jnp.where(counts, highs, -1), axis, keepdims=True),
    ]
