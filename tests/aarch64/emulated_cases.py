"""Only tests/aarch64/run collects these, since they need its build."""

import os
import re
import subprocess

import pytest
from harness import Session
from rig import AGENT, BUILD, SCRIPTED_JOB

PROGRAMS = [BUILD / f"programs/{name}.aarch64" for name in ("planetrace", "planetraced")]
UNIT_TESTS_LEFT_OUT = [
    "ProcessStat.ReadsThisProcess",  # qemu makes up /proc/self/stat.
    "Sampler.FollowsAnotherProcessUntilItEnds",  # /proc has the host's numbers of system calls.
]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("page_bytes", ["4096", "65536"])
def test_the_agents_unit_tests_pass(page_bytes):
    command = [BUILD / "tests/tracer_tests", f"--gtest_filter=-{':'.join(UNIT_TESTS_LEFT_OUT)}"]
    assert subprocess.run(command, env={**os.environ, "QEMU_PAGESIZE": page_bytes}).returncode == 0


@pytest.mark.parametrize("file", [AGENT, *PROGRAMS], ids=lambda file: file.name)
def test_it_loads_on_glibc_2_28_and_with_pages_of_64_kib(file):
    headers = subprocess.check_output(["aarch64-linux-gnu-objdump", "-p", file], text=True)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
    assert min(map(int, re.findall(r"LOAD .* align 2\*\*(\d+)", headers))) >= 16


def test_the_emulated_programs_record_a_job_by_the_counter(rig):
    session = Session(rig, rig.new_path("session"))
    command = [BUILD / "programs/planetrace", "record", "-o", session.folder, "--"]
    environment = {**os.environ, "PLANETRACE_CLOCK": ""}
    subprocess.run([*command, SCRIPTED_JOB, "known 2 10"], env=environment, check=True)
    assert len(session.space.events("outer")) == len(session.space.events("inner")) == 20
