"""`merge_attention`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash._core.checks import float_array
from jaxflash._core.merge import merge
from jaxflash._core.operands import Arrays


def merge_attention(
    out_a: ArrayLike, lse_a: ArrayLike, out_b: ArrayLike, lse_b: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Combines the same queries' attention over two disjoint key sets into that over both.

    A side whose log-sum-exp is `-inf` saw no key, and its output is ignored. Where both are, the
    result is zeros and `-inf`, with zero gradients. A side whose log-sum-exp is `+inf` takes all
    the weight. It is differentiable to any order. A sink must be given to one side only.

    Args:
        out_a: The first output, `[..., T, N, Hv]`.
        lse_a: Its log-sum-exp, `[..., T, N]`, as `return_residual=True` gives it.
        out_b: The second output, of the same shape.
        lse_b: Its log-sum-exp.

    Returns:
        output: In the wider of the two outputs' dtypes. To merge many parts with one rounding, cast
            the first to float32.
        lse: The log-sum-exp, in float32, or float64 if an argument is.
    """
    a, b = _checked_side("a", out_a, lse_a), _checked_side("b", out_b, lse_b)
    if a[0].shape != b[0].shape:
        raise ValueError(
            "out_a and out_b must have the same shape, since they belong to the same queries; "
            f"got {a[0].shape} and {b[0].shape}."
        )
    return _merge_attention(*a, *b)


@jax.jit
def _merge_attention(
    out_a: jax.Array, lse_a: jax.Array, out_b: jax.Array, lse_b: jax.Array
) -> tuple[jax.Array, jax.Array]:
    dtype = out_a.dtype if out_a.dtype == out_b.dtype else _at_least_float32(out_a, out_b)
    real = _at_least_float32(out_a, lse_a, out_b, lse_b)
    out_a, lse_a, out_b, lse_b = (x.astype(real) for x in (out_a, lse_a, out_b, lse_b))

    def side(out: jax.Array, lse: jax.Array) -> Arrays:
        """Each row as a call of its own, with one query and one head."""
        out = jnp.where((lse == -jnp.inf)[..., None], 0, out)
        return {
            "output": out[..., None, None, :],
            "lse": lse[..., None, None],
            "lse_remainder": jnp.zeros((), real),
        }

    merged = merge(side(out_a, lse_a), side(out_b, lse_b))
    output, lse = merged["output"][..., 0, 0, :], merged["lse"][..., 0, 0]
    return output.astype(dtype), lse


def _checked_side(side: str, out: ArrayLike, lse: ArrayLike) -> tuple[jax.Array, jax.Array]:
    out, lse = float_array(f"out_{side}", out), float_array(f"lse_{side}", lse)
    if out.ndim == 0:
        raise ValueError(f"out_{side} must have shape [..., T, N, Hv]; got a scalar.")
    if lse.shape != out.shape[:-1]:
        swapped = lse.ndim > 1 and (*lse.shape[:-2], *lse.shape[:-3:-1]) == out.shape[:-1]
        hint = " It looks like [..., N, T]: swap its last two axes." if swapped else ""
        raise ValueError(
            f"lse_{side} must have the shape of out_{side} without its last axis, "
            f"{out.shape[:-1]}; got {lse.shape}.{hint}"
        )
    return out, lse


def _at_least_float32(*arrays: jax.Array) -> np.dtype:
    return np.dtype(np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32)
