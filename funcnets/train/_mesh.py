"""Placing models, optimiser state and batches on many devices."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from ..checkpoint import Named, named_arrays
from ..containers import survey
from ..tree import KeyPath, axes_dividing, is_array, is_traced, named_sharding, put, put_share

AxisNames = str | Sequence[str]


def shard[Tree](
    tree: Tree,
    mesh: Mesh,
    axis: AxisNames | None = None,
    *,
    rules: Mapping[str, PartitionSpec] | None = None,
) -> Tree:
    """Splits each array of a model over a mesh.

    A rule's key is the end of a path, such as "up.kernel", and its value says how to split one
    layer's array. Then each array is split over `axis`, by default all the mesh's axes that no
    rule names. That is along its longest axis that is still whole and divides evenly, and never
    along layers or entries. Inside `jit`, a model is built split, with no whole copy anywhere.

    >>> mesh = jax.make_mesh((jax.device_count(), 1), ("fsdp", "tp"))
    >>> stack = fn.Stack(lambda key: fn.nn.Linear(64, 8, key=key), 4, key=jax.random.key(0))
    >>> kernels, _ = jax.tree.leaves(fn.shard(stack, mesh, rules={"kernel": jax.P(None, "tp")}))
    >>> tuple(kernels.sharding.spec)
    (None, 'fsdp', 'tp')
    """
    mesh, rules = automatic(mesh), dict(rules or {})
    if wrong := [key for key, spec in rules.items() if not isinstance(spec, PartitionSpec)]:
        raise TypeError(f"The rule for {wrong[0]!r} must be like `jax.P(None, 'tp')`.")
    ruled = checked_axes(mesh, [name for spec in rules.values() for name in _named_in(spec)])
    free = [name for name in mesh.axis_names if name not in ruled]
    names, levels = checked_axes(mesh, free if axis is None else axis), survey(tree)[0]
    given = _specs_by_rule(tree, mesh, rules) if rules else {}

    def split(path: KeyPath, x: Any) -> Any:
        if not is_array(x):
            return x
        # What a user has split over other axes stays so.
        is_other = lambda entry: set(names).isdisjoint(_named_in([entry]))
        kept = (entry if is_other(entry) else None for entry in sharding_on(mesh, x).spec)
        spec = [*given.get(path, kept), *[None] * x.ndim][: x.ndim]
        own = tuple(name for name in names if name not in _named_in(spec))
        whole = (i for i in range(len(levels[path]), x.ndim) if spec[i] is None)
        even = [i for i in whole if x.shape[i] % _ways(mesh, own) == 0]
        if even and own:
            spec[max(even, key=lambda i: x.shape[i])] = own
        return put(x, NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map_with_path(split, tree)


def _specs_by_rule(
    tree: PyTree, mesh: Mesh, rules: Mapping[str, PartitionSpec]
) -> dict[KeyPath, tuple[Any, ...]]:
    """With the layer axes put in. The longest key wins."""
    specs, unused = {}, set(rules)
    for path, named in named_arrays(tree, is_array).items():
        keys = [key for key in rules if named.names and _ends_with(named, key.split("."))]
        if not keys:
            continue
        unused.difference_update(keys)
        key, shape = (
            max(keys, key=lambda key: key.count(".")),
            named.leaf.shape[len(named.lengths) :],
        )
        ways = [_ways(mesh, _named_in([entry])) for entry in rules[key]]
        if len(ways) > len(shape) or any(n % m for n, m in zip(shape, ways, strict=False)):
            raise ValueError(
                f"The rule for {key!r} splits {named.names[0]} into {ways} parts, but its shape is "
                f"{shape}. A rule is for one layer's array, and must divide it evenly."
            )
        specs[path] = *[None] * len(named.lengths), *rules[key]
    if unused:
        raise ValueError(
            f"No array's path ends in {min(unused)!r}, which is the key of a rule. A rule is "
            "for all layers and entries, so leave their indices and names out."
        )
    return specs


def _ends_with(named: Named, key: list[str]) -> bool:
    """A key names no layer of a stack and no entry of a bank. It may leave other indices out."""
    first, last = named.names[0].split("."), named.names[-1].split(".")
    parts = [x for i, x in enumerate(first) if x == last[i] and i + 1 not in named.entries]
    is_optional = lambda x: x.isdecimal() or x == "base_module"
    return [x for x in parts if x in key or not is_optional(x)][-len(key) :] == key


def _named_in(spec: Any) -> list[str]:
    return [
        name for entry in spec if entry for name in ([entry] if isinstance(entry, str) else entry)
    ]


def _ways(mesh: Mesh, names: Sequence[str]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def checked_axes(mesh: Mesh, axes: AxisNames) -> tuple[str, ...]:
    names = tuple(_named_in([axes]))
    if unknown := set(names) - set(mesh.axis_names):
        raise ValueError(f"The mesh has no axis {unknown.pop()!r}. Use one of {mesh.axis_names}.")
    return names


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


def place_batch(x: Any, mesh: Mesh, data_axes: tuple[str, ...]) -> Any:
    """Splits the first axis over as many of the data axes as divide it evenly."""
    if not eqx.is_array(x) or is_traced(x):
        return x
    data_axes = axes_dividing(x.shape[0], data_axes, mesh.shape) if x.ndim else ()
    return put_share(x, sharding_on(mesh, x, jax.P(data_axes) if data_axes else None))


def check_same_in_all_processes(data: Sequence[object]) -> None:
    """Each process sends only its share of a whole batch, so nothing else would notice."""
    has_keys = lambda x: jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    on_host = (x for x in data if getattr(x, "is_fully_addressable", True) and not has_keys(x))
    checksum = zlib.crc32(b"".join(np.asarray(x).tobytes() for x in on_host))
    if len(set(multihost_utils.process_allgather(np.uint32(checksum)).ravel().tolist())) > 1:
        raise ValueError(
            "The processes were given different batches. Give each the same whole batch, or make "
            "one from their shares with `jax.make_array_from_process_local_data`."
        )


def split_like(state: PyTree, parameters: Mapping[KeyPath, Any], mesh: Mesh) -> PyTree:
    """Splits each array of an optimiser's state as its parameter is, and copies the rest."""
    by_shape = {x.shape: x for x in parameters.values()}

    def split(path: KeyPath, x: Any) -> Any:
        if not is_array(x):
            return x
        owners = (parameters[path[i:]] for i in range(len(path) + 1) if path[i:] in parameters)
        owner = next((own for own in owners if own.shape == x.shape), by_shape.get(x.shape))
        return put(x, sharding_on(mesh, owner))

    return jax.tree.map_with_path(split, state)
