"""Runs ring_attention on whole sequences, so that `cases` can hold it to the dense reference."""

from functools import partial

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support.cases import TOKENS, assert_all_close, cotangents, expect, prepare, tokens
from tests.support.programs import make_mesh

SLICED = P(None, "ring")
LENGTH = 96
small = partial(tokens, queries=LENGTH, heads=4, key_heads=2, size=16, value_size=8)


def ring_mesh(size=8):
    return make_mesh(ring=size)


def with_shard_map(mesh=None, spec=SLICED, **settings):
    """Each of these wrappers turns a function of slices into a function of whole arrays."""
    return partial(
        jax.shard_map, mesh=mesh or ring_mesh(), in_specs=spec, out_specs=spec, **settings
    )


def with_leading_axis(transform, size):
    def cut(x):
        return x.reshape(x.shape[0], size, x.shape[1] // size, *x.shape[2:]).swapaxes(0, 1)

    def join(x):
        return x.swapaxes(0, 1).reshape(x.shape[1], size * x.shape[2], *x.shape[3:])

    def wrap(function):
        mapped = transform(function, axis_name="ring")
        return lambda *arrays: jax.tree.map(join, mapped(*jax.tree.map(cut, arrays)))

    return wrap


def whole(wrap, axis_name="ring", **static):
    """`ring_attention` with the arguments and results of `dot_product_attention`."""

    def function(query, key, value, segment_ids=None, **more):
        options = static | more

        def on_device(*arrays):
            enter, leave = (
                partial(jax.tree.map, partial(reorder, axis_name=axis_name))
                if options.get("zigzag")
                else lambda tree: tree
                for reorder in (jaxflash.to_zigzag, jaxflash.from_zigzag)
            )
            *qkv, ids = enter(arrays)
            results = jaxflash.ring_attention(*qkv, axis_name=axis_name, segment_ids=ids, **options)
            return leave(results)

        return wrap(on_device)(query, key, value, segment_ids)

    return function


def check_ring(function, query, key, value, *, wrt=TOKENS, **options):
    """Compares the output, the log-sum-exp and the gradients through both."""
    arguments = dict(query=query, key=key, value=value, **options)
    cotangent, lse_cotangent = cotangents(query, value)
    actual = prepare(function, arguments, wrt, cotangent, lse_cotangent)()
    assert_all_close(actual, expect(**arguments, lse_cotangent=lse_cotangent))


def training_step(function):
    """The output and the three gradients."""

    def step(query, key, value, *rest):
        output, pullback = jax.vjp(lambda *qkv: function(*qkv, *rest), query, key, value)
        return output, pullback(output)

    return step


def documents(length):
    """Ids `[2, length]`: documents that span devices and ones that do not, and padding."""
    ends = np.array([[0.05, 0.1, 0.45, 0.5, 0.93], [0.25, 0.26, 0.3, 0.7, 0.7]]) * length
    ids = np.stack([np.searchsorted(row, np.arange(length), side="right") for row in ends])
    return np.where(ids == 5, -1, ids).astype(np.int32)
