"""`reshape_and_cache`, `copy_blocks` and `swap_blocks`, against loops in NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support.cases import BF16, F16, F32, F64, FP8, int32, normal, on_each_device
from tests.support.programs import collectives, lowered_text, make_mesh, run_on_eight_devices

PAGES, PAGE_SIZE, HEADS = 6, 4, 4
STRAYS = (-1, -2, -(2**31), 2**31 - 1)
SLOTS = int32(5, 23, *STRAYS, 24, 0, 5, 9, 5)
# A swap, a chain, a page onto itself, one destination twice, and a later pair that is skipped.
SOURCE = int32(0, 1, 2, 3, 5, 0, *STRAYS, PAGES, 2, 2, 2, 2, 2)
DESTINATION = int32(1, 0, 3, 4, 5, 3, 4, 4, 4, 2, 2, *STRAYS, PAGES)
BY_HEADS = P(None, None, "y")

each_dtype = pytest.mark.parametrize("dtype", [BF16, F16, F32, FP8], ids=str)
each_scatter = pytest.mark.parametrize("dtype", [F32, FP8], ids=str)  # XLA's, and the CPU's own
each_mesh = pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])


def caches(dtype, pages=PAGES, page_size=PAGE_SIZE):
    return tuple(normal(size, (pages, page_size, HEADS, size), dtype) for size in (8, 5))


def tokens(dtype, count):
    return tuple(normal(size + 9, (count, HEADS, size), dtype) for size in (8, 5))


def written(rows, cache, slots):
    flat = cache.reshape(-1, *cache.shape[2:]).copy()
    for row, slot in zip(rows, slots, strict=True):
        if 0 <= slot < len(flat):
            flat[slot] = row
    return flat.reshape(cache.shape)


def moved(origin, target, source=SOURCE, destination=DESTINATION):
    target = target.copy()
    for read, write in zip(source, destination, strict=True):
        if 0 <= read < len(origin) and 0 <= write < len(target):
            target[write] = origin[read]
    return target


def assert_same(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(np.asarray(ours, F64), theirs.astype(F64), strict=True)


def in_memory(kind, device, array):
    return jax.device_put(array, make_single_device_sharding(device, memory_kind=kind))


@on_each_device
@each_scatter
def test_a_latent_cache_is_updated_in_place(where, dtype):
    before, rows = caches(dtype, 1024)[0], tokens(F32, len(SLOTS))[0]
    descale = np.array([0.5, 1, 2, 0.25], F32) if dtype == FP8 else None

    def update(cache):
        pair = jaxflash.reshape_and_cache(rows, None, cache, None, SLOTS, descale=descale)
        return jaxflash.copy_blocks(*pair, SOURCE, DESTINATION)

    compiled = jax.jit(update, donate_argnums=0).lower(before).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < before.nbytes // 4
    after, values = compiled(before.copy())
    stored = written(rows if descale is None else rows / descale[:, None], before, SLOTS)
    assert values is None
    assert_same(after, moved(stored, stored))


@pytest.mark.covering
@on_each_device
@each_dtype
@pytest.mark.parametrize("page_size", [1, 4])
def test_reshape_and_cache(where, dtype, page_size):
    before, rows = caches(dtype, 24 // page_size, page_size), tokens(dtype, len(SLOTS))
    given = jax.device_put(before)
    after = jaxflash.reshape_and_cache(*rows, *given, SLOTS)
    assert_same(after, [written(*side, SLOTS) for side in zip(rows, before, strict=True)])
    assert_same(given, before)


@on_each_device
@pytest.mark.parametrize("count", [500, 5000])
def test_tokens_that_share_a_slot_never_mix(where, count):
    before, rows = caches(BF16), tokens(BF16, count)
    slots = np.random.default_rng(0).integers(-3, 28, count, np.int32)
    after = jaxflash.reshape_and_cache(*rows, *before, slots)
    assert_same(after, [written(*side, slots) for side in zip(rows, before, strict=True)])


@on_each_device
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("descale", [None, (0.25, np.float32([2**-9, 1, 2, 8]))])
def test_fp8_writes_scale_and_saturate(where, dtype, descale):
    before, rows = caches(FP8), [x.astype(dtype) for x in tokens(BF16, 3)]
    for side in rows:
        side[0, :, :5] = (np.inf, -np.inf, 480, -1e30, np.nan)
    slots = int32(7, 0, 12)
    after = jaxflash.reshape_and_cache(*rows, *before, slots, descale=descale)
    for side, factor in enumerate(descale or (1, 1)):
        stored = np.clip(rows[side].astype(F64) / np.reshape(factor, (-1, 1)), -448, 448)
        assert_same(after[side], written(stored.astype(FP8), before[side], slots))


@on_each_device
@each_dtype
def test_copy_blocks(where, dtype):
    before = caches(dtype)
    given = jax.device_put(before)
    after = jaxflash.copy_blocks(*given, SOURCE, DESTINATION)
    assert_same(after, [moved(cache, cache) for cache in before])
    assert_same(given, before)


@pytest.mark.usual(
    "device-device-bfloat16",
    "device-pinned_host-float8_e4m3fn",
    "pinned_host-device-bfloat16",
    "pinned_host-pinned_host-float8_e4m3fn",
)
@on_each_device
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
@pytest.mark.parametrize("source_memory", ["device", "pinned_host"])
@pytest.mark.parametrize("destination_memory", ["device", "pinned_host"])
def test_swap_blocks(where, device, dtype, source_memory, destination_memory):
    origin, target = caches(dtype)[0], normal(1, (PAGES - 1, PAGE_SIZE, HEADS, 8), dtype)
    given = in_memory(source_memory, device, origin), in_memory(destination_memory, device, target)
    after = jaxflash.swap_blocks(*given, SOURCE, DESTINATION)
    assert after.sharding.memory_kind == destination_memory
    assert_same(after, moved(origin, target))
    assert_same(given, (origin, target))
    assert_same(jaxflash.swap_blocks(*given, int32(-1), int32(0)), target)


@pytest.mark.covering
@on_each_device
@pytest.mark.parametrize("dtype", [BF16, F32, FP8], ids=str)
@pytest.mark.parametrize("direction", ["out", "in"])
def test_only_listed_pages_of_a_host_cache_travel(where, device, dtype, direction):
    host, local = (normal(pages, (pages, 16, HEADS, 64), dtype) for pages in (256, 128))
    placed = in_memory("pinned_host", device, host), in_memory("device", device, local)
    step = 1 if direction == "in" else -1
    pairs = int32(100, 3, -1), int32(7, 90, 8)
    swap = jax.jit(jaxflash.swap_blocks, donate_argnums=1).lower(*placed[::step], *pairs).compile()
    memory = swap.memory_analysis()
    assert memory.temp_size_in_bytes + memory.host_temp_size_in_bytes < local.nbytes // 4
    assert_same(swap(*placed[::step], *pairs), moved(*(host, local)[::step], *pairs))


def test_wide_types(x64):
    before, rows = caches(F64), tokens(F64, 3)
    slots = jnp.array([2**32 + 1, 3, 2 - 2**32], np.int64)
    expected = [written(*side, [-1, 3, -1]) for side in zip(rows, before, strict=True)]
    assert_same(jaxflash.reshape_and_cache(*rows, *before, slots), expected)
    expected = [moved(cache, cache, [3], [0]) for cache in before]
    assert_same(jaxflash.copy_blocks(*before, slots, np.arange(3) - 1), expected)


@pytest.mark.parametrize(("pages", "count"), [(0, 2), (PAGES, 0)])
def test_nothing_to_write(pages, count):
    before, indices = caches(F32, pages), np.zeros(count, np.int32)
    assert_same(jaxflash.reshape_and_cache(*tokens(F32, count), *before, indices), before)
    assert_same(jaxflash.copy_blocks(*before, indices, indices), before)
    other = caches(F32)[0]
    assert_same(jaxflash.swap_blocks(before[0], other, indices, indices), other)


def update(pair, rows, spare):
    """All three, one after another."""
    pair = jaxflash.reshape_and_cache(*rows, *pair, SLOTS)
    keys, values = jaxflash.copy_blocks(*pair, SOURCE, DESTINATION)
    return jaxflash.swap_blocks(spare, keys, int32(1, 9999), int32(2, 0)), values


def updated(pair, rows, spare):
    pair = [written(*side, SLOTS) for side in zip(rows, pair, strict=True)]
    keys, values = (moved(cache, cache) for cache in pair)
    return moved(spare, keys, [1], [2]), values


def arguments(dtype, pages=1024):
    return caches(dtype, pages), tokens(dtype, len(SLOTS)), caches(dtype, 3, PAGE_SIZE)[0][::-1]


def assert_in_place(compiled, pair, shards=1):
    memory, smaller = compiled.memory_analysis(), pair[1].nbytes // shards
    assert memory.alias_size_in_bytes >= (pair[0].nbytes + pair[1].nbytes) // shards
    assert memory.temp_size_in_bytes < smaller // 2
    assert not re.search(
        rf"\[(\d+,)?{pair[0].shape[-4]},[\d,]*\]\S* copy(-start)?\(", compiled.as_text()
    )


@pytest.mark.covering
@on_each_device
@each_dtype
@pytest.mark.parametrize("steps", [1, 3], ids=["once", "loop"])
def test_a_donated_cache_is_never_copied(where, dtype, steps):
    pair, rows, spare = arguments(dtype)

    def repeat(pair, rows, spare):
        return jax.lax.fori_loop(0, steps, lambda _, pair: update(pair, rows, spare), pair)

    compiled = jax.jit(repeat, donate_argnums=0).lower(pair, rows, spare).compile()
    assert_in_place(compiled, pair)
    expected = functools.reduce(lambda pair, _: updated(pair, rows, spare), range(steps), pair)
    assert_same(compiled(pair, rows, spare), expected)


@on_each_device
@each_dtype
@pytest.mark.parametrize("memory", ["device", "pinned_host"])
def test_a_loop_reads_only_listed_pages_of_a_constant_cache(where, device, dtype, memory):
    origin, target = caches(dtype, 4096)[0], caches(dtype)[0]

    def repeat(origin, target):
        def step(page, target):
            return jaxflash.swap_blocks(origin, target, 1000 * page[None], page[None])

        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(3), step, target)

    given = in_memory(memory, device, origin), in_memory("device", device, target)
    compiled = jax.jit(repeat).lower(*given).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < origin.nbytes // 4
    assert_same(compiled(*given), moved(origin, target, [0, 1000, 2000], [0, 1, 2]))


def compile_sharded(kind, dtype, devices=None):
    mesh = make_mesh("auto" if kind == "manual" else kind, devices, x=2, y=4)
    specs = (BY_HEADS, BY_HEADS), (P(None, "y"), P(None, "y")), BY_HEADS
    function = update
    if kind == "manual":
        function = jax.shard_map(update, mesh=mesh, in_specs=specs, out_specs=BY_HEADS)
    types = jax.tree.map(
        lambda x, spec: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)),
        arguments(dtype),
        specs,
    )
    compiled = jax.jit(function, donate_argnums=0).lower(*types).compile()
    assert collectives(compiled.as_text()) == []
    assert_in_place(compiled, arguments(dtype)[0], shards=4)
    return compiled


@pytest.mark.covering
@each_mesh
@each_dtype
def test_a_cache_sharded_over_heads_is_never_copied(kind, dtype):
    compiled, given = compile_sharded(kind, dtype), arguments(dtype)
    assert_same(compiled(*jax.device_put(given, compiled.input_shardings[0])), updated(*given))


def test_heads_that_a_shard_map_leaves_to_the_compiler():
    mesh, given = make_mesh("auto", x=2, y=4), arguments(FP8)
    whole, rows = (NamedSharding(mesh, spec) for spec in (P(None, None, ("x", "y")), P(None, "x")))
    given = jax.tree.map(lambda x: np.concatenate([x, -x], -2), given)
    cache, row = P(None, None, "x"), P(None, "x")
    function = jax.shard_map(
        update, mesh=mesh, in_specs=(cache, row, cache), out_specs=cache, axis_names={"x"}
    )
    placed = jax.device_put(given, (whole, rows, whole))
    compiled = jax.jit(function, donate_argnums=0).lower(*placed).compile()
    assert collectives(compiled.as_text()) == []
    assert_in_place(compiled, given[0], shards=8)
    assert_same(compiled(*placed), updated(*given))


@pytest.mark.gpu
def test_sharded_updates_compile_for_eight_gpus():
    code = f"""import {__name__} as t
for kind in ("auto", "explicit", "manual"):
    for dtype in (t.BF16, t.FP8):
        print(bool(t.compile_sharded(kind, dtype, devices)))"""
    assert run_on_eight_devices("cuda", code).split() == ["True"] * 6


@pytest.mark.covering
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("count", [8, 1024])
@pytest.mark.parametrize("spec", [BY_HEADS, P("x"), P()], ids=["heads", "pages", "replicated"])
@each_scatter
def test_tokens_sharded_unlike_the_cache(kind, count, spec, dtype):
    mesh, before, rows = make_mesh(kind, x=2, y=4), caches(dtype), tokens(dtype, count)
    slots = np.resize(SLOTS, count)
    pair = jax.device_put(before, NamedSharding(mesh, spec))
    given = jax.device_put((*rows, slots, SOURCE, DESTINATION), NamedSharding(mesh, P("x")))
    pair = jaxflash.reshape_and_cache(*given[:2], *pair, given[2])
    expected = [written(*side, slots) for side in zip(rows, before, strict=True)]
    assert_same(jaxflash.copy_blocks(*pair, *given[3:]), [moved(x, x) for x in expected])


@pytest.mark.covering
@each_mesh
@each_scatter
def test_a_sharded_cache_goes_to_the_host_and_back(kind, dtype):
    mesh, cache = make_mesh("auto" if kind == "manual" else kind, x=2, y=4), caches(dtype)[0]
    local = jax.device_put(cache, NamedSharding(mesh, BY_HEADS))
    host = jax.device_put(np.zeros_like(cache), local.sharding.with_memory_kind("pinned_host"))
    swap = functools.partial(jaxflash.swap_blocks, source=SOURCE, destination=DESTINATION)
    if kind == "manual":
        swap = jax.jit(jax.shard_map(swap, mesh=mesh, in_specs=BY_HEADS, out_specs=BY_HEADS))
    host = swap(local, host)
    assert host.sharding.memory_kind == "pinned_host"
    assert_same(swap(host, local), moved(moved(cache, np.zeros_like(cache)), cache))


@pytest.mark.covering
@each_scatter
@pytest.mark.parametrize("kind", [None, "auto", "explicit", ("explicit", "auto")], ids=str)
def test_vmap_over_layers(kind, dtype):
    layers = [arguments(dtype), jax.tree.map(np.negative, arguments(dtype))]
    stacked = jax.tree.map(lambda *x: np.stack(x), *layers)
    if kind:
        mesh = make_mesh(kind, x=2, y=4)
        whole, rows = (NamedSharding(mesh, P("x", *spec)) for spec in (BY_HEADS, (None, "y")))
        stacked = jax.device_put(stacked, (whole, rows, whole))
    compiled = jax.jit(jax.vmap(update), donate_argnums=0).lower(*stacked).compile()
    assert collectives(compiled.as_text()) == []
    assert_in_place(compiled, stacked[0], shards=8 if kind else 1)
    expected = jax.tree.map(lambda *x: np.stack(x), *(updated(*x) for x in layers))
    assert_same(compiled(*stacked), expected)


@each_scatter
def test_vmap_over_slots(dtype):
    pair, rows, slots = caches(dtype), tokens(dtype, len(SLOTS)), np.stack([SLOTS, SLOTS[::-1]])
    actual = jax.vmap(lambda own: jaxflash.reshape_and_cache(*rows, *pair, own), 1)(slots.T)
    sides = zip(rows, pair, strict=True)
    assert_same(actual, [np.stack([written(*side, own) for own in slots]) for side in sides])


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_gradients_follow_the_pages(dtype):
    origin, target = caches(dtype)[0], normal(1, (PAGES, PAGE_SIZE, HEADS, 8), dtype)
    swap = functools.partial(jaxflash.swap_blocks, source=int32(1, 2), destination=int32(4, -1))
    first, second = jax.vjp(swap, origin, target)[1](target)
    zeros = np.zeros_like(target)
    assert_same((first, second), (moved(target, zeros, [4], [1]), moved(zeros, target, [0], [4])))


@each_dtype
def test_a_gpu_takes_the_scatter_of_xla(dtype):
    assert "custom_call" not in lowered_text(update, *arguments(dtype))


@pytest.mark.covering
@each_scatter
@pytest.mark.parametrize("platforms", [["cpu"], ["cuda", "cpu"]], ids="+".join)
def test_export_with_any_number_of_tokens(platforms, dtype):
    pair, (count,) = caches(dtype), jax.export.symbolic_shape("count")
    rows = [jax.ShapeDtypeStruct((count, *cache.shape[2:]), dtype) for cache in pair]
    slots = jax.ShapeDtypeStruct((count,), np.int32)
    export = jax.export.export(jax.jit(jaxflash.reshape_and_cache), platforms=platforms)
    exported, rows = export(*rows, *pair, slots), tokens(dtype, len(SLOTS))
    expected = [written(*side, SLOTS) for side in zip(rows, pair, strict=True)]
    assert_same(exported.call(*rows, *pair, SLOTS), expected)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_export_of_a_sharded_cache(kind):
    mesh, given = make_mesh(kind, x=2, y=4), arguments(FP8, PAGES)
    whole, rows = (NamedSharding(mesh, spec) for spec in (BY_HEADS, P(None, "y")))
    placed = jax.device_put(given, (whole, rows, whole))
    assert_same(jax.export.export(jax.jit(update))(*placed).call(*placed), updated(*given))
