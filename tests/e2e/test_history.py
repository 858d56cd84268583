"""`planetraced --history`, and captures of the past."""

import json
import signal
import time

import pytest
from cluster import recall
from harness import wait_for
from pythons import DEBIAN, python_job
from rig import ROOT, memory_mib

PACKAGE = str(ROOT / "tracer/python/package")
JOB = """
import time
import planetrace

def refresh_credentials():
    time.sleep(0.7)

def train(first, count):
    for number in range(first, first + count):
        with planetrace.step(number), planetrace.scope("detail"):
            time.sleep(0.01)
"""


@pytest.fixture
def daemon(rig):
    return rig.daemon("--history", "1min")


def last(daemon, duration, *arguments):
    return recall(daemon.rig, duration, *arguments, **daemon.environment)


def recorded_job(daemon):
    job = python_job(daemon, DEBIAN, JOB, PYTHONPATH=PACKAGE, RANK="0", WORLD_SIZE="1")
    wait_for(lambda: job.do("planetrace.enabled(planetrace.COARSE)") == "True", "the history")
    return job


def step_numbers(session):
    return sorted(event.stats["step_num"] for event in session.space.events("step"))


def code_names(session):
    report = session.rig.client("report", session.folder, "--view", "code", "--format", "json")
    return [row["name"] for row in json.loads(report.stdout)["code"]]


def test_the_past_has_steps_and_stacks_but_no_detail(daemon):
    job = recorded_job(daemon)
    job.do("train(0, 5)", "refresh_credentials()", "train(5, 5)")
    session = last(daemon, "30s")
    session.expect_complete()
    assert step_numbers(session) == list(range(10))
    assert not session.space.events("detail")
    assert any(name.endswith("refresh_credentials") for name in code_names(session))
    assert "when its daemon started" in session.result.stderr
    manifest = json.loads((session.folder / "session.json").read_text())
    assert int(manifest["stop_ns"]) - int(manifest["start_ns"]) < 29e9


def test_it_outlives_a_killed_process(daemon):
    job = recorded_job(daemon)
    job.do("train(0, 3)", "refresh_credentials()")
    job.process.kill()
    job.process.wait()
    session = last(daemon, "30s")
    assert session.exit_code == 3 and "killed" in session.reasons
    assert step_numbers(session) == [0, 1, 2]
    assert any(name.endswith("refresh_credentials") for name in code_names(session))


def test_with_a_duration_it_runs_on_in_full_depth(daemon):
    job = recorded_job(daemon)
    job.do("train(0, 3)")
    with daemon.capture("--last", "30s") as session:
        job.do("train(3, 2)")
    session.expect_complete()
    assert step_numbers(session) == list(range(5))
    assert len(session.space.events("detail")) == 2


def test_a_stopped_process_still_has_its_past(daemon):
    job = recorded_job(daemon)
    job.do("train(0, 3)")
    job.process.send_signal(signal.SIGSTOP)
    session = last(daemon, "30s")
    assert step_numbers(session) == [0, 1, 2]
    assert "stopped" in session.reasons + session.notes


def test_it_starts_again_with_the_daemon(daemon):
    job = recorded_job(daemon)
    job.do("train(0, 3)")
    daemon.process.kill()
    daemon.process.wait()
    wait_for(lambda: job.do("planetrace.enabled(planetrace.COARSE)") == "False", "the agent")
    daemon.start()
    wait_for(lambda: job.do("planetrace.enabled(planetrace.COARSE)") == "True", "the history")
    job.do("train(3, 2)")
    session = last(daemon, "30s")
    assert step_numbers(session) == [3, 4]
    assert "when its daemon started" in session.result.stderr


def test_it_leaves_cupti_and_nvtx_to_captures_and_their_memory_goes_back(daemon):
    job = daemon.cuda_job()
    time.sleep(0.3)
    job.do("push outside", "kernel outside", "pop")
    with daemon.capture() as session:
        job.do("push inside", "kernel inside", "pop", "sync")
        during = memory_mib(daemon.process.pid, "RssShmem")
    session.expect_complete()
    assert len(session.space.events("inside")) == 2
    assert during > 16 and memory_mib(daemon.process.pid, "RssShmem") < 2
    past = last(daemon, "30s")
    assert not past.space.events("outside") and not past.space.events("inside")


def test_without_one_the_message_names_the_flag(rig):
    session = last(rig.daemon(), "30s")
    assert session.exit_code == 1 and "--history" in session.result.stderr


@pytest.mark.parametrize(
    "flags", [["0s"], ["30"], ["999h"], ["5s", "--delay", "1s"], ["5s", "--python"]], ids=str
)
def test_wrong_usage(daemon, flags):
    assert last(daemon, *flags).exit_code == 2
