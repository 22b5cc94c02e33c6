"""The forward and the backward pass of a ring: one loop, with a different kernel at each step."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._core import remainders
from jaxflash._core.merge import merge
from jaxflash._core.operands import (
    COTANGENT,
    GRADIENT,
    Arrays,
    Options,
    Results,
    axis_of,
    real_type,
    remainders_for,
)
from jaxflash._core.varying import vary, varying_axes
from jaxflash._primitives import primitives
from jaxflash._ring import skipping
from jaxflash._ring.derivatives import Cotangents, jvp_of_some
from jaxflash._ring.schedule import Pair, Schedule, names_of
from jaxflash._sharding import slices

Chunks = list[Arrays]  # One side's arrays, for each chunk of a device's slice.
_Combine = Callable[[Arrays, Arrays], Arrays]


@dataclasses.dataclass(frozen=True)
class Passes:
    schedule: Schedule
    options: Options

    @property
    def axis_names(self) -> tuple[Hashable, ...]:
        return names_of(self.schedule.axis_name)

    def forward(self, operands: Arrays) -> Arrays:
        found = _RingLoop(self, operands, primitives.forward_with_remainders, merge).run()
        exact, dtype = found["output"], operands["query"].dtype
        if "output_remainder" in remainders_for(dtype):
            found["output_remainder"] = remainders.of_output(exact, dtype)
        return found | {"output": exact.astype(dtype)}

    def tangent(self, operands: Arrays, tangents: Arrays) -> Results:
        found = jvp_of_some(self.forward, operands, tangents)
        return found["output"], found["lse"]

    def backward(
        self, wanted: tuple[str, ...], operands: Arrays, saved: Arrays, cotangents: Cotangents
    ) -> Arrays:
        """Given the whole sequence's output and log-sum-exp, each step's gradients simply add."""
        names = "output" + COTANGENT, "lse" + COTANGENT
        given = saved | {n: x for n, x in zip(names, cotangents, strict=True) if x is not None}

        def kernel(arrays: Arrays, options: Options) -> Arrays:
            if not (present := [name for name in wanted if name in arrays]):
                return {}  # The sinks alone are wanted, and another step has them.
            gradients = primitives.backward(
                {name: array for name, array in arrays.items() if name not in given},
                dataclasses.replace(options, has_all_keys=False),
                {name: arrays[name] for name in saved},
                arrays[names[0]],
                arrays.get(names[1]),
                present,
            )
            return {name + GRADIENT: gradient for name, gradient in gradients.items()}

        totals = _RingLoop(self, operands | given, kernel, _add).run()
        return {name: totals[name + GRADIENT].astype(operands[name].dtype) for name in wanted}


class _Totals(NamedTuple):
    """Results so far, in the real type. Those of the keys follow the keys round the ring.

    Each has a first axis of chunks, so that a step can choose as it runs which one to add to.
    """

    of_queries: Arrays
    of_keys: Arrays


class _RingLoop:
    """Runs a kernel on each query chunk with each key chunk that it can see, and sums up."""

    def __init__(
        self,
        passes: Passes,
        arrays: Arrays,
        kernel: Callable[[Arrays, Options], Arrays],
        combine: _Combine,
    ) -> None:
        self.schedule, self.options = passes.schedule, passes.options
        self.kernel, self.combine = kernel, combine
        arrays = dict(arrays)
        self.sinks = arrays.pop("sinks", None)
        self.queries, self.keys = (_split(side, self.schedule.chunks) for side in _sides(arrays))
        self.real = real_type(arrays["query"].dtype)
        self.device = self.schedule.device()
        self.has_traced_bounds = any(name in arrays for name in skipping.BOUNDS)
        types = jax.eval_shape(lambda x: kernel(x, self.options), self.queries[0] | self.keys[0])
        nothing = {name: _of_no_keys(name, like) for name, like in types.items()}
        self.nothing: Arrays = vary(nothing, varying_axes(arrays))

    def run(self) -> Arrays:
        """The results come in the real type."""
        totals = _Totals(*_sides(self._stack(self._widen(self.nothing))))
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
        of_queries, of_keys = totals
        groups = dict(self.schedule.groups(among))
        if sinks is not None:
            groups |= {(Pair(chunk, chunk),): True for chunk in range(self.schedule.chunks)}
        for pairs, always in groups.items():
            runs = [partial(self._run_pair, keys, distance, x, always, sinks) for x in pairs]
            chunks: Pair | jax.Array
            if len(pairs) == 1:
                chunks, results = pairs[0], runs[0]()
            else:
                offsets = [self.schedule.query_offset(self.device, distance, x) for x in pairs]
                chosen = jnp.argmax(self.schedule.in_window(jnp.stack(offsets)))
                chunks, results = jnp.array(pairs, np.int32)[chosen], jax.lax.switch(chosen, runs)
            query_part, key_part = _sides(self._widen(results))
            of_queries = self._update(of_queries, chunks[0], query_part, self.combine)
            of_keys = self._update(of_keys, chunks[1], key_part, _add)
        return _Totals(of_queries, of_keys)

    def _run_pair(
        self,
        keys: Chunks,
        distance: jax.Array | int,
        pair: Pair,
        is_needed: bool,
        sinks: jax.Array | None,
    ) -> Arrays:
        first_query, first_key = self.schedule.starts(self.device, distance, pair)
        arrays = self.queries[pair.query_chunk] | keys[pair.key_chunk]
        arrays, options = slices.locate(arrays, self.options, first_query, first_key)
        # Even with no window: if `vmap` binds the ring's axis, this maps the results as their
        # tangents are mapped, which `custom_jvp` relies on.
        offset = first_query - first_key
        arrays.setdefault("query_offsets", offset.reshape(1))
        if sinks is not None and pair.query_chunk == pair.key_chunk:
            # Each query meets them here alone, whether or not it sees a key.
            return self.kernel(arrays | {"sinks": sinks}, options)
        return self._run_if_needed(arrays, options, is_needed or self.schedule.in_window(offset))

    def _update(
        self, totals: Arrays, chunk: jax.Array | int, part: Arrays, combine: _Combine
    ) -> Arrays:
        """Changes one chunk, in place. Only the first step has the sinks' gradient."""
        new = {name: jnp.zeros_like(x) for name, x in part.items() if name not in totals}
        totals = totals | self._stack(new)
        old = {n: jax.lax.dynamic_index_in_dim(x, chunk, keepdims=False) for n, x in totals.items()}
        return {
            name: jax.lax.dynamic_update_index_in_dim(totals[name], array, chunk, 0)
            for name, array in combine(old, part).items()
        }

    def _stack(self, arrays: Arrays) -> Arrays:
        return {name: jax.lax.broadcast(x, (self.schedule.chunks,)) for name, x in arrays.items()}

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

    def _widen(self, arrays: Arrays) -> Arrays:
        wide = dict(arrays)
        if (remainder := wide.pop("output_remainder", None)) is not None:
            wide["output"] = remainders.restore_output(wide["output"], remainder)
        return {name: array.astype(self.real) for name, array in wide.items()}


def _of_no_keys(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
    sharding = like.sharding
    explicit = sharding if sharding is not None and any(sharding.spec) else None
    value = jnp.array(-jnp.inf if name in ("lse", "max_logits") else 0, like.dtype)
    return jnp.broadcast_to(value, like.shape, out_sharding=explicit)


def _sides(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """The arrays that stay with the queries, and those that travel with the keys."""
    of_keys = {name: array for name, array in arrays.items() if axis_of(name, "S")}
    return {name: array for name, array in arrays.items() if name not in of_keys}, of_keys


def _token_axis(name: str) -> int | None:
    return axis_of(name, "T") or axis_of(name, "S")


def _split(arrays: Arrays, count: int) -> Chunks:
    parts = {
        name: jnp.split(array, count, axis) if (axis := _token_axis(name)) else [array] * count
        for name, array in arrays.items()
    }
    return [{name: part[chunk] for name, part in parts.items()} for chunk in range(count)]


def _join(stacks: Arrays) -> Arrays:
    """A result with no token axis, such as the scale's gradient, is the sum of its chunks."""
    return {
        name: jnp.concatenate(list(stack), axis) if (axis := _token_axis(name)) else stack.sum(0)
        for name, stack in stacks.items()
    }


def _add(total: Arrays, part: Arrays) -> Arrays:
    return total | {name: total[name] + array for name, array in part.items()}
