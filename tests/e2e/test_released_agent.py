"""An agent lives as long as its job, so the daemon must capture those of earlier releases."""

import json
import subprocess

import pytest
from harness import Job
from pythons import DEBIAN, function_of, script
from rig import BUILD, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RELEASES = ["8b17e49", "c2971ca", "3665b3f"]
JOB = """
import sys
import planetrace

def work():
    with planetrace.scope("outer"), planetrace.scope("detail", level=planetrace.DETAIL):
        pass

for line in sys.stdin:
    print("ok", eval(line), flush=True)
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    """The folder of that commit's source, with its agent built in `build`."""
    folder = BUILD / f"release-{request.param}"
    if not (folder / "build/lib/libplanetrace.so").exists():
        archive = subprocess.run(["git", "-C", ROOT, "archive", request.param], capture_output=True)
        if archive.returncode != 0:
            pytest.skip(f"this checkout's history lacks {request.param}")
        folder.mkdir(exist_ok=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        options = ["-DPLANETRACE_CLIENT=OFF", "-DPLANETRACE_DAEMON=OFF", "-DCMAKE_UNITY_BUILD=ON"]
        subprocess.run(["cmake", "-B", "build", "-GNinja", *options], cwd=folder, check=True)
        subprocess.run(["ninja", "-C", "build", "agent"], cwd=folder, check=True)
    return folder


def test_its_job_is_captured_and_a_second_capture_gets_what_it_can(daemon, release):
    environment = {
        **daemon.environment,
        "LD_PRELOAD": str(release / "build/lib/libplanetrace.so"),
        "PYTHONPATH": str(release / "tracer/python/package"),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process, _ = daemon.rig.start("job", [DEBIAN, script(daemon.rig, JOB)], environment, **pipes)
    job = Job(process)
    daemon.wait_until_listed(process.pid)
    assert "build/lib/libplanetrace.so" in job.do(
        f"[m for m in open('/proc/self/maps') if '{release}' in m]"
    )

    for flags in (["--python"], ["--level", "3"]):
        with daemon.capture(*flags) as session:
            job.do("work()")
            second = daemon.client("capture", "-d", "50ms", "-o", daemon.rig.new_path("session"))
            job.do("work()")
        session.expect_complete()
        functions = [function_of(event) for event in session.space.events()]
        expected = (2, 0, 2) if flags == ["--python"] else (2, 2, 0)
        assert tuple(map(functions.count, ["outer", "detail", "work"])) == expected
        # Neither agent takes samples, so the daemon reads those from outside.
        assert int(session.processes[0]["samples"]) > 0
        if release.name.endswith("8b17e49"):
            assert second.returncode == 3 and "only one at a time" in second.stderr
        else:
            assert second.returncode == 0, second.stderr
    job.finish()


def test_its_slurm_job_is_told_from_another(rig, release, tmp_path):
    (tmp_path / "squeue").write_text("#!/bin/sh\necho '127.0.0.1|7|7'\n")
    (tmp_path / "squeue").chmod(0o755)
    daemon = rig.tcp_daemon("node")
    agent = str(release / "build/lib/libplanetrace.so")
    wait = [DEBIAN, "-c", "input()"]
    named, _ = (daemon.job(*wait, PLANETRACE_AGENT=agent, SLURM_JOB_ID=job) for job in "78")
    flags = ["--slurm-job", "7", "--port", daemon.address.split(":")[1]]
    (host,) = json.loads(rig.client("ps", "--json", *flags, PATH=str(tmp_path)).stdout)["hosts"]
    assert [process["pid"] for process in host["processes"]] == [named.process.pid]


def test_an_environment_that_blocks_does_not_hold_up_the_daemon(rig, release, tmp_path):
    daemon = rig.daemon("--host-root", tmp_path)
    # Reading a FIFO waits, as reading the environment of a stuck process does.
    start = """mkdir -p "$0/$$" && cp /proc/$$/stat "$0/$$" && mkfifo "$0/$$/environ" &&
        LD_PRELOAD=$1 exec "$2" -c 'input()'"""
    command = ["sh", "-c", start, tmp_path / "proc", release / "build/lib/libplanetrace.so", DEBIAN]
    environment = {**daemon.environment, "LD_PRELOAD": ""}
    process, _ = rig.start("job", command, environment, stdin=subprocess.PIPE)
    daemon.wait_until_listed(process.pid)
    assert [one["pid"] for one in daemon.processes()] == [process.pid]
