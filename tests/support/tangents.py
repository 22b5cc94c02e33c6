"""Runs `jvp`, and holds it to NumPy's on the reference's probabilities."""

import functools

import jax
import ml_dtypes
import numpy as np

import jaxflash
from tests.support.cases import F32, F64, assert_all_close, expect, normal
from tests.support.comparison import Expected, relative_errors

Tokens = tuple[np.ndarray, ...]


def directions(arrays: Tokens) -> Tokens:
    return tuple(normal(30 + index, x.shape, x.dtype) for index, x in enumerate(arrays))


def run(backend: str, arrays: Tokens, tangents: Tokens, **options) -> dict[str, np.ndarray]:
    """The tangents of the "output" and the "lse"."""
    if arrays[0].shape[1] < arrays[1].shape[1]:
        options.setdefault("query_offset", 0)
    attend = functools.partial(
        jaxflash.dot_product_attention, implementation=backend, return_residual=True, **options
    )
    found = jax.jit(lambda *pair: jax.jvp(attend, *pair)[1])(arrays, tangents)
    return dict(zip(("output", "lse"), jax.device_get(found), strict=True))


def expected(arrays: Tokens, tangents: Tokens, **options) -> dict[str, Expected]:
    """Unfused attention keeps the softmax in float32, and rounds each product's factors."""
    query, key, _ = arrays
    dtype, (batch, keys, key_heads, size) = query.dtype, key.shape
    identity = np.broadcast_to(np.eye(keys, dtype=dtype)[:, None], (batch, keys, key_heads, keys))

    def by_head(array: np.ndarray) -> np.ndarray:
        return np.repeat(array.astype(F64).swapaxes(1, 2), query.shape[2] // array.shape[2], 1)

    def weights(**changes) -> np.ndarray:
        return by_head(expect(query, key, identity, **options | changes)["output"].exact)

    def rounded(array: np.ndarray) -> np.ndarray:
        return array.astype(dtype).astype(F64)

    q, k, v, dq, dk, dv = map(by_head, (*arrays, *tangents))
    kept = weights()
    p = weights(dropout_rate=0.0) if options.get("dropout_rate") else kept
    scale = np.asarray(options.get("scale", size**-0.5), F64)
    ds = scale * (dq @ k.mT + q @ dk.mT)
    if cap := options.get("softcap"):
        ds *= 1 - np.tanh(scale * (q @ k.mT) / cap) ** 2
    lse = np.sum(p * ds, -1, keepdims=True)
    centered = kept * (ds - lse)
    output = centered @ v + kept @ dv
    unfused = rounded(rounded(rounded(centered) @ v) + rounded(rounded(kept) @ dv))

    narrow, wide = (0.54 * float(ml_dtypes.finfo(t).eps) ** 2 / 12 for t in (dtype, F32))
    of_ds = wide * size * scale**2 * (dq**2 @ k.mT**2 + q**2 @ dk.mT**2)
    of_output = (narrow * centered**2 + kept**2 * of_ds) @ v**2 + narrow * kept**2 @ dv**2
    of_lse = np.sum(p**2 * (narrow * ds**2 + of_ds), -1)
    results = (
        Expected("output", dtype, output, unfused - output, np.sqrt(of_output)),
        Expected("lse", F32, lse[..., 0], np.zeros_like(of_lse), np.sqrt(of_lse)),
    )
    return {result.name: result.map(lambda x: x.swapaxes(1, 2)) for result in results}


def check(backend: str, arrays: Tokens, tangents: Tokens | None = None, **options) -> None:
    tangents = tangents or directions(arrays)
    actual, wanted = (
        run(backend, arrays, tangents, **options),
        expected(arrays, tangents, **options),
    )
    assert_all_close(actual, wanted)
    if wanted["output"].exact.any():
        ours, unfused = relative_errors(actual["output"], wanted["output"])
        assert ours <= 2 * unfused, f"{ours:.2e}, unfused {unfused:.2e}"
