"""What stack samples say of a job's threads: their states, and their shares of the time."""

import collections
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from marks import slow
from pythons import DEBIAN, python_job
from samples import (
    BLOCKED,
    RUNNING,
    WAITING_FOR_CORE,
    WAITING_FOR_GIL,
    count,
    samples_of,
    seconds,
    share,
)

THREADS = """
    import ctypes, os, select, threading, time
    libc = ctypes.CDLL(None)

    def start(target, *arguments):
        thread = threading.Thread(target=target, args=arguments, daemon=True)
        thread.start()
        return thread.native_id

    def spin(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass
"""
ONE_CORE = max(os.sched_getaffinity(0))


def pin(pid):
    """The agent's threads too, and so those that they start."""
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread), {ONE_CORE})


def scheduler_seconds(pid):
    """How long the main thread has run, and how long it has waited for a core."""
    return [int(word) / 1e9 for word in Path(f"/proc/{pid}/schedstat").read_text().split()[:2]]


@contextlib.contextmanager
def hogs_on_the_core(number):
    with contextlib.ExitStack() as stack:
        for _ in range(number):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-Sc", "while 1: pass"]))
            stack.callback(hog.kill)
            pin(hog.pid)
        yield


def test_a_blocked_thread_shows_its_system_call_and_line(daemon):
    text = """
    def reads():
        os.read(os.pipe()[0], 1)

    def polls():
        select.epoll().poll()

    def locks():
        libc.prctl(15, b"kernel-name")
        threading.Event().wait()
    """
    job = python_job(daemon, DEBIAN, THREADS + text)
    ids = {name: int(job.do(f"start({name})")) for name in ("reads", "polls", "locks")}
    with daemon.capture() as session:
        job.do("time.sleep(0.3)")
    session.expect_complete()
    samples = samples_of(session)
    # The agent's own threads are not among them.
    assert {sample.thread_id for sample in samples} == {job.process.pid, *ids.values()}
    assert count(samples) == int(session.processes[0]["samples"])
    assert int(session.processes[0].get("events", 0)) == 0

    for name, call in [("reads", "read"), ("polls", "epoll_"), ("locks", "futex")]:
        last = samples_of(session, thread=ids[name])[-1]
        assert last.state == BLOCKED and last.system_call.startswith(call)
        assert name in last.functions
    frame = samples_of(session, thread=ids["reads"])[-1].python_frames[-1]
    assert (frame.function, frame.line) == ("reads", frame.first_line + 1)


def test_a_thread_that_waits_for_the_gil_names_its_holder(daemon):
    text = """
    def starves():
        while True:
            time.sleep(0.001)

    def hogs():
        ctypes.PyDLL(None).usleep(500_000)
    """
    job = python_job(daemon, DEBIAN, THREADS + text)
    waiter = int(job.do("start(starves)"))
    with daemon.capture() as session:
        job.do("hogs()")
    held = [s for s in samples_of(session, thread=job.process.pid) if "hogs" in s.functions]
    assert share(held, lambda sample: sample.state == BLOCKED) > 0.5
    waits = [s for s in samples_of(session, thread=waiter) if s.state == WAITING_FOR_GIL]
    assert seconds(waits) > 0.15
    assert share(waits, lambda sample: sample.gil_holder == job.process.pid) > 0.9
    assert all(sample.functions[-1] == "starves" for sample in waits)


@pytest.mark.parametrize("hogs", [0, 2])
def test_waiting_for_a_core_has_the_share_that_the_kernel_counts(daemon, hogs):
    """With no hog, the job still loses its one core to the sampler at every tick."""
    job = python_job(daemon, DEBIAN, THREADS)
    pin(job.process.pid)
    with hogs_on_the_core(hogs), daemon.capture() as session:
        before = scheduler_seconds(job.process.pid)
        job.do("spin(1.5)")
        after = scheduler_seconds(job.process.pid)
    ran, waited = after[0] - before[0], after[1] - before[1]
    spinning = [sample for sample in samples_of(session) if "spin" in sample.functions]
    assert {sample.state for sample in spinning} <= {RUNNING, WAITING_FOR_CORE}
    measured = share(spinning, lambda sample: sample.state == WAITING_FOR_CORE)
    assert measured == pytest.approx(waited / (ran + waited), abs=0.1)


SHARES = """
    spent = {"first": 0, "second": 0, "sleeps": 0}

    def first(end):
        while time.monotonic() < end:
            pass

    def second(end):
        while time.monotonic() < end:
            pass

    def sleeps(end):
        time.sleep(max(0, end - time.monotonic()))

    def cycles(period, seconds):
        now = origin = time.monotonic()
        while now < origin + seconds:
            start = now - (now - origin) % period
            for function, until in [(first, 0.2), (second, 0.7), (sleeps, 1)]:
                function(start + until * period)
                before, now = now, time.monotonic()
                spent[function.__name__] += now - before
        return [round(value / (now - origin), 4) for value in spent.values()]
"""


@pytest.mark.parametrize(
    ("period", "duration", "hogs", "tolerance"),
    [(0.01, 3, 0, 0.1), slow(0.01, 20, 0, 0.03), slow(0.1, 10, 0, 0.02), slow(0.1, 10, 2, 0.02)],
)
def test_shares_are_true_even_for_a_job_with_the_samplers_period(
    daemon, period, duration, hogs, tolerance
):
    job = python_job(daemon, DEBIAN, THREADS + SHARES)
    pin(job.process.pid)
    with hogs_on_the_core(hogs), daemon.capture() as session:
        true = eval(job.do(f"cycles({period}, {duration})"))
    samples = [sample for sample in samples_of(session) if "cycles" in sample.functions]
    measured = [
        share(samples, lambda sample, name=name: name in sample.functions)
        for name in ("first", "second", "sleeps")
    ]
    print(true, measured, count(samples))
    assert measured == pytest.approx(true, abs=tolerance)


def test_a_state_belongs_to_its_stack(daemon):
    text = """
    def computes():
        for _ in range(300):
            pass

    def naps():
        time.sleep(0.00002)

    def flickers(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            computes()
            naps()
    """
    job = python_job(daemon, DEBIAN, THREADS + text)
    with daemon.capture() as session:
        job.do("flickers(1)")
    samples = [sample for sample in samples_of(session) if "flickers" in sample.functions]
    asleep = [sample for sample in samples if "sleep" in sample.system_call]
    assert asleep and {sample.functions[-1] for sample in asleep} == {"naps"}


def test_a_long_idle_thread_among_many_is_seen_when_it_wakes(daemon):
    text = """
    def idles(event, depth):
        if depth:
            return idles(event, depth - 1)
        event.wait()
        spin(0.2)

    events = [threading.Event() for _ in range(60)]
    ids = [start(idles, event, 100) for event in events]
    """
    job = python_job(daemon, DEBIAN, THREADS + text)
    with daemon.capture() as session:
        job.do("time.sleep(1.8)", "events[7].set()", "time.sleep(0.5)")
    ids = eval(job.do("ids"))
    by_thread = collections.defaultdict(list)
    for sample in samples_of(session):
        by_thread[sample.thread_id].append(sample)
    assert all(by_thread[thread][0].functions.count("idles") == 101 for thread in ids)
    woken = by_thread[ids[7]]
    assert seconds(s for s in woken if "spin" in s.functions) == pytest.approx(0.2, abs=0.1)
    assert woken[-1].end_ns < by_thread[ids[8]][-1].end_ns, "it has ended, and its samples too"


def test_threads_that_come_and_go_have_samples_and_the_kernels_names(daemon):
    text = """
    def visits():
        thread = ctypes.c_ulong()
        for name in (b"early", b"late"):
            libc.prctl(15, name)  # A new thread inherits it.
            libc.pthread_create(ctypes.byref(thread), None, libc.usleep, ctypes.c_long(200_000))
            libc.pthread_join(thread, None)
        libc.prctl(15, b"main")
    """
    job = python_job(daemon, DEBIAN, THREADS + text)
    with daemon.capture() as session:
        job.do("visits()")
    early, late = (samples_of(session, thread=name) for name in ("early", "late"))
    assert early[-1].end_ns <= late[0].start_ns
    assert all(not sample.functions for sample in early + late)
    assert "sleep" in max(late, key=lambda sample: sample.count).system_call


def test_overlapping_captures_share_the_samples_of_their_windows(daemon):
    job = python_job(daemon, DEBIAN, THREADS + "\n    def early(): time.sleep(0.2)\n")
    with daemon.capture() as outer:
        job.do("early()")
        with daemon.capture("--no-samples") as without, daemon.capture() as inner:
            job.do("spin(0.3)")
        job.do("early()")
    for session in (outer, inner):
        session.expect_complete()
    assert not samples_of(without)
    assert all("early" not in sample.functions for sample in samples_of(inner))

    def spinning(session):
        return seconds(sample for sample in samples_of(session) if "spin" in sample.functions)

    assert spinning(inner) > 0.1 and spinning(inner) == pytest.approx(spinning(outer), abs=0.05)
    assert seconds(s for s in samples_of(outer) if "early" in s.functions) > 0.2


@pytest.mark.parametrize("beside_another", [False, True])
def test_a_window_of_a_millisecond_has_every_thread(daemon, beside_another):
    job = python_job(daemon, DEBIAN, THREADS)
    ids = {job.process.pid, *(int(job.do("start(time.sleep, 100)")) for _ in range(3))}
    folder = daemon.rig.new_path("session")
    with daemon.capture() if beside_another else contextlib.nullcontext():
        result = daemon.client("capture", "-d", "1ms", "-o", folder)
    assert result.returncode in (0, 3), result.stderr
    assert {sample.thread_id for sample in samples_of(folder)} == ids


def test_a_job_with_no_python_has_states(daemon):
    job = daemon.job(first=["flood 1"])
    with daemon.capture() as session:
        time.sleep(0.1)
    last = samples_of(session, thread=job.process.pid)[-1]
    assert (last.state, last.system_call, last.functions) == (BLOCKED, "read", [])
