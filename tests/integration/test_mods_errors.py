"""A bad function or block mask is refused while tracing, with its cause."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxflash
from jaxflash import BlockMask, create_block_mask, patterns
from tests.support.cases import BF16, tokens
from tests.support.mods import put
from tests.support.programs import make_mesh

ARRAYS = tokens(BF16, 2, 40, 70, 4, 2, 8)
BLOCKS = np.ones((1, 1, 3, 5), bool)


def trace(function=jaxflash.dot_product_attention, **options):
    jax.eval_shape(lambda: function(*ARRAYS, **options))


@pytest.mark.parametrize("function", [jaxflash.dot_product_attention, jaxflash.flax_attention])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(mask_mod=BLOCKS), TypeError, r"function of \(b, h, q_idx, kv_idx\), got ndarray"),
        (dict(mask_mod=patterns.chunked), TypeError, r"got one of \(size\)"),
        (dict(score_mod=patterns.causal), TypeError, r"function of \(score, b, h, q_idx, kv_idx"),
        (dict(mask_mod=lambda b, h, i, j: i - j), TypeError, "must return a boolean, got int32"),
        (dict(score_mod=lambda x, *_: x > 0), TypeError, "must return a real number, got bool"),
        (dict(score_mod=lambda *_: None), TypeError, "must return a scalar, got NoneType"),
        (dict(score_mod=lambda x, *_: x[None]), ValueError, r"a scalar, got shape \(1,\)"),
        (dict(mask_mod=lambda b, h, i, j: i > 0 and j > 0), TypeError, "cannot branch on them"),
        (dict(mask_mod=lambda b, h, i, j: BLOCKS[b, h, i, j]), TypeError, "with jnp.asarray"),
        (dict(score_mod=lambda x, *_: math.tanh(x)), TypeError, "use jax.numpy"),
        (dict(mask=patterns.causal), TypeError, "Pass it as mask_mod"),
        (dict(bias=lambda x, *_: x), TypeError, "Pass it as score_mod"),
        (dict(block_mask=patterns.causal), TypeError, "Pass a function as mask_mod"),
        (dict(block_mask=BlockMask()), ValueError, "must come from create_block_mask"),
        (dict(mask_mod=patterns.causal, query_offset=2**31 - 9), ValueError, "must fit int32"),
    ],
)
def test_bad_functions(function, options, error, message):
    with pytest.raises(error, match=message):
        trace(function, **options)


@pytest.mark.parametrize("name", ["mask", "mask_mod"])
def test_a_block_mask_in_the_wrong_place(name):
    with pytest.raises(TypeError, match=r"got a BlockMask\. Pass it as (the )?block_mask"):
        trace(**{name: BlockMask.from_blocks(BLOCKS, block_size=16)})


@pytest.mark.parametrize(
    ("function", "array", "block_size", "error", "message"),
    [
        (BlockMask.from_blocks, BLOCKS, 24, ValueError, "a positive multiple of 16"),
        (BlockMask.from_blocks, BLOCKS, (16, 0), ValueError, "a positive multiple of 16"),
        (BlockMask.from_blocks, BLOCKS, (16,) * 3, ValueError, "or a pair of them"),
        (BlockMask.from_blocks, BLOCKS, 16.0, TypeError, "block_size must be a Python int"),
        (BlockMask.from_blocks, 1 * BLOCKS, 16, TypeError, "use BlockMask.from_indices"),
        (BlockMask.from_blocks, BLOCKS[0, 0], 16, ValueError, r"pass blocks\[None, None\]"),
        (BlockMask.from_blocks, BLOCKS, 32, ValueError, r"or K, 2, 3\].*got \(1, 1, 3, 5\)"),
        (BlockMask.from_blocks, BLOCKS.repeat(3, 0), 16, ValueError, "with B = 2"),
        (BlockMask.from_blocks, BLOCKS.repeat(3, 1), 16, ValueError, "N = 4 and K = 2"),
        (BlockMask.from_indices, BLOCKS, 16, TypeError, "indices must have an integer dtype"),
        (BlockMask.from_indices, 1 * BLOCKS, 32, ValueError, r"or K, 2, k\]"),
    ],
)
def test_bad_blocks(function, array, block_size, error, message):
    with pytest.raises(error, match=message):
        trace(block_mask=function(array, block_size=block_size))


@pytest.mark.parametrize(
    ("sizes", "offset", "error", "message"),
    [
        ((2, 4, 40, 71), 0, ValueError, r"made for .* but the call has \(2, 4, 40, 70\)"),
        ((3, None, 40, 70), 0, ValueError, "was made for"),
        ((None, 2, 40, 70), 0, ValueError, "was made for"),
        ((2, 4, None, 70), 0, TypeError, "T must be a Python int"),
        ((2, 4, 40, -1), 0, ValueError, "S must lie between 0 and"),
        ((2, 4, 40, 70), 5, ValueError, "made for query_offset=5, but the call has 30"),
        ((2, 4, 40, 70), np.arange(3), ValueError, "query_offset must have shape"),
    ],
)
def test_a_mask_made_for_another_call(sizes, offset, error, message):
    with pytest.raises(error, match=message):
        mask = create_block_mask(patterns.causal, *sizes, query_offset=offset)
        trace(block_mask=mask, query_offset=30)


def test_a_mask_made_with_wider_types():
    with jax.enable_x64(True):
        mask = create_block_mask(patterns.causal, 2, 4, 40, 70)
    with pytest.raises(ValueError, match="made with jax_enable_x64, which this call lacks"):
        trace(block_mask=mask)


def test_flax_does_not_decode_from_position_zero():
    query, key, value = ARRAYS
    with pytest.raises(ValueError, match="a function of q_idx would place this single query"):
        jaxflash.flax_attention(query[:, :1], key, value, mask=True, mask_mod=patterns.causal)


def test_a_custom_rule_that_closes_over_a_traced_array():
    def attend(gain):
        function = jax.custom_jvp(lambda score: score)
        function.defjvps(lambda tangent, *_: gain * tangent)
        trace(score_mod=lambda score, *_: function(score))

    with pytest.raises(TypeError, match="cannot close over a traced array"):
        jax.eval_shape(attend, 2.0)


def test_a_use_of_a_sharded_array_that_jax_refuses():
    mesh = make_mesh("explicit", x=2)
    with jax.set_mesh(mesh), pytest.raises(TypeError, match="Index it with brackets"):
        (lengths,) = put(mesh, [np.arange(2)], [P("x")])
        trace(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx < jnp.take(lengths, b))


def sorts(b, h, q_idx, kv_idx):
    return jnp.sort(jnp.stack([q_idx, kv_idx]))[0] == kv_idx


@pytest.mark.parametrize(
    "call",
    [
        lambda: trace(mask_mod=sorts),
        lambda: trace(mask_mod=patterns.causal, block_mask=create_block_mask(sorts, 2, 4, 40, 70)),
        lambda: jaxflash.varlen_attention(*(x[0] for x in ARRAYS), [0, 9], [0, 9], mask_mod=sorts),
    ],
    ids=["alone", "joined", "varlen"],
)
def test_an_operation_that_does_not_compile_is_named_with_its_line(call):
    line = sorts.__code__.co_firstlineno + 1
    with pytest.raises(NotImplementedError, match=rf"uses sort at \S*test_mods_errors.py:{line}:"):
        call()
