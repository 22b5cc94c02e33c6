"""The types of keyword options that include a `BlockMask`. _core/keywords.py has the others."""

from typing import Literal

from jaxflash._core.keywords import DenseOptions, SlicedOptions, VarlenOptions
from jaxflash._mods.block_mask import BlockMask


class FlaxOptions(DenseOptions, total=False):
    block_mask: BlockMask | None


class DotProductOptions(FlaxOptions, VarlenOptions):
    """Those of Flax's layers, and dropout under our own names."""


class RingOptions(SlicedOptions, total=False):
    zigzag: bool
    block_mask: BlockMask | None
    bias: None
    mask: None
    descale: None
    batch_invariant: Literal[False]
