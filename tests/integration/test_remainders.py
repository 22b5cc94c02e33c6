"""The remainders: who asks for them, what they hold, and that every route keeps them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash
from jaxflash._core import remainders
from jaxflash._core.operands import Options
from jaxflash._primitives import primitives
from tests.support.cases import BF16, F16, F32, TOKENS, cotangents, expect, normal, on, tokens
from tests.support.programs import lowered_text, make_mesh, native_calls
from tests.support.rings import ring_mesh, whole, with_shard_map

REMAINDERS = ["output_remainder", "lse_remainder"]
on_16_bits = on(
    [(backend, dtype) for backend in ("cpu", "sm90", "sm80", "xla") for dtype in (BF16, F16)]
)


def loss(query):
    return jaxflash.dot_product_attention(query, query, query).astype(F32).sum()


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (loss, BF16, [[]]),
        (jax.grad(loss), BF16, [REMAINDERS]),
        (jax.grad(loss), F32, [["lse_remainder"]]),
        (lambda query: jax.value_and_grad(loss)(query)[0], BF16, [[]]),
        (jax.value_and_grad(jax.checkpoint(loss)), BF16, [[], REMAINDERS]),
    ],
    ids=["inference", "training", "float32", "unused gradient", "checkpoint"],
)
def test_only_a_derivative_asks_for_them(function, dtype, expected, platform):
    text = lowered_text(function, jax.ShapeDtypeStruct((1, 256, 2, 60), dtype), platform=platform)
    results = [call.results for call in native_calls(text) if call.kind == "forward"]
    assert [[name for name in REMAINDERS if name in names] for names in results] == expected
    for types in results:
        if "output_remainder" in types:
            assert types["output_remainder"] == types["output"].replace("bf16", "i8")


@pytest.mark.numerics
@pytest.mark.covering(on="xla")
@on_16_bits
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (2, 2500)], ids=["many", "split"])
def test_they_complete_the_results_and_change_no_bit(backend, dtype, queries, keys):
    """Equal logits, so that no weight is rounded, and so large that the lse cannot count them."""
    query, key, value = tokens(dtype, queries=queries, keys=keys, size=60)
    value = (value.astype(F32) + 4 * normal(6, (60,))).astype(dtype)
    operands = dict(query=np.zeros_like(query), key=key, value=value)
    operands["bias"] = np.full((1, 1, 1, 1), -1e9, F32)
    options = Options(backend, scale=1.0)
    found = primitives.forward_with_remainders(operands, options)
    for name, plain in primitives.forward(operands, options).items():
        np.testing.assert_array_equal(found[name], plain)

    np.testing.assert_array_equal(found["lse"], np.float32(-1e9))
    np.testing.assert_allclose(found["lse_remainder"], np.log(keys), rtol=1e-6)
    exact = np.broadcast_to(value.astype(np.float64).mean(1, keepdims=True), query.shape)
    restored = remainders.restore_output(found["output"], found["output_remainder"])
    np.testing.assert_allclose(restored, exact, rtol=float(jnp.finfo(dtype).eps) / 200, atol=1e-6)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_restoring_never_does_harm(dtype):
    info = jnp.finfo(dtype)
    sizes = np.geomspace(float(info.tiny) * (1 if dtype == BF16 else 1e-5), float(info.max), 5000)
    exact = np.concatenate([sizes, -sizes, [0.0, -0.0]]).astype(F32)

    @jax.jit
    def round_trip(exact):
        return remainders.restore_output(exact.astype(dtype), remainders.of_output(exact, dtype))

    error = np.abs(np.asarray(round_trip(exact)) - exact)
    assert (error <= np.abs(exact.astype(dtype).astype(F32) - exact)).all()
    is_normal = np.abs(exact) > max(float(info.tiny), 1e-30)
    assert (error <= np.abs(exact) * (float(info.eps) / 256))[is_normal].all()
    special = np.array([np.nan, np.inf, -np.inf], F32)
    np.testing.assert_array_equal(round_trip(special), special)


@pytest.mark.usual("options2", on="xla")
@pytest.mark.optimized
@pytest.mark.parametrize("size", [1e2, 3e3, 1e5, 1e8])
@pytest.mark.parametrize(
    "options", [{}, dict(softcap=3e9), dict(alibi_slopes=np.float32([3e6, 1e8]))]
)
@pytest.mark.backends("cpu", "xla")
def test_both_passes_meet_the_same_logits(backend, size, options):
    """Each row's probabilities sum to one, and so do its shares of the values' gradient."""
    for queries in (1, 20, 200):
        query, key, value = tokens(F32, queries=queries, keys=200, size=24)
        attention = functools.partial(
            jaxflash.dot_product_attention, query * size, key * size, query_offset=0, **options
        )
        output, pullback = jax.vjp(functools.partial(attention, implementation=backend), value)
        shares = np.asarray(pullback(jnp.ones_like(output))[0]).sum(1, dtype=np.float64)
        np.testing.assert_allclose(shares, queries, rtol=1e-5)


def scanned(attention):
    return lambda *arrays: jax.lax.map(lambda entry: attention(*entry), arrays)


def checkpointed(attention):
    return jax.checkpoint(attention, policy=jaxflash.checkpoint_policy)


PLAIN = functools.partial(jaxflash.dot_product_attention, is_causal=True)
ROUTES = {
    "plain JAX": lambda: functools.partial(PLAIN, implementation="xla"),
    "vmap": lambda: jax.vmap(PLAIN),
    "checkpoint in a scan": lambda: scanned(checkpointed(PLAIN)),
    "auto mesh": lambda: PLAIN,
    "explicit mesh": lambda: PLAIN,
    "ring": lambda: whole(with_shard_map(ring_mesh(4)), is_causal=True),
    "checkpointed zigzag": lambda: checkpointed(
        whole(with_shard_map(ring_mesh(2)), is_causal=True, zigzag=True)
    ),
}
each_route = pytest.mark.parametrize("route", ROUTES)


def derivatives(route, arrays, cotangent, tangents):
    @jax.jit
    def step(arrays, cotangent, tangents):
        attention = ROUTES[route]()
        output, pullback = jax.vjp(attention, *arrays)
        return output, pullback(cotangent), jax.jvp(attention, arrays, tangents)[1]

    arguments = tuple(arrays), cotangent, tangents
    if route.endswith(" mesh"):
        mesh = make_mesh(route.removesuffix(" mesh"), x=2, y=2)
        arguments = jax.device_put(arguments, NamedSharding(mesh, P(None, "x", "y")))
    return jax.device_get(step(*arguments))


def relative_error(found, exact):
    return np.linalg.norm(found.astype(np.float64) - exact) / np.linalg.norm(exact)


@pytest.mark.usual("plain JAX", "vmap", "explicit mesh", "ring")
@pytest.mark.numerics
@each_route
def test_a_common_offset_costs_no_accuracy(route):
    """With the rounded output, the query's gradient and the tangent are several percent off."""
    query, key, value = tokens(F32, queries=128)
    arrays = [x.astype(BF16) for x in (query, key + 10 * query[0, 0], value + 10 * query[0, 1])]
    cotangent, direction = cotangents(arrays[0], arrays[2])[0], normal(6, query.shape, BF16)
    tangents = (direction, *map(np.zeros_like, arrays[1:]))
    _, gradients, tangent = derivatives(route, arrays, cotangent, tangents)

    dense = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    with jax.numpy_dtype_promotion("standard"):
        unfused = jax.vjp(dense, *arrays)[1](cotangent)
    expected = expect(*arrays, is_causal=True)
    for name, found, plain in zip(TOKENS, gradients, jax.device_get(unfused), strict=True):
        exact = expected[name].exact
        assert relative_error(found, exact) < 2 * relative_error(plain, exact), name
    wide = jax.tree.map(lambda array: array.astype(F32), (tuple(arrays), tangents))
    assert relative_error(tangent, np.asarray(jax.jvp(dense, *wide)[1])) < 0.004


@pytest.mark.numerics
@pytest.mark.usual("plain JAX", "checkpoint in a scan", "auto mesh", "checkpointed zigzag")
@each_route
def test_huge_equal_logits_keep_their_count(route):
    query, key, value = (np.zeros((2, 16, 2, 4), F32) for _ in TOKENS)
    query[..., 0], key[..., 0], value[:] = 2.0**16, -(2.0**16), normal(3, value.shape)
    cotangent, direction = cotangents(query, value)[0], normal(6, value.shape)
    tangents = (np.zeros_like(query), np.zeros_like(key), direction)
    output, gradients, tangent = derivatives(route, (query, key, value), cotangent, tangents)

    weights = np.tri(16) / np.arange(1, 17)[:, None]
    mix = functools.partial(np.einsum, "ts,bsnh->btnh")
    np.testing.assert_allclose(output, mix(weights, value), atol=2e-6)
    np.testing.assert_allclose(tangent, mix(weights, direction), atol=2e-6)
    np.testing.assert_allclose(gradients[2], mix(weights.T, cotangent), atol=2e-6)
