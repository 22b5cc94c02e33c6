"""The head sizes that the GPU kernels take."""

from collections.abc import Mapping

from jaxflash._core.operands import Shaped, head_sizes

LARGEST = (576, 512)  # H and Hv

_LARGEST_ORDINARY = 256


def are_large(arrays: Mapping[str, Shaped]) -> bool:
    """Whether a call gets the kernels for large heads, which have tiles of their own."""
    return max(head_sizes(arrays)) > _LARGEST_ORDINARY
