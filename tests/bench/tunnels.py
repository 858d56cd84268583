#!/usr/bin/env python3
"""Measures what a simulated fleet costs the client directly, through a relay, and as pods.

build/venv/bin/python tests/bench/tunnels.py [--hosts 1250] [--command stacks]

kubectl is a stand-in written in Python, so the time of the pods' row is mostly its own.
"""

import argparse
import sys
import tempfile
import threading
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("support", "gpu", "bench")]

import pytest  # noqa: E402
from fleet_in_pods import FleetInPods  # noqa: E402
from pods import FakeCluster  # noqa: E402
from rig import Rig, cpu_seconds, memory_mib  # noqa: E402
from simulated_fleet import Fleet, status_number  # noqa: E402

# The fleet holds all of its job in memory, so a longer one would take many GiB.
JOB = ["--history", "10s", "--future", "5s"]


def show(way, run, more=""):
    print(
        f"{way:7} exit {run.returncode}  {run.seconds:5.1f} s  {run.cpu_seconds:5.1f} s of CPU  "
        f"{run.peak_mib:4.0f} MiB  {run.peak_threads:3} threads  {more}",
        flush=True,
    )


def through_relay(rig, fleet, words):
    relay = rig.tcp_daemon("relay", "--relay-to", "127.1.0.0/16")
    pid, threads, is_over = relay.process.pid, [0], threading.Event()

    def count_threads():
        while not is_over.wait(0.05):
            threads.append(status_number(pid, "Threads"))

    threading.Thread(target=count_threads, daemon=True).start()
    run = fleet.client(*words, "--via", relay.address)
    is_over.set()
    cost = f"{cpu_seconds(pid):.1f} s of CPU, {memory_mib(pid, 'VmHWM'):.0f} MiB"
    show("--via", run, f"the relay: {max(threads)} threads, {cost}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=1250)
    parser.add_argument("--command", choices=["ps", "stacks", "why"], default="stacks")
    flags = parser.parse_args()
    words = [flags.command, "--timeout", "60s"]
    with (
        tempfile.TemporaryDirectory() as folder,
        Rig(folder) as rig,
        pytest.MonkeyPatch.context() as environment,
    ):
        fleet = Fleet(rig, "--hosts", flags.hosts, *JOB)
        show("direct", fleet.client(*words))
        through_relay(rig, fleet, words)
        fleet.process.kill()
        kube = FakeCluster(rig, environment)
        run = FleetInPods(rig, kube, "--hosts", flags.hosts, *JOB).client(*words)
        show("pods", run, f"kubectl ran {len(kube.calls())} times")


if __name__ == "__main__":
    main()
