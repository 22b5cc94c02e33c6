"""Calls for a type checker to read. test_types.py runs mypy on them, and nothing runs them.

Each wrong call ignores the error that it must get, and an ignore that is not needed is an error.
"""

# mypy: warn-unused-ignores

from typing import assert_type

import jax
import numpy as np

import jaxflash

Pair = tuple[jax.Array, jax.Array]
Triple = tuple[jax.Array, jax.Array, jax.Array]


def results(x: jax.Array, host: np.ndarray, flag: bool) -> None:
    assert_type(jaxflash.dot_product_attention(x, x, x), jax.Array)
    assert_type(jaxflash.dot_product_attention(x, x, x, return_residual=True), Pair)
    assert_type(jaxflash.dot_product_attention(x, x, x, return_residual=flag), jax.Array | Pair)
    assert_type(jaxflash.varlen_attention(x, x, x, x, x), jax.Array)
    assert_type(jaxflash.varlen_attention(x, x, x, x, x, return_residual=True), Pair)
    assert_type(jaxflash.varlen_attention(x, x, x, x, x, return_residual=flag), jax.Array | Pair)
    assert_type(jaxflash.paged_attention(x, x, x, x, x), jax.Array)
    assert_type(jaxflash.paged_attention(x, x, x, x, x, return_residual=True), Pair)
    assert_type(jaxflash.paged_attention(x, x, x, x, x, return_residual=flag), jax.Array | Pair)
    assert_type(jaxflash.ring_attention(x, x, x, axis_name="a"), jax.Array)
    assert_type(jaxflash.ring_attention(x, x, x, axis_name="a", return_residual=True), Pair)
    assert_type(
        jaxflash.ring_attention(x, x, x, axis_name="a", return_residual=flag), jax.Array | Pair
    )
    assert_type(jaxflash.flax_attention(x, x, x), jax.Array)
    assert_type(jaxflash.merge_attention(x, x, x, x), Pair)
    assert_type(jaxflash.quantize_fp8(x), Pair)
    assert_type(jaxflash.reshape_and_cache(x, x, x, x, x), Pair)
    assert_type(jaxflash.copy_blocks(x, x, x, x), Pair)
    assert_type(jaxflash.swap_blocks(x, x, x, x), jax.Array)
    assert_type(jaxflash.to_zigzag(x, ring_size=2), jax.Array)
    assert_type(jaxflash.from_zigzag(host, ring_size=2), np.ndarray)
    assert_type(jaxflash.describe_backend(), str)


def largest_logits(x: jax.Array, flag: bool) -> None:
    dense, varlen = jaxflash.dot_product_attention, jaxflash.varlen_attention
    paged, ring = jaxflash.paged_attention, jaxflash.ring_attention
    assert_type(dense(x, x, x, return_max_logits=True), Pair)
    assert_type(dense(x, x, x, return_residual=True, return_max_logits=True), Triple)
    assert_type(dense(x, x, x, return_max_logits=flag), jax.Array | tuple[jax.Array, ...])
    assert_type(varlen(x, x, x, x, x, return_max_logits=True), Pair)
    assert_type(varlen(x, x, x, x, x, return_residual=True, return_max_logits=True), Triple)
    assert_type(paged(x, x, x, x, x, return_max_logits=True), Pair)
    assert_type(paged(x, x, x, x, x, return_residual=True, return_max_logits=True), Triple)
    assert_type(ring(x, x, x, axis_name="a", return_max_logits=True), Pair)
    assert_type(ring(x, x, x, axis_name="a", return_residual=True, return_max_logits=True), Triple)


def latent_cache(x: jax.Array) -> None:
    assert_type(jaxflash.paged_attention(x, x, None, x, x, value_size=4, descale=0.5), jax.Array)
    assert_type(jaxflash.reshape_and_cache(x, None, x, None, x, descale=x), tuple[jax.Array, None])
    assert_type(jaxflash.copy_blocks(x, None, x, x), tuple[jax.Array, None])
    jaxflash.reshape_and_cache(x, x, x, None, x)  # type: ignore[call-overload]


def right_options(x: jax.Array, host: np.ndarray) -> None:
    jaxflash.dot_product_attention(host, x, x, scale=0.5, local_window_size=(3, None))
    jaxflash.dot_product_attention(x, x, x, segment_ids=(x, host), dropout_rate=0.1, dropout_key=x)
    jaxflash.varlen_attention(x, x, x, host, host, implementation="xla", descale=(x, 1.0, x))
    jaxflash.paged_attention(x, x, x, x, x, cu_seqlens_q=x, sinks=x, descale=(x, x))
    jaxflash.paged_attention(x, x, x, x, x, is_causal=False, batch_invariant=True)
    jaxflash.ring_attention(x, x, x, axis_name=("a", "b"), zigzag=True, sinks=x)
    jaxflash.flax_attention(x, x, x, is_causal=True, query_offset=3, dropout_rate=0.1)
    causal = jaxflash.patterns.causal
    jaxflash.varlen_attention(x, x, x, x, x, mask_mod=causal, score_mod=lambda s, b, h, i, j: s)
    jaxflash.flax_attention(x, x, x, block_mask=jaxflash.create_block_mask(causal, 1, None, 4, 4))
    jax.checkpoint(jaxflash.dot_product_attention, policy=jaxflash.checkpoint_policy)


def wrong_options(x: jax.Array) -> None:
    jaxflash.dot_product_attention(x, x, x, causal=True)  # type: ignore[call-overload]
    jaxflash.dot_product_attention(x, x, x, implementation="cudnn")  # type: ignore[call-overload]
    jaxflash.dot_product_attention(x, x, x, softcap="30")  # type: ignore[call-overload]
    jaxflash.varlen_attention(x, x, x, x, x, segment_ids=x)  # type: ignore[call-overload]
    jaxflash.paged_attention(x, x, x, x, x, dropout_rate=0.1)  # type: ignore[call-overload]
    jaxflash.paged_attention(x, x, x, x, x, descale=(x, x, x))  # type: ignore[arg-type]
    jaxflash.ring_attention(x, x, x, axis_name="a", bias=x)  # type: ignore[call-overload]
    jaxflash.ring_attention(x, x, x, axis_name="a", mask=x)  # type: ignore[call-overload]
    jaxflash.ring_attention(x, x, x, axis_name="a", batch_invariant=True)  # type: ignore[call-overload]
    jaxflash.flax_attention(x, x, x, return_residual=True)  # type: ignore[call-arg]
    jaxflash.flax_attention(x, x, x, is_causal="yes")  # type: ignore[arg-type]
