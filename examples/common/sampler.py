"""Continues a batch of prompts greedily: the host's loop around the compiled steps."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from . import steps
from .decoder import Decoder, Weights
from .drafts import draft
from .pages import Step, assign_pages, plan_step


def shared_prefix(prompts: list[list[int]]) -> int:
    """Its length. Each prompt keeps a token of its own, whose logits start its continuation."""
    limit = min(map(len, prompts)) - 1 if len(prompts) > 1 else 0
    return next((i for i in range(limit) if len({prompt[i] for prompt in prompts}) > 1), limit)


class Sampler:
    def __init__(
        self,
        decoder: Decoder,
        weights: Weights,
        prompts: list[list[int]],
        *,
        tokens: int,
        drafts: int,
        page_size: int,
        cache_dtype: str,
        is_invariant: bool,
    ) -> None:
        self.decoder, self.weights, self.prompts = decoder, weights, prompts
        self.tokens, self.drafts, self.page_size = tokens, drafts, page_size
        self.is_invariant = is_invariant
        self.history: list[tuple[Step, steps.Seen]] = []  # of every step, if `is_invariant`
        self.lengths = np.array([len(prompt) for prompt in prompts])
        self.shared = shared_prefix(prompts)
        spare = drafts + 1 if drafts else 0  # A sequence that has ended still writes its tree.
        self.tables = assign_pages(self.lengths + tokens - 1 + spare, self.shared, page_size)
        shape = self.tables.max() + 1, page_size, decoder.key_heads, decoder.head_size
        self.caches: steps.Caches = [
            (jnp.zeros(shape, cache_dtype), jnp.zeros(shape, cache_dtype))
            for _ in range(decoder.layers)
        ]
        print(f"Cache:     {shape[0]} pages of {page_size} tokens, {cache_dtype}")
        counts = ", ".join(map(str, self.lengths))
        print(f"Prompts:   {counts} tokens, the first {self.shared} in common")

    def generate(self) -> np.ndarray:
        """The continuations, [prompts, tokens]."""
        new = [[token] for token in self._prefill()]
        extend = self._speculate if self.drafts else self._decode
        marks = []  # the time and the count of tokens, after each step
        while min(map(len, new)) < self.tokens:
            extend(new)
            marks.append((time.perf_counter(), sum(map(len, new))))
        if len(marks) > 1:  # The first step compiles, so the clock starts after it.
            seconds, count = np.subtract(marks[-1], marks[0])
            print(f"Decode:    {len(marks)} steps, {count / seconds:,.0f} tokens/s")
        return np.array(new)

    def _advance(
        self, tokens: ArrayLike, step: Step, parents: ArrayLike | None = None
    ) -> list[int]:
        arrays = self.weights, self.caches, np.int32(tokens).ravel(), step, parents
        self.caches, choices, seen = steps.advance(self.decoder, *arrays, self.is_invariant)
        if self.is_invariant:
            self.history.append((step, jax.device_get(seen)))
        return choices.tolist()

    def _prefill(self) -> list[int]:
        """Gives each prompt's first new token."""
        shared, size = self.shared, self.page_size
        if shared:
            self._advance(self.prompts[0][:shared], plan_step(self.tables[:1], size, [0], [shared]))
        if shared % size:  # Every sequence goes on writing in this page, so each needs a copy.
            first, *others = self.tables[:, shared // size]
            pages = np.full_like(others, first), np.array(others)
            self.caches = steps.copy_pages(self.caches, *pages)
        rest = np.concatenate([prompt[shared:] for prompt in self.prompts])
        step = plan_step(self.tables, size, [shared] * len(self.prompts), self.lengths)
        return self._advance(rest, step)

    def _plan(self, new: list[list[int]], count: int) -> Step:
        """For `count` tokens of each sequence, from its latest on, which is not cached yet."""
        cached = self.lengths + [len(tokens) - 1 for tokens in new]
        return plan_step(self.tables, self.page_size, cached, cached + count)

    def _decode(self, new: list[list[int]]) -> None:
        """Adds one token to each continuation."""
        choices = self._advance([tokens[-1] for tokens in new], self._plan(new, 1))
        for tokens, choice in zip(new, choices, strict=True):
            tokens.append(choice)

    def _speculate(self, new: list[list[int]]) -> None:
        """Adds the drafts that the model accepts, and its own token after them."""
        trees = [draft(old + own, self.drafts) for old, own in zip(self.prompts, new, strict=True)]
        nodes, parents, depths = (np.int32(field) for field in zip(*trees, strict=True))
        # A node's slot follows its index, and its position its depth.
        step = self._plan(new, 1 + self.drafts)
        positions = step.positions.reshape(nodes.shape)[:, :1] + depths
        choices = self._advance(nodes, step._replace(positions=positions.ravel()), parents)
        choices = np.reshape(choices, nodes.shape).tolist()

        slots, destinations = step.slot_mapping.reshape(nodes.shape), np.full_like(nodes, -1)
        for index, tree in enumerate(trees):
            path = tree.accepted(choices[index])[: self.tokens - len(new[index])]
            new[index] += [choices[index][node] for node in path]
            destinations[index, path] = slots[index, : len(path)]
        self.caches = steps.copy_slots(self.caches, slots.ravel(), destinations.ravel())
