"""Continues several prompts with GPT-2 or a Llama, through jaxflash's paged cache.

python examples/generate.py
python examples/generate.py "The capital of France is" "The capital of Peru, Lima, is" --check
python examples/generate.py --model path/to/folder --fp8
python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct
python examples/generate.py "Monday: rain. Tuesday: rain. Wednesday:" --drafts 15
python examples/generate.py --check-invariance

common/steps.py has the calls of jaxflash, and common/sampler.py the loop around them.
"""

import argparse

import jax
from common import checkpoint
from common.comparisons import check_invariance, check_tokens
from common.sampler import Sampler
from common.settings import count

import jaxflash

OPENING = (
    "The lighthouse stood at the end of a long stone pier, and its keeper had not left it for "
    "thirty years."
)
PROMPTS = [
    f"{OPENING} One morning",
    f"{OPENING} When the storm finally came, the people of the town",
    f"{OPENING} Nobody knew what he did all day, until a girl who delivered the post asked him. "
    "He told her that",
]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    add("--tokens", type=count, default=40, help="to generate for each prompt (default: 40)")
    add("--page-size", type=int, choices=[2**n for n in range(9)], default=16, help="default: 16")
    add("--dtype", choices=["bfloat16", "float32"], help="default: bfloat16, or float32 on a CPU")
    add("--fp8", action="store_true", help="keep the cache in float8_e4m3fn")
    add("--drafts", type=count, default=0, help="speculate, with a tree of this many drafts a step")
    add("--check", action="store_true", help="compare with jax.nn and no cache, in float32")
    add("--check-invariance", action="store_true", help="compare attention's bits with training's")
    settings = parser.parse_args(arguments)
    if settings.check_invariance and (settings.fp8 or settings.drafts):
        parser.error(
            "--check-invariance needs the keys that training has, in their places: --fp8 rounds "
            "them, and --drafts puts other drafts between them"
        )
    if settings.check and (settings.fp8 or settings.dtype == "bfloat16"):
        parser.error("--check needs float32: --fp8 and --dtype bfloat16 may change a token")
    if settings.dtype is None:
        is_exact = settings.check or jax.default_backend() == "cpu"
        settings.dtype = "float32" if is_exact else "bfloat16"
    return settings


def require_room(prompts: list[list[int]], tokens: int, positions: int) -> None:
    for number, prompt in enumerate(prompts, 1):
        if not prompt:
            raise SystemExit(f"error: prompt {number} is empty.")
        if len(prompt) + tokens > positions:
            raise SystemExit(
                f"error: prompt {number} has {len(prompt)} tokens and --tokens adds {tokens}, but "
                f"the model has {positions} positions. Shorten it, or lower --tokens."
            )


def main(arguments: list[str] | None = None) -> None:
    settings = parse(arguments)
    decoder = checkpoint.read_decoder(settings.model)
    tokenizer = checkpoint.read_tokenizer(settings.model)
    prompts = [tokenizer.encode(text).ids for text in settings.prompts]
    require_room(prompts, settings.tokens, decoder.positions)
    weights = checkpoint.read_weights(settings.model, decoder, settings.dtype)
    print(f"Attention: jaxflash, {jaxflash.describe_backend(settings.dtype, jax.devices()[0])}")
    print(f"Model:     {settings.model}, {decoder.layers} layers, {settings.dtype}")

    sampler = Sampler(
        decoder,
        weights,
        prompts,
        tokens=settings.tokens,
        drafts=settings.drafts,
        page_size=settings.page_size,
        cache_dtype="float8_e4m3fn" if settings.fp8 else settings.dtype,
        is_invariant=settings.check_invariance,
    )
    generated = sampler.generate()
    for text, new in zip(settings.prompts, generated.tolist(), strict=True):
        end = next((i for i, token in enumerate(new) if token in decoder.end_tokens), None)
        print(f"\n{text}\n  -> {tokenizer.decode(new[:end])!r}")
    if settings.check:
        check_tokens(sampler, generated)
    if settings.check_invariance:
        check_invariance(sampler)


if __name__ == "__main__":
    main()
