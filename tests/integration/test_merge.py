"""merge_attention: attention over two disjoint key sets."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxflash
from jaxflash import merge_attention
from tests.support.cases import (
    BF16,
    F16,
    F32,
    F64,
    ON_GPU,
    assert_all_close,
    cotangents,
    expect,
    normal,
    prepare,
    tokens,
)


def sides(dtype=F32, shape=(2, 6, 4, 5)):
    return [normal(seed, shape[: len(shape) - seed % 2], dtype) for seed in range(4)]


@pytest.mark.numerics
def test_two_halves_give_the_whole(backend):
    """Early queries see nothing of the second half, and the first three see nothing at all."""
    query, key, value = tokens(BF16 if backend in ON_GPU else F32, queries=40)

    def in_halves(query, key, value, return_residual):
        options = dict(is_causal=True, return_residual=return_residual, implementation=backend)
        a, b = (
            jaxflash.dot_product_attention(
                query, key[:, part], value[:, part], query_offset=-3 - part.start, **options
            )
            for part in (slice(0, 17), slice(17, 40))
        )
        return merge_attention(*a, *b)

    arguments = dict(query=query, key=key, value=value)
    cotangent, lse_cotangent = cotangents(query, value)
    actual = prepare(in_halves, arguments, tuple(arguments), cotangent, lse_cotangent)()
    expected = expect(**arguments, is_causal=True, query_offset=-3, lse_cotangent=lse_cotangent)
    assert_all_close(actual, expected)


def test_log_sum_exps_far_from_zero_and_from_each_other():
    out_a, out_b = np.full((3, 1), 2, F32), np.full((3, 1), 4, F32)
    lse_a, lse_b = np.array([3e38, -3e38, 3e38], F32), np.array([3e38, -3e38, -3e38], F32)
    output, lse = merge_attention(out_a, lse_a, out_b, lse_b)
    np.testing.assert_array_equal(output[:, 0], [3, 3, 2])
    np.testing.assert_array_equal(lse, lse_a)


def test_a_side_that_saw_nothing_is_ignored_whatever_it_holds():
    out_a, lse_a, out_b, lse_b = sides(shape=(2, 3))
    out_a[1], lse_a[1], out_b[:], lse_b[:] = np.nan, -np.inf, np.nan, -np.inf

    @jax.jit
    def results(*arguments):
        merged, pullback = jax.vjp(merge_attention, *arguments)
        return merged, pullback(jax.tree.map(jnp.ones_like, merged))

    (output, lse), gradients = results(out_a, lse_a, out_b, lse_b)
    np.testing.assert_array_equal(output, [out_a[0], np.zeros(3)])
    np.testing.assert_array_equal(lse, lse_a)
    expected = [[[1, 1, 1], [0, 0, 0]], [1, 0], np.zeros((2, 3)), [0, 0]]
    for gradient, values in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(gradient, values, atol=1e-6)


def test_a_log_sum_exp_of_infinity_takes_all_the_weight():
    out_a, out_b = np.full((4, 1), 2, F32), np.full((4, 1), 4, F32)
    lse_a, lse_b = np.float32([[np.inf, 3e38, np.inf, np.inf], [1, np.inf, -np.inf, np.inf]])
    (output, lse), pullback = jax.vjp(merge_attention, out_a, lse_a, out_b, lse_b)
    np.testing.assert_array_equal(output[:, 0], [2, 4, 2, 3])
    np.testing.assert_array_equal(lse, np.full(4, np.inf))
    gradients = pullback((jnp.ones_like(output), jnp.ones_like(lse)))
    expected = [[1, 0, 1, 0.5]] * 2 + [[0, 1, 0, 0.5]] * 2
    np.testing.assert_array_equal([np.ravel(gradient) for gradient in gradients], expected)


def test_an_infinite_sink_on_one_side_gives_what_it_gives_on_the_whole():
    query, key, value = tokens(F32, queries=9, size=8)
    attention = partial(jaxflash.dot_product_attention, query, return_residual=True)
    sinks = np.float32([np.inf, 1])
    first = attention(key[:, :4], value[:, :4], sinks=sinks)
    output, lse = merge_attention(*first, *attention(key[:, 4:], value[:, 4:]))
    assert not output[:, :, 0].any() and (lse[:, :, 0] == np.inf).all()
    for actual, expected in zip((output, lse), attention(key, value, sinks=sinks), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.numerics
def test_second_derivatives_with_ties_and_empty_sides(x64):
    out_a, lse_a, out_b, lse_b = sides(F64, (5, 2))
    lse_b[0] = lse_a[0]
    hidden_a, hidden_b = np.array([[0, 0, -np.inf, 0, -np.inf], [0, 0, 0, -np.inf, -np.inf]])

    def function(out_a, lse_a, out_b, lse_b):
        output, lse = merge_attention(out_a, lse_a + hidden_a, out_b, lse_b + hidden_b)
        return output, jnp.exp(lse)

    check_grads(jax.jit(function), (out_a, lse_a, out_b, lse_b), order=2)


@pytest.mark.parametrize(
    ("first", "second", "merged", "real"),
    [(BF16, BF16, BF16, F32), (F32, BF16, F32, F32), (BF16, F16, F32, F32), (F32, F64, F64, F64)],
    ids=str,
)
def test_dtypes(x64, first, second, merged, real):
    output, lse = jax.eval_shape(merge_attention, *sides(first)[:2], *sides(second)[2:])
    assert (output.dtype, lse.dtype) == (merged, real)


def test_explicit_shardings_are_kept():
    mesh = jax.make_mesh((2, 4), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, P("x", None, "y"))
    with jax.set_mesh(mesh):
        merged = jax.jit(merge_attention)(*jax.device_put(sides(), sharding))
    for actual, expected in zip(merged, jax.jit(merge_attention)(*sides()), strict=True):
        assert actual.sharding.is_equivalent_to(sharding, actual.ndim)
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({0: None}, TypeError, "out_a must be an array, got NoneType"),
        ({3: np.zeros((2, 6, 4), np.int32)}, TypeError, "lse_b must have a float dtype, got int32"),
        ({1: np.zeros((2, 4, 6), F32)}, ValueError, r"lse_a .*\(2, 6, 4\).*swap its last two"),
        ({3: np.zeros((2, 6, 4, 1), F32)}, ValueError, r"lse_b .*got \(2, 6, 4, 1\)\.$"),
        ({2: np.zeros((2, 6, 4, 7), F32)}, ValueError, "out_a and out_b must have the same shape"),
        ({0: np.float32(1)}, ValueError, "out_a must have shape .*a scalar"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=message):
        merge_attention(*(changes.get(index, x) for index, x in enumerate(sides())))
