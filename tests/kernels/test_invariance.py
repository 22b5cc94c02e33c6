"""With `batch_invariant`, one sequence's results have the same bits however it is served.

Each seed draws a sequence and its neighbours, its places among them, its chunks and its pages.
"""

import dataclasses

import jax
import numpy as np
import pytest

import jaxflash
from tests.support.cases import (
    BF16,
    F16,
    F32,
    FP8,
    assert_all_close,
    expect,
    int32,
    quick_compilation,
    runs,
)

HEADS = 4
SINKS, SLOPES = np.linspace(-2, 40, HEADS, dtype=F32), np.geomspace(0.25, 0.004, HEADS, dtype=F32)


@dataclasses.dataclass(frozen=True)
class Setting:
    dtype: np.dtype
    size: int
    key_heads: int = 2
    value_size: int | None = None  # of a latent cache
    options: dict = dataclasses.field(default_factory=dict)


SETTINGS = {
    "plain": Setting(BF16, 128),
    "window": Setting(F16, 64, HEADS, options=dict(local_window_size=(150, 0), sinks=SINKS)),
    "scores": Setting(BF16, 256, options=dict(softcap=70.0, alibi_slopes=SLOPES)),
    "float32": Setting(F32, 64, options=dict(sinks=SINKS)),
    "odd": Setting(BF16, 20, 1, options=dict(local_window_size=(70, 0), alibi_slopes=SLOPES)),
    "large": Setting(BF16, 512, 1),
    "latent": Setting(BF16, 576, 1, 512),
}


def settings(**names):
    """On a GPU, each one compiles several kernels."""
    pairs = [(backend, name) for backend, own in names.items() for name in own.split()]
    return pytest.mark.parametrize(("backend", "name"), pairs)


class Served:
    """One sequence, and the ways to attend within it.

    Each way gives the positions of the queries that it has computed, and their results.
    """

    def __init__(self, backend, setting, seed, length=None):
        self.setting, self.random = setting, np.random.default_rng(seed)
        self.options = dict(setting.options, implementation=backend, is_causal=True)
        self.options |= dict(batch_invariant=True, return_residual=True)
        self.length = length or self.between(520, 700)  # from which a GPU would split the keys
        self.positions = np.arange(self.length)
        self.tokens = self.draw(self.length)

    def between(self, least, most):
        return int(self.random.integers(least, most + 1))

    def draw(self, *shape):
        """A query's logits have a deviation of 1, 6 or 40. The widest move the softmax's shift."""
        own, normal = self.setting, self.random.standard_normal
        query = normal((*shape, HEADS, own.size), F32)
        query *= self.random.choice([1, 6, 40], (*shape, HEADS, 1))
        key, value = normal((2, *shape, own.key_heads, own.size), F32)
        value = key[..., : own.value_size] if own.value_size else value
        return [array.astype(own.dtype) for array in (query, key, value)]

    def among(self, before, after):
        parts = zip(self.draw(before), self.tokens, self.draw(after), strict=True)
        return [np.concatenate(part) for part in parts]

    def call(self, function, *arrays, **options):
        """Arrays are traced, and the other options are not."""
        traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
        jitted = jax.jit(
            lambda arrays, traced: function(*arrays, **self.options | options | traced),
            compiler_options=quick_compilation(arrays[0]),
        )
        return jax.device_get(jitted(arrays, traced))

    def dense(self, *arrays, **options):
        return self.call(jaxflash.dot_product_attention, *arrays, **options)

    def alone(self):
        return self.positions, self.dense(*self.tokens)

    def in_training(self):
        def forward(*arrays, **options):
            attend = jax.tree_util.Partial(jaxflash.dot_product_attention, **options)
            results, pullback = jax.vjp(attend, *arrays)
            return results, jax.tree.leaves(pullback)

        return self.positions, self.call(forward, *self.tokens)[0]

    def cut_short(self):
        length = self.between(1, self.length - 1)
        return self.positions[:length], self.dense(*(x[:length] for x in self.tokens))

    def in_a_padded_batch(self):
        batch, total = self.between(2, 3), self.length + self.between(1, 99)
        arrays, entry = self.draw(batch, total), self.between(0, batch - 1)
        lengths = self.random.integers(0, total, batch, np.int32)
        lengths[entry] = self.length
        for array, own in zip(arrays, self.tokens, strict=True):
            array[entry, : self.length] = own
        found = self.dense(*arrays, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
        return self.positions, [x[entry, : self.length] for x in found]

    def in_a_packed_row(self):
        first, second, after = (self.between(1, 140) for _ in range(3))
        ids = runs((first, second, self.length, after))[0]
        ids[ids == 1] = self.random.choice([1, -1])  # another document, or padding
        found = self.dense(*self.among(first + second, after), segment_ids=ids)
        return self.positions, [x[ids == 2] for x in found]

    def in_varlen(self):
        before, after = self.between(1, 140), self.between(1, 140)
        bounds = np.cumsum(int32(0, before, self.length, after - 1), dtype=np.int32)
        found = self.call(jaxflash.varlen_attention, *self.among(before, after), bounds, bounds)
        return self.positions, [x[before:-after] for x in found]

    def last_chunk_in_varlen(self):
        before, count = self.between(3, 140), self.between(1, self.length - 1)
        query, key, value = self.among(before, 0)
        query = np.concatenate([query[:3], query[-count:]])
        bounds = int32(0, 3, len(query)), int32(0, before, len(key))
        found = self.call(jaxflash.varlen_attention, query, key, value, *bounds)
        return self.positions[-count:], [x[3:] for x in found]

    def few_at_an_offset(self):
        count = self.between(1, 16)
        positions = self.positions[:count] + self.between(0, self.length - count)
        query, key, value = self.tokens
        return positions, self.dense(query[positions], key, value, query_offset=int(positions[0]))

    def paged(self, query, owners, contexts, page_size=None, stored=None, **options):
        """Owner 1 is this sequence, and 0 is another that is as long."""
        page_size = page_size or 2 ** self.between(0, 8)
        count = -(-self.length // page_size)
        tables = self.random.permutation(2 * count).reshape(2, count).astype(np.int32)
        caches = []
        for own, cache in zip(self.tokens[1:], self.draw(2 * count, page_size)[1:], strict=True):
            cache[tables[1, self.positions // page_size], self.positions % page_size] = own
            caches.append(cache.astype(stored or cache.dtype))
        if value_size := self.setting.value_size:
            caches[1], options["value_size"] = None, value_size
        tables, contexts = tables[list(owners)], int32(*contexts)
        if query.ndim == 4 and (window := self.options.get("local_window_size")):
            left_behind = (contexts - query.shape[1] - window[0]) // page_size
            tables[np.arange(count) < left_behind[:, None]] = -1
        return self.call(jaxflash.paged_attention, query, *caches, tables, contexts, **options)

    def prefilled(self, **options):
        query = self.tokens[0][None]
        return self.positions, [x[0] for x in self.paged(query, [1], [self.length], **options)]

    def in_chunks(self, **options):
        """All in one call, after a chunk of another sequence. One has a single query."""
        cuts = self.random.integers(1, self.length - 1, 3)
        ends, other = sorted({*cuts, cuts[0] + 1, self.length}), self.between(1, 40)
        starts = int32(0, other, *np.add(ends, other))
        owners, contexts = [0] + [1] * len(ends), [self.length, *ends]
        query = self.among(other, 0)[0]
        found = self.paged(query, owners, contexts, cu_seqlens_q=starts, **options)
        return self.positions, [x[other:] for x in found]

    def decoded(self, batch=None, queries=1, **options):
        """Steps from all over the sequence, beside those of another."""
        batch = batch or self.between(8, 24)
        contexts = self.random.integers(queries, self.length + 1, batch)
        owners = self.random.integers(0, 2, batch)
        contexts[0], owners[0] = self.length, 1
        positions = contexts[:, None] - queries + np.arange(queries)
        found = self.paged(self.tokens[0][positions], owners, contexts, **options)
        own = owners == 1
        return positions[own].ravel(), [np.concatenate(x[own]) for x in found]

    def decoded_alone(self):
        return self.decoded(batch=1)

    def drafted(self):
        return self.decoded(batch=3, queries=self.between(2, 16))


def assert_same_bits(expected, **ways):
    """Names every way that differs, since which ones do tells where the fault lies."""
    failures = []
    for way, (positions, found) in ways.items():
        for name, actual, whole in zip(("output", "lse"), found, expected, strict=True):
            assert actual.shape == whole[positions].shape and np.isfinite(actual).all(), way
            bits = f"u{actual.itemsize}"
            differs = actual.view(bits) != whole[positions].view(bits)
            if len(wrong := positions[differs.reshape(len(positions), -1).any(1)]):
                failures.append(f"{way}: {name} differs at {len(wrong)} positions: {wrong[:12]}")
    assert not failures, "\n".join(failures)


def check(served, *ways):
    _, (output, lse) = served.alone()
    options = dict(served.setting.options, is_causal=True, query_offset=served.length - 24)
    query, key, value = (x[None] for x in served.tokens)
    last = {"output": output[None, -24:], "lse": lse[None, -24:]}
    assert_all_close(last, expect(query[:, -24:], key, value, **options))
    assert_same_bits((output, lse), **{way: getattr(served, way)() for way in ways})


@pytest.mark.heavy
@pytest.mark.usual("0-cpu-window", "0-cpu-scores", "0-cpu-float32", "0-cpu-latent")
@settings(
    cpu=" ".join(SETTINGS),
    sm90="plain window scores float32 large latent",
    sm80="plain odd float32 latent",
)
@pytest.mark.parametrize("seed", range(2))
def test_every_way_gives_the_same_bits(backend, name, seed):
    check(
        Served(backend, SETTINGS[name], (seed, *name.encode())),
        *("in_training", "cut_short", "in_a_padded_batch", "in_a_packed_row", "in_varlen"),
        *("last_chunk_in_varlen", "few_at_an_offset", "prefilled", "in_chunks"),
        *("decoded", "decoded_alone", "drafted"),
    )


@pytest.mark.emulate
@pytest.mark.sanitize
@settings(sm90="plain", sm80="plain float32")
def test_a_short_sequence(backend, name):
    check(Served(backend, SETTINGS[name], 0, length=150), "in_a_packed_row", "in_chunks")


@pytest.mark.heavy
@settings(cpu="float32", sm90="plain")
def test_every_page_size(backend, name):
    served = Served(backend, SETTINGS[name], 0, length=300)
    ways = {f"pages of {2**n}": served.in_chunks(page_size=2**n) for n in range(9)}
    assert_same_bits(served.alone()[1], **ways)


@pytest.mark.heavy
@settings(cpu="odd", sm90="window")
def test_a_large_batch_of_short_sequences(backend, name):
    served = Served(backend, SETTINGS[name], 0, length=60)
    arrays = served.draw(300, 60)
    for array, own in zip(arrays, served.tokens, strict=True):
        array[123] = own
    dense = served.positions, [x[123] for x in served.dense(*arrays)]
    assert_same_bits(served.alone()[1], dense=dense, decoded=served.decoded(batch=300))


@pytest.mark.heavy
@settings(cpu="plain", sm90="plain")
def test_a_long_context(backend, name):
    check(Served(backend, SETTINGS[name], 0, length=2500), "decoded_alone", "few_at_an_offset")


@pytest.mark.heavy
@pytest.mark.usual("odd")
@settings(cpu="odd latent", sm90="plain")
def test_an_fp8_cache(backend, name):
    served, options = Served(backend, SETTINGS[name], 0, length=300), dict(stored=FP8)
    options["descale"] = 0.7 if served.setting.value_size else (0.7, 1.3)
    ways = dict(in_chunks=served.in_chunks(**options), decoded=served.decoded(**options))
    assert_same_bits(served.prefilled(**options)[1], **ways)


@settings(cpu="plain", sm90="plain")
def test_a_trees_first_branch_equals_causal_attention(backend, name):
    served, parents = (
        Served(backend, SETTINGS[name], 0, length=140),
        int32(-1, 0, 1, 2, 3, -1, 0, 5),
    )
    tree = jaxflash.patterns.draft_tree(parents, 124)
    found = served.paged(served.tokens[0][None, 124:132], [1], [132], mask_mod=tree)
    assert_same_bits(served.alone()[1], tree=(np.arange(124, 129), [x[0, :5] for x in found]))
