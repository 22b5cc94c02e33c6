"""`paged_attention` against the reference.

On a GPU, short sequences take the split kernel, long ones the prefill kernel, and wide dtypes and
odd head sizes the plain one. A ragged batch takes the first two at once.
"""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.cases import (
    BF16,
    EACH_DTYPE,
    F16,
    F32,
    F64,
    KERNELS,
    NATIVE_KERNELS,
    int32,
    on,
)
from tests.support.options import traced
from tests.support.paging import check, problem, run

# Every GPU has the same kernels for a float32 cache.
on_each_dtype, on_each_kernel, on_native_kernels = (
    on([pair for pair in pairs if pair != ("sm90", F32)])
    for pairs in (EACH_DTYPE, KERNELS, NATIVE_KERNELS)
)
on_tensor_cores = pytest.mark.backends("sm90", "sm80")
on_each_fast_kernel = on([("cpu", F32), ("sm90", BF16), ("sm80", BF16), ("xla", F32)])
each_cache = pytest.mark.parametrize("is_fp8", [False, True], ids=["same", "fp8"])

DECODE = dict(contexts=(1, 64, 333, 130), queries=1)
PREFILL = dict(contexts=(140, 290), queries=140)
MIXED = dict(contexts=(200, 9, 270, 0, 77, 17), queries=(1, 0, 150, 0, 3, 17), tail=2)
each_form = pytest.mark.parametrize("form", [DECODE, PREFILL], ids=["decode", "prefill"])


@pytest.mark.usual("1", "256", on="xla")
@on_each_fast_kernel
@pytest.mark.parametrize("page_size", [2**power for power in range(9)])
def test_page_sizes(backend, dtype, page_size):
    check(backend, problem(dtype, **MIXED, page_size=page_size))


@pytest.mark.usual("130", on="xla")
@on_each_fast_kernel
@pytest.mark.parametrize("queries", [1, 2, 5, 16, 17, 128, 130, 300])
def test_query_counts(backend, dtype, queries):
    contexts = (queries, queries + 191, queries // 2)  # The last leaves some queries no key.
    check(backend, problem(dtype, contexts, queries, heads=2))


@pytest.mark.usual("decode-14-2", on="xla")
@on_each_fast_kernel
@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (8, 2), (14, 2), (32, 1)])
@pytest.mark.parametrize("queries", [1, (3, 130, 1)], ids=["decode", "mixed"])
def test_groups(backend, dtype, heads, key_heads, queries):
    check(backend, problem(dtype, (150, 131, 65), queries, heads=heads, key_heads=key_heads))


@pytest.mark.usual("fp8-xla-bfloat16", on="xla")
@pytest.mark.emulate
@on_each_dtype
@each_cache
def test_dtypes(backend, dtype, is_fp8):
    check(backend, problem(dtype, **MIXED, is_fp8=is_fp8))


@pytest.mark.emulate
@pytest.mark.sanitize
@on_tensor_cores
@each_cache
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("sizes", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)], ids=str)
def test_each_width(backend, dtype, sizes, is_fp8):
    size, value_size = sizes
    shape = dict(heads=2, key_heads=1, size=size, value_size=value_size)
    options = dict(softcap=3.0) if dtype == F16 else {}  # for the general score path
    check(backend, problem(dtype, **MIXED, **shape, is_fp8=is_fp8), **options)


@pytest.mark.sanitize
@on([("cpu", BF16), ("sm90", BF16), ("sm80", BF16), ("sm80", F32), ("sm80", F64)])
@each_cache
@pytest.mark.parametrize("sizes", [(1, 3), (20, 20), (72, 72), (32, 208), (255, 256)], ids=str)
def test_odd_widths(backend, dtype, sizes, is_fp8):
    shape = dict(heads=2, key_heads=1, size=sizes[0], value_size=sizes[1])
    check(backend, problem(dtype, (90, 140), (1, 130), **shape, is_fp8=is_fp8))


def settings(name, batch):
    slopes, sinks = np.geomspace(0.25, 2.0**-8, 4, dtype=F32), np.linspace(-2, 7, 4, dtype=F32)
    scale = np.array(0.15, F32)
    return {
        "scale": dict(scale=0.21),
        "scale_negative": dict(scale=-0.1),
        "scale_zero": dict(scale=0.0),
        "scale_traced": dict(scale=scale),
        "window": dict(local_window_size=(70, 21)),
        "window_of_one": dict(local_window_size=0),
        "window_traced": dict(local_window_size=(*traced(33), None)),
        "window_traced_zero": dict(local_window_size=traced(0, 0)),
        "softcap": dict(softcap=1.5),
        "alibi": dict(alibi_slopes=slopes),
        "alibi_of_each": dict(alibi_slopes=np.outer(np.arange(batch, dtype=F32) / 2, slopes)),
        "sinks": dict(sinks=sinks),
        "sinks_extreme": dict(sinks=np.array([-np.inf, 60, 0, -np.inf], F32)),
        "sinks_vast": dict(sinks=np.array([89, np.inf, 0, 3e38], F32)),
        "everything": dict(
            scale=scale, local_window_size=(150, 0), softcap=3.0, alibi_slopes=slopes, sinks=sinks
        ),
    }[name]


@pytest.mark.usual("window_traced_zero", "sinks_vast", on="xla")
@on_each_kernel
@pytest.mark.parametrize(
    "name",
    [
        *("scale", "scale_negative", "scale_zero", "scale_traced", "softcap"),
        *("window", "window_of_one", "window_traced", "window_traced_zero"),
        *("alibi", "alibi_of_each", "sinks", "sinks_extreme", "sinks_vast"),
    ],
)
def test_option(backend, dtype, name):
    check(backend, problem(dtype, **MIXED), **settings(name, 6))


@pytest.mark.usual("fp8-prefill", on="xla")
@pytest.mark.emulate
@on_each_kernel
@each_form
@each_cache
def test_options_together(backend, dtype, form, is_fp8):
    batch = len(form["contexts"])
    options = settings("everything", batch) | settings("alibi_of_each", batch)
    options["scale"] = np.linspace(0.15, -0.1, batch, dtype=F32).reshape(batch, 1, 1, 1)
    check(backend, problem(dtype, **form, is_fp8=is_fp8), **options)


@pytest.mark.usual("scalars", on="xla")
@pytest.mark.parametrize("descale", [None, (0.03, 2)], ids=["none", "scalars"])
def test_forms_of_descale(backend, descale):
    call = problem(BF16, **DECODE, is_fp8=True)
    del call["descale"]
    check(backend, call, **(dict(descale=descale) if descale else dict(scale=0.003)))


@on_each_fast_kernel
def test_contexts_that_end_beside_an_edge(backend, dtype):
    contexts = (0, *(edge + step for edge in (2, 16, 32, 64, 128, 256) for step in (-1, 0, 1)))
    check(backend, problem(dtype, contexts, 2, heads=2, key_heads=1))


@on_each_fast_kernel
def test_sequences_may_share_pages(backend, dtype):
    call = problem(dtype, (100, 90, 48), 2)
    call["block_tables"][1:, :3] = call["block_tables"][0, :3]
    check(backend, call)


@pytest.mark.usual("16-fp8", on="xla")
@pytest.mark.sanitize
@on_each_kernel
@each_cache
@pytest.mark.parametrize("page_size", [16, 128])
def test_stale_slots_have_no_effect(backend, dtype, page_size, is_fp8):
    call = problem(dtype, (32, 64, 96, 48), page_size=page_size, is_fp8=is_fp8)
    stale = check(backend, call)
    for name in ("key_cache", "value_cache"):
        assert np.isnan(call[name]).any()
        call[name][np.isnan(call[name])] = 0
    np.testing.assert_array_equal(stale["output"], run(backend, call)["output"])


@pytest.mark.usual("16", on="xla")
@pytest.mark.sanitize
@on_each_kernel
@pytest.mark.parametrize("page_size", [2, 16, 128])
def test_pages_out_of_range_are_invisible(backend, dtype, page_size):
    call = problem(dtype, (400, 390, 300, 70), (2, 140, 1, 3), page_size=page_size)
    tables, pages = call["block_tables"], len(call["key_cache"])
    tables[:2, 1], tables[:2, 300 // page_size] = (-1, pages), (2**31 - 1, -(2**31))
    tables[2, : 256 // page_size] = pages + 1  # Whole tiles are missing, and then all of them.
    tables[3] = -1
    check(backend, call)


@pytest.mark.usual("40-130", on="xla")
@pytest.mark.sanitize
@on_each_kernel
@pytest.mark.parametrize("queries", [2, 130])
@pytest.mark.parametrize("window", [None, 40])
def test_contexts_out_of_range(backend, dtype, queries, window):
    contexts = (161, 190, 2**31 - 1, -1, -(2**31), 160)
    call = problem(dtype, contexts, queries, width=10, heads=2, key_heads=1)
    check(backend, call, local_window_size=window, sinks=np.array([-np.inf, 1], F32))


@pytest.mark.sanitize
@on_each_kernel
@pytest.mark.parametrize(
    "starts",
    [
        (0, 140, 20, 141, 150),
        (5, 6, 6, 146, 149),
        (-7, 3, 2**31 - 1, -(2**31), 9),
        (0, 0, 0, 0, 0),
        (150, 100, 50, 1, 0),
    ],
    ids=["falling", "late_start", "extreme", "all_empty", "reversed"],
)
def test_any_offsets(backend, dtype, starts):
    call = problem(dtype, (200, 160, 150, 30), (147, 1, 1, 1), heads=2, key_heads=1)
    check(backend, call, cu_seqlens_q=int32(*starts), sinks=np.array([0, 1], F32))


@pytest.mark.backends("cpu", "sm80")
@pytest.mark.parametrize("name", ["batch", "queries", "pages", "width", "sequences", "tokens"])
def test_empty_axes(backend, name):
    queries = {"queries": 0, "sequences": (), "tokens": (0, 0)}.get(name, 2)
    contexts = () if name in ("batch", "sequences") else (20, 5)
    call = problem(F32, contexts, queries, tail=3 * (name == "sequences"))
    if name == "pages":
        call |= {side: call[side][:0] for side in ("key_cache", "value_cache")}
    if name == "width":
        call["block_tables"] = call["block_tables"][:, :0]
    check(backend, call, sinks=np.arange(4, dtype=F32))


@pytest.mark.covering
@pytest.mark.heavy
@on_native_kernels
@each_cache
@pytest.mark.parametrize("queries", [1, 4])
def test_one_long_context(backend, dtype, queries, is_fp8):
    call = problem(dtype, (33_001,), queries, key_heads=1, size=128, is_fp8=is_fp8)
    first = check(backend, call)
    assert run(backend, call)["output"].tobytes() == first["output"].tobytes()


@pytest.mark.exhaustive(on="xla")
@pytest.mark.heavy
@on_each_fast_kernel
@pytest.mark.parametrize("window", [None, 3000])
def test_very_uneven_contexts(backend, dtype, window):
    contexts = (3, 12_000, 0, *range(1, 400, 17), 5000, 1)
    check(backend, problem(dtype, contexts, width=1024), local_window_size=window)


@pytest.mark.heavy
@on([("cpu", F32), ("sm90", BF16), ("sm80", BF16)])
@pytest.mark.parametrize("is_ragged", [False, True], ids=["dense", "ragged"])
def test_many_sequences(backend, dtype, is_ragged):
    random = np.random.default_rng(0)
    queries = tuple(random.choice([0, 1, 1, 1, 2, 19], 1100).tolist()) if is_ragged else 1
    check(backend, problem(dtype, random.integers(0, 70, 1100).tolist(), queries))


@pytest.mark.heavy
@on_tensor_cores
def test_prefill_of_more_items_than_blocks(backend):
    queries = (700, 1, 513, 260, 1)
    check(backend, problem(BF16, (700, 900, 1100, 300, 5), queries, heads=16, key_heads=4))


@pytest.mark.heavy
@pytest.mark.hardware
@on_tensor_cores
@each_form
def test_a_cache_of_more_than_2_31_elements(backend, form):
    call = problem(BF16, **form, is_fp8=True)
    small, extra = run(backend, call), 2**31 // call["key_cache"][0].size
    for name in ("key_cache", "value_cache"):
        call[name] = jnp.pad(call[name], [(extra, 0), (0, 0), (0, 0), (0, 0)])
    call["block_tables"] += extra
    np.testing.assert_array_equal(run(backend, call)["output"], small["output"])


@pytest.mark.heavy
@pytest.mark.backends("sm90")
@pytest.mark.parametrize("is_fp8", [False, True], ids=["same", "fp8"])
@pytest.mark.parametrize("batch", [40, 100, 140], ids=["four", "two", "one"])
def test_each_number_of_warps_to_a_worker(backend, batch, is_fp8):
    contexts = np.random.default_rng(0).integers(0, 600, batch)
    contexts[batch // 2] = 3000
    check(backend, problem(BF16, contexts=tuple(contexts), heads=24, is_fp8=is_fp8))
