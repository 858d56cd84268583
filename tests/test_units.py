"""Runs each GoogleTest of the build as a test of its own, so that a skipped one is shown."""

import json
import subprocess
import tempfile

import pytest
from rig import BUILD


def run_google_test(folder, *flags):
    """Returns its output, and the report's tests under their full names."""
    with tempfile.NamedTemporaryFile("r") as report:
        command = [BUILD / f"tests/{folder}_tests", f"--gtest_output=json:{report.name}", *flags]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace")
        assert result.returncode == 0, result.stdout
        suites = json.load(report)["testsuites"]
    return result.stdout, {
        f"{suite['name']}.{test['name']}": test for suite in suites for test in suite["testsuite"]
    }


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        (folder, name)
        for folder in ("proto", "tracer", "server", "client", "fuzz")
        for name in run_google_test(folder, "--gtest_list_tests")[1]
    ],
)
def test_unit(folder, name):
    output, tests = run_google_test(folder, f"--gtest_filter={name}")
    if tests[name]["result"] == "SKIPPED":
        pytest.skip(output.partition(": Skipped\n")[2].partition("\n")[0])
    assert tests[name]["result"] == "COMPLETED"
