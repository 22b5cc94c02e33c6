"""What the layers' tests share."""

import functools

import jax
import numpy as np

from tests.support.cases import normal, runs
from tests.support.programs import lowered_text, native_calls

X = normal(1, (2, 12, 16))
DOCUMENTS = runs([5, 7], [9, 3])
SAME_DOCUMENT = DOCUMENTS[:, :, None] == DOCUMENTS[:, None, :]
CAUSAL = np.tri(12, dtype=bool)


def assert_same(actual, expected):
    """Both are computed in float32, from numbers near one."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5, strict=True)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(function, *arguments):
    output, pullback = jax.vjp(function, *arguments)
    return output, pullback(normal(2, output.shape))


def kernel_operands(function, *arguments):
    """Those of the function's one call of our kernels, with their types."""
    (call,) = native_calls(lowered_text(function, *arguments, platform="cpu"))
    return call.operands


def assert_sinks_learn(apply, heads):
    """`apply(sinks)` has the slope that its values show."""
    sinks, step = normal(3, (heads,)), normal(4, (heads,))
    loss = jax.jit(jax.value_and_grad(lambda sinks: (apply(sinks) ** 2).sum()))
    difference = (loss(sinks + 0.01 * step)[0] - loss(sinks - 0.01 * step)[0]) / 0.02
    assert abs(difference) > 0.01
    np.testing.assert_allclose(loss(sinks)[1] @ step, difference, rtol=1e-2)


def assert_drops_a_quarter(weights):
    """Of uniform weights `[heads,T,S]`, with a pattern for each head."""
    weights = np.asarray(weights)
    assert len(np.unique(weights, axis=0)) == len(weights)
    np.testing.assert_allclose(np.unique(weights), [0, 1 / weights.shape[-1] / 0.75], rtol=1e-6)
    assert abs(np.mean(weights == 0) - 0.25) < 0.08
