"""Scores `planetrace why`, with no flags but the format, on jobs that run on this machine."""

import contextlib
import dataclasses
import json
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rig import PLANETRACE, Rig

from .running import PYTHON, RunningJob, start_busy_processes
from .scenarios import HEALTHY, SCENARIOS
from .scoring import Result

HANG_SECONDS = 4  # A job has hung for this long when it is asked about.


@contextlib.contextmanager
def new_rig():
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        yield rig


class WatchedJob(RunningJob):
    """A job under `planetrace run`, with a daemon of its own."""

    def __init__(self, rig, scenario, has_history):
        self.daemon = rig.daemon(*(["--history", "5min"] if has_history else []))
        super().__init__(rig, scenario, [PLANETRACE, "run", "--", PYTHON], self.daemon.environment)

    def forget_history(self):
        """Replaces the daemon by one that keeps none, and waits for the job to join it."""
        pids = [process["pid"] for process in self.daemon.processes()]
        self.daemon.process.terminate()
        self.daemon.process.wait()
        self._rig.daemon(**self.daemon.environment)
        for pid in pids:
            self.daemon.wait_until_listed(pid)

    def ask_why(self, *flags):
        answer = self._rig.client("why", "--format", "json", *flags, **self.daemon.environment)
        if answer.returncode not in (0, 3):  # A death makes a capture partial.
            raise RuntimeError(f"why exited with {answer.returncode}: {answer.stderr}")
        return json.loads(answer.stdout)["findings"]


def run_scenario(scenario, keep=None):
    """Returns the results with a history and without. The evidence goes to the folder `keep`."""
    said = {}

    def ask(job, mode):
        said[mode] = job.ask_why(*(["-o", keep / f"{scenario.fault}.{mode}"] if keep else []))

    with new_rig() as rig:
        job = WatchedJob(rig, scenario, has_history=True)
        job.wait_until_training()
        time.sleep(scenario.seconds)
        if scenario.is_fatal:
            job.tell("strike")
            time.sleep(2 if scenario.kind == "died" else HANG_SECONDS)
        elif scenario.is_over:
            job.tell("strike")
            time.sleep(scenario.seconds + 2)
        ask(job, "history")
        if scenario.kind != "died" and not scenario.is_over:
            job.forget_history()
            ask(job, "live")
        speedup = job.measure_speedup() if scenario.is_mendable else None
    if scenario.kind == "died":  # With no history, it has to die while `why` looks.
        with new_rig() as rig:
            job = WatchedJob(rig, scenario, has_history=False)
            job.wait_until_training()
            threading.Timer(1.5, job.tell, ["strike"]).start()
            ask(job, "live")
    labels = [dataclasses.replace(scenario.label, speedup=speedup)] if scenario.label else []
    return {mode: Result(f"{scenario.fault}, {mode}", labels, said[mode]) for mode in said}


def blames_code(finding):
    is_excused = finding.get("cause") in ("cpu_contention", "unknown")
    return bool(finding.get("ranks") and (not is_excused or finding.get("causes")))


def look_at_healthy_jobs(looks, is_busy, keep=None):
    """Healthy jobs run side by side with no history, and each is asked about many times."""
    with new_rig() as rig:
        jobs = [WatchedJob(rig, scenario, has_history=False) for scenario in HEALTHY]
        for job in jobs:
            job.wait_until_training()
        if is_busy:
            start_busy_processes(rig, 2 * len(os.sched_getaffinity(0)))

        def look(first):
            results = []
            for number in range(first, looks, len(jobs)):
                name = f"{HEALTHY[first].fault}.{'busy' if is_busy else 'quiet'}.{number}"
                flags = ["-o", keep / name] if keep else []
                results.append(Result(name, [], jobs[first].ask_why(*flags)))
            return results

        with ThreadPoolExecutor(len(jobs)) as pool:
            return [result for results in pool.map(look, range(len(jobs))) for result in results]


def time_why(history_seconds, runs):
    """Returns how long each answer took, about a job of 4 ranks with a slow one."""
    with new_rig() as rig:
        job = WatchedJob(rig, SCENARIOS["slow_code"], has_history=True)
        job.wait_until_training()
        time.sleep(history_seconds)
        times = []
        for _ in range(runs):
            start = time.monotonic()
            findings = job.ask_why()
            times.append(time.monotonic() - start)
            assert findings, "an answer with no finding is not worth timing"
        return times
