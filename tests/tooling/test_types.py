"""Editors and type checkers see every option of the public functions, and their results' types."""

import inspect
import subprocess
import sys
import typing
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxflash

ROOT = Path(__file__).parents[2]
TOKENS, OFFSETS = np.ones((1, 4, 2, 8), np.float32), np.array([0, 4])
RIGHT_ARGUMENTS = {
    jaxflash.dot_product_attention: (TOKENS,) * 3,
    jaxflash.varlen_attention: (*(TOKENS[0],) * 3, OFFSETS, OFFSETS),
    jaxflash.paged_attention: (*(TOKENS,) * 3, np.array([[0]]), np.array([4])),
    jaxflash.ring_attention: (TOKENS,) * 3,
}
SELECTORS = {"return_residual": bool, "return_max_logits": bool}
each_function = pytest.mark.parametrize("function", RIGHT_ARGUMENTS, ids=lambda f: f.__name__)


def keywords_of(function):
    """Their types by name, with `**options: Unpack[...]` spelled out."""
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            (options,) = typing.get_args(parameter.annotation)
            found |= typing.get_type_hints(options)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            found[name] = typing.get_type_hints(function)[name]
    return found


def test_mypy_accepts_right_calls_and_refuses_wrong_ones():
    pytest.importorskip("mypy")
    calls = Path(__file__).with_name("typed_calls.py")
    # With the project's own settings, so that it shares the cache of `mypy jaxflash`.
    command = ["-m", "mypy", str(calls)]
    result = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@each_function
def test_overloads_have_every_option(function):
    overloads = typing.get_overloads(function)
    assert overloads
    for overload in overloads:
        assert keywords_of(overload) | SELECTORS == keywords_of(function)


def test_flax_attention_has_every_option_that_flax_does_not_replace():
    replaced = {"dropout_rate", "dropout_key", *SELECTORS}
    options = keywords_of(jaxflash.dot_product_attention)
    expected = {name: kind for name, kind in options.items() if name not in replaced}
    assert expected.items() <= keywords_of(jaxflash.flax_attention).items()


@each_function
def test_no_option_is_dropped_on_its_way_to_the_checks(function):
    names = keywords_of(function)

    def call_with_nonsense(name):
        options = {"axis_name": "ring"} if "axis_name" in names else {}
        options |= {"dropout_rate": 0.5} if name == "dropout_key" else {}
        options[name] = object()
        arguments = RIGHT_ARGUMENTS[function]
        jax.vmap(lambda: function(*arguments, **options), axis_name="ring", axis_size=1)()

    for name in names:
        with pytest.raises((TypeError, ValueError), match=name):
            call_with_nonsense(name)
