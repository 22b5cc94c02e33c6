"""Programs that an earlier jaxflash exported keep running, and keep giving the right values.

The files in exported/ come from commit a27f0a1, whose calls have no remainders. They were written
by running this module as a script, with that commit's jaxflash and with JAX 0.10.2, the oldest that
is supported. Those of `functions`, `tangent` and `serving` came likewise from the commits that
added them. Never write them again: for a new version of a target, add new ones beside them.
"""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxflash
from tests.support import mods, paging, tangents
from tests.support.cases import (
    BF16,
    F32,
    FP8,
    TOKENS,
    assert_all_close,
    cotangents,
    expect,
    int32,
    normal,
    runs,
    tokens,
)

FOLDER = Path(__file__).parents[1] / "exported"


def training(dtype, **options):
    """A program, its arguments, and a check of its results. So are the others below."""
    query, key, value = tokens(dtype, heads=4, key_heads=2)
    cotangent = cotangents(query, value)[0]

    def step(cotangent, options, *arrays):
        attention = functools.partial(jaxflash.dot_product_attention, is_causal=True, **options)
        output, pullback = jax.vjp(attention, *arrays)
        return dict(zip(("output", *TOKENS), (output, *pullback(cotangent)), strict=True))

    def check(results):
        assert_all_close(results, expect(query, key, value, is_causal=True, **options))

    return step, (cotangent, options, query, key, value), check


def decoding():
    """With so many keys for its queries that a GPU splits them."""
    arrays = tokens(BF16, queries=2, keys=600, heads=4, key_heads=2)

    def check(output):
        assert_all_close({"output": output}, expect(*arrays))

    return jaxflash.dot_product_attention, arrays, check


def paged():
    call = paging.problem(BF16, contexts=(70, 300, 200), queries=(1, 3, 150), tail=2)

    def step(call):
        output, lse = jaxflash.paged_attention(**call, return_residual=True)
        return {"output": output, "lse": lse}

    return step, (call,), lambda results: assert_all_close(results, paging.expect(call))


def cache_write():
    """Into FP8, for which the CPU has a target of its own."""
    rows = [normal(seed, (4, 2, 64), FP8) for seed in (1, 2)]
    caches = [normal(seed, (3, 16, 2, 64), FP8) for seed in (3, 4)]

    def check(results):
        for result, cache, new in zip(results, caches, rows, strict=True):
            expected = cache.copy()
            expected[[0, 2, 1], [5, 15, 0]] = new[[0, 1, 3]]
            np.testing.assert_array_equal(result.view(np.uint8), expected.view(np.uint8))

    arguments = (*(array.astype(BF16) for array in rows), *caches, int32(5, 47, -1, 16))
    return jaxflash.reshape_and_cache, arguments, check


def functions():
    """With a program in each attribute, and a captured array's gradient."""
    arrays = *tokens(F32, queries=40, size=8), *mods.captured(2, 2, 40)
    step = mods.with_gradients(mods.attention)

    def check(results):
        assert_all_close(results, mods.expected_of(*arrays))

    return lambda x, *rest: step(*rest, cotangent=x), (cotangents(*arrays[:3:2])[0], *arrays), check


def tangent():
    arrays = tokens(BF16, heads=4, key_heads=2)
    pair = arrays, tangents.directions(arrays)

    def step(*pair):
        attention = functools.partial(
            jaxflash.dot_product_attention, is_causal=True, return_residual=True
        )
        return dict(zip(("output", "lse"), jax.jvp(attention, *pair)[1], strict=True))

    return step, pair, lambda x: assert_all_close(x, tangents.expected(*pair, is_causal=True))


def serving():
    """With no `value_cache`, and with `batch_invariant` and `max_logits`."""
    call = paging.problem(
        BF16, (70, 40), (1, 20), key_heads=1, size=96, value_size=64, is_latent=True
    )
    options = dict(value_size=call.pop("value_size"), batch_invariant=True, return_max_logits=True)

    def step(call):
        results = jaxflash.paged_attention(**call, **options)
        return dict(zip(("output", "max_logits"), results, strict=True))

    return step, (call,), lambda x: assert_all_close(x, paging.expect(call, **options))


PROGRAMS = {
    "training": functools.partial(training, BF16),
    "training_float32": functools.partial(training, F32),
    "training_segments": functools.partial(
        training, BF16, segment_ids=runs((70, 40, 40), (1, 129, 20))
    ),
    "decoding": decoding,
    "paged": paged,
    "cache_write": cache_write,
}
FILES = [(name, platform) for name in PROGRAMS for platform in ("cpu", "cuda")]
PROGRAMS |= {"functions": functions, "tangent": tangent, "serving": serving}
FILES += [("functions", "cpu"), ("functions", "cuda"), ("tangent", "cuda")]
FILES += [("serving", "cpu"), ("serving", "cuda")]


@pytest.mark.parametrize(
    ("name", "platform"),
    [pytest.param(*file, marks=[pytest.mark.gpu] * (file[1] == "cuda")) for file in FILES],
)
def test_an_exported_program_still_runs(name, platform, device):
    pytest.importorskip("flatbuffers")
    _, arguments, check = PROGRAMS[name]()
    exported = jax.export.deserialize(bytearray((FOLDER / f"{name}.{platform}.bin").read_bytes()))
    check(jax.device_get(exported.call(*jax.device_put(arguments, device))))


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # which would hold local paths
    for name, platform in FILES:
        if not (path := FOLDER / f"{name}.{platform}.bin").exists():
            function, arguments, _ = PROGRAMS[name]()
            exported = jax.export.export(jax.jit(function), platforms=[platform])(*arguments)
            path.write_bytes(exported.serialize())
