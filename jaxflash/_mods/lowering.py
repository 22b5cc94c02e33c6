"""From a `Mod` to a program, with its gradients if they are wanted.

Each primitive's derivative is JAX's own, traced for scalars and lowered in turn.
"""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxflash._core import steps
from jaxflash._core.mod import Mod, apart
from jaxflash._core.steps import Body, Step
from jaxflash._mods import arrays, elementwise, scalars, tape
from jaxflash._mods.arrays import Index, Lazy
from jaxflash._mods.flattening import flatten
from jaxflash._mods.program import (
    LONGEST_PROGRAM,
    Builder,
    Node,
    Op,
    Program,
    Starts,
    TooLongError,
    Type,
)
from jaxflash._mods.scalars import UnsupportedError
from jaxflash._mods.tape import Cotangents, Scalar

_IDENTITIES = ("copy", "name", "stage", "optimization_barrier", "device_put")
# JAX traces these as one step, and writes them out only later. Their derivative is that of what it
# then writes, which is not so for every operation of this kind.
_COMPOUNDS = ("SearchSorted", "Einsum", "CheckpointName", "RematTraced", "Scan3")
_WAY_OUT = 'Compute it outside the function and index the result, or pass implementation="xla".'
# Arrays of up to this size are lowered at once, so that long chains of them recurse no deeper.
_SMALL = 16


def check(mod: Mod) -> None:
    """Raises unless kernels can run the function."""
    lower(mod, frozenset(), None)


@functools.lru_cache(maxsize=256)
def lower(mod: Mod, batched: frozenset[str], wanted: frozenset[str] | None) -> Program:
    """The program's arrays are named by operands, by `Starts`, or by `Size`.

    `batched` are the operands that differ between batch entries. `wanted` are those whose gradients
    go with the score's, or None for a program with no gradients.
    """
    lowering = _Lowering(mod, batched, wanted)
    with lowering.explaining(None):
        return lowering.program()


class _Lowering:
    def __init__(self, mod: Mod, batched: frozenset[str], wanted: frozenset[str] | None) -> None:
        self.mod, self.batched, self.wanted, self.builder = mod, batched, wanted, Builder()
        self.name = "score_mod" if mod.has_score else "mask_mod"
        self.shares: dict[tuple[str, Node], Node] = {}  # of gradients, by operand and index
        self.costliest = 0, ""  # the most work that one step took, and which step that was

    @contextlib.contextmanager
    def explaining(self, step: Step | None, source: str = "") -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            what = f"{step.primitive.name}{error} at {source}" if step else f"an operation{error}"
            raise NotImplementedError(
                f"{self.name} uses {what}, which the kernels cannot run. {_WAY_OUT}"
            ) from None
        except (TooLongError, RecursionError):
            where = f"{step.primitive.name} at {source}" if step else self.costliest[1]
            raise ValueError(
                f"{self.name} is too long: with its vectors and loops unrolled, it has over "
                f"{LONGEST_PROGRAM} operations, as in {where}. {_WAY_OUT}"
            ) from None

    def program(self) -> Program:
        mod, wanted, builder = self.mod, self.wanted, self.builder
        captured = [
            self._captured(name, own, wanted is not None and name in wanted)
            for name, own in zip(mod.operands, mod.body.types, strict=False)
        ]
        head, query, key = (builder.node(op, Type.INT32) for op in (Op.HEAD, Op.QUERY, Op.KEY))
        b = self._load("batch_indices", Type.INT32, builder.constant(0))
        given = [Scalar(x) for x in (b, self._load("query_heads", Type.INT32, head), query, key)]
        types, slopes = mod.body.types[len(captured) :], list[Node]()
        real = scalars.type_of(types[0].dtype)
        if mod.has_score:
            score = builder.node(Op.SCORE, real)
            given.insert(0, Scalar(score) if wanted is None else tape.source(score, slopes.append))
        inputs = [self._scalar(x, own.dtype) for x, own in zip(given, types, strict=True)]
        result = self._run(mod.body, [*captured, *inputs])[0].at(())
        if wanted is None:
            return builder.finish(result.node)

        tape.run([(result, builder.node(Op.COTANGENT, real))])
        later = [
            builder.node(Op.ACCUMULATE, real, (index, share.convert(real)), name)
            for (name, index), share in self.shares.items()
        ]
        slope = slopes[0] if slopes else builder.constant(0, real)
        return builder.finish(
            result.node, [*later, builder.node(Op.SCORE_GRADIENT, real, (slope,))]
        )

    def _scalar(self, x: Scalar, dtype: np.dtype) -> Lazy:
        return Lazy(self.builder, (), dtype, lambda _: x)

    def _load(self, name: str, type: Type, index: Node) -> Node:
        if name in self.batched:
            entry = self.builder.node(Op.BATCH, Type.INT32)
            index = self.builder.node(Op.LOAD, Type.INT32, (entry,), Starts(name)) + index
        return self.builder.node(Op.LOAD, type, (index,), name)

    def _captured(self, name: str, own: jax.ShapeDtypeStruct, has_gradient: bool) -> Lazy:
        def at(index: Index) -> Scalar:
            place = arrays.offset(self.builder, index, own.shape)
            node = self._load(name, scalars.type_of(own.dtype), place)
            if own.dtype == np.int8:  # It is read as a byte.
                return Scalar(scalars.narrowed(node, own.dtype))

            def take(share: Node) -> None:
                key = name, node.operands[0]
                self.shares[key] = self.shares[key] + share if key in self.shares else share

            return tape.source(node, take) if has_gradient else Scalar(node)

        return Lazy(self.builder, own.shape, own.dtype, at)

    def _run(self, body: Body, inputs: Sequence[Lazy], source: str = "") -> list[Lazy]:
        """`source` is the user's line, if the body's own lines are not."""

        def lazy(values: Sequence[Any]) -> list[Lazy]:
            return [x if isinstance(x, Lazy) else arrays.constant(self.builder, x) for x in values]

        def bind(step: Step, values: Sequence[Any]) -> list[Lazy]:
            line, before = source or step.source, self.builder.work
            with self.explaining(step, line):
                found = self._bind(step, lazy(values), line)
                found = [found] if isinstance(found, Lazy) else found
                for array in found:
                    if isinstance(size := math.prod(array.shape), int) and size <= _SMALL:
                        array.elements()
            cost = self.builder.work - before, f"{step.primitive.name} at {line}"
            self.costliest = max(self.costliest, cost)
            return found

        return lazy(steps.run(body, inputs, bind))

    def _bind(self, step: Step, inputs: list[Lazy], source: str) -> Lazy | list[Lazy]:
        name, params = step.primitive.name, step.params
        if name in scalars.PRIMITIVES:
            dtypes = tuple(x.dtype for x in inputs)
            dtype = scalars.result_dtype(name, dtypes[0], params)
            apply = functools.partial(self._apply, step.primitive, params, dtypes, source)
            return elementwise.mapped(inputs, dtype, apply)
        if name in elementwise.REDUCTIONS:

            def combine(primitive: Primitive, dtype: np.dtype, x: Scalar, y: Scalar) -> Scalar:
                return self._apply(primitive, {}, (dtype, dtype), source, x, y)

            return elementwise.REDUCTIONS[name](combine, *inputs, **params)
        if name in arrays.MOVES:
            return arrays.MOVES[name](*inputs, **params)
        if name in _IDENTITIES or name in steps.MESH_CASTS:
            return inputs
        match name:
            case "select_n":
                return elementwise.select(*inputs)
            case "stop_gradient":
                return [_constant(x) for x in inputs]
            case "iota":
                return arrays.iota(self.builder, **params)
            case "cond":
                return self._cond(step, inputs[0].at(()).node, inputs[1:], source)
            case "scan":
                return self._scan(step, inputs, source)
            case "custom_jvp_call" | "custom_vjp_call":
                return self._custom(step, inputs, source)
            case "call_hi_primitive":
                return self._compound(step, inputs, source)
        raise UnsupportedError("")

    def _apply(
        self,
        primitive: Primitive,
        params: Mapping[str, Any],
        dtypes: tuple[np.dtype, ...],
        source: str,
        *inputs: Scalar,
    ) -> Scalar:
        name = primitive.name
        if name == "convert_element_type":
            return elementwise.converted(inputs[0], dtypes[0], params["new_dtype"])
        node = scalars.apply(name, [x.node for x in inputs], dtypes, params)
        if name == "bitcast_convert_type":
            return Scalar(node)

        def pull_back(cotangent: Node) -> Cotangents:
            if name == "add":
                return [cotangent, cotangent]
            if name == "mul" and inputs[0].node.type == inputs[1].node.type == node.type:
                return [cotangent * x.node for x in inputs[::-1]]
            nodes = [*(x.node for x in inputs), cotangent]
            wide = tuple(x.type.dtype for x in nodes)
            is_active = tuple(x.record is not None for x in inputs)
            body = _derivative(primitive, tuple(params.items()), wide, is_active)
            given = [self._scalar(Scalar(x), x.type.dtype) for x in nodes]
            shares = iter(self._run(body, given, source))
            return [next(shares).at(()).node if active else None for active in is_active]

        return tape.derived(node, inputs, pull_back)

    def _cond(self, step: Step, which: Node, inputs: list[Lazy], source: str) -> list[Lazy]:
        """Every branch runs. No gradient, not even NaN, comes from those that are not taken."""

        def run(place: int, body: Body) -> list[Lazy]:
            def guard(x: Scalar) -> Scalar:
                return tape.derived(x.node, [x], lambda g: [which.equals(place).choose(g, 0)])

            return self._run(body, [x.map(guard) for x in inputs], source)

        index = self._scalar(Scalar(which), np.dtype(np.int32))
        branches = [run(place, body) for place, body in enumerate(step.bodies)]
        return [elementwise.select(index, *cases) for cases in zip(*branches, strict=True)]

    def _scan(self, step: Step, inputs: list[Lazy], source: str) -> list[Lazy]:
        params, (body,) = step.params, step.bodies
        fixed, carried = steps.scan_counts(step)
        order = range(len(list(arrays.indices(self.builder, (params["length"],)))))
        carry, outputs = inputs[fixed : fixed + carried], {}
        slices = [arrays.unstack(x, axis=0) for x in inputs[fixed + carried :]]
        if not order and len(body.outputs) > carried:
            raise UnsupportedError(" of no elements")
        for turn in reversed(order) if params["reverse"] else order:
            found = self._run(body, [*inputs[:fixed], *carry, *(x[turn] for x in slices)], source)
            carry, outputs[turn] = found[:carried], found[carried:]
        columns = zip(*(outputs[turn] for turn in order), strict=True)
        return [*carry, *(arrays.stack(*column, axis=0) for column in columns)]

    def _compound(self, step: Step, inputs: list[Lazy], source: str) -> list[Lazy]:
        (operation,) = step.params.values()
        if (name := type(operation).__name__) not in _COMPOUNDS:
            raise UnsupportedError(f" ({name})")
        expand = functools.partial(step.primitive.to_lojax, **step.params)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        with self.mod.apart():
            body, held = flatten(jax.make_jaxpr(expand)(*types))
        constants = [arrays.constant(self.builder, np.asarray(x)) for x in held]
        return self._run(body, [*constants, *inputs], source)

    def _custom(self, step: Step, inputs: list[Lazy], source: str) -> list[Lazy]:
        """A function with a derivative of its own."""
        primals = [_constant(x) for x in inputs]
        outputs = self._run(step.bodies[0], primals, source)
        if self.wanted is None:
            return outputs
        floats = [x for x in outputs if scalars.is_float(x.dtype)]
        find = self._transposed if step.primitive.name == "custom_jvp_call" else self._pulled

        def pull_back(cotangents: Cotangents) -> Cotangents:
            return find(step.bodies[1], primals, floats, cotangents, source)

        terms = [x for array in inputs if scalars.is_float(array.dtype) for x in array.elements()]
        nodes = [x.node for array in floats for x in array.elements()]
        tracked = iter(self._shaped(floats, tape.derived_all(nodes, terms, pull_back)))
        return [next(tracked) if scalars.is_float(x.dtype) else x for x in outputs]

    def _shaped(self, like: Sequence[Lazy], items: Sequence[Scalar]) -> list[Lazy]:
        rest = iter(items)
        return [
            arrays.of_elements(self.builder, x.shape, x.dtype, [next(rest) for _ in x.elements()])
            for x in like
        ]

    def _pulled(
        self, rule: Body, primals: list[Lazy], results: list[Lazy], given: Cotangents, source: str
    ) -> Cotangents:
        zeros = [x.node.like(0) for array in results for x in array.elements()]
        items = [Scalar(zero if x is None else x) for x, zero in zip(given, zeros, strict=True)]
        found = self._run(rule, [*primals, *self._shaped(results, items)], source)
        return [x.node for array in found for x in array.elements()]

    def _transposed(
        self, rule: Body, primals: list[Lazy], results: list[Lazy], given: Cotangents, source: str
    ) -> Cotangents:
        """The rule is linear in the tangents, so its derivative by them is its transpose."""
        floats = [x for x in primals if scalars.is_float(x.dtype)]
        zeros = [x.node.like(0) for array in floats for x in array.elements()]
        shares: list[Node | None] = [None] * len(zeros)
        items = [
            tape.source(x, functools.partial(shares.__setitem__, i)) for i, x in enumerate(zeros)
        ]
        found = self._run(rule, [*primals, *self._shaped(floats, items)], source)
        changes = [x for array in found[len(found) - len(results) :] for x in array.elements()]
        tape.run(zip(changes, given, strict=True))
        return shares


def _constant(array: Lazy) -> Lazy:
    return array.map(lambda x: Scalar(x.node))


@functools.lru_cache(maxsize=1024)
def _derivative(
    primitive: Primitive,
    params: tuple[tuple[str, Hashable], ...],
    dtypes: tuple[np.dtype, ...],
    is_active: tuple[bool, ...],
) -> Body:
    """From a primitive's inputs and its cotangent, to the cotangents of the active inputs."""

    def pull_back(*inputs: jax.Array) -> Sequence[jax.Array]:
        pairs = list(zip(inputs[:-1], is_active, strict=True))

        def function(*varied: jax.Array) -> jax.Array:
            rest = iter(varied)
            found = primitive.bind(*(next(rest) if on else x for x, on in pairs), **dict(params))
            return found.astype(dtypes[-1])

        return jax.vjp(function, *(x for x, on in pairs if on))[1](inputs[-1])

    with apart(any(dtype.itemsize == 8 for dtype in dtypes)):
        types = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
        return flatten(jax.make_jaxpr(pull_back)(*types))[0]
