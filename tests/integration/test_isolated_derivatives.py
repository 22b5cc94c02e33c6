"""Nothing in one document reaches another through a ring, a tangent or a second derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support.cases import BF16, F32, normal, runs, tokens
from tests.support.rings import ring_mesh, whole, with_shard_map

pytestmark = pytest.mark.numerics

LENGTH = 160
IN_RUNS = runs((50, 45, 55, 10), (3, 127, 1, 29))
LAYOUTS = {"runs": IN_RUNS, "scattered": np.random.default_rng(0).permutation(IN_RUNS, axis=1)}


def problem(dtype, layout):
    """Ids, of which the last is padding, then the tokens, their tangents and a cotangent."""
    arrays = tokens(dtype, queries=LENGTH, heads=2, key_heads=1, size=8)
    changes = [normal(6 + i, x.shape, dtype) for i, x in enumerate((*arrays, arrays[0]))]
    return np.where(LAYOUTS[layout] == 3, -1, LAYOUTS[layout]), [*arrays, *changes]


def spoil(arrays, which, where, fill):
    fill = np.array(fill, arrays[0].dtype)
    return [
        np.where(where[..., None, None], fill, array) if index in which else array
        for index, array in enumerate(arrays)
    ]


def fills(dtype):
    return np.nan, np.inf, -np.inf, float(jnp.finfo(dtype).max)


def assert_isolated(attention, dtype, layout):
    ids, arrays = problem(dtype, layout)
    function = functools.partial(attention, segment_ids=ids, softcap=5.0, return_residual=True)

    @jax.jit
    def step(arrays):
        results, pullback = jax.vjp(function, *arrays[:3])
        gradients = pullback((arrays[6], arrays[6][..., 0].astype(F32)))
        return *results, *gradients, *jax.jvp(function, arrays[:3], arrays[3:6])[1]

    clean = jax.device_get(step(arrays))
    for fill in fills(dtype):
        for which in (*([index] for index in range(7)), range(7)):
            inert = jax.device_get(step(spoil(arrays, which, ids < 0, fill)))
            spoiled = jax.device_get(step(spoil(arrays, which, ids == 1, fill)))
            for expected, same, found in zip(clean, inert, spoiled, strict=True):
                np.testing.assert_array_equal(same, expected)
                np.testing.assert_array_equal(found[ids != 1], expected[ids != 1])
            if np.isnan(fill):
                # In the output for a token, the tangent for a tangent, or else in dq.
                shown = spoiled[0 if which[0] < 3 else 5 if which[0] < 6 else 2]
                assert np.isnan(shown[ids == 1]).all()


@pytest.mark.usual("cpu-float32", "xla-bfloat16")
@pytest.mark.parametrize(
    ("backend", "dtype", "layout"),
    [
        ("cpu", BF16, "runs"),
        ("cpu", F32, "scattered"),
        ("xla", BF16, "scattered"),
        ("xla", F32, "runs"),
    ],
    ids=str,
)
def test_both_modes(backend, dtype, layout):
    attention = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    assert_isolated(attention, dtype, layout)


@pytest.mark.usual("scattered")
@pytest.mark.parametrize(
    ("dtype", "layout", "options"),
    [
        (BF16, "runs", dict(is_causal=True, zigzag=True)),
        (F32, "scattered", {}),
        (F32, "runs", dict(implementation="xla")),
    ],
)
def test_a_ring(dtype, layout, options):
    assert_isolated(whole(with_shard_map(ring_mesh(2)), **options), dtype, layout)


@pytest.mark.backends("cpu", "xla")
def test_padding_reaches_no_shared_gradient(backend):
    ids, arrays = problem(F32, "scattered")
    shared = dict(bias=normal(1, (1, 2, 1, LENGTH)), scale=np.array(0.3, F32))
    shared |= dict(sinks=np.float32([89, -1]), alibi_slopes=normal(2, (2,), deviation=0.01))

    @jax.jit
    def gradients(arrays):
        def attention(shared):
            options = dict(segment_ids=ids, return_residual=True, implementation=backend)
            return jaxflash.dot_product_attention(*arrays[:3], **shared, **options)

        return jax.vjp(attention, shared)[1]((arrays[6], arrays[6][..., 0]))[0]

    clean = jax.device_get(gradients(arrays))
    assert all(np.abs(gradient).max() > 0 for gradient in clean.values())
    for fill in fills(F32):
        found = gradients(spoil(arrays, range(7), ids < 0, fill))
        jax.tree.map(np.testing.assert_array_equal, found, clean)


@pytest.mark.backends("cpu")
def test_second_derivatives(backend):
    ids, arrays = problem(F32, "runs")

    def loss(*arrays):
        output = jaxflash.dot_product_attention(*arrays, segment_ids=ids, implementation=backend)
        return jnp.sum(output**2)

    @jax.jit
    def products(arrays):
        gradient, directions = jax.grad(loss, (0, 1, 2)), tuple(arrays[3:6])
        forward = jax.jvp(gradient, tuple(arrays[:3]), directions)[1]
        return *forward, *jax.vjp(gradient, *arrays[:3])[1](directions)

    spoiled = products(spoil(arrays, range(3), (ids == 1) | (ids < 0), np.nan))
    for found, expected in zip(*jax.device_get((spoiled, products(arrays))), strict=True):
        np.testing.assert_array_equal(found[ids != 1], expected[ids != 1])
