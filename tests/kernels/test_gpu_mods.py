"""Functions in each family of GPU kernels. Every kernel here is compiled as its test runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash import patterns
from tests.support import mods, paging
from tests.support.cases import (
    BF16,
    F16,
    F32,
    F64,
    FP8,
    TOKENS,
    assert_all_close,
    assert_rows_close,
    coin,
    expect,
    int32,
    normal,
    on,
    run,
    runs,
    sample_rows,
    tokens,
)
from tests.support.mods import attention, captured, expected_of, functions, grid, with_gradients

KERNELS = [("sm90", BF16), ("sm80", BF16), ("sm80", F32)]
on_each_family = on(KERNELS)


def check(backend, *arrays, **options):
    step = jax.jit(with_gradients(functools.partial(attention, implementation=backend, **options)))
    assert_all_close(step(*arrays), expected_of(*arrays, **options))


@pytest.mark.emulate
@pytest.mark.sanitize
@on_each_family
def test_both_functions(backend, dtype):
    arrays = *tokens(dtype, 2, 140, 210, 4, 2), *captured(2, 4, 210)
    check(backend, *arrays, query_offset=int32(70, -3))


@pytest.mark.parametrize(
    ("backend", "dtype", "size"),
    [("sm90", F16, 128), ("sm90", BF16, 256), ("sm80", F16, 96), ("sm80", F64, 10)],
    ids=str,
)
def test_other_types_and_widths(backend, dtype, size):
    table, keeps = captured(1, 2, 210)
    with jax.enable_x64(dtype == F64):
        check(
            backend,
            *tokens(dtype, 1, 210, size=size),
            table.astype(F64 if dtype == F64 else F32),
            keeps,
        )


@on_each_family
def test_with_every_other_option(backend, dtype):
    options = dict(
        mods.ARRAY_OPTIONS,
        local_window_size=(90, 20),
        softcap=2.0,
        alibi_slopes=normal(8, 4, deviation=0.1),
        sinks=normal(9, 4),
    )
    check(backend, *tokens(dtype, 2, 140, 160, 4, 2), *captured(2, 4, 160), **options)


@on_each_family
def test_a_long_function_under_a_cap_with_a_bias(backend, dtype):
    """The bias's gradient passes through the function, and the tokens' through the cap too."""
    arrays, bias = tokens(dtype, 1, 140), normal(8, (140, 140))

    def score_mod(score, b, h, q_idx, kv_idx):
        one = sum(jnp.exp(0 * score * n) for n in range(4)) / 4
        return one * score / 2

    options = dict(score_mod=score_mod, softcap=4.0, bias=bias, deterministic_backward=True)
    actual = run(backend, *arrays, wrt=(*TOKENS, "bias"), local_window_size=(5, 140), **options)
    expected = expect(*arrays, scale=1 / 16, softcap=2.0, bias=bias / 2, local_window_size=(5, 140))
    assert_all_close(actual, expected | {"bias": expected["bias"].map(lambda x: x / 2)})


DISTANCES = {
    "absolute": lambda score, i, j: score - 0.02 * jnp.abs(i - j).astype(F32),
    "behind": lambda score, i, j: 0.02 * (j - i).astype(F32) + score,
    "ahead": lambda score, i, j: 0.02 * (i - j).astype(F32) - score,
}


@pytest.mark.parametrize(
    ("backend", "name", "offset"),
    [
        pytest.param("sm90", "absolute", 0, marks=pytest.mark.sanitize),
        ("sm90", "behind", 2**23 - 200),
        ("sm90", "ahead", 37),
        ("sm80", "absolute", 37),
        ("sm80", "ahead", -37),
    ],
)
def test_a_distance_that_is_added_to_the_score(backend, name, offset):
    """These take shortcuts. Where the offset is large, so is every logit."""
    arrays, function = tokens(BF16, 1, 200, 300), DISTANCES[name]
    _, _, i, j = grid(1, 2, 200, 300)
    bias = np.asarray(function(np.float32(0), jnp.int32(i + offset), jnp.int32(j)))
    options = dict(score_mod=lambda score, b, h, i, j: function(score, i, j), query_offset=offset)
    scale = (-1 if name == "ahead" else 1) / 8
    assert_all_close(run(backend, *arrays, **options), expect(*arrays, bias=bias, scale=scale))


@pytest.mark.backends("sm90", "sm80")
@pytest.mark.parametrize(
    "options", [{}, dict(local_window_size=(333, 90), query_offset=5)], ids=["alone", "window"]
)
def test_powers_of_two_in_aligned_tiles(backend, options):
    arrays = tokens(BF16, 1, 700, size=128)

    def near(b, h, i, j):
        return (abs(i // 128 - j // 128) <= 1) & (abs(i % 128 - j % 128) <= 6)

    _, _, i, j = grid(1, 2, 700, 700)
    mask = near(0, 0, i + options.get("query_offset", 0), j)
    actual = run(backend, *arrays, mask_mod=near, **options)
    assert_all_close(actual, expect(*arrays, mask=mask, **options))


@pytest.mark.backends("sm90", "sm80")
def test_buckets_that_most_tiles_share(backend):
    """A tile far from the diagonal has one bucket. Nearer ones run the long function."""
    arrays, table = tokens(BF16, 1, 400), normal(6, (51, 2))

    def bucket(i, j):
        return sum((abs(i - j) > edge).astype(np.int32) for edge in range(50))

    def attend(query, key, value, table):
        def score_mod(score, b, h, i, j):
            return score + table[bucket(i, j), h]

        return jaxflash.dot_product_attention(
            query, key, value, score_mod=score_mod, implementation=backend
        )

    _, h, i, j = grid(1, 2, 400, 400)
    buckets = bucket(i, j)
    expected = expect(*arrays, bias=table[buckets, h])
    expected["table"] = mods.summed_into(table, (buckets, h), expected["bias"])
    assert_all_close(jax.jit(with_gradients(attend))(*arrays, table), expected)


@on_each_family
def test_a_tables_gradient_alone_and_nan_at_hidden_pairs(backend, dtype):
    """The root is NaN ahead of the diagonal, and in the rows past the last query."""
    arrays, table = tokens(dtype, 1, 140), normal(6, 2, deviation=0.1)

    def attend(query, key, value, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            root = jnp.sqrt(jnp.where(q_idx < 140, q_idx - kv_idx, -1).astype(F32))
            return score + table[h] * root

        options = dict(score_mod=score_mod, is_causal=True, implementation=backend)
        return jaxflash.dot_product_attention(query, key, value, **options)

    _, h, i, j = grid(1, 2, 140, 140)
    root = np.sqrt(np.maximum(i - j, 0))
    expected = expect(*arrays, bias=(table[h] * root).astype(F32), is_causal=True)
    expected["table"] = mods.summed_into(table, h, expected["bias"].map(lambda x: x * root))
    gradient = jax.jit(lambda *x: with_gradients(attend)(*x)["table"])
    assert_all_close({"table": gradient(*arrays, table)}, expected)


@on_each_family
def test_nan_stays_within_its_document(backend, dtype):
    """So does the gradient of the table's rows, of which each document has its own."""
    query, key, value = tokens(dtype, 1, 140)
    ids, table = runs((75, 65)), normal(6, (2, 7))

    def attend(query, key, value, table):
        def score_mod(score, b, h, i, j):
            return score + table[i // 75, j % 7]

        options = dict(score_mod=score_mod, segment_ids=ids, implementation=backend)
        return jaxflash.dot_product_attention(query, key, value, **options)

    _, _, i, j = grid(1, 2, 140, 140)
    expected = expect(query, key, value, bias=table[i // 75, j % 7], segment_ids=ids)
    of_table = mods.summed_into(table, (i // 75, j % 7), expected["bias"])
    key[0, 75:] = value[0, 75:] = np.nan
    actual = jax.jit(with_gradients(attend))(query, key, value, table)
    first = {name: actual[name][:, :75] for name in ("output", *TOKENS)}
    assert_all_close(first, {name: expected[name].map(lambda x: x[:, :75]) for name in first})
    assert_all_close({"table": actual["table"][0]}, {"table": of_table.map(lambda x: x[0])})
    assert np.isnan(actual["output"][0, 75:]).all()


@pytest.mark.sanitize
@on_each_family
def test_empty_tiles_are_not_read(backend, dtype):
    """A hidden NaN in a tile that is read would give NaN, times its weight of zero."""
    arrays, blocks = tokens(dtype, 1, 300, 896, 4, 2), coin(7, (1, 4, 10, 28))
    blocks[..., :4] = blocks[..., 8:20] = blocks[:, :, 8:] = False
    expected = expect(*arrays, mask=np.kron(blocks, np.ones((32, 32), bool))[..., :300, :])
    for array in arrays[1:]:
        array[:, 384:512] = np.nan
    block_mask = jaxflash.BlockMask.from_blocks(blocks, block_size=32)
    actual = run(backend, *arrays, block_mask=block_mask)
    # A tile of keys that nobody sees may still give its own gradient that NaN.
    actual["key"] = np.delete(actual["key"], np.s_[384:512], 1)
    expected["key"] = expected["key"].map(lambda x: np.delete(x, np.s_[384:512], 1))
    assert_all_close(actual, expected)


MASKS = {
    "prefix": patterns.prefix_lm(150),
    "first keys and window": patterns.first_keys_and_window(4, 100),
    "neighbourhood": patterns.neighborhood((20, 30), 7),
    "strided": lambda b, h, q_idx, kv_idx: (q_idx - kv_idx) % 200 == 0,
}


@pytest.mark.backends("sm90")
@pytest.mark.parametrize("name", MASKS)
def test_masks_in_the_plain_kernels(backend, name):
    arrays = tokens(BF16, 1, 600, heads=1, size=128)
    mask = np.asarray(MASKS[name](*map(jnp.asarray, grid(1, 1, 600, 600))))
    assert_all_close(run(backend, *arrays, mask_mod=MASKS[name]), expect(*arrays, mask=mask))


@pytest.mark.heavy
@pytest.mark.backends("sm90")
def test_blocks_grow_with_a_long_sequence(backend):
    """At this length the table has blocks of 128."""
    arrays = tokens(BF16, 1, 2**18, heads=1)
    rows, cotangent = sample_rows(arrays[0], arrays[2], 48)
    actual = run(
        backend, *arrays, cotangent=cotangent, mask_mod=lambda b, h, i, j: abs(i - j) <= 300
    )
    assert_rows_close(actual, rows, *arrays, cotangent, local_window_size=300)


@pytest.mark.parametrize(("backend", "size"), [("sm80", 64), ("sm80", 320), ("sm90", 320)])
def test_few_queries_whose_heads_see_different_runs(backend, size):
    def sees(b, h, q_idx, kv_idx):
        return (kv_idx < 100 * h) | (q_idx - kv_idx < 700) & (kv_idx != 2000)

    inputs = tokens(BF16, batch=1, queries=3, keys=2500, heads=6, key_heads=1, size=size)
    actual = run(backend, *inputs, wrt=(), query_offset=2497, mask_mod=sees)
    assert_all_close(actual, expect(*inputs, mask=sees(*np.ogrid[:1, :6, 2497:2500, :2500])))


@pytest.mark.backends("sm80")
@pytest.mark.parametrize("group", [6, 20])
def test_few_queries_whose_tiles_begin_and_end_within_a_query(backend, group):
    def sees(b, h, q_idx, kv_idx):
        return kv_idx % 8 == q_idx

    inputs = tokens(BF16, batch=1, queries=7, keys=600, heads=group, key_heads=1)
    actual = run(backend, *inputs, wrt=(), mask_mod=sees)
    assert_all_close(actual, expect(*inputs, mask=sees(*np.ogrid[:1, :1, :7, :600])))


@pytest.mark.backends("sm80")
def test_few_queries_on_many_keys(backend):
    table, keeps = captured(2, 4, 2100)
    keeps[0, 900:1800] = keeps[1] = False
    arrays = *tokens(BF16, 2, 3, 2100, 4, 2), table, keeps
    expected = expected_of(*arrays, query_offset=2097)
    arrays[2][0, 900:1800] = np.nan
    output = jax.jit(functools.partial(attention, query_offset=2097, implementation=backend))(
        *arrays
    )
    assert_all_close({"output": output}, expected)


@pytest.mark.parametrize(
    ("backend", "dtype", "queries"),
    [("sm90", BF16, 70), ("sm80", BF16, 2), ("sm80", F32, 70)],
    ids=str,
)
def test_a_function_that_is_written_out_once(backend, dtype, queries):
    arrays, keeps = tokens(dtype, 1, queries, 600), coin(7, 600)

    def scrambled(x):
        for step in range(130):
            x = (x * 3 + step) ^ (x >> 2)
        return x & 3

    options = dict(
        mask_mod=lambda b, h, i, j: jnp.asarray(keeps)[j] | (i == j),
        score_mod=lambda score, b, h, i, j: score + scrambled(i + 2 * j).astype(F32),
        wrt=TOKENS if queries > 2 else (),
    )
    _, _, i, j = (x.astype(np.int32) for x in grid(1, 2, queries, 600))
    expected = expect(*arrays, bias=scrambled(i + 2 * j).astype(F32), mask=keeps | (i == j))
    assert_all_close(run(backend, *arrays, **options), expected)


@pytest.mark.backends("sm90")
def test_fp8_tokens(backend):
    arrays, descale = (*tokens(FP8, 2, 140), *captured(2, 2, 140)), (0.5, 1.5, 2.0)
    expected = expected_of(*arrays, descale=descale, cotangent=np.zeros((2, 140, 2, 64)))
    assert_all_close(
        {"output": attention(*arrays, descale=descale, implementation=backend)}, expected
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("backend", "dtype", "queries", "is_fp8"),
    [
        pytest.param("sm90", BF16, (1, 140, 0, 70), False, marks=pytest.mark.emulate),
        ("sm90", BF16, 70, False),
        ("sm80", BF16, (1, 140, 0, 70), True),
        ("sm80", F32, 2, False),
    ],
    ids=str,
)
def test_paged(backend, dtype, queries, is_fp8):
    call = paging.problem(dtype, (300, 200, 5, 70), queries, is_fp8=is_fp8)
    table, keeps = captured(4, 4, 300)
    keeps[:, 100:200] = False
    output = paging.run(backend, call, **functions(table, keeps))["output"]
    mods.assert_paged_close(output, call, table, keeps)


@pytest.mark.gpu
@pytest.mark.hardware
def test_in_a_graph_and_from_an_export():
    """Each call of the graph has arrays of its own."""
    arrays = tokens(BF16, 2, 140, 210, 4, 2)
    table, keeps = captured(2, 4, 210)
    attend = functools.partial(attention, query_offset=int32(70, -3))
    options = {"xla_gpu_graph_min_graph_size": 1}
    exported = jax.export.export(jax.jit(with_gradients(attend)))(*arrays, table, keeps)
    step = jax.jit(jax.export.deserialize(exported.serialize()).call, compiler_options=options)
    for own in ((table, keeps), (-table, ~keeps), (2 * table, keeps)):
        assert_all_close(step(*arrays, *own), expected_of(*arrays, *own, **attend.keywords))
