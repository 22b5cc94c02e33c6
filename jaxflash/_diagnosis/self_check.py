"""One small forward and backward pass on a device, compared with plain JAX."""

import functools

import jax
import numpy as np

from jaxflash._attention.dot_product import dot_product_attention
from jaxflash._core.keywords import Implementation

# Of the largest error in an array, relative to its largest element.
TOLERANCES = {"bfloat16": 3e-2, "float32": 1e-4}

_RESULTS = ("output", "query gradient", "key gradient", "value gradient")
_LENGTH = 200  # a whole tile and a partial one


def run(dtype: str, device: jax.Device, has_functions: bool = False) -> float:
    """Returns the largest relative error, or raises RuntimeError if that is too large."""
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(1, _LENGTH, n, 64)).astype(dtype) for n in (4, 2, 2, 4)]
    wide = [array.astype(np.float32) for array in arrays]
    results = _both_passes(None, has_functions, *jax.device_put(arrays, device))
    references = _both_passes("xla", has_functions, *jax.device_put(wide, device))
    errors = []
    for name, result, reference in zip(_RESULTS, results, references, strict=True):
        found, expected = np.asarray(result, np.float32), np.asarray(reference)
        error = float(np.abs(found - expected).max() / np.abs(expected).max())
        if not error <= TOLERANCES[dtype]:
            raise RuntimeError(
                f'the {name} differs from that of implementation="xla" by {error:.1e}, '
                f"where {TOLERANCES[dtype]:.0e} is allowed"
            )
        errors.append(error)
    return max(errors)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _both_passes(
    implementation: Implementation, has_functions: bool, *arrays: jax.Array
) -> tuple[jax.Array, ...]:
    *tokens, cotangent = arrays
    attend = functools.partial(dot_product_attention, is_causal=True, implementation=implementation)
    if has_functions:
        attend = functools.partial(
            attend,
            mask_mod=lambda b, h, q_idx, kv_idx: (q_idx - kv_idx) % 3 != 1,
            score_mod=lambda score, b, h, q_idx, kv_idx: score / 2,
        )
    output, pullback = jax.vjp(attend, *tokens)
    return output, *pullback(cotangent)
