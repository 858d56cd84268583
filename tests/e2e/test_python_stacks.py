"""The reader of CPython's stacks, on real interpreters, from inside and outside the process."""

import pytest
from probed_stacks import from_both_places, probe
from pythons import interpreter, minor_version

pytestmark = pytest.mark.unsanitized


@from_both_places
def test_every_kind_of_call_shows_its_running_line(rig, python, place):
    text = """
    import asyncio

    class Thing:
        def __init__(self, stays):
            if stays:
                list(numbers())

    def numbers():
        yield 1
        yield from inner_numbers()

    def inner_numbers():
        yield sorted([1], key=größe)

    def größe(_):
        asyncio.run(serve())

    async def serve():
        await asyncio.gather(asyncio.sleep(1000), handle())

    async def handle():
        await 等待()

    async def 等待():
        forever.acquire()

    def work():
        for i in range(100):
            Thing(i == 99)

    def main(ready):
        ready(parked(work, "métriques-🐍"))
        forever.acquire()
    """
    seen = probe(rig, python, place, text, name="jöb-🐍.py")
    thread = seen.thread_named("métriques-🐍")
    path = (
        *("Thing(i == 99)", "list(numbers())", "yield from inner_numbers()"),
        *("yield sorted([1], key=größe)", "asyncio.run(serve())", "await 等待()"),
        "forever.acquire()",
    )
    assert seen.paths(thread) == {path: 3}
    [stack] = seen.stacks(thread)
    assert [frame.function for frame in stack[:4]] == "_bootstrap _bootstrap_inner run work".split()
    entries = {frame.function: frame.is_entry for frame in stack}
    assert entries["_bootstrap"] and entries["numbers"] and entries["größe"] and "等待" in entries
    assert entries["_bootstrap_inner"] == (minor_version(python) == 10)
    assert seen.thread_named("MainThread") == seen.caller


@from_both_places
def test_a_deep_stack_is_whole_or_says_that_it_is_not(rig, python, place):
    text = """
    import sys

    def dive(depth):
        return dive(depth - 1) if depth else forever.acquire()

    def main(ready):
        sys.setrecursionlimit(10_000)
        ready(parked(lambda: dive(1500), "deep"), parked(lambda: dive(3000), "deeper"))
        forever.acquire()
    """
    seen = probe(rig, python, place, text)
    [deep] = seen.stacks(seen.thread_named("deep"))
    assert [frame.function for frame in deep[3:]] == ["<lambda>"] + ["dive"] * 1501
    [deeper] = seen.stacks(seen.thread_named("deeper"))
    assert [frame.function for frame in deeper] == ["(more)"] + ["dive"] * 2048


@from_both_places
def test_the_gils_holder_is_known(rig, python, place):
    text = """
    import ctypes

    def main(ready):
        ready(parked(forever.acquire, "waiter"))
        while True:
            ctypes.PyDLL(None).usleep(20_000)
    """
    seen = probe(rig, python, place, text, ticks=200)
    assert seen.counts["gil"].keys() - {0} == {seen.caller}


@from_both_places
def test_threads_that_come_go_and_are_renamed_keep_their_own_names(rig, python, place):
    text = """
    def rename():
        while True:
            threading.current_thread().name = f"uploader-{int(time.time() * 20) % 2}"
            vars(threading.current_thread())  # It makes the object keep its attributes in a dict.
            time.sleep(0.01)

    def brief():
        threading.current_thread().name = f"id-{threading.get_native_id()}"
        time.sleep(0.002)

    def main(ready):
        renamed = threading.Thread(target=rename)
        renamed.start()
        ready(renamed.native_id, *(parked(forever.acquire, f"idle-{i}") for i in range(3)))
        while True:
            threads = [threading.Thread(target=brief, name="new") for _ in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    """
    seen = probe(rig, python, place, text, ticks=500, pause_us=200)
    assert seen.thread_named("uploader-0") == seen.thread_named("uploader-1")
    for i in range(3):
        [(stack, count)] = seen.stacks(seen.thread_named(f"idle-{i}")).items()
        assert (stack[-1].function, count) == ("run", 500)
    brief = [
        (t, name) for t, names in seen.counts["name"].items() for name in names if "id-" in name
    ]
    assert brief and all(name == f"id-{thread}" for thread, name in brief)


@from_both_places
def test_a_name_is_not_reused_with_its_code_objects_memory(rig, python, place):
    text = """
    def main(ready):
        ready()
        for i in range(10**9):
            n = 100 + i % 900
            names = {"sleep": time.sleep}
            body = "\\n" * (n % 7) + "  sleep(0.0002)"
            exec(compile(f"def f{n}():\\n{body}", f"file{n}", "exec"), names)
            # No other code object has the same place in the stack, or is made in between.
            CALLERS[n % 3](names.pop(f"f{n}"))

    def caller0(f): f()
    def caller1(f): f()
    def caller2(f): f()
    CALLERS = caller0, caller1, caller2
    """
    seen = probe(rig, python, place, text, ticks=1000, pause_us=100)
    numbers, wrong = set(), 0
    for (*_, caller, top), count in ((s, n) for s, n in seen.stacks().items() if len(s) > 1):
        if top.file.startswith("file") and top.function != "<module>":
            n = int(top.file[4:])
            numbers.add(n)
            assert top.function == f"f{n}" and top.line in (1, 2 + n % 7)
            wrong += count * (caller.function != f"caller{n % 3}")
    # The reader itself may be put aside between reading a frame and reading its code.
    assert len(numbers) > 10 and wrong <= 3


def test_a_fork_by_another_thread_has_that_threads_stack(rig, python):
    text = """
    import os

    def main(ready):
        def in_child():
            ready()
            forever.acquire()

        def fork():
            if (child := os.fork()) == 0:
                in_child()
            os._exit(os.waitpid(child, 0)[1])

        import warnings
        warnings.simplefilter("ignore")
        threading.Thread(target=fork).start()
        forever.acquire()
    """
    seen = probe(rig, python, "inside", text)
    assert {path[0] for path in seen.paths()} == {"in_child()"}


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.14", "3.15"])
def test_a_subinterpreters_frames_go_on_from_its_callers(rig, version):
    text = """
    from concurrent import interpreters

    def enters():
        interpreters.create().exec("import time\\ndef inside(): time.sleep(1000)\\ninside()")

    def main(ready):
        ready(parked(enters, "guest"))
        forever.acquire()
    """
    seen = probe(rig, interpreter(version), "outside", text)
    [stack] = seen.stacks(seen.thread_named("guest"))
    assert [frame.function for frame in stack[-4:]] == ["enters", "exec", "<module>", "inside"]
