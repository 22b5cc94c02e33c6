"""Compiles the GPU kernels that are not built ahead of time, when the CUDA module asks for one."""

import ctypes
import functools
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxflash._native import cuda_driver, hazards, kernel_cache, nvrtc

_HOPPER = 90
_FLAGS = ("--std=c++20", "--device-as-default-execution-space", "--disable-warnings")
_WITHOUT_OVERLAP = "-DJAXFLASH_SERIAL_PRODUCTS"  # see `wgmma_commit`


class _Compiled(ctypes.Structure):
    """As in csrc/cuda/launch/compiled_kernels.h."""

    _fields_ = [(name, ctypes.c_char_p) for name in ("error", "image", "symbol")]


_Callback = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(_Compiled)
)


def installed_nvrtc() -> nvrtc.Nvrtc:
    """The newest whose kernels the driver can load."""
    driver = cuda_driver.find()
    return nvrtc.find(min(driver.cuda[0], 13) if driver else 13)


class Compiler:
    """`folder` holds the device code's headers."""

    def __init__(
        self,
        folder: Path,
        find: Callable[[], nvrtc.Nvrtc] = installed_nvrtc,
        gives_ptx: bool = False,
    ) -> None:
        self._folder, self._find, self._gives_ptx = folder, find, gives_ptx
        self._lock = threading.Lock()  # so that the threads of several GPUs compile a kernel once
        self._given: dict[bytes, bytes] = {}  # Native code keeps pointers into these.
        self._callback = _Callback(self._answer)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value

    @functools.cached_property
    def _headers(self) -> dict[str, str]:
        paths = [*self._folder.glob("core/*.h"), *self._folder.glob("cuda/kernels/**/*.*h")]
        if not paths:
            raise nvrtc.CompilerError(
                f"{self._folder} lacks the kernels' headers. Install jaxflash again."
            )
        own = {
            path.relative_to(self._folder).as_posix(): path.read_text("utf-8")
            for path in sorted(paths)
        }
        # The prelude has what they take from these.
        others = re.findall(r"^#include <(.+)>", "\n".join(own.values()), re.MULTILINE)
        return own | dict.fromkeys(others, "")

    def kernel(self, source: str, expression: str, architecture: int) -> tuple[str, bytes]:
        """The symbol and the code of the kernel that `expression` names."""
        library = self._find()
        library.check(architecture)
        kind = "compute" if self._gives_ptx else "sm"
        flags = (*_FLAGS, f"-arch={kind}_{'90a' if architecture == _HOPPER else architecture}")

        def make() -> bytes:
            for more in ((), (_WITHOUT_OVERLAP,)):
                symbol, image = library.compile(source, expression, self._headers, (*flags, *more))
                if architecture != _HOPPER or self._gives_ptx or not hazards.any_in(image):
                    return symbol.encode() + b" " + image
            raise nvrtc.CompilerError(
                f"{library.name} miscompiles this call's kernel. "
                'Upgrade it, or pass implementation="sm80".'
            )

        key = "\0".join([library.identity, *flags, source, expression, *self._headers.values()])
        with self._lock:
            symbol, image = kernel_cache.fetch(key, make).split(b" ", 1)
        return symbol.decode(), image

    def _answer(self, source: bytes, expression: bytes, architecture: int, result: Any) -> None:
        try:
            symbol, image = self.kernel(source.decode(), expression.decode(), architecture)
            fields = {"symbol": symbol.encode(), "image": image}
        except BaseException as error:  # None can pass through native code.
            fields = {"error": (str(error) or type(error).__name__).encode(errors="replace")}
        for name, value in fields.items():
            setattr(result.contents, name, self._given.setdefault(value, value))
