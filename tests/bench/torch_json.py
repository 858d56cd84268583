#!/usr/bin/env python3
"""Compares `planetrace report` with Holistic Trace Analysis (HTA) on the same PyTorch traces.

    build/venv-frameworks/bin/python tests/bench/torch_json.py [--ranks N] [--steps N] [FOLDER...]

Without a FOLDER it generates a job's traces, and reads them plain and gzipped. HTA loads them, and
gives what our summary gives: the GPU's time by kind, the kernels, and the overlap of communication.
Python's start and HTA's imports are not in HTA's time; all of planetrace's run is in its own.
Memory is the peak of the whole process tree, with pages that processes share counted once.
"""

from __future__ import annotations

import argparse
import contextlib
import gzip
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from kineto_traces import write_job

BUILD = Path(os.environ.get("PLANETRACE_BUILD", Path(__file__).resolve().parents[2] / "build"))
OUR_RUNS = 3
HTA = """
import json, os, sys, time
from hta.trace_analysis import TraceAnalysis

start, cpu = time.monotonic(), sum(os.times()[:4])
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
ranks = len(analysis.get_temporal_breakdown(visualize=False))
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
print(json.dumps([time.monotonic() - start, sum(os.times()[:4]) - cpu, ranks]))
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float


def run(*command: str | Path) -> tuple[Cost, str]:
    """What the command cost, and what it printed."""
    peak = 0
    has_ended = threading.Event()

    def watch_memory(root: psutil.Process) -> None:
        nonlocal peak
        while not has_ended.wait(0.2):
            with contextlib.suppress(psutil.Error):
                if children := root.children(recursive=True):
                    peak = max(peak, sum(p.memory_full_info().pss for p in [root, *children]))

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.monotonic()
        child = subprocess.Popen(command, stdout=output, stderr=errors)
        watcher = threading.Thread(target=watch_memory, args=[psutil.Process(child.pid)])
        watcher.start()
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.monotonic() - start
        has_ended.set()
        watcher.join()
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(f"{command[0]} failed:\n{errors.read()}")
        # The kernel knows the exact peak of the largest process alone.
        mib = max(peak / 1024, usage.ru_maxrss) / 1024
        return Cost(seconds, usage.ru_utime + usage.ru_stime, mib), output.read()


def compare(label: str, folder: Path) -> None:
    runs = [run(BUILD / "bin/planetrace", "report", folder)[0] for _ in range(OUR_RUNS)]
    ours = Cost(*map(statistics.median, zip(*runs, strict=True)))
    whole, printed = run(sys.executable, "-c", HTA, folder)
    seconds, cpu_seconds, ranks = json.loads(printed.splitlines()[-1])
    theirs = Cost(seconds, cpu_seconds, whole.mib)
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"{label}: {ranks} ranks, {size / 1e6:.1f} MB")
    for name, cost in (("planetrace", ours), ("HTA", theirs)):
        print(f"  {name:10} {cost.seconds:6.2f} s {cost.cpu_seconds:6.2f} s of CPU", end="")
        print(f" {cost.mib:5.0f} MiB")
    print(
        f"  {theirs.seconds / ours.seconds:.1f} times as fast"
        f" ({theirs.cpu_seconds / ours.cpu_seconds:.1f} by CPU time,"
        f" {whole.seconds / ours.seconds:.1f} with HTA's imports),"
        f" in {ours.mib / theirs.mib:.3f} of the memory",
        flush=True,
    )


def generate(folder: Path, ranks: int, steps: int) -> None:
    write_job(folder / "plain", ranks, steps)
    (folder / "gzipped").mkdir()
    for plain in (folder / "plain").iterdir():
        packed = folder / "gzipped" / f"{plain.name}.gz"
        with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=6) as target:
            shutil.copyfileobj(source, target)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=40)
    flags = parser.parse_args()
    for folder in flags.folders:
        compare(str(folder), folder)
    if flags.folders:
        return
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, since a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(
            target=generate, args=(Path(scratch), flags.ranks, flags.steps)
        )
        writer.start()
        writer.join()
        for name in ("plain", "gzipped"):
            compare(name, Path(scratch) / name)


if __name__ == "__main__":
    main()
