"""Calls on a mesh with Auto axes, where the compiler finds the split and calls back."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.mlir import ir
from jax.sharding import Sharding

from jaxflash._core import isolated, jax_private
from jaxflash._core.operands import (
    Arrays,
    axis_of,
    is_paged,
    labels,
    layout_of,
    name_of,
    result_type,
    unsplit_axes,
)
from jaxflash._sharding import halo, shard
from jaxflash._sharding.halo import Halo
from jaxflash._sharding.shard import Call, Split


def run(call: Call, rows: np.ndarray, arrays: Arrays) -> Arrays:
    """`rows` has the devices of each instance of an enclosing `shard_map`, or one row of all."""
    check_sharing_between_hosts()
    arrays = arrays | shard.indices(arrays)
    names = tuple(arrays)

    @custom_partitioning
    def partitioned(*operands: jax.Array) -> tuple[jax.Array, ...]:
        results = call(dict(zip(names[:-2], operands, strict=False)))
        return tuple(results[name] for name in call.results)

    # Within a `shard_map`, no transfer between two devices can be named.
    has_halo = len(rows) == 1 and Halo.of(arrays, call.options) is not None
    partition = functools.partial(_partition, call, names, rows, has_halo)
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *types: partition(*types)[2],  # with Shardy turned off
        sharding_rule=functools.partial(_sharding_rule, names, call.results, has_halo),
        decode_shardings=False,
    )
    # The options live in the callback, which the persistent cache's key cannot see.
    options, about = call.options, f"{call.options} {names} {call.results}"
    if options.has_mods:
        about += f" {options.mods} {options.block_size} {options.block_heads}"
    with set_xla_metadata(jaxflash=about):
        return dict(zip(call.results, partitioned(*arrays.values()), strict=True))


def check_sharing_between_hosts() -> None:
    """JAX hands a program over under its cache key, which would hold our callback's address."""
    flag, settings = "jax_remove_custom_partitioning_ptr_from_cache_key", jax.config.values
    is_shared = settings["jax_share_binary_between_hosts"] and jax.process_count() > 1
    if is_shared and settings["jax_enable_compilation_cache"] and not settings[flag]:
        raise ValueError(
            "with jax_share_binary_between_hosts, jaxflash on Auto mesh axes would give each "
            "process another key for this program, and they would wait for it in vain. In every "
            f'process, set jax.config.update("{flag}", True).'
        )


def _sharding_rule(
    names: Sequence[str],
    result_names: Sequence[str],
    has_halo: bool,
    mesh: object,
    operands: Sequence[ir.RankedTensorType],
    results: Sequence[ir.RankedTensorType],
) -> tuple[str, dict[str, Any]]:
    """How shardings spread between the arrays, in Shardy's notation."""
    tokens = ("query", name_of("key", names))
    heads, key_heads = (operands[names.index(name)].shape[-2] for name in tokens)
    renamed = {"S": "T"} if has_halo else {}
    settings: dict[str, Any] = {}
    if key_heads == heads:
        renamed["N"] = "K"
    elif key_heads > 1 and not any(axis_of(name, "K") for name in result_names):
        # A gradient follows the key alone. Following the query too could give it half of a mesh
        # axis that the key lacks, to be gathered again after the sum.
        renamed["N"], settings["G"] = "(K G)", heads // key_heads

    def factors(name: str, array: ir.RankedTensorType) -> str:
        return " ".join(
            renamed.get(label, label) if label else f"{name}_{axis}"
            for axis, label in enumerate(labels(name, tuple(array.shape)))
        )

    sides = [map(factors, names, operands), map(factors, result_names, results)]
    rule = " -> ".join(", ".join(side) for side in sides)
    # Shardy wants these in the order in which they first appear.
    present = dict.fromkeys(rule.replace(",", " ").split())
    whole = unsplit_axes(names)
    settings["need_replication_factors"] = tuple(word for word in present if word in whole)
    return rule, settings


def _partition(
    call: Call,
    names: Sequence[str],
    rows: np.ndarray,
    has_halo: bool,
    mesh: object,
    operands: Sequence[ShapeDtypeStruct],
    results: Sequence[ShapeDtypeStruct],
) -> tuple[jax.sharding.AbstractMesh, isolated.Function, Sequence[Sharding], Sequence[Sharding]]:
    whole = dict(zip(names, operands, strict=True))
    outputs = dict(zip(call.results, results, strict=True))
    grid = _choose_grid(outputs | whole)
    if grid is not None and has_halo:
        grid.split["S"] = grid.split.get("T", ())
    # Inside a `shard_map`, shardings number the devices of one row, in an order that they do not
    # tell. The only sum that can be named there is the one over a whole row.
    within_row = grid is not None and grid.devices.size < rows.size
    if grid is not None and within_row:
        sums = [shard.sharers(grid.split, name, array.shape) for name, array in outputs.items()]
        if any(axes and len(grid.groups(axes)) > 1 for axes in sums):
            grid = grid.without(set().union(*sums))

    def sharding(name: str, array: ShapeDtypeStruct) -> Sharding:
        if grid is None:
            return whole["query"].sharding
        tiles = grid.arrange(shard.dividers(grid.split, name, array.shape))
        return jax_private.grid_sharding(tiles)

    def sum_over(parts: Arrays, axes: tuple[Hashable, ...]) -> Arrays:
        assert grid is not None
        groups = rows if within_row else grid.groups(axes)
        return jax.lax.psum(parts, "devices", axis_index_groups=groups.tolist())

    def send(array: jax.Array, hops: int) -> jax.Array:
        assert grid is not None
        lines = grid.groups(grid.split["S"]).tolist()
        return jax.lax.ppermute(array, "devices", [x for y in lines for x in halo.moves(y, hops)])

    def share(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        def compute(*given: jax.Array) -> list[jax.Array]:
            local = dict(zip(names, given, strict=True))
            found = shard.run_shard(call, whole, grid.split if grid else {}, sum_over, send, local)
            return [found[name] for name in call.results]

        types = [result_type(name, dict(zip(names, arrays, strict=True))) for name in call.results]
        return isolated.run(compute, types, arrays, any(mod.has_x64 for mod in call.options.mods))

    return (
        jax.sharding.AbstractMesh((rows.size,), ("devices",)),
        share,
        tuple(sharding(name, array) for name, array in outputs.items()),
        tuple(sharding(name, array) for name, array in whole.items()),
    )


class Grid:
    """Device numbers, on axes of which `split` uses some. Axis 0 is an enclosing `shard_map`'s."""

    def __init__(self, devices: np.ndarray, split: Split) -> None:
        self.devices, self.split = devices, split

    def arrange(self, dividers: Sequence[tuple[Any, ...]]) -> np.ndarray:
        """`[manual, *tiles, replicas]` for an array whose axes these grid axes divide."""
        used = [axis for axes in dividers for axis in axes]
        tiles = [math.prod(self.devices.shape[axis] for axis in axes) for axes in dividers]
        moved = np.moveaxis(self.devices, used, range(1, 1 + len(used)))
        return moved.reshape(len(moved), *tiles, -1)

    def groups(self, axes: tuple[Hashable, ...]) -> np.ndarray:
        """The sets of devices that differ only along these axes."""
        tiles = self.arrange([axes])
        return tiles.swapaxes(1, 2).reshape(-1, tiles.shape[1])

    def without(self, axes: set[Hashable]) -> "Grid":
        """The grid in which devices repeat the work along these axes."""
        split = {
            label: tuple(axis for axis in own if axis not in axes)
            for label, own in self.split.items()
        }
        return Grid(self.devices, split)


def _choose_grid(arrays: dict[str, ShapeDtypeStruct]) -> Grid | None:
    """Follows whichever array that lies like the query divides the work most."""
    grids = [
        _grid_like(array, arrays)
        for name, array in arrays.items()
        if layout_of(name).axes.startswith("TN") and array.sharding is not None
    ]

    def shares(grid: Grid) -> int:
        return math.prod(grid.devices.shape[axis] for axis in set().union(*grid.split.values()))

    return max(filter(None, grids), key=shares, default=None)


def _grid_like(array: ShapeDtypeStruct, arrays: dict[str, ShapeDtypeStruct]) -> Grid | None:
    rank, key = len(array.shape), arrays[name_of("key", arrays)]
    tiles = jax_private.device_grid(array.sharding, rank)
    if tiles is None:
        return None
    shape = [len(tiles)]
    split: Split = {}

    def add_axis(size: int) -> tuple[int, ...]:
        shape.append(size)
        return (len(shape) - 1,) if size > 1 else ()

    for axis, label in enumerate(labels("query", array.shape)[:-1]):
        count = tiles.shape[1 + axis]
        even = math.gcd(count, array.shape[axis])  # The compiler would pad uneven tiles with junk.
        if label == "N":
            key_count = _key_head_tiles(even, key)
            if is_paged(arrays) and key.shape[-2] > 1:
                even = key_count  # To pick some of a device's key heads would copy its cache.
            split["K"] = add_axis(key_count)
            split["N"] = split["K"] + add_axis(even // key_count)
        elif label in unsplit_axes(arrays):
            even = 1
        elif label:
            split[label] = add_axis(even)
        add_axis(count // even)
    return Grid(tiles.reshape(*shape, -1), split)


def _key_head_tiles(head_tiles: int, key: ShapeDtypeStruct) -> int:
    key_heads = key.shape[-2]
    if key_heads % head_tiles == 0:
        return head_tiles
    # Devices will share key heads. Leaving the keys as they lie makes one sum the only collective.
    tiles = jax_private.device_grid(key.sharding, len(key.shape))
    return math.gcd(head_tiles, key_heads, 1 if tiles is None else tiles.shape[-3])
