"""The sampler against jobs and kernels that are in its way: it never harms them, and says what
samples then lack."""

import errno
import os
import struct
import subprocess
import textwrap
import time

import pytest
from harness import wait_for
from pythons import ANSWER_LINES, DEBIAN, build_library, python_job, script
from restrictions import CALLS, KILL, RESTRICTIONS, TRAP, refusal
from samples import BLOCKED, count, samples_of, seconds
from scripted_daemon import FREE_CHUNKS, SAMPLE_TICK, SAMPLER_START, THREAD_SAMPLE, ScriptedDaemon

RESTLESS_JOB = """
    import asyncio, ctypes, errno, hashlib, os, sys, threading, time

    libc = ctypes.CDLL(None, use_errno=True)
    errors = []

    def check(result):
        if result < 0:
            errors.append(errno.errorcode[ctypes.get_errno()])

    # Python's own calls would hide an EINTR by trying again.
    def naps(ms):
        check(libc.nanosleep((ctypes.c_long * 2)(0, ms * 1_000_000), None))

    def polls(ms):
        poller = libc.epoll_create1(0)
        check(libc.epoll_wait(poller, ctypes.create_string_buffer(64), 1, ms))
        os.close(poller)

    def squares(count):
        yield from (number * number for number in range(count))

    async def task(number):
        await asyncio.sleep(0.001)
        return sum(squares(1000 * number))

    async def tasks():
        return await asyncio.gather(*map(task, range(20)))

    def forks(number):
        if (child := os.fork()) == 0:
            naps(60)
            os._exit(100 if errors else number % 100)
        return os.waitpid(child, 0)[1]

    def waits(wait):
        while not is_done:
            wait(300)

    is_done = False
    waiters = [threading.Thread(target=waits, args=[wait]) for wait in [naps, polls] * 50]
    for thread in waiters:
        thread.start()
    digest = hashlib.sha256()
    for number in range(int(sys.argv[1])):
        threads = [threading.Thread(target=wait, args=[30]) for wait in (naps, polls)]
        for thread in threads:
            thread.start()
        results = asyncio.run(tasks()), forks(number)
        for thread in threads:
            thread.join()
        digest.update(repr(results).encode())
    is_done = True
    for thread in waiters:
        thread.join()
    print(digest.hexdigest(), errors, sorted(os.listdir("/proc/self/fd")))
"""


def test_ten_thousand_samples_change_no_output_and_interrupt_no_call(rig):
    command = [DEBIAN, script(rig, RESTLESS_JOB), "20"]
    alone, log = rig.start("alone", command)
    samples = []
    while count(samples) < 10_000:
        session = rig.record(*command)
        assert alone.wait() == 0 and " [] " in log.read_text()
        assert session.result.stdout.startswith(log.read_text()), session.result.stderr
        session.expect_complete()
        assert int(session.processes[0]["samples"]) > 1000
        samples += samples_of(session)
    assert {"naps", "polls"} <= {name for sample in samples for name in sample.functions}
    assert len({sample.pid for sample in samples}) > 10, "the forked children are sampled too"


REFUSE = refusal(errno.EPERM)
NEW_CALLS = [CALLS[name] for name in ("process_vm_readv", "perf_event_open", "sched_setattr")]


def has_naps(session):
    return any("naps" in sample.functions for sample in samples_of(session))


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("action", "calls"),
    [
        (KILL, NEW_CALLS),
        (TRAP, NEW_CALLS),
        (REFUSE, NEW_CALLS),
        (KILL, [*NEW_CALLS, CALLS["wait4"]]),
    ],
    ids=["kill", "trap", "refuse", "kill-for-wait"],
)
def test_a_filter_against_the_samplers_calls_costs_not_even_the_python_stacks(
    daemon, action, calls
):
    job = python_job(daemon, DEBIAN, RESTRICTIONS)
    job.do(f"os.chdir({str(daemon.rig.folder)!r})")
    assert job.do(f"forbid({action}, *{calls})") == "0"
    with daemon.capture() as session:
        job.do("naps()")
    assert job.do("signals") == "[]" and has_naps(session)
    assert not list(daemon.rig.folder.glob("core*"))
    job.finish()


@pytest.mark.unsanitized
@pytest.mark.parametrize("has_a_filter_already", [False, True])
def test_a_filter_that_comes_in_mid_capture_does_not_kill(rig, has_a_filter_already):
    """The sampler looks for a new one as each tick begins, so this one comes between two."""
    daemon = ScriptedDaemon(rig)
    job = daemon.job(DEBIAN, script(rig, textwrap.dedent(RESTRICTIONS) + ANSWER_LINES))
    if has_a_filter_already:
        job.do(f"forbid({REFUSE}, 9999)")
    daemon.record(1, sample_hz=1)
    assert job.do(f"forbid({KILL}, *{NEW_CALLS})") == "0"
    daemon.drain()
    job.do("naps()")
    daemon.stop(1)
    assert any(b"<module>" in record.args.get("body", b"") for record in daemon.drain())
    job.finish()


@pytest.mark.unsanitized
def test_a_job_that_is_not_dumpable_has_stacks_and_every_capture_hears_what_it_lacks(daemon):
    job = python_job(daemon, DEBIAN, RESTRICTIONS)
    job.do("os.setuid(65534)" if os.getuid() == 0 else "libc.prctl(4, 0)")
    with daemon.capture() as first:
        job.do("naps()")
        with daemon.capture() as newcomer:
            job.do("naps()")
    for session in (first, newcomer):
        napping = [sample for sample in samples_of(session) if "naps" in sample.functions]
        longest = max(napping, key=lambda sample: sample.count)
        assert (longest.state, longest.system_call) == (BLOCKED, "")
        assert "what a blocked thread waits for" in session.notes
    assert "what a blocked thread waits for" in daemon.client("doctor").stdout


@pytest.mark.unsanitized
def test_a_job_with_no_proc_has_its_main_thread_sampled(daemon):
    hide_proc = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    if subprocess.run([*hide_proc, "true"]).returncode != 0:
        pytest.skip("this kernel allows no user namespaces")
    path = script(daemon.rig, RESTRICTIONS + "\n    while input(): print('ok', naps(), flush=True)")
    job = daemon.job(*hide_proc, DEBIAN, path, first=["go"])
    with daemon.capture() as session:
        job.do("go")
    assert has_naps(session) and "cannot read /proc" in session.notes


@pytest.mark.unsanitized
def test_thread_ids_are_the_jobs_own_in_a_pid_namespace_with_the_hosts_proc(rig):
    if subprocess.run(["unshare", "-rpf", "true"]).returncode != 0:
        pytest.skip("this kernel allows no user namespaces")
    session = rig.record("unshare", "-rpf", DEBIAN, script(rig, RESTRICTIONS + "\n    naps()"))
    assert {s.thread_id for s in samples_of(session) if "naps" in s.functions} == {1}


def test_many_threads_are_sampled_within_a_small_limit_on_descriptors(daemon):
    text = """
    import resource, threading, time
    def naps():
        while True:
            time.sleep(0.1)
    for _ in range(40):
        threading.Thread(target=naps, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
    """
    job = python_job(daemon, DEBIAN, text)
    with daemon.capture() as session:
        job.do("time.sleep(0.3)")
        assert len(os.listdir(f"/proc/{job.process.pid}/fd")) == 3
    napping = [s for s in samples_of(session) if "naps" in s.functions and s.system_call]
    assert len({sample.thread_id for sample in napping}) == 40


def test_samples_go_on_across_exec_and_into_a_finalizer(rig):
    library = build_library(
        rig,
        "libslow.so",
        b"int usleep(unsigned); __attribute__((destructor)) void last(void) { usleep(300000); }",
    )
    second = (
        f"import ctypes, time\ndef second(): time.sleep(0.1)\nsecond()\nctypes.CDLL('{library}')"
    )
    text = f"""
    import os, sys, time
    def first(): time.sleep(0.1)
    first()
    os.execv(sys.executable, [sys.executable, "-c", {second!r}])
    """
    session = rig.record(DEBIAN, script(rig, text))
    session.expect_complete()
    samples = samples_of(session)
    assert {"first", "second"} <= {name for sample in samples for name in sample.functions}
    assert seconds(s for s in samples if "sleep" in s.system_call and not s.functions) > 0.2


def test_a_job_that_hangs_while_it_loads_a_library_has_its_stack(daemon):
    source = b"""
    long write(int, const char*, long), pause(void);
    __attribute__((constructor)) void first(void) { write(1, "ok\\n", 3); pause(); }
    """
    library = build_library(daemon.rig, "libstuck.so", source)
    job = python_job(daemon, DEBIAN, f"import ctypes\ndef loads(): ctypes.CDLL('{library}')\n")
    job.do("loads()")
    folder = daemon.rig.new_path("session")
    daemon.client("capture", "-d", "50ms", "--no-gpu", "--no-steps", "-o", folder)
    assert "loads" in samples_of(folder)[-1].functions


@pytest.mark.unsanitized
def test_a_python_that_is_loaded_in_mid_capture_gets_stacks(rig):
    name = subprocess.check_output(
        [DEBIAN, "-c", "import sysconfig; print(sysconfig.get_config_var('INSTSONAME'), end='')"]
    ).decode()
    source = f"""
    #include <dlfcn.h>
    #include <unistd.h>
    int main(void) {{
      ((void (*)(void))dlsym(RTLD_DEFAULT, "planetrace_start"))();
      usleep(100000);
      void* python = dlopen("{name}", RTLD_NOW | RTLD_LOCAL);
      if (!python) return 77;
      ((void (*)(void))dlsym(python, "Py_Initialize"))();
      return ((int (*)(const char*))dlsym(python, "PyRun_SimpleString"))(
          "import time\\ndef naps(): time.sleep(0.5)\\nnaps()");
    }}
    """
    host = rig.folder / "host"
    subprocess.run(
        ["cc", "-D_GNU_SOURCE", "-xc", "-", "-o", host], input=source.encode(), check=True
    )
    session = rig.record(host)
    if session.exit_code == 77:
        pytest.skip(f"there is no {name}")
    assert has_naps(session)


def ticks_of(records):
    """Each tick's period in microseconds, and how many were missed before it."""
    return [struct.unpack_from("II", r.args["body"]) for r in records if r.type == SAMPLE_TICK]


def test_the_sampler_runs_once_at_the_highest_rate_that_is_asked(rig):
    daemon = ScriptedDaemon(rig)
    daemon.job(first=["flood 1"])
    records = []

    def has_period(ms):
        records.extend(daemon.drain())
        return [period // 1000 for period, _ in ticks_of(records)[-1:]] == [ms]

    daemon.record(1, sample_hz=10)
    assert ticks_of(records := daemon.drain()), "it takes a tick as it starts"
    wait_for(lambda: has_period(100), "10 Hz")
    daemon.record(2, sample_hz=50)
    wait_for(lambda: has_period(20), "50 Hz")
    daemon.stop(2)
    wait_for(lambda: has_period(100), "10 Hz again")
    daemon.stop(1)
    kinds = [record.type for record in records if record.type >= SAMPLER_START]
    assert kinds[0] == SAMPLER_START and kinds.count(SAMPLER_START) == 1
    assert kinds.count(THREAD_SAMPLE) <= 3, "a thread that idles is not written again"


def test_samples_that_find_no_room_are_missed_ticks_and_no_dropped_events(rig):
    daemon = ScriptedDaemon(rig)
    daemon.job(first=["flood 1"])
    free = daemon.get(FREE_CHUNKS)
    daemon.set(FREE_CHUNKS, 0)
    daemon.record(1, sample_hz=100)
    assert not ticks_of(daemon.drain())
    daemon.set(FREE_CHUNKS, free)
    daemon.stop(1)
    records = [record for record in daemon.drain() if record.type >= SAMPLER_START]
    assert records[0].type == SAMPLER_START and ticks_of(records)[0][1] >= 1
    assert THREAD_SAMPLE in {record.type for record in records}


def test_samples_leave_half_of_the_buffer_to_events(rig):
    """Nothing drains the buffer here, and each sample of this job is large and new."""
    text = """
    import sys, time
    sys.setrecursionlimit(3000)
    def dives(depth):
        return dives(depth - 1) if depth else time.sleep(0.002)
    print("ok", flush=True)
    while True:
        for depth in range(1900, 2000):
            dives(depth)
    """
    daemon = ScriptedDaemon(rig)
    daemon.job(DEBIAN, script(rig, text), first=[""])
    chunks = daemon.get(FREE_CHUNKS)
    daemon.record(1, sample_hz=100)
    wait_for(lambda: daemon.get(FREE_CHUNKS) <= chunks // 2 + 1, "samples to fill their half", 120)
    time.sleep(0.3)
    assert daemon.get(FREE_CHUNKS) >= chunks // 2 - 2  # The control thread has written names.
    daemon.stop(1)
