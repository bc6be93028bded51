"""Checks funcnets against plain Python on this machine's device, and prints a table."""

import argparse
import sys
import time
import traceback
import warnings
from collections.abc import Sequence

import jax
from tqdm.auto import tqdm

from ._assertions import tolerance
from ._suite import DTYPES, PROPERTIES, mesh_devices

SIMULATED_DEVICES = 8


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m funcnets.testing", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu", "tpu"], help="default: JAX's choice")
    parser.add_argument(
        "--examples", type=int, default=2, help="to draw for each cell (default: 2)"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PROPERTIES,
        default=list(PROPERTIES),
        metavar="ROW",
        help=", ".join(PROPERTIES),
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--shrink", action="store_true", help="look for the smallest failing case")
    args = parser.parse_args(arguments)
    if args.examples < 1:
        parser.error("--examples must be at least 1")
    if args.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", SIMULATED_DEVICES)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    device = jax.devices()[0]
    if args.device not in (None, device.platform):
        parser.error(
            f"JAX runs on {device.platform}, not on a {args.device}. "
            "Install JAX for that device, and check JAX_PLATFORMS."
        )
    cells = [
        (row, dtype)
        for row in args.only
        for dtype in args.dtypes
        if dtype in PROPERTIES[row].dtypes
    ]
    if not cells:
        parser.error("none of these rows is checked in these dtypes")
    print(f"jax {jax.__version__} on {device.platform} ({device.device_kind})")
    print(f"meshes of {len(mesh_devices())} {mesh_devices()[0].platform} devices")
    print(f"tolerance for float32, over 25 operations: {tolerance('float32'):.2g}", flush=True)

    began, failures = time.perf_counter(), {}
    for row, dtype in (progress := tqdm(cells, unit="cell", leave=False)):
        progress.set_description(f"{row}, {dtype}")
        try:
            with warnings.catch_warnings(action="error"):
                PROPERTIES[row].run(dtype, args.examples, args.shrink)
        except Exception as error:
            failures[row, dtype] = error
        if args.examples > 10:
            # Each compiled program maps memory, and a process has only so many maps.
            jax.clear_caches()

    result = lambda *cell: "FAILED" if cell in failures else "ok" if cell in cells else "-"
    for row in ["", *args.only]:
        print(
            f"{row:17}"
            + "".join(f"{result(row, d) if row else d:11}" for d in args.dtypes).rstrip()
        )
    for (row, dtype), error in failures.items():
        print(f"\n{row}, {dtype}: {''.join(traceback.format_exception_only(error))}", end="")
    print(
        f"\n{len(cells) - len(failures)} passed, {len(failures)} failed, "
        f"in {time.perf_counter() - began:.0f} s"
    )
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
