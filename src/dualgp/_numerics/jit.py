"""How public functions are compiled and run."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
from jaxtyping import PyTree

from dualgp._numerics.arrays import is_tracing, require_x64
from dualgp._numerics.blas import one_blas_thread
from dualgp._numerics.meshes import partitioned

_XLA_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# With these too, a small program compiles in a fifth of the time.
_HASTY_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@functools.cache
def _xla_options() -> dict[str, int]:
    """Those that this XLA knows: it drops options from one release to the next."""

    return {name: value for name, value in _XLA_OPTIONS.items() if _are_known({name: value})}


def _are_known(options: dict[str, int]) -> bool:
    try:
        jax.jit(lambda: None, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def tuned(jit: Callable, function: Callable, *spec_of: Callable) -> Callable:
    """`jit(partitioned(function))`, with our options for XLA wherever it is the outermost call."""
    # A user may forbid broadcasting across ranks in their own code. Ours relies on it.
    function = jax.numpy_rank_promotion("allow")(partitioned(function, *spec_of))
    nested = jit(function)
    outermost = functools.cache(lambda: jit(function, compiler_options=_xla_options()))

    def run(*args: PyTree) -> PyTree:
        require_x64()  # A model can outlive the scope that turned it on.
        return (nested if is_tracing() else outermost())(*args)

    return run


def compiled(function: Callable) -> Callable:
    """`eqx.filter_jit`, `tuned` and run to completion under `one_blas_thread`."""
    jitted = tuned(eqx.filter_jit, function)

    @functools.wraps(function)
    def run(*args: PyTree) -> PyTree:
        with one_blas_thread():
            results = jitted(*args)
            return results if is_tracing() else jax.block_until_ready(results)

    return run


def hastily_compiled(function: Callable) -> Callable:
    """`eqx.filter_jit` for the host to call on little work, where compiling is the whole cost."""

    @functools.cache
    def jitted() -> Callable:
        options = _xla_options() | _HASTY_OPTIONS
        allowing = jax.numpy_rank_promotion("allow")(function)
        jit: Callable = eqx.filter_jit
        return jit(allowing, compiler_options=options if _are_known(options) else None)

    nested = eqx.filter_jit(function)
    return functools.wraps(function)(lambda *args: (nested if is_tracing() else jitted())(*args))
