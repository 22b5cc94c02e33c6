"""From a primitive to a compiled call: pick the kernel, and the route over the devices."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxflash import _auto_mesh, _backends, _explicit_mesh, _jax_private
from jaxflash._operands import Arrays, Options, is_empty
from jaxflash._shard import Call
from jaxflash._varying import vary, varying_axes

_WAY_OUT = "Call jaxflash inside jax.shard_map, or use a mesh with Explicit axes"


def register(primitive: Primitive, kind: str) -> None:
    for platform in (None, *_backends.NATIVE_PLATFORMS):
        rule = functools.partial(_lower, kind, platform)
        mlir.register_lowering(primitive, rule, platform=platform)
    _jax_private.require_devices(primitive)


def run(call: Call, arrays: Arrays, partition_auto_axes: bool = False) -> list[jax.Array]:
    """Without `partition_auto_axes`, the compiler treats a kernel as it would any JAX code."""
    inner = _auto_mesh.run if partition_auto_axes else Call.__call__
    results = vary(_explicit_mesh.run(call, arrays, inner), varying_axes(arrays))
    return [results[name] for name in call.results]


def _lower(
    kind: str,
    platform: str | None,
    context: Any,
    *values: Any,
    names: tuple[str, ...],
    results: tuple[str, ...],
    options: Options,
) -> Any:
    types = dict(zip(names, context.avals_in, strict=True))
    kernel = _backends.choose_kernel(kind, platform, types, options)
    is_native = kernel is not _backends.BLOCKWISE[kind]
    is_exporting = _jax_private.is_exporting(context)
    devices = _jax_private.lowering_devices(context)
    if is_native and platform == "cuda" and not is_exporting:
        for device in _distinct_gpus(devices):
            _backends.check_gpu(device, types["query"].dtype)

    mesh = _explicit_mesh.mesh_of(types)
    partition = len(devices) > 1 and (mesh.empty or bool(mesh.auto_axes)) and not is_empty(types)
    if partition and (is_exporting or not _jax_private.CAN_PARTITION):
        partition = False
        if is_native:
            where = "in an exported program" if is_exporting else f"with JAX {jax.__version__}"
            warnings.warn(
                f"jaxflash cannot split attention over Auto mesh axes {where}, so every device "
                f"will gather the inputs and do all the work. {_WAY_OUT}.",
                stacklevel=2,
            )

    def function(*arrays: jax.Array) -> list[jax.Array]:
        return run(Call(kernel, results, options), dict(zip(names, arrays, strict=True)), partition)

    return mlir.lower_fun(function, multiple_results=True)(context, *values)


def _distinct_gpus(devices: Sequence[Any]) -> list[Any]:
    """One of each kind. Lowering for CUDA from a machine with no GPU has none."""
    gpus = set(_backends.cuda_devices())
    return list({device.device_kind: device for device in devices if device in gpus}.values())
