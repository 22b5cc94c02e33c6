"""Makes inputs, runs a call with its gradients in one compilation, and holds it to the reference.

check(backend, *tokens(np.float32, queries=65, keys=130), is_causal=True)
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support import reference
from tests.support.comparison import assert_close, relative_errors

BF16, F16, F32, F64 = (np.dtype(t) for t in (jnp.bfloat16, np.float16, np.float32, np.float64))
DTYPES = (BF16, F16, F32, F64)
FP8 = np.dtype(jnp.float8_e4m3fn)
TOKENS = ("query", "key", "value")
DIFFERENTIABLE = (*TOKENS, "bias", "scale", "sinks", "alibi_slopes")
DROPOUT_KEY = np.array([0, 7], np.uint32)  # in the legacy form, which needs no device

# The 16-bit types and float32 have Hopper's kernels and the portable ones. float64 has one set,
# which either name gives; "sm80" runs on every GPU.
ON_GPU = ("sm90", "sm80")
NATIVE_KERNELS = (("cpu", F32), ("sm90", BF16), ("sm90", F32), ("sm80", BF16), ("sm80", F32))
KERNELS = (*NATIVE_KERNELS, ("xla", F32))
EACH_DTYPE = (
    *(("sm90", dtype) for dtype in (BF16, F16, F32)),
    *itertools.product(("cpu", "sm80", "xla"), DTYPES),
)


def on(pairs):
    return pytest.mark.parametrize(("backend", "dtype"), pairs, ids=str)


on_native_kernels = on(NATIVE_KERNELS)
on_each_kernel = on(KERNELS)
on_each_dtype = on(EACH_DTYPE)
# For what has no `implementation`.
on_each_device = pytest.mark.parametrize(
    "where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def normal(seed, shape, dtype=F32, deviation=1.0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * deviation).astype(dtype)


def coin(seed, shape, chance=0.5):
    return np.asarray(np.random.default_rng(seed).random(shape) < chance)


def int32(*values):
    return np.array(values, np.int32)


def runs(*rows):
    """Segment ids `[B,T]` from each row's document lengths."""
    return np.stack([np.repeat(np.arange(len(row), dtype=np.int32), row) for row in rows])


def tokens(
    dtype, batch=2, queries=150, keys=None, heads=2, key_heads=None, size=64, value_size=None
):
    """A random query, key and value."""
    keys = queries if keys is None else keys
    key_heads = heads if key_heads is None else key_heads
    return (
        normal(1, (batch, queries, heads, size), dtype),
        normal(2, (batch, keys, key_heads, size), dtype),
        normal(3, (batch, keys, key_heads, value_size or size), dtype),
    )


def cotangents(query, value):
    """Random cotangents for the output and the log-sum-exp."""
    rows = query.shape[:-1]
    return (
        normal(4, (*rows, value.shape[-1]), query.dtype),
        normal(5, rows, F64 if query.dtype == F64 else F32),
    )


def quick_compilation(query):
    """On the CPU, optimising a small problem's machine code takes far longer than running it."""
    is_on_cpu = getattr(jax.config.jax_default_device, "platform", None) == "cpu"
    return {"xla_backend_optimization_level": 0} if is_on_cpu and query.size < 2**20 else {}


def _jit(function, structure, wrt, compiler_options, *static):
    """`static` has the arguments' leaves, with None in place of each array."""

    @functools.partial(jax.jit, compiler_options=dict(compiler_options))
    def results(arrays, cotangent, lse_cotangent):
        leaves = (x if known is None else known for known, x in zip(static, arrays, strict=True))
        arguments = jax.tree.unflatten(structure, leaves)

        def call(wanted):
            output, lse, *more = function(**arguments | wanted, return_residual=True)
            rows = dict(zip(("lse", "max_logits"), (lse, *more), strict=False))
            return (output, None if lse_cotangent is None else lse), rows

        wanted = {name: arguments[name] for name in wrt}
        if not wanted:
            (output, _), rows = call({})
            return {"output": output, **rows}
        (output, _), pullback, rows = jax.vjp(call, wanted, has_aux=True)
        return {"output": output, **rows, **pullback((cotangent, lse_cotangent))[0]}

    return results


_shared_jit = functools.lru_cache(maxsize=128, typed=True)(_jit)


def prepare(function, arguments, wrt, cotangent, lse_cotangent):
    """Jits `function`, with its arrays traced and all else static; returns a call to repeat.

    On the CPU, calls that differ only in their arrays' values share a compilation. On a GPU they do
    not, since a replayed CUDA graph would keep the tile sizes of an earlier test.
    """
    if isinstance(function, functools.partial) and not function.args:
        function, arguments = function.func, function.keywords | arguments
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [x if isinstance(x, np.ndarray | jax.Array) else None for x in leaves]
    static = [x if array is None else None for x, array in zip(leaves, arrays, strict=True)]
    options = quick_compilation(arguments["query"])
    jit = _shared_jit if options else _jit
    results = jit(function, structure, tuple(wrt), tuple(options.items()), *static)

    def repeatable():
        with jax.enable_x64(arguments["query"].dtype == F64 or jax.config.jax_enable_x64):
            return jax.device_get(results(arrays, cotangent, lse_cotangent))

    return repeatable


def run(backend, query, key, value, *, wrt=TOKENS, cotangent=None, lse_cotangent=None, **options):
    """The "output", the "lse", any "max_logits", and the gradients that `wrt` names."""
    function = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    cotangent = cotangents(query, value)[0] if cotangent is None else cotangent
    arguments = dict(query=query, key=key, value=value, **options)
    if query.shape[1] < key.shape[1]:  # where jaxflash does not assume the reference's default
        arguments.setdefault("query_offset", 0)
    return prepare(function, arguments, wrt, cotangent, lse_cotangent)()


def without_flags(options):
    """Those that change no value."""
    flags = ("deterministic_backward", "batch_invariant", "return_max_logits")
    return {name: value for name, value in options.items() if name not in flags}


def expect(query, key, value, *, dropout_key=None, **options):
    """What the reference gives for the arguments of `run`."""
    options = without_flags(options)
    if options.get("cotangent") is None:
        options["cotangent"] = cotangents(query, value)[0]
    if options.get("dropout_rate"):
        shape = (query.shape[0], query.shape[2], query.shape[1], key.shape[1])
        options["dropout_keeps"] = dropout_keeps(dropout_key, options["dropout_rate"], shape)
    return reference.attention(query, key, value, **options)


def assert_all_close(actual, expected):
    """Reports every result that is wrong, since which ones are tells where the fault lies."""
    __tracebackhide__ = True
    failures, right = [], []
    for name in actual:
        try:
            assert_close(actual[name], expected[name])
            right.append(name)
        except AssertionError as failure:
            failures.append(str(failure))
    if failures:
        raise AssertionError("\n".join([*failures, f"right: {', '.join(right) or 'nothing'}"]))


def check(backend, query, key, value, *, wrt=TOKENS, wide_softmax=False, **options):
    actual = run(backend, query, key, value, wrt=wrt, **options)
    assert_all_close(actual, expect(query, key, value, wide_softmax=wide_softmax, **options))
    return actual


def check_as_unfused(backend, query, key, value, **options):
    """Holds each result's error, as a norm, to twice unfused attention's, and returns them."""
    actual = run(backend, query, key, value, **options)
    expected = expect(query, key, value, wide_softmax=True, **options)
    errors = {name: relative_errors(actual[name], expected[name]) for name in ("output", *TOKENS)}
    report = [f"{name} {ours:.2e}, unfused {plain:.2e}" for name, (ours, plain) in errors.items()]
    assert all(ours <= 2 * plain for ours, plain in errors.values()), "; ".join(report)
    assert_all_close(actual, expected)
    return {name: ours for name, (ours, _) in errors.items()}


def gradients_of(options):
    """Every argument of a call that has a gradient."""
    return (*TOKENS, *(n for n in DIFFERENTIABLE if isinstance(options.get(n), np.ndarray)))


def sample_rows(query, value, count):
    """Some queries, and a cotangent that is zero on the others, so that they decide dk and dv."""
    rows = np.unique(np.linspace(0, query.shape[1] - 1, count).astype(int))
    cotangent = np.zeros((*query.shape[:-1], value.shape[-1]), query.dtype)
    cotangent[:, rows] = cotangents(query[:, rows], value)[0]
    return rows, cotangent


def assert_rows_close(actual, rows, query, key, value, cotangent, **options):
    """Holds a call too long for the dense reference to the reference of `rows` alone."""
    positions = np.arange(query.shape[1]) + np.atleast_2d(options.get("query_offset", 0))
    options["query_offset"] = positions[:, rows] - np.arange(len(rows))
    if (ids := options.get("segment_ids")) is not None:
        of_query, of_key = ids if isinstance(ids, tuple) else (ids, ids)
        options["segment_ids"] = (of_query[:, rows], of_key)
    if "mask" in options:
        options["mask"] = options["mask"][..., rows, :]
    expected = expect(query[:, rows], key, value, cotangent=cotangent[:, rows], **options)
    sampled = {name: actual[name][:, rows] for name in ("output", "lse", "query")}
    assert_all_close({**actual, **sampled}, expected)
    assert not np.delete(actual["query"], rows, axis=1).any(), "dq is not zero where do is"
    assert np.isfinite(actual["output"]).all()


def check_rows(backend, query, key, value, *, count=48, **options):
    rows, cotangent = sample_rows(query, value, count)
    actual = run(backend, query, key, value, cotangent=cotangent, **options)
    assert_rows_close(actual, rows, query, key, value, cotangent, **options)


def observe_dropout(backend, dtype, dropout_key, rate, shape):
    """The pattern `[B,N,T,S]`, read off a call whose values are the identity matrix."""
    batch, heads, queries, keys = shape
    output = run(
        backend,
        np.zeros((batch, queries, heads, 8), dtype),
        np.zeros((batch, keys, 1, 8), dtype),
        np.broadcast_to(np.eye(keys, dtype=dtype)[:, None], (batch, keys, 1, keys)),
        wrt=(),
        cotangent=0,
        dropout_rate=rate,
        dropout_key=dropout_key,
    )["output"]
    return output.transpose(0, 2, 1, 3) != 0


def dropout_keeps(dropout_key, rate, shape):
    """The corner of a larger pattern on the CPU, which every call with this key must agree with."""
    larger = tuple((n // step + 1) * step for n, step in zip(shape, (3, 5, 64, 256), strict=True))
    words = tuple(np.asarray(jax.random.key_data(dropout_key)).tolist())
    return _cpu_dropout(words, rate, larger)[tuple(slice(n) for n in shape)]


@functools.lru_cache(maxsize=8)
def _cpu_dropout(words, rate, shape):
    with jax.default_device(jax.devices("cpu")[0]):
        dropout_key = jax.random.wrap_key_data(np.array(words, np.uint32))
        return observe_dropout("cpu", F32, dropout_key, rate, shape)
