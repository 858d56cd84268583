"""What --torch and --torch-shapes add to an operator, as a ratio to what torch.profiler adds.

Usage: build/venv/bin/python tests/bench/torch_tracer.py [--python PYTHON]... [--rounds N]

--torch-shapes is compared with record_shapes=True. The floor is a callback that does nothing, and
for shapes asks for the inputs: PyTorch charges that to any tracer.

Two processes, or two seconds of one, differ by more than any of this. So one process takes turns of
a few milliseconds, with PyTorch's callbacks switched off and on. A figure is the median of what a
turn takes beyond the one before it, in the calling thread's CPU time; `noise` is that with no
callback. What torch.profiler spends after its window is not counted, and neither is the daemon.
"""

import argparse
import collections
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "gpu")]

from rig import BUILD, Rig  # noqa: E402

JOB = Path(__file__).with_name("torch_tracer_job.py")
WORKLOADS = ["operator", "autograd", "training"]
# For each of our flags: the job's words for the floor and for torch.profiler, and the target.
FLAGS = {
    "--torch": ("empty", "profiler", 0.4),
    "--torch-shapes": ("empty+inputs", "profiler+shapes", 0.6),
}
ROW = "{:<9} {:<15} {:>6} {:>6} {:>6} {:>6} {:>7} {:>12} {:>6} {:>7}"


def measure(python, rounds):
    """The pairs of turns, by workload and then by observer or flag."""
    pairs = {workload: collections.defaultdict(list) for workload in WORKLOADS}
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        daemon = rig.daemon()
        command = [python, JOB, BUILD / "tests/libempty_callback.so"]
        job = daemon.job(*command, first=["operator none"])

        def take_turns(key, observer):
            for workload in WORKLOADS:
                pairs[workload][key] += json.loads(job.do(f"{workload} {observer}"))

        for _ in range(rounds):
            take_turns("none", "none")
            for flag, (floor, theirs, _) in FLAGS.items():
                take_turns(floor, floor)
                take_turns(theirs, theirs)
                with daemon.capture(flag) as session:
                    take_turns(flag, "none")
                session.expect_complete()  # A dropped event is cheaper.
    return pairs


def print_rows(workload, pairs):
    """Returns whether all met their targets."""
    plain = statistics.median(off for turns in pairs.values() for off, _ in turns)
    # As a share of the turn before, since the machine's speed changes from second to second.
    added = {
        key: plain * statistics.median(on / off - 1 for off, on in turns)
        for key, turns in pairs.items()
    }
    met = True
    for flag, (floor, theirs, target) in FLAGS.items():
        times = (f"{added[key]:+.0f}" for key in ("none", floor, flag, theirs))
        ratios = (f"{added[key] / added[theirs]:.2f}" for key in (floor, flag))
        print(ROW.format(workload, flag, f"{plain:.0f}", *times, *ratios, target))
        met &= added[flag] <= target * added[theirs]
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", action="append", help="an interpreter that has PyTorch")
    parser.add_argument("--rounds", type=int, default=6)
    flags = parser.parse_args()
    met = True
    for python in flags.python or [BUILD / "venv-frameworks/bin/python"]:
        ask = "from importlib.metadata import version; print(version('torch'))"
        version = subprocess.check_output([python, "-c", ask], text=True).strip()
        print(f"PyTorch {version}; nanoseconds an operator")
        columns = ["plain", "noise", "floor", "ours", "theirs", "floor/theirs", "ratio", "target"]
        print(ROW.format("workload", "flag", *columns), flush=True)
        for workload, pairs in measure(python, flags.rounds).items():
            met &= print_rows(workload, pairs)
    print("Every ratio meets its target." if met else "A ratio is above its target.")


if __name__ == "__main__":
    main()
