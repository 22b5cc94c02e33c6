"""Lets a function index an array that is sharded over Explicit mesh axes.

JAX refuses that, since the element lies on one device alone. But every device gets the whole of a
captured array anyway, so the array can be gathered first.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive, set_current_trace, take_current_trace

Result = TypeVar("Result")

_LOADS = ("dynamic_slice", "gather", "slice")


def replicated(array: jax.Array) -> jax.Array:
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P()))


def is_refusal(error: Exception) -> bool:
    return type(error).__name__ == "ShardingTypeError"  # which JAX does not export


def call(function: Callable[..., Result], scalars: Sequence[jax.Array]) -> Result:
    try:
        return function(*scalars)
    except Exception as error:
        if not is_refusal(error):
            raise
    with take_current_trace() as parent, set_current_trace(_Gathering(parent)):
        return function(*scalars)


class _Gathering(jax.core.Trace):
    """Passes everything on to its parent, with whole arrays for the operations that index."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self.parent, self.requires_low = parent, parent.requires_low

    def __getattribute__(self, name: str) -> Any:
        # JAX's versions differ in which of these a trace has.
        if name.startswith(("process_", "stage_")) and name != "process_primitive":
            return getattr(self.parent, name)
        return super().__getattribute__(name)

    def process_primitive(
        self, primitive: Primitive, inputs: Sequence[Any], params: Mapping[str, Any], /
    ) -> Any:
        if primitive.name in _LOADS:
            with set_current_trace(self.parent):
                inputs = [replicated(array) for array in inputs]
        return self.parent.process_primitive(primitive, inputs, params)
