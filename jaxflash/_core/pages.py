"""From a paged call's operands, with any batch axes, to the buffers of docs/native-interface.md.

No cache is ever repeated. Those that `vmap` stacks become one pool, with the pages renumbered.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxflash._core.operands import (
    PER_KEY_HEAD,
    Arrays,
    batch_shape,
    is_captured,
    layout_of,
    result_type,
)

_CACHES = ("key_cache", "value_cache")
_NATIVE_NAMES = {
    "sequence_slopes": "alibi_slopes",
    "sequence_sinks": "sinks",
    "sequence_windows": "windows",
    "sequence_indices": "batch_indices",
}


def cache_of(arrays: Arrays) -> Arrays:
    """The arrays of a call's cache, and the stand-in for a latent one's values."""
    return {name: arrays[name] for name in (*_CACHES, "value_columns") if name in arrays}


def run_flat(kernel: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
    """The results, from a kernel that takes the native buffers."""
    batch = batch_shape("query", arrays["query"])
    pooled = _pool(arrays)
    shared = {name: pooled.pop(name) for name in cache_of(pooled)}
    # Repeating one of these would cost a decoding step a launch.
    for name in (*PER_KEY_HEAD, *filter(is_captured, arrays)):
        if name in pooled and math.prod(batch_shape(name, pooled[name])) == 1:
            shared[name] = pooled.pop(name).reshape(1, arrays[name].shape[-1])
    entries = {}
    for name, array in pooled.items():
        rest = array.shape[len(batch) :]
        entries[name] = jnp.broadcast_to(array, (*batch, *rest)).reshape(math.prod(batch), *rest)

    if "query_starts" not in arrays:
        found = kernel(_dense(entries) | shared)
    else:

        def ragged(entry: Arrays) -> Arrays:
            return kernel(_ragged(entry) | shared)

        if math.prod(batch) == 1:
            found = ragged({name: array[0] for name, array in entries.items()})
        else:
            found = jax.lax.map(ragged, entries)
    return {name: array.reshape(result_type(name, arrays).shape) for name, array in found.items()}


def _pool(arrays: Arrays) -> Arrays:
    """Merges the caches' batch axes into their pages."""
    caches = [name for name in _CACHES if name in arrays]
    stacked = jnp.broadcast_shapes(*(batch_shape(name, arrays[name]) for name in caches))
    count, pages = math.prod(stacked), arrays["key_cache"].shape[-4]
    pooled = dict(arrays)
    for name in caches:
        shape = arrays[name].shape[-4:]
        whole = jnp.broadcast_to(arrays[name], (*stacked, *shape))
        pooled[name] = whole.reshape(count * pages, *shape[1:])
    if count != 1:
        tables = arrays["block_tables"]
        firsts = jnp.arange(count, dtype=jnp.int32).reshape(*stacked, 1, 1) * pages
        pooled["block_tables"] = jnp.where((tables >= 0) & (tables < pages), tables + firsts, -1)
    return pooled


def _dense(entries: Arrays) -> Arrays:
    """Each entry is one sequence."""
    return {
        _native_name(name): array[:, 0] if layout_of(name).axes.startswith("Q") else array
        for name, array in entries.items()
    }


def _ragged(entry: Arrays) -> Arrays:
    """One entry holds all the sequences."""
    sequences = entry["context_lengths"].shape[0]
    buffers = {"query": entry["query"][None], "query_starts": entry["query_starts"]}
    for name, array in entry.items():
        if is_captured(name):
            buffers[name] = array[None]
        elif name not in buffers:
            rest = array.shape[1:] if layout_of(name).axes.startswith("Q") else array.shape
            buffers[_native_name(name)] = jnp.broadcast_to(array, (sequences, *rest))
    return buffers


def _native_name(name: str) -> str:
    return _NATIVE_NAMES.get(name, name)
