"""Times on one device its whole share of a causal zigzag ring of eight, in training, with the
merges but without the transfers. It is a model of a ring, and not a run on eight devices."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.dense.cases import Case
from benchmarks.ring.measure import measure
from benchmarks.ring.share import DEVICES

CASES = (Case("16 heads", batch=1), Case("16 heads on 4 key heads", batch=1, group=4))
HEADER = (
    "| Case | One device, TFLOP/s | A ring's share, TFLOP/s | Ratio | Its time, ms | "
    "Sent forward, MB | Sent backward, MB | Hidden from, GB/s |\n" + "|---" * 8 + "|"
)
NOTE = (
    "The last column is the speed, one way on one link, at which neither pass's transfers take "
    "longer than its work. The last trip of the keys' gradients has no work to hide under."
)


def row(record: dict[str, Any]) -> str:
    seconds, sent = record["seconds"], record["bytes"]
    single = record["flops"] / seconds["single_device"]
    ring = record["flops"] / DEVICES / seconds["ring"]
    times, sizes = ([x["ring_forward"], x["ring"] - x["ring_forward"]] for x in (seconds, sent))
    link = max(size / time for size, time in zip(sizes, times, strict=True))
    cells = [
        record["case"]["name"],
        *(f"{speed / 1e12:.3g}" for speed in (single, ring)),
        f"{ring / single:.2f}x",
        f"{seconds['ring'] * 1e3:.1f}",
        *(f"{size / 1e6:,.0f}" for size in sizes),
        f"{link / 1e9:.3g}",
    ]
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ring", description=__doc__)
    parser.add_argument("--length", type=int, default=131072, help="of the whole sequence")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--round-seconds", type=float, default=0.2)
    parser.add_argument("--output", type=Path, default=Path("build/ring.json"))
    options = parser.parse_args(argv)
    if options.length <= 0 or options.length % (2 * DEVICES):
        parser.error(f"--length must be a positive multiple of {2 * DEVICES}")
    options.output.parent.mkdir(parents=True, exist_ok=True)

    print(HEADER)
    records = []
    for case in CASES:
        case = replace(case, length=options.length)
        records.append(measure(case, options.rounds, options.round_seconds))
        options.output.write_text(json.dumps(records, indent=1) + "\n")
        print(row(records[-1]), flush=True)
    print(f"\n{NOTE}")


if __name__ == "__main__":
    main()
