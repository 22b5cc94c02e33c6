"""A case's mask and score functions, as a user would pass them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

import jaxflash
from benchmarks.core.cases import Arrays
from benchmarks.dense.cases import BLOCK_SIZE, TABLE_REACH, Case
from jaxflash import patterns

_NO_INTERVALS = {"is_causal": False, "local_window_size": None}


def options_for(case: Case, arrays: Arrays) -> dict[str, Any]:
    """They also turn off the built-in options that they stand for."""

    def prefix(b: jax.Array, h: jax.Array, q_idx: jax.Array, kv_idx: jax.Array) -> jax.Array:
        return (kv_idx < case.prefix) | (kv_idx <= q_idx)

    def table(
        score: jax.Array, b: jax.Array, h: jax.Array, q_idx: jax.Array, kv_idx: jax.Array
    ) -> jax.Array:
        place = (q_idx - kv_idx).clip(-TABLE_REACH, TABLE_REACH) + TABLE_REACH
        return score + arrays["table"][h, place].astype(score.dtype)

    def alibi(
        score: jax.Array, b: jax.Array, h: jax.Array, q_idx: jax.Array, kv_idx: jax.Array
    ) -> jax.Array:
        return score - arrays["alibi_slopes"][h] * jnp.abs(q_idx - kv_idx).astype(score.dtype)

    scores = {"score_mod": table} if case.table else {}
    if case.prefix:
        return {"mask_mod": prefix, **_NO_INTERVALS, **scores}
    if case.blocks:
        return {
            "block_mask": jaxflash.BlockMask.from_blocks(arrays["blocks"], block_size=BLOCK_SIZE)
        }
    if case.neighbours:
        return {"mask_mod": patterns.neighborhood([math.isqrt(case.length)] * 2, case.neighbours)}
    if case.window is not None and (case.first_keys or case.as_functions):
        return {
            "mask_mod": patterns.first_keys_and_window(case.first_keys, case.window + 1),
            **_NO_INTERVALS,
        }
    if case.as_functions and case.alibi:
        return {"score_mod": alibi, "alibi_slopes": None}
    return {"mask_mod": patterns.causal, **_NO_INTERVALS} if case.as_functions else scores
