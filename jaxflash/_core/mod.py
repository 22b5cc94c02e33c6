"""A `mask_mod` or a `score_mod`, as it travels in a call's options."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh

from jaxflash._core import steps
from jaxflash._core.steps import Body, Step, Values

INDICES = ("b", "h", "q_idx", "kv_idx")

# These only pick or move the elements of their first input.
_MOVES = ("dynamic_slice", "gather", "slice", "squeeze", "reshape", "transpose", "broadcast_in_dim")


class _Weights(NamedTuple):
    """Elements of a captured array, in its operand's dtype, in which their gradients are summed."""

    array: jax.Array
    dtype: np.dtype  # that the function sees


@dataclasses.dataclass(frozen=True, repr=False)
class Mod:
    """A function of the arrays that it captured, and then of (score,) b, h, q_idx and kv_idx."""

    body: Body
    has_score: bool
    has_x64: bool  # whether it was traced with 64-bit types

    def __repr__(self) -> str:
        return f"Mod({hashlib.sha256(repr(self.body).encode()).hexdigest()[:32]})"

    def __deepcopy__(self, memo: object) -> "Mod":
        return self  # JAX would not know a copy of a primitive.

    @property
    def scalars(self) -> tuple[str, ...]:
        return ("score", *INDICES) if self.has_score else INDICES

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        """The scalars that it uses."""
        used = {*self.body.outputs, *(atom for step in self.body.steps for atom in step.inputs)}
        variables = self.body.inputs[-len(self.scalars) :]
        return frozenset(name for name, x in zip(self.scalars, variables, strict=True) if x in used)

    @functools.cached_property
    def operands(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Each captured array's operand, with the array's own shape and the operand's dtype."""
        found = {}
        for index, array in enumerate(self.body.types[: -len(self.scalars)]):
            row, dtype = "score_arrays" if self.has_score else "mask_arrays", array.dtype
            if self.has_score and jnp.issubdtype(dtype, jnp.floating):
                row, dtype = "score_weights", np.float64 if dtype == np.float64 else np.float32
            found[f"{row}_{index}"] = jax.ShapeDtypeStruct(array.shape, dtype)
        return found

    @property
    def sources(self) -> list[tuple[str, str]]:
        """The name of each primitive, and the user's line that it comes from."""
        return [(step.primitive.name, step.source) for step in _all_steps(self.body)]

    @property
    def jaxpr(self) -> Jaxpr:
        """Open and free of meshes. Captured arrays come as `operands` describes them."""
        return _jaxpr_of(self)

    def apart(self) -> contextlib.AbstractContextManager[None]:
        return apart(self.has_x64)

    def __call__(
        self,
        captured: Sequence[jax.Array],
        *scalars: jax.Array,
        guard: Callable[[jax.Array], jax.Array] | None = None,
    ) -> jax.Array:
        """Each element that it loads from an array with a gradient passes through `guard`."""

        def release(value: Any) -> Any:
            if not isinstance(value, _Weights):
                return value
            return (guard(value.array) if guard else value.array).astype(value.dtype)

        def bind(step: Step, inputs: Values) -> Values:
            if step.primitive.name not in _MOVES or not isinstance(inputs[0], _Weights):
                return steps.bind_anywhere(step, [release(x) for x in inputs])
            inputs, dtype = [inputs[0].array, *inputs[1:]], inputs[0].dtype
            moved = (_bind_clamped if guard else steps.bind_anywhere)(step, inputs)
            return [_Weights(array, dtype) for array in moved]

        arguments = [
            _Weights(array, own.dtype) if name.startswith("score_weights") else array
            for name, array, own in zip(self.operands, captured, self.body.types, strict=False)
        ]
        return jnp.asarray(release(steps.run(self.body, [*arguments, *scalars], bind)[0]))


@contextlib.contextmanager
def apart(has_x64: bool) -> Iterator[None]:
    """For tracing on types alone, whatever mesh and settings are in force."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.enable_x64(has_x64):
        yield


def _bind_clamped(step: Step, inputs: Values) -> Values:
    """An index out of range reads the nearest element. JAX may then drop its gradient."""
    clip = jax.lax.GatherScatterMode.CLIP
    if step.primitive.name == "dynamic_slice" and len(inputs) > 1:
        axes = tuple(range(len(inputs) - 1))
        numbers = jax.lax.GatherDimensionNumbers(axes, (), axes)
        starts, sizes = jnp.stack(inputs[1:]), step.params["slice_sizes"]
        return [jax.lax.gather(inputs[0], starts, numbers, sizes, mode=clip)]
    if step.params.get("mode") == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        step = dataclasses.replace(step, params={**step.params, "mode": clip})
    return steps.bind_anywhere(step, inputs)


def _all_steps(body: Body) -> Iterator[Step]:
    for step in body.steps:
        yield step
        for inner in step.bodies:
            yield from _all_steps(inner)


@functools.lru_cache(maxsize=256)
def _jaxpr_of(mod: Mod) -> Jaxpr:
    scalars = mod.body.types[-len(mod.scalars) :]
    with mod.apart():
        return jax.make_jaxpr(mod.__call__)(list(mod.operands.values()), *scalars).jaxpr
