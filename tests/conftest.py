"""The devices and the strict JAX settings that every test shares.

A test runs on the CPU unless it has the `gpu` marker. One with a `backend` argument runs once for
each value of `implementation`, on that back end's device.
"""

import os

# Parallel workers share the GPU and the cores.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["KERAS_BACKEND"] = "jax"
if "cpu" not in (os.environ.get("JAX_PLATFORMS") or "cpu"):
    os.environ["JAX_PLATFORMS"] += ",cpu"

import ctypes
import functools
import gc
import platform
import re
from pathlib import Path

import jax
import pytest

from jaxflash._native import calls, cuda_driver, gpus
from tests.support import emulation, thinning
from tests.support.cases import ON_GPU

os.environ.setdefault("JAXFLASH_CACHE_DIR", str(Path(__file__).parents[1] / "build/kernels"))

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# XLA's compiler takes most of the time, and nearly every program is small and runs once. So a
# machine with no GPU, such as CI's, compiles in the quickest way. Others keep XLA's defaults.
COMPILES_QUICKLY = cuda_driver.find() is None
if COMPILES_QUICKLY:
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter")

# The reference's arrays would otherwise be mapped, cleared and unmapped again for each operation.
if platform.libc_ver()[0] == "glibc":
    M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
    for setting, size in {
        M_TRIM_THRESHOLD: 2**30,
        M_TOP_PAD: 2**26,
        M_MMAP_THRESHOLD: 2**25,
    }.items():
        ctypes.CDLL(None).mallopt(setting, size)
gc.set_threshold(50_000, 20, 100)  # Tracing makes many objects, which mostly stay in JAX's caches.

BACKENDS = ("cpu", "sm90", "sm80", "xla")
EMULATED_ARCHITECTURE = pytest.StashKey()
GPU_FAULT = r"illegal.(memory|address|instruction)|misaligned.address|launch.fail(ed|ure)"


@functools.cache
def find_gpu():
    try:
        return jax.devices("cuda")[0]
    except RuntimeError:
        return None


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def needs_gpu(item):
    return backend_of(item) in ON_GPU or item.get_closest_marker("gpu")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="thin no test's CPU cases")
    parser.addoption("--emulator", help="the library that scripts/emulate builds")


def pytest_configure(config):
    if config.option.emulator:
        config.stash[EMULATED_ARCHITECTURE] = emulation.install(config.option.emulator)


def pytest_generate_tests(metafunc):
    chosen = any("backend" in m.args[0] for m in metafunc.definition.iter_markers("parametrize"))
    if "backend" in metafunc.fixturenames and not chosen:
        limit = metafunc.definition.get_closest_marker("backends")
        metafunc.parametrize("backend", limit.args if limit else BACKENDS)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    """Sees all the cases of one test, whichever of them are selected later."""
    items = yield
    if isinstance(items, list) and not collector.config.option.exhaustive:
        for item in thinning.spare_cases([item for item in items if not needs_gpu(item)]):
            item.add_marker(pytest.mark.skip(reason="runs with --exhaustive"))
    return items


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    # Workers share out the last tests, so those should be short and have no costly fixtures.
    items.sort(key=lambda item: item.path.parent.name != "tooling")
    for item in items:
        if backend_of(item) in ON_GPU:
            item.add_marker(pytest.mark.gpu)


@pytest.hookimpl(trylast=True)  # once the report is on its way
def pytest_runtest_logreport(report):
    """A GPU fault spoils its process for good. A worker that exits is replaced by a fresh one."""
    is_worker = "PYTEST_XDIST_WORKER" in os.environ
    if is_worker and report.failed and re.search(GPU_FAULT, report.longreprtext, re.IGNORECASE):
        os._exit(1)


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """The test's default device."""
    chosen, backend = jax.devices("cpu")[0], backend_of(request.node)
    if request.node.get_closest_marker("gpu"):
        architecture = request.config.stash.get(EMULATED_ARCHITECTURE, None)
        if not architecture or not backend or request.node.get_closest_marker("hardware"):
            chosen = find_gpu()
            if chosen is None:
                pytest.skip("needs a GPU")
            architecture = gpus.architecture_of(chosen)
        if backend == "sm90" and architecture != 90:
            pytest.skip("needs a Hopper GPU")
    if request.node.get_closest_marker("small_tiles"):
        monkeypatch.setenv("_JAXFLASH_SMALL_TILES", "1")
    if request.node.get_closest_marker("one_launch"):
        monkeypatch.setattr(calls, "_QUERIES_TO_FUSE_WIDE", 0)
    with jax.default_device(chosen):
        yield chosen


@pytest.fixture(autouse=True)
def optimization(request, monkeypatch):
    """Also for the processes that the test starts."""
    if COMPILES_QUICKLY:
        is_quick = not request.node.get_closest_marker("optimized")
        jax.config.update("jax_disable_most_optimizations", is_quick)
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))


@pytest.fixture
def x64():
    """Enables 64-bit types for one test."""
    with jax.enable_x64(True):
        yield
