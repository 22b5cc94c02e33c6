"""The XLA handlers, called directly: they refuse what docs/native-interface.md does not allow."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxflash._native import loader
from tests.support.cases import BF16, F32, F64

INT32 = np.dtype(np.int32)
FP8 = np.dtype(jnp.float8_e4m3fn)
TARGETS = dict(
    forward=loader.FORWARD_TARGET, backward=loader.BACKWARD_TARGET, paged=loader.PAGED_TARGET
)
ATTRIBUTES = dict(
    scale=np.float64(1),
    softcap=np.float64(0),
    window_left=np.int64(2**40),
    window_right=np.int64(2**40),
    query_offset=np.int64(0),
    dropout_rate=np.float64(0),
    bias_batch_repeat=np.int64(1),
    mask_batch_repeat=np.int64(1),
    deterministic=False,
    architecture=np.int64(0),
)
SIZES = dict(B=2, T=5, S=7, N=4, K=2, H=8, V=16, P=3, Z=4, W=2)

PLATFORMS = pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def call(platform, kind, operands=(), results=(), attributes=(), **sizes):
    """A valid call on ones, but for the changes. A buffer is its axes and dtype; None drops it."""
    sizes = SIZES | sizes
    given = dict(query=("BTNH", F32), key=("BSKH", F32), value=("BSKV", F32))
    wanted = dict(output=("BTNV", F32), lse=("BNT", F32))
    if kind == "backward":
        given |= dict(wanted, output_cotangent=("BTNV", F32))
        wanted = {f"{name}_gradient": given[name] for name in ("query", "key", "value")}
    if kind == "paged":
        given = dict(query=given["query"], key_cache=("PZKH", F32), value_cache=("PZKV", F32))
        given |= dict(block_tables=("BW", INT32), context_lengths=("B", INT32))
    if platform == "cuda":
        wanted["workspace"] = ([2**24 if kind == "paged" else 4096], np.uint8)

    def changed(defaults, changes):
        return {name: x for name, x in (defaults | dict(changes)).items() if x is not None}

    def types(buffers):
        return {
            name: jax.ShapeDtypeStruct([int(sizes.get(axis, axis)) for axis in axes], dtype)
            for name, (axes, dtype) in buffers.items()
        }

    given, wanted = types(changed(given, operands)), types(changed(wanted, results))
    names = dict(operands=",".join(given), results=",".join(wanted))
    loader.register()
    with jax.enable_x64(True):
        arrays = jax.ffi.ffi_call(TARGETS[kind], list(wanted.values()))(
            *(np.ones(x.shape, x.dtype) for x in given.values()),
            **changed(ATTRIBUTES | names, attributes),
        )
        return dict(zip(wanted, jax.device_get(arrays), strict=True))


def operands(**changes):
    return dict(operands=changes)


def results(**changes):
    return dict(results=changes)


def attributes(**changes):
    return dict(attributes=changes)


BOTH_PASSES = {
    "architecture is 86, expected 0, 80 or 90": attributes(architecture=np.int64(86)),
    "takes no operand named 'quarry'": operands(quarry=("B", F32)),
    "takes no operand named 'bias_gradient'": operands(bias_gradient=("BNTS", F32)),
    "takes no result named 'bias'": results(bias=("BNTS", F32)),
    "operands for the 2 names": attributes(operands="query,key"),
    "value is missing": operands(value=None),
    "query is missing": operands(query=None),
    "query has type S32, expected BF16 or F16 or F32 or F64": operands(query=("BTNH", INT32)),
    "key has type BF16, expected F32": operands(key=("BSKH", BF16)),
    "bias has type F64, expected F32": operands(bias=("BNTS", F64)),
    "mask has type F32, expected PRED": operands(mask=("BNTS", F32)),
    "query has shape [5,4,8], expected 4 axes": operands(query=("TNH", F32)),
    "key has shape [2,7,2,16], expected 8 on axis 3": operands(key=("BSKV", F32)),
    "value has shape [2,5,2,16], expected 7 on axis 1": operands(value=("BTKV", F32)),
    "bias has shape [2,4,7,7], expected 1 or 5 on axis 2": operands(bias=("BNSS", F32)),
    "sinks has shape [2,1], expected 4 on axis 1": operands(sinks=("B1", F32)),
    "key_lengths has shape [1], expected 2 on axis 0": operands(key_lengths=("1", INT32)),
    "dropout_seeds has shape [2,4,1], expected 2": operands(dropout_seeds=("BN1", np.uint32)),
    "key has 3 heads, which do not divide the query's 4": dict(K=3),
    "key has 0 heads": dict(K=0),
    "query_segments needs key_segments": operands(query_segments=("BT", INT32)),
    "query_shifts needs query_segments": operands(
        query_shifts=("BT", INT32), key_shifts=("BS", INT32)
    ),
    "bias has 3 entries": operands(bias=("3NTS", F32)),
    "mask has 0 entries": operands(mask=("0NTS", bool)),
    "each repeated 0 times": operands(mask=("1NTS", bool))
    | attributes(mask_batch_repeat=np.int64(0)),
    "attribute scale is missing": attributes(scale=None),
    "attribute softcap is missing or of the wrong type": attributes(softcap=np.int64(1)),
    "softcap is -1": attributes(softcap=np.float64(-1)),
    "window_left is -1": attributes(window_left=np.int64(-1)),
    "query_offset is 34359738368": attributes(query_offset=np.int64(2**35)),
    "dropout_rate is 1": attributes(dropout_rate=np.float64(1)),
    "dropout_rate is nan": attributes(dropout_rate=np.float64("nan")),
}
FORWARD = {
    "no axis may be longer than 1073741823": operands(mask=([0, 1, 1, 2**30], bool)),
    "query is given twice": attributes(operands="query,query,value"),
    "lse is missing": results(lse=None),
    "output_remainder needs a query of 16 bits": results(output_remainder=("BTNV", np.int8)),
    "output_remainder has type F32, expected S8": results(output_remainder=("BTNV", F32)),
    "lse_remainder has shape [2,5,4], expected 4 on axis 1": results(lse_remainder=("BTN", F32)),
    "query has type F8E4M3FN, expected BF16": operands(query=("BTNH", FP8)),
    "takes no operand named 'query_starts'": operands(query_starts=("3", INT32)),
    "score_descales has shape [2,4], expected 1 or 2 on axis 1": operands(
        score_descales=("BN", F32)
    ),
    "value_descales has type BF16, expected F32": operands(value_descales=("BK", BF16)),
    "takes no operand named 'lse_cotangent'": operands(lse_cotangent=("BNT", F32)),
    "output has shape [2,5,4,8], expected 16 on axis 3": results(output=("BTNH", F32)),
}
BACKWARD = {
    "output_cotangent is missing": operands(output_cotangent=None),
    "output_remainder needs a query of 16 bits": operands(output_remainder=("BTNV", np.int8)),
    "lse_remainder has type BF16, expected F32": operands(lse_remainder=("BNT", BF16)),
    "takes no operand named 'score_descales'": operands(score_descales=("BK", F32)),
    "lse has shape [2,5,4], expected 4 on axis 1": operands(lse=("BTN", F32)),
    "key_gradient needs value_gradient": results(value_gradient=None),
    "key_gradient has 3 heads": results(key_gradient=("BS3H", F32), value_gradient=("BS3V", F32)),
    "bias_gradient needs bias": results(bias_gradient=("BNTS", F32)),
    "bias_gradient has shape [2,4,5,7], expected that of bias": operands(bias=("1NTS", F32))
    | results(bias_gradient=("BNTS", F32)),
    "broadcast bias cannot be deterministic": operands(bias=("1NTS", F32))
    | results(bias_gradient=("1NTS", F32))
    | attributes(deterministic=True),
}
RAGGED = dict(query=("1TNH", F32), query_starts=("3", INT32))
PAGED = {
    **{
        f"{name} is missing": operands(**{name: None})
        for name in ("query", "key_cache", "block_tables", "context_lengths")
    },
    "with no value_cache, the output's size 16 must not exceed": operands(value_cache=None),
    "takes no operand named 'key'": operands(key=("BSKH", F32)),
    "takes no operand named 'bias'": operands(bias=("1111", F32)),
    "takes no result named 'lse_remainder'": results(lse_remainder=("BNT", F32)),
    "query has type F8E4M3FN": operands(query=("BTNH", FP8)),
    "key_cache has type BF16, expected F32 or F8E4M3FN": operands(key_cache=("PZKH", BF16)),
    "value_cache has type F32, expected F8E4M3FN": operands(key_cache=("PZKH", FP8)),
    "value_cache has type F8E4M3FN, expected F32": operands(value_cache=("PZKV", FP8)),
    "value_cache has shape [2,4,2,16], expected 3 on axis 0": operands(value_cache=("2ZKV", F32)),
    "key_cache has 3 heads, which do not divide the query's 4": dict(K=3),
    "pages of 0 tokens, expected a power of two from 1 to 256": dict(Z=0),
    "pages of 12 tokens": dict(Z=12),
    "pages of 512 tokens": dict(Z=512),
    "block_tables has type S64, expected S32": operands(block_tables=("BW", np.int64)),
    "block_tables has shape [3,2], expected 2 on axis 0": operands(block_tables=("3W", INT32)),
    "context_lengths has shape [1], expected 2": operands(context_lengths=("1", INT32)),
    "query has shape [2,5,4,8], expected 1 on axis 0": operands(query_starts=("3", INT32)),
    "query_starts has shape [2], expected 3": operands(**RAGGED | dict(query_starts=("B", INT32))),
    "output has shape [2,5,4,16], expected 1 on axis 0": operands(**RAGGED),
    "window_right is -1": attributes(window_right=np.int64(-1)),
    "softcap is -1": attributes(softcap=np.float64(-1)),
}
REFUSALS = dict(forward=BOTH_PASSES | FORWARD, backward=BOTH_PASSES | BACKWARD, paged=PAGED)


def assert_refused(message, *arguments, **changes):
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*jaxflash: .*{re.escape(message)}"):
        call(*arguments, **changes)


@pytest.mark.parametrize(("kind", "message"), [(k, m) for k in REFUSALS for m in REFUSALS[k]])
def test_refusals(kind, message):
    assert_refused(message, "cpu", kind, **REFUSALS[kind][message])


def test_the_cpu_takes_no_workspace():
    changes = results(workspace=([4096], np.uint8))
    assert_refused("takes no result named 'workspace'", "cpu", "forward", **changes)


@pytest.mark.gpu
def test_cuda_refusals():
    assert_refused("workspace is missing", "cuda", "forward", **results(workspace=None))
    changes = results(query_accumulator=("BNTH", F32))
    assert_refused(
        "query_accumulator has shape [2,4,5,8], expected 16", "cuda", "backward", **changes
    )


@pytest.mark.gpu
def test_cuda_refusals_of_fp8():
    tokens = dict(query=("BTNH", FP8), key=("BSKH", FP8), value=("BSKV", FP8))
    assert_refused("output has type F32, expected BF16", "cuda", "forward", **operands(**tokens))
    assert_refused("query has type F8E4M3FN", "cuda", "backward", **operands(**tokens))
    extras = dict(bias=("1111", F32), mask=("1111", bool), dropout_seeds=("BN2", np.uint32))
    for name, extra in extras.items():
        changes = operands(**tokens, **{name: extra}) | results(output=("BTNV", BF16))
        assert_refused(f"F8E4M3FN query takes no {name}", "cuda", "forward", **changes)


@PLATFORMS
def test_a_valid_paged_call(platform):
    arrays = call(platform, "paged")  # Each context is one key, and the window is open.
    np.testing.assert_allclose(arrays["output"], 1, rtol=1e-6)
    np.testing.assert_allclose(arrays["lse"], SIZES["H"], rtol=1e-6)


@PLATFORMS
@pytest.mark.parametrize("axis", "BTNPW")
def test_an_empty_axis_leaves_no_paged_result_unwritten(platform, axis):
    ragged = operands(query=("1TNH", F32), query_starts=("C", INT32))
    ragged |= results(output=("1TNV", F32), lse=("1NT", F32))
    for changes in ({}, ragged):
        arrays = call(platform, "paged", **changes, **{axis: 0}, C=1 if axis == "B" else 3)
        assert (arrays["output"] == 0).all() and (arrays["lse"] == -np.inf).all()


@PLATFORMS
def test_a_valid_call(platform):
    arrays = call(platform, "forward")
    np.testing.assert_allclose(arrays["output"], 1, rtol=1e-6)
    np.testing.assert_allclose(arrays["lse"], SIZES["H"] + np.log(SIZES["S"]), rtol=1e-6)


@PLATFORMS
@pytest.mark.parametrize("keys", [0, 7])
def test_each_remainder_may_come_alone(platform, keys):
    changes = operands(query=("BTNH", BF16), key=("BSKH", BF16), value=("BSKV", BF16))

    def forward(**wanted):
        wanted = results(output=("BTNV", BF16), **wanted)
        return call(platform, "forward", **changes, **wanted, S=keys)

    assert not forward(output_remainder=("BTNV", np.int8))["output_remainder"].any()
    np.testing.assert_allclose(forward(lse_remainder=("BNT", F32))["lse_remainder"], 0, atol=2e-6)


@PLATFORMS
@pytest.mark.parametrize("axis", "BTSN")
def test_an_empty_axis_leaves_no_result_unwritten(platform, axis):
    bias = ("1111", F32)
    forward = call(platform, "forward", **{axis: 0})
    assert (forward["output"] == 0).all() and (forward["lse"] == -np.inf).all()
    extras = results(bias_gradient=bias, scale_gradient=("BNT", F32))
    backward = call(platform, "backward", **operands(bias=bias), **extras, **{axis: 0})
    backward.pop("workspace", None)
    assert [name for name, gradient in backward.items() if gradient.any()] == []


def write_rows(cache, indices, rows, result=None, aliases=None):
    loader.register()
    like = cache if result is None else result
    types = jax.ShapeDtypeStruct(like.shape, like.dtype)
    target = jax.ffi.ffi_call(loader.WRITE_ROWS_TARGET, types, input_output_aliases=aliases)
    return np.asarray(target(cache, indices, rows))


@pytest.mark.parametrize("aliases", [None, {0: 0}], ids=["apart", "aliased"])
def test_rows_out_of_range_are_skipped(aliases):
    indices = np.int32([[1, 2], [0, 3], [1, -1], [2, 0], [-(2**31), 0], [0, 2**31 - 1], [1, 2]])
    cache, rows = np.full((2, 3, 5), -1, F32), np.arange(35, dtype=F32).reshape(7, 5)
    expected = cache.copy()
    expected[1, 2] = rows[6]
    np.testing.assert_array_equal(write_rows(cache, indices, rows, aliases=aliases), expected)
    np.testing.assert_array_equal(write_rows(cache, indices[:0], rows[:0], aliases=aliases), cache)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(cache=np.ones((2, 3, 5), INT32)), "cache must be float8"),
        (dict(rows=np.ones((4, 5), BF16)), "rows must have the cache's type"),
        (dict(rows=np.ones((3, 5), F32)), "rows must have an axis of 4"),
        (dict(rows=np.ones((4, 6), F32)), "rows must have an axis of 4"),
        (dict(rows=np.ones((), F32)), "rows must have an axis of 4"),
        (dict(indices=np.ones((4, 0), INT32)), "1 to 3 columns, got 0"),
        (dict(indices=np.ones((4, 4), INT32)), "1 to 3 columns, got 4"),
        (dict(indices=np.ones((4, 2), np.int16)), "dtype"),
        (dict(indices=np.ones(4, INT32)), "rank"),
        (dict(result=np.ones((2, 3, 4), F32)), "the result must have"),
        (dict(result=np.ones((2, 3, 5), BF16)), "the result must have"),
    ],
)
def test_a_wrong_write_of_rows_is_refused(changes, message):
    valid = dict(cache=np.ones((2, 3, 5), F32), rows=np.ones((4, 5), F32))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        write_rows(**valid | dict(indices=np.ones((4, 2), INT32)) | changes)
