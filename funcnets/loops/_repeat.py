from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from ..engine import (
    as_steps,
    check_body,
    check_count,
    check_options,
    check_unrolled,
    read_xs,
    run_loop,
    spoil_outside,
    with_keys,
)
from ..tracing import Remat, compile_once
from ..tree import fingerprint, is_symbolic, is_traced
from .while_loop import check_cap, run_stages, trace_stages


def repeat[Carry](
    f: Callable[..., Carry],
    init: Carry,
    n: Int[ArrayLike, ""],
    *,
    max_steps: int | None = None,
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

    The steps before the last `grad_steps` store nothing. Given `max_steps`, `n` may be traced,
    and one compilation serves every `n` up to it. Other options are as in `fn.scan`.

    >>> fn.repeat(lambda x: 2 * x, jnp.ones(2), 10).tolist()
    [1024.0, 1024.0]
    """
    check_body(f, key, "`fn.repeat`", positional=1)
    check_options(remat, unroll)
    if grad_steps is not None:
        grad_steps = check_count(grad_steps, "grad_steps")
    keyed = with_keys(f, key)
    if max_steps is not None or is_traced(n) or (is_symbolic(n) and grad_steps is not None):
        cap = check_cap(max_steps, "`fn.repeat` with a traced `n`")
        options = {"grad_steps": grad_steps, "reverse": reverse, "remat": remat}
        options["unroll"] = check_unrolled(unroll, cap)
        return _repeat_up_to(keyed, init, as_steps(n, "n", cap), cap, options)
    n = cast(int, n) if is_symbolic(n) else check_count(n, "n")
    detached = 0 if grad_steps is None else max(n - grad_steps, 0)
    if n == 0:
        return init
    return run_loop(
        lambda carry, _, i: (keyed(carry, i), None),
        init,
        read_xs(None, n),
        reverse=reverse,
        remat=remat,
        unroll=unroll,
        detached_steps=detached,
    )[0]


def _repeat_up_to[Carry](
    f: Callable[..., Carry],
    init: Carry,
    n: ArrayLike,
    cap: int,
    options: dict[str, Any],
) -> Carry:
    carry, steps = trace_stages(f, init)
    programs = [step.program for step in steps]

    def run(consts: list[list[Array]], carry: list[Array], n: Array) -> list[Array]:
        limit = jnp.minimum(n, cap)
        return run_stages(
            programs, consts, carry, cap, wants=jnp.array(True), limit=limit, **options
        ).carry

    args = [step.consts for step in steps], carry, n
    settings = "repeat", cap, fingerprint(options)
    carry = compile_once(run, programs, settings, args)(*args)
    return steps[-1].after.skeleton.fill(spoil_outside(carry, n, "n", cap))
