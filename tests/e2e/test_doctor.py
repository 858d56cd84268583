"""`planetrace doctor` gives each reason for missing stacks or history, with its cure.

tests/server/history_test.cc has the history's losses, and test_rootless.py the agents that stay
away.
"""

import concurrent.futures
import errno
import shutil
import subprocess

import grpc
import pytest
from cluster import BEACON_JOB, closed_port
from harness import wait_for
from marks import slow
from pods import needs_root
from pythons import DEBIAN, build_library, interpreter, python_job, script
from restrictions import CALLS, KILL, RESTRICTIONS, refusal
from rig import PLANETRACED
from stacks import STANDS, reads_from_outside, start, start_python

pytestmark = pytest.mark.unsanitized

PERF = CALLS["perf_event_open"]
NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


@pytest.fixture
def daemon(rig):
    return rig.daemon("--history", "1min")


def troubles(daemon, *arguments):
    lines = daemon.client("doctor", *arguments).stdout.splitlines()
    return [line for line in lines if line.startswith(("  warning", "  PROBLEM"))]


def expect_trouble(daemon, job, *texts, arguments=()):
    """One line has all the texts, and names that process."""
    lines = troubles(daemon, *arguments)
    wanted = [f"pid {getattr(job, 'process', job).pid}", *texts]
    assert any(all(text in line for text in wanted) for line in lines), lines


def in_own_mounts(commands):
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*prefix, "true"]).returncode != 0:
        pytest.skip("this kernel allows no user namespaces")
    return [*prefix, commands + ' && exec "$@"', "sh"]


def test_what_is_fine_takes_one_line_unless_all_is_asked_for(daemon):
    job = python_job(daemon, DEBIAN)
    result = daemon.client("doctor")
    (fine,) = (line for line in result.stdout.splitlines() if "  ok  " in line)
    assert result.returncode == 0 and "history" in fine and "python" in fine
    # The machine may forbid perf, and all else is up to the test.
    assert all("perf_event_open" in line for line in troubles(daemon))
    whole = daemon.client("doctor", "--all").stdout
    assert f"pid {job.process.pid}" in whole and "ok       history: the last 1m" in whole


def test_a_daemon_with_no_history(rig):
    daemon = rig.daemon()
    daemon.job(BEACON_JOB)
    assert any("`watch`" in line and "--history 5min" in line for line in troubles(daemon))


def test_a_daemon_that_does_not_check_its_history(rig):
    # A ListProcessesResponse with no findings: its daemon_id, and its host's version.
    answer = b"\x12\x01d" + b"\x1a\x07\x4a\x050.1.0"
    older = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    methods = {"ListProcesses": grpc.unary_unary_rpc_method_handler(lambda *_: answer)}
    service = grpc.method_handlers_generic_handler("planetrace.v1.Profiler", methods)
    older.add_generic_rpc_handlers([service])
    address = f"127.0.0.1:{older.add_insecure_port('127.0.0.1:0')}"
    older.start()
    rig.callback(older.stop, None)
    assert any("may keep none: upgrade planetraced" in line for line in troubles(rig, address))


def test_a_daemon_that_listens_on_another_address(rig):
    (line,) = troubles(rig, closed_port(rig))
    assert "--listen" in line and "daemon.listen" in line


def test_a_pod_whose_job_has_not_loaded_the_agent(rig):
    lines = troubles(rig.daemon("--sidecar", "--pod", "ml/train-0"))
    assert any("LD_PRELOAD" in line and "glibc 2.28" in line for line in lines)


@pytest.mark.parametrize(
    ("action", "cure"),
    [
        (refusal(errno.EACCES), "kernel.perf_event_paranoid to 2"),
        (refusal(errno.EPERM), "CAP_PERFMON"),
        (refusal(errno.ENOSYS), "CONFIG_PERF_EVENTS"),
        (refusal(errno.EMFILE), "ulimit -n"),
        (KILL, "SystemCallFilter="),
    ],
    ids=["paranoid", "container", "kernel", "descriptors", "kills"],
)
def test_perf_is_refused(rig, action, cure):
    daemon = rig.daemon()
    job = python_job(daemon, DEBIAN, RESTRICTIONS)
    assert job.do(f"forbid({action}, {PERF})") == "0"
    expect_trouble(daemon, job, "no native frames", cure)
    assert job.do("signals") == "[]"
    job.finish()


def test_perfs_ring_cannot_be_mapped(rig):
    daemon = rig.daemon()
    job = python_job(daemon, DEBIAN, RESTRICTIONS)
    if any("perf_event_open" in line for line in troubles(daemon)):
        pytest.skip("this machine forbids perf")
    assert job.do(f"forbid({refusal(errno.EPERM)}, {CALLS['mmap']})") == "0"
    expect_trouble(daemon, job, "no native frames", "perf_event_mlock_kb")


def test_little_address_space_is_left(rig):
    daemon = rig.daemon()
    job = python_job(daemon, DEBIAN, "from resource import *")
    size = "int(open('/proc/self/statm').read().split()[0]) * getpagesize()"
    job.do(f"setrlimit(RLIMIT_AS, [{size} + (16 << 20)] * 2)")
    expect_trouble(daemon, job, "raise its `ulimit -v`")


def test_no_proc_and_no_way_to_read_memory(rig):
    daemon = rig.daemon()
    prefix = in_own_mounts("mount -t tmpfs none /proc")
    path = script(rig, RESTRICTIONS + "\n    while True: print('ok', eval(input()), flush=True)")
    job = daemon.job(*prefix, DEBIAN, path, first=["None"])
    expect_trouble(daemon, job, "cannot read /proc: mount it")
    job.do(f"forbid({refusal(errno.EPERM)}, {CALLS['process_vm_readv']})")
    expect_trouble(daemon, job, "no frames", "allow that call in its seccomp profile")


def test_proc_lacks_files_as_under_gvisor(daemon):
    sparse = "mount -t tmpfs none /proc && mkdir /proc/self && echo 1 >/proc/self/stat"
    job = daemon.job(*in_own_mounts(sparse), DEBIAN, "-c", "input()")
    expect_trouble(daemon, job, "/proc/PID/syscall", "PR_SET_DUMPABLE")
    expect_trouble(daemon, job, "/proc/PID/schedstat", "CONFIG_SCHED_INFO")


def future_python(rig):
    source = b"""char PyCode_Type[64], _PyRuntime[4096]; long Py_Version = 0x036300f0;
                 const char* Py_GetVersion(void) { return "3.99.0 (main)"; }"""
    return str(build_library(rig, "libpython3.99.so", source))


def test_an_unknown_python(rig, daemon):
    job = daemon.job("cat", LD_PRELOAD=future_python(rig))
    expect_trouble(daemon, job, "no Python stacks", "3.99.0", "use CPython 3.10 to")


@reads_from_outside
def test_an_unknown_python_with_no_agent(rig, daemon):
    job = start(rig, ["sh", "-c", "printf .; read line"], {"LD_PRELOAD": future_python(rig)})
    only = ("--pid", job.pid)
    expect_trouble(daemon, job, "it has none", "the history", "planetrace run", arguments=only)
    expect_trouble(daemon, job, "no Python stacks", "3.99.0", "use CPython", arguments=only)


@reads_from_outside
@pytest.mark.parametrize("name", [slow("3.9"), slow("3.14t")])
def test_a_real_unsupported_python(rig, daemon, name):
    for agents_daemon in (daemon, None):
        job = start_python(rig, daemon=agents_daemon, python=interpreter(name))
        expect_trouble(daemon, job, "no Python stacks", "use CPython", arguments=("--pid", job.pid))


@reads_from_outside
def test_a_python_that_exports_nothing(rig, daemon):
    stripped = shutil.copy(shutil.which("sh"), rig.folder / "python3")
    job = start(rig, [stripped, "-c", "printf .; read line"])
    expect_trouble(daemon, job, "exports none", "standard build", arguments=("--pid", job.pid))
    usual = start_python(rig)
    assert not any("Python stacks" in line for line in troubles(daemon, "--pid", usual.pid))


def test_with_no_agent_anywhere_it_says_where_the_job_may_be(rig, daemon):
    start_python(rig)
    assert any("with no agent, which `planetrace ps --all`" in t for t in troubles(daemon))
    assert any("shareProcessNamespace" in t for t in troubles(daemon, "--pid", 2**22 + 1))


@needs_root
@pytest.mark.parametrize(
    ("scope", "texts"), [(0, ["another user", "CAP_SYS_PTRACE"]), (3, ["ptrace_scope is 3"])]
)
def test_the_kernel_refuses_to_let_a_process_be_read(rig, scope, texts):
    made_up = f"cd /proc/sys && mount -t tmpfs none kernel && mkdir kernel/yama && echo {scope} >"
    made_up += 'kernel/yama/ptrace_scope && exec "$@"'
    unshare = ["unshare", "--mount", "sh", "-c", made_up, "sh"]
    daemon = rig.daemon(command=[*unshare, *NO_CAPABILITIES, PLANETRACED])
    job = start(rig, ["setpriv", "--reuid=61001", DEBIAN, "-c", STANDS])
    expect_trouble(daemon, job, "PROBLEM", "planetrace run", *texts, arguments=("--pid", job.pid))


@reads_from_outside
def test_a_daemon_cannot_read_out_of_its_user_namespace(rig):
    daemon = rig.daemon(command=[*in_own_mounts("true"), PLANETRACED])
    job = start_python(rig)
    expect_trouble(daemon, job, "user namespace", "planetrace run", arguments=("--pid", job.pid))


@needs_root
@pytest.mark.parametrize("flags", [[], ["--sidecar"]], ids=["node", "sidecar"])
def test_only_a_sidecar_is_meant_to_see_no_pids(rig, flags):
    daemon = rig.daemon(*flags, command=["unshare", "--pid", "--fork", "--kill-child", PLANETRACED])
    daemon.job(BEACON_JOB, listed=False)
    wait_for(daemon.processes, "the job")
    assert any("hostPID" in line for line in troubles(daemon)) == (not flags)
    assert "hostPID" in daemon.client("doctor", "--all").stdout
