import json
import os
import shutil
import subprocess

import pytest
from rig import BUILD, ROOT


def test_demo_captures_two_hosts_and_names_the_fault_that_it_planted(tmp_path):
    environment = {**os.environ, "PLANETRACE_BUILD": str(BUILD)}
    demo = subprocess.run(
        [ROOT / "deploy/demo", tmp_path], env=environment, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "xprof --logdir" in demo.stdout
    (manifest,) = tmp_path.glob("*/run1/session.json")
    hosts = json.loads(manifest.read_text())["hosts"]
    assert [(host["name"], host["status"]) for host in hosts] == [
        ("node-0", "complete"),
        ("node-1", "complete"),
    ]
    assert len(list(tmp_path.glob("*/logs/plugins/profile/*/node-?.xplane.pb"))) == 2
    verdict, *rest = demo.stdout.rpartition("$ planetrace why")[2].splitlines()[1:]
    assert verdict.startswith("Rank 2 on node-1 ") and "read_shard" in verdict, demo.stdout
    assert any(line.startswith("Mending it makes steps") for line in rest), demo.stdout


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_cuda_example_compiles(tmp_path):
    command = ["nvcc", "-o", tmp_path / "heat", ROOT / "docs/examples/heat.cu"]
    assert subprocess.run(command).returncode == 0
