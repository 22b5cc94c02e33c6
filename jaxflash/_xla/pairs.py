"""Users' functions of scalars, applied to every pair of a tile."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxflash._core.evaluation import guard
from jaxflash._core.mod import Mod
from jaxflash._core.operands import Arrays


def mask(mod: Mod, arrays: Arrays, indices: Sequence[jax.Array]) -> jax.Array:
    """`indices` has b, h, q_idx and kv_idx, which broadcast to `[..., N, T, S]`."""
    count = len(mod.operands)

    def pair(*values: jax.Array) -> jax.Array:
        return mod(values[:count], *values[count:])

    return _each(pair, [*_captured(mod, arrays), *_read(mod, indices)], indices[0].ndim)


def score(
    mod: Mod, arrays: Arrays, indices: Sequence[jax.Array], logits: jax.Array, visible: jax.Array
) -> jax.Array:
    """A hidden pair's slopes, which may be NaN, reach no gradient."""
    count = len(mod.operands)

    def pair(is_visible: jax.Array, logit: jax.Array, *values: jax.Array) -> jax.Array:
        shown = (is_visible,)
        return mod(values[:count], guard(logit, shown), *values[count:], conditions=shown)

    values = [visible, logits, *_captured(mod, arrays), *_read(mod, indices)]
    return _each(pair, values, logits.ndim)


def _captured(mod: Mod, arrays: Arrays) -> list[jax.Array]:
    return [
        arrays[name].reshape(*arrays[name].shape[:-1], 1, 1, 1, *own.shape)
        for name, own in mod.operands.items()
    ]


def _read(mod: Mod, indices: Sequence[jax.Array]) -> list[jax.Array]:
    """An index that the function ignores adds no axis to its result."""
    zero = jnp.zeros((1,) * indices[0].ndim, jnp.int32)
    names = mod.scalars[-len(indices) :]
    return [x if name in mod.reads else zero for name, x in zip(names, indices, strict=True)]


def _each(function: Callable[..., jax.Array], values: Sequence[jax.Array], rank: int) -> jax.Array:
    """Maps over the first `rank` axes, along which values broadcast."""
    if rank == 0:
        return function(*values)
    axes = [None if value.shape[0] == 1 else 0 for value in values]
    values = [
        jnp.squeeze(x, 0) if axis is None else x for x, axis in zip(values, axes, strict=True)
    ]
    if 0 not in axes:
        return _each(function, values, rank - 1)[None]
    return jax.vmap(lambda *inner: _each(function, inner, rank - 1), tuple(axes))(*values)
