"""The benchmark's machinery, on small problems on the CPU."""

import json
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxflash
from benchmarks import run
from benchmarks.activations import recording, smollm
from benchmarks.core import timing
from benchmarks.core.cases import FP8, TOKENS
from benchmarks.core.contender import CONTIGUOUS, FP8_CACHE, OURS, PLAIN
from benchmarks.core.records import is_wrong, results_of, speed
from benchmarks.dense.cases import SUITES, Case
from benchmarks.dense.contenders import JAXFLASH, PEERS
from benchmarks.model import __main__ as model
from benchmarks.model import measure as training
from benchmarks.model.gpt import GPT
from benchmarks.paged.cases import PAGED_SUITES, PagedCase
from benchmarks.paged.contenders import PAGED_CONTENDERS
from benchmarks.paged.measure import chain
from benchmarks.report import __main__ as report
from benchmarks.report.page import SUMMARY, read, start_of, tables_in
from benchmarks.report.ratios import ratio_lines
from benchmarks.report.summary import ALONE, BESIDE_OURSELVES, BESIDE_PEERS, summary
from benchmarks.report.tables import tables

# Optimising the code that draws the inputs would take far longer than running it.
QUICK = {"xla_backend_optimization_level": 0}


@pytest.fixture(autouse=True)
def quick_compilation(monkeypatch):
    monkeypatch.setattr(timing, "NO_AUTOTUNING", QUICK)


def inputs_of(case, *recorded):
    return jax.device_get(jax.jit(shrink(case).inputs, compiler_options=QUICK)(*recorded))


def shrink(case):
    if isinstance(case, PagedCase):
        queries = tuple(count if count < 100 else count // 100 for count in case.queries)
        contexts = tuple(min(context // 40 + 1, 256) for context in case.contexts)
        sizes = dict(queries=queries[:6], contexts=contexts[:6], calls=min(case.calls, 3))
        if case.value_size:
            return replace(case, **sizes | dict(queries=queries[:2], contexts=contexts[:2]))
        return replace(case, heads=2 * case.group, head_size=32, **sizes)
    if case.layer is not None:
        return replace(case, batch=2, length=300)
    documents = case.documents and (200, 70, 30)
    window = case.window and 40
    return replace(
        case, batch=2, length=300, heads=2 * case.group, window=window, documents=documents
    )


def measure(cases, device, path):
    options = run.parse(["--round-seconds=0.001", "--peers", "jax.nn", "--output", str(path)])
    with jax.numpy_dtype_promotion("standard"):  # which jax.nn needs in bfloat16
        return run.benchmark([(suite, shrink(case), device) for suite, case in cases], options)


def test_flops_count_visible_pairs():
    assert Case("", is_causal=False).flops("forward") == 4 * 4 * 16 * 128 * 4096**2
    packed = Case("", batch=1, heads=1, length=5, documents=(3, 2))
    assert packed.flops("training") == 3.5 * 4 * 128 * (6 + 3)


def test_the_portable_kernels_are_timed_beside_their_own_peer():
    for case in SUITES["portable"]:
        assert [peer.name for peer in PEERS if peer.takes(case, "gpu")] == ["FA2"]


def test_cudnn_takes_unequal_head_sizes_through_pytorch_alone():
    for case in SUITES["unequal-heads"]:
        assert [peer.name for peer in PEERS if peer.takes(case, "gpu")] == ["cuDNN-PyTorch", "FA3"]


@pytest.mark.parametrize(
    ("suite", "peers"),
    [
        ("head-512", set()),
        ("latent", {FP8_CACHE, CONTIGUOUS, "FlashMLA"}),
        ("layers", {"cuDNN"}),
        ("tree", {PLAIN}),
        ("invariant", {PLAIN}),
        ("max-logits", {PLAIN}),
        ("jvp", {"jax.nn"}),
        ("bias-gradient", {"cuDNN", "jax.nn"}),
        ("float32", {"jax.nn", "jax.nn-TF32"}),
        ("head-192", {"cuDNN", "cuDNN-PyTorch", "FA2", "FA3", "FA3-full"}),
    ],
)
def test_who_is_timed_on_a_gpu(suite, peers):
    gpu, options = SimpleNamespace(platform="gpu"), run.parse([])
    each = [run.contenders_for(case, gpu, options) for case in run.ALL_SUITES[suite]]
    assert {one.name for contenders in each for one in contenders} == {OURS, *peers}


def test_the_page_has_a_place_for_each_suite():
    page = (report.DOCS / "performance.md").read_text()
    assert [suite for suite in run.ALL_SUITES if f"<!-- benchmark {suite} -->" not in page] == []


def test_the_pages_summary_is_that_of_its_tables():
    page = (report.DOCS / "performance.md").read_text()
    assert read(page, SUMMARY) == summary(page)
    summarised = {row[1] for row in (*BESIDE_PEERS, *BESIDE_OURSELVES, *ALONE)}
    assert summarised == {*run.ALL_SUITES, "model"} - {"accuracy"}


def test_a_run_of_one_suite_changes_only_its_part_of_the_summary(tmp_path):
    def record(name, **seconds):
        results = [
            dict(contender=x, mode="forward", seconds=t, flops=1) for x, t in seconds.items()
        ]
        case = dict(name=name)
        return dict(suite="workloads", case=case, device="A card", jax="1.0", results=results)

    saved, page = tmp_path / "run.json", tmp_path / "page.md"
    records = [record("a", jaxflash=2, cuDNN=3, FA3=1), record("b", jaxflash=1, cuDNN=2, FA3=4)]
    saved.write_text(json.dumps(records))
    page.write_text(before := (report.DOCS / "performance.md").read_text())
    report.main([str(saved), "--page", str(page)])
    old, new = (read(text, SUMMARY).splitlines() for text in (before, page.read_text()))
    machines, row = (line for line in new if line not in old)
    assert "; A card, JAX 1.0;" in machines
    assert row.endswith("(#workloads) | 1.50 to 2.00 | **0.50 to 2.00** |  |  |")


def logits_of(case):
    arrays = inputs_of(case)
    query, key = (np.asarray(arrays[name], np.float32) for name in TOKENS[:2])
    if isinstance(case, PagedCase):
        query, key = query[:, :, :: case.group], key[: len(query)]
    return np.einsum("btnh,bsnh->bnts", query, key, optimize=True) * query.shape[-1] ** -0.5


def test_inputs_have_the_logits_that_their_cases_name():
    for case, spread in (
        (SUITES["cpu"][0], 3),
        (SUITES["spread"][3], 12),
        (PAGED_SUITES["decode"][4], 3),
    ):
        assert logits_of(case).std() == pytest.approx(spread, rel=0.1)
    logits = logits_of(SUITES["accuracy"][3])
    assert logits[..., 0].mean() - logits[..., 1:].mean() == pytest.approx(10, abs=0.2)


def test_functions_pass_their_checks_and_count_their_pairs(device, tmp_path):
    cases = [
        replace(
            case,
            batch=1,
            length=1024,
            heads=1,
            prefix=case.prefix and 100,
            window=case.window and 40,
            is_forward_only=True,
        )
        for case in SUITES["functions"]
    ]
    assert [case.pairs() for case in cases] == [
        case.visible(np.arange(1024)).sum() for case in cases
    ]
    options = run.parse(["--round-seconds=0.001", "--output", str(tmp_path / "run.json")])
    records = run.benchmark([("functions", case, device) for case in cases], options)
    assert [run.failures(record) for record in records] == [[]] * len(cases)
    assert all(speed(record, "forward", PLAIN) for record in records)


def test_wide_logits_pass_their_checks_and_are_reported(device, tmp_path):
    kernels = [case for case in SUITES["spread-kernels"] if not case.implementation]
    cases = [("spread-kernels", case) for case in kernels if case.spread > 3 or case.dtype == FP8]
    cases += [("spread-decode", case) for case in PAGED_SUITES["spread-decode"][::2]]
    cases += [("spread", SUITES["spread"][-1])]
    cases += [("cpu", replace(SUITES["cpu"][0], spread=12))]
    records = measure(cases, device, tmp_path / "run.json")
    assert [run.failures(record) for record in records] == [[]] * len(cases)
    assert [results_of(record, "training") for record in records[:-1]] == [{}] * (len(cases) - 1)

    for suite, row, contender in (
        ("spread-kernels", "FP8", OURS),
        ("spread-decode", "batch 64, context 4096, page 16, FP8 cache", FP8_CACHE),
    ):
        own = [record for record in records if record["suite"] == suite]
        of_row = [record for record in own if row.startswith(record["case"]["name"].split(",")[0])]
        share = speed(of_row[-1], "forward", contender) / speed(of_row[0], "forward", contender)
        (line,) = (x for x in tables(suite, own).splitlines() if x.startswith(f"| {row} |"))
        assert line.endswith(f" ({share:.2f}x) |")
        assert f"{share:.2f}x at 12, of its speed at spread 1" in ratio_lines(own)


def test_ill_conditioned_gradients_are_set_beside_unfused_ones(device, tmp_path):
    cases = [("accuracy", case) for case in SUITES["accuracy"] if case.is_ill_conditioned]
    records = measure(cases, device, tmp_path / "run.json")
    assert [run.failures(record, OURS) for record in records] == [[], []]
    for record in records:
        errors = results_of(record, "training")["jax.nn"]["errors"]
        row = " | ".join(f"{error:.2e}" for error in errors.values())
        assert f"| jax.nn | {row} |" in tables("accuracy", [record])


def test_activations_are_recorded_once_and_timed(device, tmp_path, monkeypatch):
    case = SUITES["trained"][0]
    monkeypatch.setattr(recording, "FILE", tmp_path / "build" / "activations.npz")
    monkeypatch.setattr(recording, "TRAINED_LAYERS", (case.layer,))
    monkeypatch.setattr(recording, "TRAINED_LENGTH", 320)
    try:
        recorded = recording.load(case.layer, 300)
    except smollm.Unavailable as error:
        pytest.skip(str(error))
    monkeypatch.delattr(recording, "record")
    inputs = inputs_of(case, recorded)
    for name in TOKENS:
        np.testing.assert_array_equal(inputs[name], recorded[name].repeat(2, axis=0))
    (record,) = measure([("trained", case)], device, tmp_path / "run.json")
    assert run.failures(record) == []
    assert tables("trained", [record]).count("| layer 2 | ") == 2


def test_a_run_goes_on_without_the_model(device, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(recording, "FILE", tmp_path / "activations.npz")
    cases = [("trained", SUITES["trained"][0]), ("spread", SUITES["spread"][0])]
    missing, measured = measure(cases, device, tmp_path / "run.json")
    assert "cannot be downloaded" in missing["failure"]
    assert run.failures(measured) == []


def test_every_feature_passes_its_check_and_is_reported(device, tmp_path):
    pytest.importorskip("matplotlib")
    options = dict(softcap=2.0, alibi=True, sinks=True, dropout_rate=0.1)
    cases = [
        ("grid", replace(SUITES["grid"][3], dtype="float32")),
        ("workloads", Case("all", group=2, window=1, documents=(1,), mask=True, bias=True)),
        ("options", Case("all", head_size=24, deterministic_backward=True, **options)),
        ("accuracy", replace(SUITES["accuracy"][0], peers=())),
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


def test_functions_are_checked_and_compared_per_visible_pair(device, tmp_path):
    case = replace(SUITES["cpu-functions"][0], table=True)
    (record,) = measure([("cpu-functions", case)], device, tmp_path / "run.json")
    assert run.failures(record) == []
    ours, plain = (results_of(record, "training")[name] for name in (OURS, PLAIN))
    assert ours["flops"] / plain["flops"] == pytest.approx(1 + 256 * 255 / (300 * 301))
    share = speed(record, "training", OURS) / speed(record, "training", PLAIN)
    assert f"training, {case.name}: {share:.2f}x plain" in ratio_lines([record])


def test_wrong_and_failing_contenders_are_recorded(device, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("unsupported")

    wrong = replace(JAXFLASH, attend=lambda *arguments: 1.05 * JAXFLASH.attend(*arguments))
    monkeypatch.setattr(run, "JAXFLASH", wrong)
    monkeypatch.setattr(run, "PEERS", [replace(JAXFLASH, name="jax.nn", attend=refuse)])
    (record,) = measure([("grid", SUITES["grid"][0])], device, tmp_path / "run.json")
    assert ["wrong results" in text for text in run.failures(record, OURS)] == [True, True]
    assert ["unsupported" in text for text in run.failures(record, "jax.nn")] == [True, True]
    assert "| failed | failed |" in tables("grid", [record])


def test_a_wrong_peer_is_timed_and_marked(device, tmp_path, monkeypatch):
    def attend(*arguments):
        return 1.05 * JAXFLASH.attend(*arguments)

    monkeypatch.setattr(run, "PEERS", [replace(JAXFLASH, name="jax.nn", attend=attend)])
    (record,) = measure([("grid", SUITES["grid"][6])], device, tmp_path / "run.json")
    assert run.failures(record, OURS) == []
    assert tables("grid", [record]).count("† (") == 2
    assert "grid at head size 128 training: " in ratio_lines([record])


def test_unusual_inputs_pass_their_checks(device, tmp_path):
    named = {case.name: case for case in (*SUITES["short"], *SUITES["untuned"])}
    cases = [("untuned", named[name]) for name in ("77 keys", "28 heads on 4", "float16")]
    cases += [("accuracy", replace(SUITES["accuracy"][1], peers=()))]
    cases += [("fp8", SUITES["fp8"][index]) for index in (1, 7)]
    records = measure(cases, device, tmp_path / "run.json")
    assert [run.failures(record) for record in records] == [[]] * len(cases)
    (result,) = records[-1]["results"]
    assert (
        result["errors"]["output"]
        < 0.01
        < result["unquantised_error"]
        < 0.08 * SUITES["fp8"][7].spread
    )
    text = tables("fp8", records[-2:])
    assert f"| {result['unquantised_error']:.2e} | {result['errors']['output']:.2e} |" in text
    assert "| Forward, TFLOP/s | jaxflash |" in text


def test_outliers_are_rare_and_large():
    query = inputs_of(SUITES["accuracy"][1])["query"].astype(np.float32)
    assert 2e-4 < float((abs(query) > 6).mean()) < 1e-3


def test_a_cache_counts_visible_pairs_and_cached_tokens():
    case = PagedCase("", contexts=(5, 3), queries=(2, 3), heads=4, group=2, head_size=8)
    assert case.flops("forward") == 4 * 4 * 8 * (4 + 5 + 1 + 2 + 3)
    assert case.cache_bytes() == 2 * 8 * 2 * 8 * 2
    latent = replace(case, value_size=6)
    assert latent.flops("forward") == case.flops("forward") * (8 + 6) / 16
    assert latent.cache_bytes() == case.cache_bytes() / 2


def test_each_layer_reads_buffers_of_its_own():
    case = shrink(PAGED_SUITES["layers"][0])
    arrays = jax.jit(case.inputs, compiler_options=QUICK)()
    caches = {name: x for name, x in arrays.items() if name.startswith(("key", "value"))}
    assert len({x.unsafe_buffer_pointer() for x in caches.values()}) == 2 * case.calls

    first, last = chain(PAGED_CONTENDERS[0], case, arrays | {"value_2": arrays["value"] * np.nan})
    assert np.isfinite(first).all() and np.isnan(last).all()


def test_large_heads_and_serving_are_checked_and_reported(device, tmp_path):
    chosen = {
        "head-512": [2],
        "latent": [0, 5],
        "tree": [1],
        "invariant": [0, 3],
        "max-logits": [0],
    }
    cases = [(suite, run.ALL_SUITES[suite][i]) for suite, some in chosen.items() for i in some]
    saved, page = tmp_path / "run.json", tmp_path / "page.md"
    records = measure(cases, device, saved)
    assert [run.failures(record) for record in records] == [[]] * len(cases)
    assert results_of(records[-1], "forward")[OURS]["errors"]["max_logits"] < 1e-2
    page.write_text((report.DOCS / "performance.md").read_text())
    report.main([str(saved), "--page", str(page)])
    text = page.read_text()

    def titles(suite):
        return [table.header[0] for table in tables_in(read(text, start_of(suite)))]

    assert titles("latent") == ["Forward, GB/s", "Forward, TFLOP/s"]
    assert titles("invariant") == ["Forward, TFLOP/s", "Training, TFLOP/s", "Forward, GB/s"]
    ours, plain = (results_of(records[3], "forward")[name]["seconds"] for name in (OURS, PLAIN))
    assert f"(#a-tree-of-drafts) | {plain / ours:.2f} |" in read(text, SUMMARY)
    assert "- [A latent cache](#a-latent-cache): " in read(text, SUMMARY)


def test_a_tree_without_its_mask_and_wrong_largest_logits_are_noticed(
    device, tmp_path, monkeypatch
):
    def with_the_residual(case, arrays, *tokens):
        return jaxflash.dot_product_attention(*tokens, is_causal=True, return_residual=True)

    ours, plain = PAGED_CONTENDERS[:2]
    monkeypatch.setattr(run, "PAGED_CONTENDERS", [replace(ours, attend=plain.attend)])
    monkeypatch.setattr(run, "JAXFLASH", replace(JAXFLASH, attend=with_the_residual))
    cases = [(suite, run.ALL_SUITES[suite][0]) for suite in ("tree", "max-logits")]
    records = measure(cases, device, tmp_path / "run.json")
    assert [is_wrong(record["results"][0]) for record in records] == [True, True]
    assert records[1]["results"][0]["errors"]["output"] < 1e-2


def test_a_peer_that_does_not_load_is_recorded_as_absent(device, tmp_path, monkeypatch, capsys):
    ours = PAGED_CONTENDERS[0]
    broken = replace(ours, name="jax.nn", probe="raise OSError('undefined symbol')")
    monkeypatch.setattr(run, "PAGED_CONTENDERS", [ours, broken])
    (record,) = measure([("decode", PAGED_SUITES["decode"][5])], device, tmp_path / "run.json")
    assert (run.failures(record), record["absent"]) == ([], ["jax.nn"])
    assert "jax.nn does not load: OSError: undefined symbol" in capsys.readouterr().out
    assert tables("decode", [record]).endswith("Not installed, or did not load: jax.nn.")


def test_inference_is_checked_and_reported_from_several_runs(device, tmp_path):
    suites = {
        "decode": [PAGED_SUITES["decode"][index] for index in (3, 4, 5)],
        "prefill": PAGED_SUITES["prefill"][2:],
    }
    files, page, records = [tmp_path / name for name in suites], tmp_path / "page.md", []
    for (suite, cases), file in zip(suites.items(), files, strict=True):
        records += measure([(suite, case) for case in cases], device, file)
    assert [run.failures(record) for record in records] == [[]] * 5
    page.write_text("".join(f"<!-- benchmark {suite} -->\nold\n<!-- end -->\n" for suite in suites))
    report.main([*map(str, files), "--page", str(page)])
    text = page.read_text()

    chained, mixed = (results_of(records[index], "forward") for index in (0, -1))
    gain = chained[OURS]["seconds"] / chained[FP8_CACHE]["seconds"]
    assert f" ({gain:.2f}x) |" in text.split("Microseconds a call")[1]
    assert f"FP8 cache {gain:.2f}x bfloat16" in ratio_lines(records)
    share = mixed[CONTIGUOUS]["seconds"] / mixed[OURS]["seconds"]
    assert f"ragged mix, page 16: {share:.2f}x contiguous" in ratio_lines(records)
    assert "| Forward, GB/s | jaxflash | FP8 cache |" in text
    assert "\nold\n" not in text


def test_the_fastest_right_way_to_call_a_contender_counts(device, tmp_path, monkeypatch):
    right = PAGED_CONTENDERS[0]

    def reverse_tables(case, arrays, *tokens):
        return right.attend(case, arrays | {"tables": arrays["tables"][::-1]}, *tokens)

    monkeypatch.setattr(run, "PAGED_CONTENDERS", [replace(right, attend=reverse_tables), right])
    (record,) = measure([("decode", PAGED_SUITES["decode"][0])], device, tmp_path / "run.json")
    assert "wrong results" in record["results"][0]["failure"]
    assert results_of(record, "forward")[OURS] == record["results"][1]


@pytest.mark.parametrize("gain", [1, 2], ids=["right", "wrong"])
def test_the_training_step_is_compared_and_timed(gain, tmp_path, monkeypatch, capsys):
    def attend(*arguments):
        return gain * JAXFLASH.attend(*arguments)

    case = replace(shrink(model.MODELS[1].case), dtype="float32")
    monkeypatch.setattr(model, "MODELS", [GPT(case, layers=2, vocabulary=50)])
    monkeypatch.setattr(
        training, "CONTENDERS", [replace(JAXFLASH, attend=attend), training.CONTENDERS[-1]]
    )
    file = tmp_path / "model.json"
    status = model.main(["--round-seconds=0.001", "--rounds=1", "--output", str(file)])
    (record,) = json.loads(file.read_text())
    ours, theirs = record["results"]
    assert status == (gain != 1)
    assert ours["peak_bytes"] > 3 * 4 * record["parameters"]
    assert (ours["gradient_norm"] == pytest.approx(theirs["gradient_norm"], 1e-4)) == (gain == 1)
    assert ("| jaxflash, packed documents | failed |" in capsys.readouterr().out) == (gain != 1)
