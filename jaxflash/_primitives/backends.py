"""Which kernels serve a call, or why none can."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxflash._core.checks import check_token_dtype
from jaxflash._core.operands import FP8, Kernel, Options, Shaped, is_empty, name_of
from jaxflash._mods import lowering
from jaxflash._native import calls, gpus, heads, loader
from jaxflash._xla import blockwise, blockwise_paged

BLOCKWISE: dict[str, Kernel] = {
    "forward": blockwise.forward,
    "backward": blockwise.backward,
    "tangent": blockwise.tangent,
    "paged": blockwise_paged.forward,
}
NATIVE_PLATFORMS = ("cpu", "cuda")

_PLATFORM_OF = {"cpu": "cpu", "sm80": "cuda", "sm90": "cuda"}


def describe_backend(dtype: DTypeLike = jnp.bfloat16, device: jax.Device | None = None) -> str:
    """Names the kernels that `implementation=None` picks.

    Args:
        dtype: The dtype of the query, key and value.
        device: Where the call runs; JAX's default device if None.

    Returns:
        For example `"sm90 (NVIDIA H100 80GB HBM3)"` or `"cpu (avx2)"`. The text is meant for
            people, and may change.

    Raises:
        RuntimeError: If this build has no kernels for the device, as the call itself would.
    """
    if isinstance(dtype, jax.Device):
        raise TypeError("dtype is a device. Write describe_backend(device=...)")
    dtype = np.dtype(dtype)
    check_token_dtype("dtype", dtype)
    if device is None:
        device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if not hasattr(device, "platform"):
        raise TypeError(f"device must be one of jax.devices(), or None, got {device!r}")
    if device.platform == "cpu":
        return f"cpu ({loader.cpu_instruction_set()})"
    if device not in gpus.local():
        return f"xla (plain JAX on {device.device_kind})"
    if problem := gpus.problem(device, None):
        raise RuntimeError(problem)
    if dtype.itemsize == 2 or dtype == FP8:
        kernels = "sm90" if gpus.architecture_of(device) == gpus.HOPPER else "sm80"
        return f"{kernels} ({device.device_kind})"
    return f"cuda, {dtype.name} at full precision ({device.device_kind})"


def check_mods(options: Options) -> None:
    """Refuses a function that kernels cannot run, on whichever device the call will be."""
    if options.implementation != "xla":
        for mod in options.mods:
            lowering.check(mod)


def choose_kernel(
    kind: str, platform: str | None, arrays: Mapping[str, Shaped], options: Options
) -> Kernel:
    """`platform` is None for those that have no native kernels."""
    implementation = options.implementation
    if implementation in _PLATFORM_OF and _PLATFORM_OF[implementation] != platform:
        needed = "a CPU" if implementation == "cpu" else "an NVIDIA GPU"
        raise ValueError(
            f'implementation="{implementation}" needs {needed}, but the computation runs on '
            f"{platform or 'another platform'}. Move the arrays there, or pass "
            "implementation=None to get the best kernel for the device."
        )
    if platform is None and options.batch_invariant:
        raise ValueError(
            "batch_invariant=True needs jaxflash's own kernels, which run on a CPU or an NVIDIA "
            "GPU, but the computation runs on another platform. Move the arrays, or leave it out."
        )
    if implementation == "xla" or platform is None or is_empty(arrays):
        return BLOCKWISE[kind]
    if kind == "tangent" and not calls.takes_tangents(platform, arrays, options):
        return BLOCKWISE[kind]
    if platform == "cuda":
        _check_head_sizes(arrays)
    return functools.partial(calls.run, kind, platform)


def _check_head_sizes(arrays: Mapping[str, Shaped]) -> None:
    names = ("query", name_of("value", arrays))
    for name, largest in zip(names, heads.LARGEST, strict=True):
        if (size := arrays[name].shape[-1]) > largest:
            subject = "value_size is" if name == "value_columns" else f"{name} has head size"
            raise ValueError(
                f"{subject} {size}, but the GPU kernels take 1 to {largest}. {gpus.WAY_OUT}."
            )
