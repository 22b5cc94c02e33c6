"""The plain causal zigzag ring, which takes a trip of its own."""

import collections
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support.cases import BF16, F16, F32, TOKENS, normal, tokens
from tests.support.programs import make_mesh
from tests.support.rings import (
    LENGTH,
    check_ring,
    documents,
    ring_mesh,
    small,
    training_step,
    whole,
    with_leading_axis,
    with_shard_map,
)

causal = partial(whole, zigzag=True)
three = with_shard_map(ring_mesh(3))


@pytest.mark.numerics
@pytest.mark.usual("bfloat16")
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_eight_devices(dtype):
    check_ring(causal(with_shard_map()), *small(dtype), is_causal=True)


@pytest.mark.numerics
def test_more_steps_than_may_wait():
    check_ring(causal(with_leading_axis(jax.vmap, 12)), *small(BF16), is_causal=True)


@pytest.mark.usual("None-all")
@pytest.mark.parametrize("wrt", [(*TOKENS, "sinks", "scale"), ("sinks",)], ids=["all", "sinks"])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_sinks_a_scale_and_a_softcap(implementation, wrt):
    options = dict(sinks=np.array([0.5, -np.inf, np.inf, 2], F32), scale=np.array(0.3, F32))
    ring = causal(three, implementation=implementation)
    check_ring(ring, *small(F32), wrt=wrt, is_causal=True, softcap=2.0, **options)


@pytest.mark.usual("left side", "slopes")
@pytest.mark.parametrize(
    "options",
    [
        dict(local_window_size=(LENGTH - 2, 0)),
        dict(query_offset=1),
        dict(alibi_slopes=normal(6, (4,)) / 9),
        dict(segment_ids=documents(LENGTH)),
    ],
    ids=["left side", "offset", "slopes", "documents"],
)
def test_options_that_depend_on_the_place(options):
    check_ring(causal(with_shard_map(ring_mesh(2))), *small(F32), is_causal=True, **options)


def test_the_largest_logits_and_forward_mode():
    def results(attention, *arrays):
        return jax.jvp(partial(attention, is_causal=True, return_max_logits=True), arrays, arrays)

    functions = causal(three), jaxflash.dot_product_attention
    actual, expected = (jax.jit(partial(results, f))(*small(F32)) for f in functions)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


def test_a_nan_key_reaches_only_the_queries_that_see_it():
    query, key, value = map(np.array, small(F32))
    key[:, 64] = np.nan
    output = jax.jit(causal(three, is_causal=True))(query, key, value)
    assert np.isfinite(output[:, :64]).all()
    assert np.isnan(output[:, 64:]).all()


def test_explicit_axes_beside_the_ring():
    mesh = make_mesh("explicit", data=2, ring=2, model=2)
    arrays = small(F32)
    split = jax.device_put(arrays, NamedSharding(mesh, P("data", "ring", "model")))
    ring = causal(with_shard_map(mesh, axis_names={"ring"}), is_causal=True)
    expected = training_step(partial(jaxflash.dot_product_attention, is_causal=True))(*arrays)
    with jax.set_mesh(mesh):
        actual = jax.jit(training_step(ring))(*split)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


def trips(jaxpr):
    if any(equation.primitive.name == "ppermute" for equation in jaxpr.eqns):
        yield jaxpr
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from trips(inner)


def test_transfers_keep_step_with_the_kernels():
    """A kernel runs beside the transfers of its step, and those wait for the kernel before."""
    ring = partial(jaxflash.ring_attention, axis_name="ring", is_causal=True, zigzag=True)
    trace = jax.make_jaxpr(training_step(ring), axis_env=[("ring", 4)])
    forward, backward = trips(trace(*tokens(BF16, queries=8)).jaxpr)
    for jaxpr, expected in ((forward, [2, 2, 2, 0]), (backward, [2, 2, 4, 2, 2])):
        after, kernels, sends = collections.defaultdict(set), [], collections.Counter()
        for equation in jaxpr.eqns:
            earlier = set().union(*(after[id(variable)] for variable in equation.invars))
            kernels_before = sum(kind == "kernel" for kind, _ in earlier)
            if equation.primitive.name.startswith("jaxflash"):
                assert ("send", len(kernels)) not in earlier
                earlier.add(("kernel", len(kernels)))
                kernels.append(kernels_before)
            elif equation.primitive.name == "ppermute":
                earlier.add(("send", kernels_before))
                sends[kernels_before] += 1
            after.update({id(variable): earlier for variable in equation.outvars})
        assert kernels == [0, 1, 2, 3]
        assert sends == collections.Counter(dict(enumerate(expected)))


@pytest.mark.gpu
def test_on_a_gpu(device):
    dtype = BF16 if device.compute_capability == "9.0" else F32
    arrays = tokens(dtype, queries=1280, heads=4, key_heads=2)
    check_ring(causal(with_leading_axis(jax.vmap, 4)), *arrays, is_causal=True)
