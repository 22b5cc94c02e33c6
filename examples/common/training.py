"""The optimiser, and the loop that feeds a training step and reports on it."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from .data import Batch, batches, read_text
from .model import GPT
from .settings import Settings

State = tuple[nnx.State, optax.OptState]
# Returns the new state and the loss before the update.
Step = Callable[[State, Batch], tuple[State, jax.Array]]


class Training:
    """One run. It refuses bad files as it starts, before any time is spent."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.text = read_text(settings.text, settings.length)
        self._check_losses_file()
        sizes = settings.layers, settings.heads, settings.head_size
        model = GPT(*sizes, jnp.dtype(settings.dtype), nnx.Rngs(settings.seed))
        self.graph, self.initial_parameters = nnx.split(model)
        peak = settings.learning_rate
        schedule = optax.warmup_cosine_decay_schedule(
            peak / 10, peak, settings.steps // 10, settings.steps, peak / 10
        )
        self.optimizer = optax.adam(schedule, b2=0.95)

    def initial_state(self) -> State:
        return self.initial_parameters, self.optimizer.init(self.initial_parameters)

    def loss(self, parameters: nnx.State, batch: Batch, **options: Any) -> jax.Array:
        """`GPT.loss` as a function of the parameters."""
        return nnx.merge(self.graph, parameters).loss(batch, **options)

    def update(self, state: State, gradients: nnx.State) -> State:
        parameters, moments = state
        updates, moments = self.optimizer.update(gradients, moments)
        return optax.apply_updates(parameters, updates), moments

    def step_for(self, loss: Callable[[nnx.State, Batch], jax.Array]) -> Step:
        def step(state: State, batch: Batch) -> tuple[State, jax.Array]:
            value, gradients = jax.value_and_grad(loss)(state[0], batch)
            return self.update(state, gradients), value

        return jax.jit(step, donate_argnums=0)

    def run(self, step: Step, state: State, attention: str) -> None:
        """Trains, and reports from the first process. `attention` describes the back end."""
        settings = self.settings
        reporting = jax.process_index() == 0
        if reporting:
            self._introduce(attention)
        losses, tokens_per_second = [], 0.0
        with tqdm(total=settings.steps, unit="step", disable=not reporting) as progress:
            for loss in self._losses(step, state):
                losses.append(loss)
                if len(losses) == 1:  # The first step compiles, so the clock starts after it.
                    start = time.perf_counter()
                else:
                    tokens = (len(losses) - 1) * settings.batch * settings.length
                    tokens_per_second = tokens / (time.perf_counter() - start)
                status = f"loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s"
                progress.set_postfix_str(status, refresh=False)
                progress.update()
                if not math.isfinite(loss):
                    break
        if reporting and settings.save_losses:
            np.savetxt(settings.save_losses, losses, fmt="%.9g")
        if not math.isfinite(losses[-1]):
            raise SystemExit(
                f"error: the loss is {losses[-1]} at step {len(losses)}. "
                "Try a smaller --learning-rate."
            )
        if reporting:
            final = np.mean(losses[-max(len(losses) // 20, 1) :])
            print(f"Loss:      {losses[0]:.3f} -> {final:.3f} nats per byte")
            if tokens_per_second:
                print(f"Speed:     {tokens_per_second:,.0f} tokens/s")

    def _losses(self, step: Step, state: State) -> Iterator[float]:
        settings = self.settings
        source = batches(
            self.text, settings.batch, settings.length, packed=settings.packed, seed=settings.seed
        )
        batch = next(source)
        for _ in range(settings.steps):
            state, loss = step(state, batch)
            batch = next(source)  # The host cuts the next batch while the device works.
            jax.block_until_ready(state)
            yield float(loss)

    def _introduce(self, attention: str) -> None:
        settings = self.settings
        size = sum(leaf.size for leaf in jax.tree.leaves(self.initial_parameters))
        name = settings.text or "Python's standard library"
        packing = ", packed documents" if settings.packed else ""
        print(f"Attention: {attention}")
        print(f"Model:     {settings.layers} layers, {size:,} parameters, {settings.dtype}")
        print(f"Text:      {name}, {len(self.text):,} bytes{packing}")
        print(f"Batch:     {settings.batch} x {settings.length} bytes", flush=True)

    def _check_losses_file(self) -> None:
        path, text = self.settings.save_losses, self.settings.text
        if path is None or jax.process_index() != 0:
            return
        try:
            if text and path.exists() and path.samefile(text):
                raise SystemExit(f"error: --save-losses would overwrite the text, {text}.")
            path.open("a").close()
        except OSError as error:
            raise SystemExit(f"error: cannot write {path}: {error.strerror}") from None
