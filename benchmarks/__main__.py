"""Prints one table of funcnets beside its peers: `python -m benchmarks [group ...]`."""

import argparse
import os

import jax

from . import residual, static, sweeps

GROUPS = {
    "cold": residual.cold_rows,
    "step": residual.step_rows,
    "sweeps": sweeps.rows,
    "static": static.rows,
}


def show(timing):
    if timing is None:
        return ""
    scale, unit = next(
        (s, u)
        for s, u in ((1, "s"), (1e3, "ms"), (1e6, "µs"))
        if timing.median * s >= 1 or s == 1e6
    )
    return f"{timing.median * scale:.3g} {unit} ±{timing.spread:.0%}"


def line(row):
    peers = dict(row.timings)
    ours, limit = peers.pop("funcnets"), peers.pop("limit", None)
    ratio = min(timing.median for timing in peers.values()) / ours.median
    others = "; ".join(f"{name} {show(timing)}" for name, timing in peers.items())
    return f"| {row.work} | {show(ours)} | {others} | {show(limit)} | {ratio:.3g}x | {row.target} |"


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
