import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from ...engine import CarryType, Report, check_body, check_options, raise_if, with_keys
from ...tracing import Arrays, Program, Remat, Trace, compile_once, detach, trace
from ...tree import fingerprint, outline
from ._result import Result
from ._stages import check_cap, run_stages, trace_stages

_LEAVES_SHOWN = 4


def while_loop[Carry](
    cond: Callable[[Carry], Bool[ArrayLike, ""]],
    f: Callable[..., Carry],
    init: Carry,
    *,
    max_steps: int,
    key: PRNGKeyArray | None = None,
    remat: Remat = False,
    throw: bool = True,
) -> Result[Carry]:
    """Applies `f` while `cond` holds, differentiably. It equals:

        carry, steps = init, 0
        while cond(carry) and steps < max_steps:
            carry = f(carry)  # and key=jax.random.fold_in(key, steps), given a key
            steps += 1
        return Result(carry, steps, converged=not cond(carry))

    If it did not converge, it raises, unless `throw=False`. `remat` is as in `fn.scan`.

    >>> grow = lambda w: fn.while_loop(lambda x: x < 100, lambda x: w * x, 1.0, max_steps=20).value
    >>> grow(2.0).item(), jax.grad(grow)(2.0).item()
    (128.0, 448.0)
    """
    check_body(f, key, "`fn.while_loop`", positional=1)
    check_options(remat, 1)
    cap = check_cap(max_steps, "`fn.while_loop`")
    carry, steps = trace_stages(with_keys(f, key), init)
    types = [steps[0].before, *(step.after for step in steps)]
    by_type = {kind: _trace_cond(cond, kind) for kind in set(types)}
    tests = [by_type[kind] for kind in types]  # before the first step, and after each stage

    programs, conds = [step.program for step in steps], [test.program for test in tests]
    args = [step.consts for step in steps], [test.consts for test in tests], carry
    run = functools.partial(_run, programs, conds, cap, remat)
    loop = compile_once(run, [*programs, *conds], ("while", cap, fingerprint(remat)), args)
    out, unfinished, sizes = loop(*args)
    if throw:
        report = Report(_cap_was_hit, (cap, steps[-1].after.names()))
        out = raise_if(out, unfinished, report, *sizes)
    *carry, count, converged = out
    return Result(steps[-1].after.skeleton.fill(carry), count, converged)


def _trace_cond(cond: Callable[..., Any], carry: CarryType) -> Trace[None]:
    def flat(*arrays: Array) -> tuple[Arrays, None]:
        answer = cond(carry.skeleton.fill(arrays))
        if (
            not eqx.is_array_like(answer)
            or jnp.ndim(answer)
            or jnp.result_type(answer) != jnp.bool_
        ):
            raise TypeError(
                f"`cond` must return one boolean, but returned {outline(answer)!r}. Return a "
                "comparison, and reduce an array with `.any()` or `.all()`. To stop each example "
                "on its own, put the loop under `jax.vmap`."
            )
        return [jnp.asarray(answer)], None

    return trace(flat, *carry.types)


def _run(
    programs: Sequence[Program],
    conds: Sequence[Program],
    cap: int,
    remat: Remat,
    consts: list[Arrays],
    cond_consts: list[Arrays],
    carry: Arrays,
) -> tuple[Arrays, Array, Arrays]:
    test = lambda k, carry: conds[k](*map(detach, [*cond_consts[k], *carry]))[0]
    decide = lambda stage, carry: test(stage + 1, carry)
    wants, steps, carry = run_stages(
        programs, consts, carry, cap, wants=test(0, carry), decide=decide, remat=remat
    )
    return [*carry, steps, ~wants], wants, [_size(detach(x)) for x in carry[:_LEAVES_SHOWN]]


def _size(x: Array) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.number):
        return jnp.float32(x.any() if x.dtype == bool else 0)
    return jnp.abs(x).max(initial=0).astype(jnp.float32)


def _cap_was_hit(cap: int, names: tuple[str, ...], *sizes: float) -> str:
    shown = ", ".join(
        f"{size:.6g} in `carry{name}`" for name, size in zip(names, sizes, strict=False)
    )
    return (
        f"`fn.while_loop` hit its cap: `cond` still holds after max_steps={cap} steps. The largest "
        f"magnitudes are then {shown or 'none'}. Raise `max_steps`, loosen `cond`, or pass "
        "`throw=False` and read `result.converged`."
    )
