"""A traced function as plain data, and its evaluation in JAX.

Unlike a jaxpr, it equals that of an equal function, and runs under any mesh.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxflash._core.varying import vary, varying_axes

Values = Sequence[Any]  # arrays, and NumPy's for constants

# The parameters that hold the bodies of each kind of control flow.
CONTROL_FLOW = {"cond": ("branches",), "while": ("cond_jaxpr", "body_jaxpr"), "scan": ("jaxpr",)}
_MESH_CASTS = ("pvary", "reshard", "mesh_cast", "sharding_constraint")


class Constant(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes  # which, unlike numbers, tell 0.0 from -0.0 and NaN from nothing

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


Atom = int | Constant  # An int names a variable.


@dataclasses.dataclass(frozen=True)
class Step:
    primitive: Primitive
    inputs: tuple[Atom, ...]
    outputs: tuple[int, ...]
    key: Hashable  # stands for the parameters
    bodies: tuple["Body", ...]  # of control flow, or a custom rule's function and its derivative
    params: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    source: str = dataclasses.field(compare=False, repr=False)  # the user's line
    is_small: bool  # whether each output has one element


class Body(NamedTuple):
    inputs: tuple[int, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Atom, ...]
    types: tuple[jax.ShapeDtypeStruct, ...]  # of the inputs


def run(body: Body, arguments: Values, bind: Callable[[Step, Values], Values]) -> list[Any]:
    variables = dict(zip(body.inputs, arguments, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Any]:
        return [variables[atom] if isinstance(atom, int) else atom.value for atom in atoms]

    for step in body.steps:
        variables.update(zip(step.outputs, bind(step, read(step.inputs)), strict=True))
    return read(body.outputs)


def bind_as_traced(step: Step, inputs: Values) -> Values:
    """For the mesh under which the function was traced."""
    return bind_primitive(step.primitive, inputs, step.params)


def bind_anywhere(step: Step, inputs: Values) -> Values:
    """For any mesh, provided that no input is sharded over it."""
    name, inputs = step.primitive.name, vary(list(inputs), _axes(inputs))
    if name in _MESH_CASTS:
        return inputs
    if name in CONTROL_FLOW:
        return _control_flow(step, inputs)
    if step.bodies:
        return (_custom_jvp if name == "custom_jvp_call" else _custom_vjp)(step, inputs)
    unsharded = {key: None for key in ("sharding", "out_sharding") if key in step.params}
    return bind_primitive(step.primitive, inputs, {**step.params, **unsharded})


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def bind_primitive(primitive: Primitive, inputs: Values, params: Mapping[str, Any]) -> Values:
    results = primitive.bind(*inputs, **primitive.get_bind_params(dict(params)))
    return results if primitive.multiple_results else [results]


def _axes(inputs: Values) -> frozenset[Hashable]:
    return varying_axes(list(inputs))


def _call(body: Body, *inputs: Any) -> list[jax.Array]:
    """The results vary over a `shard_map`'s axes as the inputs do."""
    return vary([jnp.asarray(x) for x in run(body, inputs, bind_anywhere)], _axes(inputs))


def _control_flow(step: Step, inputs: Values) -> Values:
    like = jax.typeof(inputs[0]) if inputs else jax.typeof(0)

    def retrace(body: Body) -> object:
        types = [
            like.update(x.shape, x.dtype, False, sharding=like.sharding.update(spec=jax.P()))
            for x in body.types
        ]
        return jax.make_jaxpr(functools.partial(_call, body))(*types)

    jaxprs, keys = tuple(map(retrace, step.bodies)), CONTROL_FLOW[step.primitive.name]
    changed = {"branches": jaxprs} if keys == ("branches",) else zip(keys, jaxprs, strict=True)
    return bind_primitive(step.primitive, inputs, dict(step.params) | dict(changed))


def _spread(floats: Values, like: Values) -> list[Any]:
    """Derivatives for all of `like`, given those for its floats."""
    given = iter(floats)
    return [next(given) if is_float(x) else np.zeros(x.shape, jax.dtypes.float0) for x in like]


def _of_floats(derivatives: Values) -> list[Any]:
    return [x for x in derivatives if x.dtype != jax.dtypes.float0]


def _custom_jvp(step: Step, inputs: Values) -> Values:
    function = jax.custom_jvp(lambda *primals: _call(step.bodies[0], *primals))

    @function.defjvp
    def push_forward(primals: Values, tangents: Values) -> tuple[list[Any], list[Any]]:
        found = _call(step.bodies[1], *primals, *_of_floats(tangents))
        results = found[: len(step.outputs)]
        return results, _spread(found[len(results) :], results)

    return function(*inputs)


def _custom_vjp(step: Step, inputs: Values) -> Values:
    function = jax.custom_vjp(lambda *primals: _call(step.bodies[0], *primals))

    def pull_back(primals: Values, cotangents: Values) -> tuple[Any, ...]:
        return tuple(_spread(_call(step.bodies[1], *primals, *_of_floats(cotangents)), primals))

    function.defvjp(lambda *primals: (function(*primals), primals), pull_back)
    return function(*inputs)
