"""Run on a user's mesh, with XLA choosing how each intermediate array is split."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxtyping import PyTree


def mesh_of(tree: PyTree) -> AbstractMesh:
    """The mesh in force, or else the one that the arrays in `tree` lie on. It may be empty."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (
        jax.typeof(a).sharding.mesh for a in jax.tree.leaves(tree) if isinstance(a, jax.Array)
    )
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


def partitioned(
    function: Callable, spec_of: Callable[..., PartitionSpec] = lambda *_: PartitionSpec()
) -> Callable:
    """`function` for tracing on a mesh with explicit axes, where every contraction would otherwise
    have to say how to split its result. Results are split by `spec_of(*args)`: by default, not."""

    def laid_out(tree: PyTree, sharding: NamedSharding) -> PyTree:
        arrays, others = eqx.partition(tree, eqx.is_array)
        return eqx.combine(jax.reshard(arrays, sharding), others)

    @functools.wraps(function)
    def run(*args: PyTree) -> PyTree:
        mesh = mesh_of(args)
        if not mesh.explicit_axes:
            return function(*args)
        automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(automatic):
            # On automatic axes this changes the arrays' types, and moves nothing.
            results = function(*laid_out(args, NamedSharding(automatic, PartitionSpec())))
        return laid_out(results, NamedSharding(mesh, spec_of(*args)))

    return run
