"""Runs a private daemon, scripted jobs and captures for one case, and ends them afterwards."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import xspace_reader
from machine import Machine, Skip

GPU_PLANE = "/device:GPU:"
HOST_PLANE = "/host:CPU"


def expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def wait_for(condition: Callable[[], object], what: str, seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        expect(time.monotonic() < deadline, f"timed out waiting for {what}")
        time.sleep(0.02)


class Job:
    """A process that answers each line with `ok`."""

    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process

    def do(self, *lines: str) -> str:
        """Returns what followed the last `ok`."""
        for line in lines:
            self.send(line)
            rest = self.await_answer(line)
        return rest

    def send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # Its last answer says why it left.
            self.process.stdin.write(line.encode() + b"\n")

    def await_answer(self, line: str) -> str:
        answer = self.process.stdout.readline().decode()
        word, _, rest = answer.strip().partition(" ")
        if word == "skip":
            raise Skip(rest)
        expect(answer, f"the job ended with {self.process.poll()} during {line!r}")
        expect(word == "ok", f"the job answered {line!r} with {answer.strip()!r}")
        return rest

    def finish(self) -> None:
        self.process.stdin.close()
        expect(self.process.wait() == 0, f"the job exited with {self.process.returncode}")


class Session:
    """The result of one capture."""

    def __init__(self, rig: Rig, folder: Path) -> None:
        self.rig = rig
        self.folder = folder
        self.exit_code: int | None = None

    @functools.cached_property
    def hosts(self) -> list[dict]:
        return json.loads((self.folder / "session.json").read_text())["hosts"]

    @property
    def processes(self) -> list[dict]:
        return [process for host in self.hosts for process in host.get("processes", [])]

    @property
    def reasons(self) -> str:
        parts = self.hosts + self.processes
        return "; ".join(part["reason"] for part in parts if part.get("reason"))

    @property
    def notes(self) -> str:
        return "; ".join(note for process in self.processes for note in process.get("notes", []))

    @functools.cached_property
    def space(self) -> xspace_reader.Space:
        path = self.folder.with_suffix(".xplane.pb")
        result = self.rig.client("export", self.folder, "--format", "xspace", "-o", path)
        expect(result.returncode in (0, 3), f"export failed: {result.stderr}")
        return xspace_reader.load(path)

    def device_events(self, name: str | None = None) -> list[xspace_reader.Event]:
        return self.space.events(name, GPU_PLANE)

    def kernels(self) -> list[xspace_reader.Event]:
        return [event for event in self.device_events() if "kernel_details" in event.stats]

    def expect_complete(self) -> None:
        if self.exit_code != 0:
            raise AssertionError(f"{self.folder.name} exited with {self.exit_code}: {self.reasons}")


class Rig:
    """Logs, sessions and exports go to `folder`."""

    def __init__(self, machine: Machine, bin_dir: Path, folder: Path) -> None:
        self.machine = machine
        self.bin_dir = bin_dir
        self.folder = folder
        self.environment = {**os.environ, **machine.environment}
        self.daemon_flags: list[str] = []
        self._cleanup = contextlib.ExitStack()
        self._started = 0
        self._daemon: subprocess.Popen | None = None

    def close(self) -> None:
        self._cleanup.close()

    def client(self, *arguments: object) -> subprocess.CompletedProcess:
        command = [self.bin_dir / "planetrace", *arguments]
        return subprocess.run(
            command, env=self.environment, capture_output=True, text=True, check=False
        )

    def job(
        self, command: Sequence, agent: bool = True, flags: Sequence = (), **environment: str
    ) -> Job:
        """Starts a job and its CUDA; with the agent, also waits until the daemon lists it."""
        if agent:
            self._start_daemon()
            command = [self.bin_dir / "planetrace", "run", *flags, "--", *command]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        job = Job(self._start("job", command, environment, **pipes)[0])
        job.do("init")
        if agent:
            wait_for(lambda: job.process.pid in self._listed_pids(), "the job to be listed")
        return job

    @contextlib.contextmanager
    def capture(self, *flags: str, busy: Job | None = None) -> Iterator[Session]:
        """Records while the block runs. `busy` goes on making CUDA calls while it stops."""
        session = Session(self, self.folder / f"session-{self._started}")
        command = [self.bin_dir / "planetrace", "capture", "-d", "120s", "-o", session.folder]
        process, log = self._start("capture", [*command, *flags], {})
        wait_for(lambda: "Recording" in log.read_text() or process.poll() is not None, "Recording")
        expect(process.poll() is None, f"capture ended early: {log.read_text()}")
        yield session
        process.send_signal(signal.SIGINT)
        while busy is not None and process.poll() is None:
            busy.do("sync")
            time.sleep(0.005)
        session.exit_code = process.wait()
        expect(session.exit_code in (0, 3), f"capture failed: {log.read_text()}")

    def _start(self, name: str, command: Sequence, environment: dict, **options):
        log = self.folder / f"{name}-{self._started}.log"
        self._started += 1
        with open(log, "w") as file:
            options = {"stdout": file, "stderr": file, **options}
            process = subprocess.Popen(command, env={**self.environment, **environment}, **options)
        self._cleanup.callback(_end, process)
        return process, log

    def _start_daemon(self) -> None:
        if self._daemon is not None:
            return
        # Not under `folder`, whose path may be too long for a socket.
        runtime = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="planetrace-"))
        self.environment["PLANETRACE_RUNTIME_DIR"] = runtime
        command = [self.bin_dir / "planetraced", "--runtime-dir", runtime]
        command += ["--spool-dir", f"{runtime}/spool", *self.daemon_flags]
        self._daemon, _ = self._start("daemon", command, self.machine.daemon_environment)
        wait_for(lambda: self.client("ps").returncode == 0, "the daemon")

    def _listed_pids(self) -> set[int]:
        hosts = json.loads(self.client("ps", "--json").stdout)["hosts"]
        return {int(process["pid"]) for host in hosts for process in host.get("processes", [])}


def _end(process: subprocess.Popen) -> None:
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
        process.wait(3)
