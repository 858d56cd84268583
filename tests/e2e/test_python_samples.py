"""The Python stacks in a default capture's samples, on real interpreters. test_python_stacks.py
tries the reader harder, without the rest of the product."""

import sys
import time
from pathlib import Path

import pytest
from pythons import DEBIAN, interpreter, notes_of, python_job, script
from samples import WAITING_FOR_GIL, count, samples_of, share


def running_lines(sample, job_name="job.py"):
    """The source of the line that each of the job's own frames is at."""
    return tuple(
        Path(frame.file).read_text().splitlines()[frame.line - 1].strip()
        for frame in sample.python_frames
        if frame.file.endswith(job_name)
    )


THREADS = """
    import asyncio, ctypes, threading, time
    arrived, forever = threading.Semaphore(0), threading.Event()

    def stay():
        arrived.release(), forever.wait()

    def batches():
        yield 1
        yield stay()

    def größe():
        for _ in batches():
            pass

    async def handle():
        stay()

    async def serve():
        await asyncio.gather(asyncio.sleep(1000), request())

    async def request():
        await handle()

    def dive(depth):
        return dive(depth - 1) if depth else stay()

    def wants_gil():
        arrived.release()
        while True:
            time.sleep(0.001)

    def hogs_gil():
        ctypes.PyDLL(None).usleep(400_000)

    def start(name, target, *arguments):
        threading.Thread(target=target, name=name, args=arguments, daemon=True).start()
        arrived.acquire()

    start("chargeur-é", größe)
    start("server", asyncio.run, serve())
    start("deep", dive, 800)
    start("metrics-uploader", wants_gil)
"""


def test_each_thread_has_its_name_its_lines_and_the_gils_holder(daemon, python):
    job = python_job(daemon, python, THREADS)
    with daemon.capture() as session:
        job.do("time.sleep(0.1), hogs_gil()")
    last = {sample.thread: sample for sample in samples_of(session)}
    assert last.keys() == {"MainThread", "chargeur-é", "server", "deep", "metrics-uploader"}

    stay = "arrived.release(), forever.wait()"
    assert running_lines(last["chargeur-é"]) == ("for _ in batches():", "yield stay()", stay)
    assert "größe" in last["chargeur-é"].functions
    assert running_lines(last["server"]) == ("await handle()", "stay()", stay)
    assert last["deep"].functions.count("dive") == 801

    uploader = samples_of(session, thread="metrics-uploader")
    waits = [sample for sample in uploader if sample.state == WAITING_FOR_GIL]
    assert share(waits, lambda sample: sample.gil_holder == job.process.pid) > 0.8
    assert any(
        "hogs_gil" in sample.functions for sample in samples_of(session, thread="MainThread")
    )


def test_code_that_is_compiled_and_freed_keeps_its_own_name(rig, python):
    text = """
    import time
    for i in range(100, 140):
        names = {"sleep": time.sleep}
        exec(compile(f"def f{i}():{chr(10) * (i % 5)}\\n  sleep(0.015)", f"file{i}", "exec"), names)
        names.pop(f"f{i}")()
    """
    session = rig.record(python, script(rig, text))
    frames = {sample.python_frames[-1] for sample in samples_of(session) if sample.python_frames}
    made = {frame for frame in frames if frame.file[:4] == "file" and frame.function != "<module>"}
    assert len({frame.function for frame in made}) >= 5
    for frame in made:
        number = int(frame.file[4:])
        assert frame.function == f"f{number}" and frame.line in (1, 2 + number % 5)


def test_a_job_is_sampled_in_a_fork_and_while_it_shuts_down(rig, python):
    text = """
    import atexit, os, time

    class Loader:
        def __del__(self, sleep=time.sleep):
            sleep(0.3)

    def at_exit():
        time.sleep(0.3)

    def in_child():
        time.sleep(0.5)
        os._exit(0)

    if os.fork() == 0:
        in_child()
    atexit.register(at_exit)
    loader = Loader()
    """
    session = rig.record(python, script(rig, text))
    stacks = {tuple(sample.functions) for sample in samples_of(session)}
    assert stacks >= {("<module>", "in_child"), ("at_exit",), ("__del__",)}


def test_a_capture_that_begins_in_a_finalizer_shows_it(daemon, rig, python):
    text = """
    import os

    class Loader:
        def __del__(self, write=os.write, read=os.read):
            read(0, 5), write(1, b"ok\\n"), read(0, 1)

    loader = Loader()
    """
    daemon.job(python, script(rig, text), first=["None"])
    with daemon.capture() as session:
        time.sleep(0.05)
    assert samples_of(session)[-1].functions == ["__del__"]


def test_greenlets_have_stacks_of_their_own(rig):
    pytest.importorskip("greenlet", reason="install tests/requirements.txt again")
    text = """
    import time, greenlet

    def first():
        for _ in range(10):
            time.sleep(0.02), other.switch()

    def second():
        while True:
            time.sleep(0.02), one.switch()

    one, other = greenlet.greenlet(first), greenlet.greenlet(second)
    one.switch()
    """
    stacks = {
        tuple(one.functions) for one in samples_of(rig.record(sys.executable, script(rig, text)))
    }
    assert {stack for stack in stacks if {"first", "second"} & set(stack)} == {
        ("first",),
        ("second",),
    }


SHARES = """
    import time

    def tiny(): return 1
    def numbers():
        while True: yield tiny()
    def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

    def calls():
        for _ in range(300_000): tiny()
    def generator(source=numbers()):
        for _ in range(200_000): next(source)
    def recursion():
        fib(26)
    def loop(total=0):
        for i in range(600_000): total += i

    def work(seconds):
        spent = dict.fromkeys((calls, generator, recursion, loop), 0)
        while sum(spent.values()) < seconds:
            for function in spent:
                start = time.monotonic()
                function()
                spent[function] += time.monotonic() - start
        return {function.__name__: one / sum(spent.values()) for function, one in spent.items()}
"""


@pytest.mark.slow
def test_code_that_makes_calls_gets_its_true_share_beside_a_loop(daemon, python):
    job = python_job(daemon, python, SHARES)
    with daemon.capture() as session:
        true = eval(job.do("work(15)"))
    samples = [sample for sample in samples_of(session) if "work" in sample.functions]
    measured = {name: share(samples, lambda s, name=name: name in s.functions) for name in true}
    assert count(samples) > 500 and measured == pytest.approx(true, abs=0.02)


SLEEPS = """
    import threading, time

    def poll():
        while True: time.sleep(0.002)
    def first(): time.sleep(0.011)
    def second(): time.sleep(0.022)

    def work(rounds):
        for _ in range(rounds):
            sum(range(60_000))
            first()
            second()

    for _ in range(POLLERS): threading.Thread(target=poll, daemon=True).start()
"""


@pytest.mark.slow
@pytest.mark.parametrize("pollers", [3, 12])
def test_a_call_that_follows_a_sleep_gets_its_true_share_beside_pollers(daemon, pollers):
    job = python_job(daemon, DEBIAN, SLEEPS.replace("POLLERS", str(pollers)))
    with daemon.capture() as session:
        job.do("work(250)")
    asleep = [s for s in samples_of(session) if {"first", "second"} & set(s.functions)]
    assert share(asleep, lambda s: "second" in s.functions) == pytest.approx(2 / 3, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["3.9", "3.14t"])
def test_an_unsupported_interpreter_has_samples_and_a_note(rig, name):
    session = rig.record(interpreter(name), "-c", "import time; time.sleep(0.3)")
    samples = samples_of(session)
    assert samples and not any(sample.python_frames for sample in samples)
    assert "samples have no Python stacks, because Python 3." in notes_of(session)
