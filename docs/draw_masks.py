"""Redraws the pictures of masks.md: `python docs/draw_masks.py`.

It runs the page's code. A picture shows the probabilities that the block above it computes.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

PAGE = Path(__file__).with_name("masks.md")
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n!\[.*?\]\((.*?)\))?", re.DOTALL)


def pictures() -> Iterator[tuple[Path, dict[str, np.ndarray]]]:
    names: dict[str, Any] = {}
    for code, image in BLOCK.findall(PAGE.read_text()):
        known = set(names)
        exec(code, names)
        if image:
            made = {name: np.asarray(x) for name, x in names.items() if name not in known}
            matrices = {name: x for name, x in made.items() if x.ndim == 2 and x.dtype.kind == "f"}
            yield PAGE.parent / image, matrices


def draw(path: Path, matrices: dict[str, np.ndarray]) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.3 * len(matrices), 2.4), layout="constrained")
    colors = colormaps["Blues"].with_extremes(bad="#f1f1f1")
    for panel, (name, matrix) in zip(
        figure.subplots(1, len(matrices)), matrices.items(), strict=True
    ):
        visible = np.ma.masked_equal(matrix, 0)
        panel.pcolormesh(
            visible, cmap=colors, norm=PowerNorm(0.35, 0, 1), edgecolor="white", lw=0.4
        )
        panel.set(aspect="equal", anchor="N", ylim=(len(matrix), 0))
        panel.set_title(name, family="monospace", size=10)
        panel.set_axis_off()
    figure.savefig(path, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    for picture in pictures():
        draw(*picture)
