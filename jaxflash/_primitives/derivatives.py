"""Attention on checked operands, differentiable in both modes and to any order.

The reverse rule is a `custom_vjp`. Forward mode comes from a `custom_jvp` around it, which
transposes the pullback. `jax.grad` transposes that again, and so makes one call of each pass.
"""

import functools
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive

from jaxflash._core.operands import (
    FP8,
    REMAINDERS,
    RESULTS,
    Arrays,
    Options,
    Results,
    layout_of,
    without_max_logits,
)
from jaxflash._core.varying import vary_alike
from jaxflash._primitives import primitives
from jaxflash._sharding.explicit_mesh import without_reduced_axes

Tangents = dict[str, Any]  # arrays, or the symbolic zeros that JAX's annotations leave out
_Residuals = tuple[Arrays, Arrays, Arrays]

_NAMES = {name: f"jaxflash_{name}" for name in (*RESULTS, *REMAINDERS, "max_logits")}
_save_names = jax.checkpoint_policies.save_only_these_names(*_NAMES.values())


def checkpoint_policy(primitive: Primitive, *args: object, **params: object) -> bool:
    """A `policy` for `jax.checkpoint` that saves what attention's backward pass needs.

    That is the output, the log-sum-exp, and what rounding took from each. Everything but attention
    itself is then recomputed. Combine it with another policy through
    `jax.checkpoint_policies.save_from_both_policies`. See
    [checkpointing](transformations.md#checkpointing).
    """
    return _save_names(primitive, *args, **params)


def name_residuals(saved: Arrays) -> Arrays:
    """Marks the results that `checkpoint_policy` saves."""
    return {name: checkpoint_name(array, _NAMES[name]) for name, array in saved.items()}


def with_constant_remainders(saved: Arrays, tangents: Results) -> tuple[Arrays, Tangents]:
    """What a `custom_jvp` rule returns, given the tangents of the output and the log-sum-exp."""
    zeros = zero_from_primal(saved, symbolic_zeros=True)
    return saved, zeros | dict(zip(RESULTS, tangents, strict=True))


def attend(operands: Arrays, options: Options) -> Arrays:
    """The "output" `[..., T, N, Hv]`, and the "lse" and any "max_logits" `[..., N, T]`."""
    # Outside the custom rules, so that a replicated operand's gradient is summed over devices.
    operands = vary_alike(jax.tree.map(without_reduced_axes, operands))
    if operands["query"].dtype == FP8:
        return primitives.forward(operands, options)  # which refuses derivatives
    return _attend(options, False, operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _reverse(options: Options, moving: Arrays, fixed: Arrays) -> Arrays:
    return primitives.forward_with_remainders(moving | fixed, options)


def _save(options: Options, moving: Arrays, fixed: Arrays) -> tuple[Arrays, _Residuals]:
    # Not `_reverse`: higher orders need forward mode here too.
    saved = name_residuals(_attend(options, True, moving | fixed))
    return saved, (moving, fixed, without_max_logits(saved))


def _pull_back(options: Options, residuals: _Residuals, cotangents: Arrays) -> tuple[Arrays, None]:
    moving, fixed, saved = residuals
    of_output, of_lse = cotangents["output"], cotangents["lse"]
    return primitives.backward(moving | fixed, options, saved, of_output, of_lse, moving), None


_reverse.defvjp(_save, _pull_back)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attend(options: Options, with_remainders: bool, operands: Arrays) -> Arrays:
    if with_remainders:
        return primitives.forward_with_remainders(operands, options)
    return primitives.forward(operands, options)


def _push_forward(
    options: Options, with_remainders: bool, primals: tuple[Arrays], tangents: tuple[Tangents]
) -> tuple[Arrays, Tangents]:
    moving = {
        name: tangent
        for name, tangent in tangents[0].items()
        if layout_of(name).differentiable and not isinstance(tangent, SymbolicZero)
    }
    fixed = {name: array for name, array in primals[0].items() if name not in moving}

    def function(operands: Arrays) -> tuple[Results, Arrays]:
        saved = _reverse(options, operands, fixed)
        kept = saved if with_remainders else {name: saved[name] for name in options.results}
        return (saved["output"], saved["lse"]), kept

    point = {name: primals[0][name] for name in moving}
    results, pullback, kept = jax.vjp(function, point, has_aux=True)
    return with_constant_remainders(kept, jax.linear_transpose(pullback, results)((moving,))[0])


_attend.defjvp(_push_forward, symbolic_zeros=True)
