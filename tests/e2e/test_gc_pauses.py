"""Every default capture has a Python job's garbage collections, and the job cannot tell."""

import ast
import subprocess

import pytest
from harness import wait_for
from pythons import SUPPORTED, interpreter, python_job, script

COLLECTIONS = """
    import gc, sys, time

    class Slow:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(0.01)

    def collect(generation):
        Slow()
        gc.collect(generation)

    def collect_briefly(times):
        start = time.monotonic_ns()
        for _ in range(times):
            gc.collect(0)
        return time.monotonic_ns() - start

    gc.disable()
    gc.collect()
"""
# It prints all that a job can see of the collector's callbacks.
OBSERVER = """
    import sys
    print("gc" in sys.modules)
    import gc, os

    gc.disable()
    sys.unraisablehook = lambda u: print(u.exc_value, (u.err_msg or "")[:30], u.object is failing)

    def failing(phase, info):
        raise ValueError(phase)

    def once(phase, info):
        gc.callbacks.remove(once)

    def printing(phase, info):
        print(phase, info["generation"], sorted(info), sys._getframe(1).f_code.co_name)

    print(gc.callbacks)
    gc.callbacks.extend([failing, once, printing, printing])
    gc.collect(1)
    gc.callbacks.clear()
    gc.collect()
    first = sys.modules.pop("gc")
    import gc
    print(gc.callbacks is first.callbacks, gc.callbacks)
    print([o for o in gc.get_objects() if getattr(o, "__name__", "") == "planetrace"][1:])
    gc.callbacks.append(printing)
    sys.stdout.flush()
    if os.fork() == 0:
        gc.collect()
        sys.stdout.flush()
        os._exit(0)
    os.wait()
    gc.callbacks.clear()
"""


def collections_of(session):
    return session.space.events("garbage collection")


@pytest.mark.parametrize("version", SUPPORTED)
def test_collections_have_their_generations_and_brief_ones_are_summed(rig, version):
    text = COLLECTIONS + "    [collect(g) for g in (0, 1, 2)], print(collect_briefly(20_000))"
    session = rig.record(interpreter(version), script(rig, text))
    session.expect_complete()
    events = collections_of(session)
    first = max(i for i, event in enumerate(events) if event.stats["generation"] == 1) - 1
    slow, brief = events[first : first + 3], events[first + 3 :]
    assert [event.stats["generation"] for event in slow] == [0, 1, 2]
    assert all(event.duration_ps >= 10**10 for event in slow)

    brief = [event for event in brief if event.stats["generation"] == 0]
    elapsed_ns = int(session.result.stdout.split()[0])
    assert 1 <= len(brief) <= elapsed_ns / 10**6 + 1
    assert 1000 < sum(1 + event.stats.get("brief_collections", 0) for event in brief) <= 20_000
    assert sum(e.duration_ps / 1000 + e.stats.get("brief_ns", 0) for e in brief) < elapsed_ns


@pytest.mark.parametrize("version", SUPPORTED)
def test_the_jobs_own_callbacks_work_as_without_a_capture(rig, version):
    command = [interpreter(version), script(rig, OBSERVER)]
    plain = subprocess.run(command, capture_output=True, text=True, check=True)
    session = rig.record(*command)
    session.expect_complete()
    assert session.result.stdout.startswith(plain.stdout) and "stop 2" in plain.stdout
    assert any(event.stats["generation"] == 2 for event in collections_of(session))


@pytest.mark.parametrize("callbacks", [0, 1, 2])
def test_a_running_job_is_hooked_for_each_capture(daemon, callbacks):
    text = f"""
    calls = []
    gc.callbacks.extend([lambda phase, info: calls.append(phase)] * {callbacks})
    """
    job = python_job(daemon, interpreter("debian"), COLLECTIONS + text)
    for _ in range(2):
        with daemon.capture() as session:
            # Nothing waits for the hook, which goes in when the GIL next changes hands.
            job.do("[collect(2) for _ in range(10)] and None")
        session.expect_complete()
        assert 1 <= len(collections_of(session)) <= 10
        calls = job.do("calls.clear(), gc.collect(), gc.collect() and None, calls")
        phases = ["start"] * callbacks + ["stop"] * callbacks
        assert ast.literal_eval(calls.removeprefix("ok").strip())[-1] == phases * 2

    with daemon.capture("--no-steps") as session:
        job.do("collect(2)")
    assert collections_of(session) == []


def test_a_gil_that_is_held_for_good_holds_up_no_capture(daemon, tmp_path):
    flag = tmp_path / "holding"
    job = python_job(daemon, interpreter("debian"), "import ctypes")
    job.send(f"(libc := ctypes.PyDLL(None)).creat(b'{flag}', 0o600), libc.pause()")
    wait_for(flag.exists, "the job to take the GIL")
    for _ in range(2):
        with daemon.capture() as session:
            pass
        assert session.processes and "tracer" not in session.reasons + session.notes
