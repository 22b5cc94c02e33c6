"""Hopper's forward kernel for queries that see few keys, which takes only calls with many tiles."""

import numpy as np
import pytest

from tests.support.cases import BF16, F16, check, cotangents, int32, tokens
from tests.support.copies import check_copies
from tests.support.options import OPTIONS, options_for

pytestmark = pytest.mark.backends("sm90")


@pytest.mark.heavy
@pytest.mark.parametrize("name", OPTIONS)
def test_option(backend, name):
    query, key, value = tokens(BF16, queries=131, keys=197, heads=86, size=16)
    check(backend, query, key, value, wrt=(), **options_for(name, query, key))


@pytest.mark.emulate
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        (BF16, 64, {}),
        (F16, 24, {"softcap": 2.0}),
        (F16, 72, {}),
        (BF16, 88, {}),
        (BF16, 96, {"softcap": 2.0}),
    ],
    ids=str,
)
def test_variant(backend, dtype, size, options):
    inputs = tokens(dtype, queries=20, keys=77, heads=1, size=size)
    check_copies(backend, 512, inputs, wrt=(), **options)


@pytest.mark.heavy
@pytest.mark.sanitize
@pytest.mark.parametrize("size", [64, 80])
@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (196, 196), (256, 256), (1100, 77)])
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_a_block_takes_several_tiles(backend, size, queries, keys, is_causal):
    inputs = tokens(BF16, queries=queries, keys=keys, size=size)
    check_copies(backend, 2**17 // queries // 2, inputs, is_causal=is_causal)


@pytest.mark.heavy
@pytest.mark.parametrize("group", [1, 3, 8])
@pytest.mark.parametrize("window", [(0, 0), (127, 0), (30, 47), (177, 0), (178, 0)], ids=str)
def test_windows_on_grouped_heads(backend, group, window):
    inputs = tokens(BF16, queries=700, keys=750, heads=group, key_heads=1, size=32)
    check_copies(backend, 100, inputs, local_window_size=window, query_offset=int32(50, -21))


@pytest.mark.heavy
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_padding_is_inert(backend, is_causal):
    query_lengths, key_lengths = int32(0, 1, 64, 65, 200, 130), int32(9, 200, 81, 0, 80, 128)
    query, key, value = tokens(BF16, batch=6, queries=200, heads=22, size=16)
    cotangent = cotangents(query, value)[0]
    for array in (query, cotangent):
        array[np.arange(200) >= query_lengths[:, None]] = np.nan
    for array in (key, value):
        array[np.arange(200) >= key_lengths[:, None]] = np.nan
    lengths = dict(query_seq_lengths=query_lengths, key_value_seq_lengths=key_lengths)
    check(backend, query, key, value, cotangent=cotangent, is_causal=is_causal, **lengths)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("spread", [12, 3000])
def test_wide_logits(backend, dtype, spread):
    query, key, value = tokens(dtype, queries=131, keys=197)
    check_copies(backend, 100, (query * dtype.type(spread), key, value))
