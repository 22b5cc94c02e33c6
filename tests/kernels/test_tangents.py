"""The GPU's kernels for forward mode."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._native import loader
from tests.support import emulation, hostile, tangents
from tests.support.cases import BF16, F16, F32, F64, assert_all_close, int32, normal, runs, tokens
from tests.support.options import OPTIONS, options_for
from tests.support.programs import lowered_text

on_tensor_cores = pytest.mark.backends("sm90", "sm80")
each_narrow_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)


@on_tensor_cores
@pytest.mark.parametrize("name", OPTIONS)
def test_options(backend, name):
    arrays = tokens(BF16, queries=150, keys=215, key_heads=1)
    tangents.check(backend, arrays, **options_for(name, *arrays[:2]))


@pytest.mark.sanitize
@on_tensor_cores
@pytest.mark.parametrize(
    ("dtype", "sizes", "name"),
    [
        pytest.param(BF16, (64, 64), "all_intervals", marks=pytest.mark.emulate),
        (F16, (40, 33), "causal"),
        (BF16, (72, 72), "full"),
        (F16, (128, 128), "sinks"),
        (BF16, (128, 128), "everything"),
        (BF16, (192, 128), "window"),
        (F16, (256, 200), "alibi"),
        (BF16, (256, 256), "everything"),
    ],
    ids=str,
)
def test_head_sizes(backend, dtype, sizes, name):
    arrays = tokens(dtype, queries=135, keys=203, size=sizes[0], value_size=sizes[1])
    tangents.check(backend, arrays, **options_for(name, *arrays[:2]))


@on_tensor_cores
@pytest.mark.parametrize(
    "shape",
    [
        dict(queries=1, keys=600, heads=4, key_heads=2),
        dict(queries=140, keys=1),
        pytest.param(dict(batch=3, queries=520, heads=12, key_heads=4), marks=pytest.mark.heavy),
    ],
    ids=["one query", "one key", "many items"],
)
def test_shapes(backend, shape):
    arrays = tokens(BF16, **shape)
    tangents.check(backend, arrays, is_causal=True, query_offset=arrays[1].shape[1] // 2)


@on_tensor_cores
@each_narrow_dtype
@pytest.mark.parametrize("direction", ["random", "radial"])
@pytest.mark.parametrize("kind", ["spread", "offsets", "first", "last", "tied"])
def test_terms_that_cancel(backend, dtype, direction, kind):
    """In each case but the first, and along the tokens themselves, a row's ds has a large mean."""
    query, key, value = arrays = tokens(dtype, batch=1, queries=128, keys=512, heads=1)
    if kind == "spread":
        query[:] = 6 * query.astype(F32)
    elif kind == "offsets":
        hostile.add_offsets(key, value)
    else:
        hostile.make_leaders(query, key, {"first": [0], "last": [-1], "tied": [5, -70]}[kind], 10)
    dq, dk, _ = arrays if direction == "radial" else tangents.directions(arrays)
    tangents.check(backend, arrays, (dq, dk, np.zeros_like(value)))


@on_tensor_cores
@pytest.mark.parametrize("hidden", [-1e9, np.finfo(F32).min])
def test_rows_under_a_huge_bias(backend, hidden):
    bias = np.where(np.tri(70, 200, -3, bool), 0, hidden).astype(F32)
    tangents.check(backend, tokens(BF16, batch=1, queries=70, keys=200), bias=bias)


@on_tensor_cores
def test_an_infinite_sink_takes_everything(backend):
    sinks = np.array([np.inf, 1], F32)
    tangents.check(backend, tokens(BF16, batch=1, queries=70), sinks=sinks)


@on_tensor_cores
def test_functions(backend):
    arrays = tokens(BF16, batch=1, queries=150)
    changes, table = tangents.directions(arrays), normal(6, 150)
    actual = tangents.run(
        backend,
        arrays,
        changes,
        mask_mod=lambda b, h, q, k: (k < 4) | (k // 40 == q // 40),
        score_mod=lambda score, b, h, q, k: 2 * jnp.tanh(score / 2) + jnp.asarray(table)[k],
    )
    q, k = np.indices((150, 150))
    options = dict(mask=(k < 4) | (k // 40 == q // 40), softcap=2.0, bias=table)
    assert_all_close(actual, tangents.expected(arrays, changes, **options))


@pytest.mark.sanitize
@on_tensor_cores
@pytest.mark.parametrize("options", [{}, dict(softcap=5.0)], ids=["plain", "general"])
def test_documents_are_isolated(backend, options):
    arrays = tokens(BF16, batch=1, queries=150, heads=1)
    ids = runs((37, 9, 94, 10))
    ids[ids == 3] = -1
    attend = functools.partial(
        jaxflash.dot_product_attention, segment_ids=ids, implementation=backend, **options
    )
    tangent = jax.jit(lambda *x: jax.jvp(attend, x[:3], x[3:])[1])
    inputs = (*arrays, *tangents.directions(arrays))
    clean = np.asarray(tangent(*inputs), F32)
    for index, fill in [*((index, np.nan) for index in range(6)), (4, 3e38), (5, np.inf)]:
        spoiled = [array.copy() for array in inputs]
        spoiled[index][abs(ids) == 1] = fill
        found = np.asarray(tangent(*spoiled), F32)
        np.testing.assert_array_equal(found[ids != 1], clean[ids != 1])
        assert fill == 3e38 or np.isnan(found[ids == 1]).all()


@on_tensor_cores
def test_mapped_tangents_of_the_query_alone(backend):
    query, key, value = arrays = tokens(BF16, batch=1, queries=40)
    attend = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    changes = normal(6, (2, *query.shape), BF16)
    tangent = lambda dq: jax.jvp(lambda q: attend(q, key, value), (query,), (dq,))[1]  # noqa: E731
    for found, dq in zip(jax.device_get(jax.jit(jax.vmap(tangent))(changes)), changes, strict=True):
        wanted = tangents.expected(arrays, (dq, np.zeros_like(key), np.zeros_like(value)))
        assert_all_close({"output": found}, wanted)


@on_tensor_cores
def test_varlen(backend):
    arrays = tokens(BF16, batch=1, queries=150)
    changes, starts = tangents.directions(arrays), int32(0, 37, 46, 150)

    def attend(*arrays):
        packed = (array[0] for array in arrays)
        options = dict(is_causal=True, implementation=backend)
        return jaxflash.varlen_attention(*packed, starts, starts, **options)[None]

    found = jax.device_get(jax.jit(lambda *pair: jax.jvp(attend, *pair)[1])(arrays, changes))
    wanted = tangents.expected(arrays, changes, segment_ids=runs((37, 9, 104)), is_causal=True)
    assert_all_close({"output": found}, wanted)


@on_tensor_cores
def test_the_gradient_of_a_tangent(backend):
    def gradients(implementation, arrays):
        def loss(*arrays):
            attend = functools.partial(
                jaxflash.dot_product_attention, is_causal=True, implementation=implementation
            )
            return jnp.sum(jax.jvp(attend, arrays, arrays)[1].astype(F32) ** 2)

        return np.asarray(jax.jit(jax.grad(loss, (0, 1, 2)))(*arrays), F64)

    arrays = tokens(BF16, batch=1, queries=40)
    exact = gradients("xla", [array.astype(F32) for array in arrays])
    assert np.linalg.norm(gradients(backend, arrays) - exact) <= 2**-6 * np.linalg.norm(exact)


@pytest.mark.emulate
@on_tensor_cores
def test_plain_calls_compile_nothing(backend, request, monkeypatch):
    if not request.config.option.emulator:
        pytest.skip("needs the emulator")
    monkeypatch.setattr(emulation.compiler, "kernel", None)
    attend = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    for dtype, size in ((BF16, 8), (F16, 64), (F16, 96), (BF16, 128)):
        launches = emulation.launches(lambda *x: jax.jvp(attend, x, x), *tokens(dtype, size=size))
        assert re.search(f"{backend}.*Tangent", launches[-1][0])


@pytest.mark.parametrize(
    ("dtype", "moving", "is_fused"), [(BF16, 3, True), (F32, 3, False), (BF16, 4, False)], ids=str
)
def test_the_kernel_takes_the_tokens_tangents_in_16_bits(dtype, moving, is_fused):
    def tangent(*arrays):
        attend = lambda *x: jaxflash.dot_product_attention(*x, *arrays[moving:])  # noqa: E731
        return jax.jvp(attend, arrays[:moving], arrays[:moving])[1]

    text = lowered_text(tangent, *tokens(dtype, queries=8), normal(4, (8, 8), dtype))
    assert (loader.TANGENT_TARGET in text, "dot_general" in text) == (is_fused, not is_fused)
