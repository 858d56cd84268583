"""What every installation must be able to do, on this machine's glibc and on 2.28."""

import json
import os
import subprocess
from pathlib import Path

from cluster import make_certificates
from harness import Session, wait_for
from rig import BUILD, ROOT

HERE = Path(__file__).parent
HIDDEN = [word for folder in (BUILD.resolve(), ROOT) for word in ("--tmpfs", folder)]
# Runs a command where neither the checkout nor its build can be seen.
ELSEWHERE = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", *HIDDEN, "--chdir", "/"]


def output(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, **options)


def run(*command, **environment):
    words = [str(word) for word in command]
    return subprocess.run(words, env={**os.environ, **environment}, capture_output=True, text=True)


def expect_death_is_explained(rig, daemon, planetrace, job, *flags):
    """`planetrace` is a command. `job` takes some steps and kills itself. Returns the evidence."""
    rank = {"RANK": "0", "WORLD_SIZE": "1"}
    ended = run(*planetrace, "run", "--", *job, **daemon.environment, **rank)
    assert ended.returncode == 137, ended.stderr
    wait_for(lambda: not daemon.processes(), "the daemon to notice")
    session = Session(rig, rig.new_path("evidence"))
    why = run(*planetrace, "why", *flags, "-o", session.folder, "-f", "json", **daemon.environment)
    assert why.returncode == 3, why.stderr  # A killed job may have lost its last events.
    finding = json.loads(why.stdout)["findings"][0]
    assert (finding["kind"], finding["ranks"]) == ("died", [0])
    assert "SIGKILL" in run(*planetrace, "why", session.folder).stdout
    return session


def compile_for(sysroot, *arguments):
    libraries = sysroot / "usr/lib64"
    output("gcc", f"--sysroot={sysroot}", f"-B{libraries}", f"-L{libraries}", *arguments)


def old_machine(rig, sysroot, prefix):
    """Runs a command among only that glibc's files, the installation's and the test's."""
    (etc := rig.new_path("etc")).mkdir()
    (etc / "nsswitch.conf").write_text("hosts: files\npasswd: files\n")
    (etc / "hosts").write_text("127.0.0.1 old-host.test\n")
    (etc / "passwd").write_text(f"old-user:x:{os.getuid()}:{os.getgid()}::/:/bin/sh\n")
    return [
        *["bwrap", "--die-with-parent", "--ro-bind", sysroot / "lib64", "/lib64"],
        *["--ro-bind", etc, "/etc", "--bind", "/proc", "/proc", "--ro-bind", "/sys", "/sys"],
        *["--dev", "/dev", "--bind", "/tmp", "/tmp", "--bind", rig.folder, rig.folder],
        *["--ro-bind", prefix, prefix, "--chdir", "/", "--unsetenv", "USER"],
        # The loader then fails on any missing function, not only on those that get called.
        *["--setenv", "LD_BIND_NOW", "1"],
    ]


def expect_it_works_on_glibc_2_28(rig, prefix, conda_glibc):
    (sysroot,) = conda_glibc.glob("*-conda-linux-gnu/sysroot")
    job, nvml = rig.folder / "dying_job", rig.folder / "libnvidia-ml.so.1"
    agent = [f"-I{prefix}/include", prefix / "lib/libplanetrace.so"]
    compile_for(sysroot, HERE / "dying_job.c", *agent, "-o", job)
    compile_for(sysroot, HERE / "nvml_for_old_glibc.c", "-shared", "-fPIC", "-o", nvml)
    machine = old_machine(rig, sysroot, prefix)
    planetrace = [*machine, prefix / "bin/planetrace"]

    keys = make_certificates(rig.new_path("keys"))
    daemon = rig.tcp_daemon(
        *["old-host", "--history", "1min", "--tls-client-ca", keys / "ca.pem"],
        *["--tls-cert", keys / "daemon.pem", "--tls-key", keys / "daemon.key"],
        command=[*machine, prefix / "bin/planetraced"],
        LD_LIBRARY_PATH=str(rig.folder),
    )
    assert "driver glibc-2.28" in run(*planetrace, "doctor", "--all", **daemon.environment).stdout
    session = expect_death_is_explained(
        *[rig, daemon, planetrace, [job], daemon.address.replace("127.0.0.1", "old-host.test")],
        *["--tls-ca", keys / "ca.pem", "--tls-name", "planetrace"],
        *["--tls-cert", keys / "alice.pem", "--tls-key", keys / "alice.key"],
    )
    assert len(session.space.events("2.28")) == 5
    assert "old-user@" in daemon.log.read_text()

    # The parser of flags reports this one by a C++ exception.
    refused = run(*planetrace, "why", "--no-such-flag")
    assert refused.returncode == 2 and "--no-such-flag" in refused.stderr
