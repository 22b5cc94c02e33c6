"""NVRTC, the compiler that JAX's CUDA extras bring."""

import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxflash._native.pip import PIP

OLDEST = (12, 1)

_WHEELS = ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12")  # in the package `nvidia`
_SYSTEM = ("libnvrtc.so.13", "libnvrtc.so.12")
_WAY_OUT = 'Or, without batch_invariant, pass implementation="xla".'


class CompilerError(RuntimeError):
    pass


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _install_command(major: int) -> str:
    package = "nvidia-cuda-nvrtc-cu12" if major == 12 else f"'nvidia-cuda-nvrtc=={major}.*'"
    return f"{PIP} install --upgrade {package}"


class Nvrtc:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value
        self.name = f"NVRTC {major.value}.{minor.value}"
        # It looks for this one by name alone, which misses a wheel's folder.
        builtins = Path(path).with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")
        self._builtins = ctypes.CDLL(str(builtins)) if builtins.is_file() else None
        # Releases that share a version differ in size.
        self.identity = f"{self.name} {Path(path).stat().st_size if Path(path).is_file() else 0}"

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise CompilerError(self._library.nvrtcGetErrorString(code).decode())

    def _read(self, program: ctypes.c_void_p, part: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{part}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{part}", program, buffer)
        return buffer.raw

    def check(self, architecture: int) -> None:
        """Raises unless it can compile our kernels for a GPU."""
        count = ctypes.c_int()
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        known = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", known)
        if self.version < OLDEST or architecture not in known:
            raise CompilerError(
                f"{self.name} is too old to compile kernels for compute capability "
                f"{architecture / 10}. Run: {_install_command(self.version[0])}\n{_WAY_OUT}"
            )

    def compile(
        self, source: str, expression: str, headers: Mapping[str, str], flags: Sequence[str]
    ) -> tuple[str, bytes]:
        """A kernel's symbol and its machine code, or its PTX if the flags name no real GPU."""
        program, symbol = ctypes.c_void_p(), ctypes.c_char_p()
        files = len(headers), _strings(list(headers.values())), _strings(list(headers))
        self._call("CreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", *files)
        try:
            self._call("AddNameExpression", program, expression.encode())
            self._call("CompileProgram", program, len(flags), _strings(flags))
            self._call("GetLoweredName", program, expression.encode(), ctypes.byref(symbol))
            return (symbol.value or b"").decode(), self._read(program, "CUBIN") or self._read(
                program, "PTX"
            )
        except CompilerError as error:
            log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompilerError(
                f"{self.name} failed on this call's kernel, with {error}:\n"
                f"{log[:4000]}\n"
                'Please report this, and pass implementation="xla" meanwhile.'
            ) from None
        finally:
            self._call("DestroyProgram", ctypes.byref(program))


def _candidates(major: int) -> list[str]:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or []
    wheels = [
        str(path)
        for name in _WHEELS
        for folder in folders
        if (path := Path(folder, name)).is_file()
    ]
    # A driver may not load what a later CUDA has compiled.
    return [path for path in (*wheels, *_SYSTEM) if int(path.rsplit(".", 1)[1]) <= major]


@functools.cache
def find(major: int) -> Nvrtc:
    """The one that pip installed, or else the system's, up to this major version of CUDA."""
    for path in _candidates(major):
        with contextlib.suppress(OSError):
            return Nvrtc(path)
    raise CompilerError(
        "mask_mod, score_mod, block_mask, batch_invariant, return_max_logits, and jvp with score "
        "options or heads above 128, need NVRTC on a GPU, and there is none. JAX's CUDA extras "
        f"bring it, and so does: {_install_command(major)}\n{_WAY_OUT}"
    )
