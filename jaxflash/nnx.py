"""Flax NNX's attention layer on jaxflash's kernels. It needs the extra `nnx`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxflash._attention import layer_options
from jaxflash._attention.flax import flax_attention
from jaxflash._core import extras

with extras.needs("flax", extra="nnx"):
    from flax import nnx

__all__ = ["MultiHeadAttention"]

_FLAX_ARGUMENTS = tuple(inspect.signature(nnx.MultiHeadAttention.__call__).parameters)


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention`, with its constructor's arguments and its state.

    An `attention_fn` of your own, such as one that rotates queries and keys, gets the call's
    options as keywords. It should end in `jaxflash.flax_attention`.
    """

    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        bias: ArrayLike | None = None,
        **arguments: Any,
    ) -> jax.Array:
        """Applies the layer.

        Args:
            inputs_q: `[batch...,T,features]`.
            inputs_k: `[batch...,S,features]`. By default, `inputs_q`.
            inputs_v: Likewise. By default, `inputs_k`.
            bias: Floats that broadcast to `[batch...,N,T,S]`.
            **arguments: Those of Flax's call, such as `mask` and `decode`, and the options of
                `dot_product_attention` but its dropout. Their B is the last batch axis. In
                decoding, `query_offset` is the cache's index.

        Returns:
            `[batch...,T,out_features]`.
        """
        own = {name: arguments.pop(name) for name in _FLAX_ARGUMENTS if name in arguments}
        layer_options.check_names("jaxflash.nnx.MultiHeadAttention", arguments)
        if bias is not None:
            arguments["bias"] = bias
        decodes = self.decode if own.get("decode") is None else own["decode"]
        if decodes and self.cache_index is not None and arguments.get("query_offset") is None:
            arguments["query_offset"] = self.cache_index[...]

        # A stand-in with the same variables carries the options, so the layer's graph is unchanged.
        stand_in = object.__new__(type(self))
        attention_fn = functools.partial(_fused(self.attention_fn), **arguments)
        vars(stand_in).update(vars(self), attention_fn=attention_fn)
        return nnx.MultiHeadAttention.__call__(stand_in, inputs_q, inputs_k, inputs_v, **own)


def _fused(attention_fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    if attention_fn is nnx.dot_product_attention:
        return flax_attention
    inner = attention_fn.func if isinstance(attention_fn, functools.partial) else attention_fn
    if getattr(inner, "__module__", "").startswith("flax."):
        raise ValueError(
            f"attention_fn is Flax's {getattr(inner, '__name__', inner)}, which would skip "
            "jaxflash's kernels. Leave it out, or pass a function of your own that ends in "
            "jaxflash.flax_attention."
        )
    return attention_fn
