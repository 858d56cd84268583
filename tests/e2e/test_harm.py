"""Whatever happens, the job is unharmed and every event is accounted for.

With --slow this is the full stress run. --seed repeats one.
"""

import collections
import contextlib
import os
import random
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import Session, wait_for
from rig import BUILD, memory_mib


@pytest.fixture
def chance(request):
    return random.Random(f"{request.config.getoption('--seed')} {request.node.name}")


@pytest.fixture
def times(request):
    return lambda short, full: range(full if request.config.getoption("--slow") else short)


def accounted(process):
    return int(process["events"]) + int(process["dropped"])


def gaps(session):
    """How many numbered scopes are missing between each thread's first and last."""
    missing = 0
    for line in session.space.plane("/host:CPU").lines:
        numbers = [event.stats["n"] for event in line.events if event.name == "numbered"]
        assert numbers == sorted(set(numbers))
        missing += numbers[-1] - numbers[0] + 1 - len(numbers) if numbers else 0
    return missing


def holds_a_buffer(job):
    return "memfd:planetrace" in Path(f"/proc/{job.process.pid}/maps").read_text()


def expect_capturable(daemon, job):
    daemon.wait_until_listed(job.process.pid)
    with daemon.capture("--pid", job.process.pid) as session:
        written = int(job.do("flood 50"))
    session.expect_complete()
    assert int(session.processes[0]["events"]) == written


def capture_briefly(daemon, folder, flags):
    session = Session(daemon.rig, folder)
    result = daemon.client("capture", *flags, "--buffer-size", "4MiB", "-o", folder)
    (process,) = session.processes
    assert process["status"] == "complete" or int(process["dropped"]), result.stdout
    assert not int(process["events"]) or gaps(session) <= int(process["dropped"])


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("at_once", [1, 4])
def test_many_captures_under_64_writing_threads(daemon, chance, times, at_once):
    job = daemon.job(first=["start-writers 64 10000"])
    descriptors = len(os.listdir(f"/proc/{job.process.pid}/fd"))
    others = [[], ["--level", "3"], ["--no-gpu"], ["--no-nccl", "--no-counters"]]
    with ThreadPoolExecutor(at_once) as pool:
        captures = [
            pool.submit(
                capture_briefly,
                daemon,
                daemon.rig.new_path("session"),
                ["-d", f"{chance.randint(15, 40 * at_once)}ms", *chance.choice(others)],
            )
            for _ in times(10, 1000)
        ]
        for number, capture in enumerate(captures):
            if capture.exception():
                pool.shutdown(cancel_futures=True)
            capture.result()
            if number == 5:
                settled = memory_mib(job.process.pid, "VmSize")
    assert len(os.listdir(f"/proc/{job.process.pid}/fd")) == descriptors
    assert memory_mib(job.process.pid, "VmSize") < settled + 256  # Thread stacks are cached.
    job.do("stop-writers")
    job.finish()


@contextlib.contextmanager
def captures(daemon, count, *flags):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(daemon.capture(*flags)) for _ in range(count)]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("fate", ["exit", "_exit", "exec", "fork", "kill", "stop"])
def test_job_meets_its_fate_at_a_random_point(daemon, chance, times, tmp_path, fate):
    threads = 3
    for number in times(2, 34):
        progress = tmp_path / "progress"
        progress.write_bytes(bytes(8))
        job = daemon.job(JOB_PROGRESS=str(progress))
        flags = ("--pid", job.process.pid, "--buffer-size", "8MiB")
        with captures(daemon, 1 + number % 3, *flags) as sessions:
            job.do(f"start-writers {threads} {chance.choice([50, 500])}")
            time.sleep(chance.uniform(0, 0.05))
            if fate == "fork":
                assert (job.do("fork 2"), job.do("raw-fork")) == ("0", "0")
                job.do("stop-writers")
            elif fate == "stop":
                job.process.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, job.process.pid, os.WSTOPPED)
            elif fate == "kill":
                job.process.kill()
                job.process.wait()
            elif fate == "exec":
                job.process.stdin.write(b"exec cat\n")
                wait_for(
                    lambda job=job: Path(f"/proc/{job.process.pid}/comm").read_text() == "cat\n",
                    "exec",
                )
            else:
                job.process.stdin.write(f"{fate} 7\n".encode())
                assert job.process.wait() == 7

        (written,) = struct.unpack("q", progress.read_bytes())
        written += 2 if fate == "fork" else 0
        reason = {"kill": "killed", "stop": "stopped"}.get(fate, "")
        for session in sessions:
            # If the capture lasts long enough, --pid also finds the program that came by exec.
            (process,) = [p for p in session.processes if not p["no_agent"]]
            # A thread may have written its scope and not yet counted it.
            assert written <= accounted(process) <= written + (0 if fate == "fork" else threads)
            assert reason in process["reason"]
            is_whole = not reason and not int(process["dropped"])
            assert process["status"] == ("complete" if is_whole else "partial")
        if fate == "stop":
            job.process.send_signal(signal.SIGCONT)
            job.do("stop-writers")
            expect_capturable(daemon, job)
        if fate in ("exec", "fork", "stop"):
            job.finish()


def test_tiny_buffer_drops_counts_and_never_pairs_the_wrong_ends(daemon):
    job = daemon.job()
    with daemon.capture("--buffer-size", "256KiB") as session:
        job.do("begin around")
        daemon.process.send_signal(signal.SIGSTOP)
        written = int(job.do("flood 20000"))
        daemon.process.send_signal(signal.SIGCONT)
        written += sum(int(job.do("flood 3000")) for _ in range(10)) + 1
        job.do("end")

    (process,) = session.processes
    assert (session.exit_code, accounted(process)) == (3, written)
    assert int(process["dropped"]) > 0 and "--buffer-size" in process["reason"]
    (line,) = (line for line in session.space.plane("/host:CPU").lines if line.name != "_counters_")
    assert len(line.events) == int(process["events"])
    stack = []
    for event in line.events:
        while stack and stack[-1].end_ps <= event.start_ps:
            stack.pop()
        assert not stack or (stack[-1].name < event.name and event.end_ps <= stack[-1].end_ps)
        stack.append(event)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGTERM])
def test_daemon_dies_and_restarts(daemon, chance, times, blow):
    job = daemon.job()
    for _ in times(1, 10):
        with captures(daemon, 2) as sessions:
            job.do("start-writers 8 500")
            time.sleep(chance.uniform(0.02, 0.7))
            daemon.process.send_signal(blow)
            daemon.process.wait()
            wait_for(lambda: not holds_a_buffer(job), "the job to let go of the buffer")
            daemon.start()
            for session in sessions:
                session.process.wait()
        for session in sessions:
            assert session.exit_code in (1, 3) and "daemon" in session.reasons
        job.do("stop-writers")
        expect_capturable(daemon, job)
    job.finish()


@pytest.mark.slow
def test_job_stops_recording_under_a_frozen_daemon(daemon):
    job = daemon.job()
    with captures(daemon, 2):
        daemon.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: job.do("is-recording") == "0", "the agent to give up", 90)
        daemon.process.send_signal(signal.SIGCONT)
    expect_capturable(daemon, job)


@pytest.mark.slow
def test_job_is_released_when_the_client_vanishes(daemon):
    job = daemon.job()
    with daemon.capture() as session:
        session.process.kill()
        wait_for(lambda: not holds_a_buffer(job), "the lease to run out", 120)
    expect_capturable(daemon, job)


def test_full_spool_counts_what_it_drops(rig):
    daemon = rig.daemon("--max-spool-size", "64KiB")
    job = daemon.job()
    with daemon.capture() as session:
        written = int(job.do("flood 200000"))
    (process,) = session.processes
    assert accounted(process) == written and "spool" in process["reason"]
    job.finish()


def test_job_closes_and_reuses_every_descriptor(daemon):
    job = daemon.job()
    with daemon.capture() as session:
        written = int(job.do("known 1 20"))
        job.do("reuse-descriptors")
        written += int(job.do("known 1 20"))
    session.expect_complete()
    assert int(session.processes[0]["events"]) == written
    expect_capturable(daemon, job)
    assert job.do("count-disturbed-descriptors") == "0"
    job.finish()


def test_name_outlives_its_library(daemon):
    job = daemon.job()
    with daemon.capture() as session:
        daemon.process.send_signal(signal.SIGSTOP)
        assert job.do(f"use-and-unload {BUILD}/tests/libunloaded.so") == "0"
        daemon.process.send_signal(signal.SIGCONT)
    assert len(session.space.events("from the library")) == 1


def test_tracing_from_a_signal_handler_is_accounted_for(daemon):
    job = daemon.job()
    with daemon.capture() as session:
        written = int(job.do("trace-under-signals 300"))
    assert accounted(session.processes[0]) == written
    job.finish()


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "restriction",
    [
        *(
            f"forbid {call}"
            for call in ("socket", "recvmsg", "madvise", "prctl", "clone3", "openat")
        ),
        "limit-descriptors 3",
        "limit-descriptors 8",
    ],
)
def test_restricted_job_runs_on_and_any_loss_has_a_reason(daemon, restriction):
    job = daemon.job()
    assert job.do(restriction) == "0"
    with daemon.capture("--timeout", "1s") as session:
        written = int(job.do("flood 20"))
    if session.exit_code == 0:
        assert int(session.processes[0]["events"]) == written
    else:
        assert not session.folder.exists() or session.reasons
    assert job.do("flood 20") == str(written)
    job.finish()


def test_a_scribble_costs_only_its_own_process(daemon, chance, times):
    bystander = daemon.job()
    for _ in times(1, 10):
        culprit = daemon.job()
        with daemon.capture("--buffer-size", "1MiB") as session:
            culprit.do("known 1 5")
            # Or the agent is told to unmap the memory while the job is still overwriting it.
            daemon.process.send_signal(signal.SIGSTOP)
            os.waitpid(daemon.process.pid, os.WUNTRACED)  # Until each of its threads has stopped.
            assert int(culprit.do(f"scribble {chance.randrange(1 << 30)}")) > 0
            daemon.process.send_signal(signal.SIGCONT)
            culprit.do("known 2 500")
            written = int(bystander.do("known 2 50"))
        innocent, guilty = session.processes
        assert (innocent["status"], int(innocent["events"])) == ("complete", written)
        assert session.exit_code == 3 and "garbage" in guilty["reason"]
        culprit.finish()


def test_garbage_on_the_socket_costs_only_its_own_process(daemon, chance, times):
    bystander = daemon.job()
    for _ in times(1, 10):
        # A job cannot reach its agent's socket, so the test itself says hello.
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as culprit:
            with daemon.capture() as session:
                culprit.connect(str(daemon.runtime_dir / "agent.sock"))
                culprit.send(struct.pack("IIQ", 1, 1, 0) + b"pid=1\0")
                culprit.recv(8192)
                culprit.send(chance.randbytes(100))
                written = int(bystander.do("known 2 50"))
        innocent, guilty = session.processes
        assert (innocent["status"], int(innocent["events"])) == ("complete", written)
        assert session.exit_code == 3 and "garbage" in guilty["reason"]


@pytest.mark.unsanitized
@pytest.mark.parametrize("is_captured", [False, True])
def test_process_ends_when_its_own_threads_have(daemon, is_captured):
    job = daemon.job()
    with daemon.capture() if is_captured else contextlib.nullcontext():
        job.process.stdin.write(b"end-main-thread\n")
        assert job.process.wait(30) == 0
    assert job.process.stdout.read() == b"left in the buffer"


@pytest.mark.unsanitized
@pytest.mark.timeout(1200)
def test_unique_names_and_short_threads_do_not_grow_memory(daemon, times):
    job = daemon.job()
    peaks = []
    with daemon.capture() as session:
        written = 0
        for _ in range(3):
            for _ in times(1, 10):
                written += int(job.do("unique 100000")) + int(job.do("short-threads 3400"))
            peaks.append([memory_mib(p.pid, "VmHWM") for p in (job.process, daemon.process)])
    assert accounted(session.processes[0]) == written
    assert peaks[-1][0] < peaks[0][0] + 2
    assert peaks[-1][1] < peaks[0][1] + 32


def test_forked_child_connects_as_a_process_of_its_own(daemon):
    job = daemon.job()
    with daemon.capture() as session:
        assert job.do("fork 4") == "0"
    session.expect_complete()
    assert [int(process["events"]) for process in session.processes] == [1, 5]
    names = collections.Counter(event.name for event in session.space.events())
    assert (names["across the fork"], names["in the child"]) == (1, 5)
