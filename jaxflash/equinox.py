"""Equinox's attention layer on jaxflash's kernels. It needs the extra `equinox`."""

import warnings
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash._attention import layer_options
from jaxflash._attention.dot_product import dot_product_attention
from jaxflash._core import checks, extras
from jaxflash._mods import arguments as mod_arguments
from jaxflash._mods.keywords import FlaxOptions

with extras.needs("equinox", extra="equinox"):
    import equinox

__all__ = ["MultiheadAttention"]

_Heads = tuple[jax.Array, jax.Array, jax.Array]


class MultiheadAttention(equinox.nn.MultiheadAttention):
    """`equinox.nn.MultiheadAttention`, with its constructor's arguments and its leaves."""

    def __call__(
        self,
        query: jax.Array,
        key_: jax.Array,
        value: jax.Array,
        mask: ArrayLike | None = None,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        deterministic: bool | None = None,
        process_heads: Callable[[jax.Array, jax.Array, jax.Array], _Heads] | None = None,
        bias: ArrayLike | None = None,
        **options: Unpack[FlaxOptions],
    ) -> jax.Array:
        """Applies the layer to one sequence. Under `jax.vmap`, a batch is still one kernel call.

        Args:
            query: `[T,query_size]`.
            key_: `[S,key_size]`.
            value: `[S,value_size]`.
            mask: Broadcasts to `[N,T,S]`. True, or not zero, where a key is visible.
            key: A JAX random key for dropout. It gives another pattern than it does in Equinox.
            inference: Turns dropout off. By default, the layer's own setting.
            deterministic: Equinox's deprecated name for `inference`.
            process_heads: Maps the projected query, key and value, each `[tokens,N,size]`, to
                arrays of the same shapes.
            bias: Floats that broadcast to `[N,T,S]`.
            **options: Those of `dot_product_attention` but its dropout, with no batch axis.

        Returns:
            `[T,output_size]`.
        """
        layer_options.check_names("jaxflash.equinox.MultiheadAttention", options)
        if deterministic is not None:
            warnings.warn("deterministic is deprecated in favour of inference", stacklevel=2)
            inference = deterministic
        if inference is None:
            inference = self.dropout.inference
        rate = 0.0 if checks.flag("inference", inference) else checks.dropout_rate(self.dropout.p)
        if rate and key is None:
            raise ValueError(f"dropout_p={rate} needs a key, or inference=True")
        mod_arguments.refuse_misplaced(bias, mask)
        if mask is not None:
            mask = checks.mask(mask, takes_floats=True)

        heads = (
            self._heads("query", self.query_proj, query),
            self._heads("key_", self.key_proj, key_),
            self._heads("value", self.value_proj, value),
        )
        if process_heads is not None:
            shapes, heads = [array.shape for array in heads], process_heads(*heads)
            if (found := [array.shape for array in heads]) != shapes:
                raise ValueError(f"process_heads must keep the shapes {shapes}, got {found}")
        dtype = jnp.result_type(*heads)
        query, key_, value = (array.astype(dtype) for array in heads)
        output = dot_product_attention(
            query, key_, value, bias, mask, dropout_rate=rate, dropout_key=key, **options
        )
        return jax.vmap(self.output_proj)(jax.lax.collapse(output, 1))

    def _heads(
        self, name: str, projection: Callable[[jax.Array], jax.Array], tokens: jax.Array
    ) -> jax.Array:
        if tokens.ndim != 2:
            raise ValueError(
                f"{name} must have shape [tokens, features], got {tokens.shape}. Use jax.vmap for "
                "a batch."
            )
        return jax.vmap(lambda token: projection(token).reshape(self.num_heads, -1))(tokens)
