"""Other tools' profiles for tests: the real samples, and small ones made to order."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from rig import ROOT

JAX_SAMPLE = ROOT / "tests/data/jax_cpu_train.xplane.pb"
TF_SAMPLE = ROOT / "tests/data/tf_cpu_train.xplane.pb"
TORCH_SAMPLE = ROOT / "tests/data/torch_cpu_train.json.gz"
BASE_NS = 1_790_000_000_000_000_000
HOSTILE_NAME = '=1+1 "</script>\\ \x1b[31m é\n'


@functools.cache
def xspace_class():
    """protobuf's own class for XSpace, which unlike xspace_reader keeps every field."""
    with tempfile.NamedTemporaryFile() as file:
        command = ["protoc", f"-I{ROOT}", f"-o{file.name}", ROOT / "proto/xplane.proto"]
        subprocess.run(command, check=True)
        pool = descriptor_pool.DescriptorPool()
        pool.Add(descriptor_pb2.FileDescriptorSet.FromString(file.read()).file[0])
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("tensorflow.profiler.XSpace"))


def xspace_content(path):
    """All that an XSpace says, free of ids that only point and of the order of equals."""
    space = xspace_class().FromString(Path(path).read_bytes())
    planes = {plane.name: _plane_content(plane) for plane in space.planes}
    return planes, list(space.hostnames), list(space.errors), list(space.warnings)


def _plane_content(plane):
    names = {id: metadata.name for id, metadata in plane.stat_metadata.items()}

    def stats(owner):
        kinds = ((stat, stat.WhichOneof("value")) for stat in owner.stats)
        values = ((names[s.metadata_id], kind, kind and getattr(s, kind)) for s, kind in kinds)
        return repr([(k, kind, names[v] if kind == "ref_value" else v) for k, kind, v in values])

    def event(line, e):
        is_timed = e.WhichOneof("data") != "num_occurrences"
        start_ps = line.timestamp_ns * 1000 + e.offset_ps if is_timed else -1
        return start_ps, e.duration_ps, e.num_occurrences, e.metadata_id, stats(e)

    return {
        "id": plane.id,
        "stats": sorted(stats(type(plane)(stats=[stat])) for stat in plane.stats),
        "stat names": {(m.name, m.description) for m in plane.stat_metadata.values()},
        "types": {
            id: (m.name, m.display_name, m.metadata, stats(m), list(m.child_id))
            for id, m in plane.event_metadata.items()
        },
        "lines": {
            (line.id, line.name, line.display_id, line.display_name, line.duration_ps): sorted(
                event(line, e) for e in line.events
            )
            for line in plane.lines
        },
    }


def span(category, name, ts, dur, pid=41, tid=41, **args):
    """A complete event. An underscore in an argument's name stands for a space."""
    args = {key.replace("_", " "): value for key, value in args.items()}
    return dict(ph="X", cat=category, name=name, pid=pid, tid=tid, ts=ts, dur=dur, args=args)


def on_gpu(category, name, ts, dur, correlation, stream=7, **args):
    args.update(device=0, context=1, stream=stream, correlation=correlation)
    return span(category, name, ts, dur, pid=0, tid=stream, **args)


def kernel(name, ts, dur, correlation, **args):
    args.update(grid=[8, 1, 1], block=[128, 1, 1], registers_per_thread=32, shared_memory=16)
    return on_gpu("kernel", name, ts, dur, correlation, **args)


def gpu_step(step):
    """One millisecond, as Kineto lays it out: 300 us of compute, a copy and an all-reduce."""
    t, n = 1000 * step, 10 * step
    group = dict(Process_Group_Name="0", Process_Group_Ranks="[0, 1]", Group_size=2, Seq=step)
    group.update(Collective_name="allreduce", In_msg_nelems=256, dtype="Float")
    copy = {"bytes": 4096, "memory bandwidth (GB/s)": 0.2048}
    flow = dict(cat="fwdbwd", name="fwdbwd", id=step, pid=41)
    shapes = dict(Input_Dims=[[2, 3], [3, 4]], Input_type=["float", "float"])
    return [
        span("user_annotation", f"ProfilerStep#{step}", t, 1000),
        span("python_function", "train.py(12): forward", t + 5, 200),
        span("user_annotation", "forward", t + 10, 190),
        span("cpu_op", "aten::mm", t + 50, 50, Sequence_number=step, Fwd_thread_id=0, **shapes),
        {**flow, "ph": "s", "tid": 41, "ts": t + 50},
        span("cpu_op", "MmBackward0", t + 300, 50, tid=42, Sequence_number=step, Fwd_thread_id=3),
        {**flow, "ph": "f", "tid": 42, "ts": t + 300},
        on_gpu("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", t + 30, 20, n, **copy),
        span("cuda_runtime", "cudaMemcpyAsync", t + 20, 5, correlation=n),
        kernel("gemm", t + 100, 100, n + 1),
        span("cuda_runtime", "cudaLaunchKernel", t + 60, 10, correlation=n + 1),
        kernel("gemm_backward", t + 400, 200, n + 2),
        span("cuda_runtime", "cudaLaunchKernel", t + 310, 10, tid=42, correlation=n + 2),
        on_gpu("cuda_sync", "Stream Wait Event", t + 600, 100, n + 3, stream=20),
        span("cuda_runtime", "cudaStreamWaitEvent", t + 500, 5, correlation=n + 3),
        kernel("ncclKernel_AllReduce_Sum_float", t + 700, 150, n + 4, stream=20, **group),
        span("cuda_runtime", "cudaLaunchKernel", t + 510, 10, correlation=n + 4),
    ]


def write_trace(path, events=None, rank=0, base_ns=BASE_NS):
    """PyTorch's trace JSON; by default, steps 1 to 4 of a GPU job."""
    if events is None:
        events = [event for step in range(1, 5) for event in gpu_step(step)]
    card = dict(id=0, name="NVIDIA H100", totalGlobalMem=1 << 36, computeMajor=9, numSms=132)
    trace = dict(deviceProperties=[card], distributedInfo=dict(rank=rank, world_size=2))
    path.write_text(json.dumps({**trace, "traceEvents": events, "baseTimeNanoseconds": base_ns}))
    return path


def write_ranks(folder):
    """A folder with the traces of two ranks, whose pids and correlation ids are the same."""
    folder.mkdir()
    for rank in range(2):
        write_trace(folder / f"worker{rank}.pt.trace.json", rank=rank)
    return folder


def merge(rig, *inputs):
    """The command's result, and the hosts of the session that it wrote, if it wrote one."""
    session = rig.new_path("session")
    result = rig.client("merge", *inputs, "-o", session)
    manifest = session / "session.json"
    return result, manifest.exists() and json.loads(manifest.read_text())["hosts"]


def export(rig, format, *inputs, name="out", exit_code=0):
    output = rig.new_path(name)
    result = rig.client("export", *inputs, "--format", format, "-o", output)
    assert result.returncode == exit_code, result.stderr
    return output
