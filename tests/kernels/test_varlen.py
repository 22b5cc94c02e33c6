"""`varlen_attention`, against the reference with a segment and an offset for each sequence."""

import functools

import numpy as np
import pytest

import jaxflash
from tests.support.cases import (
    BF16,
    F16,
    TOKENS,
    assert_all_close,
    assert_rows_close,
    cotangents,
    expect,
    gradients_of,
    int32,
    on_each_kernel,
    on_native_kernels,
    prepare,
    sample_rows,
    tokens,
)
from tests.support.options import options_for


def run_packed(backend, inputs, query_bounds, key_bounds, cotangent, wrt=TOKENS, **options):
    """Takes and gives token arrays with a batch axis of one."""
    function = functools.partial(jaxflash.varlen_attention, implementation=backend)
    arguments = {name: array[0] for name, array in zip(TOKENS, inputs, strict=True)}
    arguments.update(options, cu_seqlens_q=query_bounds, cu_seqlens_k=key_bounds)
    actual = prepare(function, arguments, wrt, cotangent[0], None)()
    return {
        name: x[None] if name in ("output", "lse", *TOKENS) else x for name, x in actual.items()
    }


def as_dense(inputs, query_bounds, key_bounds):
    of_query, of_key = (
        np.searchsorted(bounds[1:], np.arange(array.shape[1]), "right")[None]
        for bounds, array in ((query_bounds, inputs[0]), (key_bounds, inputs[1]))
    )
    return dict(
        segment_ids=(of_query, of_key),
        query_offset=np.pad(key_bounds[1:] - query_bounds[1:], (0, 1))[of_query],
        query_seq_lengths=query_bounds[-1:],
        key_value_seq_lengths=key_bounds[-1:],
    )


def check_packed(backend, inputs, query_bounds, key_bounds, **options):
    query, key, value = inputs
    cotangent = cotangents(query, value)[0]
    for array in (query, cotangent):
        array[:, query_bounds[-1] :] = np.nan
    for array in (key, value):
        array[:, key_bounds[-1] :] = np.nan
    bounds = (query_bounds, key_bounds)
    actual = run_packed(backend, inputs, *bounds, cotangent, gradients_of(options), **options)
    dense = as_dense(inputs, *bounds)
    assert_all_close(actual, expect(*inputs, cotangent=cotangent, **dense, **options))


@pytest.mark.usual("window_traced", on="xla")
@on_each_kernel
@pytest.mark.parametrize(
    "name",
    [
        *("full", "causal", "window", "window_traced", "scale_traced"),
        *("softcap", "alibi", "sinks", "dropout"),
    ],
)
def test_sequences_align_bottom_right(backend, dtype, name):
    inputs = tokens(dtype, batch=1, queries=330, keys=420, key_heads=1, size=32)
    bounds = int32(0, 1, 140, 140, 200, 203, 321), int32(0, 150, 190, 222, 222, 225, 411)
    check_packed(backend, inputs, *bounds, **options_for(name, *inputs[:2]))


# Queries and keys: whole prompts, their last parts, single queries, and sequences that lack a side.
MIX = (
    (200, 200),
    (1, 300),
    (0, 40),
    (1, 129),
    (130, 257),
    (3, 0),
    (1, 1),
    (0, 0),
    (4, 190),
    (20, 9),
)


def check_mix(
    backend, dtype, name, mix=MIX, heads=4, key_heads=1, size=32, value_size=None, **more
):
    bounds = [int32(0, *np.cumsum(side)) for side in zip(*mix, strict=True)]
    sizes = dict(heads=heads, key_heads=key_heads, size=size, value_size=value_size)
    inputs = tokens(dtype, batch=1, queries=bounds[0][-1] + 5, keys=bounds[1][-1] + 70, **sizes)
    options = {}
    for part in name.split():
        options |= options_for(part, *inputs[:2])
    check_packed(backend, inputs, *bounds, **options, **more)


@pytest.mark.usual("causal", on="xla")
@on_each_kernel
@pytest.mark.parametrize("name", ["full", "causal", "window alibi sinks scale_traced softcap"])
def test_prompts_among_single_queries(backend, dtype, name):
    check_mix(backend, dtype, name)


@pytest.mark.backends("sm90", "sm80")
@pytest.mark.parametrize(
    "name",
    [
        *("window", "window_traced", "window_open_right", "window_of_one", "scale_negative"),
        *("alibi", "sinks", "sinks_extreme", "softcap_wide", "dropout"),
    ],
)
def test_options_of_prompts_among_single_queries(backend, name):
    check_mix(backend, BF16, name, key_heads=2)


@pytest.mark.backends("sm90", "sm80")
@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "size", "value_size", "is_deterministic"),
    [
        pytest.param(BF16, 2, 1, 64, 64, False, marks=pytest.mark.sanitize),
        (F16, 2, 2, 64, 64, True),
        (BF16, 7, 1, 20, 33, False),
        (F16, 4, 2, 96, 96, False),
        (BF16, 8, 2, 128, 128, True),
        (BF16, 2, 1, 192, 128, False),
        (F16, 2, 1, 256, 256, False),
    ],
    ids=str,
)
def test_shapes_of_prompts_among_single_queries(
    backend, dtype, heads, key_heads, size, value_size, is_deterministic
):
    sizes = heads, key_heads, size, value_size
    check_mix(backend, dtype, "causal", MIX, *sizes, deterministic_backward=is_deterministic)


@pytest.mark.backends("sm90", "sm80")
@pytest.mark.parametrize(
    "mix",
    [
        pytest.param(((1, 700), (1, 64), (1, 333)), id="single_queries"),
        pytest.param(((300, 90), (150, 140)), id="more_queries_than_keys"),
        pytest.param(((140, 400),), id="one_sequence"),
        pytest.param(((0, 0), (0, 400), (17, 0)), id="no_pair"),
        pytest.param(((1, 9), (7, 20), (0, 3)) * 9, id="short"),
        pytest.param(((1, 70), (2, 66)) * 70, id="many", marks=pytest.mark.heavy),
    ],
)
@pytest.mark.parametrize("name", ["full", "sinks"])
def test_other_mixes(backend, mix, name):
    check_mix(backend, BF16, name, mix, heads=2)


@on_each_kernel
@pytest.mark.parametrize("filling", [0, -1])
def test_padded_offsets(backend, dtype, filling):
    inputs = tokens(dtype, batch=1, queries=150, keys=600, key_heads=1, size=32)
    cotangent, bounds = cotangents(inputs[0], inputs[2])[0], (int32(0, 1, 141), int32(0, 310, 560))
    padded = [np.pad(side, (0, 2), constant_values=filling) for side in bounds]
    actual = run_packed(backend, inputs, *padded, cotangent, is_causal=True)
    assert_all_close(actual, expect(*inputs, is_causal=True, **as_dense(inputs, *bounds)))


@on_each_kernel
def test_padding_tail(backend, dtype):
    bounds = int32(0, 144, 432, 944)
    inputs = tokens(dtype, batch=1, queries=946, heads=1)
    check_packed(backend, inputs, bounds, bounds, is_causal=True)


@pytest.mark.usual("no_sequence", on="xla")
@on_each_kernel
@pytest.mark.parametrize("bounds", [(0,), (0, 0, 0)], ids=["no_sequence", "empty_sequences"])
def test_nothing_but_padding(backend, dtype, bounds):
    check_packed(backend, tokens(dtype, batch=1, queries=9), int32(*bounds), int32(*bounds))


@on_native_kernels
def test_keys_of_sequences_with_no_query(backend, dtype):
    inputs = tokens(dtype, batch=1, queries=2048, keys=8192, heads=4, key_heads=1, size=256)
    bounds = int32(0, 0, 1208, 2048, 2048), int32(0, 2538, 4280, 5120, 8192)
    rows, cotangent = sample_rows(inputs[0], inputs[2], 16)
    actual = run_packed(backend, inputs, *bounds, cotangent, is_causal=True)
    assert_rows_close(actual, rows, *inputs, cotangent, is_causal=True, **as_dense(inputs, *bounds))
    for name in ("key", "value"):
        assert not np.delete(actual[name], slice(2538, 5120), axis=1).any(), name


@pytest.mark.heavy
@on_native_kernels
def test_eighty_thousand_sequences(backend, dtype):
    few = tokens(dtype, batch=5, queries=16, heads=1, size=8)
    *inputs, cotangent = (
        np.tile(array, (16_000, 1, 1, 1)).reshape(1, -1, 1, 8)
        for array in (*few, cotangents(few[0], few[2])[0])
    )
    bounds = np.arange(80_001, dtype=np.int32) * 16
    actual = run_packed(backend, inputs, bounds, bounds, cotangent, is_causal=True)
    expected = expect(*few, is_causal=True)
    for extreme in (np.min, np.max):
        copies = {name: x.reshape(-1, *expected[name].exact.shape) for name, x in actual.items()}
        assert_all_close({name: extreme(x, axis=0) for name, x in copies.items()}, expected)
