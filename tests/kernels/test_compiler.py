"""Compiling at run time: NVRTC, the cache on disk, and the machine code that results."""

import functools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxflash
from jaxflash._native import compiler, hazards, kernel_cache, nvrtc
from tests.support import emulation, machine_code, mods, paging
from tests.support.cases import BF16, tokens

SOURCE = """
#include "cuda/kernels/common/nvrtc_prelude.cuh"
#include "core/portable.h"
template <int kLimit> __global__ void limit(int* x) { *x = jaxflash::smaller(*x, kLimit); }
"""
OLDEST = emulation.SOURCES.parent / "build/oldest-nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(kernel_cache.VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / "cache"


def never():
    raise AssertionError("it was made again")


def test_an_entry_is_made_once(cache):
    assert kernel_cache.fetch("a", lambda: b"first") == kernel_cache.fetch("a", never) == b"first"
    assert kernel_cache.fetch("b", lambda: b"second") == b"second"


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped", "another's"])
def test_a_damaged_entry_is_made_again(cache, damage):
    kernel_cache.fetch("a", lambda: b"code")
    (path,) = cache.iterdir()
    kernel_cache.fetch("b", lambda: b"else")
    (other,) = set(cache.iterdir()) - {path}
    entry = path.read_bytes()
    path.write_bytes(
        {
            "emptied": b"",
            "cut": entry[:-1],
            "flipped": entry[:-1] + b"!",
            "another's": other.read_bytes(),
        }[damage]
    )
    assert kernel_cache.fetch("a", lambda: b"anew") == kernel_cache.fetch("a", never) == b"anew"


def test_a_folder_that_cannot_be_written_has_a_private_spare(cache):
    cache.write_text("a file, which not even root can make a folder in")
    assert kernel_cache.fetch("a", lambda: b"code") == kernel_cache.fetch("a", never) == b"code"
    (spare,) = cache.parent.glob("jaxflash-*")
    spare.chmod(0o777)
    assert kernel_cache.fetch("a", lambda: b"anew") == b"anew"
    assert kernel_cache.fetch("a", lambda: b"again") == b"again"


def test_racing_processes_read_whole_entries(cache):
    program = f"""
import runpy
fetch = runpy.run_path({kernel_cache.__file__!r})["fetch"]
for n in range(100):
    assert fetch(str(n), lambda: bytes([n]) * 100_000) == bytes([n]) * 100_000
"""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(subprocess.check_call, [[sys.executable, "-c", program]] * 4))
    assert [kernel_cache.fetch(str(n), never)[0] for n in range(100)] == list(range(100))
    assert len(list(cache.iterdir())) == 100


@needs_nvrtc
def test_a_kernel_is_kept_for_its_source_headers_and_gpu(cache, tmp_path):
    def kernel(folder=emulation.SOURCES, source=SOURCE, name="limit<3>", architecture=90):
        return compiler.Compiler(folder).kernel(source, name, architecture)

    symbol, image = kernel()
    assert (symbol, image[:4]) == ("_Z5limitILi3EEvPi", b"\x7fELF")
    assert kernel() == (symbol, image) and len(list(cache.iterdir())) == 1

    copy = shutil.copytree(emulation.SOURCES, tmp_path / "copy")
    (copy / "core/portable.h").write_text(
        "namespace jaxflash { int smaller(int, int) { return 7; } }"
    )
    others = [
        kernel(copy),
        kernel(source=SOURCE.replace("smaller", "larger")),
        kernel(name="limit<4>"),
        kernel(architecture=80),
    ]
    assert len({image, *(other for _, other in others)}) == 5


@needs_nvrtc
def test_errors_name_their_cause(cache, monkeypatch, tmp_path):
    own = compiler.Compiler(emulation.SOURCES)
    with pytest.raises(
        nvrtc.CompilerError, match=r"too old .* capability 99\.0\. Run: .* pip install"
    ):
        own.kernel(SOURCE, "limit<3>", 990)
    with pytest.raises(nvrtc.CompilerError, match=r'(?s)failed on this .*"absent" is undefined'):
        own.kernel(SOURCE, "absent<3>", 90)
    with pytest.raises(nvrtc.CompilerError, match="lacks the kernels' headers"):
        compiler.Compiler(tmp_path).kernel(SOURCE, "limit<3>", 90)
    monkeypatch.setattr(nvrtc, "_candidates", lambda major: [str(tmp_path / "libnvrtc.so.12")])
    with pytest.raises(nvrtc.CompilerError, match=r"need NVRTC on a GPU.*nvidia-cuda-nvrtc-cu12"):
        nvrtc.find.__wrapped__(12)


@needs_nvrtc
def test_a_kernel_with_a_hazard_is_compiled_without_overlap(cache, monkeypatch):
    source = SOURCE + "#ifdef JAXFLASH_SERIAL_PRODUCTS\n__device__ int is_serial;\n#endif"
    own = compiler.Compiler(emulation.SOURCES)
    monkeypatch.setattr(hazards, "any_in", lambda image: True)
    with pytest.raises(nvrtc.CompilerError, match="miscompiles"):
        own.kernel(source, "limit<3>", 90)
    monkeypatch.setattr(hazards, "any_in", lambda image: b"is_serial" not in image)
    assert b"is_serial" in own.kernel(source, "limit<3>", 90)[1]


@pytest.fixture
def requests(request, monkeypatch):
    """Gives the source and the name of each kernel that a call asks for. None of them runs."""
    if not request.config.option.emulator:
        pytest.skip("needs the emulator")
    asked = []

    def kernel(source, expression, architecture):
        asked.append((source, expression))
        return "entry", b"\n.target\n%d" % id(source)

    def of(function, *arrays):
        emulation.launches(function, *arrays)
        return asked

    monkeypatch.setattr(emulation.compiler, "kernel", kernel)
    return of


@pytest.mark.emulate
@pytest.mark.backends("sm90")
def test_only_new_functions_compile(backend, requests):
    def attend(*arrays, **options):
        return jaxflash.dot_product_attention(*arrays, implementation=backend, **options)

    def masked(query, key, value, a_secret):
        return attend(query, key, value, mask_mod=lambda b, h, i, j: a_secret[j] < 7654321 + i)

    assert requests(attend, *tokens(BF16)) == []
    first = list(requests(masked, *tokens(BF16), np.zeros(150, np.int32)))
    assert len(first) == 2
    assert all("7654321" in source and "secret" not in source for source, _ in first)
    assert requests(masked, *tokens(BF16, 3, 333), np.ones(150, np.int32)) == first


@pytest.mark.emulate
@pytest.mark.backends("sm90")
def test_an_error_of_the_compiler_reaches_the_caller(backend, requests, monkeypatch):
    monkeypatch.setattr(emulation.compiler, "kernel", lambda *_: nvrtc.find(0))
    attend = functools.partial(
        jaxflash.dot_product_attention, implementation=backend, score_mod=lambda x, *_: x * 1.2345
    )
    with pytest.raises(Exception, match="need NVRTC on a GPU"):
        requests(attend, *tokens(BF16))


@pytest.mark.emulate
@pytest.mark.backends("sm90")
@pytest.mark.parametrize("major", [12, 13])
def test_machine_code_from_the_oldest_and_the_newest_nvrtc(backend, major, requests, tmp_path):
    own = compiler_of(major)

    def attend(query, key, value, table, keeps):  # which no other test has had compiled
        options = mods.functions(table, keeps)
        mask_mod = jaxflash.patterns.and_masks(
            options.pop("mask_mod"), lambda b, h, i, j: j != 1000 + major
        )
        return jaxflash.dot_product_attention(
            query, key, value, mask_mod=mask_mod, implementation=backend, **options
        )

    asked = requests(
        mods.with_gradients(attend), *tokens(BF16, size=128), *mods.captured(2, 2, 150)
    )
    kernels = check_machine_code(own, asked, tmp_path)
    assert len(kernels) == 2
    for words, code in kernels:
        check_planted_hazards(words, code)


@pytest.mark.emulate
@pytest.mark.backends("sm90")
@pytest.mark.parametrize("size", [128, 576])
def test_the_oldest_nvrtc_compiles_the_kernels_for_serving(backend, size, requests, tmp_path):
    own = compiler_of(12)
    call = paging.problem(BF16, (70, 40), (1, 20), size=size, value_size=min(size, 512))
    options = dict(implementation=backend, return_max_logits=True, scale=1e-11)

    def attend(call):  # with a scale for which no other test has had kernels compiled
        return [
            jaxflash.paged_attention(**call, **options, batch_invariant=x) for x in (False, True)
        ]

    assert len(check_machine_code(own, requests(attend, call), tmp_path)) == (
        3 if size > 256 else 2
    )


@pytest.mark.emulate
@pytest.mark.backends("sm90")
def test_the_oldest_nvrtc_compiles_the_kernels_that_stage_a_bias(backend, requests, tmp_path):
    own = compiler_of(12)

    def attend(query, key, value, bias):  # with a function that no other test has had compiled
        return jaxflash.dot_product_attention(
            query, key, value, bias, mask_mod=lambda b, h, i, j: j != 1014, implementation=backend
        )

    arrays = (*tokens(BF16, queries=152, size=128), np.zeros((152, 152), BF16))
    asked = requests(mods.with_gradients(attend), *arrays)
    assert len(check_machine_code(own, asked, tmp_path)) == 2


def compiler_of(major):
    if major == 12 and not OLDEST.exists():
        pytest.skip("needs the NVRTC that .ci/run fetches")
    library = nvrtc.Nvrtc(str(OLDEST)) if major == 12 else nvrtc.find(major)
    assert library.version == nvrtc.OLDEST if major == 12 else library.version >= (13, 0)
    return compiler.Compiler(emulation.SOURCES, lambda: library)


def check_machine_code(own, asked, folder):
    """Gives the words and the instructions of the kernels that have Hopper's products."""
    kernels = []
    for source, expression in asked:
        (words,) = hazards.functions_of(own.kernel(source, expression, 90)[1])
        code = machine_code.disassemble(words, folder)
        assert machine_code.awaits_previous_kernel(code, may_read=False), expression
        if machine_code.has_products(code):
            assert not machine_code.is_serialised(code), expression
            assert machine_code.hazards(code) == [], expression
            kernels.append((words, code))
    return kernels


def check_planted_hazards(words, code):
    """The check on raw machine code finds what that on its disassembly does."""
    products = [n for n, x in enumerate(code) if x.opcode.startswith("HGMMA")]
    factor = next(code[n].operands[1] for n in reversed(products) if code[n].operands[1][0] == "R")
    moves = [n for n, x in enumerate(code) if x.opcode in ("FMUL", "FFMA", "MOV", "VIADD", "IADD3")]
    words, code = list(words), list(code)
    for n in moves:
        words[n] = words[n] & ~0xFF0000 | int(factor[1:]) << 16
        code[n] = code[n]._replace(operands=[factor, "RZ"])
    expected = [instruction.address // 16 for instruction in machine_code.hazards(code)]
    assert 0 < len(expected) < len(moves)
    assert hazards.in_function(words) == expected
