"""All that the agent changes in a job, each against a job that uses the same thing itself."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from harness import wait_for
from pythons import DEBIAN, minor_version, python_job, script
from rig import SCRIPTED_JOB, memory_mib


def output_of(session):
    assert session.exit_code in (0, 3), session.result.stderr
    return session.result.stdout.split()


def test_the_agent_takes_none_of_the_jobs_descriptors(daemon):
    job = daemon.job()
    with daemon.capture():
        assert sorted(os.listdir(f"/proc/{job.process.pid}/fd")) == ["0", "1", "2"]


def test_a_job_that_churns_descriptors_keeps_its_files_while_daemons_come_and_go(daemon):
    job = daemon.job()
    for _ in range(2):
        daemon.process.kill()
        daemon.process.wait()
        job.process.stdin.write(b"churn-descriptors 10000\n")
        daemon.start()
        daemon.client("capture", "-d", "50ms", "-o", daemon.rig.new_path("session"))
        assert job.process.stdout.readline() == b"ok 0\n"
    job.finish()


@pytest.mark.parametrize(
    "first", [[], pytest.param(["forbid close_range"], marks=pytest.mark.unsanitized)]
)
def test_a_forked_agent_holds_no_file_open_and_breaks_no_lock(daemon, first):
    job = daemon.job(first=first)
    assert job.do("start-agent-with-files-open") == "0"
    with daemon.capture() as session:
        assert job.do("fork 4") == "0"
    assert [int(process["events"]) for process in session.processes] == [1, 5]


def skip_without_user_namespaces():
    if subprocess.run(["unshare", "--user", "true"]).returncode != 0:
        pytest.skip("this kernel allows no user namespaces")


@pytest.mark.unsanitized
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_job_can_enter_a_user_namespace_and_is_captured_afterwards(daemon, is_captured):
    skip_without_user_namespaces()
    job = daemon.job()
    with daemon.capture() if is_captured else contextlib.nullcontext():
        assert job.do("enter-user-namespace") == "0"
    Path(f"/proc/{job.process.pid}/uid_map").write_text(f"0 {os.geteuid()} 1")
    daemon.wait_until_listed(job.process.pid)
    with daemon.capture() as session:
        written = int(job.do("flood 20"))
    assert int(session.processes[0]["events"]) == written


@pytest.mark.unsanitized
@pytest.mark.parametrize("library", ["None", "'libc.so.6'"])
def test_python_can_enter_namespaces_in_a_child_and_by_ctypes(rig, python, library):
    skip_without_user_namespaces()
    text = f"""
    import ctypes, os
    libc = ctypes.CDLL({library}, use_errno=True)
    NEWUSER, NEWNS = 0x10000000, 0x20000
    unshare = getattr(os, "unshare", libc.unshare)
    ready, done = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.write(ready[1], b"%d" % (unshare(NEWUSER | NEWNS) or 0))
        os.read(done[0], 1)
        os._exit(0)
    print(os.read(ready[0], 9).decode())
    for kind in ("user", "mnt"):
        print(libc.setns(os.open(f"/proc/{{child}}/ns/{{kind}}", os.O_RDONLY), 0))
    print(libc.unshare(-1), ctypes.get_errno())
    os.write(done[1], b"x")
    """
    session = rig.record(python, script(rig, text), flags=["--python"])
    assert output_of(session) == ["0", "0", "0", "-1", "22"]
    assert session.exit_code == 3 and "namespaces" in session.reasons


@pytest.mark.unsanitized
@pytest.mark.parametrize("call", ["unshare(0x400)", "close_range(999, 999, 2)"])
@pytest.mark.parametrize("caller", ["main", "thread"])
def test_a_job_that_unshares_its_descriptors_can_still_close_a_pipe(daemon, call, caller):
    text = f"""
    import ctypes, os, select, threading
    reader, writer = os.pipe()
    call = lambda: print("ok", ctypes.CDLL("libc.so.6").{call}, flush=True)
    if "{caller}" == "main":
        call()
    else:
        (thread := threading.Thread(target=call)).start()
        thread.join()
    os.close(writer)
    print("ok", select.select([reader], [], [], 20)[0] == [reader])
    """
    result = daemon.client("run", "--", DEBIAN, script(daemon.rig, text))
    assert result.stdout == "ok 0\nok True\n"


@pytest.mark.unsanitized
def test_a_job_can_drop_its_user_and_keep_a_capability(daemon):
    if os.geteuid() != 0:
        pytest.skip("only root can change its user")
    text = """
    import ctypes, os, struct
    libc, KEEP_CAPABILITIES, SETGID = ctypes.CDLL(None), 8, 1 << 6
    libc.prctl(KEEP_CAPABILITIES, 1, 0, 0, 0)
    os.setresuid(65534, 65534, 65534)
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    print(libc.capset(header, struct.pack("6I", SETGID, SETGID, 0, 0, 0, 0)))
    os.setresgid(65534, 65534, 65534)
    """
    result = daemon.client("run", "--", DEBIAN, script(daemon.rig, text))
    assert (result.returncode, result.stdout) == (0, "0\n")


@pytest.mark.unsanitized
@pytest.mark.parametrize("flags", [[], ["--python", "--torch"]])
def test_captures_leave_a_job_its_address_space(daemon, python, flags):
    text = """
    import resource, threading
    threading.stack_size(256 << 10)
    never = threading.Event()
    for _ in range(100):
        threading.Thread(target=never.wait, daemon=True).start()
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (500 << 20),) * 2)
    """
    job = python_job(daemon, python, text, MALLOC_ARENA_TEST="1000")
    before = memory_mib(job.process.pid, "VmSize")
    for _ in range(2):
        with daemon.capture(*flags):
            job.do("len('a')")
    # The client may be done before the job has unmapped the buffer.
    wait_for(lambda: memory_mib(job.process.pid, "VmSize") < before + 16, "the address space")


def test_another_tools_slot_in_code_objects_is_left_alone(rig, python):
    text = """
    import ctypes, os, sys
    old, new = "_PyEval_RequestCodeExtraIndex", "PyUnstable_Eval_RequestCodeExtraIndex"
    freed = []
    on_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(freed.append)
    print(getattr(ctypes.pythonapi, new if sys.version_info >= (3, 12) else old)(on_free))
    for number in range(50):
        exec(f"def function_{number}(): pass\\nfunction_{number}()", {})
    print(len(freed), flush=True)
    os._exit(0)
    """
    session = rig.record(python, script(rig, text), flags=["--python"])
    assert output_of(session) == ["0", "0"]
    # Each code object is freed before the next is made, often at the same address.
    names = [event.name for event in session.space.events() if " function_" in event.name]
    assert names == [f"<string>:1 function_{number}" for number in range(50)]


def test_a_job_can_take_the_monitoring_id_that_the_tracer_holds(rig, python):
    if minor_version(python) < 12:
        pytest.skip("sys.monitoring came with Python 3.12")
    text = """
    import sys
    def after(): pass
    sys.monitoring.use_tool_id(4, "the job's")
    after()
    print(sys.monitoring.get_tool(4), sys.monitoring.get_events(4))
    """
    session = rig.record(python, script(rig, text), flags=["--python"])
    session.expect_complete()
    assert output_of(session) == ["the", "job's", "0"]
    assert sum(event.name.endswith(" after") for event in session.space.events()) == 1


def test_many_deep_stacks_are_read_and_the_job_lives_on(daemon, python):
    text = """
    import threading
    arrived, never = threading.Semaphore(0), threading.Event()
    def descend(depth):
        if depth:
            return descend(depth - 1)
        arrived.release()
        never.wait()
    for _ in range(100):
        threading.Thread(target=descend, args=(799,), daemon=True).start()
        arrived.acquire()
    """
    job = python_job(daemon, python, text)
    # With the delay, the stacks are read before the window opens.
    with daemon.capture("--python", "--delay", "1s") as session:
        job.do("__import__('time').sleep(1)")
    session.expect_complete()
    assert sum(event.name.endswith(" descend") for event in session.space.events()) == 100 * 800
    job.finish()


FORKS_FROM_A_THREAD = """
    import os, threading, warnings
    warnings.simplefilter("ignore")
    go, children = os.pipe(), []

    def fork(then=lambda: None):
        if pid := os.fork():
            return children.append(pid)
        then()
        os.read(go[0], 1)

    def start(*arguments):
        thread = threading.Thread(target=fork, args=arguments)
        thread.start()
        thread.join()
        return children[-1]

    def outlive():
        threading.Thread(target=os.read, args=(go[0], 1)).start()

    def release(pid, count=1):
        os.write(go[1], b"x" * count)
        return os.waitpid(pid, 0)[1]
"""


@pytest.mark.unsanitized
@pytest.mark.parametrize("flags", [None, [], ["--python"]])
def test_a_child_forked_by_a_thread_ends_with_its_last_thread(daemon, python, flags):
    job = python_job(daemon, python, FORKS_FROM_A_THREAD)
    with contextlib.nullcontext() if flags is None else daemon.capture(*flags):
        for arguments, threads in [("", 1), ("outlive", 2)]:
            child = int(job.do(f"start({arguments})"))
            daemon.wait_until_listed(child)
            assert job.do(f"release({child}, {threads})") == "0"
    job.finish()


@pytest.mark.unsanitized
def test_an_interpreter_with_no_thread_left_survives_a_capture(daemon, python):
    """The child's Python thread returns, and a native thread keeps the process alive."""
    text = f"""{FORKS_FROM_A_THREAD}
    import ctypes
    libc = ctypes.CDLL(None)
    def start_native():
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    """
    job = python_job(daemon, python, text)
    with daemon.capture("--python"):
        child = int(job.do("start(start_native)"))
        job.do("os.write(go[1], b'x')")
        wait_for(lambda: ") Z " in Path(f"/proc/{child}/stat").read_text(), "its thread to end")
    with daemon.capture("--python"):
        pass
    assert job.do(f"os.kill({child}, 15) or os.waitpid({child}, 0)[1]") == "15"


def test_signals_for_the_job_never_land_on_the_agent(daemon):
    text = """
    import os, signal
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    def take():
        os.kill(os.getpid(), signal.SIGTERM)
        return int(signal.sigwait([signal.SIGTERM]))
    """
    job = python_job(daemon, DEBIAN, text)

    def dispositions():
        lines = Path(f"/proc/{job.process.pid}/status").read_text().splitlines()
        return [line for line in lines if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]

    before = dispositions()
    with daemon.capture("--python", "--torch"):
        assert {job.do("take()") for _ in range(20)} == {"15"}
        assert dispositions() == before


def test_wrapped_functions_behave_as_before(rig, python):
    text = """
    import ctypes, threading, traceback
    print(exec, threading.get_native_id, exec("x = 1", {"__name__": "ctypes"}))
    for fail in (lambda: exec("1 / 0", {}), lambda: exec(1), lambda: ctypes.CDLL(None)["absent"]):
        try:
            fail()
        except Exception as error:
            print(type(error), [frame.name for frame in traceback.extract_tb(error.__traceback__)])
    """
    path = script(rig, text)
    plain = subprocess.run([python, path], capture_output=True, text=True, check=True)
    assert rig.record(python, path).result.stdout == plain.stdout


def test_scopes_that_cut_each_other_short_are_not_called_complete(rig):
    session = rig.record(SCRIPTED_JOB, "overlap-scopes")
    assert session.exit_code == 3 and "use ranges" in session.reasons
