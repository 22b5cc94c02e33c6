"""A run's ratios, as lines of text."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.core.contender import FP8_CACHE, MODES, OURS, OWN
from benchmarks.core.records import (
    Record,
    by_suite,
    contenders_of,
    ratio,
    ratios,
    results_of,
    speeds_by_spread,
)

SWEEPS = ("grid", "portable", "unequal-heads", "head-192", "fp8")  # whose cases are of one kind
AVERAGED = (*SWEEPS, "spread", "trained", "untuned")
OWN_SPREADS = ("spread-kernels", "spread-decode")  # which compare us with ourselves


def _means(title: str, records: Sequence[Record], mode: str) -> Iterator[str]:
    timed = [record for record in records if not record["case"].get("accuracy")]
    for peer in contenders_of(timed, mode):
        if found := ratios(timed, mode, peer):
            yield (
                f"{title} {mode}: {statistics.geometric_mean(found):.3f}x {peer} "
                f"over {len(found)} of {len(timed)} cases, lowest {min(found):.2f}x"
            )


def _each(record: Record, mode: str) -> Iterator[str]:
    found = {name: x for name in results_of(record, mode) if (x := ratio(record, mode, name))}
    parts = [
        f"{name} {x:.2f}x bfloat16" if name == FP8_CACHE else f"{x:.2f}x {name}"
        for name, x in found.items()
        if name in OWN
    ]
    if peers := [(x, name) for name, x in found.items() if name not in OWN]:
        ranked = [f"{x:.2f}x {name}" for x, name in sorted(peers)]
        parts = [ranked[0] + " (the fastest peer)" * (len(peers) > 1), *ranked[1:], *parts]
    if parts:
        yield f"{record['suite']} {mode}, {record['case']['name']}: {', '.join(parts)}"


def _errors(record: Record) -> Iterator[str]:
    results = results_of(record, "forward") | results_of(record, "training")
    ours = results[OURS].get("errors", {}) if OURS in results else {}
    for peer, result in results.items():
        theirs = result.get("errors", {})
        if peer != OURS and (found := [ours[key] / theirs[key] for key in ours if theirs.get(key)]):
            title = f"{record['suite']}, {record['case']['name']}"
            yield f"{title}: error at most {max(found):.3f}x {peer}'s"


def _spreads(suite: str, records: Sequence[Record]) -> Iterator[str]:
    for kernel, speeds in speeds_by_spread(records).items():
        (lowest, base), *others = speeds.items()
        if base and (parts := [f"{x / base:.2f}x at {spread}" for spread, x in others if x]):
            yield f"{suite}, {kernel}: {', '.join(parts)}, of its speed at spread {lowest}"


def _lines(suites: dict[str, list[Record]]) -> Iterator[str]:
    for suite, records in suites.items():
        if suite in OWN_SPREADS:
            yield from _spreads(suite, records)
            continue
        for mode in MODES:
            if suite in AVERAGED:
                yield from _means(suite, records, mode)
            if suite == "grid":
                of_128 = [record for record in records if record["case"]["head_size"] == 128]
                yield from _means("grid at head size 128", of_128, mode)
            if suite not in SWEEPS:
                for record in records:
                    yield from _each(record, mode)
        for record in records:
            if record["case"].get("accuracy"):
                yield from _errors(record)
    for peer in ("cuDNN", "cuDNN-PyTorch"):
        against = [
            (found, f"{peer} in {suite} {mode}, {record['case']['name']}")
            for suite, records in suites.items()
            for record in records
            for mode in MODES
            if (found := ratio(record, mode, peer))
        ]
        if against:
            yield "Worst case: {:.2f}x {}".format(*min(against))


def ratio_lines(records: Sequence[Record]) -> str:
    """Geometric means for a sweep, and each case's ratios for any other suite."""
    return "\n".join(_lines(by_suite(records)))
