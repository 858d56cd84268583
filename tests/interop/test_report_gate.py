"""`report --fail-if-slower`, as a CI job sees it: exit codes, and the verdict in each format."""

import json
import random

import pytest
from foreign_profiles import kernel, span, write_trace


def run_of(rig, kernel_us, steps=30, spread=0.01):
    pick, events, at = random.Random(kernel_us), [], 0
    for step in range(steps):
        us = round(kernel_us * pick.lognormvariate(0, spread))
        events.append(span("user_annotation", f"ProfilerStep#{step}", at, us + 200))
        events.append(span("cuda_runtime", "cudaLaunchKernel", at + 5, 5, correlation=step + 1))
        events.append(kernel("gemm <b>", at + 100, us, step + 1))
        at += us + 200
    return write_trace(rig.new_path("run.json"), events or [span("cpu_op", "aten::mm", 0, 5)])


def gate(rig, new, old, *flags, limit="5%"):
    return rig.client("report", new, "--baseline", old, "--fail-if-slower", limit, *flags)


def test_slower_run_fails_and_names_what_grew_in_every_format(rig):
    old, new = run_of(rig, 1000), run_of(rig, 1240)
    for flags in ([], ["--view", "ops"], ["-f", "csv"], ["-f", "html"], ["-o", rig.folder / "r"]):
        result = gate(rig, new, old, *flags)
        assert result.returncode == 4 and "gate: Slower: steps take" in result.stderr
        assert "a step in the kernel gemm <b>" in result.stdout + result.stderr
    verdict = json.loads(gate(rig, new, old, "-f", "json").stdout)["gate"]
    (job,) = verdict["jobs"]
    assert (verdict["verdict"], verdict["limit"], job["steps"]) == ("slower", 0.05, 30)
    assert job["change"] == pytest.approx(0.2, abs=0.01) and 0 < job["noise"] < 0.02
    (grown,) = [row for row in job["grew"] if row["view"] == "kernels"]
    assert grown["time_ns"] - grown["baseline_time_ns"] == pytest.approx(240_000, rel=0.05)
    assert gate(rig, new, old, limit="25").returncode == 0
    assert gate(rig, old, new).returncode == 0


def test_no_doubt_is_kept_quiet(rig):
    old = run_of(rig, 1000)
    same = gate(rig, run_of(rig, 1001), old)
    assert (same.returncode, same.stderr) == (0, "") and "Passed: " in same.stdout
    noisy = gate(rig, run_of(rig, 1100, spread=0.5), old)
    assert noisy.returncode == 0 and "Unclear: " in noisy.stderr
    for steps in (0, 3):
        for inputs in [(run_of(rig, 1000, steps), old), (old, run_of(rig, 1000, steps))]:
            result = gate(rig, *inputs)
            assert result.returncode == 1 and "Not compared: " in result.stderr


def test_partial_input_gives_3_unless_it_is_slower(rig):
    old = run_of(rig, 1000)
    for kernel_us, exit_code in ((1001, 3), (1500, 4)):
        new = run_of(rig, kernel_us)
        new.write_bytes(new.read_bytes()[:-500])
        assert gate(rig, new, old).returncode == exit_code


def test_wrong_usage(rig):
    old = run_of(rig, 1000)
    for limit in ("", "fast", "-5%", "0.05"):
        result = gate(rig, old, old, limit=limit)
        assert result.returncode == 2 and "--fail-if-slower" in result.stderr
    result = rig.client("report", old, "--fail-if-slower", "5%")
    assert result.returncode == 2 and "--baseline" in result.stderr
