"""One device's share of a causal zigzag ring, run alone by the ring's own code.

Where the device would receive another's keys, it keeps its own. So it computes its slice of a
sequence of which every device holds the same slice, and one call on that sequence checks it.
"""

import dataclasses

import jax
import jax.numpy as jnp

import jaxflash
from jaxflash._core.arguments import check
from jaxflash._core.varying import Tree
from jaxflash._mods.arguments import Mods
from jaxflash._ring.attention import run_ring
from jaxflash._ring.schedule import Schedule

DEVICES = 8
DEVICE = 3  # In the zigzag order, all have the same work.


@dataclasses.dataclass(frozen=True)
class _Alone(Schedule):
    """The barriers keep the compiler from knowing more than it does in a real ring."""

    def device(self) -> jax.Array:
        return jax.lax.optimization_barrier(jnp.int32(DEVICE))

    def send(self, tree: Tree, hops: int) -> Tree:
        return jax.lax.optimization_barrier(tree)


def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    arrays, options = check(query, key, value, is_causal=True)
    sizes, sides = (query.shape[1], key.shape[1]), (options.window_left, options.window_right)
    return run_ring(arrays, Mods(), options, _Alone(None, DEVICES, *sizes, True, *sides), False)


def whole_sequence(own: jax.Array, *, alone: bool = False) -> jax.Array:
    """In which every device holds `own`, or with `alone` the others hold zeros."""
    slices = [jnp.zeros_like(own) if alone and at != DEVICE else own for at in range(DEVICES)]
    return jaxflash.from_zigzag(jnp.concatenate(slices, 1), ring_size=DEVICES)


def own_results(results: tuple[jax.Array, ...]) -> list[jax.Array]:
    """From the whole sequence's output and gradients, if only this device has a cotangent."""
    output, dq, dk, dv = (
        jnp.stack(jnp.split(jaxflash.to_zigzag(x, ring_size=DEVICES), DEVICES, 1)) for x in results
    )
    return [output[DEVICE], dq[DEVICE], *(x.astype(jnp.float32).sum(0) for x in (dk, dv))]
