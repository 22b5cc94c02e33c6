"""GPT-2's forward pass. The caller supplies its attention, and the residual stream is float32."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .decoder import Attention, Config, Decoder, Weights, end_tokens, multiply, require


class GPT2(Decoder):
    @classmethod
    def of(cls, config: Config) -> Self:
        require(
            config,
            activation_function="gelu_new",
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
        )
        heads = config.get("n_head", 12)
        return cls(
            layers=config.get("n_layer", 12),
            key_heads=heads,
            head_size=config.get("n_embd", 768) // heads,
            positions=config.get("n_positions", 1024),
            epsilon=config.get("layer_norm_epsilon", 1e-5),
            end_tokens=end_tokens(config),
        )

    def weight_names(self) -> list[str]:
        parts = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
        modules = ["ln_f", *(f"h.{layer}.{part}" for layer in range(self.layers) for part in parts)]
        pairs = [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]
        return ["wte.weight", "wpe.weight", *pairs]

    def logits(
        self,
        weights: Weights,
        tokens: ArrayLike,
        positions: ArrayLike,
        rows: ArrayLike,
        attention: Attention,
    ) -> jax.Array:
        embedding = weights["wte.weight"]

        def linear(name: str, x: jax.Array) -> jax.Array:
            return multiply(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

        def norm(name: str, x: jax.Array) -> jax.Array:
            x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=self.epsilon)
            return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        x = embedding[tokens].astype(jnp.float32) + weights["wpe.weight"][positions]
        for layer in range(self.layers):
            name = f"h.{layer}"
            projected = linear(f"{name}.attn.c_attn", norm(f"{name}.ln_1", x))
            projected = projected.astype(embedding.dtype).reshape(len(x), 3, -1, self.head_size)
            output = attention(layer, *jnp.unstack(projected, axis=1))
            x += linear(f"{name}.attn.c_proj", output.reshape(x.shape))
            hidden = jax.nn.gelu(linear(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x)))
            x += linear(f"{name}.mlp.c_proj", hidden)
        return multiply(norm("ln_f", x[rows]), weights.get("lm_head.weight", embedding).T)
