"""Options that count from the start of the whole sequence, against the unsharded reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support import mods
from tests.support.cases import (
    BF16,
    DROPOUT_KEY,
    F32,
    TOKENS,
    assert_all_close,
    coin,
    cotangents,
    expect,
    int32,
    normal,
    prepare,
)
from tests.support.programs import make_mesh
from tests.support.rings import (
    LENGTH,
    check_ring,
    documents,
    ring_mesh,
    small,
    whole,
    with_leading_axis,
    with_shard_map,
)

three = with_shard_map(ring_mesh(3))

PER_HEAD = dict(sinks=np.array([0.5, -np.inf, np.inf, 2], F32), alibi_slopes=normal(6, (2, 4)) / 9)
NUMBERED = dict(
    query_seq_lengths=int32(90, 41),
    key_value_seq_lengths=int32(37, 200),
    dropout_rate=0.2,
    dropout_key=DROPOUT_KEY,
)


@pytest.mark.usual("None-True")
@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_lengths_sinks_alibi_dropout_and_a_traced_window(implementation, zigzag):
    ring = whole(three, zigzag=zigzag, implementation=implementation)
    options = dict(local_window_size=(np.array(40), 13), **PER_HEAD, **NUMBERED)
    check_ring(ring, *small(F32), wrt=(*TOKENS, *PER_HEAD), **options)


@pytest.mark.numerics
@pytest.mark.usual("static")
@pytest.mark.parametrize("offset", [66, -40, int32(66, -5)], ids=["static", "negative", "traced"])
def test_query_offset(offset):
    """Sinks count even on a device whose own keys are out of its queries' reach."""
    options = dict(query_offset=offset, local_window_size=(9, 0), sinks=normal(7, (4,)))
    wrt = ("sinks",) if np.ndim(offset) == 0 else (*TOKENS, "sinks")
    check_ring(whole(three), *small(F32, queries=30, keys=LENGTH), wrt=wrt, **options)


@pytest.mark.numerics
def test_a_negative_traced_window_gives_nan():
    ring = jax.jit(lambda left: whole(three)(*small(F32), local_window_size=(left, 0)))
    assert np.isnan(ring(-1)).all() and np.isfinite(ring(1)).all()


def check_functions(wrap, dtype, zigzag, length=LENGTH, size=16, **options):
    """Both functions and a block mask, with the gradient of a table that every device shares."""
    query, key, value = small(dtype, queries=length, size=size)
    table, keeps = mods.captured(2, 4, length)
    blocks = coin(8, (2, 2, length // 16, -(-length // 48)), 0.8)

    def function(query, key, value, table, blocks, **options):
        block_mask = jaxflash.BlockMask.from_blocks(blocks, block_size=(16, 48))
        options |= mods.functions(table, keeps)
        return whole(wrap, zigzag=zigzag)(query, key, value, block_mask=block_mask, **options)

    arguments = dict(query=query, key=key, value=value, table=table, blocks=blocks, **options)
    actual = prepare(function, arguments, (*TOKENS, "table"), cotangents(query, value)[0], None)()
    mask = blocks.repeat(2, 1).repeat(16, 2).repeat(48, 3)[..., :length]
    expected = mods.expected_of(query, key, value, table, keeps, mask=mask, **options)
    assert_all_close(actual, expected)


@pytest.mark.usual("static offset")
@pytest.mark.parametrize(
    ("wrap", "zigzag", "options"),
    [
        (three, False, dict(query_offset=7, is_causal=True)),
        (three, True, dict(query_offset=int32(3, -4), segment_ids=documents(LENGTH), **NUMBERED)),
        (with_leading_axis(jax.vmap, 3), True, {}),
    ],
    ids=["static offset", "traced offset", "vmap"],
)
def test_functions_and_blocks(wrap, zigzag, options):
    check_functions(wrap, F32, zigzag, **options)


@pytest.mark.gpu
def test_on_a_gpu():
    options = dict(is_causal=True, sinks=normal(7, (4,)), **NUMBERED)
    options |= dict(query_seq_lengths=int32(640, 301), key_value_seq_lengths=int32(333, 640))
    check_functions(with_leading_axis(jax.vmap, 2), BF16, True, length=640, size=64, **options)


@pytest.mark.numerics
def test_a_block_mask_from_a_function_brings_its_offset():
    def is_near(b, h, q_idx, kv_idx):
        return (kv_idx <= q_idx) & ((q_idx - kv_idx < 5) | (kv_idx < 2))

    arrays = small(F32, queries=30, keys=LENGTH)
    block_mask = jaxflash.create_block_mask(is_near, None, None, 30, LENGTH, query_offset=66)
    output = jax.jit(partial(whole(three), block_mask=block_mask))(*arrays)
    mask = is_near(*mods.grid(2, 4, 30, LENGTH, 66))
    assert_all_close({"output": output}, expect(*arrays, mask=mask))


@pytest.mark.exhaustive
def test_forward_mode():
    keeps = coin(7, (2, LENGTH), 0.7)

    def tangent(attention):
        def function(query, key, value, table, sinks):
            options = mods.functions(table, keeps) | NUMBERED
            return attention(query, key, value, sinks=sinks, is_causal=True, **options)

        arrays = (*small(F32), mods.captured(2, 4, LENGTH)[0], normal(7, (4,)))
        return jax.jit(lambda *x: jax.jvp(function, x, jax.tree.map(jnp.cos, x))[1])(*arrays)

    ours, theirs = tangent(whole(three, zigzag=True)), tangent(jaxflash.dot_product_attention)
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis_type", ["auto", "explicit"])
def test_batch_entries_and_heads_that_jit_splits_keep_their_numbers(axis_type):
    mesh = make_mesh(axis_type, data=2, ring=2, model=2)
    constrain = jax.lax.with_sharding_constraint if axis_type == "auto" else jax.reshard

    def wrap(on_device):
        def function(query, key, value, ids):
            arrays = constrain((query, key, value), NamedSharding(mesh, P("data", "ring", "model")))
            results = with_shard_map(mesh, axis_names={"ring"})(on_device)(*arrays, ids)
            return constrain(results, NamedSharding(mesh, P()))

        return function

    with jax.set_mesh(mesh):
        check_functions(wrap, F32, False, sinks=normal(7, (4,)), **NUMBERED)
