"""`--python`, on real interpreters."""

import collections
import json
import subprocess
import sys
import time

import pytest
from harness import wait_for
from pythons import (
    DEBIAN,
    SUPPORTED,
    build_library,
    call_paths,
    function_of,
    interpreter,
    lines_of,
    minor_version,
    notes_of,
    python_job,
    script,
    with_parents,
)


@pytest.fixture(params=SUPPORTED)
def python(request):
    return interpreter(request.param)


WORK = """
    def leaf():
        return len("x")

    def numbers():
        try:
            yield leaf()
            yield 2
        except KeyError:
            yield leaf()

    def fails():
        {}.pop("absent")

    class Thing:
        def __init__(self):
            [].append(1)

    def work():
        for _ in range(3):
            leaf()
        generator = numbers()
        for _ in generator:
            break
        generator.throw(KeyError)
        try:
            fails()
        except KeyError:
            Thing()
        for _ in generator:
            pass
"""
WORK_PATHS = {
    "work": 1,
    "work/leaf": 3,
    "work/leaf/<built-in> len": 3,
    "work/numbers": 2,
    "work/numbers/leaf": 1,
    "work/numbers/leaf/<built-in> len": 1,
    "work/<built-in> throw": 1,
    "work/<built-in> throw/numbers": 1,
    "work/<built-in> throw/numbers/leaf": 1,
    "work/<built-in> throw/numbers/leaf/<built-in> len": 1,
    "work/fails": 1,
    "work/fails/<built-in> pop": 1,
    "work/__init__": 1,
    "work/__init__/<built-in> append": 1,
}
# Whether each thread runs as if nothing traced it, read from the interpreter's own state.
IS_UNHOOKED = """
    import ctypes, sys

    def is_unhooked():
        if sys.version_info >= (3, 12):
            return not any(sys.monitoring.get_tool(i) for i in range(6))
        ctypes.pythonapi.PyThreadState_Get.restype = ctypes.c_void_p
        at = {10: 56, 11: 64}[sys.version_info[1]]
        return not ctypes.c_void_p.from_address(ctypes.pythonapi.PyThreadState_Get() + at).value
"""


def times(paths, count):
    return {path: count * each for path, each in paths.items()}


def test_every_call_on_old_and_new_threads_and_nothing_left_afterwards(daemon, python):
    threads = """
    import concurrent.futures, threading
    old = concurrent.futures.ThreadPoolExecutor(1, "old")
    old.submit(work).result()

    def on_new_thread():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """
    job = python_job(daemon, python, WORK + IS_UNHOOKED + threads)
    for _ in range(2):
        with daemon.capture("--python") as session:
            assert job.do("is_unhooked()") == "False"
            job.do("work()", "old.submit(work).result()", "on_new_thread()", "on_new_thread()")
        session.expect_complete()
        assert call_paths(session, "work") == times(WORK_PATHS, 4)
        lines = lines_of(session, "Python")
        assert len(lines) == 4
        assert sum(line.name == "old_0" for line in lines) == 1
        assert job.do("is_unhooked(), old.submit(is_unhooked).result()") == "(True, True)"
    job.finish()
    assert job.log.read_text() == ""


def test_record_has_a_short_script_from_its_first_line(rig, python):
    path = script(rig, WORK + "\n    work()", name="dönüş 日本 🙂.py")
    session = rig.record(python, path, flags=["--python"])
    session.expect_complete()
    assert call_paths(session, "work") == WORK_PATHS
    assert len(session.space.events(f"{path}:1 leaf")) == 5
    [module] = session.space.events(f"{path}:1 <module>")
    assert "cut" not in module.stats


def test_a_name_is_not_reused_with_its_code_objects_memory(rig, python):
    text = """
    for i in range(2000):
        exec(f"def f{i}(): pass\\nf{i}()", {})
    """
    session = rig.record(python, script(rig, text), flags=["--python"])
    names = [e.name for e in session.space.events() if e.name.startswith("<string>:1 f")]
    assert names == [f"<string>:1 f{i}" for i in range(2000)]


def stack_of(session, function):
    [stack] = [
        [*parents, event]
        for line in lines_of(session, "Python")
        for event, parents in with_parents(line)
        if function_of(event) == function
    ]
    return stack


def test_a_hung_thread_shows_where_it_hangs_and_goes_on_from_there(daemon, python):
    hang = """
    import _thread
    lock, hangs, done = (_thread.allocate_lock() for _ in range(3))
    lock.acquire(), hangs.acquire(), done.acquire()

    class Hangs:
        def __init__(self, stays):
            if stays:
                hangs.release()
                lock.acquire()

    def inner(stays):
        Hangs(stays)
        work()

    def outer():
        for i in range(100):
            inner(i == 99)
        done.release()

    _thread.start_new_thread(outer, ())
    hangs.acquire()
    """
    job = python_job(daemon, python, WORK + hang)
    with daemon.capture("--python") as hung:
        pass
    hung.expect_complete()
    stack = stack_of(hung, "__init__")
    assert [function_of(call) for call in stack] == ["outer", "inner", "__init__"]
    assert all("cut" in call.stats for call in stack)

    with daemon.capture("--python") as woken:
        job.do("lock.release(), done.acquire()")
    woken.expect_complete()
    assert [function_of(call) for call in stack_of(woken, "work")] == ["outer", "inner", "work"]
    assert call_paths(woken, "work") == WORK_PATHS


def test_a_hang_in_a_finalizer_shows_its_frame(daemon, rig, python):
    text = """
    import os

    class Loader:
        def __del__(self, write=os.write, read=os.read):
            read(0, 5)
            write(1, b"ok\\n")
            read(0, 1)

    loader = Loader()
    """
    daemon.job(python, script(rig, text), first=["None"])
    with daemon.capture("--python") as session:
        time.sleep(1)
    session.expect_complete()
    assert [function_of(call) for call in stack_of(session, "__del__")] == ["__del__"]
    assert "Python is shutting down" in notes_of(session)


GREENLETS = """
    import greenlet

    def leaf():
        pass

    def take_turns(is_first):
        for _ in range(3):
            if is_first:
                sorted([0], key=lambda _: other.switch(False))
            else:
                leaf()
                one.switch()

    def work():
        global one, other
        one, other = greenlet.greenlet(take_turns), greenlet.greenlet(take_turns)
        one.switch(True)
        leaf()
"""


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_greenlets_do_not_call_each_other(daemon, rig, is_imported_first):
    pytest.importorskip("greenlet", reason="install tests/requirements.txt again")
    if is_imported_first:
        job = python_job(daemon, sys.executable, GREENLETS)
        with daemon.capture("--python") as session:
            job.do("work()")
    else:
        session = rig.record(
            sys.executable, script(rig, GREENLETS + "\n    work()"), flags=["--python"]
        )
    session.expect_complete()
    assert set(call_paths(session, "work")) == {"work", "work/<built-in> switch", "work/leaf"}
    paths = call_paths(session, "take_turns")
    assert {path: n for path, n in paths.items() if "leaf" in path} == {"take_turns/leaf": 3}
    assert all(path.count("take_turns") == 1 for path in paths)


def test_asyncio_tasks_do_not_call_each_other(rig, python):
    text = """
    import asyncio

    async def first():
        for _ in range(3):
            await asyncio.sleep(0)

    async def second():
        await first()

    async def both():
        await asyncio.gather(first(), second())

    asyncio.run(both())
    """
    session = rig.record(python, script(rig, text), flags=["--python"])
    tasks = {"both", "first", "second"}
    paths = collections.Counter(
        "/".join(name for name in map(function_of, (*parents, event)) if name in tasks)
        for line in lines_of(session, "Python")
        for event, parents in with_parents(line)
        if function_of(event) in tasks
    )
    assert paths == {"both": 2, "first": 4, "second": 4, "second/first": 4}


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


def test_a_native_threads_calls_are_shown_or_their_absence_is_noted(daemon, rig, python):
    source = b"""
    #include <pthread.h>
    void on_thread(void* (*run)(void*)) {
      pthread_t thread;
      pthread_create(&thread, 0, run, 0);
      pthread_join(thread, 0);
    }"""
    text = f"""
    import ctypes, time
    library = ctypes.CDLL({str(build_library(rig, "libthread.so", source))!r})

    def on_native_thread(function):
        library.on_thread(ctypes.CFUNCTYPE(None)(function))

    def stays():
        time.sleep(1)
        work()
    """
    job = python_job(daemon, python, WORK + text)
    with daemon.capture("--python") as session:
        job.do("on_native_thread(stays)", "[on_native_thread(leaf) for _ in range(20)]")
    session.expect_complete()
    assert call_paths(session, "stays")["stays/work"] == 1
    if minor_version(python) >= 12:
        assert call_paths(session, "leaf")["leaf"] == 5 + 20
    else:
        assert "native threads entered Python too briefly" in notes_of(session)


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
