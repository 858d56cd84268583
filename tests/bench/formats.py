#!/usr/bin/env python3
"""Measures the speed and memory of exports and reports, and the size of an imported JAX profile.

tests/bench/formats.py export [EVENTS]   on EVENTS (3 million) and on ten times as many
tests/bench/formats.py report [EVENTS]   `planetrace report` on EVENTS (5 million), on ten times as
                                         many, and on many small ranks; each on one core and on all
tests/bench/formats.py size [STEPS]      needs JAX: run it with build/venv-frameworks/bin/python
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("PLANETRACE_BUILD", HERE.parents[1] / "build"))


def count_events(session: Path) -> int:
    hosts = json.loads((session / "session.json").read_text())["hosts"]
    return sum(int(process["events"]) for host in hosts for process in host["processes"])


def measure(*arguments: str | Path) -> tuple[float, float, float]:
    """Runs planetrace. Returns its seconds on the clock and on the CPU, and its peak MiB."""
    start = time.monotonic()
    child = subprocess.Popen([BUILD / "bin/planetrace", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"planetrace {arguments[0]} failed")
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def show(label: str, events: int, cost: tuple[float, float, float]) -> None:
    wall, cpu, peak = cost
    print(
        f"{label:20} {events:>11,} events {wall:6.2f} s {events / wall / 1e6:5.1f} million/s"
        f" ({events / cpu / 1e6:4.1f} by CPU time) {peak:4.0f} MiB",
        flush=True,
    )


def make_session(folder: Path, events: int, hosts: int = 1) -> Path:
    session = folder / f"session-{events}-{hosts}"
    command = [BUILD / "tests/synthetic_session", session, str(events), str(hosts)]
    subprocess.run(command, check=True)
    return session


def report(folder: Path, events: int = 5_000_000) -> None:
    cores = os.sched_getaffinity(0)
    small_hosts = max(1, events // (8 * 5000))
    for scale, hosts in ((1, 1), (10, 1), (1, small_hosts)):
        session = make_session(folder, events * scale, hosts)
        print(f"{8 * hosts} ranks")
        for name, allowed in (("text", {min(cores)}), ("text", cores), ("html", cores)):
            os.sched_setaffinity(0, allowed)  # The child inherits it.
            cost = measure("report", session, "--format", name)
            show(f"{name}, {len(allowed)} of {len(cores)} cores", count_events(session), cost)


def export(folder: Path, events: int = 3_000_000) -> None:
    timelines = ["perfetto", "chrome", "perfetto.gz", "chrome.gz"]
    for scale, names in ((1, ["xprof", *timelines]), (10, ["xprof", "perfetto"])):
        session = make_session(folder, events * scale)
        for name in names:
            flags = ["--format", name.removesuffix(".gz"), "-o", folder / "out" / name]
            show(f"export {name}", count_events(session), measure("export", session, *flags))
            shutil.rmtree(folder / "out")


def size(folder: Path, steps: int = 2000) -> None:
    subprocess.run(
        [sys.executable, HERE / "jax_profile_job.py", folder / "logs", str(steps)],
        env={**os.environ, "NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"},
        check=True,
    )
    session = folder / "session"
    cost = measure("merge", folder / "logs", "-o", session)
    events = count_events(session)
    show("import", events, cost)
    show("export xprof", events, measure("export", session, "-o", folder / "again"))
    for label, files in (
        ("XSpace", (folder / "logs").rglob("*.xplane.pb")),
        ("session", session.iterdir()),
    ):
        print(f"{label:16} {sum(f.stat().st_size for f in files) / events:.2f} bytes an event")


if __name__ == "__main__":
    benchmarks = {"export": export, "report": report, "size": size}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[sys.argv[1]](Path(scratch), *map(int, sys.argv[2:]))
