"""A sum over the visible tiles of pairs, as a primitive.

The number of tiles is known only at run time. JAX cannot transpose such a loop, and under `vmap`
would mask its steps rather than skip them. But the sum's derivative, its transpose and its batch
are each a sum over the same tiles, of another function. Nothing of a tile outlives it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxflash._core.operands import Shaped, real_type
from jaxflash._core.varying import vary, vary_alike, varying_axes
from jaxflash._xla.tiling import Place, Tiling

Values = Sequence[jax.Array]
Function = Callable[[Place, Values], Values]  # of the arrays' slices


class Axes(NamedTuple):
    """Where an array has its queries and its keys, counted from the end."""

    query: int | None
    key: int | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """Each block of queries gets at least one tile.

    `spans` and `is_visible` take only the first `constants` inputs, which have no derivatives, and
    answer for each batch entry. A tile runs if any entry needs it.
    """

    tiling: Tiling
    compute: Function  # a tile's share of the outputs, which is zero for tokens that are not live
    spans: Function  # for a block against every key: the first key that it may see, and the end
    is_visible: Function | None  # for a tile within those: whether it has a visible pair
    constants: int
    inputs: tuple[Axes, ...]
    outputs: tuple[Axes, ...]
    types: tuple[jax.ShapeDtypeStruct, ...]  # of the outputs
    # In place of the sum of two shares. The outputs then count as constants.
    merge: Callable[[Values, Values], Values] | None = None

    def __repr__(self) -> str:
        return repr(self.tiling)

    def __call__(self, values: Values) -> Values:
        return _primitive.bind(*vary_alike(list(values)), loop=self)


def _window(array: Shaped, axes: Axes, place: Place) -> tuple[list[Any], list[int]]:
    """The corner and the shape of a tile's slice."""
    corner, shape = [jnp.int32(0)] * len(array.shape), list(array.shape)
    for axis, side in zip(axes, (place.queries, place.keys), strict=True):
        if axis is not None:
            corner[axis], shape[axis] = jnp.int32(side.start), side.size
    return corner, shape


def _slices(arrays: Values, axes: Sequence[Axes], place: Place) -> Values:
    def cut(array: jax.Array, own: Axes) -> jax.Array:
        corner, shape = _window(array, own, place)
        if tuple(shape) == array.shape:
            return array
        return jax.lax.dynamic_slice(array, corner, shape, allow_negative_indices=False)

    return [cut(array, own) for array, own in zip(arrays, axes, strict=False)]


def _add_tile(loop: Loop, values: Values, place: Place, totals: Values) -> Values:
    parts = loop.compute(place, _slices(values, loop.inputs, place))
    parts = [part.astype(total.dtype) for part, total in zip(parts, totals, strict=True)]
    if loop.merge is None:
        parts = [
            part if loop.tiling.is_single and axes.query else part + _slices([x], [axes], place)[0]
            for part, x, axes in zip(parts, totals, loop.outputs, strict=True)
        ]
    elif not loop.tiling.is_single:
        parts = list(loop.merge(_slices(totals, loop.outputs, place), parts))
    return [
        jax.lax.dynamic_update_slice(
            total, part, _window(total, axes, place)[0], allow_negative_indices=False
        )
        for total, part, axes in zip(totals, parts, loop.outputs, strict=True)
    ]


def _add_block(loop: Loop, values: Values, totals: Values, query: jax.Array) -> Values:
    tiling, constants = loop.tiling, values[: loop.constants]
    strip = tiling.strip(query)
    if tiling.columns == tiling.keys:
        return _add_tile(loop, values, strip, totals)
    starts, ends = loop.spans(strip, _slices(constants, loop.inputs, strip))
    no_key = jnp.int32(tiling.keys)

    def next_key(least: jax.Array) -> jax.Array:
        firsts = jnp.maximum(starts, least)
        return jnp.min(jnp.where(firsts < ends, firsts, no_key))

    first_key = next_key(jnp.int32(0))
    if tiling.is_single:
        return _add_tile(loop, values, tiling.tile(query, first_key, True), totals)

    def step(state: tuple[jax.Array, jax.Array, Values]) -> tuple[jax.Array, jax.Array, Values]:
        key, is_first, totals = state
        place, following = tiling.tile(query, key, is_first), next_key(key + tiling.columns)
        add = functools.partial(_add_tile, loop, values, place)
        if loop.is_visible is None:
            return following, jnp.zeros_like(is_first), add(totals)
        (is_visible,) = loop.is_visible(place, _slices(constants, loop.inputs, place))
        runs = jnp.any(is_visible) | (is_first & (following == no_key))
        # A loop updates the totals in place, where a `cond` may copy them.
        _, totals = jax.lax.while_loop(
            lambda state: state[0], lambda state: (~state[0], add(state[1])), (runs, totals)
        )
        return following, is_first & ~runs, totals

    state = vary((first_key, jnp.bool_(True), totals), varying_axes(values))
    return jax.lax.while_loop(lambda state: (state[0] < no_key) | state[1], step, state)[2]


def _run(*values: jax.Array, loop: Loop) -> Values:
    def step(totals: Values, query: jax.Array) -> tuple[Values, None]:
        return _add_block(loop, values, totals, query), None

    zeros: Values = [jnp.zeros(own.shape, real_type(own.dtype)) for own in loop.types]
    queries = loop.tiling.first_queries()
    # A ragged last block runs first, so that its neighbour may overwrite the rows that they share.
    totals, _ = jax.lax.scan(step, vary(zeros, varying_axes(values)), queries, reverse=True)
    return [total.astype(own.dtype) for total, own in zip(totals, loop.types, strict=True)]


def _abstract_eval(*types: ShapedArray, loop: Loop) -> list[ShapedArray]:
    sharding = types[-1].sharding
    return [
        types[-1].update(
            own.shape, own.dtype, False, sharding=sharding.update(spec=jax.P(*[None] * own.ndim))
        )
        for own in loop.types
    ]


def _with(values: Sequence[Any], indices: Sequence[int], replacements: Values) -> list[Any]:
    changed = dict(zip(indices, replacements, strict=True))
    return [changed.get(index, value) for index, value in enumerate(values)]


def _jvp(values: Values, tangents: Sequence[Any], *, loop: Loop) -> tuple[Values, Sequence[Any]]:
    results, count = loop(values), len(values)
    moving = [i for i in range(loop.constants, count) if not isinstance(tangents[i], ad.Zero)]
    if loop.merge or not moving:
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]

    def compute(place: Place, slices: Values) -> Values:
        def function(*primals: jax.Array) -> Values:
            return loop.compute(place, _with(slices[:count], moving, primals))

        return jax.jvp(function, [slices[i] for i in moving], list(slices[count:]))[1]

    inputs = (*loop.inputs, *(loop.inputs[i] for i in moving))
    derivative = dataclasses.replace(loop, compute=compute, inputs=inputs)
    return results, derivative([*values, *(tangents[i] for i in moving)])


def _transpose(cotangents: Sequence[Any], *values: Any, loop: Loop) -> list[jax.Array | None]:
    linear = [i for i, value in enumerate(values) if ad.is_undefined_primal(value)]
    known = [i for i in range(len(values)) if i not in linear]
    given = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    nothing: list[Any] = [None] * len(values)
    if not given:
        return nothing
    types = tuple(jax.ShapeDtypeStruct(values[i].aval.shape, values[i].aval.dtype) for i in linear)
    outputs = tuple(loop.inputs[i] for i in linear)

    def compute(place: Place, slices: Values) -> Values:
        fixed, axes = _with(nothing, known, slices[: len(known)]), varying_axes(slices)

        def function(*unknowns: jax.Array) -> Values:
            parts = loop.compute(place, _with(fixed, linear, unknowns))
            return vary([parts[i] for i in given], axes)

        zeros = [
            jnp.zeros(_window(own, where, place)[1], own.dtype)
            for own, where in zip(types, outputs, strict=True)
        ]
        return list(jax.linear_transpose(function, *vary(zeros, axes))(list(slices[len(known) :])))

    inputs = (*(loop.inputs[i] for i in known), *(loop.outputs[i] for i in given))
    transpose = dataclasses.replace(
        loop, compute=compute, inputs=inputs, outputs=outputs, types=types
    )
    found = transpose([*(values[i] for i in known), *(cotangents[i] for i in given)])
    return _with(nothing, linear, found)


def _batch(values: Values, axes: Sequence[int | None], *, loop: Loop) -> tuple[Values, list[int]]:
    pairs = list(zip(values, axes, strict=True))
    size = next(value.shape[axis] for value, axis in pairs if axis is not None)
    fronts = [None if axis is None else 0 for axis in axes]

    def mapped(function: Function, count: int) -> Function:
        if 0 not in fronts[:count]:
            return function
        return lambda place, slices: jax.vmap(lambda *own: function(place, own), fronts[:count])(
            *slices
        )

    batched = dataclasses.replace(
        loop,
        compute=mapped(loop.compute, len(values)),
        spans=mapped(loop.spans, loop.constants),
        is_visible=loop.is_visible and mapped(loop.is_visible, loop.constants),
        types=tuple(jax.ShapeDtypeStruct((size, *own.shape), own.dtype) for own in loop.types),
    )
    moved = [value if axis is None else jnp.moveaxis(value, axis, 0) for value, axis in pairs]
    return batched(moved), [0] * len(loop.types)


_primitive = Primitive("jaxflash_tiles")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
