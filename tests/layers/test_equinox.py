"""`jaxflash.equinox.MultiheadAttention` gives what Equinox's layer gives from the same file."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxflash.equinox import MultiheadAttention
from tests.layers.agreement import (
    CAUSAL,
    DOCUMENTS,
    SAME_DOCUMENT,
    X,
    assert_drops_a_quarter,
    assert_same,
    assert_sinks_learn,
    kernel_operands,
    with_gradients,
)
from tests.support.cases import F32, coin, normal


def make(kind=MultiheadAttention, seed=0, **settings):
    """With weights from NumPy, which compiles nothing."""
    shapes = eqx.filter_eval_shape(kind, 2, 16, key=jax.random.key(0), **settings)
    generator = np.random.default_rng(seed)

    def fill(leaf):
        is_array = isinstance(leaf, jax.ShapeDtypeStruct)
        return jax.device_put(normal(generator, leaf.shape, deviation=0.3)) if is_array else leaf

    return jax.tree.map(fill, shapes)


def test_values_and_gradients_from_equinoxs_file(tmp_path):
    settings = dict(qk_size=4, vo_size=6, use_value_bias=True, dropout_p=0.5, inference=True)
    theirs = make(eqx.nn.MultiheadAttention, seed=1, **settings)
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", theirs)
    ours = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", make(**settings))
    by_head = np.maximum(coin(2, (2, 2, 12, 12)), np.eye(12, dtype=F32))

    def results(layer, batched, **options):
        weights, rest = eqx.partition(layer, eqx.is_array)

        def apply(weights, x):
            call = functools.partial(eqx.combine(weights, rest), **options)
            return jax.vmap(call)(x, x[::-1], 2 * x, **batched)

        return with_gradients(apply, weights, X)

    shared = dict(process_heads=lambda q, k, v: (jnp.flip(q, -1), k / 2, v))
    assert_same(
        results(ours, dict(mask=by_head, segment_ids=DOCUMENTS), is_causal=True, **shared),
        results(theirs, dict(mask=by_head * (SAME_DOCUMENT & CAUSAL)[:, None]), **shared),
    )


def test_a_batch_is_one_kernel_call():
    call = jax.vmap(functools.partial(make(), bias=np.ones((12, 12), F32)))
    operands = kernel_operands(call, X, X, X)
    assert operands["query"].startswith("2x") and "bias" in operands


def test_sinks_learn():
    layer = make()
    assert_sinks_learn(lambda sinks: layer(X[0], X[0], X[0], sinks=sinks), 2)


def test_dropout():
    layer = make(vo_size=12, dropout_p=0.25)
    layer = eqx.tree_at(lambda layer: layer.output_proj, layer, eqx.nn.Identity())

    def reveal(query, key, value):
        return 0 * query, key, 0 * value + np.eye(12, dtype=F32)[:, None]

    call = functools.partial(layer, X[0], X[0], X[0], process_heads=reveal)
    weights = np.asarray(jax.jit(call)(key=jax.random.key(1)))
    assert_drops_a_quarter(weights.reshape(12, 2, 12).swapaxes(0, 1))
    for quiet in (eqx.nn.inference_mode(layer), functools.partial(layer, inference=True)):
        assert "dropout_seeds" not in kernel_operands(lambda x, f=quiet: f(x, x, x), X[0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(inference=False), ValueError, "needs a key"),
        (dict(causal=True), TypeError, "no argument causal"),
        (dict(query=X), ValueError, "Use jax.vmap"),
        (dict(query=X[0, :1], is_causal=True), ValueError, "need a query_offset"),
        (dict(process_heads=lambda q, k, v: (q[1:], k, v)), ValueError, "keep the shapes"),
    ],
)
def test_refusals(arguments, error, message):
    layer = make(dropout_p=0.1, inference=True)
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: layer(**dict(query=X[0], key_=X[0], value=X[0]) | arguments))
