"""Processes that start or end during a capture, and how `record` treats its command."""

import os
import signal
import subprocess
import time

import pytest
from pythons import DEBIAN, python_job, script
from rig import PLANETRACE, ROOT, SCRIPTED_JOB
from samples import samples_of

PACKAGE = {"PYTHONPATH": str(ROOT / "tracer/python/package"), "PYTHONDONTWRITEBYTECODE": "1"}


def test_children_that_live_for_a_moment_are_captured_whole(daemon):
    text = f"""
    import os, subprocess, planetrace

    def fork():
        if os.fork() == 0:
            planetrace.instant("forked")
            os._exit(0)
        os.wait()

    def spawn():
        subprocess.run(["{SCRIPTED_JOB}", "known 1 1"], stdout=subprocess.DEVNULL)
    """
    job = python_job(daemon, DEBIAN, text, **PACKAGE)
    with daemon.capture() as session:
        job.do("[(fork(), spawn()) for _ in range(20)]")
    session.expect_complete()
    assert len(session.space.events("forked")) == len(session.space.events("outer")) == 20
    assert not (daemon.runtime_dir / "capturing").exists()


@pytest.mark.unsanitized
def test_a_late_child_has_samples_and_pauses_and_no_thread_for_steps_or_gloo(daemon):
    text = """
    import gc, os, time

    def naps():
        time.sleep(0.3)

    def threads_of_child():
        if os.fork() == 0:
            threads = len(os.listdir("/proc/self/task"))
            gc.collect()
            naps()
            os._exit(threads)
        return os.waitstatus_to_exitcode(os.wait()[1])
    """
    job = python_job(daemon, DEBIAN, text)
    with daemon.capture("--no-gpu") as session:
        assert job.do("threads_of_child()") == "5", "its own, the agent's two, NCCL's, the sampler"
    session.expect_complete()
    assert any("naps" in sample.functions for sample in samples_of(session))
    assert session.space.events("garbage collection")


def test_a_new_process_runs_on_under_a_frozen_daemon_and_is_not_called_complete(daemon):
    daemon.job()
    with daemon.capture() as session:
        daemon.process.send_signal(signal.SIGSTOP)
        job = daemon.job(SCRIPTED_JOB, "known 1 1", listed=False)
        assert job.process.wait() == 0
        daemon.process.send_signal(signal.SIGCONT)
    assert session.exit_code == 3 and "before it could join" in session.reasons


@pytest.mark.unsanitized
def test_a_hundred_late_workers_each_get_a_buffer(daemon):
    text = """
    import os, planetrace
    done = os.pipe()

    def start_workers(count):
        ready = os.pipe()
        for _ in range(count):
            if os.fork() == 0:
                os.close(done[1])
                planetrace.instant("worker")
                os.write(ready[1], b"x")
                os.read(done[0], 1)
                os._exit(0)
            os.read(ready[0], 1)
    """
    ranks = [python_job(daemon, DEBIAN, text, **PACKAGE) for _ in range(8)]
    with daemon.capture() as session:
        for rank in ranks:
            rank.do("start_workers(13)")
    session.expect_complete()
    assert len(session.space.events("worker")) == 8 * 13


def test_record_waits_a_moment_for_a_child_that_outlives_the_command(rig):
    session = rig.record("sh", "-c", f"(sleep 0.2; {SCRIPTED_JOB} 'known 1 3') &")
    session.expect_complete()
    assert len(session.space.events("outer")) == 3


def test_record_also_waits_for_a_child_that_has_overwritten_its_environment(rig):
    text = """
    import ctypes, os, time
    def last(): pass
    start, end = map(int, open("/proc/self/stat").read().split()[49:51])
    if os.fork() == 0:
        ctypes.memset(start, 0, end - start)
        time.sleep(0.5)
        last()
    """
    session = rig.record(DEBIAN, script(rig, text), flags=["--python"])
    assert sum(event.name.endswith(" last") for event in session.space.events()) == 1


@pytest.mark.parametrize(
    ("child", "said"),
    [(f"{DEBIAN} -c 'input()'", "it outlived the command"), ("cat", "the command left pid")],
)
def test_record_says_that_it_cut_a_child_off(rig, child, said):
    shell = f"{SCRIPTED_JOB} 'known 1 3'; exec 3<&0; {child} <&3 &"
    folder = rig.new_path("session")
    command = [PLANETRACE, "record", "-o", folder, "--", "sh", "-c", shell]
    record, log = rig.start("record", command, stdin=subprocess.PIPE)
    assert record.wait() == 3 and said in log.read_text()
    assert rig.client("report", folder).returncode == 3


def test_record_leaves_standard_output_to_its_command(rig):
    flags = ["--python", "--logdir", rig.new_path("logs")]
    result = rig.record(DEBIAN, "-c", "print('{}')", flags=flags).result
    assert result.stdout == "{}\n" and "Saved" in result.stderr


COUNTS_SIGNALS = """
    import os, signal, sys
    if sys.argv[1] == "leaves the group":
        os.setsid()
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    print(flush=True)
    count = bool(signal.sigtimedwait(numbers, 60))
    while signal.sigtimedwait(numbers, 0.4):
        count += 1
    print(int(count), flush=True)
"""


@pytest.mark.parametrize(
    ("send", "number", "habit"),
    [
        (os.killpg, signal.SIGTERM, "stays"),
        (os.killpg, signal.SIGUSR1, "stays"),
        (os.killpg, signal.SIGINT, "leaves the group"),
        (os.kill, signal.SIGTERM, "stays"),
    ],
)
def test_a_signal_reaches_the_recorded_command_once(rig, send, number, habit):
    # A shell starts background jobs with SIGINT ignored, and `record` would leave it so.
    command = ["env", "--default-signal", PLANETRACE, "record", "--python"]
    command += ["-o", rig.new_path("session"), "--", DEBIAN, script(rig, COUNTS_SIGNALS), habit]
    record, _ = rig.start("record", command, stdout=subprocess.PIPE, start_new_session=True)
    record.stdout.readline()
    send(record.pid, number)
    assert (record.stdout.readline(), record.wait()) == (b"1\n", 0)


def test_an_old_signal_to_the_witness_alone_swallows_no_later_one(rig):
    command = [PLANETRACE, "record", "--python", "-o", rig.new_path("session"), "--"]
    command += [DEBIAN, script(rig, COUNTS_SIGNALS), "stays"]
    record, _ = rig.start("record", command, stdout=subprocess.PIPE)
    record.stdout.readline()
    witness = subprocess.check_output(["pgrep", "-P", str(record.pid), "signal-witness"])
    os.kill(int(witness), signal.SIGUSR1)
    time.sleep(1.5)
    record.send_signal(signal.SIGUSR1)
    assert record.stdout.readline() == b"1\n"
