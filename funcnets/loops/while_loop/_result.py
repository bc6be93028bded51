"""What `while_loop` and `fixed_point` return."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Int


class Result[Value](NamedTuple):
    """What a loop that stops on its own returns.

    It has the last `value`, the number of `steps` taken, and whether it `converged` before its cap.
    Under `vmap`, each is per example.

    >>> result = fn.while_loop(lambda x: x < 100, lambda x: 2 * x, 1, max_steps=5, throw=False)
    >>> result.value.item(), result.steps.item(), result.converged.item()
    (32, 5, False)
    """

    value: Value
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
