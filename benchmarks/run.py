"""Times jaxflash beside each installed peer, and writes the figures as JSON."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import jax

from benchmarks.core.contender import FP8_CACHE, MODES, OURS, OWN, PLAIN, CaseT, Contender
from benchmarks.core.records import CPU_SUITES, Record, Result, failures, new_record, unit_of
from benchmarks.dense.cases import SUITES, Case
from benchmarks.dense.contenders import JAXFLASH, PEERS
from benchmarks.dense.measure import Measurement
from benchmarks.paged.cases import PAGED_SUITES, PagedCase
from benchmarks.paged.contenders import PAGED_CONTENDERS
from benchmarks.paged.measure import PagedMeasurement
from benchmarks.report.ratios import ratio_lines

ALL_SUITES: dict[str, Sequence[Case | PagedCase]] = {**SUITES, **PAGED_SUITES}
# These get three times the rounds: their ratios stand alone, with no mean to even out the noise.
CLOSE_SUITES = ("spread", "trained", "workloads", "functions", "short", "cpu-functions")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    peers = [peer.name.lower() for peer in PEERS if peer.name != PLAIN]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=ALL_SUITES, help="default: all for the default device")
    add("--peers", nargs="*", type=str.lower, choices=peers, default=peers, help="default: all")
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--match", nargs="+", default=[""], help="only cases whose names hold one of these")
    add("--rounds", type=int, default=4)
    add("--round-seconds", type=float, default=0.04)
    add("--compile-threads", type=int, default=os.cpu_count())
    add("--output", type=Path, default=Path("build/benchmarks.json"))
    return parser.parse_args(argv)


def show(record: Record) -> None:
    _, figure, size = unit_of(record["suite"])

    def cell(result: Result) -> str:
        if "seconds" not in result:
            return f"{max(result['errors'].values()):.2e}"
        if record["case"].get("calls", 1) > 1:
            return f"{result['seconds'] * 1e6:.1f}us"
        return f"{result[figure] / result['seconds'] / size:.0f}"

    for mode in MODES:
        cells = [
            f"{result['contender']} {cell(result)}"
            for result in record["results"]
            if result["mode"] == mode and ("seconds" in result or "errors" in result)
        ]
        if cells:
            print(f"{record['case']['name']:42} {mode:8} " + "  ".join(cells), flush=True)
    for failure in failures(record):
        print(f"  FAILED {failure[:400]}", flush=True)


def chosen(
    contenders: Sequence[Contender[CaseT]], options: argparse.Namespace
) -> list[Contender[CaseT]]:
    return [one for one in contenders if one.name in OWN or one.name.lower() in options.peers]


def contenders_for(
    case: CaseT, known: Sequence[Contender[CaseT]], options: argparse.Namespace
) -> list[Contender[CaseT]]:
    contenders = [one for one in chosen(known, options) if one.installed()]
    if case.peers is None:
        return contenders
    return [one for one in contenders if one.name in (OURS, FP8_CACHE, *case.peers)]


def prepare(
    case: Case | PagedCase, device: jax.Device, options: argparse.Namespace, pool: Executor
) -> Measurement | PagedMeasurement:
    if isinstance(case, PagedCase):
        return PagedMeasurement(case, contenders_for(case, PAGED_CONTENDERS, options), device, pool)
    contenders = contenders_for(case, (JAXFLASH, *PEERS), options)
    return Measurement(case, contenders, options.modes, device, pool)


def benchmark(
    work: Sequence[tuple[str, Case | PagedCase, jax.Device]], options: argparse.Namespace
) -> list[Record]:
    """Measures each (suite, case, device), saving after every one."""
    start = time.perf_counter()
    if missing := [peer.name for peer in chosen(PEERS, options) if not peer.installed()]:
        print("Not installed:", ", ".join(missing))
    with ThreadPoolExecutor(options.compile_threads) as pool:
        measurements = [prepare(case, device, options, pool) for _, case, device in work]
    print(f"Compiled in {time.perf_counter() - start:.0f} s", flush=True)

    records: list[Record] = []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for (suite, case, device), measurement in zip(work, measurements, strict=True):
        record = new_record(suite, case, device)
        rounds = options.rounds * (3 if suite in CLOSE_SUITES else 1)
        try:
            record["results"] = measurement.run(rounds, options.round_seconds)
        except Exception as error:
            record["failure"] = f"{case.name}: {type(error).__name__}: {error}"[:500]
        records.append(record)
        options.output.write_text(json.dumps(records, indent=1) + "\n")
        show(record)
    print(ratio_lines(records))
    print(f"Wrote {options.output} after {time.perf_counter() - start:.0f} s")
    return records


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too
    device, cpu = jax.devices()[0], jax.devices("cpu")[0]
    suites = options.suites or [
        name for name in ALL_SUITES if (name in CPU_SUITES) == (device == cpu)
    ]
    work = [
        (suite, case, cpu if suite in CPU_SUITES else device)
        for suite in suites
        for case in ALL_SUITES[suite]
        if any(text in case.name for text in options.match)
    ]
    if not work:
        sys.exit(f"No case of {', '.join(suites)} matches {options.match}.")
    return int(any(failures(record, *OWN) for record in benchmark(work, options)))


if __name__ == "__main__":
    sys.exit(main())
