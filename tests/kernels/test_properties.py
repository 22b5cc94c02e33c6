"""Seeded property tests. A failure prints the draws that led to it."""

import functools
import zlib

import hypothesis
import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support import hostile
from tests.support.cases import (
    BF16,
    DROPOUT_KEY,
    DTYPES,
    F32,
    F64,
    ON_GPU,
    check,
    coin,
    cotangents,
    expect,
    gradients_of,
    normal,
    on_each_kernel,
    quick_compilation,
    run,
    tokens,
)
from tests.support.comparison import assert_close

EXAMPLES = {"cpu": 25, "sm90": 25, "sm80": 25, "xla": 6}  # Each one is a compilation.
USUAL_EXAMPLES = EXAMPLES | {"cpu": 10, "xla": 3}  # without --exhaustive


@pytest.fixture
def explore(request, backend):
    """Runs a function of `draw` on examples that depend on the test's name alone."""
    counts = EXAMPLES if request.config.option.exhaustive else USUAL_EXAMPLES

    def explore(function):
        @hypothesis.seed(zlib.crc32(request.node.name.encode()))
        @hypothesis.settings(
            max_examples=counts[backend],
            phases=[hypothesis.Phase.generate],
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(st.data())
        def examples(data):
            function(lambda label, strategy: data.draw(strategy, label=label))

        examples()

    return explore


def between(low, high):
    """Even over the range, where `st.integers` favours small values."""
    return st.sampled_from(range(low, high + 1))


def lengths(longest):
    edges = [edge + step for edge in range(16, longest, 16) for step in (-1, 0, 1)]
    return st.sampled_from(edges) | between(1, longest)


def integers(count, low, high):
    return st.lists(between(low, high), min_size=count, max_size=count).map(
        lambda values: np.array(values, np.int32)
    )


def broadcasts_to(shape):
    extents = st.tuples(*(st.sampled_from([extent, 1]) for extent in shape))
    return st.builds(lambda kept, rank: kept[-rank:], extents, st.sampled_from([4, 4, 3, 2, 1]))


def draw_tokens(draw, dtype, longest, widest, same_sizes=False):
    key_heads = draw("key heads", between(1, 2))
    size = draw("head size", between(1, widest))
    return tokens(
        dtype,
        batch=draw("batch", between(1, 3)),
        queries=draw("queries", lengths(longest)),
        keys=draw("keys", lengths(longest)),
        heads=key_heads * draw("group", between(1, 3)),
        key_heads=key_heads,
        size=size,
        value_size=size if same_sizes else draw("value size", st.just(size) | between(1, widest)),
    )


def draw_values(draw, inputs, kinds=("wide", "offset", "leading", "ties")):
    """Makes the tokens hostile in some of these ways."""
    query, key, value = inputs
    if "wide" in kinds:
        query *= query.dtype.type(draw("spread", st.sampled_from([1, 3, 12])))
    if "offset" in kinds and draw("has offsets", between(0, 2)) == 2:
        hostile.add_offsets(key, value)
    if "ties" in kinds and draw("has ties", between(0, 2)) == 2:
        key[:] = key[
            :, np.arange(key.shape[1]) % draw("distinct keys", st.sampled_from([1, 3, 70]))
        ]
    if "leading" in kinds and draw("has leaders", between(0, 2)) == 2:
        leaders = draw("leaders", st.lists(between(0, key.shape[1] - 1), min_size=1, max_size=2))
        hostile.make_leaders(query, key, leaders, draw("lead", st.sampled_from([5, 10, 40])))
    return inputs


def spoil_padding(draw, query, key, value, options):
    """Fills whatever must be inert: tokens past a length or with a negative id, and their bias."""
    largest = float(ml_dtypes.finfo(query.dtype).max)
    filling = draw("padding", st.sampled_from([np.nan, np.inf, -largest]))
    ids = options.get("segment_ids", 0)
    padded = [
        (np.arange(x.shape[1]) >= options.get(name, np.full(len(x), x.shape[1]))[:, None])
        | (of < 0)
        for x, name, of in zip(
            (query, key),
            ("query_seq_lengths", "key_value_seq_lengths"),
            ids if isinstance(ids, tuple) else (ids, ids),
            strict=True,
        )
    ]
    options["cotangent"] = cotangents(query, value)[0]
    query[padded[0]] = options["cotangent"][padded[0]] = filling
    key[padded[1]] = value[padded[1]] = filling
    if "lse_cotangent" in options:
        options["lse_cotangent"][padded[0]] = filling
    if (bias := options.get("bias")) is not None:
        pairs = padded[0][:, None, :, None] | padded[1][:, None, None, :]
        bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
        shared = tuple(axis for axis, extent in enumerate(bias.shape) if extent == 1)
        np.copyto(bias, bias.dtype.type(filling), where=pairs.all(shared, keepdims=True))


def draw_options(draw, query, key, names):
    """Some of the options in `names`."""
    batch, queries, heads, _ = query.shape
    keys, real = key.shape[1], F64 if query.dtype == F64 else F32
    pairs = (batch, heads, queries, keys)
    per_head = st.sampled_from([(batch, heads), (heads,)])
    for_jax_nn = names == JAX_NN_OPTIONS
    side = between(0, keys) if for_jax_nn else between(0, keys) | st.none()

    def segment_ids():
        changes = draw("chance of a new id", st.sampled_from([0.01, 0.05, 1]))
        ids = np.cumsum(coin(8, (batch, max(queries, keys)), changes), axis=1, dtype=np.int32)
        ids = ids if draw("ids rise", st.booleans()) else (ids * 5 + 1) % 7 % 4 - 1
        return ids if queries == keys else (ids[:, :queries], ids[:, :keys])

    def bias():
        dtype = draw("bias dtype", st.sampled_from([query.dtype, real]))
        array = normal(6, draw("bias", broadcasts_to(pairs)), dtype)
        if not for_jax_nn and draw("bias has a finite fill", st.booleans()):
            # Scores as wide as these could survive beside -1e9, and then rounding would decide.
            lowest = float(ml_dtypes.finfo(dtype).min)
            fill = max(draw("fill", st.sampled_from([-1e18, lowest])), lowest)
            array[coin(11, array.shape) | coin(12, (*array.shape[:-1], 1), 0.3)] = fill
        return array

    def scale():
        value = draw("scale", st.sampled_from([0.3, 0.02, -0.1]))
        is_traced = not for_jax_nn and draw("scale is traced", st.booleans())
        return np.array(value, real) if is_traced else value

    makers = dict(
        bias=bias,
        mask=lambda: coin(7, draw("mask", broadcasts_to(pairs)), 0.8),
        scale=scale,
        is_causal=lambda: True,
        query_seq_lengths=lambda: draw("query lengths", integers(batch, 0, queries + 2)),
        key_value_seq_lengths=lambda: draw("key lengths", integers(batch, 0, keys + 2)),
        local_window_size=lambda: draw("window", st.tuples(side, side) | side),
        query_offset=lambda: draw("offset", between(-40, keys) | integers(batch, -queries, keys)),
        segment_ids=segment_ids,
        softcap=lambda: draw("softcap", st.sampled_from([1.0, 30.0])),
        alibi_slopes=lambda: normal(9, draw("slopes", per_head), real, 0.3) ** 2,
        sinks=lambda: normal(10, heads, real, 3),
        dropout_rate=lambda: 0.25,
        deterministic_backward=lambda: True,
        lse_cotangent=lambda: cotangents(query, query)[1],
    )
    options = {name: makers[name]() for name in names if draw(f"has {name}", st.booleans())}
    return options | (dict(dropout_key=DROPOUT_KEY) if "dropout_rate" in options else {})


JAX_NN_OPTIONS = (
    *("bias", "mask", "scale", "is_causal", "local_window_size"),
    *("query_seq_lengths", "key_value_seq_lengths"),
)
ALL_OPTIONS = (
    *JAX_NN_OPTIONS,
    *("query_offset", "segment_ids", "softcap", "alibi_slopes", "sinks", "dropout_rate"),
    *("deterministic_backward", "lse_cotangent"),
)


def draw_dtype(draw, backend, dtype):
    """Any of those that the same kernels serve."""
    choices = DTYPES if backend not in ON_GPU else DTYPES[:2] if dtype == BF16 else DTYPES[2:]
    return draw("dtype", st.sampled_from(choices))


@on_each_kernel
def test_shapes(backend, dtype, explore):
    @explore
    def _(draw):
        inputs = draw_tokens(draw, draw_dtype(draw, backend, dtype), longest=400, widest=256)
        options = draw_options(draw, *inputs[:2], ("is_causal", "deterministic_backward"))
        check(backend, *draw_values(draw, inputs), wide_softmax=True, **options)


@on_each_kernel
def test_combinations_of_options(backend, dtype, explore):
    @explore
    def _(draw):
        widest = 256 if backend in ON_GPU else 48  # Only the GPU's tiles depend on the head size.
        inputs = draw_tokens(draw, draw_dtype(draw, backend, dtype), longest=250, widest=widest)
        options = draw_options(draw, *inputs[:2], ALL_OPTIONS)
        wrt = [name for name in gradients_of(options) if draw(f"wants {name}", between(0, 3)) < 3]
        spoil_padding(draw, *draw_values(draw, inputs), options)
        check(backend, *inputs, wrt=wrt, wide_softmax=True, **options)


@on_each_kernel
def test_calls_that_jax_nn_accepts(backend, dtype, explore):
    """`jax.nn` runs in float32 on the CPU. Queries that see no key differ by design."""

    @explore
    def _(draw):
        inputs = draw_tokens(draw, dtype, longest=150, widest=48, same_sizes=True)
        inputs = draw_values(draw, inputs, ("wide", "ties"))
        options = draw_options(draw, *inputs[:2], JAX_NN_OPTIONS)
        with jax.default_device(jax.devices("cpu")[0]), jax.numpy_dtype_promotion("standard"):
            call = functools.partial(jax.nn.dot_product_attention, **options)
            call = jax.jit(call, compiler_options=quick_compilation(inputs[0]))
            theirs = np.asarray(call(*(array.astype(F32) for array in inputs)), F64)
        actual = run(backend, *inputs, wrt=(), **options)
        expected = expect(*inputs, **options)
        sees_a_key = np.isfinite(expected["lse"].exact)[..., None]
        # So the reference reads the arguments as jax.nn does, and we are as close as the rule asks.
        np.testing.assert_allclose(theirs * sees_a_key, expected["output"].exact, atol=1e-4)
        assert_close(actual["output"], expected["output"])
