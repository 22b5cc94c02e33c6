"""Each suite's tables, in Markdown."""

import statistics
from collections.abc import Sequence

from benchmarks.core.contender import FP8_CACHE, MODES, OURS
from benchmarks.core.errors import RESULTS
from benchmarks.core.records import (
    Record,
    contenders_of,
    is_wrong,
    ratio,
    ratios,
    results_of,
    seconds,
    speed,
    speeds_by_spread,
    unit_of,
)
from benchmarks.report.page import Table
from benchmarks.report.ratios import AVERAGED, OWN_SPREADS

WRONG_MARK = "†"


def cell(record: Record, mode: str, contender: str, per_second: float | None = None) -> str:
    """The speed, or the time in a unit of which a second has `per_second`."""
    taken, results = seconds(record, mode, contender), results_of(record, mode)
    if taken is None:
        return "failed" if "failure" in record or contender in results else ""
    figure = taken * per_second if per_second else speed(record, mode, contender)
    text = f"{figure:.{int(figure < 100)}f}" + WRONG_MARK * is_wrong(results[contender])
    return f"{text} ({found:.2f}x)" if (found := ratio(record, mode, contender)) else text


def speed_table(records: Sequence[Record], mode: str) -> Table:
    names, suite = contenders_of(records, mode), records[0]["suite"]
    rows = [[r["case"]["name"], *(cell(r, mode, name) for name in names)] for r in records]
    if suite in AVERAGED:
        found = [ratios(records, mode, name) for name in names]
        for label, reduce in (("Geometric mean", statistics.geometric_mean), ("Lowest", min)):
            rows.append([f"**{label}**", *(f"**{reduce(x):.2f}x**" if x else "" for x in found)])
    return Table([f"{mode.capitalize()}, {unit_of(records[0])[0]}", *names], rows)


def spread_table(records: Sequence[Record]) -> Table:
    spreads = sorted({record["case"]["spread"] for record in records})
    rows = []
    for kernel, speeds in speeds_by_spread(records).items():
        base, cells = speeds.get(spreads[0]), dict.fromkeys(spreads, "")
        for spread, found in speeds.items():
            cells[spread] = f"{found:.{int(found < 100)}f}" if found else "failed"
            if base and found and spread != spreads[0]:
                cells[spread] += f" ({found / base:.2f}x)"
        rows.append([kernel, *cells.values()])
    unit = unit_of(records[0])[0]
    return Table([f"Forward, {unit}", *(f"Spread {spread}" for spread in spreads)], rows)


def latency_table(records: Sequence[Record]) -> Table:
    names = contenders_of(records, "forward")
    rows = []
    for record in records:
        ours = results_of(record, "forward").get(OURS)
        size = f"{ours['cache_bytes'] / 1e6:.0f}" if ours else ""
        rows.append(
            [record["case"]["name"], size, *(cell(record, "forward", n, 1e6) for n in names)]
        )
    return Table(["Microseconds a call", "MB read", *names], rows)


def memory_table(records: Sequence[Record]) -> Table:
    rows = [
        [f"{name}, {record['case']['name']}", f"{result['temporary_bytes'] / 2**20:,.1f}"]
        for record in records
        for name, result in results_of(record, "training").items()
        if "temporary_bytes" in result
    ]
    return Table(["XLA's temporaries in training", "MiB"], rows)


def accuracy_table(record: Record) -> Table:
    results = {**results_of(record, "forward"), **results_of(record, "training")}
    rows = [
        [name, *(f"{errors[key]:.2e}" if key in errors else "" for key in RESULTS)]
        for name, result in results.items()
        if (errors := result.get("errors"))
    ]
    return Table([f"Relative error, {record['case']['name']}", *RESULTS], rows)


def fp8_accuracy_table(records: Sequence[Record]) -> Table:
    rows = [
        [
            f"{name}, {record['case']['name']}",
            f"{result['unquantised_error']:.2e}",
            f"{result['errors']['output']:.2e}",
        ]
        for record in records
        for name, result in results_of(record, "forward").items()
        if "unquantised_error" in result
    ]
    return Table(["Relative error", "Unquantised inputs", "Dequantised inputs"], rows)


def model_table(records: Sequence[Record]) -> Table:
    header = ["Step, ms", "Peak memory, GiB", "Compilation, s", "First loss", "Gradient's norm"]
    rows = []
    for record in records:
        for name, result in results_of(record, "training").items():
            figures = [""] * 4
            if "loss" in result:
                figures = [
                    f"{result['peak_bytes'] / 2**30:.1f}",
                    f"{result['compile_seconds']:.1f}",
                ]
                figures += [f"{result['loss']:.4f}", f"{result['gradient_norm']:.3f}"]
            title = f"{name}, {record['case']['name']}"
            rows.append([title, cell(record, "training", name, 1e3), *figures])
    return Table(["Training", *header], rows)


def _is_timed_in(record: Record, mode: str) -> bool:
    return bool(results_of(record, mode)) or "failure" in record


def _speed_tables(suite: str, records: Sequence[Record]) -> list[Table]:
    if suite == "model":
        return [model_table(records)]
    single = [record for record in records if record["case"].get("calls", 1) == 1]
    parts = []
    for unit in dict.fromkeys(map(unit_of, single)):
        alike = [record for record in single if unit_of(record) == unit]
        parts += [
            speed_table([record for record in alike if _is_timed_in(record, mode)], mode)
            for mode in MODES
            if contenders_of(alike, mode)
        ]
    if chained := [record for record in records if record not in single]:
        parts.append(latency_table(chained))
    if suite in ("cpu", "float32"):
        parts.append(memory_table(records))
    return parts


def tables(suite: str, records: Sequence[Record]) -> str:
    machines = "; ".join(dict.fromkeys(f"{r['device']}, JAX {r['jax']}" for r in records))
    source = f"Suite `{suite}`: {machines}."
    if suite in OWN_SPREADS:
        source += " In brackets, the speed over the first column's."
        return f"{source}\n\n{spread_table(records).markdown()}"
    exact = [record for record in records if record["case"].get("accuracy")]
    found = []
    if timed := [record for record in records if record not in exact]:
        found = _speed_tables(suite, timed)
        if suite == "model":
            source += " In brackets, jaxflash's speed over that row's."
        elif any(len(contenders_of(timed, mode)) > 1 for mode in MODES):
            source += " In brackets, jaxflash's speed over that column's."
        if FP8_CACHE in contenders_of(timed, "forward"):
            source += " For the FP8 cache, its speed over that of jaxflash in bfloat16."
    if exact:
        found += [fp8_accuracy_table(exact)] if suite == "fp8" else map(accuracy_table, exact)
    parts = [table.markdown() for table in found]
    if absent := dict.fromkeys(name for record in records for name in record.get("absent", ())):
        parts.append(f"Not installed, or did not load: {', '.join(absent)}.")
    if any(WRONG_MARK in part for part in parts):
        parts.append(f"{WRONG_MARK} The peer's results failed the check.")
    return "\n\n".join([source, *parts])
