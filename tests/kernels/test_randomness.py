"""What must repeat does, and dropout is the same good randomness everywhere."""

import functools

import jax
import numpy as np
import pytest

import jaxflash
from tests.support.cases import (
    DROPOUT_KEY,
    F32,
    TOKENS,
    assert_all_close,
    cotangents,
    dropout_keeps,
    expect,
    gradients_of,
    observe_dropout,
    on_each_dtype,
    on_each_kernel,
    prepare,
    run,
    tokens,
)
from tests.support.options import options_for


@pytest.mark.usual("bias", on="xla")
@on_each_kernel
@pytest.mark.parametrize("name", ["causal", "bias", "everything"])
def test_deterministic_gradients_repeat_bit_for_bit(backend, dtype, name):
    query, key, value = tokens(dtype, queries=200, keys=520, heads=2, key_heads=1, size=32)
    options = dict(query_offset=0, deterministic_backward=True) | options_for(name, query, key)
    function = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    arguments = dict(zip(TOKENS, (query, key, value), strict=True), **options)
    call = prepare(function, arguments, gradients_of(options), cotangents(query, value)[0], None)
    first = call()
    assert_all_close(first, expect(query, key, value, **options))
    for _ in range(4):
        assert [name for name, x in call().items() if x.tobytes() != first[name].tobytes()] == []


@pytest.mark.usual("float32", on="xla")
@on_each_dtype
def test_dropout_pattern_is_the_same_everywhere(backend, dtype):
    shape = (2, 3, 201, 250)
    pattern = observe_dropout(backend, dtype, DROPOUT_KEY, 0.25, shape)
    np.testing.assert_array_equal(pattern, dropout_keeps(DROPOUT_KEY, 0.25, shape))


def test_dropout_key_may_be_typed_or_legacy():
    shape, typed = (1, 1, 40, 40), jax.random.wrap_key_data(DROPOUT_KEY)
    np.testing.assert_array_equal(
        observe_dropout("cpu", F32, typed, 0.25, shape), dropout_keeps(DROPOUT_KEY, 0.25, shape)
    )


def test_dropout_of_nothing_changes_nothing():
    inputs = tokens(F32, queries=40)
    plain, dropped = run("cpu", *inputs), run("cpu", *inputs, dropout_key=DROPOUT_KEY)
    jax.tree.map(np.testing.assert_array_equal, dropped, plain)


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_dropout_is_fair_and_independent(rate):
    keys = (DROPOUT_KEY, DROPOUT_KEY + np.uint32(1))
    keeps = np.stack([observe_dropout("cpu", F32, key, rate, (2, 2, 256, 256)) for key in keys])
    noise = (keeps - (1 - rate)) / np.sqrt(rate * (1 - rate))  # of mean 0 and variance 1

    def assert_chance(values, what):
        assert abs(values.mean()) * np.sqrt(values.size) < 5, what

    assert_chance(noise, "the share that is kept")
    for axis, name in enumerate(("random keys", "batch entries", "heads", "queries", "keys")):
        along = np.moveaxis(noise, axis, 0)
        for lag in (1, 2, 8, 64)[: 1 if axis < 3 else None]:
            assert_chance(along[lag:] * along[:-lag], f"{name} {lag} apart")
    assert_chance(noise[..., 1:, 1:] * noise[..., :-1, :-1], "diagonal neighbours")
    assert_chance(np.triu(noise, 1) * noise.mT * np.sqrt(2), "the transpose")
    corners = noise[..., 1:, 1:] * noise[..., :-1, :-1] * noise[..., 1:, :-1] * noise[..., :-1, 1:]
    if rate == 0.5:  # at which the product of four is no rarer an event than one
        assert_chance(corners, "the corners of a square")
