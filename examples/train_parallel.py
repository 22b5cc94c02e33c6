"""Trains the GPT with its batch split over one axis of devices and its heads over another.

python examples/train_parallel.py
python examples/train_parallel.py --api pmap

Attention needs nothing special: each device calls it on the sequences and heads that it holds.
With fewer than two accelerators, this runs on eight simulated CPU devices.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from common.data import Batch
from common.devices import several_devices
from common.settings import count, fill_defaults, make_parser, require_multiple
from common.training import State, Step, Training
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxflash

attention = partial(jaxflash.dot_product_attention, is_causal=True)

# A device holds some columns of a layer's first matrices and the matching rows of its last, so
# each layer ends in one sum over devices. Every device holds all of the other parameters.
SPLIT_AXIS = {"query": 1, "key": 1, "value": 1, "up": 1, "output": 0, "down": 0}


def split_axis(path: tuple[Any, ...]) -> int | None:
    """Which axis of a parameter, or of its optimiser state, is split over devices."""
    names = [getattr(entry, "key", None) for entry in path]
    return next((SPLIT_AXIS[name] for name in names if name in SPLIT_AXIS), None)


def with_shard_map(training: Training, grid: np.ndarray) -> tuple[Step, State]:
    mesh = Mesh(grid, ("data", "model"))

    def spec(path: tuple[Any, ...], _: jax.Array) -> P:
        return {None: P(), 0: P("model", None), 1: P(None, "model")}[split_axis(path)]

    state = training.initial_state()
    specs = jax.tree.map_with_path(spec, state)

    @partial(jax.shard_map, mesh=mesh, in_specs=(specs[0], P("data")), out_specs=P())
    def loss(parameters: nnx.State, batch: Batch) -> jax.Array:
        combine = partial(jax.lax.psum, axis_name="model")
        share = training.loss(parameters, batch, attention=attention, combine=combine)
        return jax.lax.psum(share, "data")

    shardings = jax.tree.map(partial(NamedSharding, mesh), specs)
    return training.step_for(loss), jax.device_put(state, shardings)


def with_pmap(training: Training, grid: np.ndarray) -> tuple[Step, State]:
    """pmap has one axis, so the grid's rows and columns are groups within it."""
    rows, columns = grid.shape
    numbers = np.arange(grid.size).reshape(grid.shape)
    sum_all = partial(jax.lax.psum, axis_name="devices")
    sum_over_model = partial(sum_all, axis_index_groups=numbers.tolist())
    sum_over_data = partial(sum_all, axis_index_groups=numbers.T.tolist())

    def loss(parameters: nnx.State, batch: Batch) -> jax.Array:
        # Every device in a row computes the same share, so each counts for a part of it.
        share = training.loss(parameters, batch, attention=attention, combine=sum_over_model)
        return share / columns

    def sum_over_copies(path: tuple[Any, ...], gradient: jax.Array) -> jax.Array:
        return sum_all(gradient) if split_axis(path) is None else sum_over_data(gradient)

    @partial(jax.pmap, axis_name="devices", devices=list(grid.flat), donate_argnums=0)
    def device_step(state: State, batch: Batch) -> tuple[State, jax.Array]:
        share, gradients = jax.value_and_grad(loss)(state[0], batch)
        gradients = jax.tree.map_with_path(sum_over_copies, gradients)
        return training.update(state, gradients), sum_all(share)

    def spread_batch(x: np.ndarray) -> np.ndarray:
        return np.repeat(np.split(x, rows), columns, axis=0)

    def spread_state(path: tuple[Any, ...], x: np.ndarray) -> np.ndarray:
        axis = split_axis(path)
        return np.stack(([x] * columns if axis is None else np.split(x, columns, axis)) * rows)

    def step(state: State, batch: Batch) -> tuple[State, jax.Array]:
        state, losses = device_step(state, jax.tree.map(spread_batch, batch))
        return state, losses.addressable_data(0).reshape(())

    return step, jax.tree.map_with_path(spread_state, jax.device_get(training.initial_state()))


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--api", choices=["shard_map", "pmap"], default="shard_map", help="(default: shard_map)")
    add("--model-devices", type=count, default=2, help="devices that split the heads (default: 2)")
    settings = parser.parse_args()
    devices = several_devices()
    fill_defaults(settings, devices[0])

    columns = settings.model_devices
    require_multiple("the number of devices", len(devices), columns, "--model-devices")
    grid = np.array(devices).reshape(-1, columns)
    require_multiple("--heads", settings.heads, columns, "--model-devices")
    require_multiple("--batch", settings.batch, len(grid), "the devices that split it")

    training = Training(settings)
    step, state = {"shard_map": with_shard_map, "pmap": with_pmap}[settings.api](training, grid)
    print(f"Devices:   {len(grid)} (data) x {columns} (model), through {settings.api}")
    training.run(step, state, f"jaxflash, {jaxflash.describe_backend(settings.dtype, devices[0])}")


if __name__ == "__main__":
    main()
