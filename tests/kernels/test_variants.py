"""Every variant of the tensor-core kernels, with the problems that tiles and schedules make hard.

A variant is a set of kernels, a class of head sizes, a dtype and a score path. Its backward pass is
fused, or split when few gradients are wanted, when it must be deterministic or, on Hopper, when
wide heads have options.
"""

import itertools

import numpy as np
import pytest

from tests.support.cases import (
    BF16,
    F16,
    F32,
    F64,
    TOKENS,
    check,
    coin,
    cotangents,
    gradients_of,
    int32,
    normal,
    on,
    run,
    tokens,
)
from tests.support.copies import check_copies
from tests.support.options import each_of, options_for

CLASSES = ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))
KERNELS = ("sm90", "sm80", "sm80_small")
EDGES = (16, 32, 48, 64, 80, 96, 128, 176, 192)


def variants(kernels=KERNELS, classes=CLASSES, splits=(False, True)):
    cases = [
        pytest.param(
            name.removesuffix("_small"),
            dict(size=size, value_size=value_size),
            is_split,
            id=f"{name}-h{size}-{'split' if is_split else 'fused'}",
            marks=[pytest.mark.small_tiles] * name.endswith("_small")
            + [pytest.mark.one_launch] * (not is_split),
        )
        for name, (size, value_size), is_split in itertools.product(kernels, classes, splits)
        if name == "sm90" or value_size != 192
    ]
    return pytest.mark.parametrize(("backend", "sizes", "is_split"), cases)


each_variant = variants()
each_persistent_variant = variants(["sm90"])


@each_variant
@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (128, 128), (384, 704)])
def test_whole_tiles(backend, sizes, is_split, queries, keys):
    inputs = tokens(BF16, batch=1, queries=queries, keys=keys, heads=1, **sizes)
    check(backend, *inputs, deterministic_backward=is_split)


@pytest.mark.emulate
@pytest.mark.sanitize
@each_variant
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("is_general", [False, True], ids=["plain", "general"])
def test_variant(backend, sizes, is_split, dtype, is_general):
    query, key, value = tokens(dtype, queries=203, keys=365, key_heads=1, **sizes)
    options = dict(is_causal=True, query_offset=162)
    if is_general:
        options |= options_for("bias_shared", query, key) | options_for("mask_blocks", query, key)
    check(backend, query, key, value, deterministic_backward=is_split, **options)


@pytest.mark.emulate
@pytest.mark.sanitize
@variants(["sm90"], CLASSES[:3], [False])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("name", ["softcap", "alibi", "mask_blocks", "dropout"])
def test_variant_for_one_option(backend, sizes, is_split, dtype, name):
    batch = 2 if name == "mask_blocks" else 1
    query, key, value = tokens(dtype, batch, queries=203, keys=600, key_heads=1, **sizes)
    options = dict(is_causal=True, query_offset=397) | options_for(name, query, key)
    check(backend, query, key, value, **options)


@variants(["sm90"], [(64, 64), (128, 128)], [False])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("softcap", [30, 50])
@pytest.mark.parametrize(
    ("level", "outlier"),
    [
        (0, 0.2),
        (0, 0.5),
        (0, 4),
        (0, -4),
        (0.2, 0.15),
        (0.35, 0.1),
        (0.9, 0),
        (-0.2, -1),
        (-0.4, 0),
    ],
)
def test_logits_near_the_end_of_the_caps_polynomial(
    backend, sizes, is_split, dtype, softcap, level, outlier
):
    """Logits lie around `level` times the cap, and a few keys' are `outlier` times it higher."""
    query, key, value = tokens(dtype, batch=1, queries=64, keys=700, heads=1, **sizes)
    query[..., 0] = softcap
    key[..., 0] = level * sizes["size"] ** 0.5
    key[:, 200:400:70, :, 0] = (level + outlier) * sizes["size"] ** 0.5
    check(backend, query, key, value, softcap=softcap, wrt=())


@pytest.mark.emulate
@pytest.mark.sanitize
@on([("sm90", BF16), ("sm80", BF16), ("sm80", F32), ("sm80", F64)])
@pytest.mark.parametrize("size", [24, 64, 120, 248])
@pytest.mark.parametrize("name", ["all_intervals", "everything"])
def test_helper_and_full_precision_kernels(backend, dtype, size, name):
    query, key, value = tokens(dtype, queries=131, keys=197, key_heads=1, size=size)
    options = options_for(name, query, key)
    wrt = [name for name in gradients_of(options) if name != "alibi_slopes"]  # which is plain JAX
    check(backend, query, key, value, wrt=wrt, **options)


@each_variant
@pytest.mark.parametrize(
    "name",
    [
        *("causal_offsets", "window", "segments_causal", "segments_returning", "mask", "mask_keys"),
        *("softcap", "bias_real", "alibi_offsets", "sinks_of_empty_rows", "dropout"),
    ],
)
def test_option(backend, sizes, is_split, name):
    query, key, value = tokens(BF16, queries=290, keys=400, key_heads=1, **sizes)
    options = options_for(name, query, key)
    check(backend, query, key, value, deterministic_backward=is_split, **options)


@each_variant
@pytest.mark.parametrize("edge", EDGES)
def test_arrays_that_end_beside_a_tile_edge(backend, sizes, is_split, edge):
    for queries, keys in ((edge - 1, edge + 1), (edge + 1, edge - 1)):
        inputs = tokens(BF16, queries=queries, keys=keys, heads=1, **sizes)
        check(backend, *inputs, deterministic_backward=is_split)


@each_variant
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_padding_that_starts_beside_a_tile_edge(backend, sizes, is_split, is_causal):
    query_lengths = int32(0, 1, *(edge + step for edge in EDGES for step in (-1, 0, 1)))
    key_lengths = np.roll(query_lengths, 4)
    query, key, value = tokens(BF16, batch=len(key_lengths), queries=200, heads=1, **sizes)
    cotangent = cotangents(query, value)[0]
    for array in (query, cotangent):
        array[np.arange(200) >= query_lengths[:, None]] = np.nan
    for array in (key, value):
        array[np.arange(200) >= key_lengths[:, None]] = np.nan
    options = dict(query_seq_lengths=query_lengths, key_value_seq_lengths=key_lengths)
    options.update(cotangent=cotangent, is_causal=is_causal, deterministic_backward=is_split)
    check(backend, query, key, value, **options)


@variants(splits=[True])
@pytest.mark.parametrize("wrt", ["query", "key value", "bias", "scale"])
def test_some_gradients(backend, sizes, is_split, wrt):
    query, key, value = tokens(BF16, queries=203, keys=365, key_heads=1, **sizes)
    name = {"bias": "bias_shared", "scale": "scale_traced"}.get(wrt, "causal_bottom_right")
    check(backend, query, key, value, wrt=wrt.split(), **options_for(name, query, key))


def uneven(name):
    """Options for five batch entries of 300 queries and 400 keys."""
    lengths = dict(
        query_seq_lengths=int32(300, 0, 129, 300, 40),
        key_value_seq_lengths=int32(400, 400, 60, 0, 333),
    )
    blocks = coin(6, (5, 1, 3, 4)).repeat(100, 2).repeat(100, 3)
    return {
        "full": {},
        "causal": dict(is_causal=True, query_offset=int32(100, 0, -150, 100, 7)),
        "lengths": lengths,
        "mask": dict(lengths, mask=blocks),
        "bias": dict(lengths, bias=normal(6, (5, 1, 300, 400), BF16)),
        "bias_and_cap": dict(lengths, bias=normal(6, (5, 2, 1, 400), BF16), softcap=2),
        "general": dict(lengths, mask=blocks, softcap=2),
    }[name]


@pytest.mark.heavy
@each_persistent_variant
@pytest.mark.parametrize(
    "name", ["full", "causal", "lengths", "mask", "bias", "bias_and_cap", "general"]
)
def test_each_block_takes_several_items(backend, sizes, is_split, name):
    inputs = tokens(BF16, batch=5, queries=300, keys=400, **sizes)
    check_copies(backend, 85, inputs, deterministic_backward=is_split, **uneven(name))


@pytest.mark.heavy
@each_persistent_variant
def test_each_block_takes_many_short_items(backend, sizes, is_split):
    inputs = tokens(BF16, batch=5, queries=20, keys=260, heads=1, **sizes)
    lengths = int32(30, 30, 7, 30, 260)
    check_copies(
        backend, 1500, inputs, deterministic_backward=is_split, key_value_seq_lengths=lengths
    )


@pytest.mark.heavy
@each_variant
@pytest.mark.parametrize("count", [65, 130], ids=["half_of_a_group", "whole_group"])
def test_blocks_sum_over_grouped_heads(backend, sizes, is_split, count):
    """With enough tiles of keys to fill the GPU, one block serves several query heads."""
    inputs = tokens(BF16, batch=5, queries=90, keys=400, heads=4, key_heads=1, **sizes)
    options = dict(is_causal=True, query_offset=int32(310, 0, 100, -50, 200))
    check_copies(backend, count, inputs, deterministic_backward=is_split, **options)


@variants(["sm90", "sm80"], [(128, 128)], [False])
@pytest.mark.parametrize("count", [8, pytest.param(110, marks=pytest.mark.heavy)])
def test_the_last_heads_share_a_tail(backend, sizes, is_split, count):
    """The shortest tiles of some heads, but not of all, are left to the end."""
    inputs = tokens(BF16, batch=1, queries=2100, keys=260, heads=1, **sizes)
    check_copies(backend, count, inputs, is_causal=True)


@variants(["sm90"], [(64, 64), (96, 96)], [False])
@pytest.mark.parametrize("queries", [64, 193, 257, 321])
@each_of(["segments_returning", "mask_blocks", "alibi", "dropout"])
def test_the_first_tile_is_the_short_one(backend, sizes, is_split, queries, name):
    """Causal tiles of 192 rows end with the queries, so the first starts up to 128 rows early."""
    query, key, value = tokens(BF16, queries=queries, heads=1, **sizes)
    options = options_for(name, query, key) | dict(is_causal=True)
    check(backend, query, key, value, wrt=(), **options)


@pytest.mark.emulate
@pytest.mark.sanitize
@variants(["sm90"], [(64, 64), (128, 128), (256, 256)])
def test_a_block_takes_a_second_item(backend, sizes, is_split):
    inputs = tokens(BF16, batch=5, queries=20, keys=30, heads=1, **sizes)
    check_copies(backend, 300, inputs, is_causal=True, deterministic_backward=is_split)


@pytest.mark.emulate
@pytest.mark.sanitize
@variants(["sm90"], [(64, 64), (128, 128), (192, 128)], [False])
def test_the_first_tile_of_keys_stores_for_every_query(backend, sizes, is_split):
    """The offset puts the later tiles' steps out of line with the first's."""
    inputs = tokens(BF16, batch=1, queries=280, keys=400, key_heads=1, **sizes)
    check(backend, *inputs, is_causal=True, query_offset=23)


@pytest.mark.sanitize
@variants(["sm90"], [(136, 136), (40, 160), (200, 8), (248, 216)], [False])
@pytest.mark.parametrize("name", ["all_intervals", "segments_returning"])
def test_wide_heads_that_end_inside_a_patch(backend, sizes, is_split, name):
    query, key, value = tokens(BF16, queries=131, keys=197, key_heads=1, **sizes)
    check(backend, query, key, value, **options_for(name, query, key))


@pytest.mark.heavy
@variants(["sm90", "sm80"], [(64, 64)], [False])
def test_batch_entries_take_turns_on_a_large_bias(backend, sizes, is_split):
    query, key, value = tokens(BF16, batch=3, queries=1040, heads=4, key_heads=2, size=16)
    options = options_for("bias_shared", query, key)
    check(backend, query, key, value, is_causal=True, wrt=(*TOKENS, "bias"), **options)


@pytest.mark.heavy
@variants(["sm90"], [(64, 64), (128, 128), (192, 128)], [False])
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_many_tiles_of_keys_follow_the_first(backend, sizes, is_split, is_causal):
    inputs = tokens(BF16, batch=1, queries=1000, heads=2, key_heads=1, **sizes)
    check_copies(backend, 70, inputs, is_causal=is_causal)


@pytest.mark.heavy
@each_variant
def test_busy_blocks_repeat_bit_for_bit(backend, sizes, is_split):
    inputs = [np.tile(x, (12, 1, 1, 1)) for x in tokens(BF16, queries=700, key_heads=1, **sizes)]
    options = dict(is_causal=True, deterministic_backward=is_split, wrt=TOKENS if is_split else ())
    first, second = (run(backend, *inputs, **options) for _ in range(2))
    assert [name for name in first if first[name].tobytes() != second[name].tobytes()] == []
