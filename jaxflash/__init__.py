"""Exact flash attention for JAX."""

from jaxflash._attention import dot_product_attention
from jaxflash._backends import describe_backend
from jaxflash._derivatives import checkpoint_policy
from jaxflash._varlen import varlen_attention

__all__ = [
    "checkpoint_policy",
    "describe_backend",
    "dot_product_attention",
    "varlen_attention",
]
