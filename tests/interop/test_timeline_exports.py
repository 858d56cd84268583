"""The Perfetto and Chrome exports, read by Perfetto's protos and Holistic Trace Analysis."""

import gzip
import json
import random
import subprocess
from collections import defaultdict
from decimal import Decimal

import perfetto_reader
import pytest
import xspace_reader
from foreign_profiles import (
    HOSTILE_NAME,
    JAX_SAMPLE,
    TF_SAMPLE,
    export,
    kernel,
    span,
    write_ranks,
    write_trace,
    xspace_class,
)
from rig import FAKE_CUDA_JOB, FAKES


def chrome_events(path, phases="Xi"):
    with (gzip.open if path.suffix == ".gz" else open)(path) as file:
        events = json.load(file, parse_float=Decimal)["traceEvents"]
    return [event for event in events if event["ph"] in phases]


def tangled_trace(rig):
    """Kernels and scopes that overlap in every way, and their (name, start, duration) in ns."""
    pick = random.Random(1).randrange
    events = [kernel(f"kernel {i}", 1 + pick(300), pick(40), i) for i in range(300)]
    events += [span("user_annotation", f"scope {i}", pick(300), pick(40)) for i in range(300)]
    events += [span("python_function", f"deep {i}", i, 20_000 - 2 * i) for i in range(10_000)]
    events.append(span("cpu_op", HOSTILE_NAME, 0, 1, text=HOSTILE_NAME))
    expected = sorted((e["name"], e["ts"] * 1000, e["dur"] * 1000) for e in events)
    return write_trace(rig.folder / "tangled.json", events), expected


@pytest.mark.parametrize("sample", [JAX_SAMPLE, TF_SAMPLE], ids=["jax", "tf"])
def test_real_profile_keeps_every_event(rig, sample):
    events = xspace_reader.load(sample).events()
    slices = perfetto_reader.load(export(rig, "perfetto", sample, name="t.pftrace.gz")).slices
    assert sorted((s.name, s.start_ns, s.duration_ns, repr(s.args)) for s in slices) == sorted(
        (e.name, e.start_ps // 1000, e.duration_ps // 1000, repr(e.stats)) for e in events
    )
    records = chrome_events(export(rig, "chrome", sample, name="t.json.gz"))
    assert sorted((r["name"], r["ts"] * 10**6, r.get("dur", 0) * 10**6) for r in records) == sorted(
        (e.name, e.start_ps, e.duration_ps) for e in events
    )


def test_perfetto_keeps_overlapping_and_deep_events(rig):
    path, expected = tangled_trace(rig)
    trace = perfetto_reader.load(export(rig, "perfetto", path))
    assert sorted((s.name, s.start_ns, s.duration_ns) for s in trace.slices) == expected
    assert trace.named(HOSTILE_NAME)[0].args == {"text": HOSTILE_NAME}
    assert {s.path[-1] for s in trace.slices if s.category == "kernel"} == {"Stream #7"}
    assert len({s.track for s in trace.slices if s.category == "python_function"}) == 1


def test_chrome_keeps_overlapping_events_on_threads_that_nest(rig):
    path, expected = tangled_trace(rig)
    events = chrome_events(export(rig, "chrome", path))
    assert sorted((e["name"], e["ts"] * 1000, e.get("dur", 0) * 1000) for e in events) == expected
    stacks = defaultdict(list)
    for event in events:
        stack, end = stacks[event["pid"], event["tid"]], event["ts"] + event.get("dur", 0)
        while stack and stack[-1] <= event["ts"]:
            stack.pop()
        assert not stack or (end <= stack[-1] and event["cat"] != "kernel")
        stack.append(end)


def test_perfetto_groups_by_host_and_links_launches_within_a_rank(rig):
    trace = perfetto_reader.load(export(rig, "perfetto", write_ranks(rig.folder / "ranks")))
    assert {one.path for one in trace.named("gemm")} == {
        (f"worker{rank}", f"rank {rank} (pid 41)", "/device:GPU:0", "Stream #7") for rank in (0, 1)
    }
    launches = {one.flows_out[0]: one for one in trace.named("cudaLaunchKernel")}
    kernels = [one for one in trace.slices if one.category == "kernel"]
    assert len(launches) == len(kernels) == 24
    for one in kernels:
        launch = launches[one.flows_in[0]]
        assert launch.path[0] == one.path[0]
        assert launch.args["correlation_id"] == one.args["correlation_id"]
    assert any("no bound is known" in one.name for one in trace.slices)


def test_chrome_names_ranks_and_links_launches_within_a_rank(rig):
    path = export(rig, "chrome", write_ranks(rig.folder / "ranks"))
    metadata = chrome_events(path, "M")
    labels = {e["pid"]: e["args"]["labels"] for e in metadata if e["name"] == "process_labels"}
    assert sorted(labels.values()) == ["rank 0", "rank 0", "rank 1", "rank 1"]
    at = {(e["pid"], e["tid"], e["ts"]): e for e in chrome_events(path)}
    flows = defaultdict(list)
    for end in chrome_events(path, "sf"):
        flows[end["id"]].append(at[end["pid"], end["tid"], end["ts"]])
    assert len({launch["args"]["correlation"] for launch, _ in flows.values()}) == 32
    for launch, work in flows.values():
        assert launch["cat"] == "cuda_runtime" and work["cat"] in ("kernel", "gpu_memcpy")
        assert launch["args"]["correlation"] == work["args"]["correlation"]
        assert labels[launch["pid"]] == labels[work["pid"]]


def test_a_launch_of_many_kernels_has_an_arrow_to_each(rig):
    counts = {1: 200, 2: 1, 3: 2}
    events = [span("cuda_runtime", "cudaGraphLaunch", n, 0.5, correlation=n) for n in counts]
    events += [kernel("k", 1000 * n + 2 * i, 1, n) for n in counts for i in range(counts[n])]
    path = write_trace(rig.folder / "graph.json", events)
    trace = perfetto_reader.load(export(rig, "perfetto", path))
    starts = {flow: one for one in trace.named("cudaGraphLaunch") for flow in one.flows_out}
    for one in trace.named("k"):
        (flow,) = one.flows_in
        assert starts.pop(flow).args["correlation_id"] == one.args["correlation_id"]
    assert not starts and len(trace.named("k")) == 203
    assert len(chrome_events(export(rig, "chrome", path), "f")) == 203


def test_a_trace_too_large_for_a_browser_says_so_however_it_is_written(rig):
    space = xspace_class()()
    plane = space.planes.add(name="/host:CPU")
    plane.event_metadata[1].name = "x" * 100_000
    line = plane.lines.add(id=1)
    for index in range(2700):
        line.events.add(metadata_id=1, offset_ps=index * 1000)
    (rig.folder / "long.pb").write_bytes(space.SerializeToString())
    result = rig.client("export", rig.folder / "long.pb", "-f", "chrome", "-o", "/dev/null")
    assert result.returncode == 0 and "257.7 MiB uncompressed" in result.stderr
    assert "--format perfetto" in result.stderr
    assert rig.client("export", TF_SAMPLE, "-f", "chrome", "-o", "/dev/null").stderr == ""


def test_flows_between_threads_become_arrows(rig):
    events = xspace_reader.load(TF_SAMPLE).events()
    produced = {(e.stats.get("_pt"), e.stats["_p"]) for e in events if "_p" in e.stats}
    consumers = [e for e in events if (e.stats.get("_ct"), e.stats.get("_c")) in produced]
    slices = perfetto_reader.load(export(rig, "perfetto", TF_SAMPLE)).slices
    started = {flow for one in slices for flow in one.flows_out}
    assert sum(bool(started.intersection(one.flows_in)) for one in slices) == len(consumers) > 0
    assert len(chrome_events(export(rig, "chrome", TF_SAMPLE), "f")) == len(consumers)


def test_counters_become_counter_tracks(rig):
    samples = [(0, 80), (2, 99.5)]
    events = [dict(ph="C", name="power", pid=41, ts=t, args={"value": v}) for t, v in samples]
    path = write_trace(rig.folder / "node.json", events)
    counters = perfetto_reader.load(export(rig, "perfetto", path)).counters
    assert counters == {("node", "rank 0 (pid 41)", "power"): [(0, 80), (2000, 99.5)]}
    exported = chrome_events(export(rig, "chrome", path), "C")
    assert [(e["ts"], e["args"]["value"]) for e in exported] == samples


def test_perfetto_starts_its_tables_over_when_names_never_repeat(rig):
    space = xspace_class()()
    plane = space.planes.add(name="/host:CPU")
    line = plane.lines.add(id=1)
    names = [f"{index} " + "x" * 100_000 for index in range(400)]
    for index, name in enumerate(names):
        plane.event_metadata[index].name = name
        line.events.add(metadata_id=index, offset_ps=index * 1000)
    (rig.folder / "names.pb").write_bytes(space.SerializeToString())
    trace = perfetto_reader.load(export(rig, "perfetto", rig.folder / "names.pb"))
    assert [one.name for one in trace.slices] == names


def test_per_rank_files_are_pytorch_traces_again(rig):
    ranks = write_ranks(rig.folder / "ranks")
    output = rig.folder / "out"
    per_rank = ["--format", "chrome", "--per-rank", "-o"]
    assert rig.client("export", ranks, *per_rank, output / "job.json.gz").returncode == 0
    assert sorted(path.name for path in output.iterdir()) == [
        f"job-rank-{rank}.json.gz" for rank in (0, 1)
    ]

    def device_events(inputs):
        events = xspace_reader.load(export(rig, "xspace", inputs)).events(plane_prefix="/device")
        return [(e.name, e.start_ps, e.duration_ps, e.stats.get("tf_op")) for e in events]

    assert device_events(output) == device_events(ranks)
    unranked = rig.client("export", JAX_SAMPLE, *per_rank, rig.folder / "jax")
    assert "rank-0.json for vm pid 12986, which has no rank" in unranked.stdout
    names = {event["name"] for event in chrome_events(rig.folder / "jax/rank-0.json")}
    assert any(name.startswith("ProfilerStep#") for name in names)
    assert rig.client("export", ranks, "--per-rank", "-o", output).returncode == 2


def record_cuda_job(rig):
    step = "push train#_r=1,step_num={i}# ; copy htod 4096 ; kernel _Z4gemmPf 3 ns=2000000 ; "
    step += "kernel side 1 stream=1 ; graph-launch g ; allreduce 1024 ; sync ; pop"
    lines = ["init", "comm 7", "graph-begin g", "kernel node 2", "graph-end", f"repeat 4 {step}"]
    cupti = str(FAKES / "cupti/libcupti.so.13")
    session = rig.record(FAKE_CUDA_JOB, *lines, PLANETRACE_CUPTI=cupti, RANK="3")
    assert session.exit_code == 0, session.result.stderr
    return session.folder


def test_captured_gpu_job_has_an_arrow_to_each_kernel(rig):
    session = record_cuda_job(rig)
    slices = perfetto_reader.load(export(rig, "perfetto", session)).slices
    launches = {flow: one for one in slices if "cuda_" in one.category for flow in one.flows_out}
    work = [one for one in slices if one.category in ("kernel", "gpu_memcpy")]
    assert len(work) == 4 * 8
    for one in work:
        launch = launches[one.flows_in[0]]
        assert ("GraphLaunch" in launch.name) == (one.name == "node")
    assert len(chrome_events(export(rig, "chrome", session), "f")) == len(work)


@pytest.mark.slow
def test_holistic_trace_analysis_loads_a_capture(rig, frameworks_python):
    script = """if True:
        import json, sys
        from hta.trace_analysis import TraceAnalysis
        analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
        print(json.dumps([
            [int(step) for step in analysis.t.get_iterations(3)],
            float(analysis.get_temporal_breakdown(visualize=False)["compute_time(us)"][0]),
            analysis.get_memory_bw_summary(ranks=[3]).index.tolist()]))"""
    exported = export(rig, "chrome", record_cuda_job(rig), "--per-rank")
    output = subprocess.check_output([frameworks_python, "-c", script, exported])
    steps, compute_us, copies = json.loads(output)
    assert (steps, copies) == ([0, 1, 2, 3], [[3, "Memcpy HtoD"]])
    assert compute_us == pytest.approx(4 * 3 * 2000, rel=0.01)


@pytest.mark.parametrize("format", ["perfetto", "chrome", "xspace"])
def test_full_disk_is_an_error(rig, format):
    result = rig.client("export", TF_SAMPLE, "--format", format, "-o", "/dev/full")
    assert result.returncode == 1 and "No space left" in result.stderr


@pytest.mark.slow
def test_holistic_trace_analysis_finds_the_same_as_in_the_original(rig, frameworks_python):
    script = """if True:
        import sys
        from hta.trace_analysis import TraceAnalysis
        analysis = TraceAnalysis(trace_dir=sys.argv[1])
        print(analysis.t.get_ranks(), [int(step) for step in analysis.t.get_iterations(1)])
        print(analysis.get_temporal_breakdown(visualize=False).sort_values("rank").to_csv(
            index=False, float_format="%.0f"))
        print(analysis.get_memory_bw_summary().index.tolist())
        launches = analysis.get_cuda_kernel_launch_stats(ranks=[1], visualize=False)[1]
        print(sorted(launches.launch_delay.astype(int)))"""
    ranks = write_ranks(rig.folder / "ranks")
    exported = export(rig, "chrome", ranks, "--per-rank")
    original, ours = (
        subprocess.check_output([frameworks_python, "-c", script, folder], text=True).replace(
            ".0", ""
        )
        for folder in (ranks, exported)
    )
    assert ours == original
    assert "[0, 1] [1, 2, 3]" in ours and "Memcpy HtoD" in ours
