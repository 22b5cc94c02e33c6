"""Each ready pattern, run through attention, against an array that is built in another way."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash import patterns
from tests.support.cases import F32, assert_all_close, expect, int32, normal, tokens
from tests.support.mods import grid, summed_into, visible, with_gradients

pytestmark = pytest.mark.numerics

LENGTH = 24
CAUSAL = np.tri(LENGTH, dtype=bool)


def assert_shows(mask_mod, expected, **options):
    expected = np.broadcast_to(expected, (2, *expected.shape[-2:]))
    found = visible(2, 1, *expected.shape[1:], mask_mod=mask_mod, **options)
    np.testing.assert_array_equal(found[:, 0], expected)


def with_boxes(base, *boxes):
    """A copy in which each `(first query, end, first key, end)` is visible."""
    array = base.copy()
    for top, bottom, left, right in boxes:
        array[top:bottom, left:right] = True
    return array


def test_prefix_lm():
    five, nine = (with_boxes(CAUSAL, (0, LENGTH, 0, length)) for length in (5, 9))
    assert_shows(patterns.prefix_lm(5), five)
    assert_shows(patterns.prefix_lm(np.array([5, 9], np.uint8)), np.stack([five, nine]))


def test_bidirectional_spans():
    ids = np.full((2, LENGTH), -1)
    ids[0, 2:6], ids[0, 6:9], ids[1, 15:] = 0, 1, 7
    first, second = with_boxes(CAUSAL, (2, 6) * 2, (6, 9) * 2), with_boxes(CAUSAL, (15, 24) * 2)
    assert_shows(patterns.bidirectional_spans(ids), np.stack([first, second]))
    assert_shows(patterns.bidirectional_spans(ids[0]), first)


def test_chunked():
    expected = np.kron(np.eye(4), np.tri(7))[:LENGTH, :LENGTH] == 1
    assert_shows(patterns.chunked(7), expected)
    assert_shows(patterns.chunked(jnp.asarray(7)), expected[-3:], query_offset=LENGTH - 3)


def test_first_keys_and_window():
    band = ~np.tri(LENGTH, k=-5, dtype=bool)
    expected = CAUSAL & with_boxes(band, (0, LENGTH, 0, 2))
    assert_shows(patterns.first_keys_and_window(2, 5), expected)


def test_block_diffusion():
    blocks = np.block([[np.eye(3), np.tri(3, k=-1)], [np.zeros((3, 3)), np.tri(3)]])
    assert_shows(patterns.block_diffusion(12, 4), np.kron(blocks, np.ones((4, 4))) == 1)


def boxes_around(shape, window):
    """Row by row. A box slides inward until it fits."""
    expected = np.zeros((*shape, *shape), bool)
    for token in np.ndindex(shape):
        box = []
        for place, size, side in zip(token, shape, window, strict=True):
            start = min(range(size - side + 1), key=lambda x: abs(x + side // 2 - place))
            box.append(slice(start, start + side))
        expected[token][*box] = True
    return expected.reshape(np.prod(shape), -1)


@pytest.mark.parametrize(
    ("shape", "window", "tile"),
    [((24,), (4,), (1,)), ((4, 6), (3, 3), (1, 1)), ((4, 6, 4), (3, 4, 1), (2, 3, 1))],
    ids=["line", "image", "tiled video"],
)
def test_neighborhood(shape, window, tile):
    order = patterns.tile_order(shape, tile)
    expected = boxes_around(shape, window)[np.ix_(order, order)]
    assert_shows(patterns.neighborhood(shape, window, tile), expected)


def test_tile_order_fills_fewer_blocks():
    assert patterns.tile_order((2, 4), 2).tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    rows, order = boxes_around((32, 32), (5, 5)), patterns.tile_order((32, 32), 4)
    by_rows, by_tiles = (
        array.reshape(64, 16, 64, 16).any((1, 3)).sum() for array in (rows, rows[order][:, order])
    )
    assert (by_rows, by_tiles) == (32 * 5 * 2**2, (3 * 8 - 2) ** 2)


def test_draft_tree():
    parents, starts = np.array([[-1, 0, 0, 2, -1, 4, 3], range(-1, 6)]), int32(17, 4)
    expected = np.zeros((2, 7, LENGTH), bool)
    for b, draft in itertools.product(range(2), range(7)):
        expected[b, draft, : starts[b]], ancestor = True, draft
        while ancestor >= 0:
            expected[b, draft, starts[b] + ancestor], ancestor = True, parents[b, ancestor]
    assert_shows(patterns.draft_tree(parents, starts), expected, query_offset=starts)
    with_context = np.concatenate([CAUSAL[:17], expected[0]])
    assert_shows(patterns.draft_tree(parents[0], 17), with_context)


@pytest.mark.parametrize("count", [32, 33, 70])
def test_a_chain_of_drafts_is_causal_in_any_number_of_words(count):
    chain = patterns.draft_tree(np.arange(count) - 1, 3)
    shown = visible(1, 1, count + 3, count + 3, mask_mod=chain)
    np.testing.assert_array_equal(shown[0, 0], np.tri(count + 3, dtype=bool))


def test_and_and_or():
    either = patterns.or_masks(
        lambda b, h, i, j: j == 1, lambda b, h, i, j: i == 3, lambda *_: False
    )
    expected = with_boxes(np.zeros_like(CAUSAL), (0, LENGTH, 1, 2), (3, 4, 0, LENGTH)) & CAUSAL
    assert_shows(patterns.and_masks(patterns.causal, either, patterns.and_masks()), expected)


# The distance at which each of T5's buckets begins, with 32 in all and a max_distance of 128.
ENCODER = [*range(9), 12, 16, 23, 32, 46, 64, 91]
DECODER = [*range(17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]


@pytest.mark.parametrize("bidirectional", [True, False])
def test_t5_bias_and_its_gradient(bidirectional):
    arrays, table = tokens(F32, 1, 4, 300, size=8), normal(6, (32, 2))

    def attend(query, key, value, table):
        bias = patterns.t5_bias(table, bidirectional=bidirectional)
        return jaxflash.dot_product_attention(query, key, value, score_mod=bias, query_offset=150)

    _, h, i, j = grid(1, 2, 4, 300, 150)
    buckets = np.digitize(np.maximum(i - j, 0), DECODER) - 1
    if bidirectional:
        buckets = np.digitize(abs(i - j), ENCODER) - 1 + 16 * (j > i)
    expected = expect(*arrays, bias=table[buckets, h])
    expected["table"] = summed_into(table, (buckets, h), expected["bias"])
    assert_all_close(jax.jit(with_gradients(attend))(*arrays, table), expected)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (patterns.and_masks, ([patterns.causal],), TypeError, "must be a function, got list"),
        (patterns.or_masks, (patterns.causal, CAUSAL), TypeError, "a function, got ndarray"),
        (patterns.prefix_lm, (2.5,), TypeError, "length must have an integer dtype"),
        (patterns.bidirectional_spans, (3,), ValueError, "ids must have 1 axes"),
        (patterns.chunked, (0,), ValueError, "size must lie between 1 and"),
        (patterns.chunked, (None,), TypeError, "size must be an integer, got None"),
        (patterns.first_keys_and_window, (0, 2**31), ValueError, "window must lie between"),
        (patterns.block_diffusion, (8, 2.0), TypeError, "block_size must be an integer"),
        (patterns.neighborhood, ((4, 4), 5), ValueError, "window must fit within shape"),
        (patterns.neighborhood, ((4, 4), (3,)), ValueError, "one for each of 2 axes"),
        (patterns.tile_order, ((4, 6), 4), ValueError, "tile must divide shape"),
        (patterns.t5_bias, (np.ones(32),), ValueError, r"shape \[buckets, N\]"),
    ],
)
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
