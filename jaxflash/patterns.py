"""Ready functions for `mask_mod` and `score_mod`, written as any user could write them.

[The guide](masks.md#ready-patterns) has a picture of each.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxflash._core.keywords import MaskMod, ScoreMod

__all__ = [
    "and_masks",
    "bidirectional_spans",
    "block_diffusion",
    "causal",
    "chunked",
    "draft_tree",
    "first_keys_and_window",
    "neighborhood",
    "or_masks",
    "prefix_lm",
    "t5_bias",
    "tile_order",
]

_LARGEST = np.iinfo(np.int32).max


def causal(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
    """The `mask_mod` of `is_causal=True`, to combine with others."""
    return kv_idx <= q_idx


def and_masks(*masks: MaskMod) -> MaskMod:
    """Keeps the pairs that all the masks keep."""
    _check_functions("and_masks", masks)
    return lambda *indices: functools.reduce(operator.and_, (f(*indices) for f in masks), True)


def or_masks(*masks: MaskMod) -> MaskMod:
    """Keeps the pairs that any of the masks keeps."""
    _check_functions("or_masks", masks)
    return lambda *indices: functools.reduce(operator.or_, (f(*indices) for f in masks), False)


def prefix_lm(length: ArrayLike) -> MaskMod:
    """Every query sees the prefix, and the rest is causal.

    Args:
        length: Of the prefix. An int, or integers `[]` or `[B]`.
    """
    _check_integers("length", length, 0)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        return (kv_idx <= q_idx) | (kv_idx < _of_entry(length, 0, b).astype(np.int32))

    return mask_mod


def bidirectional_spans(ids: ArrayLike) -> MaskMod:
    """Causal, except that the tokens of a span all see each other, as in Gemma's images.

    Args:
        ids: Integers `[S]` or `[B,S]`: the span at each position, or a negative number for none.
    """
    _check_integers("ids", ids, 1)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        span = _of_entry(ids, 1, b, q_idx)
        return (kv_idx <= q_idx) | ((span >= 0) & (span == _of_entry(ids, 1, b, kv_idx)))

    return mask_mod


def chunked(size: int) -> MaskMod:
    """Causal within chunks of `size` positions, as in Llama 4."""
    _check_positive("size", size)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        return (kv_idx <= q_idx) & (kv_idx >= q_idx // size * size)

    return mask_mod


def first_keys_and_window(first: int, window: int) -> MaskMod:
    """Causal, over the `first` keys and the latest `window`, the query's own included."""
    _check_positive("first", first, smallest=0)
    _check_positive("window", window)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        return (kv_idx <= q_idx) & ((kv_idx < first) | (kv_idx > q_idx - window))

    return mask_mod


def block_diffusion(length: int, block_size: int) -> MaskMod:
    """For training on `length` noised tokens, followed by the same tokens clean.

    A noised token sees the noised ones of its block, and the clean ones of earlier blocks. A clean
    token sees the clean ones up to the end of its block.
    """
    _check_positive("length", length)
    _check_positive("block_size", block_size)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        is_clean = q_idx >= length
        start = jnp.where(is_clean, q_idx - length, q_idx) // block_size * block_size
        noised = ~is_clean & (kv_idx >= start) & (kv_idx < start + block_size)
        clean = kv_idx - length < jnp.where(is_clean, start + block_size, start)
        return jnp.where(kv_idx < length, noised, clean)

    return mask_mod


def neighborhood(
    shape: int | Sequence[int], window: int | Sequence[int], tile: int | Sequence[int] = 1
) -> MaskMod:
    """Each token of a line, an image or a video sees the box of tokens around it.

    At an edge the box moves inward and keeps its size, as in NATTEN.

    Args:
        shape: The tokens along each axis.
        window: The box's size along each axis, or one number for all. An even one reaches further
            back than ahead.
        tile: That of `tile_order`, if the tokens are in that order. By default they are row by row.
    """
    sizes, tiles = _tiling(shape, tile)
    windows = _per_axis("window", window, len(sizes))
    if any(side > size for side, size in zip(windows, sizes, strict=True)):
        raise ValueError(f"window must fit within shape {sizes}, got {windows}")
    counts = [size // side for size, side in zip(sizes, tiles, strict=True)]

    def coordinate(index: Array, axis: int) -> Array:
        outer = index // (math.prod(tiles) * math.prod(counts[axis + 1 :])) % counts[axis]
        if tiles[axis] == 1:
            return outer
        return outer * tiles[axis] + index // math.prod(tiles[axis + 1 :]) % tiles[axis]

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        is_near = (q_idx < math.prod(sizes)) & (kv_idx < math.prod(sizes))
        for axis, (size, side) in enumerate(zip(sizes, windows, strict=True)):
            start = jnp.clip(coordinate(q_idx, axis) - side // 2, 0, size - side)
            place = coordinate(kv_idx, axis)
            is_near &= (start <= place) & (place < start + side)
        return is_near

    return mask_mod


def tile_order(shape: int | Sequence[int], tile: int | Sequence[int]) -> np.ndarray:
    """An order of tokens, tile by tile, in which a `neighborhood` fills fewer and denser blocks.

    Args:
        shape: The tokens along each axis.
        tile: A tile's size along each axis, which divides `shape`. About 128 tokens suit a GPU.

    Returns:
        Indices. `tokens[:, order]` reorders tokens that are row by row, and
            `tokens[:, np.argsort(order)]` restores them.
    """
    sizes, tiles = _tiling(shape, tile)
    split = [n for size, side in zip(sizes, tiles, strict=True) for n in (size // side, side)]
    order = np.arange(math.prod(sizes), dtype=np.int32).reshape(split)
    return order.transpose(*range(0, len(split), 2), *range(1, len(split), 2)).reshape(-1)


def draft_tree(parents: ArrayLike, start: ArrayLike) -> MaskMod:
    """For speculative decoding: a draft token sees the context, its ancestors and itself.

    Args:
        parents: Integers `[drafts]` or `[B,drafts]`: each draft's parent among the drafts, or -1
            for a child of the context. A parent comes before its children.
        start: The position of the first draft. An int, or integers `[]` or `[B]`.
    """
    _check_integers("parents", parents, 1)
    _check_integers("start", start, 0)
    parents = jnp.asarray(parents).astype(np.int32)
    if not (count := parents.shape[-1]):
        return causal
    lineages = _lineages(parents)

    def mask_mod(b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        first = _of_entry(start, 0, b).astype(np.int32)
        draft = jnp.clip(kv_idx - first, 0, count - 1)
        # With one word for each query, nothing is loaded for a pair.
        word = _of_entry(lineages, 2, b, q_idx - first, draft >> 5 if count > 32 else 0)
        return (kv_idx <= q_idx) & ((kv_idx < first) | (word >> (draft & 31) & 1 == 1))

    return mask_mod


def _lineages(parents: Array) -> Array:
    """In int32 `[..., drafts, words]`, a bit for each draft itself and each of its ancestors."""
    count = parents.shape[-1]
    drafts = jnp.arange(count, dtype=np.int32).reshape((1,) * parents.ndim + (count,))
    sees = (drafts == drafts.mT) | (drafts == parents[..., None])
    for _ in range((count - 1).bit_length()):  # Each round doubles the depth that it covers.
        sees = sees @ sees
    bits = jnp.where(sees, 1 << (drafts & 31), 0)
    words = [bits[..., first : first + 32].sum(-1, np.int32) for first in range(0, count, 32)]
    return jnp.stack(words, -1)


def t5_bias(table: ArrayLike, *, max_distance: int = 128, bidirectional: bool = True) -> ScoreMod:
    """A `score_mod` that adds T5's learned bias. T5 itself also has `scale=1.0`.

    Args:
        table: Floats `[buckets, N]`, which get a gradient. Near distances have a bucket each, and
            further ones share buckets that widen geometrically.
        max_distance: From here on, all distances share the last bucket.
        bidirectional: Whether later keys have half of the buckets, as in an encoder.
    """
    _check_positive("max_distance", max_distance)
    table = jnp.asarray(table)
    count = table.shape[0] // (1 + bidirectional) if table.ndim == 2 else 0
    if not 0 < count // 2 < max_distance:
        raise ValueError(
            "table must have shape [buckets, N], with at least 2 buckets for each direction and "
            f"fewer than twice max_distance ({max_distance}), got {table.shape}"
        )
    ahead = np.arange(-max_distance, max_distance + 1)
    distances = np.abs(ahead) if bidirectional else np.maximum(-ahead, 0)
    buckets = _t5_buckets(distances, count, max_distance) + count * bidirectional * (ahead > 0)
    by_distance = table.astype(np.float64 if table.dtype == np.float64 else np.float32)[buckets].T

    def score_mod(score: Array, b: Array, h: Array, q_idx: Array, kv_idx: Array) -> Array:
        place = jnp.clip(kv_idx - q_idx, -max_distance, max_distance) + max_distance
        return score + by_distance[h, place].astype(score.dtype)

    return score_mod


def _t5_buckets(distances: np.ndarray, count: int, max_distance: int) -> np.ndarray:
    near = count // 2
    growth = np.log(np.maximum(distances, near) / near) / np.log(max_distance / near)
    far = near + (growth * (count - near) + 1e-9).astype(int)  # 16 is a bucket's first distance.
    return np.where(distances < near, distances, np.minimum(far, count - 1))


def _of_entry(array: ArrayLike, rank: int, b: Array, *indices: Array | int) -> Array:
    """An element of an array that has `rank` axes, or a batch axis before those."""
    array = jnp.asarray(array)
    return array[indices] if array.ndim == rank else array[b, *indices]


def _check_integers(name: str, value: ArrayLike, rank: int) -> None:
    array = value if isinstance(value, Array) else np.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}")
    if array.ndim not in (rank, rank + 1):
        raise ValueError(
            f"{name} must have {rank} axes, or a batch axis before those, got shape {array.shape}"
        )


def _check_functions(name: str, masks: Sequence[object]) -> None:
    for mask in masks:
        if not callable(mask):
            raise TypeError(
                f"each argument of {name} must be a function, got {type(mask).__name__}"
            )


def _check_positive(name: str, value: object, smallest: int = 1) -> None:
    """Any integer in a JAX array passes, since it may be traced."""
    if isinstance(value, Array) and value.ndim == 0 and jnp.issubdtype(value.dtype, jnp.integer):
        return
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not smallest <= int(value) <= _LARGEST:
        raise ValueError(f"{name} must lie between {smallest} and {_LARGEST}, got {value}")


def _per_axis(name: str, value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    sides = tuple(np.ravel(value).tolist()) * (1 if np.ndim(value) else rank)
    if len(sides) != rank:
        raise ValueError(f"{name} must be one number, or one for each of {rank} axes, got {value}")
    for side in sides:
        _check_positive(name, side)
    return sides


def _tiling(
    shape: int | Sequence[int], tile: int | Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = _per_axis("shape", shape, np.size(shape))
    tiles = _per_axis("tile", tile, len(sizes))
    if any(size % side for size, side in zip(sizes, tiles, strict=True)):
        raise ValueError(f"tile must divide shape {sizes}, got {tiles}")
    return sizes, tiles
