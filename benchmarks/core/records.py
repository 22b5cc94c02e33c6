"""The JSON that runs write: one record for each case, with one result for each contender."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, Literal, NotRequired, Required, TypedDict

import jax

from benchmarks.core.cases import BaseCase
from benchmarks.core.contender import FP8_CACHE, OURS, OWN, PLAIN

WRONG = "wrong results"
CPU_SUITES = ("cpu", "cpu-functions")


class Result(TypedDict, total=False):
    """Of one contender in one mode."""

    contender: Required[str]
    mode: Required[str]
    failure: str
    seconds: float  # of one call, in the median round
    rounds: list[float]
    flops: float
    cache_bytes: int
    errors: dict[str, float]
    unquantised_error: float  # of the output, against the inputs before they were rounded to FP8
    temporary_bytes: int
    # Of a whole training step:
    compile_seconds: float
    peak_bytes: int
    loss: float
    gradient_norm: float


class Record(TypedDict):
    suite: str
    case: dict[str, Any]  # its fields
    device: str
    jax: str
    results: list[Result]
    failure: NotRequired[str]  # of the whole case
    absent: NotRequired[list[str]]  # peers that take the case, but are not there to be run
    parameters: NotRequired[int]  # of a model


def new_record(suite: str, case: BaseCase, device: jax.Device) -> Record:
    kind = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    return Record(suite=suite, case=asdict(case), device=kind, jax=jax.__version__, results=[])


def by_suite(records: Iterable[Record]) -> dict[str, list[Record]]:
    suites: dict[str, dict[str, Record]] = {}
    for record in records:
        suites.setdefault(record["suite"], {})[record["case"]["name"]] = record
    return {suite: list(cases.values()) for suite, cases in suites.items()}


def results_of(record: Record, mode: str) -> dict[str, Result]:
    """Of a contender that ran in several ways, the fastest right one."""

    def rank(result: Result) -> tuple[bool, float]:
        return "failure" in result, result.get("seconds", math.inf)

    results: dict[str, list[Result]] = {}
    for result in record["results"]:
        if result["mode"] == mode:
            results.setdefault(result["contender"], []).append(result)
    return {name: min(ways, key=rank) for name, ways in results.items()}


def contenders_of(records: Sequence[Record], mode: str) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in results_of(record, mode)))


def failures(record: Record, *contenders: str) -> list[str]:
    """Of these contenders, or of all."""
    return ([record["failure"]] if "failure" in record else []) + [
        f"{result['contender']} {result['mode']}: {result['failure']}"
        for result in record["results"]
        if "failure" in result and (not contenders or result["contender"] in contenders)
    ]


def is_wrong(result: Result) -> bool:
    return result.get("failure", "").startswith(WRONG)


def seconds(record: Record, mode: str, contender: str) -> float | None:
    """A peer's wrong results have a time, since leaving them out would flatter us. Ours do not."""
    result = results_of(record, mode).get(contender)
    if not result or ("failure" in result and (contender in OWN or not is_wrong(result))):
        return None
    return result.get("seconds")


def unit_of(record: Record) -> tuple[str, Literal["flops", "cache_bytes"], float]:
    """Its name, the figure that it counts, and its size."""
    case = record["case"]
    if "contexts" in case and not (case["is_prefill"] or case.get("is_compute_bound")):
        return "GB/s", "cache_bytes", 1e9
    is_on_cpu = record["suite"] in CPU_SUITES
    return ("GFLOP/s", "flops", 1e9) if is_on_cpu else ("TFLOP/s", "flops", 1e12)


def speed(record: Record, mode: str, contender: str) -> float | None:
    """In the record's unit."""
    _, figure, size = unit_of(record)
    taken = seconds(record, mode, contender)
    return taken and results_of(record, mode)[contender][figure] / taken / size


def ratio(record: Record, mode: str, other: str) -> float | None:
    """Our speed over the other's, except that the FP8 cache's is over ours."""
    ours, theirs = seconds(record, mode, OURS), seconds(record, mode, other)
    if not (ours and theirs) or other == OURS:
        return None
    if other == PLAIN:  # which may see fewer pairs
        results = results_of(record, mode)
        theirs *= results[OURS]["flops"] / results[PLAIN]["flops"]
    return ours / theirs if other == FP8_CACHE else theirs / ours


def speeds_by_spread(records: Sequence[Record]) -> dict[str, dict[int, float | None]]:
    """Each of our kernels' forward speeds, from the lowest spread up."""
    kernels: dict[str, dict[int, float | None]] = {}
    names = contenders_of(records, "forward") or [OURS]
    for record in sorted(records, key=lambda record: record["case"]["spread"]):
        spread = record["case"]["spread"]
        title = record["case"]["name"].removesuffix(f", spread {spread}")
        for name in names:
            speeds = kernels.setdefault(title if name == OURS else f"{title}, {name}", {})
            speeds[spread] = speed(record, "forward", name)
    return kernels


def ratios(records: Sequence[Record], mode: str, other: str) -> list[float]:
    return [found for record in records if (found := ratio(record, mode, other))]
