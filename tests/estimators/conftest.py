import jax
import pytest


@pytest.fixture(autouse=True)
def _without_x64():
    """The estimators must work with JAX left in its default 32-bit mode."""
    with jax.enable_x64(False):
        yield
