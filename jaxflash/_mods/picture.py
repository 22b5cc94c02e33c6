"""What a `BlockMask` prints. A function is sampled, so that any length takes a moment."""

import math

import jax
import numpy as np

from jaxflash._core.operands import Shape, ceiling
from jaxflash._mods.sharded import replicated
from jaxflash._mods.tracing import Closure

_SIDE = 1024  # of the largest square that is evaluated in full
_CELLS = 16  # along the picture's longer side
_SHADES = "·░▒▓█"  # none visible, three degrees of some, and all


def mean(visible: np.ndarray) -> float:
    return float(visible.mean()) if visible.size else 0.0


def density(function: Closure, sizes: Shape, offsets: np.ndarray) -> float:
    """`sizes` is (B, N, T, S)."""
    batch = max(sizes[0], offsets.size) if "b" in function.mod.reads else offsets.size
    sizes = (batch, sizes[1] if "h" in function.mod.reads else 1, *sizes[2:])
    if math.prod(sizes) <= _SIDE**2:
        indices = list(np.indices(sizes))
    else:
        generator = np.random.default_rng(0)
        indices = [generator.integers(size, size=_SIDE**2) for size in sizes]
    return mean(_evaluate(function, offsets, *indices))


def sample(function: Closure, sizes: Shape, offsets: np.ndarray) -> np.ndarray:
    """The first entry and head, with one random pair from each cell if there are many."""
    queries, keys = sizes[2:]
    step = max(queries / _SIDE, keys / _SIDE, 1)
    shape = math.ceil(queries / step), math.ceil(keys / step)
    places = np.indices(shape) + np.random.default_rng(0).random((2, *shape))
    i, j = (
        (place * (size / max(count, 1))).astype(np.int64)
        for place, size, count in zip(places, sizes[2:], shape, strict=True)
    )
    return _evaluate(function, offsets, 0 * i, 0 * i, i, j)


def of_blocks(blocks: np.ndarray) -> np.ndarray:
    return blocks[0, 0] if blocks.size else np.zeros((0, 0))


def density_of_indices(indices: np.ndarray) -> float:
    """A row has no repeats, and -1 for no block."""
    blocks = math.prod(indices.shape[:3]) * (int(indices.max(initial=-1)) + 1)
    return int(np.count_nonzero(indices >= 0)) / max(blocks, 1)


def of_indices(indices: np.ndarray) -> np.ndarray:
    """The first entry and head. If there are many key blocks, the visible share of each run."""
    first, columns = of_blocks(indices).astype(np.int64), int(indices.max(initial=-1)) + 1
    run = max(ceiling(columns, _SIDE), 1)
    counts = np.zeros((len(first), ceiling(columns, run)))
    rows, places = np.nonzero(first >= 0)
    np.add.at(counts, (rows, first[rows, places] // run), 1)
    return counts / np.minimum(run, columns - run * np.arange(counts.shape[1]))


def draw(visible: np.ndarray) -> list[str]:
    """From booleans or shares. Queries run down, and keys across."""
    if not visible.size:
        return []
    step = max(max(visible.shape) / _CELLS, 1)
    rows, columns = (math.ceil(size / step) for size in visible.shape)

    def shade(share: float) -> str:
        return 2 * _SHADES[4 if share == 1 else math.ceil(3 * share)]

    return [
        "".join(shade(mean(cell)) for cell in np.array_split(band, columns, 1))
        for band in np.array_split(visible, rows)
    ]


def _evaluate(function: Closure, offsets: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    b, h, i, j = (index.astype(np.int32).reshape(-1) for index in indices)
    if not i.size:
        return np.zeros(indices[0].shape, bool)
    with jax.core.eval_context():  # It may be printed under `jax.jit`.
        visible = _each(function, *jax.device_put([b, h, i + offsets[b % offsets.size], j]))
    return jax.device_get(visible).reshape(indices[0].shape)


@jax.jit
def _each(function: Closure, *indices: jax.Array) -> jax.Array:
    return jax.vmap(jax.tree.map(replicated, function).__call__)(*indices)
