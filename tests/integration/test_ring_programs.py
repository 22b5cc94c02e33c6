"""What a ring's compiled program holds, moves and skips."""

import collections
import itertools
import re
from functools import partial

import jax
import numpy as np
import pytest

import jaxflash
from jaxflash._core.operands import OPEN_WINDOW
from jaxflash._primitives import primitives
from jaxflash._ring.schedule import Schedule
from tests.support.cases import BF16, F32, int32, tokens
from tests.support.programs import collectives, kernel_kinds, kernel_shapes, run_on_eight_devices
from tests.support.rings import ring_mesh, training_step, with_shard_map


def ring(size=8, **options):
    attention = partial(jaxflash.ring_attention, axis_name="ring", **options)
    return with_shard_map(ring_mesh(size))(attention)


def shapes(length, dtype=BF16):
    return [jax.ShapeDtypeStruct((1, length, heads, 64), dtype) for heads in (4, 2, 2)]


def compile_step(function, length, dtype=BF16):
    return jax.jit(training_step(function)).lower(*shapes(length, dtype)).compile()


@pytest.mark.parametrize("zigzag", [False, True])
def test_devices_hold_slices_and_only_pass_them_on(zigzag):
    text = compile_step(ring(is_causal=True, zigzag=zigzag), 8 * 200).as_text()
    assert set(collectives(text)) == {"collective-permute"}
    assert not re.search(r"[\[,]1600[,\]]", text)
    assert set(kernel_kinds(text)) == {"forward", "backward"}
    for _, operands in kernel_shapes(text):
        assert operands[:3] == [(1, 200, 4, 64), (1, 200, 2, 64), (1, 200, 2, 64)]


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_memory_follows_the_slice_and_not_the_sequence(mode):
    def temporaries(size, rows):
        function = ring(size, is_causal=True)
        step = training_step(function) if mode == "reverse" else lambda *x: jax.jvp(function, x, x)
        compiled = jax.jit(step).lower(*shapes(size * rows, F32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    base = temporaries(4, 2048)
    assert temporaries(8, 8192) < 4.1 * base  # 4 times the slice, and 8 times the sequence


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def traced(function):
    return list(equations(jax.make_jaxpr(function)(*shapes(8 * 32)).jaxpr))


def test_the_checkpoint_policy_saves_the_second_trip():
    def forward_kernels(wrap):
        attention = wrap(partial(jaxflash.ring_attention, axis_name="ring"))
        found = traced(with_shard_map()(training_step(attention)))
        return sum(e.primitive.name == "jaxflash_forward" for e in found)

    once = forward_kernels(lambda function: function)
    assert forward_kernels(partial(jax.checkpoint, policy=jaxflash.checkpoint_policy)) == once
    assert forward_kernels(jax.checkpoint) == 2 * once > 0


def test_loops_sum_in_float32_and_no_kernel_waits_for_a_transfer():
    loops = [e for e in traced(training_step(ring())) if e.primitive.name == "scan"]
    carried = [sorted((v.aval.shape[2], v.aval.dtype.name) for v in e.outvars) for e in loops]
    keys = [(2, "bfloat16")] * 2
    assert carried == [
        [*keys, (4, "float32"), *[(32, "float32")] * 2],  # the output, the lse and its remainder
        [*keys, (2, "float32"), (2, "float32"), (4, "float32")],  # the gradients
    ]
    for loop in loops:
        after, seen = collections.defaultdict(set), set()
        for equation in loop.params["jaxpr"].eqns:
            name = equation.primitive.name
            kind = "kernel" if name.startswith("jaxflash") else name
            earlier = set().union(*(after[id(variable)] for variable in equation.invars))
            if kind in ("kernel", "ppermute"):
                assert not earlier & {"kernel", "ppermute"}
                seen.add(kind)
            after.update({id(variable): earlier | {kind} for variable in equation.outvars})
        assert seen == {"kernel", "ppermute"}


@pytest.mark.parametrize(
    ("window", "hops"), [((0, 0), 0), ((32, 0), 1), ((33, 0), 2), ((1, 1), 2), ((None, 0), 7)]
)
def test_keys_travel_no_further_than_the_window(window, hops):
    found = traced(ring(local_window_size=window))
    sends = sum(e.primitive.name == "ppermute" for e in found) // 2  # a key and a value
    repeats = sum(e.params["length"] - 1 for e in found if e.primitive.name == "scan")
    assert sends + repeats == hops


@pytest.mark.numerics
@pytest.mark.parametrize(
    ("options", "ids", "expected"),
    [
        (dict(is_causal=True), None, [1, 2, 3, 4]),
        (dict(is_causal=True, zigzag=True), None, [4, 4, 4, 4]),
        (dict(is_causal=True, zigzag=True), [0] * 8, [9, 9, 9, 9]),
        (dict(local_window_size=2), None, [2, 3, 3, 2]),
        ({}, [0, 0, 0, 1, 2, 2, -1, -1], [2, 2, 1, 0]),
        (
            dict(is_causal=True, query_offset=int32(2), query_seq_lengths=int32(5)),
            None,
            [2, 3, 4, 0],
        ),
    ],
    ids=["causal", "zigzag", "packed zigzag", "window", "documents", "traced bounds"],
)
def test_kernels_that_each_device_runs(monkeypatch, options, ids, expected):
    runs = []

    def counted(kind, kernel, *arguments):
        jax.debug.callback(lambda at: runs.append((kind, int(at))), jax.lax.axis_index("ring"))
        return kernel(*arguments)

    def attention(query, key, value, ids):
        return jaxflash.ring_attention(
            query, key, value, axis_name="ring", segment_ids=ids, **options
        )

    kinds = ("forward_with_remainders", "backward")
    for kind in kinds:
        monkeypatch.setattr(primitives, kind, partial(counted, kind, getattr(primitives, kind)))
    arrays = tokens(F32, batch=1, queries=8, size=3)  # No other test's trace has this shape.
    step = jax.jit(training_step(with_shard_map(ring_mesh(4))(attention)))
    jax.block_until_ready(step(*arrays, ids and np.array([ids], np.int32)))
    jax.effects_barrier()
    for kind in kinds:
        assert [runs.count((kind, device)) for device in range(4)] == expected


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_the_schedule_visits_exactly_the_chunks_that_a_dense_mask_needs(size, zigzag):
    sides = (-3, 0, 1, 4, 9, OPEN_WINDOW)  # An offset can make one negative.
    for (queries, keys), left, right in itertools.product([(4, 4), (2, 6), (6, 2)], sides, sides):
        if left + right < 0:
            continue
        schedule = Schedule("ring", size, queries, keys, zigzag, left, right)
        rows, columns = (np.arange(size * count) for count in (queries, keys))
        if zigzag:
            rows, columns = (jaxflash.to_zigzag(x, ring_size=size, axis=0) for x in (rows, columns))
        ahead = columns - rows[:, None]
        visible = ((-left <= ahead) & (ahead <= right)).reshape(
            size, schedule.chunks, -1, size, schedule.chunks, keys // schedule.chunks
        )
        visited = [
            (device, pair.query_chunk, (device - distance) % size, pair.key_chunk)
            for leg in [range(1), *schedule.legs()]
            for pair, always in schedule.pairs(leg)
            for distance, device in itertools.product(leg, range(size))
            if always or schedule.in_window(schedule.query_offset(device, distance, pair))
        ]
        assert sorted(visited) == list(zip(*visible.any((2, 5)).nonzero(), strict=True))


COMPILE_FOR_EIGHT = """
import jax.numpy as jnp, jaxflash
from tests.support import programs, rings

def attention(query, key, value):
    return jaxflash.ring_attention(query, key, value, axis_name="ring", is_causal=True, zigzag=True)

hopper = devices[0].compute_capability == "9.0"
mesh = programs.make_mesh(devices=devices, ring=8)
sharding = jax.NamedSharding(mesh, rings.SLICED)
dtype = jnp.bfloat16 if hopper else jnp.float32
arrays = [jax.ShapeDtypeStruct((1, 8192, n, 64), dtype, sharding=sharding) for n in (4, 2, 2)]
step = rings.training_step(rings.with_shard_map(mesh)(attention))
print(jax.jit(step).lower(*arrays).compile().as_text())
"""


@pytest.mark.gpu
def test_compiles_for_eight_gpus():
    text = run_on_eight_devices("cuda", COMPILE_FOR_EIGHT)
    assert set(collectives(text)) == {"collective-permute"}
    assert set(kernel_kinds(text)) == {"forward", "backward"}
    assert {operands[0] for _, operands in kernel_shapes(text)} == {(1, 1024, 4, 64)}
