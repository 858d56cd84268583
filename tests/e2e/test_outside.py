"""Processes that have no agent, which the daemon reads from outside."""

import json
import os
import re
import shutil
import subprocess
import tempfile

import pytest
from cluster import two_machines
from harness import wait_for
from pythons import DEBIAN, SUPPORTED, interpreter
from rig import PLANETRACE, PLANETRACED, ROOT
from stacks import (
    HAS_YAMA,
    STANDS,
    python_functions,
    reads_from_outside,
    stacks,
    start,
    start_python,
)

ALICE, BOB = 61001, 61002
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
needs_no_yama = pytest.mark.skipif(HAS_YAMA, reason="Yama lets only root read from outside")
pytestmark = reads_from_outside
STARTS_CHILDREN = f"""
import os, subprocess, sys
zombie = subprocess.Popen([sys.executable, "-Sc", ""])
os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
shell = subprocess.Popen(["sh", "-c", "read line"])
child = subprocess.Popen([sys.executable, "-c", {STANDS!r}], env=dict(os.environ, LD_PRELOAD=""))
child.wait()
"""


@pytest.fixture
def no_daemon(rig):
    folder = str(rig.new_path("nothing"))
    return lambda *arguments: rig.client(*arguments, PLANETRACE_RUNTIME_DIR=folder)


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_pid_is_read_with_no_daemon(rig, no_daemon, name):
    job = start_python(rig, python=interpreter(name))
    (group,) = stacks(no_daemon, "--pid", job.pid)["groups"]
    assert (group["pids"], python_functions(group)) == ([job.pid], ["<module>", "stand"])


def test_pid_reaches_any_program_and_command_only_python(rig, no_daemon):
    python = start_python(rig)
    shell = start(rig, ["sh", "-c", "printf .; read line", python.pattern])
    assert stacks(no_daemon, "--pid", shell.pid)["groups"][0]["pids"] == [shell.pid]
    listing = json.loads(no_daemon("ps", "--all", "--json", "--command", python.pattern).stdout)
    (process,) = listing["hosts"][0]["processes"]
    assert (process["pid"], process["no_agent"]) == (python.pid, True)
    assert python.pattern not in process["command"]
    assert "no, readable" in no_daemon("ps", "--all", "--pid", python.pid).stdout


def test_a_deleted_interpreter_in_other_namespaces_is_read(rig, no_daemon):
    unshare = ["unshare", "--mount", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not make namespaces")
    folder = rig.new_path("private")
    folder.mkdir()
    inside = 'mount -t tmpfs none "$1" && cp "$2" "$1/python3" && exec "$1/python3" -c "$3"'
    source = "import os, sys; os.unlink(sys.executable)" + STANDS
    outer = start(rig, [*unshare, "sh", "-c", inside, "-", folder, DEBIAN, source])
    pid = subprocess.check_output(["ps", "-opid=", "--ppid", str(outer.pid)], text=True).strip()
    (group,) = stacks(no_daemon, "--pid", pid)["groups"]
    assert group["main"] and python_functions(group) == ["<module>", "stand"]


def test_a_capture_follows_a_process_through_exec_and_exit(rig, daemon):
    execs = f"import sys{STANDS}os.execv(sys.executable, [sys.executable, '-c', {STANDS!r}])"
    job = start_python(rig, execs)

    def count_listed():
        return len(
            json.loads((session.folder / "session.json").read_text())["hosts"][0]["processes"]
        )

    with daemon.capture("--pid", job.pid) as session:
        os.write(job.stdin.fileno(), b".")
        wait_for(lambda: count_listed() == 2, "the new program to be found")
        job.stdin.close()
        job.wait()
    assert session.exit_code == 0
    before, after = session.processes
    assert "called exec" in " ".join(before["notes"]) and "exit" not in before
    # An older kernel forgets the status once the parent has waited for the process.
    assert after["exit"].get("code", 0) == 0 and "during the capture" in " ".join(after["notes"])
    assert all(p["no_agent"] and int(p["samples"]) > 0 for p in session.processes)


def test_a_jobs_child_with_no_agent_is_read_or_named_but_no_shell_or_zombie(rig, daemon):
    start_python(rig, STARTS_CHILDREN, daemon)
    wait_for(lambda: "agent: it has none" in daemon.client("doctor").stdout, "the child")
    with daemon.capture() as session:
        pass
    parent, child = session.processes
    assert session.exit_code == 0 and child["no_agent"] and int(child["samples"]) > 0
    assert child["job"] == parent["job"] and "no agent" in " ".join(child["notes"])
    with daemon.capture("--no-samples") as session:
        pass
    assert session.exit_code == 3 and f"pid {child['pid']}: failed" in session.log.read_text()


def test_an_empty_capture_points_to_the_processes_with_no_agent(rig, daemon):
    start_python(rig)
    result = daemon.client("capture", "-d", "10ms", "-o", rig.new_path("session"))
    assert result.returncode == 1 and "`planetrace ps --all`" in result.stderr


def as_user(uid, gid=None):
    return ["setpriv", f"--reuid={uid}", f"--regid={gid or uid}", "--clear-groups"]


@pytest.fixture(scope="module")
def public_client():
    with tempfile.TemporaryDirectory(prefix="pt-") as folder:
        os.chmod(folder, 0o755)
        yield shutil.copy(PLANETRACE, folder)


def client_as(prefix, program, daemon):
    daemon.runtime_dir.chmod(0o755)
    return lambda *arguments: subprocess.run(
        [*prefix, program, *map(str, arguments)],
        env={**os.environ, **daemon.environment, "TMPDIR": "/tmp"},
        capture_output=True,
        text=True,
    )


@needs_root
@needs_no_yama
def test_a_root_daemon_reads_for_a_user_only_what_that_user_could(rig, daemon, public_client):
    def start_as(prefix, first=""):
        return start(rig, [*prefix, DEBIAN, "-c", first + STANDS]).pid

    own = start_as(as_user(ALICE))
    refused = {
        start_as(as_user(BOB)): "another user",
        start_as(as_user(ALICE, BOB)): f"runs in group {BOB}",
        start_as(as_user(ALICE), "import ctypes; ctypes.CDLL(None).prctl(4, 0)"): "not dumpable",
        start_as([], f"import os; os.setresuid({ALICE}, 0, 0)"): "setuid",
        daemon.process.pid: "the daemon itself",
    }
    pids = ",".join(map(str, [own, *refused]))
    alice = client_as(as_user(ALICE), public_client, daemon)
    answer = stacks(alice, "--pid", pids, exit_code=3)
    assert [group["pids"] for group in answer["groups"]] == [[own]]
    processes = {process["pid"]: process for process in answer["hosts"][0]["processes"]}
    for pid, cause in refused.items():
        assert processes[pid]["status"] == "failed" and cause in processes[pid]["reason"]
    assert processes[next(iter(refused))]["command"] == ""
    # The daemon has its own rights back.
    assert len(stacks(daemon.client, "--pid", pids, exit_code=3)["groups"]) == len(refused)


@needs_root
def test_root_lends_no_capability_and_no_container_sees_the_host(rig, daemon, public_client):
    pid = start(rig, [*as_user(ALICE), DEBIAN, "-c", STANDS]).pid
    without_ptrace = ["setpriv", "--bounding-set=-sys_ptrace"]
    result = client_as(without_ptrace, public_client, daemon)("stacks", "--pid", pid)
    assert result.returncode == 1 and "CAP_SYS_PTRACE" in result.stderr

    sandboxed = rig.daemon(command=["setpriv", "--bounding-set=-all", PLANETRACED])
    result = client_as(as_user(ALICE), public_client, sandboxed)("stacks", "--pid", pid)
    assert result.returncode == 1 and "--no-daemon" in result.stderr
    assert "CAP_SETUID" in result.stderr and "read-processes.conf" in result.stderr

    only_ptrace = rig.daemon(command=["setpriv", "--bounding-set=-all,+sys_ptrace", PLANETRACED])
    assert "CAP_DAC_READ_SEARCH" in only_ptrace.client("stacks", "--pid", pid).stderr

    in_container = ["unshare", "--pid", "--fork"]
    if subprocess.run([*in_container, "true"], capture_output=True).returncode != 0:
        pytest.skip("root may not make namespaces here")
    result = client_as(in_container, public_client, daemon)("stacks", "--pid", pid)
    assert result.returncode == 1 and "not in the daemon's pid namespace" in result.stderr


@needs_root
@needs_no_yama
def test_the_capabilities_of_the_drop_in_and_of_the_chart_are_enough(rig, public_client):
    def daemon_with(names):
        bounds = ",".join(["--bounding-set=-all", *(f"+{name.lower()}" for name in names)])
        return rig.daemon(command=["setpriv", bounds, PLANETRACED])

    pid = start(rig, [*as_user(ALICE), DEBIAN, "-c", STANDS]).pid
    drop_in = (ROOT / "deploy/systemd/read-processes.conf").read_text()
    unit = daemon_with(re.findall(r"CAP_(\w+)", drop_in))
    pod = daemon_with(["SYS_PTRACE", "DAC_OVERRIDE"])
    for client in (client_as(as_user(ALICE), public_client, unit), unit.client, pod.client):
        (group,) = stacks(client, "--pid", pid)["groups"]
        assert python_functions(group) == ["<module>", "stand"]


@needs_root
def test_without_credentials_no_other_users_process_is_read(rig):
    machine, _ = two_machines(rig)
    flags = ["--listen", "10.77.0.1:0", "--insecure", "--read-any-process"]
    daemon = rig.daemon(*flags, command=[*machine.prefix, PLANETRACED])
    own, other = start_python(rig).pid, start(rig, [*as_user(BOB), DEBIAN, "-c", STANDS]).pid
    command = [PLANETRACE, "stacks", daemon.address, "--json", "--pid", f"{own},{other}"]
    answer = json.loads(subprocess.run([*machine.prefix, *command], capture_output=True).stdout)
    assert [process["pid"] for process in answer["hosts"][0]["processes"]] == [own]


@needs_root
def test_capabilities_in_a_user_namespace_count_for_nothing(rig, daemon, public_client):
    in_namespace = ["unshare", "--map-root-user"]
    if subprocess.run([*in_namespace, "true"], capture_output=True).returncode != 0:
        pytest.skip("root may not make user namespaces here")
    pid = start(rig, [*as_user(ALICE), DEBIAN, "-c", STANDS]).pid
    result = client_as(in_namespace, public_client, daemon)("stacks", "--pid", pid)
    assert result.returncode == 1 and "another user" in result.stderr


@needs_root
def test_a_token_reaches_other_processes_through_root_only_with_a_flag(rig):
    job = start_python(rig)

    def with_token(*arguments):
        return rig.client(*arguments, PLANETRACE_TOKEN="made-up")

    guarded = rig.tcp_daemon("a", PLANETRACE_TOKEN="made-up")
    result = with_token("stacks", guarded.address, "--pid", job.pid)
    assert (result.returncode, result.stdout) == (1, "") and "--read-any-process" in result.stderr
    # The children of a job that has an agent are within reach all the same.
    parent = start_python(rig, STARTS_CHILDREN, guarded)
    # Until the daemon has heard of the first child's end, a look would say that it missed that one.
    wait_for(lambda: [one["pid"] for one in guarded.processes()] == [parent.pid], "the zombie")
    wait_for(lambda: len(stacks(with_token, guarded.address)["hosts"][0]["processes"]) == 2, "both")

    allowing = rig.tcp_daemon("b", "--read-any-process", PLANETRACE_TOKEN="made-up")
    assert stacks(with_token, allowing.address, "--pid", job.pid)["groups"][0]["pids"] == [job.pid]


# Stands in for a file system that hangs: the daemon's reads of any memory wait while a file exists.
HANGING_READS = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t pread(int fd, void* to, size_t size, off_t at) {
  char link[64], path[256] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  const int is_memory = readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/mem");
  while (is_memory && access(getenv("HANGS_WHILE"), F_OK) == 0) usleep(10000);
  return syscall(SYS_pread64, fd, to, size, at);
}
"""


@pytest.mark.slow
@pytest.mark.unsanitized
def test_a_capture_ends_although_reading_a_process_hangs(rig):
    library, hangs = rig.new_path("hang.so"), rig.new_path("hangs")
    compiler = ["gcc", "-shared", "-fPIC", "-o", library, "-xc", "-"]
    subprocess.run(compiler, input=HANGING_READS, text=True, check=True)
    daemon = rig.daemon(LD_PRELOAD=str(library), HANGS_WHILE=str(hangs))
    job = start_python(rig)
    with daemon.capture("--pid", job.pid) as session:
        hangs.touch()
    (process,) = session.processes
    assert session.exit_code != 0 and "reading its memory hangs" in process["reason"]
    hangs.unlink()
    assert stacks(daemon.client, "--pid", job.pid)["groups"][0]["pids"] == [job.pid]
