"""How to call jaxflash and each peer on a cache."""

from functools import cache, partial

import jax

import jaxflash
from benchmarks.core.cases import Arrays
from benchmarks.core.contender import CONTIGUOUS, FP8_CACHE, OURS, PLAIN, Contender, Tensor, Tensors
from benchmarks.paged.cases import PagedCase
from jaxflash import patterns

MULTIPROCESSORS = 132  # of an H100


def _jaxflash(
    case: PagedCase,
    arrays: Arrays,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array | None,
    descale: tuple[jax.Array, jax.Array] | jax.Array | None = None,
) -> jax.Array:
    lengths = arrays["context_lengths"]
    if not case.page_size:
        return jaxflash.dot_product_attention(query, key, value, key_value_seq_lengths=lengths)
    tree = None
    if case.is_tree:
        tree = patterns.draft_tree(arrays["parents"], start=lengths - case.queries[0])
    return jaxflash.paged_attention(
        query,
        key,
        value,
        arrays["tables"],
        lengths,
        cu_seqlens_q=arrays["query_offsets"] if case.is_ragged else None,
        descale=descale,
        value_size=case.value_size,
        batch_invariant=case.batch_invariant,
        mask_mod=tree,
    )


def _plain(case: PagedCase, arrays: Arrays, *tokens: jax.Array) -> jax.Array:
    return _jaxflash(case.without_options(), arrays, *tokens)


def _fp8_cache(case: PagedCase, arrays: Arrays, query: jax.Array, *caches: jax.Array) -> jax.Array:
    of_keys = arrays["key_descale"]
    descale = of_keys if case.value_size else (of_keys, arrays["value_descale"])
    return _jaxflash(case, arrays, query, arrays["key_fp8"], arrays.get("value_fp8"), descale)


def _contiguous(case: PagedCase, arrays: Arrays, query: jax.Array, *caches: jax.Array) -> jax.Array:
    key, value = arrays["key_in_order"], arrays["value_in_order"]
    if case.is_ragged:
        offsets = arrays["query_offsets"], arrays["context_offsets"]
        return jaxflash.varlen_attention(query, key, value, *offsets, is_causal=True)
    return jaxflash.dot_product_attention(
        query,
        key.reshape(len(query), -1, *key.shape[1:]),
        value.reshape(len(query), -1, *value.shape[1:]),
        is_causal=True,
        query_offset=case.contexts[0] - case.queries[0],
    )


def _cudnn(case: PagedCase, arrays: Arrays, *tokens: jax.Array) -> jax.Array:
    from jax._src.cudnn.fused_attention_stablehlo import paged_attention

    query, key, value = tokens
    lengths = arrays["query_lengths"], arrays["context_lengths"]
    if not case.page_size:
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            query_seq_lengths=lengths[0],
            key_value_seq_lengths=lengths[1],
            implementation="cudnn",
        )
    tables = arrays["tables"][:, None, :, None]
    return paged_attention(query, key, value, *lengths, tables, tables, scale=case.head_size**-0.5)


def _splits(case: PagedCase, waves: int) -> int:
    """Of the longest context, for about this many blocks on each multiprocessor."""
    longest = max(case.contexts)
    splits = waves * MULTIPROCESSORS * longest // (sum(case.contexts) * case.key_heads)
    return max(min(splits, longest // 128), 1)


def _fa3_jax(waves: int, case: PagedCase, arrays: Arrays, *tokens: jax.Array) -> jax.Array:
    from flash_attn3_jax import flash_mha_with_kvcache

    return flash_mha_with_kvcache(
        *tokens,
        cache_seqlens=arrays["context_lengths"],
        page_table=arrays["tables"] if case.page_size else None,
        is_causal=case.queries[0] > 1,
        num_splits=_splits(case, waves),
    )


@cache
def _flash_mla_schedule(case: PagedCase) -> object:
    """The first call fills it in, and the timed ones reuse it, as a model's layers would."""
    from flash_mla import get_mla_metadata

    return get_mla_metadata()[0]


def _flash_mla(case: PagedCase, arrays: Tensors, query: Tensor, key: Tensor, _: None) -> Tensor:
    from flash_mla import flash_mla_with_kvcache

    pages = key, arrays["tables"], arrays["context_lengths"]
    schedule, is_causal = _flash_mla_schedule(case), case.queries[0] > 1
    return flash_mla_with_kvcache(
        query, *pages, case.value_size, schedule, causal=is_causal, use_legacy=True
    )[0]


def _flash_mla_takes(case: PagedCase, platform: str) -> bool:
    return platform == "gpu" and bool(case.value_size) and not case.is_prefill


def _cudnn_takes(case: PagedCase, platform: str) -> bool:
    """Its causal mask starts at the top left."""
    return platform == "gpu" and max(case.queries) == 1 and not case.value_size


def _fa3_jax_takes(waves: int, case: PagedCase, platform: str) -> bool:
    is_new = waves == 1 or _splits(case, waves) != _splits(case, 1)
    return platform == "gpu" and not (case.is_prefill or case.value_size) and is_new


PAGED_CONTENDERS: tuple[Contender[PagedCase], ...] = (
    Contender(OURS, _jaxflash, lambda case, platform: True),
    Contender(PLAIN, _plain, lambda case, platform: case != case.without_options()),
    Contender(FP8_CACHE, _fp8_cache, lambda case, platform: case.has_fp8),
    Contender(CONTIGUOUS, _contiguous, lambda case, platform: case.is_prefill),
    Contender("cuDNN", _cudnn, _cudnn_takes),
    # It leaves the number of splits to its caller. The faster of these two counts.
    *(
        Contender("FA3-JAX", partial(_fa3_jax, n), partial(_fa3_jax_takes, n), "flash_attn3_jax")
        for n in (1, 4)
    ),
    Contender(
        "FlashMLA",
        _flash_mla,
        _flash_mla_takes,
        "flash_mla",
        is_torch=True,
        probe="import flash_mla._loader as loader; loader.get_ops(use_legacy=True)",  # Hopper's
    ),
)
