"""Other tools' profiles go in, and the XSpace that comes out is compared with them."""

import gzip
import json
import os
import shutil
import subprocess
from decimal import Decimal

import pytest
import xspace_reader
from foreign_profiles import (
    BASE_NS,
    JAX_SAMPLE,
    TF_SAMPLE,
    TORCH_SAMPLE,
    export,
    kernel,
    merge,
    span,
    write_trace,
    xspace_class,
    xspace_content,
)
from rig import PLANETRACE


def imported(rig, *inputs, **options):
    return xspace_reader.load(export(rig, "xspace", *inputs, **options))


@pytest.mark.parametrize("sample", [JAX_SAMPLE, TF_SAMPLE], ids=["jax", "tf"])
def test_real_xspace_comes_back_whole_through_a_session(rig, sample):
    packed = rig.folder / "packed"
    packed.write_bytes(gzip.compress(sample.read_bytes()))
    assert rig.client("merge", packed, "-o", rig.folder / "session").returncode == 0
    content = xspace_content(export(rig, "xspace", rig.folder / "session"))
    assert content == xspace_content(sample)
    if sample == JAX_SAMPLE:
        programs = content[0]["/host:metadata"]["types"].values()
        assert programs and all("Hlo Proto" in program[3] for program in programs)


def test_every_field_of_an_xspace_comes_back(rig):
    space = xspace_class()(hostnames=["tpu-1"], errors=["no driver"], warnings=["buffer full"])
    plane = space.planes.add(id=3, name="/device:TPU:3")
    for id, name in enumerate(["key", "text", "unused"]):
        plane.stat_metadata[id].MergeFrom(type(plane.stat_metadata[id])(id=id, name=name))
    plane.stat_metadata[2].description = "what it means"
    values = dict(double_value=0.1, uint64_value=2**64 - 1, int64_value=-(2**63), ref_value=1)
    values.update(str_value="é", bytes_value=b"\xff\0")
    stats = [{"metadata_id": 0, kind: value} for kind, value in values.items()] + [{}]
    for id in (0, -5, 2**62):
        fields = dict(name=f"op {id}", display_name="op", metadata=b"\xfe", child_id=[0, -5])
        plane.event_metadata[id].MergeFrom(type(plane.event_metadata[id])(stats=stats, **fields))
    plane.lines.add(id=9, name="no events")
    plane.lines.add(id=8, name="totals", events=[dict(num_occurrences=4, duration_ps=11)])
    line = plane.lines.add(id=-2, display_id=5, display_name="shown", timestamp_ns=3, duration_ps=7)
    for index in reversed(range(70_000)):  # Unsorted, and more than a chunk.
        line.events.add(metadata_id=-5, offset_ps=1001 * index, duration_ps=index % 3)
    line.events.add(offset_ps=1, stats=stats)
    environment = space.planes.add(name="Task Environment")
    for id, name in enumerate(["profile_start_time", "profile_stop_time"]):
        environment.stat_metadata[id].name = name
        environment.stats.add(metadata_id=id, uint64_value=BASE_NS + id * 10**9)
    path = rig.folder / "all.xplane.pb"
    path.write_bytes(space.SerializeToString())
    assert xspace_content(export(rig, "xspace", path)) == xspace_content(path)


def test_hosts_that_use_the_same_ids_keep_their_own_names(rig):
    def events(space):
        return [
            (event.name, event.duration_ps, repr(event.stats.keys())) for event in space.events()
        ]

    apart = events(xspace_reader.load(JAX_SAMPLE)) + events(xspace_reader.load(TF_SAMPLE))
    assert sorted(events(imported(rig, JAX_SAMPLE, TF_SAMPLE))) == sorted(apart)


def test_logdir_gives_its_newest_run_with_parts_joined(rig):
    logdir = rig.folder / "logs"
    rig.client("export", TF_SAMPLE, "-o", logdir)
    os.utime(next(logdir.rglob("*.pb")), (1, 1))
    split = rig.client("export", JAX_SAMPLE, "-o", logdir, "--max-file-size", "100KiB")
    run = logdir / "plugins/profile/jax_cpu_train"
    assert "split by time" in split.stderr and (run / "vm-part2.xplane.pb").exists()
    shutil.copy(TORCH_SAMPLE, run / "vm.trace.json.gz")
    result, hosts = merge(rig, logdir)
    assert result.returncode == 0 and "newest of 2 runs" in result.stderr
    assert [host["name"] for host in hosts] == ["vm"]
    lines = [
        xspace_content(path)[0]["/host:CPU"]["lines"]
        for path in (export(rig, "xspace", run), JAX_SAMPLE)
    ]
    assert lines[0] == lines[1]


def test_inputs_align_by_recorded_start_with_no_bound(rig):
    events = [span("cpu_op", "op", 5, 1)]
    early = write_trace(rig.folder / "early.json", events)
    late = write_trace(rig.folder / "late.json", events, rank=1, base_ns=BASE_NS + 1234)
    undated = write_trace(rig.folder / "undated.json", events, rank=2, base_ns=0)
    result, hosts = merge(rig, late, early, undated, early)
    assert result.returncode == 0
    assert "no bound is known" in result.stderr and "records no start time" in result.stderr
    assert [host["clock"]["error_bound_ns"] for host in hosts] == ["-1"] * 3
    assert [host["processes"][0]["rank"] for host in hosts] == [1, 0, 2]
    space = imported(rig, late, early, undated)
    assert [event.start_ps for event in space.events("op")] == [1_234_000, 0, 0]
    assert "no bound is known" in space.warnings[0]


def test_real_pytorch_trace_keeps_every_time(rig):
    trace = json.load(gzip.open(TORCH_SAMPLE), parse_float=Decimal)
    events = [e for e in trace["traceEvents"] if e["ph"] in "Xi" and isinstance(e["pid"], int)]
    marks = merge(rig, TORCH_SAMPLE)[1][0]["processes"][0]["counts"]["marks of the profiler itself"]
    assert len(events) + int(marks) == sum(e["ph"] in "Xi" for e in trace["traceEvents"])
    space = imported(rig, TORCH_SAMPLE)
    start_ns = space.plane("Task Environment").stats["profile_start_time"]
    offset_ps = (trace["baseTimeNanoseconds"] - start_ns) * 1000
    expected = [(int(e["ts"] * 10**6) + offset_ps, int(e.get("dur", 0) * 10**6)) for e in events]
    assert sorted((e.start_ps, e.duration_ps) for e in space.events()) == sorted(expected)
    assert [e.stats["step_num"] for e in space.events() if "_r" in e.stats] == [2, 3, 4]
    assert space.events("torch_train.py:12 <module>")
    assert space.events("aten::select")[0].stats["shape"] == "(float[80,1,28,28];Scalar[];Scalar[])"


def test_pytorch_gpu_events_get_their_launch(rig):
    space = imported(rig, write_trace(rig.folder / "trace.json"))
    gpu = space.plane("/device:GPU:0")
    assert gpu.stats["gpu_device_name"] == "NVIDIA H100"
    assert gpu.events("gemm")[1].stats == {
        "correlation_id": 21,
        "context_id": "$$1",
        "kernel_details": "regs:32 static_shared:16 dynamic_shared:0 grid:8,1,1 block:128,1,1 "
        "occ_pct:0",
        "level 0": "forward",
        "level 1": "aten::mm",
        "tf_op": "aten/mm:mm",
        "step_num": 2,
    }
    assert [event.stats["step_num"] for event in gpu.events("gemm_backward")] == [1, 2, 3, 4]
    copy = gpu.events("MemcpyHToD")[0].stats["memcpy_details"]
    assert copy == "kind_src:pinned kind_dst:device size:4096 dest:0 async:0"
    collective = gpu.events("ncclKernel_AllReduce_Sum_float")[2].stats
    assert (collective["collective_seq"], collective["collective_bytes"]) == (3, 1024)
    forward, backward = space.events("aten::mm")[0].stats, space.events("MmBackward0")[0].stats
    assert forward["torch_thread"] == backward["forward_thread"] == 3
    assert forward["sequence_nr"] == backward["sequence_nr"]


def test_kernel_before_its_launch_is_joined_and_one_with_no_time_is_counted(rig):
    t = 10**9
    events = [span("cpu_op", "aten::mm", t, 9), span("cuda_runtime", "launch", t, 5, correlation=1)]
    events += [kernel("early", t - 50, 5, 1), kernel("orphan", t, 1, 2), kernel("untimed", 0, 0, 3)]
    path = write_trace(rig.folder / "trace.json", events)
    space = imported(rig, path, exit_code=3)
    assert space.events("early")[0].stats["level 0"] == "aten::mm"
    assert space.events("orphan") and not space.events("untimed")
    assert "1 event of its trace had no usable time" in space.warnings[0]


@pytest.mark.parametrize("names_first", [True, False])
def test_thread_is_not_named_after_the_stream_with_its_id(rig, names_first):
    def name(what, pid, text):
        return dict(ph="M", name=what, pid=pid, tid=7, args={"name": text})

    names = [name("thread_name", 7, "main"), name("thread_name", 0, "stream 7")]
    names += [name("process_name", 7, "python"), name("process_name", 0, "GPU")]
    events = [kernel("k", 2, 1, 1), span("cpu_op", "op", 1, -(10**15), pid=7, tid=7)]
    path = write_trace(rig.folder / "t.json", names + events if names_first else events + names)
    (line,) = imported(rig, path).plane("/host:CPU").lines
    assert (line.name, line.events[0].duration_ps, line.events[0].stats) == (
        "main",
        0,
        {"cut": "stop"},
    )
    assert merge(rig, path)[1][0]["processes"][0]["command"] == "python"


def test_json_as_it_is_really_saved(rig):
    text = (
        b'\xef\xbb\xbf\r\n[{"ph":"B","name":"a\x01\xff","pid":1,"tid":1,"ts":1e1},\r\n'
        b'{"ph":"X","name":"b","pid":1,"tid":1,"ts":"10.000001","dur":2,"args":{"x":NaN}},'
        b'{"ph":"E","pid":1,"tid":1,"ts":15},{"ph":"B","name":"open","pid":1,"tid":1,"ts":12},]'
    )
    command = [PLANETRACE, "export", "/dev/stdin", "--format", "xspace", "-o", "-"]
    piped = subprocess.run(command, input=text, capture_output=True, check=True).stdout
    events = [(e.name, e.start_ps, e.duration_ps) for e in xspace_reader.parse(piped).events()]
    assert events == [("a \ufffd", 0, 5e6), ("b", 1, 2e6), ("open", 2e6, 3e6)]


JAX, TORCH = JAX_SAMPLE.read_bytes(), TORCH_SAMPLE.read_bytes()
BAD_FILES = {
    "is empty": b"",
    "seems to be an XSpace, but it is cut short": JAX[:300],
    "seems to be an XSpace, but it is damaged": b"\x0a\x0b\x12\x09/host:CPU" + bytes(99),
    "gzip file that is cut short": TORCH[:60],
    "JSON trace, but it is cut short": gzip.decompress(TORCH)[:100],
    "JSON trace, but it is damaged at byte 17": b'{"traceEvents": [oops]}',
    "JSON trace with no usable events": b'{"traceEvents": []}',
    "JSON with no trace events": b'{"name": "package"}',
    "nested past the limit": b"[" * 100_000,
    "record past the limit of 32": gzip.compress(b'[{"name":"' + b"x" * (33 << 20), 1),
    "plain text": b"step,loss\n1,0.5\n",
    "HTML": b"<!DOCTYPE html>",
    "zip archive": b"PK\x03\x04" + bytes(30),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "pprof profile": gzip.compress(b"\x0a\x04\x08\x01\x10\x02"),
    "binary data": bytes(range(256)),
}


@pytest.mark.parametrize("verdict", BAD_FILES)
def test_bad_file_is_named_with_what_it_seems_to_be(rig, verdict):
    path = rig.folder / "bad.xplane.pb"
    path.write_bytes(BAD_FILES[verdict])
    alone, hosts = merge(rig, path)
    assert (alone.returncode, hosts) == (1, False)
    assert str(path) in alone.stderr and verdict in alone.stderr
    among_good, hosts = merge(rig, TF_SAMPLE, path)
    assert (among_good.returncode, len(hosts)) == (3, 1)
    assert verdict in among_good.stderr


def test_our_own_exports_and_empty_folders_are_named_too(rig):
    assert "Perfetto trace" in merge(rig, export(rig, "perfetto", TF_SAMPLE))[0].stderr
    (rig.folder / "nothing").mkdir()
    assert "nothing is an empty folder" in merge(rig, rig.folder / "nothing")[0].stderr
    assert "No such file" in merge(rig, rig.folder / "missing")[0].stderr


def test_no_command_replaces_its_input_or_empties_a_linked_file(rig):
    traces = rig.folder / "traces"
    assert rig.client("export", TORCH_SAMPLE, "-f", "chrome", "--per-rank", "-o", traces).stdout
    (trace,) = traces.iterdir()
    before = trace.read_bytes()
    for command in (
        ["export", trace, "-f", "pprof", "-o", trace],
        ["export", traces, "-f", "chrome", "--per-rank", "-o", traces],
        ["report", traces, "-o", trace],
    ):
        result = rig.client(*command)
        assert result.returncode == 2 and "is an input" in result.stderr
    link = rig.folder / "link.txt"
    link.symlink_to(trace)
    assert rig.client("report", JAX_SAMPLE, "--rank", "99", "-o", link).returncode == 1
    assert trace.read_bytes() == before
    assert rig.client("report", JAX_SAMPLE, "-o", link).returncode == 0
    assert link.is_symlink() and "events" in trace.read_text()


def test_a_mixed_folder_gives_all_and_the_report_has_the_profilers_errors(rig):
    folder = rig.folder / "mixed"
    folder.mkdir()
    error = xspace_class()(errors=["no driver"]).SerializeToString()
    (folder / "jax.xplane.pb").write_bytes(JAX_SAMPLE.read_bytes() + error)
    shutil.copy(TORCH_SAMPLE, folder)
    report = json.loads(rig.client("report", folder, "-f", "json").stdout)
    assert len(report["hosts"]) == 2 and "no driver" in str(report["notes"])


def test_time_between_two_profiles_is_not_idle(rig):
    for start_us in (0, 9_000_000):
        kernel = {"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "dur": 1000}
        trace = {"traceEvents": [{**kernel, "ts": start_us, "args": {"device": 0, "stream": 7}}]}
        (rig.folder / f"{start_us}.json").write_text(json.dumps(trace))
    report = json.loads(rig.client("report", rig.folder, "-f", "json").stdout)
    assert [row["share"] for row in report["gpu_time"]] == [1, 0, 0, 0]
