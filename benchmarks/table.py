"""The groups of rows, and how a row is written."""

from . import (
    accelerator,
    attention,
    bank,
    convolution,
    decode,
    experts,
    fixed_point,
    generate,
    interfaces,
    large,
    layers,
    mechanisms,
    optimisers,
    port,
    reading,
    remat,
    residual,
    roll,
    scale,
    seeds,
    static,
    sweeps,
    while_loop,
)
from .models import blocks, language

GROUPS = {
    "llama": language.rows,
    "recurrent": blocks.recurrent_rows,
    "mechanisms": mechanisms.rows,
    "cold": residual.cold_rows,
    "step": residual.step_rows,
    "fit": residual.fit_rows,
    "large": large.rows,
    "models": blocks.rows,
    "interfaces": interfaces.rows,
    "bank": bank.rows,
    "optimisers": optimisers.rows,
    "port": port.rows,
    "reading": reading.rows,
    "scale": scale.rows,
    "sweeps": sweeps.rows,
    "seeds": seeds.rows,
    "static": static.rows,
    "while": while_loop.rows,
    "fixed": fixed_point.rows,
    "roll": roll.rows,
    "remat": remat.rows,
    "layers": layers.rows,
    "attention": attention.rows,
    "accelerator": accelerator.rows,
    "experts": experts.rows,
    "conv": convolution.rows,
    "decode": decode.rows,
    "generate": generate.rows,
}


def show(timing, unit):
    if timing is None:
        return ""
    if unit == "B":
        return f"{timing.median / 1e6:,.4g} MB"
    factor, unit = (1, "s") if timing.median >= 1 else (1e3, "ms")
    spread = f" ±{timing.spread:.0%}" if timing.spread else ""
    return f"{timing.median * factor:.3g} {unit}{spread}"


def speed_up(ours, peers):
    """Over the best of the others, and over PyTorch."""
    others = [timing.median for name, timing in peers.items() if name != "PyTorch"]
    ratios = [f"{min(others) / ours.median:.3g}x"] if others else []
    if "PyTorch" in peers:
        ratios.append(f"{peers['PyTorch'].median / ours.median:.3g}x PyTorch")
    return "; ".join(ratios)


def line(row):
    peers = dict(row.timings)
    ours, limit = peers.pop("funcnets"), peers.pop("limit", None)
    others = "; ".join(f"{name} {show(timing, row.unit)}" for name, timing in peers.items())
    cells = row.work, show(ours, row.unit), others, show(limit, row.unit), speed_up(ours, peers)
    return f"| {' | '.join(cells)} |"


def lines(group, repeats):
    return [line(row) for row in GROUPS[group](repeats)]
