"""Each option against the reference, with every gradient that it has."""

import numpy as np
import pytest

from tests.support.cases import (
    BF16,
    F32,
    TOKENS,
    check,
    check_rows,
    cotangents,
    gradients_of,
    int32,
    normal,
    on_each_dtype,
    on_each_kernel,
    on_native_kernels,
    run,
    runs,
    tokens,
)
from tests.support.options import OPTIONS, each_of, options_for


def problem(name, dtype):
    query, key, value = tokens(dtype, queries=170, keys=270, heads=4, key_heads=2, size=32)
    return (query, key, value), options_for(name, query, key)


@pytest.mark.usual(
    "extreme_offsets",
    "window_vast",
    "window_traced_extreme",
    "lengths_clamped",
    "segments_returning",
    "mask_blocks",
    "scale_traced_zero",
    "bias_infinite",
    "bias_masks_past_softcap",
    "sinks_of_empty_rows",
    on="xla",
)
@on_each_kernel
@each_of(OPTIONS)
def test_option(backend, dtype, name):
    inputs, options = problem(name, dtype)
    check(backend, *inputs, wrt=gradients_of(options), **options)


@pytest.mark.usual("cpu-float16", "cpu-float64", "xla-bfloat16")
@on_each_dtype
def test_all_options_and_the_residual_gradient(backend, dtype):
    inputs, options = problem("everything", dtype)
    lse_cotangent = cotangents(inputs[0], inputs[2])[1]
    check(backend, *inputs, wrt=gradients_of(options), lse_cotangent=lse_cotangent, **options)


@on_each_kernel
def test_residual_gradient_alone(backend, dtype):
    inputs, options = problem("causal_negative_offset", dtype)
    cotangent, lse_cotangent = cotangents(inputs[0], inputs[2])
    check(
        backend, *inputs, cotangent=np.zeros_like(cotangent), lse_cotangent=lse_cotangent, **options
    )


@on_native_kernels
@pytest.mark.parametrize(
    "wrt",
    ["query", "key", "value", "query value", "bias", "scale", "sinks", "alibi_slopes", "key bias"],
)
def test_some_gradients(backend, dtype, wrt):
    inputs, options = problem("everything", dtype)
    check(backend, *inputs, wrt=wrt.split(), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_other_implementations_on_the_gpu(implementation, dtype):
    inputs, options = problem("all_intervals", dtype)
    check(implementation, *inputs, **options)


@on_each_kernel
def test_window_of_the_future(backend, dtype):
    inputs = tokens(dtype, batch=1, queries=2048, keys=2080, size=32)
    check_rows(backend, *inputs, count=200, local_window_size=(0, 31))


@on_each_kernel
def test_the_offset_places_a_lone_query(backend, dtype):
    query, key, value = tokens(dtype, queries=1, keys=300)
    at_zero = run(backend, query, key, value, wrt=(), is_causal=True, query_offset=0)["output"]
    np.testing.assert_allclose(at_zero.astype(F32), value[:, :1].astype(F32), rtol=1e-6)
    check(backend, query, key, value, is_causal=True, query_offset=299)


@on_each_kernel
def test_documents_do_not_see_each_other(backend, dtype):
    query, key, value = tokens(dtype, batch=1, queries=300)
    options = dict(segment_ids=runs((131, 169)), is_causal=True, deterministic_backward=True)
    before = check(backend, query, key, value, **options)
    key[:, :131], value[:, :131] = key[:, 131:262], value[:, 131:262]
    after = run(backend, query, key, value, **options)
    for name, result in before.items():
        np.testing.assert_array_equal(after[name][:, 131:], result[:, 131:], err_msg=name)


@pytest.mark.backends("sm90")
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("start", [3, 131])
def test_tiles_counted_from_the_last_key_stay_in_their_sequence(backend, size, start):
    """With a document from key 3 they would start before key 0, in the previous entry's padding."""
    query, key, value = tokens(BF16, batch=2, queries=200, keys=420, heads=1, size=size)
    key[0, 390:] = value[0, 390:] = np.nan
    ids = np.tile(runs((start, 420 - start)), (2, 1))
    options = dict(segment_ids=(ids[:, -200:], ids), key_value_seq_lengths=int32(390, 333))
    check(backend, query, key, value, deterministic_backward=True, **options)


@pytest.mark.parametrize("keys", [129, 130])
def test_a_bias_gradient_whose_rows_are_odd_or_even(backend, keys):
    inputs = tokens(BF16, queries=128, keys=keys, heads=2)
    check(backend, *inputs, wrt=(*TOKENS, "bias"), bias=normal(6, (1, 2, 128, keys), BF16))


def test_float32_bias_on_bfloat16_tokens(backend):
    inputs = tokens(BF16, batch=8, queries=128, heads=4, size=32)
    check(backend, *inputs, wrt=(*TOKENS, "bias"), bias=normal(6, (1, 4, 128, 128), F32))


@pytest.mark.heavy
@on_native_kernels
@pytest.mark.parametrize(
    "name", ["full", "causal", "window_past", "segments", "segments_returning", "mask_triangle"]
)
def test_long_sequences(backend, dtype, name):
    """More tiles in a row than a warp has lanes."""
    query, key, value = tokens(dtype, queries=5700, keys=5900, heads=1, size=16)
    check_rows(backend, query, key, value, count=64, **options_for(name, query, key))


@on_native_kernels
def test_alibi_far_from_the_origin(backend, dtype):
    """The distance must be taken before it is rounded: the positions are large, and it is not."""
    inputs = tokens(dtype, queries=3, keys=40_000, heads=1, size=16)
    options = dict(alibi_slopes=np.array([0.7], F32), query_offset=int32(39_997, 33_333))
    check(backend, *inputs, is_causal=True, **options)
