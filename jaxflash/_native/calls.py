"""The calls of docs/native-interface.md, on one device's arrays."""

import contextlib
import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._core import jax_private, pages
from jaxflash._core.operands import (
    FP8,
    PER_SCORE,
    RESULTS,
    TANGENT,
    Arrays,
    Options,
    Shape,
    Shaped,
    batch_shape,
    ceiling,
    has_plain_scores,
    head_sizes,
    is_captured,
    layout_of,
    primal_of,
    real_type,
    result_type,
    sum_to,
)
from jaxflash._mods import blocks
from jaxflash._native import gpus, loader, packed, programs, workspace
from jaxflash._native.heads import are_large
from jaxflash._xla import blockwise

_TOKENS = ("query", "key", "value")
_KEY_GRADIENTS = ("key_gradient", "value_gradient")
# The kernels give these. Any other comes from differentiating the score rule in plain JAX.
_FUSED_GRADIENTS = ("query_gradient", *_KEY_GRADIENTS, "bias_gradient", "scales_gradient")
_SCRATCH = ("workspace", "query_accumulator")
_ALIGNMENT = 16  # bytes
_KEYS_PER_BLOCK = 128
_KEYS_PER_BLOCK_OF_LARGE_HEADS = 64
_ENOUGH_BLOCKS = 512
# With fewer for each key, Hopper is faster in three launches than in one, at wide heads.
_QUERIES_TO_FUSE_WIDE = 1024
_LARGEST_TANGENT_VALUE = 128
_ARCHITECTURES: dict[str | None, int] = {"sm80": 80, "sm90": 90}

Attributes = dict[str, np.generic | np.ndarray | bool]
Types = dict[str, jax.ShapeDtypeStruct]

# An exported program needs only the import. With no usable build, the first native call says why.
with contextlib.suppress(ImportError):
    loader.register()
jax_private.allow_export(loader.TARGETS)


def run(
    kind: str, platform: str, arrays: Arrays, results: tuple[str, ...], options: Options
) -> Arrays:
    """The "forward", "backward" or "tangent" pass, or a "paged" call."""
    arrays, options = blocks.fold(arrays, options)
    if kind == "paged":
        return pages.run_flat(functools.partial(_paged, platform, results, options), arrays)
    function = {"forward": _forward, "backward": _backward, "tangent": _tangent}[kind]
    order = _batch_order(arrays)
    found = function(platform, _permute_batch(arrays, order), results, options)
    return _permute_batch(found, np.argsort(order).tolist())


def _forward(platform: str, arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    if arrays["query"].dtype == FP8 and not _takes_fp8(platform, arrays, options):
        arrays = arrays | {name: arrays[name].astype(jnp.bfloat16) for name in _TOKENS}  # exactly
    arrays, mods = programs.split(arrays, batch_shape("query", arrays["query"]), options)
    buffers, attributes = _flatten(platform, arrays, options)
    if platform == "cuda" and packed.takes(buffers, results):
        flat = packed.run(functools.partial(_paged, platform, results, options), buffers)
    else:
        buffers = packed.without_starts(buffers)
        types = {name: result_type(name, buffers) for name in results}
        if platform == "cuda":
            types["workspace"] = workspace.forward(buffers, mods)
        flat = _fence(platform, _call(loader.FORWARD_TARGET, buffers, types, attributes, mods))
    return {name: _unflatten(name, flat[name], arrays) for name in results}


def _takes_fp8(platform: str, arrays: Arrays, options: Options) -> bool:
    """Whether to pass FP8 as it is. The portable kernels take it too, but gain nothing by it."""
    has_others = any(name in arrays for name in (*PER_SCORE, "dropout_seeds"))
    if platform != "cuda" or has_others or options.batch_invariant:
        return False
    is_plain = has_plain_scores(arrays, options) and not options.mask_mod
    return options.implementation == "sm80" or (is_plain and not _is_portable(options))


def _paged(platform: str, results: tuple[str, ...], options: Options, buffers: Arrays) -> Arrays:
    buffers, mods = programs.split(buffers, buffers["context_lengths"].shape, options)
    _, value_size = head_sizes(buffers)
    if platform == "cuda" and options.batch_invariant and buffers["query"].dtype.itemsize == 2:
        # Other sizes would leave the tensor cores, on which a dense call stays.
        multiple = _ALIGNMENT // buffers["key_cache"].dtype.itemsize
        buffers = {name: _padded(name, array, multiple) for name, array in buffers.items()}
    types = {name: result_type(name, buffers) for name in results}
    if platform == "cuda":
        types["workspace"] = workspace.paged(buffers, mods)
        buffers = {name: _aligned(name, array) for name, array in buffers.items()}
    buffers.pop("value_columns", None)  # The output's shape says the same.
    flat = _call(loader.PAGED_TARGET, buffers, types, _shared_attributes(options), mods)
    flat = _fence(platform, flat)
    return flat | {"output": flat["output"][..., :value_size]}


def _backward(platform: str, arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    """Gradients that are sums come in the real type."""
    can_fuse = set(_FUSED_GRADIENTS)
    # A GPU sums a captured array's gradient with atomics, and a broadcast bias's too.
    if platform != "cuda" or not options.deterministic:
        can_fuse.update(filter(is_captured, results))
    elif _has_broadcast_bias(arrays):
        can_fuse.remove("bias_gradient")
    gradients: Arrays = {}
    if unfused := tuple(name for name in results if name not in (*can_fuse, "sinks_gradient")):
        gradients |= blockwise.backward(arrays, unfused, options)
    if "sinks_gradient" in results:
        gradients["sinks_gradient"] = blockwise.sinks_gradient(arrays, options)
    if fused := tuple(name for name in results if name not in gradients):
        gradients |= _fused_backward(platform, arrays, fused, options)
    return gradients


def _fused_backward(
    platform: str, arrays: Arrays, results: tuple[str, ...], options: Options
) -> Arrays:
    others, mods = programs.split(arrays, batch_shape("query", arrays["query"]), options, results)
    buffers, attributes = _flatten(platform, packed.without_starts(others), options)
    query, key, value = buffers["query"], buffers["key"], buffers["value"]
    batch, queries, heads, head_size = query.shape
    real = real_type(query.dtype)

    types: Types = {}
    if "query_gradient" in results:
        types["query_gradient"] = result_type("query_gradient", buffers)
    if any(name in results for name in _KEY_GRADIENTS):
        parts = _gradient_heads(buffers) if platform == "cuda" else key.shape[2]
        for name, array in zip(_KEY_GRADIENTS, (key, value), strict=True):
            shape = (batch, key.shape[1], parts, array.shape[3])
            types[name] = jax.ShapeDtypeStruct(shape, query.dtype)
    if "bias_gradient" in results:
        types["bias_gradient"] = jax.ShapeDtypeStruct(buffers["bias"].shape, real)
    if "scales_gradient" in results:
        types["scale_gradient"] = jax.ShapeDtypeStruct((batch, heads, queries), real)
    for name in mods.gradients.values():
        types[name] = jax.ShapeDtypeStruct(mods.captures[primal_of(name)].shape, real)

    if platform == "cuda":
        types["workspace"] = workspace.backward(buffers, mods)
        if _accumulates(buffers, types, options):
            shape = (batch, heads, ceiling(queries, 16) * 16, head_size)
            types["query_accumulator"] = jax.ShapeDtypeStruct(shape, real)
    # The CPU's sums have one order whatever is asked.
    attributes["deterministic"] = platform == "cuda" and options.deterministic

    flat = _fence(platform, _call(loader.BACKWARD_TARGET, buffers, types, attributes, mods))
    if "scale_gradient" in flat:
        flat["scales_gradient"] = jnp.sum(flat["scale_gradient"], (1, 2))
    for name in _KEY_GRADIENTS:
        if name in results and flat[name].shape[2] != key.shape[2]:
            _, keys, parts, size = flat[name].shape
            grouped = flat[name].reshape(batch, keys, key.shape[2], parts // key.shape[2], size)
            flat[name] = jnp.sum(grouped.astype(real), 3)

    def gradient(name: str) -> jax.Array:
        if not is_captured(name):
            return _unflatten(name, flat[name], arrays)
        shape = arrays[primal_of(name)].shape
        is_read = name in mods.gradients
        return flat[mods.gradients[name]].reshape(shape) if is_read else jnp.zeros(shape, real)

    return {name: gradient(name) for name in results}


def takes_tangents(platform: str | None, arrays: Mapping[str, Shaped], options: Options) -> bool:
    """Whether a kernel serves a "tangent" call."""
    return (
        platform == "cuda"
        and arrays["query"].dtype.itemsize == 2
        and options.has_all_keys
        and not (options.batch_invariant or are_large(arrays))
        and all(primal_of(name) in _TOKENS for name in arrays if name.endswith(TANGENT))
    )


def _tangent(platform: str, arrays: Arrays, results: tuple[str, ...], options: Options) -> Arrays:
    """Wide values take a call for each part."""
    arrays = {name + TANGENT: jnp.zeros_like(arrays[name]) for name in _TOKENS} | arrays
    others, mods = programs.split(arrays, batch_shape("query", arrays["query"]), options, ())
    read = {name: x for name, x in others.items() if name not in ("output", "output_remainder")}
    buffers, attributes = _flatten(platform, packed.without_starts(read), options)
    parts = []
    for first in range(0, buffers["value"].shape[-1], _LARGEST_TANGENT_VALUE):
        part = buffers | {
            name: buffers[name][..., first : first + _LARGEST_TANGENT_VALUE]
            for name in ("value", "value_tangent")
        }
        types = {name + TANGENT: result_type(name, part) for name in RESULTS}
        types["workspace"] = workspace.tangent(part, mods)
        parts.append(_fence(platform, _call(loader.TANGENT_TARGET, part, types, attributes, mods)))
    flat = parts[0] | {"output_tangent": jnp.concatenate([x["output_tangent"] for x in parts], -1)}
    return {name: _unflatten(name, flat[name], arrays) for name in results}


def _accumulates(buffers: Arrays, types: Types, options: Options) -> bool:
    """Whether a GPU's kernel that owns keys should add up the query's gradient too."""
    query, value = buffers["query"], buffers["value"]
    if (
        not {"query_gradient", *_KEY_GRADIENTS} <= types.keys()
        or query.dtype.itemsize != 2
        or are_large(buffers)
        or options.deterministic
        or "scale_gradient" in types
        or ("bias_gradient" in types and options.softcap)
    ):
        return False
    is_plain = _has_no_options(buffers, options)
    is_narrow = query.shape[3] <= (192 if is_plain else 128) and value.shape[3] <= 128
    if is_narrow or _is_portable(options):
        return True
    return is_plain and not options.mask_mod and _is_long(query.shape[1], options)


def _is_long(queries: int, options: Options) -> bool:
    """Whether enough queries see a key, on average and as far as the static window tells."""
    if not isinstance(queries, int):
        return True
    sides = (min(side, queries) for side in (options.window_left, options.window_right))
    pairs = queries**2 - sum((queries - side) ** 2 for side in sides) // 2
    return pairs >= _QUERIES_TO_FUSE_WIDE * queries


def _has_no_options(arrays: Arrays, options: Options) -> bool:
    """Whether a GPU's plain kernels serve. They can take a mask function."""
    has_others = any(name in arrays for name in (*PER_SCORE, "dropout_seeds"))
    return has_plain_scores(arrays, options) and not has_others


def _call(
    target: str, buffers: Arrays, types: Types, attributes: Attributes, mods: programs.Programs
) -> Arrays:
    loader.register()
    buffers, attributes = buffers | mods.captures, attributes | mods.attributes
    call = jax.ffi.ffi_call(target, list(types.values()))
    flat = call(
        *buffers.values(), operands=",".join(buffers), results=",".join(types), **attributes
    )
    return dict(zip(types, flat, strict=True))


def _fence(platform: str, flat: Arrays) -> Arrays:
    """Keeps a call from running twice, at no cost in launches.

    In a loop, XLA's GPU compiler fuses a call with the write that stacks its result, and repeats
    the call for the result's other readers. A `scan` over layers would pay for two forward passes.
    """
    if platform != "cuda":
        return flat
    return jax.lax.optimization_barrier({n: x for n, x in flat.items() if n not in _SCRATCH})


def _is_portable(options: Options) -> bool:
    """Whether the portable kernels are likely to run. A wrong guess costs only time or memory."""
    if options.implementation is not None:
        return options.implementation == "sm80"
    architectures = {gpus.architecture_of(device) for device in gpus.local()}
    return bool(architectures) and gpus.HOPPER not in architectures


def _has_broadcast_bias(arrays: Arrays) -> bool:
    *batch, queries, heads, _ = arrays["query"].shape
    full = (*batch, heads, queries, arrays["key"].shape[-3])
    return "bias" in arrays and arrays["bias"].shape != full


def _own_axes(name: str, arrays: Arrays) -> list[int]:
    """The batch axes along which the bias or the mask changes."""
    own = batch_shape(name, arrays[name]) if name in arrays else ()
    return [axis for axis, size in enumerate(own) if size != 1]


def _batch_order(arrays: Arrays) -> list[int]:
    """An order of the batch axes in which the bias's are one run, and so are the mask's.

    Nested `vmap` can leave a gap. Closing it copies the tokens; filling it would repeat scores.
    """
    axes, present = list(range(arrays["query"].ndim - 3)), _own_axes("query", arrays)
    bias, mask = (_own_axes(name, arrays) for name in PER_SCORE)
    if not any(
        own[0] < axis < own[-1] and axis not in own
        for own in (bias, mask)
        if own
        for axis in present
    ):
        return axes
    places = [(True, False), (True, True), (False, True), (False, False)]
    return sorted(axes, key=lambda axis: places.index((axis in bias, axis in mask)))


def _permute_batch(arrays: Arrays, order: list[int]) -> Arrays:
    return {
        name: jax.lax.transpose(array, (*order, *range(len(order), array.ndim)))
        for name, array in arrays.items()
    }


def _stored_batch(name: str, arrays: Arrays) -> tuple[Shape, int]:
    """The batch shape in which an array is passed, and how often each of its entries repeats."""
    full = batch_shape("query", arrays["query"])
    if name not in PER_SCORE:
        return full, 1
    own, present = batch_shape(name, arrays[name]), _own_axes(name, arrays)
    if not present:
        return own, 1
    # Entry b reads entry `b / repeat % extent`.
    end = present[-1] + 1
    if isinstance(repeat := math.prod(full[end:]), int):
        return own, repeat
    return (*own[:end], *full[end:]), 1  # An attribute cannot be symbolic.


def _shared_attributes(options: Options) -> Attributes:
    """Those that every target takes."""
    attributes: Attributes = {
        "scale": np.float64(options.scale),
        "softcap": np.float64(options.softcap),
        "window_left": np.int64(options.window_left),
        "window_right": np.int64(options.window_right),
        "architecture": np.int64(_ARCHITECTURES.get(options.implementation, 0)),
    }
    return attributes | {"batch_invariant": True} if options.batch_invariant else attributes


def _flatten(platform: str, arrays: Arrays, options: Options) -> tuple[Arrays, Attributes]:
    """The buffers, with one batch axis, and the attributes that every pass takes."""
    attributes = _shared_attributes(options) | {
        "query_offset": np.int64(options.query_offset),
        "dropout_rate": np.float64(options.dropout_rate),
        **{f"{name}_batch_repeat": np.int64(1) for name in PER_SCORE},
    }
    itemsize = arrays["query"].dtype.itemsize
    multiple = _ALIGNMENT // itemsize if platform == "cuda" and itemsize <= 2 else 1
    buffers = {}
    for name, array in arrays.items():
        batch, repeat = _stored_batch(name, arrays)
        if name in PER_SCORE:
            attributes[f"{name}_batch_repeat"] = np.int64(repeat)
        rest = array.shape[len(batch) :]
        array = jnp.broadcast_to(array, (*batch, *rest)).reshape(math.prod(batch), *rest)
        array = _padded(name, array, multiple)
        buffers[name] = _aligned(name, array) if platform == "cuda" else array
    return buffers, attributes


def _padded(name: str, array: jax.Array, multiple: int) -> jax.Array:
    """Tokens get zeros, up to a head size that is a multiple."""
    if layout_of(name).has_head_dim and (padding := -array.shape[-1] % multiple):
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, padding)])
    return array


def _aligned(name: str, array: jax.Array) -> jax.Array:
    """XLA hands a slice such as `mask[:, 1:]` over in place, unless a barrier hides its source."""
    if layout_of(name).has_head_dim:
        is_at_risk = array.shape[-1] * array.dtype.itemsize % _ALIGNMENT != 0
    else:
        is_at_risk = name in PER_SCORE
    return jax.lax.optimization_barrier(array) if is_at_risk else array


def _unflatten(name: str, array: jax.Array, arrays: Arrays) -> jax.Array:
    shape = result_type(name, arrays).shape
    if layout_of(name).has_head_dim and array.shape[-1] != shape[-1]:
        array = array[..., : shape[-1]]
    batch, _ = _stored_batch(primal_of(name), arrays)
    return sum_to(array.reshape((*batch, *array.shape[1:])), shape)


def _gradient_heads(buffers: Arrays) -> int:
    """G: the fewest heads of key gradients that give the GPU enough blocks."""
    query, key = buffers["query"], buffers["key"]
    owned = _KEYS_PER_BLOCK_OF_LARGE_HEADS if are_large(buffers) else _KEYS_PER_BLOCK
    batch, keys = (size if isinstance(size, int) else 1 for size in key.shape[:2])
    heads, key_heads = query.shape[2], key.shape[2]
    blocks_per_head = batch * ceiling(keys, owned)
    for parts in range(key_heads, heads, key_heads):
        if heads % parts == 0 and parts * blocks_per_head >= _ENOUGH_BLOCKS:
            return parts
    return heads
