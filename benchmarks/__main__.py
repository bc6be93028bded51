"""Prints one table of funcnets beside its peers, and draws three plots."""

import argparse
import os
import pathlib

import jax

from . import (
    bank,
    convolution,
    decode,
    fixed_point,
    interfaces,
    large,
    layers,
    optimisers,
    plots,
    port,
    remat,
    residual,
    roll,
    scale,
    static,
    sweeps,
    untuned,
    while_loop,
)

GROUPS = {
    "cold": residual.cold_rows,
    "step": residual.step_rows,
    "fit": residual.fit_rows,
    "large": large.rows,
    "untuned": untuned.rows,
    "interfaces": interfaces.rows,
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
    spread = f" ±{timing.spread:.0%}" if timing.spread else ""
    return f"{timing.median * factor:.3g} {unit}{spread}"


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
    parser, names = argparse.ArgumentParser(description=__doc__), [*GROUPS, "plots"]
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--plots", type=pathlib.Path, default="plots", help="where they go")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(names):
        parser.error(f"no such group: {', '.join(unknown)}")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    if "Haliax" not in residual.LIBRARIES:
        print("Haliax is not installed, and is left out.\n")
    print("| work | funcnets | peers | limit | best peer / funcnets | target |")
    print("|---|---|---|---|---|---|")
    for group in filter(GROUPS.get, args.groups or GROUPS):
        for row in GROUPS[group](args.repeats):
            print(line(row), flush=True)
        jax.clear_caches()
    if "plots" in (args.groups or names):
        for plot in plots.plots(args.repeats):
            print(f"\n{plots.draw(plot, args.plots)}, in {plot.y_label}:")
            for name, points in plot.lines.items():
                print(f"  {name}:", ", ".join(f"{y:.3g} at {x:,}" for x, y in points.items()))


if __name__ == "__main__":
    main()
