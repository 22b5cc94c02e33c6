"""Sends the calls that name a GPU's kernels to the interpreter in emulator/, on the CPU."""

import ctypes
from pathlib import Path

import jax

from jaxflash._core import jax_private
from jaxflash._native import calls, loader
from jaxflash._native.compiler import Compiler
from jaxflash._primitives import backends
from tests.support.cases import ON_GPU

H100_MULTIPROCESSORS = 132

SOURCES = Path(__file__).parents[2] / "csrc"

library = None
compiler = Compiler(SOURCES, gives_ptx=True)


def install(path):
    """Returns the emulated GPU's architecture."""
    global library
    library = ctypes.CDLL(path)
    library.end_dry_run.restype = ctypes.c_char_p
    library.set_compiler(ctypes.c_void_p(compiler.address))
    for target, handler in (
        (loader.FORWARD_TARGET, library.forward),
        (loader.BACKWARD_TARGET, library.backward),
        (loader.PAGED_TARGET, library.paged),
        (loader.TANGENT_TARGET, library.tangent),
    ):
        jax.ffi.register_ffi_target(f"{target}_emulated", jax.ffi.pycapsule(handler))
        jax_private.allow_export((f"{target}_emulated",))
    choose_kernel, call = backends.choose_kernel, calls._call

    def choose_for_the_gpu(kind, platform, arrays, options):
        is_emulated = options.implementation in ON_GPU
        return choose_kernel(kind, "cuda" if is_emulated else platform, arrays, options)

    def call_the_emulator(target, buffers, types, *others):
        is_for_the_gpu = "workspace" in types
        return call(f"{target}_emulated" if is_for_the_gpu else target, buffers, types, *others)

    backends.choose_kernel, calls._call = choose_for_the_gpu, call_the_emulator
    return library.architecture()


def launches(function, *arrays, is_ample=False):
    """The name and the blocks of each kernel that a call would launch. None of them runs.

    With `is_ample`, the call believes that its workspace has no end.
    """
    library.begin_dry_run(H100_MULTIPROCESSORS, is_ample)
    try:
        jax.block_until_ready(jax.jit(function)(*arrays))
    finally:
        lines = library.end_dry_run().decode().splitlines()
    return [(name, int(blocks)) for name, blocks in map(str.split, lines)]
