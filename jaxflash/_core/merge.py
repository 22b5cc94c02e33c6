"""Joins the same queries' attention over two disjoint sets of keys."""

import jax
import jax.numpy as jnp

from jaxflash._core import remainders
from jaxflash._core.operands import Arrays


def merge(first: Arrays, second: Arrays) -> Arrays:
    """Each side has an "output", an "lse", an "lse_remainder" and perhaps "max_logits".

    The remainders weigh in, since huge log-sum-exps hold no count of their keys. One of `+inf`
    takes all the weight, and beside one of `-inf` the output must be finite.
    """
    # Nothing depends on the shift, so it needs no derivative, and a tie is no kink.
    larger = jnp.maximum(first["lse"], second["lse"])
    row_max = jax.lax.stop_gradient(larger)
    is_empty, is_infinite = row_max == -jnp.inf, row_max == jnp.inf
    shift = jnp.where(is_empty | is_infinite, 0, row_max)

    def weigh(side: Arrays) -> jax.Array:
        lse = jnp.where(is_infinite, jnp.where(side["lse"] == jnp.inf, 0.0, -jnp.inf), side["lse"])
        return jnp.exp(lse - shift + side["lse_remainder"])

    weights = [weigh(first), weigh(second)]
    row_sum = jnp.where(is_empty, 1, weights[0] + weights[1])
    shares = [(weight / row_sum).mT[..., None] for weight in weights]
    output = first["output"] * shares[0] + second["output"] * shares[1]
    lse, remainder = remainders.log_sum(row_max, row_sum)
    lse = jnp.where(is_infinite, larger, lse)
    merged = {"output": output, "lse": lse, "lse_remainder": remainder}
    if "max_logits" in first:
        merged["max_logits"] = jnp.maximum(first["max_logits"], second["max_logits"])
    return merged
