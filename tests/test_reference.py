"""The reference is right, and the comparison is strict enough to tell."""

import jax
import ml_dtypes
import numpy as np
import pytest
import reference
from cases import BF16, DIFFERENTIABLE, DTYPES, F32, F64, coin, cotangents, int32, normal, tokens
from comparison import assert_close


def test_gradients_equal_finite_differences():
    query, key, value = tokens(F64, queries=7, keys=9, heads=4, key_heads=2, size=5, value_size=3)
    cotangent, lse_cotangent = cotangents(query, value)
    lse_cotangent[1, 5:] = 0
    arguments = dict(
        query=query,
        key=key,
        value=value,
        bias=normal(6, (4, 1, 9), F64),
        scale=np.array(0.7),
        sinks=normal(7, 4, F64),
        alibi_slopes=normal(8, (2, 4), F64),
        softcap=1.5,
        is_causal=True,
        query_offset=int32(-1, 3),
        query_seq_lengths=int32(7, 5),
        dropout_rate=0.25,
        dropout_keeps=coin(9, (2, 4, 7, 9), 0.75),
    )

    def loss(**changed):
        result = reference.attention(**{**arguments, **changed})
        return np.vdot(result["output"].exact, cotangent) + np.vdot(
            result["lse"].exact, lse_cotangent
        )

    gradients = reference.attention(**arguments, cotangent=cotangent, lse_cotangent=lse_cotangent)
    for name in DIFFERENTIABLE:
        step = normal(10, arguments[name].shape, F64, 1e-6)
        change = loss(**{name: arguments[name] + step}) - loss(**{name: arguments[name] - step})
        assert change / 2 == pytest.approx(np.vdot(gradients[name].exact, step), rel=1e-6), name


def test_output_equals_jax_nn():
    inputs = tokens(F32, queries=20, keys=30, heads=4, key_heads=2, size=8)
    options = dict(
        bias=normal(6, (1, 4, 20, 30)),
        local_window_size=(6, 3),
        query_seq_lengths=int32(20, 11),
        key_value_seq_lengths=int32(19, 30),
    )
    output = jax.jit(lambda: jax.nn.dot_product_attention(*inputs, **options))()
    assert_close(output, reference.attention(*inputs, **options)["output"])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_comparison_refuses_small_faults(dtype):
    query, key, value = tokens(dtype)
    options = dict(cotangent=cotangents(query, value)[0], query_seq_lengths=int32(150, 100))
    expected = reference.attention(query, key, value, local_window_size=(100, 0), **options)
    narrower = reference.attention(query, key, value, local_window_size=(99, 0), **options)
    drift = 1 + (8 if dtype.itemsize == 2 else 128) * float(ml_dtypes.finfo(dtype).eps)
    for name in ("output", "query", "key", "value"):
        assert_close(expected[name].exact.astype(dtype), expected[name])
        for wrong in (narrower[name].exact, expected[name].exact * drift):
            with pytest.raises(AssertionError, match="plain attention's"):
                assert_close(wrong.astype(dtype), expected[name])


@pytest.mark.parametrize(
    ("wrong", "message"), [(np.nan, "NaN"), (np.inf, "infinity"), (1e-20, "not zero")]
)
def test_comparison_names_the_element(wrong, message):
    inputs = tokens(BF16, queries=8)
    expected = reference.attention(*inputs, query_seq_lengths=int32(8, 4))["output"]
    actual = expected.exact.astype(BF16)
    actual[1, 6, 0, 3] = wrong
    with pytest.raises(AssertionError, match=rf"{message}.* at \(1, 6, 0, 3\)"):
        assert_close(actual, expected)
