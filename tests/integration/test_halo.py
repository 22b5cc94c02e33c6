"""Under a short window, devices that split the sequence exchange only their halos."""

import re
from functools import partial

import jax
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
    F64,
    TOKENS,
    assert_all_close,
    coin,
    cotangents,
    expect,
    int32,
    normal,
    tokens,
)
from tests.support.programs import (
    collectives,
    kernel_shapes,
    make_mesh,
    run_in_two_processes,
    run_on_eight_devices,
)
from tests.support.rings import documents, training_step, with_shard_map

LENGTH = 96
BY_SEQUENCE = P(None, "x")
each_kind = pytest.mark.parametrize("kind", ["auto", "explicit"])


def compile_step(mesh, length, dtype=F32, **options):
    sharding = NamedSharding(mesh, BY_SEQUENCE)
    types = [jax.ShapeDtypeStruct((1, length, n, 64), dtype, sharding=sharding) for n in (4, 2, 2)]
    step = training_step(partial(jaxflash.dot_product_attention, **options))
    return jax.jit(step).lower(*types).compile()


def check_program(kind, devices=None, dtype=F32):
    """A window of 100 keys, on eight slices of 1,000."""
    mesh = make_mesh(kind, devices, x=8)
    compiled = compile_step(mesh, 8000, dtype, is_causal=True, local_window_size=100)
    text = compiled.as_text()
    assert set(collectives(text)) == {"collective-permute"}
    shapes = [(1, 1000, 4, 64), (1, 1100, 2, 64), (1, 1100, 2, 64)]
    assert [operands[:3] for _, operands in kernel_shapes(text)] == [shapes] * 2
    assert not re.search(r"\[1,8000,\d+,64\]", text)
    return compiled


@each_kind
def test_only_the_halo_is_sent_or_held(kind):
    compiled = check_program(kind)
    sent = re.findall(r"= \w+\[([\d,]+)\]\S* collective-permute\(", compiled.as_text())
    assert set(sent) == {"1,100,2,64"} and len(sent) <= 6  # in each pass, and the gradients
    whole_keys_and_values = 2 * 8000 * 2 * 64 * 4
    assert compiled.memory_analysis().temp_size_in_bytes < whole_keys_and_values


@pytest.mark.gpu
def test_compiles_for_eight_gpus():
    call = "t.check_program(kind, devices, t.BF16)"
    run_on_eight_devices("cuda", f"import {__name__} as t\nfor kind in 'auto', 'explicit': {call}")


def check(mesh, spec, key_spec=None, collective="collective-permute", dtype=F32, **options):
    query, key, value = tokens(dtype, queries=LENGTH, heads=4, key_heads=2, size=8)
    step = jax.jit(mods.with_gradients(lambda *x: jaxflash.dot_product_attention(*x, **options)))
    bias = options.pop("bias", normal(8, (2, 1, 1, LENGTH)))
    placed = mods.put(mesh, (query, key, value), (spec, *[key_spec or spec] * 2))
    cotangent = mods.put(mesh, cotangents(query, value)[:1], [spec])[0]
    compiled = step.lower(*placed, bias, cotangent=cotangent).compile()
    assert collective in collectives(compiled.as_text())
    actual = jax.device_get(compiled(*placed, bias, cotangent=cotangent))
    actual["bias"] = actual.pop("table")
    options.pop("implementation", None)
    assert_all_close(actual, expect(query, key, value, bias=bias, **options))


CASES = {
    "several slices": (dict(x=8), BY_SEQUENCE, dict(local_window_size=(30, 13))),
    "no neighbour before": (dict(x=8), BY_SEQUENCE, dict(local_window_size=2, query_offset=10)),
    "whole slices": (dict(x=8), BY_SEQUENCE, dict(local_window_size=(12, 24), dtype=BF16)),
    "two axes": (dict(x=2, y=4), P(None, ("x", "y")), dict(local_window_size=5)),
    "plain jax": (dict(x=4), BY_SEQUENCE, dict(local_window_size=5, implementation="xla")),
    "shared key heads": (
        dict(y=4, x=2),
        P(None, "x", "y"),
        dict(local_window_size=5, key_spec=BY_SEQUENCE, mask=coin(9, (2, 1, 1, LENGTH), 0.8)),
    ),
}


@pytest.mark.usual("auto-shared key heads", "explicit-several slices", "auto-no neighbour before")
@pytest.mark.parametrize("name", CASES)
@each_kind
def test_results(kind, name):
    sizes, spec, options = CASES[name]
    check(make_mesh(kind, **sizes), spec, **options)


@pytest.mark.usual("auto")
@each_kind
def test_options_keep_the_whole_sequences_positions(kind):
    mesh, spec = make_mesh(kind, y=2, x=4), P("y", "x")
    arrays = tokens(F32, queries=LENGTH, heads=4, key_heads=2, size=8)
    (table, keeps), blocks = mods.captured(2, 4, LENGTH), coin(8, (2, 1, 6, 6), 0.8)
    options = dict(
        local_window_size=(20, 3),
        query_offset=-2,
        segment_ids=documents(LENGTH),
        query_seq_lengths=int32(90, 41),
        key_value_seq_lengths=int32(37, 200),
        alibi_slopes=normal(6, (4,)) / 9,
        sinks=normal(7, (4,)),
        dropout_rate=0.2,
        dropout_key=DROPOUT_KEY,
    )
    block_mask = jaxflash.BlockMask.from_blocks(blocks, block_size=16)
    step = mods.with_gradients(
        partial(mods.attention, keeps=keeps, block_mask=block_mask, **options)
    )
    *placed, cotangent = mods.put(mesh, (*arrays, cotangents(arrays[0], arrays[2])[0]), [spec] * 4)
    compiled = jax.jit(step).lower(*placed, table, cotangent=cotangent).compile()
    assert {shapes[1][1] for _, shapes in kernel_shapes(compiled.as_text())} == {24 + 22 + 15 + 1}
    actual = jax.device_get(compiled(*placed, table, cotangent=cotangent))
    mask = blocks.repeat(16, 2).repeat(16, 3)
    assert actual.keys() == {"output", *TOKENS, "table"}
    assert_all_close(actual, mods.expected_of(*arrays, table, keeps, mask=mask, **options))


@pytest.mark.usual("explicit-long", "auto-bias")
@pytest.mark.parametrize(
    "options",
    [
        dict(local_window_size=(40, 9)),
        dict(local_window_size=3, query_offset=int32(50, -50)),
        dict(local_window_size=3, bias=normal(8, (LENGTH, LENGTH))),
    ],
    ids=["long", "traced offset", "bias"],
)
@each_kind
def test_other_calls_gather(kind, options):
    check(make_mesh(kind, x=4), BY_SEQUENCE, collective="all-gather", **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "collective"), [("auto", "collective-permute"), ("explicit", "all-gather")]
)
def test_axes_against_the_meshs_order(kind, collective):
    mesh = make_mesh(kind, x=2, y=4)
    check(mesh, P(None, ("y", "x")), collective=collective, local_window_size=5)


@pytest.mark.exhaustive
@each_kind
def test_forward_mode_over_gradients_under_vmap(kind, x64):
    def loss(x):
        attention = partial(jaxflash.dot_product_attention, local_window_size=5)
        return (jax.vmap(attention)(x, x, x) ** 2).sum()

    product = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,))[1])
    x, mesh = normal(1, (2, 1, LENGTH, 2, 8), F64), make_mesh(kind, x=4)
    expected = product(x)
    with jax.set_mesh(mesh):
        actual = product(jax.device_put(x, P(None, None, "x")))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kinds", "collective"),
    [(("explicit", "auto"), "collective-permute"), (("auto", "explicit"), "all-gather")],
    ids=["explicit sequence", "auto sequence"],
)
def test_mesh_with_both_kinds_of_axis(kinds, collective):
    mesh = make_mesh(kinds, x=4, y=2)
    check(mesh, P(None, "x", "y"), collective=collective, local_window_size=5)


@pytest.mark.exhaustive
@each_kind
def test_varlen_attention(kind):
    offsets, arrays = int32(0, 30, 31, 90), [x[0] for x in tokens(F32, 1, LENGTH, size=8)]

    def attention(*arrays):
        return jaxflash.varlen_attention(*arrays, offsets, offsets, local_window_size=5)

    step = jax.jit(training_step(attention))
    actual = step(*mods.put(make_mesh(kind, x=4), arrays, [P("x")] * 3))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5), actual, step(*arrays))


def one_process(address, index):
    """With two devices, so that halos and the ring's keys pass both within it and out of it."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    arrays = tokens(F32, queries=64, size=8)
    options = dict(local_window_size=(5, 3), dropout_rate=0.2, dropout_key=DROPOUT_KEY)
    plain = partial(jaxflash.dot_product_attention, **options)
    ring = partial(jaxflash.ring_attention, axis_name="x", **options)
    expected = jax.device_get(jax.jit(training_step(plain))(*arrays))
    for kind, is_ring in (("auto", False), ("explicit", False), ("auto", True)):
        mesh = make_mesh(kind, x=4)
        sharding = NamedSharding(mesh, BY_SEQUENCE)
        placed = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays]
        attention = with_shard_map(mesh, BY_SEQUENCE)(ring) if is_ring else plain
        compiled = jax.jit(training_step(attention)).lower(*placed).compile()
        assert set(collectives(compiled.as_text())) == {"collective-permute"}
        for ours, whole in zip(*map(jax.tree.leaves, (compiled(*placed), expected)), strict=True):
            for shard in ours.addressable_shards:
                np.testing.assert_allclose(shard.data, whole[shard.index], rtol=2e-5, atol=2e-5)


@pytest.mark.exhaustive
def test_a_halo_and_a_ring_across_two_processes():
    run_in_two_processes(__name__, "one_process")
