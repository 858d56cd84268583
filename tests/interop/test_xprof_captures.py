"""The real XProf reads what real daemons captured."""

import pytest
from xprof_tools import XProfRun


def test_trace_viewer_holds_each_hosts_events_and_steps(rig, tmp_path):
    daemons = [rig.tcp_daemon("node-a"), rig.tcp_daemon("node-b")]
    jobs = [daemon.job() for daemon in daemons]
    with rig.capture(*(daemon.address for daemon in daemons), "--logdir", tmp_path / "logs"):
        for job in jobs:
            job.do("steps 6", "odd-names")

    for host in ("node-a", "node-b"):
        events = XProfRun(tmp_path / "logs", host).trace_events()
        steps = [event for event in events if event["name"].startswith("train")]
        assert sorted(int(step["args"]["step_num"]) for step in steps) == list(range(6))
        assert len({step["args"]["group_id"] for step in steps}) == 6
        assert sum("MatMul" in event["name"] for event in events) >= 6
    assert XProfRun(tmp_path / "logs").overview()["host_count"] == "2"


def test_kernel_stats_op_stats_and_step_times_are_right(daemon, tmp_path):
    job = daemon.cuda_job()
    step = [
        "push train#step_num={i}#",
        "push dense/MatMul:MatMul ; kernel _Z4gemmPf 4 ns=500000 regs=64 block=256 ; pop",
        "push attention ; kernel softmax ns=300000 ; pop",
        "thread kernel backward ns=700000",
        "copy htod 4096 ns=100000 ; sync ; pop",
    ]
    with daemon.capture("--logdir", tmp_path / "logs") as session:
        for number in range(8):
            for line in step:
                for command in line.replace("{i}", str(number)).split(" ; "):
                    job.do(command)

    run = XProfRun(tmp_path / "logs")
    kernels = {row["kernel_name"]: row for row in run.table("kernel_stats")}
    assert {
        name: (row["occurrences"], row["total_duration_us"]) for name, row in kernels.items()
    } == {
        "gemm(float*)": (32, 16000),
        "softmax": (8, 2400),
        "backward": (8, 5600),
    }
    gemm = kernels["gemm(float*)"]
    assert (gemm["registers_per_thread"], gemm["occupancy_pct"]) == (64, 50)
    assert gemm["op_name"] == "dense/MatMul"

    ops = {
        row["type"]: row
        for row in run.table("framework_op_stats")
        if row["host_or_device"] == "Device"
    }
    assert ops["MatMul"]["total_time"] == pytest.approx(16000)
    assert ops["attention"]["total_time"] == pytest.approx(2400)

    steps = run.steps()
    assert len(steps) >= 6
    assert all(row["deviceComputeTimeMs"] == pytest.approx(3.0, abs=0.01) for row in steps)
    work = [event for event in session.device_events() if "correlation_id" in event.stats]
    for row in steps:
        assert row["infeedTimeMs"] == pytest.approx(0.1)
        own = [event for event in work if event.stats["step_num"] == int(row["stepnum"])]
        span_ps = max(event.end_ps for event in own) - min(event.start_ps for event in own)
        # XProf times a step from its first launch to the end of its last launch or kernel.
        whole = session.space.events("train")[int(row["stepnum"])]
        assert span_ps / 1e9 - 0.001 <= row["stepTimeMs"] <= whole.duration_ps / 1e9
    assert run.overview()["device_type"] == "Nvidia GPU (Hopper)"


def test_collective_is_neither_host_work_nor_counted_twice(daemon, tmp_path):
    job = daemon.cuda_job(first=["init", "comm 7"], PLANETRACE_NCCL_ENDS="1")
    step = "push train#step_num={i}# ; allreduce 1 2 ns=10000000 ; pop"
    with daemon.capture("--logdir", tmp_path / "logs"):
        job.do(f"repeat 6 {step}", "sync", "comm-wait")

    run = XProfRun(tmp_path / "logs")
    (kernel,) = run.table("kernel_stats")
    assert (kernel["occurrences"], kernel["total_duration_us"]) == (12, 120_000)
    on_host = [row for row in run.table("framework_op_stats") if row["host_or_device"] == "Host"]
    assert "AllReduce" not in str(on_host)
    rows = [event for event in run.trace_events() if event["name"] == "AllReduce"]
    assert len(rows) == 12 and all(row["dur"] > 0 for row in rows)
    # XProf takes a host event of a step for that step's work on the host.
    assert all("group_id" not in row["args"] for row in rows)


# What a step launches, as each framework does it.
STEPS = {
    "pytorch": [
        "kernel _ZN2at6native29vectorized_elementwise_kernelILi4EEEviPf ns=20000000",
        "kernel nvjet_tst_128x64 ns=30000000",
    ],
    "jax": ["graph-launch g"],
    "jax-with-op-paths": [
        "xla-push XlaModule:#prefix=jit(step),hlo_module=jit_step,program_id=1#",
        "xla-push Thunk:#name=mlp/tanh,hlo_op=fusion.1# ; kernel a ns=20000000 ; xla-pop",
        "xla-push Thunk:#name=mlp/dot_general,hlo_op=gemm.2# ; kernel b ns=30000000 ; xla-pop",
        "xla-pop",
    ],
}


@pytest.mark.parametrize(
    ("framework", "short_op", "long_op"),
    [
        ("pytorch", "vectorized_elementwise_kernel", "nvjet_tst_128x64"),
        ("jax", "loop_tanh_fusion", "gemm_fusion_dot"),
        ("jax-with-op-paths", "tanh", "dot_general"),
    ],
)
def test_frameworks_gpu_is_busy_with_named_ops(daemon, tmp_path, framework, short_op, long_op):
    nodes = ["kernel loop_tanh_fusion_1 ns=20000000", "kernel gemm_fusion_dot_2 ns=30000000"]
    job = daemon.cuda_job(
        first=["init", "graph-begin g", *nodes, "graph-end"],
        PLANETRACE_XLA_OPS="1" if framework == "jax-with-op-paths" else "",
    )
    with daemon.capture("--logdir", tmp_path / "logs") as session:
        job.do("repeat 4 " + " ; ".join(STEPS[framework]), "sync")

    run = XProfRun(tmp_path / "logs")
    rows = [row for row in run.table("framework_op_stats") if row["host_or_device"] == "Device"]
    times = {row["type"]: row["total_time"] for row in rows}
    idle = times.pop("IDLE", 0)
    assert times == pytest.approx({short_op: 80_000, long_op: 120_000})
    # How long the GPU was idle depends on this machine's load, but none of the kernels' time is.
    events = session.device_events()
    span_us = (max(one.end_ps for one in events) - min(one.start_ps for one in events)) / 1e6
    assert idle <= span_us - 200_000 + 1
    assert sorted(row["occurrences"] for row in run.table("kernel_stats")) == [4, 4]
    report = daemon.client("report", session.folder, "--view", "ops").stdout
    assert short_op in report and long_op in report
