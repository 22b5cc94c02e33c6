"""A trained model, SmolLM2: its activations, and a left-padded batch through its first layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from benchmarks.activations import recording, smollm
from benchmarks.activations.recording import TRAINED_LAYERS
from tests.support.cases import BF16, F16, F32, TOKENS, check_as_unfused, on

for package in ("huggingface_hub", "safetensors", "tokenizers"):
    pytest.importorskip(package)


def needs_the_model(function):
    """Computes once, on the CPU. A test that calls it is skipped where the model cannot be had."""

    @functools.cache
    def attempt():
        try:
            with jax.default_device(jax.devices("cpu")[0]):
                return function()
        except smollm.Unavailable as error:
            return error

    def result():
        if isinstance(attempt(), smollm.Unavailable):
            pytest.skip(str(attempt()))
        return attempt()

    return result


@needs_the_model
def recorded():
    """A batch entry for each layer. The benchmark's file serves a machine with no network."""
    if recording.FILE.exists():
        layers = [recording.load(layer, 384) for layer in TRAINED_LAYERS]
    else:
        layers = recording.record(TRAINED_LAYERS, 384).values()
    return [np.concatenate([layer[name] for layer in layers]) for name in TOKENS]


@pytest.mark.exhaustive(on="xla")
@pytest.mark.heavy
@on([("cpu", BF16), ("xla", BF16), *((x, t) for x in ("sm90", "sm80") for t in (BF16, F16))])
@pytest.mark.parametrize("index", range(len(TRAINED_LAYERS)), ids=map(str, TRAINED_LAYERS))
def test_activations(backend, dtype, index):
    inputs = (array[index, None].astype(F32).astype(dtype) for array in recorded())
    check_as_unfused(backend, *inputs, is_causal=True)


LENGTH, PADDING = 40, np.array([[0], [7], [29]])


def loss_and_gradients(attend, model, weights, tokens):
    """With Hugging Face's additive mask, which fills each padded query's row, and shifted labels.

    The last padded position predicts the first real token, so its row has a gradient.
    """
    is_real = np.arange(LENGTH) >= PADDING
    is_visible = np.tri(LENGTH, dtype=bool) & is_real[:, None, None, :]
    attention = functools.partial(
        attend, bias=np.where(is_visible, 0, np.finfo(F32).min).astype(F32)
    )

    def loss(layers, weights, tokens):
        tokens = jnp.where(is_real, tokens, 2)  # the model's own padding token
        states, _ = model.forward(weights | {"layers": layers}, tokens, attention)
        chances = jax.nn.log_softmax(states[:, :-1] @ weights["embedding"].T)
        return -jnp.take_along_axis(chances, tokens[:, 1:, None], 2)[..., 0].mean(
            where=is_real[:, 1:]
        )

    with jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(jax.value_and_grad(loss))(weights["layers"], weights, tokens))


@needs_the_model
def with_plain_attention():
    tokens = smollm.sample_tokens(len(PADDING) * LENGTH).reshape(-1, LENGTH)
    problem = smollm.SmolLM.read(), smollm.read_weights(3), tokens
    return problem, loss_and_gradients(jax.nn.dot_product_attention, *problem)


@pytest.mark.exhaustive(on="xla")
@pytest.mark.heavy
@pytest.mark.backends("cpu", "sm80", "xla")
def test_a_left_padded_batch_trains_as_with_plain_attention(backend):
    problem, (plain_loss, plain_gradients) = with_plain_attention()
    attend = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    loss, gradients = loss_and_gradients(attend, *problem)
    assert loss == pytest.approx(plain_loss, rel=1e-5)
    for name, plain in plain_gradients.items():
        assert np.linalg.norm(gradients[name] - plain) < 1e-4 * np.linalg.norm(plain), name
