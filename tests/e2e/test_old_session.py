"""A session that a release has stored must open whole in every later one."""

import collections
import csv
import json
import shutil

from harness import Session
from reports import report
from rig import ROOT


def test_version_1_opens_whole(rig, tmp_path):
    session = Session(rig, shutil.copytree(ROOT / "tests/data/session-v1", tmp_path / "old"))
    assert rig.client("report", session.folder).returncode == 0

    assert len(session.space.events()) == sum(int(p["events"]) for p in session.processes) == 87
    assert collections.Counter(event.name for event in session.device_events()) == {
        "gemm(float*)": 6,
        "MemcpyHToD": 3,
        "Memset": 3,
        "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)": 3,
        "Context Sync": 3,
        "MemoryAlloc": 1,
        "MemoryFree": 1,
    }
    typed = session.space.events("typed")[0]
    assert (typed.start_ps, typed.duration_ps) == (14913226000, 13214000)
    assert typed.stats == {"int": -3, "uint": 4, "real": 0.5, "text": "a,b"}
    kernel = session.device_events("gemm(float*)")[-1]
    assert (kernel.start_ps, kernel.duration_ps, kernel.stats["step_num"]) == (
        73173467000,
        5000000,
        2,
    )
    assert session.space.events("hangs")[0].stats == {"cut": "stop"}


def test_version_2_opens_whole_with_its_summaries(rig):
    """A simulated job, of which the daemons summed up 24 ranks and sent the events of 8."""
    folder = ROOT / "tests/data/session-v2"
    summary = json.loads(report(rig, folder, "--format", "json"))
    assert (summary["events"], summary["samples"], summary["missing"]) == (21_542, 8_666, [])
    first = summary["findings"][0]
    assert (first["kind"], first["ranks"], first["cause"]) == ("straggler", [7], "gpu")
    steps = report(rig, folder, "--view", "steps", "--format", "csv")
    rows = {row["process"]: row for row in csv.DictReader(steps.splitlines())}
    assert [row["count"] for row in rows.values()] == ["8"] * 24
    assert round(float(rows["rank 23"]["total_ns"]) / 1e6) == 845  # Only a summary has it.
