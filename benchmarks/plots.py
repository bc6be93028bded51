"""How cost grows with size: the measurements, and their drawing."""

import itertools
import statistics
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from . import bank
from .measure import in_fresh_process, warm
from .remat import scratch
from .residual import LIBRARIES, cold_start_seconds

matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "funcnets"})


class Plot(NamedTuple):
    name: str
    title: str
    x_label: str
    y_label: str
    lines: dict[str, dict[int, float]]


def cold_start(repeats):
    def median(name, depth):
        runs = (in_fresh_process(cold_start_seconds, name, depth) for _ in range(min(repeats, 3)))
        return statistics.median(runs)

    names = [name for name in LIBRARIES if name != "limit"]
    lines = {name: {} for name in names}
    for depth, name in itertools.product((4, 16, 128, 1024), names):
        lines[name][depth] = median(name, depth)
    lines["Python loop"] = {
        n: in_fresh_process(cold_start_seconds, "Python loop", n) for n in (4, 16, 64)
    }
    title = "Build, compile and take the first training step"
    return Plot("cold-start", title, "layers", "seconds", lines)


def bank_step(repeats):
    lines = {"funcnets": {}, "sparse=True": {}, "dense Adam": {}}
    for size in 2, 10, 50, 500, 5000:
        steps = bank.ours(size, sparse=False), bank.ours(size, sparse=True), bank.dense(size)
        timings = warm(dict(zip(lines, steps, strict=True)), repeats)
        for name, timing in timings.items():
            lines[name][size] = 1e3 * timing.median
    return Plot("bank", "A training step", "entries in the bank", "milliseconds", lines)


def memory(repeats):
    options = {
        "funcnets": False,
        "funcnets, remat=True": True,
        'funcnets, remat="nested"': "nested",
        "lax.scan": None,
    }
    depths = 4, 16, 64, 256, 1024
    lines = {name: {n: scratch(remat, n) / 1e6 for n in depths} for name, remat in options.items()}
    return Plot("memory", "Scratch memory of a gradient", "layers", "MB", lines)


def draw(plot, folder):
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in plot.lines.items():
        width = 2.5 if name.startswith("funcnets") else 1
        axes.loglog(*zip(*points.items(), strict=True), "o-", label=name, lw=width, ms=2 + width)
    axes.set(title=plot.title, xlabel=plot.x_label, ylabel=plot.y_label)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:,g}")
    axes.legend(frameon=False)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := folder / f"{plot.name}.svg", metadata={"Date": None})
    return path


def plots(repeats):
    return (measure(repeats) for measure in (cold_start, bank_step, memory))
