"""Evaluates the steps of _core/steps.py in JAX, under any mesh on which no input is sharded.

Callers map a function over pairs with `jax.vmap`, which must not copy a captured array for each. So
a pair's conditions, such as whether it is visible, meet only the elements that it has loaded.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.source_info_util import user_context

from jaxflash._core import steps
from jaxflash._core.steps import Body, Step, Values, is_float
from jaxflash._core.varying import vary, varying_axes

# Each must hold for a gradient to pass from the function to what it loads.
Conditions = tuple[jax.Array, ...]

# These only pick or move the elements of their first input.
_MOVES = ("dynamic_slice", "gather", "slice", "squeeze", "reshape", "transpose", "broadcast_in_dim")


class Weights(NamedTuple):
    """Elements of a captured float array, in the dtype in which their gradients are summed."""

    array: jax.Array
    dtype: np.dtype  # that the function sees


def call(body: Body, inputs: Values, conditions: Conditions = ()) -> list[jax.Array]:
    """The results vary over a `shard_map`'s axes as the inputs do."""
    found = steps.run(body, inputs, functools.partial(_bind, conditions))
    return _arrays(found, conditions, _axes([*inputs, *conditions]))


def guard(value: jax.Array, conditions: Conditions) -> jax.Array:
    """The same value. No gradient, not even NaN, passes it unless the conditions hold."""
    for condition in conditions:
        value = jnp.where(condition, value, jax.lax.stop_gradient(value))
    return value


def _axes(values: Values) -> frozenset[Hashable]:
    return varying_axes([x.array if isinstance(x, Weights) else x for x in values])


def _release(value: Any, conditions: Conditions) -> Any:
    if not isinstance(value, Weights):
        return value
    return guard(value.array, conditions).astype(value.dtype)


def _arrays(values: Values, conditions: Conditions, axes: frozenset[Hashable]) -> list[jax.Array]:
    return vary([jnp.asarray(_release(x, conditions)) for x in values], axes)


def _bind(conditions: Conditions, step: Step, inputs: Values) -> Values:
    with user_context(step.source_info.traceback):  # If it is traced again, it keeps its line.
        return _dispatch(step, inputs, conditions)


def _dispatch(step: Step, inputs: Values, conditions: Conditions) -> Values:
    name = step.primitive.name
    if name in steps.MESH_CASTS:
        return inputs
    if name in _CONTROL_FLOW:
        return _CONTROL_FLOW[name](step, inputs, conditions)
    if name in _MOVES and isinstance(weights := inputs[0], Weights):
        moved = (_load if conditions else _bind_unsharded)(step, [weights.array, *inputs[1:]])
        return [Weights(array, weights.dtype) for array in moved]
    inputs = [_release(x, conditions if step.has_floats else ()) for x in inputs]
    if step.bodies:
        rule = _custom_jvp if name == "custom_jvp_call" else _custom_vjp
        return rule(step, vary(inputs, _axes(inputs)))
    return _bind_unsharded(step, inputs)


def _bind_unsharded(step: Step, inputs: Values) -> Values:
    unsharded = {key: None for key in ("sharding", "out_sharding") if key in step.params}
    inputs = vary(list(inputs), _axes(inputs))
    return steps.bind_primitive(step.primitive, inputs, {**step.params, **unsharded})


def _load(step: Step, inputs: Values) -> Values:
    """An index out of range reads the nearest element. JAX may then drop its gradient."""
    clip = jax.lax.GatherScatterMode.CLIP
    if step.primitive.name == "dynamic_slice" and len(inputs) > 1:
        axes = tuple(range(len(inputs) - 1))
        numbers = jax.lax.GatherDimensionNumbers(axes, (), axes)
        starts, sizes = jnp.stack(inputs[1:]), step.params["slice_sizes"]
        return [jax.lax.gather(inputs[0], starts, numbers, sizes, mode=clip)]
    if step.params.get("mode") == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        step = dataclasses.replace(step, params={**step.params, "mode": clip})
    return _bind_unsharded(step, inputs)


def _cond(step: Step, inputs: Values, conditions: Conditions) -> Values:
    """Every branch runs, as under `jax.vmap`."""
    which, *operands = inputs

    def branch(place: int, body: Body) -> list[jax.Array]:
        is_taken = jnp.equal(which, place)
        own = [
            x if isinstance(x, Weights) or not is_float(x) else guard(x, (is_taken,))
            for x in operands
        ]
        return call(body, own, (*conditions, is_taken))

    branches = [branch(place, body) for place, body in enumerate(step.bodies)]
    return [jax.lax.select_n(which, *cases) for cases in zip(*branches, strict=True)]


def _while(step: Step, inputs: Values, conditions: Conditions) -> Values:
    tested = step.params["cond_nconsts"]
    fixed = tested + step.params["body_nconsts"]
    return jax.lax.while_loop(
        lambda carry: call(step.bodies[0], [*inputs[:tested], *carry], conditions)[0],
        lambda carry: call(step.bodies[1], [*inputs[tested:fixed], *carry], conditions),
        _arrays(inputs[fixed:], conditions, _axes([*inputs, *conditions])),
    )


def _scan(step: Step, inputs: Values, conditions: Conditions) -> Values:
    fixed, carried = steps.scan_counts(step)
    scanned = inputs[fixed + carried :]

    def turn(carry: Values, slices: Values) -> tuple[list[jax.Array], Values]:
        own = [
            Weights(x, whole.dtype) if isinstance(whole, Weights) else x
            for x, whole in zip(slices, scanned, strict=True)
        ]
        found = call(step.bodies[0], [*inputs[:fixed], *carry, *own], conditions)
        return found[:carried], found[carried:]

    carry, stacked = jax.lax.scan(
        turn,
        _arrays(inputs[fixed : fixed + carried], conditions, _axes([*inputs, *conditions])),
        [x.array if isinstance(x, Weights) else x for x in scanned],
        **{name: step.params[name] for name in ("length", "reverse", "unroll")},
    )
    return [*carry, *stacked]


_CONTROL_FLOW: dict[str, Callable[[Step, Values, Conditions], Values]] = {
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}


def _spread(floats: Values, like: Values) -> list[Any]:
    """Derivatives for all of `like`, given those for its floats."""
    given = iter(floats)
    return [next(given) if is_float(x) else np.zeros(x.shape, jax.dtypes.float0) for x in like]


def _of_floats(derivatives: Values) -> list[Any]:
    return [x for x in derivatives if x.dtype != jax.dtypes.float0]


def _custom_jvp(step: Step, inputs: Values) -> Values:
    function = jax.custom_jvp(lambda *primals: call(step.bodies[0], primals))

    @function.defjvp
    def push_forward(primals: Values, tangents: Values) -> tuple[list[Any], list[Any]]:
        found = call(step.bodies[1], [*primals, *_of_floats(tangents)])
        results = found[: len(step.outputs)]
        return results, _spread(found[len(results) :], results)

    return function(*inputs)


def _custom_vjp(step: Step, inputs: Values) -> Values:
    function = jax.custom_vjp(lambda *primals: call(step.bodies[0], primals))

    def pull_back(primals: Values, cotangents: Values) -> tuple[Any, ...]:
        return tuple(_spread(call(step.bodies[1], [*primals, *_of_floats(cotangents)]), primals))

    function.defvjp(lambda *primals: (function(*primals), primals), pull_back)
    return function(*inputs)
