"""The reader of CPython's stacks, on real interpreters, from inside and outside the process."""

import collections
import ctypes
import dataclasses
import random
import subprocess
import textwrap

import pytest
from pythons import SUPPORTED, interpreter, minor_version, script
from rig import BUILD, ROOT

pytestmark = pytest.mark.unsanitized
PROBE = BUILD / "tests/libstack_probe.so"


@pytest.fixture(params=SUPPORTED)
def python(request):
    return interpreter(request.param)


@pytest.fixture(params=["inside", "outside"])
def place(request):
    return request.param


@dataclasses.dataclass(frozen=True)
class Frame:
    file: str
    function: str
    line: int
    is_entry: bool

    @staticmethod
    def parse(text):
        file, name, line, is_entry = text.rsplit(":", 3)
        return Frame(file, name.rpartition(".")[2], int(line), is_entry == "1")


class Seen:
    """What tests/support/stack_probe.py printed."""

    def __init__(self, job, output):
        self.job = job
        self.lines = job.read_text().splitlines()
        self.counts = collections.defaultdict(lambda: collections.defaultdict(collections.Counter))
        for row in output.splitlines():
            count, kind, thread, text = row.split("\t")
            self.counts[kind][int(thread)][text] = int(count)
        [self.caller] = self.counts["caller"]
        self.remarks = " ".join(self.counts["remark"][0])
        self.torn = sum(counts.total() for counts in self.counts["torn"].values())

    def stacks(self, thread=None):
        counts = self.counts["stack"][thread or self.caller]
        return {tuple(map(Frame.parse, text.split(";")[:-1])): n for text, n in counts.items()}

    def source(self, frame):
        return self.lines[frame.line - 1].strip()

    def paths(self, thread=None):
        """How often each stack was seen, as the running lines of the job's own frames."""
        paths = collections.Counter()
        for stack, count in self.stacks(thread).items():
            own = [frame for frame in stack if frame.file == str(self.job)]
            paths[tuple(map(self.source, own))] += count
        return paths

    def thread_named(self, name):
        [thread] = [thread for thread, names in self.counts["name"].items() if name in names]
        return thread


def probe(rig, python, place, text, ticks=3, pause_us=1000, name="job.py"):
    job = script(rig, textwrap.dedent(text) + HELPERS, name)
    driver = ROOT / "tests/support/stack_probe.py"
    command = [python, driver, PROBE, place, str(ticks), str(pause_us), job]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return Seen(job, result.stdout)


HELPERS = """
import _thread, threading, time
forever = _thread.allocate_lock()
forever.acquire()

def until_blocked(thread_id):
    # The reads that follow let go of the GIL, so a thread that only waits for that gets on.
    switches = []
    while len(switches) < 3 or len(set(switches[-3:])) > 1:
        time.sleep(0.01)
        with open(f"/proc/self/task/{thread_id}/status") as status:
            text = status.read()
        switches.append(text.rpartition("Mems")[2] if "(sleeping)" in text else len(switches))
    return thread_id

def parked(target, name=None):
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return until_blocked(thread.native_id)
"""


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


COMPARE_LINES = """
import argparse, ast, asyncio.base_events, ctypes, sys, types

def codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)

sources = [open(module.__file__).read() for module in (argparse, ast, asyncio.base_events)]
far = "\\n" * 5000
sources.append(f"def f(a):\\n for _ in a:{far}  g(a,{far}a){far} return [{'a + 1,' * 400}]")
probe_lines, compared = ctypes.CDLL(sys.argv[1]).probe_lines, 0
for code in (code for source in sources for code in codes(compile(source, "", "exec"))):
    lines, table = (ctypes.c_int * (len(code.co_code) // 2))(), code.co_linetable
    size = ctypes.c_size_t(len(table))
    probe_lines(sys.version_info[1], code.co_firstlineno, table, size, lines, len(lines))
    shown = code.co_firstlineno
    for start, end, line in code.co_lines():
        shown = line or shown  # An instruction with no line is shown on the one before.
        assert set(lines[start // 2 : end // 2]) <= {shown}, (code, start, line)
        compared += 1
print(compared)
"""


def test_line_tables_are_decoded_as_the_interpreter_decodes_them(python):
    assert int(subprocess.check_output([python, "-c", COMPARE_LINES, PROBE])) > 3000


@pytest.mark.parametrize("minor", [10, 11])
def test_a_line_table_that_is_cut_short_gives_the_same_lines_or_none(minor):
    def lines_of(table):
        lines = (ctypes.c_int * 400)()
        size = ctypes.c_size_t(len(table))
        ctypes.CDLL(PROBE).probe_lines(minor, 7, table, size, lines, len(lines))
        return [line for line in lines if line != 0]

    choices = random.Random(1)
    for _ in range(300):
        table = choices.randbytes(choices.randrange(60))
        whole, cut = lines_of(table), lines_of(table[: choices.randrange(60)])
        # The last entry, of up to 8 instructions, may have lost a part of its line's change.
        sure = max(0, len(cut) - 8)
        assert all(line > 0 for line in whole) and cut[:sure] == whole[:sure]
