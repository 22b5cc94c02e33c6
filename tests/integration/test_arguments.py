"""Arguments that cannot be refused, or that do not fit 32 bits, still give the right results."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support import paging
from tests.support.cases import (
    BF16,
    F32,
    FP8,
    TOKENS,
    assert_all_close,
    coin,
    cotangents,
    expect,
    int32,
    normal,
    on_each_kernel,
    prepare,
    run,
    tokens,
)
from tests.support.programs import collectives, lowered_text, make_mesh, native_calls
from tests.support.rings import whole, with_leading_axis, with_shard_map

SMALL = tokens(F32, queries=32, size=8)


def assert_identical(actual, expected):
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), actual, expected)


def assert_all_nan(results):
    assert [name for name, x in results.items() if not np.isnan(np.asarray(x, F32)).all()] == []


def traced(*sides):
    return tuple(None if side is None else np.array(side) for side in sides)


@pytest.mark.usual("right", on="xla")
@pytest.mark.numerics
@on_each_kernel
@pytest.mark.parametrize(
    "window, options",
    [
        (traced(-1, 0), {}),
        (traced(140, -3), dict(is_causal=True, sinks=np.float32([0, np.inf]))),
        (traced(-(2**31), None), dict(scale=np.array(0.2, F32), bias=normal(6, (150, 150)))),
        (traced(None, -0.5), {}),
        (traced(np.nan, 4.0), {}),
    ],
    ids=["left", "right", "lowest", "fraction", "nan"],
)
def test_negative_traced_window_gives_nan(backend, dtype, window, options):
    wrt = (*TOKENS, *options.keys() - {"is_causal"})
    assert_all_nan(run(backend, *tokens(dtype), wrt=wrt, local_window_size=window, **options))


@pytest.mark.numerics
@on_each_kernel
def test_negative_traced_window_gives_nan_in_decoding(backend, dtype):
    window = dict(local_window_size=traced(-1, 0))
    inputs = tokens(dtype, queries=1, keys=3000)
    assert_all_nan(run(backend, *inputs, wrt=(), query_offset=2999, **window))
    for queries in (1, (40, 3)):
        assert_all_nan(paging.run(backend, paging.problem(dtype, (70, 3000), queries), **window))


@pytest.mark.numerics
def test_negative_traced_window_gives_nan_in_fp8(backend):
    call = partial(jaxflash.dot_product_attention, implementation=backend, return_residual=True)
    output, lse = jax.jit(call)(*tokens(FP8), local_window_size=-1)
    assert_all_nan(dict(output=output, lse=lse))


def run_varlen(backend, inputs, query_bounds, key_bounds, **options):
    function = partial(jaxflash.varlen_attention, implementation=backend)
    arguments = {name: array[0] for name, array in zip(TOKENS, inputs, strict=True)}
    arguments.update(options, cu_seqlens_q=query_bounds, cu_seqlens_k=key_bounds)
    return prepare(function, arguments, TOKENS, cotangents(inputs[0], inputs[2])[0][0], None)()


@pytest.mark.numerics
@on_each_kernel
def test_negative_traced_window_gives_nan_in_varlen(backend, dtype):
    bounds = int32(0, 70, 150), int32(0, 30, 150)
    assert_all_nan(run_varlen(backend, tokens(dtype), *bounds, local_window_size=traced(-1, 0)))


def test_negative_traced_window_spoils_only_its_own_mapped_call():
    def attention(left):
        return jaxflash.flax_attention(*SMALL, local_window_size=(left, 0))

    outputs = jax.vmap(attention)(int32(3, -1))
    assert_identical(outputs[0], attention(3))
    assert np.isnan(outputs[1]).all()


def test_checking_a_traced_window_takes_no_pass_over_the_tokens():
    def text(is_traced):
        def loss(query, left):
            window = (left if is_traced else 3, 0)
            return jaxflash.dot_product_attention(query, query, query, local_window_size=window)

        return lowered_text(loss, jax.ShapeDtypeStruct((2, 999, 4, 64), BF16), 3)

    assert "sinks" not in native_calls(text(False))[0].operands
    assert text(True).count("x999x") == text(False).count("x999x")


# Documents 0 to 3, then padding, which an unsigned dtype lacks. Any cast to int32 merges some.
WIDE_IDS = {
    "uint32": np.uint32([2**31, 2**32 - 1, 2**31 - 1, 0]),
    "int64": np.int64([2**32, 2**63 - 1, 0, 2**33, -(2**32)]),
    "uint64": np.uint64([2**64 - 1, 2**63, 0, 2**32 - 1]),
}
each_wide_dtype = pytest.mark.parametrize("kind", WIDE_IDS)


def wide_ids(kind):
    """The same documents as int32 and as wide ids. Some of them come back later."""
    table = WIDE_IDS[kind]
    small = np.repeat(np.random.default_rng(1).integers(len(table), size=(2, 16)), 2, 1)
    return np.where(small == 4, -1, small).astype(np.int32), table[small]


@each_wide_dtype
@pytest.mark.parametrize("form", ["numpy", "list", "numpy with x64", "jax with x64"])
def test_wide_segment_ids_stay_distinct(kind, form):
    small, wide = wide_ids(kind)
    expected = jaxflash.dot_product_attention(*SMALL, segment_ids=small)
    with jax.enable_x64("x64" in form):
        given = {"list": list(map(list, wide)), "jax with x64": jnp.asarray(wide)}.get(form, wide)
        actual = jaxflash.dot_product_attention(*SMALL, segment_ids=given)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.numerics
@on_each_kernel
def test_wide_segment_ids_when_traced(backend, dtype):
    small, wide = wide_ids("uint32")
    inputs = tokens(dtype, queries=32)
    assert_all_close(run(backend, *inputs, segment_ids=wide), expect(*inputs, segment_ids=small))


@pytest.mark.parametrize(
    "of_queries, of_keys",
    [
        (np.int64([2**32 + 5, 5, -1, 2**31]), jnp.uint32(np.uint32([2**31, 5, 2**32 - 1]))),
        (np.uint64([2**64 - 1, 7, 2**40, 2**63]), np.int64([-1, 2**40, -(2**63)])),
        (np.int8([-1, 3, 0, 127]), np.uint32([2**32 - 1, 3, 2**31])),
    ],
)
def test_the_two_sides_ids_may_differ_in_dtype(of_queries, of_keys):
    query, key, value = (x[0] for x in tokens(F32, queries=4, keys=3, size=8))
    mask = np.array([[a == b and a >= 0 for b in of_keys.tolist()] for a in of_queries.tolist()])
    actual = jaxflash.dot_product_attention(query, key, value, segment_ids=(of_queries, of_keys))
    expected = jaxflash.dot_product_attention(query, key, value, mask=mask)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.covering
@pytest.mark.parametrize("axis_types", ["auto", "explicit"])
@pytest.mark.parametrize("specs", [(P("x"), P("x")), (P("x", "y"), P()), (P(), P("x", "y"))])
def test_wide_segment_ids_on_a_mesh(axis_types, specs):
    small, wide = wide_ids("uint32")
    expected = jaxflash.dot_product_attention(*SMALL, segment_ids=small)
    with jax.set_mesh(make_mesh(axis_types, x=2, y=2)):
        inputs, ids = jax.device_put(SMALL, P("x")), jax.device_put((wide, wide), specs)
        call = jax.jit(jaxflash.dot_product_attention).lower(*inputs, segment_ids=ids).compile()
        np.testing.assert_allclose(call(*inputs, segment_ids=ids), expected, rtol=0, atol=1e-6)
    if specs[0] == specs[1]:
        assert collectives(call.as_text()) == []


def test_wide_segment_ids_with_symbolic_sizes():
    small, wide = wide_ids("uint32")
    function = jax.jit(lambda x, ids: jaxflash.dot_product_attention(x, x, x, segment_ids=ids))
    types = jax.export.symbolic_args_specs((SMALL[0], wide), ("b, t, _, _", "b, t"))
    actual = jax.export.export(function)(*types).call(SMALL[0], wide)
    np.testing.assert_allclose(actual, function(SMALL[0], small), rtol=0, atol=1e-6)


@pytest.mark.numerics
@pytest.mark.usual("uint32", "uint64")
@pytest.mark.parametrize(
    "kind, wrap, zigzag",
    [("uint32", "shard_map", False), ("int64", "shard_map", True), ("uint64", "vmap", False)],
)
def test_the_rings_devices_agree_on_wide_segment_ids(kind, wrap, zigzag):
    small, wide = wide_ids(kind)
    wrap = with_shard_map() if wrap == "shard_map" else with_leading_axis(jax.vmap, 4)
    arguments = dict(zip(TOKENS, SMALL, strict=True), segment_ids=wide)
    with jax.enable_x64(wide.itemsize == 8):
        cotangent = cotangents(SMALL[0], SMALL[2])[0]
        actual = prepare(whole(wrap, zigzag=zigzag), arguments, TOKENS, cotangent, None)()
    assert_all_close(actual, expect(*SMALL, segment_ids=small))


@pytest.mark.numerics
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    "falling, rising",
    [
        ((0, 10, 24, 0, 0), (0, 10, 24, 24, 24)),
        ((0, 10, 24, -1, -1), (0, 10, 24, 24, 24)),
        ((0, 20, 7, 29, 3), (0, 20, 20, 29, 29)),
        ((0, 10, 24, *[0] * 200), (0, 10, *[24] * 201)),
    ],
    ids=["zeros", "minus ones", "in the middle", "many"],
)
def test_falling_offsets_count_as_the_largest_so_far(falling, rising, is_traced):
    form = np.array if is_traced else list
    actual = run_varlen("cpu", SMALL, form(falling), form(rising), is_causal=True)
    ids = np.searchsorted(rising[1:], np.arange(32), "right")
    ids = np.where(np.arange(32) < rising[-1], ids, -1)
    expected = expect(*SMALL, segment_ids=np.stack([ids, ids]), is_causal=True)
    assert_all_close(actual, {name: expected[name].map(lambda x: x[0]) for name in actual})
    assert_identical(run_varlen("cpu", SMALL, form(rising), form(falling), is_causal=True), actual)


@pytest.mark.parametrize("attention", [jaxflash.dot_product_attention, jaxflash.flax_attention])
def test_wide_numpy_mask_and_bias(attention):
    keeps = coin(6, (32, 32))
    expected = attention(*SMALL, mask=keeps)
    assert_identical(attention(*SMALL, mask=keeps * np.int64(2**32)), expected)
    for low in (-(2**32), -(2**63), np.finfo(np.float64).min):
        actual = attention(*SMALL, bias=np.where(keeps, 0, low))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_flax_keeps_a_mask_too_small_for_float32():
    keeps = coin(6, (32, 32))
    expected = jaxflash.flax_attention(*SMALL, mask=keeps)
    assert_identical(jaxflash.flax_attention(*SMALL, mask=keeps * 1e-300), expected)


@pytest.mark.parametrize("has_x64", [False, True])
def test_a_finite_bias_beyond_float32_hides_no_row(has_x64):
    query, key, value = SMALL
    bias = np.full((32, 32), np.finfo(np.float64).min)
    bias[1], bias[2, 1:] = -np.inf, -np.inf
    expected = np.broadcast_to(value.mean(1, keepdims=True), value.shape).copy()
    expected[:, 1], expected[:, 2] = 0, value[:, 0]
    with jax.enable_x64(has_x64):
        actual = jaxflash.dot_product_attention(query, key, value, bias)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_gradient_of_a_bias_that_is_narrowed(x64):
    bias = np.where(coin(6, (32, 32)), normal(7, (32, 32)), -np.inf)
    narrow, wide = (run("cpu", *SMALL, wrt=("bias",), bias=bias.astype(t)) for t in (F32, float))
    assert_identical(wide["bias"], narrow["bias"].astype(float))


@pytest.mark.parametrize("name", ["sinks", "alibi_slopes", "scale"])
def test_wide_numpy_integers_as_real_numbers(name):
    wide = np.int64([2**32, 2**33]).reshape((2, 1, 1, 1) if name == "scale" else 2)
    call = partial(jaxflash.dot_product_attention, *SMALL, return_residual=True)
    assert_identical(call(**{name: wide}), call(**{name: wide.astype(F32)}))


def test_wide_integers_in_a_list_saturate():
    call = partial(jaxflash.dot_product_attention, *SMALL)
    wide = [np.int64(2**32 + 1), 2**32 + 2]
    assert_identical(call(key_value_seq_lengths=wide), call(key_value_seq_lengths=int32(32, 32)))


def test_zigzag_refuses_to_cut_wide_numpy_ids():
    exchange = jax.vmap(
        lambda _: jaxflash.to_zigzag(np.int64([[2**32, 0]]), axis_name="ring"), axis_name="ring"
    )
    with pytest.raises(ValueError, match="x has int64 values that do not fit 32 bits"):
        exchange(np.zeros(2))
