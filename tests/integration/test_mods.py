"""`mask_mod` and `score_mod` give the reference's results, with every option and in every call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support import mods, paging
from tests.support.cases import (
    BF16,
    F32,
    F64,
    FP8,
    TOKENS,
    assert_all_close,
    coin,
    cotangents,
    expect,
    int32,
    normal,
    run,
    runs,
    tokens,
)
from tests.support.mods import attention, captured, expected_of, functions, grid, with_gradients

pytestmark = pytest.mark.numerics
each_route = pytest.mark.parametrize("implementation", [None, "xla"])

OPTIONS = {
    "positions": dict(
        is_causal=True,
        local_window_size=(90, 0),
        query_offset=int32(20, -3),
        softcap=2.0,
        alibi_slopes=normal(8, 4, deviation=0.1),
        sinks=normal(9, 4),
    ),
    "arrays": dict(
        mods.ARRAY_OPTIONS,
        deterministic_backward=True,
    ),
    "an offset alone": dict(query_offset=int32(4, 9)),
}


@pytest.mark.usual("positions", on="xla")
@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((name, None) for name in OPTIONS), ("positions", "xla"), ("arrays", "xla")],
)
def test_with_other_options(name, implementation):
    arrays = *tokens(F32, 2, 140, 160, 4, 2, 8), *captured(2, 4, 160)
    attend = functools.partial(attention, implementation=implementation, **OPTIONS[name])
    assert_all_close(
        jax.jit(with_gradients(attend))(*arrays), expected_of(*arrays, **OPTIONS[name])
    )


@pytest.mark.parametrize("dtype", [BF16, F64], ids=str)
def test_other_dtypes(dtype):
    table, keeps = captured(2, 2, 200)
    arrays = *tokens(dtype, 2, 40, 200, size=8), table.astype(dtype), keeps
    with jax.enable_x64(dtype == F64):
        assert_all_close(jax.jit(with_gradients(attention))(*arrays), expected_of(*arrays))


def test_fp8():
    arrays = *tokens(FP8, 2, 20, size=16), *captured(2, 2, 20)
    descale = (0.5, 1.5, 2.0)
    expected = expected_of(*arrays, descale=descale, cotangent=np.zeros((2, 20, 2, 16)))
    assert_all_close({"output": attention(*arrays, descale=descale)}, expected)


def test_a_function_of_the_score_has_its_slope():
    def capped(score, b, h, q_idx, kv_idx):
        return 2 * jnp.tanh(score / 2)

    arrays = tokens(F32, queries=40, size=8)
    assert_all_close(run(None, *arrays, score_mod=capped), expect(*arrays, softcap=2.0))


@each_route
def test_nan_at_a_hidden_pair_reaches_nothing(implementation):
    """The root of a negative distance is NaN, and so are its slopes by the score and the table."""
    arrays, table = tokens(F32, queries=40, size=8), normal(6, 2)
    bias = np.where(coin(8, (40, 40), 0.8), 0, -np.inf).astype(F32)

    def attend(query, key, value, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            root = jnp.sqrt((q_idx - kv_idx).astype(F32))
            return score * jnp.cos(0 * root) + table[h] * root

        return jaxflash.dot_product_attention(
            *(query, key, value, bias),
            mask_mod=lambda b, h, q_idx, kv_idx: kv_idx <= q_idx,
            score_mod=score_mod,
            implementation=implementation,
        )

    _, h, i, j = grid(2, 2, 40, 40)
    root = np.sqrt(np.maximum(i - j, 0))
    expected = expect(*arrays, bias=bias + (table[h] * root).astype(F32), is_causal=True)
    expected["table"] = mods.summed_into(table, h, expected["bias"].map(lambda x: x * root))
    assert_all_close(jax.jit(with_gradients(attend))(*arrays, table), expected)


@each_route
def test_nan_in_a_branch_that_is_not_taken_reaches_nothing(implementation):
    """Through `varlen_attention`, which traces the function once more. A scan reads the table."""
    arrays, table = tokens(F32, 1, 20, size=8), normal(6, 2)

    def attend(query, key, value, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            def behind():
                root = jnp.sqrt((q_idx - kv_idx).astype(F32))
                start = score * jnp.cos(0 * root)
                return jax.lax.scan(lambda x, weight: (x + weight * root, None), start, table)[0]

            return jax.lax.cond(q_idx > kv_idx, behind, lambda: score)

        options = dict(score_mod=score_mod, implementation=implementation)
        packed = query[0], key[0], value[0], int32(0, 20), int32(0, 20)
        return jaxflash.varlen_attention(*packed, **options)[None]

    _, h, i, j = grid(1, 2, 20, 20)
    root = np.sqrt(np.maximum(i - j, 0))
    expected = expect(*arrays, bias=(table.sum() * root).astype(F32))
    of_sum = mods.summed_into(table, 0 * h, expected["bias"].map(lambda x: x * root))
    expected["table"] = of_sum.map(lambda x: x[[0, 0]])
    assert_all_close(jax.jit(with_gradients(attend))(*arrays, table), expected)


def test_a_bounded_function_leaves_hidden_what_a_bias_hides():
    arrays, mask = tokens(F32, queries=20, size=8), coin(8, (20, 20))
    bias = np.where(mask, 0, -np.inf).astype(F32)
    actual = run(None, *arrays, bias=bias, score_mod=lambda score, *_: jnp.tanh(score))
    assert_all_close(actual, expect(*arrays, mask=mask, softcap=1.0))


@pytest.mark.usual("gather", on="xla")
@each_route
@pytest.mark.parametrize("form", ["index", "gather"])
def test_an_index_out_of_range_is_clamped(form, implementation):
    arrays, table = tokens(F32, queries=20, size=8), normal(6, 5)

    def attend(query, key, value, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            index = q_idx - kv_idx
            return score + (table[index] if form == "index" else table[index[None]][0])

        options = dict(score_mod=score_mod, implementation=implementation)
        return jaxflash.dot_product_attention(query, key, value, **options)

    _, _, i, j = grid(2, 2, 20, 20)
    places = np.where(i < j, i - j + 5, i - j).clip(0, 4)
    expected = expect(*arrays, bias=table[places])
    expected["table"] = mods.summed_into(table, places, expected["bias"])
    assert_all_close(jax.jit(with_gradients(attend))(*arrays, table), expected)


def test_work_on_whole_arrays_runs_outside_and_has_its_gradient():
    arrays, table, ends = tokens(F32, queries=20, size=8), normal(6, 20), coin(7, 20, 0.2)

    def attend(query, key, value, table, ends):
        def mask_mod(b, h, q_idx, kv_idx):
            documents = jnp.cumsum(ends.astype(np.int32))
            return documents[q_idx] == documents[kv_idx]

        def score_mod(score, b, h, q_idx, kv_idx):
            return score + (2 * table[::-1])[kv_idx]

        options = dict(mask_mod=mask_mod, score_mod=score_mod)
        return jaxflash.dot_product_attention(query, key, value, **options)

    j = grid(2, 2, 20, 20)[3]
    ids = np.tile(np.cumsum(ends), (2, 1))
    expected = expect(*arrays, bias=2 * table[19 - j], segment_ids=ids)
    expected["table"] = mods.summed_into(table, 19 - j, expected["bias"].map(lambda x: 2 * x))
    assert_all_close(jax.jit(with_gradients(attend))(*arrays, table, ends), expected)


def test_plain_jax_takes_any_function():
    arrays, words = tokens(F32, queries=20, size=8), normal(6, (20, 3))
    seed = jax.random.key(0)
    noise = np.array([jax.random.normal(jax.random.fold_in(seed, j)) for j in range(20)])

    def score_mod(score, b, h, q_idx, kv_idx):
        rows = jnp.asarray(words)
        steps = jax.lax.fori_loop(0, kv_idx % 3, lambda _, total: total + 1, 0).astype(F32)
        bias = jax.lax.cond(q_idx > kv_idx, lambda: rows[q_idx] @ rows[kv_idx], lambda: steps)
        return score + bias + jax.random.normal(jax.random.fold_in(seed, kv_idx))

    _, _, i, j = grid(2, 2, 20, 20)
    bias = (np.where(i > j, (words @ words.T)[i, j], j % 3) + noise).astype(F32)
    assert_all_close(run("xla", *arrays, score_mod=score_mod), expect(*arrays, bias=bias))


def test_constant_functions():
    arrays = tokens(F32, queries=20, size=8)
    uniform = run(None, *arrays, mask_mod=lambda *_: True, score_mod=lambda *_: 0)
    assert_all_close(uniform, expect(*arrays, scale=0.0))
    assert_all_close(run(None, *arrays, mask_mod=lambda *_: False), expect(*arrays, mask=False))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_pairs(queries, keys):
    arrays = *tokens(F32, 2, queries, keys, size=8), *captured(2, 2, 5)
    assert_all_close(with_gradients(attention)(*arrays), expected_of(*arrays))


def test_a_function_keeps_nan_within_its_document():
    query, key, value = tokens(F32, 1, 20, size=8)
    options = dict(segment_ids=runs((12, 8)))
    expected = expected_of(query, key, value, *captured(1, 2, 20), **options)
    key[0, 12:] = value[0, 12:] = np.nan
    step = jax.jit(with_gradients(functools.partial(attention, **options)))
    actual = step(query, key, value, *captured(1, 2, 20))
    first = {name: actual[name][:, :12] for name in ("output", *TOKENS)}
    assert_all_close(first, {name: expected[name].map(lambda x: x[:, :12]) for name in first})
    assert np.isnan(actual["output"][0, 12:]).any()


@pytest.mark.parametrize(
    ("is_causal", "implementation"), [(False, None), (True, None), (True, "xla")]
)
def test_varlen_counts_within_each_sequence(is_causal, implementation):
    """One sequence is empty, one has more queries than keys, and both sides end with padding."""
    of_query, of_key = int32(0, 3, 3, 20, 140), int32(0, 30, 35, 45, 170)
    query, key, value = tokens(F32, 1, 150, 175, 4, 2, 8)
    table, keeps = captured(4, 4, 125)

    def attend(query, key, value, table, *offsets):
        options = dict(is_causal=is_causal, implementation=implementation)
        packed = query[0], key[0], value[0]
        return jaxflash.varlen_attention(*packed, *offsets, **functions(table, keeps), **options)[
            None
        ]

    ids = [
        np.searchsorted(x, np.arange(n), "right") - 1 for x, n in ((of_query, 150), (of_key, 175))
    ]
    ids = [np.where(x < 4, x, -1) for x in ids]
    _, h, i, j = grid(1, 4, 150, 175)
    b = np.maximum(ids[0][i], 0)
    indices = b, h, i - of_query[b + 1] + np.diff(of_key)[b], (j - of_key[b]).clip(0, 124)
    mask = mods.is_visible(keeps, *indices) & ((indices[3] <= indices[2]) | (not is_causal))
    options = dict(segment_ids=(ids[0][None], ids[1][None]), mask=mask)
    expected = expect(query, key, value, bias=table[mods.place(*indices)], **options)
    expected["table"] = mods.summed_into(table, mods.place(*indices), expected["bias"])
    actual = jax.jit(with_gradients(attend))(query, key, value, table, of_query, of_key)
    assert_all_close(actual, expected)


@pytest.mark.usual("ragged", on="xla")
@each_route
@pytest.mark.parametrize("queries", [2, (1, 40, 3)], ids=["dense", "ragged"])
def test_paged_counts_within_each_context(queries, implementation):
    call, arrays = paging.problem(F32, (300, 70, 5), queries, size=8), captured(3, 4, 300)
    output = paging.run(implementation, call, **functions(*arrays))["output"]
    mods.assert_paged_close(output, call, *arrays)


@pytest.mark.parametrize("queries", [2, (1, 4)], ids=["dense", "ragged"])
def test_paged_with_a_mapped_table(queries):
    call, (_, keeps) = paging.problem(F32, (30, 9), queries, size=8), captured(2, 4, 30)
    tables = normal(8, (2, 2, 4, 2 * mods.REACH + 1))
    attend = jax.vmap(lambda table: jaxflash.paged_attention(**call, **functions(table, keeps)))
    for output, table in zip(np.asarray(jax.jit(attend)(tables)), tables, strict=True):
        mods.assert_paged_close(output, call, table, keeps)


def test_flax_with_more_batch_axes():
    arrays = *tokens(F32, 2, 20, size=8), *captured(2, 2, 20)

    def attend(query, key, value, table, keeps):
        stacked = (jnp.stack([0 * array, array]) for array in (query, key, value))
        return jaxflash.flax_attention(*stacked, **functions(table, keeps))[1]

    assert_all_close(jax.jit(with_gradients(attend))(*arrays), expected_of(*arrays))


def test_the_log_sum_exp_and_its_gradient():
    query, key, value = tokens(F32, 2, 20, size=8)
    arrays, of_lse = captured(2, 2, 20), cotangents(query, value)[1]
    actual = run(None, query, key, value, lse_cotangent=of_lse, **functions(*arrays))
    assert_all_close(actual, expected_of(query, key, value, *arrays, lse_cotangent=of_lse))
