"""Cases for what a capture has beside CUPTI's records: NCCL, NVML, Python calls and the report."""

import json
import time

from cuda_cases import SPIN, TICK
from harness import GPU_PLANE, HOST_PLANE, Job, Rig, expect
from machine import Skip

COLLECTIVES = ["broadcast 256 1", "allreduce 256 2", "allgather 256 1", "alltoall 256 1", "sync"]


def do_together(ranks: list[Job], lines: list[str]) -> None:
    """Gives each rank its line, before waiting for any."""
    for job, line in zip(ranks, lines, strict=True):
        job.send(line)
    for job, line in zip(ranks, lines, strict=True):
        job.await_answer(line)


def one_card_settings(rig: Rig) -> dict[str, str]:
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    settings = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"}
    return settings | ({"CUDA_VISIBLE_DEVICES": rig.machine.gpus[0]} if rig.machine.gpus else {})


def _two_ranks_on_one_card(rig: Rig, *flags: str) -> list[Job]:
    settings = one_card_settings(rig) | {"WORKLOAD_NCCL": rig.machine.nccl}
    workload = [rig.machine.workload]
    ranks = [
        rig.job(workload, flags=flags, NCCL_HOSTID=f"host{rank}", **settings) for rank in range(2)
    ]
    file = rig.machine.scratch / f"nccl-id-{ranks[0].process.pid}"
    do_together(ranks, [f"comm 1 rank={rank} ranks=2 file={file}" for rank in range(2)])
    return ranks


def nccl(rig: Rig) -> str:
    """Two ranks on one card: each collective's kernel has its name, size and a number in common."""
    ranks = _two_ranks_on_one_card(rig)
    for line in COLLECTIVES:
        do_together(ranks, [line] * 2)
    with rig.capture() as session:
        for line in COLLECTIVES:
            do_together(ranks, [line] * 2)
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


def _two_torch_ranks(rig: Rig) -> list[Job]:
    command = rig.machine.framework_job("torch", script="torch_ranks")
    settings = one_card_settings(rig)
    ranks = [rig.job(command, NCCL_HOSTID=f"host{rank}", **settings) for rank in range(2)]
    store = rig.machine.scratch / f"store-{ranks[0].process.pid}"
    do_together(ranks, [f"join {store} {rank}" for rank in range(2)])
    do_together(ranks, ["reduce"] * 2)
    return ranks


def nccl_crossed_order(rig: Rig) -> str:
    """Attaching does not deadlock ranks whose running kernels wait for launches yet to come."""
    ranks = _two_torch_ranks(rig)
    do_together(ranks, ["cross 2"] * 2)
    line = "cross 50"
    for job in ranks:
        job.send(line)
    time.sleep(0.5)
    for _ in range(2):
        with rig.capture() as session:
            time.sleep(0.7)
        session.expect_complete()
        expect(len(session.kernels()) >= 4, f"two steps gave {len(session.kernels())} kernels")
    for job in ranks:
        job.await_answer(line)
    return session.notes


def nccl_torch_groups(rig: Rig) -> str:
    """Under PyTorch each collective's kernel has its group's name and members, and its type."""
    ranks = _two_torch_ranks(rig)
    with rig.capture() as session:
        do_together(ranks, ["reduce"] * 2)
    session.expect_complete()

    kernels = sorted(session.kernels(), key=lambda kernel: kernel.start_ps)
    keys = ("group", "group_ranks", "dtype", "collective_bytes")
    expected = [(name, "0-1", "bfloat16", 512) for name in ("0", "1")]
    for rank in range(2):
        found = [tuple(map(k.stats.get, keys)) for k in kernels if k.stats.get("comm_rank") == rank]
        expect(found == expected, f"rank {rank} has {found}: {session.notes}")
    return "both groups have their names and members"


def nccl_ends(rig: Rig) -> str:
    """A collective ends with its kernel, an unfinished one is cut, and NCCL still shuts down."""
    ranks = _two_ranks_on_one_card(rig, "--nccl-ends")
    do_together(ranks, ["allreduce 256 3"] * 2)
    do_together(ranks, ["sync"] * 2)
    with rig.capture("--no-gpu") as probe:
        for line in ("allreduce 256 1", "sync"):
            do_together(ranks, [line] * 2)
    if "takes NCCL 2.28 or later" in probe.notes:
        raise Skip(probe.notes)
    with rig.capture() as session:
        # Each all-reduce has to wait for the kernel before it.
        for line in (f"kernel {SPIN} 1 ns=100000000", "allreduce 65536 3", "sync"):
            do_together(ranks, [line] * 2)
        time.sleep(0.05)
    session.expect_complete()

    def key(event):
        return event.stats["comm_rank"], event.stats["collective_seq"]

    rows = {key(row): row for row in session.space.events("AllReduce", HOST_PLANE)}
    kernels = {key(k): k for k in session.kernels() if "collective_seq" in k.stats}
    expect(len(rows) == 6 and rows.keys() == kernels.keys(), f"{[*rows]} against {[*kernels]}")
    expect(all("cut" not in row.stats for row in rows.values()), "a collective never ended")
    expect(all(row.duration_ps > 0 for row in rows.values()), "a collective has no end")
    lags_ms = sorted((rows[one].end_ps - kernels[one].end_ps) / 1e9 for one in rows)
    expect(lags_ms[0] > -5, f"a collective ends {-lags_ms[0]} ms before its kernel")

    with rig.capture("--no-gpu") as stopped:
        # On a real GPU it is rank 1 that holds up the collective, and the stand-in takes `ns`.
        ranks[0].do("allreduce 256 1 ns=1000000000")
    ranks[1].do("allreduce 256 1")
    cuts = [row.stats.get("cut") for row in stopped.space.events("AllReduce", HOST_PLANE)]
    expect(cuts == ["stop"], f"the unfinished collective is shown as {cuts}")
    for line in ("allreduce 256 2", "sync", "comm-destroy 1"):
        do_together(ranks, [line] * 2)
    return f"ends come {lags_ms[0]:.3f} to {lags_ms[-1]:.3f} ms after their kernels'"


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


def gpm(rig: Rig) -> str:
    """GPM gives the activity of a busy card's SMs, and takes nothing from CUPTI."""
    job = rig.job([rig.machine.workload])
    with rig.capture() as session:
        job.do(f"kernel {SPIN} 1 ns=1500000000", "sync")
    job.finish()
    session.expect_complete()
    expect(len(session.kernels()) == 1, "the kernel is missing")
    activity = [event.stats["value"] for event in session.device_events("SM activity (%)")]
    if not activity:
        raise Skip("the card gives no SM activity, which needs Hopper or later")
    expect(0 < max(activity) <= 100, f"SM activity peaks at {max(activity)}")
    expect(session.device_events("tensor activity (%)"), "there is no tensor activity")
    return f"SM activity peaks at {max(activity):g}%"


def faults(rig: Rig) -> str:
    """A healthy card shows no error, whatever its counters held before the capture."""
    job = rig.job([rig.machine.workload])
    with rig.capture() as session:
        job.do(f"kernel {SPIN} 1 ns=2500000000", "sync")
    job.finish()
    (plane,) = session.space.planes_starting(GPU_PLANE)
    uuid = plane.stats["gpu_uuid"]
    own = [f for f in session.space.plane(HOST_PLANE).faults() if f.stats.get("gpu_uuid") == uuid]
    errors = [(fault.name, fault.stats) for fault in own if fault.name != "GPU throttled"]
    expect(not errors, f"the card shows {errors}")
    expect(all(fault.stats["gpu_in_use"] for fault in own), "the card is not taken for the job's")
    return "throttled by: " + (", ".join(sorted({f.stats["reason"] for f in own})) or "nothing")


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
