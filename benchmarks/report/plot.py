"""The picture of the grid's speeds."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.core.contender import MODES, OURS
from benchmarks.core.records import Record, contenders_of, speed, unit_of

COLORS = {
    OURS: "#d55e00",
    "cuDNN": "#009e73",
    "cuDNN-PyTorch": "#8fd4b8",
    "FA3": "#0072b2",
    "FA3-JAX": "#56b4e9",
    "FA3-full": "#5e4fa2",
}


def plot(records: Sequence[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    sizes = sorted({record["case"]["head_size"] for record in records})
    figure = Figure(figsize=(1 + 4 * len(sizes), 6.5), layout="constrained")
    panels = figure.subplots(len(MODES), len(sizes), sharey=True, squeeze=False)
    legend = {}
    for mode, row in zip(MODES, panels, strict=True):
        row[0].set_ylabel(unit_of(records[0])[0])
        for size, panel in zip(sizes, row, strict=True):
            shown = [record for record in records if record["case"]["head_size"] == size]
            names = contenders_of(shown, mode)
            for index, name in enumerate(names):
                legend[name] = panel.bar(
                    [x - 0.4 + (index + 0.5) * 0.8 / len(names) for x in range(len(shown))],
                    [speed(record, mode, name) or 0 for record in shown],
                    width=0.8 / len(names),
                    color=COLORS.get(name, "#999999"),
                )
            cases = [record["case"] for record in shown]
            labels = [f"{c['length']}\n{'causal' if c['is_causal'] else 'full'}" for c in cases]
            panel.set_xticks(range(len(shown)), labels)
            panel.set_title(f"{mode.capitalize()}, head size {size}")
            panel.spines[["top", "right"]].set_visible(False)
    device, spread = records[0]["device"], records[0]["case"]["spread"]
    figure.suptitle(f"bfloat16 attention on {device}, logit spread {spread}, by sequence length")
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
