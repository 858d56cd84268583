"""Each writer of trace JSON has its own way to say what ran where."""

import json
import subprocess

import pytest
import xspace_reader
from foreign_profiles import export, gpu_step, kernel, merge, span, write_trace

T = 1_700_000_000_000_000


def load(rig, events, exit_code=0):
    path = rig.new_path("trace.json")
    path.write_text(json.dumps(events))
    return xspace_reader.load(export(rig, "xspace", path, exit_code=exit_code))


def report(rig, events, *flags):
    path = rig.new_path("trace.json")
    path.write_text(json.dumps(events))
    return json.loads(rig.client("report", path, "-f", "json", *flags).stdout)


def device_totals(rig, events):
    rows = report(rig, events, "--view", "kernels")["kernels"]
    return {row["name"]: (row["kind"], row["total_ns"] / 1000) for row in rows}


def named(what, pid, name, tid=0):
    key = "labels" if what == "process_labels" else "name"
    return dict(ph="M", name=what, pid=pid, tid=tid, args={key: name})


def bare(name, ts, dur, pid, tid, **args):
    return dict(ph="X", name=name, pid=pid, tid=tid, ts=ts, dur=dur, args=args)


ACCELERATORS = {
    "Kineto 2021": [
        span("Runtime", "cudaLaunchKernel", T + 1, 1, tid="41", correlation=1),
        span("Kernel", "work", T + 5, 30, 0, "stream 7", device=0, stream=7, correlation=1),
        span("User", "annotation", T + 5, 90, 0, "stream 7 user"),
    ],
    "ROCm": [
        span("cuda_runtime", "hipLaunchKernel", T + 1, 1, correlation=1),
        span("kernel", "work", T + 5, 30, 2, 0, device=2, stream=0, correlation=1),
    ],
    "XPU": [
        span("xpu_runtime", "urEnqueueKernelLaunch", T + 1, 1, correlation=1),
        span("kernel", "work", T + 5, 30, 0, 64, device=0, context="0x5", correlation=1),
        span("xpu_sync", "zeEventHostSynchronize", T + 5, 90, -1),
    ],
    "MTIA": [
        span("mtia_runtime", "runFunction", T + 1, 1, correlation=1, device=17),
        span("mtia_ccp_events", "work", T + 5, 30, 17, 3536, stream=101, correlation=1),
        span("mtia_ccp_events", "event_wait", T, 90, 17, 3570, stream=102),
        span("mtia_runtime", "synchronize", T, 90, 17, 3568, device=17),
    ],
    "custom backend": [
        span("privateuse1_runtime", "launch", T + 1, 1, correlation=1),
        span("tpc", "work", T + 5, 30, 3, 1, correlation=1),
        named("process_labels", 3, "HPU 3"),
    ],
    "CUPTI monitor": [
        span("cuda_driver", "cuLaunchKernel", T + 1, 1, correlation=1),
        kernel("work", T + 5, 30, 1),
        span("graph_host_node", "HostNode", T + 40, 50, 0, 7, device=0, stream=7),
        span("cuda_sync", "Event Sync", T + 40, 50, -1, -1, device=-1, stream=-1),
    ],
}


@pytest.mark.parametrize("writer", ACCELERATORS)
def test_kernel_is_device_work_of_its_operator_and_a_wait_is_none(rig, writer):
    events = [span("cpu_op", "aten::mm", T, 4), *ACCELERATORS[writer]]
    ops = report(rig, events, "--view", "ops")
    on_device = {row["name"]: row["total_ns"] for row in ops["ops"] if row["on"] == "device"}
    assert (on_device, ops["dropped"]) == ({"aten::mm": 30_000}, 0)
    assert [process["pid"] for process in report(rig, events)["processes"]] == [41]


def test_trace_whose_integers_became_doubles_reads_the_same(rig):
    events = [event for step in (1, 2) for event in gpu_step(step)]
    doubles = json.loads(json.dumps(events), parse_int=float)
    ops = [report(rig, trace, "--view", "ops")["ops"] for trace in (events, doubles)]
    assert ops[0] == ops[1] and report(rig, doubles)["processes"][0]["pid"] == 41
    collective = load(rig, doubles).events("ncclKernel_AllReduce_Sum_float")[1].stats
    assert (collective["collective_seq"], collective["comm_size"]) == (2, 2)


def test_ascend_tasks_are_device_work_of_one_process(rig):
    def task(name, kind, start, dur):
        return bare(name, f"{T + start}.5", dur, 9001, 2, **{"Task Type": kind})

    events = [
        span("cpu_op", "aten::mm", str(T), 4),
        bare("Node@launch", str(T + 1), 1, 9002, 5),
        task("MatMul", "AI_CORE", 5, 30),
        task("MEMCPY_ASYNC", "SDMA_SQE", 40, 2),
        task("EVENT_WAIT", "EVENT_WAIT", 50, 90),
        named("process_name", 9001, "Ascend Hardware"),
        named("process_name", 9002, "CANN"),
    ]
    assert device_totals(rig, events) == {"MatMul": ("compute", 30), "MEMCPY_ASYNC": ("copy", 2)}
    assert len(report(rig, events)["processes"]) == 1


def test_autograd_profiler_before_kineto_nests_and_counts_gpu_time_once(rig):
    events = [
        bare("aten::linear", 0, 100, "CPU functions", 1),
        bare("aten::addmm", 10, 70, "CPU functions", 1),
        bare("aten::linear", 20, 300, "CUDA functions", 1),
        bare("aten::addmm", 30, 250, "CUDA functions", 1),
    ]
    ops = report(rig, events, "--view", "ops")["ops"]
    assert {(row["name"], row["on"]): row["self_ns"] / 1000 for row in ops} == {
        ("aten::linear", "host"): 30,
        ("aten::addmm", "host"): 70,
        ("aten::linear", "device"): 300,
    }


def test_jax_json_has_its_gpu_steps_and_frames_wherever_the_names_come(rig):
    names = [named("process_name", 701, "/host:CPU"), named("process_name", 2, "/device:GPU:1")]
    names += [
        named("thread_name", 2, "Stream #9(Compute)", 9),
        named("thread_name", 2, "XLA Ops", 3),
    ]
    events = []
    for step in range(4):
        t = 500 * step
        events += [
            bare("train", t, 480, 701, 5, step_num=str(step)),
            bare("$model.py:7 apply", t + 1, 20, 701, 5),
            bare("dot", t + 30, 400, 2, 9, long_name="gemm_fusion", correlation_id=str(step + 1)),
            bare("dot.1", t + 30, 400, 2, 3),
        ]
    for trace in (names + events + [{}], events + names):
        assert device_totals(rig, trace) == {"gemm_fusion": ("compute", 1600)}
        space = load(rig, trace)
        assert [e.stats for e in space.events("train")] == [
            dict(step_num=n, _r=1) for n in range(4)
        ]
    assert [
        row["name"] for row in report(rig, trace, "--view", "code")["code"] if row["count"]
    ] == ["model.py:7 apply"]


def test_async_ranges_counters_and_the_arguments_of_an_end(rig):
    def event(phase, name, ts, **fields):
        return dict(ph=phase, name=name, pid="loader", tid="main", ts=ts, **fields)

    space = load(
        rig,
        [
            event("E", "", 1),
            event("E", "", 9, args=dict(b=3)),
            event("B", "scope", 2, args=dict(a=1, b=2)),
            event("b", "first", 3, cat="io", id="0x1"),
            event("b", "second", 4, cat="io", id="0x1"),
            event("e", "first", 5, cat="io", id="0x1"),
            event("e", "second", 8, cat="io", id="0x1"),
            event("S", "old", 3, id=1),
            event("F", "old", 6, id=1),
            event("C", "queue", 4, id="q1", args={"": "7"}),
            event("I", "mark", 2.0000005),
        ],
    )
    assert {e.name: (e.start_ps, e.duration_ps / 1e6, e.stats) for e in space.events()} == {
        "scope": (0, 7, dict(a=1, b=3)),
        "first": (1e6, 2, {}),
        "second": (2e6, 4, {}),
        "old": (1e6, 3, {}),
        "queue q1": (2e6, 0, dict(value=7)),
        "mark": (1, 0, {}),
    }


def test_window_is_the_jobs_time_and_not_the_profilers(rig):
    def mark(name, pid, ts):
        return dict(ph="i", s="g", name=name, pid=pid, tid="", ts=ts)

    events = [
        span("Trace", "PyTorch Profiler (0)", T - 900, 3000, "Spans", "PyTorch Profiler"),
        mark("Iteration Start: PyTorch Profiler", "Traces", T - 900),
        span("overhead", "Activity Buffer Request", T - 800, 700, -1, 0),
        kernel("gemm", T, 1000, 1),
        span("overhead", "Buffer Flush", T + 100, 10, -1, 0),
        mark("Record Window End", "", T + 5000),
    ]
    space = load(rig, events)
    window = space.plane("Task Environment").stats
    assert window["profile_stop_time"] - window["profile_start_time"] == 10**6
    assert sorted(event.name for event in space.events()) == ["Buffer Flush", "gemm"]
    assert [row["share"] for row in report(rig, events)["gpu_time"]] == [1, 0, 0, 0]


@pytest.mark.parametrize("start", [T, 10**12, 5000], ids=["calendar", "base time", "from zero"])
def test_untimed_kernels_are_dropped_wherever_they_stand(rig, start):
    untimed = [kernel("untimed", 0, 0, n) for n in range(3)]
    result = report(rig, [*untimed, kernel("gemm", start, 90, 9), *untimed])
    assert (result["dropped"], result["events"], result["gpu_time"][0]["share"]) == (6, 1, 1)


def test_frame_that_never_returns_ends_with_its_caller(rig):
    events = [span("python_function", "a.py(1): main", T, 1000)]
    for t in (T + 10, T + 500):
        events += [span("python_function", "a.py(2): step", t, 300)]
        events += [span("python_function", "<built-in function op>", t + 100, T + 900 - t)]
    ends = [
        (e.duration_ps / 1e6, e.stats) for e in load(rig, events).events("<built-in function op>")
    ]
    assert ends == [(200, {"cut": "caller's end"})] * 2


def test_idle_threads_under_the_pid_0_stay_apart_in_one_process(rig):
    def frame(name, start, id, parent):
        ids = dict(Python_id=id, Python_parent_id=parent)
        return span("python_function", f"t.py(1): {name}", T + start, 100 - start, 0, 0, **ids)

    events = [frame("a", 1, 1, None), frame("b", 2, 3, None), frame("a_waits", 3, 2, 1)]
    events += [span("cpu_op", "aten::mm", T, 100), kernel("gemm", T, 9, 1)]
    lines = load(rig, events).plane("/host:CPU").lines
    assert sorted([event.name for event in line.events] for line in lines) == [
        ["aten::mm"],
        ["t.py:1 a", "t.py:1 a_waits"],
        ["t.py:1 b"],
    ]
    assert [process["pid"] for process in report(rig, events)["processes"]] == [41]


def test_kernels_of_a_graph_are_marked_and_all_joined(rig):
    events = [span("user_annotation", "decode", T, 50)]
    for n, call in enumerate(["hipGraphLaunch", "cudaGraphLaunch", "cudaLaunchKernel"]):
        events += [span("cuda_runtime", call, T + n, 1, correlation=n + 1)]
    events += [kernel("unnamed", T + 100 + n, 1, 1) for n in range(30)]
    events += [kernel("named", T + 200, 1, 2, graph_id=6), kernel("alone", T + 300, 1, 3)]
    kernels = load(rig, events).plane("/device:GPU:0").events()
    assert len(kernels) == 32 and all(event.stats["level 0"] == "decode" for event in kernels)
    graphs = {event.name: event.stats.get("cuda_graph_id") for event in kernels}
    assert graphs == dict(unnamed=2**32 - 1, named=6, alone=None)


def test_collective_has_the_group_that_only_its_operator_names(rig):
    group = dict(Collective_name="allreduce", Process_Group_Name="3", Process_Group_Ranks="[0, 2]")
    group.update(Group_size=2, In_msg_nelems=8, dtype="Half")
    events = []
    for n, on_kernel in enumerate([{}, group]):
        t = T + 100 * n
        events += [
            span("cpu_op", "record_param_comms", t, 9, Seq=40 + n, **group),
            span("user_annotation", "nccl:all_reduce", t + 1, 7),
            span("cuda_runtime", "cudaLaunchKernelExC", t + 2, 1, correlation=n),
            kernel("ncclDevKernel_AllReduce", t + 20, 5, n, **on_kernel),
        ]
    first, second = (event.stats for event in load(rig, events).events("ncclDevKernel_AllReduce"))
    keys = ["collective", "comm_size", "collective_bytes", "collective_seq"]
    assert [[stats[key] for key in keys] for stats in (first, second)] == [
        ["allreduce", 2, 16, 40],
        ["allreduce", 2, 16, 41],
    ]
    assert first["comm_id"] == second["comm_id"]


def test_an_all_gather_has_the_size_of_its_whole_buffer(rig):
    sizes = dict(Collective_name="allgather", In_msg_nelems=8, Out_msg_nelems=32, dtype="Half")
    [event] = load(rig, [kernel("ncclDevKernel", T, 5, 1, **sizes)]).events("ncclDevKernel")
    assert event.stats["collective_bytes"] == 64


def test_our_own_export_of_two_ranks_comes_back_as_two(rig):
    ranks = [write_trace(rig.folder / f"{rank}.json", rank=rank) for rank in range(2)]
    before, after = (merge(rig, *paths)[1] for paths in (ranks, [export(rig, "chrome", *ranks)]))
    assert [(h["processes"][0]["rank"], h["processes"][0]["events"]) for h in after] == [
        (h["processes"][0]["rank"], h["processes"][0]["events"]) for h in before
    ]


REAL_PROFILERS = """
import sys, jax, torch
from torch.profiler import profile, schedule, tensorboard_trace_handler

out = sys.argv[1]
layer, x = torch.nn.Linear(8, 8), torch.ones(4, 8)
plan = schedule(wait=1, warmup=1, active=3, repeat=2)
save = tensorboard_trace_handler(out + "/windows", use_gzip=True)
with profile(schedule=plan, on_trace_ready=save, with_stack=True, record_shapes=True) as profiler:
    for _ in range(10):
        exec(compile("layer(x).sum().backward()", '{"file": "name"}', "exec"))
        profiler.step()
with jax.profiler.trace(out + "/jax", create_perfetto_trace=True):
    for step in range(4):
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            (jax.numpy.ones((64, 64)) @ jax.numpy.ones((64, 64))).block_until_ready()
"""


@pytest.mark.slow
def test_what_the_installed_profilers_write(rig, frameworks_python, monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    subprocess.run([frameworks_python, "-c", REAL_PROFILERS, rig.folder], check=True)

    def steps(path):
        space = xspace_reader.load(export(rig, "xspace", path))
        return sorted(
            event.stats["step_num"]
            for event in space.events()
            if "step_num" in event.stats and "_r" in event.stats
        )

    assert len(merge(rig, rig.folder / "windows")[1]) == 1
    assert steps(rig.folder / "windows") == [2, 3, 4, 7, 8, 9]
    assert len(merge(rig, rig.folder / "jax")[1]) == 1
    assert steps(next(rig.folder.rglob("perfetto_trace.json.gz"))) == [0, 1, 2, 3]
