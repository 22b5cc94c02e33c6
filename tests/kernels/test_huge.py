"""Arrays and workspaces whose offsets pass 2^31, and positions that pass 2^24, on the GPU."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support.cases import (
    BF16,
    F32,
    TOKENS,
    assert_all_close,
    coin,
    cotangents,
    expect,
    normal,
    tokens,
)

DISTINCT = 5  # batch entries, which repeat to fill the batch
NEEDED_BYTES = 50 * 2**30


def problems():
    """Each one's name, batch size, inputs and options."""
    few = functools.partial(tokens, batch=DISTINCT)
    for dtype in (BF16, F32):
        yield f"one query, {dtype}", 8300, few(dtype, queries=1, heads=16, size=128), {}
        yield f"15 queries, {dtype}", 28_800, few(dtype, queries=15, heads=16, size=72), {}
        inputs = few(dtype, queries=16, keys=1024, heads=1, size=128)
        yield f"2^31 elements of keys, {dtype}", 16_500, inputs, {}
    inputs = few(BF16, queries=1024, keys=16, heads=1, size=128)
    yield "2^31 elements of queries", 16_500, inputs, {}
    pairs = (DISTINCT, 1, 256, 256)
    options = dict(mask=coin(6, pairs), bias=normal(7, pairs, BF16))
    yield "2^31 elements of mask and bias", 33_000, few(BF16, queries=256, heads=1, size=8), options


@functools.partial(jax.jit, static_argnums=(0, 1))
def extremes(backend, batch, arrays):
    """The least and the greatest among the copies of each element of the results."""
    arrays = {name: jnp.tile(x, (batch // DISTINCT, 1, 1, 1)) for name, x in arrays.items()}
    inputs, cotangent = [arrays.pop(name) for name in TOKENS], arrays.pop("cotangent")
    attend = functools.partial(
        jaxflash.dot_product_attention, implementation=backend, return_residual=True, **arrays
    )
    output, pullback, lse = jax.vjp(attend, *inputs, has_aux=True)
    results = dict(zip(TOKENS, pullback(cotangent), strict=True), output=output, lse=lse)
    copies = {name: x.reshape(-1, DISTINCT, *x.shape[1:]) for name, x in results.items()}
    return [{name: extreme(x, 0) for name, x in copies.items()} for extreme in (jnp.min, jnp.max)]


def find_failures(backend):
    failures = []
    for name, batch, inputs, options in problems():
        arrays = dict(zip(TOKENS, inputs, strict=True), **options)
        arrays["cotangent"] = cotangents(inputs[0], inputs[2])[0]
        try:
            expected = expect(**arrays)
            for actual in jax.device_get(extremes(backend, batch, arrays)):
                assert_all_close(actual, expected)
        except (AssertionError, jax.errors.JaxRuntimeError) as failure:
            failures.append(f"{backend}, {name}: {failure}")
    return failures


@pytest.mark.gpu
def test_large_offsets(device, monkeypatch):
    """One by one, in a process that gives its memory back, since other tests share the GPU."""
    if (device.memory_stats() or {}).get("bytes_limit", np.inf) < NEEDED_BYTES:
        pytest.skip("needs 50 GiB of GPU memory")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=0")  # which would copy the buffers
    backends = ["sm80", "sm90"] if device.compute_capability == "9.0" else ["sm80"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        failures = [failure for found in pool.map(find_failures, backends) for failure in found]
    assert not failures, "\n".join(failures)


@pytest.mark.heavy
@pytest.mark.backends("sm90", "sm80")
@pytest.mark.parametrize("is_of_keys", [True, False])
def test_alibi_where_float32_cannot_count_the_tokens(backend, is_of_keys):
    """Far keys come after the near ones, or far queries before them. Neither has any weight."""
    far = 2**25 + 3
    near = tokens(BF16, batch=1, queries=200, keys=400, heads=1, size=8)
    cotangent = cotangents(near[0], near[2])[0]
    options = dict(alibi_slopes=np.array([0.5], F32))
    before, after = (0, far) if is_of_keys else (far, 0)

    @jax.jit
    def step(query, key, value, cotangent):
        def attend(query, key, value):
            query = jnp.pad(query, ((0, 0), (before, 0), (0, 0), (0, 0)))
            key, value = (jnp.pad(x, ((0, 0), (0, after), (0, 0), (0, 0))) for x in (key, value))
            return jaxflash.dot_product_attention(
                query, key, value, query_offset=-before, implementation=backend, **options
            )[:, before:]

        output, pullback = jax.vjp(attend, query, key, value)
        return dict(zip(TOKENS, pullback(cotangent), strict=True), output=output)

    expected = expect(*near, cotangent=cotangent, query_offset=0, **options)
    assert_all_close(step(*near, cotangent), expected)
