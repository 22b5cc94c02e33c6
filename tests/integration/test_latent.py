"""A latent cache and each sequence's window under JAX's transformations and on meshes."""

import re

import jax
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Type
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support import paging
from tests.support.cases import BF16, F32, assert_all_close, int32
from tests.support.programs import collectives, lowered_text, make_mesh, native_calls

VALUE_SIZE = 16

off_the_gpu = pytest.mark.backends("cpu", "xla")
each_form = pytest.mark.parametrize("queries", [2, (3, 0, 1, 4)], ids=["dense", "ragged"])


def problem(queries=2, **sizes):
    """Its arrays alone."""
    sizes = dict(heads=8, key_heads=1, size=24, page_size=4, is_latent=True) | sizes
    call = paging.problem(F32, (9, 30, 1, 17), queries, **sizes)
    del call["value_cache"], call["value_size"]
    return call | dict(left=int32(3, 20, 0, 99))


def arguments(call, value_size=VALUE_SIZE):
    others = {name: array for name, array in call.items() if name != "left"}
    window = (call["left"], None)
    return others | dict(value_cache=None, value_size=value_size, local_window_size=window)


def attention(backend=None, value_size=VALUE_SIZE):
    def function(call):
        flags = dict(implementation=backend, return_residual=True, return_max_logits=True)
        found = jaxflash.paged_attention(**arguments(call, value_size), **flags)
        return dict(zip(("output", "lse", "max_logits"), found, strict=True))

    return function


def assert_right(actual, call):
    assert_all_close(jax.device_get(actual), paging.expect(arguments(call)))


def test_an_eager_call_takes_a_list_as_a_side():
    call = problem()
    assert_right(attention()(call | dict(left=call["left"].tolist())), call)


def test_an_eager_call_passes_the_transfer_guard():
    call = problem()
    arrays = jax.device_put(call)
    with jax.transfer_guard("disallow"):
        actual = attention()(arrays)
    assert_right(actual, call)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_cache_goes_to_the_kernel_whole_and_once(platform):
    call = problem(size=32)
    text = lowered_text(attention(), call, platform=platform)
    (native,) = native_calls(text)
    assert [name for name in native.operands if "value" in name] == []
    assert native.results["output"] == "4x2x8x16xf32"
    makers = re.findall(rf"stablehlo\.(\w+) .*x{len(call['key_cache'])}x4x1x\d+xf32>$", text, re.M)
    assert set(makers) <= {"broadcast_in_dim", "reshape"}


@pytest.mark.exhaustive(on="xla")
@pytest.mark.covering
@off_the_gpu
@each_form
@pytest.mark.parametrize("mapped", ["query left", "key_cache descale"])
def test_vmap(backend, queries, mapped):
    first = problem(queries, is_fp8=True)
    other = {name: -first[name] for name in ("query", "key_cache", "descale")}
    other["left"] = first["left"][::-1]
    stacked = {name: np.stack([first[name], other[name]]) for name in mapped.split()}
    actual = jax.jit(jax.vmap(lambda own: attention(backend)(first | own)))(stacked)
    for index in range(2):
        call = first | {name: array[index] for name, array in stacked.items()}
        assert_right({name: array[index] for name, array in actual.items()}, call)


@pytest.mark.exhaustive(on="xla")
@off_the_gpu
@each_form
def test_export_with_symbolic_sizes(backend, queries):
    call = problem(queries)
    shapes = dict(key_cache="pages, ...", block_tables="b, m", context_lengths="b", left="b")
    shapes |= (
        dict(query="b, t, ...") if queries == 2 else dict(query="t, ...", cu_seqlens_q="b + 1")
    )
    (types,) = jax.export.symbolic_args_specs((call,), (shapes,))
    platforms = ("cpu", "cuda") if backend == "cpu" else ("cpu",)
    function = jax.jit(attention(None if backend == "cpu" else backend))
    assert_right(jax.export.export(function, platforms=platforms)(types).call(call), call)


@pytest.mark.usual("auto-1-ragged", "cpu-explicit-1-dense", "cpu-auto-4")
@off_the_gpu
@pytest.mark.parametrize(
    ("key_heads", "queries"), [(1, 2), (1, (3, 0, 1, 4)), (4, 2)], ids=["1-dense", "1-ragged", "4"]
)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_heads_and_the_batch_split_with_no_collective(backend, key_heads, queries, kind):
    call, mesh = problem(queries, key_heads=key_heads), make_mesh(kind, x=2, y=4)
    specs = dict(query=P("x", None, "y") if queries == 2 else P(None, "y"))
    specs["left"] = P("x") if queries == 2 else P()
    specs["key_cache"] = P(None, None, "y") if key_heads > 1 else P()
    arrays = {n: jax.device_put(x, NamedSharding(mesh, specs.get(n, P()))) for n, x in call.items()}
    compiled = jax.jit(attention(backend)).lower(arrays).compile()
    assert collectives(compiled.as_text()) == []
    assert_right(compiled(arrays), call)


def types(batch, heads, width):
    call = dict(query=Type((batch, 1, heads, 576), BF16), key_cache=Type((9, 64, 1, 576), BF16))
    call["block_tables"] = Type((batch, width), np.int32)
    return call | dict.fromkeys(("context_lengths", "left"), Type((batch,), np.int32))


@pytest.mark.parametrize(
    ("batch", "heads", "width", "workers", "rows"),
    [(1, 4, 2, 8, 4), (3, 80, 5, 120, 16), (128, 16, 64, 528, 16)],
)
def test_workspace(batch, heads, width, workers, rows):
    (native,) = native_calls(lowered_text(attention(value_size=512), types(batch, heads, width)))
    size = 4096 + 32 * batch + 8 * (batch // 32) + 2 * workers * rows * 516 * 4
    assert native.results["workspace"] == f"{size}xui8"


def test_values_beyond_the_gpu_kernels():
    with pytest.raises(ValueError, match=r"value_size is 576, but the GPU kernels take 1 to 512"):
        lowered_text(attention(value_size=576), types(1, 4, 2))
