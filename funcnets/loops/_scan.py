from collections.abc import Callable

from jaxtyping import ArrayLike, Int, PRNGKeyArray, PyTree

from ..containers.stack import as_stacks, check_pair
from ..engine import check_body, check_options, read_xs, run_loop, with_keys
from ..tracing import Remat


def scan[Carry](
    f: Callable[..., tuple[Carry, object]],
    init: Carry,
    xs: PyTree = None,
    *,
    length: int | None = None,
    valid: Int[ArrayLike, ""] | None = None,
    key: PRNGKeyArray | None = None,
    reverse: bool = False,
    remat: Remat = False,
    unroll: int = 1,
) -> tuple[Carry, PyTree]:
    """Loops over `xs`, and collects an output from each step. It equals:

        carry, ys = init, [None] * len(xs)
        for i in reversed(range(len(xs))) if reverse else range(len(xs)):
            carry, ys[i] = f(carry, xs[i])  # and key=jax.random.fold_in(key, i), given a key
        return carry, stack(ys)             # arrays by jnp.stack, modules as a Stack

    - `xs`: any pytree of arrays, Stacks and Statics. It may be None, given `length`.
    - `valid`: how many steps, from the start of `xs`, are real. The rest leave the carry as it is,
      and their `y` is zeros. It may be traced, and under `vmap` differ per example.
    - `remat`: what the gradient stores. `False`: all but cheap arithmetic. `True`: one carry per
      step. `"nested"`: about `2 * sqrt(n)` carries. A `jax.checkpoint` policy: what it says.
    - `unroll`: how many steps to put in each iteration of the compiled loop.

    >>> total, sums = fn.scan(lambda total, x: (total + x, total + x), 0, jnp.array([1, 2, 3]))
    >>> sums.tolist()
    [1, 3, 6]
    """
    check_body(f, key, "`fn.scan`", positional=2)
    keyed = with_keys(f, key)
    body = lambda *args: check_pair(
        keyed(*args), "The body of `fn.scan`", "(carry, y)", "Without `y`, use `fn.fold`."
    )
    inputs = read_xs(xs, length)
    carry, ys = run_loop(
        body, init, inputs, valid=valid, reverse=reverse, remat=remat, unroll=unroll
    )
    return carry, as_stacks(ys, inputs)


def fold[Carry](
    f: Callable[..., Carry],
    init: Carry,
    xs: PyTree = None,
    *,
    length: int | None = None,
    valid: Int[ArrayLike, ""] | None = None,
    key: PRNGKeyArray | None = None,
    reverse: bool = False,
    remat: Remat = False,
    unroll: int = 1,
) -> Carry:
    """`fn.scan` without outputs. It equals:

        carry = init
        for i in reversed(range(len(xs))) if reverse else range(len(xs)):
            carry = f(carry, xs[i])  # and key=jax.random.fold_in(key, i), given a key
        return carry

    >>> fn.fold(lambda x, w: w * x, 1.0, jnp.array([2.0, 3.0, 4.0])).item()
    24.0
    """
    check_body(f, key, "`fn.fold`", positional=2)
    check_options(remat, unroll)
    inputs = read_xs(xs, length)
    if inputs.length == 0:
        return init
    keyed = with_keys(f, key)
    body = lambda *args: (keyed(*args), None)
    return run_loop(body, init, inputs, valid=valid, reverse=reverse, remat=remat, unroll=unroll)[0]
