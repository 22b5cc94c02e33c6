"""Plain JAX skips hidden tiles, in every pass and under every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxflash
from jaxflash._xla import tiling
from jaxflash._xla.tile import Tile
from tests.support.cases import F32, F64, check, coin, gradients_of, int32, normal, runs, tokens

LENGTH = 512
PLACES = np.arange(LENGTH, dtype=np.int32)

attend = functools.partial(jaxflash.dot_product_attention, implementation="xla")


@pytest.fixture
def count_pairs(monkeypatch):
    """Runs a function, and gives the number of pairs of one head whose logits plain JAX took."""
    counts, logits = [], Tile._logits

    def counted(tile):
        pairs = tile.queries.size * tile.keys.size
        jax.debug.callback(lambda _: counts.append(pairs), tile.place.keys.start)
        return logits(tile)

    def count(function, *arguments):
        counts.clear()
        jax.block_until_ready(jax.jit(function)(*arguments))
        jax.effects_barrier()
        return sum(counts)

    monkeypatch.setattr(Tile, "_logits", counted)
    jax.clear_caches()
    yield count
    jax.clear_caches()


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of a sixteenth the side, so that a few dozen tokens make many."""
    for name, size in (("_ROWS", 8), ("_FEWEST_PAIRS", 0), ("_SPARSE_PAIRS", 16 * 32)):
        monkeypatch.setattr(tiling, name, size)
    jax.clear_caches()
    yield
    jax.clear_caches()


def thin(length, batch=1):
    return normal(0, (batch, length, 1, 2))


# Each takes a traced 4. The number is the largest share of the pairs that may be computed.
MASKS = {
    "causal": (0.6, lambda _: dict(is_causal=True)),
    "window": (0.04, lambda _: dict(local_window_size=(4, 0))),
    "traced window": (0.07, lambda n: dict(local_window_size=(n, 0))),
    "offsets far apart": (
        0.05,
        lambda n: dict(local_window_size=(4, 0), query_offset=n * int32(0, 64)),
    ),
    "key lengths": (0.13, lambda n: dict(key_value_seq_lengths=n * int32(1, 15))),
    "query lengths": (0.25, lambda n: dict(query_seq_lengths=n * int32(1, 15))),
    "segments": (0.07, lambda n: dict(segment_ids=jnp.stack([PLACES // n] * 2))),
    "mask": (0.13, lambda n: dict(mask=(PLACES - n > LENGTH - 32)[None, None, None])),
    "function": (0.19, lambda n: dict(mask_mod=lambda b, h, q, k: (k < 4) | (abs(q - k) < n))),
    "blocks": (
        0.07,
        lambda _: dict(
            block_mask=jaxflash.BlockMask.from_blocks(
                np.eye(LENGTH // 16, dtype=bool)[None, None], block_size=16
            )
        ),
    ),
}


@pytest.mark.numerics
@pytest.mark.parametrize("name", MASKS)
def test_hidden_tiles_are_skipped(small_tiles, count_pairs, name):
    share, options = MASKS[name]
    pairs = count_pairs(lambda x, n: attend(x, x, x, **options(n)), thin(LENGTH, 2), np.int32(4))
    assert 0 < pairs <= share * LENGTH**2


def test_second_derivatives_under_vmap_take_linear_work(small_tiles, count_pairs):
    def gradient(x, side):
        def loss(x):
            attention = functools.partial(attend, local_window_size=(side, 0), implementation="cpu")
            return jnp.sum(jax.jvp(lambda x: attention(x, x, x), (x,), (x,))[1] ** 2)

        return jax.grad(loss)(x)

    mapped = jax.vmap(gradient, (None, 0))
    short, long = (count_pairs(mapped, thin(length), int32(4, 1)) for length in (128, 1280))
    assert 0 < long <= 10 * short


def scattered_options():
    mask = coin(7, (2, 1, 37, 45), 0.9)
    mask[:, :, 8:24, 10:30] = mask[:, :, 30:] = False
    return dict(
        bias=normal(6, (2, 37, 45)),
        mask=mask,
        sinks=normal(5, (2,)),
        local_window_size=(np.array(20, np.int32), 9),
        query_offset=int32(8, -12),
        query_seq_lengths=int32(37, 33),
        segment_ids=(runs((5, 32), (37,)), runs((14, 31), (45,))),
    )


@pytest.mark.numerics
@pytest.mark.parametrize(
    "options",
    [scattered_options(), dict(bias=normal(6, (37, 45)), local_window_size=(5, 2))],
    ids=["many tiles to a row", "one tile to a row"],
)
def test_tiles_add_up(small_tiles, options):
    arrays = tokens(F32, queries=37, keys=45, key_heads=1, size=4)
    check("xla", *arrays, wrt=gradients_of(options), **options)


def test_second_derivatives_over_tiles_on_a_mesh(small_tiles, monkeypatch, x64):
    arrays = tokens(F64, queries=38, keys=45, key_heads=1, size=4)
    options = dict(sinks=normal(5, (2,), F64), is_causal=True, query_offset=int32(7, -12))

    def gradients(*arrays):
        def loss(*arrays):
            attention = functools.partial(attend, **options, implementation="cpu")
            return jnp.sum(jax.jvp(attention, arrays, arrays)[1] ** 2)

        return jax.grad(loss, (0, 1, 2))(*arrays)

    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(arrays, NamedSharding(mesh, jax.P("data")))
        actual = jax.jit(gradients)(*sharded)
    monkeypatch.setattr(tiling, "_ROWS", 64)
    monkeypatch.setattr(tiling, "_FEWEST_PAIRS", 64 * 64)
    jax.clear_caches()
    for found, whole in zip(actual, jax.jit(gradients)(*arrays), strict=True):
        np.testing.assert_allclose(found, whole, rtol=0, atol=1e-11)
