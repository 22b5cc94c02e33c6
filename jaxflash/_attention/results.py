"""A call's results in their public form."""

import jax
import jax.numpy as jnp

from jaxflash._core.operands import Arrays

Presented = jax.Array | tuple[jax.Array, ...]


def present(results: Arrays, rank: int, return_residual: bool) -> Presented:
    """Takes the results of `attend`, for a query with `rank` axes."""
    output, lse = results["output"], results["lse"]
    if rank == 0 and output.size != 1:
        rank = 1  # The value's head size needs its axis.
    output = jnp.squeeze(output, tuple(range(4 - rank)))
    rows = [lse] if return_residual else []
    if "max_logits" in results:
        # A kernel's maximum may pass over a NaN, which its sum keeps.
        rows.append(jnp.where(jnp.isnan(lse), jnp.nan, results["max_logits"]))
    if not rows:
        return output
    return output, *(jnp.squeeze(row.mT, tuple(range(min(4 - rank, 3)))) for row in rows)
