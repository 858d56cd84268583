"""tests/gpu/run, as far as it goes with no GPU."""

import os
import shutil
import subprocess
import tarfile

import pytest
from machine import Machine, Skip
from rig import BUILD, FAKES, ROOT

QUICK = ["record", "fixtures", "nccl"]
SLOW = ["counts", "graph", "teardown_graph", "teardown", "long_kernel", "stop_in_kernel"]
SLOW += ["building_graph", "overlap", "nccl_ends", "stream_ids", "visible_devices", "peer_copy"]
SLOW += ["full_memory", "nvml", "gpm", "faults", "python_calls", "report"]


def run_suite(*arguments, root=ROOT, **environment):
    flags = ["--bin", BUILD / "bin"] if root == ROOT else []
    command = [root / "tests/gpu/run", *flags, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    "cases", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)], ids=["quick", "slow"]
)
def test_cases_pass_on_the_stand_in_in_their_own_order(tmp_path, cases):
    result = run_suite("--stand-in", FAKES, "--out", tmp_path / "out", *reversed(cases))
    assert result.returncode == 0, result.stdout + result.stderr
    with tarfile.open(tmp_path / "out.tar.gz") as archive:
        summary = archive.extractfile("out/summary.txt").read().decode().splitlines()
        assert {"out/machine.txt", f"out/{cases[0]}"} <= set(archive.getnames())
    assert [line.split()[:2] for line in summary[:-1]] == [["PASS", case] for case in cases]


def test_run_in_which_every_case_is_skipped_fails(tmp_path):
    result = run_suite("--out", tmp_path / "out", CUDA_VISIBLE_DEVICES="")
    assert "\n0 passed, 0 failed, " in result.stdout and "needs 1 GPU" in result.stdout
    assert result.returncode == 1


def test_cuda_sources_compile(tmp_path):
    machine = Machine(tmp_path)
    try:
        workload = machine.build_workload("sm_90")
    except Skip as reason:
        pytest.skip(str(reason))
    assert b"_Z4Spiny" in workload.read_bytes()


@pytest.mark.slow
def test_the_bundle_runs_where_it_is_unpacked(tmp_path):
    assert run_suite("--bundle", tmp_path / "suite.tar.gz").returncode == 0
    shutil.unpack_archive(tmp_path / "suite.tar.gz", tmp_path)
    root = tmp_path / "planetrace-gpu-suite"
    result = run_suite("--stand-in", FAKES, "--out", tmp_path / "out", "record", "nvml", root=root)
    assert "2 passed" in result.stdout, result.stdout + result.stderr
