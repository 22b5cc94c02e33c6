"""Runs each example briefly, as a user would: in a process of its own, with JAX's defaults."""

import contextlib
import importlib
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = "--steps 12 --batch 4 --length 128 --layers 1 --heads 2 --head-size 16"
TIMEOUT = 300


@pytest.fixture(scope="module", autouse=True)
def shared_compilations(tmp_path_factory):
    """Every run draws its weights with the same small programs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield


@contextlib.contextmanager
def started(script, *flags, platform="cpu"):
    paths = os.pathsep.join(filter(None, sys.path))
    environment = os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": platform}
    command = [sys.executable, EXAMPLES / script, *map(str, flags)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output, _ = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 0, output[-5000:]
    return output


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Gives a small run's losses and what it printed. Runs that tests share happen once."""
    runs = {}

    def run(script, *flags, platform="cpu"):
        if (key := (script, *flags, platform)) not in runs:
            file = tmp_path_factory.mktemp("run") / "losses.txt"
            flags = *SMALL.split(), "--save-losses", file, *flags
            with started(script, *flags, platform=platform) as process:
                output = output_of(process)
            runs[key] = np.loadtxt(file), output
        return runs[key]

    return run


def assert_same_curve(losses, expected, tolerance=2e-5):
    assert losses.shape == (12,)
    assert losses[-1] < losses[0] - 0.3
    np.testing.assert_allclose(losses, expected, rtol=0, atol=tolerance)


def test_the_gpt_learns_as_it_does_through_jax_nn(train):
    losses, output = train("train_gpt.py")
    expected, other_output = train("train_gpt.py", "--attention", "jax.nn")
    assert_same_curve(losses, expected)
    assert "Attention: jaxflash, cpu (" in output
    assert "Attention: jax.nn on cpu" in other_output
    assert re.search(r"12/12 .*loss \d\.\d+, [\d,]+ tokens/s", output)


def test_packing_short_documents_changes_the_curve(train, tmp_path):
    text = tmp_path / "short.txt"
    text.write_text("".join(f"Le carré de {n} est {n * n}.\n\n" for n in range(200)), "utf-8")
    (plain, _), (packed, output), (expected, _) = (
        train("train_gpt.py", "--text", text, *flags)
        for flags in ((), ("--packed",), ("--packed", "--attention", "jax.nn"))
    )
    assert f"{text}, {text.stat().st_size:,} bytes, packed documents" in output
    assert np.abs(plain - packed).max() > 1e-3
    assert_same_curve(packed, expected)


@pytest.mark.gpu
def test_the_gpt_learns_on_a_gpu(train, device):
    dtype = "bfloat16" if device.compute_capability == "9.0" else "float32"
    flags = "--packed", "--learning-rate", 4e-3
    losses, output = train("train_gpt.py", *flags, "--dtype", dtype, platform="cuda")
    # The GPU multiplies with 8 or 11 bits, and the CPU with 24.
    assert_same_curve(losses, train("train_gpt.py", *flags)[0], tolerance=2e-2)
    assert re.search(f"Attention: jaxflash, .*{re.escape(device.device_kind)}", output)


@pytest.mark.parametrize("api", ["shard_map", "pmap"])
def test_parallel_training_follows_one_device(train, api):
    losses, output = train("train_parallel.py", "--packed", "--api", api)
    assert_same_curve(losses, train("train_gpt.py", "--packed")[0])
    assert f"4 (data) x 2 (model), through {api}" in output


@pytest.mark.usual("zigzag")
@pytest.mark.parametrize("flags", [(), ("--window", 128)], ids=["zigzag", "in order"])
def test_the_ring_follows_one_device(train, flags):
    losses, output = train("train_long_context.py", *flags)
    assert_same_curve(losses, train("train_gpt.py")[0])
    assert "a ring of 8, 8 in this process" in output


def test_a_ring_across_two_processes_follows_one_device(train, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    file = tmp_path / "losses.txt"
    command = ["train_long_context.py", *SMALL.split(), "--packed", "--save-losses", file]
    command += ["--coordinator", address, "--processes", 2, "--process-id"]
    with started(*command, 0) as first, started(*command, 1) as second:
        assert "a ring of 8, 4 in this process" in output_of(first)
        assert "Loss:" not in output_of(second)
    assert_same_curve(np.loadtxt(file), train("train_gpt.py", "--packed")[0])


def test_the_gradient_check():
    with started("check_gradients.py", "--order", 1) as process:
        assert len(re.findall(r"^ok ", output_of(process), re.MULTILINE)) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_documents_are_found_whatever_the_line_ends(tmp_path, line_end, encoding):
    data, file = runpy.run_path(str(EXAMPLES / "common" / "data.py")), tmp_path / "text"
    content = "é\nb\n\nc\n\n d\n \nef"
    file.write_text(content, encoding, newline=line_end)
    text = data["read_text"](file, 15)
    assert text == content.encode()
    batch = next(data["batches"](text, 1, 15, packed=True, seed=0))
    assert batch.segment_ids.tolist() == [[0] * 6 + [1] * 8 + [2]]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, "", "cannot read .*text: No such file"),
        (b"\xff" * 999, "", "is not UTF-8 text"),
        (b"short", "", "it has 5 bytes, and --length 256 needs at least 257"),
        (b"x" * 999, "--save-losses {file}", "would overwrite the text"),
    ],
    ids=["missing", "binary", "short", "overwritten"],
)
def test_bad_files(tmp_path, monkeypatch, content, flags, message):
    file = tmp_path / "text"
    if content:
        file.write_bytes(content)
    flags = [flag.format(file=file) for flag in flags.split()]
    monkeypatch.syspath_prepend(EXAMPLES)
    with pytest.raises(SystemExit, match=message):  # which prints no traceback
        importlib.import_module("train_gpt").main(["--text", str(file), *flags])
