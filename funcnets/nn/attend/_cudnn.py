"""cuDNN's attention, for a value and its gradient on an NVIDIA GPU.

That kernel has no forward mode and no second derivative. Those, `vmap`, and a program that is
lowered for another platform, go through the tiles.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...tracing import Arrays, select, trace, zeros
from ...tree import Skeleton, split
from ._derivatives import Operations
from ._logits import Dropping, Heads, Reach
from ._tiles import Tiling

PLATFORM = "cuda"


def has_cudnn() -> bool:
    """JAX cannot even trace the kernel on a host without such a GPU."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def suits_cudnn(reach: Reach, x: Heads) -> bool:
    """With a mask or a bias, a query may see no key, for which cuDNN has another answer."""
    *_, queries, dim = x.q.shape
    return (
        x.q.dtype in (jnp.bfloat16, jnp.float16)
        and all(isinstance(n, int) and n for n in (*x.q.shape, *x.k.shape))
        and (queries > 1 and dim <= 128 and dim % 8 == 0)
        and all(a is None for a in (x.bias, x.mask, x.q_segments, x.filled))
        and (reach.window is None or reach.is_causal)
        and all(jax.typeof(a).sharding.mesh.empty for a in (x.q, x.k, x.v))
        and has_cudnn()
    )


def attend_by_cudnn(reach: Reach, x: Heads, dropout: Dropping) -> Array:
    arrays, skeleton = split((x, dropout, None))
    return _WithCudnn(reach, skeleton, arrays).attend()(*arrays)[0]


class _WithCudnn(Operations):
    """Its outputs are attention's, and what cuDNN's gradient needs."""

    def __init__(self, reach: Reach, skeleton: Skeleton, arrays: Arrays):
        super().__init__(reach, skeleton, arrays)
        self.settings = "cudnn", self.settings

        def with_residuals(*qkv: Array) -> tuple[Arrays, Any]:
            y, pull = jax.vjp(self._kernel, *qkv)
            residuals, treedef = jax.tree.flatten(pull)
            return [y, *residuals], treedef

        self.program, self.consts, self.pull_treedef = trace(with_residuals, *self.types[:3])
        self.out_types = list(self.program.out_types)
        self.source = self.program.jaxpr  # JAX must see the kernel, to lower it with its devices

    def _kernel(self, q: Array, k: Array, v: Array) -> Array:
        by_position = lambda x: jnp.swapaxes(jax.lax.collapse(x, 1, 3), 1, 2)
        window = self.reach.window
        y = jax.nn.dot_product_attention(
            *map(by_position, (q, k, v)),
            scale=self.reach.scale,
            is_causal=self.reach.is_causal,
            local_window_size=(window - 1, 0) if window and window < k.shape[-2] else None,
            implementation="cudnn",
        )
        return jnp.swapaxes(y, 1, 2).reshape(q.shape)

    def forward(self, *arrays: Array, apart: bool = False) -> Arrays:
        return [super().forward(*arrays, apart=apart)[0], *map(zeros, self.out_types[1:])]

    def saved(self, tiling: Tiling, outputs: Arrays) -> Arrays:
        return tiling.forward()

    def platform_rules(self, run: Callable[..., Arrays], moving: list[bool] | None) -> Any:
        def by_cudnn(*args: Array) -> Arrays:
            if moving is None:
                return self.program(*self.consts, *args[:3])
            *residuals, cotangent = args[len(self.types) + 1 :]
            return select(self.pull_treedef.unflatten(residuals)(cotangent), moving[:3])

        return {"run_on": {PLATFORM: by_cudnn}, "run_example": run}
