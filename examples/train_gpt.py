"""Trains a small GPT on real text, through jaxflash's attention.

python examples/train_gpt.py
python examples/train_gpt.py --text book.txt --packed
python examples/train_gpt.py --attention jax.nn
"""

from functools import partial

import jax
from common.settings import fill_defaults, make_parser
from common.training import Training

import jaxflash


def fused_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, *, segment_ids: jax.Array | None
) -> jax.Array:
    return jaxflash.dot_product_attention(
        query, key, value, is_causal=True, segment_ids=segment_ids
    )


def plain_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, *, segment_ids: jax.Array | None
) -> jax.Array:
    """The same function through jax.nn, which needs packed documents as a [B,1,T,S] mask."""
    mask = None
    if segment_ids is not None:
        mask = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--attention",
        choices=["jaxflash", "jax.nn"],
        default="jaxflash",
        help="whose attention to use (default: jaxflash)",
    )
    settings = parser.parse_args(arguments)
    device = jax.devices()[0]
    fill_defaults(settings, device)

    if settings.attention == "jaxflash":
        backend = jaxflash.describe_backend(settings.dtype, device)
        attention, description = fused_attention, f"jaxflash, {backend}"
    else:
        attention, description = plain_attention, f"jax.nn on {device.device_kind}"

    training = Training(settings)
    step = training.step_for(partial(training.loss, attention=attention))
    training.run(step, training.initial_state(), description)


if __name__ == "__main__":
    main()
