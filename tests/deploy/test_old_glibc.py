"""The agent and the programs are built on a recent glibc, and must run on 2.28."""

import re

import pytest
from installations import expect_it_works_on_glibc_2_28, output
from rig import AGENT, PLANETRACE, PLANETRACED

GLIBC_LIBRARIES = r"lib(c|dl|m|pthread)\.so\.\d|ld-linux-.*"


@pytest.mark.unsanitized
@pytest.mark.parametrize("file", [AGENT, PLANETRACE, PLANETRACED], ids=lambda file: file.name)
def test_it_asks_for_nothing_but_glibc_2_28(file):
    symbols = re.findall(r"\(GLIBC_2\.(\d+)[.\d]*\) +(\S+)", output("objdump", "-T", file))
    newer = [f"{name} (2.{minor})" for minor, name in symbols if int(minor) > 28]
    assert symbols and not newer, f"too new for glibc 2.28, see deploy/old_glibc/: {newer}"
    headers = output("objdump", "-p", file)
    assert not re.search("RUNPATH|RPATH|GLIBC_ABI|GLIBC_PRIVATE", headers)
    for library in re.findall(r"NEEDED +(\S+)", headers):
        assert re.fullmatch(GLIBC_LIBRARIES, library), "link it by add_dependency_group"


@pytest.mark.slow
def test_daemon_client_and_job_work_on_glibc_2_28(rig, image, conda_environment):
    expect_it_works_on_glibc_2_28(rig, image, conda_environment("glibc"))
