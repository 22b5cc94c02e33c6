"""Arithmetic on lazy arrays, and its sums and other reductions, which unroll."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxflash._core.operands import Shape
from jaxflash._mods import arrays, scalars, tape
from jaxflash._mods.arrays import Index, Lazy
from jaxflash._mods.scalars import UnsupportedError
from jaxflash._mods.tape import Scalar

# Applies a primitive with no parameters to scalars of a dtype.
Combine = Callable[[Primitive, np.dtype, Scalar, Scalar], Scalar]

_FOLDS = {
    "sum": jax.lax.add_p,
    "prod": jax.lax.mul_p,
    "max": jax.lax.max_p,
    "min": jax.lax.min_p,
    "and": jax.lax.and_p,
    "or": jax.lax.or_p,
    "xor": jax.lax.xor_p,
}


def mapped(inputs: Sequence[Lazy], dtype: np.dtype, apply: Callable[..., Scalar]) -> Lazy:
    """The inputs are scalars, or of one rank."""
    shapes = [x.shape for x in inputs if x.shape]
    shape = [next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True)]
    return Lazy(
        inputs[0].builder, shape, dtype, lambda i: apply(*(x.broadcast_at(i) for x in inputs))
    )


def select(which: Lazy, *cases: Lazy) -> Lazy:
    def apply(index: Scalar, *choices: Scalar) -> Scalar:
        if which.dtype == np.bool_ and len(choices) == 2:
            return tape.choose(index.node, choices[1], choices[0])
        lazily = [functools.partial(choices.__getitem__, i) for i in range(len(choices))]
        return tape.pick(scalars.as_index(index.node, which.dtype), lazily)

    return mapped([which, *cases], cases[0].dtype, apply)


def converted(x: Scalar, old: np.dtype, new: np.dtype) -> Scalar:
    return tape.derived(scalars.convert(x.node, old, new), [x], lambda g: [g.convert(x.node.type)])


def _wide(dtype: np.dtype) -> np.dtype:
    """In which sums are taken."""
    return scalars.type_of(dtype).dtype if scalars.is_float(dtype) else dtype


def _fold(combine: Combine, how: str, dtype: np.dtype, terms: Sequence[Scalar]) -> Scalar:
    if not terms:
        raise UnsupportedError(" of no elements")
    total = functools.reduce(functools.partial(combine, _FOLDS[how], _wide(dtype)), terms)
    return converted(total, _wide(dtype), dtype)


def _along(x: Lazy, axes: Sequence[int], index: Index) -> list[Scalar]:
    places = arrays.indices(x.builder, tuple(x.shape[axis] for axis in axes))
    return [x.at(arrays.inserted(index, axes, place)) for place in places]


def _reduce(how: str, combine: Combine, x: Lazy, *, axes: Shape, **_: Any) -> Lazy:
    def at(index: Index) -> Scalar:
        return _fold(combine, how, x.dtype, _along(x, axes, index))

    return Lazy(x.builder, arrays.without(x.shape, axes), x.dtype, at)


def _find(test: str, _: Combine, x: Lazy, *, axes: Shape, index_dtype: np.dtype) -> Lazy:
    """The first of the largest or the least, or the first NaN."""

    def at(index: Index) -> Scalar:
        best, *others = (term.node for term in _along(x, axes, index))
        found = x.builder.constant(0, scalars.type_of(index_dtype))
        for place, node in enumerate(others, 1):
            wins = (scalars.apply(test, [node, best], [x.dtype], {}) ^ 1) & best.equals(best)
            best, found = wins.choose(node, best), wins.choose(found.like(place), found)
        return Scalar(found)

    return Lazy(x.builder, arrays.without(x.shape, axes), np.dtype(index_dtype), at)


def _dot(
    combine: Combine,
    x: Lazy,
    y: Lazy,
    *,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    preferred_element_type: np.dtype | None,
    **_: Any,
) -> Lazy:
    dtype = x.dtype if preferred_element_type is None else np.dtype(preferred_element_type)
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_axes, y_axes = (*x_batch, *x_summed), (*y_batch, *y_summed)
    x_own, y_own = arrays.without(x.shape, x_axes), arrays.without(y.shape, y_axes)
    is_boolean, split = dtype == np.bool_, len(x_batch) + len(x_own)

    def product(index: Index, place: Index) -> Scalar:
        shared = (*index[: len(x_batch)], *place)
        a = x.at(arrays.inserted(index[len(x_batch) : split], x_axes, shared))
        b = y.at(arrays.inserted(index[split:], y_axes, shared))
        a, b = converted(a, x.dtype, _wide(dtype)), converted(b, y.dtype, _wide(dtype))
        return combine(jax.lax.mul_p, _wide(dtype), a, b)

    def at(index: Index) -> Scalar:
        places = arrays.indices(x.builder, tuple(x.shape[axis] for axis in x_summed))
        terms = [product(index, place) for place in places]
        return _fold(combine, "or" if is_boolean else "sum", dtype, terms)

    return Lazy(x.builder, (*(x.shape[axis] for axis in x_batch), *x_own, *y_own), dtype, at)


REDUCTIONS: dict[str, Callable[..., Lazy]] = {
    **{f"reduce_{how}": functools.partial(_reduce, how) for how in _FOLDS},
    "argmax": functools.partial(_find, "le"),
    "argmin": functools.partial(_find, "ge"),
    "dot_general": _dot,
}
