"""The systemd unit and the Slurm example."""

import re
import shutil
import subprocess

from cluster import BEACON_JOB, Namespace, make_certificates
from harness import Session, wait_for
from pods import contained, needs_root, shared_folder, start_group, start_job
from rig import PLANETRACED, ROOT

UNIT = ROOT / "deploy/systemd/planetraced.service"
DROP_IN = ROOT / "deploy/systemd/read-processes.conf"


def test_systemd_accepts_the_unit_and_finds_it_hardened(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("ExecStart=planetraced", f"ExecStart={PLANETRACED}"))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and UNIT.name not in result.stderr
    # Its exposure, from 0 to 100.
    subprocess.run(
        ["systemd-analyze", "security", "--offline=yes", "--threshold=30", unit], check=True
    )

    (folder := tmp_path / f"{UNIT.name}.d").mkdir()
    shutil.copy(DROP_IN, folder)
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and UNIT.name not in result.stderr
    rights = subprocess.check_output(
        ["systemd-analyze", "security", "--offline=yes", unit], text=True
    )
    assert "Service may change UID/GID" in rights and "has ptrace() debugging" in rights
    assert "Service has no administrator privileges" in rights


@needs_root
def test_the_units_command_serves_each_user_their_own_jobs(rig, image):
    words = re.search(r"^ExecStart=(.*) \$PLANETRACED_FLAGS$", UNIT.read_text(), re.M)[1].split()
    runtime, work = shared_folder(rig, 0o755), shared_folder(rig, 0o777)
    shutil.copy(BEACON_JOB, work)
    cache = (shared_folder(rig, 0o700), "/var/cache/planetrace", False)
    mounts = [(image, "/usr/local", True), (runtime, "/run/planetrace", False)]
    umask = ["sh", "-c", 'umask 077; exec "$@"', "-"]
    _, log = start_group(rig, "daemon", contained([*umask, *words], 0, {}, [*mounts, cache]))
    wait_for(lambda: "msg=ready" in log.read_text(), "the daemon")

    def as_user(uid, *arguments):
        return contained(["planetrace", *arguments], uid, {}, [*mounts, (work, "/work", False)])

    for uid in (61001, 61002):
        start_job(rig, as_user(uid, "run", "--", "/work/beacon_job")).do("beat 1000")
    wait_for(lambda: subprocess.check_output(as_user(0, "ps")).count(b"beacon_job") == 2, "jobs")
    subprocess.run(as_user(61001, "capture", "-d", "500ms", "-o", "/work/session"), check=True)
    (process,) = Session(rig, work / "session").processes
    assert process["uid"] == 61001 and int(process["events"]) > 0


def test_the_slurm_example_prints_a_command_that_captures_it(rig, image, tmp_path, monkeypatch):
    tools = {
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
        "squeue": "echo localhost",
    }
    for name, script in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{image}/bin", prepend=":")
    monkeypatch.setenv("PLANETRACE_KEYS", str(make_certificates(tmp_path / "my keys")))
    monkeypatch.setenv("SLURM_JOB_ID", "4242")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    node = Namespace(rig, "--net")
    node.run("ip link set lo up")
    job = start_job(rig, [*node.prefix, ROOT / "deploy/slurm/train.sbatch", BEACON_JOB])
    command = job.process.stdout.readline().decode().strip().removeprefix("To capture: ")
    job.do("beat 1000")

    def run(command):
        return subprocess.run([*node.prefix, "bash", "-c", command], capture_output=True, text=True)

    wait_for(lambda: "beacon_job" in run(command.replace("capture", "ps", 1)).stdout, "the job")
    session = Session(rig, tmp_path / "session")
    assert run(f"{command} -d 500ms -o {session.folder}").returncode == 0
    assert session.space.events("beacon")
    job.finish()
    wait_for(lambda: "msg=stopping" in job.log.read_text(), "the daemon to stop")
    shutil.rmtree(re.search(r"runtime_dir=(\S+)", job.log.read_text())[1])
