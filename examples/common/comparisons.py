"""Compares a sampler's work with the same model's on whole texts, with no cache."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash

from .sampler import Sampler


def check_tokens(sampler: Sampler, generated: np.ndarray) -> None:
    """If each token is the likeliest after those before it, the greedy continuations are equal."""
    texts = [[*prompt, *new[:-1]] for prompt, new in zip(sampler.prompts, generated, strict=True)]
    sizes = [len(text) for text in texts]
    positions = np.concatenate([np.arange(size) for size in sizes])
    rows = np.cumsum(sizes)[:, None] + np.arange(-generated.shape[1], 0)

    @jax.jit  # to be traced once
    def attend(*tokens: jax.Array) -> jax.Array:
        each = zip(*(jnp.split(x, np.cumsum(sizes)[:-1]) for x in tokens), strict=True)
        with jax.default_matmul_precision("highest"):
            return jnp.concatenate([jax.nn.dot_product_attention(*x, is_causal=True) for x in each])

    model = jax.jit(partial(sampler.decoder.logits, attention=lambda layer, *x: attend(*x)))
    logits = model(sampler.weights, np.concatenate(texts), positions, rows.ravel())
    differs = np.asarray(logits.argmax(-1)).reshape(generated.shape) != generated
    if differs.any():
        prompt, token = np.argwhere(differs)[0] + 1
        raise SystemExit(f"error: new token {token} of prompt {prompt} differs from jax.nn's.")
    print(f"\nChecked:   all {generated.size} tokens equal jax.nn's with no cache")


def check_invariance(sampler: Sampler) -> None:
    """Gives a training pass the queries, keys and values that the sampler's steps had."""
    attend = partial(jaxflash.dot_product_attention, is_causal=True, batch_invariant=True)
    rows, is_real = _rows_of_texts(sampler)
    for layer in range(sampler.decoder.layers):
        arrays = zip(*(seen[layer] for _, seen in sampler.history), strict=True)
        *tokens, sampled = (np.concatenate(parts)[rows] for parts in arrays)
        trained, _ = jax.vjp(attend, *tokens)
        bits = [np.ascontiguousarray(output).view(np.uint8) for output in (sampled, trained)]
        if (differs := np.not_equal(*bits).any(axis=(2, 3)) & is_real).any():
            prompt, position = np.argwhere(differs)[0]
            raise SystemExit(
                f"error: in layer {layer}, attention at position {position} of prompt {prompt + 1} "
                "differs from the training pass's."
            )
    print(
        f"\nChecked:   attention at all {is_real.sum()} positions equals the training pass's, "
        f"bit for bit, in all {sampler.decoder.layers} layers"
    )


def _rows_of_texts(sampler: Sampler) -> tuple[np.ndarray, np.ndarray]:
    """Where each text's tokens lie among those of all steps, padded, and which are no padding."""
    lengths = sampler.lengths + sampler.tokens - 1
    rows = np.zeros((len(lengths), lengths.max()), int)
    rows[:, : sampler.shared] = np.arange(sampler.shared)  # Their step served every text.
    start = 0
    for step, _ in sampler.history:
        texts = np.repeat(np.arange(len(step.context_lengths)), np.diff(step.cu_seqlens_q))
        rows[texts, step.positions] = start + np.arange(len(texts))
        start += len(texts)
    return rows, np.arange(lengths.max()) < lengths[:, None]
