"""`--python` spares a job's hooks and recursion, and interpreters that it cannot trace."""

import json
import subprocess

import pytest
from harness import wait_for
from pythons import (
    DEBIAN,
    build_library,
    call_paths,
    function_of,
    interpreter,
    minor_version,
    notes_of,
    python_job,
    script,
)
from traced_calls import IS_UNHOOKED, WORK, WORK_PATHS, stack_of


def test_a_gil_that_is_never_released_blocks_nothing(daemon, python):
    hog = """
    import ctypes

    def hog():
        print("ok", flush=True)
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
    """
    job = python_job(daemon, python, WORK + IS_UNHOOKED + hog)
    job.do("hog()")
    wchan = f"/proc/{job.process.pid}/stat"
    wait_for(lambda: open(wchan).read().rpartition(") ")[2][0] == "S", "the job to block")
    for _ in range(2):
        with daemon.capture("--python") as session:
            pass
        session.expect_complete()
        assert "held the GIL in native code for the whole capture" in notes_of(session)
        assert function_of(stack_of(session, "hog")[0]) == "<module>"
    assert "a thread has held the GIL" in daemon.client("doctor").stdout

    with daemon.capture("--python") as session:
        job.do("")
        wait_for(lambda: job.do("is_unhooked()") == "False", "the hooks")
        job.do("work()")
    assert call_paths(session, "work") == WORK_PATHS
    assert job.do("is_unhooked()") == "True"
    job.finish()


def test_a_debuggers_and_a_profilers_hooks_survive(daemon, python):
    hooks = """
    import collections, sys
    seen = collections.Counter()

    def tracer(frame, event, arg):
        seen["trace", event] += frame.f_code.co_name == "leaf"
        return tracer

    def profiler(frame, event, arg):
        seen["profile", event] += frame.f_code.co_name == "leaf"

    def seen_in_work():
        seen.clear()
        work()
        assert (sys.gettrace(), sys.getprofile()) == (tracer, profiler)
        return sorted((+seen).items())

    sys.settrace(tracer)
    sys.setprofile(profiler)
    """
    job = python_job(daemon, python, WORK + hooks)
    before = job.do("seen_in_work()")
    assert "(('profile', 'c_call'), 5)" in before and "(('trace', 'line'), 5)" in before
    with daemon.capture("--python") as session:
        assert job.do("seen_in_work()") == before
    assert job.do("seen_in_work()") == before
    session.expect_complete()
    assert call_paths(session, "work") == WORK_PATHS


def test_a_profiler_that_starts_in_mid_capture_keeps_running(daemon, python):
    text = """
    import cProfile, pstats, time
    profile = cProfile.Profile()

    def leaves():
        return [s[0] for key, s in pstats.Stats(profile).stats.items() if key[2] == "leaf"]
    """
    job = python_job(daemon, python, WORK + text)
    with daemon.capture("--python") as session:
        job.do("profile.enable()", "time.sleep(1)", "work()")
    assert job.do("work(), leaves()") == "(None, [10])"
    assert call_paths(session, "work") == WORK_PATHS
    if minor_version(python) >= 12:
        session.expect_complete()
    else:
        assert session.exit_code == 3 and "set a thread's profile function" in session.reasons


def test_recursion_goes_as_deep_as_without_the_tracer(rig, python):
    text = """
    def down(depth):
        try:
            return down(depth + 1)
        except RecursionError:
            return depth
    print(down(1))
    """
    path = script(rig, text)
    depth = int(subprocess.check_output([python, path]))
    session = rig.record(python, path, flags=["--python"])
    assert session.result.stdout.split()[0] == str(depth)
    assert len(session.space.events(f"{path}:1 down")) == depth


def test_deep_recursion_through_star_arguments_still_works(rig, python):
    text = """
    import sys
    sys.setrecursionlimit(10_000)
    def down(depth):
        return depth if depth == 9_000 else down(*[depth + 1])
    print(down(1))
    """
    session = rig.record(python, script(rig, text), flags=["--python"])
    assert (session.exit_code, session.result.stdout.split()[0]) == (0, "9000")


def test_interpreters_that_fork_and_end_while_captures_come_and_go(daemon, rig, python):
    worker = """
    import os, threading, time

    def spin():
        while True:
            time.sleep(0.001)

    threading.Thread(target=spin, daemon=True).start()
    for _ in range(3):
        if (child := os.fork()) == 0:
            time.sleep(0.002)
            raise SystemExit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    """
    loop = 'until [ -e "$3" ]; do "$1" -Wignore "$2" || exit; done'
    enough = rig.new_path("enough")
    job = daemon.job("sh", "-c", loop, "sh", python, script(rig, worker), enough, listed=False)
    events = 0
    for _ in range(5):
        folder = rig.new_path("session")
        daemon.client("capture", "--python", "--torch", "-d", "300ms", "-o", folder)
        if (folder / "session.json").exists():
            [host] = json.loads((folder / "session.json").read_text())["hosts"]
            events += sum(int(process["events"]) for process in host.get("processes", []))
    enough.touch()
    assert job.process.wait() == 0
    assert job.log.read_text() == ""
    assert events > 0


def test_an_unknown_interpreter_is_a_reason(daemon, rig):
    source = b'const char* Py_GetVersion(void) { return "3.99.0 (main)"; }'
    daemon.job("cat", LD_PRELOAD=str(build_library(rig, "libfuture.so", source)))
    with daemon.capture("--python") as session:
        pass
    assert session.exit_code == 3 and "Python 3.99.0 is not supported" in session.reasons
    assert "--python cannot trace 3.99.0" in daemon.client("doctor").stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["3.9", "3.14t"])
def test_a_real_unsupported_interpreter_runs_on(rig, name):
    session = rig.record(interpreter(name), "-c", "print(6 * 7)", flags=["--python"])
    assert session.result.stdout.startswith("42\n")
    assert session.exit_code == 3 and "is not supported" in session.reasons


def test_a_process_without_python_or_pytorch_is_complete(daemon):
    native = daemon.cuda_job()
    job = python_job(daemon, DEBIAN)
    with daemon.capture("--python", "--torch") as session:
        job.do("1")
    session.expect_complete()
    notes = {process["pid"]: "; ".join(process["notes"]) for process in session.processes}
    assert "does not run Python" in notes[native.process.pid]
    assert "does not use PyTorch" in notes[job.process.pid]
    assert "which --python can trace" in daemon.client("doctor", "--all").stdout


def test_an_unknown_pytorch_is_a_reason(daemon, rig):
    library = build_library(rig, "libtorch_cpu.so", b"int nothing;")
    job = python_job(daemon, DEBIAN, f"import ctypes; ctypes.CDLL({str(library)!r})")
    with daemon.capture("--torch") as session:
        pass
    assert session.exit_code == 3 and "lacks the operator callbacks" in session.reasons
    assert "--torch cannot trace" in daemon.client("doctor").stdout
    job.finish()
