"""A trip round any ring: one loop, with a kernel for each pair of chunks that a step can see."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._core.operands import Arrays, Options, real_type
from jaxflash._core.varying import vary, varying_axes
from jaxflash._ring import skipping
from jaxflash._ring.parts import Combine, Step, add, sides, token_axis, widen
from jaxflash._ring.schedule import Pair, Schedule
from jaxflash._sharding import slices

Chunks = list[Arrays]  # One side's arrays, for each chunk of a device's slice.


class _Totals(NamedTuple):
    """Results so far, in the real type. Those of the keys follow the keys round the ring."""

    of_queries: Chunks
    of_keys: Chunks


class RingLoop:
    """Runs a kernel on each query chunk with each key chunk that it can see, and sums up."""

    def __init__(
        self,
        schedule: Schedule,
        options: Options,
        arrays: Arrays,
        kernel: Step,
        combine: Combine,
    ) -> None:
        self.schedule, self.options = schedule, options
        self.kernel, self.combine = kernel, combine
        arrays = dict(arrays)
        self.sinks = arrays.pop("sinks", None)
        self.queries, self.keys = (_split(side, self.schedule.chunks) for side in sides(arrays))
        self.real = real_type(arrays["query"].dtype)
        self.device = self.schedule.device()
        self.has_traced_bounds = any(name in arrays for name in skipping.BOUNDS)
        types = jax.eval_shape(lambda x: kernel(x, self.options), self.queries[0] | self.keys[0])
        nothing = {name: _of_no_keys(name, like) for name, like in types.items()}
        self.nothing: Arrays = vary(nothing, varying_axes(arrays))

    def run(self) -> Arrays:
        """The results come in the real type."""
        chunks = self.schedule.chunks
        totals = _Totals(*([side] * chunks for side in sides(widen(self.nothing, self.real))))
        totals = self._attend(totals, self.keys, 0, [0], self.sinks)
        for leg in self.schedule.legs():
            totals = self._rotate(totals, leg)
        return _join(totals.of_queries) | _join(totals.of_keys)

    def _rotate(self, totals: _Totals, leg: range) -> _Totals:
        """Takes the keys through a run of distances, and brings their totals home.

        No kernel waits for a transfer of its own step, so the two can overlap: the next keys
        arrive while it runs, and so do the totals that its results are added to.
        """

        def arrive(
            totals: _Totals, keys: Chunks, distance: jax.Array | int, among: range
        ) -> _Totals:
            totals = totals._replace(of_keys=self.schedule.send(totals.of_keys, leg.step))
            return self._attend(totals, keys, distance, among)

        def step(
            carry: tuple[_Totals, Chunks], distance: Any
        ) -> tuple[tuple[_Totals, Chunks], None]:
            totals, keys = carry
            following = self.schedule.send(keys, leg.step)
            return (arrive(totals, keys, distance, leg[:-1]), following), None

        keys = self.schedule.send(self.keys, leg.step)
        if leg[:-1]:  # The last step stands apart, since it has nothing to send on.
            (totals, keys), _ = jax.lax.scan(step, (totals, keys), np.array(leg[:-1], np.int32))
        totals = arrive(totals, keys, leg[-1], leg[-1:])
        return totals._replace(of_keys=self.schedule.send(totals.of_keys, -leg[-1]))

    def _attend(
        self,
        totals: _Totals,
        keys: Chunks,
        distance: jax.Array | int,
        among: Sequence[int],
        sinks: jax.Array | None = None,
    ) -> _Totals:
        """Adds the share of the keys from `distance` places back, which is one of `among`."""
        of_queries, of_keys = map(list, totals)
        pairs = dict(self.schedule.pairs(among))
        if sinks is not None:
            pairs |= {Pair(chunk, chunk): True for chunk in range(self.schedule.chunks)}
        for pair, always in pairs.items():
            first_query, first_key = self.schedule.starts(self.device, distance, pair)
            arrays = self.queries[pair.query_chunk] | keys[pair.key_chunk]
            arrays, options = slices.locate(arrays, self.options, first_query, first_key)
            # Even with no window: if `vmap` binds the ring's axis, this maps the results as their
            # tangents are mapped, which `custom_jvp` relies on.
            offset = first_query - first_key
            arrays.setdefault("query_offsets", offset.reshape(1))
            if sinks is not None and pair.query_chunk == pair.key_chunk:
                # Each query meets them here alone, whether or not it sees a key.
                results = self.kernel(arrays | {"sinks": sinks}, options)
            else:
                in_window = True if always else self.schedule.in_window(offset)
                results = self._run_if_needed(arrays, options, in_window)
            query_part, key_part = sides(widen(results, self.real))
            of_queries[pair.query_chunk] = self.combine(of_queries[pair.query_chunk], query_part)
            of_keys[pair.key_chunk] = add(of_keys[pair.key_chunk], key_part)
        return _Totals(of_queries, of_keys)

    def _run_if_needed(self, arrays: Arrays, options: Options, needed: jax.Array | bool) -> Arrays:
        if "query_segments" in arrays:
            needed &= skipping.may_share_segment(arrays)
        if self.has_traced_bounds:
            needed &= skipping.has_keys_in_bounds(arrays, options)
        if needed is True:
            return self.kernel(arrays, options)
        return jax.lax.cond(
            needed, lambda own: self.kernel(own, options), lambda _: self.nothing, arrays
        )


def _of_no_keys(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
    sharding = like.sharding
    explicit = sharding if sharding is not None and any(sharding.spec) else None
    value = jnp.array(-jnp.inf if name in ("lse", "max_logits") else 0, like.dtype)
    return jnp.broadcast_to(value, like.shape, out_sharding=explicit)


def _split(arrays: Arrays, count: int) -> Chunks:
    parts = {
        name: jnp.split(array, count, axis) if (axis := token_axis(name)) else [array] * count
        for name, array in arrays.items()
    }
    return [{name: part[chunk] for name, part in parts.items()} for chunk in range(count)]


def _join(chunks: Chunks) -> Arrays:
    """Undoes `_split`. A result with no token axis, such as the scale's gradient, is a sum."""
    parts = {name: [chunk[name] for chunk in chunks] for name in chunks[0]}
    return {
        name: jnp.concatenate(part, axis) if (axis := token_axis(name)) else sum(part[1:], part[0])
        for name, part in parts.items()
    }
