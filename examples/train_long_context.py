"""Trains the GPT on sequences that are split over a ring of devices.

python examples/train_long_context.py
python examples/train_long_context.py --packed --window 512

With fewer than two accelerators, this runs on eight simulated CPU devices. To spread the ring over
processes, start each with its own --process-id:

python examples/train_long_context.py --coordinator 127.0.0.1:9876 --processes 2 --process-id 0
python examples/train_long_context.py --coordinator 127.0.0.1:9876 --processes 2 --process-id 1
"""

import argparse
from functools import partial
from typing import Any

import jax
import numpy as np
from common.data import Batch
from common.devices import several_devices
from common.settings import Settings, count, fill_defaults, make_parser, require_multiple
from common.training import State, Training
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash


def join_processes(parser: argparse.ArgumentParser, settings: Settings) -> None:
    flags = settings.coordinator, settings.processes, settings.process_id
    if all(flag is None for flag in flags):
        return
    if None in flags:
        parser.error("--coordinator, --processes and --process-id go together")
    host, _, port = settings.coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        parser.error(f"--coordinator must be HOST:PORT, got {settings.coordinator!r}")
    if not 0 <= settings.process_id < settings.processes:
        parser.error(f"--process-id must be from 0 to {settings.processes - 1}")
    jax.distributed.initialize(
        *flags,
        coordinator_bind_address=settings.coordinator,  # The default is every interface.
        cluster_detection_method="deactivate",
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--window", type=count, help="bytes that each byte sees (default: all)")
    add = parser.add_argument_group("several processes").add_argument
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--processes", type=count)
    add("--process-id", type=int)
    settings = parser.parse_args()
    join_processes(parser, settings)
    devices = several_devices(settings.processes or 1)
    if devices[0].platform == "cpu":
        fill_defaults(settings, devices[0], batch=1, length=512 * len(devices), steps=40)
    else:
        fill_defaults(settings, devices[0], batch=1, length=8192 * len(devices))
    require_multiple("--length", settings.length, 2 * len(devices), "two chunks for each device")

    # In order, causal attention gives the last device the most work and the first the least.
    # The zigzag order evens that out. A window is even already, and needs fewer hops in order.
    zigzag = settings.window is None
    attention = partial(
        jaxflash.ring_attention,
        axis_name="sequence",
        is_causal=True,
        local_window_size=(settings.window - 1, 0) if settings.window else None,
        zigzag=zigzag,
    )
    training = Training(settings)
    mesh = Mesh(np.array(devices), ("sequence",))
    sliced = P(None, "sequence")

    @partial(jax.shard_map, mesh=mesh, in_specs=(P(), sliced), out_specs=P())
    def loss(parameters: nnx.State, batch: Batch) -> jax.Array:
        return jax.lax.psum(training.loss(parameters, batch, attention=attention), "sequence")

    def place(tree: Any, spec: P) -> Any:
        """Every process draws the same weights and batches, and keeps its own devices' part."""
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
        )

    ring_step = training.step_for(loss)

    def step(state: State, batch: Batch) -> tuple[State, jax.Array]:
        # Attention alone mixes tokens, and a token's position and target move with it. So the
        # batch enters the zigzag order once, and nothing has to leave it.
        if zigzag:
            batch = jax.tree.map(partial(jaxflash.to_zigzag, ring_size=len(devices)), batch)
        return ring_step(state, place(batch, sliced))

    if jax.process_index() == 0:
        print(f"Devices:   a ring of {len(devices)}, {len(mesh.local_devices)} in this process")
    backend = jaxflash.describe_backend(settings.dtype, mesh.local_devices[0])
    training.run(step, place(jax.device_get(training.initial_state()), P()), f"jaxflash, {backend}")


if __name__ == "__main__":
    main()
