"""The table of a call's arrays and their axes, and the call's static options.

Batching, sharding, the blockwise loop and the native calls all read this table, so a new operand
is one new row. The names are those of docs/native-interface.md. _xla/score.py has the rule by which
operands change a score.
"""

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxflash._core.keywords import Implementation
from jaxflash._core.mod import Mod

Arrays = dict[str, jax.Array]
Results = tuple[jax.Array, jax.Array]  # the output and the log-sum-exp
Shape = tuple[int, ...]  # Under `jax.export` a size may be symbolic. JAX types those as int too.
AnyArray = TypeVar("AnyArray", jax.Array, np.ndarray)
Count = TypeVar("Count", int, jax.Array)


class Shaped(Protocol):
    """An array, or the type of one."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


class Layout(NamedTuple):
    """An array's axes, after the batch axes. Every array of a call has as many of those.

    T queries, S keys, N query heads, K key heads, H head size, V value size, and W for two
    words: a seed's, or a window's sides. A paged call also has P pages of R rows, and in each batch
    entry Q sequences, with E = Q + 1 offsets and tables of M pages. Q is 1 unless it is ragged.
    C has a size of its own in each array, and is never split.
    """

    axes: str
    broadcasts: bool = True  # whether a batch axis may have size one
    differentiable: bool = False  # whether it holds floats
    positional: bool = False  # whether its effect depends on the distance from query to key
    keeps_plain: bool = False  # for floats: whether a logit stays a multiple of the dot product

    @property
    def has_head_dim(self) -> bool:
        """Whether the array holds tokens."""
        return self.axes.endswith(("H", "V"))

    @property
    def changes_scores(self) -> bool:
        """Whether an operand needs the general score rule. Floats do, unless marked otherwise."""
        return self.differentiable and not (self.has_head_dim or self.keeps_plain)


LAYOUTS = {
    "query": Layout("TNH", broadcasts=False, differentiable=True),
    "key": Layout("SKH", broadcasts=False, differentiable=True),
    "value": Layout("SKV", broadcasts=False, differentiable=True),
    "key_cache": Layout("PRKH", differentiable=True),
    "value_cache": Layout("PRKV", differentiable=True),
    "value_columns": Layout("V"),  # In its place, for a latent cache. Only its size counts.
    "block_tables": Layout("QM"),
    "context_lengths": Layout("Q"),
    "query_starts": Layout("E"),
    "key_starts": Layout("E"),  # See _native/packed.py.
    # A paged call's `alibi_slopes`, `sinks` and `windows`, where each sequence has its own.
    "sequence_slopes": Layout("QN", differentiable=True, positional=True),
    "sequence_sinks": Layout("QN", differentiable=True, keeps_plain=True),
    "sequence_windows": Layout("QW", positional=True),
    "bias": Layout("NTS", differentiable=True),  # Its own axes broadcast too, as do the mask's.
    "mask": Layout("NTS"),
    "scales": Layout("", differentiable=True),
    "alibi_slopes": Layout("N", differentiable=True, positional=True),
    "sinks": Layout("N", differentiable=True, keeps_plain=True),
    "score_descales": Layout("K", differentiable=True, keeps_plain=True),  # K may be one,
    "value_descales": Layout("K", differentiable=True, keeps_plain=True),  # and here too.
    "query_offsets": Layout(""),
    "query_lengths": Layout(""),
    "key_lengths": Layout(""),
    "windows": Layout("W", positional=True),
    "query_segments": Layout("T"),
    "key_segments": Layout("S"),
    "query_shifts": Layout("T"),
    "key_shifts": Layout("S"),
    "dropout_seeds": Layout("NW"),
    # What functions capture, flattened. Each array's name is its row's and a number.
    "mask_arrays": Layout("C"),
    "score_arrays": Layout("C"),
    "score_weights": Layout("C", differentiable=True),
    # The b and h that functions get, which stay the caller's under `vmap` and sharding.
    "batch_indices": Layout(""),
    "sequence_indices": Layout("Q"),  # ragged `batch_indices`
    "query_heads": Layout("N"),
    "blocks": Layout("CCC"),  # See _mods/blocks.py.
    "first_queries": Layout(""),  # The caller's index of the first query, beside `blocks`,
    "first_keys": Layout(""),  # and of the first key, in plain JAX's loop over pages.
    "output": Layout("TNV", broadcasts=False, differentiable=True),
    "lse": Layout("NT", broadcasts=False, differentiable=True, keeps_plain=True),
    "max_logits": Layout("NT", broadcasts=False),
    "output_remainder": Layout("TNV", broadcasts=False),  # See _core/remainders.py.
    "lse_remainder": Layout("NT", broadcasts=False),
    # Sharded like the queries, these tell a device which of them it holds.
    "query_indices": Layout("T"),
    "head_indices": Layout("N"),
}


def _names_with_axes(*choices: str) -> tuple[str, ...]:
    return tuple(name for axes in choices for name, row in LAYOUTS.items() if row.axes == axes)


PER_SCORE = _names_with_axes("NTS")  # Kernels read these through strides, so they never expand.
# With no axis of tokens, these follow a sequence wherever a call is cut up or regrouped.
PER_SEQUENCE = _names_with_axes("", "W", "N", "NW")
PER_KEY_HEAD = _names_with_axes("K")

# An array named with one of these endings has the shape and dtype of the array without it.
TANGENT, COTANGENT, GRADIENT = "_tangent", "_cotangent", "_gradient"

RESULTS = ("output", "lse")
REMAINDERS = ("output_remainder", "lse_remainder")

FP8 = np.dtype(jnp.float8_e4m3fn)
OPEN_WINDOW = 2**40
LARGEST_OFFSET = 2**34
LARGEST_AXIS = 2**30 - 1

_DEFERRED_SCALES = (1e-9, 1e9)  # well within those that the kernels count as plain


@dataclasses.dataclass(frozen=True)
class Options:
    """What is known while tracing."""

    implementation: Implementation
    scale: float  # unused beside a `scales` operand
    softcap: float = 0.0
    window_left: int = OPEN_WINDOW
    window_right: int = OPEN_WINDOW
    query_offset: int = 0
    dropout_rate: float = 0.0
    deterministic: bool = False
    batch_invariant: bool = False
    with_max_logits: bool = False
    has_all_keys: bool = True  # that a saved log-sum-exp covers; a ring's steps do not
    mask_mod: Mod | None = dataclasses.field(default=None, repr=False)
    score_mod: Mod | None = dataclasses.field(default=None, repr=False)
    # Beside `blocks`: the queries and keys of a block, and the query heads that share one.
    block_size: tuple[int, int] | None = dataclasses.field(default=None, repr=False)
    block_heads: int = dataclasses.field(default=1, repr=False)

    @property
    def results(self) -> tuple[str, ...]:
        """Those that the caller gets."""
        return (*RESULTS, "max_logits") if self.with_max_logits else RESULTS

    @property
    def mods(self) -> tuple[Mod, ...]:
        return tuple(mod for mod in (self.mask_mod, self.score_mod) if mod)

    @property
    def has_mods(self) -> bool:
        """Whether the call has a function or a block mask."""
        return bool(self.mods or self.block_size)

    @property
    def has_window(self) -> bool:
        return min(self.window_left, self.window_right) < OPEN_WINDOW


# From a call's operands, the names of the wanted results and its options, to those results.
Kernel = Callable[[Arrays, tuple[str, ...], Options], Arrays]


def primal_of(name: str) -> str:
    """The name without the ending of a derivative."""
    return name.removesuffix(TANGENT).removesuffix(COTANGENT).removesuffix(GRADIENT)


def row_of(name: str) -> str:
    """The name without that ending, and without the number of a captured array."""
    return primal_of(name).rstrip("0123456789").removesuffix("_")


def layout_of(name: str) -> Layout:
    return LAYOUTS[row_of(name)]


def is_captured(name: str) -> bool:
    return layout_of(name).axes == "C"


def axis_of(name: str, letter: str) -> int | None:
    """Where an array has an axis, counted from the end."""
    axes = layout_of(name).axes
    return axes.index(letter) - len(axes) if letter in axes else None


def batch_shape(name: str, array: Shaped) -> Shape:
    return tuple(array.shape[: len(array.shape) - len(layout_of(name).axes)])


def labels(name: str, shape: Shape) -> tuple[str | None, ...]:
    """A label for each axis that is the same in every array, or None if it has no such size."""
    axes = layout_of(name).axes
    batch = [f"B{index}" for index in range(len(shape) - len(axes))]
    return tuple(
        None if size == 1 or label == "C" else label
        for label, size in zip([*batch, *axes], shape, strict=True)
    )


def is_paged(arrays: Container[str]) -> bool:
    return "key_cache" in arrays


def name_of(side: str, arrays: Container[str]) -> str:
    """The operand that holds a call's "key" or "value", or that stands in for it."""
    if side == "value" and "value_columns" in arrays:
        return "value_columns"
    return f"{side}_cache" if is_paged(arrays) else side


def head_sizes(arrays: Mapping[str, Shaped]) -> tuple[int, int]:
    """H and Hv."""
    return arrays["query"].shape[-1], arrays[name_of("value", arrays)].shape[-1]


def unsplit_axes(arrays: Container[str]) -> tuple[str, ...]:
    """The axes of which every device needs the whole. _sharding/halo.py has one exception."""
    return tuple("SHVWPRQEM" + ("T" if is_paged(arrays) else ""))


def output_type(dtype: DTypeLike) -> np.dtype:
    """The type of the output, given the query's."""
    return np.dtype(jnp.bfloat16 if dtype == FP8 else dtype)


def real_type(dtype: DTypeLike) -> np.dtype:
    """The type of scores, sums and the log-sum-exp."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def without_max_logits(results: Arrays) -> Arrays:
    """The results of a forward pass that its derivatives read."""
    return {name: array for name, array in results.items() if name != "max_logits"}


def remainders_for(dtype: DTypeLike) -> tuple[str, ...]:
    """The remainders that a call has, given the query's type."""
    return REMAINDERS if np.dtype(dtype).itemsize == 2 else ("lse_remainder",)


def result_type(name: str, arrays: Mapping[str, Shaped]) -> jax.ShapeDtypeStruct:
    """The shape and dtype of a result, given a call's operands."""
    primal, query = primal_of(name), arrays["query"]
    *batch, queries, heads, _ = query.shape
    if primal in ("output", "output_remainder"):
        _, value_size = head_sizes(arrays)
        dtype = output_type(query.dtype) if primal == "output" else np.dtype(np.int8)
        return jax.ShapeDtypeStruct((*query.shape[:-1], value_size), dtype)
    if primal in ("lse", "lse_remainder", "max_logits"):
        return jax.ShapeDtypeStruct((*batch, heads, queries), real_type(query.dtype))
    return jax.ShapeDtypeStruct(arrays[primal].shape, arrays[primal].dtype)


def is_empty(arrays: Mapping[str, Shaped]) -> bool:
    """Whether the call has no pair of a query and a key."""
    names = ("query", "key_cache", "block_tables") if is_paged(arrays) else ("query", "key")
    return any(size == 0 for name in names for size in arrays[name].shape)


def needs_positions(arrays: Iterable[str], options: Options) -> bool:
    """Whether offsets and shifts can change the results of the built-in options."""
    return options.has_window or any(row.positional for row in _rows(arrays))


def has_plain_scores(arrays: Iterable[str], options: Options) -> bool:
    """Whether a forward call's logits are its dot products times a positive constant.

    Kernels can then leave the scale to the softmax's exponential.
    """
    return (
        _DEFERRED_SCALES[0] < options.scale < _DEFERRED_SCALES[1]
        and not options.softcap
        and not options.score_mod
        and not any(row.changes_scores for row in _rows(arrays))
    )


def _rows(names: Iterable[str]) -> list[Layout]:
    """Skips derivatives, and arguments that have yet to become operands."""
    return [LAYOUTS[name] for name in names if name in LAYOUTS]


def ceiling(size: Count, divisor: int) -> Count:
    return (size + divisor - 1) // divisor


def sum_to(array: jax.Array, shape: Shape) -> jax.Array:
    """Undoes a broadcast from `shape`, which has the array's rank."""
    axes = tuple(axis for axis, size in enumerate(shape) if size != array.shape[axis])
    return jnp.sum(array, axes, keepdims=True) if axes else array
