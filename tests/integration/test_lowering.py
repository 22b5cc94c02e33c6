"""What a call becomes on CUDA, read from the lowered program. No GPU is needed."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Type

import jaxflash
from jaxflash._native import calls, gpus, loader
from tests.support.cases import BF16, F32, F64, FP8, TOKENS, check, normal, tokens
from tests.support.programs import lowered_text, native_calls


def gpu(capability, kind="Test GPU"):
    return SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Sets the GPUs that jaxflash finds, and those it was built for. At first there are none."""

    def set_up(devices, built=()):
        monkeypatch.setattr(gpus, "local", lambda: devices)
        monkeypatch.setattr(loader, "cuda_architectures", lambda: built)

    set_up([])
    return set_up


def types(batch=2, queries=1000, keys=None, heads=8, key_heads=None, size=128, dtype=BF16):
    key = Type((batch, keys or queries, key_heads or heads, size), dtype)
    return dict(query=Type((batch, queries, heads, size), dtype), key=key, value=key)


def training_text(arrays, wanted=TOKENS, platform="cuda", **options):
    def step(arrays, cotangent):
        def attention(moving):
            return jaxflash.dot_product_attention(**(arrays | moving), **options)

        output, pullback = jax.vjp(attention, {name: arrays[name] for name in wanted})
        return output, pullback(cotangent)

    query = arrays["query"]
    cotangent = Type((*query.shape[:-1], arrays["value"].shape[-1]), query.dtype)
    return lowered_text(step, arrays, cotangent, platform=platform)


def operations(text):
    """Without the barriers, which only guide the compiler and launch nothing."""
    return re.findall(r"stablehlo\.(?!optimization_barrier)(\w+)", text)


def largest_array(text):
    shapes = re.findall(r"tensor<((?:\d+x)+)", text)
    return max(np.prod([int(size) for size in shape.split("x")[:-1]]) for shape in shapes)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("size", [64, 96, 128, 256])
def test_plain_training_is_two_calls_and_nothing_else(size, is_causal):
    text = training_text(types(size=size), is_causal=is_causal)
    assert operations(text) == ["custom_call"] * 2
    forward, backward = native_calls(text)
    assert list(forward.operands) == ["query", "key", "value"]
    saved = ["output", "lse", "output_remainder", "lse_remainder"]
    assert list(forward.results) == [*saved, "workspace"]
    assert list(backward.operands) == [*forward.operands, *saved, "output_cotangent"]
    assert forward.results["workspace"] == "2048xui8"
    assert backward.results["workspace"] == f"{2048 + 2 * 8 * (1000 * 4 + 8)}xui8"
    assert forward.attributes["window_right"] == ("0" if is_causal else str(2**40))
    accumulator = f"2x8x1008x{size}xf32" if size <= 128 else None
    assert backward.results.get("query_accumulator") == accumulator


@pytest.mark.parametrize(
    ("size", "length", "options", "is_fused"),
    [
        (256, 1024, {}, True),
        (256, 1024, dict(is_causal=True), False),
        (256, 4096, dict(is_causal=True), True),
        (256, 4096, dict(local_window_size=(512, 0)), False),
        (128, 1024, dict(is_causal=True), True),
    ],
)
def test_only_long_backward_passes_are_fused_at_wide_heads(size, length, options, is_fused):
    backward = native_calls(training_text(types(1, length, size=size), **options))[1]
    assert ("query_accumulator" in backward.results) == is_fused


def test_inference_is_one_call_and_nothing_else():
    text = lowered_text(jaxflash.dot_product_attention, *types().values())
    assert operations(text) == ["custom_call"]


@pytest.mark.parametrize(
    "arrays, options",
    [
        ({}, dict(local_window_size=(255, 0), softcap=30.0, query_offset=5)),
        ({}, dict(deterministic_backward=True)),
        (dict(bias=Type((1, 8, 1000, 1000), BF16)), {}),
        (dict(bias=Type((2, 1, 1, 1000), F32)), {}),
        (dict(mask=Type((1, 1, 1000, 1000), bool)), {}),
        (dict(segment_ids=Type((2, 1000), np.int32)), {}),
        (dict(key_value_seq_lengths=Type((2,), np.int32)), {}),
    ],
)
def test_masks_and_biases_add_no_operation(arrays, options):
    assert operations(training_text(types() | arrays, **options)) == ["custom_call"] * 2


@pytest.mark.parametrize(
    "arrays, forward, backward",
    [
        (types(), 0, 0),
        (types(dtype=F32, size=3), 3, 5),
        (types() | dict(mask=Type((1000,), bool), bias=Type((1000,), BF16)), 2, 2),
    ],
)
def test_barriers_follow_each_call_and_precede_what_may_be_misaligned(arrays, forward, backward):
    found = re.findall(r"stablehlo\.(custom_call|optimization_barrier)", training_text(arrays))
    barrier, call = ["optimization_barrier"], ["custom_call", "optimization_barrier"]
    assert found == barrier * forward + call + barrier * backward + call


def test_cotangent_of_the_residual_is_passed_only_when_it_is_used():
    def calls_for(index):
        def loss(*arrays):
            return jaxflash.dot_product_attention(*arrays, return_residual=True)[index].sum()

        return native_calls(lowered_text(jax.grad(loss), *types().values()))

    assert "lse_cotangent" not in calls_for(0)[1].operands
    assert calls_for(1)[1].operands["lse_cotangent"] == "2x8x1000xf32"


SCORE_ARRAYS = dict(
    bias=Type((1, 8, 1000, 1000), BF16),
    scale=Type((), F32),
    sinks=Type((8,), F32),
    alibi_slopes=Type((8,), F32),
)
KEY_GRADIENTS = ["key_gradient", "value_gradient"]
SCRATCH = ["workspace", "query_accumulator"]


@pytest.mark.parametrize(
    "wanted, results",
    [
        (["query"], ["query_gradient", "workspace"]),
        (["value"], [*KEY_GRADIENTS, "workspace"]),
        (["bias"], ["bias_gradient", "workspace"]),
        (["scale"], ["scale_gradient", "workspace"]),
        ([*TOKENS, "sinks"], ["query_gradient", *KEY_GRADIENTS, *SCRATCH]),
        ([*TOKENS, "bias"], ["query_gradient", *KEY_GRADIENTS, "bias_gradient", *SCRATCH]),
    ],
)
def test_only_wanted_gradients_are_computed(wanted, results):
    text = training_text(types() | SCORE_ARRAYS, wanted)
    assert list(native_calls(text)[1].results) == results
    assert "dot_general" not in operations(text)


def test_gradients_that_are_thrown_away_are_not_computed():
    def query_gradient(arrays):
        loss = lambda arrays: jaxflash.dot_product_attention(**arrays).sum()  # noqa: E731
        return jax.grad(loss)(arrays)["query"]

    text = lowered_text(query_gradient, types() | SCORE_ARRAYS)
    assert list(native_calls(text)[1].results) == ["query_gradient", "workspace"]
    assert "dot_general" not in operations(text)


@pytest.mark.parametrize("bias_batch, is_fused", [(2, True), (1, False)])
def test_deterministic_gradient_of_a_broadcast_bias_avoids_the_kernel(bias_batch, is_fused):
    arrays = types(size=8) | dict(bias=Type((bias_batch, 8, 1000, 1000), F32))
    text = training_text(arrays, [*TOKENS, "bias"], deterministic_backward=True)
    backward = native_calls(text)[1]
    assert backward.attributes["deterministic"] == "true"
    assert ("bias_gradient" in backward.results) == is_fused
    assert largest_array(text) == bias_batch * 8 * 1000 * 1000


@pytest.mark.parametrize(
    "batch, keys, parts", [(2, 8192, 4), (1, 8192, 8), (1, 8000, 16), (1, 128, 32)]
)
def test_key_gradients_have_enough_heads_to_fill_the_gpu(batch, keys, parts):
    backward = native_calls(training_text(types(batch, keys, heads=32, key_heads=4)))[1]
    assert backward.operands["key"] == f"{batch}x{keys}x4x128xbf16"
    assert backward.results["key_gradient"] == f"{batch}x{keys}x{parts}x128xbf16"


@pytest.mark.parametrize("dtype, padded", [(BF16, "40xbf16"), (F32, "36xf32")])
def test_only_narrow_types_pad_the_head_size_and_get_an_accumulator(dtype, padded):
    forward, backward = native_calls(training_text(types(size=36, dtype=dtype)))
    assert forward.operands["key"] == backward.results["key_gradient"] == f"2x1000x8x{padded}"
    assert float(forward.attributes["scale"]) == pytest.approx(1 / 6)
    assert ("query_accumulator" in backward.results) == (dtype == BF16)


def test_padding_and_sums_around_the_cuda_call_give_right_values(monkeypatch):
    """The CPU's kernels stand in for the GPU's. Repeating the keys gives their gradient G heads."""
    run, call = calls.run, calls._call

    def on_cpu(target, buffers, results, *others):
        assert buffers["query"].shape[-1] == 16 and buffers["value"].shape[-1] == 24
        if "key_gradient" in results:
            buffers = buffers | {name: jnp.repeat(buffers[name], 3, 2) for name in ("key", "value")}
        results = {name: array for name, array in results.items() if name not in SCRATCH}
        return call(target, buffers, results, *others)

    monkeypatch.setattr(calls, "run", lambda kind, _, *rest: run(kind, "cuda", *rest))
    monkeypatch.setattr(calls, "_call", on_cpu)
    arrays = tokens(BF16, queries=150, keys=170, heads=6, key_heads=2, size=13, value_size=21)
    bias = normal(7, (1, 6, 150, 170), BF16)
    check("cpu", *arrays, bias=bias, wrt=(*TOKENS, "bias"), deterministic_backward=True)


def test_workspace_holds_every_term(x64):
    arrays = types(queries=100, keys=130, dtype=F64) | dict(
        mask=Type((2, 1, 100, 130), bool),
        segment_ids=(Type((2, 100), np.int32), Type((2, 130), np.int32)),
    )
    forward, backward = native_calls(training_text(arrays))
    size = 2048 + 17 * 2 * 230 + 16 * 2 + 2 * 2 * 3
    query, key, value = (8 * np.prod(arrays[name].shape) for name in ("query", "key", "value"))
    lse, progress = 2 * 8 * 100 * 8, 2 * 8 * 8
    copies = 1024 + 2 * query + key + lse
    assert forward.results["workspace"] == f"{size + 1024 + key + value}xui8"
    assert backward.results["workspace"] == f"{size + lse + progress + copies}xui8"


@pytest.mark.parametrize("bias_batch, mask_batch", [(1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("bias_axes", [(None, None), (0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("mask_axes", [(None, None), (0, None), (None, 0)])
def test_nested_vmap_never_expands_the_bias_or_the_mask(
    bias_axes, mask_axes, bias_batch, mask_batch
):
    def pairs(axes, batch, dtype):
        mapped = [size for size, axis in zip((3, 5), axes, strict=True) if axis is not None]
        return Type((*mapped, batch, 1, 512, 512), dtype)

    function = jaxflash.dot_product_attention
    for bias_axis, mask_axis in reversed(list(zip(bias_axes, mask_axes, strict=True))):
        function = jax.vmap(function, (0, 0, 0, bias_axis, mask_axis))
    query = Type((3, 5, 2, 512, 1, 8), BF16)
    bias, mask = pairs(bias_axes, bias_batch, BF16), pairs(mask_axes, mask_batch, bool)
    gradient = jax.grad(lambda query, *rest: function(query, query, query, *rest).sum(), (0, 1))
    forward, backward = native_calls(lowered_text(gradient, query, bias, mask))
    for buffer, array in [
        (forward.operands["bias"], bias),
        (backward.operands["mask"], mask),
        (backward.results["bias_gradient"], bias),
    ]:
        assert buffer.startswith(f"{array.size // 512**2}x1x512x512x")


def test_varlen_passes_shifts_only_when_positions_matter():
    query, offsets = Type((4096, 8, 128), BF16), Type((9,), np.int32)

    def operands(function):
        return native_calls(lowered_text(function, query, offsets, offsets))[0].operands

    def varlen(query, *offsets, **options):
        return jaxflash.varlen_attention(query, query, query, *offsets, **options)

    assert "query_shifts" in operands(lambda q, a, b: varlen(q, a, b, is_causal=True))
    assert "query_shifts" not in operands(lambda q, a, b: varlen(q, a, a, is_causal=True))
    assert "query_shifts" not in operands(varlen)


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_platforms_without_kernels_get_plain_jax(platform):
    found = operations(training_text(types(), platform=platform))
    assert "dot_general" in found and "custom_call" not in found


@pytest.mark.parametrize(
    "implementation, platform", [("sm90", "cpu"), ("sm80", "cpu"), ("cpu", "cuda")]
)
def test_forced_implementation_on_the_wrong_platform(implementation, platform):
    with pytest.raises(ValueError, match=f'"{implementation}" needs .* runs on {platform}'):
        training_text(types(), platform=platform, implementation=implementation)


def test_head_size_beyond_the_gpu_kernels():
    with pytest.raises(ValueError, match=r'head size 584.* 1 to 576.*implementation="xla"'):
        training_text(types(size=584))
    with pytest.raises(ValueError, match=r"value has head size 520.* 1 to 512"):
        training_text(types(size=520))
    assert len(native_calls(training_text(types(size=584), platform="cpu"))) == 2


@pytest.mark.parametrize("implementation", ["sm90", "sm80"])
@pytest.mark.parametrize("sizes", [(264, 64), (64, 264), (576, 512)], ids=str)
def test_large_heads_have_no_accumulator_and_blocks_of_64_keys(implementation, sizes):
    arrays = types(queries=4096, heads=16, key_heads=2, size=sizes[0])
    arrays["value"] = Type((2, 4096, 2, sizes[1]), BF16)
    _, backward = native_calls(training_text(arrays, implementation=implementation))
    assert "query_accumulator" not in backward.results
    assert backward.results["key_gradient"] == f"2x4096x4x{sizes[0]}xbf16"


@pytest.mark.parametrize(
    ("size", "is_invariant", "is_fused"),
    [(256, False, True), (264, False, False), (64, True, False)],
)
def test_which_tangents_are_fused(size, is_invariant, is_fused):
    def attention(arrays):
        return jaxflash.dot_product_attention(**arrays, batch_invariant=is_invariant)

    text = lowered_text(lambda x: jax.jvp(attention, (x,), (x,)), types(size=size))
    assert (loader.TANGENT_TARGET in text) == is_fused


@pytest.mark.parametrize("is_invariant", [False, True])
def test_both_passes_are_told_of_invariance_only_if_it_is_wanted(is_invariant):
    found = native_calls(training_text(types(), batch_invariant=is_invariant))
    told = [call.attributes.get("batch_invariant") for call in found]
    assert told == ["true" if is_invariant else None] * 2


def test_invariance_widens_fp8():
    def attention(arrays):
        return jaxflash.dot_product_attention(**arrays, batch_invariant=True)

    (call,) = native_calls(lowered_text(attention, types(dtype=FP8)))
    assert call.operands["query"].endswith("bf16")


def test_invariance_never_falls_back_to_plain_jax():
    with pytest.raises(ValueError, match="batch_invariant=True needs jaxflash's own kernels"):
        training_text(types(), platform="tpu", batch_invariant=True)


@pytest.mark.parametrize(
    "capability, built, dtype, message",
    [
        ("9.0", (), BF16, "Run: JAXFLASH_CUDA_ARCHS=90 .*pip install"),
        ("9.0", (80,), F32, "Run: JAXFLASH_CUDA_ARCHS=80,90 "),
        ("8.0", (86,), F32, "Run: JAXFLASH_CUDA_ARCHS=86,80 "),
        ("12.0", (80, 100), BF16, "Run: JAXFLASH_CUDA_ARCHS=80,100,120 "),
        ("13.0", (), BF16, "Run: JAXFLASH_CUDA_ARCHS=120 "),
        ("7.5", (80,), F32, 'need 8.0 or later.*implementation="xla"'),
    ],
)
def test_unfit_gpu_is_an_error_with_the_remedy(machine, capability, built, dtype, message):
    device = gpu(capability)
    machine([device], built)
    with pytest.raises(RuntimeError, match=message):
        training_text(types(dtype=dtype))
    with pytest.raises(RuntimeError, match=message):
        jaxflash.describe_backend(dtype, device)
    assert native_calls(training_text(types(dtype=dtype), implementation="xla")) == []


@pytest.mark.parametrize("capability, built", [("8.6", 80), ("10.3", 100), ("13.0", 90)])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_other_gpus_run_unless_hopper_is_forced(machine, capability, built, dtype):
    machine([gpu(capability)], (built,))
    assert len(native_calls(training_text(types(dtype=dtype)))) == 2
    with pytest.raises(RuntimeError, match=r'"sm90" needs compute capability 9.0'):
        training_text(types(dtype=dtype), implementation="sm90")


@pytest.mark.parametrize(
    "capability, implementation, architecture, is_fused",
    [
        ("9.0", None, 0, False),
        ("9.0", "sm90", 90, False),
        ("9.0", "sm80", 80, True),
        ("8.0", None, 0, True),
    ],
)
def test_only_portable_kernels_fuse_wide_heads_with_options(
    machine, capability, implementation, architecture, is_fused
):
    machine([gpu(capability)], (80, 90))
    text = training_text(types(size=256), implementation=implementation, softcap=30.0)
    assert text.count(f"architecture = {architecture} :") == 2
    assert ("query_accumulator" in native_calls(text)[1].results) == is_fused


def test_an_old_gpu_beside_a_fit_one_is_no_obstacle(machine):
    machine([gpu("7.5"), gpu("9.0")], (90,))
    assert len(native_calls(training_text(types()))) == 2


def test_describe_backend(machine):
    hopper, ampere = gpu("9.0", "H100"), gpu("8.0", "A100")
    machine([hopper, ampere], (80, 90))
    assert jaxflash.describe_backend(BF16, ampere) == "sm80 (A100)"
    assert jaxflash.describe_backend(jnp.float16, hopper) == "sm90 (H100)"
    assert jaxflash.describe_backend(F32, hopper) == "cuda, float32 at full precision (H100)"
    assert re.fullmatch(r"cpu \(\w+\)", jaxflash.describe_backend())
    tpu = SimpleNamespace(platform="tpu", device_kind="TPU v5")
    assert jaxflash.describe_backend(device=tpu) == "xla (plain JAX on TPU v5)"
    with pytest.raises(TypeError, match=r"describe_backend\(device="):
        jaxflash.describe_backend(jax.devices("cpu")[0])
    with pytest.raises(TypeError, match=r"device must be one of jax.devices\(\), or None, got 0"):
        jaxflash.describe_backend(device=0)
