"""The pprof export, read back by `go tool pprof`."""

import re
import subprocess

import pytest
from foreign_profiles import JAX_SAMPLE, TORCH_SAMPLE, export, span, write_trace
from reports import rows

pytestmark = pytest.mark.slow


def top(path, sample_type):
    """(flat, cumulative) by function."""
    unit = [] if sample_type == "count" else ["-unit=ns"]
    flags = ["-top", "-nodefraction=0", f"-sample_index={sample_type}", *unit]
    result = subprocess.run(["go", "tool", "pprof", *flags, path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    lines = re.findall(r"^ *(\d+)\w* +\S+% +\S+% +(\d+)\w* +\S+% +(.*)$", result.stdout, re.M)
    return {name: (int(flat), int(cumulative)) for flat, cumulative, name in lines}


def test_counts_host_time_and_device_time(rig, tmp_path):
    profile = export(rig, "pprof", write_trace(tmp_path / "gpu.json"), name="code.pb.gz")
    forward, gradient = "train:forward", "train:forward (gradient)"
    for sample_type, expected in (
        ("count", {forward: 4, gradient: 4}),
        ("host_time", {forward: 800_000, gradient: 200_000}),
        ("device_time", {forward: 480_000, gradient: 800_000, "(no Python frame)": 600_000}),
    ):
        assert {name: flat for name, (flat, _) in top(profile, sample_type).items()} == expected


def test_a_real_trace_matches_the_code_view(rig):
    functions = top(export(rig, "pprof", TORCH_SAMPLE), "host_time")
    code = rows(rig, "code", TORCH_SAMPLE)
    assert functions["torch_train:<module>"] == (code[0]["self_ns"], code[0]["total_ns"])
    assert sum(flat for flat, _ in functions.values()) == sum(row["self_ns"] for row in code)
    assert "<built-in function linear> (gradient)" in functions


def test_scopes_stand_in_for_missing_python_frames(rig):
    (train,) = rows(rig, "scopes", JAX_SAMPLE, "--show", "^train$")
    functions = top(export(rig, "pprof", JAX_SAMPLE), "host_time")
    assert functions["train"][1] == pytest.approx(train["total_ns"], abs=50)


def test_frames_past_the_depth_limit_keep_their_time(rig, tmp_path):
    depth = 3000
    calls = [span("python_function", "r.py(1): down", i, 2 * (depth - i) + 5) for i in range(depth)]
    calls.append(span("python_function", "r.py(9): leaf", depth, 5))
    profile = export(rig, "pprof", write_trace(tmp_path / "deep.json", calls))
    assert top(profile, "count") == {"r:down": (depth, depth + 1), "r:leaf": (1, 1)}
    assert top(profile, "host_time")["r:down"] == (2000 * depth, 2000 * depth + 5000)
