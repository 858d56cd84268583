"""The `planetrace` package, with and without an agent."""

import itertools
import os
import subprocess
import sys

import pytest
from pythons import DEBIAN, SUPPORTED, interpreter, python_job, script, with_parents
from rig import ROOT

PACKAGE_PATH = str(ROOT / "tracer/python/package")
JOB = """
    import asyncio, inspect
    import planetrace

    @planetrace.scope
    def bare(x: int) -> int:
        "Doubles."
        return 2 * x

    class Model:
        @planetrace.scope(level=planetrace.COARSE)
        @staticmethod
        def fails():
            raise KeyError

    @planetrace.scope("batches")
    def batches():
        assert (yield 1) == "sent"
        return "returned"

    @planetrace.scope("stream")
    async def stream(log):
        try:
            log.append((yield 1))
            yield 2
        except KeyError:
            yield "caught"
        finally:
            log.append("closed")

    @planetrace.scope("request")
    async def request(mine, other):
        with planetrace.scope("wait"):
            mine.set()
            await other.wait()
        return "served"

    async def main():
        first, second = asyncio.Event(), asyncio.Event()
        answers = await asyncio.gather(request(first, second), request(second, first))
        assert answers == ["served", "served"]
        log = []
        items = stream(log)
        assert [await anext(items), await items.asend("sent")] == [1, 2]
        assert await items.athrow(KeyError()) == "caught"
        await items.aclose()
        assert log == ["sent", "closed"]

    assert (bare.__name__, bare.__doc__) == ("bare", "Doubles.")
    assert inspect.iscoroutinefunction(request) and inspect.isgeneratorfunction(batches)
    assert inspect.isasyncgenfunction(stream)

    generator = batches()
    for number in (7, 8):
        with planetrace.step(number):
            with planetrace.scope("forward", n=-3, big=2**63, huge=2**64, lr=0.5, text="ü\\udcff"):
                assert bare(2) == 4
            with planetrace.scope("detail", level=planetrace.DETAIL):
                planetrace.counter("loss", number / 2)
            try:
                assert generator.send(None if number == 7 else "sent") == 1
            except StopIteration as stop:
                assert stop.value == "returned"
    try:
        Model().fails()
    except KeyError:
        planetrace.instant("failed", why="key")
    asyncio.run(main())
    print(planetrace.enabled(), planetrace.enabled(planetrace.DETAIL))
"""


def run_plainly(*arguments):
    environment = {**os.environ, "PYTHONPATH": PACKAGE_PATH}
    return subprocess.run([DEBIAN, *arguments], env=environment, capture_output=True, text=True)


def test_scopes_steps_and_counters_reach_the_capture(rig):
    session = rig.record(DEBIAN, script(rig, JOB), PYTHONPATH=PACKAGE_PATH)
    assert session.result.stdout.startswith("True False\n"), session.result.stderr
    session.expect_complete()
    events = session.space.events
    assert [step.stats["step_num"] for step in events("step")] == [7, 8]
    assert [point.stats["value"] for point in events("loss")] == [3.5, 4.0]
    expected = {"n": -3, "big": 2**63, "huge": str(2**64), "lr": 0.5, "text": "ü\\udcff"}
    assert expected.items() <= events("forward")[0].stats.items()
    assert events("failed")[0].stats["why"] == "key"
    assert not events("detail")
    assert not any("cut" in event.stats for event in events())

    lines = session.space.plane("/host:CPU").lines
    parents = {e.name: [p.name for p in outer] for line in lines for e, outer in with_parents(line)}
    assert parents["bare"] == ["step", "forward"] and parents["Model.fails"] == []

    # What is suspended overlaps its neighbours, which scopes could not.
    first, second = events("step")
    [batches] = events("batches")
    assert first.start_ps < batches.start_ps < first.end_ps
    assert second.start_ps < batches.end_ps < second.end_ps
    early, late = sorted(events("wait"), key=lambda event: event.start_ps)
    assert late.start_ps < early.end_ps
    assert len(events("request")) == 2 and len(events("stream")) == 1


def test_with_no_agent_it_only_runs_the_job(rig):
    loads_nothing = "\n    assert 'libplanetrace' not in open('/proc/self/maps').read()"
    result = run_plainly(script(rig, JOB + loads_nothing))
    assert (result.stdout, result.stderr) == ("False False\n", "")


def test_mistakes_show_without_a_capture():
    for call, error in [
        ("scope('a', level=0)", "ValueError: level is 0"),
        ("counter('a', 1, level=-1)", "ValueError: level is -1"),
        ("scope(5)", "TypeError: a scope's name must be a str, not int"),
        ("step(1.5)", "TypeError: 'float' object cannot be interpreted as an integer"),
    ]:
        assert error in run_plainly("-c", f"import planetrace; planetrace.{call}").stderr


def test_a_decorated_function_keeps_its_type(rig):
    text = """
    import planetrace

    @planetrace.scope
    def bare(x: int) -> str: return ""

    @planetrace.scope("named", size=3)
    async def named(x: int) -> str: return ""

    reveal_type(bare)
    reveal_type(named)
    """
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        script(rig, text).rename(rig.folder / "j.py"),
    ]
    environment = {**os.environ, "PYTHONPATH": PACKAGE_PATH}
    result = subprocess.run(
        command, env=environment, cwd=rig.folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert result.stdout.replace("builtins.", "").count('"def (x: int) -> ') == 2


def test_values_that_cannot_be_converted_raise_nothing(rig):
    text = """
    import planetrace

    class Shy:
        def __str__(self):
            raise KeyError

    with planetrace.scope("work", value=Shy()):
        planetrace.counter("loss", None)
    """
    session = rig.record(DEBIAN, script(rig, text), PYTHONPATH=PACKAGE_PATH)
    session.expect_complete()
    assert session.space.events("work")[0].stats["value"] == "(unreadable Shy: KeyError)"
    assert "NoneType" in session.space.events("loss")[0].stats["not_a_number"]


def spans(rig, text, python=DEBIAN):
    """Each scope's start and end among the job's instants, which it names 0, 1, 2 and so on."""
    session = rig.record(python, script(rig, text), PYTHONPATH=PACKAGE_PATH)
    session.expect_complete()
    events = session.space.events(None, "/host:CPU")
    marks = [event.start_ps for event in events if event.name.isdigit()]
    assert not any("cut" in event.stats for event in events)
    return sorted(
        (e.name, sum(m < e.start_ps for m in marks), sum(m < e.end_ps for m in marks))
        for e in events
        if e.name.isalpha()
    )


def test_scopes_that_end_in_any_order_keep_their_lengths(rig):
    text = """
    import itertools, planetrace
    for order in itertools.permutations(range(3)):
        scopes = [planetrace.scope(name) for name in "abc"]
        for scope in scopes:
            scope.__enter__()
        for index in order:
            with planetrace.scope("between"):
                planetrace.instant("0")
            scopes[index].__exit__(None, None, None)
    """
    expected = [("between", mark, mark + 1) for mark in range(18)]
    for turn, order in enumerate(itertools.permutations("abc")):
        expected += [(name, 3 * turn, 3 * turn + place) for place, name in enumerate(order, 1)]
    assert spans(rig, text) == sorted(expected)


def test_threads_can_share_one_scope_object(rig):
    text = """
    import threading, planetrace
    shared, entered, leave = planetrace.scope("shared"), threading.Event(), threading.Event()

    def second():
        with shared:
            entered.set()
            leave.wait()

    with shared:
        planetrace.instant("0")
        threading.Thread(target=second).start()
        entered.wait()
        planetrace.instant("1")
    planetrace.instant("2")
    leave.set()
    """
    assert spans(rig, text) == [("shared", 0, 2), ("shared", 1, 3)]


@pytest.mark.parametrize("version", SUPPORTED)
def test_tasks_can_share_one_scope_object_through_exit_stacks(rig, version):
    text = """
    import asyncio, contextlib, planetrace
    shared = planetrace.scope("shared")

    async def request(turns):
        with contextlib.ExitStack() as stack:
            stack.enter_context(shared)
            for _ in range(turns):
                planetrace.instant("0")
                await asyncio.sleep(0)

    async def main():
        await asyncio.gather(request(1), request(3))

    asyncio.run(main())
    """
    assert spans(rig, text, interpreter(version)) == [("shared", 0, 2), ("shared", 1, 4)]


@pytest.mark.parametrize("version", SUPPORTED)
def test_a_block_entered_before_the_capture_ends_no_other_threads_scope(daemon, version):
    text = """
    import threading, planetrace
    shared = planetrace.scope("shared")

    def enter():
        entered, leave = threading.Event(), threading.Event()
        def block():
            with shared:
                entered.set()
                leave.wait()
        thread = threading.Thread(target=block)
        thread.start()
        entered.wait()
        leavers.append(lambda: (leave.set(), thread.join()))

    leavers = []
    enter()
    """
    job = python_job(daemon, interpreter(version), text, PYTHONPATH=PACKAGE_PATH)
    with daemon.capture() as session:
        job.do("enter()", "leavers[0]()", "planetrace.instant('mark')", "leavers[1]()")
    session.expect_complete()
    [scope], [mark] = session.space.events("shared"), session.space.events("mark")
    assert scope.end_ps > mark.start_ps


@pytest.mark.parametrize("version", SUPPORTED)
def test_a_signal_handler_may_open_a_scope_at_any_moment(rig, version):
    text = """
    import signal, planetrace
    handled = 0

    @planetrace.scope("handler")
    def handle(*arguments):
        global handled
        handled += 1
        signal.setitimer(signal.ITIMER_REAL, 0.0002 if handled < 2000 else 0)

    signal.signal(signal.SIGALRM, handle)
    handle()
    while handled < 2000:
        with planetrace.scope("loop"):
            pass
    """
    session = rig.record(interpreter(version), script(rig, text), PYTHONPATH=PACKAGE_PATH)
    session.expect_complete()
    assert len(session.space.events("handler")) == 2000


def test_a_thread_that_has_ended_keeps_its_python_name(rig):
    text = """
    import threading, planetrace
    threading.Thread(target=planetrace.instant, args=("mark",), name="prefetcher").start()
    """
    session = rig.record(DEBIAN, script(rig, text), PYTHONPATH=PACKAGE_PATH)
    lines = session.space.plane("/host:CPU").lines
    [line] = [line for line in lines if any(event.name == "mark" for event in line.events)]
    assert "prefetcher" in line.display_name
