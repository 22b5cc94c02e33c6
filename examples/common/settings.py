"""The command-line flags that every training example takes."""

import argparse
import math
from pathlib import Path

import jax

Settings = argparse.Namespace

# What the size flags default to.
CPU_SIZE = dict(steps=200, batch=8, length=256, layers=2, heads=4, head_size=32, learning_rate=4e-3)
GPU_SIZE = dict(
    steps=500, batch=8, length=2048, layers=4, heads=8, head_size=64, learning_rate=1e-3
)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def even_count(text: str) -> int:
    if count(text) % 2:
        raise argparse.ArgumentTypeError(f"expected an even number, got {text!r}")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected a whole number below 2**32, got {text!r}")
    return int(text)


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file to learn (default: Python's standard library)")
    add("--packed", action="store_true", help="keep the documents in a sequence apart")
    add("--save-losses", type=Path, metavar="FILE", help="write each step's loss, one a line")
    add("--seed", type=seed, default=0, help="for the weights and the batches (default: 0)")

    add = parser.add_argument_group("size", "The defaults suit the device.").add_argument
    add("--steps", type=count)
    add("--batch", type=count, help="sequences in a step")
    add("--length", type=count, help="bytes in a sequence")
    add("--layers", type=count)
    add("--heads", type=count)
    add("--head-size", type=even_count)
    add("--learning-rate", type=rate, help="at its peak")
    add("--dtype", choices=["bfloat16", "float32"], help="of the products and of attention")
    return parser


def fill_defaults(settings: Settings, device: jax.Device, **overrides: int) -> None:
    """Sets the size flags that the user left out."""
    on_cpu = device.platform == "cpu"
    defaults = dict(CPU_SIZE if on_cpu else GPU_SIZE, dtype="float32" if on_cpu else "bfloat16")
    for name, value in (defaults | overrides).items():
        if getattr(settings, name) is None:
            setattr(settings, name, value)


def require_multiple(flag: str, value: int, divisor: int, reason: str) -> None:
    if value % divisor:
        raise SystemExit(f"error: {flag} must be a multiple of {divisor} ({reason}), got {value}.")
