"""The generation example, on a tiny random GPT-2 and Llama, and on the real GPT-2."""

import importlib
import json
import re
import shutil

import jax
import numpy as np
import pytest

from tests.tooling.test_examples import EXAMPLES, output_of, started

huggingface_hub = pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.numpy")
tokenizers = pytest.importorskip("tokenizers")

LETTERS = " abcdefghijklmnopqrstuvwxyz"
PROMPTS = ["the cat sat on a", "the cat sat by the door all day", "the cat sat up"]
WIDTH, POSITIONS = 128, 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokens are letters. Its weights are large enough for each to depend on all before it."""
    folder, random = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    config = dict(model_type="gpt2", n_layer=2, n_head=2, n_embd=WIDTH, n_positions=POSITIONS)
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = {letter: index for index, letter in enumerate(LETTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))

    weights = {
        "wte.weight": random.normal(0, 0.1, (len(LETTERS), WIDTH)),
        "wpe.weight": random.normal(0, 0.1, (POSITIONS, WIDTH)),
    }
    linear = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name in ("ln_f", "h.0.ln_1", "h.0.ln_2", "h.1.ln_1", "h.1.ln_2"):
        weights |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    for layer in range(2):
        for name, (rows, columns) in linear.items():
            matrix = random.normal(0, 0.15, (rows * WIDTH, columns * WIDTH))
            weights[f"h.{layer}.{name}.weight"] = matrix
            weights[f"h.{layer}.{name}.bias"] = random.normal(0, 0.1, columns * WIDTH)
    weights = {f"transformer.{name}": x.astype(np.float32) for name, x in weights.items()}
    safetensors.save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def llama(folder, tmp_path_factory):
    """With grouped heads that do not fill its width, scaled RoPE and an output layer of its own."""
    llama, random = tmp_path_factory.mktemp("llama"), np.random.default_rng(0)
    shutil.copy(folder / "tokenizer.json", llama)
    rope = dict(factor=4, low_freq_factor=1, high_freq_factor=4, rope_type="llama3")
    config = dict(
        model_type="llama",
        vocab_size=len(LETTERS),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        rope_theta=100,
        rope_scaling=rope | dict(original_max_position_embeddings=32),
    )
    (llama / "config.json").write_text(json.dumps(config))
    shapes = {"model.embed_tokens": (len(LETTERS), 32), "lm_head": (len(LETTERS), 32)}
    shapes["model.norm"] = (32,)
    for layer in range(2):
        parts = dict(input_layernorm=(32,), post_attention_layernorm=(32,))
        attention = dict(q=(64, 32), k=(32, 32), v=(32, 32), o=(32, 64))
        parts |= {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
        mlp = dict(gate=(48, 32), up=(48, 32), down=(32, 48))
        parts |= {f"mlp.{name}_proj": shape for name, shape in mlp.items()}
        shapes |= {f"model.layers.{layer}.{part}": shape for part, shape in parts.items()}
    weights = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    safetensors.save_file(weights, llama / "model.safetensors")
    return llama


@pytest.fixture
def example(monkeypatch):
    """The script as a module, under JAX's default promotion."""
    monkeypatch.syspath_prepend(EXAMPLES)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield importlib.import_module("generate")


def continuations(output):
    return re.findall(r"^  -> ['\"](.*)['\"]$", output, re.MULTILINE)


@pytest.fixture
def generate(example, folder, capsys):
    def run(*flags, prompts=PROMPTS):
        example.main([*prompts, "--model", str(folder), "--tokens", "12", *map(str, flags)])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_greedy_tokens_equal_those_without_a_cache(folder, platform):
    flags = "--model", folder, "--tokens", 20, "--page-size", 8, "--check"
    with started("generate.py", *PROMPTS, *flags, platform=platform) as process:
        output = output_of(process)
    assert "Prompts:   16, 31, 14 tokens, the first 12 in common" in output
    assert "Cache:     15 pages of 8 tokens" in output  # 5, 7 and 5, of which the first is shared
    assert "all 60 tokens equal jax.nn's" in output
    assert len(set("".join(continuations(output)))) > 5
    assert len(set(continuations(output))) == 3
    assert "donated" not in output


@pytest.mark.usual("a", "same")
@pytest.mark.parametrize(
    "prompts", [PROMPTS, ["a", "b"], ["same", "same"], ["alone"]], ids=lambda prompts: prompts[0]
)
def test_prefixes_of_whole_pages_or_of_nothing(generate, prompts):
    output = generate("--check", "--page-size", 4, prompts=prompts)
    assert f"all {12 * len(prompts)} tokens equal" in output


def test_the_check_notices_a_page_that_is_not_copied(generate, monkeypatch):
    monkeypatch.setattr("common.steps.copy_pages", lambda caches, source, destination: caches)
    with pytest.raises(SystemExit, match=r"of prompt 2 differs from jax\.nn's"):
        generate("--check")


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_llama_samples_with_the_bits_of_training(generate, llama, on_gpu):
    output = generate("--model", llama, "--dtype", "float32", "--check-invariance")
    # as `transformers` generates them
    assert continuations(output) == ["qqqqqqqqqgoo", "mctbqtmywqqq", "x qqqqqqqqgw"]
    assert f"all {16 + 31 + 14 + 3 * 11} positions equals the training pass's" in output


def test_the_check_of_invariance_notices_one_bit(example, generate, llama, monkeypatch):
    def flip_and_check(sampler, check=example.check_invariance):
        _, layers = sampler.history[-1]
        *inputs, output = layers[1]
        layers[1] = *inputs, output.copy()
        layers[1][3].view(np.uint32)[2, 3, 5] ^= 1
        check(sampler)

    monkeypatch.setattr(example, "check_invariance", flip_and_check)
    with pytest.raises(SystemExit, match="layer 1, attention at position 24 of prompt 3 differs"):
        generate("--model", llama, "--dtype", "float32", "--check-invariance")


def test_drafts_follow_the_longest_matches_and_then_the_latest(example):
    draft = importlib.import_module("common.drafts").draft
    tree = draft([1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 0, 1, 2], 9)
    assert tree.tokens == [2, 3, 4, 5, 6, 7, 8, 0, 1, 2]
    assert tree.parents == [-1, 0, 1, 2, 3, 4, 5, 1, 7, 8]
    assert tree.depths == [0, 1, 2, 3, 4, 5, 6, 2, 3, 4]
    assert tree.accepted([3, 0, 5, 6, 7, 8, 9, 1, 4, 3]) == [0, 1, 7, 8]
    assert draft([7], 2) == ([7, 7, 7], [-1, 0, 0], [0, 1, 1])


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_speculation_gives_the_same_tokens_in_fewer_steps(generate, llama, monkeypatch, on_gpu):
    flags = "--model", llama, "--tokens", 60, "--drafts", 20, "--page-size", 4, "--check"
    output = generate(*flags)
    assert "all 180 tokens equal jax.nn's" in output
    assert int(re.search(r"Decode: +(\d+) steps", output)[1]) < 45
    monkeypatch.setattr("common.steps.copy_slots", lambda caches, source, destination: caches)
    with pytest.raises(SystemExit, match=r"differs from jax\.nn's"):
        generate(*flags)


@pytest.mark.parametrize("flags", [["--fp8"], ["--drafts", 3]], ids=lambda flags: flags[0])
def test_flags_that_would_change_the_bits_are_refused(generate, capsys, flags):
    with pytest.raises(SystemExit):
        generate("--check-invariance", *flags)
    assert "--check-invariance needs the keys that training has" in capsys.readouterr().err


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_lower_precisions_mostly_choose_the_same_token(generate, on_gpu):
    prompts = [f"the cat {letter}{LETTERS[:index]}" for index, letter in enumerate(LETTERS)]
    exact, narrow, fp8 = (
        continuations(generate("--tokens", 2, "--dtype", *flags, prompts=prompts))
        for flags in (["float32"], ["bfloat16"], ["bfloat16", "--fp8"])
    )
    assert len(set(exact)) > 10
    assert np.mean(np.array(narrow) == exact) > 0.8
    assert np.mean(np.array(fp8) == exact) > 0.6


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["a", "a" * 53], "prompt 2 has 53 tokens and --tokens adds 12, but the model has 64"),
        ([""], "prompt 1 is empty"),
    ],
    ids=["long", "empty"],
)
def test_bad_prompts(generate, prompts, message):
    with pytest.raises(SystemExit, match=message):
        generate(prompts=prompts)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "cut short", "cannot read .*model.safetensors"),
        ("tokenizer.json", "{", "cannot read .*tokenizer.json"),
        ("config.json", '{"model_type": "bert"}', "model_type is 'bert', and only 'gpt2'"),
        ("config.json", '{"model_type": "gpt2", "n_layer": 3}', "it has no h.2.ln_1.weight"),
        ("config.json", '{"model_type": "llama"}', "it has no embed_tokens.weight"),
        ("config.json", '{"model_type": "llama", "mlp_bias": true}', "mlp_bias is True, and only"),
        ("config.json", '{"model_type": "llama", "rope_scaling": {"type": "yarn"}}', "is 'yarn'"),
    ],
)
def test_bad_folders(generate, folder, tmp_path, name, content, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / name).unlink()
    if content:
        (copy / name).write_text(content)
    with pytest.raises(SystemExit, match=message):
        generate("--model", copy)


def test_a_missing_model(generate, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="absent is not a folder"):
        generate("--model", tmp_path / "absent")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SystemExit, match=r"cannot be downloaded .* give --model a folder"):
        generate("--model", "nobody/nothing")


def test_the_real_model():
    try:
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            huggingface_hub.hf_hub_download("distilbert/distilgpt2", name)
    except Exception as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {type(error).__name__}")
    with started("generate.py", "--tokens", 10, "--check") as process:
        output = output_of(process)
    assert "all 30 tokens equal jax.nn's" in output
    assert continuations(output) == [  # as `transformers` generates them
        r", the lighthouse was about to be demolished.\n",
        r" of Kinshasa were still there.\n",
        " he had been a good man, and that he",
    ]
