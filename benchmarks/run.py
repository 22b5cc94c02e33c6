"""Times jaxflash beside each installed peer, and writes the figures as JSON."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from benchmarks.cases import SUITES, Case
from benchmarks.contenders import JAXFLASH, OURS, PEERS, PLAIN
from benchmarks.measure import Measurement
from benchmarks.report import MODES, Record, summary, unit_of


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    peers = [peer.name.lower() for peer in PEERS if peer.name != PLAIN]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, help="default: all that are for the default device")
    add("--peers", nargs="*", type=str.lower, choices=peers, default=peers, help="default: all")
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--match", nargs="+", default=[""], help="only cases whose names hold one of these")
    add("--rounds", type=int, default=4)
    add("--round-seconds", type=float, default=0.04)
    add("--compile-threads", type=int, default=os.cpu_count())
    add("--output", type=Path, default=Path("build/benchmarks.json"))
    return parser.parse_args(argv)


def describe(device: Any) -> str:
    return f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind


def show(record: Record) -> None:
    unit = unit_of(record["suite"])[1]
    for mode in MODES:
        cells = [
            f"{result['contender']} {result['flops'] / result['seconds'] / unit:.0f}"
            if "seconds" in result
            else f"{result['contender']} {max(result.get('errors', {}).values(), default=0):.2e}"
            for result in record["results"]
            if result["mode"] == mode and ("seconds" in result or "errors" in result)
        ]
        if cells:
            print(f"{record['case']['name']:34} {mode:8} " + "  ".join(cells), flush=True)
    for failure in failures(record):
        print(f"  FAILED {failure[:200]}", flush=True)


def failures(record: Record, contender: str | None = None) -> list[str]:
    return ([record["failure"]] if "failure" in record else []) + [
        f"{result['contender']} {result['mode']}: {result['failure']}"
        for result in record["results"]
        if "failure" in result and contender in (None, result["contender"])
    ]


def benchmark(work: Sequence[tuple[str, Case, Any]], options: argparse.Namespace) -> list[Record]:
    """Measures each (suite, case, device), saving after every one."""
    start = time.perf_counter()
    wanted = [peer for peer in PEERS if peer.name.lower() in (PLAIN, *options.peers)]
    contenders = [JAXFLASH, *(peer for peer in wanted if peer.installed())]
    if missing := [peer.name for peer in wanted if peer not in contenders]:
        print("Not installed:", ", ".join(missing))
    with ThreadPoolExecutor(options.compile_threads) as pool:
        measurements = [
            Measurement(case, contenders, options.modes, device, pool) for _, case, device in work
        ]
    print(f"Compiled in {time.perf_counter() - start:.0f} s", flush=True)

    records: list[Record] = []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for (suite, case, device), measurement in zip(work, measurements, strict=True):
        record: Record = dict(
            suite=suite, case=asdict(case), device=describe(device), jax=jax.__version__, results=[]
        )
        try:
            record["results"] = measurement.run(options.rounds, options.round_seconds)
        except Exception as error:
            record["failure"] = f"{case.name}: {type(error).__name__}: {error}"[:500]
        records.append(record)
        options.output.write_text(json.dumps(records, indent=1) + "\n")
        show(record)
    print(summary(records))
    print(f"Wrote {options.output} after {time.perf_counter() - start:.0f} s")
    return records


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too
    device, cpu = jax.devices()[0], jax.devices("cpu")[0]
    suites = options.suites or [suite for suite in SUITES if (suite == "cpu") == (device == cpu)]
    work = [
        (suite, case, cpu if suite == "cpu" else device)
        for suite in suites
        for case in SUITES[suite]
        if any(text in case.name for text in options.match)
    ]
    if not work:
        sys.exit(f"No case of {', '.join(suites)} matches {options.match}.")
    return int(any(failures(record, OURS) for record in benchmark(work, options)))


if __name__ == "__main__":
    sys.exit(main())
