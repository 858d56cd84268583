"""Runs a script under stack_probe.py, and parses the stacks that the reader saw in it."""

import collections
import dataclasses
import subprocess
import textwrap

import pytest
from pythons import script
from rig import BUILD, ROOT

PROBE = BUILD / "tests/libstack_probe.so"
from_both_places = pytest.mark.parametrize("place", ["inside", "outside"])


@dataclasses.dataclass(frozen=True)
class Frame:
    file: str
    function: str
    line: int
    is_entry: bool

    @staticmethod
    def parse(text):
        file, name, line, is_entry = text.rsplit(":", 3)
        return Frame(file, name.rpartition(".")[2], int(line), is_entry == "1")


class Seen:
    """What tests/support/stack_probe.py printed."""

    def __init__(self, job, output):
        self.job = job
        self.lines = job.read_text().splitlines()
        self.counts = collections.defaultdict(lambda: collections.defaultdict(collections.Counter))
        for row in output.splitlines():
            count, kind, thread, text = row.split("\t")
            self.counts[kind][int(thread)][text] = int(count)
        [self.caller] = self.counts["caller"]
        self.remarks = " ".join(self.counts["remark"][0])
        self.torn = sum(counts.total() for counts in self.counts["torn"].values())

    def stacks(self, thread=None):
        counts = self.counts["stack"][thread or self.caller]
        return {tuple(map(Frame.parse, text.split(";")[:-1])): n for text, n in counts.items()}

    def source(self, frame):
        return self.lines[frame.line - 1].strip()

    def paths(self, thread=None):
        """How often each stack was seen, as the running lines of the job's own frames."""
        paths = collections.Counter()
        for stack, count in self.stacks(thread).items():
            own = [frame for frame in stack if frame.file == str(self.job)]
            paths[tuple(map(self.source, own))] += count
        return paths

    def thread_named(self, name):
        [thread] = [thread for thread, names in self.counts["name"].items() if name in names]
        return thread


def probe(rig, python, place, text, ticks=3, pause_us=1000, name="job.py"):
    job = script(rig, textwrap.dedent(text) + HELPERS, name)
    driver = ROOT / "tests/support/stack_probe.py"
    command = [python, driver, PROBE, place, str(ticks), str(pause_us), job]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return Seen(job, result.stdout)


HELPERS = """
import _thread, threading, time
forever = _thread.allocate_lock()
forever.acquire()

def until_blocked(thread_id):
    # The reads that follow let go of the GIL, so a thread that only waits for that gets on.
    switches = []
    while len(switches) < 3 or len(set(switches[-3:])) > 1:
        time.sleep(0.01)
        with open(f"/proc/self/task/{thread_id}/status") as status:
            text = status.read()
        switches.append(text.rpartition("Mems")[2] if "(sleeping)" in text else len(switches))
    return thread_id

def parked(target, name=None):
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return until_blocked(thread.native_id)
"""
