"""Calls on a mesh with Explicit axes, where the arrays' types give the split."""

import math
from collections.abc import Hashable, Mapping

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxflash._core.operands import (
    Arrays,
    Shaped,
    is_paged,
    labels,
    name_of,
    primal_of,
    result_type,
    unsplit_axes,
)
from jaxflash._core.varying import vary_alike
from jaxflash._sharding import halo, shard
from jaxflash._sharding.halo import Halo
from jaxflash._sharding.shard import Call, Split


def mesh_of(types: Mapping[str, ShapedArray]) -> AbstractMesh:
    """The operands' abstract mesh, which is empty if they have none."""
    meshes = [array.sharding.mesh.abstract_mesh for array in types.values()]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def without_reduced_axes(array: jax.Array) -> jax.Array:
    """The same values, typed as replicated. The cast's transpose gives the gradient its type."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec.reduced:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=sharding.spec.update(reduced=set())))


def result_sharding(name: str, types: Mapping[str, ShapedArray]) -> NamedSharding:
    if (primal := primal_of(name)) in types:
        return types[primal].sharding
    return NamedSharding(mesh_of(types), _spec(_split(types), name, result_type(name, types)))


def run(call: Call, arrays: Arrays) -> Arrays:
    """Splits a call over the Explicit axes, if there are any."""
    types = {name: jax.typeof(array) for name, array in arrays.items()}
    mesh = mesh_of(types)
    if not mesh.explicit_axes:
        return call(arrays)
    split = _split(types)
    if _keys_lie_with_queries(types, split) and Halo.of(types, call.options):
        split["S"] = split["T"]

    def send(array: jax.Array, hops: int) -> jax.Array:
        line = list(range(jax.lax.axis_size(split["S"])))
        return jax.lax.ppermute(array, split["S"], halo.moves(line, hops))

    def share(local: Arrays) -> Arrays:
        return shard.run_shard(call, types, split, jax.lax.psum, send, vary_alike(local))

    with jax.sharding.use_abstract_mesh(mesh):
        arrays = arrays | shard.indices(arrays)
        specs = {name: _spec(split, name, array) for name, array in arrays.items()}
        results = jax.shard_map(
            share,
            in_specs=(specs,),
            out_specs={name: _spec(split, name, result_type(name, types)) for name in call.results},
            axis_names=set(mesh.explicit_axes),
        )(jax.sharding.reshard(arrays, specs))
        return jax.sharding.reshard(
            results, {name: result_sharding(name, types).spec for name in results}
        )


def _keys_lie_with_queries(types: Mapping[str, ShapedArray], split: Split) -> bool:
    """On axes in the mesh's order, which `ppermute` needs."""
    axes = split.get("T")
    if not axes or _as_tuple(types["key"].sharding.spec[-3]) != axes:
        return False
    return axes == tuple(name for name in mesh_of(types).axis_names if name in axes)


def _as_tuple(entry: Hashable) -> tuple[Hashable, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _spec(split: Split, name: str, array: Shaped) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in shard.dividers(split, name, array.shape)))


def _split(types: Mapping[str, ShapedArray]) -> Split:
    """Each of the queries' axes follows the first of the output, query and key that shards it.

    A cache comes before them all, and alone decides for the heads, since it must not be copied.
    """
    split: Split = {}
    taken: set[Hashable] = set()
    key_heads, settled = types[name_of("key", types)].shape[-2], {None, *unsplit_axes(types)}
    for name in ("key_cache", "output", "query", "key"):
        if name not in types:
            continue
        for label, entry in zip(labels(name, types[name].shape), types[name].sharding.spec):  # noqa: B905
            label = "N" if label == "K" else label
            axes = _as_tuple(entry)
            if label not in (*settled, *split) and axes and taken.isdisjoint(axes):
                split[str(label)] = axes
                taken.update(axes)
        if is_paged(types) and key_heads > 1:
            settled.add("N")
    sizes, key_axes = mesh_of(types).shape, split.get("N", ())
    while key_heads % math.prod(sizes[axis] for axis in key_axes):
        key_axes = key_axes[:-1]
    return split | {"K": key_axes}
