"""Reads a GPT-2 or a Llama in Hugging Face's format, from a folder or from the hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from jax.typing import DTypeLike
from safetensors.flax import load_file
from tokenizers import Tokenizer

from .decoder import Decoder, Weights
from .gpt2 import GPT2
from .llama import Llama

FAMILIES: dict[str, type[Decoder]] = {"gpt2": GPT2, "llama": Llama}


def _find(model: str, name: str) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        if not (folder / name).is_file():
            raise SystemExit(
                f"error: {folder} has no {name}. "
                "A model's folder holds config.json, tokenizer.json and model.safetensors."
            )
        return folder / name
    if model.startswith((".", "/", "~")) or folder.exists():
        raise SystemExit(f"error: {model} is not a folder.")
    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise SystemExit(
            f"error: {model} is not a folder, and its {name} cannot be downloaded from Hugging "
            f"Face. Check the name and the network, or give --model a folder.\n{error}"
        ) from None


def _read(model: str, name: str, reader: Callable[[Path], Any]) -> Any:
    path = _find(model, name)
    try:
        return reader(path)
    except Exception as error:  # which is what `tokenizers` raises
        raise SystemExit(f"error: cannot read {path}: {error}") from None


def _decoder(path: Path) -> Decoder:
    config = json.loads(path.read_bytes())
    if (family := config.get("model_type")) not in FAMILIES:
        known = " or ".join(map(repr, FAMILIES))
        raise ValueError(f"its model_type is {family!r}, and only {known} is supported.")
    return FAMILIES[family].of(config)


def _tokenizer(path: Path) -> Any:
    loaded = Tokenizer.from_file(str(path))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # as version 1.0 needs


def read_decoder(model: str) -> Decoder:
    return _read(model, "config.json", _decoder)


def read_tokenizer(model: str) -> Any:
    return _read(model, "tokenizer.json", _tokenizer)


def read_weights(model: str, decoder: Decoder, dtype: DTypeLike) -> Weights:
    def read(path: Path) -> Weights:
        stored = {re.sub(r"^(transformer|model)\.", "", k): x for k, x in load_file(path).items()}
        names = decoder.weight_names()
        if missing := [name for name in names if name not in stored]:
            raise ValueError(f"it has no {missing[0]}.")
        return {name: stored[name].astype(dtype) for name in {*names, "lm_head.weight"} & {*stored}}

    return _read(model, "model.safetensors", read)
