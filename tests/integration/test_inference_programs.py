"""Paged and FP8 attention under JAX's transformations and on meshes, and what they lower to."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Type
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash
from jaxflash._native import gpus
from tests.support import paging, reference
from tests.support.cases import BF16, F32, F64, FP8, assert_all_close, normal, tokens
from tests.support.programs import (
    collectives,
    kernel_shapes,
    lowered_text,
    make_mesh,
    native_calls,
    run_on_eight_devices,
)

CACHES = ("key_cache", "value_cache")

off_the_gpu = pytest.mark.backends("cpu", "xla")
each_form = pytest.mark.parametrize("queries", [2, (3, 0, 1, 4)], ids=["dense", "ragged"])
each_mesh = pytest.mark.parametrize("kind", ["auto", "explicit"])


def problem(queries=2, dtype=F32, **sizes):
    sizes = dict(heads=8, key_heads=4, size=16, page_size=4) | sizes
    return paging.problem(dtype, (9, 30, 1, 17), queries, **sizes)


def attention(backend=None, **options):
    def function(call):
        found = jaxflash.paged_attention(
            **call, implementation=backend, return_residual=True, **options
        )
        return dict(zip(("output", "lse"), found, strict=True))

    return function


def assert_right(actual, call):
    assert_all_close(jax.device_get(actual), paging.expect(call))


def shortened(call, by):
    """The same shapes, with other lengths and tables."""
    tables, lengths = (np.roll(call[name], by, 0) for name in ("block_tables", "context_lengths"))
    return call | dict(block_tables=tables, context_lengths=lengths - by)


def stack(*trees):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


@each_form
def test_new_tables_and_lengths_never_recompile(queries, caplog):
    call = problem(queries, size=11)
    with jax.log_compiles():
        for by in range(3):
            caplog.clear()
            assert_right(attention()(shortened(call, by)), shortened(call, by))
            assert ("Compiling jit(_paged_attention)" in caplog.text) == (by == 0)


@pytest.mark.usual("while", on="xla")
@pytest.mark.parametrize("loop", ["scan", "while"])
def test_decoding_in_a_loop_equals_causal_attention_and_copies_no_cache(backend, loop):
    dtype = F32 if backend in ("cpu", "xla") else BF16
    query, key, value = tokens(dtype, queries=6, heads=4, key_heads=2)
    cache = np.full((1024, 4, 2, 64), np.nan, dtype)
    tables = jnp.array([[700, 2], [0, 1023]])

    def step(index, state):
        *pair, output = state
        slots = tables[:, index // 4] * 4 + index % 4
        new = [jnp.asarray(x)[:, index] for x in (query, key, value)]
        pair = jaxflash.reshape_and_cache(*new[1:], *pair, slots)
        lengths = jnp.full(2, index + 1)
        row = jaxflash.paged_attention(
            new[0][:, None], *pair, tables, lengths, implementation=backend
        )
        return *pair, output.at[:, index].set(row[:, 0])

    def decode(key_cache, value_cache, steps):
        state = key_cache, value_cache, jnp.zeros_like(query)
        return jax.lax.fori_loop(0, steps if loop == "while" else 6, step, state)

    compiled = jax.jit(decode, donate_argnums=(0, 1)).lower(cache, cache, 6).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes // 2
    expected = reference.attention(query, key, value, is_causal=True)
    assert_all_close({"output": compiled(cache, cache, 6)[2]}, expected)


@pytest.mark.usual(
    "block_tables context_lengths-ragged", "key_cache value_cache descale-dense", on="xla"
)
@off_the_gpu
@each_form
@pytest.mark.parametrize(
    "mapped",
    ["query sinks", "block_tables context_lengths", "key_cache value_cache descale", "value_cache"],
)
def test_vmap(backend, queries, mapped):
    first = problem(queries, is_fp8=True) | dict(sinks=normal(7, 8))
    first["block_tables"][1, 2:4] = (-1, len(first["key_cache"]))  # which are no other layer's
    other = shortened(first, 1) | {name: -first[name] for name in ("query", "sinks", *CACHES)}
    other["descale"] = first["descale"][::-1]
    calls = [first, first | {name: other[name] for name in mapped.split()}]
    function = jax.jit(jax.vmap(lambda own: attention(backend)(first | own)))
    actual = function(stack(*({name: call[name] for name in mapped.split()} for call in calls)))
    for index, call in enumerate(calls):
        assert_right({name: array[index] for name, array in actual.items()}, call)


def test_vmap_never_repeats_a_cache():
    call = problem()
    function = jax.vmap(jax.vmap(lambda query: attention()(call | dict(query=query))))
    (native,) = native_calls(lowered_text(function, Type((3, 5, *call["query"].shape), F32)))
    assert native.operands["query"] == "60x2x8x16xf32"
    assert native.operands["key_cache"] == f"{len(call['key_cache'])}x4x4x16xf32"


@pytest.mark.usual("ragged", on="xla")
@off_the_gpu
@each_form
def test_export_with_symbolic_sizes(backend, queries):
    call = problem(queries)
    shapes = dict.fromkeys(CACHES, "pages, ...") | dict(block_tables="b, m", context_lengths="b")
    shapes |= (
        dict(query="b, t, ...") if queries == 2 else dict(query="t, ...", cu_seqlens_q="b + 1")
    )
    (types,) = jax.export.symbolic_args_specs((call,), (shapes,))
    platforms = ("cpu", "cuda") if backend == "cpu" else ("cpu",)
    function = jax.jit(attention(None if backend == "cpu" else backend))
    assert_right(jax.export.export(function, platforms=platforms)(types).call(call), call)


@pytest.mark.parametrize("name", ["query", "key_cache", "sinks"])
def test_paged_attention_has_no_derivative(name):
    call = problem() | dict(sinks=normal(7, 8))

    def loss(array, guard=lambda array: array):
        return attention()(call | {name: guard(array)})["output"].sum() + array.ravel()[0]

    for derivative in (jax.grad(loss), jax.grad(jax.jit(loss)), jax.jacfwd(loss)):
        with pytest.raises(TypeError, match=r"paged_attention has no gradient.*stop_gradient"):
            derivative(call[name])
    assert jax.grad(loss)(call[name], jax.lax.stop_gradient).sum() == 1


def placed(call, mesh, specs):
    return {
        name: jax.device_put(array, NamedSharding(mesh, specs.get(name, P())))
        for name, array in call.items()
    }


def by_heads(call, key_axes="y"):
    query = P(*[None] * (call["query"].ndim - 2), "y")
    return dict.fromkeys(CACHES, P(None, None, key_axes)) | dict(query=query)


def assert_stays_put(compiled, cache, local_heads):
    """No device moves a cache, and each one's kernel gets `local_heads` of it."""
    text = compiled.as_text()
    makers = re.findall(rf"[\[,]{len(cache)},4,\d,16\]\S* ([-\w]+)\(", text)
    assert set(makers) <= {"parameter", "bitcast"}
    for _, shapes in kernel_shapes(text):
        assert shapes.count((len(cache), 4, local_heads, 16)) == 2


@pytest.mark.usual("auto-ragged", "manual-dense", on="xla")
@off_the_gpu
@each_form
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_heads_split_with_no_collective(backend, queries, kind):
    call = problem(queries) | dict(sinks=normal(7, 8), alibi_slopes=np.abs(normal(8, (4, 8))))
    mesh, function = make_mesh("auto" if kind == "manual" else kind, x=2, y=4), attention(backend)
    specs = dict.fromkeys(call, P()) | by_heads(call)
    if kind == "manual":
        specs |= dict(sinks=P("y"), alibi_slopes=P(None, "y"))
        function = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=specs["query"])
    compiled = jax.jit(function).lower(placed(call, mesh, specs)).compile()
    assert collectives(compiled.as_text()) == []
    if backend == "cpu":
        assert_stays_put(compiled, call["key_cache"], 1)
    assert_right(compiled(placed(call, mesh, specs)), call)


@each_mesh
@pytest.mark.parametrize(
    ("key_heads", "key_axes", "query", "local_heads", "is_local"),
    [
        (4, "y", P("x", None, "y"), 1, True),
        (1, None, P(None, None, "y"), 1, True),
        (4, "y", P(), 1, True),
        (4, "y", P(None, "x", "y"), 1, False),
        (2, "x", P(None, None, ("x", "y")), 1, False),
    ],
    ids=["batch", "one_key_head", "query_replicated", "tokens", "few_key_heads"],
)
def test_other_splits_leave_the_cache_alone(
    kind, key_heads, key_axes, query, local_heads, is_local
):
    call, mesh = problem(key_heads=key_heads, is_fp8=True), make_mesh(kind, x=2, y=4)
    arrays = placed(call, mesh, by_heads(call, key_axes) | dict(query=query))
    compiled = jax.jit(attention()).lower(arrays).compile()
    assert_stays_put(compiled, call["key_cache"], local_heads)
    assert not is_local or collectives(compiled.as_text()) == []
    assert_right(compiled(arrays), call)


def compile_for_eight(devices):
    for kind in ("auto", "explicit"):
        mesh, call = make_mesh(kind, devices, x=2, y=4), problem(dtype=BF16)
        specs = by_heads(call)
        types = {
            name: Type(x.shape, x.dtype, sharding=NamedSharding(mesh, specs.get(name, P())))
            for name, x in call.items()
        }
        compiled = jax.jit(attention()).lower(types).compile()
        assert_stays_put(compiled, call["key_cache"], 1)
        print(collectives(compiled.as_text()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_heads_split_compiles_for_eight_devices(platform):
    code = f"import {__name__} as t\nt.compile_for_eight(devices)"
    assert run_on_eight_devices(platform, code).split() == ["[]", "[]"]


@pytest.mark.hardware
@pytest.mark.backends("sm90", "sm80")
@pytest.mark.parametrize("queries", [1, (1, 140, 2, 0)], ids=["decode", "mixed"])
def test_cuda_graph_replays_on_new_lengths(backend, queries, tmp_path):
    call = paging.problem(BF16, (900, 300, 150, 17), queries)
    options = dict(
        xla_gpu_enable_command_buffer="FUSION,CUSTOM_CALL",
        xla_gpu_graph_min_graph_size=1,
        xla_dump_to=str(tmp_path),
    )
    compiled = jax.jit(attention(backend)).lower(call).compile(options)
    # Every input stays alive, so that each run has other addresses. The first run is no replay.
    calls = [shortened(call, by) for by in range(4)]
    arrays = jax.device_put(calls)
    for index in (0, 1, 2, 2, 3, 0):
        assert_right(compiled(arrays[index]), calls[index])
    thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*.txt"))
    assert "kCommandBuffer" in thunks, thunks or [path.name for path in tmp_path.iterdir()]


@pytest.mark.hardware
@pytest.mark.backends("cpu", "sm80")
@each_form
def test_decoding_compiles_to_the_call_alone(backend, queries):
    function = functools.partial(jaxflash.paged_attention, implementation=backend)
    text = jax.jit(function).lower(**problem(queries, BF16)).compile().as_text()
    found = set(re.findall(r"[\])}] ([-a-z]+)\(", text[text.index("ENTRY") :]))
    assert found - {"parameter", "bitcast", "tuple", "get-tuple-element"} == {"custom-call"}


@pytest.fixture
def no_gpus(monkeypatch):
    monkeypatch.setattr(gpus, "local", list)


def workspace(function, *arguments):
    (native,) = native_calls(lowered_text(function, *arguments))
    return int(native.results["workspace"].removesuffix("xui8"))


@pytest.mark.parametrize(
    ("query", "dtype", "width", "expected"),
    [
        ((3, 1, 8, 20), BF16, 8, 2 * 12 * 4 * 24 * 4),
        ((3, 1, 8, 20), F64, 8, 2 * 12 * 4 * 24 * 8),
        ((700, 8, 20), BF16, 512, 8 * 21 + 2 * 2048 * 16 * 24 * 4),
    ],
)
def test_workspace_of_a_paged_call(no_gpus, x64, query, dtype, width, expected):
    call = dict.fromkeys(CACHES, Type((50, 16, 2, 20), dtype)) | dict(query=Type(query, dtype))
    call |= dict(block_tables=Type((3, width), np.int32), context_lengths=Type((3,), np.int32))
    if len(query) == 3:
        call["cu_seqlens_q"] = Type((4,), np.int32)
    assert workspace(attention(), call) == 4096 + 32 * 3 + expected


@pytest.mark.parametrize(
    ("queries", "keys", "extra"),
    [(1, 512, 2048 + 32 + 2 * 16 * 4 * 68 * 4), (1, 511, 0), (129, 512, 0)],
)
def test_workspace_for_split_keys(no_gpus, queries, keys, extra):
    query, key = Type((1, queries, 8, 64), BF16), Type((1, keys, 2, 64), BF16)
    assert workspace(jaxflash.dot_product_attention, query, key, key) == 2048 + extra


def test_paged_head_size_beyond_the_gpu_kernels(no_gpus):
    with pytest.raises(ValueError, match=r"value_cache has head size 520.* 1 to 512"):
        lowered_text(attention(), problem(value_size=520))


def test_platforms_without_kernels_gather_a_block_at_a_time():
    call = problem(width=4096)
    text = lowered_text(attention(), call, platform="tpu")
    assert "custom_call" not in text
    sizes = [np.prod(list(map(int, x.split("x")))) for x in re.findall(r"<([\dx]+)xf32>", text)]
    assert max(sizes) == 4 * 128 * 4 * 16


@pytest.mark.parametrize(
    ("options", "platform", "stored"),
    [
        (dict(is_causal=True, sinks=np.zeros(2, F32)), "cuda", "32xf8E4M3FN"),
        (dict(softcap=2.0, implementation="sm80"), "cuda", "32xf8E4M3FN"),
        (dict(softcap=2.0), "cuda", "24xbf16"),
        (dict(scale=-1.0), "cuda", "24xbf16"),
        (dict(mask=True, implementation="sm80"), "cuda", "24xbf16"),
        ({}, "cpu", "20xbf16"),
    ],
)
def test_fp8_is_widened_unless_a_kernel_takes_it(no_gpus, options, platform, stored):
    function = functools.partial(jaxflash.dot_product_attention, descale=(1, 2, 3), **options)
    (native,) = native_calls(lowered_text(function, *tokens(FP8, size=20), platform=platform))
    assert native.operands["key"] == f"2x150x2x{stored}"
    assert native.operands["score_descales"] == native.operands["value_descales"] == "2x1xf32"
    assert native.results["output"].endswith("xbf16")


def fp8_attention(arrays, backend=None):
    """From real tokens: the results, and the stored tokens and descales that gave them."""
    heads = arrays[1].shape[-2]
    stored, descale = zip(*(jaxflash.quantize_fp8(x, heads=heads) for x in arrays), strict=True)
    found = jaxflash.dot_product_attention(
        *stored, descale=descale, is_causal=True, implementation=backend, return_residual=True
    )
    return dict(zip(("output", "lse"), found, strict=True)), stored, descale


def assert_fp8_right(found):
    actual, stored, descale = jax.device_get(found)
    assert_all_close(actual, reference.attention(*stored, descale=descale, is_causal=True))


@off_the_gpu
def test_fp8_under_vmap(backend):
    query, key, value = tokens(F32, queries=20, heads=4, key_heads=2, size=8)
    found = jax.vmap(lambda key: fp8_attention((query, key, value), backend))(stack(key, 3 * key))
    for index in range(2):
        assert_fp8_right(jax.tree.map(lambda x, index=index: x[index], found))


@pytest.mark.covering
@each_mesh
@pytest.mark.parametrize(("key_heads", "key"), [(4, P("x", None, "y")), (2, P("x")), (1, P("x"))])
def test_fp8_on_a_mesh(kind, key_heads, key):
    mesh = make_mesh(kind, x=2, y=4)
    shardings = [NamedSharding(mesh, spec) for spec in (P("x", None, "y"), key, key)]
    arrays = list(tokens(F32, queries=20, heads=8, key_heads=key_heads, size=8))
    arrays = jax.device_put(arrays, shardings)
    compiled = jax.jit(fp8_attention).lower(arrays).compile()
    assert key_heads < 4 or collectives(compiled.as_text()) == []
    assert kernel_shapes(compiled.as_text())[0][1][0] == (1, 20, 2, 8)
    assert_fp8_right(compiled(arrays))


@pytest.mark.parametrize("moving", ["tokens", "descale"])
def test_fp8_has_no_derivative(moving):
    query, key, value = tokens(FP8, queries=3, size=8)

    def loss(x):
        arguments = (query, key, value, (x, 1, 1))
        if moving == "tokens":
            arguments = ((x * query.astype(F32)).astype(FP8), key, value, None)
        output = jaxflash.dot_product_attention(*arguments[:3], descale=arguments[3])
        return output.astype(F32).sum()

    with pytest.raises(TypeError, match=r"float8_e4m3fn has no gradient.*bfloat16"):
        jax.grad(loss)(1.0)
