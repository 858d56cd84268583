"""Captures that run at once each hold exactly their own events."""

import collections
import contextlib
import json
import re
import signal
import time
from pathlib import Path

import grpc
import pytest
from harness import Session, wait_for
from pythons import DEBIAN, function_of, python_job
from rig import PLANETRACE, ROOT
from tensorflow_protocol import encode

MARKS = """
import planetrace

def work(name):
    for level in (planetrace.COARSE, planetrace.NORMAL, planetrace.DETAIL):
        with planetrace.scope(f"{name} {level}", level=level):
            pass
"""
PACKAGE = {"PYTHONPATH": str(ROOT / "tracer/python/package")}


def names(session):
    lines = (line for line in session.space.plane("/host:CPU").lines if line.name != "_counters_")
    return collections.Counter(event.name for line in lines for event in line.events)


def marks(session):
    """Leaves out the Python calls."""
    return {name: count for name, count in names(session).items() if re.fullmatch(r". \d", name)}


def calls(session, function):
    return [event for event in session.space.events() if function_of(event) == function]


def accounted(session):
    (process,) = session.processes
    return int(process["events"]) + int(process["dropped"])


def close_window(daemon, session):
    """Does what the session's client would have, had it lived."""
    (host,) = json.loads((session.folder / "session.json").read_text())["hosts"]
    with grpc.insecure_channel(f"unix:{daemon.runtime_dir}/client.sock") as channel:
        stop = channel.unary_unary("/planetrace.v1.Profiler/Stop")
        stop(encode({1: host["stream"]["capture_id"].encode()}))


@pytest.mark.unsanitized
def test_three_captures_with_different_flags_and_one_killed(daemon):
    job = python_job(daemon, DEBIAN, MARKS, **PACKAGE)
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        coarse = first.enter_context(daemon.capture("--level", "1"))
        job.do("work('a')")
        python = second.enter_context(daemon.capture("--python"))
        job.do("work('b')")
        with daemon.capture("--level", "3") as killed:
            job.do("work('c')")
            killed.process.kill()
        job.do("work('d')")
        second.close()
        job.do("work('e')")
        first.close()
    job.do("work('f')")
    close_window(daemon, killed)
    job.do("work('g')")
    fetched = daemon.client("fetch", killed.folder)

    coarse.expect_complete()
    python.expect_complete()
    assert fetched.returncode == 0, fetched.stdout + fetched.stderr
    assert names(coarse) == {f"{name} 1": 1 for name in "abcde"}
    assert marks(python) == {f"{name} {level}": 1 for name in "bcd" for level in (1, 2)}
    assert names(killed) == {f"{name} {level}": 1 for name in "cdef" for level in (1, 2, 3)}
    assert len(calls(python, "work")) == 3
    assert (accounted(coarse), accounted(killed)) == (5, 12)
    job.finish()


@pytest.mark.unsanitized
def test_a_second_capture_sees_what_is_open(daemon):
    text = MARKS + "import threading\ndef hang():\n    threading.Event().wait()\n"
    job = python_job(daemon, DEBIAN, text, **PACKAGE)
    job.do("threading.Thread(target=hang, daemon=True).start()")
    with daemon.capture("--python") as long_one:
        job.do("globals().update(stuck=planetrace.scope('stuck')) or stuck.__enter__()")
        with daemon.capture("--python") as glimpse:
            pass
        job.do("stuck.__exit__(None, None, None)")
    (seen,) = glimpse.space.events("stuck")
    assert seen.stats["cut"] == calls(glimpse, "hang")[0].stats["cut"] == "start and stop"
    assert ["cut" in event.stats for event in long_one.space.events("stuck")] == [False]


@pytest.mark.unsanitized
def test_a_tracer_starts_and_stops_beside_a_capture_that_goes_on(daemon):
    job = python_job(daemon, DEBIAN, MARKS, **PACKAGE)
    with daemon.capture("--level", "1") as throughout:
        for _ in range(3):
            assert job.do("sys.getprofile() is None") == "True"
            with daemon.capture("--python") as python:
                job.do("work('a')")
            python.expect_complete()
            assert len(calls(python, "work")) == 1
            outermost = [event for event in calls(python, "<module>") if "job.py" in event.name]
            assert [event.stats["cut"] for event in outermost] == ["start and stop"]
    throughout.expect_complete()
    assert names(throughout) == {"a 1": 3}


def test_each_capture_counts_only_its_own_drops(daemon):
    job = daemon.job()
    with daemon.capture("--buffer-size", "256KiB") as normal:
        with daemon.capture("--level", "1") as coarse:
            job.do("steps 3")
            daemon.process.send_signal(signal.SIGSTOP)
            flood = int(job.do("flood 20000"))
            daemon.process.send_signal(signal.SIGCONT)
        with daemon.capture() as afterwards:
            job.do("steps 2")
    assert accounted(normal) == 6 + flood + 4 and int(normal.processes[0]["dropped"]) > 0
    coarse.expect_complete()
    assert names(coarse) == {"train": 3}
    afterwards.expect_complete()
    assert accounted(afterwards) == 4


def test_a_stalled_client_and_one_that_waits_hold_up_nobody(daemon):
    job = daemon.job()
    later = ["capture", "--delay", "14s", "-o", daemon.rig.new_path("session")]
    daemon.rig.start("capture", [PLANETRACE, *later], daemon.environment)
    wait_for(
        lambda: " is capturing " in daemon.client("ps", "--json").stdout, "the delayed capture"
    )
    with daemon.capture() as stalled:
        stalled.process.send_signal(signal.SIGSTOP)
        with daemon.capture() as other:
            written = int(job.do("known 2 1000"))
        stalled.process.send_signal(signal.SIGCONT)
    for session in (stalled, other):
        session.expect_complete()
        assert accounted(session) == written


def test_32_captures_run_at_once_and_the_next_is_told_the_limit(daemon):
    job = daemon.job()
    sessions = [Session(daemon.rig, daemon.rig.new_path("session")) for _ in range(32)]
    command = [PLANETRACE, "capture", "-d", "240s", "-o"]
    clients = [
        daemon.rig.start("capture", [*command, s.folder], daemon.environment) for s in sessions
    ]
    wait_for(lambda: all("Recording" in log.read_text() for _, log in clients), "Recording", 120)
    refused = daemon.client("capture", "-d", "1s", "-o", daemon.rig.new_path("session"))
    written = int(job.do("known 2 1000"))
    for client, _ in clients:
        client.send_signal(signal.SIGINT)
    assert [client.wait() for client, _ in clients] == [0] * 32
    assert refused.returncode == 1 and "32 captures" in refused.stdout + refused.stderr
    assert [accounted(session) for session in sessions] == [written] * 32


@pytest.mark.unsanitized
def test_a_new_process_joins_every_capture_from_its_first_event(daemon):
    with daemon.capture() as plain, daemon.capture("--python") as python:
        python_job(daemon, DEBIAN, MARKS + "work('a')\n", **PACKAGE).finish()
    for session in (plain, python):
        session.expect_complete()
        assert marks(session) == {"a 1": 1, "a 2": 1}
    assert len(calls(python, "work")) == 1


@pytest.mark.unsanitized
def test_an_idle_recording_sleeps(daemon):
    def sleeps():
        tasks = Path(f"/proc/{daemon.process.pid}/task").glob("*/status")
        lines = (line for task in tasks for line in task.read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt"))

    for _ in range(4):
        daemon.job()
    with daemon.capture("--no-counters") as session:
        session.process.send_signal(signal.SIGSTOP)  # Or its clock probes would count.
        before, began = sleeps(), time.monotonic()
        time.sleep(1)
        wakes_a_second = (sleeps() - before) / (time.monotonic() - began)
        session.process.send_signal(signal.SIGCONT)
    assert wakes_a_second < 200  # Polling four processes every 4 ms would make 1,000.
