"""A delay planted in one of several real ranks is found, and nothing is found without it."""

import sys
import time
from pathlib import Path

import pytest
from harness import wait_for
from reports import report, rows, view
from rig import PLANETRACE, ROOT

JOBS = Path(__file__).parent / "slow_rank"


def blamed(rig, session):
    """(rank, function) of each finding."""
    result = view(rig, "stragglers", session)
    assert sorted(row["rank"] for row in result["stragglers"]) == [0, 1, 2, 3]
    assert all(row["compared"] >= 10 for row in result["stragglers"])
    return [(f["rank"], f["causes"][0]["name"].split()[-1]) for f in result["findings"]]


@pytest.mark.parametrize("slow_rank, expected", [(2, [(2, "load_batch")]), (None, [])])
def test_plain_python(rig, slow_rank, expected):
    command = [sys.executable, JOBS / "plain_job.py", slow_rank]
    package = str(ROOT / "tracer/python/package")
    session = rig.record(*command, flags=["--python"], PYTHONPATH=package)
    assert session.exit_code == 0, session.result.stderr
    assert blamed(rig, session.folder) == expected


def test_two_pytorch_ranks_that_accumulate_with_two_optimizers(rig, frameworks_python):
    both_ranks = 'RANK=1 "$@" & RANK=0 "$@" && wait $!'
    command = [
        "sh",
        "-c",
        both_ranks,
        "sh",
        frameworks_python,
        JOBS / "accumulate.py",
        rig.folder,
        16,
        16,
    ]
    session = rig.record(*command, flags=["--torch"], WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    assert session.exit_code == 0, session.result.stderr
    steps = rows(rig, "steps", session.folder, "--each-step")
    # The first step begins where the first iteration ends.
    assert [(row["rank"], row["count"]) for row in rows(rig, "steps", session.folder)] == [
        (0, 31),
        (1, 31),
    ]

    def findings_in(first_step, last_step):
        start, end = (f"{steps[i]['start_ns']:.0f}ns" for i in (first_step, last_step))
        result = view(rig, "summary", session.folder, "--from", start, "--to", end)
        assert result["checked"][0].startswith("Stragglers: 2 processes at ")
        # A busy machine can make some steps slow.
        findings = [finding for finding in result["findings"] if finding["kind"] != "slow_steps"]
        # It can also keep the ranks from their cores, and the report then says so.
        findings = [finding for finding in findings if finding["cause"] != "cpu_contention"]
        return [(f["kind"], f.get("rank"), f["causes"][0]["name"].split()[-1]) for f in findings]

    assert findings_in(1, 14) == []
    assert findings_in(16, 30) == [("straggler", 1, "augment")]
    assert [f["rank"] for f in view(rig, "stragglers", session.folder)["findings"]] == [1]


def start_pytorch_job(rig, python, workers):
    """Four ranks on two hosts. Returns a function that captures them."""
    daemons = [rig.tcp_daemon(f"node-{i}") for i in range(2)]
    command = [PLANETRACE, "run", "--", python, JOBS / "train.py", rig.folder, workers]
    logs = []
    for rank in range(4):
        environment = {"RANK": str(rank), "WORLD_SIZE": "4", "GLOO_SOCKET_IFNAME": "lo"}
        logs.append(rig.start("rank", command, environment | daemons[rank // 2].environment)[1])
    wait_for(lambda: all("warm" in log.read_text() for log in logs), "the job", seconds=200)

    def capture(name, tracers=("--python", "--torch"), duration="4s"):
        hosts = [daemon.address for daemon in daemons]
        result = rig.client("capture", *hosts, "-d", duration, *tracers, "-o", rig.folder / name)
        assert result.returncode == 0, result.stderr
        return rig.folder / name

    return capture


@pytest.mark.slow
@pytest.mark.alone
def test_pytorch_with_gloo_on_two_hosts(rig, frameworks_python):
    capture = start_pytorch_job(rig, frameworks_python, workers=0)
    even = capture("even")
    assert blamed(rig, even) == []

    (rig.folder / "slow-2").touch()
    slow = capture("run1")
    assert blamed(rig, slow) == [(2, "read_shard")]
    assert "1. Rank 2 on node-1 holds up the others, in train.py" in report(rig, slow)
    assert rows(rig, "code", slow, "--show", r"conv2d \(gradient\)")[0]["count"] >= 20
    moved = rows(rig, "code", slow, "--baseline", even, "--rank", "2", "--show", "read_shard")
    assert moved[0]["mean_change_ns"] > 20e6

    (rig.folder / "slow-2").rename(rig.folder / "slow-0")
    assert blamed(rig, capture("default", [])) == [(0, "read_shard")]
    ((rank, scope),) = blamed(rig, capture("operators", ["--torch", "--no-samples"]))
    assert rank == 0 and "DataLoader" in scope

    (rig.folder / "stuck-3").touch()
    time.sleep(2)
    findings = view(rig, "stragglers", capture("hung"))["findings"]
    assert [(f["kind"], f["rank"]) for f in findings] == [("absent", 3)]
    assert findings[0]["causes"][0]["name"].endswith("read_shard")


@pytest.mark.slow
@pytest.mark.alone
def test_a_delay_inside_a_loader_worker(rig, frameworks_python):
    (rig.folder / "slow-1").touch()
    capture = start_pytorch_job(rig, frameworks_python, workers=1)
    assert blamed(rig, capture("run1", duration="8s")) == [(1, "read_shard")]
