"""Each way of installing, used where neither the checkout nor its build can be seen."""

import os
import platform
import re
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from cluster import BEACON_JOB
from harness import Session
from installations import (
    ELSEWHERE,
    expect_death_is_explained,
    expect_it_works_on_glibc_2_28,
    output,
)
from rig import BUILD, ROOT

LINUX_ONLY = (
    r"sys/(epoll|eventfd|inotify|prctl|sendfile|signalfd|syscall|timerfd)\.h|<linux/"
    r"|\b(accept4|pipe2|memfd_create|fallocate|O_TMPFILE|SOCK_CLOEXEC|SO_PEERCRED)\b"
)
DYING_JOB = """
import os, time, planetrace
while not planetrace.enabled(planetrace.COARSE):
    time.sleep(0.01)
for number in range(5):
    with planetrace.step(number):
        time.sleep(0.02)
os.kill(os.getpid(), 9)
"""


def elsewhere(*command):
    return output(*ELSEWHERE, *command)


def expect_why_explains_a_job(rig, prefix, *python):
    daemon = rig.daemon("--history", "1min", command=[*ELSEWHERE, prefix / "bin/planetraced"])
    planetrace = [*ELSEWHERE, prefix / "bin/planetrace"]
    expect_death_is_explained(rig, daemon, planetrace, [*python, "-c", DYING_JOB])


def recorded(rig, prefix, *job):
    session = Session(rig, rig.new_path("session"))
    elsewhere(prefix / "bin/planetrace", "record", "-o", session.folder, "--", *job)
    return session.space


def expect_outside_project_is_captured(rig, prefix):
    project = shutil.copytree(ROOT / "docs/examples/cmake_project", rig.new_path("project"))
    elsewhere("cmake", "-GNinja", "-S", project, "-B", project, f"-DCMAKE_PREFIX_PATH={prefix}")
    elsewhere("cmake", "--build", project)
    assert len(recorded(rig, prefix, project / "traced_job").events("work")) == 10


def expect_tables_are_written(rig, *python):
    session, tables = ROOT / "tests/data/session-v1", rig.new_path("tables")
    output(*python, "-m", "planetrace.tables", session, "-o", tables)
    assert pq.read_table(tables / "events").num_rows > 0


def packed(generator, folder, pattern):
    output("cpack", "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", folder)
    (package,) = folder.glob(pattern)
    return package


def test_the_deb_explains_a_job_and_captures_a_project_that_links_it(rig, tmp_path):
    package = packed("DEB", tmp_path, "planetrace_*.deb")
    assert output("dpkg-deb", "--field", package, "Depends") == "libc6 (>= 2.28)\n"
    output("dpkg-deb", "--extract", package, tmp_path / "root")
    prefix = tmp_path / "root/usr"
    assert (prefix / "lib/systemd/system/planetraced.service").exists()
    assert "Apache License" in (prefix / "share/doc/planetrace/copyright").read_text()
    others = prefix / "share/doc/planetrace/third-party"
    assert "LESSER GENERAL PUBLIC LICENSE" in (others / "LGPL-3").read_text()
    assert re.search(r"elfutils \d", (others / "RELINKING").read_text())
    assert {"GPL-3", "libdw-dev", "libelf-dev"} <= {path.name for path in others.iterdir()}
    assert (prefix / "share/doc/planetrace/examples/read-processes.conf").exists()
    path = f"PYTHONPATH={prefix}/lib/python3/dist-packages"
    expect_tables_are_written(rig, "env", "-i", path, sys.executable)
    expect_why_explains_a_job(rig, prefix, "env", path, "/usr/bin/python3")
    expect_outside_project_is_captured(rig, prefix)


def test_the_tarball_works_wherever_it_is_unpacked(rig, tmp_path):
    (prefix := tmp_path / "anywhere").mkdir()
    output("tar", "-xf", packed("TGZ", tmp_path, "*.tar.gz"), "-C", prefix, "--strip-components=1")
    expect_outside_project_is_captured(rig, prefix)
    # The tutorial's job finds the Python package by itself.
    output(
        "env", "-i", "PATH=/usr/bin", prefix / "share/doc/planetrace/examples/launch", "none", "1"
    )


def test_the_client_uses_none_of_the_usual_linux_only_interfaces():
    sources = [path for folder in ("client", "proto") for path in (ROOT / folder).rglob("*.[ch]*")]
    assert sources
    for path in sources:
        unconditional = re.sub(r"(?s)#if.*?#e(lse|ndif)", "", path.read_text())
        assert not re.search(LINUX_ONLY, unconditional), path


COMPLETERS = {
    "bash": 'source "$1/bash-completion/completions/planetrace"; read -ra COMP_WORDS <<<"$2"; '
    '[[ $2 != *" " ]] || COMP_WORDS+=(""); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); '
    '_planetrace; echo "${COMPREPLY[@]}"',
    "zsh": 'fpath=($1/zsh/site-functions); autoload _planetrace; words=("${(@s: :)2}"); '
    "CURRENT=$#words; compadd() { echo ${(P)2} }; _files() { }; _planetrace",
    "fish": 'source $argv[2]/fish/vendor_completions.d/planetrace.fish; complete -C "$argv[3]"',
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(s, marks=pytest.mark.slow) for s in ("zsh", "fish"))]
)
def test_completion_offers_commands_flags_and_choices(image, tmp_path, shell):
    def offered(line):
        environment = {"PATH": f"{image}/bin:/usr/bin", "HOME": str(tmp_path / "home")}
        command = [shell, "-c", COMPLETERS[shell], shell, image / "share", f"planetrace {line}"]
        return set(output(*command, env=environment, cwd=tmp_path / "empty").split())

    (tmp_path / "empty").mkdir()
    assert offered("re") == {"record", "report"}
    assert offered("capture --sel") == {"--selector"}
    assert offered("run --nc") == offered("record --nccl") == {"--nccl-ends"}
    assert offered("export run1 --format ") >= {"xprof", "perfetto", "pprof"}
    assert offered("capture --selector ") == offered("run -- ls --pr") == set()


def committed_copy(folder):
    """A repository of the working tree, so that what is not committed yet is tested too."""
    for name in output("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
        output("git", *command, cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_pip_gives_the_programs_the_agent_and_the_package(rig, tmp_path, conda_environment, way):
    source, prefix = committed_copy(tmp_path / "source"), tmp_path / "venv"
    output("/usr/bin/python3", "-m", "venv", prefix)
    wanted = f"git+file://{source}"
    if way == "wheel":
        output(prefix / "bin/pip", "wheel", "--wheel-dir", tmp_path, source)
        # It gives the tag only if no file in the wheel needs more.
        tag, tools = f"manylinux_2_28_{platform.machine()}", Path(sys.executable).parent
        repair = ["auditwheel", "repair", "--only-plat", "--plat", tag, "--wheel-dir", tmp_path]
        output(*repair, *tmp_path.glob("*.whl"), env={"PATH": f"{tools}:{os.defpath}"})
        (wanted,) = tmp_path.glob(f"planetrace-*-py3-none-{tag}.whl")
    output(prefix / "bin/pip", "install", wanted)
    output(prefix / "bin/pip", "install", "planetrace[tables]")
    shutil.rmtree(source)

    job = "import planetrace\nwith planetrace.scope('work'): pass"
    assert len(recorded(rig, prefix, prefix / "bin/python", "-c", job).events("work")) == 1
    expect_why_explains_a_job(rig, prefix, prefix / "bin/python")
    expect_tables_are_written(rig, prefix / "bin/python")
    # Nothing of the launcher's interpreter reaches the job.
    state = ["sh", "-c", "grep SigIgn /proc/self/status; echo $LC_CTYPE"]
    assert output(prefix / "bin/planetrace", "run", "--", *state, env={}) == output(*state, env={})
    package = elsewhere(prefix / "bin/python", "-c", "import planetrace as p; print(p.__path__[0])")
    expect_outside_project_is_captured(rig, prefix / package.strip())
    if way == "wheel":
        expect_it_works_on_glibc_2_28(rig, prefix / package.strip(), conda_environment("glibc"))


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.timeout(3600)
def test_a_client_only_build_captures_another_host(rig, tmp_path):
    source, prefix = committed_copy(tmp_path / "source"), tmp_path / "prefix"
    for folder in (source / "server", *(source / "tracer").glob("*/")):
        if folder.is_dir() and folder.name not in ("abi", "launchers"):
            shutil.rmtree(folder)
    options = [f"-DPLANETRACE_{part}=OFF" for part in ("DAEMON", "AGENT", "STATIC")]
    options += ["-DCMAKE_UNITY_BUILD=ON", *os.environ.get("CMAKE_ARGS", "").split()]
    output("cmake", "-GNinja", "-B", "build", *options, cwd=source)
    output("cmake", "--build", "build", cwd=source)
    output("cmake", "--install", "build", "--prefix", prefix, cwd=source)
    assert [path.name for path in (prefix / "bin").iterdir()] == ["planetrace"]

    daemon = rig.tcp_daemon("far")
    daemon.job(BEACON_JOB).do("beat 1000")
    session = Session(rig, tmp_path / "session")
    output(
        prefix / "bin/planetrace", "capture", daemon.address, "-d", "500ms", "-o", session.folder
    )
    assert session.space.events("beacon")
