"""Functions and the arrays that they capture, under JAX's transformations and on meshes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxflash
from tests.support.cases import (
    BF16,
    F32,
    F64,
    assert_all_close,
    cotangents,
    expect,
    int32,
    normal,
    tokens,
)
from tests.support.mods import (
    attention,
    captured,
    expected_of,
    functions,
    grid,
    place,
    put,
    summed_into,
    with_gradients,
)
from tests.support.programs import collectives, lowered_text, make_mesh, native_calls

ARRAYS = (*tokens(F32, 2, 16, heads=4, key_heads=2, size=8), *captured(2, 4, 16))


@pytest.mark.parametrize("mapped", [(0, 1, 2), (3,), (4,)], ids=["tokens", "table", "keeps"])
def test_vmap_keeps_the_callers_indices(mapped):
    examples = [ARRAYS, [x[::-1] if i in mapped else x for i, x in enumerate(ARRAYS)]]
    stacked = [
        np.stack(x) if i in mapped else x[0] for i, x in enumerate(zip(*examples, strict=True))
    ]
    axes = [0 if i in mapped else None for i in range(5)]
    actual = jax.jit(jax.vmap(with_gradients(attention), axes))(*stacked)
    for index, example in enumerate(examples):
        assert_all_close({name: x[index] for name, x in actual.items()}, expected_of(*example))


@pytest.mark.numerics
def test_check_grads_through_captured_arrays(x64):
    """A hidden pair has NaN for its value and its slopes."""
    query, key, value = tokens(F64, 1, 6, size=2)

    @jax.jit
    def attend(query, table, gain):
        def score_mod(score, b, h, q_idx, kv_idx):
            distance = jnp.log((q_idx - kv_idx + 1).astype(F64))
            return jax.nn.softplus(gain * score) * table[h, q_idx - kv_idx] + gain * distance

        return jaxflash.dot_product_attention(
            query, key, value, is_causal=True, score_mod=score_mod
        )

    check_grads(attend, (query, normal(6, (2, 4), F64), np.float64(0.7)), order=2)


@jax.custom_jvp
def doubled_tangent(x):
    return x


@jax.custom_vjp
def tripled_cotangent(x):
    return x


doubled_tangent.defjvp(lambda primals, tangents: (doubled_tangent(*primals), 2 * tangents[0]))
tripled_cotangent.defvjp(lambda x: (x, None), lambda _, cotangent: (3 * cotangent,))


@pytest.mark.parametrize(("function", "factor"), [(doubled_tangent, 2), (tripled_cotangent, 3)])
def test_custom_derivatives_hold(function, factor):
    """The two have one value, and must not share a compilation."""

    def attend(query, key, value, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score + function(table[kv_idx])

        options = dict(score_mod=score_mod, implementation="xla")
        return jaxflash.dot_product_attention(query, key, value, **options)

    table, j = normal(6, 16), grid(2, 4, 16, 16)[3]
    expected = expect(*ARRAYS[:3], bias=table[j])
    expected["table"] = summed_into(table, j, expected["bias"]).map(lambda x: factor * x)
    assert_all_close(jax.jit(with_gradients(attend))(*ARRAYS[:3], table), expected)


def test_a_scan_over_checkpointed_layers_with_a_table_each():
    def layers(query, key, value, tables, keeps):
        @functools.partial(jax.checkpoint, policy=jaxflash.checkpoint_policy)
        def layer(_, table):
            return None, attention(query, key, value, table, keeps)

        return jax.lax.scan(layer, None, jnp.stack([jax.lax.stop_gradient(-tables), tables]))[1][1]

    assert_all_close(jax.jit(with_gradients(layers))(*ARRAYS), expected_of(*ARRAYS))


def test_fresh_functions_and_new_values_do_not_recompile():
    def attend(prefix, gain):
        length, table = jnp.asarray(prefix), jnp.asarray(gain * normal(6, 16))
        return jaxflash.dot_product_attention(
            *ARRAYS[:3],
            mask_mod=lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) | (kv_idx < length),
            score_mod=lambda score, b, h, q_idx, kv_idx: jax.nn.relu(score) + table[kv_idx],
        )

    def record(event, duration, **_):
        events.append(event)

    first, events = attend(3, 1), []
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        second = attend(9, 2)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert events and not any("backend_compile" in event for event in events)
    assert not np.allclose(first, second)


def test_an_eager_call_passes_the_transfer_guard():
    query, key, value, table = jax.device_put((*ARRAYS[:3], normal(6, 16)))
    with jax.transfer_guard("disallow"):
        output = jaxflash.dot_product_attention(
            query, key, value, score_mod=lambda score, b, h, i, j: score + (2 * table)[j]
        )
    assert_all_close({"output": output}, expect(*ARRAYS[:3], bias=2 * normal(6, 16)))


def test_functions_that_differ_in_one_number_are_told_apart():
    for width in (2, 3):

        def mask_mod(b, h, q_idx, kv_idx, width=width):
            return abs(q_idx - kv_idx) <= width

        output = jaxflash.dot_product_attention(*ARRAYS[:3], mask_mod=mask_mod)
        assert_all_close({"output": output}, expect(*ARRAYS[:3], local_window_size=width))


def test_export():
    exported = jax.export.export(jax.jit(with_gradients(attention)))(*ARRAYS)
    actual = jax.export.deserialize(exported.serialize()).call(*ARRAYS)
    assert_all_close(actual, expected_of(*ARRAYS))


def test_export_with_symbolic_sizes():
    specs = jax.export.symbolic_args_specs(ARRAYS, ["b, t, _, _"] * 3 + ["b, _, _", "b, t"])
    exported = jax.export.export(jax.jit(attention))(*specs)
    assert_all_close({"output": exported.call(*ARRAYS)}, expected_of(*ARRAYS))


def largest_array(text):
    return max(
        np.prod([*map(int, x.split("x"))]) for x in re.findall(r"tensor<([\dx]+)x\w+>", text)
    )


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_no_array_has_every_pair(platform):
    length = 2**14
    shapes = [(1, length, 2, 8)] * 3 + [(1, 2, 11)]
    types = [jax.ShapeDtypeStruct(shape, BF16) for shape in shapes]
    step = jax.grad(lambda *arrays: attention(*arrays).astype(F32).sum(), range(4))
    text = lowered_text(step, *types, jax.ShapeDtypeStruct((1, length), bool), platform=platform)
    assert length <= largest_array(text) <= length**2 // 16


def test_control_flow_copies_no_table_for_each_pair():
    def loss(query, table):
        def mask_mod(b, h, q_idx, kv_idx):
            return jax.lax.cond(q_idx > kv_idx, lambda: table[kv_idx] > 0, lambda: True)

        def score_mod(score, b, h, q_idx, kv_idx):
            score = jax.lax.cond(q_idx > kv_idx, lambda: score + table[kv_idx], lambda: score)
            score = jax.lax.fori_loop(0, 3, lambda n, x: x + table[kv_idx - n], score)
            return score + table[jnp.searchsorted(table, score)]

        options = dict(mask_mod=mask_mod, score_mod=score_mod, implementation="xla")
        return jaxflash.dot_product_attention(query, query, query, **options).sum()

    types = (jax.ShapeDtypeStruct(shape, F32) for shape in ((1, 128, 1, 8), (4096,)))
    assert largest_array(lowered_text(jax.grad(loss, (0, 1)), *types)) <= 16 * 128**2


def test_calls_without_functions_have_none_of_their_operands():
    def attend(*arrays):
        options = dict(mask_mod=None, score_mod=None, block_mask=None, query_offset=int32(1, 2))
        return jaxflash.dot_product_attention(*arrays, **options)

    (call,) = native_calls(lowered_text(attend, *ARRAYS[:3]))
    assert list(call.operands) == ["query", "key", "value"]


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_jit_keeps_the_callers_indices(kind):
    """The batch, the queries and the heads are all split, and so is what the functions index."""
    mesh, offsets = make_mesh(kind, x=2, y=2, z=2), int32(3, 0)
    of_query, of_key = P("x", "y", "z"), P("x", None, "z")
    specs = [of_query, of_key, of_key, P(None, "z"), P("x"), of_query]

    @jax.jit
    def step(*arrays):
        attend = functools.partial(attention, query_offset=offsets)
        return with_gradients(attend)(*arrays[:-1], cotangent=arrays[-1])

    with jax.set_mesh(mesh):
        actual = step(*put(mesh, (*ARRAYS, cotangents(*ARRAYS[::2][:2])[0]), specs))
    assert actual["output"].sharding.shard_shape((2, 16, 4, 8)) == (1, 8, 2, 8)
    assert_all_close(actual, expected_of(*ARRAYS, query_offset=offsets))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_forward_pass_sends_nothing(kind):
    mesh = make_mesh(kind, x=2, y=2)
    with jax.set_mesh(mesh):
        arrays = put(mesh, ARRAYS, [P("x", None, "y")] * 3 + [P()] * 2)
        assert collectives(jax.jit(attention).lower(*arrays).compile().as_text()) == []


def test_a_function_indexes_what_explicit_axes_shard():
    """JAX itself refuses both of these."""
    mesh = make_mesh("explicit", x=2)

    def attend(query, key, value, table, keeps):
        def score_mod(score, b, h, q_idx, kv_idx):
            biases = table[tuple(index[None] for index in place(b, h, q_idx, kv_idx))]
            return jax.nn.relu(score) - jax.nn.relu(-score) + biases[0]

        def mask_mod(b, h, q_idx, kv_idx):
            return keeps[b][kv_idx] & ((q_idx - kv_idx + h) % 3 != 0)

        options = dict(mask_mod=mask_mod, score_mod=score_mod)
        return jaxflash.dot_product_attention(query, key, value, **options)

    step = jax.jit(lambda *x: with_gradients(attend)(*x[:-1], cotangent=x[-1]))
    with jax.set_mesh(mesh):
        actual = step(*put(mesh, (*ARRAYS, cotangents(*ARRAYS[::2][:2])[0]), [P("x")] * 6))
    assert_all_close(actual, expected_of(*ARRAYS))


def rough(query, key, value, table, keeps, **options):
    """A custom rule, control flow and a 64-bit index, none of which changes a logit."""

    def score_mod(score, b, h, q_idx, kv_idx):
        def bias():
            return table[b, h, (q_idx - kv_idx).astype(int).clip(-5, 5) + 5]

        same = jax.lax.cond(
            q_idx > 3, lambda: jax.nn.relu(score) - jax.nn.relu(-score), lambda: score
        )
        return jax.lax.fori_loop(0, 2, lambda _, total: total + bias() / 2, same)

    def mask_mod(b, h, q_idx, kv_idx):
        return keeps[b, kv_idx] & ((q_idx - kv_idx + h) % 3 != 0)

    return jaxflash.dot_product_attention(
        query, key, value, mask_mod=mask_mod, score_mod=score_mod, implementation="xla", **options
    )


@pytest.mark.usual("explicit")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_any_function_on_a_mesh(x64, kind):
    mesh = make_mesh(kind, x=2)
    specs = [P("x")] * 3 + [P(), P(), P("x")]
    step = jax.jit(lambda *x: with_gradients(rough)(*x[:-1], cotangent=x[-1]))
    with jax.set_mesh(mesh):
        actual = step(*put(mesh, (*ARRAYS, cotangents(*ARRAYS[::2][:2])[0]), specs))
    assert_all_close(actual, expected_of(*ARRAYS))


@pytest.mark.parametrize("attend", [attention, rough], ids=["plain", "rough"])
def test_shard_map_sums_a_shared_tables_gradient(attend):
    """Within it, the caller's b is each device's own."""
    query, key, value, table, keeps = ARRAYS
    mesh, specs = make_mesh(x=2), (P("x"),) * 3 + (P(), P("x"))
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=P("x"))
    actual = jax.jit(with_gradients(mapped))(query, key, value, table[:1], keeps)
    expected = expected_of(query, key, value, table[[0, 0]], keeps)
    expected["table"] = expected["table"].map(lambda x: x.sum(0, keepdims=True))
    assert_all_close(actual, expected)


def test_a_function_may_ask_for_its_devices_index():
    def local(query, key, value):
        def mask_mod(b, h, q_idx, kv_idx):
            return kv_idx <= q_idx + 8 * jax.lax.axis_index("x")

        return jaxflash.dot_product_attention(query, key, value, mask_mod=mask_mod)

    specs = dict(in_specs=(P(None, "x"), P(), P()), out_specs=P(None, "x"))
    output = jax.jit(jax.shard_map(local, mesh=make_mesh(x=2), **specs))(*ARRAYS[:3])
    assert_all_close({"output": output}, expect(*ARRAYS[:3], is_causal=True))


def test_pmap():
    actual = jax.pmap(with_gradients(attention))(*(x[:, None] for x in ARRAYS))
    for index in range(2):
        expected = expected_of(*(x[index, None] for x in ARRAYS))
        assert_all_close({name: np.asarray(x)[index] for name, x in actual.items()}, expected)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_decoding(kind):
    mesh, (query, key, value, table, keeps) = make_mesh(kind, x=2, y=2), ARRAYS

    def decode(query, key_cache, value_cache, table, keeps):
        pages, options = (int32(0, 1)[:, None], int32(16, 16)), functions(table, keeps)
        return jaxflash.paged_attention(query, key_cache, value_cache, *pages, **options)

    specs = [P("x", None, "y"), P(None, None, "y"), P(None, None, "y"), P(), P()]
    with jax.set_mesh(mesh):
        output = jax.jit(decode)(*put(mesh, (query[:, -1:], *ARRAYS[1:]), specs))
    expected = expected_of(query[:, -1:], key, value, table, keeps, query_offset=15)
    assert_all_close({"output": output}, expected)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_varlen(kind):
    mesh, offsets = make_mesh(kind, x=2, y=2), int32(0, 16, 32)
    packed = [array.reshape(32, -1, 8) for array in ARRAYS[:3]]

    def attend(query, key, value, table, keeps):
        options = functions(table, keeps)
        return jaxflash.varlen_attention(query, key, value, offsets, offsets, **options)

    specs = [P("x", "y"), P(None, "y"), P(None, "y"), P(), P()]
    with jax.set_mesh(mesh):
        output = jax.jit(attend)(*put(mesh, (*packed, *ARRAYS[3:]), specs))
    assert_all_close(
        {"output": np.reshape(jax.device_get(output), (2, 16, 4, 8))}, expected_of(*ARRAYS)
    )
