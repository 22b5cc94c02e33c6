"""Attention over a paged cache in plain JAX, one block of keys at a time.

The loop stops at the longest context. csrc/core/pages.h states the same rules for the kernels.
"""

import functools

import jax
import jax.numpy as jnp

from jaxflash._core import pages
from jaxflash._core.operands import (
    PER_KEY_HEAD,
    PER_SEQUENCE,
    Arrays,
    Options,
    ceiling,
    is_captured,
    is_empty,
    real_type,
    result_type,
)
from jaxflash._core.varying import vary, varying_axes
from jaxflash._xla import blockwise

_KEYS = 128  # in a block
_CHUNK = 32  # queries of a ragged batch that gather their keys together

_OF_SEQUENCE = (*PER_SEQUENCE, "block_tables", "context_lengths", *PER_KEY_HEAD)


def forward(arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    found = pages.run_flat(functools.partial(_flat, options), arrays)
    return {name: found[name] for name in results}


def _flat(options: Options, buffers: Arrays) -> Arrays:
    contexts = jnp.maximum(buffers["context_lengths"], 0)
    full = (contexts.size, buffers["key_cache"].shape[2])
    buffers = buffers | {
        name: jnp.broadcast_to(buffers[name], full) for name in PER_KEY_HEAD if name in buffers
    }
    if "query_starts" in buffers:
        return _ragged(buffers | {"context_lengths": contexts}, options)
    return _over_keys(buffers, contexts - buffers["query"].shape[1], options)


def _captured(buffers: Arrays) -> Arrays:
    return {name: array for name, array in buffers.items() if is_captured(name)}


def _nothing(buffers: Arrays) -> Arrays:
    """The results of queries that see no key, and have no sink."""
    real = real_type(buffers["query"].dtype)
    fills = {"output": 0, "lse": -jnp.inf, "max_logits": -jnp.inf}
    empty = {name: jnp.full(result_type(name, buffers).shape, x, real) for name, x in fills.items()}
    return vary(empty, varying_axes(buffers))


def _ragged(buffers: Arrays, options: Options) -> Arrays:
    """Cuts each sequence into chunks of one size, which make a dense batch."""
    total, sequences = buffers["query"].shape[1], buffers["context_lengths"].shape[0]
    if 0 in (total, sequences):
        return _nothing(buffers)
    bounds = jnp.clip(jax.lax.cummax(buffers["query_starts"]), 0, total)
    starts, ends = bounds[:-1], bounds[1:]
    average = ceiling(total, sequences)
    size = min(average, _CHUNK) if isinstance(average, int) else _CHUNK
    counts = ceiling(ends - starts, size)
    chunk_ends = jnp.cumsum(counts, dtype=jnp.int32)
    first_chunks = chunk_ends - counts

    chunks = jnp.arange(total // size + sequences, dtype=jnp.int32)
    owners = _owners(chunk_ends, chunks.size)
    firsts = starts[owners] + (chunks - first_chunks[owners]) * size
    rows = firsts[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
    dense = pages.cache_of(buffers) | _captured(buffers)
    dense |= {name: buffers[name][owners] for name in _OF_SEQUENCE if name in buffers}
    dense["query"] = jnp.take(buffers["query"][0], rows, axis=0, mode="clip")
    remaining = ends[owners] - firsts  # of the sequence's queries; none in a spare chunk
    dense["context_lengths"] = jnp.where(remaining > 0, dense["context_lengths"], 0)
    found = _over_keys(dense, dense["context_lengths"] - remaining, options)

    tokens = jnp.arange(total, dtype=jnp.int32)
    owners = _owners(ends, total)
    is_live = (tokens >= bounds[0]) & (tokens < bounds[-1])
    places = jnp.where(is_live, tokens - starts[owners], 0)
    chunks, rows = first_chunks[owners] + places // size, places % size
    output = jnp.where(is_live[:, None, None], found.pop("output")[chunks, rows], 0)
    return {"output": output[None]} | {
        name: jnp.where(is_live[None], array[chunks, :, rows].T, -jnp.inf)[None]
        for name, array in found.items()
    }


def _owners(ends: jax.Array, count: int) -> jax.Array:
    """The sequence of each of `count` items, given where each ends. The last has the spare ones."""
    passed = jnp.zeros(count, jnp.int32).at[ends[:-1]].add(1, mode="drop")
    return jnp.cumsum(passed, dtype=jnp.int32)


def _over_keys(buffers: Arrays, offsets: jax.Array, options: Options) -> Arrays:
    """The online softmax over blocks. `offsets` has the position of each entry's first query."""
    nothing = _nothing(buffers)
    row_max = nothing["lse"]
    if "sinks" in buffers:
        row_max = jnp.maximum(row_max, buffers["sinks"][..., None])
    if is_empty(buffers):
        return nothing | {"lse": row_max}
    capacity = buffers["block_tables"].shape[1] * buffers["key_cache"].shape[1]
    lengths = jnp.clip(buffers["context_lengths"], 0, capacity)
    shared = {name: x for name, x in buffers.items() if name in ("query", *_OF_SEQUENCE)}
    for name in ("sinks", "block_tables", "context_lengths"):
        shared.pop(name, None)
    shared |= _captured(buffers)

    def by_token(rows: jax.Array) -> jax.Array:
        return jnp.swapaxes(rows, 1, 2)[..., None]

    def step(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        row_max, row_sum, output, max_logits = state
        start = index * _KEYS
        block = shared | _gather(buffers, start, lengths) | {"query_offsets": offsets - start}
        if options.has_mods:
            block["first_keys"] = start[None]
        part = blockwise.forward(block, ("output", "lse", "lse_remainder", "max_logits"), options)
        new_max = jnp.maximum(row_max, part["lse"])
        shift = jnp.where(new_max == -jnp.inf, 0, new_max)
        # An infinite sink stays the maximum.
        old = jnp.where(row_max == jnp.inf, 1, jnp.exp(row_max - shift))
        new = jnp.exp(part["lse"] - shift + part["lse_remainder"])
        row_sum = row_sum * old + new
        output = output * by_token(old) + part["output"] * by_token(new)
        return new_max, row_sum, output, jnp.maximum(max_logits, part["max_logits"])

    # A sink is the first maximum, with weight one. With none, the first step wipes that out.
    first = (row_max, jnp.ones_like(row_max), nothing["output"], nothing["max_logits"])
    state = vary(first, varying_axes(buffers))
    steps = ceiling(jnp.max(lengths), _KEYS)
    row_max, row_sum, output, max_logits = jax.lax.fori_loop(jnp.int32(0), steps, step, state)
    output /= by_token(jnp.where(row_sum == 0, 1, row_sum))
    return {"output": output, "lse": row_max + jnp.log(row_sum), "max_logits": max_logits}


def _gather(buffers: Arrays, start: jax.Array, lengths: jax.Array) -> Arrays:
    """A block of each sequence's keys and values, with zeros for those that the mask hides."""
    count, size = buffers["key_cache"].shape[:2]
    keys = start + jnp.arange(_KEYS, dtype=jnp.int32)
    ids = jnp.take(buffers["block_tables"], keys // size, axis=1, mode="clip")
    is_visible = (keys[None] < lengths[:, None]) & (ids >= 0) & (ids < count)
    ids, rows = jnp.where(is_visible, ids, 0), (keys % size)[None]

    def read(cache: jax.Array) -> jax.Array:
        tokens = cache[ids, rows].astype(buffers["query"].dtype)
        return jnp.where(is_visible[..., None, None], tokens, 0)

    key = read(buffers["key_cache"])
    if "value_cache" in buffers:
        value = read(buffers["value_cache"])
    else:
        value = key[..., : buffers["value_columns"].size]
    return {"mask": is_visible[:, None, None], "key": key, "value": value}
