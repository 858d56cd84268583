"""The reader of CPython's stacks, on frames that change under it and layouts that it lacks."""

import pytest
from probed_stacks import from_both_places, probe
from pythons import interpreter

pytestmark = pytest.mark.unsanitized


def test_a_thread_that_stays_in_a_passing_state_is_not_taken_for_torn(rig, python):
    text = """
    import sys

    class Loader:
        def __del__(self):
            forever.acquire()

    def returns():
        loader = Loader()

    def frees():
        returns()

    def cleans_up():
        try:
            yield
        finally:
            forever.acquire()

    def delegates():
        yield from cleans_up()

    def throws():
        generator = delegates()
        next(generator)
        generator.throw(KeyError)

    def profiled():
        sys.setprofile(lambda frame, event, _: event == "return" and forever.acquire())
        (lambda: 0)()

    def from_native():
        ids.append(_thread.get_native_id())
        yield forever.acquire()

    def main(ready):
        global ids
        ids = [parked(work, work.__name__) for work in (frees, throws, profiled)]
        _thread.start_new_thread(next, (from_native(),))
        while len(ids) < 4:
            time.sleep(0.01)
        ready(*map(until_blocked, ids))
        forever.acquire()
    """
    seen = probe(rig, python, "outside", text)
    ends = {
        (path[0], path[-1])
        for thread in seen.counts["stack"].keys() - {seen.caller}
        for path in seen.paths(thread)
    }
    hook = 'sys.setprofile(lambda frame, event, _: event == "return" and forever.acquire())'
    assert seen.torn == 0 and ends == {
        ("returns()", "forever.acquire()"),
        ("generator.throw(KeyError)", "forever.acquire()"),
        ("(lambda: 0)()", hook),
        ("yield forever.acquire()", "yield forever.acquire()"),
    }


TINY_CALLS = """
    import os

    def x(): return 1
    def y(): return 2
    def a(): return x()
    def b(): return y()
    def xs():
        while True: yield x()
    def ys():
        while True: yield y()
    def next_x(g): return next(g)
    def next_y(g): return next(g)
    def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

    def calls():
        for _ in range(2000):
            a()
            b()

    def generators(p=xs(), q=ys()):
        for _ in range(1000):
            next_x(p)
            next_y(q)

    def recursion():
        fib(17)

    def main(ready):
        ready()
        # The reader then mostly has a core of its own, as it does on a large machine.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        while True:
            calls()
            generators()
            recursion()
"""

CALLEES = {
    "main": {"ready", "calls", "generators", "recursion"},
    "calls": {"a", "b"},
    "generators": {"next_x", "next_y"},
    "recursion": {"fib"},
    **{"a": {"x"}, "b": {"y"}, "next_x": {"xs"}, "next_y": {"ys"}, "xs": {"x"}, "ys": {"y"}},
    "fib": {"fib"},
}


@from_both_places
def test_calls_of_nanoseconds_give_few_torn_reads_and_hardly_a_false_stack(rig, python, place):
    ticks = 2000
    seen = probe(rig, python, place, TINY_CALLS, ticks=ticks, pause_us=20)
    false = 0
    for stack, count in seen.stacks().items():
        names = [frame.function for frame in stack]
        calls = zip(names[1:], names[2:], strict=False)
        is_real = names[:2] == ["<module>", "main"] and all(
            callee in CALLEES.get(caller, ()) for caller, callee in calls
        )
        false += 0 if is_real else count
    assert seen.torn <= ticks * 0.01 and false <= ticks * 0.01


def test_a_build_with_another_layout_gives_a_remark_and_no_stacks(rig, python):
    text = """
    import ctypes, sys

    def main(ready):
        runtime = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
        word_at, minor = ctypes.c_uint64.from_address, sys.version_info[1]
        if minor == 12:
            gil = word_at(word_at(runtime + 48).value + 384)
            moved_gil = ctypes.create_string_buffer(ctypes.string_at(gil.value, 256))
            gil.value = ctypes.addressof(moved_gil)
        else:
            # Nothing needs this word meanwhile: the main interpreter's address, or from 3.13 the
            # cookie of the published offsets.
            word_at(runtime + {10: 40, 11: 48}.get(minor, 0)).value += 8
        ready()
        forever.acquire()
    """
    seen = probe(rig, python, "outside", text)
    assert "no Python stacks" in seen.remarks and "build" in seen.remarks
    assert seen.stacks() == {(): 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "said"), [("3.9", "3.9 or older is not"), ("3.14t", "(free-threaded) is not")]
)
def test_an_unsupported_interpreter_gives_a_remark(rig, name, said):
    text = "def main(ready):\n ready()\n forever.acquire()\n"
    seen = probe(rig, interpreter(name), "outside", text)
    assert said in seen.remarks and seen.stacks() == {(): 3}


def test_a_process_that_scribbles_on_its_frames_cannot_hang_or_crash_the_reader(rig, python):
    text = """
    import ctypes, gc, random, sys

    def victim(depth=20):
        return next(victim(depth - 1) for _ in "x") if depth else forever.acquire()

    def main(ready):
        gc.disable()
        thread_id = parked(victim, "victim")
        [thread] = [one for one in threading.enumerate() if one.name == "victim"]
        frame, starts = sys._current_frames()[thread.ident], [id(thread) - 32]
        while frame:
            own_frame = ctypes.c_void_p.from_address(id(frame) + 24).value
            starts += [id(frame) if sys.version_info < (3, 11) else own_frame] * 3
            frame = frame.f_back
        starts += [id(victim.__code__), id(victim.__code__) + 80] * 10
        words = [ctypes.c_uint64.from_address(at + 8 * i) for at in starts for i in range(9)]
        values = [0, 1, 2**31, 2**63, 2**64 - 1, *starts, *(word.value for word in words)]
        choices = random.Random(1)
        ready(thread_id)
        while True:
            word = choices.choice(words)
            before, word.value = word.value, choices.choice(values)
            time.sleep(0.0001)
            word.value = before
    """
    seen = probe(rig, python, "outside", text, ticks=1000, pause_us=20)
    [victim] = seen.counts["stack"].keys() - {seen.caller}
    stacks = seen.stacks(victim)
    assert seen.torn > 0 and max(stacks, key=stacks.get)[-1].function == "victim"
