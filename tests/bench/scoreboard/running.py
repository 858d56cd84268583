"""Starts a real job, tells it when to strike or to mend, and ends it."""

import contextlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

from harness import wait_for
from rig import BUILD

PYTHON = Path(os.environ.get("PLANETRACE_FRAMEWORKS_PYTHON", BUILD / "venv-frameworks/bin/python"))
JOBS = Path(__file__).with_name("jobs")
# The first steps set things up.
WARM_UP_STEPS = 3


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_busy_processes(rig, count, cores=None):
    processes = [
        rig.start("busy", [sys.executable, "-c", "while 1: pass"])[0] for _ in range(count)
    ]
    for process in processes if cores else ():
        os.sched_setaffinity(process.pid, cores)
    return processes


class RunningJob:
    """It ends with the rig. `launcher` is the command that takes the script."""

    def __init__(self, rig, scenario, launcher, environment, before_arguments=()):
        self.folder = rig.new_path(scenario.fault)
        (self.folder / "traces").mkdir(parents=True)
        (self.folder / "steps").touch()
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "JAX_PLATFORMS": "cpu",
            # Or JAX may ask a cloud metadata address where it is.
            "NO_GCE_CHECK": "true",
            "TPU_SKIP_MDS_QUERY": "1",
            # Or each job compiles PyTorch again.
            "PYTHONDONTWRITEBYTECODE": "",
            **environment,
        }
        arguments = [*before_arguments, self.folder, scenario.fault, scenario.size]
        command = [*launcher, JOBS / scenario.script, *arguments]
        self.process, self.log = rig.start(
            "job", command, environment, start_new_session=True, cwd=self.folder
        )
        rig.callback(self._end)
        self._rig = rig
        self._needs_busy_core = scenario.fault.startswith("busy_core")
        self._busy = []

    def _end(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def step_ends(self):
        whole_lines = (self.folder / "steps").read_text().split("\n")[:-1]
        return [float(line) for line in whole_lines]

    def wait_until_training(self):
        def is_training():
            assert self.process.poll() is None, self.log.read_text()
            return len(self.step_ends()) >= WARM_UP_STEPS

        wait_for(is_training, "the job's first steps", seconds=180)
        if self._needs_busy_core:
            self._busy = start_busy_processes(self._rig, 3, [min(os.sched_getaffinity(0))])

    def tell(self, word):
        (self.folder / word).touch()

    def measure_speedup(self, seconds=3):
        """Mends the fault. Returns the mean step so far, over the mean step after that."""
        before = self.step_ends()[WARM_UP_STEPS:]
        self.tell("mend")
        for process in self._busy:
            process.kill()
        first = len(self.step_ends()) + WARM_UP_STEPS
        wait_for(lambda: len(self.step_ends()) > first + WARM_UP_STEPS, "steps", seconds=60)
        time.sleep(seconds)
        after = self.step_ends()[first:]
        return mean_step(before) / mean_step(after)


def mean_step(ends):
    return (ends[-1] - ends[0]) / (len(ends) - 1)
