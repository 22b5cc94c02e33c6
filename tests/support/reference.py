"""Dense attention and its gradients in NumPy. It shares no code with jaxflash.

    expected = reference.attention(query, key, value, cotangent=cotangent, is_causal=True)
    assert_close(output, expected["output"])
    assert_close(query_gradient, expected["query"])

Each result is computed in float64, and again as plain attention would in the inputs' own dtype.
`comparison.py` says how the two decide what error is allowed.
"""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.support.comparison import Expected


def attention(
    query,
    key,
    value,
    bias=None,
    mask=None,
    *,
    cotangent=None,
    lse_cotangent=None,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout_rate=0.0,
    dropout_keeps=None,
    query_offset=0,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    segment_ids=None,
    descale=None,
    weight_dtype=None,
    wide_softmax=False,
    **rules,
):
    """Returns `Expected` "output", "lse" and "max_logits", and given a cotangent each gradient.

    The arguments are those of `dot_product_attention`, with a batch axis, except that dropout's
    pattern comes as booleans `[B,N,T,S]` and that `query_offset` may also be `[B,T]`. With a
    `weight_dtype`, plain attention rounds probabilities to that, scaled so that the top is 256.

    With `wide_softmax`, plain attention keeps the logits and the softmax in float32, as `jax.nn`
    does. That is the stricter measure where logits are large or gradients cancel.
    """
    query, key, value = np.asarray(query), np.asarray(key), np.asarray(value)
    dtype = np.dtype(ml_dtypes.bfloat16 if query.dtype == ml_dtypes.float8_e4m3fn else query.dtype)
    if descale is not None:
        sizes = (len(key), key.shape[2])
        query, key, value = map(_descaled, (query, key, value), descale, [sizes] * 3)
    batch, queries, heads, head_size = query.shape
    keys = key.shape[1]
    real = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
    live_queries = _live(query_seq_lengths, ids[0], batch, queries)
    live_keys = _live(key_value_seq_lengths, ids[1], batch, keys)
    offset = np.asarray(query_offset, np.int64)
    position = np.arange(queries) + offset.reshape(offset.shape + (1,) * (2 - offset.ndim))
    ahead = np.arange(keys) - position[:, None, :, None]
    visible = _allowed(ahead, mask, *ids, **rules) & live_queries & live_keys.mT

    def by_head(array, live):
        array = np.asarray(array, np.float64).transpose(0, 2, 1, 3)
        return np.where(live, np.repeat(array, heads // max(array.shape[1], 1), axis=1), 0)

    def per_head(array, absent):
        array = np.asarray(absent if array is None else array, np.float64)
        return np.broadcast_to(array, (batch, heads))[:, :, None, None]

    dtypes = dict.fromkeys(("output", "query", "key", "value"), dtype)
    dtypes.update(lse=real, max_logits=real, scale=np.dtype(getattr(scale, "dtype", real)))
    shapes = {"scale": np.shape(scale)}
    for name, array in dict(bias=bias, sinks=sinks, alibi_slopes=alibi_slopes).items():
        if array is not None:
            dtypes[name], shapes[name] = np.asarray(array).dtype, np.shape(array)
    if lse_cotangent is None:
        lse_cotangent = np.zeros((batch, queries, heads))

    with np.errstate(all="ignore"):
        problem = SimpleNamespace(
            q=by_head(query, live_queries),
            k=by_head(key, live_keys),
            v=by_head(value, live_keys),
            do=None if cotangent is None else by_head(cotangent, live_queries),
            dlse=by_head(np.asarray(lse_cotangent)[..., None], live_queries),
            scale=np.asarray(head_size**-0.5 if scale is None else scale, np.float64),
            bias=np.asarray(0 if bias is None else bias, np.float64),
            slopes=per_head(alibi_slopes, 0),
            sinks=per_head(sinks, -np.inf),
            distance=np.abs(ahead).astype(np.float64),
            dropout=np.asarray(dropout_keeps if dropout_rate else 1) / np.float64(1 - dropout_rate),
            visible=visible,
            softcap=softcap,
            wide_softmax=wide_softmax,
            logit_type=real.type,
            weight_type=weight_dtype and np.dtype(weight_dtype).type,
            key_heads=key.shape[2],
            shapes=shapes,
        )
        exact, steps = _evaluate(problem, np.float64, np.float64)
        variances = _rounding_variances(problem, steps, weight_dtype or dtype, real)
        if dtype == np.float64:
            # With nothing wider to measure it by, float64's error is taken as float32's, scaled by
            # the ratio of their precisions, and doubled because the reference has it too.
            plain, _ = _evaluate(problem, np.float32, np.float32)
            errors = {name: (plain[name] - exact[name]) * 2.0**-28 for name in exact}
        else:
            plain, _ = _evaluate(problem, dtype, real)
            errors = {name: _round(plain[name], dtypes[name]) - exact[name] for name in exact}
        return {
            name: Expected(name, dtypes[name], exact[name], errors[name], np.sqrt(variances[name]))
            for name in exact
        }


def _descaled(stored, descale, sizes):
    by_head = np.broadcast_to(np.asarray(descale, np.float64), sizes)
    by_head = np.repeat(by_head, stored.shape[2] // sizes[1], axis=1)
    return stored.astype(np.float64) * by_head[:, None, :, None]


def _live(lengths, ids, batch, count):
    """Which tokens are not padding, as `[B,1,count,1]`."""
    lengths = np.full(batch, count) if lengths is None else np.asarray(lengths)
    live = np.arange(count) < lengths.reshape(batch, 1)
    return (live if ids is None else live & (np.asarray(ids) >= 0))[:, None, :, None]


def _allowed(ahead, mask, query_ids, key_ids, is_causal=False, local_window_size=None):
    """Which pairs the options allow, given how far each key lies ahead of each query."""
    window = local_window_size
    left, right = window if isinstance(window, tuple | list) else (window, window)
    allowed = ahead <= 0 if is_causal else np.ones(ahead.shape, bool)
    if left is not None:
        allowed = allowed & (ahead >= -left)
    if right is not None:
        allowed = allowed & (ahead <= right)
    if query_ids is not None:
        of_query, of_key = np.asarray(query_ids), np.asarray(key_ids)
        allowed = allowed & (of_query[:, None, :, None] == of_key[:, None, None])
    if mask is not None:
        allowed = allowed & (np.asarray(mask) != 0)
    return allowed


def _round(array, dtype):
    return array.astype(dtype, copy=False).astype(array.dtype, copy=False)


def _sum_to(array, shape):
    """Undoes a broadcast from `shape`."""
    padded = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
    return array.sum(axis=axes, keepdims=True).reshape(shape)


def _gather(problem, terms):
    """Sums results that lie by query head, `[B,N,rows,columns]`, into their arguments' shapes."""
    results = {}
    for name, array in terms.items():
        batch, heads, *rest = array.shape
        if name in ("key", "value"):
            group = heads // max(problem.key_heads, 1)
            array = array.reshape(batch, problem.key_heads, group, *rest).sum(axis=2)
        if name in ("output", "query", "key", "value"):
            results[name] = array.transpose(0, 2, 1, 3)
        elif name in ("lse", "max_logits"):
            results[name] = array[..., 0].transpose(0, 2, 1)
        elif name in problem.shapes:
            summed = array if name in ("bias", "scale") else array.sum(axis=(2, 3))
            results[name] = _sum_to(summed, problem.shapes[name])
    return results


def _as_tensor_cores(left, right):
    """A product of 16-bit factors on a GPU, whose float32 sum is truncated after each 16 terms."""
    total = 0
    for first in range(0, left.shape[-1], 16):
        terms = slice(first, first + 16)
        total = total + left[..., terms].astype(np.float64) @ right[..., terms, :]
        total = (total.view(np.int64) & -(2**29)).view(np.float64)
    return total.astype(np.float32)


def _evaluate(problem, dtype, real):
    """Computes in `real`, and rounds each `T x S` array that plain attention stores to `dtype`."""
    a = SimpleNamespace(**vars(problem))
    for name, array in vars(problem).items():
        if getattr(array, "dtype", None) == np.float64:
            setattr(a, name, array.astype(real, copy=False))

    softmax_type = tanh_type = dtype
    multiply = np.matmul
    if a.wide_softmax and np.dtype(dtype).itemsize == 2:
        softmax_type, tanh_type = real, np.float16  # A GPU's own tanh is no finer.
        multiply = _as_tensor_cores

    a.dots = multiply(a.q, a.k.mT)
    a.scores, a.cap_slope = _round(a.scale * a.dots, softmax_type), 1
    if a.softcap:
        tanh = _round(np.tanh(a.scores / a.softcap), tanh_type)
        a.scores, a.cap_slope = a.softcap * tanh, 1 - tanh**2
    a.logits = np.where(a.visible, a.scores + a.bias - a.slopes * a.distance, -np.inf)
    # A logit with no fraction left, such as a score plus -1e9, is whatever its type makes of it.
    # So the score is lost, as in `jax.nn`, and the softmax of such logits has no error to excuse.
    a.is_vast = np.abs(a.logits) > 2 / np.finfo(a.logit_type).eps
    a.logits = np.where(a.is_vast, _round(a.logits, a.logit_type), a.logits)
    max_logits = a.logits.max(axis=-1, keepdims=True, initial=-np.inf)
    top = np.maximum(max_logits, a.sinks)
    top = np.where(top == -np.inf, 0, top)
    weights, sink_weight = np.exp(a.logits - top), np.exp(a.sinks - top)
    sink_weight = np.where(a.sinks == np.inf, 1, sink_weight)
    total = weights.sum(axis=-1, keepdims=True) + sink_weight
    a.lse = top + np.log(total)
    total = np.where(total == 0, 1, total)
    if a.weight_type and dtype != np.float64:
        weights = _round(256 * weights, a.weight_type) / 256
    a.p, a.sink_p = _round(weights / total, softmax_type), sink_weight / total
    a.kept = _round(a.p * a.dropout, dtype)
    a.output = a.kept @ a.v
    a.terms = {"output": a.output, "lse": a.lse, "max_logits": max_logits}

    if a.do is not None:
        dp = _round(a.do @ a.v.mT * a.dropout, dtype)
        a.delta = (a.p * dp).sum(axis=-1, keepdims=True) - a.dlse
        a.dx = _round(a.p * (dp - a.delta), dtype)
        ds = _round(a.dx * a.cap_slope, dtype)
        a.terms.update(
            query=a.scale * (ds @ a.k),
            key=a.scale * (ds.mT @ a.q),
            value=a.kept.mT @ a.do,
            bias=a.dx,
            scale=ds * a.dots,
            sinks=-a.sink_p * a.delta,
            alibi_slopes=-a.dx * a.distance,
        )
    return _gather(problem, a.terms), a


def _rounding_variances(problem, a, dtype, real):
    """The variance that each result gets from the roundings that no fused kernel can avoid.

    They are those of the matrix products' operands to `dtype`, of every logit and running sum to
    `real`, and of the saved output, from which the backward pass takes `delta`. That has eight more
    bits than a 16-bit `dtype`.
    """
    # A rounding is uniform within half a unit in the last place, whose square averages 0.54 eps^2.
    narrow, wide = (0.54 * float(ml_dtypes.finfo(t).eps) ** 2 / 12 for t in (dtype, real))
    queries, keys = a.p.shape[-2:]
    q2, k2, v2 = a.q**2, a.k**2, a.v**2
    lse2 = np.where(np.isfinite(a.lse), a.lse, 0) ** 2

    # Relative to each probability. A logit is rounded as it is built, and again around `exp`.
    logit = a.q.shape[-1] * (a.scale * a.cap_slope) ** 2 * (q2 @ k2.mT)
    logit = logit + 4 * (1 + a.scores**2 + a.logits**2 + lse2)
    is_top = np.isfinite(a.logits) & (a.logits == a.terms["max_logits"])
    of_top = np.where(is_top, wide * logit, 0).max(axis=-1, keepdims=True, initial=0)
    logit = np.where(a.is_vast, 4 * (1 + np.log(a.p) ** 2), logit)
    logit = np.where(a.p > 0, wide * logit, 0)
    lse = (a.p**2 * logit).sum(axis=-1, keepdims=True) + wide * keys
    relative = narrow + logit + lse
    kept = a.kept**2 * relative
    output = kept @ v2 + lse * a.output**2
    terms = {"output": output, "lse": lse + 4 * wide * lse2, "max_logits": of_top}

    if a.do is not None:
        do2, value_size = a.do**2, a.v.shape[-1]
        saved = (max(narrow / 256**2, wide) + wide * value_size) * a.output**2
        if dtype == np.float16:  # whose subnormal numbers get no further bits
            tiny = float(np.finfo(dtype).tiny)
            saved = saved + np.where((a.output != 0) & (abs(a.output) < tiny), narrow * tiny**2, 0)
        delta = do2 * (output + saved)
        delta = delta.sum(axis=-1, keepdims=True) + lse * a.dlse**2
        own = a.dx**2 * relative + wide * value_size * a.kept**2 * (do2 @ v2.mT)
        # A row shares its error in delta, so along the row those errors add rather than average.
        down_column, along_row = own + a.p**2 * delta, own + a.p * delta
        rows = wide * queries * a.q.shape[1] / max(problem.key_heads, 1)
        bias_keys = (1, *problem.shapes.get("bias", ()))[-1]
        terms.update(
            query=a.scale**2 * (along_row @ k2),
            key=a.scale**2 * ((down_column + rows * a.dx**2).mT @ q2),
            value=(kept + rows * a.kept**2).mT @ do2,
            bias=(along_row if bias_keys == 1 else down_column) + rows * a.dx**2,
            scale=along_row * (a.dots**2 + q2 @ k2.mT),
            sinks=a.sink_p**2 * (delta + (lse + rows) * a.delta**2),
            alibi_slopes=along_row * a.distance**2,
        )
        if a.q.shape[1] > problem.key_heads:  # heads of a group may be rounded before their sum
            for name in ("key", "value"):
                terms[name] = terms[name] + narrow * a.terms[name] ** 2
    return _gather(problem, terms)
