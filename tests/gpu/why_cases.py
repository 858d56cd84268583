"""Cases in which `planetrace why` must name the one trouble of an unmodified PyTorch job."""

import json
import time

from feature_cases import do_together, one_card_settings
from harness import Job, Rig, expect

HISTORY_SECONDS = 6
# Enough to reach the trouble, and then to stand still for longer than any pause.
STANDSTILL_SECONDS = 15


def _start(rig: Rig, trouble: str, ranks: int) -> list[Job]:
    rig.daemon_flags = ["--history", "5min"]
    command = [*rig.machine.framework_job("torch", script="trouble"), trouble]
    if ranks == 1:
        return [rig.job(command)]
    # Ranks with the same meeting point are one job. They meet through a file, so it is not used.
    settings = one_card_settings(rig) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    jobs = [
        rig.job(command, NCCL_HOSTID=f"host{rank}", RANK=str(rank), WORLD_SIZE="2", **settings)
        for rank in range(ranks)
    ]
    do_together(jobs, [f"join {rig.machine.scratch}/store-{jobs[0].process.pid}"] * ranks)
    return jobs


def _ask_why(rig: Rig, trouble: str, ranks: int = 1, seconds: int = HISTORY_SECONDS) -> list[dict]:
    """Returns the findings, and keeps the evidence and the text."""
    for job in _start(rig, trouble, ranks):
        job.do("run")
    time.sleep(seconds)
    evidence = rig.folder / "evidence"
    result = rig.client("why", "--format", "json", "-o", evidence)
    expect(result.returncode in (0, 3), f"why exited with {result.returncode}: {result.stderr}")
    (rig.folder / "why.txt").write_text(result.stderr + rig.client("why", evidence).stdout)
    return json.loads(result.stdout)["findings"]


def _expect_first(findings: list[dict], naming: str = "", **expected: object) -> str:
    expect(findings, "there is no finding")
    first = findings[0]
    found = {key: first.get(key) for key in expected}
    expect(found == expected, f"the first finding has {found}: {first['summary']}")
    expect(naming in json.dumps(first), f"{naming} is not in the finding: {first['summary']}")
    return first["summary"]


def why_healthy(rig: Rig) -> None:
    """A job that keeps its GPU busy has no finding."""
    findings = _ask_why(rig, "none")
    expect(not findings, f"it has {[finding['summary'] for finding in findings]}")


def why_ahead(rig: Rig) -> None:
    """Nor has one that queues its work far ahead of the GPU."""
    findings = _ask_why(rig, "ahead")
    expect(not findings, f"it has {[finding['summary'] for finding in findings]}")


def why_healthy_ranks(rig: Rig) -> None:
    """Of two equal ranks on NCCL, neither is blamed."""
    blaming = [one["summary"] for one in _ask_why(rig, "none", ranks=2) if one["ranks"]]
    expect(not blaming, f"it has {blaming}")


def why_loader(rig: Rig) -> str:
    """A slow loader is named, with its worker's function."""
    return _expect_first(_ask_why(rig, "loader"), "decode_image", kind="data_loading")


def why_small_kernels(rig: Rig) -> str:
    """A GPU that waits for launches is found idle."""
    return _expect_first(_ask_why(rig, "small_kernels"), kind="gpu_idle", cause="code")


def why_copies(rig: Rig) -> str:
    """Copies that nothing overlaps are found."""
    return _expect_first(_ask_why(rig, "copies"), kind="exposed_copies")


def why_slow_rank(rig: Rig) -> str:
    """The slow one of two ranks is named, with its function."""
    findings = _ask_why(rig, "slow_rank", ranks=2)
    return _expect_first(findings, "tokenize_on_one_rank", kind="straggler", ranks=[1])


def why_absent_rank(rig: Rig) -> str:
    """The rank that the other waits for in NCCL is named, with its function."""
    findings = _ask_why(rig, "absent_rank", ranks=2, seconds=STANDSTILL_SECONDS)
    return _expect_first(findings, "wait_for_storage", kind="absent", ranks=[1])


def why_killed_rank(rig: Rig) -> str:
    """The rank that was killed is named, and not the one that lost its peer."""
    findings = _ask_why(rig, "killed_rank", ranks=2, seconds=STANDSTILL_SECONDS)
    return _expect_first(findings, "SIGKILL", kind="died", ranks=[1])


def why_endless_kernel(rig: Rig) -> str:
    """A job whose kernel does not end is stalled."""
    findings = _ask_why(rig, "endless_kernel", seconds=STANDSTILL_SECONDS)
    return _expect_first(findings, kind="stalled")


def why_out_of_memory(rig: Rig) -> str:
    """A death for lack of GPU memory has that cause."""
    return _expect_first(_ask_why(rig, "out_of_memory"), kind="died", cause="memory")


def why_bad_index(rig: Rig) -> str:
    """A death by an assertion in a kernel has CUDA's message, and is no fault of the GPU."""
    findings = _ask_why(rig, "bad_index")
    return _expect_first(findings, "device-side assert", kind="died", cause="code")
