"""Sizes of every axis, against the reference."""

import functools

import numpy as np
import pytest

import jaxflash
from tests.support.cases import (
    BF16,
    F16,
    F32,
    F64,
    ON_GPU,
    TOKENS,
    assert_all_close,
    check,
    check_rows,
    cotangents,
    expect,
    gradients_of,
    int32,
    normal,
    on,
    on_each_dtype,
    on_each_kernel,
    on_native_kernels,
    prepare,
    tokens,
)

EDGES = (16, 32, 48, 64, 80, 96, 128, 176, 192, 256)


@pytest.mark.usual("full-xla-float64", "causal-xla-float16", on="xla")
@on_each_dtype
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_ragged_tiles(backend, dtype, is_causal):
    check(backend, *tokens(dtype, batch=1, queries=192, heads=8, size=16), is_causal=is_causal)


@pytest.mark.exhaustive(on="xla")
@pytest.mark.heavy
@on_each_kernel
def test_long_ragged_tiles(backend, dtype):
    heads = 24 if backend in ON_GPU else 2  # A GPU should have more items than blocks.
    inputs = tokens(dtype, batch=1, queries=4092, heads=heads, size=32)
    check_rows(backend, *inputs, count=16, is_causal=True)


@on_native_kernels
@pytest.mark.parametrize("length", [1, 2, *(edge + step for edge in EDGES for step in (-1, 1))])
def test_lengths_around_tile_edges(backend, dtype, length):
    check(backend, *tokens(dtype, queries=length), is_causal=length // 16 % 2 == 0)


@on_each_kernel
def test_run_time_lengths_around_tile_edges(backend, dtype):
    lengths = int32(0, 1, *(edge + step for edge in EDGES for step in (-1, 0, 1)))
    inputs = tokens(dtype, batch=len(lengths), queries=260, heads=1, size=16)
    check(backend, *inputs, query_seq_lengths=lengths, key_value_seq_lengths=np.roll(lengths, 7))


@pytest.mark.usual("600-77", on="xla")
@on_each_kernel
@pytest.mark.parametrize(("queries", "keys"), [(1, 1100), (1100, 1), (600, 77)])
def test_unequal_lengths(backend, dtype, queries, keys):
    check(backend, *tokens(dtype, queries=queries, keys=keys))


@on_each_kernel
@pytest.mark.parametrize("axis", ["batch", "queries", "keys"])
def test_empty_axis(backend, dtype, axis):
    inputs = tokens(dtype, **{"queries": 5, "keys": 7, axis: 0})
    options = dict(sinks=normal(6, 2), bias=normal(7, (2, 1, 1), dtype), is_causal=True)
    check(backend, *inputs, wrt=gradients_of(options), **options)


@pytest.mark.usual("28-4", on="xla")
@on_each_kernel
@pytest.mark.parametrize(("heads", "key_heads"), [(3, 1), (28, 4)])
def test_grouped_heads(backend, dtype, heads, key_heads):
    inputs = tokens(dtype, queries=70, keys=140, heads=heads, key_heads=key_heads, size=32)
    check(backend, *inputs, is_causal=True, query_offset=70)


@on(
    [
        ("cpu", F32),
        ("cpu", BF16),
        *(("sm90", dtype) for dtype in (BF16, F16, F32)),
        *(("sm80", dtype) for dtype in (BF16, F16, F32, F64)),
    ]
)
@pytest.mark.parametrize(
    ("size", "value_size"),
    [
        *((size, size) for size in (1, 7, 40, 72, 100, 136, 255)),
        *[(64, 128), (128, 64), (160, 96), (192, 128), (192, 136), (8, 256), (256, 3)],
    ],
)
def test_head_sizes(backend, dtype, size, value_size):
    inputs = tokens(dtype, batch=1, queries=140, keys=200, size=size, value_size=value_size)
    check(backend, *inputs, is_causal=True, query_offset=60)


@pytest.mark.backends("cpu", "xla")
def test_head_sizes_beyond_the_gpu_limit(backend):
    check(backend, *tokens(F32, queries=70, size=300, value_size=515), is_causal=True)


@on_each_kernel
def test_no_batch_axis(backend, dtype):
    inputs = tokens(dtype, batch=1, queries=40, keys=50)
    options = dict(bias=normal(6, (2, 40, 50), dtype), key_value_seq_lengths=int32(33))
    function = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    arguments = {name: array[0] for name, array in zip(TOKENS, inputs, strict=True)} | options
    actual = prepare(function, arguments, TOKENS, cotangents(inputs[0], inputs[2])[0][0], None)()
    assert_all_close({name: x[None] for name, x in actual.items()}, expect(*inputs, **options))


@pytest.mark.heavy
@on_native_kernels
def test_more_sequences_than_a_grid_axis_holds(backend, dtype):
    inputs = tokens(dtype, batch=80_000, queries=2, heads=1, size=8)
    check(backend, *inputs, is_causal=True)


@pytest.mark.heavy
@on_native_kernels
def test_more_heads_than_a_grid_axis_holds(backend, dtype):
    check(backend, *tokens(dtype, batch=1, queries=2, heads=70_000, size=8))
