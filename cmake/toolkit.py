"""Refuses an nvcc that cannot build the kernels, or whose kernels this machine could not run.

Its arguments are the path of nvcc, then the value of JAXFLASH_CUDA_ARCHS.
"""

import re
import subprocess
import sys

import architectures

_OLDEST = (12, 8)
_FIRST_TO_KNOW = {103: (12, 9), 121: (12, 9), 110: (13, 0)}
_WAY_OUT = "JAXFLASH_CUDA_ARCHS=none builds for the CPU alone."


def check(nvcc: str, setting: str) -> None:
    found = _version(nvcc)
    needs = [("jaxflash", _OLDEST)] + [
        (f"sm_{architecture}", _FIRST_TO_KNOW[architecture])
        for architecture in architectures.choose(setting)
        if architecture in _FIRST_TO_KNOW
    ]
    what, oldest = max(needs, key=lambda need: need[1])
    if found < oldest:
        raise ValueError(
            f"{what} needs CUDA {_dotted(oldest)} or later, but {nvcc} is CUDA {_dotted(found)}. "
            "Set CUDACXX to a newer nvcc, such as the one from: "
            f"conda create -n nvcc -c conda-forge cuda-nvcc={_dotted(oldest)}\n{_WAY_OUT}"
        )
    # A build that names its architectures may be meant for another machine.
    if not setting.strip() or "native" in setting.lower():
        driver = architectures.driver.find()
        if driver and (problem := architectures.driver.too_old(driver, _dotted(found))):
            raise ValueError(f"{problem}\n{_WAY_OUT}")


def _version(nvcc: str) -> tuple[int, int]:
    try:
        result = subprocess.run([nvcc, "--version"], capture_output=True, text=True)
    except OSError as error:
        raise ValueError(f"Cannot run {nvcc}: {error.strerror}. Set CUDACXX to nvcc.") from None
    if match := re.search(r"release (\d+)\.(\d+)", result.stdout):
        return int(match[1]), int(match[2])
    raise ValueError(f"{nvcc} --version names no CUDA release. Set CUDACXX to NVIDIA's nvcc.")


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


if __name__ == "__main__":
    try:
        check(sys.argv[1], " ".join(sys.argv[2:]))
    except ValueError as error:
        sys.exit(str(error))
