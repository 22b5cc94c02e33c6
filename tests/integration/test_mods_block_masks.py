"""`BlockMask`: its three sources, its life as a pytree, and what it prints."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxflash
from jaxflash import BlockMask, create_block_mask, patterns
from tests.support.cases import F32, assert_all_close, coin, expect, int32, run, tokens
from tests.support.mods import grid, put, visible
from tests.support.programs import make_mesh

each_route = pytest.mark.parametrize("implementation", [None, "xla"])
SIZES = 2, 4, 40, 70  # B, N, T and S


def expanded(blocks, block_size, sizes=SIZES):
    _, heads, queries, keys = sizes
    pairs = blocks.repeat(block_size[0], 2).repeat(block_size[1], 3)[..., :queries, :keys]
    return np.broadcast_to(pairs.repeat(heads // blocks.shape[1], 1), sizes)


def prefixes(lengths, sizes=SIZES, offset=0):
    b, _, i, j = grid(*sizes, offset)
    return j < np.maximum(i + 1, np.asarray(lengths)[b])


@each_route
@pytest.mark.numerics
def test_blocks_for_each_key_head_have_gradients_beside_other_masks(implementation):
    """The offset moves the function's positions, and not the blocks."""
    arrays, blocks = tokens(F32, 2, 140, 70, 4, 2, 8), coin(8, (2, 2, 9, 3), 0.7)
    options = dict(query_offset=int32(-20, 5), local_window_size=(100, 30))
    actual = run(
        implementation,
        *arrays,
        block_mask=BlockMask.from_blocks(blocks, block_size=(16, 32)),
        mask_mod=lambda b, h, q_idx, kv_idx: (q_idx + kv_idx) % 3 != 0,
        **options,
    )
    _, _, i, j = grid(2, 4, 140, 70, options["query_offset"])
    mask = expanded(blocks, (16, 32), (2, 4, 140, 70)) & ((i + j) % 3 != 0)
    assert_all_close(actual, expect(*arrays, mask=mask, **options))


@each_route
@pytest.mark.parametrize("shape", [(1, 1), (1, 4)], ids=str)
def test_blocks_broadcast(shape, implementation):
    blocks = coin(8, (*shape, 3, 5))
    mask = BlockMask.from_blocks(blocks, block_size=16)
    found = visible(*SIZES, block_mask=mask, query_offset=7, implementation=implementation)
    np.testing.assert_array_equal(found, expanded(blocks, (16, 16)))


def test_indices_in_any_order_with_repeats_and_skips():
    indices = np.array([[4, 0, 4, 2], [-1, 5, 2**40 + 1, 1], [-5, -(2**40), 2**31 - 1, 6]])
    blocks = np.array([[1, 0, 1, 0, 1], [0, 1, 0, 0, 0], [0, 0, 0, 0, 0]], bool)[None, None]
    arrays = tokens(F32, 2, 40, 70, size=8)

    def attend(mask):
        return jaxflash.dot_product_attention(*arrays, block_mask=mask)

    mask = BlockMask.from_indices(indices[None, None], block_size=16)
    error, output = jax.jit(checkify.checkify(attend, checkify.index_checks))(mask)
    assert error.get() is None
    expected = expect(*arrays, mask=expanded(blocks, (16, 16), (2, 2, 40, 70)))
    assert_all_close({"output": output}, expected)


def test_no_indices():
    mask = BlockMask.from_indices(np.zeros((1, 1, 3, 0), int), block_size=16)
    assert not visible(*SIZES, block_mask=mask).any() and mask.density == 0


def test_a_model_chooses_its_blocks_in_each_step():
    """Under `vmap`, with no gradient through the choice."""
    query, key, value = tokens(F32, 2, 32, 64, size=8)

    def loss(query, key, value):
        means = [x.reshape(-1, 16, 2, 8).mean(1) for x in (query, key)]
        indices = jax.lax.top_k(jnp.einsum("tnh,snh->nts", *means), 2)[1]
        mask = BlockMask.from_indices(indices[None], block_size=16)
        return jaxflash.dot_product_attention(query, key, value, block_mask=mask).sum()

    means = [x.reshape(2, -1, 16, 2, 8).mean(2) for x in (query, key)]
    scores = np.einsum("btnh,bsnh->bnts", *means)
    mask = expanded(scores >= np.sort(scores)[..., -2:-1], (16, 16), (2, 2, 32, 64))
    expected = expect(query, key, value, mask=mask, cotangent=np.ones_like(query))
    assert_all_close({"query": jax.jit(jax.vmap(jax.grad(loss)))(query, key, value)}, expected)


@pytest.mark.parametrize(
    ("kind", "implementation"), [("auto", None), ("explicit", None), ("auto", "xla")]
)
def test_sharded_queries_and_heads_keep_their_blocks(kind, implementation):
    """Each device's first query lies within a block."""
    mesh, arrays = make_mesh(kind, x=2, y=2, z=2), tokens(F32, 2, 40, 70, 4, 2, 8)
    indices = np.random.default_rng(0).integers(0, 5, (2, 2, 3, 2))

    @jax.jit
    def attend(query, key, value, indices):
        mask = BlockMask.from_indices(indices, block_size=16)
        options = dict(block_mask=mask, query_offset=int32(3, 9), implementation=implementation)
        return jaxflash.dot_product_attention(query, key, value, **options)

    specs = [P("x", "y", "z"), P("x", None, "z"), P("x", None, "z"), P("x", "z")]
    with jax.set_mesh(mesh):
        output = attend(*put(mesh, (*arrays, indices), specs))
    blocks = (indices[..., None] == np.arange(5)).any(-2)
    assert_all_close({"output": output}, expect(*arrays, mask=expanded(blocks, (16, 16))))


def test_shard_map_and_export_with_symbolic_sizes():
    arrays, indices = tokens(F32, 2, 32, size=8), int32(1, 0, -1, 1).reshape(2, 1, 2, 1)

    def attend(query, key, value, indices):
        mask = BlockMask.from_indices(indices, block_size=16)
        return jaxflash.dot_product_attention(query, key, value, block_mask=mask)

    mapped = jax.shard_map(attend, mesh=make_mesh(x=2), in_specs=P("x"), out_specs=P("x"))
    shapes = ["b, 16 * t, _, _"] * 3 + ["b, _, t, _"]
    specs = jax.export.symbolic_args_specs((*arrays, indices), shapes)
    exported = jax.export.deserialize(jax.export.export(jax.jit(attend))(*specs).serialize())
    expected = expect(*arrays, mask=expanded(indices == [0, 1], (16, 16), (2, 2, 32, 32)))
    for function in (jax.jit(mapped), exported.call):
        assert_all_close({"output": function(*arrays, indices)}, expected)


def test_a_mask_of_a_function_passes_through_jit_and_does_not_recompile():
    arrays, traces = tokens(F32, 2, 40, 70, size=8), []

    @jax.jit
    def attend(mask):
        traces.append(mask)
        return jaxflash.flax_attention(*arrays, block_mask=mask)

    for lengths, offsets in ((int32(9, 50), int32(0, 30)), (int32(60, 0), int32(4, -4))):
        function = patterns.prefix_lm(lengths)
        mask = copy.deepcopy(create_block_mask(function, 2, None, 40, 70, query_offset=offsets))
        pairs = prefixes(lengths, (2, 2, 40, 70), offsets)
        assert_all_close({"output": attend(mask)}, expect(*arrays, mask=pairs))
        assert mask.density == pairs.mean()
    assert len(traces) == 1


def test_a_mask_of_a_function_lends_its_offset_and_joins_mask_mod():
    mask = create_block_mask(patterns.prefix_lm(35), None, 4, 40, 70, query_offset=30)
    found = visible(*SIZES, block_mask=mask, mask_mod=lambda b, h, q_idx, kv_idx: q_idx % 4 != h)
    _, h, i, _ = grid(*SIZES, 30)
    np.testing.assert_array_equal(found, prefixes((35, 35), offset=30) & (i % 4 != h))


def test_a_stack_of_masks_feeds_a_scan():
    arrays, lengths = tokens(F32, 2, 20, size=8), int32(4, 15)
    masks = jax.vmap(lambda n: create_block_mask(patterns.prefix_lm(n), None, None, 20, 20))(
        lengths
    )
    assert repr(masks) == "BlockMask(shape=(None, None, 20, 20))"
    outputs = jax.lax.map(lambda x: jaxflash.dot_product_attention(*arrays, block_mask=x), masks)
    for output, length in zip(np.asarray(outputs), lengths, strict=True):
        expected = expect(*arrays, mask=prefixes((length,) * 2, (2, 2, 20, 20)))
        assert_all_close({"output": output}, expected)


def test_it_prints_its_density_and_a_picture():
    assert str(create_block_mask(patterns.causal, None, None, 2, 3, query_offset=1)) == (
        "BlockMask(shape=(None, None, 2, 3), density=83.3%)\n████··\n██████"
    )
    blocks = np.array([[[[1, 0, 1], [0, 0, 1]]]], bool)
    assert str(BlockMask.from_blocks(blocks, block_size=(16, 32))) == (
        "BlockMask(block_size=(16, 32), shape=(1, 1, 2, 3), density=50.0%)\n██··██\n····██"
    )
    indices = np.array([[[[2, 0, 2], [-1, 2**31 - 1, 2]]]])
    assert str(BlockMask.from_indices(indices, block_size=16)) == (
        "BlockMask(block_size=(16, 16), shape=(1, 1, 2, 3), density=50.0%)\n██··██\n····██"
    )


def test_a_huge_mask_prints_as_small_a_picture():
    mask = create_block_mask(patterns.causal, None, None, 2**29, 2**29)
    rows = ["██" * row + "▒▒" + "··" * (15 - row) for row in range(16)]
    assert str(mask).splitlines()[1:] == rows and abs(mask.density - 0.5) < 0.002
    far = BlockMask.from_indices(np.full((1, 1, 1000, 1), 2**25 - 1), block_size=16)
    assert far.density == 2**-25 and str(far).splitlines()[1] == "··" * 15 + "░░"


def test_a_mask_of_sharded_arrays_prints():
    mesh, lengths = make_mesh("explicit", x=2), int32(9, 50)
    with jax.set_mesh(mesh):
        mask = create_block_mask(patterns.prefix_lm(*put(mesh, [lengths], [P("x")])), *SIZES)
        assert mask.density == prefixes(lengths).mean()


@pytest.mark.parametrize(
    "mask",
    [
        lambda: create_block_mask(patterns.prefix_lm(jnp.asarray(3)), None, None, 8, 8),
        lambda: BlockMask.from_indices(np.zeros((1, 1, 1, 1), int), block_size=16),
    ],
    ids=["function", "indices"],
)
def test_without_values_it_prints_its_shape_alone(mask):
    traced = []
    jax.eval_shape(traced.append, mask := mask())
    for empty in (*traced, jax.tree.map(lambda _: None, mask), jax.eval_shape(lambda: mask)):
        assert repr(empty).startswith("BlockMask(") and "density" not in repr(empty)
        with pytest.raises(ValueError, match="density needs the values"):
            _ = empty.density
    assert repr(traced[0]) == repr(mask).split(", density")[0] + ")"
