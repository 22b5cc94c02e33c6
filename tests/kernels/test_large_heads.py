"""Heads above 256, which have GPU kernels of their own. test_latent.py has their paged calls."""

import numpy as np
import pytest

from tests.support import mods, tangents
from tests.support.cases import (
    BF16,
    F16,
    F32,
    TOKENS,
    assert_all_close,
    check,
    check_as_unfused,
    check_rows,
    gradients_of,
    on,
    on_each_dtype,
    run,
    runs,
    tokens,
)
from tests.support.options import options_for

FAST_KERNELS = [("cpu", F32), ("sm90", BF16), ("sm80", BF16)]
on_each_fast_kernel = on(FAST_KERNELS)
on_tensor_cores = pytest.mark.backends("sm90", "sm80")


def large(dtype, sizes=(512, 512), **shape):
    shape = dict(queries=75, keys=140, heads=2, key_heads=1) | shape
    return tokens(dtype, size=sizes[0], value_size=sizes[1], **shape)


@pytest.mark.emulate
@pytest.mark.sanitize
@on_tensor_cores
def test_the_largest_sizes(backend):
    inputs = large(BF16, (576, 512), batch=1, queries=40, keys=70)
    check(backend, *inputs, is_causal=True, query_offset=30)


@pytest.mark.usual("(257, 301)")
@on_each_fast_kernel
@pytest.mark.parametrize(
    "sizes", [(512, 512), (576, 512), (320, 264), (512, 64), (128, 512), (257, 301)], ids=str
)
def test_sizes(backend, dtype, sizes):
    inputs = large(dtype, sizes, batch=1, queries=135, keys=203, heads=4, key_heads=2)
    check(backend, *inputs, is_causal=True, query_offset=68)


@pytest.mark.usual("cpu-bfloat16", "cpu-float32", "xla-bfloat16")
@on_each_dtype
def test_dtypes(backend, dtype):
    check(backend, *large(dtype, (576, 512), batch=1))


@pytest.mark.usual("everything")
@on_each_fast_kernel
@pytest.mark.parametrize(
    "name",
    [
        *("window", "all_intervals", "segments_scattered", "mask_blocks", "softcap", "bias"),
        *("alibi", "sinks_of_empty_rows", "dropout", "everything"),
    ],
)
def test_option(backend, dtype, name):
    query, key, value = large(dtype)
    options = options_for(name, query, key)
    check(backend, query, key, value, wrt=gradients_of(options), **options)


@pytest.mark.sanitize
@on([("sm90", F16), ("sm80", F16), ("sm80", F32)])
def test_every_option_in_other_dtypes(backend, dtype):
    query, key, value = large(dtype, (320, 264))
    options = options_for("everything", query, key)
    check(backend, query, key, value, wrt=gradients_of(options), **options)


@pytest.mark.emulate
@pytest.mark.sanitize
@pytest.mark.small_tiles
@on([("sm80", BF16), ("sm80", F16)])
def test_the_tiles_for_less_shared_memory(backend, dtype):
    query, key, value = large(dtype, (576, 512), queries=40, keys=70)
    options = options_for("everything", query, key)
    wrt = [name for name in gradients_of(options) if name != "alibi_slopes"]  # which is plain JAX
    check(backend, query, key, value, wrt=wrt, **options)


@on_each_fast_kernel
def test_functions(backend, dtype):
    inputs, arrays = large(dtype), mods.captured(2, 2, 140)
    actual = run(backend, *inputs, **mods.functions(*arrays))
    assert_all_close(actual, mods.expected_of(*inputs, *arrays))


@on_tensor_cores
@pytest.mark.parametrize("wrt", [("query",), ("key", "value")], ids="-".join)
def test_some_gradients(backend, wrt):
    check(backend, *large(BF16, batch=1), wrt=wrt)


@on_tensor_cores
def test_gradients_repeat(backend):
    inputs, options = large(BF16, heads=4), dict(deterministic_backward=True)
    first, second = check(backend, *inputs, **options), run(backend, *inputs, **options)
    assert all(first[name].tobytes() == second[name].tobytes() for name in TOKENS)


@on_tensor_cores
def test_wide_logits_are_as_accurate_as_unfused(backend):
    query, key, value = large(BF16, batch=1, queries=140)
    check_as_unfused(backend, query, key, value, is_causal=True, scale=0.5)


@on_each_fast_kernel
@pytest.mark.parametrize("wrt", [(), TOKENS], ids=["forward", "training"])
def test_few_queries(backend, dtype, wrt):
    inputs = large(dtype, batch=1, queries=2, keys=700, heads=8)
    check(backend, *inputs, wrt=wrt, is_causal=True, query_offset=698)


@on_each_fast_kernel
def test_a_documents_nan_reaches_no_other(backend, dtype):
    inputs, ids = large(dtype, batch=1, queries=140), runs((50, 90))
    clean = run(backend, *inputs, segment_ids=ids)
    for array in inputs:
        array[:, 20] = np.nan
    spoiled = run(backend, *inputs, segment_ids=ids)
    assert np.isnan(spoiled["output"][:, :50]).all()
    for name, array in clean.items():
        assert np.isfinite(array).all()
        np.testing.assert_array_equal(spoiled[name][:, 50:], array[:, 50:])


@pytest.mark.backends("sm90")
def test_forward_mode(backend):
    tangents.check(backend, large(BF16, batch=1), is_causal=True)


@pytest.mark.heavy
@on_tensor_cores
def test_more_items_than_blocks(backend):
    inputs = large(BF16, batch=1, queries=1100, keys=1100, heads=16, key_heads=2)
    check_rows(backend, *inputs, count=16, is_causal=True)
