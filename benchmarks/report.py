"""Turns the JSON of one or more runs into tables and a plot. It needs no GPU.

A suite's tables replace whatever lies between `<!-- benchmark SUITE -->` and `<!-- end -->` in the
page. Where two runs hold the same case, the later one counts.
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.check import RESULTS
from benchmarks.contenders import OURS

Record = dict[str, Any]
MODES = ("forward", "training")
DOCS = Path(__file__).parent.parent / "docs"


def unit_of(suite: str) -> tuple[str, float]:
    return ("GFLOP/s", 1e9) if suite == "cpu" else ("TFLOP/s", 1e12)


def by_suite(records: Iterable[Record]) -> dict[str, list[Record]]:
    suites: dict[str, dict[str, Record]] = {}
    for record in records:
        suites.setdefault(record["suite"], {})[record["case"]["name"]] = record
    return {suite: list(cases.values()) for suite, cases in suites.items()}


def results_of(record: Record, mode: str) -> dict[str, Record]:
    return {result["contender"]: result for result in record["results"] if result["mode"] == mode}


def contenders_of(records: Sequence[Record], mode: str) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in results_of(record, mode)))


def speed(record: Record, mode: str, contender: str) -> float | None:
    """In the suite's unit. Wrong results have no speed."""
    result = results_of(record, mode).get(contender, {})
    if "failure" in result or "seconds" not in result:
        return None
    return result["flops"] / result["seconds"] / unit_of(record["suite"])[1]


def ratios(records: Sequence[Record], mode: str, peer: str) -> list[float]:
    pairs = ((speed(record, mode, OURS), speed(record, mode, peer)) for record in records)
    return [ours / theirs for ours, theirs in pairs if ours and theirs]


def summary(records: Sequence[Record]) -> str:
    return "\n".join(
        f"{suite} {mode}: {statistics.geometric_mean(found):.3f}x {peer} over {len(found)} "
        f"of {len(cases)} cases, lowest {min(found):.2f}x"
        for suite, cases in by_suite(records).items()
        for mode in MODES
        for peer in contenders_of(cases, mode)
        if peer != OURS and (found := ratios(cases, mode, peer))
    )


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, rule, *rows))


def speed_cell(record: Record, mode: str, contender: str) -> str:
    found = speed(record, mode, contender)
    if found is None:
        return "failed" if "failure" in record or contender in results_of(record, mode) else ""
    ratio = [] if contender == OURS else ratios([record], mode, contender)
    return f"{found:.{int(found < 100)}f}" + "".join(f" ({x:.2f}x)" for x in ratio)


def speed_table(records: Sequence[Record], mode: str) -> str:
    names, suite = contenders_of(records, mode), records[0]["suite"]
    rows = [[r["case"]["name"], *(speed_cell(r, mode, name) for name in names)] for r in records]
    if suite in ("grid", "portable", "unequal-heads"):  # whose cases are of one kind
        found = [[] if name == OURS else ratios(records, mode, name) for name in names]
        for label, reduce in (("Geometric mean", statistics.geometric_mean), ("Lowest", min)):
            rows.append([f"**{label}**", *(f"**{reduce(x):.2f}x**" if x else "" for x in found)])
    return markdown([f"{mode.capitalize()}, {unit_of(suite)[0]}", *names], rows)


def memory_table(records: Sequence[Record]) -> str:
    rows = [
        [f"{name}, {record['case']['name']}", f"{result['temporary_bytes'] / 2**20:,.1f}"]
        for record in records
        for name, result in results_of(record, "training").items()
        if "temporary_bytes" in result
    ]
    return markdown(["XLA's temporaries in training", "MiB"], rows)


def accuracy_table(record: Record) -> str:
    results = {**results_of(record, "forward"), **results_of(record, "training")}
    rows = [
        [name, *(f"{errors[key]:.2e}" if key in errors else "" for key in RESULTS)]
        for name, result in results.items()
        if (errors := result.get("errors"))
    ]
    return markdown(["Norm of the error over that of the result", *RESULTS], rows)


def tables(suite: str, records: Sequence[Record]) -> str:
    source = "; ".join(dict.fromkeys(f"{r['device']}, JAX {r['jax']}" for r in records))
    if suite == "accuracy":
        parts = [f"{source}.", *map(accuracy_table, records)]
    else:
        parts = [f"{source}. In brackets, jaxflash's speed over that column's."]
        parts += [speed_table(records, mode) for mode in MODES if contenders_of(records, mode)]
    if suite in ("cpu", "float32"):
        parts.append(memory_table(records))
    return "\n\n".join(parts)


def plot(records: Sequence[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    colors = {OURS: "#d55e00", "cuDNN": "#009e73", "FA3": "#0072b2", "FA3-JAX": "#56b4e9"}
    sizes = sorted({record["case"]["head_size"] for record in records})
    figure = Figure(figsize=(1 + 4 * len(sizes), 6.5), layout="constrained")
    panels = figure.subplots(len(MODES), len(sizes), sharey=True, squeeze=False)
    legend = {}
    for mode, row in zip(MODES, panels, strict=True):
        row[0].set_ylabel(unit_of("grid")[0])
        for size, panel in zip(sizes, row, strict=True):
            shown = [record for record in records if record["case"]["head_size"] == size]
            names = contenders_of(shown, mode)
            for index, name in enumerate(names):
                legend[name] = panel.bar(
                    [x - 0.4 + (index + 0.5) * 0.8 / len(names) for x in range(len(shown))],
                    [speed(record, mode, name) or 0 for record in shown],
                    width=0.8 / len(names),
                    color=colors.get(name, "#999999"),
                )
            cases = [record["case"] for record in shown]
            labels = [f"{c['length']}\n{'causal' if c['is_causal'] else 'full'}" for c in cases]
            panel.set_xticks(range(len(shown)), labels)
            panel.set_title(f"{mode.capitalize()}, head size {size}")
            panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"bfloat16 attention on {records[0]['device']}, by sequence length")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=6, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--page", type=Path, default=DOCS / "performance.md")
    parser.add_argument("--plot", type=Path, default=DOCS / "images" / "performance.png")
    options = parser.parse_args(argv)
    records = [record for run in options.runs for record in json.loads(run.read_text())]
    page = options.page.read_text() if options.page.exists() else ""
    for suite, cases in by_suite(records).items():
        begin, end, text = f"<!-- benchmark {suite} -->", "<!-- end -->", tables(suite, cases)
        if found := re.search(f"{begin}.*?{end}", page, flags=re.DOTALL):
            page = f"{page[: found.start()]}{begin}\n\n{text}\n\n{end}{page[found.end() :]}"
            options.page.write_text(page)
        else:
            print(f"{options.page} has no {begin} ... {end} for this:\n\n{text}\n")
        if suite == "grid":
            plot(cases, options.plot)
    print(summary(records))


if __name__ == "__main__":
    main()
