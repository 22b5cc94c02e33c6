"""`jaxflash.nnx.MultiHeadAttention` gives what Flax's layer gives from the same state."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxflash
from jaxflash.nnx import MultiHeadAttention
from tests.layers.agreement import (
    CAUSAL,
    DOCUMENTS,
    SAME_DOCUMENT,
    X,
    assert_same,
    assert_sinks_learn,
    kernel_operands,
    with_gradients,
)
from tests.support.cases import F32, coin, normal


def numbers(key, shape, dtype):
    """An initialiser that compiles nothing."""
    return jax.device_put(normal(sum(shape), shape, deviation=0.3))


def make(kind=MultiHeadAttention, **settings):
    settings = dict(num_kv_heads=2, decode=False, kernel_init=numbers) | settings
    return kind(4, 16, rngs=nnx.Rngs(0), **settings)


def results(layer, **arguments):
    graph, state = nnx.split(layer)
    return with_gradients(lambda state, x: nnx.merge(graph, state)(x, **arguments), state, X)


def test_values_and_gradients_from_flaxs_state():
    theirs = make(nnx.MultiHeadAttention, normalize_qk=True, bias_init=numbers)
    ours = make(normalize_qk=True)
    nnx.update(ours, nnx.state(theirs))
    mask = np.maximum(coin(2, (2, 1, 12, 12)), np.eye(12, dtype=F32))
    assert_same(
        results(ours, mask=mask, is_causal=True, segment_ids=DOCUMENTS),
        results(theirs, mask=mask * (SAME_DOCUMENT & CAUSAL)[:, None]),
    )


def test_options_reach_the_kernel_and_leave_the_layer_as_it_was():
    layer = make()
    before = nnx.graphdef(layer)
    call = functools.partial(layer, segment_ids=DOCUMENTS, bias=np.ones((12, 12), F32))
    assert {"query_segments", "bias"} <= kernel_operands(call, X).keys()
    assert nnx.graphdef(layer) == before


def test_sinks_learn():
    layer = make()
    assert_sinks_learn(lambda sinks: layer(X, sinks=sinks), 4)


def test_decoding_knows_its_position():
    layer = make(decode=True)
    layer.init_cache(X.shape)
    options = dict(is_causal=True, local_window_size=3, alibi_slopes=np.arange(4, dtype=F32) / 4)
    step = nnx.jit(lambda layer, token: layer(token, **options))
    steps = [step(layer, X[:, [i]]) for i in range(12)]
    whole = jax.jit(lambda x: layer(x, decode=False, **options))(X)
    assert_same(np.concatenate(steps, 1), whole)


def test_dropout_draws_from_the_layers_stream():
    layer = make(dropout_rate=0.5)
    train = nnx.jit(lambda layer: layer(X, deterministic=False))
    assert np.abs(train(layer) - train(layer)).mean() > 0.01
    assert "dropout_seeds" not in kernel_operands(lambda x: layer(x, deterministic=True), X)


def test_a_function_of_ones_own_gets_the_options():
    def halved(query, key, value, **arguments):
        return jaxflash.flax_attention(query / 2, key, value, **arguments)

    layer = make(attention_fn=halved)
    assert "query_segments" in kernel_operands(lambda x: layer(x, segment_ids=DOCUMENTS), X)


@pytest.mark.parametrize(
    ("attention_fn", "arguments", "error", "message"),
    [
        (nnx.dot_product_attention, dict(causal=True), TypeError, "no argument causal.*is_causal"),
        (nnx.dot_product_attention, dict(dropout_rate=0.1), TypeError, "the layer's own"),
        (nnx.dot_product_attention, dict(sow_weights=True), ValueError, "sow_weights"),
        (functools.partial(nnx.dot_product_attention), {}, ValueError, "would skip"),
        (functools.partial(jaxflash.flax_attention, is_causal=True), {}, ValueError, "replaces"),
        (jaxflash.make_flax_attention(softcap=9), dict(softcap=5), TypeError, "softcap came both"),
    ],
)
def test_refusals(attention_fn, arguments, error, message):
    layer = make(attention_fn=attention_fn)
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: layer(X, **arguments))
