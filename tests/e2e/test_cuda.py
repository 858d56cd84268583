"""What a capture shows of GPU work, with the stand-in CUDA stack of tests/fakes."""

import collections
import json

import pytest
import real_cupti
from rig import BUILD

GEMM = "_Z4gemmPf"
ALL_KINDS = [
    f"kernel {GEMM} 5 grid=4,2,1 block=256 regs=64 shared=1024 dynamic=2048",
    "copy htod 4096 2 pinned=1",
    "copy dtoh 512",
    "copy dtod 64",
    "copy peer 128",
    "memset 256 3",
    "malloc a 8192",
    "free a",
    "sync",
]
ALL_KINDS_COUNTS = {
    "gemm(float*)": 5,
    "MemcpyHToD": 2,
    "MemcpyDToH": 1,
    "MemcpyDToD": 1,
    "MemcpyP2P": 1,
    "Memset": 3,
    "MemoryAlloc": 1,
    "MemoryFree": 1,
    "Context Sync": 1,
}


def gpu_events(session):
    lines = [line for plane in session.space.planes_starting("/device:") for line in plane.lines]
    return [event for line in lines if line.name != "_counters_" for event in line.events]


def counts(session):
    return collections.Counter(event.name for event in gpu_events(session))


def test_each_kind_of_record_has_its_details(daemon):
    job = daemon.cuda_job(first=["init", "name-stream compute"])
    with daemon.capture() as session:
        job.do(*ALL_KINDS)

    session.expect_complete()
    assert counts(session) == ALL_KINDS_COUNTS
    stats = {event.name: event.stats for event in gpu_events(session)}
    assert stats["gemm(float*)"]["kernel_details"] == (
        "regs:64 static_shared:1024 dynamic_shared:2048 grid:4,2,1 block:256,1,1 occ_pct:50"
    )
    assert stats["MemcpyHToD"]["memcpy_details"].startswith(
        "kind_src:pinned kind_dst:device size:4096"
    )
    assert " dest:1 " in stats["MemcpyP2P"]["memcpy_details"]
    assert stats["Memset"]["Memset_details"].startswith("kind:device num_bytes:256")
    assert stats["MemoryAlloc"]["memalloc_details"] == "kind:device num_bytes:8192"
    plane = session.space.plane("/device:GPU:0")
    assert (plane.stats["compute_cap_major"], plane.stats["core_count"]) == (9, 132)
    assert "H100" in plane.stats["gpu_device_name"]
    (stream,) = (line for line in plane.lines if line.id == 7)
    assert stream.name.startswith("Stream #7(Kernel,MemcpyH2D")
    assert stream.display_name.endswith(" compute")
    launches = {e.stats["correlation_id"]: e for e in session.space.events("cudaLaunchKernel")}
    for kernel in session.kernels():
        launch = launches[kernel.stats["correlation_id"]]
        assert launch.start_ps <= kernel.start_ps and launch.stats["device_id"] == 0
    assert session.space.events("CUPTI instrumentation")


@pytest.mark.parametrize("release", ["12.1", "12.8", "13.0"])
def test_decoder_agrees_with_the_real_cupti(daemon, release):
    library = real_cupti.install(BUILD / "real-cupti", [release])[release]
    job = daemon.cuda_job(FAKE_CUPTI_VERSION=release, FAKE_CUPTI_REAL=str(library))
    with daemon.capture() as session:
        job.do("push scope", *ALL_KINDS, "pop")
    session.expect_complete()
    assert counts(session) == ALL_KINDS_COUNTS
    assert {kernel.stats["level 0"] for kernel in session.kernels()} == {"scope"}


@pytest.mark.parametrize(
    "knobs",
    [
        {},
        {"FAKE_CUPTI_LATE_MS": "250", "FAKE_CUPTI_REUSE_NAMES": "1"},
        {"FAKE_CUPTI_NESTED": "own", "FAKE_CUPTI_VERSION": "12.4"},
        {"FAKE_CUPTI_NESTED": "hidden", "FAKE_CUPTI_VERSION": "13.2"},
    ],
    ids=["plain", "late-and-reused", "own-ids", "hidden-driver"],
)
def test_each_kernel_gets_the_scopes_of_its_launch(daemon, knobs):
    job = daemon.cuda_job(**knobs)
    step = "push train#step_num={i},who=outer# ; push layer{i}#who=inner# ; kernel k{i} 20 ; pop"
    with daemon.capture() as session:
        job.do(f"repeat 150 {step} ; thread kernel backward{{i}} api=driver")
        job.do("repeat 150 pop", "kernel bare", "sync")

    session.expect_complete()
    assert len(session.kernels()) == 150 * 21 + 1
    for i in range(60):
        for kernel in session.device_events(f"k{i}"):
            wanted = {f"level {i}": "train", f"level {i + 1}": f"layer{i}", "who": "inner"}
            assert (
                kernel.stats.items() >= {**wanted, "step_num": i, "nvtx_range": f"layer{i}"}.items()
            )
        assert len(session.device_events(f"k{i}")) == 20
        (backward,) = session.device_events(f"backward{i}")
        assert backward.stats["step_num"] == i and "level 0" not in backward.stats
    (bare,) = session.device_events("bare")
    assert not {"level 0", "step_num"} & bare.stats.keys() and bare.stats["tf_op"] == "bare:bare"
    assert not session.processes[0]["counts"]


def test_ranks_that_each_see_device_0_get_their_own_planes(daemon):
    cards = [*range(8), 0]
    jobs = [daemon.cuda_job(FAKE_CUDA_CARDS="8", CUDA_VISIBLE_DEVICES=str(card)) for card in cards]
    with daemon.capture() as session:
        for number, job in enumerate(jobs):
            job.do(f"kernel job{number}", "sync")

    session.expect_complete()
    planes = session.space.planes_starting("/device:GPU:")
    assert len(planes) == len({plane.id for plane in planes}) == 8
    for plane in planes:
        names = {e.name for e in plane.events() if "kernel_details" in e.stats}
        card = int(plane.stats["gpu_uuid"][-2:], 16)
        assert names == {f"job{number}" for number in range(9) if cards[number] == card}
        assert len({line.id for line in plane.lines}) == len(plane.lines)
    assert len({kernel.stats["correlation_id"] for kernel in session.kernels()}) == 9


def test_ranges_end_through_the_payload_extension(daemon):
    job = daemon.cuda_job()
    with daemon.capture() as session:
        job.do("push ncclCommInitRank", "pop-payload", "push outer", "push-payload", "pop")
        job.do("kernel k", "sync", "pop")
    (kernel,) = session.kernels()
    assert kernel.stats["level 0"] == "outer" and "level 1" not in kernel.stats


def test_naming_a_stream_spares_the_graph_that_it_is_building(daemon):
    job = daemon.cuda_job()
    job.do("graph-begin g stream=1", "name-stream side stream=1", "kernel k", "graph-end stream=1")
    with daemon.capture() as session:
        job.do("graph-launch g", "sync")
    assert len(session.device_events("k")) == 1


def test_odd_records_are_counted(daemon):
    knobs = {"FAKE_CUPTI_ZERO_TIME_EVERY": "50", "FAKE_CUPTI_DROP_EVERY": "33"}
    job = daemon.cuda_job(FAKE_CUPTI_UNKNOWN_EVERY="20", **knobs)
    with daemon.capture() as session:
        job.do(f"kernel {GEMM} 100", "sync")
    (process,) = session.processes
    assert (session.exit_code, len(session.kernels()), int(process["dropped"])) == (3, 95, 5)
    assert "2 events dropped, because CUPTI could not time them" in process["reason"]
    assert process["counts"] == {"gpu_records_without_times": "2", "unknown_gpu_records": "5"}


def test_kernel_that_is_running_at_the_stop_is_shown_cut(daemon):
    job = daemon.cuda_job()
    with daemon.capture() as session:
        job.do("kernel stuck ns=60000000000", "sleep 20")
    assert [kernel.stats["cut"] for kernel in session.kernels()] == ["stop"]


def test_step_of_the_wall_clock_does_not_move_kernels(daemon):
    job = daemon.cuda_job(FAKE_CUPTI_STEP_AFTER="1", FAKE_CUPTI_STEP_MS="3600000")
    with daemon.capture() as session:
        job.do("kernel trigger", "sync", "sleep 400", "push after", "kernel k 5", "sync", "pop")
    (scope,) = session.space.events("after")
    kernels = session.device_events("k")
    assert [kernel.stats["level 0"] for kernel in kernels] == ["after"] * 5
    assert all(scope.start_ps < kernel.start_ps < scope.end_ps for kernel in kernels)


def test_questions_around_each_launch_are_left_out(daemon):
    job = daemon.cuda_job()
    with daemon.capture() as session:
        job.do("repeat 20 ask-questions ; get-device ; kernel k", "sync")
    names = {event.name for event in session.space.events(None, "/host:CPU")}
    launches_and_waits = {"cudaLaunchKernel", "cuLaunchKernel"}
    launches_and_waits |= {"cudaDeviceSynchronize", "cuCtxSynchronize"}
    assert {name for name in names if name.startswith("cu")} == launches_and_waits


def test_device_wide_wait_has_no_stream_in_a_chrome_trace(daemon, tmp_path):
    job = daemon.cuda_job()
    with daemon.capture() as session:
        job.do("kernel k 3 stream=1", "sync stream=1", "sync")
    daemon.client("export", session.folder, "--format", "chrome", "-o", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    streams = {e["name"]: e["args"]["stream"] for e in events if e["name"].endswith(" Sync")}
    assert streams == {"Stream Sync": 13, "Context Sync": -1}


def test_wait_on_an_unknown_device_is_not_put_on_gpu_0(daemon):
    job = daemon.cuda_job(FAKE_CUPTI_NO_CONTEXTS="1")
    with daemon.capture() as session:
        job.do("device 1", "sync")
    session.expect_complete()
    assert not gpu_events(session)
    assert len(session.space.events("Context Sync", "/host:CPU")) == 1
    assert session.processes[0]["counts"] == {"device_events_without_gpu": "1"}


def test_kernels_of_a_compiled_region_are_ops_of_their_own(daemon):
    job = daemon.cuda_job()
    with daemon.capture() as session:
        job.do("push Torch-Compiled Region: 0/0", "push CompiledFunction")
        job.do("kernel triton_poi_fused_sin_0 api=driver", "push aten::mm ; kernel gemm ; pop")
        job.do("kernel triton_red_fused_sum_1 api=driver", "pop", "pop", "sync")
    ops = {kernel.name: kernel.stats["tf_op"] for kernel in session.kernels()}
    region = "Torch-Compiled Region/ 0/0/CompiledFunction"
    assert ops == {
        "triton_poi_fused_sin_0": f"{region}/triton_poi_fused_sin_0:triton_poi_fused_sin",
        "gemm": "aten/mm:mm",
        "triton_red_fused_sum_1": f"{region}/triton_red_fused_sum_1:triton_red_fused_sum",
    }


@pytest.mark.slow
def test_real_pytorch_names_its_compiled_regions_without_compiling_again(daemon, frameworks_python):
    script = """
import sys, torch
compiled = torch.compile(lambda x: x.sin().sum(), backend="aot_eager")
for _ in sys.stdin:
    compiled(torch.ones(4, requires_grad=True)).backward()
    print("ok", torch._dynamo.utils.counters["stats"]["unique_graphs"], flush=True)
"""
    job = daemon.job(frameworks_python, "-c", script, first=["run"])
    with daemon.capture("--torch") as session:
        assert job.do("run") == "1"
    names = {event.name for event in session.space.events()}
    assert {"Torch-Compiled Region: 0/0", "CompiledFunction", "CompiledFunctionBackward"} <= names
