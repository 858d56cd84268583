"""Jobs whose daemon is another user's, also in rootless containers."""

import json
import shutil
import subprocess

import pytest
from cluster import BEACON_JOB
from harness import Job, Session, wait_for
from pods import needs_root
from pythons import DEBIAN
from rig import AGENT, PLANETRACE, PLANETRACED

pytestmark = needs_root

ALICE, STRANGER = 61011, 61012
# It has a /run and a /tmp of their own, with the programs in /run/bin.
MACHINE = """
mount -t tmpfs -o mode=755 run /run && mkdir /run/bin && cp "$@" /run/bin
mount -t tmpfs tmp /tmp && echo in; sleep 900 & wait
"""
ROOTLESS = ["unshare", "--user", "--map-current-user"]
# As enroot does. The mounts need capabilities, so the user is root inside.
FRESH_RUN = "unshare --user --map-root-user --mount sh -c".split()
HIDE_RUN = (
    "old=/tmp/$$ && mkdir $old && mount --rbind /run $old && mount -t tmpfs -o mode=755 run /run"
)
BRING = "mkdir /run/{0} && mount --bind $old/{0} /run/{0}"


def as_user(uid):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


class Machine:
    def __init__(self, rig):
        self.rig = rig
        unshare = "unshare --mount --pid --fork --kill-child --mount-proc sh -c".split()
        programs = [PLANETRACE, PLANETRACED, AGENT, BEACON_JOB]
        holder, log = rig.start("machine", [*unshare, MACHINE, "-", *programs])
        wait_for(log.read_text, "the machine")
        self.root = f"/proc/{holder.pid}/root"
        pids = f"--pid=/proc/{holder.pid}/ns/pid_for_children"
        self.prefix = ["nsenter", "-t", str(holder.pid), "--mount", pids]

    def daemon(self, *flags, prefix=()):
        command = [*self.prefix, *prefix, "/run/bin/planetraced", *flags]
        _, log = self.rig.start("daemon", command)
        wait_for(lambda: "msg=ready" in log.read_text(), "the daemon")

    def job(self, *prefix, command=("/run/bin/beacon_job",), **environment):
        run = [*self.prefix, *as_user(ALICE), *prefix, "/run/bin/planetrace", "run", "--", *command]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        job = Job(self.rig.start("job", run, environment, **pipes)[0])
        job.do("beat 1000")
        return job

    def client(self, *arguments, folder="/run/planetrace"):
        command = ["env", f"PLANETRACE_RUNTIME_DIR={folder}", "/run/bin/planetrace", *arguments]
        return subprocess.run([*self.prefix, *command], capture_output=True, text=True)

    def host(self, **options):
        return json.loads(self.client("ps", "--json", **options).stdout)["hosts"][0]

    def await_processes(self, count, **options):
        wait_for(lambda: len(self.host(**options)["processes"]) == count, "the jobs")

    def capture(self, duration="100ms", **options):
        session = Session(self.rig, self.rig.new_path("session"))
        inside = f"/tmp/{session.folder.name}"
        session.result = self.client("capture", "-d", duration, "-o", inside, **options)
        session.exit_code = session.result.returncode
        if session.exit_code != 1:
            shutil.move(self.root + inside, session.folder)
        return session

    def expect_explanation(self, text, **options):
        wait_for(lambda: text in self.client("ps", **options).stderr, f"ps to say {text}")
        assert not self.host(**options)["processes"]
        doctor = self.client("doctor", **options)
        assert doctor.returncode == 3 and text in doctor.stdout
        capture = self.capture(**options)
        assert capture.exit_code == 1 and text in capture.result.stderr


@pytest.fixture
def machine(rig):
    return Machine(rig)


def test_roots_daemon_is_obeyed_in_a_rootless_container(machine):
    machine.daemon("--all-users")
    machine.job(*ROOTLESS)
    machine.await_processes(1)
    session = machine.capture()
    session.expect_complete()
    assert session.space.events("beacon") and session.processes[0]["uid"] == ALICE


@pytest.mark.parametrize(
    ("container", "folder", "variables"),
    [
        (ROOTLESS, "/tmp/shared", {"PLANETRACE_RUNTIME_DIR": "/tmp/shared"}),
        # The job's own uid looks like the stranger's. Naming that vouches for no default folder.
        (["unshare", "--user"], "/tmp/planetrace-65534", {"PLANETRACE_DAEMON_UID": "65534"}),
    ],
)
def test_a_stranger_is_not_obeyed_in_a_rootless_container(machine, container, folder, variables):
    machine.daemon("--all-users", "--runtime-dir", folder, prefix=as_user(STRANGER))
    machine.job(*container, **variables)
    machine.expect_explanation("rootless container", folder=folder)


def test_roots_daemon_in_another_folder_needs_the_jobs_word(machine):
    options = {"folder": "/tmp/shared"}
    machine.daemon("--all-users", "--runtime-dir", "/tmp/shared")
    machine.job(*ROOTLESS, PLANETRACE_RUNTIME_DIR="/tmp/shared")
    machine.expect_explanation("PLANETRACE_DAEMON_UID=65534", **options)
    machine.job(*ROOTLESS, PLANETRACE_RUNTIME_DIR="/tmp/shared", PLANETRACE_DAEMON_UID="65534")
    machine.await_processes(1, **options)
    session = machine.capture(**options)
    assert session.exit_code == 3 and "refuses this daemon" in session.hosts[0]["reason"]


def test_a_system_folder_that_anyone_can_write_is_not_trusted(machine):
    subprocess.run([*machine.prefix, "mkdir", "-m", "777", "/run/planetrace"], check=True)
    machine.daemon("--all-users", prefix=as_user(STRANGER))
    machine.job(*ROOTLESS)
    machine.expect_explanation("let only root write")


def test_another_users_daemon_names_the_variable_that_lets_it_in(machine):
    options = {"folder": "/tmp/shared"}
    machine.daemon("--sidecar", "--runtime-dir", "/tmp/shared", prefix=as_user(STRANGER))
    machine.job(PLANETRACE_RUNTIME_DIR="/tmp/shared")
    machine.expect_explanation(f"PLANETRACE_DAEMON_UID={STRANGER}", **options)
    machine.job(PLANETRACE_RUNTIME_DIR="/tmp/shared", PLANETRACE_DAEMON_UID=str(STRANGER))
    machine.await_processes(1, **options)


def test_a_container_with_a_fresh_run_is_told_what_to_mount(machine):
    def start(*folders):
        steps = [HIDE_RUN, *map(BRING.format, folders), "umount -l $old", 'exec "$@"']
        machine.job(*FRESH_RUN, " && ".join(steps), "-")

    machine.daemon("--all-users")
    start("bin")
    machine.expect_explanation("mount /run/planetrace there")
    start("bin", "planetrace")
    machine.await_processes(1)


def test_root_without_capabilities_gets_another_users_io_counters(machine):
    machine.daemon("--all-users", prefix=["setpriv", "--bounding-set=-all", "--inh-caps=-all"])
    # It writes 1 MiB every 10 ms or more.
    script = """
import time
print("ok", flush=True)
with open("/dev/null", "wb") as sink:
    while sink.write(bytes(1 << 20)):
        time.sleep(0.01)
"""
    machine.job(command=[DEBIAN, "-c", script])
    machine.await_processes(1)
    session = machine.capture("1500ms")
    rates = [event.stats["value"] for event in session.space.events("writes (MiB/s)")]
    assert rates and 0 < sum(rates) / len(rates) < 150
    assert "counters" not in " ".join(session.hosts[0].get("notes", []))
