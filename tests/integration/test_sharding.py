"""Calls on eight devices give the unsharded results, and move no more data than they must."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support.cases import (
    BF16,
    DIFFERENTIABLE,
    F32,
    TOKENS,
    assert_all_close,
    coin,
    cotangents,
    expect,
    int32,
    normal,
    runs,
    tokens,
)
from tests.support.programs import collectives, kernel_shapes, make_mesh, run_on_eight_devices

MESH_KINDS = ("auto", "explicit")
BATCH, LENGTH, HEADS, SIZE = 4, 16, 8, 8
BY_BATCH_AND_HEADS = P("x", None, "y")


class Split(NamedTuple):
    """Shardings on a 2 x 4 mesh, one device's `[B,T,N]` and `[B,S,K]`, and what must be sent."""

    key_heads: int
    query: P
    key: P
    local_query: tuple[int, ...]
    local_key: tuple[int, ...]
    collectives: frozenset[str] = frozenset()


SUM, GATHER = frozenset({"all-reduce"}), frozenset({"all-gather"})
SPLITS = {
    "batch": Split(8, P("y"), P("y"), (1, 16, 8), (1, 16, 8)),
    "batch and heads": Split(8, BY_BATCH_AND_HEADS, BY_BATCH_AND_HEADS, (2, 16, 2), (2, 16, 2)),
    "grouped": Split(4, BY_BATCH_AND_HEADS, BY_BATCH_AND_HEADS, (2, 16, 2), (2, 16, 1)),
    "one key head": Split(1, BY_BATCH_AND_HEADS, P("x"), (2, 16, 2), (2, 16, 1), SUM),
    "two key heads": Split(2, BY_BATCH_AND_HEADS, P("x"), (2, 16, 2), (2, 16, 1), SUM),
    "key heads on one of two axes": Split(
        2, P(None, None, ("x", "y")), P(None, None, "x"), (4, 16, 1), (4, 16, 1), SUM
    ),
    "queries": Split(2, P("x", "y"), P("x"), (2, 4, 8), (2, 16, 2), SUM),
    "sequence": Split(2, P("x", "y"), P("x", "y"), (2, 4, 8), (2, 16, 2), SUM | GATHER),
}


def with_gradients(attention):
    def step(query, key, value, cotangent):
        output, pullback = jax.vjp(attention, query, key, value)
        return dict(zip(("output", *TOKENS), (output, *pullback(cotangent)), strict=True))

    return step


def causal(*arrays, **options):
    return jaxflash.dot_product_attention(*arrays, is_causal=True, **options)


def problem(key_heads, dtype=F32, heads=HEADS):
    query, key, value = tokens(dtype, BATCH, LENGTH, LENGTH, heads, key_heads, SIZE)
    return query, key, value, cotangents(query, value)[0]


def put(mesh, arrays, specs):
    return jax.device_put(arrays, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def assert_causal_results(results, arrays):
    expected = expect(*arrays[:3], cotangent=arrays[3], is_causal=True)
    assert_all_close(jax.device_get(results), expected)


def compile_split(mesh, split, dtype, attention=causal):
    """Compiles a training step from shapes alone, and checks the program."""
    query, key = NamedSharding(mesh, split.query), NamedSharding(mesh, split.key)
    types = [
        jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)
        for array, sharding in zip(problem(split.key_heads), (query, key, key, query), strict=True)
    ]
    compiled = jax.jit(with_gradients(attention)).lower(*types).compile()
    text = compiled.as_text()
    shapes = [(*split.local_query, SIZE), (*split.local_key, SIZE)]
    kernels = [(kind, operands[:2]) for kind, operands in kernel_shapes(text)]
    assert kernels == [("forward", shapes), ("backward", shapes)], kernels
    found = [name.replace("reduce-scatter", "all-reduce") for name in collectives(text)]
    assert set(found) == split.collectives, found
    assert found.count("all-reduce") <= 2, "only the key's and the value's gradients are summed"
    for name in ("output", "query"):
        assert compiled.output_shardings[name].is_equivalent_to(query, 4), compiled.output_shardings
    return compiled


def mapped(mesh, split, check_vma=True):
    specs = (split.query, split.key, split.key)
    return jax.shard_map(
        causal, mesh=mesh, in_specs=specs, out_specs=split.query, check_vma=check_vma
    )


def compile_every_split(devices):
    for kind in MESH_KINDS:
        mesh = make_mesh(kind, devices, x=2, y=4)
        for name, split in SPLITS.items():
            print(kind, name, flush=True)
            compile_split(mesh, split, BF16)
    for name in ("grouped", "one key head"):
        print("shard_map", name, flush=True)
        compile_split(mesh, SPLITS[name], BF16, mapped(mesh, SPLITS[name]))


def run_split(mesh, split, attention=causal):
    arrays = problem(split.key_heads)
    placed = put(mesh, arrays, (split.query, split.key, split.key, split.query))
    assert_causal_results(compile_split(mesh, split, F32, attention)(*placed), arrays)


@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("kind", MESH_KINDS)
def test_jit_splits_the_work(kind, name):
    run_split(make_mesh(kind, x=2, y=4), SPLITS[name])


@pytest.mark.parametrize("name", ["grouped", "one key head"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(check_vma, name):
    mesh = make_mesh(x=2, y=4)
    run_split(mesh, SPLITS[name], mapped(mesh, SPLITS[name], check_vma))


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_split_compiles_for_eight_devices(platform):
    code = f"import {__name__} as t\nt.compile_every_split(devices)"
    printed = run_on_eight_devices(platform, code)
    assert len(printed.splitlines()) == 2 * len(SPLITS) + 2, printed


@pytest.mark.parametrize("kinds", [("auto", "explicit"), ("explicit", "auto")])
@pytest.mark.parametrize("name", ["grouped", "one key head"])
def test_mesh_with_both_kinds_of_axis(kinds, name):
    run_split(make_mesh(kinds, x=2, y=4), SPLITS[name])


@pytest.mark.parametrize("name", ["grouped", "one key head"])
@pytest.mark.parametrize("kind", MESH_KINDS)
def test_shard_map_over_some_axes(kind, name):
    if kind == "explicit" and jax.version.__version_info__ < (0, 11):
        pytest.skip("this JAX gathers the other Explicit axes of any shard_map's results")
    mesh = make_mesh(kind, x=2, y=4)
    with jax.set_mesh(mesh):
        attention = jax.shard_map(causal, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
        run_split(mesh, SPLITS[name], attention)


@pytest.mark.backends("cpu", "xla")
def test_both_modes_inside_shard_map_over_some_explicit_axes(backend):
    mesh, arrays = make_mesh("explicit", x=2, y=4), problem(1)
    local = functools.partial(causal, implementation=backend)

    def tangent(attention, *inputs):
        return np.asarray(jax.jit(lambda *x: jax.jvp(attention, x, x)[1])(*inputs))

    with jax.set_mesh(mesh):
        attention = jax.shard_map(local, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
        placed = put(mesh, arrays, (BY_BATCH_AND_HEADS, P("x"), P("x"), BY_BATCH_AND_HEADS))
        assert_causal_results(jax.jit(with_gradients(attention))(*placed), arrays)
        actual = tangent(attention, *placed[:3])
    np.testing.assert_allclose(actual, tangent(local, *arrays[:3]), rtol=0, atol=1e-5)


def test_auto_axes_within_an_explicit_mesh():
    mesh, split = make_mesh("explicit", x=2, y=4), SPLITS["one key head"]
    with jax.set_mesh(mesh):
        run_split(mesh, split, jax.sharding.auto_axes(causal, out_sharding=split.query))


def test_keys_with_a_reduced_axis():
    mesh = make_mesh("explicit", x=2, y=4)

    def attention(query, *rest):
        return causal(query, *jax.sharding.reshard(rest, P("x", reduced={"y"})))

    arrays, specs = problem(1), (BY_BATCH_AND_HEADS, P("x"), P("x"), BY_BATCH_AND_HEADS)
    with jax.set_mesh(mesh):
        assert_causal_results(jax.jit(with_gradients(attention))(*put(mesh, arrays, specs)), arrays)


def test_constants_inside_shard_map():
    arrays = problem(4)
    specs = dict(mesh=make_mesh(x=2, y=4), in_specs=(), out_specs=P())
    output = jax.jit(jax.shard_map(lambda: causal(*arrays[:3]), **specs))()
    assert_causal_results({"output": output}, arrays)


@pytest.mark.parametrize("batch_axis, head_axis", ["xz", "zx"])
def test_shared_key_head_with_two_auto_axes_around_a_manual_one(batch_axis, head_axis):
    mesh, arrays = make_mesh(devices=jax.devices("cpu")[::-1], x=2, y=2, z=2), problem(1)
    query, key = P(("y", batch_axis), None, head_axis), P(("y", batch_axis))
    attention = jax.shard_map(
        causal, mesh=mesh, in_specs=P("y"), out_specs=P("y"), axis_names={"y"}
    )
    results = jax.jit(with_gradients(attention))(*put(mesh, arrays, (query, key, key, query)))
    assert_causal_results(results, arrays)


ODD_SHARDINGS = {
    "head size": (P(None, None, None, "y"), P(None, None, None, "y"), P(None, None, None, "x")),
    "keys alone": (P(), P(None, "y"), P(None, "y")),
    "all unlike": (P("x", None, "y"), P("y", None, "x"), P(None, ("x", "y"))),
    "replicated query": (P(), P("y", None, "x"), P("y", None, "x")),
}


@pytest.mark.parametrize("name", ODD_SHARDINGS)
@pytest.mark.parametrize("kind", MESH_KINDS)
def test_any_sharding_is_right(kind, name):
    mesh, arrays = make_mesh(kind, x=2, y=4), problem(2)

    def step(query, key, value, cotangent):
        loss = lambda *inputs: (causal(*inputs) * cotangent).sum()  # noqa: E731
        return dict(zip(TOKENS, jax.grad(loss, (0, 1, 2))(query, key, value), strict=True))

    with jax.set_mesh(mesh):
        placed = put(mesh, arrays, (*ODD_SHARDINGS[name], P()))
        assert_causal_results(jax.jit(step)(*placed), arrays)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_devices_that_cut_across_groups_of_heads(kind):
    mesh, arrays = make_mesh(kind, x=2, y=4), problem(3, heads=12)
    placed = put(mesh, arrays, (BY_BATCH_AND_HEADS, P("x"), P("x"), BY_BATCH_AND_HEADS))
    assert_causal_results(jax.jit(with_gradients(causal))(*placed), arrays)


def test_cotangent_sharded_unlike_the_query():
    mesh, arrays = make_mesh(x=2, y=4), problem(4)
    placed = put(mesh, arrays, (*[BY_BATCH_AND_HEADS] * 3, P(None, ("y", "x"))))
    assert_causal_results(jax.jit(with_gradients(causal))(*placed), arrays)


def test_uneven_tiles():
    mesh = make_mesh(x=2, y=4)
    query, key, value = tokens(F32, batch=3, queries=10, heads=6, size=SIZE)
    arrays = (query, key, value, cotangents(query, value)[0])
    for spec in (BY_BATCH_AND_HEADS, P(None, "y")):

        def attention(*inputs, sharding=NamedSharding(mesh, spec)):  # noqa: B008
            return causal(*jax.lax.with_sharding_constraint(inputs, sharding))

        assert_causal_results(jax.jit(with_gradients(attention))(*arrays), arrays)


def test_program_with_two_meshes():
    arrays, other = problem(8), NamedSharding(make_mesh(z=8), P(None, None, "z"))
    placed = put(make_mesh(x=2, y=4), arrays, (BY_BATCH_AND_HEADS,) * 4)
    results = jax.jit(with_gradients(causal), out_shardings=other)(*placed)
    assert_causal_results(results, arrays)


@pytest.mark.usual("cpu-auto-queries", "cpu-explicit-heads", "xla-auto-queries")
@pytest.mark.parametrize(
    ("backend", "kind", "split", "window_is_traced"),
    [
        ("cpu", "auto", "heads", False),
        ("cpu", "auto", "queries", True),
        ("cpu", "explicit", "heads", True),
        ("cpu", "explicit", "queries", False),
        ("xla", "auto", "queries", False),
        ("xla", "explicit", "heads", True),
    ],
)
def test_every_option_under_sharding(backend, kind, split, window_is_traced):
    """Offsets, lengths and dropout's pattern must follow the global indices."""
    mesh = make_mesh(kind, x=2, y=4)
    spec = BY_BATCH_AND_HEADS if split == "heads" else P(None, "y", "x")
    query, key, value, cotangent = problem(4)
    lse_cotangent = cotangents(query, value)[1]
    moving = dict(
        query=query,
        key=key,
        value=value,
        bias=normal(6, (1, HEADS, LENGTH, LENGTH)),
        scale=np.float32(0.4),
        sinks=normal(7, (HEADS,)),
        alibi_slopes=normal(8, (HEADS,), deviation=0.1),
    )
    fixed = dict(
        mask=coin(9, (BATCH, 1, 1, LENGTH), 0.9),
        query_offset=int32(0, 2, -1, 5),
        query_seq_lengths=int32(16, 9, 3, 14),
        key_value_seq_lengths=int32(12, 16, 16, 15),
        segment_ids=runs((16,), (5, 11), (9, 7), (1, 15)),
        dropout_key=jax.random.key(3),
    )
    static = dict(softcap=4.0, dropout_rate=0.25)
    (fixed if window_is_traced else static)["local_window_size"] = (7, 2)

    @jax.jit
    def step(moving, fixed, cotangent, lse_cotangent):
        (output, lse), pullback = jax.vjp(
            lambda moving: jaxflash.dot_product_attention(
                **moving, **fixed, **static, implementation=backend, return_residual=True
            ),
            moving,
        )
        return {"output": output, "lse": lse, **pullback((cotangent, lse_cotangent))[0]}

    specs = {name: spec if name in TOKENS else P() for name in DIFFERENTIABLE}
    placed = put(mesh, (moving, fixed, cotangent, lse_cotangent), (specs, P(), spec, spec))
    expected = expect(**moving, **fixed, **static, lse_cotangent=lse_cotangent)
    assert_all_close(jax.device_get(step(*placed)), expected)


@pytest.mark.usual("explicit", on="xla")
@pytest.mark.backends("cpu", "xla")
@pytest.mark.parametrize("kind", MESH_KINDS)
def test_options_add_no_collective(backend, kind):
    mesh = make_mesh(kind, x=2, y=4)
    arrays = put(mesh, problem(4), (BY_BATCH_AND_HEADS,) * 4)
    options = dict(
        bias=(normal(6, (1, HEADS, LENGTH, LENGTH)), P(None, "y")),
        mask=(coin(7, (BATCH, 1, LENGTH, LENGTH)), P("x")),
        segment_ids=(np.zeros((BATCH, LENGTH), np.int32), P("x")),
        key_value_seq_lengths=(int32(1, 2, 3, 4), P()),
        local_window_size=(int32(7, 2), P()),
        scale=(normal(9, (BATCH, 1, 1, 1)), P("x")),
        sinks=(normal(8, (HEADS,)), P()),
        dropout_key=(jax.random.key(0), P()),
    )

    @jax.jit
    def step(arrays, options):
        attention = functools.partial(causal, implementation=backend, dropout_rate=0.1, **options)
        return with_gradients(attention)(*arrays)

    placed = {name: put(mesh, *pair) for name, pair in options.items()}
    assert collectives(step.lower(arrays, placed).compile().as_text()) == []


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_eager_call_on_sharded_arrays(kind):
    mesh, arrays = make_mesh(kind, x=2, y=4), problem(4)
    with jax.set_mesh(mesh):
        results = with_gradients(causal)(*put(mesh, arrays, (BY_BATCH_AND_HEADS,) * 4))
    assert_causal_results(results, arrays)
    assert results["key"].sharding.is_equivalent_to(NamedSharding(mesh, BY_BATCH_AND_HEADS), 4)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_vmap_over_a_sharded_axis(kind):
    mesh, arrays = make_mesh(kind, x=2, y=4), problem(4)
    placed = put(mesh, arrays, (BY_BATCH_AND_HEADS,) * 4)
    compiled = jax.jit(with_gradients(jax.vmap(causal))).lower(*placed).compile()
    assert collectives(compiled.as_text()) == []
    assert_causal_results(compiled(*placed), arrays)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_vmap_over_a_sharded_axis_that_the_keys_lack(kind):
    mesh, (query, key, value, cotangent) = make_mesh(kind, x=2, y=4), problem(4)
    specs = (BY_BATCH_AND_HEADS, P(None, "y"), P(None, "y"), BY_BATCH_AND_HEADS)
    step = jax.vmap(with_gradients(causal), (0, None, None, 0))
    with jax.set_mesh(mesh):
        results = jax.jit(step)(*put(mesh, (query, key[0], value[0], cotangent), specs))
    repeated = [np.broadcast_to(array[0], array.shape) for array in (key, value)]
    assert_causal_results(results, (query, *repeated, cotangent))


@pytest.mark.backends("cpu", "xla")
def test_scan_inside_shard_map(backend):
    """The keys do not vary over the axis that shards the query's heads."""
    mesh, arrays, split = make_mesh(x=2, y=4), problem(1), SPLITS["one key head"]

    @jax.shard_map(mesh=mesh, in_specs=(split.query, P("x"), P("x")), out_specs=split.query)
    def attention(query, key, value):
        def layer(total, weight):
            return total + weight * causal(query, key, value, implementation=backend), None

        return jax.lax.scan(layer, 0 * query, np.float32([0.5, 0.5]))[0]

    assert_causal_results(jax.jit(with_gradients(attention))(*arrays), arrays)


def test_pmap():
    query, key, value = tokens(F32, batch=8, queries=LENGTH, size=SIZE)
    arrays = (query, key, value, cotangents(query, value)[0])
    devices = jax.devices("cpu")
    assert_causal_results(jax.pmap(with_gradients(causal), devices=devices)(*arrays), arrays)
    assert_causal_results(with_gradients(jax.pmap(causal, devices=devices))(*arrays), arrays)


def test_second_order_under_sharding(x64):
    arrays = problem(4, np.float64)

    @jax.jit
    def derivatives(query, key, value, direction):
        def loss(query, key):
            return (causal(query, key, value) ** 2).sum()

        tangent = jax.jvp(lambda query: causal(query, key, value), (query,), (direction,))[1]
        return tangent, jax.jvp(jax.grad(loss, (0, 1)), (query, key), (direction, value))[1]

    expected = jax.device_get(derivatives(*arrays))
    for kind in MESH_KINDS:
        with jax.set_mesh(mesh := make_mesh(kind, x=2, y=4)):
            actual = jax.device_get(derivatives(*put(mesh, arrays, (P(None, "x", "y"),) * 4)))
        for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-11, err_msg=kind)


@pytest.mark.covering
@pytest.mark.parametrize("spec", [P(None, "y"), P("y")], ids=["heads", "tokens"])
@pytest.mark.parametrize("kind", MESH_KINDS)
def test_varlen_under_sharding(kind, spec):
    mesh, arrays = make_mesh(kind, x=2, y=4), problem(4)
    offsets = (int32(0, 3, 3, 14), int32(0, 6, 8, 16))

    @jax.jit
    def step(arrays, offsets):
        attention = lambda *inputs: jaxflash.varlen_attention(*inputs, *offsets, is_causal=True)  # noqa: E731
        return with_gradients(attention)(*arrays)

    results = step(put(mesh, [array[0] for array in arrays], [spec] * 4), offsets)
    expected = expect(
        *(array[:1] for array in arrays[:3]),
        cotangent=arrays[3][:1],
        is_causal=True,
        segment_ids=(runs((3, 0, 11, 2)), runs((6, 2, 8))),
        query_offset=np.repeat(int32(3, 2), (3, 13))[None],
    )
    assert_all_close({name: np.asarray(array)[None] for name, array in results.items()}, expected)


@pytest.mark.parametrize("empty", ["queries", "keys"])
@pytest.mark.parametrize("kind", MESH_KINDS)
def test_empty_arrays(kind, empty):
    mesh, spec = make_mesh(kind, x=2, y=4), P("x", "y")
    query, key, value = tokens(F32, **{"queries": 8, "keys": 8, empty: 0}, size=SIZE)
    step = jax.jit(with_gradients(functools.partial(causal, query_offset=0)))
    results = step(*put(mesh, (query, key, value, query), (spec,) * 4))
    for name, array in dict(output=query, query=query, key=key, value=value).items():
        np.testing.assert_array_equal(results[name], np.zeros_like(array), strict=True)


def test_jax_without_the_private_names_warns_and_is_right(monkeypatch):
    monkeypatch.setattr(jaxflash._core.jax_private, "CAN_PARTITION", False)
    arrays = problem(4)
    placed = put(make_mesh(x=2, y=4), arrays, (BY_BATCH_AND_HEADS,) * 4)
    with pytest.warns(UserWarning, match="cannot split attention over Auto mesh axes"):
        assert_causal_results(jax.jit(with_gradients(causal))(*placed), arrays)
