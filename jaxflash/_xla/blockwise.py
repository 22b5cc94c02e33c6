"""Attention and its derivatives in plain JAX, one visible tile of pairs at a time.

A tile's scores take about as much memory as the keys do, and none outlives its tile, however often
these functions are differentiated. Floats come in the real type.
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
    layout_of,
    primal_of,
    real_type,
    result_type,
)
from jaxflash._mods import blocks
from jaxflash._xla import tiling
from jaxflash._xla.loop import Axes, Loop, Values
from jaxflash._xla.tile import Tile, merge
from jaxflash._xla.tiling import Place
from jaxflash._xla.visibility import Visibility, has_holes

# The parts of a softmax, and the results whose shapes they have.
_PARTS = {"row_max": "lse", "row_sum": "lse", "weighted": "output", "max_logits": "max_logits"}


def forward(arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    arrays, options = blocks.fold(arrays, options)
    names = tuple(name for name, like in _PARTS.items() if like in results)
    parts = _over_tiles(Tile.partial_softmax, arrays, names, options, merge)
    lse, remainder = remainders.log_sum(parts["row_max"], parts["row_sum"])
    found = parts | {"lse": lse, "lse_remainder": remainder}
    if "output" in results:
        divisor = jnp.where(parts["row_sum"] == 0, 1, parts["row_sum"])
        found["output"] = parts["weighted"] / divisor.mT[..., None]
    if "output_remainder" in results:
        found["output_remainder"] = remainders.of_output(found["output"], arrays["query"].dtype)
    return {name: found[name] for name in results}


def tangent(arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    def block(tile: Tile) -> Arrays:
        tangents = {primal_of(n): array for n, array in tile.arrays.items() if n.endswith(TANGENT)}
        primals = {name: tile.arrays[name] for name in tangents}
        function = _with_operands(Tile.output_and_sum, tile)
        return tile.tangents(*jax.jvp(function, (primals,), (tangents,))[1])

    return _derivative(block, arrays, results, options)


def backward(arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    def block(tile: Tile) -> Arrays:
        primals = {name: tile.arrays[name] for name in map(primal_of, results)}
        _, pullback = jax.vjp(_with_operands(Tile.output_and_sum, tile), primals)
        (gradients,) = pullback(tile.cotangents())
        return {name + GRADIENT: gradient for name, gradient in gradients.items()}

    return _derivative(block, arrays, results, options)


def sinks_gradient(arrays: Arrays, options: Options) -> jax.Array:
    """Needs no scores, and so no loop."""
    tile = Tile(arrays, options, tiling.whole(arrays))
    _, pullback = jax.vjp(_with_operands(Tile.sink_share, tile), {"sinks": tile.arrays["sinks"]})
    return pullback(tile.cotangents()[1])[0]["sinks"]


def _with_operands(method: Callable[[Tile], object], tile: Tile) -> Callable[[Arrays], object]:
    """A method of a tile as a function of some of its operands."""

    def function(operands: Arrays) -> object:
        changed = copy.copy(tile)
        changed.arrays = tile.arrays | operands
        return method(changed)

    return function


def _derivative(
    block: Callable[[Tile], Arrays], arrays: Arrays, results: tuple[str, ...], options: Options
) -> Arrays:
    """Makes each row's probabilities sum to one, where the saved log-sum-exp may not.

    A kernel rounded the dot products in its own way, and a large one's last bit counts. The
    compiler may likewise round a user's function differently in each pass.
    """
    arrays, options = blocks.fold(arrays, options)
    may_differ = options.implementation != "xla" or options.score_mod is not None
    renormalizes = options.has_all_keys and may_differ
    if renormalizes and not tiling.choose(arrays, options).is_single:
        arrays, renormalizes = arrays | _own_log_sum(arrays, options), False
    return _over_tiles(block, arrays, results, options, renormalizes=renormalizes)


def _own_log_sum(arrays: Arrays, options: Options) -> Arrays:
    """The log-sum-exp of plain JAX's logits, with the derivatives of the saved one."""
    operands = {name: array for name, array in arrays.items() if name == primal_of(name)}
    own = forward(operands, ("lse", "lse_remainder"), options)
    saved = arrays["lse"]
    is_finite = jnp.isfinite(saved) & jnp.isfinite(own["lse"])
    moved = own["lse"] + (saved - jax.lax.stop_gradient(saved))
    return {
        "lse": jnp.where(is_finite, moved, saved),
        "lse_remainder": jnp.where(is_finite, own["lse_remainder"], arrays["lse_remainder"]),
    }


def _axes(name: str, shape: tuple[int, ...]) -> Axes:
    found = (axis_of(name, letter) for letter in "TS")
    return Axes(*(None if axis is None or shape[axis] == 1 else axis for axis in found))


def _over_tiles(
    block: Callable[[Tile], Arrays],
    arrays: Arrays,
    results: tuple[str, ...],
    options: Options,
    merge: Callable[[Arrays, Arrays], Arrays] | None = None,
    renormalizes: bool = False,
) -> Arrays:
    """Sums or merges the tiles' results, each in its place along the queries and the keys."""
    tiles = tiling.choose(arrays, options)
    if tiles.is_whole:
        whole = block(Tile(arrays, options, tiling.whole(arrays), renormalizes))
        return {name: whole[name] for name in results}
    constants = [name for name in arrays if not layout_of(name).differentiable]
    names = constants + [name for name in arrays if name not in constants]
    rank, real = arrays["query"].ndim, real_type(arrays["query"].dtype)
    likes = [_PARTS.get(name, name) for name in results]
    shapes = [result_type(like, arrays).shape for like in likes]

    def compute(place: Place, slices: Values) -> Values:
        found = block(Tile(dict(zip(names, slices, strict=True)), options, place, renormalizes))
        return [found[name].astype(real) for name in results]

    def visibility(place: Place, slices: Values) -> Visibility:
        return Visibility(dict(zip(constants, slices, strict=True)), options, place, rank)

    def is_visible(place: Place, slices: Values) -> Values:
        return [jnp.any(visibility(place, slices).visible())]

    def merge_in_order(*parts: Values) -> Values:
        assert merge is not None
        merged = merge(*(dict(zip(results, part, strict=True)) for part in parts))
        return [merged[name] for name in results]

    loop = Loop(
        tiles,
        compute,
        spans=lambda place, slices: visibility(place, slices).spans(),
        is_visible=is_visible if has_holes(arrays, options) else None,
        constants=len(constants),
        inputs=tuple(_axes(name, arrays[name].shape) for name in names),
        outputs=tuple(map(_axes, likes, shapes)),
        types=tuple(jax.ShapeDtypeStruct(shape, real) for shape in shapes),
        merge=merge_in_order if merge else None,
    )
    return dict(zip(results, loop([arrays[name] for name in names]), strict=True))
