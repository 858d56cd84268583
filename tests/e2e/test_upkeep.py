"""A daemon whose files are cleaned away, or that runs out of file descriptors."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import time

import pytest
from cluster import BEACON_JOB, capture_briefly
from harness import wait_for
from rig import PLANETRACED, cpu_seconds

NAMES = ["agent.sock", "client.sock", "daemon.lock", "spool"]


def names_in(daemon):
    return sorted(os.listdir(daemon.runtime_dir)) if daemon.runtime_dir.exists() else []


def while_stopped(daemon, change):
    daemon.process.send_signal(signal.SIGSTOP)
    change()
    daemon.process.send_signal(signal.SIGCONT)


def open_descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))


def limit_descriptors(daemon, count):
    hard = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)[1]
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (count, hard))


def test_a_removed_runtime_folder_comes_back_with_its_lock(rig, daemon):
    early = daemon.job(BEACON_JOB)
    while_stopped(daemon, lambda: shutil.rmtree(daemon.runtime_dir))
    wait_for(lambda: names_in(daemon) == NAMES, "the folder")
    late = daemon.job(BEACON_JOB)
    with daemon.capture() as session:
        early.do("write 3")
        late.do("write 4")
    assert (session.exit_code, len(session.space.events("numbered"))) == (0, 7)
    assert daemon.runtime_dir.stat().st_mode & 0o777 == 0o700
    second = [PLANETRACED, "--runtime-dir", daemon.runtime_dir, "--exit-with-stdin"]
    assert b"another planetraced" in subprocess.run(second, input=b"", capture_output=True).stderr
    assert "msg=restored" in daemon.log.read_text()


def test_single_files_come_back_and_none_grows_old(rig):
    spool = rig.new_path("spool")
    daemon = rig.daemon("--spool-dir", spool)
    kept = [daemon.runtime_dir / name for name in ("", "client.sock", "daemon.lock")]
    for path in kept:
        os.utime(path, (0, 0))
    wait_for(lambda: all(p.stat().st_atime > 0 < p.stat().st_mtime for p in kept), "fresh times")
    spool.rmdir()
    (daemon.runtime_dir / "agent.sock").unlink()
    daemon.job(BEACON_JOB, first=["beat 300"])
    wait_for(spool.exists, "the spool")
    assert capture_briefly(rig, **daemon.environment).exit_code == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_a_folder_that_another_user_has_made_meanwhile_is_left_alone(daemon):
    def hand_over():
        shutil.rmtree(daemon.runtime_dir)
        daemon.runtime_dir.mkdir()
        os.chown(daemon.runtime_dir, 61001, 61001)

    while_stopped(daemon, hand_over)
    wait_for(lambda: "belongs to another user" in daemon.log.read_text(), "the complaint")
    time.sleep(0.2)
    assert names_in(daemon) == []
    daemon.runtime_dir.rmdir()
    wait_for(lambda: names_in(daemon) == NAMES, "the folder")


def test_a_daemon_that_took_over_the_folder_keeps_it(rig):
    first = rig.daemon("--name", "first")

    def take_over():
        shutil.rmtree(first.runtime_dir)
        rig.daemon("--name", "second", "--runtime-dir", first.runtime_dir)

    while_stopped(first, take_over)
    wait_for(lambda: "another planetraced" in first.log.read_text(), "the complaint")
    first.process.terminate()
    assert first.process.wait() == 0 and names_in(first) == NAMES
    assert '"second"' in first.client("ps", "--json").stdout


def test_too_many_jobs_are_explained_to_the_client_and_wait_their_turn(rig):
    daemon = rig.tcp_daemon("a")
    daemon.job(BEACON_JOB, first=["beat 300"])
    limit_descriptors(daemon, open_descriptors(daemon) + 10)
    for _ in range(12):
        daemon.job(BEACON_JOB, first=["beat 300"], listed=False)
    wait_for(lambda: "out of file descriptors" in daemon.log.read_text(), "the complaint")
    for result in (daemon.client("ps"), capture_briefly(rig, daemon.address).result):
        assert result.returncode == 1 and "ulimit -n" in result.stderr, result.stderr
    limit_descriptors(daemon, 1000)
    wait_for(lambda: len(daemon.processes()) == 13, "the jobs")


def test_with_no_descriptor_at_all_it_neither_spins_nor_stays_deaf(rig):
    daemon = rig.tcp_daemon("a")
    host, port = daemon.address.split(":")
    limit_descriptors(daemon, open_descriptors(daemon) + 3)
    idle = [rig.enter_context(socket.create_connection((host, int(port)))) for _ in range(10)]
    job = daemon.job(BEACON_JOB, listed=False)
    wait_for(lambda: "out of file descriptors" in daemon.log.read_text(), "the complaint")
    used, began = cpu_seconds(daemon.process.pid), time.monotonic()
    for hosts in ([], [daemon.address]):
        reason = daemon.client("ps", "--timeout", "300ms", *hosts).stderr
        assert "out of file descriptors" in reason and "firewall" not in reason
    assert cpu_seconds(daemon.process.pid) - used < (time.monotonic() - began) / 4
    assert daemon.log.read_text().count("out of file descriptors") <= 2
    for one in idle:
        one.close()
    limit_descriptors(daemon, 1000)
    daemon.wait_until_listed(job.process.pid)
    assert rig.client("ps", daemon.address).returncode == 0
