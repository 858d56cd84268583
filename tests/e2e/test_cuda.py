"""The shipped agent and daemon against the stand-in CUDA stack of tests/fakes."""

import collections
import json
import shutil
import signal

import pytest
import real_cupti
from harness import wait_for
from rig import BUILD, FAKE_CUDA_JOB, FAKES

GEMM = "_Z4gemmPf"
CUPTI = str(FAKES / "cupti/libcupti.so.13")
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


def calls(log):
    return [line.split()[2:] for line in log.read_text().splitlines()] if log.exists() else []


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


def test_exit_waits_for_a_stop_that_is_under_way(daemon, tmp_path):
    log = tmp_path / "cupti.log"
    job = daemon.cuda_job(FAKE_CUPTI_LOG=str(log), FAKE_CUPTI_HANG="cuptiActivityDisable:1:500")
    with daemon.capture() as session:
        job.do(f"kernel {GEMM} 4", "sync")
        session.process.send_signal(signal.SIGINT)
        wait_for(lambda: "cuptiActivityDisable" in log.read_text(), "the stop")
        job.finish()
        session.process.wait()
    assert calls(log)[-1][0] == "cuptiUnsubscribe"
    assert (session.exit_code, len(session.kernels())) == (0, 4)


@pytest.mark.parametrize(
    "call",
    [
        "cuptiGetVersion",
        "cuptiSubscribe_v2",
        "cuptiGetThreadIdType",
        "cuptiSetThreadIdType",
        "cuptiActivityRegisterCallbacks",
        "cuptiGetTimestamp",
        "cuptiActivityEnableAndDump",
        "cuptiActivityEnable",
        "cuptiActivityFlushAll",
        "cuptiActivityGetNextRecord",
        "cuptiActivityGetNumDroppedRecords",
        "cuptiActivityDisable",
        "cuptiUnsubscribe",
    ],
)
def test_failing_call_is_named_and_the_job_goes_on(daemon, call):
    job = daemon.cuda_job(FAKE_CUPTI_FAIL=call)
    with daemon.capture() as session:
        job.do("push scope", f"kernel {GEMM} 3", "sync", "pop")
    assert session.exit_code == 3
    assert f"{call} failed" in session.processes[0]["reason"]
    assert "capture again" in session.processes[0]["reason"]
    assert len(session.space.events("scope")) == 1
    job.do(f"kernel {GEMM} 3", "sync")
    job.finish()


@pytest.mark.parametrize(
    "call",
    [
        "cuptiEnableCallback",
        "cuptiGetCallbackName",
        "cuptiActivityEnableRuntimeApi",
        "cuptiGetResultString",
    ],
)
def test_failing_convenience_loses_no_kernel(daemon, call):
    job = daemon.cuda_job(FAKE_CUPTI_FAIL=call)
    with daemon.capture() as session:
        job.do("push scope", f"kernel {GEMM} 3", "sync", "pop")
    session.expect_complete()
    assert [kernel.stats["level 0"] for kernel in session.kernels()] == ["scope"] * 3


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"FAKE_CUPTI_HELD": "1"}, "another profiler holds CUPTI"),
        ({"FAKE_CUPTI_FATAL_AFTER": "5"}, "fatal error"),
        ({"FAKE_CUPTI_STEAL_AFTER": "5"}, "did not return its buffers"),
        ({"FAKE_CUPTI_FOREIGN_BUFFER": "1"}, "another profiler in the job"),
        ({"FAKE_CUPTI_HANG": "cuptiActivityFlushAll"}, "did not stop"),
        ({"PLANETRACE_CUPTI": "/no/such/libcupti.so"}, "CUPTI does not load"),
        ({"CUDA_INJECTION64_PATH": "/no/such/tool.so"}, "CUDA_INJECTION64_PATH"),
    ],
    ids=["held", "fatal", "stolen", "foreign", "hung", "missing", "displaced"],
)
def test_trouble_has_a_reason_and_spares_host_events(daemon, knobs, reason):
    job = daemon.cuda_job(first=["init", "mark hello"], **knobs)
    with daemon.capture("--prepare-timeout", "2s") as session:
        job.do("push scope", f"kernel {GEMM} 10", "sync", "pop")
    assert session.exit_code == 3
    assert reason in session.processes[0]["reason"]
    assert len(session.space.events("scope")) == 1
    assert not session.device_events("foreign_kernel")
    job.do(f"kernel {GEMM} 3", "sync")
    job.finish()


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


def test_cupti_is_untouched_until_a_capture_and_restored_after(daemon, tmp_path):
    log = tmp_path / "cupti.log"
    job = daemon.cuda_job(first=["init", f"kernel {GEMM}"], FAKE_CUPTI_LOG=str(log))
    assert daemon.client("doctor").returncode == 0
    with daemon.capture("--no-gpu"):
        job.do(f"kernel {GEMM}")
    assert not calls(log)

    with daemon.capture():
        job.do(f"kernel {GEMM}", "sync")
    made = calls(log)
    enabled = {
        kind for name, kind in made if name in ("cuptiActivityEnable", "cuptiActivityEnableAndDump")
    }
    assert enabled == {kind for name, kind in made if name == "cuptiActivityDisable"}
    assert [kind for name, kind in made if name == "cuptiSetThreadIdType"] == ["1", "0"]
    assert [on for name, on in made if name == "cuptiActivityEnableAllSyncRecords"] == ["0", "1"]
    assert made[-1][0] == "cuptiUnsubscribe"
    assert not any(name == "cuptiFinalize" for name, _ in made)
    job.do("subscribe")


@pytest.mark.parametrize(
    ("release", "finalized"), [("13.0", [["cuptiFinalize", "1"]]), ("12.4", []), ("13.2", [])]
)
def test_teardown_happens_in_an_exit_callback_where_it_is_safe(
    daemon, tmp_path, release, finalized
):
    log = tmp_path / "cupti.log"
    job = daemon.cuda_job(FAKE_CUPTI_LOG=str(log), FAKE_CUPTI_VERSION=release)
    job.do("spawn repeat 5000 get-device ; sleep 2")
    with daemon.capture("--cupti-teardown") as session:
        job.do(f"kernel {GEMM} 4", "sync")
    assert (session.exit_code, len(session.kernels())) == (0, 4)
    assert [call for call in calls(log) if call[0] == "cuptiFinalize"] == finalized


def test_cuda_that_starts_in_mid_capture_is_traced_from_then(daemon):
    job = daemon.cuda_job(first=["mark hello"])
    with daemon.capture() as without_cuda:
        job.do("mark again")
    without_cuda.expect_complete()
    with daemon.capture() as session:
        job.do("push opened before", "sleep 30", "init", f"kernel {GEMM} 4", "sync", "pop")
    session.expect_complete()
    assert [kernel.stats["level 0"] for kernel in session.kernels()] == ["opened before"] * 4
    assert "H100" in session.space.plane("/device:GPU:0").stats["gpu_device_name"]


def test_exit_and_fork_in_mid_capture_lose_nothing(daemon):
    job = daemon.cuda_job()
    with daemon.capture() as session:
        job.do(f"kernel {GEMM} 4", "fork mark child", f"kernel {GEMM} 3", "sync")
        job.finish()
    session.expect_complete()
    assert len(session.kernels()) == 7


def test_cupti_is_found_beside_the_runtime_or_reused(daemon, tmp_path):
    wheels = tmp_path / "site-packages/nvidia"
    runtime, cupti = wheels / "cuda_runtime/lib", wheels / "cuda_cupti/lib"
    for folder, library in ((runtime, "libcudart.so.12"), (cupti, "cupti/libcupti.so.12")):
        folder.mkdir(parents=True)
        shutil.copy(FAKES / library, folder)
    beside = daemon.job(
        FAKE_CUDA_JOB, first=["init"], FAKE_CUDA_RUNTIME=f"{runtime}/libcudart.so.12"
    )
    # A second copy would abort this one.
    loaded = daemon.cuda_job(
        first=["init", f"load-cupti path={cupti}/libcupti.so.12", "subscribe", "unsubscribe"]
    )
    with daemon.capture() as session:
        for job in (beside, loaded):
            job.do(f"kernel {GEMM}", "sync")
    session.expect_complete()
    assert len(session.kernels()) == 2
    assert daemon.client("doctor", "--all").stdout.count(f"{cupti}/libcupti.so.12") == 2


def test_doctor_names_a_conflict_and_its_cure(daemon):
    job = daemon.cuda_job(first=["init", f"load-cupti path={CUPTI}", "subscribe"])
    with daemon.capture():
        job.do("mark hello")
    doctor = daemon.client("doctor", "--all")
    assert doctor.returncode != 0
    for text in ("supports CUDA 13.0", "API version 130001", "end that profiler"):
        assert text in doctor.stdout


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


def test_memory_for_cupti_is_given_back_after_a_capture(daemon):
    def mapped_kib():
        with open(f"/proc/{job.process.pid}/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if line.split()[1] == "rw-p"]
        return sum(int(end, 16) - int(start, 16) for start, end in spans) >> 10

    job = daemon.cuda_job()
    with daemon.capture():
        job.do("kernel k", "sync")
    before = mapped_kib()
    with daemon.capture():
        # Nothing behind the first kernel finishes, so CUPTI holds 14 MiB of buffers at once.
        job.do("repeat 60 kernel slow stream={i} ns=1000000000 ; flood k 1000 stream={i}", "sync")
    assert mapped_kib() - before < 4096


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
