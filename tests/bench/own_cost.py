"""A report's estimate of what --python and --torch cost a job, beside what they did cost.

Usage: build/venv/bin/python tests/bench/own_cost.py [--python PYTHON]... [--torch PYTHON]...

The true stretch is from steps just before and after the capture. It goes by the thread's CPU time,
scaled by how long the traced steps needed for theirs, so that other work on the machine cancels
out. A wait for the loader takes no CPU time, so that workload goes by the clock.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "gpu")]

from rig import BUILD, ROOT, Rig  # noqa: E402

JOB = Path(__file__).with_name("own_cost_job.py")
PYTHON_CASES = [(name, "--python") for name in ("function_calls", "library_code", "arithmetic")]
TORCH_CASES = [
    ("operators", "--torch"),
    ("operators", "--python"),
    ("model", "--torch"),
    ("model", "--python"),
    ("model", "--python --torch"),
    ("loader", "--python"),
]
MS_IN = {"ns": 1e-6, "us": 1e-3, "ms": 1, "s": 1e3}
ROW = "{:<16} {:<17} {:>5} {:>9} {:>6}"


def estimated_ms(rig, session):
    notes = json.loads(rig.client("report", session.folder, "--format", "json").stdout)["notes"]
    said = re.search(r"stretched the steps by about ([\d.]+) (\w+)", " ".join(notes))
    return float(said[1]) * MS_IN[said[2]] if said else 0


def measure(daemon, job, workload, flags, steps):
    """A traced step, its true stretch and the estimate of that, in milliseconds."""

    def run():
        return [float(ns) / 1e6 for ns in job.do(f"{workload} {steps}").split()]

    before = run()
    with daemon.capture(*flags.split()) as session:
        cpu, wall = run()
    after = run()
    if workload == "loader":
        stretch = wall - (before[1] + after[1]) / 2
    else:
        stretch = (cpu - (before[0] + after[0]) / 2) * wall / cpu
    return wall, stretch, estimated_ms(daemon.rig, session)


def compare(python, cases, options, folder):
    version = subprocess.check_output([python, "--version"], text=True).strip()
    print(f"\n{version} at {python}; shares of a traced step, as medians of the rounds")
    print(ROW.format("workload", "flags", "true", "estimate", "ratio"))
    with Rig(tempfile.mkdtemp(dir=folder)) as rig:
        daemon = rig.daemon()
        job = daemon.job(python, JOB, PYTHONPATH=str(ROOT / "tracer/python/package"))
        for workload, flags in cases:
            job.do(f"{workload} 5")
            rounds = [
                measure(daemon, job, workload, flags, options.steps) for _ in range(options.rounds)
            ]
            true = statistics.median(stretch / step for step, stretch, _ in rounds)
            estimate = statistics.median(estimate / step for step, _, estimate in rounds)
            figures = f"{true:.0%}", f"{estimate:.0%}", f"{estimate / true:.2f}"
            print(ROW.format(workload, flags, *figures), flush=True)
        job.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", action="append", default=[], help="an interpreter")
    parser.add_argument("--torch", action="append", default=[], help="one that has PyTorch")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", help="a folder to keep the sessions in")
    flags = parser.parse_args()
    if not flags.python and not flags.torch:
        flags.python = ["/usr/bin/python3", *sorted(BUILD.glob("conda/python3.1?/bin/python"))]
        flags.torch = list(BUILD.glob("venv-frameworks/bin/python"))
    with tempfile.TemporaryDirectory() as folder:
        for python in flags.python:
            compare(python, PYTHON_CASES, flags, flags.keep or folder)
        for python in flags.torch:
            compare(python, TORCH_CASES, flags, flags.keep or folder)


if __name__ == "__main__":
    main()
