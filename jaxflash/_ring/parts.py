"""The arrays of a ring's steps: to which side each belongs, and how results add up."""

import functools
import operator
from collections.abc import Callable
from typing import Protocol

import numpy as np

from jaxflash._core import remainders
from jaxflash._core.operands import Arrays, Options, axis_of

Step = Callable[[Arrays, Options], Arrays]  # a kernel, from its operands to its results


class Combine(Protocol):
    def __call__(self, *parts: Arrays) -> Arrays: ...


def sides(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """The arrays that stay with the queries, and those that travel with the keys."""
    of_keys = {name: array for name, array in arrays.items() if axis_of(name, "S")}
    return {name: array for name, array in arrays.items() if name not in of_keys}, of_keys


def token_axis(name: str) -> int | None:
    return axis_of(name, "T") or axis_of(name, "S")


def widen(results: Arrays, real: np.dtype) -> Arrays:
    """A kernel's results in the real type, the output with its remainder."""
    wide = dict(results)
    if (remainder := wide.pop("output_remainder", None)) is not None:
        wide["output"] = remainders.restore_output(wide["output"], remainder)
    return {name: array.astype(real) for name, array in wide.items()}


def add(*parts: Arrays) -> Arrays:
    """A part may lack a name, as all but one lack the sinks' gradient."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: functools.reduce(operator.add, (part[name] for part in parts if name in part))
        for name in names
    }
