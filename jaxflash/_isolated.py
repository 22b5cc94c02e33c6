"""Traces a function apart from the mesh and the settings that are in force.

The compiler calls `_auto_mesh` back under whatever the user has set at that time. A mesh with
Explicit axes would put sharding annotations into code that is already one device's.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxflash._operands import Arrays, result_type


def run(
    function: Callable[[Arrays], Arrays], results: tuple[str, ...], arrays: Arrays
) -> tuple[jax.Array, ...]:
    """The `results` of `function(arrays)`. Only for code that will not be transformed."""
    parameters = {"function": function, "names": tuple(arrays), "results": results}
    return tuple(_primitive.bind(*arrays.values(), **parameters))


def _plain(array: Any) -> Any:
    return jax.core.ShapedArray(array.shape, array.dtype)


def _abstract_eval(*types: Any, names: tuple[str, ...], results: tuple[str, ...], **_: Any) -> Any:
    return [_plain(result_type(name, dict(zip(names, types, strict=True)))) for name in results]


def _lower(
    context: Any,
    *values: Any,
    function: Callable[[Arrays], Arrays],
    names: tuple[str, ...],
    results: tuple[str, ...],
) -> Any:
    def flat(*arrays: jax.Array) -> list[jax.Array]:
        found = function(dict(zip(names, arrays, strict=True)))
        return [found[name] for name in results]

    is_wide = any(array.dtype == np.float64 for array in context.avals_in)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.enable_x64(is_wide):
        context = context.replace(
            avals_in=list(map(_plain, context.avals_in)),
            avals_out=list(map(_plain, context.avals_out)),
        )
        return mlir.lower_fun(flat, multiple_results=True)(context, *values)


_primitive = Primitive("jaxflash_isolated")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
