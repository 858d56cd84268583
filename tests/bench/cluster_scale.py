#!/usr/bin/env python3
"""The client's memory and time at scale, and the cost of an idle daemon. `hosts` needs root.

build/venv/bin/python tests/bench/cluster_scale.py hosts [--count 256] [--via] [--samples]
build/venv/bin/python tests/bench/cluster_scale.py events [--count 100000000]
build/venv/bin/python tests/bench/cluster_scale.py idle [--count SECONDS]
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("support", "gpu")]

from cluster import BEACON_JOB, capture_briefly, start_capture  # noqa: E402
from harness import wait_for  # noqa: E402
from rig import PLANETRACE, PLANETRACED, Rig  # noqa: E402

CLIENT_LIMIT_MIB = 512
# Each daemon expects a machine of its own, and polls its jobs every few milliseconds. Hundreds on
# one machine must let those timers run late, and leave the client its share of the processors.
CROWDED = ["nice", "sh", "-c", 'echo 40000000 >/proc/$$/timerslack_ns; exec "$@"', "-", PLANETRACED]
# During a capture a daemon reads all of /proc, where on a real host the other 255 would not be.
OWN_PROCESSES = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


def finish(what, process, log, began):
    """Prints what the process took, and returns whether it succeeded within the limit."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    peak_mib = usage.ru_maxrss / 1024
    print(
        f"{what}: exit {process.returncode}, {time.monotonic() - began:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"peak {peak_mib:.0f} MiB (limit {CLIENT_LIMIT_MIB})"
    )
    if process.returncode != 0:
        print(log.read_text()[-2000:])
    return process.returncode == 0 and peak_mib < CLIENT_LIMIT_MIB


def capture_and_export(rig, jobs, work, events, *arguments):
    began = time.monotonic()
    session = start_capture(rig, "-d", "1h", *arguments)
    threads = len(os.listdir(f"/proc/{session.process.pid}/task"))
    print(f"window open after {time.monotonic() - began:.2f} s (target 2), with {threads} threads")
    for job in jobs:
        job.process.stdin.write(f"{work}\n".encode())
    for job in jobs:
        job.process.stdout.readline()
    session.process.send_signal(signal.SIGINT)
    passed = finish("capture", session.process, session.log, began)
    arrived = sum(int(process["events"]) for process in session.processes)
    size = sum(int(host["stream"]["bytes"]) for host in session.hosts)
    bounds = [int(host["clock"]["error_bound_ns"]) / 1000 for host in session.hosts]
    print(f"{arrived:,} of {events:,} events from {len(bounds)} hosts, {size / 2**20:.0f} MiB")
    print(f"clock bound: median {statistics.median(bounds):.1f} us, worst {max(bounds):.1f} us")

    began = time.monotonic()
    logdir = rig.new_path("logdir")
    export = rig.start("export", [PLANETRACE, "export", session.folder, "-o", logdir])
    passed &= finish("export", *export, began)
    files = list(logdir.rglob("*.xplane.pb"))
    print(f"{len(files)} files, {sum(path.stat().st_size for path in files) / 2**20:.0f} MiB")
    return passed and arrived == events


def start_job_beside(daemon):
    pid = daemon.process.pid
    enter = [
        "nice",
        "nsenter",
        f"--pid=/proc/{pid}/ns/pid_for_children",
        f"--mount=/proc/{pid}/ns/mnt",
    ]
    return daemon.job(*enter, BEACON_JOB, listed=False)


def many_hosts(rig, options):
    flags = ["--peer-listen", "127.0.0.1:0", "--buffer-budget", "4MiB"]
    daemons = [
        rig.tcp_daemon(f"host{i}", *flags, command=OWN_PROCESSES + CROWDED)
        for i in range(options.count or 256)
    ]
    jobs = [start_job_beside(daemon) for daemon in daemons]
    for daemon in daemons:
        wait_for(daemon.processes, "its job")
    # A job's burst must fit, since its daemon may not get a core meanwhile.
    arguments = ["--buffer-size", "2MiB", *(daemon.address for daemon in daemons)]
    if not options.samples:  # 256 samplers alone need more than two cores.
        arguments.append("--no-samples")
    if options.via:
        arguments += ["--via", rig.tcp_daemon("relay", "--relay-to", "127.0.0.1").address]
    return capture_and_export(rig, jobs, "write 20000", 20000 * len(jobs), *arguments)


def many_events(rig, options):
    count = options.count or 100_000_000
    daemon = rig.tcp_daemon("host")
    return capture_and_export(
        rig, [daemon.job(BEACON_JOB)], f"flood {count}", count, daemon.address
    )


def idle_daemon(rig, options):
    daemon = rig.tcp_daemon("host", "--peer-listen", "127.0.0.1:0")
    job = daemon.job(BEACON_JOB, first=["beat 1000"])
    assert capture_briefly(rig, daemon.address).exit_code == 0
    job.finish()
    daemon.job(BEACON_JOB)
    folder = Path(f"/proc/{daemon.process.pid}")

    def cpu_ns():
        return {path: int(path.read_text().split()[0]) for path in folder.glob("task/*/schedstat")}

    seconds = options.count or 30
    time.sleep(1)
    before = cpu_ns()
    time.sleep(seconds)
    percent = sum(ns - before.get(path, 0) for path, ns in cpu_ns().items()) / seconds / 1e7
    resident_mib = (
        int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    )
    print(
        f"idle after a capture: {resident_mib:.1f} MiB (limit 20), {percent:.3f}% CPU (limit 0.1)"
    )
    return resident_mib < 20 and percent < 0.1


if __name__ == "__main__":
    cases = {"hosts": many_hosts, "events": many_events, "idle": idle_daemon}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--count", type=int)
    parser.add_argument("--samples", action="store_true", help="also sample the stacks of all")
    parser.add_argument("--via", action="store_true", help="reach the hosts through a relay")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Rig(scratch) as rig:
        sys.exit(0 if cases[options.case](rig, options) else 1)
