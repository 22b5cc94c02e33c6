"""Attention and its derivatives in plain JAX, one block of queries at a time.

A block's scores take about as much memory as the keys do, and none outlives its block, however
often these functions are differentiated. Floats come in the real type.
"""

import copy
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxflash._core import remainders
from jaxflash._core.operands import (
    GRADIENT,
    TANGENT,
    Arrays,
    Options,
    axis_of,
    primal_of,
    real_type,
    result_type,
)
from jaxflash._core.varying import vary, varying_axes
from jaxflash._mods import blocks
from jaxflash._xla.tile import Tile

_BLOCK = 128


def forward(arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    real = tuple(name for name in results if name != "output_remainder")
    found = _over_blocks(Tile.forward, arrays, real, options)
    if "output_remainder" in results:
        found["output_remainder"] = remainders.of_output(found["output"], arrays["query"].dtype)
    return found


def tangent(arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    def block(tile: Tile) -> Arrays:
        tangents = {primal_of(n): array for n, array in tile.arrays.items() if n.endswith(TANGENT)}
        primals = {name: tile.arrays[name] for name in tangents}
        function = _with_operands(Tile.output_and_sum, tile)
        return tile.tangents(*jax.jvp(function, (primals,), (tangents,))[1])

    return _over_blocks(block, arrays, results, options)


def backward(arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    def block(tile: Tile) -> Arrays:
        primals = {name: tile.arrays[name] for name in map(primal_of, results)}
        _, pullback = jax.vjp(_with_operands(Tile.output_and_sum, tile), primals)
        (gradients,) = pullback(tile.cotangents())
        return {name + GRADIENT: gradient for name, gradient in gradients.items()}

    return _over_blocks(block, arrays, results, options)


def sinks_gradient(arrays: Arrays, options: Options) -> jax.Array:
    """Needs no scores, and so no loop."""
    tile = Tile(arrays, options)
    _, pullback = jax.vjp(_with_operands(Tile.sink_share, tile), {"sinks": tile.arrays["sinks"]})
    return pullback(tile.cotangents()[1])[0]["sinks"]


def _with_operands(method: Callable[[Tile], object], tile: Tile) -> Callable[[Arrays], object]:
    """A method of a tile as a function of some of its operands."""

    def function(operands: Arrays) -> object:
        changed = copy.copy(tile)
        changed.arrays = tile.arrays | operands
        return method(changed)

    return function


def _over_blocks(
    block: Callable[[Tile], Arrays], arrays: Arrays, results: tuple[str, ...], options: Options
) -> Arrays:
    """Joins the blocks' results along the queries, and sums those that have no such axis."""
    arrays, options = blocks.fold(arrays, options)
    queries = arrays["query"].shape[-3]
    if isinstance(queries, int) and queries <= _BLOCK:
        whole = block(Tile(arrays, options))
        return {name: whole[name] for name in results}
    size = jax.core.min_dim(queries, _BLOCK)

    def query_axis(name: str, array: jax.Array) -> int | None:
        axis = axis_of(name, "T")
        return None if axis is None or array.shape[axis] == 1 else array.ndim + axis

    @jax.checkpoint
    def compute(start: jax.Array, first_live: jax.Array) -> Arrays:
        slices = dict(arrays)
        for name, array in arrays.items():
            if (axis := query_axis(name, array)) is not None:
                slices[name] = jax.lax.dynamic_slice_in_dim(array, start, size, axis)
        return block(Tile(slices, options, start, first_live))

    def step(totals: Arrays, first_live: jax.Array) -> tuple[Arrays, None]:
        start = jnp.minimum(first_live, queries - size)
        parts, updated = compute(start, first_live), {}
        for name, total in totals.items():
            if (axis := query_axis(name, total)) is None:
                updated[name] = total + parts[name].astype(total.dtype)
            else:
                updated[name] = jax.lax.dynamic_update_slice_in_dim(total, parts[name], start, axis)
        return updated, None

    real = real_type(arrays["query"].dtype)
    zeros = {name: jnp.zeros(result_type(name, arrays).shape, real) for name in results}
    firsts = jnp.arange((queries + _BLOCK - 1) // _BLOCK, dtype=jnp.int32) * _BLOCK
    # A ragged last block is moved back to fit. It runs first, so that its neighbour overwrites
    # the rows that they share.
    return jax.lax.scan(step, vary(zeros, varying_axes(arrays)), firsts, reverse=True)[0]
