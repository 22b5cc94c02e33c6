"""Reverse-mode differentiation of scalars, as they are lowered.

A cotangent is a node of its value's type, so it is not rounded to 16 bits.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxflash._mods.program import Node

Cotangents = Sequence[Node | None]  # None for zero

_NUMBERS = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class _Record:
    inputs: Sequence["Scalar"]
    outputs: int
    pull_back: Callable[[Cotangents], Cotangents]
    number: int = dataclasses.field(default_factory=lambda: next(_NUMBERS))


class Scalar(NamedTuple):
    node: Node
    record: _Record | None = None  # of what gave it, if a gradient flows there
    place: int = 0  # among that record's outputs


def source(node: Node, take: Callable[[Node], None]) -> Scalar:
    """A scalar whose cotangent goes to `take`, unless it is zero."""

    def pull_back(cotangents: Cotangents) -> Cotangents:
        assert cotangents[0] is not None
        take(cotangents[0])
        return []

    return Scalar(node, _Record([], 1, pull_back))


def derived_all(
    nodes: Sequence[Node], inputs: Sequence[Scalar], pull_back: Callable[[Cotangents], Cotangents]
) -> list[Scalar]:
    is_active = any(x.record for x in inputs)
    record = _Record(inputs, len(nodes), pull_back) if is_active else None
    return [Scalar(x, record if x.type.is_float else None, i) for i, x in enumerate(nodes)]


def derived(
    node: Node, inputs: Sequence[Scalar], pull_back: Callable[[Node], Cotangents]
) -> Scalar:
    def of_one(cotangents: Cotangents) -> Cotangents:
        assert cotangents[0] is not None
        return pull_back(cotangents[0])

    return derived_all([node], inputs, of_one)[0]


def choose(condition: Node, if_true: Scalar, if_false: Scalar) -> Scalar:
    if condition.known is not None:
        return if_true if condition.known else if_false
    return derived(
        condition.choose(if_true.node, if_false.node),
        [if_true, if_false],
        lambda g: [condition.choose(g, 0), condition.choose(g.like(0), g)],
    )


def pick(index: Node, choices: Sequence[Callable[[], Scalar]]) -> Scalar:
    """The index is clamped."""
    if index.known is not None:
        return choices[min(max(index.known, 0), len(choices) - 1)]()
    found = choices[0]()
    for place, choice in enumerate(choices[1:], 1):
        found = choose(index >= place, choice(), found)
    return found


def run(seeds: Iterable[tuple[Scalar, Node | None]]) -> None:
    """Carries these scalars' cotangents back to the sources."""
    sums: dict[_Record, list[Node | None]] = {}
    waiting: list[tuple[int, _Record]] = []

    def add(shares: Iterable[tuple[Scalar, Node | None]]) -> None:
        for (_, record, place), share in shares:
            if record is None or share is None:
                continue
            if record not in sums:
                sums[record] = [None] * record.outputs
                heapq.heappush(waiting, (-record.number, record))
            before = sums[record][place]
            sums[record][place] = share if before is None else before + share

    add(seeds)
    while waiting:
        _, record = heapq.heappop(waiting)
        add(zip(record.inputs, record.pull_back(sums.pop(record)), strict=True))
