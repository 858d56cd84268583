#!/usr/bin/env python3
"""`why` and `stacks` on a simulated fleet with one slow GPU, against their targets.

build/venv/bin/python tests/bench/fleet.py [--hosts 125 1250] [-- FLAGS OF simulated_fleet]

The fleet shares the machine with the client, so its CPU time is in the wall time. Most of that is
the daemons' summaries, which a cluster makes on all its hosts at once.
"""

import argparse
import json
import struct
import sys
import tempfile
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("support", "gpu")]

from rig import Rig  # noqa: E402
from simulated_fleet import Fleet  # noqa: E402

# The history is about what `why` asks of 10,000 ranks, and the same at each size.
JOB = [
    "--fault",
    "slow-gpu",
    "--history",
    "30s",
    "--future",
    "10s",
    "--skew",
    "1s",
    "--drift",
    "20",
]
TARGET_HOSTS = 1250
MOST_GROWTH = 12  # For ten times the hosts.
MOST_SUMMARY_BYTES = 1000
# A figure's heading, how to get it from a run, and its format.
FIGURES = {
    "wall s": (lambda run: run.seconds, ".1f"),
    "CPU s": (lambda run: run.cpu_seconds, ".1f"),
    "peak MiB": (lambda run: run.peak_mib, ".0f"),
    "threads": (lambda run: run.peak_threads, "d"),
    "down MB": (lambda run: run.downloaded_bytes / 1e6, ".1f"),
    "fleet CPU s": (lambda run: run.fleet_cpu_seconds, ".1f"),
}
TARGETS = {
    "why": {"wall s": 18, "peak MiB": 1024, "down MB": 50, "threads": 39},
    "stacks": {"wall s": 5},
}


def summary_bytes_in(stream):
    """proto/xplane/frame.h has the layout. `is_summary` is the last field of a header."""
    data, at, total = stream.read_bytes(), 0, 0
    while at < len(data):
        header_size, chunk_size = struct.unpack_from("<II", data, at + 4)
        header_end = at + 16 + header_size
        if data.endswith(b"\x38\x01", at, header_end):
            total += header_end + chunk_size - at
        at = header_end + chunk_size
    return total


def summary_bytes_per_step(fleet, session):
    manifest = json.loads((session / "session.json").read_text())
    live_ns = int(manifest["stop_ns"]) - int(manifest["history_until_ns"])
    whole_ns = int(manifest["stop_ns"]) - int(manifest["start_ns"])
    steps = min(whole_ns, live_ns + fleet.truth["history_ns"]) / fleet.truth["step_ns"]
    return sum(map(summary_bytes_in, session.glob("*.chunks"))) / (steps * fleet.truth["size"])


def print_row(command, hosts, cells, remark=""):
    print(
        f"{command:8}{hosts:>7}" + "".join(f"{cell:>13}" for cell in cells), "", remark, flush=True
    )


def print_run(command, hosts, run, is_right):
    cells = [format(get(run), form) for get, form in FIGURES.values()]
    print_row(command, hosts, cells, "right" if is_right else f"WRONG\n{run.stderr[-2000:]}")


def measure(hosts, flags):
    """Returns the run of each command, the bytes of summary, and whether both answers are right."""
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        fleet = Fleet(rig, "--hosts", hosts, *JOB, *flags)
        stacks = fleet.client("stacks")
        has_all = stacks.returncode == 0 and f"ranks 0-{fleet.truth['size'] - 1}" in stacks.stdout
        print_run("stacks", hosts, stacks, has_all)
        session = rig.new_path("evidence")
        why = fleet.client("why", "-f", "json", "-o", session)
        score = fleet.score(why.json) if why.stdout else None
        is_right = why.returncode == 0 and score.first_is_right and not score.innocents
        print_run("why", hosts, why, is_right)
        if score and not is_right:
            print(score)
        summary = summary_bytes_per_step(fleet, session) if score else 0
        return {"why": why, "stacks": stacks}, summary, has_all and is_right


def holds(what, figure, most):
    print(f"{what:52}{figure:10.1f}, at most {most:<6}{'met' if figure <= most else 'MISSED'}")
    return figure <= most


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[TARGET_HOSTS // 10, TARGET_HOSTS])
    parser.add_argument("flags", nargs="*", help="for simulated_fleet, such as --delay 40ms")
    options = parser.parse_args()
    print_row("", "hosts", FIGURES)
    results = {hosts: measure(hosts, options.flags) for hosts in options.hosts}
    print()
    checks = []
    for hosts, (runs, summary, is_right) in results.items():
        checks.append(is_right)
        if summary:
            what = f"bytes of summary for a rank and step, {hosts} hosts"
            checks.append(holds(what, summary, MOST_SUMMARY_BYTES))
        for command, run in runs.items():
            for name, most in TARGETS[command].items() if hosts == TARGET_HOSTS else ():
                checks.append(
                    holds(f"{command}, {hosts} hosts: {name}", FIGURES[name][0](run), most)
                )
            for name in ("wall s", "CPU s", "peak MiB") if hosts / 10 in results else ():
                get = FIGURES[name][0]
                growth = get(run) / get(results[hosts // 10][0][command])
                what = f"{command}, {hosts} hosts over {hosts // 10}: {name}"
                checks.append(holds(what, growth, MOST_GROWTH))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
