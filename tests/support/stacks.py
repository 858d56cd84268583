"""Jobs that stand still at known lines, and what `planetrace stacks` says of them."""

import contextlib
import json
import os
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from harness import wait_for
from pythons import DEBIAN, script
from rig import PLANETRACE

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
HAS_YAMA = YAMA.exists() and YAMA.read_text() != "0\n"
reads_from_outside = pytest.mark.skipif(
    HAS_YAMA and os.geteuid() != 0, reason="Yama lets only root read from outside"
)

# Forks four ranks, which each fork a worker. Rank 2 is stuck, and the others wait for it.
RANKS = """
import os, queue, sys, threading
def stand():
    os.write(1, b"."); os.read(0, 1)
def log_metrics(): stand()
def all_reduce(): stand()
def load(): stand()
def train(rank):
    if os.fork() == 0: return load()
    threading.Thread(target=queue.Queue().get, name=f"pool-{rank}", daemon=True).start()
    if rank == 2: log_metrics()
    else: all_reduce()
os.environ.update(MASTER_ADDR="node1", MASTER_PORT="29500", WORLD_SIZE="4")
for rank in range(4):
    if os.fork() == 0:
        os.environ["RANK"] = str(rank)
        train(rank)
        os._exit(0)
stand()
"""
STANDS = """
import os
def stand():
    os.write(1, b"."); os.read(0, 1)
stand()
"""


def end_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def start(rig, command, environment=None, processes=1):
    """Returns once that many of its processes have each written a byte."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process, log = rig.start("job", command, environment, start_new_session=True, **pipes)
    rig.callback(end_group, process)
    assert len(process.stdout.read(processes)) == processes, log.read_text()
    return process


def start_python(rig, text=STANDS, daemon=None, python=DEBIAN, processes=1):
    """With an agent if `daemon` is given. The result's `pattern` matches no other job."""
    pattern = uuid.uuid4().hex
    command = [python, script(rig, text), pattern]
    if daemon:
        job = start(rig, [PLANETRACE, "run", "--", *command], daemon.environment, processes)
        daemon.wait_until_listed(job.pid)
    else:
        job = start(rig, command, processes=processes)
    job.pattern = pattern
    return job


def stacks(client, *arguments, exit_code=0):
    result = client("stacks", "--json", *arguments)
    assert result.returncode == exit_code, result.stderr
    return json.loads(result.stdout)


def python_functions(group):
    return [frame["function"] for frame in group["frames"] if frame["kind"] == "python"]


def main_groups(answer, role):
    return [group for group in answer["groups"] if group["main"] and group["role"] == role]


def settled_stacks(client, *arguments):
    """Once every thread has come to rest, which it does just after it has written its byte."""
    answers = []

    def is_settled():
        answers.append(stacks(client, *arguments))
        return all(t["state"] == "blocked" for g in answers[-1]["groups"] for t in g["threads"])

    wait_for(is_settled, "the job to stand still")
    return answers[-1]
