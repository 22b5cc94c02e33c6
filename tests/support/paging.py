"""Makes paged calls, and holds each of their sequences to the dense reference.

check(backend, problem(BF16, contexts=(70, 300), queries=1), softcap=2.0)
"""

import functools

import numpy as np

import jaxflash
from tests.support import reference
from tests.support.cases import (
    F32,
    F64,
    FP8,
    assert_all_close,
    int32,
    normal,
    prepare,
    without_flags,
)
from tests.support.comparison import Expected

ARRAYS = ("query", "key_cache", "value_cache", "block_tables", "context_lengths")


def problem(
    dtype,
    contexts,
    queries=1,
    *,
    page_size=16,
    heads=4,
    key_heads=2,
    size=64,
    value_size=None,
    is_fp8=False,
    is_latent=False,
    width=None,
    tail=0,
):
    """The arguments of a call, which is ragged if `queries` has a count for each sequence.

    Pages are shuffled. Every unused slot holds NaN, as do the `tail` tokens after the last
    sequence, and the tables' unused entries name a page of NaN.
    """
    counts = [-(-max(context, 0) // page_size) for context in contexts]
    width = max(counts, default=0) + 1 if width is None else width
    counts = [min(count, width) for count in counts]
    order = np.random.default_rng(0).permutation(sum(counts) + 1)
    tables = np.full((len(contexts), width), order[-1], np.int32)
    is_used = np.zeros((len(order), page_size), bool)
    for table, context, count, end in zip(tables, contexts, counts, np.cumsum(counts), strict=True):
        table[:count] = order[end - count : end]
        is_used[table[:count]] = np.arange(count * page_size).reshape(-1, page_size) < context

    call = dict(block_tables=tables, context_lengths=int32(*contexts))
    for seed, name, last in ((2, "key_cache", size), (3, "value_cache", value_size or size)):
        shape = (*is_used.shape, key_heads, last)
        call[name] = normal(seed, shape, FP8, 40) if is_fp8 else normal(seed, shape, dtype)
        call[name][~is_used] = np.nan
    if is_fp8:
        factors = np.linspace(0.02, 0.035, key_heads, dtype=F32)
        call["descale"] = (factors, 2 * factors[::-1])
    if is_latent:
        call |= dict(value_cache=None, value_size=value_size or size)
        call |= dict(descale=factors) if is_fp8 else {}
    if isinstance(queries, int):
        return call | dict(query=normal(1, (len(contexts), queries, heads, size), dtype))
    query = normal(1, (sum(queries) + tail, heads, size), dtype)
    query[sum(queries) :] = np.nan
    return call | dict(query=query, cu_seqlens_q=int32(0, *np.cumsum(queries)))


def run(backend, call, **options):
    function = functools.partial(jaxflash.paged_attention, implementation=backend)
    return prepare(function, call | options, (), None, None)()


def expect(call, visible=None, **options):
    """`visible(b, positions, keys)` gives the pairs `[T,S]` that stand for a `mask_mod`."""
    call = {"is_causal": True} | without_flags(call | options)
    call.pop("mask_mod", None)
    query, key_cache, value_cache, tables, contexts = (call.pop(name) for name in ARRAYS)
    rows, starts = query.shape[:-1], call.pop("cu_seqlens_q", None)
    query = query.reshape(np.prod(rows[:-1]), *query.shape[-2:])
    if starts is None:
        starts = np.arange(len(tables) + 1) * rows[1]
    starts = np.clip(np.maximum.accumulate(starts), 0, len(query))
    if value_cache is None:
        value_cache = key_cache[..., : call.pop("value_size")]
        call["descale"] = (call.get("descale", 1),) * 2
    key_descale, value_descale = call.pop("descale", (1, 1))

    real, value_size = F64 if query.dtype == F64 else F32, value_cache.shape[-1]
    expected = {
        "output": Expected("output", query.dtype, *np.zeros((3, *query.shape[:2], value_size))),
    }
    for name in ("lse", "max_logits"):
        expected[name] = Expected(name, real, *np.zeros((3, *query.shape[:2])))
        expected[name].exact[:] = -np.inf
    for index, (table, context) in enumerate(zip(tables, contexts, strict=True)):
        start, end, context = starts[index], starts[index + 1], max(int(context), 0)
        if start == end:
            continue
        key, exists = _sequence(key_cache, table, context)
        value, _ = _sequence(value_cache, table, context)
        own = {
            name: array[index]
            for name, array in call.items()
            if name in ("alibi_slopes", "scale") and np.ndim(array) > 1
        }
        if isinstance(window := call.get("local_window_size"), tuple):
            own["local_window_size"] = tuple(x[index] if np.ndim(x) else x for x in window)
        if visible:
            positions = np.arange(context - (end - start), context)
            exists = exists & visible(index, positions, np.arange(len(key)))
        found = reference.attention(
            query[None, start:end],
            key[None],
            value[None],
            mask=exists,
            query_offset=context - int(end - start),
            descale=(1, key_descale, value_descale),
            **call | own,
        )
        for name, whole in expected.items():
            for array, part in zip(whole[2:], found[name][2:], strict=True):
                array[start:end] = part[0]
    return {name: x.map(lambda y: y.reshape(*rows, *y.shape[2:])) for name, x in expected.items()}


def _sequence(cache, table, context):
    """A sequence's tokens, and which of them lie on a page that exists."""
    exists = (table >= 0) & (table < len(cache))
    pages = np.zeros((len(table), *cache.shape[1:]), cache.dtype)
    pages[exists] = cache[table[exists]]
    tokens = pages.reshape(len(table) * cache.shape[1], *cache.shape[2:])
    return tokens[:context], np.repeat(exists, cache.shape[1])[:context]


def check(backend, call, visible=None, **options):
    actual = run(backend, call, **options)
    assert_all_close(actual, expect(call, visible, **options))
    return actual


def random_trees(call, drafts):
    """The options of `check` for a tree over each sequence's last `drafts[b]` tokens."""
    random, firsts = np.random.default_rng(0), call["context_lengths"] - int32(*drafts)
    parents = random.integers(-1, np.arange(max(drafts)), (len(drafts), max(drafts)), np.int32)

    def visible(b, positions, keys):
        pairs = np.tile(keys < firsts[b], (len(positions), 1))
        for row, draft in zip(pairs, positions - firsts[b], strict=True):
            while draft >= 0:
                row[firsts[b] + draft], draft = True, parents[b, draft]
        return pairs

    return dict(visible=visible, mask_mod=jaxflash.patterns.draft_tree(parents, firsts))
