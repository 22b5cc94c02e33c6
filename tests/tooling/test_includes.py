"""The native code's layers, which .importlinter's are to Python's."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "csrc"
KERNELS = ("core", "cuda/kernels/common")
TILES = (*KERNELS, "cuda/kernels/tile")

# What each folder may include, beside its own files.
LAYERS = {
    "core": (),
    "host": ("core",),
    "cpu": ("core",),
    "cuda/kernels/common": ("core",),
    "cuda/kernels/simt": KERNELS,
    "cuda/kernels/tile": KERNELS,
    "cuda/kernels/prepass": TILES,
    "cuda/kernels/postpass": TILES,
    "cuda/kernels/sm80": TILES,
    "cuda/kernels/sm90": TILES,
    "cuda/kernels/decode": (*TILES, "cuda/kernels/sm80", "cuda/kernels/sm90"),
    "cuda/launch": ("core", "host", "cuda/kernels"),
    "ffi": ("core", "host", "cpu", "cuda/launch", "xla"),
    "python": ("core", "host", "cpu", "cuda/launch", "ffi"),
}
# Each of these has a form for device code alone, which needs no host compiler.
DEVICE_HEADERS = {
    *("cmath", "cstddef", "cstdint", "cstring", "limits", "type_traits"),
    *("cuda_bf16.h", "cuda_fp16.h"),
}


def files_in(folder):
    return {
        path
        for path in (SOURCES / folder).rglob("*")
        if path.suffix in (".h", ".cuh", ".cc", ".cu")
    }


def includes(folder, opening):
    pattern = re.compile(rf'^#include {opening}([^">]+)', re.MULTILINE)
    return {name for path in files_in(folder) for name in pattern.findall(path.read_text())}


def test_every_file_is_in_a_layer():
    assert files_in(".") == set().union(*map(files_in, LAYERS))


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_includes_only_the_layers_below(folder):
    allowed = tuple(f"{layer}/" for layer in (folder, *LAYERS[folder]))
    assert {name for name in includes(folder, '"') if not name.startswith(allowed)} == set()


def test_device_code_needs_no_header_of_the_hosts():
    assert includes("core", "<") | includes("cuda/kernels", "<") == DEVICE_HEADERS
