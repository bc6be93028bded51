"""Damaged checkpoints of every format, read under caps on memory and time in another process."""

import pathlib
import random
import re
import resource
import shutil
import subprocess
import sys

import equinox as eqx
import flax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import funcnets as fn
from benchmarks.measure import peak_bytes

HUGE = [
    b"\xff" * 4,
    b"\x7f\xff\xff\xff",
    b"9" * 12,
    b"\xdd\x7f\xff\xff\xff",
    b"[" * 5000,
    b"\x91" * 5000,
    b"-1",
]


def damage(data, choose):
    at = choose.randrange(len(data))
    numbers = [m.span() for m in re.finditer(rb"\d+", data)] or [(at, at)]
    start, end = choose.choice(numbers)
    return choose.choice(
        [
            data[:at],
            data[:at] + bytes([data[at] ^ choose.randrange(1, 256)]) + data[at + 1 :],
            data[:at] + (huge := choose.choice(HUGE)) + data[at + len(huge) :],
            data[:start] + choose.choice([b"0", b"9" * (end - start), b"9" * 12]) + data[end:],
            data[:at] + data[at + choose.randrange(1, 20) :],
        ]
    )


def fuzz(folder, cases):
    tree = {"params": {"w": jnp.arange(6.0).reshape(2, 3), "b": jnp.ones(3, jnp.bfloat16)}}
    ours = {"blocks": fn.Stack.of([tree["params"]] * 2), "note": "text", "rate": 0.5}
    (folder / "ours, Orbax").mkdir()
    for name in "ours", "ours, Orbax":
        fn.save(folder / name, ours)
    (folder / "msgpack").write_bytes(flax.serialization.to_bytes(tree))
    ocp.PyTreeCheckpointer().save(folder / "Orbax", tree)
    load = lambda path: fn.load(path, ours)
    readers = [("ours", load, 1), ("ours, Orbax", load, 5), ("Orbax", fn.flax.read_checkpoint, 5)]
    readers += [(name, fn.flax.read_checkpoint, 1) for name in ("msgpack", "ours")]
    for name, read, _ in readers:
        read(folder / name)
    used = peak_bytes()
    size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**32,) * 2)

    choose, refused = random.Random(0), 0
    for name, read, slowness in readers:
        for i in range(cases // slowness):
            source, path = folder / name, folder / f"damaged {i}"
            (shutil.copytree if source.is_dir() else shutil.copy)(source, path)
            file = choose.choice(
                [f for f in sorted(path.rglob("*")) or [path] if f.is_file() and f.stat().st_size]
            )
            file.write_bytes(damage(file.read_bytes(), choose))
            try:
                found = read(path)
            except ValueError as error:
                assert str(path) in str(error) and not isinstance(error.__cause__, MemoryError), (
                    error
                )
                refused += 1
            else:  # only our own files have checksums
                assert read is not load or eqx.tree_equal(found, ours), (name, i, file)
            shutil.rmtree(path) if source.is_dir() else path.unlink()
    assert peak_bytes() - used < 200e6
    return refused


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_damaged_files_get_clear_errors(tmp_path):
    command = [sys.executable, "-m", __name__, tmp_path, "300"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and int(done.stdout) > 700, done.stderr[-3000:]


if __name__ == "__main__":
    print(fuzz(pathlib.Path(sys.argv[1]), int(sys.argv[2])))
