"""The CPU's own routes for batch invariance, latent caches and the largest logits."""

import numpy as np
import pytest

import jaxflash
from tests.support.cases import BF16, F32, F64, FP8, check, int32, normal, run, runs, tokens


def invariant(query, key, value, **options):
    return run("cpu", query, key, value, wrt=(), batch_invariant=True, **options)


def assert_same_bits(actual, expected, actual_rows=slice(None), expected_rows=slice(None)):
    for name in expected:
        assert actual[name][:, actual_rows].tobytes() == expected[name][:, expected_rows].tobytes()


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_pieces_of_keys_join_alike_in_one_task_and_in_many(instruction_set, dtype):
    """The window ends in the third piece, and begins in the first or, later, in the second."""
    query, key, value = tokens(dtype, batch=1, queries=2150, heads=3, key_heads=1, size=19)
    options = dict(is_causal=True, local_window_size=(1100, 0))
    whole = invariant(query, key, value, **options)
    for rows in (slice(2149, 2150), slice(2040, 2056), slice(2101, 2140)):
        few = invariant(query[:, rows], key, value, query_offset=int32(rows.start), **options)
        assert_same_bits(few, whole, expected_rows=rows)

    packed = (np.concatenate([x[:, :37], x], axis=1) for x in (query, key, value))
    found = invariant(*packed, segment_ids=runs((37, 2150)), **options)
    assert_same_bits(found, whole, slice(37, None))


def test_too_many_pieces_stay_in_one_task():
    query, key, value = tokens(F32, batch=1, queries=16, keys=66000, heads=8, key_heads=1, size=2)
    many, one = invariant(query, key, value), invariant(query[:, :1], key, value)
    assert_same_bits(one, many, expected_rows=slice(1))


def test_segments_that_interleave_keep_their_own_rows():
    query, key, value = tokens(F32, queries=150, size=8)
    ids = np.random.default_rng(0).integers(-2, 4, (2, 150), np.int32)
    found = invariant(query, key, value, segment_ids=ids)
    for name, usual in check("cpu", query, key, value, wrt=(), segment_ids=ids).items():
        np.testing.assert_allclose(found[name], usual, atol=1e-5)


def test_a_hidden_key_does_not_change_the_sign_of_an_underflow():
    """Both tiles add -0 to the first query's output, and the last key would add +0."""
    query = np.ones((1, 2, 1, 1), F32)
    key = np.array([-200] * 64 + [0, -60, 0], F32).reshape(1, -1, 1, 1)
    value = np.array([-1] * 64 + [0, -1e-30, 1], F32).reshape(1, -1, 1, 1)
    options = dict(is_causal=True, query_offset=65)
    both, first = (invariant(query[:, :count], key, value, **options) for count in (2, 1))
    assert_same_bits(first, both, expected_rows=slice(1))


def test_far_distances_round_alike_in_both_passes():
    """The passes' tiles begin at different keys, and an ulp of these logits is 64."""
    query, key, value = tokens(F32, batch=1, queries=300, heads=1, size=4)
    options = dict(alibi_slopes=np.ones(1, F32), query_offset=2**29, segment_ids=runs((37, 263)))
    cotangent = np.ones_like(query)
    found = run("cpu", query, key, value, cotangent=cotangent, batch_invariant=True, **options)
    np.testing.assert_allclose(found["value"].sum(1), 300, rtol=1e-5)


@pytest.mark.parametrize(("cache_dtype", "queries"), [(BF16, 1), (FP8, 11)], ids=str)
def test_a_latent_tile_serves_as_values(instruction_set, cache_dtype, queries):
    """The values end inside a vector, whose other lanes hold the rest of the key."""
    query, cache = normal(1, (1, queries, 2, 45), BF16), normal(2, (9, 16, 1, 45), cache_dtype)
    pages = np.arange(9, dtype=np.int32)[None], int32(140)
    latent = jaxflash.paged_attention(query, cache, None, *pages, value_size=21)
    np.testing.assert_array_equal(
        latent, jaxflash.paged_attention(query, cache, cache[..., :21], *pages)
    )


@pytest.mark.parametrize("queries", [1, 70])
def test_a_large_head_sums_in_the_same_runs_in_both_passes(instruction_set, queries):
    query, key, value = tokens(F32, batch=1, queries=queries, keys=90, size=576, value_size=500)
    found = run("cpu", query * 1e10, key * 1e10, value)
    assert found["value"].any() and not found["query"].any() and not found["key"].any()


def test_a_large_head_is_as_accurate_as_plain_attention():
    sizes = dict(batch=1, queries=140, key_heads=1, size=576, value_size=512)
    check("cpu", *tokens(F32, **sizes), is_causal=True)


def test_largest_logits_pass_through_the_merge_of_pieces():
    key = np.zeros((4, 3200, 1, 1), F32)
    key[range(4), (0, 1500, 3199, 0), 0, 0] = 3, 4, 5, 6
    _, largest = jaxflash.dot_product_attention(
        np.ones((4, 1, 1, 1), F32),
        key,
        np.ones_like(key),
        mask=np.arange(4).reshape(4, 1, 1, 1) < 3,
        sinks=np.full(1, 9, F32),
        return_max_logits=True,
    )
    np.testing.assert_array_equal(np.ravel(largest), [3, 4, 5, -np.inf])
