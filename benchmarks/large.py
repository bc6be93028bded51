"""Training steps of the residual stack that are bound by arithmetic and memory, and their memory.

The limit is the step's matrix products alone. The last peer is tuned by hand, with the
`jax.checkpoint` policy that is fastest here.
"""

import jax
import jax.numpy as jnp

from .measure import Row, Timing, in_fresh_process, interleave, largest_program, seconds, warm
from .residual import LIBRARIES, batch, library, ours, raw, same_start, stepper

SIZES = (24, 256, 64), (12, 128, 1024)  # depth, width and batch
PEERS = [name for name in LIBRARIES if name not in ("funcnets", "limit")]
TUNED, DONATING, FIT_STEPS = "raw JAX with remat", "`donate=True`", 50


def products(depth, width, size):
    """The six products of each layer, on operands that stay in the cache."""
    x, up = jnp.ones((size, width)), jnp.ones((width, 2 * width))
    h, down = x @ up, up.T + 0

    def layer(carry, _):
        x, h, up, down = jax.lax.optimization_barrier(carry[0])
        return ((x, h, up, down), (x @ up, h @ down, h @ up.T, x @ down.T, x.T @ h, h.T @ x)), None

    start = layer(((x, h, up, down),), None)[0]
    run = jax.jit(lambda start: jax.lax.scan(layer, start, length=depth)[0])
    return lambda: run(start)


def start(name, depth, width):
    """A contender's step, and its state."""
    key = jax.random.key(0)
    if name == DONATING:
        return ours.step, ours.trainer(ours.build(key, depth, width), donate=True)
    if name == TUNED:
        return raw.step_with_remat, raw.start(key, depth, width)
    return library(name).step, library(name).start(key, depth, width)


def step_bytes(name, depth, width, size):
    if name == "fit":
        trainer = ours.start(jax.random.key(0), depth, width)
        trainer.fit([batch(size, width)], progress=False)
        return largest_program()
    step, state = start(name, depth, width)
    jax.block_until_ready(step(state, *batch(size, width))[1])
    return largest_program()


def rows(repeats):
    for depth, width, size in SIZES:
        model = f"{depth} x {width}, batch {size:,}"
        states, data = same_start(depth, width, size)
        steps = {name: stepper(library(name).step, states[name], data) for name in PEERS}
        steps["funcnets"] = stepper(ours.step, states.pop("funcnets"), data)
        steps |= {name: stepper(*start(name, depth, width), data) for name in (DONATING, TUNED)}
        timings = warm(steps | {"limit": products(depth, width, size)}, 3 * repeats)
        for option in "funcnets", DONATING:
            work = f"training step, {model}" + f", {option}" * (option == DONATING)
            own = {name: timings[name] for name in (*PEERS, "limit")}
            yield Row(work, {**own, "funcnets": timings[option]})
        own = {name: timings[name] for name in ("funcnets", TUNED, "limit")}
        yield Row(f"training step, {model}, tuned peer", own)

        trainer, batches = ours.start(jax.random.key(0), depth, width), [data] * FIT_STEPS
        runs = {name: lambda step=steps[name]: [step() for _ in range(FIT_STEPS)] for name in PEERS}
        runs["funcnets"] = lambda t=trainer, b=batches: t.fit(b, progress=False).model
        runs["funcnets"]()
        each = {name: lambda run=run: seconds(run) / FIT_STEPS for name, run in runs.items()}
        yield Row(f"a step of `fit`, {model}", interleave(each, repeats))

        names = "funcnets", DONATING, "fit", *PEERS
        memory = {name: in_fresh_process(step_bytes, name, depth, width, size) for name in names}
        state = Timing(memory["NNX"]["held"], 0)  # the model, Adam's moments and the batch
        for option in "funcnets", DONATING, "fit":
            peaks = {name: Timing(memory[name]["peak"], 0) for name in PEERS}
            peaks |= {"funcnets": Timing(memory[option]["peak"], 0), "limit": state}
            work = f"peak memory, {model}" + f", {option}" * (option != "funcnets")
            yield Row(work, peaks, "B")
