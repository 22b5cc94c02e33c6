"""A call's functions, as the programs and captures of docs/native-interface.md."""

import math
from collections.abc import Collection, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._core.operands import (
    GRADIENT,
    Arrays,
    Options,
    Shape,
    batch_shape,
    is_captured,
    primal_of,
)
from jaxflash._mods import lowering, scalars
from jaxflash._mods.program import MOST_CAPTURES, Op, Size, Starts

_LARGEST_CAPTURE = 2**31 - 1


class Programs(NamedTuple):
    captures: Arrays
    attributes: dict[str, np.ndarray]
    gradients: dict[str, str]  # the native result for each wanted one that is not zero

    @property
    def masks_by_head(self) -> bool:
        return Op.HEAD in self.attributes["mask_program"].reshape(-1, 5)[:, 0]


def _is_read(name: str) -> bool:
    """Whether only programs read an operand."""
    return is_captured(name) or name in ("batch_indices", "query_heads")


def split(
    arrays: Arrays, batch: Shape, options: Options, gradients: Collection[str] | None = None
) -> tuple[Arrays, Programs]:
    """The other operands, and the programs. `gradients` are a backward pass's results."""
    own = {name: array for name, array in arrays.items() if _is_read(name)}
    batched = frozenset(name for name in own if math.prod(batch_shape(name, own[name])) != 1)
    wanted = None if gradients is None else frozenset(map(primal_of, gradients)).intersection(own)
    programs = {}
    if options.mask_mod:
        programs["mask_program"] = lowering.lower(options.mask_mod, batched, None)
    if options.score_mod:
        programs["score_program"] = lowering.lower(options.score_mod, batched, wanted)

    names = list(dict.fromkeys(name for program in programs.values() for name in program.arrays))
    if len(names) > MOST_CAPTURES:
        raise ValueError(
            f"mask_mod and score_mod need {len(names)} arrays, but the kernels take at most "
            f'{MOST_CAPTURES}. Stack some of them, or pass implementation="xla".'
        )
    places = {name: f"capture_{place}" for place, name in enumerate(names)}
    return {name: array for name, array in arrays.items() if name not in own}, Programs(
        {place: _capture(name, own, batch) for name, place in places.items()},
        {attribute: program.encode(names) for attribute, program in programs.items()},
        {
            name + GRADIENT: places[name] + GRADIENT
            for name in sorted(wanted or ())
            if name in places
        },
    )


def _capture(name: Hashable, arrays: Arrays, batch: Shape) -> jax.Array:
    if isinstance(name, Size):
        return jnp.full(1, name.size, jnp.int32)
    if isinstance(name, Starts):
        array = arrays[name.operand]
        own = batch_shape(name.operand, array)
        starts = jnp.arange(math.prod(own), dtype=jnp.int32) * math.prod(array.shape[len(own) :])
        return jnp.broadcast_to(starts.reshape(own), batch).ravel()
    array = arrays[str(name)].ravel()
    if isinstance(array.size, int) and array.size > _LARGEST_CAPTURE:
        raise ValueError(
            f"mask_mod or score_mod captures an array of {array.size} elements, but the kernels "
            f'take at most {_LARGEST_CAPTURE}. Pass implementation="xla".'
        )
    if array.dtype in (np.bool_, np.uint8):
        return array
    # Unsigned numbers keep their bits.
    return array.astype(np.uint8 if array.dtype == np.int8 else scalars.type_of(array.dtype).dtype)
