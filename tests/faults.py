"""Plants faults in a copy of funcnets, one at a time: `python -m funcnets.testing` must catch each.

Run it as `python -m tests.faults`, with `--products tf32` or `bfloat16` to round as a GPU or a TPU
does. To save time, it runs only the row that should fail. A fault
whose text is no longer in the source counts as missed.
"""

import argparse
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import NamedTuple

PACKAGE = pathlib.Path(__file__).parent.parent / "funcnets"
COARSE = pathlib.Path(__file__).parent / "testing/coarse.py"


class Fault(NamedTuple):
    row: str
    file: str
    right: str
    wrong: str


FAULTS = {
    "one key for all steps": Fault("scan", "_engine.py", "key_at(key, i)", "key_at(key, 0)"),
    "reverse is ignored": Fault("scan", "_execute.py", "reverse=layout.reverse)", "reverse=False)"),
    "keys follow the running order": Fault(
        "repeat", "_execute.py", "i - 1 if layout.reverse else i + 1", "i + 1"
    ),
    "outputs of segments out of order": Fault(
        "scan", "_execute.py", "collected[::-1] if layout.reverse else collected", "collected"
    ),
    "grad_steps is off by one": Fault(
        "repeat", "_repeat.py", "max(n - grad_steps, 0)", "max(n - grad_steps - 1, 0)"
    ),
    "grad_steps is ignored for a traced count": Fault(
        "repeat", "_repeat.py", '"grad_steps": grad_steps', '"grad_steps": None'
    ),
    "a traced count is one short": Fault(
        "repeat", "_repeat.py", "jnp.minimum(n, cap)", "jnp.minimum(n, cap - 1)"
    ),
    "nested remat drops the remainder": Fault(
        "scan", "_plan.py", "((whole, block), (remainder, None))", "((whole, block),)"
    ),
    "one padded step runs": Fault("scan", "_execute.py", "i < valid", "i <= valid"),
    "padding reaches the gradient": Fault(
        "scan", "_arrays.py", "return choose(active, x, lender[None])", "return x"
    ),
    "a switch runs in the wrong order": Fault(
        "static",
        "_execute.py",
        "np.array(piece.order[::-1] if layout.reverse else piece.order,",
        "np.array(piece.order[1:] + piece.order[:1],",
    ),
    "static runs ignore reverse": Fault(
        "static", "_xs.py", "runs[::-1] if reverse else runs", "runs"
    ),
    "stale code for another trace": Fault(
        "stack", "_cache.py", "(differentiable, identities, settings)", "(differentiable,)"
    ),
    "layers share the first one's floats": Fault(
        "stack", "_layers.py", "if len(set(map(repr, values))) == 1 else", "if values else"
    ),
    "a slice keeps the order": Fault(
        "stack",
        "_stack.py",
        "lambda a: a[index]",
        "lambda a: a[:: abs(index.step or 1)]",
    ),
    "layers are built from other keys": Fault(
        "layers",
        "_build.py",
        "lambda: [jax.random.split(key, n)]",
        "lambda: [jax.random.split(key, n)[::-1]]",
    ),
    "statistics are not updated": Fault(
        "layers",
        "_stack.py",
        "collect(self, step, x, self, key) if",
        "(collect(self, step, x, self, key)[0], self) if",
    ),
    "roll restarts its keys": Fault("roll", "_roll.py", "offset + positions", "positions - start"),
    "an index is clamped": Fault(
        "indices", "_index.py", '"fill" if eqx.is_inexact_array(array) else "clip"', '"clip"'
    ),
    "a negative position wraps": Fault(
        "indices",
        "_directory.py",
        "fill_value=len(self.names), wrap_negative_indices=False",
        "fill_value=len(self.names)",
    ),
    "an unknown id is an entry": Fault(
        "indices",
        "_directory.py",
        "len(self.members[group])).min",
        "len(self.members[group]) - 1).min",
    ),
    "examples of a bank share a key": Fault(
        "bank", "_routing.py", "key_at(key, n // choices)", "key"
    ),
    "an unused entry moves": Fault(
        "sparse_training", "_entries.py", "gradients[path] != 0, False", "True, False"
    ),
    "entries share the core's count": Fault(
        "sparse_training",
        "_evaluation.py",
        "owner in self.counts and operand.node in self._from_counts",
        "False",
    ),
    "an entry's schedule follows its own count": Fault(
        "sparse_training",
        "_counts.py",
        "tuple(counts[path[:-1]])",
        "sum(map(tuple, counts.values()), ())",
    ),
    "a mask sees a sample": Fault(
        "bank_training",
        "_sample.py",
        "return functools.wraps(value)(functools.partial(self._call, value))",
        "return value",
    ),
    "entries share their noise": Fault(
        "bank_training",
        "_graph.py",
        "[Value(node, 0, row) for row in rows]",
        "[Value(node, 0, 0) for row in rows]",
    ),
    "layers of different labels change places": Fault(
        "bank_training", "_evaluation.py", "order = np.argsort(", "order = np.sort("
    ),
    "a repeated id loses its step": Fault(
        "sparse_training",
        "_entries.py",
        "else _unique(rows, level.size)",
        "else jnp.sort(rows)",
    ),
    "the global norm is a layer's": Fault(
        "training", "_graph.py", "jnp.sum(x, dtype=x.dtype)", "jnp.max(x)"
    ),
    "a large step is never taken": Fault(
        "steps", "_step.py", "lax.cond(taken, ", "lax.cond(False, "
    ),
    "a step overwrites what it was given": Fault(
        "steps", "_buffers.py", "if in_place and not self._own.issuperset(changed)", "if False"
    ),
    "the tape replays from the wrong snapshot": Fault(
        "while_loop", "_tape.py", "self._slots.of(start))", "self._slots.of(start + 1))"
    ),
    "attention skips a tile in reach": Fault(
        "attention", "_tiles.py", "// self.keys.size + 1", "// self.keys.size"
    ),
    "a shared matrix meets the wrong steps' operands": Fault(
        "shared_weights",
        "_shared_weights.py",
        "self.products, matrices, operands)",
        "self.products, matrices, [x[::-1] for x in operands])",
    ),
    "routing mixes up its examples": Fault(
        "routing", "_routing.py", "+ rank - first_example[rows]", ""
    ),
    "the Trainer does nothing": Fault(
        "steps", "_step.py", "optax.apply_updates(x, updates[path])", "x"
    ),
    "a step is a fifth too long": Fault(
        "steps",
        "_step.py",
        "apply_updates(x, updates[path])",
        "apply_updates(x, 1.2 * updates[path])",
    ),
    "frozen layers train": Fault(
        "training", "_trainable.py", "p: ~frozen_layers(x,", "p: True | frozen_layers(x,"
    ),
}


def is_caught(fault, products="float32"):
    with tempfile.TemporaryDirectory() as folder:
        package = shutil.copytree(PACKAGE, pathlib.Path(folder, "funcnets"))
        files = [file for file in package.rglob(fault.file) if fault.right in file.read_text()]
        if len(files) != 1:
            return False
        (file,) = files
        file.write_text(file.read_text().replace(fault.right, fault.wrong))
        command = [sys.executable, COARSE, products, "--dtypes=float32", f"--only={fault.row}"]
        environment = {**os.environ, "PYTHONPATH": folder}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return "FAILED" in done.stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FAULTS))
    parser.add_argument("--products", choices=["float32", "tf32", "bfloat16"], default="float32")
    args, missed = parser.parse_args(), 0
    for name in args.names:
        caught = is_caught(FAULTS[name], args.products)
        missed += not caught
        print("caught" if caught else "MISSED", name, flush=True)
    sys.exit(missed)
