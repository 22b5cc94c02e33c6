"""scikit-build-core's back end, plus the build requirements that depend on the chosen GPUs."""

import os
import shutil
import sys
from typing import Any

import architectures
import toolkit

_COMPILER = ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")


def cuda_requirements() -> list[str]:
    try:
        chosen = architectures.choose(os.environ.get("JAXFLASH_CUDA_ARCHS", ""))
    except ValueError as error:
        sys.exit(str(error))
    if not chosen or _has_compiler():
        return []
    return [f"nvidia-{name}{toolkit.to_fetch()}" for name in _COMPILER]


def _has_compiler() -> bool:
    """Looks where cuda.cmake does."""
    places = ("nvcc", "/usr/local/cuda/bin/nvcc")
    return bool(os.environ.get("CUDACXX")) or any(map(shutil.which, places))


def __getattr__(name: str) -> Any:
    from scikit_build_core import build

    hook = getattr(build, name)
    if name in ("get_requires_for_build_wheel", "get_requires_for_build_editable"):
        return lambda config_settings=None: hook(config_settings) + cuda_requirements()
    return hook
