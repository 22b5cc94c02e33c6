"""The documentation's code runs, and its links lead somewhere.

A page's `python` blocks run in order, in one namespace, with JAX's default settings. A `text` block
right after one is what it prints.
"""

import re
import runpy
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def default_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@each([page for page in PAGES if BLOCK.search(page.read_text())])
def test_code_runs(page, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        blank_lines = "\n" * text.count("\n", 0, block.start(1))  # so that errors name the line
        exec(compile(blank_lines + block[1], page, "exec"), names)
        printed = capsys.readouterr().out
        assert block[2] in (None, printed)


@each(PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_picture_of_a_mask_has_matrices_to_show():
    pictures = dict(runpy.run_path(str(ROOT / "docs" / "draw_masks.py"))["pictures"]())
    assert sorted(pictures) == sorted(ROOT.glob("docs/images/mask-*.png"))
    assert all(len(matrices) > 1 for matrices in pictures.values())
