"""Who sees whom in a ring: what is known while tracing, and what a device works out as it runs.

A device holds its slice as one chunk, or as two in the zigzag order. At `distance` d it has the
keys of the device d places before it, and attends with each pair of a query and a key chunk.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxflash._core.operands import LARGEST_AXIS
from jaxflash._core.varying import Tree

# Planning works on tables of every device at once, and a running device on its own traced index.
Index = TypeVar("Index", np.ndarray, jax.Array)
Device = TypeVar("Device", int, np.ndarray, jax.Array)


def chunks_of(device: Device, size: int) -> tuple[Device, Device]:
    """The two chunks that a device holds in a ring of `size`."""
    return device, 2 * size - 1 - device


def names_of(axis_name: Hashable) -> tuple[Hashable, ...]:
    return axis_name if isinstance(axis_name, tuple) else (axis_name,)


def size_of_ring(axis_name: Hashable) -> int:
    if not isinstance(axis_name, Hashable) or axis_name is None or axis_name == ():
        raise TypeError(f"axis_name must be an axis's name or a tuple of names; got {axis_name!r}.")
    try:
        size = jax.lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name must name an axis of an enclosing jax.shard_map, jax.pmap or jax.vmap; got "
            f"{axis_name!r}, which none binds. Call this inside shard_map, over the mesh axis that "
            "splits the sequence."
        ) from None
    # Depending on its version, JAX refuses another order or sends to the wrong devices.
    names = names_of(axis_name)
    ordered = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in names)
    if tuple(name for name in names if name in ordered) != ordered:
        raise ValueError(
            f"axis_name must list axes in the mesh's order, {ordered}; got {axis_name!r}. "
            "Split the sequence over them in that order too."
        )
    return size


class Pair(NamedTuple):
    query_chunk: int
    key_chunk: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    axis_name: Hashable
    size: int
    queries: int  # On each device, as are the keys.
    keys: int
    zigzag: bool
    window_left: int  # How far a key's index may lie before its query's. Either may be negative.
    window_right: int

    @property
    def chunks(self) -> int:
        return 2 if self.zigzag else 1

    def device(self) -> jax.Array:
        return jax.lax.axis_index(self.axis_name)

    def send(self, tree: Tree, hops: int) -> Tree:
        """Each device gets the arrays of the one `hops` places before it."""
        moves = [(device, (device + hops) % self.size) for device in range(self.size)]
        return jax.lax.ppermute(tree, self.axis_name, moves)

    def starts(self, device: Index, distance: Index | int, pair: Pair) -> tuple[Index, Index]:
        """The pair's first query and first key, in the whole sequence."""
        source = (device - distance) % self.size
        first_query = self._start(device, pair.query_chunk, self.queries)
        return first_query, self._start(source, pair.key_chunk, self.keys)

    def query_offset(self, device: Index, distance: Index | int, pair: Pair) -> Index:
        """How far the pair's first query lies after its first key."""
        first_query, first_key = self.starts(device, distance, pair)
        return first_query - first_key

    def in_window(self, query_offset: Index) -> Index:
        """Whether some query of a pair with this offset has a key in its window."""
        queries, keys = self.queries // self.chunks, self.keys // self.chunks
        left, right = (
            max(-LARGEST_AXIS - 1, min(side, LARGEST_AXIS))  # It then fits int32.
            for side in (self.window_left, self.window_right)
        )
        return (query_offset - (keys - 1) <= left) & (query_offset + (queries - 1) >= -right)

    def pairs(self, distances: Sequence[int]) -> Iterator[tuple[Pair, bool]]:
        """The pairs that some device needs at some of these distances, and if all always do."""
        for pair, needed in self._needs(distances):
            if needed.any():
                yield pair, bool(needed.all())

    def legs(self) -> list[range]:
        """The distances to visit after 0, in runs of single hops that each start from home.

        Keys go one way round as far as some device needs them, and then the other way.
        """
        everywhere = range(1, self.size)
        needed = np.any([table.any(axis=1) for _, table in self._needs(everywhere)], axis=0)
        stops = [0, *itertools.compress(everywhere, needed), self.size]
        # Leave out the widest stretch that nobody needs. Among equals take the last, for one leg.
        ahead, behind = max(itertools.pairwise(stops), key=lambda ends: (ends[1] - ends[0], ends))
        legs = range(1, ahead + 1), range(-1, behind - self.size - 1, -1)
        return [leg for leg in legs if leg]

    def _start(self, device: Index, chunk: int, tokens: int) -> Index:
        place = chunks_of(device, self.size)[chunk] if self.zigzag else device
        return place * (tokens // self.chunks)

    def _needs(self, distances: Sequence[int]) -> Iterator[tuple[Pair, np.ndarray]]:
        """For each pair, booleans [distance, device]."""
        device, distance = np.arange(self.size), np.array(distances, np.int64)[:, None]
        for pair in itertools.starmap(Pair, itertools.product(range(self.chunks), repeat=2)):
            yield pair, self.in_window(self.query_offset(device, distance, pair))
