"""Everything that jaxflash takes from JAX's private parts.

Should a later JAX drop one of these names, calls on Auto mesh axes warn and run unpartitioned, and
`jax.export` asks for its check of custom calls to be disabled. Nothing fails at import.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

try:
    from jax._src.dispatch import prim_requires_devices_during_lowering
    from jax._src.sharding_impls import GSPMDSharding
    from jaxlib.xla_client import HloSharding, OpSharding

    CAN_PARTITION = hasattr(HloSharding, "subgroup_with_device_ordering") and all(
        hasattr(GSPMDSharding, name) for name in ("_device_assignment", "_to_xla_hlo_sharding")
    )
except ImportError:
    CAN_PARTITION = False


def require_devices(primitive: Any) -> None:
    """`custom_partitioning` needs the devices, and JAX cannot see it inside a lowering rule."""
    if CAN_PARTITION:
        prim_requires_devices_during_lowering.add(primitive)


def allow_export(targets: Iterable[str]) -> None:
    """Tells `jax.export` that these custom calls stay compatible."""
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE

        _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.update(targets)


def is_exporting(context: Any) -> bool:
    parameters = getattr(context.module_context, "lowering_parameters", None)
    return getattr(parameters, "for_export", False)


def lowering_devices(context: Any) -> Sequence[Any]:
    """The devices that a lowering is for, where JAX knows them."""
    axes = context.module_context.axis_context
    if hasattr(axes, "mesh"):
        with contextlib.suppress(AttributeError, ValueError):
            return list(axes.mesh.devices.flat)
    return getattr(axes, "device_assignment", None) or ()


def devices_of(sharding: Any) -> Sequence[Any]:
    return sharding._device_assignment


def device_grid(sharding: Any, rank: int) -> np.ndarray | None:
    """Device numbers as `[manual, *tiles along each axis, replicas]`, or None with no tiles."""
    tiling = sharding._to_xla_hlo_sharding(rank)
    if not tiling.is_tiled() or tiling.is_replicated():
        return None
    grid = np.array(tiling.tile_assignment_devices()).reshape(tiling.tile_assignment_dimensions())
    groups = list(tiling.subgroup_types())
    if OpSharding.Type.MANUAL in groups:
        grid = np.moveaxis(grid, rank + groups.index(OpSharding.Type.MANUAL), 0)
    else:
        grid = grid[None]
    return grid.reshape(*grid.shape[: 1 + rank], -1)


def grid_sharding(devices: Sequence[Any], grid: np.ndarray) -> Any:
    """The inverse of `device_grid`. Unlike a `PartitionSpec`, it can use half of a mesh axis."""
    groups = [OpSharding.Type.MANUAL, OpSharding.Type.REPLICATED]
    order = np.ascontiguousarray(np.moveaxis(grid, 0, -2))
    return GSPMDSharding(devices, HloSharding.subgroup_with_device_ordering(order, groups))
