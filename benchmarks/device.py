"""Checks and times funcnets on this machine's device, offline, and writes one report.

Each part runs in a process of its own, and this one never opens the device. A part that passes its
share of the time is stopped, and the report says so.
"""

import argparse
import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time

from .measure import ROOT, example

EXAMPLES = "digits experts generic_step iterative_inference per_dataset recycling static_data"
EXAMPLES += " equilibrium predictive_coding recordings"
# With the most seconds for each. They add up to less than ten minutes.
PARTS = {
    "The kit": (240, ["-m", "funcnets.testing", "--examples=1", "--dtypes", "float32", "bfloat16"]),
    "The examples": (150, ["-m", "benchmarks.device", "--examples"]),
    "Benchmarks": (190, ["-m", "benchmarks", "accelerator", "attention", "--repeats=3"]),
}


def run_examples():
    sys.argv[1:] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for their plots
        for name in EXAMPLES.split():
            began = time.perf_counter()
            example(name).main()
            print(f"{name}: ran in {time.perf_counter() - began:.0f} s")


def run(limit, arguments):
    """How it ended, and what it printed."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **pipes) as child:
        try:
            out, errors = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            return f"stopped after {limit} s", child.communicate()[0]
        except KeyboardInterrupt:
            os.killpg(child.pid, signal.SIGKILL)
            raise
    return ("FAILED", out + errors[-3000:]) if child.returncode else ("passed", out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=pathlib.Path, default="device-report.md")
    parser.add_argument("--examples", action="store_true", help="run only the examples, here")
    args = parser.parse_args()
    if args.examples:
        return run_examples()
    sections, verdicts = ["# funcnets on this device\n"], set()
    for title, part in PARTS.items():
        began = time.perf_counter()
        verdict, output = run(*part)
        print(heading := f"{title}: {verdict} ({time.perf_counter() - began:.0f} s)", flush=True)
        sections.append(f"## {heading}\n\n```text\n{output.strip()}\n```\n")
        args.report.write_text("\n".join(sections))
        verdicts.add(verdict)
    print(f"The report is in {args.report}.")
    return int(verdicts != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
