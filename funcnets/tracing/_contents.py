"""What a trace computes, as a value that can be compared.

A parameter that this file does not know compares by Python's `==`, or if it has no hash, with
nothing. So an unknown primitive can cost a compilation, and never makes two programs look alike.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ..tree import fingerprint
from ._interpret import operation_of

_IMPLIED = ("weak_type", "op")  # an `Op` follows from the parameters beside it
# Starts the name of a function whose derivative rule is ours, and so follows from its trace.
_OURS = "funcnets_"
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class Reading(NamedTuple):
    computation: Hashable  # the equations, without the names of their variables
    rules: frozenset[Hashable]  # the calls among them whose custom derivatives could be anything


_known: "weakref.WeakKeyDictionary[Jaxpr, Reading]" = weakref.WeakKeyDictionary()


def read_jaxpr(jaxpr: Jaxpr) -> Reading:
    if jaxpr in _known:
        return _known[jaxpr]
    rules: set[Hashable] = set()
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    names: dict[Any, Hashable] = {v: i for i, v in enumerate(inputs)}

    def name(v: Any) -> Hashable:
        return _literal(v) if isinstance(v, Literal) else names[v]

    lines = []
    for eqn in jaxpr.eqns:
        operands = tuple(map(name, eqn.invars))
        if eqn.primitive.name == "convert_element_type" and (
            _strong(eqn.invars[0].aval) == _strong(eqn.outvars[0].aval)
        ):
            names[eqn.outvars[0]] = operands[0]
            continue
        names.update((v, (len(lines), i)) for i, v in enumerate(eqn.outvars))
        lines.append((operation(eqn, rules), operands))
    types = tuple(_strong(v.aval) for v in inputs)
    outputs = tuple(map(name, jaxpr.outvars))
    _known[jaxpr] = Reading((types, tuple(lines), outputs), frozenset(rules))
    return _known[jaxpr]


def operation(eqn: JaxprEqn, rules: set[Hashable]) -> Hashable:
    """Equal for equations that do the same to their operands. Adds their custom derivatives."""

    def parameter(value: object) -> Hashable:
        if isinstance(value, Jaxpr):
            contents, inner_rules = read_jaxpr(value)
            rules.update(inner_rules)
            return contents, fingerprint(tuple(value.consts))
        if isinstance(value, (tuple, list)):
            return tuple(map(parameter, value))
        # Not by fingerprint: two callbacks that look alike may write to different places.
        return (type(value), value) if _is_hashable(value) else object()

    name, params = operation_of(eqn)
    if name in CUSTOM_DERIVATIVES:
        parameters = parameter(params["call_jaxpr"])
        if not params["call_jaxpr"].debug_info.func_name.startswith(_OURS):
            rules.add((name, parameters))
    else:
        parameters = tuple(
            (key, fingerprint(value) if key == "policy" else parameter(value))
            for key, value in params.items()
            if key not in _IMPLIED
        )
    return eqn.primitive, name, parameters, eqn.ctx


def _literal(v: Any) -> Hashable:
    return fingerprint(np.asarray(v.val, v.aval.dtype))


def _strong(aval: Any) -> Any:
    return aval.update(weak_type=False) if getattr(aval, "weak_type", False) else aval


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
