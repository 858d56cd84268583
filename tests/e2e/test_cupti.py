"""How the agent finds, starts and stops CUPTI, and what a capture says when that fails."""

import shutil
import signal

import pytest
from harness import wait_for
from rig import FAKE_CUDA_JOB, FAKES

GEMM = "_Z4gemmPf"
CUPTI = str(FAKES / "cupti/libcupti.so.13")


def calls(log):
    return [line.split()[2:] for line in log.read_text().splitlines()] if log.exists() else []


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
