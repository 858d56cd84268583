"""What --python adds to a call, beside cProfile. torch_tracer.py measures --torch.

Usage: build/venv/bin/python tests/bench/host_tracers.py [--python PYTHON]...

Times are the calling thread's CPU time, the least of all rounds. What cProfile spends
after its window is not counted, and neither is the daemon. `idle` is a process with the agent,
between captures, less one without; `noise` is the difference between two without.
"""

import argparse
import collections
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "gpu")]

from harness import Job  # noqa: E402
from rig import BUILD, Rig  # noqa: E402

JOB = Path(__file__).with_name("host_tracers_job.py")
WORKLOADS = ["function_calls", "builtin_calls", "library_code"]
ROW = "{:<24} {:>7} {:>7} {:>7} {:>7} {:>7} {:>6}"


def plain_job(rig, python):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return Job(rig.start("plain", [python, JOB], **pipes)[0])


def compare(python, rounds):
    """Returns whether each workload met the target: at most half of cProfile's cost."""
    version = subprocess.check_output([python, "--version"], text=True).strip()
    print(f"\n{version} at {python}; nanoseconds each")
    print(ROW.format("workload", "plain", "noise", "idle", "ours", "theirs", "ratio"))
    met = True
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        daemon = rig.daemon()
        ours = daemon.job(python, JOB)
        plain, twin, theirs = (plain_job(rig, python) for _ in range(3))
        for workload in WORKLOADS:
            times = collections.defaultdict(list)

            def measure(key, job, profiler="none", workload=workload, times=times):
                times[key] += [float(job.do(f"{workload} {profiler}")) for _ in range(3)]

            for _ in range(rounds):
                measure("plain", plain)
                measure("twin", twin)
                measure("idle", ours)
                measure("theirs", theirs, "cProfile")
                with daemon.capture("--python") as session:
                    measure("ours", ours)
                session.expect_complete()  # A dropped event is cheaper.
            base = min(times["plain"])
            added = {key: min(times[key]) - base for key in ("twin", "idle", "ours", "theirs")}
            ratio = added["ours"] / added["theirs"]
            met &= ratio <= 0.5
            figures = (f"{value:+.1f}" for value in added.values())
            print(ROW.format(workload, f"{base:.1f}", *figures, f"{ratio:.2f}"), flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", action="append", default=[], help="an interpreter")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    if not flags.python:
        flags.python = ["/usr/bin/python3", *sorted(BUILD.glob("conda/python3.1?/bin/python"))]
    met = [compare(python, flags.rounds) for python in flags.python]
    print("\nEvery ratio is at most 0.5." if all(met) else "\nA ratio is above the target of 0.5.")


if __name__ == "__main__":
    main()
