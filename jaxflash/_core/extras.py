"""Importing a framework that only an extra installs."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(package: str, *, extra: str) -> Iterator[None]:
    """For the imports of the module that has the extra's name."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f"jaxflash.{extra} needs {package}. Install it, or jaxflash with its extra [{extra}].",
            name=package,
        ) from None
