"""The primitives, and how JAX's transformations treat them.

- forward: the operands give `output` and `lse`, their remainders if a derivative needs them, and
  `max_logits` if the options ask for it.
- backward: with those and two cotangents, they give the gradients that are asked for.
- tangent: with those and some operands' tangents, they give the tangents of `output` and `lse`.
- paged: forward over a paged cache, with no derivative.

Backward and tangent are linear in their derivatives, and each is the other's transpose. The
parameters `names` and `results` say which rows of the table a call has.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec

from jaxflash._core import jax_private
from jaxflash._core.operands import (
    FP8,
    GRADIENT,
    LAYOUTS,
    REMAINDERS,
    RESULTS,
    TANGENT,
    Arrays,
    Options,
    layout_of,
    primal_of,
    remainders_for,
    result_type,
    row_of,
    without_max_logits,
)
from jaxflash._core.varying import vary, vary_alike, varying_axes
from jaxflash._primitives import backends, lowering
from jaxflash._sharding import explicit_mesh
from jaxflash._sharding.shard import Call

Names = tuple[str, ...]
Tangent = jax.Array | ad.Zero  # or a cotangent


def forward(operands: Arrays, options: Options) -> Arrays:
    return _bind_by_name("forward", operands, options.results, options)


def forward_with_remainders(operands: Arrays, options: Options) -> Arrays:
    """What `backward` and `tangent` take as `saved`."""
    results = (*options.results, *remainders_for(operands["query"].dtype))
    return _bind_by_name("forward", operands, results, options)


def paged(operands: Arrays, options: Options) -> Arrays:
    return _bind_by_name("paged", operands, options.results, options)


def backward(
    operands: Arrays,
    options: Options,
    saved: Arrays,
    output_cotangent: jax.Array | None,
    lse_cotangent: jax.Array | None,
    wanted: Iterable[str],
) -> Arrays:
    """The gradients of the operands named in `wanted`. A cotangent of None stands for zeros.

    `saved` may cover more keys than the operands hold. The gradients are then these keys' share.
    """
    arrays = operands | without_max_logits(saved)
    arrays["output_cotangent"] = (
        jnp.zeros_like(saved["output"]) if output_cotangent is None else output_cotangent
    )
    if lse_cotangent is not None:
        arrays["lse_cotangent"] = lse_cotangent
    names = _in_order(wanted)
    gradients = _bind("backward", arrays, tuple(name + GRADIENT for name in names), options)
    return dict(zip(names, gradients, strict=True))


def tangent(operands: Arrays, options: Options, saved: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of `output` and `lse`. Operands that `tangents` lacks are constant."""
    arrays = operands | without_max_logits(saved)
    arrays |= {name + TANGENT: array for name, array in tangents.items()}
    found = _bind("tangent", arrays, tuple(name + TANGENT for name in RESULTS), options)
    return dict(zip(RESULTS, found, strict=True))


def _in_order(names: Iterable[str]) -> Names:
    rows = list(LAYOUTS)
    return tuple(
        sorted(names, key=lambda name: (name != primal_of(name), rows.index(row_of(name)), name))
    )


def _bind(kind: str, arrays: Arrays, results: Names, options: Options) -> Sequence[jax.Array]:
    names = _in_order(arrays)
    values = vary_alike([arrays[name] for name in names])
    return _PRIMITIVES[kind].bind(*values, names=names, results=results, options=options)


def _bind_by_name(kind: str, arrays: Arrays, results: Names, options: Options) -> Arrays:
    return dict(zip(results, _bind(kind, arrays, results, options), strict=True))


def _abstract_eval(
    *types: ShapedArray, names: Names, results: Names, options: Options
) -> list[ShapedArray]:
    backends.check_mods(options)
    by_name = dict(zip(names, types, strict=True))

    def describe(name: str) -> ShapedArray:
        result = result_type(name, by_name)
        sharding = explicit_mesh.result_sharding(name, by_name)
        return by_name["query"].update(result.shape, result.dtype, False, sharding=sharding)

    return [describe(name) for name in results]


def _batch(
    kind: str,
    values: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    names: Names,
    results: Names,
    options: Options,
) -> tuple[Sequence[jax.Array], list[int]]:
    """Adds a batch axis in front, of size one wherever that is allowed."""
    mapped = {name: axis for name, axis in zip(names, axes, strict=True) if axis is not None}
    arrays = dict(zip(names, values, strict=True))
    first = next(iter(mapped))
    size = arrays[first].shape[mapped[first]]
    mesh_axis = jax.typeof(arrays[first]).sharding.spec[mapped[first]]
    # An operand has the shape of its derivatives, and each example gets its own gradient.
    per_example = {primal_of(name) for name in (*mapped, *results)}
    for name, array in arrays.items():
        if name in mapped:
            arrays[name] = jnp.moveaxis(array, mapped[name], 0)
        elif layout_of(name).broadcasts and primal_of(name) not in per_example:
            arrays[name] = jnp.expand_dims(array, 0)
        else:
            sharding = jax.typeof(arrays[first]).sharding
            spec = PartitionSpec(mesh_axis, *jax.typeof(array).sharding.spec)
            target = sharding.update(spec=spec) if mesh_axis else None
            arrays[name] = jnp.broadcast_to(array, (size, *array.shape), out_sharding=target)
    return _bind(kind, arrays, results, options), [0] * len(results)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _blockwise_tangents(
    kind: str, results: Names, options: Options, arrays: Arrays, tangents: Arrays
) -> list[jax.Array]:
    def function(moving: Arrays) -> list[jax.Array]:
        call = Call(backends.BLOCKWISE[kind], results, options)
        found = explicit_mesh.run(call, arrays | moving)
        return vary([found[name] for name in results], varying_axes(arrays))

    return jax.jvp(function, ({name: arrays[name] for name in tangents},), (tangents,))[1]


def _jvp(
    kind: str,
    values: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    *,
    names: Names,
    results: Names,
    options: Options,
) -> tuple[Sequence[jax.Array], Sequence[Tangent]]:
    arrays = dict(zip(names, values, strict=True))
    if kind == "paged":
        raise TypeError(
            "paged_attention has no gradient. Train with dot_product_attention or "
            "varlen_attention, or apply jax.lax.stop_gradient to its arguments."
        )
    if arrays["query"].dtype == FP8:
        raise TypeError(
            f"attention on {FP8} has no gradient. Train in bfloat16, or apply "
            "jax.lax.stop_gradient to the arguments, descale included."
        )
    moving = {
        name: array
        for name, array in zip(names, tangents, strict=True)
        if layout_of(name).differentiable and not isinstance(array, ad.Zero)
    }
    if kind != "forward":
        primals = _bind(kind, arrays, results, options)
        return primals, _blockwise_tangents(kind, results, options, arrays, moving)
    # The ring has no custom rules around it, and some transformations of loops drop them.
    saved = forward_with_remainders(arrays, options)
    zeros = {name: ad.Zero(jax.typeof(array).to_tangent_aval()) for name, array in saved.items()}
    changes = zeros | tangent(arrays, options, saved, moving)
    return [saved[name] for name in results], [changes[name] for name in results]


def _transpose(
    kind: str,
    cotangents: Sequence[Tangent],
    *values: Any,  # arrays, and `ad.UndefinedPrimal` for those to solve for
    names: Names,
    results: Names,
    options: Options,
) -> list[jax.Array | None]:
    arrays = dict(zip(names, values, strict=True))
    operands = {name: array for name, array in arrays.items() if name == primal_of(name)}
    saved = {name: operands.pop(name) for name in (*RESULTS, *REMAINDERS) if name in operands}
    linear = [name for name, array in arrays.items() if ad.is_undefined_primal(array)]
    given = {
        primal_of(name): array
        for name, array in zip(results, cotangents, strict=True)
        if not isinstance(array, ad.Zero)
    }
    if not given:
        return [None] * len(names)
    if kind == "tangent":
        wanted = map(primal_of, linear)
        found = backward(operands, options, saved, given.get("output"), given.get("lse"), wanted)
    else:
        found = tangent(operands, options, saved, given)
    return [found[primal_of(name)] if name in linear else None for name in names]


def _drop_unused_results(
    used: list[bool], equation: JaxprEqn
) -> tuple[list[bool], JaxprEqn | None]:
    """Gradients, remainders and the largest logits are optional."""
    if not any(used):
        return [False] * len(equation.invars), None
    names = equation.params["results"]
    kept = [index for index, name in enumerate(names) if used[index] or name in RESULTS]
    results = tuple(names[index] for index in kept)
    return [True] * len(equation.invars), equation.replace(
        outvars=[equation.outvars[index] for index in kept],
        params=equation.params | {"results": results},
    )


def _check_values(source: str, results: Arrays) -> None:
    """Serves `jax_debug_nans` and `jax_debug_infs`."""
    for flag, value, test in ((jax.debug_nans, "nan", np.isnan), (jax.debug_infs, "inf", np.isinf)):
        for name, array in results.items():
            is_expected = value == "inf" and name in ("lse", "max_logits")  # in an empty row
            if not flag.value or is_expected:
                continue
            if any(test(np.asarray(shard.data)).any() for shard in array.addressable_shards):
                raise FloatingPointError(
                    f"invalid value ({value}) encountered in {source}, in its {name}"
                )


def _define(kind: str) -> Primitive:
    primitive = Primitive(f"jaxflash_{kind}")
    primitive.multiple_results = True
    jitted = jax.jit(primitive.bind, static_argnames=("names", "results", "options"))

    @primitive.def_impl
    def evaluate(
        *values: jax.Array, names: Names, results: Names, options: Options
    ) -> Sequence[jax.Array]:
        # To find the source of a NaN, JAX would run this again without `jit`, and so forever.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            found = jitted(*values, names=names, results=results, options=options)
        _check_values(primitive.name, dict(zip(results, found, strict=True)))
        return found

    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = functools.partial(_batch, kind)
    ad.primitive_jvps[primitive] = functools.partial(_jvp, kind)
    if kind in ("backward", "tangent"):
        ad.primitive_transposes[primitive] = functools.partial(_transpose, kind)
    lowering.register(primitive, kind, functools.partial(_bind_by_name, kind))
    return primitive


_PRIMITIVES = {kind: _define(kind) for kind in backends.BLOCKWISE}
for _kind in ("forward", "backward", "paged"):
    jax_private.prune_results_with(_PRIMITIVES[_kind], _drop_unused_results)
