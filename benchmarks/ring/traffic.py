"""The bytes that each device of a real ring sends, read from the ring's traced program."""

from collections.abc import Callable
from functools import partial

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

import jaxflash
from benchmarks.core.cases import Attention
from benchmarks.ring.share import DEVICES


def bytes_sent(step: Callable[..., object], *slices: jax.Array) -> int:
    """In `step(attention, *slices)`. It needs no device."""
    ring: Attention = partial(
        jaxflash.ring_attention, axis_name="ring", is_causal=True, zigzag=True
    )
    traced = jax.make_jaxpr(partial(step, ring), axis_env=[("ring", DEVICES)])(*slices)
    return _count(traced.jaxpr)


def _count(jaxpr: Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "ppermute":
            total += sum(x.aval.size * x.aval.dtype.itemsize for x in equation.invars)
        turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += turns * sum(map(_count, jaxprs_in_params(equation.params)))
    return total
