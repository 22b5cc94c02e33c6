"""Reads JAXFLASH_CUDA_ARCHS, for CMake, for the build back end and for the set-up script.

Run as a program, it prints the architectures that its argument chooses, such as "80 90".
"""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

# By its path, since importing the package would import JAX.
driver = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "../jaxflash/_driver.py")))

SUPPORTED = (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
ALL = (80, 86, 89, 90, 100, 120)

_SPELLING = re.compile(r"(?:sm_?|compute_)?([0-9]{1,2})\.?([0-9])[af]?(?:\+ptx|-real)?")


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
    found = driver.find()
    return [gpu.architecture for gpu in found.gpus] if found else []


def extra() -> str:
    """The extra with the JAX that uses this machine's GPUs, if the kernels can run on any."""
    return driver.cuda_extra(driver.find()) if choose("") else ""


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
