import jax
import pytest


@pytest.fixture(autouse=True)
def lenient_promotion():
    """The frameworks need it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
