"""The problems that are timed, and their inputs."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, Any]
DROPOUT_SEED = 1


@dataclass(frozen=True)
class Case:
    name: str
    batch: int = 4
    length: int = 4096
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
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    dropout_rate: float = 0.0
    deterministic_backward: bool = False
    implementation: Any = None
    accuracy: bool = False  # check every element, and time nothing

    def without_options(self) -> "Case":
        """The same problem without the options that are compared with our own plain speed."""
        return replace(
            self,
            softcap=None,
            alibi=False,
            sinks=False,
            dropout_rate=0.0,
            deterministic_backward=False,
        )

    def segment_ids(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.documents), dtype=np.int32), self.documents)

    def key_intervals(self) -> tuple[np.ndarray, np.ndarray]:
        """Each query's first and last key."""
        rows = np.arange(self.length)
        first = np.zeros_like(rows) if self.window is None else np.maximum(rows - self.window, 0)
        last = rows if self.is_causal or self.mask else np.full_like(rows, self.length - 1)
        if self.documents:
            edges, ids = np.cumsum((0, *self.documents)), self.segment_ids()
            first, last = np.maximum(first, edges[ids]), np.minimum(last, edges[ids + 1] - 1)
        return first, last

    def flops(self, mode: str) -> float:
        """Of the visible pairs' two matrix products. Training counts as 3.5 forward passes."""
        first, last = self.key_intervals()
        pairs = self.batch * self.heads * int((last - first + 1).sum())
        return 2 * pairs * (self.head_size + self.value_size) * (3.5 if mode == "training" else 1)

    def checked_rows(self) -> np.ndarray:
        count = self.length if self.accuracy else min(self.length, 256)
        return np.linspace(0, self.length - 1, count).astype(np.int32)

    def inputs(self) -> Arrays:
        """Random normal inputs, for `jax.jit`. The sparse cotangent is zero on unchecked rows."""
        rows, key_heads = (self.batch, self.length), self.heads // self.group
        shapes = {
            "query": (*rows, self.heads, self.head_size),
            "key": (*rows, key_heads, self.head_size),
            "value": (*rows, key_heads, self.value_size),
            "cotangent": (*rows, self.heads, self.value_size),
        }
        if self.bias:
            shapes["bias"] = (1, self.heads, self.length, self.length)
        arrays = {
            name: jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(self.dtype)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        checked = np.isin(np.arange(self.length), self.checked_rows())[None, :, None, None]
        arrays["sparse_cotangent"] = jnp.where(checked, arrays["cotangent"], 0)
        if self.mask:
            arrays["mask"] = jnp.tri(self.length, dtype=bool)[None, None]
        if self.documents:
            ids = jnp.asarray(self.segment_ids())
            arrays["segment_ids"] = jnp.tile(ids[None], (self.batch, 1))
            arrays["document_mask"] = (ids[:, None] == ids[None, :])[None, None]
        if self.alibi:
            arrays["alibi_slopes"] = jnp.asarray(np.geomspace(0.5, 2.0**-8, self.heads), "float32")
        if self.sinks:
            arrays["sinks"] = jnp.asarray(np.linspace(0, 8, self.heads), "float32")
        if self.dropout_rate:
            arrays["dropout_key"] = jax.random.key(DROPOUT_SEED)
        return arrays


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


_GROUPED = Case("grouped heads", batch=2, length=8192, heads=32, group=4)
_DOCUMENTS = (3000, 1500, 1100, 900, 700, 500, 300, 192)
_ON_CPU = Case("", batch=1, heads=8, head_size=64, value_size=64, dtype="float32")
_GRID = [case for size in (64, 128, 256) for case in _sweep(size, size)]

SUITES = {
    "grid": _GRID,
    "portable": [replace(case, implementation="sm80") for case in _GRID],
    "workloads": [
        _GROUPED,
        replace(_GROUPED, name="window", window=1023),
        Case("packed documents", batch=2, length=8192, documents=_DOCUMENTS),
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
    "unequal-heads": _sweep(192, 128),
    "accuracy": [Case("causal, length 2048", batch=2, length=2048, heads=8, accuracy=True)],
    "float32": [Case("float32, causal", dtype="float32")],
    "cpu": [replace(_ON_CPU, name=f"length {length}", length=length) for length in (2048, 4096)],
}
