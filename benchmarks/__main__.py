"""Prints one table of funcnets beside its peers, and draws three plots."""

import argparse
import pathlib

from . import plots, residual, table
from .measure import in_fresh_process, machine
from .table import GROUPS


def main():
    parser, names = argparse.ArgumentParser(description=__doc__), [*GROUPS, "plots"]
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--plots", type=pathlib.Path, default="plots", help="where they go")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(names):
        parser.error(f"no such group: {', '.join(unknown)}")
    print(in_fresh_process(machine), end="\n\n")  # this process leaves the device to the others
    if "Haliax" not in residual.LIBRARIES:
        print("Haliax is not installed, and is left out.\n")
    print("| work | funcnets | peers | limit | speed-up |")
    print("|---|---|---|---|---|")
    for group in filter(GROUPS.get, args.groups or GROUPS):
        # What ran earlier in a process shifts timings, through the state of its heap.
        print(*in_fresh_process(table.lines, group, args.repeats), sep="\n", flush=True)
    if "plots" in (args.groups or names):
        for plot in plots.plots(args.repeats):
            print(f"\n{plots.draw(plot, args.plots)}, in {plot.y_label}:")
            for name, points in plot.lines.items():
                print(f"  {name}:", ", ".join(f"{y:.3g} at {x:,}" for x, y in points.items()))


if __name__ == "__main__":
    main()
