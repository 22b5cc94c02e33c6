"""SmolLM2-135M-Instruct, in float32, on a batch. The caller supplies its attention."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import jax
import numpy as np

from benchmarks.core.cases import Arrays, Attention
from examples.common.llama import PARTS, Llama

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

Tokens = tuple[jax.Array, jax.Array, jax.Array]  # the query, the key and the value


class Weights(TypedDict):
    embedding: np.ndarray
    norm: np.ndarray  # the final one
    layers: dict[str, np.ndarray]  # stacked, by their names


class Unavailable(RuntimeError):
    """The model is not in Hugging Face's cache, and cannot be downloaded."""


def _download(name: str) -> Path:
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(NAME, name), str):
        return Path(cached)
    try:
        # With no network this fails at once, where a download would keep retrying.
        hub.get_hf_file_metadata(hub.hf_hub_url(NAME, name))
        return Path(hub.hf_hub_download(NAME, name))
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise Unavailable(f"{name} of {NAME} cannot be downloaded: {error}") from None


def sample_tokens(count: int) -> np.ndarray:
    """The start of a chapter of the language reference, which comes with every Python."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(_download("tokenizer.json")))
    if hasattr(tokenizer, "compile"):  # as version 1.0 needs
        tokenizer = tokenizer.compile()
    return np.array(tokenizer.encode(" ".join(topics["specialnames"].split())).ids[:count], "int32")


def read_weights(layers: int) -> Weights:
    """Those of the model's first `layers`."""
    from safetensors import safe_open

    with safe_open(_download("model.safetensors"), "numpy") as file:

        def read(name: str) -> np.ndarray:
            return file.get_tensor(f"model.{name}.weight").astype(np.float32)

        stacks = {x: np.stack([read(f"layers.{i}.{x}") for i in range(layers)]) for x in PARTS}
        return {"embedding": read("embed_tokens"), "norm": read("norm"), "layers": stacks}


@dataclass(frozen=True)
class SmolLM:
    llama: Llama

    @classmethod
    def read(cls) -> "SmolLM":
        return cls(Llama.of(json.loads(_download("config.json").read_bytes())))

    def forward(
        self, weights: Weights, tokens: np.ndarray, attention: Attention
    ) -> tuple[jax.Array, Tokens]:
        """The final states of `tokens`, `[B,T]`, and each layer's query, key and value."""
        positions = np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape)

        def layer(x: jax.Array, parts: Arrays) -> tuple[jax.Array, Tokens]:
            seen: list[Tokens] = []

            def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
                seen.append((query, key, value))
                return attention(query, key, value)

            return self.llama.layer(parts, x, positions, attend), seen[0]

        x, inputs = jax.lax.scan(layer, weights["embedding"][tokens], weights["layers"])
        return self.llama.normalise(x, weights["norm"]), inputs
