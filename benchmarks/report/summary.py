"""The summary that opens the performance page.

It is read off the page's tables, so it agrees with them even after a run of only some suites.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.core.contender import FP8_CACHE, MODES, OURS, OWN
from benchmarks.report.page import Table, read, start_of, tables_in

# For each row of the summary: its label, its suite, and how the titles of its tables begin.
BESIDE_PEERS = (
    ("Plain and causal", "grid", ""),
    ("Narrow to wide logits", "spread", ""),
    ("A trained model", "trained", ""),
    ("Grouped heads, masks, bias", "workloads", ""),
    ("Head size 192/128", "unequal-heads", ""),
    ("Head size 192", "head-192", ""),
    ("Few keys", "short", ""),
    ("A bias and its gradient", "bias-gradient", ""),
    ("`jvp`, beside `jax.nn`", "jvp", ""),
    ("Mask functions, beside FlexAttention", "functions", ""),
    ("Untuned shapes", "untuned", ""),
    ("A whole training step", "model", ""),
    ("Portable kernels, beside FA2", "portable", ""),
    ("Decode, long calls", "decode", "Forward"),
    ("Decode, short calls", "decode", "Microseconds"),
    ("Decode, a cache for each layer", "layers", ""),
    ("A latent cache, beside FlashMLA", "latent", ""),
    ("FP8", "fp8", ""),
    ("float32, beside `jax.nn`", "float32", ""),
    ("CPU", "cpu", ""),
)
BESIDE_OURSELVES = (
    ("One option, over none", "options", ""),
    ("A function, over a built-in option or none", "functions", ""),
    ("Wide logits, over narrow: other kernels", "spread-kernels", ""),
    ("Wide logits, over narrow: decode", "spread-decode", ""),
    ("Paged prefill, over contiguous", "prefill", ""),
    ("A tree of drafts, over a chain", "tree", ""),
    ("`batch_invariant`, over the default", "invariant", ""),
    ("`return_max_logits`, over the default", "max-logits", ""),
    ("CPU, a function over none", "cpu-functions", ""),
)
# These give our speeds themselves, since they may have no peer.
ALONE = (("Head sizes above 256", "head-512"), ("A latent cache", "latent"))


class Ratio(NamedTuple):
    value: float
    mode: str
    case: str
    other: str  # what our speed is divided by


def _ratios(page: str, suite: str, title: str) -> Iterator[Ratio]:
    """The figures in brackets."""
    for header, rows in tables_in(read(page, start_of(suite))):
        if not header[0].startswith(title):
            continue
        mode = "training" if header[0].startswith("Training") else "forward"
        for case, *cells in rows:
            for other, cell in zip(header[1:], cells, strict=True):
                if (found := re.search(r"\(([\d.]+)x\)", cell)) and other != FP8_CACHE:
                    names = case.split(", ", 1)[::-1] if suite == "model" else (case, other)
                    yield Ratio(float(found[1]), mode, *names)


def _lowest_of_each_case(ratios: Sequence[Ratio], mode: str) -> list[float]:
    falling = sorted(ratios, reverse=True)
    return list({ratio.case: ratio.value for ratio in falling if ratio.mode == mode}.values())


def _span(values: Sequence[float], form: str = ".2f") -> str:
    ends = (min(values), max(values)) if values else ()
    return " to ".join(dict.fromkeys(format(end, form) for end in ends))


def _speeds(values: Sequence[float]) -> str:
    return f"**{_span(values)}**" if min(values, default=1) < 1 else _span(values)


def _link(page: str, label: str, suite: str) -> str:
    """To the heading above the suite's tables."""
    heading = re.findall(r"^#+ (.*)", page[: page.index(start_of(suite))], flags=re.MULTILINE)[-1]
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{label}](#{anchor})"


def _peers_table(page: str) -> Table:
    rows = []
    for label, suite, title in BESIDE_PEERS:
        if ratios := [x for x in _ratios(page, suite, title) if x.other not in OWN]:
            cudnn = [ratio for ratio in ratios if ratio.other == "cuDNN"]
            spans = [_lowest_of_each_case(some, mode) for mode in MODES for some in (cudnn, ratios)]
            rows.append([_link(page, label, suite), *map(_speeds, spans)])
    header = ["Forward: cuDNN", "Fastest peer", "Training: cuDNN", "Fastest peer"]
    return Table(["Our speed over a peer's", *header], rows)


def _own_table(page: str) -> Table:
    rows = []
    for label, suite, title in BESIDE_OURSELVES:
        if ratios := [x for x in _ratios(page, suite, title) if x.other != "Flex"]:
            spans = [_span(_lowest_of_each_case(ratios, mode)) for mode in MODES]
            rows.append([_link(page, label, suite), *spans, min(ratios).case])
    return Table(["Our speed over our own", "Forward", "Training", "Slowest"], rows)


def _means(page: str) -> Iterator[str]:
    for header, rows in tables_in(read(page, start_of("grid"))):
        (means,) = (row for row in rows if "Geometric mean" in row[0])
        parts = [f"{x.strip('*')} {peer}" for peer, x in zip(header, means, strict=True) if x][1:]
        if parts:
            yield f"- {header[0].split(',')[0]}, the grid's geometric mean: {', '.join(parts)}."


def _own_speeds(page: str) -> Iterator[str]:
    for label, suite in ALONE:
        parts = []
        for header, rows in tables_in(read(page, start_of(suite))):
            mode, _, unit = header[0].partition(", ")
            cells = [row[header.index(OURS)] for row in rows] if unit and OURS in header else []
            if speeds := [float(cell) for cell in cells if cell[:1].isdigit()]:
                parts.append(f"{_span(speeds, ',.0f')} {unit} ({mode.lower()})")
        if parts:
            yield f"- {_link(page, label, suite)}: {', '.join(parts)}."


def _errors(page: str) -> Iterator[str]:
    outputs: list[float] = []
    gradients: list[float] = []
    for _, rows in tables_in(read(page, start_of("accuracy"))):
        for column in range(1, len(rows[0]) if rows else 0):
            errors = {row[0]: float(row[column]) for row in rows if row[column]}
            if (ours := errors.pop(OURS, None)) and errors:
                (outputs if column == 1 else gradients).append(ours / min(errors.values()))
    if outputs and gradients:
        yield (
            f"- {_link(page, 'Our error', 'accuracy')} over the most accurate peer's: "
            f"{_span(outputs)} in the output, and {_span(gradients)} in the gradients."
        )


def summary(page: str) -> str:
    machines = dict.fromkeys(re.findall(r"^Suite `.*?`: (.*?JAX \S*\w)", page, flags=re.MULTILINE))
    legend = (
        "A range runs from the worst case to the best, and is bold if a peer wins a case. The\n"
        "fastest peer is that of each case, among [those that take it](#method).\n"
        f"Measured on: {'; '.join(machines)}."
    )
    tables = [table.markdown() for table in (_peers_table(page), _own_table(page)) if table.rows]
    bullets = "\n".join([*_means(page), *_own_speeds(page), *_errors(page)])
    return "\n\n".join([bullets, legend, *tables])
