"""Compiles, checks and times one case.

Contenders take turns, in rounds of back-to-back calls on the same buffers, so that the card's
temperature and clocks treat them alike. A figure is the median of its rounds.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from benchmarks import check
from benchmarks.cases import Arrays, Case
from benchmarks.contenders import PLAIN, Contender

TOKENS = ("query", "key", "value")


@dataclass
class Entry:
    """One contender in one mode. Its calls give the output, and in training the gradients too."""

    contender: Contender
    mode: str
    program: Future[Any] | None = None
    record: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a peer may raise anything, and the run goes on
            self.record["failure"] = f"{type(error).__name__}: {error}"[:500]

    def step(self, case: Case, arrays: Arrays) -> tuple[Any, ...]:
        attend = partial(self.contender.attend, case, arrays)
        tokens = [arrays[name] for name in TOKENS]
        if self.mode == "forward":
            return (attend(*tokens),)
        if self.contender.is_torch:
            import torch

            output = attend(*tokens)
            return (output, *torch.autograd.grad(output, tokens, arrays["cotangent"]))
        output, pullback = jax.vjp(attend, *tokens)
        return (output, *pullback(arrays["cotangent"]))

    def bind(self, case: Case, arrays: Arrays) -> Callable[[], tuple[Any, ...]]:
        if self.program is not None:
            return partial(self.program.result(), arrays)
        import torch

        tensors = {name: torch.from_dlpack(arrays[name]) for name in (*TOKENS, "cotangent")}
        for name in TOKENS:
            tensors[name].requires_grad_(self.mode == "training")
        return partial(self.step, case, tensors)

    def finish(self, results: tuple[Any, ...]) -> None:
        if not self.contender.is_torch:
            jax.block_until_ready(results)
        elif results[0].is_cuda:
            import torch

            torch.cuda.synchronize()

    def seconds_per_call(self, call: Callable[[], tuple[Any, ...]], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        self.finish(call())
        return (time.perf_counter() - start) / calls


class Measurement:
    """Making one starts its compilations in `pool`. Run none until all have ended."""

    def __init__(
        self,
        case: Case,
        contenders: Sequence[Contender],
        modes: Sequence[str],
        device: Any,
        pool: Executor,
    ) -> None:
        self.case = case
        # On the CPU, freeing the previous contender's temporaries would take a core from the next.
        self.pause = 0.5 if device.platform == "cpu" else 0.0
        self.entries = [
            Entry(contender, mode)
            for mode in modes
            for contender in contenders
            if mode in contender.modes and contender.takes(case, device.platform)
        ]
        sharding = jax.sharding.SingleDeviceSharding(device)

        def compile_later(function: Callable[..., Any], *shapes: Any) -> Future[Any]:
            with jax.default_device(device):
                return pool.submit(jax.jit(function, out_shardings=sharding).lower(*shapes).compile)

        shapes = jax.eval_shape(case.inputs)
        self.inputs = compile_later(case.inputs)
        sampled = [shapes[name] for name in ("cotangent", *TOKENS)]
        self.sample = compile_later(partial(check.sample, case), shapes, *sampled)
        for entry in self.entries:
            if not entry.contender.is_torch:
                with entry.recording_failure():
                    entry.program = compile_later(partial(entry.step, case), shapes)

    def run(self, rounds: int, round_seconds: float) -> list[dict[str, Any]]:
        case = self.case
        arrays = jax.block_until_ready(self.inputs.result()())
        expected = check.expected_results(case, self._sample(arrays, [arrays["cotangent"]]))
        timed = []
        for entry in self.entries:
            if "failure" not in entry.record:
                with entry.recording_failure():
                    self._check(entry, arrays, expected)
                    if not case.accuracy:
                        call = entry.bind(case, arrays)
                        calls = round(round_seconds / entry.seconds_per_call(call, 1))
                        timed.append((entry, call, max(calls, 1)))

        for _ in range(rounds):
            timed.reverse()  # Whoever follows a hungrier kernel starts at a lower clock.
            for entry, call, calls in timed:
                with entry.recording_failure():
                    time.sleep(self.pause)
                    seconds = entry.seconds_per_call(call, calls)
                    entry.record.setdefault("rounds", []).append(seconds)
                    entry.record["seconds"] = statistics.median(entry.record["rounds"])
        return [
            dict(contender=e.contender.name, mode=e.mode, flops=case.flops(e.mode), **e.record)
            for e in self.entries
        ]

    def _sample(self, arrays: Arrays, results: Sequence[Any]) -> Arrays:
        """The inputs stand in for the gradients that `results` lacks."""
        rest = [arrays[name] for name in TOKENS[len(results) - 1 :]]
        return jax.device_get(self.sample.result()(arrays, *results, *rest))

    def _check(self, entry: Entry, arrays: Arrays, expected: Sequence[Any]) -> None:
        results = entry.bind(self.case, {**arrays, "cotangent": arrays["sparse_cotangent"]})()
        entry.finish(results)
        if entry.program is None:
            results = tuple(jax.dlpack.from_dlpack(x.detach().contiguous()) for x in results)
        else:
            memory = entry.program.result().memory_analysis()
            entry.record["temporary_bytes"] = memory.temp_size_in_bytes
        if entry.contender.name == PLAIN:  # which solves another problem, checked in the grid
            return
        actual = self._sample(arrays, results)["tokens"][: len(results)]
        errors = entry.record["errors"] = check.relative_errors(actual, expected)
        if not all(error <= check.LIMITS[self.case.dtype] for error in errors.values()):
            entry.record["failure"] = f"wrong results, with relative errors {errors}"
