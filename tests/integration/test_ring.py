"""ring_attention's values, gradients and errors, against the unsharded dense reference."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxflash import BlockMask, ring_attention
from tests.support.cases import BF16, DROPOUT_KEY, F16, F32, F64, TOKENS, coin, tokens
from tests.support.programs import make_mesh
from tests.support.rings import (
    LENGTH,
    SLICED,
    check_ring,
    documents,
    ring_mesh,
    small,
    whole,
    with_leading_axis,
    with_shard_map,
)

EVERYTHING = dict(local_window_size=(40, 13), segment_ids=documents(LENGTH), softcap=2.0)
OPTIONS = {
    "full": {},
    "causal": dict(is_causal=True),
    "window within a slice": dict(local_window_size=(3, 0)),
    "window both ways": dict(local_window_size=(25, 30)),
    "packed": dict(is_causal=True, segment_ids=documents(LENGTH)),
    "everything": EVERYTHING,
}


@pytest.mark.usual(
    "full-in order",
    "window within a slice-in order",
    "window both ways-in order",
    "packed-in order",
    "everything-zigzag",
)
@pytest.mark.numerics
@pytest.mark.parametrize("zigzag", [False, True], ids=["in order", "zigzag"])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, zigzag):
    check_ring(whole(with_shard_map(), zigzag=zigzag), *small(F32), **OPTIONS[name])


@pytest.mark.usual("bfloat16", "float64")
@pytest.mark.numerics
@pytest.mark.parametrize("dtype", [BF16, F16, F64], ids=str)
def test_dtypes(dtype):
    check_ring(whole(with_shard_map()), *small(dtype), is_causal=True)


@pytest.mark.numerics
@pytest.mark.parametrize(("size", "zigzag"), [(1, False), (1, True), (2, False), (3, True)])
def test_small_rings(size, zigzag):
    check_ring(whole(with_shard_map(ring_mesh(size)), zigzag=zigzag), *small(F32), is_causal=True)


def test_plain_jax_steps():
    check_ring(whole(with_shard_map(), implementation="xla"), *small(F32), **EVERYTHING)


@pytest.mark.usual("88-24-False")
@pytest.mark.numerics
@pytest.mark.parametrize(("queries", "keys", "zigzag"), [(32, 80, True), (88, 24, False)])
def test_unequal_lengths_and_scattered_ids(queries, keys, zigzag):
    ids = tuple(coin(n, (2, n)).astype(np.int32) - coin(1, (2, n), 0.1) for n in (queries, keys))
    arrays = small(F32, queries=queries, keys=keys)
    ring = whole(with_shard_map(), zigzag=zigzag)
    check_ring(ring, *arrays, local_window_size=(20, 5), segment_ids=ids)


@pytest.mark.numerics
@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_arrays(empty):
    arrays = small(F32, **{"keys": LENGTH, empty: 0})
    check_ring(whole(with_leading_axis(jax.vmap, 4)), *arrays, is_causal=True)


@pytest.mark.numerics
@pytest.mark.parametrize("wrt", [("query",), ("value",)], ids="".join)
def test_some_gradients(wrt):
    check_ring(whole(with_shard_map()), *small(F32), wrt=wrt, local_window_size=20)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_replicated_scale_gets_the_sum_of_its_gradients(check_vma):
    def function(query, key, value, scale, **options):
        def on_device(query, key, value, scale):
            return ring_attention(query, key, value, axis_name="ring", scale=scale, **options)

        specs = dict(in_specs=(*[SLICED] * 3, P()), out_specs=SLICED, check_vma=check_vma)
        return jax.shard_map(on_device, mesh=ring_mesh(), **specs)(query, key, value, scale)

    scale = np.array(0.3, F32)
    check_ring(function, *small(F32), wrt=(*TOKENS, "scale"), scale=scale, is_causal=True)


@pytest.mark.parametrize(
    "wrap",
    [
        with_shard_map(check_vma=False),
        with_leading_axis(partial(jax.pmap, devices=jax.devices("cpu")), 8),
        with_leading_axis(jax.vmap, 4),
    ],
    ids=["shard_map without check_vma", "pmap", "vmap"],
)
def test_ways_to_bind_the_axis(wrap):
    check_ring(whole(wrap), *small(F32), is_causal=True, segment_ids=documents(LENGTH))


def cube(axis_type="auto"):
    return make_mesh(axis_type, data=2, ring=2, model=2)


def test_beside_data_and_tensor_parallelism():
    wrap = with_shard_map(cube(), P("data", "ring", "model"))
    check_ring(whole(wrap), *small(F32), is_causal=True)


@pytest.mark.parametrize("axis_type", ["auto", "explicit"])
def test_other_mesh_axes_left_to_jit(axis_type):
    mesh = cube(axis_type)
    ring = whole(with_shard_map(mesh, axis_names={"ring"}))
    constrain = jax.lax.with_sharding_constraint if axis_type == "auto" else jax.reshard

    def function(query, key, value, **options):
        split = NamedSharding(mesh, P("data", "ring", "model"))
        results = ring(*constrain((query, key, value), split), **options)
        return constrain(results, NamedSharding(mesh, P()))

    with jax.set_mesh(mesh):
        check_ring(function, *small(F32), is_causal=True)


def test_one_ring_over_two_mesh_axes():
    axes = ("ring", "model")
    check_ring(whole(with_shard_map(cube(), P("data", axes)), axes), *small(F32), is_causal=True)


def test_one_key_head_shared_by_devices_that_split_the_heads():
    split, shared = P("data", "ring", "model"), P("data", "ring")
    specs = dict(in_specs=(split, shared, shared, None), out_specs=split)
    ring = whole(partial(jax.shard_map, mesh=cube(), **specs))
    check_ring(ring, *small(F32, key_heads=1), is_causal=True)


def test_no_batch_axis():
    def wrap(on_device):
        def unbatched(*arrays):
            results = on_device(*jax.tree.map(lambda x: x[0], arrays))
            return jax.tree.map(lambda x: x[None], results)

        return with_shard_map(ring_mesh(2))(unbatched)

    check_ring(whole(wrap), *small(F32, batch=1), segment_ids=documents(LENGTH)[:1])


@pytest.mark.gpu
@pytest.mark.parametrize("one", [True, False], ids=["a ring of one", "four places under vmap"])
def test_on_a_gpu(one, device):
    wrap = with_shard_map(Mesh([device], "ring")) if one else with_leading_axis(jax.vmap, 4)
    dtype = BF16 if device.compute_capability == "9.0" else F32
    arrays = tokens(dtype, queries=640, heads=4, key_heads=2)
    check_ring(whole(wrap, zigzag=one), *arrays, is_causal=True, segment_ids=documents(640))


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        ({}, dict(axis_name="other"), ValueError, "'other', which none binds.*inside shard_map"),
        ({}, dict(axis_name=None), TypeError, "axis_name must be an axis's name"),
        ({}, dict(axis_name=["ring"]), TypeError, "axis_name must be an axis's name"),
        ({}, dict(axis_name=("ring", "data")), ValueError, r"mesh's order, \('data', 'ring'\)"),
        ({}, dict(zigzag="yes"), TypeError, "zigzag must be True or False"),
        (
            dict(queries=7, keys=8),
            dict(zigzag=True),
            ValueError,
            "query must .* even length, got 7",
        ),
        (dict(keys=7), dict(zigzag=True), ValueError, "key must have an even length, got 7"),
        ({}, dict(local_window_size=(-1, 0)), ValueError, "-1 is None here"),
        ({}, dict(segment_ids=documents(2 * LENGTH)), ValueError, r"segment_ids .*\(2, 96\)"),
        (dict(key_heads=3), {}, ValueError, "must be a multiple of key's heads"),
        ({}, dict(bias=np.ones(LENGTH)), TypeError, "takes no bias.*score_mod"),
        ({}, dict(mask=np.ones(LENGTH, bool)), TypeError, "takes no mask.*mask_mod"),
        ({}, dict(descale=(1, 1, 1)), TypeError, "takes no descale"),
        (
            dict(queries=48),
            dict(zigzag=True, dropout_rate=0.1, dropout_key=DROPOUT_KEY),
            ValueError,
            "with dropout_rate.*multiple of 32, got 48",
        ),
        (
            {},
            dict(block_mask=BlockMask.from_blocks(np.ones((1, 1, 6, 6), bool), block_size=16)),
            ValueError,
            "for 192 queries and 192 keys",
        ),
    ],
)
def test_errors(sizes, options, error, message):
    call = partial(ring_attention, **{"axis_name": "ring", **options})
    with pytest.raises(error, match=message):
        jax.eval_shape(with_shard_map(cube(), P())(call), *small(F32, **sizes))


@pytest.mark.parametrize(
    ("length", "error", "message"),
    [
        (2**29, ValueError, "whole sequence may be no longer than"),
        (jax.export.symbolic_shape("t")[0], TypeError, "query must have a fixed length"),
    ],
    ids=["too long", "symbolic"],
)
def test_lengths_that_cannot_be_planned(length, error, message):
    ring = jax.vmap(partial(ring_attention, axis_name="ring"), axis_name="ring")
    with pytest.raises(error, match=message):
        jax.eval_shape(ring, *[jax.ShapeDtypeStruct((4, length, 1, 1), F32)] * 3)


def test_no_length_axis():
    ring = jax.vmap(partial(ring_attention, axis_name="ring"), axis_name="ring")
    with pytest.raises(ValueError, match="One head needs an axis too"):
        jax.eval_shape(ring, *[np.zeros((4, 8, 8), F32)] * 3)
