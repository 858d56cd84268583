#!/usr/bin/env python3
"""Measures `python -m planetrace.tables` on EVENTS (5 million), and on ten times as many.

build/venv/bin/python tests/bench/tables.py [EVENTS]

The time is that of the whole command, and the memory that of all its processes together.
"""

from __future__ import annotations

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from formats import BUILD, HERE, count_events, make_session, show

ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(HERE.parents[1] / "tracer/python/package"),
    "PLANETRACE_PROGRAM": str(BUILD / "bin/planetrace"),
}


def note_peaks(pid: int, peaks_kib: dict[int, int]) -> None:
    """Of that process and its children, any of which may end meanwhile."""
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{pid}/status").read_text()
        peaks_kib[pid] = int(status.split("VmHWM:")[1].split()[0])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                note_peaks(int(child), peaks_kib)


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(*arguments: str | Path) -> tuple[float, float, float]:
    """Runs Python. Returns its seconds on the clock and on the CPU, and the sum of its peak MiB."""
    start, cpu_before = time.monotonic(), children_cpu_seconds()
    peaks_kib: dict[int, int] = {}
    child = subprocess.Popen(
        [sys.executable, *arguments], env=ENVIRONMENT, stdout=subprocess.DEVNULL
    )
    while child.poll() is None:
        note_peaks(child.pid, peaks_kib)
        time.sleep(0.02)
    if child.returncode != 0:
        sys.exit("the conversion failed")
    cpu = children_cpu_seconds() - cpu_before
    return time.monotonic() - start, cpu, sum(peaks_kib.values()) / 1024


def main(folder: Path, events: int = 5_000_000) -> None:
    stream = "import sys, planetrace.tables as t\nfor _ in t.read(sys.argv[1])['events']: pass"
    for scale in (1, 10):
        session, output = make_session(folder, events * scale), folder / f"tables-{scale}"
        count = count_events(session)
        show("to Parquet", count, measure("-m", "planetrace.tables", session, "-o", output))
        if scale == 1:
            show("to Arrow", count, measure("-c", stream, session))
    size = sum(file.stat().st_size for file in output.rglob("*.parquet"))
    print(f"Parquet takes {size / count:.1f} bytes an event")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
