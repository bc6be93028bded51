"""Prints one table of funcnets beside its peers: `python -m benchmarks [group ...]`."""

import argparse
import os

import jax

from . import (
    bank,
    convolution,
    decode,
    fixed_point,
    layers,
    optimisers,
    port,
    remat,
    residual,
    roll,
    scale,
    static,
    sweeps,
    while_loop,
)

GROUPS = {
    "cold": residual.cold_rows,
    "step": residual.step_rows,
    "fit": residual.fit_rows,
    "bank": bank.rows,
    "optimisers": optimisers.rows,
    "port": port.rows,
    "scale": scale.rows,
    "sweeps": sweeps.rows,
    "static": static.rows,
    "while": while_loop.rows,
    "fixed": fixed_point.rows,
    "roll": roll.rows,
    "remat": remat.rows,
    "layers": layers.rows,
    "conv": convolution.rows,
    "decode": decode.rows,
}


def show(timing, unit):
    if timing is None:
        return ""
    if unit == "B":
        return f"{timing.median / 1e6:,.4g} MB"
    factor, unit = (1, "s") if timing.median >= 1 else (1e3, "ms")
    return f"{timing.median * factor:.3g} {unit} ±{timing.spread:.0%}"


def line(row):
    peers = dict(row.timings)
    ours, limit = peers.pop("funcnets"), peers.pop("limit", None)
    ratio = min(timing.median for timing in peers.values()) / ours.median
    others = "; ".join(f"{name} {show(timing, row.unit)}" for name, timing in peers.items())
    cells = (
        row.work,
        show(ours, row.unit),
        others,
        show(limit, row.unit),
        f"{ratio:.3g}x",
        row.target,
    )
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; default: all")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    print("| work | funcnets | peers | raw JAX | best peer / funcnets | target |")
    print("|---|---|---|---|---|---|")
    for group in args.groups or GROUPS:
        for row in GROUPS[group](args.repeats):
            print(line(row), flush=True)


if __name__ == "__main__":
    main()
