"""Reads JAXFLASH_CUDA_ARCHS, for CMake, for the build back end and for the set-up script.

Run as a program, it prints the architectures that its argument chooses, such as "80 90".
"""

import ctypes
import re
import sys

SUPPORTED = (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
ALL = (80, 86, 89, 90, 100, 120)

_SPELLING = re.compile(r"(?:sm_?|compute_)?([0-9]{1,2})\.?([0-9])[af]?(?:\+ptx|-real)?")
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def choose(setting: str) -> list[int]:
    """The compute capabilities to compile for, in order: 90 stands for 9.0."""
    words = [word for word in re.split(r"""[\s,;"']+""", setting.lower()) if word]
    if words == ["none"]:
        return []
    if not words:
        return sorted(set(installed_gpus()) & set(SUPPORTED))
    return sorted({architecture for word in words for architecture in _meaning(word)})


def installed_gpus() -> list[int]:
    """The compute capability of each GPU that the driver shows."""
    if (driver := _driver()) is None:
        return []
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    driver.cuDeviceGetCount(ctypes.byref(count))
    found = []
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        found.append(10 * major.value + minor.value)
    return found


def jax_requirement() -> str:
    """The JAX that uses this machine's GPUs, if the kernels can run on any of them."""
    if (driver := _driver()) is None or not choose(""):
        return "jax"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return "jax[cuda13]" if version.value >= 13000 else "jax[cuda12]"


def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _meaning(word: str) -> list[int]:
    choices = ", ".join(map(str, SUPPORTED))
    if word == "all":
        return list(ALL)
    if word == "none":
        raise ValueError("JAXFLASH_CUDA_ARCHS has 'none' among other entries. Give it alone.")
    if word == "native":
        if usable := choose(""):
            return usable
        found = ", ".join(f"sm_{gpu}" for gpu in installed_gpus()) or "no GPU"
        raise ValueError(
            f"JAXFLASH_CUDA_ARCHS has 'native', but this machine shows {found}. "
            f"Name some of {choices}, or use 'none' for the CPU alone."
        )
    match = _SPELLING.fullmatch(word)
    if match and (architecture := int(match[1] + match[2])) in SUPPORTED:
        return [architecture]
    raise ValueError(
        f"JAXFLASH_CUDA_ARCHS has {word!r}, which is not a supported architecture. "
        f"It takes 'native', 'all', 'none', or a list of some of {choices}."
    )


if __name__ == "__main__":
    try:
        print(*choose(" ".join(sys.argv[1:])))
    except ValueError as error:
        sys.exit(str(error))
