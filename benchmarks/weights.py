"""Gives twin models in different libraries the same arrays."""

import jax


def by_name(tree):
    """Each array under its dotted path, without the names of any library's wrappers."""
    name = lambda path: jax.tree_util.keystr(path, simple=True, separator=".")
    plain = lambda name: name.removesuffix(".value").removeprefix("_layers.").replace("stats.", "")
    return {plain(name(path)): x for path, x in jax.tree.leaves_with_path(tree)}


def with_weights(tree, weights):
    return jax.tree.unflatten(jax.tree.structure(tree), [weights[name] for name in by_name(tree)])
