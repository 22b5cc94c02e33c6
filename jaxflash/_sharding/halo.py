"""Under a short window, a device needs only its own slice of the keys and a halo on each side."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp

from jaxflash._core import dropout
from jaxflash._core.operands import Options, Shaped, is_paged, labels

# Gives each device the array of the one so many slices before it, or zeros if there is none.
Send = Callable[[jax.Array, int], jax.Array]


def moves(line: list[int], hops: int) -> list[tuple[int, int]]:
    """The sources and targets of a `Send` among devices that hold the slices in this order."""
    return [(line[at - hops], to) for at, to in enumerate(line) if 0 <= at - hops < len(line)]


@dataclasses.dataclass(frozen=True)
class Halo:
    left: int
    right: int
    multiple: int  # of which a kernel's first key must be one

    @classmethod
    def of(cls, types: Mapping[str, Shaped], options: Options) -> "Halo | None":
        """None unless any split of the sequence would then leave a device no more keys."""
        if is_paged(types) or types.keys() & {"query_offsets", "query_shifts", "key_shifts"}:
            return None
        if options.batch_invariant:  # Its tiles are counted from a sequence's first key.
            return None
        keys = types["key"].shape[-3]
        if not isinstance(keys, int) or keys != types["query"].shape[-3]:
            return None
        if any({"T", "S"} <= set(labels(name, array.shape)) for name, array in types.items()):
            return None
        multiple = dropout.KEY_MULTIPLE if "dropout_seeds" in types else 1
        left = max(options.window_left - options.query_offset, 0) + multiple - 1
        right = max(options.window_right + options.query_offset, 0)
        return cls(left, right, multiple) if 2 * (left + right) <= keys else None


@dataclasses.dataclass(frozen=True)
class Exchange:
    """One device's, which holds `length` keys from `start` on."""

    halo: Halo
    start: jax.Array
    length: int
    send: Send

    @property
    def first_key(self) -> jax.Array:
        """Of those that `widen` gives. A kernel can hide its last keys, but not its first."""
        first = jnp.maximum(self.start - self.halo.left + self.halo.multiple - 1, 0)
        return first - first % self.halo.multiple

    def widen(self, own: jax.Array, axis: int) -> jax.Array:
        """The keys from `first_key` on. Zeros follow those that the window can reach."""
        pieces = [
            self._send(jax.lax.slice_in_dim(own, start, end, axis=axis), hops)
            for hops, start, end in self._pieces()
        ]
        joined = jnp.concatenate(pieces, axis)
        return self._move(joined, axis, self._skipped)

    def narrow(self, gradient: jax.Array, axis: int, real: jnp.dtype) -> jax.Array:
        """The transpose of `widen`, whose sums are in the `real` type."""
        joined, parts, at = self._move(gradient, axis, -self._skipped), [], 0
        for hops, start, end in self._pieces():
            piece = jax.lax.slice_in_dim(joined, at, at + end - start, axis=axis)
            at += end - start
            piece = self._send(piece, -hops).astype(real)
            parts.append(_pad(piece, axis, start, self.length - end))
        return sum(parts[1:], parts[0])

    @property
    def _skipped(self) -> jax.Array:
        return self.first_key - (self.start - self.halo.left)

    def _pieces(self) -> Iterator[tuple[int, int, int]]:
        """In the keys' order: how many slices back each lies, and its part of that slice."""
        left, right, length = self.halo.left, self.halo.right, self.length
        for hops in range(-(-left // length), -right // length - 1, -1):
            yield hops, max(hops * length - left, 0), min((hops + 1) * length + right, length)

    def _send(self, piece: jax.Array, hops: int) -> jax.Array:
        return self.send(piece, hops) if hops else piece

    def _move(self, array: jax.Array, axis: int, places: jax.Array) -> jax.Array:
        """Towards the start, by at most the left halo either way."""
        room = self.halo.left
        padded = _pad(array, axis, room, room)
        return jax.lax.dynamic_slice_in_dim(padded, room + places, array.shape[axis], axis)


def _pad(array: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (before, after)
    return jnp.pad(array, widths)
