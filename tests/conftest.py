import contextlib
import gc
from importlib.util import cache_from_source

import jax
import jaxtyping
import pytest

jax.config.update("jax_enable_x64", True)
# The hook of jaxtyping 0.3.11 uses two signatures in importlib that Python 3.15 has changed.
_hook, _to_code = jaxtyping._import_hook, jaxtyping._import_hook._JaxtypingLoader.source_to_code
_hook.cache_from_source = lambda path, _, **options: cache_from_source(path, **options)
_hook._JaxtypingLoader.source_to_code = lambda self, data, path, *_: _to_code(self, data, path)
jaxtyping.install_import_hook("dualgp", "beartype.beartype")


@pytest.fixture
def in_chunks_of(monkeypatch):
    """Shrinks the chunks of rows. Only a new trace sees that, so the test fails if none is made."""
    asked = []

    def shrink(size):
        monkeypatch.setattr("dualgp._sparse.basis.chunk_size", lambda *_: asked.append(_) or size)

    yield shrink
    assert asked, "The chunk size was never read: give this test shapes that no other has."


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Most tests spend their time compiling. Those marked `optimised` spend it running."""
    is_optimised = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimised)


@pytest.fixture(autouse=True)
def _bad_input_meets_our_own_checks(monkeypatch):
    """Annotations are enforced, except where a test expects the error that a user would see."""
    plain_raises = pytest.raises

    @contextlib.contextmanager
    def raises(*args, **options):
        jaxtyping.config.update("jaxtyping_disable", True)
        try:
            with plain_raises(*args, **options) as caught:
                yield caught
        finally:
            jaxtyping.config.update("jaxtyping_disable", False)

    monkeypatch.setattr(pytest, "raises", raises)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each compiled program takes some of a process's 65,530 memory maps. XLA crashes past them."""
    yield
    jax.clear_caches()
    gc.collect()
