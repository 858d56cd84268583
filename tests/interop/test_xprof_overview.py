"""The real XProf's overview page says of an export what `report` says of its input."""

from statistics import mean

import pytest
import xspace_reader
from foreign_profiles import TORCH_SAMPLE, export, kernel, span, write_trace
from reports import view
from xprof_tools import XProfRun

LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
STEPS = 12


def launch(name, ts, start, dur, correlation):
    call = span("cuda_runtime", "cudaLaunchKernel", ts, 2, correlation=correlation)
    return [call, kernel(name, start, dur, correlation)]


def gpu_job(load_us=0, idle_us=0, lag_us=0, between=False, kernels=("gemm",)):
    """A step loads, idles, computes for 600 us and communicates for 200 us, `lag_us` later."""
    events, period = [], load_us + idle_us + 800
    for step in range(STEPS):
        at, outside = step * period + 10, load_us if between else 0
        events.append(
            span("user_annotation", f"ProfilerStep#{step}", at + outside, period - outside)
        )
        if load_us:
            events.append(span("user_annotation", LOADER, at, load_us))
        at += load_us + idle_us
        for i, name in enumerate(kernels):
            length = 600 // len(kernels)
            events += launch(name, at + 3 * i, at + lag_us + i * length, length, 100 * step + i + 1)
        events += launch("ncclKernel_AllReduce", at + 90, at + lag_us + 600, 200, 100 * step + 99)
    return events


def mean_of(steps, key):
    return mean(step[key] for step in steps) * 1e6


@pytest.mark.parametrize(
    "job",
    [
        dict(load_us=1200),
        dict(idle_us=700),
        dict(load_us=1200, idle_us=300, lag_us=50),
        dict(lag_us=5000),
    ],
    ids=["loader", "idle", "gpu-lags", "host-far-ahead"],
)
def test_step_time_and_its_parts_on_a_gpu(rig, job):
    trace = write_trace(rig.new_path("job.json"), gpu_job(**job))
    summary = view(rig, "summary", trace)
    run = XProfRun(export(rig, "xprof", trace))
    steps = run.steps()
    step_ns = summary["step_time"][0]["mean_ns"]
    assert len(steps) == STEPS - 2  # XProf leaves out the first and the last.
    assert mean_of(steps, "stepTimeMs") == pytest.approx(step_ns, rel=0.01)
    assert mean_of(steps, "deviceComputeTimeMs") == pytest.approx(600_000)
    assert mean_of(steps, "deviceCollectivesTimeMs") == pytest.approx(200_000)
    # What the GPU works on meanwhile is no wait for input.
    input_ns = 1000 * max(job.get("load_us", 0) - job.get("lag_us", 0), 0)
    assert mean_of(steps, "infeedTimeMs") == pytest.approx(input_ns)
    idle = {row["part"]: row["share"] for row in summary["gpu_time"]}["idle"]
    idle_ns = mean_of(steps, "infeedTimeMs") + mean_of(steps, "otherTimeMs")
    if job.get("lag_us", 0) < 800:  # Else the report's time begins long before the GPU's work.
        assert idle_ns / step_ns == pytest.approx(idle, abs=0.01)


def test_batch_that_is_loaded_between_steps_is_input(rig):
    trace = write_trace(rig.new_path("job.json"), gpu_job(load_us=1200, between=True))
    steps = XProfRun(export(rig, "xprof", trace)).steps()
    assert mean_of(steps, "infeedTimeMs") / mean_of(steps, "stepTimeMs") == pytest.approx(0.6)


@pytest.mark.parametrize("format", ["xprof", "xspace"])
def test_share_of_16_bit_compute(rig, format):
    narrow = [
        "nvjet_tst_128x64_64x8_2x1_v_bz_TNT",
        "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n",
        "void at::native::vectorized_elementwise_kernel<8, at::native::FillFunctor<c10::BFloat16>>",
        "void at::native::reduce_kernel<c10::Half>",
        "ampere_fp16_s16816gemm",
        "void flash::flash_fwd_kernel<Traits>",
    ]
    wide = ["ampere_sgemm_128x64_nn", "nvjet_sss_64x64", "sm80_xmma_gemm_f32f32_tf32", "k_c3af16e"]
    trace = write_trace(rig.new_path("job.json"), gpu_job(kernels=narrow + wide))
    name = "all.xplane.pb" if format == "xspace" else "logs"
    overview = XProfRun(export(rig, format, trace, name=name)).overview()
    assert overview["device_compute_16bit_percent"] == "60.0%"


def test_input_time_of_a_real_trace_without_a_gpu(rig):
    parts = {
        row["part"]: row["time_ns"] for row in view(rig, "summary", TORCH_SAMPLE)["step_parts"]
    }
    steps = XProfRun(export(rig, "xprof", TORCH_SAMPLE)).steps()
    assert mean_of(steps, "stepTimeMs") == pytest.approx(sum(parts.values()), rel=0.001)
    assert mean_of(steps, "infeedTimeMs") == pytest.approx(parts["loading"], rel=0.01)


def test_steps_inside_a_marked_epoch_are_the_steps(rig):
    events = [span("user_annotation", "ProfilerStep#900", 1, 2000 * STEPS + 20)]
    trace = write_trace(rig.new_path("job.json"), events + gpu_job(load_us=1200))
    assert view(rig, "summary", trace)["step_time"][0]["mean_ns"] == 2e6
    steps = XProfRun(export(rig, "xprof", trace)).steps()
    assert [step["stepTimeMs"] for step in steps] == pytest.approx([2] * (STEPS - 2), abs=0.001)


@pytest.mark.parametrize("on_gpu", [True, False], ids=["gpu", "cpu"])
def test_reading_the_export_again_counts_nothing_twice(rig, on_gpu):
    events = gpu_job(load_us=1200, kernels=["gemm_bf16"])
    trace = write_trace(rig.new_path("job.json"), events) if on_gpu else TORCH_SAMPLE
    logdir, plain = export(rig, "xprof", trace), export(rig, "xspace", trace)
    drawn, recorded = xspace_reader.load(next(logdir.rglob("*.pb"))), xspace_reader.load(plain)
    assert len(drawn.events()) > len(recorded.events())
    again, first = view(rig, "summary", logdir), view(rig, "summary", plain)
    for key in ("events", "step_time", "step_parts", "gpu_time", "kernels", "ops"):
        assert again[key] == first[key]
    assert again["events"] == view(rig, "summary", trace)["events"]


def test_captured_gpu_job_has_its_steps_whole_length(daemon, tmp_path):
    job = daemon.cuda_job()
    step = "push train#step_num={i}# ; sleep 10 ; kernel gemm_bf16 ns=2000000 ; sync ; pop"
    with daemon.capture("--logdir", tmp_path / "logs") as session:
        job.do(f"repeat 4 {step}")
    run = XProfRun(tmp_path / "logs")
    (row,) = view(daemon, "steps", session.folder)["steps"]
    assert mean_of(run.steps(), "stepTimeMs") == pytest.approx(row["mean_ns"], rel=0.02)
    assert mean_of(run.steps(), "deviceComputeTimeMs") == pytest.approx(2e6, rel=0.01)
    assert run.overview()["device_compute_16bit_percent"] == "100.0%"
