"""Arrays whose elements are lowered on demand, and the primitives that only move elements.

So a function may index a large array through any of these, and small vectors unroll.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxflash._core.operands import Shape
from jaxflash._mods import scalars, tape
from jaxflash._mods.program import LONGEST_PROGRAM, Builder, Node, Op, Size, TooLongError, Type
from jaxflash._mods.scalars import UnsupportedError
from jaxflash._mods.tape import Scalar

Index = tuple[Node, ...]  # within the array's bounds


class Lazy:
    def __init__(
        self, builder: Builder, shape: Sequence[int], dtype: np.dtype, at: Callable[[Index], Scalar]
    ) -> None:
        self.builder, self.shape, self.dtype = builder, tuple(shape), dtype
        self.at = functools.cache(at)

    def view(self, shape: Sequence[int], move: Callable[[Index], Sequence[Node]]) -> "Lazy":
        return Lazy(self.builder, shape, self.dtype, lambda index: self.at(tuple(move(index))))

    def map(self, change: Callable[[Scalar], Scalar]) -> "Lazy":
        return Lazy(self.builder, self.shape, self.dtype, lambda index: change(self.at(index)))

    def broadcast_at(self, index: Index) -> Scalar:
        """For the index of an array of this rank, or of any if this is a scalar."""
        pairs = zip(index, self.shape, strict=False)
        return self.at(tuple(i.like(0) if size == 1 else i for i, size in pairs))

    def elements(self) -> list[Scalar]:
        return [self.at(index) for index in indices(self.builder, self.shape)]


def size_of(builder: Builder, size: int) -> Node:
    if isinstance(size, int | np.integer):
        return builder.constant(size)
    return builder.node(Op.LOAD, Type.INT32, (builder.constant(0),), Size(size))


def indices(builder: Builder, shape: Shape) -> Iterator[Index]:
    if not isinstance(count := math.prod(shape), int | np.integer):
        raise UnsupportedError(" over a symbolic size")
    if count > LONGEST_PROGRAM:
        raise TooLongError
    return (tuple(map(builder.constant, index)) for index in np.ndindex(*shape))


def offset(builder: Builder, index: Index, shape: Shape) -> Node:
    found = builder.constant(0)
    for i, size in zip(index, shape, strict=True):
        found = found * size_of(builder, size) + i
    return found


def of_elements(builder: Builder, shape: Shape, dtype: np.dtype, items: Sequence[Scalar]) -> Lazy:
    choices = [functools.partial(items.__getitem__, place) for place in range(len(items))]
    return Lazy(builder, shape, dtype, lambda i: tape.pick(offset(builder, i, shape), choices))


def constant(builder: Builder, array: np.ndarray) -> Lazy:
    type = scalars.type_of(array.dtype)
    items = [Scalar(builder.constant(x.item(), type)) for x in array.ravel()]
    return of_elements(builder, array.shape, array.dtype, items)


def inserted(index: Sequence[Node], axes: Sequence[int], values: Sequence[Node]) -> Index:
    given, rest = dict(zip(axes, values, strict=True)), iter(index)
    return tuple(given[i] if i in given else next(rest) for i in range(len(index) + len(axes)))


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _broadcast(x: Lazy, *, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> Lazy:
    def at(index: Index) -> Scalar:
        return x.broadcast_at(tuple(index[axis] for axis in broadcast_dimensions))

    return Lazy(x.builder, shape, x.dtype, at)


def _squeeze(x: Lazy, *, dimensions: Shape, **_: Any) -> Lazy:
    zeros = [x.builder.constant(0)] * len(dimensions)
    return x.view(without(x.shape, dimensions), lambda i: inserted(i, dimensions, zeros))


def _transpose(x: Lazy, *, permutation: Shape, **_: Any) -> Lazy:
    return x.view([x.shape[axis] for axis in permutation], lambda i: inserted((), permutation, i))


def _reshape(x: Lazy, *, new_sizes: Shape, dimensions: Shape | None = None, **_: Any) -> Lazy:
    x = x if dimensions is None else _transpose(x, permutation=dimensions)

    def move(index: Index) -> list[Node]:
        rest, found = offset(x.builder, index, new_sizes), []
        for size in x.shape[:0:-1]:
            extent = size_of(x.builder, size)
            found.append(rest.like(0) if size == 1 else rest % extent)
            rest = rest / extent
        return [rest, *found[::-1]][: len(x.shape)]

    return x.view(new_sizes, move)


def _slice(
    x: Lazy, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None = None, **_: Any
) -> Lazy:
    axes = list(zip(start_indices, limit_indices, strides or [1] * len(x.shape), strict=True))

    def move(index: Index) -> list[Node]:
        pairs = zip(index, axes, strict=True)
        return [i * step + size_of(x.builder, start) for i, (start, _, step) in pairs]

    return x.view([(limit - start + step - 1) // step for start, limit, step in axes], move)


def _clamped(start: Node, room: int) -> Node:
    return start.like(0) if room == 0 else start.clamp(0, size_of(start.builder, room))


def _dynamic_slice(x: Lazy, *starts: Lazy, slice_sizes: Shape, **_: Any) -> Lazy:
    firsts = [
        _clamped(scalars.as_index(start.at(()).node, start.dtype), size - taken)
        for start, size, taken in zip(starts, x.shape, slice_sizes, strict=True)
    ]
    return x.view(slice_sizes, lambda index: [a + b for a, b in zip(firsts, index, strict=True)])


def _gather(
    x: Lazy,
    starts: Lazy,
    *,
    dimension_numbers: jax.lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: jax.lax.GatherScatterMode,
    fill_value: float | None,
    **_: Any,
) -> Lazy:
    numbers, builder = dimension_numbers, x.builder
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept, batch = iter(without(slice_sizes, dropped)), iter(starts.shape[:-1])
    rank = len(starts.shape) - 1 + len(numbers.offset_dims)
    shape = [next(kept if axis in numbers.offset_dims else batch) for axis in range(rank)]

    def at(index: Index) -> Scalar:
        entry = [i for axis, i in enumerate(index) if axis not in numbers.offset_dims]
        inner = [index[axis] for axis in numbers.offset_dims]
        place = list(inserted(inner, dropped, [builder.constant(0)] * len(dropped)))
        for axis, own in zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        ):
            place[axis] = entry[own]
        is_inside = builder.constant(1)
        for column, axis in enumerate(numbers.start_index_map):
            start = starts.at((*entry, builder.constant(column))).node
            start = scalars.as_index(start, starts.dtype)
            first = _clamped(start, x.shape[axis] - slice_sizes[axis])
            place[axis] += first
            is_inside &= start.equals(first)
        found = x.at(tuple(place))
        if mode != jax.lax.GatherScatterMode.FILL_OR_DROP:
            return found
        fill = constant(builder, np.asarray(fill_value).astype(x.dtype))
        return tape.choose(is_inside, found, fill.at(()))

    return Lazy(builder, shape, x.dtype, at)


def _concatenate(*parts: Lazy, dimension: int, **_: Any) -> Lazy:
    first, sizes = parts[0], [part.shape[dimension] for part in parts]

    def at(index: Index) -> Scalar:
        found, i = None, index[dimension]
        for part, size, start in zip(parts, sizes, itertools.accumulate([0, *sizes]), strict=False):
            own = i - size_of(first.builder, start)
            if size == 0 or (own >= 0).known == 0:
                continue
            place = (*index[:dimension], _clamped(own, size - 1), *index[dimension + 1 :])
            element = part.at(place)
            found = element if found is None else tape.choose(own >= 0, element, found)
        assert found is not None
        return found

    shape = (*first.shape[:dimension], sum(sizes), *first.shape[dimension + 1 :])
    return Lazy(first.builder, shape, first.dtype, at)


def stack(*parts: Lazy, axis: int, **_: Any) -> Lazy:
    first = parts[0]

    def at(index: Index) -> Scalar:
        rest = (*index[:axis], *index[axis + 1 :])
        return tape.pick(index[axis], [functools.partial(part.at, rest) for part in parts])

    shape = (*first.shape[:axis], len(parts), *first.shape[axis:])
    return Lazy(first.builder, shape, first.dtype, at)


def unstack(x: Lazy, *, axis: int, **_: Any) -> list[Lazy]:
    def part(place: Index) -> Lazy:
        return x.view(without(x.shape, [axis]), lambda index: inserted(index, [axis], place))

    return [part(place) for place in indices(x.builder, (x.shape[axis],))]


def _split(x: Lazy, *, sizes: Shape, axis: int, **_: Any) -> list[Lazy]:
    def part(start: int, limit: int) -> Lazy:
        starts = tuple(start if i == axis else 0 for i in range(len(x.shape)))
        limits = (*x.shape[:axis], limit, *x.shape[axis + 1 :])
        return _slice(x, start_indices=starts, limit_indices=limits)

    return [part(*ends) for ends in itertools.pairwise(itertools.accumulate([0, *sizes]))]


def _reverse(x: Lazy, *, dimensions: Shape, **_: Any) -> Lazy:
    lasts = {axis: size_of(x.builder, x.shape[axis] - 1) for axis in dimensions}
    return x.view(
        x.shape, lambda index: [lasts[a] - i if a in lasts else i for a, i in enumerate(index)]
    )


def _tile(x: Lazy, *, reps: Shape, **_: Any) -> Lazy:
    return x.view(
        [size * count for size, count in zip(x.shape, reps, strict=True)],
        lambda index: [i % size_of(x.builder, n) for i, n in zip(index, x.shape, strict=True)],
    )


def iota(builder: Builder, *, dtype: np.dtype, shape: Shape, dimension: int, **_: Any) -> Lazy:
    def at(index: Index) -> Scalar:
        return Scalar(scalars.convert(index[dimension], np.dtype(np.int32), dtype))

    return Lazy(builder, shape, dtype, at)


MOVES: dict[str, Callable[..., Lazy | list[Lazy]]] = {
    "broadcast_in_dim": _broadcast,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "reshape": _reshape,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "concatenate": _concatenate,
    "stack": stack,
    "unstack": unstack,
    "split": _split,
    "rev": _reverse,
    "tile": _tile,
}
