"""An implementation of attention that is timed: jaxflash in some form, or a peer."""

import functools
import importlib.util
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from benchmarks.core.cases import BaseCase

OURS = "jaxflash"
PLAIN = "plain"  # jaxflash without the case's options
FP8_CACHE = "FP8 cache"  # jaxflash on the same cache, quantised
CONTIGUOUS = "contiguous"  # jaxflash on the same tokens, in order
OWN = (OURS, PLAIN, FP8_CACHE, CONTIGUOUS)
MODES = ("forward", "training")

Tensor = Any  # JAX's or PyTorch's, which need not be installed
Tensors = dict[str, Tensor]
CaseT = TypeVar("CaseT", bound=BaseCase)


@dataclass(frozen=True)
class Contender(Generic[CaseT]):
    name: str
    attend: Callable[[CaseT, Tensors, Tensor, Tensor, Tensor], Tensor]  # of query, key and value
    takes: Callable[[CaseT, str], bool]  # a case, on a platform
    package: str = "jax"
    is_torch: bool = False
    modes: tuple[str, ...] = MODES
    probe: str = ""  # Python code that fails where the package is there but cannot be used

    def installed(self) -> bool:
        is_found = importlib.util.find_spec(self.package) is not None
        return is_found and (not self.probe or _succeeds(self.name, self.probe))


@functools.cache
def _succeeds(name: str, code: str) -> bool:
    """In a process of its own, since a library built for another system may abort as it loads."""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"
        print(f"{name} does not load: {cause}", flush=True)
    return process.returncode == 0
