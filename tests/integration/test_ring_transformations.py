"""ring_attention under JAX's transformations gives what dot_product_attention does under them."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxflash
from tests.support.cases import F64, normal, tokens
from tests.support.rings import ring_mesh, training_step, whole, with_leading_axis, with_shard_map

pytestmark = pytest.mark.usefixtures("x64")

OPTIONS = dict(is_causal=True, softcap=3.0)
ARRAYS = tokens(F64, batch=1, queries=12, heads=2, key_heads=1, size=4)

sharded = with_shard_map(ring_mesh(3))
plain = partial(jaxflash.dot_product_attention, implementation="xla", **OPTIONS)
ring = partial(jaxflash.ring_attention, axis_name="ring", **OPTIONS)


@cache
def plain_step():
    return jax.jit(training_step(plain))(*ARRAYS)


def assert_same(actual, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=0, atol=1e-12), actual, expected)


@pytest.mark.numerics
@pytest.mark.usual("in order-rev")
@pytest.mark.parametrize("modes", [("rev",), ("fwd", "rev")], ids="+".join)
@pytest.mark.parametrize("zigzag", [False, True], ids=["in order", "zigzag"])
def test_second_derivatives(zigzag, modes):
    function = whole(with_shard_map(ring_mesh(2)), zigzag=zigzag, return_residual=True, **OPTIONS)
    check_grads(jax.jit(function), ARRAYS, order=2, modes=modes)


def scanned(attention):
    def layers(query, key, value):
        return jax.lax.scan(lambda x, _: (attention(x, key, value), None), query, length=2)[0]

    return layers


def over_queries(attention):
    def function(query, key, value):
        return jax.vmap(attention, (1, None, None))(jnp.stack([query, 2 * query], 1), key, value)[1]

    return function


def gradients_over_keys(attention):
    def function(query, key, value):
        both = jax.vmap(training_step(attention), (None, 0, None), -1)
        return both(query, jnp.stack([key, -key]), value)

    return function


def forward_mode(attention):
    return lambda query, key, value: jax.jvp(partial(attention, query), (key, value), (value, key))


def linearized(attention):
    return lambda *arrays: jax.linearize(attention, *arrays)[1](*arrays)


def gradient_of_the_lse_alone(attention):
    return jax.grad(lambda *arrays: attention(*arrays, return_residual=True)[1].sum(), (0, 1, 2))


INSIDE = {
    "grad": training_step,
    "grad of scan": lambda attention: training_step(scanned(attention)),
    "grad of vmap": lambda attention: training_step(over_queries(attention)),
    "vmap of grad": gradients_over_keys,
    "checkpoint": lambda attention: training_step(jax.checkpoint(attention)),
    "checkpoint with the policy, in scan": lambda attention: training_step(
        scanned(jax.checkpoint(attention, policy=jaxflash.checkpoint_policy))
    ),
    "jvp": forward_mode,
    "linearize": linearized,
    "the log-sum-exp alone": gradient_of_the_lse_alone,
}


@pytest.mark.usual(
    "grad of vmap",
    "vmap of grad",
    "checkpoint with the policy, in scan",
    "linearize",
    "the log-sum-exp alone",
)
@pytest.mark.parametrize("name", INSIDE)
def test_inside_shard_map(name):
    transform = INSIDE[name]
    assert_same(jax.jit(sharded(transform(ring)))(*ARRAYS), jax.jit(transform(plain))(*ARRAYS))


@pytest.mark.usual("vmap of grad")
@pytest.mark.parametrize("name", INSIDE)
def test_inside_shard_map_in_the_zigzag_order(name):
    def zigzag(*arrays, **options):
        return whole(lambda function: function, zigzag=True, **OPTIONS)(*arrays, **options)

    transform = INSIDE[name]
    assert_same(jax.jit(sharded(transform(zigzag)))(*ARRAYS), jax.jit(transform(plain))(*ARRAYS))


def test_grad_inside_pmap():
    wrap = with_leading_axis(partial(jax.pmap, devices=jax.devices("cpu")[:3]), 3)
    assert_same(wrap(training_step(ring))(*ARRAYS), plain_step())


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians_from_outside(jacobian):
    actual, expected = (jax.jit(jacobian(f, 1))(*ARRAYS) for f in (sharded(ring), plain))
    assert_same(actual, expected)


def test_a_hessian_vector_product_with_the_ring_under_vmap():
    def product(attention, key):
        gradient = jax.grad(lambda key: jnp.sum(attention(ARRAYS[0], key, ARRAYS[2]) ** 2))
        return jax.jvp(gradient, (key,), (normal(7, key.shape, F64),))

    mapped = with_leading_axis(jax.vmap, 2)(ring)
    actual, expected = (jax.jit(partial(product, f))(ARRAYS[1]) for f in (mapped, plain))
    assert_same(actual, expected)


@pytest.mark.parametrize("binder", ["vmap", "shard_map"])
def test_slices_that_are_all_the_same_array(binder):
    """Seeing every key three times changes nothing."""

    def repeated(*arrays):
        def on_device():
            return jaxflash.ring_attention(*arrays, axis_name="ring")

        if binder == "vmap":
            return jax.vmap(on_device, axis_name="ring", axis_size=3)().mean(0)
        return sharded(on_device, in_specs=(), out_specs=jax.P("ring"))().mean(0, keepdims=True)

    functions = repeated, jaxflash.dot_product_attention
    assert_same(*(jax.jit(training_step(function))(*ARRAYS) for function in functions))


def test_without_jit():
    assert_same(training_step(sharded(ring))(*ARRAYS), plain_step())


def test_export():
    step = jax.jit(training_step(sharded(ring)))
    arrays = jax.device_put(ARRAYS, jax.NamedSharding(ring_mesh(3), jax.P(None, "ring")))
    exported = jax.export.export(step, platforms=["cpu"])(*arrays)
    assert_same(exported.call(*arrays), plain_step())
