"""`paged_attention`."""

import functools
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash._attention.results import Presented, present
from jaxflash._core import checks
from jaxflash._core.arguments import arrange, check_per_head, check_scale, integers
from jaxflash._core.keywords import Implementation, MaskMod, PagedOptions, ScoreMod, Window
from jaxflash._core.operands import FP8, LARGEST_AXIS, Arrays, Options
from jaxflash._mods import arguments as mod_arguments
from jaxflash._primitives import primitives
from jaxflash._sharding.explicit_mesh import without_reduced_axes

_PAGE_SIZES = tuple(2**power for power in range(9))


@overload
def paged_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    block_tables: ArrayLike,
    context_lengths: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[False] = False,
    **options: Unpack[PagedOptions],
) -> jax.Array: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    block_tables: ArrayLike,
    context_lengths: ArrayLike,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = False,
    **options: Unpack[PagedOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    block_tables: ArrayLike,
    context_lengths: ArrayLike,
    *,
    return_residual: bool,
    return_max_logits: Literal[False] = False,
    **options: Unpack[PagedOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    block_tables: ArrayLike,
    context_lengths: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_max_logits: Literal[True],
    **options: Unpack[PagedOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    block_tables: ArrayLike,
    context_lengths: ArrayLike,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[True],
    **options: Unpack[PagedOptions],
) -> tuple[jax.Array, jax.Array, jax.Array]: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    block_tables: ArrayLike,
    context_lengths: ArrayLike,
    *,
    return_residual: bool = False,
    return_max_logits: bool,
    **options: Unpack[PagedOptions],
) -> Presented: ...


def paged_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    block_tables: ArrayLike,
    context_lengths: ArrayLike,
    *,
    cu_seqlens_q: ArrayLike | None = None,
    value_size: int | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = True,
    local_window_size: Window = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    descale: tuple[ArrayLike, ArrayLike] | ArrayLike | None = None,
    batch_invariant: bool = False,
    implementation: Implementation = None,
    return_residual: bool = False,
    return_max_logits: bool = False,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
) -> Presented:
    """Attention of each sequence's latest tokens over a paged cache. It has no gradient.

    A sequence's last query lies at the last token of its context. Tables, lengths and offsets are
    run-time data: new ones never recompile, and wrong ones never cause a stray access.
    [The inference guide](inference.md) shows it in use. The options not listed are those of
    `dot_product_attention`.

    Args:
        query: `[B,T,N,H]`, or `[total,N,H]` with `cu_seqlens_q`, in bfloat16, float16, float32 or
            float64.
        key_cache: `[pages, page size, K, H]`, in the query's dtype or float8_e4m3fn. The page size
            is a power of two from 1 to 256.
        value_cache: `[pages, page size, K, Hv]`, in the dtype of `key_cache`. Or None, if
            `key_cache` is [a latent cache](inference.md#a-latent-cache).
        block_tables: Integers `[B, max pages]`: each sequence's pages, in order. The keys of a page
            that is negative or too large are invisible, as are those beyond the table.
        context_lengths: Integers `[B]`: the tokens in the cache, the queries' own included.
        cu_seqlens_q: Integers `[B + 1]`. Sequence `b` has the queries from `cu_seqlens_q[b]` up to
            `cu_seqlens_q[b + 1]`. Tokens in no sequence give zeros.
        value_size: Static, and for a latent cache alone: `Hv`. The first so many elements of each
            key are also its value.
        scale: As in `dot_product_attention`, but only one number with `cu_seqlens_q`.
        is_causal: Static. If False, every query may see its sequence's whole context.
        local_window_size: As in `dot_product_attention`. In a pair `(left, right)`, either side may
            also be `[B]`.
        descale: For a float8_e4m3fn cache alone: factors `(key, value)`, each a scalar or `[K]`,
            that turn stored values into real ones. A latent cache takes one factor, not in a tuple.
        mask_mod: As in `dot_product_attention`. `b` is the sequence, and both positions count from
            the start of its context. It hides keys beside those that `is_causal` does.
        score_mod: Likewise.

    Returns:
        The output `[B,T,N,Hv]` or `[total,N,Hv]`, in the query's dtype. `return_residual` appends
            the log-sum-exp and `return_max_logits` the largest logits, which lack the last axis.
    """
    query = checks.as_array("query", query)
    key_cache, value_cache = checks.caches(key_cache, value_cache)
    checks.check_on_device(key_cache, value_cache)
    _check_tokens(query, key_cache, is_ragged=cu_seqlens_q is not None)
    arrays = {"query": query, "key_cache": key_cache}
    if value_cache is None:
        value_size = checks.value_size(value_size, key_cache.shape[-1])
    elif value_size is None:
        arrays["value_cache"] = value_cache
    else:
        raise TypeError(
            "value_size is for a latent cache, whose keys hold the values. Leave it out, or pass "
            "None as value_cache."
        )
    arrays |= _sequences(query, key_cache, block_tables, context_lengths, cu_seqlens_q)
    batch, (heads, head_size) = arrays["block_tables"].shape[0], query.shape[-2:]

    scale, scales = check_scale(scale, query.shape[0] if query.ndim == 4 else 1, head_size)
    arrays |= scales
    arrays |= check_per_head({"alibi_slopes": alibi_slopes, "sinks": sinks}, batch, heads)
    if "alibi_slopes" in arrays:  # which differ between the sequences of one batch entry
        arrays["sequence_slopes"] = arrays.pop("alibi_slopes")
    if descale is not None:
        factors = checks.cache_descales(descale, key_cache, is_latent=value_cache is None)
        arrays["score_descales"], arrays["value_descales"] = factors
    left, right, windows = checks.window(local_window_size, sequences=batch)
    if windows is not None:
        arrays["windows" if windows.ndim == 1 else "sequence_windows"] = windows

    options = Options(
        implementation=checks.implementation(implementation),
        scale=scale,
        softcap=checks.softcap(softcap),
        window_left=left,
        window_right=0 if checks.flag("is_causal", is_causal) else right,
        batch_invariant=checks.batch_invariant(batch_invariant, implementation),
        with_max_logits=checks.flag("return_max_logits", return_max_logits),
    )
    mods = mod_arguments.check(query.dtype, mask_mod, score_mod)
    return_residual = checks.flag("return_residual", return_residual)
    return _paged_attention(arrays, mods, options, value_size, return_residual)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _paged_attention(
    arrays: Arrays,
    mods: mod_arguments.Mods,
    options: Options,
    value_size: int | None,
    return_residual: bool,
) -> Presented:
    if value_size is not None:
        arrays = arrays | {"value_columns": jnp.arange(value_size, dtype=jnp.int32)}
    if "query_starts" not in arrays:  # Each batch entry has one sequence.
        ranks = {
            "block_tables": 2,
            "context_lengths": 1,
            "sequence_slopes": 2,
            "sequence_windows": 2,
        }
        arrays = {
            name: jnp.expand_dims(array, 1) if ranks.get(name) == array.ndim else array
            for name, array in arrays.items()
        }
    operands, options = mod_arguments.attach(mods, arrange(arrays), options)
    operands = jax.tree.map(without_reduced_axes, operands)
    return present(primitives.paged(operands, options), arrays["query"].ndim, return_residual)


def _check_tokens(query: jax.Array, cache: jax.Array, is_ragged: bool) -> None:
    if is_ragged and query.ndim != 3:
        raise ValueError(f"with cu_seqlens_q, query must have shape [total,N,H], got {query.shape}")
    if not is_ragged and query.ndim != 4:
        raise ValueError(
            f"query must have shape [B,T,N,H], or [total,N,H] with cu_seqlens_q, got {query.shape}"
            + (". For one token of each sequence, pass query[:, None]." if query.ndim == 3 else "")
        )
    checks.check_token_dtype("query's dtype", query.dtype, takes_fp8=False)
    if cache.dtype not in (query.dtype, FP8):
        raise TypeError(
            f"key_cache must have the query's dtype {query.dtype}, or {FP8}, got {cache.dtype}. "
            "Cast the query."
        )
    heads, head_size = query.shape[-2:]
    _, page_size, key_heads, key_size = cache.shape
    shapes = f"got query {query.shape} and key_cache {cache.shape}"
    layout = "A cache's layout is [pages, page size, heads, head size]."
    if head_size != key_size:
        raise ValueError(f"query and key_cache must have the same head size, {shapes}")
    if heads == 0 or heads % key_heads != 0:
        raise ValueError(
            f"query's heads ({heads}) must be a positive multiple of key_cache's heads "
            f"({key_heads}), {shapes}. {layout}"
        )
    if page_size not in _PAGE_SIZES:
        raise ValueError(
            f"key_cache's page size must be a power of two from 1 to {_PAGE_SIZES[-1]}, got shape "
            f"{cache.shape}. {layout}"
        )
    if any(isinstance(size, int) and size > LARGEST_AXIS for size in (*query.shape, *cache.shape)):
        raise ValueError(f"no axis may be longer than {LARGEST_AXIS}, {shapes}")


def _sequences(
    query: jax.Array,
    cache: jax.Array,
    block_tables: ArrayLike,
    context_lengths: ArrayLike,
    cu_seqlens_q: ArrayLike | None,
) -> Arrays:
    tables = checks.integer_array("block_tables", block_tables)
    if tables.ndim != 2 or (cu_seqlens_q is None and tables.shape[0] != query.shape[0]):
        known = f" with B = {query.shape[0]}" if cu_seqlens_q is None else ""
        raise ValueError(f"block_tables must have shape [B, max pages]{known}, got {tables.shape}")
    batch, max_pages = tables.shape
    if isinstance(max_pages, int) and max_pages * cache.shape[1] > LARGEST_AXIS:
        raise ValueError(
            f"a row of block_tables may name at most {LARGEST_AXIS} tokens, got {max_pages} pages "
            f"of {cache.shape[1]}"
        )
    arrays = {"block_tables": tables}
    arrays["context_lengths"] = integers("context_lengths", context_lengths, {"[B]": (batch,)})
    if cu_seqlens_q is not None:
        arrays["query_starts"] = integers("cu_seqlens_q", cu_seqlens_q, {"[B + 1]": (batch + 1,)})
    return arrays
