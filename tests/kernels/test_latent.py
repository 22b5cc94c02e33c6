"""`paged_attention` on a latent cache, whose keys hold its values, and on other large heads."""

import numpy as np
import pytest

from tests.support.cases import BF16, F16, F32, F64, int32, on
from tests.support.paging import check, problem, random_trees

on_each_fast_kernel = on([("cpu", F32), ("sm90", BF16), ("sm80", BF16), ("xla", F32)])
each_cache = pytest.mark.parametrize("is_fp8", [False, True], ids=["same", "fp8"])

FORMS = {
    "decode": dict(contexts=(1, 64, 333, 130), queries=1),
    "drafts": dict(contexts=(70, 3, 129), queries=3),
    "prefill": dict(contexts=(190,), queries=70),
    "ragged": dict(contexts=(200, 9, 170, 0, 77), queries=(1, 0, 70, 0, 3), tail=2),
}


def latent(dtype, form="ragged", **changes):
    shape = dict(heads=4, key_heads=1, size=576, value_size=512, is_latent=True)
    return problem(dtype, **shape | FORMS[form] | changes)


@pytest.mark.emulate
@pytest.mark.sanitize
@pytest.mark.backends("sm90", "sm80")
@each_cache
def test_decoding_beside_prefill(backend, is_fp8):
    check(backend, latent(BF16, contexts=(70, 40), queries=(1, 20), heads=2, is_fp8=is_fp8))


@pytest.mark.sanitize
@pytest.mark.backends("sm80")
@pytest.mark.parametrize(
    ("dtype", "cache"),
    [(BF16, "own"), (BF16, "fp8"), (F16, "own"), (F16, "latent"), (F32, "latent"), (F64, "own")],
    ids=str,
)
def test_the_other_portable_decoding_kernels(backend, dtype, cache):
    kind = dict(is_latent=cache == "latent", is_fp8=cache == "fp8")
    check(backend, latent(dtype, "drafts", heads=2, size=560, value_size=400, **kind))


@pytest.mark.small_tiles
@pytest.mark.backends("sm80")
def test_prefill_with_less_shared_memory(backend):
    check(backend, latent(BF16, heads=2, page_size=4))


@pytest.mark.usual("decode-same-cpu", "drafts-fp8-cpu", "prefill-same-cpu", "ragged-fp8-xla")
@on_each_fast_kernel
@each_cache
@pytest.mark.parametrize("form", FORMS)
def test_forms(backend, dtype, form, is_fp8):
    check(backend, latent(dtype, form, heads=16, page_size=64, is_fp8=is_fp8))


@pytest.mark.usual("1-fp8-cpu-float32")
@on_each_fast_kernel
@each_cache
@pytest.mark.parametrize("queries", [1, 2])
def test_128_heads(backend, dtype, queries, is_fp8):
    shape = dict(contexts=(70, 20), queries=queries, heads=128, page_size=64)
    check(backend, latent(dtype, **shape, is_fp8=is_fp8))


@pytest.mark.heavy
@pytest.mark.sanitize
@pytest.mark.backends("sm90")
@pytest.mark.parametrize("size", [576, 512])
def test_blocks_of_128_heads_take_several_steps_and_items(backend, size):
    contexts = (5000, 1, 700, 4100, 64, 3000)
    call = latent(BF16, "decode", contexts=contexts, heads=128, page_size=64, size=size)
    call["query"][:, :, ::3] *= 40  # which moves the softmax's shift
    check(backend, call)


@pytest.mark.usual("6-2-True-cpu")
@on_each_fast_kernel
@pytest.mark.parametrize(("heads", "key_heads", "is_fp8"), [(6, 2, True), (3, 3, False)])
def test_several_key_heads(backend, dtype, heads, key_heads, is_fp8):
    check(backend, latent(dtype, heads=heads, key_heads=key_heads, is_fp8=is_fp8))


@pytest.mark.usual("1-cpu-float32", "256-cpu-float32")
@on([("cpu", F32), ("sm90", BF16), ("xla", F32)])
@pytest.mark.parametrize("page_size", [2**power for power in range(9)])
def test_page_sizes(backend, dtype, page_size):
    check(backend, latent(dtype, heads=2, page_size=page_size))


@on([("cpu", BF16), ("cpu", F64), ("sm90", F16), ("sm80", F16), ("sm80", F32), ("sm80", F64)])
def test_other_dtypes(backend, dtype):
    check(backend, latent(dtype, heads=2))


@pytest.mark.usual("(64, 64)-cpu", "(72, 20)-cpu")
@on_each_fast_kernel
@pytest.mark.parametrize("sizes", [(64, 64), (192, 128), (320, 256), (72, 20)], ids=str)
def test_other_sizes(backend, dtype, sizes):
    check(backend, latent(dtype, heads=2, size=sizes[0], value_size=sizes[1]))


@pytest.mark.usual("fp8-cpu-float32")
@on_each_fast_kernel
@each_cache
def test_large_heads_with_values_of_their_own(backend, dtype, is_fp8):
    check(backend, latent(dtype, key_heads=2, size=512, is_latent=False, is_fp8=is_fp8))


@pytest.mark.exhaustive(on="xla")
@on_each_fast_kernel
def test_options_together(backend, dtype):
    options = dict(scale=np.array(0.07, F32), softcap=3.0, sinks=np.linspace(-2, 7, 4, dtype=F32))
    options["alibi_slopes"] = np.geomspace(0.25, 2.0**-8, 4, dtype=F32)
    options["local_window_size"] = (int32(150, 0, 40, 7, 3), 2)
    check(backend, latent(dtype), is_causal=False, **options)


@on([("cpu", F32), ("sm90", BF16)])
def test_a_tree_of_drafts(backend, dtype):
    call = latent(dtype, contexts=(150, 40), queries=8, tail=0)
    check(backend, call, **random_trees(call, (8, 8)))


@pytest.mark.exhaustive(on="xla")
@pytest.mark.sanitize
@on_each_fast_kernel
def test_indices_out_of_range(backend, dtype):
    contexts, queries = (150, 160, 2**31 - 1, -5, 70, 170), (2, 70, 1, 1, 1, 2)
    call = latent(dtype, contexts=contexts, queries=queries, heads=2, width=10)
    tables, pages = call["block_tables"], len(call["key_cache"])
    tables[:2, 1], tables[:2, 8], tables[4] = (-1, pages), (2**31 - 1, -(2**31)), -1
    check(backend, call, cu_seqlens_q=int32(-3, 2, 72, 9, 74, 75, 77))


@pytest.mark.sanitize
@pytest.mark.backends("sm80")
def test_an_invariant_call_in_float32_with_missing_pages(backend):
    call = latent(F32, heads=2, size=72, value_size=22, is_fp8=True)
    call["block_tables"][[0, 2], 1] = -1, len(call["key_cache"])
    check(backend, call, batch_invariant=True)


@pytest.mark.heavy
@pytest.mark.backends("sm90", "sm80")
def test_very_uneven_contexts(backend):
    check(backend, latent(BF16, "decode", contexts=(3, 6000, 0, *range(1, 400, 37)), page_size=64))
