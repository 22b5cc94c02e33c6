"""Reads lowered and compiled programs, and runs code in a fresh process."""

import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast)"
    r"(?:-start)?\("
)
_TARGET = re.compile(r"jaxflash_(forward|backward|paged)_v1(?:_emulated)?")


class NativeCall(NamedTuple):
    """Buffers are named, and have types such as "2x128x4x64xbf16"."""

    kind: str
    operands: dict[str, str]
    results: dict[str, str]
    attributes: dict[str, str]


def make_mesh(axis_types="auto", devices=None, **sizes):
    """`axis_types` is "auto" or "explicit", or one of them for each axis."""
    kinds = [axis_types] * len(sizes) if isinstance(axis_types, str) else axis_types
    devices = np.array(devices or jax.devices("cpu"))[: np.prod(list(sizes.values()))]
    return Mesh(
        devices.reshape(*sizes.values()),
        tuple(sizes),
        axis_types=tuple(AxisType[kind.capitalize()] for kind in kinds),
    )


def lowered_text(function, *arguments, platform="cuda"):
    """StableHLO. It needs no device of that platform."""
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def native_calls(lowered):
    """The calls in StableHLO text, in order."""
    calls = []
    for line in lowered.splitlines():
        if "custom_call" in line and (target := _TARGET.search(line)):
            attributes = dict(re.findall(r'(\w+) = "?([-+\w.]+(?:,\w+)*)', line))
            sides = line.rsplit(" : (", 1)[1].split(" -> ")
            operands, results = (
                dict(zip(names.split(","), re.findall(r"tensor<(.*?)>", side), strict=True))
                for names, side in zip(
                    (attributes["operands"], attributes["results"]), sides, strict=True
                )
            )
            calls.append(NativeCall(target[1], operands, results, attributes))
    return calls


def kernel_shapes(compiled):
    """For each call in compiled HLO text, its kind and its operands' shapes on one device."""
    calls = []
    for line in compiled.splitlines():
        if target := re.search(rf'custom_call_target="{_TARGET.pattern}"', line):
            operands = re.search(r"operand_layout_constraints=\{(.*?\})\}", line)[1]
            shapes = re.findall(r"\[([\d,]+)\]", operands)
            calls.append((target[1], [tuple(map(int, shape.split(","))) for shape in shapes]))
    return sorted(calls, key=lambda call: call[0] == "backward")


def kernel_kinds(compiled):
    return [kind for kind, _ in kernel_shapes(compiled)]


def collectives(compiled):
    """The name of each collective operation in compiled HLO text."""
    return _COLLECTIVE.findall(compiled)


def run_python(code, *, timeout=240, **environment):
    """Runs code that can import the tests' modules, and returns what it prints."""
    paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
    try:
        result = subprocess.run(
            [sys.executable, "-c", code],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as expired:
        printed = (expired.stdout or b"")[-2000:] + (expired.stderr or b"")[-6000:]
        raise AssertionError(
            f"timed out. It printed:\n{printed.decode(errors='replace')}"
        ) from None
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return result.stdout


def run_in_two_processes(module, function):
    """Each calls `function(address, index)`, with a free local address for their coordinator."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def run(index):
        run_python(f"import {module} as t; t.{function}({address!r}, {index})", JAX_PLATFORMS="cpu")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))


def run_on_eight_devices(platform, code):
    """Runs code that sees eight `devices`. GPUs are mocked: programs compile, but cannot run."""
    setup, flags = 'jax.config.update("jax_num_cpu_devices", 8)', os.environ.get("XLA_FLAGS", "")
    if platform == "cuda":
        setup = 'jax.config.update("jax_mock_gpu_topology", "8x1x1")'
        # The autotuner would wait for the other seven processes.
        flags += " --xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0"
    prelude = f"import jax\n{setup}\ndevices = jax.devices()\nassert len(devices) == 8, devices\n"
    return run_python(prelude + code, JAX_PLATFORMS=platform, XLA_FLAGS=flags.strip())
