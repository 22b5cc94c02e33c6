"""Random functions against NumPy. Each is an expression that NumPy and jax.numpy both evaluate."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxflash
from tests.support.cases import BF16, F16, F32, F64, normal, tokens

I32, BOOL = np.dtype(np.int32), np.dtype(bool)
FUNCTIONS = 12  # in one call, where each has a head


class Operation(NamedTuple):
    result: np.dtype
    operands: tuple[np.dtype, ...]
    apply: object  # to a module and the operands


def named(names, result, *operands):
    def apply(name, xp, *values):
        return getattr(xp, name)(*values)

    return [Operation(result, operands, functools.partial(apply, name)) for name in names.split()]


def special(name, xp, x):
    return getattr(scipy.special if xp is np else jax.scipy.special, name)(x)


def load(table, xp, index):
    """JAX counts a negative index from the end, and then clamps it."""
    if xp is jnp:
        return jnp.asarray(table)[index]
    return table[np.where(index < 0, index + len(table), index).clip(0, len(table) - 1)]


def divisor(xp, x):
    return xp.where(x == 0, 5, x)  # NumPy's results for 0 are not JAX's.


def to_integer(xp, x):
    if xp is jnp:
        return x.astype(I32)
    return np.nan_to_num(x.astype(F64)).clip(-(2**31), 2**31 - 1).astype(I32)


RISING = np.cumsum(np.random.default_rng(0).random(3000) < 0.02).astype(I32)
HOLED = np.where(np.arange(300) % 97 == 50, np.nan, np.linspace(-9, 9, 300)).astype(F32)
COMPARISONS = "less less_equal greater greater_equal equal not_equal"
# These round alike everywhere.
EXACT = [
    *named("add subtract multiply minimum maximum", I32, I32, I32),
    *named("bitwise_and bitwise_or bitwise_xor", I32, I32, I32),
    *named("abs negative sign invert square", I32, I32),
    *named("add subtract multiply divide minimum maximum fmod", F32, F32, F32),
    *named("abs negative floor ceil rint sqrt square", F32, F32),
    *named(COMPARISONS, BOOL, I32, I32),
    *named(COMPARISONS, BOOL, F32, F32),
    *named("logical_and logical_or logical_xor", BOOL, BOOL, BOOL),
    *named("logical_not", BOOL, BOOL),
    *named("isnan isfinite", BOOL, F32),
    *named("where", I32, BOOL, I32, I32),
    *named("where", F32, BOOL, F32, F32),
    *named("clip", I32, I32, I32, I32),
    Operation(I32, (I32, I32), lambda xp, x, y: x // divisor(xp, y)),
    Operation(I32, (I32, I32), lambda xp, x, y: x % divisor(xp, y)),
    Operation(I32, (I32, I32), lambda xp, x, y: xp.fmod(x, divisor(xp, y))),
    Operation(I32, (I32, I32), lambda xp, x, y: x << (y & 31)),
    Operation(I32, (I32, I32), lambda xp, x, y: x >> (y & 7)),
    Operation(I32, (I32,), lambda xp, x: x // 48),
    Operation(I32, (I32,), lambda xp, x: x % 200),
    Operation(I32, (I32,), lambda xp, x: x & 255),
    Operation(I32, (I32,), lambda xp, x: (x.astype(np.uint32) >> 3).astype(I32)),
    Operation(I32, (I32,), lambda xp, x: (x.astype(np.uint32) // 7).astype(I32)),
    Operation(I32, (I32,), lambda xp, x: x.astype(np.int8).astype(I32)),
    Operation(I32, (I32,), lambda xp, x: (x.astype(np.int64) * 99999 >> 20).astype(I32)),
    Operation(I32, (I32,), functools.partial(load, RISING)),
    Operation(I32, (BOOL,), lambda xp, x: x.astype(I32)),
    Operation(I32, (F32,), to_integer),
    Operation(F32, (I32,), lambda xp, x: x.astype(F32)),
    Operation(F32, (I32,), functools.partial(load, HOLED)),
    Operation(F32, (F32,), lambda xp, x: x.astype(np.float16).astype(F32)),
    Operation(F32, (F32,), lambda xp, x: (x.astype(F64) / 3).astype(F32)),
    Operation(BOOL, (I32,), functools.partial(load, RISING % 2 == 0)),
]
# Each gets operands from -1 to 1, where it is smooth or has a kink.
SMOOTH = [
    *named("add subtract multiply minimum maximum hypot logaddexp", F64, F64, F64),
    *named("abs negative square exp exp2 expm1 tanh sin cos tan sinh cosh", F64, F64),
    *named("arctan arcsinh", F64, F64),
    *(
        Operation(F64, (F64,), lambda xp, x, name=name: getattr(xp, name)(x / 2))
        for name in ("arcsin", "arccos", "arctanh", "log1p")
    ),
    *(
        Operation(F64, (F64,), lambda xp, x, name=name: getattr(xp, name)(x + 2.5))
        for name in ("log", "log2", "sqrt", "cbrt", "arccosh", "reciprocal")
    ),
    *(Operation(F64, (F64,), functools.partial(special, x)) for x in ("erf", "erfc", "expit")),
    Operation(F64, (F64, F64), lambda xp, x, y: x / (y + 2)),
    Operation(F64, (F64, F64), lambda xp, x, y: (x + 2) ** y),
    Operation(F64, (F64, F64), lambda xp, x, y: xp.arctan2(x, y + 2)),
    Operation(F64, (F64, F64), lambda xp, x, y: xp.where(x > 0.1, y, x**3)),
]
CONSTANTS = (0, 1, -1, 2, 3, -7, 16, 64, 100, 129, 2**24 + 1, 2**31 - 1, -(2**31))
# Each of these ends a mask's expression. Interval arithmetic knows the first four.
ENDINGS = ("exp", "log", "log2", "tanh", "sin", "log1p", "positive")


def deal(rng, operations):
    """Every operation comes once before any comes again."""
    while True:
        yield from (operations[place] for place in rng.permutation(len(operations)))


def exact_expression(rng, decks, dtype, depth):
    """A function of a module and the four indices."""
    if dtype == I32 and depth <= 0:
        # At the largest offset, `i + j` wraps around within a tile.
        which = rng.choice(8, p=[0.05, 0.05, 0.15, 0.2, 0.2, 0.15, 0.1, 0.1])
        constant = rng.choice(CONSTANTS)
        return lambda xp, b, h, i, j: (b, h, i, j, i - j, i + j, xp.int32(constant), j - 100)[which]
    if depth <= 0:
        inner = exact_expression(rng, decks, I32, 0)
        if dtype == F32 and rng.random() < 0.4:
            return lambda xp, *x: load(HOLED, xp, inner(xp, *x))
        return lambda *x: inner(*x).astype(F32) / 16 if dtype == F32 else inner(*x) > 70
    operation = next(decks[dtype])
    parts = [
        exact_expression(rng, decks, own, depth - rng.integers(1, 3)) for own in operation.operands
    ]
    return lambda xp, *indices: operation.apply(xp, *(part(xp, *indices) for part in parts))


def bits_in(dtype):
    """How many keys one element of the output can tell apart, despite its rounding."""
    return 8 if dtype.itemsize > 2 else 4


def spell_out(backend, mask_mod, offsets, queries, keys, dtype):
    """A call whose values hold one bit for each key."""
    bits = bits_in(dtype)
    shape = len(offsets), keys, 1, keys // bits
    value = np.kron(np.eye(keys // bits), 2 ** np.arange(bits)[:, None]).astype(dtype)
    return jaxflash.dot_product_attention(
        jnp.zeros((len(offsets), queries, FUNCTIONS, 1), dtype),
        jnp.zeros((*shape[:3], 1), dtype),
        jnp.broadcast_to(value[:, None], shape),
        mask_mod=mask_mod,
        query_offset=offsets,
        implementation=backend,
        return_residual=True,
    )


def visible_pairs(output, lse):
    """`[B,N,T,S]`, from that call's results."""
    sums = np.rint(np.asarray(output, F32) * np.exp(np.asarray(lse))[..., None]).astype(np.uint8)
    bits = np.unpackbits(sums, axis=-1, bitorder="little").reshape(*sums.shape, 8)
    return bits[..., : bits_in(output.dtype)].reshape(*lse.shape, -1).transpose(0, 2, 1, 3) != 0


def check_masks(backend, seed, queries=160, keys=320, dtype=F32):
    """A tile that is wrongly classed as empty or full shows as wrong pairs.

    Each mask compares an expression with a threshold, which runs from its least value to its
    largest, so that bounds which are slightly too narrow show too.
    """
    rng = np.random.default_rng(seed)
    decks = {x: deal(rng, [own for own in EXACT if own.result == x]) for x in (I32, F32, BOOL)}
    types = [(I32, F32, F32)[n % 3] for n in range(FUNCTIONS)]
    trees = [exact_expression(rng, decks, own, rng.integers(1, 4)) for own in types]
    endings = [rng.choice(ENDINGS) if n % 3 == 2 else "positive" for n in range(FUNCTIONS)]

    def expression(n, xp, *indices):
        return getattr(xp, endings[n])(trees[n](xp, *indices)).astype(F64)

    offsets = np.array([0, 37, -200, 2**31 - 1 - queries, 2000], I32)
    b, i, j = np.ogrid[: len(offsets), :queries, :keys]
    b, i, j = b.astype(I32), (i + offsets[b]).astype(I32), j.astype(I32)
    with np.errstate(all="ignore"):
        values = [expression(n, np, b, np.int32(n), i, j) for n in range(FUNCTIONS)]
    values = np.stack([np.broadcast_to(x, (len(offsets), queries, keys)) for x in values], 1)
    ordered = np.sort(np.nan_to_num(values[..., ::3].reshape(*values.shape[:2], -1)))

    @jax.jit
    def attend(thresholds):
        def mask_mod(b, h, *rest):
            tests = [expression(n, jnp, b, h, *rest) <= thresholds[b, h] for n in range(FUNCTIONS)]
            return jnp.stack(tests)[h]

        return spell_out(backend, mask_mod, offsets, queries, keys, dtype)

    is_inexact = np.array([ending != "positive" for ending in endings])
    for share in (0, 0.1, 0.5, 0.9, 1):
        thresholds = ordered[..., int(share * (ordered.shape[-1] - 1))]
        wrong = visible_pairs(*attend(thresholds)) != (values <= thresholds[..., None, None])
        places = b, n, *_ = wrong.nonzero()
        is_tie = is_inexact[n] & np.isclose(values[places], thresholds[b, n], 1e-6, 1e-37)
        assert is_tie.all(), f"at share {share}, first at {np.transpose(places)[~is_tie][0]}"


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("seed", range(8))
def test_masks(backend, seed, x64):
    check_masks(backend, seed)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("backend", "dtype", "seed"),
    [("sm90", BF16, 20), ("sm80", F16, 21), ("sm80", F32, 22)],
    ids=str,
)
def test_masks_on_a_gpu(backend, dtype, seed, x64):
    check_masks(backend, seed, dtype=dtype)


@pytest.mark.parametrize(("queries", "dtype"), [(3, BF16), (140, F64)], ids=str)
def test_masks_with_each_width_of_strip(instruction_set, queries, dtype, x64):
    """With few queries, a strip's lanes differ in their heads too."""
    check_masks("cpu", 100 + queries, queries, 200, dtype)


@pytest.mark.backends("cpu")
def test_a_bounded_nan_is_still_hidden(backend):
    def is_visible(xp, b, h, i, j):
        return xp.minimum(load(HOLED, xp, j - i), 3) < 4

    results = spell_out(backend, functools.partial(is_visible, jnp), np.zeros(1, I32), 40, 200, F32)
    expected = is_visible(np, *np.indices((1, FUNCTIONS, 40, 200)))
    np.testing.assert_array_equal(visible_pairs(*results), expected)


def smooth_expression(rng, deck, depth):
    """A function of a module, and of the score and three weights."""
    if depth == 0:
        which = rng.integers(4)
        return lambda xp, *leaves: leaves[which]
    operation = next(deck)
    parts = [smooth_expression(rng, deck, depth - 1) for _ in operation.operands]
    return lambda xp, *x: operation.apply(xp, *(xp.sin(part(xp, *x) + 0.3) for part in parts))


@pytest.mark.heavy
@pytest.mark.backends("cpu", "sm80")
@pytest.mark.parametrize(("seed", "dtype"), [(0, F64), (1, F64), (2, F32)], ids=str)
def test_scores_and_their_gradients(backend, seed, dtype, x64):
    rng = np.random.default_rng(seed)
    deck = deal(rng, SMOOTH)
    trees = [smooth_expression(rng, deck, 3) for _ in range(FUNCTIONS)]
    query, key, value = tokens(dtype, 2, 40, 70, FUNCTIONS, size=4)
    table, cotangent = normal(6, 50, dtype), normal(4, query.shape, dtype)

    def places(b, h, i, j):
        return i - 2 * j, j + b, h + 0 * j

    def attend(query, key, value, table):
        def score_mod(score, b, h, i, j):
            leaves = [score, *(table[place] for place in places(b, h, i, j))]
            return jnp.stack([tree(jnp, *leaves) for tree in trees])[h]

        options = dict(score_mod=score_mod, scale=0.5, query_offset=0, implementation=backend)
        return jaxflash.dot_product_attention(query, key, value, **options)

    @jax.jit
    def step(*arrays):
        output, pullback = jax.vjp(attend, *arrays)
        return output, *pullback(cotangent)

    def logits(leaves):
        return np.stack([tree(np, *leaves[:, :, h]) for h, tree in enumerate(trees)], 1)

    q, k, v, do = (x.astype(F64).transpose(0, 2, 1, 3) for x in (query, key, value, cotangent))
    scores = 0.5 * q @ k.mT
    read = [load(np.arange(len(table)), np, x) for x in places(*np.indices(scores.shape))]
    leaves = np.stack([scores, *(table[x] for x in read)])
    p = scipy.special.softmax(logits(leaves), -1)
    dx = p * (do @ v.mT - np.sum(do * (p @ v), -1, keepdims=True))
    steps = 1e-7 * np.eye(4).reshape(4, 4, 1, 1, 1, 1)
    ds, *shares = (dx * (logits(leaves + x) - logits(leaves - x)) / 2e-7 for x in steps)
    expected = [x.transpose(0, 2, 1, 3) for x in (p @ v, ds @ k / 2, ds.mT @ q / 2, p.mT @ do)]
    expected.append(np.bincount(np.ravel(read), np.ravel(shares), len(table)))

    # In float64, the error is that of the differences.
    limit = 1e-7 if dtype == F64 else 1e-5
    results = jax.device_get(step(query, key, value, table))
    for actual, wanted in zip(results, expected, strict=True):
        assert np.linalg.norm(actual - wanted) <= limit * np.linalg.norm(wanted)
