"""Gives a function that uses collectives both forward mode and a hand-written reverse mode.

The single-device call gets forward mode by transposing its pullback, which `jax.grad` transposes
back. A loop cannot survive that: transposing it saves what each step saw, here every device's keys.
So the tangent is one opaque primitive. Evaluated, it is JAX's own derivative of the forward ring,
which carries tangents along and saves nothing. Transposed, it is the backward ring.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import jax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jaxflash._core.operands import RESULTS, Arrays, Results, without_max_logits
from jaxflash._core.varying import Tree
from jaxflash._primitives.derivatives import Tangents, name_residuals, with_constant_remainders
from jaxflash._primitives.primitives import Tangent

Key = TypeVar("Key")
Cotangents = tuple[jax.Array, jax.Array | None]


class Rules(Protocol):
    """A linear map and its transpose. Must be hashable."""

    @property
    def axis_names(self) -> tuple[Hashable, ...]: ...

    def tangent(self, operands: Arrays, tangents: Arrays) -> Results: ...

    def backward(
        self, wanted: tuple[str, ...], operands: Arrays, saved: Arrays, cotangents: Cotangents
    ) -> Arrays: ...


class Function(Rules, Protocol):
    def forward(self, operands: Arrays) -> Arrays:
        """The output, the log-sum-exp, their remainders, and any largest logits."""


def differentiable(function: Function, operands: Arrays) -> Arrays:
    """The results of `function.forward(operands)`, with its own rules as their derivatives."""
    return _forward(function, operands)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(function: Function, operands: Arrays) -> Arrays:
    return function.forward(operands)


@partial(_forward.defjvp, symbolic_zeros=True)
def _push_forward(
    function: Function, primals: tuple[Arrays], tangents: tuple[Tangents]
) -> tuple[Arrays, Tangents]:
    saved = name_residuals(_forward(function, *primals))
    changes = _bind_tangent(function, *primals, without_max_logits(saved), _nonzero(*tangents))
    return with_constant_remainders(saved, changes)


def jvp_of_some(
    function: Callable[[dict[Key, jax.Array]], Tree],
    arrays: Mapping[Key, jax.Array],
    tangents: dict[Key, jax.Array],
) -> Tree:
    """The tangent of `function(arrays)`, when only the arrays that `tangents` names have one."""
    varied = {name: arrays[name] for name in tangents}
    return jax.jvp(lambda varied: function({**arrays, **varied}), (varied,), (tangents,))[1]


def _nonzero(tangents: Mapping[Key, Tangent | SymbolicZero]) -> dict[Key, jax.Array]:
    return {name: x for name, x in tangents.items() if not isinstance(x, SymbolicZero | ad.Zero)}


def _bind_tangent(rules: Rules, operands: Arrays, saved: Arrays, tangents: Arrays) -> Results:
    """`rules.tangent(operands, tangents)`, with `rules.backward` as its transpose."""
    arrays, tree = jax.tree.flatten((operands, saved, tangents))
    output, lse = _tangent_p.bind(*arrays, rules=rules, tree=tree)
    return output, lse


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """Rules under `vmap`. Its axis may be the ring's own."""

    rules: Rules
    axis_name: Hashable
    operand_axes: tuple[tuple[str, int | None], ...]

    @property
    def axis_names(self) -> tuple[Hashable, ...]:
        return tuple(name for name in self.rules.axis_names if name != self.axis_name)

    def tangent(self, operands: Arrays, tangents: Arrays) -> Results:
        return self._call(self.rules.tangent, operands, tangents)

    def backward(
        self, wanted: tuple[str, ...], operands: Arrays, saved: Arrays, cotangents: Cotangents
    ) -> Arrays:
        return self._call(partial(self.rules.backward, wanted), operands, saved, cotangents)

    def _call(self, function: Callable[..., Tree], operands: Arrays, *rest: object) -> Tree:
        axes = (dict(self.operand_axes), *[0] * len(rest))
        return jax.vmap(function, axes, axis_name=self.axis_name)(operands, *rest)


def _evaluate(*arrays: jax.Array, rules: Rules, tree: PyTreeDef) -> Results:
    operands, _, tangents = tree.unflatten(arrays)
    return rules.tangent(operands, tangents)


def _abstract_eval(*types: ShapedArray, rules: Rules, tree: PyTreeDef) -> list[ShapedArray]:
    _, saved, _ = tree.unflatten(types)
    return [saved[name] for name in RESULTS]


def _jvp(
    arrays: Sequence[jax.Array], tangents: Sequence[Tangent], *, rules: Rules, tree: PyTreeDef
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    def evaluate(numbered: dict[int, jax.Array]) -> list[jax.Array]:
        return list(_evaluate(*numbered.values(), rules=rules, tree=tree))

    tangent = jvp_of_some(evaluate, dict(enumerate(arrays)), _nonzero(dict(enumerate(tangents))))
    return _tangent_p.bind(*arrays, rules=rules, tree=tree), tangent


def _transpose(
    cotangents: Sequence[Tangent],
    *arrays: jax.Array | ad.UndefinedPrimal,
    rules: Rules,
    tree: PyTreeDef,
) -> list[jax.Array | None]:
    operands, saved, tangents = tree.unflatten(arrays)
    wanted = tuple(name for name, x in tangents.items() if ad.is_undefined_primal(x))
    output, lse = cotangents
    dense = ad.instantiate_zeros(output), None if isinstance(lse, ad.Zero) else lse
    gradients = rules.backward(wanted, operands, saved, dense)
    return [None] * (len(arrays) - len(tangents)) + [gradients.get(name) for name in tangents]


def _batch(
    axis: Any,
    arrays: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    rules: Rules,
    tree: PyTreeDef,
) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
    if all(dim is None for dim in dims) and axis.name not in rules.axis_names:
        return _tangent_p.bind(*arrays, rules=rules, tree=tree), [None, None]
    operands, *rest = tree.unflatten(arrays)
    operand_axes, *rest_axes = tree.unflatten(dims)
    to_front = jax.vmap(lambda _, *rest: rest, (operand_axes, *rest_axes), axis_size=axis.size)
    mapped = _Mapped(rules, axis.name, tuple(operand_axes.items()))
    return _bind_tangent(mapped, operands, *to_front(operands, *rest)), [0, 0]


_tangent_p = Primitive("jaxflash_ring_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_tangent_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _batch
