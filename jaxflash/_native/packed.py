"""A forward pass over packed sequences, as a ragged paged call whose keys lie end to end.

Segment ids put several sequences in one tile of queries, which then visits the keys of all. That
suits self-attention. Where some sequences have few queries on many keys, each is better off with
tiles of its own, and the shortest with the decoding kernels.
"""

from collections.abc import Callable

import jax.numpy as jnp

from jaxflash._core.operands import PER_KEY_HEAD, PER_SEQUENCE, REMAINDERS, Arrays

_STARTS = ("query_starts", "key_starts")
_LENGTHS = ("query_lengths", "key_lengths")  # The last starts say the same.
_FEWEST_KEYS = 64  # that sequences have on average


def gains(queries: object, keys: object, sequences: object) -> bool:
    """Whether a call with these totals should carry starts, beside its segment ids."""
    if not (isinstance(queries, int) and isinstance(keys, int) and isinstance(sequences, int)):
        return False
    return queries != keys and 0 < sequences <= keys // _FEWEST_KEYS


def without_starts(arrays: Arrays) -> Arrays:
    """The segment ids say the same, and stay true when the queries are split."""
    return {name: array for name, array in arrays.items() if name not in _STARTS}


def takes(buffers: Arrays, results: tuple[str, ...]) -> bool:
    """Whether the GPU's paged kernels can compute a forward call."""
    if "key_starts" not in buffers or "dropout_seeds" in buffers:
        return False
    query = buffers["query"]
    is_one_entry = isinstance(query.shape[0], int) and query.shape[0] == 1
    return is_one_entry and query.dtype.itemsize == 2 and set(results).isdisjoint(REMAINDERS)


def run(paged: Callable[[Arrays], Arrays], buffers: Arrays) -> Arrays:
    """The results of the forward call on `buffers`, from a kernel that takes a paged call's."""
    key_starts = buffers["key_starts"][0]
    contexts = jnp.diff(key_starts)
    operands = {
        "query": buffers["query"],
        "key_cache": buffers["key"],
        "value_cache": buffers["value"],
        "key_starts": key_starts[:-1],
        "context_lengths": contexts,
        "query_starts": buffers["query_starts"][0],
    }
    for name, array in buffers.items():
        if name in (*PER_SEQUENCE, *PER_KEY_HEAD) and name not in _LENGTHS:
            operands[name] = jnp.broadcast_to(array, (contexts.size, *array.shape[1:]))
    found = paged(operands)
    if "sinks" in buffers:  # which tokens outside every sequence see too
        is_inside = buffers["query_segments"][:, None] >= 0
        found["lse"] = jnp.where(is_inside, found["lse"], buffers["sinks"][..., None])
    return found
