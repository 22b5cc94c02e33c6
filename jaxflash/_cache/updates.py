"""Updates of a paged cache: `reshape_and_cache`, `copy_blocks` and `swap_blocks`."""

from functools import partial
from typing import overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash._cache import moves
from jaxflash._core import checks, fp8
from jaxflash._core.arguments import integers
from jaxflash._core.operands import FP8, real_type

Caches = tuple[jax.Array, jax.Array | None]


@overload
def reshape_and_cache(
    key: ArrayLike,
    value: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    slot_mapping: ArrayLike,
    *,
    descale: tuple[ArrayLike, ArrayLike] | None = None,
) -> tuple[jax.Array, jax.Array]: ...


@overload
def reshape_and_cache(
    key: ArrayLike,
    value: None,
    key_cache: ArrayLike,
    value_cache: None,
    slot_mapping: ArrayLike,
    *,
    descale: ArrayLike | None = None,
) -> tuple[jax.Array, None]: ...


def reshape_and_cache(
    key: ArrayLike,
    value: ArrayLike | None,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    slot_mapping: ArrayLike,
    *,
    descale: tuple[ArrayLike, ArrayLike] | ArrayLike | None = None,
) -> Caches:
    """Writes tokens into a paged cache: in place, if it is donated or carried through a loop.

    Args:
        key: `[tokens,K,H]`, in the cache's dtype, or in any float dtype for a float8_e4m3fn cache.
        value: `[tokens,K,Hv]`, likewise. None for [a latent cache](inference.md#a-latent-cache).
        key_cache: `[pages, page size, K, H]`.
        value_cache: `[pages, page size, K, Hv]`, or None for a latent cache.
        slot_mapping: Integers `[tokens]`. Slot `s` is row `s % page size` of page
            `s // page size`. A negative or too large one is skipped. Of several tokens with one
            slot, the last is written.
        descale: For a float8_e4m3fn cache, factors `(key, value)`, each a scalar or `[K]`. Tokens
            are divided by them, and saturate. Tokens that are float8_e4m3fn already take none, and
            are stored as they are. A latent cache takes one factor, not in a tuple.

    Returns:
        The new `key_cache` and `value_cache`.
    """
    caches = checks.caches(key_cache, value_cache)
    checks.check_on_device(*caches)
    key = _tokens("key", key, caches[0])
    value = _values(value, caches[1], key)
    slots = integers("slot_mapping", slot_mapping, {"[tokens]": key.shape[:1]})
    factors = None
    if descale is not None:
        factors = checks.cache_descales(descale, caches[0], is_latent=value is None)
        _refuse_quantized(key=key, value=value)
    return _reshape_and_cache((key, value), caches, slots, factors)


@overload
def copy_blocks(
    key_cache: ArrayLike, value_cache: ArrayLike, source: ArrayLike, destination: ArrayLike
) -> tuple[jax.Array, jax.Array]: ...


@overload
def copy_blocks(
    key_cache: ArrayLike, value_cache: None, source: ArrayLike, destination: ArrayLike
) -> tuple[jax.Array, None]: ...


def copy_blocks(
    key_cache: ArrayLike, value_cache: ArrayLike | None, source: ArrayLike, destination: ArrayLike
) -> Caches:
    """Copies pages within a cache: in place, if it is donated or carried through a loop.

    Every source is read as it was before the call. A pair with a negative or too large page is
    skipped. Of several pairs with one destination, the last is written.

    Args:
        key_cache: `[pages, page size, K, H]`.
        value_cache: `[pages, page size, K, Hv]`, or None for a latent cache.
        source: Integers `[pairs]`: the pages to read.
        destination: Integers `[pairs]`: the pages to write.

    Returns:
        The new `key_cache` and `value_cache`.
    """
    return _copy_blocks(checks.caches(key_cache, value_cache), *_pairs(source, destination))


def swap_blocks(
    source_cache: ArrayLike, destination_cache: ArrayLike, source: ArrayLike, destination: ArrayLike
) -> jax.Array:
    """Copies pages from one array to another, by the rules of `copy_blocks`.

    Either array may be in `pinned_host` memory. Only the listed pages then travel.

    Args:
        source_cache: `[pages, page size, K, H]`.
        destination_cache: The same, but for the number of pages.
        source: Integers `[pairs]`: the pages of `source_cache` to read.
        destination: Integers `[pairs]`: the pages of `destination_cache` to write.

    Returns:
        The new `destination_cache`, in the memory that it was in.
    """
    source_cache = checks.cache("source_cache", source_cache)
    destination_cache = checks.cache("destination_cache", destination_cache)
    if source_cache.dtype != destination_cache.dtype:
        raise TypeError(
            f"destination_cache must have source_cache's dtype {source_cache.dtype}, "
            f"got {destination_cache.dtype}"
        )
    if source_cache.shape[1:] != destination_cache.shape[1:]:
        raise ValueError(
            "source_cache and destination_cache may differ only in their number of pages, "
            f"got {source_cache.shape} and {destination_cache.shape}"
        )
    return _swap_blocks(source_cache, destination_cache, *_pairs(source, destination))


@jax.jit
def _reshape_and_cache(
    tokens: Caches, caches: Caches, slots: jax.Array, factors: list[jax.Array] | None
) -> Caches:
    def write(side: int, rows: jax.Array, cache: jax.Array) -> jax.Array:
        if rows.dtype != cache.dtype:
            rows = rows.astype(real_type(rows.dtype))
            if factors is not None:
                rows /= factors[side].astype(rows.dtype).reshape(1, -1, 1)
            rows = fp8.saturate(rows)
        return moves.write_slots(cache, checks.to_int32(slots), rows)

    return write(0, tokens[0], caches[0]), jax.tree.map(partial(write, 1), tokens[1], caches[1])


@jax.jit
def _copy_blocks(caches: Caches, source: jax.Array, destination: jax.Array) -> Caches:
    return jax.tree.map(lambda cache: _swap_blocks(cache, cache, source, destination), caches)


@jax.jit
def _swap_blocks(
    source_cache: jax.Array, destination_cache: jax.Array, source: jax.Array, destination: jax.Array
) -> jax.Array:
    source, destination = checks.to_int32(source), checks.to_int32(destination)
    if 0 in (source_cache.shape[0], destination_cache.shape[0], source.size):
        return destination_cache
    destination = jnp.where((source >= 0) & (source < source_cache.shape[0]), destination, -1)
    return moves.write_pages(destination_cache, destination, moves.read_pages(source_cache, source))


def _tokens(name: str, value: ArrayLike, cache: jax.Array) -> jax.Array:
    array = checks.float_array(name, value)
    if cache.dtype not in (array.dtype, FP8):
        raise TypeError(
            f"{name} must have {name}_cache's dtype {cache.dtype}, got {array.dtype}. Cast it."
        )
    if array.shape[1:] != cache.shape[2:]:
        hint = ". Merge the batch and length axes." if array.ndim == 4 else ""
        raise ValueError(
            f"{name} must have shape [tokens, heads, head size], ending in {name}_cache's "
            f"{cache.shape[2:]}, got {array.shape}{hint}"
        )
    return array


def _values(value: ArrayLike | None, cache: jax.Array | None, key: jax.Array) -> jax.Array | None:
    if value is None and cache is None:
        return None
    if value is None or cache is None:
        raise TypeError(
            f"{'value' if value is None else 'value_cache'} is None, so value and value_cache must "
            "both be. A latent cache's values are part of its keys, and any other needs both."
        )
    array = _tokens("value", value, cache)
    if key.shape[0] != array.shape[0]:
        raise ValueError(
            f"key and value must have as many tokens, got {key.shape} and {array.shape}"
        )
    return array


def _refuse_quantized(**tokens: jax.Array | None) -> None:
    for name, array in tokens.items():
        if array is not None and array.dtype.itemsize == 1:
            raise TypeError(
                f"{name} is already quantized to {array.dtype}, and descale would divide it again. "
                "Leave descale out to store the tokens as they are, and give it to paged_attention "
                "alone. Or pass the tokens from before they were quantized."
            )


def _pairs(source: ArrayLike, destination: ArrayLike) -> tuple[jax.Array, jax.Array]:
    source = checks.integer_array("source", source)
    if source.ndim != 1:
        raise ValueError(f"source must have shape [pairs], got {source.shape}")
    return source, integers("destination", destination, {"[pairs]": source.shape})
