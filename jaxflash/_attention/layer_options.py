"""The options of `dot_product_attention` that a framework's layer takes beside its own."""

from collections.abc import Iterable

from jaxflash._mods.keywords import FlaxOptions

NAMES = tuple(FlaxOptions.__annotations__)


def check_names(owner: str, given: Iterable[str]) -> None:
    if unknown := sorted(set(given) - set(NAMES)):
        hint = "Dropout and masks are the layer's own arguments."
        if any(name.startswith("return_") for name in unknown):
            hint = "A layer returns one array: for more, call dot_product_attention."
        raise TypeError(
            f"{owner} has no argument {', '.join(unknown)}. Of dot_product_attention's options it "
            f"takes {', '.join(NAMES)}. {hint}"
        )
