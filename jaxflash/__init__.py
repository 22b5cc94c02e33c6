"""Exact flash attention for JAX."""

from jaxflash._diagnosis import import_guard

with import_guard.keep_failure_for_diagnosis():
    # First, to refuse a JAX that the rest cannot use.
    from jaxflash._native import loader  # noqa: F401

    # isort: split
    from jaxflash import patterns
    from jaxflash._attention.dot_product import dot_product_attention
    from jaxflash._attention.flax import flax_attention
    from jaxflash._attention.flax_binding import make_flax_attention
    from jaxflash._attention.merge import merge_attention
    from jaxflash._attention.paged import paged_attention
    from jaxflash._attention.varlen import varlen_attention
    from jaxflash._cache.updates import copy_blocks, reshape_and_cache, swap_blocks
    from jaxflash._core.fp8 import quantize_fp8
    from jaxflash._mods.block_mask import BlockMask, create_block_mask
    from jaxflash._primitives.backends import describe_backend
    from jaxflash._primitives.derivatives import checkpoint_policy
    from jaxflash._ring.attention import ring_attention
    from jaxflash._ring.zigzag import from_zigzag, to_zigzag

__all__ = [
    "BlockMask",
    "checkpoint_policy",
    "copy_blocks",
    "create_block_mask",
    "describe_backend",
    "dot_product_attention",
    "flax_attention",
    "from_zigzag",
    "make_flax_attention",
    "merge_attention",
    "paged_attention",
    "patterns",
    "quantize_fp8",
    "reshape_and_cache",
    "ring_attention",
    "swap_blocks",
    "to_zigzag",
    "varlen_attention",
]
