"""What `--python` records, on real interpreters."""

import collections
import sys
import time

import pytest
from pythons import (
    build_library,
    call_paths,
    function_of,
    lines_of,
    minor_version,
    notes_of,
    python_job,
    script,
    with_parents,
)
from traced_calls import IS_UNHOOKED, WORK, WORK_PATHS, stack_of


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
