"""Starts real daemons, jobs and captures for one test, and ends them afterwards."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from harness import Job, Session, wait_for

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("PLANETRACE_BUILD", ROOT / "build"))
PLANETRACE = BUILD / "bin/planetrace"
PLANETRACED = BUILD / "bin/planetraced"
AGENT = BUILD / "lib/libplanetrace.so"
FAKES = BUILD / "tests/fakes"
SCRIPTED_JOB = BUILD / "tests/scripted_job"
FAKE_CUDA_JOB = FAKES / "fake_cuda_job"


def memory_mib(pid, key="VmRSS"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def cpu_seconds(pid):
    """Of all its threads, past and present, to the nanosecond."""
    return time.clock_gettime((~pid << 3) | 2)


class Daemon:
    def __init__(self, rig, command, environment):
        self.rig = rig
        # Not under the test's folder, whose path may be too long for a socket.
        self.runtime_dir = Path(rig.enter_context(tempfile.TemporaryDirectory(prefix="pt-")))
        self.environment = {"PLANETRACE_RUNTIME_DIR": str(self.runtime_dir)}
        self._launch = (command, {**self.environment, **environment})
        self.start()

    def start(self):
        """Also starts it again, in the same runtime folder."""
        self.process, self.log = self.rig.start("daemon", *self._launch)
        wait_for(
            lambda: "msg=ready" in self.log.read_text() or self.process.poll() is not None,
            "the daemon",
        )
        assert self.process.poll() is None, self.log.read_text()
        listening = re.search(r"msg=listening address=(\S+:\d+)", self.log.read_text())
        self.address = listening and listening[1]

    def client(self, *arguments, **environment):
        return self.rig.client(*arguments, **self.environment, **environment)

    def processes(self):
        return json.loads(self.client("ps", "--json").stdout)["hosts"][0]["processes"]

    def wait_until_listed(self, pid):
        wait_for(lambda: any(p["pid"] == pid for p in self.processes()), f"pid {pid} to be listed")

    def job(self, *command, first=(), listed=True, **environment):
        """A job under `planetrace run` that answers each line; `first` are its first lines."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        command = [PLANETRACE, "run", "--", *(command or [SCRIPTED_JOB])]
        process, log = self.rig.start("job", command, {**self.environment, **environment}, **pipes)
        job = Job(process)
        job.log = log
        for line in first:
            job.do(line)
        if listed:
            self.wait_until_listed(process.pid)
        return job

    def cuda_job(self, first=("init",), **environment):
        environment = {"PLANETRACE_CUPTI": str(FAKES / "cupti/libcupti.so.13"), **environment}
        return self.job(FAKE_CUDA_JOB, first=first, **environment)

    def capture(self, *arguments, **environment):
        return self.rig.capture(*arguments, **self.environment, **environment)


class Rig(contextlib.ExitStack):
    """Logs, sessions and exports go to `folder`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        self._numbers = itertools.count(1)  # Threads may take them at once.

    def new_path(self, name):
        return self.folder / f"{next(self._numbers)}-{name}"

    def start(self, name, command, environment=None, **options):
        """Returns the process, which is killed at the end, and its log."""
        log = self.new_path(f"{name}.log")
        with open(log, "w") as file:
            process = subprocess.Popen(
                [str(word) for word in command],
                env={**os.environ, **(environment or {})},
                **{"stdout": file, "stderr": file, **options},
            )
        self.enter_context(process)
        self.callback(process.kill)
        return process, log

    def daemon(self, *flags, command=(PLANETRACED,), **environment):
        return Daemon(self, [*command, *flags], environment)

    def tcp_daemon(self, name, *flags, **options):
        return self.daemon("--name", name, "--listen", "127.0.0.1:0", *flags, **options)

    def client(self, *arguments, **environment):
        return subprocess.run(
            [PLANETRACE, *map(str, arguments)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            errors="replace",
        )

    @contextlib.contextmanager
    def capture(self, *arguments, **environment):
        """Records while the block runs. The session also has `process` and `log`."""
        session = Session(self, self.new_path("session"))
        command = [PLANETRACE, "capture", "-d", "240s", "-o", session.folder, *arguments]
        session.process, session.log = process, log = self.start("capture", command, environment)
        wait_for(lambda: "Recording" in log.read_text() or process.poll() is not None, "Recording")
        assert process.poll() is None, log.read_text()
        yield session
        process.send_signal(signal.SIGINT)
        session.exit_code = process.wait()

    def record(self, *command, flags=(), **environment):
        """The session also has `result`, the finished command."""
        session = Session(self, self.new_path("session"))
        arguments = ["record", "-o", session.folder, *flags, "--", *command]
        session.result = self.client(*arguments, **environment)
        session.exit_code = session.result.returncode
        return session
