"""`jax_debug_nans` and `jax_debug_infs` stop at real faults, and at nothing else."""

import contextlib
import functools

import jax
import numpy as np
import pytest

import jaxflash
from tests.support import paging
from tests.support.cases import DROPOUT_KEY, F16, F32, assert_all_close, expect, int32, tokens
from tests.support.rings import documents, ring_mesh, whole, with_shard_map

ARRAYS = tokens(F32, queries=8, size=8)
HUGE = tuple(np.full_like(array, 1e30) for array in ARRAYS)
EMPTY_ROWS = dict(key_value_seq_lengths=int32(0, 5))


def without_jit(function):
    def call(*arguments):
        with jax.disable_jit():
            return function(*arguments)

    return call


each_mode = pytest.mark.parametrize(
    "mode", [lambda function: function, jax.jit, without_jit], ids=["eager", "jit", "disable_jit"]
)
on_portable_backends = pytest.mark.backends("cpu", "sm80", "xla")


def attention(backend, **options):
    return functools.partial(jaxflash.dot_product_attention, implementation=backend, **options)


def pulled_back(function):
    return lambda cotangent, *arrays: jax.vjp(function, *arrays)[1](cotangent)


def ring(**options):
    return whole(with_shard_map(ring_mesh(2)), is_causal=True, **options)


@contextlib.contextmanager
def stops_at(value, source):
    with (
        jax.debug_nans(value == "nan"),
        jax.debug_infs(value == "inf"),
        pytest.raises(FloatingPointError, match=rf"(?i)invalid value \({value}\).*{source}"),
    ):
        yield


@each_mode
@on_portable_backends
def test_nan_in_the_forward_pass(backend, mode):
    function = mode(attention(backend))
    for _ in range(2):  # JAX dispatches the second call another way.
        function(*ARRAYS)
        with stops_at("nan", "jaxflash_forward"):
            function(*HUGE)


@pytest.mark.usual("eager", on="xla")
@each_mode
@on_portable_backends
def test_nan_in_the_backward_pass(backend, mode):
    with stops_at("nan", "jaxflash_backward"):
        mode(pulled_back(attention(backend)))(HUGE[2], *ARRAYS[:2], HUGE[2])


@pytest.mark.numerics
@on_portable_backends
def test_an_infinite_output(backend):
    """Dropout's factor takes it beyond float16."""
    query, key, value = (array.astype(F16) for array in ARRAYS)
    with stops_at("inf", "jaxflash_forward, in its output"):
        function = attention(backend, dropout_rate=0.5, dropout_key=DROPOUT_KEY)
        function(query, key, np.full_like(value, 65504))


@pytest.mark.usual("disable_jit", on="xla")
@each_mode
@on_portable_backends
def test_an_empty_row_is_no_fault(backend, mode):
    function = attention(backend, **EMPTY_ROWS)
    expected = expect(*ARRAYS, cotangent=ARRAYS[2], **EMPTY_ROWS)
    with jax.debug_nans(True):
        gradients = mode(pulled_back(function))(ARRAYS[2], *ARRAYS)
        with jax.debug_infs(True):
            output = mode(function)(*ARRAYS)
    names = ("output", "query", "key", "value")
    assert_all_close(dict(zip(names, jax.device_get((output, *gradients)), strict=True)), expected)


@each_mode
@on_portable_backends
def test_an_empty_rows_lse_is_an_infinity_like_any_other(backend, mode):
    with stops_at("inf", ""):
        mode(attention(backend, return_residual=True, **EMPTY_ROWS))(*ARRAYS)


@pytest.mark.usual("jit", on="xla")
@each_mode
@on_portable_backends
def test_paged_attention(backend, mode):
    call = jax.tree.map(np.nan_to_num, paging.problem(F32, contexts=(0, 20), size=8))
    function = mode(lambda call: jaxflash.paged_attention(**call, implementation=backend))
    with jax.debug_nans(True), jax.debug_infs(True):
        output = np.asarray(function(call))
    assert_all_close({"output": output}, paging.expect(call))
    huge = {name: np.full_like(call[name], 1e30) for name in ("query", "key_cache")}
    with stops_at("nan", "jaxflash_paged"):
        function(call | huge)


def test_nan_in_a_ring():
    with stops_at("nan", ""):
        jax.jit(ring())(*HUGE)
    with stops_at("nan", ""):
        jax.jit(pulled_back(ring()))(HUGE[2], *ARRAYS[:2], HUGE[2])
    with stops_at("nan", ""):
        jax.jit(lambda *pair: jax.jvp(ring(), *pair)[1])((*ARRAYS[:2], HUGE[2]), HUGE)


def test_an_empty_row_is_no_fault_in_a_ring():
    ids = documents(8)
    step = jax.jit(pulled_back(functools.partial(ring(), segment_ids=ids)))
    with jax.debug_nans(True), jax.debug_infs(True):
        gradients = jax.device_get(step(ARRAYS[2], *ARRAYS))
    expected = expect(*ARRAYS, cotangent=ARRAYS[2], segment_ids=ids, is_causal=True)
    assert_all_close(dict(zip(("query", "key", "value"), gradients, strict=True)), expected)
