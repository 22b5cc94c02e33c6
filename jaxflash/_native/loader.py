"""Loads the compiled modules and registers their handlers with XLA."""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import re
import shlex
import sys
import warnings
from pathlib import Path
from types import ModuleType

import jax
import jaxlib.version

from jaxflash._native.compiler import Compiler
from jaxflash._native.pip import PIP

FORWARD_TARGET = "jaxflash_forward_v1"
BACKWARD_TARGET = "jaxflash_backward_v1"
PAGED_TARGET = "jaxflash_paged_v1"
TANGENT_TARGET = "jaxflash_tangent_v1"
WRITE_ROWS_TARGET = "jaxflash_write_rows_v1"
TARGETS = (FORWARD_TARGET, BACKWARD_TARGET, PAGED_TARGET, TANGENT_TARGET, WRITE_ROWS_TARGET)

_OLDEST_JAX = "0.10.2"
_INSTRUCTION_SET_VARIABLE = "JAXFLASH_CPU_INSTRUCTION_SET"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def installed_cuda_extra() -> str | None:
    """The extra of JAX whose CUDA plugin is installed, if any is."""
    extras = ("cuda13", "cuda12")
    return next((name for name in extras if importlib.util.find_spec(f"jax_{name}_plugin")), None)


def _require(package: str, found: str, oldest: str) -> None:
    if _release(found) < _release(oldest):
        extra = installed_cuda_extra()  # The plugin must keep to JAX's version.
        requirement = f"jax[{extra}]" if extra else "jax"
        raise ImportError(
            f"this build of jaxflash needs {package} {oldest} or later, but {found} is installed. "
            f"Run: {PIP} install --upgrade '{requirement}>={oldest}'"
        )


def _install_command() -> str:
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / "CMakeLists.txt").is_file():
        return f"{PIP} install -e {shlex.quote(str(checkout))}"
    return f"{PIP} install .  # in the jaxflash source folder"


def _import_compiled(name: str) -> ModuleType | None:
    """Imports `jaxflash.<name>`, or returns None if it was never built."""
    qualified = f"jaxflash.{name}"
    if importlib.util.find_spec(qualified) is not None:
        return importlib.import_module(qualified)
    # In a checkout, the source folder shadows the installed package that holds the module.
    folders = [os.path.join(entry, "jaxflash") for entry in sys.path]
    spec = importlib.machinery.PathFinder.find_spec(qualified, folders)
    if spec is None or spec.loader is None:
        return None
    module = sys.modules[qualified] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _cpu() -> ModuleType:
    try:
        module = _import_compiled("_cpu")
    except ImportError as error:
        raise ImportError(
            f"jaxflash's CPU kernels failed to load: {error}. Run: {_install_command()}"
        ) from error
    if module is None:
        raise ImportError(f"jaxflash's kernels have not been built. Run: {_install_command()}")
    requested = os.environ.get(_INSTRUCTION_SET_VARIABLE, "").strip()
    if requested and not module.select_instruction_set(requested.lower()):
        raise ValueError(
            f"{_INSTRUCTION_SET_VARIABLE} is {requested!r}, but this processor's choices are "
            f"{', '.join(module.instruction_sets())}. Unset it to get the fastest."
        )
    return module


@functools.cache
def _cuda() -> ModuleType | None:
    try:
        return _import_compiled("_cuda")
    except ImportError as error:
        warnings.warn(f"jaxflash's CUDA kernels failed to load: {error}", stacklevel=2)
        return None


@functools.cache
def _compiler(module: ModuleType) -> Compiler:
    """The cache keeps it alive, for as long as the module may call it."""
    return Compiler(Path(str(module.__file__)).with_name("include"))


@functools.cache
def register() -> None:
    """Makes the targets known to XLA. Idempotent, and starts no back end."""
    for platform, module in (("cpu", _cpu()), ("CUDA", _cuda())):
        if module is None:
            continue
        # A handler built on newer headers would break the whole back end as it registers.
        _require("jaxlib", jaxlib.version.__version__, module.jaxlib_version)
        jax.ffi.register_ffi_target(FORWARD_TARGET, module.forward, platform=platform)
        jax.ffi.register_ffi_target(BACKWARD_TARGET, module.backward, platform=platform)
        jax.ffi.register_ffi_target(PAGED_TARGET, module.paged, platform=platform)
        if platform == "CUDA":
            jax.ffi.register_ffi_target(TANGENT_TARGET, module.tangent, platform=platform)
            module.set_compiler(_compiler(module).address)
    jax.ffi.register_ffi_target(WRITE_ROWS_TARGET, _cpu().write_rows, platform="cpu")


def built_with() -> tuple[str, str | None]:
    """The versions of jaxlib and of CUDA, if any. Raises if a module is missing or cannot load."""
    jaxlib_version = _cpu().jaxlib_version
    try:
        cuda = _import_compiled("_cuda")
        return jaxlib_version, None if cuda is None else cuda.cuda_version
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"jaxflash's CUDA kernels failed to load: {error}. Run: {_install_command()}"
        ) from error


def cuda_architectures() -> tuple[int, ...]:
    """The compute capabilities that this build was compiled for: 90 stands for 9.0."""
    module = _cuda()
    return () if module is None else tuple(int(word) for word in module.architectures.split())


def cpu_instruction_set() -> str:
    """What the CPU kernels run on: "avx512", "avx2" or "portable"."""
    return str(_cpu().instruction_set())


def rebuild_hint(architecture: int | None) -> str:
    """The shell command that adds an architecture, or this machine's GPUs, to the build."""
    wanted = [*map(str, cuda_architectures()), str(architecture or "native")]
    return f"JAXFLASH_CUDA_ARCHS={','.join(dict.fromkeys(wanted))} {_install_command()}"


_require("jax", jax.__version__, _OLDEST_JAX)
