"""Checks jaxflash's derivatives against finite differences, in float64.

python examples/check_gradients.py

It uses jax.test_util.check_grads with its default tolerances, in forward and reverse mode. With
fewer than two accelerators, the ring runs on eight simulated CPU devices.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from common.devices import several_devices
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jaxflash

HEADS, KEY_HEADS, HEAD_SIZE = 4, 2, 8


def with_scores(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array, sinks: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return jaxflash.dot_product_attention(
        query, key, value, bias, sinks=sinks, softcap=5.0, local_window_size=6, return_residual=True
    )


def passes(name: str, function: Callable, inputs: tuple[np.ndarray, ...], order: int) -> bool:
    try:
        check_grads(jax.jit(function), inputs, order=order)
    except AssertionError as error:
        print(f"FAILED  {name}\n{error}", flush=True)
        return False
    print(f"ok      {name}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--order", type=int, choices=[1, 2], default=2, help="the highest derivative (default: 2)"
    )
    order = parser.parse_args().order
    jax.config.update("jax_enable_x64", True)
    devices = several_devices()

    random = np.random.default_rng(0)
    length = 4 * len(devices)
    tokens = tuple(
        random.normal(size=(1, length, heads, HEAD_SIZE)) for heads in (HEADS, KEY_HEADS, KEY_HEADS)
    )
    bias, sinks = random.normal(size=(1, HEADS, length, length)), random.normal(size=HEADS)

    device = jax.devices()[0]
    print(f"One device: {jaxflash.describe_backend(np.float64, device)}")
    with jax.default_device(device):
        causal = partial(jaxflash.dot_product_attention, is_causal=True)
        results = [
            passes("causal, grouped heads", causal, tokens, order),
            passes("window, bias, softcap and sinks", with_scores, (*tokens, bias, sinks), order),
        ]

    print(f"A ring of {len(devices)}: {jaxflash.describe_backend(np.float64, devices[0])}")
    ring = jax.shard_map(
        partial(jaxflash.ring_attention, axis_name="sequence", is_causal=True),
        mesh=Mesh(np.array(devices), ("sequence",)),
        in_specs=P(None, "sequence"),
        out_specs=P(None, "sequence"),
    )
    results.append(passes("causal, grouped heads", ring, tokens, order))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
