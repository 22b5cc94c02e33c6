"""The inference problems that are timed, and their inputs."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from benchmarks.core.cases import Arrays, BaseCase
from benchmarks.core.contender import FP8_CACHE, PLAIN


@dataclass(frozen=True)
class PagedCase(BaseCase):
    contexts: tuple[int, ...]  # each sequence's cached tokens, its queries' own included
    queries: tuple[int, ...]
    page_size: int | None = 16  # None for a contiguous cache, which has one page to a sequence
    heads: int = 32
    group: int = 4
    head_size: int = 128
    value_size: int | None = None  # of a latent cache, whose keys begin with the values
    is_prefill: bool = False
    is_compute_bound: bool = False  # whether decoding counts FLOPs, as prefill does, and not bytes
    is_tree: bool = False  # whether the queries are a binary tree of drafts, and not a chain
    batch_invariant: bool = False
    calls: int = 1  # in one program, each taking the previous one's output as its query
    has_layers: bool = False  # whether each of those calls has a cache of its own

    modes = ("forward",)

    @property
    def is_ragged(self) -> bool:
        return len(set(self.queries)) > 1

    @property
    def key_heads(self) -> int:
        return self.heads // self.group

    @property
    def output_shape(self) -> tuple[int, ...]:
        rows = (sum(self.queries),) if self.is_ragged else (len(self.queries), self.queries[0])
        return *rows, self.heads, self.value_size or self.head_size

    @property
    def cache_names(self) -> tuple[str, ...]:
        return ("key",) if self.value_size else ("key", "value")

    @property
    def has_fp8(self) -> bool:
        """Whether it is timed on an FP8 cache too."""
        is_wanted = self.peers is None or FP8_CACHE in self.peers
        return is_wanted and bool(self.page_size) and not self.is_prefill

    def without_options(self) -> "PagedCase":
        return replace(self, is_tree=False, batch_invariant=False)

    def parents(self) -> np.ndarray:
        """Of each of a sequence's queries, among those queries."""
        nodes = np.arange(max(self.queries), dtype=np.int32)
        return (nodes - 1) // 2 if self.is_tree else nodes - 1

    def flops(self, mode: str) -> float:
        """Of one call. A tree counts as a chain."""
        sequences = zip(self.queries, self.contexts, strict=True)
        pairs = sum(count * context - count * (count - 1) // 2 for count, context in sequences)
        return 2 * self.heads * (self.head_size + (self.value_size or self.head_size)) * pairs

    def cache_bytes(self) -> int:
        """What one call must read from a bfloat16 cache."""
        return 2 * len(self.cache_names) * sum(self.contexts) * self.key_heads * self.head_size

    def _page_size(self) -> int:
        return self.page_size or max(self.contexts)

    def tables(self) -> np.ndarray:
        """Shuffled pages. Every entry has a page of its own, as cuDNN requires."""
        batch, width = len(self.contexts), -(-max(self.contexts) // self._page_size())
        pages = np.arange(batch * width, dtype=np.int32)
        if self.page_size:
            np.random.default_rng(0).shuffle(pages)
        return pages.reshape(batch, width)

    def inputs(self) -> Arrays:
        """Random normal inputs, for `jax.jit`, with the cache in each contender's form."""
        tables = self.tables()
        cache = (tables.size, self._page_size(), self.key_heads, self.head_size)
        shapes = {"query": (*self.output_shape[:-1], self.head_size)}
        shapes |= dict.fromkeys(self.cache_names, cache)
        arrays = {}
        for seed, (name, shape) in enumerate(shapes.items()):
            x = jax.random.normal(jax.random.key(seed), shape, jnp.float32)
            arrays[name] = (self.spread * x if name == "query" else x).astype("bfloat16")
        arrays["tables"] = jnp.asarray(tables)
        for name, lengths in (("query", self.queries), ("context", self.contexts)):
            arrays[f"{name}_lengths"] = jnp.asarray(lengths, "int32")
            arrays[f"{name}_offsets"] = jnp.asarray(np.cumsum((0, *lengths)), "int32")
        if self.is_tree:
            arrays["parents"] = jnp.asarray(np.tile(self.parents(), (len(tables), 1)))
        for name in self.cache_names:
            if self.has_layers:  # Each result of a program has a buffer of its own.
                arrays |= {f"{name}_{layer}": arrays[name] for layer in range(1, self.calls)}
            slots = arrays[name].reshape(-1, *cache[2:])
            if self.is_prefill:
                in_order = np.concatenate([self.slots(index) for index in range(len(tables))])
                arrays[f"{name}_in_order"] = slots[in_order]
            elif self.has_fp8:
                stored, descale = jaxflash.quantize_fp8(slots[None])
                arrays[f"{name}_fp8"], arrays[f"{name}_descale"] = stored.reshape(cache), descale[0]
        if self.is_prefill and self.value_size:
            arrays["value_in_order"] = arrays["key_in_order"][..., : self.value_size]
        return arrays

    def slots(self, sequence: int) -> np.ndarray:
        """Where its tokens lie in the cache, in order."""
        size = self._page_size()
        slots = self.tables()[sequence, :, None] * size + np.arange(size, dtype=np.int32)
        return slots.ravel()[: self.contexts[sequence]]


def _even(batch: int, context: int, queries: int = 1, **fields: Any) -> PagedCase:
    page_size = fields.get("page_size", PagedCase.page_size)
    name = f"batch {batch}, context {context}, "
    name += f"page {page_size}" if page_size else "contiguous"
    name += f", {queries} queries" if 1 < queries < context else ""
    return PagedCase(name, (context,) * batch, (queries,) * batch, **fields)


def _on_heads(heads: int, key_heads: int, case: PagedCase) -> PagedCase:
    name = f"{case.name}, {heads} heads on {key_heads}"
    return replace(case, name=name, heads=heads, group=heads // key_heads)


def _latent(heads: int, *sizes: int, **fields: Any) -> PagedCase:
    fields |= dict(page_size=64, head_size=576, value_size=512, is_compute_bound=heads > 64)
    return _on_heads(heads, 1, _even(*sizes, **fields))


def _layers(*sizes: int, **fields: Any) -> PagedCase:
    return _even(*sizes, calls=32, has_layers=True, **fields)


_UNEVEN = (*range(50, 700, 50), 32768, 8000, 4000, 2000, *range(100, 1600, 100))
_MIX = ((4096, 4096), (2048, 6000), (1500, 1500), (700, 700), *[(1, 2000)] * 15, (4, 3000))

PAGED_SUITES = {
    "decode": [
        _even(64, 4096),
        _even(64, 4096, page_size=64),
        _even(1, 131072, page_size=64),
        PagedCase("batch 32, uneven, page 16", _UNEVEN, (1,) * len(_UNEVEN), calls=8),
        _even(64, 4096, queries=4),
        _even(1, 131072, page_size=None),
        *(_even(batch, context, calls=32) for context in (1024, 4096) for batch in (1, 4, 16)),
    ],
    "spread-decode": _even(64, 4096, peers=(FP8_CACHE,)).at_spreads(),
    "prefill": [
        _even(2, 8192, 8192, is_prefill=True),
        _even(2, 8192, 8192, page_size=64, is_prefill=True),
        _even(4, 8192, 1024, is_prefill=True),
        PagedCase(
            "ragged mix, page 16",
            contexts=tuple(context for _, context in _MIX),
            queries=tuple(count for count, _ in _MIX),
            is_prefill=True,
        ),
    ],
    "layers": [
        replace(case, peers=("cuDNN",))
        for case in (
            *(_layers(*sizes) for sizes in ((1, 1024), (1, 8192), (8, 2048), (32, 1024))),
            _on_heads(8, 1, _layers(32, 4096)),
            _on_heads(64, 4, _layers(32, 4096)),
        )
    ],
    "tree": [
        replace(case, is_tree=True, peers=(PLAIN,))
        for case in (_even(64, 4096, 16), _layers(8, 2048, 16))
    ],
    "invariant": [
        replace(case, batch_invariant=True, peers=(PLAIN,))
        for case in (
            replace(_even(2, 8192, 8192, is_prefill=True), name="prefill, batch 2, context 8192"),
            _even(64, 4096),
            _layers(1, 4096),
        )
    ],
    "latent": [
        _latent(16, 128, 4096),
        _latent(16, 8, 32768, peers=("FlashMLA",)),
        _latent(16, 128, 4096, 2, peers=("FlashMLA",)),
        _latent(128, 128, 4096),
        _latent(128, 128, 4096, 2, peers=("FlashMLA",)),
        _latent(128, 2, 8192, 512, is_prefill=True),
    ],
}
