"""Each layer's framework comes with an extra, and with nothing else."""

import importlib
import sys
import tomllib
from pathlib import Path

import pytest

SETTINGS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())


@pytest.mark.parametrize(
    ("extra", "package"), [("nnx", "flax"), ("equinox", "equinox"), ("keras", "keras")]
)
def test_a_missing_framework_names_its_extra(extra, package, monkeypatch):
    assert SETTINGS["project"]["optional-dependencies"][extra][0].startswith(package)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"jaxflash.{extra}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"needs {package}.*\[{extra}\]"):
        importlib.import_module(f"jaxflash.{extra}")
