"""Padding that holds anything, and scores of any size."""

from operator import itemgetter

import numpy as np
import pytest

from tests.support.cases import (
    BF16,
    F16,
    F32,
    KERNELS,
    ON_GPU,
    assert_all_close,
    check,
    cotangents,
    expect,
    gradients_of,
    int32,
    normal,
    on,
    on_each_kernel,
    run,
    tokens,
)
from tests.support.options import options_for

pytestmark = pytest.mark.one_launch

on_each_range = on([*KERNELS, ("cpu", F16), ("sm90", F16), ("sm80", F16), ("cpu", BF16)])


@pytest.mark.usual("bias", "softcap", on="xla")
@on_each_kernel
@pytest.mark.parametrize(
    ("name", "filling"),
    [
        ("full", np.nan),
        ("causal", np.inf),
        ("segments_scattered", np.nan),
        ("bias", np.nan),
        ("everything", np.nan),
        ("softcap", 3e38),
    ],
)
def test_padding_is_inert(backend, dtype, name, filling):
    query, key, value = tokens(dtype, queries=170, keys=270, key_heads=1, size=32)
    options = options_for(name, query, key) | options_for("lengths", query, key)
    cotangent, lse_cotangent = cotangents(query, value)
    padded_queries = np.arange(170) >= options["query_seq_lengths"][:, None]
    padded_keys = np.arange(270) >= options["key_value_seq_lengths"][:, None]
    for array in (query, cotangent, lse_cotangent):
        array[padded_queries] = filling
    for array in (key, value):
        array[padded_keys] = filling
    if name == "bias":
        padded = padded_queries[:, None, :, None] | padded_keys[:, None, None, :]
        options["bias"][np.broadcast_to(padded, options["bias"].shape)] = filling
    wrt = gradients_of(options)
    options.update(cotangent=cotangent, lse_cotangent=lse_cotangent)
    check(backend, query, key, value, wrt=wrt, **options)
    if backend in ON_GPU:  # where other kernels then run
        check(backend, query, key, value, deterministic_backward=True, **options)


@on_each_kernel
def test_stale_cache(backend, dtype):
    query, key, value = tokens(dtype, batch=4, queries=1, keys=128)
    lengths = int32(32, 64, 96, 48)
    value[np.arange(128) >= lengths[:, None]] = np.nan
    check(backend, query, key, value, key_value_seq_lengths=lengths)


@on_each_kernel
def test_nan_shows_and_stays_in_its_head(backend, dtype):
    query, key, value = tokens(dtype)
    expected = expect(query, key, value)
    key[1, 140, 0, 5] = np.nan
    actual = run(backend, query, key, value)
    assert np.isnan(actual["output"][1, :, 0]).all()
    for others in (np.s_[0], np.s_[1, :, 1]):
        assert_all_close(
            {name: x[others] for name, x in actual.items()},
            {name: expected[name].map(itemgetter(others)) for name in actual},
        )


@on_each_range
@pytest.mark.parametrize("trend", ["peaked", "rising", "falling", "all_low", "all_high"])
def test_large_scores(backend, dtype, trend):
    """Beyond the range of `exp`, with a maximum that moves from tile to tile."""
    query, key, value = tokens(dtype, batch=1, queries=140, keys=600)
    if trend == "peaked":
        query *= dtype.type(64)
    else:
        ramp = np.linspace(-300, 300, 600)[:, None]
        levels = dict(rising=ramp, falling=-ramp, all_low=-2000, all_high=2000)
        query[..., 0], key[..., 0] = 8, levels[trend]
    check(backend, query, key, value, is_causal=True, query_offset=460, wide_softmax=True)


@pytest.mark.usual(
    "full-7-cpu-float16",
    "full-3-cpu-bfloat16",
    "softcap_wide-7-cpu-float32",
    "alibi_offsets-3-cpu-float16",
    "alibi_offsets-7-xla",
)
@on_each_range
@pytest.mark.parametrize("rise", [3, 7])
@pytest.mark.parametrize("name", ["full", "softcap_wide", "alibi_offsets"])
def test_scores_that_climb_above_the_first_ones_seen(backend, dtype, name, rise):
    """By less and by more than a softmax may ignore before it rescales."""
    query, key, value = tokens(dtype, queries=140, keys=896, size=128)
    levels = rise * np.repeat([0, 1, 1, 1, 2, 2, 0], 128)[:, None]
    query[..., 0], key[..., 0] = np.sqrt(128), levels
    options = options_for(name, query, key) | dict(is_causal=False)
    check(backend, query, key, value, wide_softmax=True, **options)


def leaping(dtype, queries, **sizes):
    """Logits leap by 30, 60 or 200 between runs of 128 keys, with the batch entry.

    Neighbouring rows leap up, leap down and stay level.
    """
    query, key, value = tokens(dtype, batch=3, queries=queries, keys=1024, heads=1, **sizes)
    levels = np.outer([30, 60, 200], np.repeat([0, 1, 2, 2, 0, -1, 3, -1], 128))
    query[..., 0] = query.shape[-1] ** 0.5 * np.resize([1, -1, 0], (queries, 1))
    key[..., 0] = levels[..., None]
    return query, key, value


@pytest.mark.usual("few", on="xla")
@on_each_range
@pytest.mark.parametrize("queries", [140, 3], ids=["many", "few"])
def test_scores_that_leap(backend, dtype, queries):
    check(backend, *leaping(dtype, queries), wide_softmax=True)


@pytest.mark.heavy
@pytest.mark.backends("sm90", "sm80")
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("name", ["causal", "alibi", "bias_keys", "dropout"])
def test_scores_that_leap_at_each_width(backend, dtype, sizes, name):
    """The causal rows end before, at and after each leap."""
    query, key, value = leaping(dtype, 400, size=sizes[0], value_size=sizes[1])
    options = options_for(name, query, key) | dict(query_offset=int32(100, 360, 624))
    if "bias" in options:
        options["bias"] = options["bias"][:1]
    check(backend, query, key, value, wide_softmax=True, **options)


@on_each_kernel
def test_no_bit_of_an_output_depends_on_other_queries_or_hidden_keys(backend, dtype):
    query, key, value = tokens(dtype, batch=1, queries=700)
    before = run(backend, query, key, value, wrt=("value",), is_causal=True)
    query[:, 1::2] *= dtype.type(32)
    for array in (key, value):
        array[:, 601:] *= dtype.type(32)
    after = run(backend, query, key, value, wrt=("value",), is_causal=True)
    for name in ("output", "lse"):
        np.testing.assert_array_equal(after[name][:, :601:2], before[name][:, :601:2])


@on([("sm90", BF16), ("sm80", BF16)])
@pytest.mark.parametrize("deviation", [1, 30, 1000, 3000])
def test_a_lone_key_has_all_the_weight(backend, dtype, deviation):
    """Whatever its score, and in the backward pass too, which starts from the lse."""
    query, key = (normal(seed, (16, 1, 4, 128), dtype, deviation) for seed in (1, 2))
    value, cotangent = (normal(seed, query.shape, dtype) for seed in (3, 4))
    actual = run(backend, query, key, value, wrt=("value",), cotangent=cotangent)
    np.testing.assert_array_equal(actual["output"], value)
    np.testing.assert_array_equal(actual["value"], cotangent)


@pytest.mark.usual("softcap", on="xla")
@on_each_range
@pytest.mark.parametrize("name", ["causal", "scale", "alibi", "softcap"])
def test_vast_scores(backend, dtype, name):
    """Small integers times a power of two have exact products, so the top ones often tie.

    The gradients must then share a row out as the forward pass did, though the lse cannot tell.
    """
    query, key, value = tokens(dtype, queries=140, keys=300)
    units = np.reshape([2.0**5, 2.0**6] if dtype == F16 else [2.0**20, 2.0**56], (2, 1, 1, 1))
    query, key = 2 * np.round(query.astype(F32)), np.round(key.astype(F32))
    query[..., 0] = key[..., 0] = 1  # An odd product is never zero, so it saturates the cap.
    query, key = ((units * x).astype(dtype) for x in (query, key))
    check(backend, query, key, value, wide_softmax=True, **options_for(name, query, key))


@on_each_range
def test_vast_score_picks_its_key(backend, dtype):
    query, key, value = tokens(dtype, batch=1, queries=64, keys=256, heads=1)
    large = 6e4 if dtype == F16 else 1.8e19  # whose square nearly fills float32
    query[0, :, 0], key[0, ::4, 0] = np.eye(64) * large, np.eye(64) * large
    actual = run(backend, query, key, value, wrt=("value",), scale=1.0)
    np.testing.assert_array_equal(actual["output"], value[:, ::4])
    np.testing.assert_allclose(actual["lse"], float(query.max()) ** 2, rtol=1e-6)
    np.testing.assert_array_equal(actual["value"][:, ::4], cotangents(query, value)[0])


@pytest.mark.usual("few", on="xla")
@on_each_range
@pytest.mark.parametrize("queries", [140, 3], ids=["many", "few"])
def test_large_sinks(backend, dtype, queries):
    """Past 88 their exponential overflows, also in a padded row. An infinite one takes all."""
    query, key, value = tokens(dtype, queries=queries, keys=530, heads=6, key_heads=2, size=32)
    options = options_for("lengths", query, key)
    options["sinks"] = np.array([89, np.inf, 0, 200, 1e9, np.finfo(F32).max], F32)
    options["lse_cotangent"] = cotangents(query, value)[1]
    actual = check(backend, query, key, value, wrt=gradients_of(options), **options)
    assert not actual["output"][:, :, [1, 3, 4, 5]].any()
