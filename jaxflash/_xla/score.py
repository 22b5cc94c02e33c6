"""The score rule in plain JAX. csrc/core/score_rule.h is the kernels' own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxflash._core.operands import Options


def score_rule(
    products: jax.Array,
    options: Options,
    operand: Callable[[str], jax.Array | None],
    distances: Callable[[], jax.Array],
) -> jax.Array:
    """From the dot products `[..., N, T, S]` to the logits. JAX derives its gradients.

    `operand(name)` broadcasts to that shape, or is None if the call lacks it. So does
    `distances()`, from each query's position to each key's.
    """
    scales = operand("scales")
    logits = products * (options.scale if scales is None else scales)
    if (descales := operand("score_descales")) is not None:
        logits *= descales
    if softcap := options.softcap:
        logits = softcap * jnp.tanh(logits / softcap)
    logits = rounded(logits)
    if (bias := operand("bias")) is not None:
        logits += bias
    if (slopes := operand("alibi_slopes")) is not None:
        logits -= rounded(slopes * distances())
    return logits


@jax.custom_jvp
def rounded(product: jax.Array) -> jax.Array:
    """Keeps a product out of a fused multiply-add, which the compiler may form in one pass alone.

    A huge logit must be the same number wherever it is computed.
    """
    # In this order, since JAX 0.10 answers for an empty array with the first choice, type and all.
    return jnp.where(~jnp.isnan(product), product, jnp.nan)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))
