"""JAX's elementwise primitives, in a program's few types and operations.

A narrow number is held exactly in 32 bits, and a boolean as 0 or 1. uint32 and uint64 are held as
their bits.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._mods.program import Node, Op, Type

_HALF_FLOATS = (np.dtype(np.float16), np.dtype(jnp.bfloat16))


class UnsupportedError(Exception):
    """Its text follows the primitive's name."""


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def type_of(dtype: np.dtype) -> Type:
    if is_float(dtype):
        return Type.FLOAT64 if dtype.itemsize == 8 else Type.FLOAT32
    if dtype == np.bool_ or jnp.issubdtype(dtype, jnp.integer):
        return Type.INT64 if dtype.itemsize == 8 else Type.INT32
    raise UnsupportedError(f" on {dtype}")


def _width(dtype: np.dtype) -> int:
    return 1 if dtype == np.bool_ else jnp.iinfo(dtype).bits


def _is_unsigned(dtype: np.dtype) -> bool:
    return dtype == np.bool_ or jnp.issubdtype(dtype, jnp.unsignedinteger)


def _is_bits(dtype: np.dtype) -> bool:
    """Whether a large number is held as a negative one."""
    return _is_unsigned(dtype) and dtype.itemsize >= 4


def _sign_bit(x: Node) -> int:
    return 1 << (8 * x.type.dtype.itemsize - 1)


def _wrapped(x: Node, width: int, is_unsigned: bool) -> Node:
    if width >= 32:
        return x
    half = 0 if is_unsigned else 1 << (width - 1)
    return ((x + half) & ((1 << width) - 1)) - half


def _with_sign(size: Node, x: Node) -> Node:
    bits = x.type.bits
    return (size.bitcast(bits) | (x.bitcast(bits) & _sign_bit(x))).bitcast(x.type)


def _logical_shift(x: Node, count: Node | int) -> Node:
    return x.apply(Op.SHIFT_RIGHT_LOGICAL, count)


def narrowed(x: Node, dtype: np.dtype) -> Node:
    """Wraps an integer around, or rounds a float to the nearest, ties to even."""
    if not is_float(dtype):
        return x if dtype == np.bool_ else _wrapped(x, _width(dtype), _is_unsigned(dtype))
    if dtype.itemsize >= 4:
        return x
    if dtype not in _HALF_FLOATS:
        raise UnsupportedError(f" giving {dtype}")
    info, bits = jnp.finfo(dtype), x.bitcast(Type.INT32)
    lost = 23 - info.nmant
    bits = (bits + ((1 << (lost - 1)) - 1) + ((bits >> lost) & 1)) & -(1 << lost)
    rounded = bits.bitcast(Type.FLOAT32)
    if dtype == np.float16:
        # Floats just above a half are spaced as its subnormal numbers are.
        rounded = (abs(x) < float(info.tiny)).choose(_with_sign(abs(x) + 0.5 - 0.5, x), rounded)
        rounded = (abs(rounded) > float(info.max)).choose(x * math.inf, rounded)
    return x.equals(x).choose(rounded, x)


def convert(x: Node, old: np.dtype, new: np.dtype) -> Node:
    type = type_of(new)
    if old == new:
        return x
    if new == np.bool_:
        return x.equals(0) ^ 1
    if is_float(old) and not is_float(new):
        return _saturated(x, new)
    if old == np.uint32 and type != Type.INT32:
        x = x.convert(Type.INT64) & 0xFFFFFFFF
    if old == np.uint64 and is_float(new):
        halved = _logical_shift(x, 1) | (x & 1)
        return narrowed((x < 0).choose(halved.convert(type) * 2, x.convert(type)), new)
    return narrowed(x.convert(type), new)


def _saturated(x: Node, dtype: np.dtype) -> Node:
    if dtype == np.uint64:
        upper = (x - 2.0**63).convert(Type.INT64) ^ (1 << 63)
        return (x >= 2.0**63).choose(upper, x.convert(Type.INT64).maximum(0))
    if dtype in (np.int32, np.int64):
        return x.convert(type_of(dtype))
    info, wide = jnp.iinfo(dtype), Type.INT64 if dtype == np.uint32 else Type.INT32
    return x.convert(wide).clamp(int(info.min), int(info.max)).convert(Type.INT32)


def as_index(x: Node, dtype: np.dtype) -> Node:
    """The nearest int32."""
    largest = 2**31 - 1
    if _is_bits(dtype):
        x = (x < 0).choose(x.like(largest), x)
    return x.clamp(-1, largest).convert(Type.INT32) if x.type == Type.INT64 else x


def _bitcast(x: Node, old: np.dtype, new: np.dtype) -> Node:
    is_narrow_float = old.itemsize < 4 and (is_float(old) or is_float(new))
    if is_narrow_float or jax.dtypes.itemsize_bits(old) != jax.dtypes.itemsize_bits(new):
        raise UnsupportedError(f" from {old} to {new}")
    return narrowed(x.bitcast(type_of(new)), new)


def _ordered(x: Node, dtype: np.dtype) -> Node:
    """Keeps the order of unsigned numbers, and is its own inverse."""
    return x + _sign_bit(x) if _is_bits(dtype) else x


def _totally_ordered(x: Node, dtype: np.dtype) -> Node:
    if not x.type.is_float:
        return _ordered(x, dtype)
    bits = x.bitcast(x.type.bits)
    return (bits < 0).choose(bits ^ (_sign_bit(x) - 1), bits)


def _divide(dtype: np.dtype, x: Node, y: Node) -> Node:
    if not _is_bits(dtype):
        return x / y
    if dtype == np.uint32:
        return (
            (x.convert(Type.INT64) & 0xFFFFFFFF) / (y.convert(Type.INT64) & 0xFFFFFFFF)
        ).convert(Type.INT32)

    def fits_in(rest: Node) -> Node:
        return (_ordered(y, dtype) <= _ordered(rest, dtype)).convert(Type.INT64)

    # Half of x is not negative, and twice its quotient is at most one too small.
    even = (_logical_shift(x, 1) / y) << 1
    return y.equals(0).choose(y - 1, (y < 0).choose(fits_in(x), even + fits_in(x - even * y)))


def _population(dtype: np.dtype, x: Node) -> Node:
    width, every = _width(dtype), 2 * _sign_bit(x) - 1
    x = _wrapped(x, width, True)
    for span in (1, 2, 4, 8, 16, 32):
        if span < width:
            alternate = every // ((1 << span) + 1)
            x = (x & alternate) + (_logical_shift(x, span) & alternate)
    return x


def _leading_zeros(dtype: np.dtype, x: Node) -> Node:
    for span in (1, 2, 4, 8, 16, 32):
        x = x | (x >> span)
    return _width(dtype) - _population(dtype, x)


def _sign(dtype: np.dtype, x: Node) -> Node:
    if x.type.is_float:
        return (abs(x) > 0).choose(_with_sign(x.like(1), x), x)
    return x.equals(0).choose(x, 1) if _is_unsigned(dtype) else x.clamp(-1, 1)


def _power(x: Node, exponent: int) -> Node:
    if exponent < 2:
        return x if exponent == 1 else x.like(1) if exponent == 0 else 1 / _power(x, -exponent)
    even = _power(x * x, exponent // 2)
    return even * x if exponent % 2 else even


def _round(x: Node, method: int) -> Node:
    if method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return x.apply(Op.ROUND)
    whole = abs(x).apply(Op.FLOOR)
    return _with_sign((abs(x) - whole >= 0.5).choose(whole + 1, whole), x)


def _asinh(x: Node) -> Node:
    near = (abs(x) + x * x / (1 + _sqrt(1 + x * x))).apply(Op.LOG1P)
    return _with_sign((abs(x) < 1e9).choose(near, abs(x).apply(Op.LOG) + math.log(2)), x)


def _acosh(x: Node) -> Node:
    near = (x - 1 + _sqrt(x - 1) * _sqrt(x + 1)).apply(Op.LOG1P)
    return (x < 1e9).choose(near, x.apply(Op.LOG) + math.log(2))


def _cbrt(x: Node) -> Node:
    """A step of Newton's method makes up for the rounding of a third."""
    root = _with_sign(abs(x).apply(Op.POW, 1 / 3), x)
    better = root - (root - x / (root * root)) / 3
    return better.equals(better).choose(better, root)


def _sqrt(x: Node) -> Node:
    return x.apply(Op.SQRT)


def _directly(op: Op) -> Callable[..., Node]:
    return lambda x, *others: x.apply(op, *others)


_DIRECT = "add and or xor shift_left sqrt exp exp2 expm1 log log2 log1p tanh sin cos erf erfc atan2"

# Their results are wrapped around or rounded.
_ARITHMETIC: dict[str, Callable[..., Node]] = {
    **{name: _directly(Op[name.upper()]) for name in _DIRECT.split()},
    "add_any": _directly(Op.ADD),
    "sub": _directly(Op.SUBTRACT),
    "mul": _directly(Op.MULTIPLY),
    "abs": abs,
    "neg": lambda x: -x,
    "floor": _directly(Op.FLOOR),
    "ceil": lambda x: -(-x).apply(Op.FLOOR),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "pow": lambda x, y: x.apply(Op.POW, y),
    "rsqrt": lambda x: 1 / _sqrt(x),
    "cbrt": _cbrt,
    "fmuladd": lambda x, y, z: x * y + z,
    "polynomial": lambda x, *terms: functools.reduce(lambda y, c: y * x + c, reversed(terms)),
    "logistic": lambda x: 1 / (1 + (-x).apply(Op.EXP)),
    "tan": lambda x: x.apply(Op.SIN) / x.apply(Op.COS),
    "asin": lambda x: x.apply(Op.ATAN2, _sqrt((1 + x) * (1 - x))),
    "acos": lambda x: _sqrt((1 + x) * (1 - x)).apply(Op.ATAN2, x),
    "atan": lambda x: x.apply(Op.ATAN2, 1),
    "sinh": lambda x: (x.apply(Op.EXPM1) - (-x).apply(Op.EXPM1)) * 0.5,
    "cosh": lambda x: (x.apply(Op.EXP) + (-x).apply(Op.EXP)) * 0.5,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (x.apply(Op.LOG1P) - (-x).apply(Op.LOG1P)) * 0.5,
}
# Likewise, and these take the dtype first.
_TYPED: dict[str, Callable[..., Node]] = {
    "div": _divide,
    "rem": lambda dtype, x, y: x - _divide(dtype, x, y) * y if _is_bits(dtype) else x % y,
    "not": lambda dtype, x: x ^ (1 if dtype == np.bool_ else -1),
    "shift_right_logical": lambda dtype, x, y: _logical_shift(_wrapped(x, _width(dtype), True), y),
    "shift_right_arithmetic": lambda dtype, x, y: _wrapped(x, _width(dtype), False) >> y,
}
# Their results already are numbers of the dtype.
_EXACT: dict[str, Callable[..., Node]] = {
    "max": lambda dtype, x, y: _ordered(_ordered(x, dtype).maximum(_ordered(y, dtype)), dtype),
    "min": lambda dtype, x, y: _ordered(_ordered(x, dtype).minimum(_ordered(y, dtype)), dtype),
    "clamp": lambda dtype, low, x, high: _EXACT["min"](dtype, _EXACT["max"](dtype, x, low), high),
    "sign": _sign,
    "population_count": _population,
    "clz": _leading_zeros,
}
_TESTS: dict[str, Callable[..., Node]] = {
    "eq": lambda _, x, y: x.equals(y),
    "ne": lambda _, x, y: x.equals(y) ^ 1,
    "lt": lambda dtype, x, y: _ordered(x, dtype) < _ordered(y, dtype),
    "le": lambda dtype, x, y: _ordered(x, dtype) <= _ordered(y, dtype),
    "gt": lambda dtype, x, y: _ordered(x, dtype) > _ordered(y, dtype),
    "ge": lambda dtype, x, y: _ordered(x, dtype) >= _ordered(y, dtype),
    "lt_to": lambda dtype, x, y: _totally_ordered(x, dtype) < _totally_ordered(y, dtype),
    "le_to": lambda dtype, x, y: _totally_ordered(x, dtype) <= _totally_ordered(y, dtype),
    "is_finite": lambda _, x: abs(x) < math.inf,
}
_WITH_PARAMETERS = ("convert_element_type", "bitcast_convert_type", "integer_pow", "round")

PRIMITIVES = frozenset({*_ARITHMETIC, *_TYPED, *_EXACT, *_TESTS, *_WITH_PARAMETERS})


def result_dtype(name: str, dtype: np.dtype, params: Mapping[str, Any]) -> np.dtype:
    """Given that of the first input."""
    found = np.bool_ if name in _TESTS else params.get("new_dtype", params.get("out_dtype"))
    return dtype if found is None else np.dtype(found)


def apply(
    name: str, nodes: Sequence[Node], dtypes: Sequence[np.dtype], params: Mapping[str, Any]
) -> Node:
    dtype = result_dtype(name, dtypes[0], params)
    if name in _TESTS or name in _EXACT:
        return (_TESTS.get(name) or _EXACT[name])(dtypes[0], *nodes)
    if name == "bitcast_convert_type":
        return _bitcast(nodes[0], dtypes[0], dtype)
    nodes = [convert(node, own, dtype) for node, own in zip(nodes, dtypes, strict=True)]
    if name == "convert_element_type":
        return nodes[0]
    if name == "integer_pow":
        return narrowed(_power(nodes[0], params["y"]), dtype)
    if name == "round":
        return _round(nodes[0], params["rounding_method"])
    found = _TYPED[name](dtype, *nodes) if name in _TYPED else _ARITHMETIC[name](*nodes)
    return narrowed(found, dtype)
