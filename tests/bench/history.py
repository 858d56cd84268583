"""What the history costs, and how soon it answers.

Usage: build/venv/bin/python tests/bench/history.py [slowdown] [daemon] [watch]

`slowdown` uses the method of samples.py, with a daemon that is started and ended for each round.
"""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "gpu")]

from harness import wait_for  # noqa: E402
from rig import BUILD, PLANETRACE, Rig, cpu_seconds, memory_mib  # noqa: E402

sys.path.insert(0, str(Path(__file__).parent))
from samples import JOB, plain_job, slowdown_under  # noqa: E402

PYTHON = BUILD / "venv-frameworks/bin/python"
TRAINING_JOB = Path(__file__).with_name("history_job.py")


@contextlib.contextmanager
def history(daemon, job):
    daemon.start()
    daemon.wait_until_listed(job.process.pid)
    time.sleep(0.5)
    yield [daemon.process.pid]
    daemon.process.terminate()
    daemon.process.wait()


def slowdown(rig):
    daemon = rig.daemon("--history", "5min")
    job, twin = daemon.job(PYTHON, JOB), plain_job(rig)
    daemon.process.terminate()
    daemon.process.wait()
    for workload in ("operators", "training"):
        job.do(f"{workload}()"), twin.do(f"{workload}()")
        figures = slowdown_under(history, daemon, job, twin, workload, 50)
        print(workload, "is {:.1f} ± {:.1f}% slower; own CPU {:.1f}%".format(*figures))


def training_job(daemon, ranks, workers):
    """Returns once it makes steps, of 100 ms."""
    job = daemon.job(PYTHON, TRAINING_JOB, ranks, workers, daemon.rig.new_path("meeting"))
    job.await_answer("the first steps")
    daemon.rig.callback(job.process.communicate)
    return job


def daemon(rig):
    daemon = rig.daemon("--history", "5min")
    training_job(daemon, 8, 4)
    time.sleep(5)
    cpu = cpu_seconds(daemon.process.pid)
    time.sleep(60)
    share = (cpu_seconds(daemon.process.pid) - cpu) / 60
    print(
        f"{len(daemon.processes())} processes: {100 * share:.1f}% of a core (target: 3),", end=" "
    )
    print(f"{memory_mib(daemon.process.pid):.0f} MiB")
    for _ in range(3):
        folder, start = rig.new_path("session"), time.monotonic()
        result = daemon.client("capture", "--last", "60s", "-o", folder)
        seconds = time.monotonic() - start
        assert result.returncode == 0, result.stderr
        size = (folder / "host-0.chunks").stat().st_size / 2**20
        print(f"capture --last 60s: {seconds:.2f} s (target: 1), {size:.1f} MiB")


def watch(rig):
    for fault, target in (("raise", 5), ("kill", 5), ("hang", 30)):
        daemon = rig.daemon("--history", "5min")
        command = [PLANETRACE, "watch", "--json", "-o", rig.new_path("incidents")]
        process, log = rig.start("watch", command, daemon.environment)
        job = training_job(daemon, 2, 0)
        start = time.monotonic()
        job.send(fault)
        wait_for(lambda log=log: "{" in log.read_text(), "the incident", 60)
        seconds = time.monotonic() - start
        incident = json.loads(log.read_text().splitlines()[1])
        print(f"{fault}: saved after {seconds:.1f} s (target: {target}): {incident['finding']}")
        process.terminate()
        os.killpg(job.process.pid, signal.SIGKILL)


def main():
    parts = {part.__name__: part for part in (slowdown, daemon, watch)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
            parts[name](rig)


if __name__ == "__main__":
    main()
