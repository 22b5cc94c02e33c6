"""`jaxflash.keras.MultiHeadAttention` gives what Keras's layer gives from the same file."""

import inspect

import jax
import keras
import numpy as np
import pytest

from jaxflash._attention import layer_options
from jaxflash.keras import MultiHeadAttention
from tests.layers.agreement import (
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


def make(kind=MultiHeadAttention, shape=X.shape, seed=0, **settings):
    """With weights from NumPy, which compiles nothing."""
    layer = kind(2, 8, kernel_initializer="zeros", **settings)
    layer.build(shape, shape)
    generator = np.random.default_rng(seed)
    layer.set_weights([normal(generator, x.shape, deviation=0.3) for x in layer.weights])
    return layer


def results(layer, x, **arguments):
    def call(weights, x):
        with keras.StatelessScope(list(zip(layer.trainable_variables, weights, strict=True))):
            return layer(x, 2 * x[::-1], x, **arguments)

    return with_gradients(call, [weight.value for weight in layer.trainable_variables], x)


def model_of(layer):
    x = keras.Input(X.shape[1:])
    return keras.Model(x, layer(x, x))


def test_values_and_gradients_from_kerass_file(tmp_path):
    settings = dict(use_gate=True, sliding_window=5)
    ours, theirs = make(**settings), make(keras.layers.MultiHeadAttention, seed=1, **settings)
    model_of(theirs).save_weights(tmp_path / "layer.weights.h5")
    model_of(ours).load_weights(tmp_path / "layer.weights.h5")
    pairs = coin(2, (2, 12, 12)) | np.eye(12, dtype=bool) | np.eye(12, k=-1, dtype=bool)
    masks = dict(
        value_mask=np.arange(12) != np.array([[3], [6]]),
        key_mask=np.arange(12) != np.array([[8], [11]]),
        use_causal_mask=True,
    )
    assert_same(
        results(ours, X, attention_mask=pairs, segment_ids=DOCUMENTS, **masks),
        results(theirs, X, attention_mask=pairs & SAME_DOCUMENT, **masks),
    )


@pytest.mark.usual("grid")
@pytest.mark.parametrize(
    ("axes", "mask_shape"),
    [((1, 3), (2, 2, 1, 2, 1, 2, 3)), (None, (2, 1, 1, 1, 2, 2, 3)), (1, (2, 2))],
    ids=["grid", "volume", "column"],
)
def test_attention_axes(axes, mask_shape):
    x = X.reshape(2, 2, 2, 3, 16)
    mask = coin(3, mask_shape)
    mask.reshape(-1, mask_shape[-1])[:, 0] = True
    ours, theirs = (
        make(kind, x.shape, attention_axes=axes, value_dim=6)
        for kind in (MultiHeadAttention, keras.layers.MultiHeadAttention)
    )
    assert_same(*(results(layer, x, attention_mask=mask) for layer in (ours, theirs)))


def test_padding_that_travels_with_the_tokens():
    """A padded query gets zeros, as in Keras's layer when that builds its weights."""
    x = X * (np.arange(12) < np.array([[7], [12]]))[..., None]

    def call(layer):
        masked = keras.layers.Masking()(x)
        output = layer(masked, masked, use_causal_mask=True)
        return output, keras.layers.GlobalAveragePooling1D()(output)  # which skips the padding

    ours, theirs = make(), make(keras.layers.MultiHeadAttention, dropout=0.5)
    assert_same(jax.jit(lambda: call(ours))(), jax.jit(lambda: call(theirs))())
    assert kernel_operands(lambda: call(ours))["mask"] == "2x1x1x12xi1"


def test_a_saved_model_keeps_its_options(tmp_path):
    x, ids = keras.Input(X.shape[1:]), keras.Input((12,), dtype="int32")
    output = make()(x, x, segment_ids=ids, is_causal=True, local_window_size=(3, None))
    model = keras.Model([x, ids], output)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    mask = SAME_DOCUMENT & (np.tri(12) - np.tri(12, k=-4) > 0)
    theirs = make(keras.layers.MultiHeadAttention)
    expected = jax.jit(lambda: theirs(X, X, attention_mask=mask))()
    assert_same(loaded.predict_on_batch([X, DOCUMENTS]), expected)


def test_sinks_learn():
    layer, variable = make(), keras.Variable(np.zeros(2, F32))

    def apply(sinks):
        with keras.StatelessScope([(variable, sinks)]):
            return layer(X, X, sinks=variable)

    assert_sinks_learn(apply, 2)


def test_mixed_precision_rounds_the_tokens_alone():
    layer = make(dtype="mixed_bfloat16")
    operands = kernel_operands(lambda x, bias: layer(x, x, bias=bias), X, X[0, :, :12])
    assert operands["query"].endswith("bf16") and operands["bias"].endswith("f32")


def test_dropout():
    x = np.eye(8, 16, dtype=F32)[None]
    layer = make(shape=x.shape, dropout=0.25, use_bias=False, seed=1)
    reveal = np.broadcast_to(np.eye(16, 8)[:, None], (16, 2, 8))
    layer.set_weights([0 * reveal, reveal, reveal, np.eye(16).reshape(2, 8, 16)])

    @jax.jit
    def train(state):
        return layer.stateless_call(layer.trainable_variables, state, x, x, training=True)

    first, state = train([variable.value for variable in layer.non_trainable_variables])
    assert_drops_a_quarter(np.reshape(first, (8, 2, 8)).swapaxes(0, 1))
    assert not np.array_equal(train(state)[0], first)
    assert "dropout_seeds" not in kernel_operands(lambda x: layer(x, x), x)


@pytest.mark.parametrize("name", sorted({"bias", *layer_options.NAMES} - {"descale"}))
def test_no_option_is_dropped_on_its_way_to_the_checks(name):
    assert name in inspect.signature(MultiHeadAttention.call).parameters
    layer = make()
    with pytest.raises((TypeError, ValueError), match=rf"{name} must"):
        jax.eval_shape(lambda: layer(X, X, **{name: object()}))


def test_refusals(monkeypatch):
    with pytest.raises(ValueError, match="never builds"):
        make()(X, X, return_attention_scores=True)
    with pytest.raises(ValueError, match="has a sliding_window"):
        make(sliding_window=3)(X, X, local_window_size=2)
    monkeypatch.setattr(keras.config, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=jax"):
        make()
