"""A bias that Hopper brings to shared memory: it has 16 bits, and its keys are a multiple of 8.

Alone it has kernels of its own. Beside another option, the general ones stage it up to size 96.
"""

import ml_dtypes
import numpy as np
import pytest

from tests.support.cases import (
    BF16,
    F16,
    TOKENS,
    assert_all_close,
    check,
    coin,
    expect,
    normal,
    run,
    tokens,
)
from tests.support.options import each_of, options_for

pytestmark = pytest.mark.backends("sm90")

WITH_BIAS = (*TOKENS, "bias")
each_size = pytest.mark.parametrize("size", [64, 96, 128])
each_kernel = pytest.mark.parametrize(
    ("size", "others"),
    [
        *(pytest.param(size, {}, id=f"h{size}-alone") for size in (64, 96, 128)),
        *(pytest.param(size, dict(softcap=4.0), id=f"h{size}-general") for size in (64, 96)),
    ],
)


@pytest.mark.emulate
@pytest.mark.sanitize
@each_kernel
@pytest.mark.parametrize(("dtype", "rows"), [(BF16, 203), (F16, 1)], ids=["whole", "one_row"])
def test_each_kernel(backend, size, others, dtype, rows):
    inputs = tokens(dtype, batch=1, queries=203, keys=328, key_heads=1, size=size)
    options = dict(bias=normal(6, (1, 2, rows, 328), dtype), is_causal=True, query_offset=125)
    check(backend, *inputs, wrt=WITH_BIAS, **options, **others)


@each_kernel
@pytest.mark.parametrize("is_deterministic", [False, True], ids=["default", "deterministic"])
@pytest.mark.parametrize(
    "shape", [(3, 4, 150, 264), (3, 1, 150, 264), (150, 264), (3, 1, 1, 264), (4, 1, 264)], ids=str
)
def test_broadcasts(backend, size, others, is_deterministic, shape):
    inputs = tokens(BF16, batch=3, queries=150, keys=264, heads=4, key_heads=2, size=size)
    options = dict(bias=normal(6, shape, BF16), deterministic_backward=is_deterministic)
    check(backend, *inputs, wrt=WITH_BIAS, **options, **others)


@each_size
@each_of(
    [
        *("causal", "causal_offsets", "window", "lengths", "segments_causal", "all_intervals"),
        *("sinks_of_empty_rows", "mask_blocks", "dropout", "alibi_offsets", "scale_traced"),
    ]
)
def test_beside_another_option(backend, size, name):
    query, key, value = tokens(BF16, queries=257, keys=400, key_heads=1, size=size)
    options = options_for(name, query, key) | options_for("bias_shared", query, key)
    check(backend, query, key, value, wrt=WITH_BIAS, **options)


@each_size
@pytest.mark.parametrize(("queries", "keys"), [(1, 8), (17, 8), (64, 128), (385, 136), (8, 504)])
def test_lengths_beside_a_tile_edge(backend, size, queries, keys):
    inputs = tokens(BF16, queries=queries, keys=keys, size=size)
    check(backend, *inputs, wrt=WITH_BIAS, bias=normal(6, (2, 2, queries, keys), BF16))


@each_size
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("rows", [140, 1], ids=["whole", "one_row"])
@pytest.mark.parametrize("fill", ["infinite", "lowest", "large"])
def test_a_bias_that_hides_keys(backend, size, dtype, rows, fill):
    """The first tiles that a query takes have no maximum, and some rows have nothing else."""
    hidden = {"infinite": -np.inf, "lowest": float(ml_dtypes.finfo(dtype).min), "large": -1e4}[fill]
    keeps = coin(7, (2, 1, rows, 520))
    keeps[0, ..., :128] = keeps[0, ..., 250:] = keeps[1, :, ::7] = False
    bias = np.where(keeps, normal(6, keeps.shape), hidden).astype(dtype)
    inputs = tokens(dtype, queries=140, keys=520, size=size)
    check(backend, *inputs, wrt=WITH_BIAS, bias=bias, wide_softmax=True)


@pytest.mark.parametrize("size", [64, 128])
def test_the_largest_logits(backend, size):
    inputs = tokens(BF16, queries=200, keys=520, size=size)
    bias = normal(6, (200, 520), BF16, deviation=4)
    check(backend, *inputs, wrt=(), bias=bias, return_max_logits=True)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("name", ["bias_shared", "mask_blocks", "dropout", "alibi"])
def test_an_option_alone_under_a_mask_function(backend, size, name):
    """Its own kernels are then compiled anew."""

    def sees(b, h, i, j):
        return (j <= i + 40) & (j % 5 != 2)

    query, key, value = tokens(BF16, queries=328, size=size)
    options = options_for(name, query, key)
    actual = run(backend, query, key, value, mask_mod=sees, **options)
    options["mask"] = options.get("mask", True) & sees(*np.ogrid[:1, :1, :328, :328])
    assert_all_close(actual, expect(query, key, value, **options))
