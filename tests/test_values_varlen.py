"""`varlen_attention`, against the reference with a segment and an offset for each sequence."""

import functools

import numpy as np
import pytest
from cases import (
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
from options import options_for

import jaxflash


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
        query_offset=np.append(key_bounds[1:] - query_bounds[1:], 0)[of_query],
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


@on_each_kernel
def test_padding_tail(backend, dtype):
    bounds = int32(0, 144, 432, 944)
    inputs = tokens(dtype, batch=1, queries=946, heads=1)
    check_packed(backend, inputs, bounds, bounds, is_causal=True)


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
