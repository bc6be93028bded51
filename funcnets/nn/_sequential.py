from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray, PyTree

from ..containers.stack import step_layer
from ..engine import key_at
from ..tree import Fixed, converts, has_statistics, unwrap


def _hide_functions(layers: object) -> object:
    """A bare function is no array, and as a leaf it would stop plain `jax.jit`."""
    is_bare = lambda f: callable(f) and jax.tree_util.all_leaves([f])
    return tuple(Fixed(f) if is_bare(f) else f for f in layers) if type(layers) is tuple else layers


@converts("layers", _hide_functions)
class Sequential(eqx.Module):
    """Calls layers and functions in order. Layer `i` gets `fold_in(key, i)` if it takes a `key`.

    If any layer has running statistics, so has the Sequential: it returns `(y, sequential)`. To
    compile a long list once per kind of layer, use `fn.roll`.

    >>> linear = fn.nn.Linear(4, 8, key=jax.random.key(0))
    >>> model = fn.nn.Sequential(linear, fn.nn.BatchNorm(8), jax.nn.relu)
    >>> y, model = model(jnp.ones((2, 4)))
    >>> y.shape
    (2, 8)
    """

    layers: tuple[Any, ...]

    def __init__(self, *layers: Callable[..., object]):
        for i, layer in enumerate(layers):
            if not callable(layer):
                raise TypeError(
                    f"Argument {i} of Sequential is a {type(layer).__name__}, not a layer. For a "
                    "list of layers, write `Sequential(*layers)`."
                )
        self.layers = layers

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: int) -> Any:
        return unwrap(self.layers[index])

    def __call__(self, x: PyTree, *, key: PRNGKeyArray | None = None) -> Any:
        layers = list(map(unwrap, self.layers))
        for i, layer in enumerate(layers):
            x, layers[i] = step_layer(layer, key_at(key, i), x)
        return (x, Sequential(*layers)) if has_statistics(self) else x
