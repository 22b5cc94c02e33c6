"""`paged_attention` with no causal mask, with a window for each sequence, and with trees."""

import numpy as np
import pytest

from tests.support.cases import BF16, F32, int32, on
from tests.support.paging import check, problem, random_trees, run

on_each_fast_kernel = on([("cpu", F32), ("sm90", BF16), ("sm80", BF16), ("xla", F32)])
on_each_decoding_kernel = on([("cpu", F32), ("sm90", BF16), ("sm80", F32), ("xla", F32)])

FORMS = {
    "dense": dict(contexts=(200, 2, 270, 77), queries=5),
    "ragged": dict(contexts=(200, 9, 270, 77), queries=(2, 0, 150, 17), tail=2),
}
each_form = pytest.mark.parametrize("form", FORMS)

MASKS = {
    "open": dict(is_causal=False),
    "window": dict(is_causal=False, local_window_size=(70, 3)),
    "left_of_each": dict(local_window_size=(int32(0, 5, 140, 2**31 - 1), None)),
    "both_of_each": dict(
        is_causal=False, local_window_size=(int32(30, 5, 0, 64), int32(1, 0, 70, 2**31 - 1))
    ),
}


@pytest.mark.usual("open", on="xla")
@on_each_fast_kernel
@pytest.mark.parametrize("name", MASKS)
def test_masks(backend, dtype, name):
    check(backend, problem(dtype, **FORMS["ragged"]), **MASKS[name])


@pytest.mark.emulate
@pytest.mark.sanitize
@on_each_decoding_kernel
def test_windows_beside_other_options(backend, dtype):
    options = dict(sinks=np.linspace(-2, 7, 4, dtype=F32), softcap=3.0, **MASKS["both_of_each"])
    options["alibi_slopes"] = np.geomspace(0.25, 2.0**-8, 4, dtype=F32)
    check(backend, problem(dtype, **FORMS["dense"], is_fp8=True), **options)


@pytest.mark.exhaustive(on="xla")
@on([("cpu", F32), ("sm90", BF16), ("xla", F32)])
@each_form
def test_a_negative_side_spoils_only_its_sequence(backend, dtype, form):
    call, own = problem(dtype, **FORMS[form]), 0 if form == "dense" else slice(0, 2)
    good = check(backend, call, local_window_size=(int32(2**31 - 1, 5, 140, 7), None))
    bad = run(backend, call, local_window_size=(int32(-1, 5, 140, 7), None))
    for name, array in good.items():
        expected = array.astype(F32)
        expected[own] = np.nan
        np.testing.assert_array_equal(bad[name].astype(F32), expected)


@pytest.mark.exhaustive(on="xla")
@on([("cpu", F32), ("sm90", BF16), ("xla", F32)])
@pytest.mark.parametrize("drafts", [16, (5, 1, 40)], ids=["16", "ragged"])
def test_a_tree_for_each_sequence(backend, dtype, drafts):
    call = problem(dtype, (333, 16, 141), drafts)
    check(backend, call, **random_trees(call, np.broadcast_to(drafts, 3)))
