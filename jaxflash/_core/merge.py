"""Joins the same queries' attention over disjoint sets of keys."""

import functools
import operator

import jax
import jax.numpy as jnp

from jaxflash._core import remainders
from jaxflash._core.operands import Arrays


def merge(*sides: Arrays) -> Arrays:
    """Each side has an "output", an "lse", an "lse_remainder" and perhaps "max_logits".

    The remainders weigh in, since huge log-sum-exps hold no count of their keys. One of `+inf`
    takes all the weight, and beside one of `-inf` the output must be finite.
    """
    # Nothing depends on the shift, so it needs no derivative, and a tie is no kink.
    largest = functools.reduce(jnp.maximum, (side["lse"] for side in sides))
    row_max = jax.lax.stop_gradient(largest)
    is_empty, is_infinite = row_max == -jnp.inf, row_max == jnp.inf
    shift = jnp.where(is_empty | is_infinite, 0, row_max)

    def weigh(side: Arrays) -> jax.Array:
        lse = jnp.where(is_infinite, jnp.where(side["lse"] == jnp.inf, 0.0, -jnp.inf), side["lse"])
        return jnp.exp(lse - shift + side["lse_remainder"])

    weights = [weigh(side) for side in sides]
    row_sum = jnp.where(is_empty, 1, functools.reduce(operator.add, weights))
    shares = [(weight / row_sum).mT[..., None] for weight in weights]
    terms = (side["output"] * share for side, share in zip(sides, shares, strict=True))
    output = functools.reduce(operator.add, terms)
    lse, remainder = remainders.log_sum(row_max, row_sum)
    lse = jnp.where(is_infinite, largest, lse)
    merged = {"output": output, "lse": lse, "lse_remainder": remainder}
    if "max_logits" in sides[0]:
        merged["max_logits"] = functools.reduce(jnp.maximum, (x["max_logits"] for x in sides))
    return merged
