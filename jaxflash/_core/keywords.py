"""The types of the public functions' keyword options, each written once.

Overloads take them as `**options: Unpack[...]`, from which editors list them one by one.
`return_residual` and `return_max_logits` are not here, since they select an overload.
"""

from collections.abc import Callable
from typing import Literal, TypedDict

from jax import Array
from jax.typing import ArrayLike

Implementation = Literal["sm90", "sm80", "cpu", "xla"] | None
Window = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None
SegmentIds = ArrayLike | tuple[ArrayLike, ArrayLike] | None
MaskMod = Callable[[Array, Array, Array, Array], ArrayLike]
ScoreMod = Callable[[Array, Array, Array, Array, Array], ArrayLike]


class CommonOptions(TypedDict, total=False):
    scale: ArrayLike | None
    local_window_size: Window
    softcap: float | None
    implementation: Implementation


class PerHeadOptions(TypedDict, total=False):
    alibi_slopes: ArrayLike | None
    sinks: ArrayLike | None


class _ModOptions(TypedDict, total=False):
    mask_mod: MaskMod | None
    score_mod: ScoreMod | None


class PagedOptions(CommonOptions, PerHeadOptions, _ModOptions, total=False):
    cu_seqlens_q: ArrayLike | None
    value_size: int | None
    is_causal: bool
    batch_invariant: bool
    descale: tuple[ArrayLike, ArrayLike] | ArrayLike | None


class _TrainingOptions(CommonOptions, PerHeadOptions, _ModOptions, total=False):
    is_causal: bool
    deterministic_backward: bool


class _OneDeviceOptions(_TrainingOptions, total=False):
    batch_invariant: bool
    descale: tuple[ArrayLike, ArrayLike, ArrayLike] | None


class _DropoutOptions(TypedDict, total=False):
    dropout_rate: float
    dropout_key: ArrayLike | None


class _BatchOptions(TypedDict, total=False):
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    query_offset: ArrayLike | None
    segment_ids: SegmentIds


class VarlenOptions(_OneDeviceOptions, _DropoutOptions):
    pass


class DenseOptions(_OneDeviceOptions, _BatchOptions):
    pass


class SlicedOptions(_TrainingOptions, _BatchOptions, _DropoutOptions):
    """Those that a sequence can have when it is cut into slices."""


class CheckedOptions(DenseOptions, VarlenOptions):
    """Those of `dot_product_attention` but `block_mask`, which _mods/keywords.py adds."""
