"""Nothing in one document, sequence or request reaches another, and padding reaches nothing.

Each test compiles one call. It runs it on clean inputs, and again after each way to spoil a part.
"""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

import jaxflash
from tests.support import paging
from tests.support.cases import (
    BF16,
    F16,
    F32,
    FP8,
    KERNELS,
    TOKENS,
    assert_all_close,
    coin,
    cotangents,
    expect,
    gradients_of,
    int32,
    normal,
    on,
    on_each_kernel,
    prepare,
    runs,
    tokens,
)
from tests.support.options import dropout

pytestmark = pytest.mark.one_launch

SPOILED = 1  # the id of the document, sequence or request
OF_QUERIES, OF_KEYS = ("output", "lse", "query", "cotangent"), ("key", "value")
each_determinism = pytest.mark.parametrize(
    "is_deterministic", [False, True], ids=["default", "deterministic"]
)
on_tensor_cores = pytest.mark.backends("sm90", "sm80")
# Only the tensor cores' kernels have two backward passes.
on_each_backward_pass = pytest.mark.parametrize(
    ("backend", "dtype", "is_deterministic"),
    [
        *((*kernel, True) for kernel in KERNELS),
        *((*kernel, False) for kernel in [("sm90", BF16), ("sm90", F32), ("sm80", BF16)]),
    ],
    ids=str,
)


def spoilings(arrays, parts, is_brief):
    """Fills the `parts` of `arrays` in place, in each way in turn, and yields which and how."""
    groups = [tuple(arrays)] if is_brief else [*((name,) for name in arrays), tuple(arrays)]
    fillings = ["nan"] if is_brief else ["nan", "inf", "largest"]
    for names, filling in itertools.product(groups, fillings):
        saved = {name: arrays[name].copy() for name in names}
        for name in names:
            largest = ml_dtypes.finfo(arrays[name].dtype).max
            arrays[name][parts[name]] = largest if filling == "largest" else float(filling)
        yield names, filling
        for name in names:
            arrays[name][:] = saved[name]


def assert_isolated(call, arrays, parts, expected=None, is_padding=False, is_brief=False):
    """Outside `parts`, results keep every bit. With `expected`, gradients need only be close.

    `call` reads `arrays` anew each time. `parts` has a mask for each of them and for each result
    that may change. If they are padding, none may.
    """
    clean = call()
    for names, filling in spoilings(arrays, parts, is_brief):
        actual, title = call(), f"with {filling} in {', '.join(names)}"
        if filling == "nan" and not is_padding:
            shown = "query" if names == ("cotangent",) else "output"
            assert np.isnan(actual[shown][parts[shown]].astype(F32)).all(), f"no NaN {title}"
        for name, result in actual.items():
            actual[name] = result = result.copy()
            if name in parts and not is_padding:
                result[parts[name]] = clean[name][parts[name]]
            if expected is None or name in ("output", "lse"):
                wide = (x.astype(np.float64) for x in (result, clean[name]))
                np.testing.assert_array_equal(*wide, f"{name} {title}")
        if expected:
            try:
                assert_all_close(actual, expected)
            except AssertionError as failure:
                raise AssertionError(f"{title}: {failure}") from None
    return clean


def parts_of(queries, keys):
    return dict.fromkeys(OF_QUERIES, queries) | dict.fromkeys(OF_KEYS, keys)


def document_ids(layout):
    """The second entry has no spoiled document."""
    if layout == "scattered":
        ids = np.random.default_rng(0).integers(3, size=(2, 300), dtype=np.int32)
    else:
        ids = runs((70, 40, 190) if layout == "short" else (3, 258, 39), (100, 71, 129))
    ids[1][ids[1] == SPOILED] = 3
    return ids


def check_documents(
    backend, dtype, layout, *, is_padding=False, is_brief=False, sizes=None, length=300, **options
):
    """Spoils one document, which `is_padding` gives a negative id."""
    ids, (size, value_size) = document_ids(layout)[:, :length], sizes or (32, 32)
    inputs = tokens(dtype, queries=length, key_heads=1, size=size, value_size=value_size)
    spoiled = ids == SPOILED
    options["segment_ids"] = np.where(spoiled, -1, ids) if is_padding else ids
    arrays = dict(zip(TOKENS, inputs, strict=True), cotangent=cotangents(inputs[0], inputs[2])[0])
    parts = parts_of(spoiled, spoiled) | dict(scale=spoiled.any(axis=1))
    if "bias" in options:
        join = np.logical_or if is_padding else np.logical_and
        arrays["bias"] = options["bias"]
        parts["bias"] = join(spoiled[:, None, :, None], spoiled[:, None, None, :])

    function = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    arguments = dict(zip(TOKENS, inputs, strict=True), **options)
    call = prepare(function, arguments, gradients_of(options), arrays["cotangent"], None)
    expected = expect(*inputs, **options)
    loosely = None if options.get("deterministic_backward") else expected
    clean = assert_isolated(call, arrays, parts, loosely, is_padding, is_brief)
    assert_all_close(clean, expected)  # which demands exact zeros for padding


@pytest.mark.usual("short", on="xla")
@on_each_backward_pass
@pytest.mark.parametrize(
    ("layout", "is_causal"), [("short", False), ("long", True), ("scattered", False)]
)
def test_documents(backend, dtype, is_deterministic, layout, is_causal):
    options = dict(is_causal=is_causal, deterministic_backward=is_deterministic)
    check_documents(backend, dtype, layout, **options)


@pytest.mark.usual("scattered", on="xla")
@on_each_backward_pass
@pytest.mark.parametrize("layout", ["short", "scattered"])
def test_negative_ids(backend, dtype, is_deterministic, layout):
    options = dict(is_causal=layout == "short", deterministic_backward=is_deterministic)
    check_documents(backend, dtype, layout, is_padding=True, **options)


@pytest.mark.usual("document-cpu", "padding-cpu-float32", "document-xla")
@on([*KERNELS, ("cpu", BF16)])
@pytest.mark.parametrize("is_padding", [False, True], ids=["document", "padding"])
def test_gradients_of_the_options(backend, dtype, is_padding):
    """Documents share their entry's scale, and all entries the slopes and sinks. Padding none."""
    options = dict(bias=normal(6, (2, 1, 300, 300), dtype), deterministic_backward=True)
    options["scale"] = np.array([0.15, 0.2], F32).reshape(2, 1, 1, 1)
    if is_padding:
        options.update(dropout(), sinks=normal(7, 2), alibi_slopes=np.array([0.1, 0.01], F32))
    check_documents(backend, dtype, "short", is_padding=is_padding, softcap=3.0, **options)


@pytest.mark.backends("sm90")
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("name", ["bias", "mask", "dropout"])
def test_documents_under_an_option_with_its_own_kernels(backend, size, name):
    options = {
        "bias": dict(bias=normal(6, (2, 1, 296, 296), BF16)),
        "mask": dict(mask=coin(6, (296, 296))),
        "dropout": dropout(),
    }[name]
    check_documents(backend, BF16, "short", sizes=(size, size), length=296, **options)


@pytest.mark.heavy
@on_tensor_cores
@each_determinism
@pytest.mark.parametrize("sizes", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "layout", "is_padding"),
    [(BF16, "short", False), (F16, "scattered", False), (F16, "long", True)],
    ids=str,
)
def test_documents_at_each_width(backend, is_deterministic, sizes, dtype, layout, is_padding):
    options = dict(is_causal=dtype == BF16, deterministic_backward=is_deterministic)
    check_documents(backend, dtype, layout, is_padding=is_padding, sizes=sizes, **options)


@pytest.mark.sanitize
@on([("sm90", BF16), ("sm90", F32), ("sm80", BF16), ("sm80", F32)])
@pytest.mark.parametrize(
    ("size", "layout", "is_padding", "is_deterministic"),
    [(64, "short", False, False), (128, "scattered", False, True), (256, "short", True, False)],
)
def test_one_nan_document(backend, dtype, size, layout, is_padding, is_deterministic):
    options = dict(sizes=(size, size), deterministic_backward=is_deterministic)
    check_documents(backend, dtype, layout, is_padding=is_padding, is_brief=True, **options)


@on_each_kernel
@pytest.mark.parametrize("name", ["key", "value"])
def test_one_nan_shows_in_each_row_that_sees_it(backend, dtype, name):
    arguments = dict(zip(TOKENS, tokens(dtype, queries=300, size=32), strict=True))
    arguments.update(segment_ids=document_ids("long"), is_causal=True)
    function = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    call = prepare(function, arguments, (), None, None)
    clean = call()["output"].astype(F32)
    arguments[name][0, 200, 1, 7] = np.nan
    output = call()["output"].astype(F32)
    assert np.isnan(output[0, 200:261, 1, 7 if name == "value" else slice(None)]).all()
    output[0, 3:261, 1] = clean[0, 3:261, 1]
    np.testing.assert_array_equal(output, clean)


# The offsets of the queries and of the keys. Nine tokens of padding follow each.
SEQUENCES = {
    "equal": ((0, 70, 110, 200),) * 2,
    "prompt": ((0, 1, 141, 150, 151), (0, 130, 333, 420, 600)),
    "single_query": ((0, 135, 136, 137, 150), (0, 200, 333, 420, 600)),
    "short": ((0, 3, 9, 10, 30), (0, 20, 45, 50, 90)),
}


def packed_call(backend, dtype, layout, size=32, is_causal=True, **options):
    """A call of `varlen_attention`, its arrays, their spoiled parts, and its expected results."""
    bounds = [int32(*side) for side in SEQUENCES[layout]]
    totals = [side[-1] + 9 for side in bounds]
    inputs = tokens(dtype, batch=1, queries=totals[0], keys=totals[1], key_heads=1, size=size)
    ids = [
        np.searchsorted(side[1:], np.arange(total), "right")
        for side, total in zip(bounds, totals, strict=True)
    ]
    arrays = {name: array[0] for name, array in zip(TOKENS, inputs, strict=True)}
    arguments = dict(arrays, cu_seqlens_q=bounds[0], cu_seqlens_k=bounds[1], is_causal=is_causal)
    function = functools.partial(jaxflash.varlen_attention, implementation=backend)
    parts = parts_of(*(side == SPOILED for side in ids))
    if dtype == FP8:
        return prepare(function, arguments, (), None, None), arrays, parts, None

    arrays["cotangent"] = cotangents(inputs[0], inputs[2])[0][0]
    expected = expect(
        *inputs,
        is_causal=is_causal,
        segment_ids=tuple(np.where(x < len(bounds[0]) - 1, x, -1)[None] for x in ids),
        query_offset=np.pad((bounds[1] - bounds[0])[1:], (0, 1))[ids[0]][None],
    )
    call = prepare(function, arguments | options, TOKENS, arrays["cotangent"], None)
    names = ("output", "lse", *TOKENS)
    return call, arrays, parts, {name: expected[name].map(lambda x: x[0]) for name in names}


@pytest.mark.usual("prompt", on="xla")
@on_each_backward_pass
@pytest.mark.parametrize("layout", SEQUENCES)
def test_sequences(backend, dtype, is_deterministic, layout):
    options = dict(is_causal=layout != "equal", deterministic_backward=is_deterministic)
    call, arrays, parts, expected = packed_call(backend, dtype, layout, **options)
    clean = assert_isolated(call, arrays, parts, None if is_deterministic else expected)
    assert_all_close(clean, expected)


@pytest.mark.sanitize
@on_tensor_cores
@pytest.mark.parametrize(("layout", "size"), [("prompt", 128), ("single_query", 64)])
def test_one_nan_sequence(backend, layout, size):
    assert_isolated(*packed_call(backend, BF16, layout, size), is_brief=True)


@pytest.mark.usual("prompt", on="xla")
@pytest.mark.parametrize(("layout", "size"), [("equal", 128), ("prompt", 64)])
def test_fp8_sequences(backend, layout, size):
    assert_isolated(*packed_call(backend, FP8, layout, size))


@pytest.mark.usual("short", on="xla")
@pytest.mark.parametrize(
    ("layout", "size", "is_padding"),
    [
        pytest.param("short", 64, False, marks=pytest.mark.sanitize),
        ("scattered", 128, False),
        ("long", 256, True),
    ],
)
def test_fp8_documents(backend, layout, size, is_padding):
    ids = document_ids(layout)
    spoiled = ids == SPOILED
    arrays = dict(zip(TOKENS, tokens(FP8, queries=300, key_heads=1, size=size), strict=True))
    arguments = dict(arrays, segment_ids=np.where(spoiled & is_padding, -1, ids))
    function = functools.partial(jaxflash.dot_product_attention, implementation=backend)
    call = prepare(function, arguments, (), None, None)
    assert_isolated(call, arrays, parts_of(spoiled, spoiled), is_padding=is_padding)


@pytest.mark.usual("among_prompts", on="xla")
@on_each_kernel
@pytest.mark.parametrize(
    ("queries", "is_fp8"),
    [(1, False), ((1, 140, 3, 131), False), ((140, 2, 1, 17), True)],
    ids=["decode", "prompt", "among_prompts"],
)
def test_paged_requests(backend, dtype, queries, is_fp8):
    arguments = paging.problem(dtype, (150, 333, 9, 200), queries, is_fp8=is_fp8)
    arrays = {name: arguments[name] for name in ("query", "key_cache", "value_cache")}
    rows = np.repeat(np.arange(4), queries) == SPOILED
    pages = np.isin(np.arange(len(arrays["key_cache"])), arguments["block_tables"][SPOILED])
    parts = parts_of(rows, None) | dict(key_cache=pages, value_cache=pages)
    function = functools.partial(jaxflash.paged_attention, implementation=backend)
    expected = paging.expect(arguments)
    call = prepare(function, arguments, (), None, None)
    assert_all_close(assert_isolated(call, arrays, parts), expected)
