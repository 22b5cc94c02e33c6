"""What is peculiar to functions on the CPU: skipped tiles, sums of gradients, and memory."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxflash
from tests.support import mods, paging
from tests.support.cases import BF16, F16, F32, F64, assert_all_close, coin, expect, normal, tokens
from tests.support.mods import captured, expected_of, with_gradients
from tests.support.programs import lowered_text, native_calls

attention = functools.partial(mods.attention, implementation="cpu")


@functools.cache
def problem(dtype):
    table, keeps = captured(2, 4, 150)
    arrays = *tokens(dtype, 2, 140, 150, 4, 2, 8), table.astype(dtype), keeps
    options = dict(query_offset=5, softcap=3.0)
    step = jax.jit(with_gradients(functools.partial(attention, **options)))
    return functools.partial(step, *arrays), expected_of(*arrays, **options)


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
def test_each_instruction_set(instruction_set, dtype):
    with jax.enable_x64(dtype == F64):
        step, expected = problem(dtype)
        assert_all_close(step(), expected)


@pytest.mark.parametrize(("queries", "heads"), [(1, 2), (5, 14)])
def test_few_queries_against_many_keys(queries, heads):
    """Heads share a strip, and the keys are cut in three. One entry's middle piece is empty."""
    table, keeps = captured(2, heads, 3100)
    keeps[0, 900:2300] = keeps[1] = False
    arrays = *tokens(F32, 2, queries, 3100, heads, 2, 2), table, keeps
    options = dict(query_offset=3100 - queries, sinks=normal(9, heads))
    output = attention(*arrays, **options)
    assert_all_close({"output": output}, expected_of(*arrays, **options))


def test_both_passes_are_fused_and_hold_no_array_of_pairs():
    arrays = *tokens(F32, 1, 4096, size=8), *captured(1, 2, 4096)
    step = with_gradients(attention)
    forward, backward = native_calls(lowered_text(step, *arrays, platform="cpu"))
    assert (forward.kind, backward.kind) == ("forward", "backward")
    assert [x for name, x in backward.results.items() if "capture" in name] == ["22xf32"]
    assert jax.jit(step).lower(*arrays).compile().memory_analysis().temp_size_in_bytes < 2**20


def test_check_grads_passes_through_captured_arrays(x64):
    def attend(query, key, value, table, gain):
        def score_mod(score, b, h, q_idx, kv_idx):
            return gain * jnp.tanh(score + table[h, q_idx - kv_idx]) * table[0, 1]

        options = dict(score_mod=score_mod, mask_mod=lambda b, h, i, j: (i + j) % 3 != 0)
        return jaxflash.dot_product_attention(query, key, value, implementation="cpu", **options)

    arrays = *tokens(F64, 1, 9, size=2), normal(6, (2, 5), F64), np.float64(1.5)
    check_grads(jax.jit(attend), arrays, order=1, modes=["rev"])


def test_a_table_larger_than_a_blocks_cache():
    arrays, table = tokens(F32, 2, 140, size=8), normal(6, (140, 140))

    def attend(query, key, value, table):
        options = dict(score_mod=lambda x, b, h, i, j: x + table[j, i], implementation="cpu")
        return jaxflash.dot_product_attention(query, key, value, **options)

    _, _, i, j = mods.grid(2, 2, 140, 140)
    expected = expect(*arrays, bias=table[j, i])
    expected["table"] = mods.summed_into(table, (j, i), expected["bias"])
    assert_all_close(jax.jit(with_gradients(attend))(*arrays, table), expected)


def test_a_tables_gradient_does_not_depend_on_the_order_of_tasks():
    """Reversing the batch reverses the order in which blocks add their very unlike sums."""
    query, key, value = tokens(F32, 12, 200, heads=1, size=8)
    value *= np.geomspace(1e-6, 1e6, 12, dtype=F32)[:, None, None, None]

    @jax.jit
    @jax.grad
    def gradient(table, *arrays):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score + table[(q_idx + kv_idx) % 7]

        return jaxflash.dot_product_attention(*arrays, score_mod=score_mod).sum()

    first = gradient(normal(6, 7), query, key, value)
    assert first.all()
    np.testing.assert_array_equal(
        gradient(normal(6, 7), query[::-1], key[::-1], value[::-1]), first
    )


def test_empty_tiles_are_not_read():
    """A hidden value of NaN in a tile that is read would give NaN, times its weight of zero."""
    arrays, blocks = tokens(F32, 1, 256, 512, size=8), coin(7, (1, 2, 2, 8))
    blocks[..., 2:5] = False
    mask = np.kron(blocks, np.ones((128, 64), bool))
    expected = expect(*arrays, mask=mask)
    for array in arrays[1:]:
        array[:, 128:320] = np.nan

    def attend(query, key, value, _):
        block_mask = jaxflash.BlockMask.from_blocks(blocks, block_size=(128, 64))
        return jaxflash.dot_product_attention(query, key, value, block_mask=block_mask)

    actual = jax.jit(with_gradients(attend))(*arrays, 0.0)
    del actual["table"]
    assert_all_close(actual, expected)


def least_seconds(function, *arguments):
    times, compiled = [], jax.jit(function).lower(*arguments).compile()
    for _ in range(3):
        start = time.process_time()  # which other processes do not disturb
        jax.block_until_ready(compiled(*arguments))
        times.append(time.process_time() - start)
    return min(times)


@pytest.mark.parametrize("name", ["window", "documents", "blocks"])
def test_classing_tiles_is_not_quadratic(name):
    """Each sees about as many pairs as the window, and there are 1,000 times as many in all."""
    length = 2**17
    ids, blocks = jnp.arange(length) // 128, np.eye(length // 128, dtype=bool)[None, None]
    options = {
        "window": dict(mask_mod=lambda b, h, i, j: abs(i - j) <= 64),
        "documents": dict(mask_mod=lambda b, h, i, j: ids[i] == ids[j]),
        "blocks": dict(block_mask=jaxflash.BlockMask.from_blocks(blocks, block_size=128)),
    }[name]
    x = jnp.ones((1, length, 1, 16))

    def seconds(**options):
        return least_seconds(lambda x: jaxflash.dot_product_attention(x, x, x, **options), x)

    assert seconds(**options) < 4 * seconds(local_window_size=64)


def test_paged_decoding_skips_empty_tiles():
    call = paging.problem(F32, (2**16,), page_size=256, key_heads=1, size=32)

    def seconds(**options):
        return least_seconds(
            lambda x: jaxflash.paged_attention(**x, **options), jax.device_put(call)
        )

    assert seconds(mask_mod=lambda b, h, i, j: (j < 4) | (i - j < 256)) < seconds() / 3
