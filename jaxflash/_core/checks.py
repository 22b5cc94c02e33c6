"""Checks of single arguments. An error names the argument, what came and what is allowed."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._core.keywords import Implementation
from jaxflash._core.operands import FP8, LARGEST_AXIS, OPEN_WINDOW, AnyArray, Shape

_TOKEN_DTYPES = tuple(np.dtype(kind) for kind in (jnp.bfloat16, np.float16, np.float32, np.float64))
_IMPLEMENTATIONS = (None, "sm90", "sm80", "cpu", "xla")
_INT32 = np.iinfo(np.int32)
_LARGEST_SOFTCAP = 1e20  # Far beyond it, scores divided by the cap underflow in float32.


def on_host(value: object) -> np.ndarray | None:
    """The numbers of an argument that JAX has not seen, and so has not narrowed to 32 bits."""
    if hasattr(value, "__jax_array__") or any(
        isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)
    ):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None  # `as_array` names the cause.
    return array if array.dtype.kind in "biuf" else None


def fits(integers: np.ndarray, dtype: np.dtype | type[np.integer]) -> bool:
    limits = np.iinfo(dtype)
    return limits.min <= int(integers.min(initial=0)) <= int(integers.max(initial=0)) <= limits.max


def _would_wrap(host: np.ndarray) -> bool:
    held = jax.dtypes.canonicalize_dtype(host.dtype)
    return host.dtype.kind in "iu" and held != host.dtype and not fits(host, held)


def as_array(name: str, value: object) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    message = f"{name} must be an array, got {type(value).__name__}"
    if value is None:
        raise TypeError(message)
    if (host := on_host(value)) is not None and _would_wrap(host):
        raise ValueError(
            f"{name} has {host.dtype} values that do not fit 32 bits, to which JAX cuts them "
            "unless jax_enable_x64 is set."
        )
    try:
        # A lone number is an option, not data that the transfer guard should catch.
        return jax.device_put(value) if host is not None and host.ndim == 0 else jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{message}: {error}") from error


def float_array(name: str, value: object, hint: str = "") -> jax.Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must have a float dtype, got {array.dtype}{hint}")
    return array


def real_array(name: str, value: object, hint: str = "") -> jax.Array:
    if (host := on_host(value)) is not None and _would_wrap(host):
        value = host.astype(np.float32)
    array = as_array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must have a float or integer dtype, got {array.dtype}{hint}")
    return array


def integer_array(name: str, value: object) -> jax.Array:
    host = on_host(value)
    array = as_array(name, value) if host is None else host
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}")
    return array if isinstance(array, jax.Array) else as_array(name, to_int32(array))


def refuse_wide_offsets(offsets: object) -> None:
    """Unlike a length, an offset that saturates can change the results."""
    host = on_host(offsets)
    if host is not None and not fits(host, np.int32):
        raise ValueError(
            f"an array as query_offset must fit int32, got {host}. A Python int may reach 2**34."
        )


def bias(value: object) -> jax.Array:
    host = on_host(value)
    if host is not None and host.dtype == np.float64 and not jax.config.jax_enable_x64:
        # A finite bias hides no key, however low.
        largest = np.finfo(np.float32).max
        value = np.where(np.isinf(host), host, host.clip(-largest, largest))
    return real_array("bias", value, ". Pass which keys are visible as mask=...")


def mask(value: object, takes_floats: bool = False) -> jax.Array:
    host = on_host(value)
    array = as_array("mask", value) if host is None else host
    if not takes_floats and array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"mask must have a boolean or integer dtype, got {array.dtype}. Pass an additive mask, "
            "which is 0 where a key is visible, as bias=mask, and one of ones and zeros as "
            "mask != 0."
        )
    if isinstance(array, jax.Array) and not takes_floats:
        return array  # The jitted call casts it, with no launch of its own.
    return as_array("mask", array.astype(bool))


def to_int32(array: AnyArray) -> AnyArray:
    """Values beyond int32 saturate, where a cast would wrap around."""
    limits = jnp.iinfo(array.dtype)
    if limits.max > _INT32.max:
        low, high = np.array([max(limits.min, _INT32.min), _INT32.max], array.dtype)
        array = array.clip(low, high)
    return array.astype(np.int32)


def in_rank(rank: int, shape: Shape) -> Shape:
    """A shape with ones in front, as broadcasting reads it."""
    return (1,) * (rank - len(shape)) + shape


def broadcasts(shape: Shape, goal: Shape) -> bool:
    return len(shape) <= len(goal) and all(
        size in (1, full) for size, full in zip(in_rank(len(goal), shape), goal, strict=True)
    )


def check_shape(name: str, array: jax.Array, allowed: Mapping[str, Shape], hint: str = "") -> None:
    """`allowed` maps axis letters, such as "[B,T]", to the sizes that they have in this call."""
    if array.shape not in allowed.values():
        choices = " or ".join(f"{letters} = {shape}" for letters, shape in allowed.items())
        raise ValueError(f"{name} must have shape {choices}, got {array.shape}{hint}")


def check_token_dtype(name: str, dtype: np.dtype, takes_fp8: bool = True) -> None:
    allowed = (*_TOKEN_DTYPES, FP8) if takes_fp8 else _TOKEN_DTYPES
    if dtype not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(map(str, allowed))}, got {dtype}")


def check_length_axis(name: str, array: jax.Array) -> None:
    if array.ndim < 3:
        raise ValueError(
            f"{name} must have shape [..., length, heads, head size], got {array.shape}. "
            "One head needs an axis too."
        )


def check_tokens(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    """Checks that `[B,T,N,H]`, `[B,S,K,H]` and `[B,S,K,Hv]` agree. Leading axes may be absent."""
    check_token_dtype("query's dtype", query.dtype)
    for name, array in (("key", key), ("value", value)):
        if array.dtype != query.dtype:
            raise TypeError(
                f"{name} must have the query's dtype {query.dtype}, got {array.dtype}. "
                "Cast query, key and value to one dtype."
            )
    batch, queries, heads, head_size = in_rank(4, query.shape)
    key_batch, keys, key_heads, key_size = in_rank(4, key.shape)
    value_batch, values, value_heads, value_size = in_rank(4, value.shape)

    def refuse(problem: str, hint: str = "") -> NoReturn:
        shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
        raise ValueError(f"{problem}, got {shapes}{hint}")

    if not batch == key_batch == value_batch:
        refuse("query, key and value must have the same batch size")
    if (keys, key_heads) != (values, value_heads):
        refuse("key and value must have the same length and heads")
    if head_size != key_size:
        refuse("query and key must have the same head size")
    if 0 in (heads, key_heads, head_size, value_size):
        refuse("heads and head sizes must be at least 1")
    if heads % key_heads != 0:
        refuse(
            f"query's heads ({heads}) must be a multiple of key's heads ({key_heads})",
            ". The layout is [batch, length, heads, head size]: "
            + (
                "swap axes 1 and 2 of arrays that have the heads first."
                if query.ndim > 2
                else "one head needs an axis too."
            ),
        )
    sizes = (batch, queries, keys, heads, head_size, value_size)
    if any(isinstance(size, int) and size > LARGEST_AXIS for size in sizes):
        refuse(f"no axis may be longer than {LARGEST_AXIS}")


def cache(name: str, value: object) -> jax.Array:
    array = as_array(name, value)
    check_token_dtype(f"{name}'s dtype", array.dtype)
    if array.ndim != 4 or 0 in array.shape[1:]:
        raise ValueError(
            f"{name} must have shape [pages, page size, heads, head size], with at least 1 on the "
            f"last three axes, got {array.shape}"
        )
    if isinstance(slots := array.shape[0] * array.shape[1], int) and slots > _INT32.max:
        raise ValueError(f"{name} may have at most {_INT32.max} slots, got shape {array.shape}")
    return array


def caches(key_cache: object, value_cache: object) -> tuple[jax.Array, jax.Array | None]:
    """A latent cache has no array of values."""
    if value_cache is None:
        return cache("key_cache", key_cache), None
    keys, values = cache("key_cache", key_cache), cache("value_cache", value_cache)
    if keys.dtype != values.dtype:
        raise TypeError(f"value_cache must have key_cache's dtype {keys.dtype}, got {values.dtype}")
    if keys.shape[:3] != values.shape[:3]:
        raise ValueError(
            "key_cache and value_cache must have the same pages, page size and heads, "
            f"got {keys.shape} and {values.shape}"
        )
    return keys, values


def is_on_host(array: jax.Array) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def check_on_device(key_cache: jax.Array, value_cache: jax.Array | None) -> None:
    for name, array in (("key_cache", key_cache), ("value_cache", value_cache)):
        if array is not None and is_on_host(array):
            raise ValueError(
                f"{name} must be in device memory, got an array in host memory. "
                "Bring its pages into a cache on the device with swap_blocks."
            )


def cache_descales(value: object, keys: jax.Array, is_latent: bool) -> list[jax.Array]:
    """The keys' factor and the values'. A latent cache stores them together, and so has one."""
    sizes = {"K": keys.shape[2]}
    if not is_latent:
        return descales(value, "kv", keys.dtype, sizes)
    _check_quantized(keys.dtype)
    if isinstance(value, tuple | list):
        raise TypeError(
            "a latent cache has one factor for its keys and its values, so descale must be a "
            f"scalar or an array [K], got a {type(value).__name__}. Pass descale=factor."
        )
    return [_descale("descale", value, "k", sizes)] * 2


def descales(value: object, sides: str, dtype: np.dtype, full: dict[str, int]) -> list[jax.Array]:
    """A factor for each letter of `sides`, which broadcasts to the named sizes of `full`."""
    form = f"({', '.join(sides)})"
    _check_quantized(dtype)
    if not isinstance(value, tuple | list):
        raise TypeError(f"descale must be a tuple {form}, got {type(value).__name__}")
    if len(value) != len(sides):
        raise ValueError(f"descale must be a tuple {form}, got {len(value)} items")
    return [_descale(f"descale[{i}]", factor, sides[i], full) for i, factor in enumerate(value)]


def _check_quantized(dtype: np.dtype) -> None:
    if dtype != FP8:
        raise TypeError(
            f"descale is for {FP8} arrays, got {dtype}. Leave it out, or see quantize_fp8."
        )


def _descale(name: str, value: object, side: str, full: dict[str, int]) -> jax.Array:
    factor, goal = real_array(name, value), tuple(full.values())
    if not broadcasts(factor.shape, goal):
        hint = ". K counts the key's heads"
        if side == "q":
            hint += ": quantize a grouped query with quantize_fp8(query, heads=K)"
        raise ValueError(
            f"{name} must broadcast to [{','.join(full)}] = {goal}, got {factor.shape}{hint}"
        )
    return factor


def _static(name: str, value: object, kind: str) -> object:
    """A Python scalar for an argument that selects a kernel, and so cannot be traced."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be a Python {kind}, got a traced value. "
            "Under jax.jit, list it in static_argnames or close over it."
        )
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.ndim == 0:
        return jax.device_get(value).item()
    return value


def flag(name: str, value: object) -> bool:
    value = False if value is None else _static(name, value, "bool")
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def number(name: str, value: object) -> float:
    value = _static(name, value, "float")
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def value_size(value: object, head_size: int) -> int:
    """Of a latent cache."""
    if value is None:
        raise TypeError(
            "value_cache is None, so key_cache is a latent cache, whose first value_size elements "
            "of each head are the values. Pass value_size, such as 512 of DeepSeek's 576."
        )
    size = _static("value_size", value, "int")
    if isinstance(size, bool) or not isinstance(size, int):
        raise TypeError(f"value_size must be an integer, got {size!r}")
    if not 1 <= size <= head_size:
        raise ValueError(
            f"value_size must lie between 1 and key_cache's head size {head_size}, got {size}"
        )
    return size


def batch_invariant(value: object, implementation: Implementation, rate: float = 0.0) -> bool:
    if not flag("batch_invariant", value):
        return False
    if rate:
        raise ValueError(
            f"batch_invariant=True cannot go with dropout_rate={rate}, whose pattern depends on a "
            "token's place in the batch. Leave one of them out."
        )
    if implementation == "xla":
        raise ValueError(
            'batch_invariant=True cannot go with implementation="xla", since XLA orders its sums '
            "by the arrays' shapes. Pass implementation=None, on a CPU or an NVIDIA GPU."
        )
    return True


def implementation(value: Implementation) -> Implementation:
    if not isinstance(value, str | None) or value not in _IMPLEMENTATIONS:
        hint = ". None picks jaxflash's own GPU kernels" if str(value) == "cudnn" else ""
        raise ValueError(f"implementation must be one of {_IMPLEMENTATIONS}, got {value!r}{hint}")
    return value


def window(value: Any, sequences: int | None = None) -> tuple[int, int, jax.Array | None]:
    """The left and right sides that are known while tracing, and int32 `[2]` if one is not.

    Given a number of `sequences`, each may have its own sides, which makes that `[sequences, 2]`.
    """
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        value = jax.device_get(value).tolist()
    is_pair = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
    if is_pair and len(value) != 2:
        hint = "" if sequences is None else ". For a side [B], pass a pair such as (left, None)"
        raise ValueError(
            f"local_window_size must be an int or a pair (left, right), got {value!r}{hint}"
        )

    known, traced = [OPEN_WINDOW] * 2, {}
    for index, side in enumerate(value if is_pair else (value, value)):
        if sequences is not None and _has_several(side):
            traced[index] = _side_of_each(side, sequences)
        elif isinstance(side, jax.core.Tracer):
            traced[index] = _traced_side(side)
        elif side is not None:
            known[index] = _known_side(side, value)
    return known[0], known[1], _stack_sides(traced.get(0), traced.get(1)) if traced else None


@jax.jit
def _stack_sides(*given: jax.Array | None) -> jax.Array:
    """None is an open side."""
    sides = [jnp.int32(_INT32.max) if side is None else _as_side(side) for side in given]
    zeros = jnp.zeros_like(sides[0] + sides[1])  # with the shape and the sharding of both
    return jnp.stack([side + zeros for side in sides], -1)


def _has_several(side: object) -> bool:
    return isinstance(side, list) or getattr(side, "size", 1) != 1


def _side_of_each(side: object, sequences: int) -> jax.Array:
    if (host := on_host(side)) is not None and not (host >= 0).all():
        _refuse_negative_side(host)
    array = real_array("local_window_size", side)
    check_shape("a side of local_window_size", array, {"[]": (), "[B]": (sequences,)})
    return array


def _refuse_negative_side(window: object) -> NoReturn:
    raise ValueError(
        f"local_window_size must not be negative or NaN, got {window!r}. "
        "For an open side, FlashAttention's -1 is None here."
    )


def _known_side(side: object, window: object) -> int:
    if isinstance(side, np.ndarray | np.generic | jax.Array) and side.size == 1:
        side = jax.device_get(side).item()
    if isinstance(side, bool) or not isinstance(side, int | float):
        raise TypeError(f"each side of local_window_size must be a number or None, got {window!r}")
    if not side >= 0:
        _refuse_negative_side(window)
    return int(min(side, OPEN_WINDOW))


def _traced_side(side: object) -> jax.Array:
    side = real_array("local_window_size", side)
    if side.size != 1:
        raise TypeError(
            f"each side of local_window_size must be a number or None, got shape {side.shape}. "
            "For a window that differs between batch entries, use jax.vmap."
        )
    return side.reshape(())


def _as_side(side: jax.Array) -> jax.Array:
    if jnp.issubdtype(side.dtype, jnp.floating):
        # XLA saturates this cast. NaN is as wrong as a negative side.
        side = jnp.where(side >= 0, side, -1).astype(np.int32)
    return to_int32(side)


def softcap(value: object) -> float:
    if value is None:
        return 0.0
    if (cap := number("softcap", value)) <= 0:
        raise ValueError(
            f"softcap must be positive, got {cap}. For no cap, FlashAttention's 0.0 is None here."
        )
    if not 1 / _LARGEST_SOFTCAP <= cap <= _LARGEST_SOFTCAP:
        raise ValueError(
            f"softcap must lie between {1 / _LARGEST_SOFTCAP:g} and {_LARGEST_SOFTCAP:g}, "
            f"got {cap}. For no cap, pass None."
        )
    return cap


def dropout_rate(value: object) -> float:
    if not 0 <= (rate := number("dropout_rate", value)) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and less than 1, got {rate}")
    return rate


def dropout_key(value: object, rate: float) -> jax.Array:
    """One typed key, from a typed or a legacy one."""
    if value is None:
        raise ValueError(
            f"dropout_rate={rate} needs a dropout_key, such as jax.random.key(0), got None"
        )
    key = as_array("dropout_key", value)
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        try:
            key = jax.random.wrap_key_data(key)
        except TypeError as error:
            raise TypeError(
                f"dropout_key must be a JAX random key, got {key.dtype} of shape {key.shape}. "
                "Make one from a seed with jax.random.key(seed)."
            ) from error
    if key.shape != ():
        raise ValueError(f"dropout_key must be a single key, got keys of shape {key.shape}")
    return key
