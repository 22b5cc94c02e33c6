"""The benchmark's machinery, on small problems on the CPU."""

import json
from dataclasses import replace

import pytest

from benchmarks import report, run
from benchmarks.cases import SUITES, Case
from benchmarks.contenders import JAXFLASH, OURS, PEERS


def shrink(case):
    documents = case.documents and (200, 70, 30)
    window = case.window and 40
    return replace(
        case, batch=2, length=300, heads=2 * case.group, window=window, documents=documents
    )


def measure(cases, device, path):
    options = run.parse(["--round-seconds=0.001", "--peers", "jax.nn", "--output", str(path)])
    return run.benchmark([(suite, shrink(case), device) for suite, case in cases], options)


def test_flops_count_visible_pairs():
    assert Case("", is_causal=False).flops("forward") == 4 * 4 * 16 * 128 * 4096**2
    packed = Case("", batch=1, heads=1, length=5, documents=(3, 2))
    assert packed.flops("training") == 3.5 * 4 * 128 * (6 + 3)


def test_the_portable_kernels_are_timed_beside_their_own_peer():
    for case in SUITES["portable"]:
        assert [peer.name for peer in PEERS if peer.takes(case, "gpu")] == ["FA2"]


def test_every_feature_passes_its_check_and_is_reported(device, tmp_path):
    pytest.importorskip("matplotlib")
    options = dict(softcap=2.0, alibi=True, sinks=True, dropout_rate=0.1)
    cases = [
        ("grid", replace(SUITES["grid"][3], dtype="float32")),
        ("workloads", Case("all", group=2, window=1, documents=(1,), mask=True, bias=True)),
        ("options", Case("all", head_size=24, deterministic_backward=True, **options)),
        ("accuracy", SUITES["accuracy"][0]),
    ]
    saved, page, plot = (tmp_path / name for name in ("run.json", "page.md", "plot.png"))
    records = measure(cases, device, saved)
    assert [run.failures(record) for record in records] == [[]] * len(cases)

    sections = [
        f"## {suite}\n<!-- benchmark {suite} -->\nold\n<!-- end -->\n" for suite, _ in cases
    ]
    page.write_text("".join(sections))
    report.main([str(saved), "--page", str(page), "--plot", str(plot)])
    text = page.read_text()
    seconds = {r["contender"]: r["seconds"] for r in json.loads(saved.read_text())[0]["results"]}
    assert f"| **Geometric mean** |  | **{seconds['jax.nn'] / seconds[OURS]:.2f}x** |" in text
    assert "\nold\n" not in text
    assert text.count("## ") == len(cases)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_wrong_and_failing_contenders_are_recorded(device, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("unsupported")

    wrong = replace(JAXFLASH, attend=lambda *arguments: 1.05 * JAXFLASH.attend(*arguments))
    monkeypatch.setattr(run, "JAXFLASH", wrong)
    monkeypatch.setattr(run, "PEERS", [replace(JAXFLASH, name="jax.nn", attend=refuse)])
    (record,) = measure([("grid", SUITES["grid"][0])], device, tmp_path / "run.json")
    assert ["wrong results" in text for text in run.failures(record, OURS)] == [True, True]
    assert ["unsupported" in text for text in run.failures(record, "jax.nn")] == [True, True]
    assert "| failed | failed |" in report.tables("grid", [record])
