"""A trip round a plain causal zigzag ring, which spends little time outside its kernels.

A slice is causal in its own order. Of an earlier device's keys, all its queries see the early
chunk, and of a later device's, its late chunk sees all. So a step is one kernel on whole slices,
whose lengths hide the rest, once the late queries come first.

Adding a result to a wide total moves five times its bytes, so results wait, and are added many at
a time. For that the keys' gradients go straight home, by a route of their own at each step, which
is why the steps are not a loop.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxflash._core.operands import (
    OPEN_WINDOW,
    REMAINDERS,
    RESULTS,
    Arrays,
    Options,
    primal_of,
    real_type,
)
from jaxflash._ring.parts import Combine, Step, add, sides, token_axis, widen
from jaxflash._ring.schedule import Schedule

_MOST_WAITING = 8  # steps' results, which bounds the memory in a ring of any size
_PLAIN = frozenset(("query", "key", "value", "scales", "sinks", *RESULTS, *REMAINDERS))


def serves(schedule: Schedule, options: Options, arrays: Arrays) -> bool:
    """Whether the ring is a causal zigzag, and nothing else depends on a token's place."""
    return (
        schedule.zigzag
        and schedule.size > 1
        and schedule.queries == schedule.keys
        and schedule.window_right == 0
        and schedule.window_left >= schedule.size * schedule.keys
        and not options.has_mods
        and _PLAIN.issuperset(map(primal_of, arrays))
    )


def run(
    schedule: Schedule, options: Options, arrays: Arrays, kernel: Step, combine: Combine
) -> Arrays:
    """The results come in the real type."""
    real = real_type(arrays["query"].dtype)
    queries, keys = sides({name: array for name, array in arrays.items() if name != "sinks"})
    late_first, device = _swap_chunks(queries), schedule.device()
    unmasked = dataclasses.replace(options, window_left=OPEN_WINDOW, window_right=OPEN_WINDOW)

    def attend(keys: Arrays, distance: int) -> Arrays:
        if not distance:
            return kernel(arrays | keys, options)
        are_earlier, chunk = (distance <= device).reshape(1), jnp.int32(schedule.keys // 2)
        lengths = {
            "query_lengths": jnp.where(are_earlier, 2 * chunk, chunk),
            "key_lengths": jnp.where(are_earlier, chunk, 2 * chunk),
        }
        return kernel(late_first | keys | lengths, unmasked)

    def sum_of_queries(parts: list[Arrays]) -> Arrays:
        """Only the first part is in the slice's order."""
        return combine(*(widen(x, real) for x in (parts[0], *map(_swap_chunks, parts[1:]))))

    def sum_of_keys(parts: list[Arrays]) -> Arrays:
        return add(*(widen(part, real) for part in parts))

    of_queries: list[Arrays] = []
    of_keys: list[Arrays] = []
    leaving: Arrays = {}
    for distance in range(schedule.size):
        if distance and distance % _MOST_WAITING == 0:
            of_queries, of_keys = [sum_of_queries(of_queries)], [sum_of_keys(of_keys)]
        # While the kernel runs, the next keys arrive, and the last step's gradients go home.
        following = schedule.send(keys, 1) if distance + 1 < schedule.size else {}
        of_keys.append(schedule.send(leaving, 1 - distance) if distance > 1 else leaving)
        found, leaving = sides(attend(keys, distance))
        # The barrier keeps the keys from running ahead, and the sums from falling behind.
        keys, leaving, of_queries, of_keys = jax.lax.optimization_barrier(
            (following, leaving, [*of_queries, found], of_keys)
        )
    of_keys.append(schedule.send(leaving, 1 - schedule.size))
    return sum_of_queries(of_queries) | sum_of_keys(of_keys)


def _swap_chunks(arrays: Arrays) -> Arrays:
    """By a reversal, which XLA fuses more readily than a concatenation."""

    def swap(array: jax.Array, axis: int) -> jax.Array:
        chunks = array.reshape(*array.shape[:axis], 2, -1, *array.shape[axis:][1:])
        return jnp.flip(chunks, axis - 1).reshape(array.shape)

    return {
        name: swap(array, axis) if (axis := token_axis(name)) else array
        for name, array in arrays.items()
    }
