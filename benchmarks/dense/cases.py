"""The problems of `dot_product_attention` that are timed, and their inputs."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from benchmarks.activations.recording import TRAINED_LAYERS, TRAINED_LENGTH
from benchmarks.core.cases import FP8, TOKENS, Arrays, BaseCase
from benchmarks.core.contender import PLAIN

DROPOUT_SEED = 1
TABLE_REACH = 128  # the longest distance that has an entry of its own
BLOCK_SIZE = 128


@dataclass(frozen=True)
class Case(BaseCase):
    batch: int = 4
    length: int = 4096
    keys: int | None = None  # where they are not as many as the queries
    heads: int = 16
    group: int = 1  # query heads to a key head
    head_size: int = 128
    value_size: int = 128
    dtype: str = "bfloat16"
    is_causal: bool = True
    window: int | None = None  # how many earlier keys a query sees
    documents: tuple[int, ...] = ()
    mask: bool = False  # a lower triangle, passed as an array
    bias: bool = False
    trains_bias: bool = False  # whether its gradient is wanted
    hidden_keys: int = 0  # how many last ones a mask array [B,1,1,S] hides
    is_jvp: bool = False  # whether the result is the output's tangent, along those of all tokens
    prefix: int = 0  # how many first keys every query sees too, through a mask function
    table: bool = False  # a learned bias for each head and distance, through a score function
    first_keys: int = 0  # that a query sees beside its window, through a mask function
    neighbours: int = 0  # the side of the box that each token of a square image sees
    blocks: float = 0.0  # the share of blocks that are visible, through a block mask
    as_functions: bool = False  # whether functions stand for `is_causal`, `window` or `alibi`
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    dropout_rate: float = 0.0
    deterministic_backward: bool = False
    batch_invariant: bool = False
    return_max_logits: bool = False
    implementation: Literal["sm80"] | None = None
    offset: float = 0.0  # the deviation of one vector that all keys share, and of another in values
    lead: float = 0.0  # of key 0's logit over the others' mean
    layer: int | None = None  # of the trained model, whose activations replace the random tokens
    outliers: bool = False  # one input in a thousand gains a term of deviation 10
    accuracy: bool = False  # check every head, and time nothing
    is_forward_only: bool = False

    @property
    def key_length(self) -> int:
        return self.keys or self.length

    @property
    def modes(self) -> tuple[str, ...]:
        is_trained = self.dtype != FP8 and not self.is_forward_only
        return ("forward", "training") if is_trained else ("forward",)

    @property
    def is_ill_conditioned(self) -> bool:
        """Whether its gradients are small differences of large terms."""
        return bool(self.offset or self.lead) or self.layer is not None

    def without_options(self) -> "Case":
        """The same problem without the options that are compared with our own plain speed."""
        if self.as_functions:
            return replace(self, as_functions=False)
        return replace(
            self,
            prefix=0,
            first_keys=0,
            neighbours=0,
            blocks=0.0,
            table=False,
            softcap=None,
            alibi=False,
            sinks=False,
            dropout_rate=0.0,
            deterministic_backward=False,
            batch_invariant=False,
            return_max_logits=False,
        )

    def segment_ids(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.documents), dtype=np.int32), self.documents)

    def key_intervals(self) -> tuple[np.ndarray, np.ndarray]:
        """Each query's first and last key."""
        rows = np.arange(self.length)
        first = np.zeros_like(rows) if self.window is None else np.maximum(rows - self.window, 0)
        last = rows if self.is_causal or self.mask else np.full_like(rows, self.key_length - 1)
        last = np.maximum(last, self.prefix - 1)
        last = np.minimum(last, self.key_length - 1 - self.hidden_keys)
        if self.documents:
            edges, ids = np.cumsum((0, *self.documents)), self.segment_ids()
            first, last = np.maximum(first, edges[ids]), np.minimum(last, edges[ids + 1] - 1)
        return first, last

    def block_grid(self) -> np.ndarray:
        """Each row of blocks sees the same number, chosen at random."""
        count = self.length // BLOCK_SIZE
        ranks = np.random.default_rng(0).permuted(np.tile(np.arange(count), (count, 1)), axis=1)
        return ranks < max(round(self.blocks * count), 1)

    def visible(self, rows: np.ndarray) -> np.ndarray:
        """Which keys each of some queries sees."""
        rows, columns = rows[:, None], np.arange(self.key_length, dtype=np.int32)
        first, last = (bound[rows] for bound in self.key_intervals())
        found = ((first <= columns) | (columns < self.first_keys)) & (columns <= last)
        if self.blocks:
            found &= self.block_grid()[rows // BLOCK_SIZE, columns // BLOCK_SIZE]
        if self.neighbours:
            side = math.isqrt(self.length)
            for own, other in zip(divmod(rows, side), divmod(columns, side), strict=True):
                start = (own - self.neighbours // 2).clip(0, side - self.neighbours)
                found &= (start <= other) & (other < start + self.neighbours)
        return found

    def pairs(self) -> int:
        """How many are visible in one head."""
        if self.blocks:
            return int(self.block_grid().sum()) * BLOCK_SIZE**2
        if self.neighbours:
            return self.length * self.neighbours**2
        first, last = self.key_intervals()
        return int((last - first + 1 + np.minimum(first, self.first_keys)).sum())

    def flops(self, mode: str) -> float:
        """Of the visible pairs' two matrix products. Training counts as 3.5 times, and jvp as 3."""
        passes = 3.5 if mode == "training" else 3 if self.is_jvp else 1
        pairs = self.batch * self.heads * self.pairs()
        return 2 * pairs * (self.head_size + self.value_size) * passes

    def checked_rows(self) -> np.ndarray:
        count = self.length if self.accuracy and self.length <= 2048 else min(self.length, 256)
        count = min(count, 2**25 // self.length, 64 if self.head_size > 256 else count)
        return np.linspace(0, self.length - 1, count).astype(np.int32)

    def inputs(self, recorded: Arrays | None = None) -> Arrays:
        """For `jax.jit`. They are random, but for the `recorded` ones of a single batch entry.

        The sparse cotangent is zero on unchecked rows.
        """
        rows, key_heads = (self.batch, self.length), self.heads // self.group
        shapes = {
            "query": (*rows, self.heads, self.head_size),
            "key": (self.batch, self.key_length, key_heads, self.head_size),
            "value": (self.batch, self.key_length, key_heads, self.value_size),
            "cotangent": (*rows, self.heads, self.value_size),
        }
        if self.bias:
            shapes["bias"] = (1, self.heads, self.length, self.length)
        if self.is_jvp:
            shapes |= {f"{name}_tangent": shapes[name] for name in TOKENS}
        if self.table:
            shapes["table"] = (self.heads, 2 * TABLE_REACH + 1)
        arrays = self.options()
        for seed, (name, shape) in enumerate(shapes.items()):
            if recorded and name in recorded:
                x = jnp.broadcast_to(recorded[name], shape)
            else:
                x = self._draw(name, seed, shape)
            if self.dtype == FP8 and name in TOKENS:
                arrays[name], arrays[f"{name}_descale"] = jaxflash.quantize_fp8(x, heads=key_heads)
                if self.accuracy:
                    arrays[f"{name}_unquantised"] = x
            else:
                arrays[name] = x.astype("bfloat16" if self.dtype == FP8 else self.dtype)
        checked = np.isin(np.arange(self.length), self.checked_rows())[None, :, None, None]
        arrays["sparse_cotangent"] = jnp.where(checked, arrays["cotangent"], 0)
        return arrays

    def _draw(self, name: str, seed: int, shape: tuple[int, ...]) -> jax.Array:
        x = jax.random.normal(jax.random.key(seed), shape, jnp.float32)
        if name == "query":
            x *= self.spread
        if self.outliers and name in TOKENS:
            places, sizes = jax.random.split(jax.random.key(100 + seed))
            large = 10 * jax.random.normal(sizes, shape, jnp.float32)
            x += jnp.where(jax.random.bernoulli(places, 0.001, shape), large, 0)
        if self.offset and name in ("key", "value"):
            shared = jax.random.normal(jax.random.key(200 + seed), (1, 1, 1, shape[-1]), "float32")
            x += self.offset * shared
        if self.lead and name == "query":
            x = x.at[..., 0].set(4)
        if self.lead and name == "key":
            x = x.at[..., 0].set(0).at[:, 0, :, 0].set(self.lead * self.head_size**0.5 / 4)
        return x

    def options(self) -> Arrays:
        """The inputs that are not random, in each contender's form."""
        arrays: Arrays = {}
        if self.mask:
            arrays["mask"] = jnp.tri(self.length, dtype=bool)[None, None]
        if self.hidden_keys:
            seen = jnp.arange(self.key_length) < self.key_length - self.hidden_keys
            arrays["mask"] = jnp.tile(seen, (self.batch, 1, 1, 1))
        if self.documents:
            ids = jnp.asarray(self.segment_ids())
            arrays["segment_ids"] = jnp.tile(ids[None], (self.batch, 1))
            arrays["document_mask"] = (ids[:, None] == ids[None, :])[None, None]
            arrays["offsets"] = jnp.asarray(np.cumsum((0, *self.documents * self.batch)), "int32")
        if self.blocks:
            arrays["blocks"] = jnp.asarray(self.block_grid())[None, None]
        if self.alibi:
            arrays["alibi_slopes"] = jnp.asarray(np.geomspace(0.5, 2.0**-8, self.heads), "float32")
        if self.sinks:
            arrays["sinks"] = jnp.asarray(np.linspace(0, 8, self.heads), "float32")
        if self.dropout_rate:
            arrays["dropout_key"] = jax.random.key(DROPOUT_SEED)
        return arrays


def _of_size(head_size: int, name: str = "", **fields: Any) -> Case:
    return Case(name or f"head {head_size}", head_size=head_size, value_size=head_size, **fields)


def _sweep(head_size: int, value_size: int) -> list[Case]:
    sizes = f"{head_size}" if head_size == value_size else f"{head_size}/{value_size}"
    return [
        Case(
            f"head {sizes}, {'causal' if is_causal else 'full'}, length {length}",
            batch=16384 // length,
            length=length,
            heads=2048 // value_size,
            head_size=head_size,
            value_size=value_size,
            is_causal=is_causal,
        )
        for is_causal in (False, True)
        for length in (1024, 4096, 16384)
    ]


def _unmasked(name: str, *shape: int, **fields: Any) -> Case:
    batch, length, heads, size = shape
    return _of_size(size, name, batch=batch, length=length, heads=heads, is_causal=False, **fields)


_GROUPED = Case("grouped heads", batch=2, length=8192, heads=32, group=4)
DOCUMENTS = (3000, 1500, 1100, 900, 700, 500, 300, 192)
_ON_CPU = Case("", batch=1, heads=8, head_size=64, value_size=64, dtype="float32")
_GRID = [case for size in (64, 128, 256) for case in _sweep(size, size)]
_CAUSAL = [
    case for case in _GRID if case.is_causal and case.length == 4096 and case.head_size <= 128
]
_EXACT = Case("causal, length 2048", batch=2, length=2048, heads=8, accuracy=True)
_SMALL = replace(_EXACT, batch=1, heads=4, spread=1)
_LONG = Case("full, length 131072", batch=1, length=131072, heads=2, is_causal=False, accuracy=True)
_MILLION = Case("", batch=1, length=2**20, heads=4, is_forward_only=True)

SUITES = {
    "grid": _GRID,
    "spread": [
        case
        for size in (64, 128)
        for mask in ("full", "causal")
        for case in _of_size(
            size,
            f"head {size}, {mask}",
            heads=2048 // size,
            is_causal=mask == "causal",
            is_forward_only=True,
            peers=("cuDNN", "cuDNN-PyTorch", "FA3"),
        ).at_spreads((1, 3, 6, 12))
    ],
    "spread-kernels": [
        case
        for kernel in (
            Case("portable", implementation="sm80"),
            Case("float16", dtype="float16"),
            Case("FP8", dtype=FP8),
            Case("softcap", softcap=30.0),
        )
        for case in replace(kernel, is_forward_only=True, peers=()).at_spreads()
    ],
    "trained": [
        _of_size(64, f"layer {i}", batch=16, length=TRAINED_LENGTH, heads=9, group=3, layer=i)
        for i in TRAINED_LAYERS
    ],
    "portable": [replace(case, implementation="sm80") for case in _GRID],
    "workloads": [
        _GROUPED,
        replace(_GROUPED, name="window", window=1023),
        Case("packed documents", batch=2, length=8192, documents=DOCUMENTS),
        Case("mask array", is_causal=False, mask=True),
        Case("bias", is_causal=False, bias=True),
    ],
    "options": [
        Case("softcap", softcap=30.0),
        Case("ALiBi", alibi=True),
        Case("sinks", sinks=True),
        Case("deterministic backward", deterministic_backward=True),
        Case("dropout", dropout_rate=0.1),
    ],
    "functions": [
        replace(case, peers=(PLAIN, "Flex"))
        for case in (
            Case("causal", as_functions=True),
            Case("ALiBi", alibi=True, as_functions=True),
            Case("prefix", batch=1, length=16384, prefix=2048),
            Case("first keys and window", batch=1, length=32768, first_keys=4, window=2047),
            Case("neighbours", batch=1, length=128**2, is_causal=False, neighbours=13),
            _of_size(64, "table", batch=2, length=8192, is_causal=False, table=True),
            Case("random blocks", batch=1, length=32768, is_causal=False, blocks=0.1),
            replace(_MILLION, name="window, length 1048576", window=4095, as_functions=True),
        )
    ],
    "unequal-heads": _sweep(192, 128),
    "head-192": _sweep(192, 192),
    "head-512": [
        replace(case, peers=())  # None of them goes above 256.
        for case in (
            _of_size(512, "head 512, causal, length 8192", batch=2, length=8192, group=8),
            _unmasked("head 512, full, length 2048", 8, 2048, 4, 512),
            _of_size(384, "head 384, causal, length 3000", length=3000, heads=8, group=2),
        )
    ],
    "invariant": [replace(case, batch_invariant=True, peers=(PLAIN,)) for case in _CAUSAL],
    "max-logits": [
        replace(case, return_max_logits=True, is_forward_only=True, peers=(PLAIN,))
        for case in _CAUSAL
    ],
    "short": [
        _unmasked("ViT-B", 256, 196, 12, 64),
        _unmasked("DiT-XL", 128, 256, 16, 72),
        _unmasked("length 64", 1024, 64, 12, 64),
        _unmasked("77 keys", 16, 4096, 20, 64, keys=77),
        _of_size(64, "gpt-oss", batch=2, length=8192, heads=64, group=8, window=127),
    ],
    "bias-gradient": [
        replace(case, bias=True, trains_bias=True, peers=("cuDNN", "jax.nn"))
        for case in (
            _unmasked("Swin", 4096, 64, 4, 32),
            _unmasked("AlphaFold", 384, 384, 4, 32, hidden_keys=24),
            _unmasked("T5", 8, 2048, 16, 64),
        )
    ],
    "jvp": [
        replace(case, is_jvp=True, is_forward_only=True, peers=("jax.nn",))
        for case in (
            _unmasked("head 64", 4, 4096, 16, 64),
            _of_size(128, "head 128, causal", heads=8),
            _unmasked("length 256", 128, 256, 12, 64),
            _unmasked("head 64, portable", 4, 4096, 16, 64, implementation="sm80"),
        )
    ],
    "accuracy": [
        _EXACT,
        replace(_EXACT, name="with outliers", spread=1, outliers=True),
        replace(_SMALL, name="offset keys and values", offset=10.0),
        replace(_SMALL, name="one key leads", lead=10.0),
    ],
    "fp8": [
        replace(case, dtype=FP8)
        for case in (*_GRID, _EXACT, _LONG)
        if case.length == 16384 or case.accuracy
    ],
    "untuned": [
        _of_size(64, "length 577", batch=64, length=577, is_causal=False),
        Case("length 3000", batch=5, length=3000),
        Case("length 50000", batch=1, length=50000, heads=4),
        _unmasked("length 144", 256, 144, 16, 48),
        _of_size(64, "window 100", batch=4, length=3000, heads=24, group=3, window=99),
        _unmasked("bias gradient", 16, 512, 12, 64, bias=True, trains_bias=True),
        Case("28 heads on 4", batch=2, heads=28, group=7),
        _of_size(72, is_causal=False),
        _of_size(80),
        _of_size(96),
        Case("float16", dtype="float16"),
    ],
    "float32": [
        replace(case, dtype="float32")
        for case in (
            _unmasked("head 64, full", 4, 4096, 16, 64),
            Case("head 128, causal"),
            _of_size(32, "head 32, causal, length 700", batch=32, length=700, heads=12),
        )
    ],
    "cpu": [replace(_ON_CPU, name=f"length {length}", length=length) for length in (2048, 4096)],
    "cpu-functions": [
        replace(case, name=f"{case.name}, length {case.length}", peers=(PLAIN,))
        for case in (
            *(replace(_ON_CPU, name="prefix", length=n, prefix=n // 8) for n in (2048, 4096)),
            *(replace(_ON_CPU, name="table", length=n, table=True) for n in (2048, 4096)),
        )
    ],
}
