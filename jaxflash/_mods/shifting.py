"""Functions for a slice of the keys, which a kernel numbers from zero."""

import dataclasses
import functools

import jax

from jaxflash._core.mod import Mod
from jaxflash._core.operands import Arrays, Options
from jaxflash._mods.tracing import INDEX, trace_open


def from_key(arrays: Arrays, options: Options, first_key: jax.Array) -> tuple[Arrays, Options]:
    """The same call, whose functions add `first_key` to both `q_idx` and `kv_idx`."""
    mask, score = (mod and _shifted(mod) for mod in (options.mask_mod, options.score_mod))
    shift = first_key.reshape((1,) * (arrays["query"].ndim - 2))
    added = {list(mod.operands)[-1]: shift for mod in (mask, score) if mod}
    return arrays | added, dataclasses.replace(options, mask_mod=mask, score_mod=score)


@functools.lru_cache(maxsize=256)
def _shifted(inner: Mod) -> Mod:
    """It captures the shift after the function's own arrays, which so keep their names."""

    def function(captured: list[jax.Array], *scalars: jax.Array) -> jax.Array:
        (*own, shift), (*rest, q_idx, kv_idx) = captured, scalars
        return inner(own, *rest, q_idx + shift, kv_idx + shift)

    score = inner.body.types[-len(inner.scalars)] if inner.has_score else None
    return trace_open(function, [*inner.operands.values(), INDEX], inner.has_x64, score)
