"""Bad arguments of the functions for inference are refused while tracing."""

import jax
import numpy as np
import pytest
from jax.sharding import make_single_device_sharding

import jaxflash
from tests.support.cases import BF16, DROPOUT_KEY, F32, FP8


def zeros(*shape, dtype=F32):
    return np.zeros(shape, dtype)


def ids(*shape):
    return zeros(*shape, dtype=np.int32)


def caches(*shape, dtype=F32):
    return dict.fromkeys(("key_cache", "value_cache"), zeros(*shape, dtype=dtype))


def tokens(dtype):
    key = zeros(3, 7, 2, 8, dtype=dtype)
    return dict(query=zeros(3, 5, 4, 8, dtype=dtype), key=key, value=key)


CACHES, FP8_CACHES = caches(6, 4, 2, 8), caches(6, 4, 2, 8, dtype=FP8)
LATENT = dict(value_cache=None, value_size=4)
PAIRS = dict(source=ids(3), destination=ids(3))
GOOD = {
    "paged_attention": dict(
        CACHES, query=zeros(3, 1, 4, 8), block_tables=ids(3, 2), context_lengths=ids(3)
    ),
    "reshape_and_cache": dict(
        CACHES, key=zeros(5, 2, 8), value=zeros(5, 2, 8), slot_mapping=ids(5)
    ),
    "copy_blocks": CACHES | PAIRS,
    "swap_blocks": dict(PAIRS, source_cache=zeros(6, 4, 2, 8), destination_cache=zeros(9, 4, 2, 8)),
    "quantize_fp8": dict(x=zeros(3, 5, 4, 8)),
    "dot_product_attention": tokens(FP8),
}

BAD_VALUES = {
    "paged_attention": [
        (dict(query=zeros(3, 4, 8)), r"query must have shape \[B,T,N,H\].*query\[:, None\]"),
        (dict(cu_seqlens_q=ids(4)), r"with cu_seqlens_q, query must have shape \[total,N,H\]"),
        (dict(query=zeros(9, 4, 8), cu_seqlens_q=ids(3)), r"\[B \+ 1\] = \(4,\), got \(3,\)"),
        (dict(query=zeros(3, 1, 4, 7)), "same head size"),
        (dict(query=zeros(3, 1, 5, 8)), r"heads \(5\) must be a positive multiple.*layout"),
        (caches(6, 3, 2, 8), r"power of two from 1 to 256, got shape \(6, 3, 2, 8\)"),
        (caches(6, 512, 2, 8), "power of two from 1 to 256"),
        (caches(24, 2, 8), r"key_cache must have shape \[pages, page size, heads, head size\]"),
        (caches(6, 4, 0, 8), "at least 1"),
        (dict(value_cache=zeros(5, 4, 2, 8)), "same pages, page size and heads"),
        (dict(block_tables=ids(2, 2)), r"block_tables must have shape .* B = 3, got \(2, 2\)"),
        (dict(block_tables=ids(3)), "block_tables must have shape"),
        (dict(context_lengths=5), r"context_lengths must have shape \[B\] = \(3,\)"),
        (dict(sinks=zeros(2)), "sinks must have shape"),
        (dict(alibi_slopes=zeros(2, 4)), "alibi_slopes must have shape"),
        (dict(local_window_size=(-1, 0)), "-1 is None here"),
        (dict(local_window_size=(ids(3) - 1, 0)), "-1 is None here"),
        (dict(local_window_size=(ids(2), 0)), r"a side of .* \[B\] = \(3,\), got \(2,\)"),
        (dict(local_window_size=ids(3)), r"pass a pair such as \(left, None\)"),
        (dict(LATENT, value_size=9), "between 1 and key_cache's head size 8, got 9"),
        (dict(LATENT, value_size=0), "between 1 and"),
        (dict(FP8_CACHES | LATENT, descale=zeros(3)), r"descale must broadcast to \[K\] = \(2,\)"),
        (dict(batch_invariant=True, implementation="xla"), "Pass implementation=None"),
        (dict(FP8_CACHES, descale=(1, 1, 1)), r"descale must be a tuple \(k, v\), got 3"),
        (dict(FP8_CACHES, descale=(1, zeros(4))), r"descale\[1\] must broadcast to \[K\] = \(2,\)"),
    ],
    "reshape_and_cache": [
        (dict(key=zeros(1, 5, 2, 8)), "key must have shape.*Merge the batch and length"),
        (dict(value=zeros(5, 2, 4)), r"value_cache's \(2, 8\), got \(5, 2, 4\)"),
        (dict(value=zeros(4, 2, 8)), "as many tokens"),
        (dict(slot_mapping=ids(4)), r"slot_mapping must have shape \[tokens\] = \(5,\)"),
    ],
    "copy_blocks": [
        (dict(source=ids(3, 2)), r"source must have shape \[pairs\]"),
        (dict(destination=ids(2)), r"destination must have shape \[pairs\] = \(3,\)"),
    ],
    "swap_blocks": [(dict(source_cache=zeros(6, 8, 2, 8)), "only in their number of pages")],
    "quantize_fp8": [
        (dict(x=zeros(5, 8)), "x must have shape"),
        (dict(heads=3), "heads must divide x's 4 heads, got 3"),
        (dict(heads=0), "heads must divide"),
    ],
    "dot_product_attention": [
        (dict(batch_invariant=True, implementation="xla"), "Pass implementation=None"),
        (
            dict(batch_invariant=True, dropout_rate=0.1, dropout_key=DROPOUT_KEY),
            "with dropout_rate",
        ),
        (dict(descale=(1, 1)), r"descale must be a tuple \(q, k, v\), got 2"),
        (dict(descale=(zeros(3, 4), 1, 1)), r"\[B,K\] = \(3, 2\), got \(3, 4\).*heads=K"),
    ],
}

BAD_TYPES = {
    "paged_attention": [
        (dict(query=zeros(3, 1, 4, 8, dtype=BF16)), "query's dtype bfloat16, or float8_e4m3fn"),
        (dict(FP8_CACHES, query=zeros(3, 1, 4, 8, dtype=FP8)), "query's dtype must be one of"),
        (dict(value_cache=FP8_CACHES["value_cache"]), "value_cache must have key_cache's dtype"),
        (caches(6, 4, 2, 8, dtype=np.int8), "key_cache's dtype must be one of"),
        (dict(block_tables=zeros(3, 2)), "block_tables must have an integer dtype"),
        (dict(descale=(1, 1)), "descale is for float8_e4m3fn arrays, got float32"),
        (dict(FP8_CACHES, descale=0.5), r"descale must be a tuple \(k, v\), got float"),
        (dict(value_cache=None), "a latent cache.*Pass value_size"),
        (dict(value_size=4), "Leave it out, or pass None as value_cache"),
        (dict(LATENT, value_size=4.0), "value_size must be an integer"),
        (dict(LATENT, descale=0.5), "descale is for float8_e4m3fn arrays"),
        (dict(FP8_CACHES | LATENT, descale=(1, 1)), "one factor.*Pass descale=factor"),
    ],
    "reshape_and_cache": [
        (dict(key=zeros(5, 2, 8, dtype=BF16)), "key must have key_cache's dtype float32"),
        (dict(slot_mapping=zeros(5)), "slot_mapping must have an integer dtype"),
        (dict(descale=(1, 1)), "descale is for float8_e4m3fn"),
        (dict(value=None), "value is None, so value and value_cache must both be"),
        (dict(value_cache=None), "value_cache is None, so value and value_cache must both be"),
        (dict(FP8_CACHES, value=None, value_cache=None, descale=(1, 1)), "Pass descale=factor"),
        (
            dict(FP8_CACHES, value=zeros(5, 2, 8, dtype=FP8), descale=(1, 1)),
            "value is already quantized to float8_e4m3fn.*Leave descale out",
        ),
    ],
    "copy_blocks": [(dict(source={0: 1}), "source must be an array, got dict")],
    "swap_blocks": [(dict(source_cache=FP8_CACHES["key_cache"]), "source_cache's dtype")],
    "quantize_fp8": [
        (dict(x=ids(5, 4, 8)), "x must have a float dtype"),
        (dict(heads=2.0), "heads must be a Python int"),
    ],
    "dot_product_attention": [
        (dict(tokens(BF16), descale=(1, 1, 1)), "descale is for float8_e4m3fn.*quantize_fp8"),
        (dict(descale=(1, None, 1)), r"descale\[1\] must be an array"),
        (dict(query=tokens(BF16)["query"]), "key must have the query's dtype"),
    ],
}


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        (name, changes, error, message)
        for error, table in ((ValueError, BAD_VALUES), (TypeError, BAD_TYPES))
        for name, rows in table.items()
        for changes, message in rows
    ],
)
def test_bad_argument(name, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(jaxflash, name)(**GOOD[name] | changes)


@pytest.mark.parametrize("name", ["paged_attention", "reshape_and_cache"])
def test_a_cache_in_host_memory(name, device):
    on_host = jax.device_put(CACHES, make_single_device_sharding(device, memory_kind="pinned_host"))
    with pytest.raises(ValueError, match=r"key_cache must be in device memory.*swap_blocks"):
        getattr(jaxflash, name)(**GOOD[name] | on_host)


def test_ring_attention_is_not_invariant():
    with pytest.raises(TypeError, match=r"takes no batch_invariant.*Use dot_product_attention"):
        jaxflash.ring_attention(**tokens(F32), axis_name="ring", batch_invariant=True)


def test_layers_return_no_largest_logits():
    with pytest.raises(TypeError, match=r"no argument return_max_logits.*call dot_product_att"):
        jaxflash.flax_attention(**tokens(F32), return_max_logits=True)


def test_ring_attention_takes_no_fp8():
    with pytest.raises(TypeError, match="float64, got float8_e4m3fn"):
        jaxflash.ring_attention(**tokens(FP8), axis_name="ring")
