"""A Flax module as an Equinox one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
from jax.tree_util import DictKey, GetAttrKey
from jaxtyping import PRNGKeyArray, PyTree

from ..engine import check_key
from ..tree import (
    Caller,
    Constant,
    Fixed,
    Skeleton,
    Statistics,
    converts,
    fingerprint,
    is_frozen,
    thaw,
    unwrap,
)
from . import _linen, _nnx
from ._definition import (
    CALL,
    Call,
    Collections,
    Definition,
    Route,
    follow,
    is_linen,
    is_nnx,
    is_nnx_variable,
)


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
    With `sown=True`, a call's output is `(output, what it sowed)`.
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


_has_inference_flag = converts(
    "inference", lambda x: Fixed(x) if x is None or type(x) is bool else x
)


@_has_inference_flag
class Wrapped(Caller):
    """What `wrap` returns. `module` and `variables` give the Flax objects back.

    `eqx.nn.inference_mode` calls `eval` on an NNX module. A Linen one is told its mode as before,
    for which the flag is at hand: `model(x, train=not model.inference)`. If it goes on training in
    inference mode, that is an error.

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

    def __call__(self, *args: object, key: PRNGKeyArray | None = None, **kwargs: object) -> Any:
        return self._run(Call(CALL, args, kwargs, key))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in Wrapped.__annotations__ or hasattr(Wrapped, name):
            raise AttributeError(name)
        return _attribute(self, (GetAttrKey(name),))

    def _callees(self) -> list[object]:
        return [self.module]

    def _run(self, call: Call) -> PyTree:
        if call.key is not None and call.takes(self.module, "key"):
            is_data = eqx.is_inexact_array(call.key)  # such as attention's keys
            call = call.passing(key=call.key)._replace(key=None if is_data else call.key)
        if call.key is not None:
            check_key(call.key, repr(self._definition))
        if "sown" in call.kwargs and not call.takes(self.module, "sown"):
            call = call._replace(wants_sown=bool(call.kwargs.pop("sown")))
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


@_has_inference_flag
class Part(Caller):
    """A submodule of a wrapped module, or a method. Its leaves are that submodule's arrays alone.

    It is called through the whole module, whose other arrays it holds as a closure would.
    """

    _own: tuple[Any, ...]  # the whole module's collections, with None for the other arrays
    inference: bool | None
    _rest: "_Rest" = eqx.field(static=True)
    _route: Route = eqx.field(static=True)

    def __call__(self, *args: object, key: PRNGKeyArray | None = None, **kwargs: object) -> Any:
        return self._whole()._run(Call(self._route, args, kwargs, key))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inference":
            raise AttributeError(name)
        return _attribute(self._whole(), (*self._route, GetAttrKey(name)))

    def _callees(self) -> list[object]:
        return [follow(_bound(self._whole()), self._route)]

    def _whole(self) -> Wrapped:
        whole = self._rest.skeleton.fill(jax.tree.leaves(self._own, is_frozen))
        return eqx.tree_at(lambda wrapped: wrapped.inference, whole, self.inference)


class _Rest:
    def __init__(self, skeleton: Skeleton):
        self.skeleton = skeleton

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Rest) and (
            self is other or fingerprint(self.skeleton) == fingerprint(other.skeleton)
        )

    def __hash__(self) -> int:
        return hash(self.skeleton.treedef)

    def __repr__(self) -> str:
        return "the rest of a wrapped module"


def _bound(wrapped: Wrapped) -> object:
    return wrapped._definition.bound(wrapped.variables, unwrap(wrapped.inference))


def _attribute(wrapped: Wrapped, route: Route) -> Any:
    bound = _bound(wrapped)
    is_module = lambda x: is_linen(x) or is_nnx(x)

    def shown(found: Any, route: Route) -> Any:
        if is_nnx_variable(found):  # a write to it would be lost
            return found.get_value()
        if callable(found) or not isinstance(found, (Mapping, Sequence)) or isinstance(found, str):
            return part(route) if callable(found) or is_module(found) else found
        items = dict(found) if isinstance(found, Mapping) else dict(enumerate(found))
        own = {key: shown(x, (*route, DictKey(key))) for key, x in items.items()}
        if not is_module(found) and all(own[key] is x for key, x in items.items()):
            return found
        return own if isinstance(found, Mapping) else list(own.values())

    def part(route: Route) -> Part:
        nearest = (follow(bound, route[:end]) for end in reversed(range(len(route) + 1)))
        paths = wrapped._definition.paths_in(bound, next(filter(is_module, nearest)))
        leaves, treedef = jax.tree.flatten_with_path(wrapped, is_frozen)
        is_own = [_lies_in(path, paths) for path, _ in leaves]
        own, rest = (
            [x if yes == wanted else None for (_, x), yes in zip(leaves, is_own, strict=True)]
            for wanted in (True, False)
        )
        fields = vars(treedef.unflatten(own))
        collections = fields["params"], fields["stats"], fields["_constants"]
        return Part(collections, wrapped.inference, _Rest(Skeleton(treedef, tuple(rest))), route)

    return shown(follow(bound, route), route)


def _lies_in(leaf: tuple[Any, ...], paths: set[tuple[object, ...]]) -> bool:
    """Whether a leaf of a Wrapped is under any of these paths within its collection."""
    keys = tuple(key.key for key in leaf if isinstance(key, DictKey))
    keys = keys if leaf[0] == GetAttrKey("params") else keys[1:]
    return any(keys[:end] in paths for end in range(len(keys) + 1))
