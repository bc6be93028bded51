"""Placing models and batches on many devices."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxtyping import PyTree

from ..containers import survey
from ..tree import KeyPath, is_traced, named_sharding, put

Tree = TypeVar("Tree")


def shard(tree: Tree, mesh: Mesh, axis: str | Sequence[str] | None = None) -> Tree:
    """Splits each array of a model over a mesh, or over the given axes of the mesh.

    An array is split along its longest axis that divides evenly, never along layers or entries,
    and is copied if it has none. Inside `jit`, a model is built split, with no whole copy anywhere.

    >>> mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    >>> make = lambda key: fn.nn.Linear(64, 8, key=key)
    >>> build = eqx.filter_jit(lambda key: fn.shard(fn.Stack(make, 4, key=key), mesh))
    >>> build(jax.random.key(0))[0].kernel.shape
    (64, 8)
    """
    mesh = automatic(mesh)
    names = mesh.axis_names if axis is None else (axis,) if isinstance(axis, str) else tuple(axis)
    if unknown := set(names) - set(mesh.axis_names):
        raise ValueError(f"The mesh has no axis {unknown.pop()!r}. Use one of {mesh.axis_names}.")
    ways, levels = math.prod(mesh.shape[name] for name in names), survey(tree)[0]

    def split(path: KeyPath, x: Any) -> Any:
        if not (eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)):
            return x
        even = [i for i in range(len(levels[path]), x.ndim) if x.shape[i] % ways == 0]
        longest = max(even, key=lambda i: x.shape[i], default=None)
        return put(
            x, NamedSharding(mesh, jax.P(*(names if i == longest else None for i in range(x.ndim))))
        )

    return jax.tree.map_with_path(split, tree)


def automatic(mesh: Mesh) -> Mesh:
    """The same devices, with the compiler choosing how to split whatever lies between."""
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"Expected a mesh, such as `jax.make_mesh((8,), ('devices',))`, but got {mesh!r:.80}."
        )
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def mesh_of(tree: PyTree) -> Mesh | None:
    """The automatic mesh that a model is on already."""
    meshes = (sharding.mesh for x in jax.tree.leaves(tree) if (sharding := named_sharding(x)))
    return next((m for m in meshes if isinstance(m, Mesh) and m == automatic(m)), None)


def sharding_on(mesh: Mesh, x: object, otherwise: Any = None) -> NamedSharding:
    """How `x` is split, if it is on these devices. Without `otherwise`, the rest is copied."""
    own = named_sharding(x)
    if own and isinstance(own.mesh, Mesh) and automatic(own.mesh) == mesh:
        return NamedSharding(mesh, own.spec)
    return NamedSharding(mesh, otherwise or jax.P())


def place_batch(x: Any, mesh: Mesh) -> Any:
    """Splits the first axis over all devices, if it divides evenly."""
    if not eqx.is_array(x) or is_traced(x):
        return x
    even = x.ndim and len(x) % mesh.size == 0  # pyright: ignore[reportArgumentType]
    return put(x, sharding_on(mesh, x, jax.P(mesh.axis_names) if even else None))


def split_like(tree: PyTree, parameters: PyTree, mesh: Mesh) -> PyTree:
    """Splits each array as a parameter of its shape is, and copies the rest."""
    shardings = {x.shape: sharding_on(mesh, x) for x in jax.tree.leaves(parameters)}
    copied = NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda x: put(x, shardings.get(x.shape, copied)) if eqx.is_array(x) else x, tree
    )
