"""How the peers take a training step, and the check that all sides train alike."""

import functools
import json
import subprocess
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..measure import ROOT, TORCH_PYTHON, allowed
from ..residual import stepper
from ..training import clipped_adamw


def our_step(trainer, *batch):
    trainer, metrics = trainer.step(*batch)
    return trainer, metrics["loss"]


def flax_step(params, loss, batch, is_stacked=lambda name: True):
    """Takes the next step in each call. It donates flat leaves, which is the quickest way."""
    paths, treedef = jax.tree.flatten_with_path(params)
    leaves = [jnp.copy(x) for _, x in paths]
    decays = [x.ndim > 1 + is_stacked(jax.tree_util.keystr(path)) for path, x in paths]
    optimiser = clipped_adamw(decays=decays)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, *batch):
        leaves, opt_state = state
        value, gradients = jax.value_and_grad(lambda x: loss(treedef.unflatten(x), *batch))(leaves)
        updates, opt_state = optimiser.update(gradients, opt_state, leaves)
        return (optax.apply_updates(leaves, updates), opt_state), value

    return stepper(step, (leaves, optimiser.init(leaves)), batch)


def pytorch_step(model, settings, arrays):
    """Takes the next step of a model in `pytorch.py`, whose process waits for its turns."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **arrays)
        script = ROOT / "benchmarks/models/pytorch.py"
        child = subprocess.Popen(
            [TORCH_PYTHON, "-P", script, model, json.dumps(settings), file.name], **pipes
        )
        child.stdout.readline()  # once it has read the file

    def step():
        child.stdin.write("\n")
        return float(child.stdout.readline())

    return step


def trained_alike(steps, tolerance):
    losses = {name: [float(step()) for _ in range(3)] for name, step in steps.items()}
    for name, own in losses.items():
        np.testing.assert_allclose(own, losses["funcnets"], allowed(tolerance), err_msg=name)
    return steps
