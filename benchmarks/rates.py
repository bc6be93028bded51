"""How well heads learn at each peak rate, with and without `sparse=True`. It times nothing.

Run it as `python -m benchmarks.rates`. The model is that of `examples/recordings.py`, with one of
its 300 recordings in each batch, so that each head is used in about 20 of the steps.
"""

import jax
import optax

import funcnets as fn
from examples import recordings

STEPS, RATES = 6000, (0.001, 0.003, 0.01, 0.03, 0.1)
WAYS = {  # whether it is sparse, and a factor on the heads' rate
    "by default": (False, 1),
    "`sparse=True`": (True, 1),
    "`sparse=True`, heads at 10 times the rate": (True, 10),
}


def unexplained(model, rate, sparse, factor):
    optimiser = optax.adamw(optax.warmup_cosine_decay_schedule(0, rate, STEPS // 10, STEPS))
    optimiser = fn.per_layer(optimiser, rates=lambda m: [((m.read_in, m.read_out), factor)])
    trainer = fn.Trainer(model, optimiser, recordings.loss, sparse=sparse)
    trainer = trainer.fit(recordings.simulate(recordings.WIDTHS, 0, mixed=1), STEPS, progress=False)
    held_out = map(recordings.simulate(recordings.WIDTHS, 0), recordings.UNSEEN)
    return trainer.evaluate(held_out)["loss"]


if __name__ == "__main__":
    model = recordings.network(jax.random.key(0))
    print("| peak rate |", " | ".join(map(str, RATES)), "|")
    for name, settings in WAYS.items():
        errors = (f"{unexplained(model, rate, *settings):.0%}" for rate in RATES)
        print(f"| {name} |", " | ".join(errors), "|")
