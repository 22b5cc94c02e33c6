"""`return_max_logits` on each route. test_fp8.py has that of FP8."""

import numpy as np
import pytest

import jaxflash
from tests.support import mods, paging
from tests.support.cases import (
    BF16,
    F16,
    F32,
    F64,
    KERNELS,
    assert_all_close,
    check,
    expect,
    int32,
    on,
    prepare,
    run,
    runs,
    tokens,
)
from tests.support.copies import check_copies
from tests.support.options import options_for

on_each_fast_kernel = on([("cpu", F32), ("sm90", BF16), ("sm80", BF16), ("xla", F32)])
on_the_best_kernels = on([("cpu", F32), ("sm90", BF16), ("xla", F32)])

WANTED = dict(return_max_logits=True)
# Wide enough that a later tile moves the softmax's shift, and that most maxima lie far from it.
WIDE = dict(scale=3.0, **WANTED)


@pytest.mark.emulate
@pytest.mark.sanitize
@pytest.mark.backends("sm90", "sm80")
def test_a_few_tiles(backend):
    inputs = tokens(BF16, batch=1, queries=140, heads=1)
    check(backend, *inputs, wrt=(), is_causal=True, query_offset=-9, **WIDE)


@on([*KERNELS, ("cpu", F64), ("sm90", F16)])
def test_beside_gradients(backend, dtype):
    inputs = tokens(dtype, queries=150, keys=400, heads=4, key_heads=2)
    found = check(backend, *inputs, is_causal=True, query_offset=int32(250, -9), **WIDE)
    assert (found["max_logits"][1, :9] == -np.inf).all()


@pytest.mark.usual("everything", on="xla")
@on_each_fast_kernel
@pytest.mark.parametrize("name", ["sinks_of_empty_rows", "everything"])
def test_options(backend, dtype, name):
    query, key, value = tokens(dtype, queries=150, keys=215)
    check(backend, query, key, value, wrt=(), **options_for(name, query, key), **WANTED)


@on_each_fast_kernel
def test_all_logits_far_below_zero(backend, dtype):
    query, key, value = tokens(dtype, batch=1, queries=150, keys=700)
    options = dict(is_causal=True, query_offset=550, **WIDE)
    assert check(backend, -abs(query), abs(key), value, wrt=(), **options)["max_logits"].max() < -30


@on_the_best_kernels
def test_functions(backend, dtype):
    inputs, arrays = tokens(dtype, queries=140, keys=160), mods.captured(2, 2, 160)
    actual = run(backend, *inputs, wrt=(), **mods.functions(*arrays), **WANTED)
    assert_all_close(actual, mods.expected_of(*inputs, *arrays))


@pytest.mark.backends("sm90")
def test_many_queries_on_few_keys(backend):
    check_copies(backend, 512, tokens(BF16, queries=20, keys=77, heads=1), wrt=(), **WIDE)


@on([("cpu", F32), ("sm90", BF16), ("sm80", F32)])
def test_few_queries_on_many_keys(backend, dtype):
    inputs = tokens(dtype, queries=2, keys=2500, heads=4, key_heads=2)
    check(backend, *inputs, wrt=(), key_value_seq_lengths=int32(2400, 0), **WIDE)


@pytest.mark.exhaustive(on="xla")
@on_the_best_kernels
def test_large_heads(backend, dtype):
    inputs = tokens(dtype, batch=1, queries=75, keys=140, key_heads=1, size=512)
    check(backend, *inputs, wrt=(), is_causal=True, query_offset=65, **WANTED)


@pytest.mark.exhaustive(on="xla")
@on_the_best_kernels
def test_varlen(backend, dtype):
    """With totals that differ, which send a GPU's call to the paged kernels."""
    query, key, value = tokens(dtype, batch=1, queries=145, keys=400, heads=4, key_heads=2)
    arguments = dict(query=query[0], key=key[0], value=value[0], implementation=backend, **WIDE)
    arguments |= dict(cu_seqlens_q=int32(0, 2, 142), cu_seqlens_k=int32(0, 230, 400))
    actual = prepare(jaxflash.varlen_attention, arguments, (), None, None)()
    expected = expect(query, key, value, segment_ids=(runs((2, 140, 3)), runs((230, 170))), **WIDE)
    assert_all_close({name: array[None] for name, array in actual.items()}, expected)


@pytest.mark.sanitize
@on_each_fast_kernel
def test_paged(backend, dtype):
    call = paging.problem(dtype, (900, 9, 270, 0, 2), (1, 0, 150, 1, 3), tail=2)
    paging.check(backend, call, sinks=np.array([-np.inf, 500, 0, 1], F32), **WIDE)


@pytest.mark.exhaustive(on="xla")
@on_the_best_kernels
def test_a_latent_cache_in_fp8(backend, dtype):
    shape = dict(heads=16, key_heads=1, size=576, value_size=512, is_latent=True, is_fp8=True)
    paging.check(backend, paging.problem(dtype, (333, 0, 20), **shape), **WANTED)


@on_the_best_kernels
def test_nan_shows_in_its_own_document_alone(backend, dtype):
    inputs, options = tokens(dtype, batch=1), dict(wrt=(), segment_ids=runs((60, 90)), **WANTED)
    expected = check(backend, *inputs, **options)["max_logits"].copy()
    inputs[1][:, 20], expected[:, :60] = np.nan, np.nan
    np.testing.assert_array_equal(run(backend, *inputs, **options)["max_logits"], expected)
