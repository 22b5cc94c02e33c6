"""Checks an output against attention in NumPy, on a sample of the sequences and their queries."""

import jax
import numpy as np

from benchmarks.core.cases import FP8, Arrays
from benchmarks.paged.cases import PagedCase


def _checked_rows(case: PagedCase) -> dict[int, np.ndarray]:
    """Some queries of the first, the last and the longest sequence."""
    sequences = sorted({0, len(case.contexts) - 1, int(np.argmax(case.contexts))})
    counts = {index: case.queries[index] for index in sequences}
    most = min(32, 512 // case.group)
    return {i: np.linspace(0, n - 1, min(n, most)).astype(np.int32) for i, n in counts.items()}


def sample_queries(case: PagedCase, array: jax.Array) -> jax.Array:
    """The checked rows of a query or an output, in the last key head's group."""
    starts = np.cumsum((0, *case.queries))
    rows = np.concatenate([starts[i] + rows for i, rows in _checked_rows(case).items()])
    return array.reshape(-1, *array.shape[-2:])[rows, -case.group :].astype("float32")


def _sample_cache(case: PagedCase, cache: jax.Array, descale: jax.Array | None = None) -> jax.Array:
    """The checked sequences' tokens, one after another, in the last key head."""
    slots = np.concatenate([case.slots(index) for index in _checked_rows(case)])
    tokens = cache.reshape(-1, *cache.shape[-2:])[slots, -1].astype("float32")
    return tokens if descale is None else tokens * descale[-1]


def sample_inputs(case: PagedCase, arrays: Arrays) -> dict[str, list[jax.Array]]:
    """The query's and the caches' samples, for each form of the cache."""
    query, names = sample_queries(case, arrays["query"]), case.cache_names
    samples = {"bfloat16": [query, *(_sample_cache(case, arrays[x]) for x in names)]}
    if "key_fp8" in arrays:
        stored = [_sample_cache(case, arrays[f"{x}_fp8"], arrays[f"{x}_descale"]) for x in names]
        samples[FP8] = [query, *stored]
    return samples


def _visible(case: PagedCase, sequence: int, rows: np.ndarray) -> np.ndarray:
    """Each query sees the tokens before the first query, its own ancestors and itself."""
    context, parents = case.contexts[sequence], case.parents()
    start = context - case.queries[sequence]
    visible = np.tile(np.arange(context) < start, (len(rows), 1))
    for seen, node in zip(visible, rows, strict=True):
        while node >= 0:
            seen[start + node], node = True, parents[node]
    return visible


def expected_output(
    case: PagedCase, query: np.ndarray, key: np.ndarray, value: np.ndarray | None = None
) -> np.ndarray:
    """The output's sample, from those of the inputs."""
    value = key[:, : case.value_size] if value is None else value
    outputs = []
    for index, rows in _checked_rows(case).items():
        context = case.contexts[index]
        q, query = np.split(query, [len(rows)])
        (k, key), (v, value) = (np.split(x, [context]) for x in (key, value))
        visible = _visible(case, index, rows)[:, None]
        x = np.where(visible, np.tensordot(q, k.T, 1) * case.head_size**-0.5, -np.inf)
        p = np.exp(x - x.max(axis=-1, keepdims=True))
        outputs.append(np.tensordot(p, v, 1) / p.sum(axis=-1, keepdims=True))
    return np.concatenate(outputs)
