"""`flax_attention` in Flax's layers gives what Flax's own attention gives."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxflash import flax_attention, make_flax_attention
from tests.support import reference
from tests.support.cases import BF16, F32, coin, normal, tokens
from tests.support.comparison import assert_close

linen = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")


@pytest.fixture(autouse=True)
def lenient_promotion():
    """Flax's layers need it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def assert_same(actual, expected):
    """Both are computed in float32, from numbers near one."""
    compare = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5, strict=True)
    jax.tree.map(compare, actual, expected)


def linen_layer(attention_fn=flax_attention, **settings):
    return linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn, **settings)


def nnx_layer(attention_fn=flax_attention, decode=False, **settings):
    rngs = nnx.Rngs(0)
    return nnx.MultiHeadAttention(
        4, 16, attention_fn=attention_fn, decode=decode, rngs=rngs, **settings
    )


@functools.cache
def linen_variables():
    return jax.jit(linen_layer().init)(jax.random.key(0), np.zeros((1, 16), F32))


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
def test_linen_values_and_gradients(batch):
    x = normal(1, (*batch, 20, 16))
    variables, mask = linen_variables(), linen.make_causal_mask(x[..., 0])
    assert mask.dtype == F32

    def results(attention_fn):
        apply = functools.partial(linen_layer(attention_fn).apply, mask=mask)
        output, pullback = jax.vjp(apply, variables, x)
        return output, pullback(normal(2, x.shape))

    results = jax.jit(results, static_argnums=0)
    assert_same(results(flax_attention), results(linen.dot_product_attention))


def test_nnx_values_and_gradients_with_grouped_heads():
    x, mask = normal(1, (3, 20, 16)), np.maximum(coin(2, (3, 1, 20, 20)), np.eye(20, dtype=F32))

    @nnx.jit
    def results(layer):
        call = functools.partial(type(layer).__call__, inputs_q=x, mask=mask, is_causal=True)
        gradients = nnx.grad(lambda layer: jnp.vdot(call(layer), normal(3, x.shape)))(layer)
        return call(layer), jax.tree.leaves(gradients)

    theirs = results(nnx_layer(nnx.dot_product_attention, num_kv_heads=2))
    assert_same(results(nnx_layer(num_kv_heads=2)), theirs)


def test_nnx_decodes_as_it_trains():
    x, layer = normal(1, (2, 5, 16)), nnx_layer(decode=True)
    layer.init_cache(x.shape)
    step = nnx.jit(lambda layer, token: layer(token))  # Flax's own mask hides the future.
    steps = [step(layer, x[:, [i]]) for i in range(5)]
    assert_same(np.concatenate(steps, 1), layer(x, decode=False, is_causal=True))


def test_traced_window():
    x, window = normal(1, (3, 2, 20, 2, 8)), np.tri(20) - np.tri(20, k=-4)
    ours = jax.jit(lambda left: flax_attention(x, x, x, local_window_size=(left, 0)))
    assert_same(
        ours(3), jax.jit(linen.dot_product_attention)(x, x, x, mask=window[None, None, None])
    )


def test_fewer_queries_than_keys():
    """`is_causal` is Flax's own argument, and keeps its meaning. A window is not."""
    inputs = tokens(F32, queries=3, keys=7, size=8)
    theirs = nnx.dot_product_attention(*inputs, is_causal=True)
    assert_same(flax_attention(*inputs, is_causal=True), theirs)
    with pytest.raises(ValueError, match="need a query_offset"):
        flax_attention(*inputs, local_window_size=2)
    theirs = nnx.dot_product_attention(*inputs, mask=np.tri(3, 7, 4, F32)[None, None])
    assert_same(flax_attention(*inputs, local_window_size=(None, 0), query_offset=4), theirs)


def test_tokens_need_a_length_axis():
    with pytest.raises(ValueError, match=r"query must have shape .*got \(5, 8\). One head"):
        flax_attention(*[normal(1, (5, 8))] * 3)


def test_linen_takes_bound_options():
    x, mask = normal(1, (2, 20, 16)), np.maximum(coin(2, (20, 20)), np.eye(20, dtype=F32))
    window = np.tri(20) - np.tri(20, k=-4)
    theirs = linen_layer(linen.dot_product_attention).apply
    expected = jax.jit(theirs)(linen_variables(), x, mask=mask * window)
    for bind in (make_flax_attention, functools.partial(functools.partial, flax_attention)):
        layer = linen_layer(bind(is_causal=True, local_window_size=3))
        assert_same(layer.apply(linen_variables(), x, mask=mask), expected)


def test_nnx_cannot_override_bound_causality():
    x = normal(1, (2, 20, 16))
    expected = nnx_layer()(x, is_causal=True)
    assert np.abs(nnx_layer()(x) - expected).mean() > 0.01
    assert_same(nnx_layer(make_flax_attention(is_causal=True))(x), expected)
    assert_same(nnx_layer(make_flax_attention(is_causal=False))(x, is_causal=True), expected)

    for function in (flax_attention, lambda *tokens, **rest: flax_attention(*tokens, **rest)):
        lossy = nnx_layer(functools.partial(function, is_causal=True))
        with pytest.raises(ValueError, match=r"replaces the is_causal=True.*make_flax_attention"):
            lossy(x)
    assert_same(lossy(x, is_causal=True), expected)
    lossy.init_cache(x.shape)  # In decoding, Flax's mask hides the future.
    assert_same(lossy(x[:, :1], decode=True), expected[:, :1])


@pytest.mark.parametrize("name", ["mask", "dropout_rate", "causal"])
def test_only_our_options_can_be_bound(name):
    with pytest.raises(TypeError, match=f"make_flax_attention has no argument {name}"):
        make_flax_attention(**{name: 1})


@pytest.mark.parametrize(
    ("bias_batch", "mask_batch"), [((2, 1, 2), (1, 3, 1)), ((), (2, 3, 2)), ((3, 1), (2,))], ids=str
)
def test_batch_axes_broadcast(backend, bias_batch, mask_batch):
    flat = tokens(BF16, batch=12, queries=20, size=8)
    bias, mask = normal(6, (*bias_batch, 2, 1, 20), BF16), coin(7, (*mask_batch, 1, 20, 20))
    call = jax.jit(functools.partial(flax_attention, implementation=backend))
    output = call(*(x.reshape(2, 3, 2, 20, 2, 8) for x in flat), bias, mask)
    pairs = (np.broadcast_to(x, (2, 3, 2, 2, 20, 20)).reshape(12, 2, 20, 20) for x in (bias, mask))
    assert_close(np.reshape(output, flat[0].shape), reference.attention(*flat, *pairs)["output"])


def test_dtype():
    inputs = tokens(F32, queries=20, size=8)
    expected = reference.attention(*(x.astype(BF16) for x in inputs))["output"]
    assert_close(flax_attention(*inputs, dtype=BF16), expected)
    assert flax_attention(inputs[0].astype(BF16), *inputs[1:]).dtype == F32


def probabilities(query, **settings):
    """Uniform ones after dropout, with a plane `[T,S]` for each batch entry and head."""
    value = query + np.eye(32, dtype=F32)[:, None]
    call = functools.partial(flax_attention, dropout_rate=0.25, **settings)
    output = jax.jit(call)(query, query, value, dropout_rng=jax.random.key(3))
    return np.moveaxis(np.asarray(output), -2, -3).reshape(-1, 32, 32)


@pytest.mark.numerics
@pytest.mark.covering
@pytest.mark.parametrize("batch", [(), (2,), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("is_shared", [True, False])
def test_dropout_is_shared_as_asked(batch, is_shared):
    planes = probabilities(np.zeros((*batch, 32, 3, 32), F32), broadcast_dropout=is_shared)
    assert len(np.unique(planes, axis=0)) == (1 if is_shared else len(planes))
    np.testing.assert_allclose(np.unique(planes), [0, 1 / 32 / 0.75], rtol=1e-6)
    assert np.mean(planes == 0) == pytest.approx(0.25, abs=0.06)


@pytest.mark.covering
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharding_leaves_dropout_alone(axis_type, is_shared):
    query = np.zeros((2, 2, 32, 4, 32), F32)
    expected = probabilities(query, broadcast_dropout=is_shared)
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4]
    )
    with jax.set_mesh(mesh):
        query = jax.device_put(query, P("data", None, None, "model"))
        np.testing.assert_array_equal(probabilities(query, broadcast_dropout=is_shared), expected)


def test_layers_switch_dropout():
    x, rngs = normal(1, (2, 20, 16)), {"dropout": jax.random.key(1)}
    apply = functools.partial(linen_layer(dropout_rate=0.5).apply, linen_variables(), x, rngs=rngs)
    for call, plain in (
        (apply, linen_layer().apply(linen_variables(), x)),
        (functools.partial(nnx_layer(dropout_rate=0.5), x), nnx_layer()(x)),
    ):
        np.testing.assert_array_equal(call(deterministic=True), plain)
        assert np.abs(call(deterministic=False) - plain).mean() > 0.01


def test_layers_refuse_what_cannot_be_fused():
    x = normal(1, (2, 20, 16))
    with pytest.raises(ValueError, match="sow_weights"):
        linen_layer().apply(linen_variables(), x, sow_weights=True)
    with pytest.raises(ValueError, match="sow_weights"):
        nnx_layer()(x, sow_weights=True)
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        linen_layer(qk_attn_weights_einsum_cls=lambda: jnp.einsum).apply(linen_variables(), x)


def test_linen_refuses_to_decode_from_position_zero():
    x = normal(1, (2, 20, 16))
    layer = linen_layer(functools.partial(flax_attention, is_causal=True), decode=True)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    with pytest.raises(ValueError, match="leave is_causal out"):
        jax.eval_shape(functools.partial(layer.apply, mutable=["cache"]), variables, x[:, :1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(dropout_rate=0.1), ValueError, "needs a dropout_rng"),
        (dict(causal=True), TypeError, "no argument causal.*is_causal"),
        (dict(return_residual=True), TypeError, "no argument return_residual"),
        (dict(key=np.zeros((3, 2, 5, 1, 8), F32)), ValueError, "same batch axes"),
        (dict(mask=np.ones((3, 1, 1, 5, 5))), ValueError, r"mask must .* \(2, 3\), got \(3, 1,"),
        (dict(bias=np.ones((1, 1, 1, 1, 5, 5))), ValueError, "bias must broadcast"),
        (dict(mask=np.ones((5, 6))), ValueError, "mask must broadcast"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict.fromkeys(("query", "key", "value"), np.zeros((2, 3, 5, 1, 8), F32))
    with pytest.raises(error, match=message):
        flax_attention(**arguments | change)


def test_imports_no_framework():
    code = "import sys, jaxflash; sys.exit(len({'flax', 'equinox', 'keras'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
