"""From a user's function to a `Mod` and the arrays that it captured.

Whatever does not depend on the scalars, such as `table * 2`, runs once, outside the function.
"""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash._core import steps
from jaxflash._core.mod import INDICES, Mod, apart
from jaxflash._core.steps import Atom, Body, Step
from jaxflash._mods import sharded
from jaxflash._mods.flattening import flatten

INDEX = jax.ShapeDtypeStruct((), np.int32)

_BRANCHING = (
    "its arguments are traced, so Python cannot branch on them. Write &, | and ~ for and, or and "
    "not, jnp.where for if, jnp.minimum for min, and (a <= x) & (x < b) for a <= x < b."
)
_INDEXING = (
    "its arguments are traced, so they cannot index a list or a NumPy array, or go into NumPy's "
    "or math's functions. Convert arrays with jnp.asarray, and use jax.numpy."
)
_SHARDING = (
    "it uses an array that is sharded over Explicit mesh axes in a way that JAX refuses. Index it "
    "with brackets, or close over jax.sharding.reshard(array, jax.P())."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """A traced function, which can be called like the original and passed through `jax.jit`."""

    mod: Mod = dataclasses.field(metadata={"static": True})
    captured: list[jax.Array]

    def __call__(self, *scalars: jax.Array) -> jax.Array:
        return self.mod(self.captured, *scalars)


def trace_mask(function: Callable[..., ArrayLike]) -> Closure:
    def checked(*indices: jax.Array) -> jax.Array:
        result = _call("mask_mod", function, INDICES, indices)
        if result.dtype != bool:
            raise TypeError(
                f"mask_mod must return a boolean, got {result.dtype}. Return a comparison, which "
                "is true where the key is visible. To change the logits, use score_mod."
            )
        return result

    return _trace(checked, [INDEX] * 4)


def trace_score(function: Callable[..., ArrayLike], real: np.dtype) -> Closure:
    def checked(*scalars: jax.Array) -> jax.Array:
        result = _call("score_mod", function, ("score", *INDICES), scalars)
        if not any(jnp.issubdtype(result.dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise TypeError(
                f"score_mod must return a real number, got {result.dtype}. To hide keys, use "
                "mask_mod."
            )
        return result.astype(real)

    return _trace(checked, [jax.ShapeDtypeStruct((), real), *[INDEX] * 4])


def trace_open(
    function: Callable[..., jax.Array],
    captured: list[jax.ShapeDtypeStruct],
    has_x64: bool,
    score: jax.ShapeDtypeStruct | None = None,
) -> Mod:
    """For a function of our own, which takes a list of arrays before its scalars."""
    scalars = [INDEX] * 4 if score is None else [score, *[INDEX] * 4]
    with apart(has_x64):
        body, _ = flatten(jax.make_jaxpr(function)(captured, *scalars))
    return Mod(body._replace(steps=_needed(body.steps, body.outputs)), score is not None, has_x64)


def _call(
    name: str,
    function: Callable[..., ArrayLike],
    parameters: Sequence[str],
    scalars: Sequence[jax.Array],
) -> jax.Array:
    form = f"{name} must be a function of ({', '.join(parameters)})"
    if not callable(function):
        raise TypeError(f"{form}, got {type(function).__name__}")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*scalars)
    except TypeError:
        own = ", ".join(inspect.signature(function, follow_wrapped=False).parameters)
        raise TypeError(f"{form}, got one of ({own})") from None
    except ValueError:
        pass  # It has no signature to read.
    try:
        result = sharded.call(function, scalars)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(f"{name} cannot be traced: {_BRANCHING}") from error
    except (
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
        jax.errors.ConcretizationTypeError,
    ) as error:
        raise TypeError(f"{name} cannot be traced: {_INDEXING}") from error
    except Exception as error:
        if sharded.is_refusal(error):
            raise TypeError(f"{name} cannot be traced: {_SHARDING}") from error
        raise
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{name} must return a scalar, got {type(result).__name__}")
    if np.shape(result) != ():
        raise ValueError(
            f"{name} must return a scalar, got shape {np.shape(result)}. It is called for one pair "
            "of a query and a key, so index every axis of the arrays that it uses."
        )
    return jnp.asarray(result)


def _trace(function: Callable[..., jax.Array], scalars: Sequence[jax.ShapeDtypeStruct]) -> Closure:
    whole, arrays = flatten(jax.make_jaxpr(function)(*scalars))
    arrays = [jnp.asarray(array) for array in arrays]
    held, own = whole.inputs[: len(arrays)], whole.inputs[len(arrays) :]

    outside = _outside(whole.steps, held, own)
    inner = _needed(
        [step for step in whole.steps if outside.isdisjoint(step.outputs)], whole.outputs
    )
    used = [*(atom for step in inner for atom in step.inputs), *whole.outputs]
    crossing = tuple(dict.fromkeys(x for x in used if isinstance(x, int) and x in outside))

    hoisted = Body(held, _needed(whole.steps, crossing), crossing, whole.types[: len(held)])
    captured = (_run_jitted if hoisted.steps else _run)(hoisted, arrays)
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in captured]
    body = Body((*crossing, *own), inner, whole.outputs, (*types, *scalars))
    return Closure(Mod(body, len(scalars) > len(INDICES), jax.config.jax_enable_x64), captured)


def _run(body: Body, arrays: list[jax.Array]) -> list[jax.Array]:
    return steps.run(body, arrays, steps.bind_as_traced)


_run_jitted = jax.jit(_run, static_argnums=0)


def _outside(every: Sequence[Step], held: Iterable[int], scalars: Iterable[int]) -> set[int]:
    """The variables that no scalar reaches. Work on lone numbers stays, for kernels to fold."""
    outside, inside = set(held), set(scalars)
    for step in every:
        if not inside.isdisjoint(step.inputs):
            inside.update(step.outputs)
        elif not step.inputs or not outside.isdisjoint(step.inputs) or not step.is_small:
            outside.update(step.outputs)
    return outside


def _needed(every: Sequence[Step], outputs: Collection[Atom]) -> tuple[Step, ...]:
    wanted, kept = set(outputs), []
    for step in reversed(every):
        if not wanted.isdisjoint(step.outputs):
            kept.append(step)
            wanted.update(step.inputs)
    return tuple(reversed(kept))
