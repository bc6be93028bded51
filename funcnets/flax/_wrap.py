"""A Flax module as an Equinox one."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from ..loops import check_key
from ..tree import Constant, Fixed, Statistics, converts, thaw, unwrap
from ._definitions import NNX, Collections, Definition, Linen, is_linen, is_nnx, takes


def wrap(
    module: Any, variables: Mapping[str, Any] | None = None, *, mutable: Iterable[str] | None = None
) -> "Wrapped":
    """A Linen module with its variables, or an NNX module, as a pure pytree.

    It and its methods are called as before, with `key=` for all random streams. If it has mutable
    collections, by default all but "params", each call returns `(output, itself updated)`.

    >>> import flax.linen as nn
    >>> make = lambda key: fn.flax.wrap(nn.Dense(4), nn.Dense(4).init(key, jnp.ones(4)))
    >>> fn.Stack(make, 12, key=jax.random.key(0))(jnp.ones(4)).shape
    (4,)
    """
    if is_linen(module):
        if variables is None and module.scope is not None:
            module, variables = module.unbind()
        definition, found = Linen.split(module, variables)  # pyright: ignore[reportArgumentType]
    elif is_nnx(module) and variables is None:
        definition, found = NNX.split(module)
    else:
        raise TypeError(
            "Expected `wrap(linen_module, variables)` or `wrap(nnx_module)`, but got "
            f"{module!r:.80}{'' if variables is None else ' and variables'}."
        )
    params = found.pop("params", {})
    if mutable is None:
        mutable = found.keys() - {"constants"}
    mutable = {mutable} if isinstance(mutable, str) else set(mutable)
    if unknown := mutable - found.keys():
        raise ValueError(
            f"`mutable` names {sorted(unknown)}, but besides its parameters the module has the "
            f"collections {sorted(found)}."
        )
    stats = Changing({name: found.pop(name) for name in mutable}) if mutable else None
    return Wrapped(params, stats, Constant(found), None, definition)  # pyright: ignore


class Changing(Statistics):
    collections: Collections


@converts("inference", lambda x: Fixed(x) if x is None or type(x) is bool else x)
class Wrapped(eqx.Module):
    """What `wrap` returns. `module` and `variables` give the Flax objects back.

    `eqx.nn.inference_mode` calls `eval` on an NNX module. A Linen one is told its mode as before,
    for which the flag is at hand: `model(x, train=not model.inference)`.

    >>> import flax.linen as nn
    >>> wrapped = fn.flax.wrap(nn.Dense(2), nn.Dense(2).init(jax.random.key(0), jnp.ones(4)))
    >>> wrapped.features, sorted(wrapped.variables["params"])
    (2, ['bias', 'kernel'])
    """

    params: Any
    stats: Changing | None
    _constants: Constant
    inference: bool | None
    _definition: Definition = eqx.field(static=True)

    @property
    def variables(self) -> Collections:
        """The collections by name."""
        plain = thaw(self)
        changing = plain.stats.collections if plain.stats else {}
        return {"params": plain.params, **changing, **plain._constants.value}  # pyright: ignore

    @property
    def module(self) -> Any:
        return self._definition.module(self.variables, unwrap(self.inference))

    def __call__(self, *args: Any, key: PRNGKeyArray | None = None, **kwargs: Any) -> Any:
        return self._call(("__call__",), args, kwargs, key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in Wrapped.__annotations__ or hasattr(Wrapped, name):
            raise AttributeError(name)
        return _attribute(self, (name,))

    def _call(self, path: tuple[str, ...], args: Any, kwargs: Any, key: Any) -> Any:
        if key is not None:
            check_key(key, repr(self._definition))
        kwargs = dict(kwargs)
        module = self.module if key is not None or "rngs" in kwargs else None
        if key is not None and takes(module, path, "key"):
            kwargs["key"] = key
        rngs = kwargs.pop("rngs") if "rngs" in kwargs and not takes(module, path, "rngs") else None
        if (
            key is not None
            and is_nnx(module)
            and "rngs" not in kwargs
            and takes(module, path, "rngs")
        ):
            from flax import nnx

            kwargs["rngs"] = nnx.Rngs(jax.random.fold_in(key, 2**31 - 1))
        run = lambda module: operator.attrgetter(".".join(path))(module)(*args, **kwargs)
        mutable = tuple(self.stats.collections) if self.stats else ()
        out, changed = self._definition.call(
            self.variables, mutable, unwrap(self.inference), run, key, rngs
        )
        if not mutable:
            return out
        return out, eqx.tree_at(
            lambda m: m.stats, self, Changing({name: changed[name] for name in mutable})
        )


class Method(eqx.Module):
    """A method or submodule of a wrapped module."""

    _owner: Wrapped
    _path: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, *args: Any, key: PRNGKeyArray | None = None, **kwargs: Any) -> Any:
        return self._owner._call(self._path, args, kwargs, key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _attribute(self._owner, (*self._path, name))


def _attribute(wrapped: Wrapped, path: tuple[str, ...]) -> Any:
    module = wrapped.module
    found = operator.attrgetter(".".join(path))(
        module.bind(wrapped.variables) if is_linen(module) else module
    )
    return Method(wrapped, path) if callable(found) else found
