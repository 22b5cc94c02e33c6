"""Times jaxflash beside each installed peer, and writes the figures as JSON."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks.core.contender import MODES, OURS, OWN, Contender
from benchmarks.core.records import CPU_SUITES, Record, Result, failures, new_record, unit_of
from benchmarks.dense.cases import SUITES, Case
from benchmarks.dense.contenders import JAXFLASH, PEERS
from benchmarks.dense.measure import Measurement
from benchmarks.paged.cases import PAGED_SUITES, PagedCase
from benchmarks.paged.contenders import PAGED_CONTENDERS
from benchmarks.paged.measure import PagedMeasurement
from benchmarks.report.ratios import ratio_lines

ALL_SUITES: dict[str, Sequence[Case | PagedCase]] = {
    name: [*SUITES.get(name, ()), *PAGED_SUITES.get(name, ())] for name in SUITES | PAGED_SUITES
}
# These get three times the rounds: their ratios stand alone, with no mean to even out the noise.
CLOSE_SUITES = (
    *("spread", "trained", "workloads", "functions", "short", "cpu-functions"),
    *("layers", "tree", "invariant", "max-logits"),
)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    names = dict.fromkeys(contender.name for contender in (*PEERS, *PAGED_CONTENDERS))
    peers = [name.lower() for name in names if name not in OWN]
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
    _, figure, size = unit_of(record)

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


def contenders_for(
    case: Case | PagedCase, device: jax.Device, options: argparse.Namespace
) -> list[Contender[Any]]:
    """Those that take it and are asked for, installed or not."""
    known: Sequence[Contender[Any]]
    known = PAGED_CONTENDERS if isinstance(case, PagedCase) else (JAXFLASH, *PEERS)
    return [
        one
        for one in known
        if one.name in OWN or one.name.lower() in options.peers
        if case.peers is None or one.name in (OURS, *case.peers)
        if one.takes(case, device.platform)
    ]


def prepare(
    case: Case | PagedCase, device: jax.Device, options: argparse.Namespace, pool: Executor
) -> Measurement | PagedMeasurement:
    contenders = [one for one in contenders_for(case, device, options) if one.installed()]
    if isinstance(case, PagedCase):
        return PagedMeasurement(case, contenders, device, pool)
    return Measurement(case, contenders, options.modes, device, pool)


def absent(case: Case | PagedCase, device: jax.Device, options: argparse.Namespace) -> list[str]:
    return sorted({x.name for x in contenders_for(case, device, options) if not x.installed()})


def benchmark(
    work: Sequence[tuple[str, Case | PagedCase, jax.Device]], options: argparse.Namespace
) -> list[Record]:
    """Measures each (suite, case, device), saving after every one."""
    start = time.perf_counter()
    with ThreadPoolExecutor(options.compile_threads) as pool:
        measurements = [prepare(case, device, options, pool) for _, case, device in work]
        if missing := {name for _, case, device in work for name in absent(case, device, options)}:
            print("Not installed:", ", ".join(sorted(missing)))
    print(f"Compiled in {time.perf_counter() - start:.0f} s", flush=True)

    records: list[Record] = []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for (suite, case, device), measurement in zip(work, measurements, strict=True):
        record = new_record(suite, case, device)
        record["absent"] = absent(case, device, options)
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
