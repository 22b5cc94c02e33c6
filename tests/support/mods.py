"""Holds calls with functions to the dense reference, which gets them as a mask and a bias."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

import jaxflash
from tests.support import paging, reference
from tests.support.cases import (
    DROPOUT_KEY,
    TOKENS,
    assert_all_close,
    coin,
    cotangents,
    expect,
    int32,
    normal,
    runs,
)
from tests.support.comparison import Expected

REACH = 5
# For 2 entries of 140 queries on 160 keys, in 4 heads.
ARRAY_OPTIONS = dict(
    query_offset=7,
    bias=normal(8, (4, 1, 160)),
    mask=coin(9, (140, 160), 0.8),
    query_seq_lengths=int32(140, 100),
    key_value_seq_lengths=int32(90, 160),
    segment_ids=(runs((70, 70), (10, 130)), runs((50, 110), (80, 80))),
    dropout_rate=0.2,
    dropout_key=DROPOUT_KEY,
)


def grid(batch, heads, queries, keys, offset=0):
    """b, h, q_idx and kv_idx for every pair, `[B,N,T,S]`."""
    b, h, i, j = np.indices((batch, heads, queries, keys))
    return b, h, i + np.reshape(offset, (-1, 1, 1, 1)), j


def captured(batch, heads, keys):
    """The arrays of `functions`."""
    return normal(6, (batch, heads, 2 * REACH + 1)), coin(7, (batch, keys), 0.7)


def is_visible(keeps, b, h, q_idx, kv_idx):
    return keeps[b, kv_idx] & ((q_idx - kv_idx + h) % 3 != 0)


def place(b, h, q_idx, kv_idx):
    """Where a pair's bias lies in the table."""
    return b, h, (q_idx - kv_idx).clip(-REACH, REACH) + REACH


def functions(table, keeps):
    """Options that read every index, a float array and a boolean one."""
    table, keeps = jnp.asarray(table), jnp.asarray(keeps)
    return dict(
        mask_mod=lambda *indices: is_visible(keeps, *indices),
        score_mod=lambda score, *indices: score + table[place(*indices)].astype(score.dtype),
    )


def attention(query, key, value, table, keeps, **options):
    return jaxflash.dot_product_attention(query, key, value, **functions(table, keeps), **options)


def summed_into(table, places, bias):
    """The expected gradient of a table, from that of the bias `table[places]`."""

    def add(terms):
        total = np.zeros(table.shape, np.longdouble)
        np.add.at(total, places, terms)
        return total.astype(np.float64)

    deviation = np.sqrt(add(bias.deviation**2))
    return Expected("table", table.dtype, add(bias.exact), add(bias.plain_error), deviation)


def expected_of(query, key, value, table, keeps, *, mask=True, bias=0, **options):
    """What the reference gives for `functions(table, keeps)`."""
    batch, queries, heads, _ = query.shape
    indices = grid(batch, heads, queries, key.shape[1], options.get("query_offset", 0))
    mask, bias = mask & is_visible(keeps, *indices), bias + table[place(*indices)]
    found = expect(query, key, value, mask=mask, bias=bias, **options)
    return found | {"table": summed_into(table, place(*indices), found["bias"])}


def assert_paged_close(output, call, table, keeps):
    """Holds each sequence of a paged call with `functions(table, keeps)` to the reference."""
    query, starts = call["query"], call.get("cu_seqlens_q")
    for b, (pages, context) in enumerate(
        zip(call["block_tables"], call["context_lengths"], strict=True)
    ):
        own = b if starts is None else slice(starts[b], starts[b + 1])
        key, value = (
            call[name][pages].reshape(1, -1, *call[name].shape[2:])[:, :context]
            for name in paging.ARRAYS[1:3]
        )
        if not len(query[own]):
            continue
        offset = context - len(query[own])
        _, *rest = grid(1, 4, len(query[own]), context, offset)
        options = dict(bias=table[place(b, *rest)], mask=is_visible(keeps, b, *rest))
        options["descale"] = (1, *call.get("descale", (1, 1)))
        expected = reference.attention(
            query[own][None], key, value, is_causal=True, query_offset=offset, **options
        )
        assert_all_close({"output": output[own][None]}, expected)


def with_gradients(attention):
    """From `attention(query, key, value, table, *rest)` to its output and four gradients."""

    def step(query, key, value, table, *rest, cotangent=None):
        output, pullback = jax.vjp(lambda *x: attention(*x, *rest), query, key, value, table)
        gradients = pullback(cotangents(query, value)[0] if cotangent is None else cotangent)
        return dict(zip(("output", *TOKENS, "table"), (output, *gradients), strict=True))

    return step


def visible(batch, heads, queries, keys, **options):
    """The pairs `[B,N,T,S]` that a call keeps, read off values that are the identity matrix."""
    query = np.zeros((batch, queries, heads, 1), np.float32)
    value = np.broadcast_to(np.eye(keys, dtype=np.float32)[:, None], (batch, keys, 1, keys))
    output = jaxflash.dot_product_attention(query, value[..., :1], value, **options)
    return np.asarray(output).swapaxes(1, 2) != 0


def put(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]
