"""`make_flax_attention`."""

import inspect
from collections.abc import Callable
from typing import Any, Unpack

import jax
from jax.typing import ArrayLike

from jaxflash._attention import layer_options
from jaxflash._attention.flax import flax_attention
from jaxflash._core import checks
from jaxflash._mods.keywords import FlaxOptions


def make_flax_attention(
    *, bias: ArrayLike | None = None, **options: Unpack[FlaxOptions]
) -> Callable[..., jax.Array]:
    """`flax_attention` with options that a layer's defaults cannot override.

    Attention is causal if either these options or the layer's call say so. Any other option that
    both give is an error.

    Args:
        bias: Floats that broadcast to `[batch...,N,T,S]`.
        **options: Those of `dot_product_attention`, except dropout, which is the layer's own.

    Returns:
        An `attention_fn` for linen's `MultiHeadDotProductAttention` or NNX's `MultiHeadAttention`.
    """
    layer_options.check_names("make_flax_attention", options)
    return _Bound({"bias": bias, **options})


class _Bound:
    # linen passes only the arguments that the signature names.
    __signature__ = inspect.signature(flax_attention)

    def __init__(self, options: dict[str, Any]) -> None:
        self.is_causal = checks.flag("is_causal", options.pop("is_causal", False))
        self.options = {name: value for name, value in options.items() if value is not None}

    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        *,
        is_causal: bool = False,
        **given: Any,
    ) -> jax.Array:
        if twice := [name for name in self.options if given.get(name) is not None]:
            raise TypeError(
                f"{' and '.join(twice)} came both from make_flax_attention and from the layer's "
                "call. Give each option in one place."
            )
        is_causal = checks.flag("is_causal", is_causal) or self.is_causal
        return flax_attention(query, key, value, is_causal=is_causal, **given | self.options)
