"""Python and the native code agree on what both must know.

A disagreement over a workspace or a kernel's reach gives no wrong result, only a slower route. So
these tests read the launches of a dry run in the emulator, with an H100's multiprocessors.
"""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._core import operands
from jaxflash._native import cuda_driver, loader
from tests.support import emulation
from tests.support.cases import BF16, DROPOUT_KEY, F32, F64, FP8, on

dry_run = pytest.mark.usefixtures("emulator")
on_each_gpu_kernel = on([("sm90", BF16), ("sm80", BF16), ("sm80", F32), ("sm80", F64)])
on_tensor_cores = pytest.mark.backends("sm90", "sm80")


@pytest.fixture
def emulator(request):
    if not request.config.option.emulator:
        pytest.skip("needs the emulator")


def test_the_operand_tables_have_the_same_axes():
    native = loader._cpu().buffer_axes()
    for name in ("alibi_slopes", "sinks", "windows"):
        native[f"sequence_{name.removeprefix('alibi_')}"] = native[name]
    # Python's holds offsets, of which the call gets all but the last.
    assert (native.pop("key_starts"), operands.LAYOUTS["key_starts"].axes) == ("B", "E")
    # Python gives the sum of this, and the shape of the other is named rather than spelt.
    del native["scale_gradient"], native["bias_gradient"]

    only_native = {name for name in native if operands.primal_of(name) not in operands.LAYOUTS}
    assert only_native == {"workspace", "query_accumulator"}
    assert operands.LAYOUTS.keys() - native.keys() == {
        "key_starts",
        "value_columns",
        "query_indices",
        "head_indices",
        # Programs read these as captures,
        *("mask_arrays", "score_arrays", "score_weights", "blocks", "first_queries"),
        *("batch_indices", "sequence_indices", "query_heads"),
        "first_keys",  # and only plain JAX has this.
    }
    for name in native.keys() - only_native:
        axes = native[name].upper().lstrip("AB*").replace("G", "K")
        assert axes == operands.layout_of(name).axes.removeprefix("Q"), name


def test_the_same_gpus_run_a_build():
    for built, gpu in itertools.product(cuda_driver.TARGETS, range(70, 141)):
        assert loader._cpu().serves(built, gpu) == cuda_driver.serves(built, gpu), (built, gpu)


def zeros(dtype, batch=2, queries=200, keys=200, heads=2, key_heads=2, size=64, value_size=None):
    return (
        np.zeros((batch, queries, heads, size), dtype),
        np.zeros((batch, keys, key_heads, size), dtype),
        np.zeros((batch, keys, key_heads, value_size or size), dtype),
    )


def forward(backend, **options):
    return functools.partial(jaxflash.dot_product_attention, implementation=backend, **options)


def training(backend, argnums=(0, 1, 2), **options):
    attend = forward(backend, **options)
    return jax.grad(lambda *arrays: attend(*arrays).astype(F32).sum(), argnums)


def count(launches, kernel):
    """The portable kernels share one entry point, and are told apart by its template argument."""
    mangled = re.compile(rf"\d({kernel}_kernel|{kernel.title()}(Of|By))")
    return sum(bool(mangled.search(name)) for name, _ in launches)


def check_workspace(function, *arrays, has_work_for_all=False):
    """More of it changes no kernel. With keys enough for all blocks, nor does it add a block."""
    own, ample = (emulation.launches(function, *arrays, is_ample=x) for x in (False, True))
    assert [name for name, _ in own] == [name for name, _ in ample]
    assert own == ample or not has_work_for_all
    return own


@dry_run
@pytest.mark.emulate
@on_each_gpu_kernel
def test_the_workspace_lets_every_thin_call_split_its_keys(backend, dtype, x64):
    splits = set()
    for queries, keys in itertools.product((1, 16, 17, 128, 129), (511, 512, 2048)):
        launches = check_workspace(forward(backend), *zeros(dtype, 1, queries, keys, 2, 1, 8))
        splits.add(count(launches, "splitkv"))
    assert splits == {0, 1}
    for batch, queries, heads in [(1, 1, 4), (3, 16, 8), (300, 1, 1)]:
        arrays = zeros(dtype, batch, queries, 2**18 // batch, heads, 1, 8)
        assert count(check_workspace(forward(backend), *arrays, has_work_for_all=True), "splitkv")


@dry_run
@pytest.mark.emulate
@on_each_gpu_kernel
@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (300, 4), (2, 500), (70, None)])
def test_the_workspace_lets_a_paged_call_fill_the_gpu(backend, dtype, batch, queries, x64):
    query = np.zeros((batch, queries, 8, 8) if queries else (5000, 8, 8), dtype)
    attend = functools.partial(
        jaxflash.paged_attention,
        implementation=backend,
        cu_seqlens_q=None if queries else np.zeros(batch + 1, np.int32),
    )
    cache, tables = np.zeros((4, 64, 2, 8), dtype), np.zeros((batch, 4096 // batch), np.int32)
    lengths = np.zeros(batch, np.int32)
    assert check_workspace(attend, query, cache, cache, tables, lengths, has_work_for_all=True)


@dry_run
@pytest.mark.emulate
@on_each_gpu_kernel
@pytest.mark.parametrize("mask", [None, np.ones((3, 2, 333, 333), bool)], ids=["alone", "mask"])
def test_the_workspace_lets_segments_run_twice(backend, dtype, mask, x64):
    attend = training(backend, segment_ids=np.zeros((3, 333), np.int32), mask=mask)
    launches = check_workspace(attend, *zeros(dtype, 3, 333, 333), has_work_for_all=True)
    assert count(launches, "forward") == count(launches, "backward") == 2


FP8_OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True},
    "sinks": {"sinks": np.zeros(2, F32)},
    "segments": {"segment_ids": np.zeros((2, 200), np.int32)},
    "descale": {"descale": (np.float32(2),) * 3},
    "negative_scale": {"scale": -1.0},
    "huge_scale": {"scale": 1e12},
    "traced_scale": {"scale": np.ones((2, 1, 1, 1), F32)},
    "softcap": {"softcap": 30.0},
    "alibi": {"alibi_slopes": np.ones(2, F32)},
    "bias": {"bias": np.zeros((200, 200), F32)},
    "mask": {"mask": np.ones((200, 200), bool)},
    "dropout": {"dropout_rate": 0.5, "dropout_key": DROPOUT_KEY},
}


@dry_run
@pytest.mark.emulate
@pytest.mark.backends("sm90")
@pytest.mark.parametrize("options", FP8_OPTIONS.values(), ids=FP8_OPTIONS)
def test_hopper_gets_fp8_only_for_its_fp8_kernel(backend, options):
    """Any other FP8 call would fall to the portable kernels. Python widens those."""
    launches = check_workspace(forward(backend, **options), *zeros(FP8, size=40, value_size=72))
    assert count(launches, "fp8") or count(launches, "forward")
    assert [name for name, _ in launches if "sm80" in name] == []
    is_plain = options.keys() <= {"is_causal", "sinks", "segment_ids", "descale"}
    assert bool(count(launches, "fp8")) == is_plain


ALL_THREE = (0, 1, 2)
REPEATS = {"deterministic_backward": True}


@dry_run
@pytest.mark.emulate
@on_tensor_cores
@pytest.mark.parametrize(
    ("sizes", "argnums", "options", "fusers"),
    [
        ((128, 128), ALL_THREE, {}, "sm90 sm80"),
        ((136, 128), ALL_THREE, {}, "sm90 sm80"),
        ((136, 128), ALL_THREE, {"softcap": 3.0}, "sm80"),
        *((sizes, ALL_THREE, {}, "sm90 sm80") for sizes in [(200, 64), (64, 136), (256, 256)]),
        ((64, 136), ALL_THREE, {"softcap": 3.0}, "sm80"),
        *((sizes, ALL_THREE, {}, "") for sizes in [(264, 64), (64, 264)]),
        ((64, 64), ALL_THREE, REPEATS, ""),
        ((64, 64), (0,), {}, ""),
        ((64, 64), (1, 2), {}, ""),
        ((64, 64), (0, 2), {}, "sm90 sm80"),
        ((64, 64), (0, 1, 2, 3), {}, "sm90 sm80"),
        ((64, 64), (0, 1, 2, 3), {"softcap": 3.0}, ""),
    ],
)
@pytest.mark.one_launch
def test_the_query_accumulator_is_passed_where_it_is_used(backend, sizes, argnums, options, fusers):
    attend = training(backend, argnums, **options)
    arrays = zeros(BF16, size=sizes[0], value_size=sizes[1])
    if 3 in argnums:
        arrays += (jnp.zeros((200, 200), BF16),)
    is_passed = "query_accumulator" in jax.jit(attend).lower(*arrays).as_text()
    is_used = count(emulation.launches(attend, *arrays), "convert_dq") > 0
    assert is_passed == is_used == (backend in fusers)


@dry_run
@pytest.mark.emulate
@pytest.mark.backends("sm90")
@pytest.mark.parametrize(
    ("sizes", "options", "is_short"),
    [
        (dict(batch=256, queries=64, keys=256), {}, True),
        (dict(batch=256, queries=64, keys=257), {}, False),
        (dict(batch=255, queries=64, keys=256), {}, False),
        (dict(batch=256, queries=64, keys=64, size=104), {}, False),
        (dict(queries=8192, keys=8192), {"local_window_size": (177, 0)}, True),
        (dict(queries=8192, keys=8192), {"local_window_size": (178, 0)}, False),
        (dict(queries=8192, keys=64), FP8_OPTIONS["dropout"], False),
    ],
)
def test_many_queries_that_see_few_keys_get_the_short_kernel(backend, sizes, options, is_short):
    launches = check_workspace(forward(backend, **options), *zeros(BF16, **sizes))
    assert count(launches, "short_forward") == is_short


@dry_run
@pytest.mark.emulate
@pytest.mark.backends("sm90")
@pytest.mark.parametrize(
    ("sizes", "options", "passes"),
    [
        ({}, {}, "Forward BackwardByKeys"),
        (dict(queries=1, keys=2048), {}, "Forward BackwardByKeys"),
        ({}, FP8_OPTIONS["segments"], "Forward Forward BackwardByKeys BackwardByKeys"),
        ({}, REPEATS, "Forward BackwardByKeys BackwardByQueries"),
        ({}, FP8_OPTIONS["traced_scale"], "Forward BackwardByKeys BackwardByQueries"),
        (dict(value_size=128), {}, "Forward BackwardByKeys BackwardByQueries"),
        (dict(value_size=132), {}, ""),
        (dict(size=62), {}, ""),
    ],
)
def test_both_float32_passes_use_the_same_units(backend, sizes, options, passes):
    names = [n for n, _ in check_workspace(training(backend, **options), *zeros(F32, **sizes))]
    assert (
        re.findall(r"float32\d+pass_kernel\w+?\d([A-Za-z]+)ILi", " ".join(names)) == passes.split()
    )
    assert sum("simt" in name for name in names) == (0 if passes else 2)


@dry_run
@pytest.mark.emulate
@on_tensor_cores
@pytest.mark.parametrize("length", [200, 2**15])
def test_the_workspace_holds_a_mask_functions_blocks(backend, length, monkeypatch):
    """Too little would be an error. The longer call's blocks have to grow."""
    monkeypatch.setattr(emulation.compiler, "kernel", lambda *_: ("entry", b"\n.target\n"))
    attend = training(backend, mask_mod=lambda b, h, q_idx, kv_idx: q_idx + h >= kv_idx + length)
    assert emulation.launches(attend, *zeros(BF16, 1, 4 * length, 4 * length, size=8))
