from collections.abc import Callable
from typing import TypeVar

from jaxtyping import PRNGKeyArray

from . import _engine, _xs
from ._options import Remat, check_count, check_options
from ._signature import check_body

Carry = TypeVar("Carry")


def repeat(
    f: Callable[..., Carry],
    init: Carry,
    n: int,
    *,
    grad_steps: int | None = None,
    key: PRNGKeyArray | None = None,
    reverse: bool = False,
    remat: Remat = False,
    unroll: int = 1,
) -> Carry:
    """Applies `f` to its own output `n` times. It equals:

        carry = init
        for step, i in enumerate(reversed(range(n)) if reverse else range(n)):
            carry = f(carry)  # and key=jax.random.fold_in(key, i), given a key
            if grad_steps is not None and step < n - grad_steps:
                carry = jax.lax.stop_gradient(carry)
        return carry

    The steps before the last `grad_steps` store nothing. Other options are as in `fn.scan`.

    >>> fn.repeat(lambda x: 2 * x, jnp.ones(2), 10).tolist()
    [1024.0, 1024.0]
    """
    check_body(f, key, "`fn.repeat`", positional=1)
    check_options(remat, unroll)
    n = check_count(n, "n")
    detached = 0 if grad_steps is None else max(n - check_count(grad_steps, "grad_steps"), 0)
    if n == 0:
        return init
    keyed = _engine.with_keys(f, key)
    return _engine.run(
        lambda carry, _, i: (keyed(carry, i), None),
        init,
        _xs.read(None, n),
        reverse=reverse,
        remat=remat,
        unroll=unroll,
        detached_steps=detached,
    )[0]
