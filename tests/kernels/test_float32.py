"""Hopper's float32 kernels, which multiply bfloat16 pieces on the tensor cores."""

import numpy as np
import pytest

from tests.support import hostile
from tests.support.cases import (
    F32,
    TOKENS,
    check,
    cotangents,
    expect,
    gradients_of,
    int32,
    run,
    tokens,
)
from tests.support.comparison import relative_errors
from tests.support.copies import check_copies
from tests.support.options import OPTIONS, each_of, options_for

pytestmark = pytest.mark.backends("sm90")

each_width = pytest.mark.parametrize("size", [64, 128])
each_backward_pass = pytest.mark.parametrize(
    ("size", "is_split"), [(64, False), (64, True), (128, True)], ids=["fused", "h64", "h128"]
)


@pytest.mark.emulate
@pytest.mark.sanitize
@each_backward_pass
def test_plain_variant(backend, size, is_split):
    inputs = tokens(F32, batch=1, queries=139, keys=205, key_heads=1, size=size)
    check(backend, *inputs, is_causal=True, query_offset=66, deterministic_backward=is_split)


@pytest.mark.emulate
@pytest.mark.sanitize
@pytest.mark.parametrize("size", [36, 100])
def test_general_variant(backend, size):
    query, key, value = tokens(F32, queries=70, keys=140, key_heads=1, size=size)
    options = options_for("everything", query, key) | options_for("scale_traced", query, key)
    check(backend, query, key, value, wrt=(*TOKENS, "bias", "scale"), **options)


@each_of(OPTIONS)
def test_option_on_wide_heads(backend, name):
    query, key, value = tokens(F32, queries=150, keys=210, key_heads=1, size=128, value_size=72)
    options = options_for(name, query, key)
    check(backend, query, key, value, wrt=gradients_of(options), **options)


@pytest.mark.sanitize
@each_backward_pass
@pytest.mark.parametrize("count", [60, pytest.param(900, marks=pytest.mark.heavy)])
def test_blocks_take_several_uneven_items(backend, size, is_split, count):
    inputs = tokens(F32, batch=5, queries=140, keys=200, key_heads=1, size=size)
    options = dict(
        query_seq_lengths=int32(140, 0, 129, 140, 40),
        key_value_seq_lengths=int32(200, 200, 60, 0, 133),
        deterministic_backward=is_split,
    )
    check_copies(backend, count, inputs, **options)


@each_backward_pass
@pytest.mark.parametrize("exponent", [-100, 100])
def test_pieces_have_the_range_of_float32(backend, size, is_split, exponent):
    """Opposite powers of two on the two sides of each product leave the logits as they were."""
    query, key, value = tokens(F32, batch=1, queries=70, keys=140, heads=1, size=size)
    unit = F32.type(2.0**exponent)
    options = dict(cotangent=cotangents(query, value)[0] / unit, deterministic_backward=is_split)
    check(backend, query * unit, key / unit, value * unit, **options)


@each_width
def test_a_lone_key_passes_on_every_bit(backend, size):
    query, key, value = tokens(F32, queries=1, size=size)
    value[..., :2] = np.finfo(F32).max, np.finfo(F32).min
    np.testing.assert_array_equal(run(backend, query, key, value, wrt=())["output"], value)


@each_backward_pass
@pytest.mark.parametrize("kind", ["normal", "peaked", "offsets", "positive"])
@pytest.mark.parametrize("length", [256, pytest.param(4096, marks=pytest.mark.heavy)])
def test_errors_are_within_twice_the_fma_kernels(backend, size, is_split, kind, length):
    """The tensor cores truncate their sums, which shows most where all terms have one sign."""
    inputs = query, key, value = tokens(F32, batch=1, queries=length, heads=1, size=size)
    if kind == "peaked":
        query *= 8
    elif kind == "offsets":
        hostile.add_offsets(key, value)
    elif kind == "positive":
        inputs = tuple(map(np.abs, inputs))
    options = dict(is_causal=kind == "normal", deterministic_backward=is_split)
    expected = expect(*inputs, **options)
    results = [run(kernels, *inputs, **options) for kernels in (backend, "sm80")]
    for name in ("output", *TOKENS):
        ours, theirs = (relative_errors(x[name], expected[name])[0] for x in results)
        assert ours <= 2 * theirs, f"{name} {ours:.2e}, on the FMA units {theirs:.2e}"
    # Truncation lowers a row's logits alike. That cancels in the softmax, but not in its logarithm.
    ours, theirs = (relative_errors(x["lse"], expected["lse"])[0] for x in results)
    assert ours <= max(2 * theirs, np.finfo(F32).eps)
