"""The metrics that a loss reports."""

import collections
import re
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

_TRACER = re.compile(r"Tracer[(<]|Traced<")  # as a traced value prints


def named_metrics(metrics: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Nested ones are named like "outer/inner"."""
    name = lambda path: jax.tree_util.keystr(path, simple=True, separator="/")
    return [(name(path), x) for path, x in jax.tree.leaves_with_path(metrics)]


def scalars(metrics: Mapping[str, Any], steps: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The metrics that are one number a step. Their arrays have a leading shape of `steps`."""
    is_scalar = lambda x: x.shape == steps if eqx.is_array(x) else eqx.is_array_like(x)
    return {name: np.full(steps, x) for name, x in named_metrics(metrics) if is_scalar(x)}


def check_metrics(metrics: Mapping[str, object]) -> None:
    if "loss" in metrics:
        raise ValueError("The metric 'loss' is the loss's own value. Give yours another name.")
    for name, count in collections.Counter(name for name, _ in named_metrics(metrics)).items():
        if _TRACER.search(name):
            raise ValueError(
                f"The name of the metric {name!r:.60} holds a traced value, such as a bank's id, "
                "so it would be one name for all values. To report by entry, write "
                "`{f'loss/{name}': jnp.where(id == name, value, jnp.nan) for name in bank}`, or "
                "call `evaluate` on each entry's batches."
            )
        if count > 1:
            raise ValueError(f"Two metrics would both be named {name!r}. Rename one of them.")
