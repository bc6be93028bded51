"""A Flax module as an Equinox one."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
from jaxtyping import PRNGKeyArray

from ..loops import check_key
from ..tree import Constant, Fixed, Statistics, converts, thaw, unwrap
from . import _linen, _nnx
from ._definition import Call, Collections, Definition, is_linen, is_nnx


def wrap(
    module: Any,
    variables: Mapping[str, Any] | None = None,
    *,
    mutable: Iterable[str] | bool = True,
    streams: Iterable[str] = (),
) -> "Wrapped":
    """A Linen module with its variables, or an NNX module, as a pure pytree.

    It and its methods are called as before, with `key=` for all random streams. If it has mutable
    collections, by default all but "params", each call returns `(output, itself updated)`.
    `streams` names the Linen streams that are drawn from only if `has_rng` finds them.

    >>> import flax.linen as nn
    >>> make = lambda key: fn.flax.wrap(nn.Dense(4), nn.Dense(4).init(key, jnp.ones(4)))
    >>> fn.Stack(make, 12, key=jax.random.key(0))(jnp.ones(4)).shape
    (4,)
    """
    if is_linen(module):
        if variables is None and module.scope is not None:
            module, variables = module.unbind()
        definition, found = _linen.Linen(module, _names(streams)), _linen.collections_of(variables)
        found |= {name: {} for name in _names(mutable) - found.keys()}  # for a call to fill
    elif is_nnx(module) and variables is None:
        definition, found = _nnx.NNX(module), _nnx.collections_of(module)
    else:
        raise TypeError(
            "Expected `wrap(linen_module, variables)` or `wrap(nnx_module)`, but got "
            f"{module!r:.80}{'' if variables is None else ' and variables'}."
        )
    params = found.pop("params", {})
    mutable = found.keys() - {"constants"} if mutable is True else _names(mutable)
    if unknown := mutable - found.keys():
        raise ValueError(
            f"`mutable` names {sorted(unknown)}, but besides its parameters the module has the "
            f"collections {sorted(found)}."
        )
    stats = Changing({name: found.pop(name) for name in mutable}) if mutable else None
    return Wrapped(params, stats, Constant(found), None, definition)  # pyright: ignore


def _names(names: Any) -> set[str]:
    return set() if isinstance(names, bool) else {names} if isinstance(names, str) else set(names)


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
        """The Flax module. An NNX one holds the current arrays."""
        return self._definition.module(self.variables, unwrap(self.inference))

    def __call__(self, *args: Any, key: PRNGKeyArray | None = None, **kwargs: Any) -> Any:
        return self._run(Call(("__call__",), args, kwargs, key))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in Wrapped.__annotations__ or hasattr(Wrapped, name):
            raise AttributeError(name)
        return _attribute(self, (name,))

    def _run(self, call: Call) -> Any:
        if call.key is not None and call.takes(self.module, "key"):
            is_data = eqx.is_inexact_array(call.key)  # such as attention's keys
            call = call.passing(key=call.key)._replace(key=None if is_data else call.key)
        if call.key is not None:
            check_key(call.key, repr(self._definition))
        for name in call.kwargs.keys() & {"method", "mutable"}:
            if not call.takes(self.module, name):
                raise TypeError(
                    f"A wrapped module takes no `{name}=`. Call a method by its name, as in "
                    "`wrapped.encode(x)`, and give `mutable` to `wrap`."
                )
        mutable = list(self.stats.collections) if self.stats else []
        out, after = self._definition.run(call, self.variables, mutable, unwrap(self.inference))
        if not mutable:
            return out
        stats = Changing({name: after.get(name, {}) for name in mutable})
        return out, eqx.tree_at(lambda wrapped: wrapped.stats, self, stats)


class Method(eqx.Module):
    """A method or submodule of a wrapped module."""

    _owner: Wrapped
    _path: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, *args: Any, key: PRNGKeyArray | None = None, **kwargs: Any) -> Any:
        return self._owner._run(Call(self._path, args, kwargs, key))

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
