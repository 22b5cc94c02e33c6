"""16-bit results where they are small differences of large terms, or sums of tiny ones."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import hostile, paging
from tests.support.cases import (
    BF16,
    F16,
    F64,
    FP8,
    check_as_unfused,
    cotangents,
    expect,
    int32,
    on,
    run,
    tokens,
)
from tests.support.options import dropout

pytestmark = pytest.mark.one_launch

BACKENDS = ("cpu", "sm90", "sm80", "xla")
on_each_narrow_kernel = on([(backend, dtype) for backend in BACKENDS for dtype in (BF16, F16)])
each_narrow_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
on_tensor_cores = pytest.mark.backends("sm90", "sm80")

LEADERS = {"first": [0], "middle": [300], "last": [-1], "tied": [5, -70]}
OPTIONS = {
    "plain": {},
    "dropout": dropout(0.1),
    "softcap": dict(softcap=30.0),
    "deterministic": dict(deterministic_backward=True),
}


def eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def check_kind(backend, dtype, kind, queries=512, keys=512, sizes=(64, 64), **options):
    """Causal only where every row then sees the leader, since easy rows would hide the others."""
    shape = dict(batch=1, queries=queries, keys=keys, size=sizes[0], value_size=sizes[1])
    query, key, value = tokens(dtype, **shape)
    if kind == "offsets":
        hostile.add_offsets(key, value)
    else:
        hostile.make_leaders(query, key, LEADERS[kind], 10)
    options.update(is_causal=kind in ("offsets", "first"), query_offset=keys - queries)
    return check_as_unfused(backend, query, key, value, **options)


@pytest.mark.usual("bfloat16", on="xla")
@on_each_narrow_kernel
def test_keys_and_values_with_a_common_offset(backend, dtype):
    errors = check_kind(backend, dtype, "offsets")
    assert errors["query"] <= 0.032 * eps(dtype) / eps(BF16)


@pytest.mark.usual("bfloat16", on="xla")
@on_each_narrow_kernel
@pytest.mark.parametrize("place", ["first", "middle", "last"])
def test_one_key_leads(backend, dtype, place):
    errors = check_kind(backend, dtype, place)
    assert max(errors["query"], errors["key"]) <= 0.005 * eps(dtype) / eps(BF16)


@pytest.mark.usual("bfloat16", on="xla")
@on_each_narrow_kernel
def test_two_keys_share_the_lead(backend, dtype):
    check_kind(backend, dtype, "tied")


@pytest.mark.usual("cpu", "first-softcap")
@pytest.mark.parametrize("name", ["dropout", "softcap"])
@pytest.mark.parametrize("kind", ["offsets", "first"])
@pytest.mark.backends("cpu", "xla")
def test_options(backend, kind, name):
    check_kind(backend, BF16, kind, **OPTIONS[name])


@pytest.mark.heavy
@on_tensor_cores
@each_narrow_dtype
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("offsets", name) for name in OPTIONS),
        *[
            ("first", "plain"),
            ("middle", "dropout"),
            ("last", "softcap"),
            ("tied", "deterministic"),
        ],
    ],
)
def test_each_width_and_option(backend, dtype, sizes, kind, name):
    check_kind(backend, dtype, kind, sizes=sizes, **OPTIONS[name])


@pytest.mark.sanitize
@on_tensor_cores
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(BF16, (64, 64)), (F16, (40, 33)), (BF16, (128, 128)), (F16, (256, 256))],
    ids=str,
)
def test_tiles_that_end_early(backend, dtype, sizes):
    check_kind(backend, dtype, "offsets", queries=203, keys=203, sizes=sizes)


@on([("cpu", BF16), ("sm90", BF16), ("sm80", BF16), ("sm80", F16)])
@pytest.mark.parametrize("kind", ["offsets", pytest.param("middle", marks=pytest.mark.sanitize)])
def test_few_queries_on_many_keys(backend, dtype, kind):
    """On a GPU, blocks split the keys, and their merged output must keep its further bits too."""
    query, key, value = tokens(dtype, batch=8, queries=8, keys=600, heads=4, key_heads=1)
    if kind == "offsets":
        hostile.add_offsets(key, value)
    else:
        hostile.make_leaders(query, key, LEADERS[kind], 10)
    check_as_unfused(backend, query, key, value)


@pytest.mark.usual("float16", on="xla")
@on_each_narrow_kernel
def test_a_far_lead_leaves_only_the_saved_outputs_error(backend, dtype):
    """The gradients vanish, but for `delta`, whose terms have eight more bits than the dtype."""
    query, key, value = tokens(dtype, batch=4, queries=130, keys=512, heads=1)
    for entry, lead in enumerate((14, 18, 25, 60)):
        hostile.make_leaders(query[entry, None], key[entry, None], [300], lead)
    actual = run(backend, query, key, value)
    expected = expect(query, key, value, wide_softmax=True)
    terms = cotangents(query, value)[0].astype(F64) * expected["output"].exact
    of_delta = 2 * eps(dtype) / 256 * np.linalg.norm(terms, axis=-1, keepdims=True)
    floors = {
        "query": of_delta * key[:, 300, None].astype(F64),
        "key": of_delta * query.astype(F64),
    }
    for name, floor in floors.items():
        errors = actual[name].astype(F64) - expected[name].exact, expected[name].plain_error, floor
        ours, plain, floor = (np.linalg.norm(x.reshape(4, -1), axis=1) for x in errors)
        np.testing.assert_array_less(ours, 2 * plain + floor / 8, name)  # times the scale


MANY_KEYS = 2**15


def many_small_weights(dtype, queries, size, lead):
    """A key with no value leads, first in one entry and in the middle of the other.

    The others' values have mean 1. At a lead of 14 each of their weights is zero in FP8, and at 18
    in float16, yet together they are 3% and 0.06% of the row.
    """
    query, key, value = tokens(F64, queries=queries, keys=MANY_KEYS, heads=1, size=size)
    query[..., 1:] /= 2
    value = value / 4 + 1
    for entry, leader in enumerate((0, MANY_KEYS // 2 + 5)):
        key[entry, leader] = value[entry, leader] = 0
        hostile.make_leaders(query[entry, None], key[entry, None], [leader], lead)
    return query.astype(dtype), key.astype(dtype), value.astype(dtype)


def assert_no_weight_is_lost(output, query, key, value, but=0):
    query, key, value = (x[:, :, 0].astype(F64) for x in (query, key, value))
    weights = np.exp(query @ key.mT / np.sqrt(key.shape[-1]))
    exact = weights @ value / weights.sum(-1, keepdims=True)
    # The weights' own roundings average out, which leaves the output's and as much again.
    np.testing.assert_allclose(output[:, :, 0].astype(F64), exact, rtol=eps(BF16) + but / MANY_KEYS)


@pytest.mark.usual("few", on="xla")
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("backend", "dtype", "size"),
    [
        *((backend, dtype, 64) for backend in BACKENDS for dtype in (FP8, F16)),
        *[("sm90", FP8, 128), ("sm90", FP8, 256), ("sm90", F16, 128), ("sm90", BF16, 128)],
    ],
    ids=str,
)
@pytest.mark.parametrize("queries", [130, 1], ids=["many", "few"])
def test_small_weights_do_not_flush_to_zero(backend, dtype, size, queries):
    inputs = many_small_weights(dtype, queries, size, 14 if dtype == FP8 else 18)
    output = run(backend, *inputs, wrt=(), cotangent=0)["output"]
    # Keys in the leader's own step share its scale in an FP8 product.
    assert_no_weight_is_lost(output, *inputs, but=160 if (backend, dtype) == ("sm90", FP8) else 0)


@pytest.mark.usual("decode", on="xla")
@pytest.mark.heavy
@pytest.mark.parametrize("queries", [130, 1], ids=["prefill", "decode"])
def test_small_weights_on_an_fp8_cache_do_not_flush_to_zero(backend, queries):
    query, key, value = many_small_weights(FP8, queries, 64, 18)
    for array in (key, value):  # The queries' own tokens, which not all of them see.
        array[:, -queries:] = 0
    key[:, -queries:, :, 0] = -448
    call = dict(
        query=query.astype(BF16),
        key_cache=key.reshape(-1, 16, 1, 64),
        value_cache=value.reshape(-1, 16, 1, 64),
        block_tables=np.arange(2 * MANY_KEYS // 16, dtype=np.int32).reshape(2, -1),
        context_lengths=int32(MANY_KEYS, MANY_KEYS),
    )
    assert_no_weight_is_lost(paging.run(backend, call)["output"], query, key, value)
