"""The benchmark of a ring's share, on a small problem on the CPU."""

import json

import jax
import pytest

from benchmarks.dense.cases import Case
from benchmarks.ring import __main__ as ring
from benchmarks.ring import share

SMALL = Case("small", batch=1, heads=2, group=2, head_size=8, value_size=8)


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(ring, "CASES", (SMALL,))
    file = tmp_path / "ring.json"

    def run():
        ring.main(["--length=64", "--rounds=1", "--round-seconds=0.001", "--output", str(file)])
        return json.loads(file.read_text())

    return run


def test_the_share_passes_its_check_and_its_bytes_are_counted(run, capsys):
    (record,) = run()
    elements = 2 * 8 * 8  # of a device's keys and values
    keys = gradients = 7 * 2 * elements
    assert record["bytes"] == {"ring_forward": keys, "ring": 2 * keys + gradients}
    assert ring.row(record) in capsys.readouterr().out


@pytest.mark.exhaustive
def test_a_share_that_leaves_work_out_is_refused(run, monkeypatch):
    class Short(share._Alone):
        def send(self, tree, hops):
            return jax.tree.map(jax.numpy.zeros_like, tree) if hops == -2 else tree

    monkeypatch.setattr(share, "_Alone", Short)
    with pytest.raises(RuntimeError, match="wrong results"):
        run()


def test_the_figures():
    record = {
        "case": {"name": "case"},
        "flops": 400e12,
        "seconds": {"single_device": 0.8, "ring": 0.125, "ring_forward": 0.025},
        "bytes": {"ring": 7e9, "ring_forward": 1e9},
    }
    assert ring.row(record) == "| case | 500 | 400 | 0.80x | 125.0 | 1,000 | 6,000 | 60 |"
