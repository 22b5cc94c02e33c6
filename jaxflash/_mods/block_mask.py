"""`BlockMask` and `create_block_mask`."""

import dataclasses
from typing import Any, TypeGuard, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxflash._core import checks
from jaxflash._core.keywords import MaskMod
from jaxflash._core.operands import LARGEST_AXIS, Shape
from jaxflash._mods import picture
from jaxflash._mods.tracing import Closure, trace_mask

_SMALLEST_BLOCK = 16


def _static() -> Any:
    return dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """A pattern of visible keys, for the `block_mask` of `dot_product_attention`.

    `create_block_mask` makes one from a function, and `from_blocks` and `from_indices` from a
    choice of blocks. It is a pytree, so it can be made once, under `jax.jit` or not, and passed to
    every layer. Printing it gives its density, and a picture of its first batch entry and head.
    """

    # From a function, with its (B, N, T, S) and an offset that is static or traced.
    mask_mod: Closure | None = None
    shape: tuple[int | None, int | None, int, int] | None = _static()
    query_offset: int | None = _static()
    query_offsets: jax.Array | None = None
    # From blocks, in one of two forms.
    blocks: jax.Array | None = None
    indices: jax.Array | None = None
    block_size: tuple[int, int] | None = _static()

    @classmethod
    def from_blocks(cls, blocks: ArrayLike, *, block_size: int | tuple[int, int]) -> "BlockMask":
        """A mask in which each block is wholly visible or wholly hidden.

        Args:
            blocks: Booleans `[1 or B, 1 or N or K, query blocks, key blocks]`, which may be traced.
                Query `i` and key `j` lie in block `(i // block_size[0], j // block_size[1])`,
                whatever the `query_offset`. The last blocks may be partly beyond the tokens.
            block_size: Static. A multiple of 16, or a pair of them for queries and keys.
        """
        array = _grid("blocks", checks.as_array("blocks", blocks), "key blocks")
        if array.dtype != bool:
            raise TypeError(
                f"blocks must have a boolean dtype, got {array.dtype}. For the numbers of each "
                "row's key blocks, use BlockMask.from_indices."
            )
        return cls(blocks=array, block_size=_block_size(block_size))

    @classmethod
    def from_indices(cls, indices: ArrayLike, *, block_size: int | tuple[int, int]) -> "BlockMask":
        """A mask from the key blocks that each block of queries sees.

        Args:
            indices: Integers `[1 or B, 1 or N or K, query blocks, k]`, in any order, which may be
                traced. Negative or too large ones are skipped, and repeats count once.
            block_size: As in `from_blocks`.
        """
        array = _grid("indices", checks.integer_array("indices", indices), "k")
        return cls(indices=array, block_size=_block_size(block_size))

    @property
    def density(self) -> float:
        """The share of pairs that are visible, or of blocks for a mask of those.

        For a function, it is estimated from a sample if there are more than 2**20 pairs. For
        indices, the keys are taken to end with the last block that is named.

        Raises:
            ValueError: If the mask is traced, or is a stack of masks such as `jax.vmap` returns.
        """
        if not self._is_concrete():
            raise ValueError(
                "density needs the values of a single BlockMask, which this one does not hold. "
                "Read it outside jax.jit, and of one mask from a stack."
            )
        if self.mask_mod is not None:
            return picture.density(self.mask_mod, self._sizes(), self._offsets())
        if self.indices is not None:
            return picture.density_of_indices(self._host_indices())
        return picture.mean(jax.device_get(self.blocks))

    def __repr__(self) -> str:
        given = self.indices if self.blocks is None else self.blocks
        about = f"shape={self.shape}"
        if self.mask_mod is None:
            about = f"block_size={self.block_size}, shape={getattr(given, 'shape', None)}"
        if not self._is_concrete():
            return f"BlockMask({about})"
        if self.mask_mod is not None:
            grid = picture.sample(self.mask_mod, self._sizes(), self._offsets())
        elif self.indices is not None:
            grid = picture.of_indices(self._host_indices())
        else:
            grid = picture.of_blocks(jax.device_get(self.blocks))
        return "\n".join([f"BlockMask({about}, density={self.density:.1%})", *picture.draw(grid)])

    def _is_concrete(self) -> bool:
        """Transformations put anything in a pytree's leaves, and add axes to them."""
        if self.mask_mod is None:
            given = self.indices if self.blocks is None else self.blocks
            return _is_known(given) and given.ndim == 4
        own = zip(self.mask_mod.captured, self.mask_mod.mod.operands.values(), strict=True)
        offsets = self.query_offsets
        return (
            all(_is_known(array) and array.shape == traced.shape for array, traced in own)
            and (self.query_offset is not None or (_is_known(offsets) and offsets.ndim < 2))
            and all(isinstance(size, int) for size in self._sizes())
        )

    def _sizes(self) -> Shape:
        assert self.shape is not None
        return tuple(1 if size is None else size for size in self.shape)

    def _offsets(self) -> np.ndarray:
        offsets = self.query_offset if self.query_offsets is None else self.query_offsets
        return np.asarray(jax.device_get(offsets)).astype(np.int32).reshape(-1)

    def _host_indices(self) -> np.ndarray:
        """With -1 for repeats, and for blocks that no call can have."""
        assert self.block_size is not None
        indices = np.sort(checks.to_int32(np.asarray(jax.device_get(self.indices))))
        is_new = np.diff(indices.clip(min=-1), prepend=-1) > 0
        return np.where(is_new & (indices <= LARGEST_AXIS // self.block_size[1]), indices, -1)


def create_block_mask(
    mask_mod: MaskMod, B: int | None, N: int | None, T: int, S: int, *, query_offset: ArrayLike = 0
) -> BlockMask:
    """A `BlockMask` that holds a function, and the arrays that the function closes over.

    It gives the results of passing `mask_mod` itself, and evaluates no pair until it is printed.

    Args:
        mask_mod: As in `dot_product_attention`.
        B: The batch size, or None for any.
        N: The number of query heads, or None for any.
        T: The number of queries.
        S: The number of keys.
        query_offset: As in `dot_product_attention`. A call that has none takes this one. A
            call's own replaces it, but an int that differs from a nonzero one here is refused.
    """
    batch = None if B is None else _size("B", B)
    heads = None if N is None else _size("N", N)
    mask = BlockMask(trace_mask(mask_mod), (batch, heads, _size("T", T), _size("S", S)))
    if isinstance(query_offset, int | np.integer) and not isinstance(query_offset, bool):
        return dataclasses.replace(mask, query_offset=int(query_offset))
    offsets = checks.integer_array("query_offset", query_offset)
    checks.refuse_wide_offsets(query_offset)
    any_batch = offsets.shape[:1] if batch is None else (batch,)
    checks.check_shape("query_offset", offsets, {"[]": (), "[B]": any_batch})
    return dataclasses.replace(mask, query_offsets=offsets)


def _is_known(leaf: object) -> TypeGuard[jax.Array]:
    is_array = isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
    return is_array and getattr(leaf, "is_fully_addressable", True)


def _size(name: str, value: Any) -> int:
    if jax.export.is_symbolic_dim(value):
        return cast(int, value)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    if not 0 <= value <= LARGEST_AXIS:
        raise ValueError(f"{name} must lie between 0 and {LARGEST_AXIS}, got {value}")
    return int(value)


def _block_size(value: object) -> tuple[int, int]:
    sides = value if isinstance(value, tuple | list) else (value, value)
    sizes = [_size("block_size", side) for side in sides]
    if len(sizes) != 2 or any(size == 0 or size % _SMALLEST_BLOCK for size in sizes):
        raise ValueError(
            f"block_size must be a positive multiple of {_SMALLEST_BLOCK}, or a pair of them for "
            f"queries and keys, got {value!r}"
        )
    return sizes[0], sizes[1]


def _grid(name: str, array: jax.Array, last: str) -> jax.Array:
    if array.ndim != 4:
        raise ValueError(
            f"{name} must have shape [1 or B, 1 or N or K, query blocks, {last}], got {array.shape}"
            + (f". For one pattern, pass {name}[None, None]." if array.ndim == 2 else "")
        )
    return array
