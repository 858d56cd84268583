"""Native frames in stack samples: of jobs with no Python, and spliced with Python's."""

import collections
import ctypes
import os
import platform
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import wait_for
from marks import slow
from pythons import (
    ANSWER_LINES,
    DEBIAN,
    SUPPORTED,
    build_library,
    interpreter,
    notes_of,
    python_job,
    script,
)
from rig import PLANETRACED, cpu_seconds
from samples import count, samples_of, share

# Root may sample in the kernel, and open deleted files. A job as a rule may not.
PLAIN = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
PATH_TO_LEAF = ["job::Begin", "job::Outer", "job::Stage::Inner"]
FLAGS = {"pointers": "-fno-omit-frame-pointer", "none": "-fomit-frame-pointer", "stripped": "-s"}


def kernel_allows_perf():
    number = {"x86_64": 298, "aarch64": 241}[platform.machine()]
    clock_in_user_mode = struct.pack("IIQ24xQ16x", 1, 64, 0, 0b1100001)
    fd = ctypes.CDLL(None).syscall(number, clock_in_user_mode, 0, -1, -1, 0)
    if fd >= 0:
        os.close(fd)
    return fd >= 0 and int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) <= 2


needs_perf = pytest.mark.skipif(not kernel_allows_perf(), reason="perf_event_open is refused here")


@pytest.fixture(scope="module")
def native_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")

    def build(kind="none"):
        program = folder / f"job-{kind}"
        if not program.exists():
            source = Path(__file__).with_name("native_job.cc")
            subprocess.run(["c++", "-O2", FLAGS[kind], source, "-o", program, "-ldl"], check=True)
        return program

    return build


def let_run(job, seconds):
    """Of its CPU time, so that a busy machine gives no fewer samples."""
    until = cpu_seconds(job.process.pid) + seconds
    wait_for(lambda: cpu_seconds(job.process.pid) > until, "the job to run")


def capture_of(daemon, job, *flags, seconds=0.4):
    with daemon.capture(*flags) as session:
        let_run(job, seconds)
    assert {process["status"] for process in session.processes} == {"complete"}
    return session


def names(sample):
    return [frame.function for frame in sample.frames]


def native_names(sample):
    return [frame.function for frame in sample.frames if frame.kind != "python"]


def paths(samples):
    """Of those that have frames: a thread that has yet to get a core has none."""
    found = collections.Counter()
    for sample in samples:
        found[tuple(names(sample))] += sample.count
    del found[()]
    return found


@needs_perf
@pytest.mark.parametrize("kind", ["pointers", "none"])
def test_a_job_without_python_has_whole_stacks_running_and_blocked(daemon, native_job, kind):
    job = daemon.job(*PLAIN, native_job(kind), first=["wait", "spin"])
    session = capture_of(daemon, job)
    assert set(paths(samples_of(session, thread="spin"))) == {(*PATH_TO_LEAF, "job::Spin")}
    waits = samples_of(session, thread="wait")
    assert names(waits[-1]) == [*PATH_TO_LEAF, "job::Wait", "read"]
    assert waits[-1].frames[0].file == str(native_job(kind))
    main = names(samples_of(session, thread=job.process.pid)[-1])
    assert (main[:2], main[-1]) == (["main", "fgets"], "read")


@needs_perf
def test_stacks_lead_out_of_the_vdso_the_kernel_and_generated_code(daemon, native_job):
    job = daemon.job(*PLAIN, native_job(), first=["time", "zeros"])
    with daemon.capture() as session:
        let_run(job, 0.3)
        job.do("generated")
        let_run(job, 0.6)
    leaves = {"time": "AskTheTime", "zeros": "ReadZeros", "generated": "RunGeneratedCode"}
    usual = {}
    for thread, leaf in leaves.items():
        usual[thread] = paths(samples_of(session, thread=thread)).most_common(1)[0][0]
        assert usual[thread][:4] == (*PATH_TO_LEAF, f"job::{leaf}")
    assert usual["generated"][4:] == ("(generated code)",)
    assert any(f.file == "[vdso]" for s in samples_of(session, thread="time") for f in s.frames)


def test_a_stripped_program_has_offsets_and_no_wrong_names(daemon, native_job):
    job = daemon.job(native_job("stripped"), first=["wait", "spin"])
    *own, last = names(samples_of(capture_of(daemon, job, seconds=0.1), thread="wait")[-1])
    # The same code, with its symbols.
    listing = subprocess.check_output(["nm", "-C", native_job("none")], text=True).splitlines()
    symbols = {int(line[:16], 16): line[19:] for line in listing if line[17] in "tTW"}
    found = [symbols[int(name.removeprefix("job-stripped+"), 16)] for name in own]
    assert last == "read"
    assert [name.partition("(")[0] for name in found[-4:]] == [
        *PATH_TO_LEAF[:2],
        "job::Stage<void ",
        "job::Wait",
    ]


def plugin(rig, name, file):
    source = f"""
        __attribute__((noinline)) void {name}(volatile _Bool* goes_on) {{ while (*goes_on); }}
        void run(volatile _Bool* goes_on) {{ {name}(goes_on); }}"""
    return build_library(rig, file, source.encode())


@needs_perf
def test_a_library_that_takes_the_place_of_another_has_its_own_names(daemon, native_job):
    libraries = {name: plugin(daemon.rig, name, f"lib{name}.so") for name in ("one", "two")}
    job = daemon.job(*PLAIN, native_job(), first=["nothing"])
    with daemon.capture() as session:
        for library in libraries.values():
            job.do(f"plugin {library}")
            let_run(job, 0.3)
            job.do("join")
    by_thread = collections.defaultdict(set)
    for sample in samples_of(session, thread="plugin"):
        if "run" in names(sample):
            by_thread[sample.thread_id].add((names(sample)[-1], Path(sample.frames[-1].file).name))
    assert list(by_thread.values()) == [{("one", "libone.so")}, {("two", "libtwo.so")}]


@needs_perf
def test_a_replaced_library_is_not_named_after_the_new_file(daemon, native_job):
    library = plugin(daemon.rig, "old", "libplugin.so")
    program = Path(shutil.copy(native_job(), daemon.rig.folder))
    job = daemon.job(*PLAIN, program, first=[f"plugin {library}"])
    wait_for(lambda: "libplugin" in Path(f"/proc/{job.process.pid}/maps").read_text(), "dlopen")
    plugin(daemon.rig, "new", "libnew.so").rename(library)
    program.unlink()
    found = paths(samples_of(capture_of(daemon, job), thread="plugin"))
    assert set(found) == {(*PATH_TO_LEAF, "job::RunPlugin", "libplugin.so")}


def test_without_perf_the_rest_still_works_and_the_capture_says_why(daemon, native_job):
    refuse = [native_job(), "refuse-perf"]
    native = daemon.job(*refuse, native_job(), first=["wait", "spin"])
    path = script(daemon.rig, "def spin():\n    while True: pass\n" + ANSWER_LINES)
    python = daemon.job(*refuse, DEBIAN, path, first=["None"])
    python.send("spin()")
    session = capture_of(daemon, python, seconds=0.2)
    assert names(samples_of(session, thread="wait")[-1]) == [*PATH_TO_LEAF, "job::Wait", "read"]
    assert not paths(samples_of(session, native.process.pid, "spin"))
    assert samples_of(session, python.process.pid)[-1].functions[-1] == "spin"
    assert notes_of(session).count("kernel.perf_event_paranoid") == 2


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_a_daemon_that_sees_no_file_of_the_job_names_its_frames_and_lets_go(rig, native_job):
    apart = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", native_job().parent, "--die-with-parent"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode != 0:
        pytest.skip("bubblewrap may not make a mount namespace here")
    daemon = rig.daemon(command=[*apart, PLANETRACED])
    job = daemon.job(native_job(), first=["wait", "spin"])
    session = capture_of(daemon, job, seconds=0.1)
    assert names(samples_of(session, thread="wait")[-1]) == [*PATH_TO_LEAF, "job::Wait", "read"]
    (pid,) = (
        Path(f"/proc/{daemon.process.pid}/task/{daemon.process.pid}/children").read_text().split()
    )
    held = [os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]
    assert not [path for path in held if "job-none" in path or "libc.so" in path]


@needs_perf
def test_many_busy_threads_fit_the_smallest_buffer(daemon, native_job):
    job = daemon.job("nice", *PLAIN, native_job(), first=["wait"] * 100 + ["spin"] * 24)
    session = capture_of(daemon, job, "--buffer-size", "256KiB", seconds=1)
    last = {sample.thread_id: sample for sample in samples_of(session)}
    leaves = collections.Counter(name for s in last.values() for name in names(s)[3:4])
    assert leaves["job::Wait"] == 100
    assert leaves["job::Spin"] > 0


LIBRARY_CALLS = """
    import os, time, zlib
    data = os.urandom(100_000)

    def count_up():
        total = 0
        for i in range(40_000):
            total += i * i

    def augment():
        while True:
            zlib.compress(data, 9)
            count_up()
            time.sleep(0.001)
"""


@needs_perf
@pytest.mark.parametrize("version", SUPPORTED)
@pytest.mark.parametrize("shares_core", [False, True])
def test_time_in_zlib_is_under_its_line_and_pure_python_is_pure(daemon, version, shares_core):
    path = script(daemon.rig, LIBRARY_CALLS)
    path.write_text(path.read_text() + ANSWER_LINES)
    # On one core, the thread never runs while the sampler does.
    pin = ["taskset", "-c", max(os.sched_getaffinity(0))] if shares_core else []
    job = daemon.job(*pin, *PLAIN, interpreter(version), path, first=["None"])
    job.send("augment()")
    samples = [
        s for s in samples_of(capture_of(daemon, job, seconds=3)) if "augment" in s.functions
    ]
    in_zlib = [sample for sample in samples if sample.python_frames[-1].line == 11]
    others = [sample for sample in samples if sample not in in_zlib]
    assert share(in_zlib, lambda sample: native_names(sample)[:1] == ["deflate"]) > 0.7
    assert count(others) > 10
    assert share(others, native_names) < 0.05
    assert all(names(sample)[:3] == ["<module>", "<module>", "augment"] for sample in samples)


@needs_perf
def test_time_in_blas_has_its_name(daemon):
    text = """
    import numpy
    a = numpy.ones((400, 400))

    def multiply():
        while True:
            a @ a
    """
    job = python_job(daemon, sys.executable, text, OPENBLAS_NUM_THREADS="1")
    job.send("multiply()")
    samples = [s for s in samples_of(capture_of(daemon, job)) if "multiply" in s.functions]
    assert share(samples, lambda sample: "gemm" in "".join(native_names(sample))) > 0.6


@needs_perf
@pytest.mark.parametrize("version", SUPPORTED)
def test_native_code_that_calls_python_is_between_its_frames(daemon, version):
    source = b"void call_back(void (*function)(void)) { function(); }"
    text = f"""
    import ctypes
    library = ctypes.CDLL("{build_library(daemon.rig, "libcaller.so", source)}")

    def inner():
        while True:
            sum([i for i in (1, 2, 3)])

    def outer():
        library.call_back(ctypes.CFUNCTYPE(None)(inner))
    """
    job = python_job(daemon, interpreter(version), text)
    job.send("outer()")
    samples = [s for s in samples_of(capture_of(daemon, job)) if "inner" in s.functions]
    assert share(samples, lambda s: names(s)[2:5] == ["outer", "call_back", "inner"]) > 0.7
    assert {name for sample in samples for name in native_names(sample)} == {"call_back"}


@needs_perf
@pytest.mark.parametrize("size", [slow(8), slow(256)])
def test_pytorch_shows_kernels_within_the_stored_size(daemon, frameworks_python, size):
    text = f"""
    import torch
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*[torch.nn.Linear({size}, {size}), torch.nn.GELU()] * 3)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def train():
        while True:
            model(torch.randn({size}, {size})).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    job = python_job(daemon, frameworks_python, text)
    job.send("train()")
    with daemon.capture("--no-steps", "--no-counters") as session:
        time.sleep(9)
    samples = samples_of(session, thread=job.process.pid)
    found = {name for sample in samples for name in native_names(sample)}
    assert any(name.startswith("at::native::") for name in found)
    assert not [name for name in found if name.startswith(("_Z", "Py", "_Py", "pybind11"))]
    stored = sum(file.stat().st_size for file in session.folder.iterdir() if file.suffix != ".json")
    assert stored / count(samples) <= 16
