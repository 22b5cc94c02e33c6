"""A compiled function gives JAX's own results, operation by operation, or is refused by name."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxflash
from jaxflash._mods import program
from jaxflash._native import loader
from tests.support.cases import BF16, F16, F32, F64, assert_all_close, expect, normal, run, tokens
from tests.support.programs import lowered_text

INTEGERS = [np.dtype(name) for name in ("int8", "uint16", "int32", "uint32", "int64", "uint64")]
ON_ALL = "add sub mul div rem min max neg sign square eq ne lt le gt ge"
ON_INTEGERS = (
    "bitwise_and bitwise_or bitwise_xor bitwise_not shift_left shift_right_logical "
    "shift_right_arithmetic population_count clz"
)
ON_FLOATS = "abs floor ceil round is_finite sqrt"
INEXACT = (
    "exp exp2 expm1 log log1p tanh logistic sin cos tan asin acos atan atan2 sinh cosh asinh acosh "
    "atanh erf erfc pow rsqrt cbrt"
)
BINARY = re.compile(
    "add|sub|mul|div|rem|min|max|eq|ne|[lg][te]|bitwise_(and|x?or)|shift.*|atan2|pow"
)


def from_lax(names):
    def binary(name):
        function = getattr(lax, name)
        return function if BINARY.fullmatch(name) else lambda x, _: function(x)

    return {name: binary(name) for name in names.split()}


def edges(dtype):
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max // 3, info.max]
        return np.array(
            [*values, *(info.min if x == 0 else -x for x in values[:5] if info.min)], dtype
        )
    largest = float(jnp.finfo(dtype).max)
    values = [0, 0.001, 0.5, 1, 1.5, 2.5, 7, 300, largest, np.inf]
    return np.array([*values, *(-float(x) for x in values), np.nan]).astype(dtype)


def as_words(x):
    """Any number, as two that float64 holds exactly."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = lax.bitcast_convert_type(x.astype(F64), np.int64)
    x = x.astype(np.int64)
    return jnp.stack([x >> 32, x & 0xFFFFFFFF]).astype(F64)


def evaluate(operations, dtype):
    """Each operation on each pair of edge cases, by the kernel and by JAX, as int64 or float64.

    A query with one key has that key's logit for its log-sum-exp.
    """
    x, y = map(jnp.asarray, np.array(list(itertools.product(edges(dtype), repeat=2)), dtype).T)

    def every(x, y):
        return [operation(x, y) for operation in operations.values()]

    def score_mod(score, b, h, q_idx, kv_idx):
        return jnp.stack([as_words(found) for found in every(x[q_idx], y[q_idx])])[h, b]

    query, key = np.zeros((2, len(x), len(operations), 1)), np.zeros((2, 1, 1, 1))
    options = dict(score_mod=score_mod, implementation="cpu", return_residual=True)
    high, low = np.asarray(jaxflash.dot_product_attention(query, key, key, **options)[1], np.int64)
    expected = jax.device_get(jax.jit(every)(x, y))
    for name, bits, wanted in zip(operations, (high << 32 | low).T, expected, strict=True):
        if jnp.issubdtype(wanted.dtype, jnp.floating):
            yield name, bits.view(F64), wanted.astype(F64)
        else:
            yield name, bits, wanted.astype(np.int64)


def conversions():
    targets = (bool, np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64, F32, F64)
    return {f"to {to}": lambda x, _, to=to: lax.convert_element_type(x, to) for to in targets}


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operations_at_their_edges(dtype, x64):
    operations = from_lax(f"{ON_ALL} {ON_INTEGERS}") | conversions()
    operations |= {"//": jnp.floor_divide, "%": jnp.mod, "**": lambda x, _: x**3}
    operations |= {"abs": lambda x, _: abs(x), "clamp": lambda x, y: lax.clamp(y, x, y + y)}
    for name, actual, expected in evaluate(operations, dtype):
        np.testing.assert_array_equal(actual, expected, name)


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
def test_float_operations_at_their_edges(dtype, x64):
    exact = from_lax(f"{ON_ALL} {ON_FLOATS}") | conversions()
    exact["even"] = lambda x, _: jnp.round(x)
    inexact = from_lax(INEXACT) | {"**": lambda x, _: x**-2}
    info = jnp.finfo(dtype)
    for name, actual, expected in evaluate(exact | inexact, dtype):
        if name == "exp2":  # JAX 0.10 has this less exactly than NumPy.
            with np.errstate(over="ignore"):
                powers = np.exp2(edges(dtype).astype(F64)).astype(dtype).astype(F64)
            expected = np.repeat(powers, len(powers))
        if name in exact:
            np.testing.assert_array_equal(actual, expected, name)
        else:
            close = dict(rtol=8 * float(info.eps), atol=float(info.tiny), err_msg=name)
            np.testing.assert_allclose(actual, expected, **close)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvps(lambda tangent, *_: tangent)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, x), lambda x, cotangent: (-x * cotangent,))


def scanned(x, w, i, j):
    total, steps = lax.scan(lambda sum, y: (jnp.sin(sum) + y, sum), x, w[j], reverse=True)
    return total + steps[i % 4]


# Each takes a score, a table [12,4], a query and a key.
STRUCTURES = {
    "dot": lambda x, w, i, j: x + w[i] @ w[j],
    "sums": lambda x, w, i, j: x * jnp.sum(w[i] * w[j]) + jnp.prod(w[j]) + jnp.max(w[i] - w[j]),
    "tests": lambda x, w, i, j: jnp.where(jnp.any(w[i] > 1) & jnp.all(w[j] < 1), x, w[i, 0]),
    "argmax": lambda x, w, i, j: x + w[jnp.argmax(w[i] + w[j]), jnp.argmin(w[j])],
    "concatenate": lambda x, w, i, j: x + jnp.concatenate([w[i], w[j][::-1]])[(i + j) % 8],
    "reshape": lambda x, w, i, j: x + jnp.outer(w[i], w[j]).T.reshape(2, 8)[i % 2, 1::2][j % 4],
    "split": lambda x, w, i, j: x + jnp.tile(jnp.split(w[i], 2)[1], 3)[j % 6],
    "slice": lambda x, w, i, j: x + lax.dynamic_slice(w, (i - j, j), (2, 2)).sum(),
    "fill": lambda x, w, i, j: x + w.at[i + j, 1].get(mode="fill", fill_value=0.5),
    "search": lambda x, w, i, j: x + w[jnp.searchsorted(jnp.array([2, 3, 7, 9], j.dtype), j), 0],
    "einsum": lambda x, w, i, j: jnp.einsum("a,ab,b", w[i], w[:4], x * w[j]) / 8,
    "polynomial": lambda x, w, i, j: jnp.polyval(w[j], jnp.tanh(x)),
    "cond": lambda x, w, i, j: lax.cond(i > j, lambda: jnp.sqrt(abs(x) + 1), lambda: x * w[j, 2]),
    "switch": lambda x, w, i, j: lax.switch(i - j, [jnp.sin, jnp.cos, lambda y: y * w[i, 1]], x),
    "scan": scanned,
    "fori_loop": lambda x, w, i, j: lax.fori_loop(0, 3, lambda n, y: jnp.tanh(y) + w[j, n], x),
    "stop_gradient": lambda x, w, i, j: x * lax.stop_gradient(x + w[j, 0]) + w[i, 3],
    "custom_jvp": lambda x, w, i, j: straight_through(x * w[j, 0]) + jax.nn.relu(x + w[i, 1]),
    "custom_vjp": lambda x, w, i, j: reversed_gradient(x + w[j, 0]),
    "activations": lambda x, w, i, j: jax.nn.gelu(x) + jax.nn.softplus(x * w[j, 1]),
}


@pytest.mark.parametrize("names", np.array_split(list(STRUCTURES), 3), ids="-".join)
def test_vectors_control_flow_and_their_gradients(names, x64):
    """Each head has a function and a table of its own."""
    arrays = *tokens(F64, 1, 12, heads=len(names), size=2), normal(6, (len(names), 12, 4), F64)

    def modified(score, tables, h, i, j):
        return jnp.stack(
            [STRUCTURES[name](score, tables[n], i, j) for n, name in enumerate(names)]
        )[h]

    def fused(query, key, value, tables):
        def score_mod(score, b, h, i, j):
            return modified(score, tables, h, i, j)

        options = dict(score_mod=score_mod, scale=1.0, implementation="cpu")
        return jaxflash.dot_product_attention(query, key, value, **options)

    def dense(query, key, value, tables):
        scores = jnp.einsum("btnh,bsnh->nts", query, key)
        indices = np.indices(scores.shape, np.int32).reshape(3, -1)
        logits = jax.vmap(modified, (0, None, 0, 0, 0))(scores.ravel(), tables, *indices)
        return jnp.einsum("nts,bsnh->btnh", jax.nn.softmax(logits.reshape(scores.shape)), value)

    def results(attention):
        output, pullback = jax.vjp(attention, *arrays)
        return output, *pullback(normal(4, output.shape, F64))

    for actual, expected in zip(*jax.jit(lambda: (results(fused), results(dense)))(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


def test_python_and_the_kernels_number_the_operations_alike():
    native = loader._cpu()
    assert native.opcodes.upper().split() == [op.name.replace("_", "") for op in program.Op]
    assert native.longest_program == program.LONGEST_PROGRAM
    assert native.most_captures == program.MOST_CAPTURES


def test_the_manual_numbers_them_alike(request):
    manual = (request.config.rootpath / "docs" / "native-interface.md").read_text()
    rows = re.findall(r"^\| (\d+)(?: to \d+)? \| (`.*?) \|", manual, re.MULTILINE)
    numbers = {
        name: int(first) + place
        for first, names in rows
        for place, name in enumerate(re.findall(r"`(\w+)`", names))
    }
    assert numbers == {op.name.lower(): op.value for op in program.Op}


def attend(implementation=None, **functions):
    arrays = tokens(F32, 1, 8, size=2)
    return jaxflash.dot_product_attention(*arrays, implementation=implementation, **functions)


@pytest.mark.parametrize(
    ("operation", "function"),
    [
        ("lgamma", lambda x, j: lax.lgamma(x)),
        ("while", lambda x, j: lax.fori_loop(0, j, lambda _, y: y / 2, x)),
        ("sort", lambda x, j: jnp.sort(jnp.stack([x, -x]))[0]),
        ("convert_element_type on complex64", lambda x, j: x.astype(np.complex64).real),
    ],
)
def test_an_operation_that_cannot_be_compiled_is_named_while_tracing(operation, function):
    def traced(implementation):
        def score_mod(score, b, h, q_idx, kv_idx):
            return function(score, kv_idx)

        return jax.eval_shape(lambda: attend(implementation, score_mod=score_mod))

    line = f"test_programs.py:{function.__code__.co_firstlineno}"
    with pytest.raises(NotImplementedError, match=f'score_mod uses {operation} at .*{line}.*"xla"'):
        traced(None)
    assert traced("xla").shape == (1, 8, 2, 2)


def test_an_oversized_function_is_refused_while_tracing():
    rows = jnp.ones((8, 1100))

    def mask_mod(b, h, q_idx, kv_idx):
        return rows[q_idx] @ rows[kv_idx] > 0

    line = f"test_programs.py:{mask_mod.__code__.co_firstlineno + 1}"
    with pytest.raises(ValueError, match=f"mask_mod is too long.* in dot_general at .*{line}"):
        jax.eval_shape(lambda: attend(mask_mod=mask_mod))


def test_too_many_arrays_are_refused():
    tables = [jnp.asarray(np.full(8, n, F32)) for n in range(program.MOST_CAPTURES + 1)]
    with pytest.raises(ValueError, match="need 65 arrays, but the kernels take at most 64"):
        attend(score_mod=lambda x, b, h, i, j: sum((table[j] for table in tables), x))


def test_a_long_chain_compiles():
    def score_mod(score, *_):
        for _ in range(600):
            score = -score
        return score

    arrays = tokens(F32, 1, 8, size=2)
    assert_all_close(run("cpu", *arrays, score_mod=score_mod), expect(*arrays))


def test_a_program_holds_neither_text_nor_captured_values():
    def lowered(table):
        def telltale(score, b, h, q_idx, kv_idx):
            return score + table[kv_idx]

        return attend(score_mod=telltale)

    first, second = (lowered_text(lowered, normal(n, 8), platform="cpu") for n in range(2))
    assert first == second
    assert "score_program" in first and "telltale" not in first
