"""What a default capture costs beside py-spy and torch.profiler, and how good its samples are.

Usage: build/venv/bin/python tests/bench/samples.py [slowdown] [shares] [stacks] [size]

A shared machine's speed drifts by far more than the 2% in question. So two equal jobs take turns of
50 ms, and only one of them is profiled. A slowdown is the middle half's mean of the ratios of their
wall times, over the same figure with no profiler. `own CPU` is what the profiler's threads and
processes use, in percent of a core, which a job with no core to spare would lose too.
"""

import argparse
import ast
import contextlib
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "gpu")]

from harness import Job  # noqa: E402
from rig import BUILD, Rig, cpu_seconds  # noqa: E402

JOB = Path(__file__).with_name("samples_job.py")
PYTHON = BUILD / "venv-frameworks/bin/python"
PY_SPY = BUILD / "venv-frameworks/bin/py-spy"
TURN_SECONDS = 0.05
ROUNDS = 2
# The workload, its idle threads, and the target.
CASES = [("python", 0, 2), ("operators", 0, 2), ("python", 200, 3), ("operators", 200, 3)]
CASES += [("training", 0, None)]
ROW = "{:<10} {:>7} {:<22} {:>10} {:>7} {:>8}  {}"


def plain_job(rig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return Job(rig.start("plain", [PYTHON, JOB], **pipes)[0])


@contextlib.contextmanager
def default_capture(daemon, _job):
    with daemon.capture() as session:
        yield [daemon.process.pid, session.process.pid]
    session.expect_complete()


def py_spy(*flags):
    @contextlib.contextmanager
    def profile(daemon, job):
        output = daemon.rig.new_path("py-spy.txt")
        command = [PY_SPY, "record", "-r", 100, "--idle", "-f", "raw", "-o", output, *flags]
        process, _ = daemon.rig.start("py-spy", [*command, "-p", job.process.pid])
        time.sleep(0.5)
        yield [process.pid]
        process.send_signal(signal.SIGINT)
        process.wait()
        assert output.stat().st_size > 0

    return profile


@contextlib.contextmanager
def torch_profiler(_daemon, job):
    job.do("start_torch_profiler()")
    yield []
    job.do("profilers.close()")


PROFILERS = {
    "planetrace": default_capture,
    "py-spy --nonblocking": py_spy("--nonblocking"),
    "py-spy": py_spy(),
    "torch.profiler": torch_profiler,
}


def ratios(job, twin, workload, turns):
    def turn(one):
        return float(one.do(f"seconds_each({workload}, {TURN_SECONDS})"))

    return [turn(job) / turn(twin) for _ in range(turns)]


def middle(values):
    """The mean of the middle half, and a standard error from the spread of that half."""
    ordered = sorted(values)
    half = ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4]
    return statistics.mean(half), 0.8 * (half[-1] - half[0]) / len(ordered) ** 0.5


def other_cpu_seconds(job, pids):
    return float(job.do("time.process_time() - time.thread_time()")) + sum(map(cpu_seconds, pids))


def slowdown_under(profiler, daemon, job, twin, workload, turns):
    plain, profiled, cpu, wall = [], [], 0, 0
    for _ in range(ROUNDS):
        plain += ratios(job, twin, workload, turns)
        with profiler(daemon, job) as pids:
            profiled += ratios(job, twin, workload, turns)
            # The job works all the time here, as it would in earnest.
            cpu, wall = cpu - other_cpu_seconds(job, pids), wall - time.monotonic()
            job.do(f"seconds_each({workload}, {turns * TURN_SECONDS / 2})")
            cpu, wall = cpu + other_cpu_seconds(job, pids), wall + time.monotonic()
    (before, before_error), (after, after_error) = middle(plain), middle(profiled)
    error = (before_error**2 + after_error**2) ** 0.5 / before
    return 100 * (after / before - 1), 100 * error, 100 * cpu / wall


def slowdown(rig, flags):
    print(ROW.format("workload", "threads", "profiler", "slowdown %", "error", "own CPU", "target"))
    daemon = rig.daemon()
    for workload, threads, target in CASES:
        job, twin = daemon.job(PYTHON, JOB), plain_job(rig)
        for one in (job, twin):
            one.do(f"start_idle_threads({threads}, 100), {workload}()")
        for name, profiler in PROFILERS.items():
            is_torch = profiler is torch_profiler
            if (is_torch and workload == "python") or (flags.ours and name != "planetrace"):
                continue
            # It keeps every operator in memory, and takes long to stop.
            turns = 4 if is_torch else flags.turns
            figures = slowdown_under(profiler, daemon, job, twin, workload, turns)
            shown = target if name == "planetrace" and target else ""
            figures = (f"{figure:.1f}" for figure in figures)
            print(ROW.format(workload, threads, name, *figures, shown), flush=True)
        job.finish(), twin.finish()


def shares(rig, _flags):
    daemon = rig.daemon()
    job = daemon.job(PYTHON, JOB)
    with daemon.capture() as session:
        truth = ast.literal_eval(job.do("true_shares(10)"))
    report = rig.client("report", session.folder, "--view", "code", "--format", "json")
    rows = {row["name"].rpartition(" ")[2]: row for row in json.loads(report.stdout)["code"]}
    total = sum(rows[name]["total_ns"] for name in truth)
    print("function          true %  sampled %  (target: within 2 points)")
    for name, share in truth.items():
        print(f"{name:<17} {100 * share:6.1f} {100 * rows[name]['total_ns'] / total:10.1f}")


def stacks(rig, _flags):
    daemon = rig.daemon()
    for rank in range(64):
        daemon.job(PYTHON, JOB, listed=rank == 63, RANK=str(rank), WORLD_SIZE="64")
    time.sleep(1)
    seconds = []
    for _ in range(5):
        start = time.monotonic()
        result = daemon.client("stacks", "--json")
        seconds.append(time.monotonic() - start)
        pids = {pid for group in json.loads(result.stdout)["groups"] for pid in group["pids"]}
        assert result.returncode == 0 and len(pids) == 64, result.stderr
    print("stacks of 64 processes, seconds (target: 1):", *(f"{one:.2f}" for one in seconds))


def size(rig, _flags):
    print("workload   samples  bytes a sample (target: 16)")
    daemon = rig.daemon()
    for workload in ("python", "operators", "training"):
        job = daemon.job(PYTHON, JOB, first=[f"{workload}()"])
        with daemon.capture("--no-counters", "--no-steps") as session:
            job.do(f"seconds_each({workload}, 10)")
        samples = sum(int(process["samples"]) for process in session.processes)
        stored = (session.folder / "host-0.chunks").stat().st_size
        print(f"{workload:<10} {samples:7} {stored / samples:8.1f}")
        job.finish()


def main():
    parts = {part.__name__: part for part in (slowdown, shares, stacks, size)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--turns", type=int, default=25, help="for each job, in each round")
    parser.add_argument("--ours", action="store_true", help="leave out the other profilers")
    flags = parser.parse_args()
    for name in flags.parts or parts:
        with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
            parts[name](rig, flags)
        print()


if __name__ == "__main__":
    main()
