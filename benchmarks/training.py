"""The optimiser of all the training rows, as people set it up."""

import jax
import optax


def of_rank_above(rank):
    return lambda tree: jax.tree.map(lambda x: x.ndim > rank, tree)


def clipped_adamw(layer_axes=0, decays=None):
    """It decays matrices only. A peer's arrays have a layer axis, and ours show none."""
    rate = optax.warmup_cosine_decay_schedule(1e-4, 1e-3, 100, 100_000)
    adamw = optax.adamw(rate, mask=decays or of_rank_above(1 + layer_axes))
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)
