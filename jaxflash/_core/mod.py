"""A `mask_mod` or a `score_mod`, as it travels in a call's options."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from jaxflash._core import evaluation
from jaxflash._core.evaluation import Conditions
from jaxflash._core.steps import Body, is_float
from jaxflash._core.varying import vary_alike

INDICES = ("b", "h", "q_idx", "kv_idx")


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

    def apart(self) -> contextlib.AbstractContextManager[None]:
        return apart(self.has_x64)

    def __call__(
        self, captured: Sequence[jax.Array], *scalars: jax.Array, conditions: Conditions = ()
    ) -> jax.Array:
        """Gradients reach the captured arrays only where the conditions hold."""
        arrays, scalars, conditions = vary_alike((captured, scalars, conditions))
        inputs = [
            evaluation.Weights(array, own.dtype) if is_float(own) else array
            for array, own in zip(arrays, self.body.types, strict=False)
        ]
        return evaluation.call(self.body, [*inputs, *scalars], conditions)[0]


@contextlib.contextmanager
def apart(has_x64: bool) -> Iterator[None]:
    """For tracing on types alone, whatever mesh and settings are in force."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.enable_x64(has_x64):
        yield
