"""The programs of scalar operations that kernels run. docs/native-interface.md has their format."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

LONGEST_PROGRAM = 4096
MOST_CAPTURES = 64
_MOST_WORK = 64 * LONGEST_PROGRAM  # Many nodes are repeats, or fold, or go unused.


class Op(enum.IntEnum):
    """Exported programs hold these numbers."""

    CONSTANT, BATCH, HEAD, QUERY, KEY, SCORE, COTANGENT, LOAD = range(8)
    RESULT, SCORE_GRADIENT, ACCUMULATE, SELECT, CONVERT, BITCAST = range(8, 14)
    LESS, LESS_EQUAL, EQUAL = range(14, 17)
    ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, MINIMUM, MAXIMUM, ABS = range(17, 25)
    AND, OR, XOR, SHIFT_LEFT, SHIFT_RIGHT, SHIFT_RIGHT_LOGICAL = range(25, 31)
    FLOOR, ROUND, SQRT, EXP, EXPM1, LOG, LOG1P, TANH, SIN, COS, ERF, ERFC = range(31, 43)
    EXP2, LOG2, POW, ATAN2 = range(43, 47)


class Type(enum.IntEnum):
    INT32, INT64, FLOAT32, FLOAT64 = range(4)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.name.lower())

    @property
    def is_float(self) -> bool:
        return self >= Type.FLOAT32

    @property
    def bits(self) -> Type:
        """The integers of the same width."""
        return Type(self % 2)


@dataclasses.dataclass(frozen=True)
class Starts:
    """Names an array that says, for each batch entry, where its part of an operand starts."""

    operand: str


@dataclasses.dataclass(frozen=True)
class Size:
    """Names an array whose one element is a symbolic size."""

    size: int


class TooLongError(Exception):
    pass


_COMPARISONS = (Op.LESS, Op.LESS_EQUAL, Op.EQUAL)
_INTEGER_FOLDS: dict[Op, Callable[[int, int], int]] = {
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.EQUAL: operator.eq,
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.MINIMUM: min,
    Op.MAXIMUM: max,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
}
_INTEGER_IDENTITIES = {Op.ADD: 0, Op.SUBTRACT: 0, Op.MULTIPLY: 1, Op.DIVIDE: 1, Op.OR: 0, Op.XOR: 0}


def _binary(op: Op, is_reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    def method(node: Node, other: Node | float) -> Node:
        return node.like(other).apply(op, node) if is_reflected else node.apply(op, other)

    return method


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An instruction's value. Operators mean what their opcodes do: `/` truncates integers."""

    builder: Builder = dataclasses.field(repr=False)
    number: int
    op: Op
    type: Type
    operands: tuple[Node, ...] = dataclasses.field(repr=False)
    immediate: Hashable  # a constant's bits, or what names an array

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD)
    __sub__, __rsub__ = _binary(Op.SUBTRACT), _binary(Op.SUBTRACT, True)
    __mul__, __rmul__ = _binary(Op.MULTIPLY), _binary(Op.MULTIPLY)
    __truediv__, __rtruediv__ = _binary(Op.DIVIDE), _binary(Op.DIVIDE, True)
    __mod__ = _binary(Op.REMAINDER)
    __and__, __or__, __xor__ = _binary(Op.AND), _binary(Op.OR), _binary(Op.XOR)
    __lshift__, __rshift__ = _binary(Op.SHIFT_LEFT), _binary(Op.SHIFT_RIGHT)
    __lt__, __gt__ = _binary(Op.LESS), _binary(Op.LESS, True)
    __le__, __ge__ = _binary(Op.LESS_EQUAL), _binary(Op.LESS_EQUAL, True)
    equals, minimum, maximum = _binary(Op.EQUAL), _binary(Op.MINIMUM), _binary(Op.MAXIMUM)

    def __neg__(self) -> Node:
        return self * -1

    def __abs__(self) -> Node:
        return self.apply(Op.ABS)

    @property
    def known(self) -> int | None:
        """Its value, if it is a constant integer."""
        is_known = self.op == Op.CONSTANT and not self.type.is_float
        return self.immediate if is_known and isinstance(self.immediate, int) else None

    def like(self, value: Node | float) -> Node:
        return value if isinstance(value, Node) else self.builder.constant(value, self.type)

    def apply(self, op: Op, *others: Node | float) -> Node:
        operands = (self, *map(self.like, others))
        type = Type.INT32 if op in _COMPARISONS else self.type
        if others and not self.type.is_float:
            a, b = (operand.known for operand in operands)
            if a is not None and b is not None:
                if op in _INTEGER_FOLDS:
                    return self.builder.constant(_INTEGER_FOLDS[op](a, b), type)
                if op in (Op.DIVIDE, Op.REMAINDER) and a >= 0 and b > 0:
                    return self.like(a // b if op == Op.DIVIDE else a % b)
            if b is not None and b == _INTEGER_IDENTITIES.get(op):
                return self
            if op == Op.ADD and a == 0:
                return operands[1]
        return self.builder.node(op, type, operands)

    def choose(self, if_true: Node, if_false: Node | float) -> Node:
        if_false = if_true.like(if_false)
        if self.known is not None or if_true is if_false:
            return if_true if self.known else if_false
        return self.builder.node(Op.SELECT, if_true.type, (self, if_true, if_false))

    def clamp(self, low: Node | float, high: Node | float) -> Node:
        return self.maximum(low).minimum(high)

    def convert(self, type: Type) -> Node:
        if self.known is not None and not type.is_float:
            return self.builder.constant(self.known, type)
        return self if type == self.type else self.builder.node(Op.CONVERT, type, (self,))

    def bitcast(self, type: Type) -> Node:
        return self if type == self.type else self.builder.node(Op.BITCAST, type, (self,))


@dataclasses.dataclass(frozen=True)
class Program:
    rows: tuple[tuple[int, int, int, int, int], ...]
    arrays: tuple[Hashable, ...]  # that its loads number

    def encode(self, arrays: Sequence[Hashable]) -> np.ndarray:
        """The attribute, for a call whose captures are `arrays`."""
        words = np.array(self.rows, np.int64)
        names_array = np.isin(words[:, 0], (Op.LOAD, Op.ACCUMULATE))
        words[names_array, -1] = [arrays.index(self.arrays[i]) for i in words[names_array, -1]]
        return words.ravel()


class Builder:
    """Equal instructions are one node."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self.work = 0  # how many nodes were asked for

    def node(
        self, op: Op, type: Type, operands: tuple[Node, ...] = (), immediate: Hashable = 0
    ) -> Node:
        self.work += 1
        if self.work > _MOST_WORK:
            raise TooLongError
        key = (op, type, operands, immediate)
        if key not in self._nodes:
            self._nodes[key] = Node(self, len(self._nodes), *key)
        return self._nodes[key]

    def constant(self, value: float, type: Type = Type.INT32) -> Node:
        """Integers wrap around."""
        if type.is_float:
            bits = int(np.array(value, type.dtype).view(type.bits.dtype))
        else:
            half = 1 << (8 * type.dtype.itemsize - 1)
            bits = (int(value) + half) % (2 * half) - half
        return self.node(Op.CONSTANT, type, (), bits)

    def finish(self, result: Node, later: Sequence[Node] = ()) -> Program:
        """`later` are the outputs that follow the result. What no output needs is left out."""
        result = self.node(Op.RESULT, result.type, (result,))
        after = _ancestors(later)
        before = _ancestors([result, *(node for node in after if node.op == Op.SCORE)])
        order = [
            *sorted(before - {result}, key=lambda node: node.number),
            result,
            *sorted(after - before - set(later), key=lambda node: node.number),
            *later,
        ]
        if len(order) > LONGEST_PROGRAM:
            raise TooLongError
        places = {node: place for place, node in enumerate(order)}
        arrays: dict[Hashable, int] = {}
        rows = []
        for node in order:
            a, b, c = [*(places[operand] for operand in node.operands), 0, 0, 0][:3]
            if node.op in (Op.LOAD, Op.ACCUMULATE):
                c = arrays.setdefault(node.immediate, len(arrays))
            elif node.op == Op.CONSTANT and isinstance(node.immediate, int):
                c = node.immediate
            rows.append((int(node.op), int(node.type), a, b, c))
        return Program(tuple(rows), tuple(arrays))


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    """With the nodes themselves."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.operands
    return found
