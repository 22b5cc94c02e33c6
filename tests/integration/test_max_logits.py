"""`return_max_logits` under JAX's transformations, on meshes and round a ring."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support import mods, paging, rings
from tests.support.cases import BF16, F32, assert_all_close, expect, int32, normal, tokens
from tests.support.programs import collectives, lowered_text, make_mesh, native_calls

QKV = tokens(F32, queries=96, heads=4, key_heads=2, size=16)

off_the_gpu = pytest.mark.backends("cpu", "xla")


def attention(**options):
    return functools.partial(
        jaxflash.dot_product_attention, is_causal=True, return_max_logits=True, **options
    )


def assert_right(results, arrays=QKV, **options):
    actual = dict(zip(("output", "max_logits"), jax.device_get(results), strict=True))
    assert_all_close(actual, expect(*arrays, is_causal=True, **options))


def test_they_follow_the_log_sum_exp_with_no_batch_axis_too():
    results = attention(return_residual=True)(*(x[0] for x in QKV))
    actual = {n: x[None] for n, x in zip(("output", "lse", "max_logits"), results, strict=True)}
    assert_all_close(actual, expect(*(x[:1] for x in QKV), is_causal=True))


@pytest.mark.exhaustive(on="xla")
@off_the_gpu
def test_they_are_constants_to_every_derivative(backend):
    attend = attention(implementation=backend)

    def loss(query, weight):
        output, largest = attend(query, *QKV[1:])
        return (output**2).sum() + weight * largest.sum(), (output, largest)

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    (plain, _), (weighted, results) = gradient(QKV[0], 0.0), gradient(QKV[0], 5.0)
    assert_right(results)
    np.testing.assert_array_equal(plain, weighted)

    results, (output, largest) = jax.jit(lambda *x: jax.jvp(attend, x, x))(*QKV)
    assert_right(results)
    assert output.any() and not largest.any()

    second = jax.jit(lambda x: jax.jvp(lambda y: gradient(y, 5.0), (x,), (x,))[1])
    product, (_, largest) = second(QKV[0])
    assert product.any() and not largest.any()


def test_a_checkpoint_saves_them():
    @functools.partial(jax.checkpoint, policy=jaxflash.checkpoint_policy)
    def loss(*arrays):
        output, largest = attention()(*arrays)
        return (output / largest[..., None]).sum()

    found = native_calls(lowered_text(jax.value_and_grad(loss), *QKV, platform="cpu"))
    assert [call.kind for call in found] == ["forward", "backward"]


@pytest.mark.parametrize("is_used", [False, True])
def test_kernels_give_them_only_if_they_are_used(is_used):
    def step(arrays, call):
        results = attention()(*arrays), jaxflash.paged_attention(**call, return_max_logits=True)
        return results if is_used else [output for output, _ in results]

    text = lowered_text(step, QKV, paging.problem(BF16, (9, 30)), platform="cpu")
    assert ["max_logits" in call.results for call in native_calls(text)] == [is_used] * 2


def test_vmap():
    queries = np.stack([QKV[0], -QKV[0]])
    results = jax.vmap(attention(), (0, None, None))(queries, *QKV[1:])
    for index, query in enumerate(queries):
        assert_right([x[index] for x in results], (query, *QKV[1:]))


def test_export_with_symbolic_sizes():
    types = jax.export.symbolic_args_specs(QKV, "b, t, ...")
    exported = jax.export.export(jax.jit(attention()), platforms=("cpu", "cuda"))(*types)
    assert_right(exported.call(*QKV))


@off_the_gpu
def test_no_keys(backend):
    options = dict(implementation=backend, sinks=normal(7, 4))
    _, largest = attention(**options)(QKV[0], *(x[:, :0] for x in QKV[1:]))
    np.testing.assert_array_equal(largest, np.full((2, 96, 4), -np.inf, F32), strict=True)


def test_a_negative_window_gives_nan():
    _, largest = jax.jit(lambda side: attention(local_window_size=side)(*QKV))(-1)
    assert jnp.isnan(largest).all()


@pytest.mark.covering
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("spec", "options", "expected"),
    [
        (P("x", None, "y"), {}, set()),
        (P(None, ("x", "y")), dict(local_window_size=9), {"collective-permute"}),
    ],
    ids=["heads", "halo"],
)
def test_meshes(kind, spec, options, expected):
    arrays = mods.put(make_mesh(kind, x=2, y=2), QKV, [spec] * 3)
    compiled = jax.jit(attention(**options)).lower(*arrays).compile()
    assert set(collectives(compiled.as_text())) == expected
    assert_right(compiled(*arrays), **options)


@pytest.mark.usual("True")
@pytest.mark.parametrize("zigzag", [False, True])
def test_a_ring(zigzag):
    function = rings.whole(rings.with_shard_map(rings.ring_mesh(4)), zigzag=zigzag)
    options = dict(is_causal=True, sinks=normal(7, 4) + 5, query_seq_lengths=int32(96, 50))
    rings.check_ring(function, *rings.small(F32), return_max_logits=True, **options)


def test_forward_mode_round_a_ring():
    wrap = rings.with_shard_map(rings.ring_mesh(2))
    function = rings.whole(wrap, is_causal=True, return_max_logits=True)
    results, (output, largest) = jax.jit(lambda *x: jax.jvp(function, x, x))(*QKV)
    assert_right(results)
    assert output.any() and not largest.any()
