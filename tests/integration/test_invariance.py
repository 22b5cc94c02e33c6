"""`batch_invariant` under JAX's transformations, on meshes and in layers."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support import mods, paging
from tests.support.cases import BF16, F32, check, int32, tokens
from tests.support.programs import lowered_text, make_mesh, native_calls

QKV = tokens(F32, queries=400, heads=4, key_heads=2, size=16)
OPTIONS = dict(is_causal=True, local_window_size=90, batch_invariant=True)

attention = functools.partial(jaxflash.dot_product_attention, **OPTIONS)


@pytest.mark.backends("cpu", "sm90")
def test_gradients(backend):
    inputs = tokens(BF16, heads=4, key_heads=2, size=128)
    check(backend, *inputs, is_causal=True, batch_invariant=True)


@pytest.mark.parametrize(
    "function",
    [
        jax.vmap(attention),
        lambda *arrays: jax.jvp(attention, arrays, arrays)[0],
        lambda *arrays: jax.export.export(jax.jit(attention))(*arrays).call(*arrays),
        functools.partial(jaxflash.flax_attention, **OPTIONS),
    ],
    ids=["vmap", "jvp", "export", "flax"],
)
def test_transformations_keep_every_bit(function):
    (call,) = native_calls(lowered_text(function, *QKV, platform="cpu"))
    assert call.attributes["batch_invariant"] == "true"
    np.testing.assert_array_equal(jax.jit(function)(*QKV), attention(*QKV))


@pytest.mark.covering
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("x", None, "y"), P(None, ("x", "y"))], ids=["heads", "tokens"])
def test_meshes_keep_every_bit(kind, spec):
    """A halo would move the first key, from which tiles are counted."""
    arrays = mods.put(make_mesh(kind, x=2, y=2), QKV, [spec] * 3)
    np.testing.assert_array_equal(jax.jit(attention)(*arrays), attention(*QKV))


@pytest.mark.parametrize(
    ("shape", "size", "value_size"),
    [
        (dict(size=20, value_size=33), 24, 40),
        (dict(size=72, is_fp8=True), 80, 80),
        (dict(size=64, value_size=20, is_latent=True), 64, 24),
    ],
    ids=["same", "fp8", "latent"],
)
def test_a_gpus_paged_call_is_padded_to_stay_on_the_tensor_cores(shape, size, value_size):
    call = paging.problem(BF16, (9, 30), **shape)
    function = functools.partial(jaxflash.paged_attention, **call, batch_invariant=True)
    (native,) = native_calls(lowered_text(function))
    assert native.attributes["batch_invariant"] == "true"
    assert native.operands["query"] == f"2x1x4x{size}xbf16"
    assert native.results["output"] == f"2x1x4x{value_size}xbf16"
    assert jax.eval_shape(function).shape[-1] == shape.get("value_size", shape["size"])


def test_varlen_keeps_its_flags_on_the_way_to_a_gpus_paged_kernels():
    query, key, value = (x[0] for x in tokens(BF16, queries=5, keys=200, size=20))
    flags = dict(is_causal=True, batch_invariant=True, return_max_logits=True)
    function = functools.partial(jaxflash.varlen_attention, **flags)
    (native,) = native_calls(lowered_text(function, query, key, value, *[int32(0, 2, 5)] * 2))
    assert (native.kind, native.attributes["batch_invariant"]) == ("paged", "true")
    assert native.results["max_logits"] == "1x2x5xf32"
