"""Attention on float8_e4m3fn tokens, and `quantize_fp8`.

The reference takes the stored values as exact. Hopper's kernels also round the probabilities to
e4m3, so there plain attention does too.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support import reference
from tests.support.cases import (
    BF16,
    F16,
    F32,
    FP8,
    assert_all_close,
    dropout_keeps,
    int32,
    normal,
    on_each_device,
    prepare,
    run,
    runs,
    tokens,
    without_flags,
)
from tests.support.options import INTERVALS, options_for


def quantized(**sizes):
    """Stored tokens, and their `descale`, which differs for each side, entry and head."""
    query, key, value = ((40 * x).astype(FP8) for x in tokens(F32, **sizes))
    shape = (3, len(key), key.shape[2])
    return (
        query,
        key,
        value,
        tuple(np.random.default_rng(6).uniform(0.015, 0.04, shape).astype(F32)),
    )


def expect(backend, query, key, value, *, dropout_key=None, **options):
    if dropout_key is not None:
        shape = (len(query), query.shape[2], query.shape[1], key.shape[1])
        options["dropout_keeps"] = dropout_keeps(dropout_key, options["dropout_rate"], shape)
    options = without_flags(options)
    weight_dtype = FP8 if backend == "sm90" else None
    return reference.attention(query, key, value, weight_dtype=weight_dtype, **options)


def check(backend, query, key, value, descale, **options):
    actual = run(backend, query, key, value, wrt=(), cotangent=0, descale=descale, **options)
    assert_all_close(actual, expect(backend, query, key, value, descale=descale, **options))
    return actual


def options_in_bfloat16(name, query, key):
    return options_for(name, query.astype(BF16), key)


@pytest.mark.usual("64-causal", on="xla")
@pytest.mark.emulate
@pytest.mark.sanitize
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_each_width(backend, size, is_causal):
    inputs = quantized(queries=203, keys=365, key_heads=1, size=size)
    check(backend, *inputs, is_causal=is_causal, query_offset=162)


def test_max_logits(backend):
    inputs = quantized(queries=140, keys=200, key_heads=1)
    assert "max_logits" in check(
        backend, *inputs, is_causal=True, query_offset=-9, return_max_logits=True
    )


@pytest.mark.backends("cpu", "sm90")
def test_batch_invariance_widens_the_tokens(backend):
    *stored, _ = quantized(batch=1, queries=140, heads=4, key_heads=2, size=128)
    options = dict(wrt=(), cotangent=0, is_causal=True, scale=1e-4, batch_invariant=True)
    narrow, wide = (run(backend, *(x.astype(t) for x in stored), **options) for t in (FP8, BF16))
    np.testing.assert_array_equal(narrow["output"], wide["output"])


@pytest.mark.backends("cpu", "sm90", "sm80")
@pytest.mark.parametrize(
    "sizes", [(8, 8), (20, 33), (96, 96), (192, 128), (64, 256), (576, 512)], ids=str
)
def test_other_widths(backend, sizes):
    inputs = quantized(batch=1, queries=140, keys=200, size=sizes[0], value_size=sizes[1])
    check(backend, *inputs, is_causal=True)


@pytest.mark.usual("decode-7-1", on="xla")
@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (8, 2), (7, 1)])
@pytest.mark.parametrize(("queries", "keys"), [(130, 129), (2, 600)], ids=["prefill", "decode"])
def test_groups(backend, heads, key_heads, queries, keys):
    check(backend, *quantized(queries=queries, keys=keys, heads=heads, key_heads=key_heads))


@pytest.mark.backends("sm90")
@pytest.mark.parametrize("name", INTERVALS)
def test_interval(backend, name):
    query, key, value, descale = quantized(queries=290, keys=400, key_heads=1, size=128)
    check(backend, query, key, value, descale, **options_in_bfloat16(name, query, key))


@pytest.mark.usual("all_intervals", "scale_per_entry", on="xla")
@pytest.mark.parametrize(
    "name",
    [
        *("all_intervals", "everything", "scale", "scale_negative", "scale_per_entry", "softcap"),
        *("bias_shared", "alibi", "sinks_of_empty_rows"),
    ],
)
def test_option(backend, name):
    query, key, value, descale = quantized(queries=150, keys=200, heads=4, key_heads=2)
    check(backend, query, key, value, descale, **options_in_bfloat16(name, query, key))


@pytest.mark.usual("64", on="xla")
@pytest.mark.emulate
@pytest.mark.sanitize
@pytest.mark.parametrize("size", [64, 128, 256])
def test_padding_is_inert(backend, size):
    query_lengths, key_lengths = int32(200, 0, 129, 64, 1), int32(127, 270, 0, 257, 17)
    query, key, value, descale = quantized(batch=5, queries=200, keys=270, heads=1, size=size)
    query[np.arange(200) >= query_lengths[:, None]] = np.nan
    for array in (key, value):
        array[np.arange(270) >= key_lengths[:, None]] = np.nan
    lengths = dict(query_seq_lengths=query_lengths, key_value_seq_lengths=key_lengths)
    check(backend, query, key, value, descale, **lengths)


@pytest.mark.usual("zero_and_negative", on="xla")
@pytest.mark.parametrize(
    "descale",
    [
        None,
        (0.02, 0.03, 2),
        (np.array([0.02, 0.03], F32), np.array([[0.02], [0.04]], F32), np.array(0.5, BF16)),
        (np.array([0, -0.02], F32), 0.03, np.array([-1, 0], F32)),
    ],
    ids=["none", "scalars", "broadcast", "zero_and_negative"],
)
def test_forms_of_descale(backend, descale):
    inputs = quantized(heads=4, key_heads=2)[:3]
    check(backend, *inputs, descale, is_causal=True, scale=None if descale else 1e-4)


@pytest.mark.parametrize("spread", [3, 12])
def test_wide_logits(backend, spread):
    query, key, value, descale = quantized(queries=130, keys=700, heads=1, size=128)
    descale = (spread * descale[0], *descale[1:])
    actual = run(backend, query, key, value, wrt=(), cotangent=0, descale=descale)
    wide = backend != "sm90"  # whose FP8 dot products have 13 bits
    assert_all_close(actual, expect(backend, query, key, value, descale=descale, wide_softmax=wide))


def test_scores_that_keep_rising(backend):
    """Each tile of keys dwarfs the last, which a probability of 8 bits has no room to absorb."""
    query, key, value, descale = quantized(batch=1, queries=130, keys=700, heads=1)
    query[..., 0], key[0, :, 0, 0] = 448, np.linspace(-448, 448, 700)
    check(backend, query, key, value, descale)


def test_packed_sequences(backend):
    query, key, value, descale = quantized(batch=1, queries=300, heads=4, key_heads=2)
    function = functools.partial(jaxflash.varlen_attention, implementation=backend)
    starts = int32(0, 140, 141, 300)
    arguments = dict(query=query[0], key=key[0], value=value[0], is_causal=True)
    arguments.update(cu_seqlens_q=starts, cu_seqlens_k=starts, descale=[x[0] for x in descale])
    actual = prepare(function, arguments, (), None, None)()
    options = dict(descale=descale, is_causal=True, segment_ids=runs(np.diff(starts)))
    expected = expect(backend, query, key, value, **options)
    assert_all_close({name: x[None] for name, x in actual.items()}, expected)


def test_packed_sequences_with_more_keys_than_queries(backend):
    query, key, value, descale = quantized(batch=1, queries=150, keys=600, heads=4, key_heads=2)
    function = functools.partial(jaxflash.varlen_attention, implementation=backend)
    bounds = int32(0, 1, 141, 150), int32(0, 300, 470, 600)
    arguments = dict(query=query[0], key=key[0], value=value[0], is_causal=True)
    arguments.update(
        cu_seqlens_q=bounds[0], cu_seqlens_k=bounds[1], descale=[x[0] for x in descale]
    )
    actual = prepare(function, arguments, (), None, None)()
    ids = tuple(runs(np.diff(side)) for side in bounds)
    options = dict(segment_ids=ids, query_offset=(bounds[1] - bounds[0])[1:][ids[0]])
    expected = expect(backend, query, key, value, descale=descale, is_causal=True, **options)
    assert_all_close({name: x[None] for name, x in actual.items()}, expected)


@pytest.mark.heavy
@pytest.mark.backends("sm90")
@pytest.mark.parametrize("size", [64, 128, 256])
def test_each_block_takes_several_items(backend, size):
    inputs = quantized(batch=4, queries=300, keys=333, heads=24, key_heads=4, size=size)
    first = check(backend, *inputs, is_causal=True)
    again = run(backend, *inputs[:3], wrt=(), cotangent=0, descale=inputs[3], is_causal=True)
    assert again["output"].tobytes() == first["output"].tobytes()


@pytest.mark.usual("offset")
@pytest.mark.heavy
@pytest.mark.hardware
@pytest.mark.backends("cpu", "sm90", "sm80")
@pytest.mark.parametrize("mean", [0, 80], ids=["centred", "offset"])
def test_131072_keys(backend, mean):
    """Values with a mean make the sum grow, until a short accumulator drops what is added."""
    query, key, value, descale = quantized(batch=1, queries=256, keys=2**17, heads=1, size=128)
    value = (value.astype(F32) + mean).astype(FP8)
    actual = run(backend, query, key, value, wrt=(), cotangent=0, descale=descale)
    expected = expect(backend, query[:, ::17], key, value, descale=descale)
    assert_all_close({name: x[:, ::17] for name, x in actual.items()}, expected)


@on_each_device
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("heads", [None, 2, 1])
def test_quantize(where, dtype, heads):
    x = (normal(1, (2, 9, 4, 8)) * np.geomspace(0.01, 900, 8).reshape(2, 1, 4, 1)).astype(dtype)
    stored, descale = jax.device_get(jaxflash.quantize_fp8(x, heads=heads))
    assert (stored.dtype, descale.dtype) == (FP8, F32)
    grouped = x.astype(np.float64).reshape(2, 9, heads or 4, -1)
    np.testing.assert_allclose(descale, np.abs(grouped).max((1, 3)) / 448, rtol=1e-6)
    exact = (grouped / descale[:, None, :, None]).reshape(x.shape)
    # Half a unit in the last place, and what rounding through float16 may add to that.
    np.testing.assert_allclose(stored.astype(F32), exact, rtol=2**-4, atol=2**-10 + 2**-20)


@on_each_device
def test_quantize_extremes(where):
    heads = [[0, 0, 0], [np.inf, -np.inf, 7], [np.nan, -7, 0], [3e38, -3e38, 1], [2e-38, 0, 0]]
    stored, descale = jax.device_get(jaxflash.quantize_fp8(np.array([heads], F32)))
    expected = [[0, 0, 0], [448, -448, 448], [np.nan, -448, 0], [448, -448, 0], [1.75, 0, 0]]
    np.testing.assert_array_equal(stored[0].astype(F32), expected)
    np.testing.assert_allclose(descale, [1, 2**-6, 2**-6, 3e38 / 448, 2.0**-126], rtol=1e-6)


def test_quantize_no_tokens():
    stored, descale = jaxflash.quantize_fp8(jnp.zeros((2, 0, 3, 8)))
    assert stored.shape == (2, 0, 3, 8)
    np.testing.assert_array_equal(descale, np.ones((2, 3)))


def test_quantized_attention_approximates_the_original(backend):
    original = tokens(F32, heads=4, key_heads=2)
    stored, descale = zip(*(jaxflash.quantize_fp8(x, heads=2) for x in original), strict=True)
    output = check(backend, *jax.device_get((*stored, descale)))["output"].astype(F32)
    exact = reference.attention(*original)["output"].exact
    # The query, the key, the value and the probabilities each lose up to one part in 16.
    assert np.linalg.norm(output - exact) < np.linalg.norm(exact) / 16
