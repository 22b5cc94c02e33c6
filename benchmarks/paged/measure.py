"""Compiles, checks and times one case of attention on a cache."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import cache, partial

import jax
import numpy as np

from benchmarks.core.cases import FP8, Arrays
from benchmarks.core.contender import FP8_CACHE, PLAIN, Contender, Tensor
from benchmarks.core.errors import LIMITS, relative_errors
from benchmarks.core.records import Result
from benchmarks.core.tensors import from_torch, to_torch
from benchmarks.core.timing import Entry, compile_later, take_turns
from benchmarks.paged import check
from benchmarks.paged.cases import PagedCase


def chain(
    contender: Contender[PagedCase], case: PagedCase, arrays: Arrays
) -> tuple[jax.Array, ...]:
    """The first call's output, and the last one's if there are several."""

    @jax.jit  # to be traced once
    def attend(arrays: Arrays, *tokens: jax.Array | None) -> jax.Array:
        return contender.attend(case, arrays, *tokens)

    first = last = attend(arrays, arrays["query"], arrays["key"], arrays.get("value"))
    for layer in range(1, case.calls):
        suffix = f"_{layer}" if case.has_layers else ""
        last = attend(arrays, last, arrays[f"key{suffix}"], arrays[f"value{suffix}"])
    return (first,) if case.calls == 1 else (first, last)


def bind(
    entry: Entry[PagedCase], case: PagedCase, arrays: Arrays
) -> Callable[[], Sequence[Tensor]]:
    if entry.program is not None:
        return partial(entry.program.result(), arrays)
    names = "query", "tables", "context_lengths", *case.cache_names
    tensors = {name: to_torch(arrays[name]) for name in names}
    tokens = tensors["query"], tensors["key"], tensors.get("value")
    return lambda: (entry.contender.attend(case, tensors, *tokens),)


class PagedMeasurement:
    """Making one starts its compilations in `pool`. Run none until all have ended."""

    def __init__(
        self,
        case: PagedCase,
        contenders: Sequence[Contender[PagedCase]],
        device: jax.Device,
        pool: Executor,
    ) -> None:
        self.case, self.device = case, device
        self.entries = [Entry(contender, "forward", repeats=case.calls) for contender in contenders]
        later = partial(compile_later, pool, device)
        shapes = jax.eval_shape(case.inputs)
        self.inputs = later(case.inputs)
        output = jax.ShapeDtypeStruct(case.output_shape, "bfloat16")
        self.sample_output = later(partial(check.sample_queries, case), output)
        self.sample_inputs = later(partial(check.sample_inputs, case), shapes)
        for entry in self.entries:
            if not entry.contender.is_torch:
                with entry.recording_failure():
                    function = partial(chain, entry.contender, case)
                    entry.program = later(function, shapes, is_timed=True)

    def run(self, rounds: int, round_seconds: float) -> list[Result]:
        case, arrays = self.case, jax.block_until_ready(self.inputs.result()())
        samples = jax.device_get(self.sample_inputs.result()(arrays))

        @cache
        def expected(solved: PagedCase, dtype: str) -> np.ndarray:
            return check.expected_output(solved, *samples[dtype])

        for entry in self.entries:
            if "failure" not in entry.result:
                solved = case.without_options() if entry.contender.name == PLAIN else case
                wanted = expected(solved, FP8 if entry.contender.name == FP8_CACHE else "bfloat16")
                with entry.recording_failure():
                    entry.call = bind(entry, case, arrays)
                    entry.finish(results := entry.call())
                    output = results[0]
                    if entry.contender.is_torch:  # whose axes of size 1 may have any stride
                        output = from_torch(output.flatten()).reshape(case.output_shape)
                    actual = jax.device_get(self.sample_output.result()(output))
                    errors = relative_errors([actual], [wanted])
                    entry.record_errors(errors, {"output": LIMITS["bfloat16"]})
        take_turns(self.entries, self.device, rounds, round_seconds)
        for entry in self.entries:
            is_fp8 = entry.contender.name == FP8_CACHE
            entry.result["flops"] = case.flops("forward")
            entry.result["cache_bytes"] = case.cache_bytes() // (2 if is_fp8 else 1)
        return [entry.result for entry in self.entries]
