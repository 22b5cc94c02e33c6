"""Checks results against dense attention in NumPy, cheaply enough for any length.

It samples one key head of one batch entry, and some rows. The cotangent is zero on the other
rows, so that the sampled ones decide the key's and the value's gradients in full.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxflash
from benchmarks.core.cases import FP8, TOKENS, Arrays
from benchmarks.core.errors import LIMITS, RESULTS, relative_errors
from benchmarks.dense.cases import DROPOUT_SEED, TABLE_REACH, Case

# On the device or fetched: lists of four under "tokens", "tangents" and "unquantised",
# and arrays otherwise.
Samples = dict[str, Any]


def _sampled(case: Case) -> tuple[slice, slice]:
    """Of the batch or the key heads, and of the query heads."""
    if case.accuracy:
        return slice(None), slice(None)
    if case.dropout_rate:  # whose pattern is cheap to learn for the first alone
        return slice(1), slice(case.group)
    return slice(-1, None), slice(-case.group, None)


def _dequantised(stored: jax.Array, descale: jax.Array) -> jax.Array:
    descale = descale.repeat(stored.shape[2] // descale.shape[1], axis=1)
    return stored.astype("float32") * descale[:, None, :, None]


def sample(
    case: Case,
    inputs: Arrays,
    output: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
) -> Samples:
    """The checked part of four arrays, as `[B,heads,tokens,size]`, and of the options."""
    one, heads = _sampled(case)
    rows = case.checked_rows()

    def checked(
        output: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> list[jax.Array]:
        tokens = [x[one, :, heads][:, rows] for x in (output, query)]
        tokens += [x[one, :, one] for x in (key, value)]
        return [x.transpose(0, 2, 1, 3).astype("float32") for x in tokens]

    if case.dtype == FP8:
        query, key, value = (
            _dequantised(x, inputs[f"{name}_descale"])
            for name, x in zip(TOKENS, (query, key, value), strict=True)
        )
    parts: Samples = {"tokens": checked(output, query, key, value)}
    if "query_unquantised" in inputs:
        parts["unquantised"] = checked(output, *(inputs[f"{x}_unquantised"] for x in TOKENS))
    if case.is_jvp:
        parts["tangents"] = checked(output, *(inputs[f"{x}_tangent"] for x in TOKENS))
    if case.bias:
        parts["bias"] = inputs["bias"][:, heads][:, :, rows].astype("float32")
    if case.table:
        parts["table"] = inputs["table"][heads].astype("float32")
    for name in ("alibi_slopes", "sinks"):
        if name in inputs:
            parts[name] = inputs[name][heads, None, None]
    return parts


def _operands(case: Case, parts: Samples) -> list[np.ndarray]:
    """The cotangent, the query, the key and the value, each with a head for every query head."""
    real = np.float64 if case.dtype == "float32" else np.float32
    do, q, k, v = (np.asarray(x, real) for x in parts["tokens"])
    return [do, q, *(np.repeat(x, case.group, axis=1) for x in (k, v))]


def _logits(
    case: Case, parts: Samples, q: np.ndarray, k: np.ndarray
) -> tuple[np.ndarray, np.ndarray | float]:
    """With their derivative by the product of query and key."""
    rows, columns = case.checked_rows()[:, None], np.arange(case.key_length, dtype=np.int32)
    scale = case.head_size**-0.5
    x, slope = scale * q @ k.mT, scale
    if case.softcap:
        tanh = np.tanh(x / case.softcap)
        x, slope = case.softcap * tanh, scale * (1 - tanh**2)
    if case.bias:
        x += parts["bias"]
    if case.alibi:
        x -= parts["alibi_slopes"] * np.abs(rows - columns).astype(np.float32)
    if case.table:
        x += parts["table"][:, (rows - columns).clip(-TABLE_REACH, TABLE_REACH) + TABLE_REACH]
    np.copyto(x, -np.inf, where=~case.visible(case.checked_rows()))
    return x, slope


def max_logits_error(case: Case, parts: Samples, max_logits: np.ndarray) -> float:
    """Of the sampled part of the whole result, `[B,T,N]`."""
    one, heads = _sampled(case)
    actual = max_logits[one, :, heads][:, case.checked_rows()].mT.astype(np.float32)
    expected = _logits(case, parts, *_operands(case, parts)[1:3])[0].max(axis=-1)
    return relative_errors([actual], [expected])["output"]


def expected_results(case: Case, parts: Samples, is_rounded: bool = False) -> list[np.ndarray]:
    """The samples of `RESULTS`, from those of the cotangent, the query, the key and the value.

    `is_rounded` rounds the matrix products' operands to the case's dtype, as any kernel must.
    """

    def operand(x: np.ndarray) -> np.ndarray:
        return x.astype(case.dtype).astype(x.dtype) if is_rounded else x

    do, q, k, v = _operands(case, parts)
    scale, (x, slope) = case.head_size**-0.5, _logits(case, parts, q, k)
    sinks = parts.get("sinks", np.float32(-np.inf))
    top = np.maximum(x.max(axis=-1, keepdims=True), sinks)
    p = np.exp(x - top)
    p /= p.sum(axis=-1, keepdims=True) + np.exp(sinks - top)
    kept = p * _dropout_keeps(case) / (1 - case.dropout_rate) if case.dropout_rate else p

    output = kept @ v
    if case.is_jvp:
        _, dq, dk, dv = parts["tangents"]
        dx = scale * (dq @ k.mT + q @ dk.mT)
        return [p * (dx - (p * dx).sum(axis=-1, keepdims=True)) @ v + p @ dv]
    if "training" not in case.modes:
        return [output]
    ds = slope * (kept * (do @ v.mT) - p * (output * do).sum(axis=-1, keepdims=True))
    ds = operand(ds)
    dk, dv = (
        x.reshape(len(x), -1, case.group, *x.shape[2:]).sum(axis=2)
        for x in (ds.mT @ q, operand(kept).mT @ do)
    )
    return [output, ds @ k, dk, dv]


def limits(case: Case, parts: Samples, expected: Sequence[np.ndarray]) -> dict[str, float]:
    """On each result's error. Where gradients cancel, rounding explains more than in `LIMITS`."""
    found = dict.fromkeys((*RESULTS, "max_logits"), LIMITS[case.dtype])
    if case.is_ill_conditioned:
        explained = relative_errors(expected_results(case, parts, is_rounded=True), expected)
        found |= {name: max(found[name], 3 * error) for name, error in explained.items()}
    return found


def _dropout_keeps(case: Case) -> np.ndarray:
    """The checked rows' pattern, read off the CPU kernel's value gradient for one-hot rows."""
    rows = case.checked_rows()
    zeros = np.zeros((1, case.length, case.group, len(rows)), np.float32)
    one_hot = zeros.copy()
    one_hot[0, rows, :, np.arange(len(rows))] = 1

    @jax.jit
    def value_gradient(zeros: jax.Array, cotangent: jax.Array) -> jax.Array:
        def attend(value: jax.Array) -> jax.Array:
            return jaxflash.dot_product_attention(
                zeros[..., :1],
                zeros[..., :1],
                value,
                is_causal=case.is_causal,
                dropout_rate=case.dropout_rate,
                dropout_key=jax.random.key(DROPOUT_SEED),
            )

        return jax.vjp(attend, zeros)[1](cotangent)[0]

    gradient = value_gradient(*jax.device_put((zeros, one_hot), jax.devices("cpu")[0]))
    return np.asarray(gradient).transpose(0, 2, 3, 1) != 0
