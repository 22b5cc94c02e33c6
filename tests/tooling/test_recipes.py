"""Each function of docs/recipes.md gives what plain attention gives with a dense mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.cases import F64, coin, int32, normal, tokens
from tests.support.programs import lowered_text
from tests.support.rings import ring_mesh, with_shard_map
from tests.tooling.test_docs import BLOCK, ROOT, default_promotion  # noqa: F401

pytestmark = pytest.mark.usefixtures("x64")

LENGTH = 28
QKV = tokens(F64, queries=LENGTH, heads=4, key_heads=2, size=8)
ROW, COLUMN = np.indices((LENGTH, LENGTH))
CAUSAL = COLUMN <= ROW


@functools.cache
def recipes():
    names = {}
    for block in BLOCK.finditer((ROOT / "docs" / "recipes.md").read_text()):
        exec(block[1], names)
    return names


def recipe(name, **settings):
    return functools.partial(recipes()[name], **settings)


def plain(query, key, value, mask=True, bias=0, scale=None, sinks=None):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
    logits = jnp.einsum("btnh,bsnh->bnts", query, key) * (scale or query.shape[-1] ** -0.5)
    weights = jnp.where(mask, jnp.exp(logits + bias), 0)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None, None])
    return jnp.einsum("bnts,bsnh->btnh", weights / total, value)


def check(ours, theirs, *arrays):
    """The output, and the gradient of each array."""

    def results(function):
        def step(*arrays):
            output, pullback = jax.vjp(function, *arrays)
            return output, *pullback(normal(9, output.shape, F64))

        return step

    pairs = f"{LENGTH}x{LENGTH}x"
    assert pairs not in lowered_text(results(ours), *arrays, platform="cpu")
    actual, expected = (jax.jit(results(function))(*arrays) for function in (ours, theirs))
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=1e-11, strict=True)


@pytest.mark.usual("4")
@pytest.mark.parametrize("window", [4, None])
def test_gemma(window):
    images = np.full((2, LENGTH), -1)
    images[0, 3:9], images[0, 9:12], images[1, 20:] = 0, 1, 0
    same = (images[:, ROW] == images[:, COLUMN]) & (images[:, ROW] >= 0)
    mask = (CAUSAL | same[:, None]) & (window is None or window > ROW - COLUMN)
    ours = recipe("gemma", images=images, scale=0.25, window=window)
    check(ours, functools.partial(plain, mask=mask, scale=0.25), *QKV)


def test_gemma4_global():
    query, key, value = tokens(F64, batch=1, queries=LENGTH, key_heads=1, size=512)
    theirs = functools.partial(plain, mask=CAUSAL, scale=1.0)
    check(recipe("gemma4_global"), theirs, query / 20, key, value)


def test_gpt_oss():
    def ours(*arrays):
        return jax.lax.map(functools.partial(recipe("gpt_oss", window=5), *arrays), jnp.arange(2))

    def theirs(*arrays):
        masks = CAUSAL & (ROW - COLUMN < 5), CAUSAL
        return jnp.stack([plain(*arrays[:3], mask, sinks=arrays[3]) for mask in masks])

    check(ours, theirs, *QKV, normal(6, (4,), F64))


def test_latent_attention():
    """Against the absorbed form, which attends to the latent itself."""

    def theirs(query, latent, rotated_key, key_weights, value_weights):
        absorbed = jnp.einsum("btnh,cnh->btnc", query[..., :6], key_weights)
        of_rotated = jnp.einsum("btnr,bsr->bnts", query[..., 6:], rotated_key) / 8**0.5
        mixed = plain(absorbed, *[latent[:, :, None]] * 2, CAUSAL, of_rotated, 8**-0.5)
        return jnp.einsum("btnc,cnh->btnh", mixed, value_weights)

    shapes = (2, LENGTH, 5), (2, LENGTH, 2), (5, 4, 6), (5, 4, 3)
    arrays = [normal(seed, shape, F64, 0.7) for seed, shape in enumerate(shapes, 10)]
    check(recipe("latent_attention"), theirs, QKV[0], *arrays)


def test_latent_decoding():
    """Against the expanded form, on the last two queries of each sequence."""
    shapes = (2, LENGTH, 7), (5, 4, 6), (5, 4, 3)
    rows, *weights = (normal(seed, shape, F64, 0.7) for seed, shape in enumerate(shapes, 10))
    key, value = (np.einsum("btc,cnh->btnh", rows[..., :5], w) for w in weights)
    key = np.concatenate([key, np.repeat(rows[:, :, None, 5:], 4, 2)], -1)
    cache, tables = rows.reshape(14, 4, 1, 7)[::-1], np.arange(14)[::-1].reshape(2, 7)
    actual = recipe("latent_decoding")(QKV[0][:, -2:], cache, tables, [LENGTH] * 2, *weights)
    expected = jax.jit(plain)(QKV[0], key, value, CAUSAL)[:, -2:]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-11, strict=True)


def test_qk_clip():
    inputs, weights = normal(6, (2, LENGTH, 5), F64), normal(7, (2, 5, 2, 8), F64)
    weights[:, :, 0] *= 4  # The first head passes the limit, and the second does not.

    def project(weights):
        return *(np.einsum("btf,fnh->btnh", inputs, w) for w in weights), QKV[2]

    def largest_of(query, key, _):
        logits = np.einsum("btnh,bsnh->nbts", query, key) / 8**0.5
        return logits.max((1, 2, 3), where=CAUSAL, initial=-np.inf)

    attend, before = recipe("attention_and_largest"), project(weights)
    check(lambda *arrays: attend(*arrays)[0], functools.partial(plain, mask=CAUSAL), *QKV)
    clipped = recipe("qk_clip", limit=50.0)(*weights, attend(*before)[1])
    assert largest_of(*before)[0] > 50 > largest_of(*before)[1]
    np.testing.assert_allclose(largest_of(*project(clipped)), [50, largest_of(*before)[1]], 1e-12)


@pytest.mark.parametrize("has_rope", [True, False])
def test_llama4(has_rope):
    theirs = functools.partial(plain, mask=CAUSAL & (ROW // 8 == COLUMN // 8))
    if not has_rope:
        growth = 1 + 0.1 * np.log(np.floor((ROW[:, :1, None] + 1) / 5) + 1)

        def theirs(query, key, value):
            return plain(query * growth, key, value, CAUSAL)

    check(recipe("llama4", has_rope=has_rope, chunk=8, floor_scale=5), theirs, *QKV)


@pytest.mark.usual("False")
@pytest.mark.parametrize("is_decoder", [False, True])
def test_t5(is_decoder):
    count, lengths = 32 if is_decoder else 16, int32(LENGTH, 11)
    distance, near = abs(ROW - COLUMN), count // 2
    far = near + near * np.log2(np.maximum(distance, near) / near) / np.log2(128 / near)
    buckets = np.where(distance < near, distance, far.astype(int)) + (32 - count) * ~CAUSAL
    mask = (lengths[:, None, None, None] > COLUMN) & (CAUSAL | (not is_decoder))

    def theirs(query, key, value, table):
        return plain(query, key, value, mask, table[buckets].transpose(2, 0, 1), scale=1.0)

    ours = recipe("t5", lengths=lengths, is_decoder=is_decoder)
    check(ours, theirs, *QKV, normal(6, (32, 4), F64))


def test_video():
    shape, window = (2, 3, 4), (1, 3, 3)
    places = np.indices(shape).reshape(3, -1).T
    starts = np.clip(places - np.array(window) // 2, 0, np.subtract(shape, window))[:, None]
    mask = np.ones((LENGTH, LENGTH), bool)
    mask[:24, :24] = ((starts <= places) & (places < starts + window)).all(-1)
    ours = recipe("video", shape=shape, window=window, tile=(2, 1, 2))
    check(ours, functools.partial(plain, mask=mask), *QKV)


def test_triangle():
    pair_mask = coin(5, (6, 6), 0.7) | np.eye(6, dtype=bool)

    def theirs(query, key, value, bias):
        logits = jnp.einsum("ijnh,iknh->ijkn", query, key) / 8**0.5 + bias[None]
        weights = jax.nn.softmax(logits, 2, where=pair_mask[:, None, :, None])
        return jnp.einsum("ijkn,iknh->ijnh", weights, value)

    arrays = (*tokens(F64, batch=6, queries=6, size=8), normal(6, (6, 6, 2), F64))
    check(recipe("triangle", pair_mask=pair_mask), theirs, *arrays)


def test_after_prefix():
    def theirs(query, key, value, *prefix):
        whole = (
            jnp.concatenate([jnp.stack([shared] * 2), own], 1)
            for shared, own in zip(prefix, (key, value), strict=True)
        )
        return plain(query, *whole, np.tri(LENGTH, LENGTH + 9, 9, bool))

    check(recipe("after_prefix"), theirs, *QKV, *normal(6, (2, 9, 2, 8), F64))


@pytest.mark.parametrize("name", ["ulysses", "all_gather"])
def test_slices_of_the_sequence(name):
    ours = with_shard_map(ring_mesh(2))(recipe(name, axis_name="ring", is_causal=True))
    check(ours, functools.partial(plain, mask=CAUSAL), *QKV)
