"""Compiles, checks and times one case of `dot_product_attention`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.activations import recording
from benchmarks.core.cases import TOKENS, Arrays
from benchmarks.core.contender import PLAIN, Contender, Tensor, Tensors
from benchmarks.core.errors import RESULTS, relative_errors
from benchmarks.core.records import Result
from benchmarks.core.tensors import from_torch, to_torch
from benchmarks.core.timing import Entry, compile_later, take_turns
from benchmarks.dense import check
from benchmarks.dense.cases import Case


def step(entry: Entry[Case], case: Case, arrays: Tensors) -> tuple[Tensor, ...]:
    """The output, and in training the gradients too. Or the output and the largest logits."""
    attend = partial(entry.contender.attend, case, arrays)
    tokens = [arrays[name] for name in TOKENS]
    if case.is_jvp:
        return (jax.jvp(attend, tokens, [arrays[f"{name}_tangent"] for name in TOKENS])[1],)
    if entry.mode == "forward":
        results = attend(*tokens)
        return results if case.return_max_logits and entry.contender.name != PLAIN else (results,)
    if entry.contender.is_torch:
        import torch

        output = attend(*tokens)
        return (output, *torch.autograd.grad(output, tokens, arrays["cotangent"]))

    def trained(tokens: list[Tensor], weights: Tensors) -> Tensor:
        return entry.contender.attend(case, arrays | weights, *tokens)

    names = ["table"] * case.table + ["bias"] * case.trains_bias
    output, pullback = jax.vjp(trained, tokens, {name: arrays[name] for name in names})
    of_tokens, of_weights = pullback(arrays["cotangent"])
    return (output, *of_tokens, *of_weights.values())


def bind(entry: Entry[Case], case: Case, arrays: Arrays) -> Callable[[], tuple[Tensor, ...]]:
    if entry.program is not None:
        return partial(entry.program.result(), arrays)
    names = (*TOKENS, "cotangent", "offsets", *(f"{name}_descale" for name in TOKENS))
    tensors = {name: to_torch(arrays[name]) for name in names if name in arrays}
    if entry.mode == "training":
        for name in TOKENS:
            tensors[name].requires_grad_()
    return partial(step, entry, case, tensors)


class Expected(NamedTuple):
    results: list[np.ndarray]
    limits: dict[str, float]  # on their errors
    unquantised: list[np.ndarray] | None  # the results for the inputs before their rounding to FP8

    @classmethod
    def of(cls, case: Case, parts: check.Samples) -> "Expected":
        results, unquantised = check.expected_results(case, parts), None
        if "unquantised" in parts:
            unquantised = check.expected_results(case, {"tokens": parts["unquantised"]})
        return cls(results, check.limits(case, parts, results), unquantised)


class Measurement:
    """Making one starts its compilations in `pool`. Run none until all have ended."""

    def __init__(
        self,
        case: Case,
        contenders: Sequence[Contender[Case]],
        modes: Sequence[str],
        device: jax.Device,
        pool: Executor,
    ) -> None:
        self.case, self.device = case, device
        self.entries = [
            Entry(contender, mode)
            for mode in modes
            if mode in case.modes
            for contender in contenders
            if mode in contender.modes
        ]
        later = partial(compile_later, pool, device)
        shapes = jax.eval_shape(case.inputs)
        recorded = {
            name: jax.ShapeDtypeStruct((1, *shapes[name].shape[1:]), "bfloat16")
            for name in TOKENS
            if case.layer is not None
        }
        self.inputs = later(case.inputs, recorded)
        sampled = [shapes[name] for name in ("cotangent", *TOKENS)]
        self.sample = later(partial(check.sample, case), shapes, *sampled)
        for entry in self.entries:
            if not entry.contender.is_torch:
                with entry.recording_failure():
                    function = partial(step, entry, case)
                    entry.program = later(function, shapes, is_timed=not case.accuracy)

    def run(self, rounds: int, round_seconds: float) -> list[Result]:
        case = self.case
        recorded = {} if case.layer is None else recording.load(case.layer, case.length)
        arrays = jax.block_until_ready(self.inputs.result()(recorded))
        expected = Expected.of(case, self._sample(arrays, [arrays["cotangent"]]))
        for entry in self.entries:
            if "failure" not in entry.result:
                with entry.recording_failure():
                    self._check(entry, arrays, expected)
                    if not case.accuracy:
                        entry.call = bind(entry, case, arrays)
        take_turns(self.entries, self.device, rounds, round_seconds)
        for entry in self.entries:
            solved = case.without_options() if entry.contender.name == PLAIN else case
            entry.result["flops"] = solved.flops(entry.mode)
        return [entry.result for entry in self.entries]

    def _sample(self, arrays: Arrays, results: Sequence[jax.Array]) -> check.Samples:
        """The inputs stand in for the gradients that `results` lacks."""
        rest = [arrays[name] for name in TOKENS[len(results) - 1 :]]
        return jax.device_get(self.sample.result()(arrays, *results, *rest))

    def _check(self, entry: Entry[Case], arrays: Arrays, expected: Expected) -> None:
        results = bind(entry, self.case, {**arrays, "cotangent": arrays["sparse_cotangent"]})()
        entry.finish(results)
        if entry.program is None:
            results = tuple(map(from_torch, results))
        else:
            memory = entry.program.result().memory_analysis()
            entry.result["temporary_bytes"] = memory.temp_size_in_bytes
        if entry.contender.name == PLAIN:  # which solves another problem, checked in the grid
            return
        count = 1 if entry.mode == "forward" else len(RESULTS)
        parts = self._sample(arrays, results[:count])
        actual = parts["tokens"][:count]
        errors = relative_errors(actual, expected.results)
        if self.case.return_max_logits:
            errors["max_logits"] = check.max_logits_error(self.case, parts, np.asarray(results[1]))
        entry.record_errors(errors, expected.limits)
        if expected.unquantised:
            errors = relative_errors(actual, expected.unquantised)
            entry.result["unquantised_error"] = errors["output"]
