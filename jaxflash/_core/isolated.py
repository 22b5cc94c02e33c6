"""Traces a function apart from the mesh and the settings that are in force.

The compiler calls a partitioning rule back under whatever the user has set at that time. A mesh
with Explicit axes would put sharding annotations into code that is already one device's.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxflash._core.mod import apart
from jaxflash._core.operands import Shaped

Function = Callable[..., Sequence[jax.Array]]


def run(
    function: Function,
    results: Sequence[Shaped],
    arrays: Sequence[jax.Array],
    has_x64: bool = False,
) -> tuple[jax.Array, ...]:
    """`function(*arrays)`, typed like `results`. Only for code that will not be transformed."""
    types = tuple(map(_plain, results))
    return tuple(_primitive.bind(*arrays, function=function, results=types, has_x64=has_x64))


def _plain(array: Shaped) -> ShapedArray:
    return ShapedArray(array.shape, array.dtype)


def _lower(
    context: mlir.LoweringRuleContext,
    *values: ir.Value,
    function: Function,
    results: tuple[ShapedArray, ...],
    has_x64: bool,
) -> Sequence[ir.Value]:
    types = cast(Sequence[ShapedArray], context.avals_in)
    is_wide = has_x64 or any(array.dtype == np.float64 for array in types)
    with apart(is_wide):
        context = context.replace(
            avals_in=list(map(_plain, types)),
            avals_out=list(map(_plain, context.avals_out)),
        )
        return mlir.lower_fun(function, multiple_results=True)(context, *values)


_primitive = Primitive("jaxflash_isolated")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *types, function, results, has_x64: results)
mlir.register_lowering(_primitive, _lower)
