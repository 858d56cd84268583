"""Starts a simulated fleet (tests/fleet), and runs the real client against it."""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from rig import BUILD, PLANETRACE
from scoreboard.scoring import Label, Result

SIMULATED_FLEET = BUILD / "tests/simulated_fleet"


@dataclass
class Run:
    """One command of the client, and what it took."""

    returncode: int
    stdout: str
    stderr: str
    seconds: float
    cpu_seconds: float
    peak_mib: float
    peak_threads: int
    downloaded_bytes: int  # Over TCP, as the fleet counts them.
    fleet_cpu_seconds: float

    @property
    def json(self):
        return json.loads(self.stdout)


def status_number(pid, key):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(key)), 0)


class Fleet:
    """`flags` are those of `simulated_fleet --help`. It ends with the rig.

    fleet = Fleet(rig, "--hosts", 4, "--fault", "slow-gpu", "--history", "30s")
    assert not fleet.score(fleet.client("why", "-f", "json").json).misses()
    """

    def __init__(self, rig, *flags):
        self.rig = rig
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # Its spools go where the rig's files do, since a fleet that is killed leaves them behind.
        environment = {"TMPDIR": str(rig.folder)}
        self.process, log = rig.start("fleet", [SIMULATED_FLEET, *flags], environment, **pipes)
        line = self.process.stdout.readline()
        assert line, log.read_text()
        self.truth = json.loads(line)
        self.hosts = self.truth["hosts"]
        self.labels = [Label(**label) for label in self.truth["labels"]]
        self.hosts_file = rig.new_path("hosts")
        self.hosts_file.write_text("".join(f"{host['address']}\n" for host in self.hosts))

    def totals(self):
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def start(self, command, *arguments, **options):
        """Starts a command on all the hosts. Returns the process and its log."""
        words = [PLANETRACE, command, "--hosts-file", self.hosts_file, *arguments]
        return self.rig.start(command, words, **options)

    def client(self, command, *arguments):
        """Runs a command on all the hosts."""
        before, began = self.totals(), time.monotonic()
        output = self.rig.new_path("stdout")
        with open(output, "w") as file:
            process, log = self.start(command, *arguments, stdout=file)
        threads = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            threads = max(threads, status_number(process.pid, "Threads"))
            time.sleep(0.01)
        seconds = time.monotonic() - began
        _, status, usage = ended
        process.returncode = os.waitstatus_to_exitcode(status)
        after = self.totals()
        return Run(
            returncode=process.returncode,
            stdout=output.read_text(),
            stderr=log.read_text(),
            seconds=seconds,
            cpu_seconds=usage.ru_utime + usage.ru_stime,
            peak_mib=usage.ru_maxrss / 1024,
            peak_threads=threads,
            downloaded_bytes=after["sent_bytes"] - before["sent_bytes"],
            fleet_cpu_seconds=after["cpu_seconds"] - before["cpu_seconds"],
        )

    def score(self, report):
        """Holds the findings of `why -f json` or `report -f json` against the truth."""
        return Result(self.truth["layout"], self.labels, report["findings"])
