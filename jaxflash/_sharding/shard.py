"""One device's share of a call whose batch, queries and heads are split over devices.

Every device has all the keys of its heads, or under a short window its own and their halo. The two
kinds of mesh differ only in how they find the split, and how they sum and send between devices.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._core.operands import (
    Arrays,
    Kernel,
    Options,
    Shape,
    Shaped,
    axis_of,
    labels,
    name_of,
    real_type,
    result_type,
)
from jaxflash._native import packed
from jaxflash._sharding import slices
from jaxflash._sharding.halo import Exchange, Halo, Send

# For each axis label, the axes of a grid of devices that divide it. Those of the key heads are the
# first few of the query heads'. They are names on an Explicit mesh, and numbers on an Auto one.
Split = dict[str, tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Call:
    """A kernel, and all that it needs beside the arrays."""

    kernel: Kernel
    results: tuple[str, ...]
    options: Options

    def __call__(self, arrays: Arrays) -> Arrays:
        return _cast(self.kernel(arrays, self.results, self.options), arrays)


def dividers(split: Split, name: str, shape: Shape) -> list[tuple[Hashable, ...]]:
    """The grid axes that divide each axis of an array."""
    return [split.get(label, ()) if label else () for label in labels(name, shape)]


def sharers(split: Split, name: str, shape: Shape) -> tuple[Hashable, ...]:
    """The grid axes along which devices hold partial sums of a result."""
    own = {axis for axes in dividers(split, name, shape) for axis in axes}
    every = dict.fromkeys(axis for axes in split.values() for axis in axes)
    return tuple(axis for axis in every if axis not in own)


def indices(arrays: Arrays) -> Arrays:
    """The two operands that `run_shard` needs beside the call's own."""
    *batch, queries, heads, _ = arrays["query"].shape
    return {
        name: jax.lax.broadcasted_iota(jnp.int32, (1,) * len(batch) + (size,), len(batch))
        for name, size in (("query_indices", queries), ("head_indices", heads))
    }


def run_shard(
    call: Call,
    whole: Mapping[str, Shaped],
    split: Split,
    sum_over: Callable[[Arrays, tuple[Hashable, ...]], Arrays],
    send: Send,
    arrays: Arrays,
) -> Arrays:
    """Computes a device's results from its `arrays`. `whole` has the shapes before the split.

    The keys may be split, as the queries are, only if the call has a `Halo`.
    """
    local, options = dict(arrays), call.options
    query_indices = local.pop("query_indices").reshape(-1)
    head_indices = local.pop("head_indices").reshape(-1)
    exchange = None
    if split.get("S") and (halo := Halo.of(whole, options)):
        exchange = Exchange(halo, query_indices[0], query_indices.size, send)
        local = _with_halo(local, whole, exchange)
    if split.get("T") and query_indices.size != 0:
        firsts = query_indices[0], exchange.first_key if exchange else None
        local, options = slices.locate(packed.without_starts(local), options, *firsts)

    # A device may hold several key heads and use only some. It then picks those.
    key_heads = arrays[name_of("key", arrays)].shape[-2]
    picks = key_heads > 1 and split.get("N", ()) != split.get("K", ())
    if picks:
        group = whole["query"].shape[-2] // whole["key"].shape[-2]
        owners = head_indices[:: math.gcd(group, head_indices.size)] // group % key_heads
        for name, array in local.items():
            if (axis := axis_of(name, "K")) and array.shape[axis] > 1:
                local[name] = jnp.take(array, owners, axis=axis, mode="clip")

    results = call.kernel(local, call.results, options)

    real = real_type(arrays["query"].dtype)
    partial_sums: dict[tuple[Hashable, ...], Arrays] = {}
    for name, result in results.items():
        if exchange and (axis := _key_axis(name, result_type(name, whole))):
            result = results[name] = exchange.narrow(result, axis, real)
        if picks and axis_of(name, "K"):
            result = results[name] = _put_back(result.astype(real), owners, key_heads)
        if axes := sharers(split, name, result_type(name, whole).shape):
            partial_sums.setdefault(axes, {})[name] = result.astype(real)
    for axes, parts in partial_sums.items():
        results |= sum_over(parts, axes)
    return _cast(results, arrays)


def _with_halo(arrays: Arrays, whole: Mapping[str, Shaped], exchange: Exchange) -> Arrays:
    """The lengths hide what lies beyond the sequence's end."""
    widened = {
        name: exchange.widen(array, axis)
        for name, array in arrays.items()
        if (axis := _key_axis(name, whole[name]))
    }
    keys = jnp.full((1,) * (arrays["query"].ndim - 3), whole["key"].shape[-3], jnp.int32)
    return arrays | widened | {"key_lengths": jnp.minimum(arrays.get("key_lengths", keys), keys)}


def _key_axis(name: str, array: Shaped) -> int | None:
    return axis_of(name, "S") if "S" in labels(name, array.shape) else None


def _cast(results: Arrays, arrays: Arrays) -> Arrays:
    return {name: array.astype(result_type(name, arrays).dtype) for name, array in results.items()}


def _put_back(gradient: jax.Array, owners: jax.Array, key_heads: int) -> jax.Array:
    """Sums picked heads into the heads that they came from. A scatter would have no fixed order."""
    owned = owners[:, None, None] == jnp.arange(key_heads, dtype=jnp.int32)[None, :, None]
    owned = jnp.expand_dims(owned, range(gradient.ndim - 2))
    return jnp.sum(jnp.where(owned, gradient[..., None, :], 0), -3)
