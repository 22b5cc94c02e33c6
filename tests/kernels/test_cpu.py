"""What is peculiar to the CPU back end: instruction sets, conversions, threads and memory."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._native import loader
from tests.support import reference
from tests.support.cases import (
    BF16,
    DROPOUT_KEY,
    DTYPES,
    F16,
    F32,
    F64,
    assert_all_close,
    check,
    gradients_of,
    int32,
    normal,
    observe_dropout,
    run,
    tokens,
)
from tests.support.options import options_for
from tests.support.programs import run_python

VARIABLE = "JAXFLASH_CPU_INSTRUCTION_SET"
FP8 = np.dtype(jnp.float8_e4m3fn)


def check_options(name, query, key, value):
    options = options_for(name, query, key)
    check("cpu", query, key, value, wrt=gradients_of(options), **options)


@pytest.mark.usual("bfloat16", "float32")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_option_at_once(instruction_set, dtype):
    inputs = tokens(dtype, queries=171, keys=203, heads=4, key_heads=2, size=37, value_size=70)
    check_options("everything", *inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_spoiled_document_changes_no_bit_of_another(instruction_set, dtype):
    arrays = tokens(dtype, batch=1, queries=200, heads=4, key_heads=2, size=37, value_size=70)
    ids = np.repeat(int32(0, 1, 2), (70, 40, 90))[None]
    clean = run("cpu", *arrays, segment_ids=ids)
    for array, fill in zip(arrays, (np.nan, np.inf, -np.inf), strict=True):
        array[0, 70:110, :, -1] = fill
    for name, found in run("cpu", *arrays, segment_ids=ids).items():
        np.testing.assert_array_equal(found[ids != 1], clean[name][ids != 1])
        assert np.isnan(found[ids == 1]).all(), name


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("queries", [1, 70])
def test_a_huge_logit_has_a_probability_of_exactly_one(instruction_set, dtype, queries):
    """With few queries, the two passes take their dot products in different layouts."""
    query, key, value = tokens(dtype, queries=queries, keys=2500, size=37)
    found = run("cpu", query * 1e10, key * 1e10, value, cotangent=np.ones_like(query))
    np.testing.assert_array_equal(found["value"].sum(1), queries)
    assert not found["query"].any() and not found["key"].any()


@pytest.mark.parametrize("name", ["causal", "segments_scattered", "bias_keys", "bias_queries"])
def test_single_options(instruction_set, name):
    check_options(name, *tokens(F32, queries=145, keys=131, size=16))


@pytest.mark.covering
@pytest.mark.parametrize(
    "name",
    [
        "full",
        "window_beyond_keys",
        "key_lengths",
        "segments_scattered",
        "mask",
        "mask_heads",
        "bias",
        "bias_infinite",
        "alibi_offsets",
        "sinks_of_empty_rows",
        "dropout",
        "everything",
    ],
)
@pytest.mark.parametrize(("queries", "heads"), [(2, 4), (11, 26)])
def test_few_queries_against_many_keys(name, queries, heads):
    """Heads share a strip, which is narrow or one of several, and the keys are cut in two."""
    sizes = dict(queries=queries, keys=2100, heads=heads, key_heads=2, size=8)
    query, key, value = tokens(F32, **sizes)
    check("cpu", query, key, value, wrt=(), **options_for(name, query, key))


@pytest.mark.parametrize("queries", [1, 2, 3])
def test_narrow_and_wide_products_agree_bit_for_bit(instruction_set, queries):
    query, key, value = tokens(F32, queries=40, keys=203, size=37, value_size=70)
    many = run("cpu", query, key, value, wrt=())
    few = run("cpu", query[:, :queries], key, value, wrt=())
    for name in many:
        np.testing.assert_array_equal(few[name], many[name][:, :queries], err_msg=name)


def call_paged(query, key_cache, value_cache, block_tables, context_lengths, **others):
    """The causal paged call itself, with a scale of 1/4. The lse has the public layout."""
    operands = dict(query=query, key_cache=key_cache, value_cache=value_cache)
    operands |= dict(block_tables=block_tables, context_lengths=context_lengths, **others)
    entries, queries, heads, _ = query.shape
    results = (
        jax.ShapeDtypeStruct((entries, queries, heads, value_cache.shape[-1]), query.dtype),
        jax.ShapeDtypeStruct((entries, heads, queries), F64 if query.dtype == F64 else F32),
    )
    loader.register()
    with jax.enable_x64(True):
        output, lse = jax.ffi.ffi_call(loader.PAGED_TARGET, results)(
            *operands.values(),
            operands=",".join(operands),
            results="output,lse",
            scale=np.float64(0.25),
            softcap=np.float64(0),
            window_left=np.int64(2**40),
            window_right=np.int64(0),
            architecture=np.int64(0),
        )
        return dict(output=np.asarray(output), lse=np.asarray(lse).transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "page_size"),
    [(BF16, BF16, 16), (F16, FP8, 256), (F32, F32, 1), (F64, F64, 64), (F64, FP8, 4)],
    ids=str,
)
def test_a_ragged_batch_over_a_cache_with_holes(instruction_set, dtype, cache_dtype, page_size):
    starts = int32(2, 3, 3, 153, 100, 160, 161, 164, 165)
    contexts = int32(3300, 70, 300, 9, 2100, 3400, 2, -5)
    batch, keys, total, real = len(contexts), 3328, 170, F64 if dtype == F64 else F32
    query = normal(1, (1, total, 6, 19), dtype)
    key, value = (normal(size, (batch, keys, 2, size), cache_dtype) for size in (19, 35))
    sinks, slopes = normal(2, (batch, 6), real), np.abs(normal(3, (batch, 6), real, 0.01))
    descales = 2 ** (np.arange(2 * batch, dtype=real).reshape(batch, 2) % 3 - 1)  # exact

    order = np.random.default_rng(0).permutation(batch * keys // page_size).astype(np.int32)
    tables = np.argsort(order).astype(np.int32).reshape(batch, -1)
    tables[::2, 2::5], tables[::2, 3::7] = -1, order.size
    present = np.repeat((tables >= 0) & (tables < order.size), page_size, axis=1)
    present &= np.arange(keys) < contexts[:, None]

    def cache(array):
        array = np.where(present[..., None, None], array, np.array(np.nan, array.dtype))
        return array.reshape(order.size, page_size, *array.shape[2:])[order]

    actual = call_paged(
        query,
        cache(key),
        cache(value),
        tables,
        contexts,
        query_starts=starts,
        sinks=sinks,
        alibi_slopes=slopes,
        score_descales=descales,
        value_descales=descales,
    )
    ends = np.maximum.accumulate(starts)
    for b in np.flatnonzero(np.diff(ends)):
        own, length = slice(ends[b], ends[b + 1]), max(contexts[b], 1)
        expected = reference.attention(
            query[:, own],
            *(x[None, b, :length].astype(F64) * descales[b, :, None] for x in (key, value)),
            mask=present[b, :length],
            scale=0.25,
            is_causal=True,
            query_offset=max(contexts[b], 0) - (own.stop - own.start),
            sinks=sinks[b],
            alibi_slopes=slopes[b],
        )
        assert_all_close({name: x[:, own] for name, x in actual.items()}, expected)
    outside = np.r_[: ends[0], ends[-1] : total]
    assert (actual["output"][:, outside] == 0).all() and (
        actual["lse"][:, outside] == -np.inf
    ).all()


def test_every_fp8_value(instruction_set):
    every = np.arange(256, dtype=np.uint8).view(FP8).reshape(1, 1, 1, 256)
    query, key = np.zeros((1, 1, 1, 1), F32), np.zeros((1, 1, 1, 1), FP8)
    actual = call_paged(query, key, every, int32(0)[None], int32(1))
    np.testing.assert_array_equal(actual["output"], every.astype(F32))


def test_decoding_depends_on_neither_the_batch_nor_the_table():
    query, cache = normal(1, (9, 1, 4, 32)), normal(2, (400, 16, 1, 32))
    tables = np.random.default_rng(0).integers(0, 400, (9, 1000), np.int32)
    contexts = np.linspace(5000, 16000, 9).astype(np.int32)
    many = call_paged(query, cache, cache, tables, contexts)
    one = call_paged(query[:1], cache, cache, tables[:1, :313], contexts[:1])
    for name in many:
        np.testing.assert_array_equal(one[name], many[name][:1], err_msg=name)


def test_dropout_pattern(instruction_set):
    patterns = [
        observe_dropout(backend, F32, DROPOUT_KEY, 0.3, (1, 2, 70, 90))
        for backend in ("cpu", "xla")
    ]
    np.testing.assert_array_equal(*patterns)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_half_precision_value_and_every_tie(instruction_set, dtype):
    """Two keys of equal weight give the mean of two values, rounded to nearest even."""
    every = np.arange(2**16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        for step in (0, 1, 3):
            value = np.stack([every, np.roll(every, step)]).view(dtype)
            wide = value.astype(F32)
            expected = ((wide[0] + wide[1]) / 2).astype(dtype).astype(F32)
            flushed = ((wide != 0) & (np.abs(wide) < np.finfo(F32).tiny)).any(0)
            query, key = np.zeros((1, 1, 1), dtype), np.zeros((2, 1, 1), dtype)
            output = jaxflash.dot_product_attention(query, key, value[:, None])
            actual = np.asarray(output).astype(F32).ravel()
            np.testing.assert_array_equal(actual[~flushed], expected[~flushed])


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_exp_and_tanh_are_within_a_few_ulps(instruction_set, dtype, x64):
    eps = np.finfo(dtype).eps
    one, pair = np.ones((1, 1, 1), dtype), np.array([0, 1], dtype).reshape(2, 1, 1)

    x = -np.geomspace(1e-6, 86 if dtype == F32 else 700, 5000).astype(dtype)
    weight = jaxflash.dot_product_attention(x[:, None, None], pair, pair, scale=1.0)
    exact = np.exp(x.astype(np.longdouble))
    np.testing.assert_allclose(np.ravel(weight), exact / (1 + exact), rtol=3 * eps)

    x = np.geomspace(1e-20, 1e4, 5000).astype(dtype) * np.resize(np.array([1, -1], dtype), 5000)
    _, capped = jaxflash.dot_product_attention(
        x[:, None, None], one, one, scale=1.0, softcap=1.0, return_residual=True
    )
    np.testing.assert_allclose(np.ravel(capped), np.tanh(x.astype(np.longdouble)), rtol=3 * eps)


def test_environment_chooses_the_instruction_set():
    code = "import jaxflash; print(jaxflash.describe_backend())"
    assert run_python(code, JAX_PLATFORMS="cpu", **{VARIABLE: "Portable"}) == "cpu (portable)\n"


def test_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "sse9")
    with pytest.raises(ValueError, match=rf"{VARIABLE} is 'sse9'.*choices are .*portable"):
        loader._cpu.__wrapped__()


def test_bits_do_not_depend_on_how_work_is_shared():
    """One key head takes a pass for queries and one for keys; many take a single pass each."""
    inputs = tokens(F32, batch=48, queries=300, heads=2, key_heads=1, size=32)
    cotangent = normal(4, inputs[0].shape)
    many = run("cpu", *inputs, cotangent=cotangent, is_causal=True)
    one = run("cpu", *(x[:1] for x in inputs), cotangent=cotangent[:1], is_causal=True)
    for name in many:
        np.testing.assert_array_equal(one[name], many[name][:1], err_msg=name)


def test_calls_from_many_threads_and_devices_share_the_pool():
    query, key, value = tokens(F32, batch=1, queries=400, heads=4, size=32)

    @jax.jit
    def gradients(query):
        # Independent calls, which XLA may start on the pool's own threads.
        def loss(query, window):
            return jaxflash.dot_product_attention(query, key, value, local_window_size=window).sum()

        return jnp.stack([jax.grad(loss)(query, window) for window in (50, 100, 200, 400)])

    expected = gradients(query)
    copies = [jax.device_put(query, device) for device in jax.devices("cpu")[:4]] * 6
    with ThreadPoolExecutor(12) as threads:
        for result in threads.map(lambda copy: np.asarray(gradients(copy)), copies):
            np.testing.assert_array_equal(result, expected)


def test_hidden_tiles_cost_little():
    length = 4096
    masks = {
        "window": dict(local_window_size=32),
        "segments": dict(segment_ids=np.arange(length, dtype=np.int32)[None] // 64),
        "lengths": dict(key_value_seq_lengths=np.array([64], np.int32)),
        "mask": dict(mask=np.arange(length) < 64),
    }
    inputs = jax.device_put(tokens(F32, batch=1, queries=length, heads=1))

    def seconds(**options):
        def loss(*inputs):
            return jaxflash.dot_product_attention(*inputs, **options).sum()

        step, times = jax.jit(jax.grad(loss, (0, 1, 2))), []
        for _ in range(4):
            start = time.process_time()  # which other processes do not disturb
            jax.block_until_ready(step(*inputs))
            times.append(time.process_time() - start)
        return min(times)

    limit = seconds() / 3
    assert [name for name, options in masks.items() if seconds(**options) >= limit] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_linear_in_length():
    """The scores of this call would take 1,024 MiB."""
    code = """
import re, jax, jax.numpy as jnp, jaxflash
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
x = jnp.ones((1, 16384, 1, 16))
loss = lambda *inputs: jaxflash.dot_product_attention(*inputs, is_causal=True).sum()
step = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()
before = peak()
jax.block_until_ready(step(x, x, x))
print(peak() - before)
"""
    assert int(run_python(code, JAX_PLATFORMS="cpu")) < 64
