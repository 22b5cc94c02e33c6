"""The compiled steps of generation. Each updates the donated caches in place."""

from functools import partial

import jax
import jax.numpy as jnp

import jaxflash
from jaxflash import patterns

from .decoder import Decoder, Weights
from .pages import Step

Caches = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values
Seen = list[tuple[jax.Array, ...]]  # each layer's query, key, value and output

# Of an FP8 cache's keys and values, which lie well within the format's range of 448.
DESCALE = (1.0, 1.0)


@partial(jax.jit, static_argnames=("decoder", "is_invariant"), donate_argnames="caches")
def advance(
    decoder: Decoder,
    weights: Weights,
    caches: Caches,
    tokens: jax.Array,
    step: Step,
    parents: jax.Array | None = None,
    is_invariant: bool = False,
) -> tuple[Caches, jax.Array, Seen]:
    """Adds the tokens to the caches, and gives each sequence's likeliest next token.

    With `parents`, `[sequences, nodes]`, each sequence's tokens are a tree, and the likeliest next
    token is given for every node. With `is_invariant`, attention's arrays are given too.
    """
    caches, seen, batch = list(caches), [], len(step.context_lengths)
    descale = DESCALE if caches[0][0].dtype == jnp.float8_e4m3fn else None
    attend = partial(jaxflash.paged_attention, descale=descale, batch_invariant=is_invariant)
    rows = step.cu_seqlens_q[1:] - 1
    if parents is not None:
        tree = patterns.draft_tree(parents, start=step.context_lengths - parents.shape[1])
        attend, rows = partial(attend, mask_mod=tree), jnp.arange(len(tokens))

    def attention(layer: int, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        caches[layer] = jaxflash.reshape_and_cache(
            key, value, *caches[layer], step.slot_mapping, descale=descale
        )
        pages = *caches[layer], step.block_tables, step.context_lengths
        if len(rows) == len(query):  # decode: as many queries to each sequence
            output = attend(query.reshape(batch, -1, *query.shape[1:]), *pages).reshape(query.shape)
        else:
            output = attend(query, *pages, cu_seqlens_q=step.cu_seqlens_q)
        if is_invariant:
            seen.append((query, key, value, output))
        return output

    logits = decoder.logits(weights, tokens, step.positions, rows, attention)
    return caches, logits.argmax(-1), seen


@partial(jax.jit, donate_argnames="caches")
def copy_pages(caches: Caches, source: jax.Array, destination: jax.Array) -> Caches:
    return [jaxflash.copy_blocks(*pair, source, destination) for pair in caches]


@partial(jax.jit, donate_argnames="caches")
def copy_slots(caches: Caches, source: jax.Array, destination: jax.Array) -> Caches:
    """A slot is a page of one token. A destination of -1 is skipped."""
    slots = jax.tree.map(lambda cache: cache.reshape(-1, 1, *cache.shape[2:]), caches)
    copied = [jaxflash.copy_blocks(*pair, source, destination) for pair in slots]
    return jax.tree.map(lambda new, old: new.reshape(old.shape), copied, caches)
