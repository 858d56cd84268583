"""Cases for what a capture has beside CUPTI's records: NCCL, NVML, Python calls and the report."""

import json
import time

from cuda_cases import SPIN, TICK
from harness import GPU_PLANE, Job, Rig, expect

COLLECTIVES = ["broadcast 256 1", "allreduce 256 2", "allgather 256 1", "alltoall 256 1", "sync"]


def _do_together(ranks: list[Job], lines: list[str]) -> None:
    """Gives each rank its line, before waiting for any."""
    for job, line in zip(ranks, lines, strict=True):
        job.send(line)
    for job, line in zip(ranks, lines, strict=True):
        job.await_answer(line)


def nccl(rig: Rig) -> str:
    """Two ranks on one card: each collective's kernel has its name, size and a number in common."""
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    settings = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"}
    settings |= {"CUDA_VISIBLE_DEVICES": rig.machine.gpus[0]} if rig.machine.gpus else {}
    settings |= {"WORKLOAD_NCCL": rig.machine.nccl}
    workload = [rig.machine.workload]
    ranks = [rig.job(workload, NCCL_HOSTID=f"host{rank}", **settings) for rank in range(2)]
    file = rig.machine.scratch / "nccl-id"
    _do_together(ranks, [f"comm 1 rank={rank} ranks=2 file={file}" for rank in range(2)])
    for line in COLLECTIVES:
        _do_together(ranks, [line] * 2)
    with rig.capture() as session:
        for line in COLLECTIVES:
            _do_together(ranks, [line] * 2)
    session.expect_complete()

    kernels = sorted(session.kernels(), key=lambda kernel: kernel.start_ps)
    keys = ("collective", "collective_bytes", "comm_id", "collective_seq")
    first, second = (
        [tuple(map(k.stats.get, keys)) for k in kernels if k.stats.get("comm_rank") == rank]
        for rank in range(2)
    )
    expected = [("Broadcast", 1024), ("AllReduce", 1024), ("AllReduce", 1024)]
    expected += [("AllGather", 2048), ("AllToAll", 2048)]
    expect([one[:2] for one in first] == expected, f"rank 0 has {first}: {session.notes}")
    expect(first == second, f"rank 0 has {first}, and rank 1 {second}")
    numbers = [one[3] for one in first]
    expect(numbers[1:4] == [2, 3, 1], f"the sequence numbers are {numbers}")
    return f"sequence numbers {numbers}"


def nvml(rig: Rig) -> str:
    """NVML's counters are on the plane of the card that did the work, and are plausible."""
    job = rig.job([rig.machine.workload])
    with rig.capture() as session:
        job.do(f"kernel {SPIN} 1 ns=1500000000", "sync")
    job.finish()
    (plane,) = session.space.planes_starting(GPU_PLANE)
    expect(len(session.kernels()) == 1, "the kernel is missing")
    limits = {"memory used (MiB)": (1, 1e6), "power (W)": (5, 3000), "temperature (C)": (5, 110)}
    if not plane.stats["gpu_uuid"].startswith("MIG"):
        limits["utilization (%)"] = (50, 100)
    peaks = {}
    for name, (low, high) in limits.items():
        peaks[name] = max((event.stats["value"] for event in plane.events(name)), default=0)
        expect(low <= peaks[name] <= high, f"{name} peaks at {peaks[name]}")
    return ", ".join(f"{name} {value:g}" for name, value in peaks.items())


def python_calls(rig: Rig) -> None:
    """--python has each call of a job that uses CUDA, beside CUPTI."""
    job = rig.job(rig.machine.python_job())
    with rig.capture("--python") as session:
        job.do(*["count"] * 5)
    job.finish()
    session.expect_complete()
    calls = [event for event in session.space.events() if "count_devices" in event.name]
    expect(len(calls) == 5, f"5 calls gave {len(calls)} events")


def report(rig: Rig) -> str:
    """`report` has a job's steps, and its kernels' time as they were launched."""
    job = rig.job([rig.machine.workload])
    with rig.capture() as session:
        for step in range(8):
            job.do(f"push train#step_num={step}#", f"kernel {SPIN} 1 ns=50000000")
            job.do(f"kernel {TICK} 10", "sync", "pop")
            time.sleep(0.01)
    job.finish()
    session.expect_complete()
    result = rig.client("report", session.folder, "--view", "kernels", "--format", "json")
    expect(result.returncode == 0, f"report exited with {result.returncode}: {result.stderr}")
    (rig.folder / "report.json").write_text(result.stdout)
    rows = {row["name"].partition("(")[0]: row for row in json.loads(result.stdout)["kernels"]}
    counts = {name: row["count"] for name, row in rows.items()}
    expect(counts == {"Spin": 8, "Tick": 80}, f"the report counts {counts}")
    spin_ms = rows["Spin"]["total_ns"] / 1e6
    expect(399 <= spin_ms <= 440, f"8 kernels of 50 ms took {spin_ms} ms")
    steps = rig.client(
        "report", session.folder, "--view", "steps", "--each-step", "--format", "json"
    )
    found = len(json.loads(steps.stdout)["steps"])
    expect(found == 8, f"8 steps were reported as {found}")
    return f"8 kernels of 50 ms took {spin_ms:.2f} ms"
