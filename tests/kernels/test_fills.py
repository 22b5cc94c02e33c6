"""Masks written as a vast, finite bias, which fills the whole row of a padded query.

The scores are lost beside it, so such a row weighs its keys alike, as in `jax.nn`. Its log-sum-exp
has no room for the logarithm of their number.
"""

import ml_dtypes
import numpy as np
import pytest

from tests.support.cases import (
    BF16,
    F16,
    F32,
    F64,
    KERNELS,
    check,
    cotangents,
    gradients_of,
    int32,
    normal,
    on,
    on_each_dtype,
    on_each_kernel,
    run,
    tokens,
)
from tests.support.options import dropout

pytestmark = pytest.mark.one_launch

each_shape = pytest.mark.parametrize(
    ("queries", "keys"), [(140, 200), (4, 600)], ids=["many_queries", "few_queries"]
)


def filled(dtype, queries, keys):
    """A bias of -1e9 in one entry and of `finfo.min` in the other, as far as the dtype reaches.

    It fills every third row, and the start of the others.
    """
    lowest = float(ml_dtypes.finfo(dtype).min)
    fills = np.reshape([max(-1e9, lowest), lowest], (2, 1, 1, 1))
    is_filled = (np.arange(queries)[:, None] % 3 == 0) | (np.arange(keys) < keys * 2 // 3)
    return np.where(is_filled, fills, normal(6, (2, 1, queries, keys))).astype(dtype)


@on_each_kernel
def test_each_value_gets_its_share(backend, dtype):
    zeros = np.zeros((1, 4, 1, 8), dtype)
    bias = np.full((1, 1, 4, 4), -1e9, dtype)
    actual = run(backend, zeros, zeros, zeros, bias=bias, cotangent=np.ones_like(zeros))
    np.testing.assert_allclose(actual["value"].astype(F32), 1, rtol=1e-6)


@pytest.mark.usual("many_queries-xla-bfloat16", "few_queries-xla-float64", on="xla")
@on_each_dtype
@each_shape
def test_filled_rows(backend, dtype, queries, keys):
    inputs = tokens(dtype, queries=queries, keys=keys, key_heads=1)
    real = F64 if dtype == F64 else F32
    options = dict(bias=filled(dtype, queries, keys), scale=np.array(0.11, real))
    check(backend, *inputs, wrt=gradients_of(options), wide_softmax=True, **options)


@pytest.mark.usual("many_queries-cpu-float32", "few_queries-cpu-float16", "few_queries-xla")
@on([*KERNELS, ("cpu", F16), ("sm90", F16), ("sm80", F16)])
@each_shape
def test_filled_rows_with_other_options(backend, dtype, queries, keys):
    query, key, value = tokens(dtype, queries=queries, keys=keys, heads=4, key_heads=2)
    options = dict(
        dropout(),
        bias=filled(F32, queries, keys),
        is_causal=True,
        query_offset=keys - queries,
        key_value_seq_lengths=int32(keys - 1, keys // 2),
        softcap=3.0,
        alibi_slopes=np.full(4, 0.02, F32),
        sinks=np.array([-np.inf, 1, -1e9, np.finfo(F32).min], F32),  # which join the filled rows
        lse_cotangent=cotangents(query, value)[1],
    )
    check(backend, query, key, value, wrt=gradients_of(options), wide_softmax=True, **options)


@pytest.mark.backends("sm90", "sm80")
@pytest.mark.parametrize("is_split", [False, True], ids=["fused", "split"])
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((64, 64), marks=pytest.mark.sanitize),
        (96, 96),
        (128, 128),
        (192, 128),
        (256, 256),
    ],
    ids=str,
)
def test_filled_rows_at_each_width(backend, sizes, is_split):
    inputs = tokens(BF16, queries=140, keys=200, heads=1, size=sizes[0], value_size=sizes[1])
    options = dict(bias=filled(BF16, 140, 200), deterministic_backward=is_split)
    check(backend, *inputs, wide_softmax=True, **options)
