"""Two jobs on one node, with stand-ins for Slurm's tools. tests/deploy has the real Slurm."""

import concurrent.futures
import json
import os

import grpc
import pytest
from cluster import BEACON_JOB, capture_briefly, make_certificates, recall, reread, start_capture
from harness import wait_for
from pythons import DEBIAN

SQUEUE = """
case "$*" in
  *--jobs=7) echo 'node[1]|7|7';;
  *--jobs=70) echo 'node1|70|70';;
  *--jobs=9) printf '|9|9_[3-5]\\nnode1|7|9_1\\nnode1|70|9_2\\n';;
  *--states=all*--jobs=5) echo 'node1|5|5';;
  *--jobs=5 | *--jobs=4) ;;
  *) echo 'Invalid job id specified' >&2; exit 1;;
esac
"""
SACCT = """
case "$*" in
  *--jobs=6) echo 'node1|6|6';;
  *--jobs=4) echo 'None assigned|4|4';;
esac
"""


@pytest.fixture(autouse=True)
def slurm_tools(tmp_path, monkeypatch):
    tools = {"squeue": SQUEUE, "sacct": SACCT, "sinfo": "echo 'node1|127.0.0.1'"}
    for name, script in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


def of_job(job, address):
    return ["--slurm-job", job, "--port", address.split(":")[1]]


def listed(rig, *flags):
    (host,) = json.loads(rig.client("ps", "--json", *flags).stdout)["hosts"]
    return {process["pid"] for process in host["processes"]}


def pids(session):
    return {process["pid"] for process in session.processes}


def test_only_the_named_job_is_listed_captured_and_recalled(rig):
    daemon = rig.tcp_daemon("node1", "--history", "1min")
    named, other = (daemon.job(SLURM_JOB_ID=job).process for job in ("7", "70"))
    daemon.job()
    flags = of_job("7", daemon.address)
    assert listed(rig, *flags) == pids(capture_briefly(rig, *flags)) == {named.pid}

    assert listed(rig, *of_job("9_*", daemon.address)) == {named.pid, other.pid}
    assert listed(rig, *of_job("7,70", daemon.address)) == {named.pid, other.pid}
    result = rig.client("ps", *of_job("9", daemon.address))
    assert result.returncode == 2 and "--slurm-job 9_1, or all, as '9_*'" in result.stderr

    for process in (named, other):
        process.kill()
        process.wait()
    wait_for(lambda: len(daemon.processes()) == 1, "the daemon to notice")
    assert pids(recall(rig, "1min", *flags)) == {named.pid}


def test_a_job_that_has_ended_is_recalled_while_squeue_or_sacct_knows_its_nodes(rig):
    daemon = rig.tcp_daemon("node1", "--history", "1min")
    processes = {job: daemon.job(SLURM_JOB_ID=job).process for job in "56"}
    for process in processes.values():
        process.kill()
        process.wait()
    wait_for(lambda: not daemon.processes(), "the daemon to notice")
    for job, process in processes.items():
        assert pids(recall(rig, "1min", *of_job(job, daemon.address))) == {process.pid}
    errors = {job: rig.client("ps", *of_job(job, daemon.address)).stderr for job in "346"}
    assert "Invalid job id" in errors["3"] and "neither squeue nor sacct" in errors["3"]
    assert "it is pending" in errors["4"]
    assert "job 6 is not running" in errors["6"] and "Invalid" not in errors["6"]


def test_fetch_checks_a_certificate_against_the_nodes_name(rig, tmp_path):
    keys = make_certificates(tmp_path)  # For the name planetrace.
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 'planetrace|7|7'\n")
    (tmp_path / "sinfo").write_text("#!/bin/sh\necho 'planetrace|127.0.0.1'\n")
    serve = ["--tls-cert", keys / "daemon.pem", "--tls-key", keys / "daemon.key"]
    trust = ["--tls-ca", keys / "ca.pem"]
    daemon = rig.tcp_daemon("other-name", *serve)
    job = daemon.job(BEACON_JOB, SLURM_JOB_ID="7")
    session = start_capture(rig, *of_job("7", daemon.address), *trust, "-d", "3s")
    job.do("write 100")
    session.process.kill()
    session.process.wait()
    result = rig.client("fetch", session.folder, *trust)
    assert result.returncode == 0, result.stderr
    assert len(reread(session).space.events("numbered")) == 100
    assert reread(session).hosts[0]["address"] == f"planetrace@{daemon.address}"


def test_processes_with_no_agent_are_told_apart(rig):
    daemon = rig.tcp_daemon("node1")
    command = [DEBIAN, "-c", "import time; print('up', flush=True); time.sleep(600)"]
    started = [rig.start("plain", command, {"SLURM_JOB_ID": job}) for job in ("7", "70")]
    wait_for(lambda: all(log.read_text() for _, log in started), "Python")
    assert listed(rig, "--all", *of_job("70", daemon.address)) & {p.pid for p, _ in started} == {
        started[1][0].pid
    }


def test_a_missing_rank_of_the_job_makes_the_capture_partial(rig):
    daemon = rig.tcp_daemon("node1")
    daemon.job(SLURM_JOB_ID="7", RANK="0", WORLD_SIZE="2")
    session = capture_briefly(rig, *of_job("7", daemon.address))
    assert session.exit_code == 3 and "rank 1" in session.result.stderr


def test_requests_name_a_protocol_that_a_daemon_without_the_filter_refuses(rig):
    versions = []

    def refuse(request, context):
        versions.append(request[:2])
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, "upgrade the daemon")

    older = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    methods = dict.fromkeys(
        ["ListProcesses", "Prepare"], grpc.unary_unary_rpc_method_handler(refuse)
    )
    service = grpc.method_handlers_generic_handler("planetrace.v1.Profiler", methods)
    older.add_generic_rpc_handlers([service])
    address = f"127.0.0.1:{older.add_insecure_port('127.0.0.1:0')}"
    older.start()
    rig.callback(older.stop, None)
    for command in ("ps", "doctor", "stacks", "why", f"capture -o {rig.new_path('session')}"):
        result = rig.client(*command.split(), *of_job("7", address))
        assert result.returncode == 1 and "upgrade the daemon" in result.stdout + result.stderr
    assert set(versions) == {b"\x08\x02"}
    rig.client("ps", address)
    assert versions[-1] == b"\x08\x01"
