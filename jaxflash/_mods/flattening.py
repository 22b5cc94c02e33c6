"""From a jaxpr to the steps of _core/steps.py, with its calls inlined."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.extend.source_info_util import SourceInfo

from jaxflash._core import steps
from jaxflash._core.steps import CONTROL_FLOW, Atom, Body, Constant, Step, Values, is_float

_CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint")
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
# A custom rule usually calls its own function, without end. Beyond this order of derivatives, the
# function itself is differentiated.
_CUSTOM_ORDERS = 2


def flatten(jaxpr: ClosedJaxpr) -> tuple[Body, list[jax.Array]]:
    """A body whose first inputs are the arrays that the jaxpr holds, and those arrays."""
    reader = _Reader(_CUSTOM_ORDERS, captures=True)
    return reader.body(jaxpr), [array for array, _ in reader.captured.values()]


class _Reader:
    def __init__(self, orders: int, captures: bool = False) -> None:
        self.orders, self.captures = orders, captures
        self.variables = itertools.count()
        self.steps: list[Step] = []
        self.captured: dict[int, tuple[Any, Any]] = {}  # each variable's array and type

    def body(self, jaxpr: Any, source: SourceInfo | None = None) -> Body:
        types: list[Any] = [variable.aval for variable in _open(jaxpr).invars]
        inputs = [next(self.variables) for _ in types]
        outputs = self._inline(jaxpr, inputs, source)
        types = [aval for _, aval in self.captured.values()] + types
        plain = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in types)
        return Body((*self.captured, *inputs), tuple(self.steps), tuple(outputs), plain)

    def _inline(self, closed: Any, inputs: Sequence[Atom], source: SourceInfo | None) -> list[Atom]:
        jaxpr = _open(closed)
        atoms = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            atoms[variable] = self._hold(array, variable.aval)

        def read(variables: Sequence[Any]) -> list[Atom]:
            return [
                self._hold(x.val, x.aval) if isinstance(x, Literal) else atoms[x] for x in variables
            ]

        for equation in jaxpr.eqns:
            # JAX traces its own functions once, so the lines within them are another caller's.
            line = source or equation.source_info
            outputs = self._add(equation, read(equation.invars), line)
            atoms.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def _hold(self, array: Any, aval: Any) -> Atom:
        if not self.captures and isinstance(array, jax.core.Tracer):
            raise TypeError(
                "a custom derivative rule in mask_mod or score_mod cannot close over a traced "
                "array. Pass the array to the custom_jvp or custom_vjp function as an argument."
            )
        if not self.captures or not (aval.shape or isinstance(array, jax.Array)):
            return _constant(np.asarray(array, aval.dtype))
        for variable, (held, _) in self.captured.items():
            if held is array:
                return variable
        self.captured[variable := next(self.variables)] = array, aval
        return variable

    def _add(self, equation: JaxprEqn, inputs: list[Atom], source: SourceInfo) -> Sequence[Atom]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS or (name in _CUSTOM_RULES and not self.orders):
            return self._inline(params.get("jaxpr", params.get("call_jaxpr")), inputs, source)
        outputs = tuple(next(self.variables) for _ in equation.outvars)
        bodies, compared = [], dict(params)
        if name in _CUSTOM_RULES:
            compared = {}
            bodies = [
                _Reader(self.orders).body(params["call_jaxpr"], source),
                _Reader(self.orders - 1).body(_derivative(equation), source),
            ]
        for key in CONTROL_FLOW.get(name, ()):
            jaxprs = compared.pop(key)
            for jaxpr in jaxprs if isinstance(jaxprs, tuple) else (jaxprs,):
                bodies.append(_Reader(self.orders).body(jaxpr, source))
        self.steps.append(
            Step(
                equation.primitive,
                tuple(inputs),
                outputs,
                _key(sorted(compared.items())),
                tuple(bodies),
                params,
                source,
                all(size == 1 for x in equation.outvars for size in getattr(x.aval, "shape", ())),
                any(hasattr(x.aval, "dtype") and is_float(x.aval) for x in equation.outvars),
            )
        )
        return outputs


def _open(jaxpr: Any) -> Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def _constant(array: np.ndarray) -> Constant:
    return Constant(array.dtype, array.shape, array.tobytes())


def _key(value: object) -> Hashable:
    """Equal only for parameters that act alike. An opaque one, such as a callback, stays."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _Reader(_CUSTOM_ORDERS).body(value)
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    if isinstance(value, float | np.ndarray | np.generic):
        return _constant(np.asarray(value))
    return value if isinstance(value, Hashable) else id(value)


def _derivative(equation: JaxprEqn) -> ClosedJaxpr:
    """A custom rule, as a function of the inputs and then of the floats' derivatives."""
    inputs, outputs = ([x.aval for x in side] for side in (equation.invars, equation.outvars))

    def of_floats(primals: Values) -> Callable[[Values], tuple[Values, Values]]:
        def function(floats: Values) -> tuple[Values, Values]:
            given = iter(floats)
            merged = [next(given) if is_float(x) else x for x in primals]
            found = steps.bind_primitive(equation.primitive, merged, equation.params)
            return _floats(found), found

        return function

    def push_forward(primals: Values, tangents: Values) -> tuple[Values, Values]:
        point = (_floats(primals),)
        _, changes, results = jax.jvp(of_floats(primals), point, (tangents,), has_aux=True)
        return results, changes

    def pull_back(primals: Values, cotangents: Values) -> Values:
        return jax.vjp(of_floats(primals), _floats(primals), has_aux=True)[1](cotangents)

    if equation.primitive.name == "custom_jvp_call":
        return jax.make_jaxpr(push_forward)(inputs, _floats(inputs))
    return jax.make_jaxpr(pull_back)(inputs, _floats(outputs))


def _floats(values: Values) -> list[Any]:
    return [x for x in values if is_float(x)]
