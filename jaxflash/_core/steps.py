"""A traced function as plain data.

Unlike a jaxpr, it equals that of an equal function, and runs under any mesh.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.source_info_util import SourceInfo, summarize

Values = Sequence[Any]  # arrays, and NumPy's for constants

MESH_CASTS = ("pvary", "reshard", "mesh_cast", "sharding_constraint")
# The parameters that hold the bodies of each kind of control flow.
CONTROL_FLOW = {"cond": ("branches",), "while": ("cond_jaxpr", "body_jaxpr"), "scan": ("jaxpr",)}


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
    source_info: SourceInfo = dataclasses.field(compare=False, repr=False)
    is_small: bool  # whether each output has one element
    has_floats: bool  # among its outputs

    @property
    def source(self) -> str:
        """The user's line."""
        return summarize(self.source_info)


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


def scan_counts(step: Step) -> tuple[int, int]:
    """How many of a scan's inputs are fixed, and how many after those are carried."""
    if "num_consts" in step.params:
        return step.params["num_consts"], step.params["num_carry"]
    fixed, carried, _ = map(len, step.params["ft_in"].unpack())
    return fixed, carried


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def bind_primitive(primitive: Primitive, inputs: Values, params: Mapping[str, Any]) -> Values:
    results = primitive.bind(*inputs, **primitive.get_bind_params(dict(params)))
    return results if primitive.multiple_results else [results]
