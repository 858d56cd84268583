"""`capture --steps` keeps the same whole steps of every rank, and little else."""

import json
import signal
from pathlib import Path

import pytest
from cluster import start_capture
from harness import Session
from pythons import DEBIAN, python_job
from reports import rows
from rig import ROOT

LOOPS = Path(__file__).with_name("training_loops.py")
PACKAGE = str(ROOT / "tracer/python/package")
# The wall clock numbers the steps, so that ranks keep in step without talking to each other.
JOB = """
import time
import planetrace

def work(until):
    time.sleep(max(0, until - time.time()))

def train(period, count=10**9, lag=0):
    first = int((time.time() - lag) / period)
    for number in range(first, first + count):
        with planetrace.step(number), planetrace.scope("inside", of=number):
            work((number + 1) * period + lag)
"""


def rank_of(daemon, rank=0, world=1, port=1):
    names = {"RANK": rank, "WORLD_SIZE": world, "MASTER_ADDR": "head", "MASTER_PORT": port}
    environment = {name: str(value) for name, value in names.items()}
    return python_job(daemon, DEBIAN, JOB, PYTHONPATH=PACKAGE, **environment)


def capture_steps(rig, count, *arguments, **environment):
    session = Session(rig, rig.new_path("session"))
    command = ["capture", "--steps", count, "-o", session.folder, *arguments]
    session.result = rig.client(*command, **environment)
    session.exit_code = session.result.returncode
    return session


def reported_steps(session):
    """The numbers that a report shows, for each process."""
    arguments = ["report", session.folder, "--view", "steps", "--each-step", "--format", "json"]
    numbers = {}
    for row in json.loads(session.rig.client(*arguments).stdout)["steps"]:
        numbers.setdefault(row["process"], []).append(row["step"])
    return list(numbers.values())


def assert_in_a_row(numbers, count):
    assert numbers == list(range(numbers[0], numbers[0] + count))


@pytest.mark.parametrize(
    ("period", "count", "history"), [(0.001, 5, "0"), (0.3, 1, "1min")], ids=["brief", "slow"]
)
def test_ranks_on_two_hosts_get_the_same_steps(rig, period, count, history):
    daemons = [rig.tcp_daemon(name, "--history", history) for name in ("a", "b")]
    jobs = [rank_of(daemon, rank, world=2) for rank, daemon in enumerate(daemons)]
    for rank, job in enumerate(jobs):
        job.send(f"train({period}, lag={0.2 * rank})")
    session = capture_steps(rig, count, *(daemon.address for daemon in daemons), "--python")
    assert session.exit_code == 0, session.result.stderr
    first, second = reported_steps(session)
    assert first == second
    assert_in_a_row(first, count)
    code = [row for row in rows(rig, "code", session.folder) if row["name"].endswith(" work")]
    assert sum(row["count"] for row in code) == 2 * count
    assert sorted(path.suffix for path in session.folder.iterdir()) == [".chunks"] * 2 + [".json"]


def test_each_job_gets_its_own_and_an_idle_process_is_cut_to_them(daemon):
    rank_of(daemon, port=1).send("train(0.002)")
    rank_of(daemon, port=2).send("train(0.25)")
    python_job(daemon, DEBIAN)
    session = capture_steps(daemon.rig, 3, **daemon.environment)
    session.expect_complete()
    quick, slow = reported_steps(session)
    assert_in_a_row(quick, 3)
    assert_in_a_row(slow, 3)
    inside = session.space.events("inside")
    assert sorted(event.stats["of"] for event in inside) == sorted(quick + slow)
    assert not any("cut" in event.stats for event in inside)
    assert sorted(int(process["events"]) for process in session.processes) == [0, 6, 6]


def test_gpu_work_goes_with_the_step_that_launched_it(daemon):
    job = daemon.cuda_job()
    session = start_capture(
        daemon.rig, "--steps", "3", "-d", "240s", environment=daemon.environment
    )
    job.do("repeat 20 push train#step_num={i}# ; kernel k{i} 4 ; pop", "sync")
    job.finish()
    assert session.process.wait() == 0, session.log.read_text()
    assert reported_steps(session) == [[0, 1, 2]]
    assert sorted(kernel.stats["step_num"] for kernel in session.kernels()) == sorted([0, 1, 2] * 4)


@pytest.mark.parametrize("end", ["death", "Ctrl-C"])
def test_a_capture_that_ends_early_keeps_what_there_is(daemon, end):
    job = rank_of(daemon)
    session = start_capture(daemon.rig, "--steps", "5", environment=daemon.environment)
    job.do("train(0.01, count=2)")
    if end == "death":
        job.process.kill()
    else:
        session.process.send_signal(signal.SIGINT)
    assert session.process.wait() == 3
    reason = "ended or was lost" if end == "death" else "before the capture ended"
    assert "made only 2 of 5 steps" in session.log.read_text() and reason in session.log.read_text()
    assert_in_a_row(*reported_steps(session), 2)


def test_a_job_with_no_step_ends_it_with_a_reason(daemon):
    python_job(daemon, DEBIAN)
    session = capture_steps(daemon.rig, 5, "-d", "300ms", **daemon.environment)
    assert session.exit_code == 3 and "no process made a step" in session.result.stderr
    assert int(session.processes[0]["samples"]) > 0


@pytest.mark.parametrize("flags", [["5", "--last", "5s"], ["5", "--no-steps"], ["0"], ["many"]])
def test_wrong_usage(rig, flags):
    result = rig.client("capture", "--steps", *flags)
    assert result.returncode == 2 and "--steps" in result.stderr


@pytest.mark.slow
def test_steps_that_are_found_in_a_pytorch_loop(daemon, frameworks_python):
    """Two steps from a loader are too few for a report to find again by itself."""
    job = daemon.job(frameworks_python, LOOPS, first=["None"])
    for loop, phases in (("infer", ["loading"]), ("train", ["loading", "backward", "optimizer"])):
        flags = ["--steps", "2", "--torch", "-d", "240s"]
        session = start_capture(daemon.rig, *flags, environment=daemon.environment)
        while session.process.poll() is None:
            job.do(f"{loop}(20)")
        assert session.process.returncode == 0, session.log.read_text()
        assert_in_a_row(*reported_steps(session), 2)
        assert [len(session.space.events(name)) for name in phases] == [2] * len(phases)
