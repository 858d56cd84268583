"""Captures that overlap in a process that uses CUDA and NCCL, against the stand-ins."""

import collections
import contextlib
import time

import pytest
from harness import wait_for
from rig import FAKE_CUDA_JOB, FAKES, PLANETRACE
from scripted_daemon import Message, ScriptedDaemon

FOR_EVER = "ns=600000000000"
CUPTI = str(FAKES / "cupti/libcupti.so.13")


class Window(contextlib.ExitStack):
    """A capture that starts now and ends at `close`, so that captures need not nest."""

    def __init__(self, daemon, *flags):
        super().__init__()
        self.session = self.enter_context(daemon.capture("--no-counters", *flags))


def work(phase):
    """Its kernels, its collective and its scope each tell which phase they belong to."""
    return f"push p{phase} ; kernel k{phase} 3 ; allreduce {phase} ; pop ; sync ; comm-wait"


def contents(session):
    kernels = collections.Counter(
        (kernel.name, kernel.stats.get("level 0"))
        for kernel in session.kernels()
        if "nccl" not in kernel.name
    )
    collectives = session.space.events("AllReduce", "/host:CPU")
    assert all(event.duration_ps > 0 and "cut" not in event.stats for event in collectives)
    return {
        "kernels": kernels,
        "launches": len(session.space.events("cudaLaunchKernel")),
        "collectives": sorted(event.stats["collective_bytes"] // 4 for event in collectives),
    }


def expected(gpu_phases, nccl_phases):
    return {
        "kernels": {(f"k{phase}", f"p{phase}"): 3 for phase in gpu_phases},
        "launches": 3 * len(gpu_phases),
        "collectives": nccl_phases,
    }


def statuses(*windows):
    return [window.session.processes[0]["status"] for window in windows]


def test_each_capture_has_its_own_kernels_calls_and_collectives(daemon):
    job = daemon.cuda_job(first=["init", "comm 7"], PLANETRACE_NCCL_ENDS="1")
    neither = Window(daemon, "--no-gpu", "--no-nccl")
    job.do(work(1))
    both = Window(daemon)
    job.do(work(2))
    only_nccl = Window(daemon, "--no-gpu")
    only_gpu = Window(daemon, "--no-nccl")
    job.do(work(3))
    both.close()
    job.do(work(4))
    only_gpu.close()
    job.do(work(5))
    only_nccl.close()
    job.do(work(6))
    restarted = Window(daemon)
    job.do(work(7))
    neither.close()
    job.do(work(8))
    restarted.close()

    assert statuses(neither, both, only_nccl, only_gpu, restarted) == ["complete"] * 5
    assert contents(neither.session) == expected([], [])
    assert contents(both.session) == expected([2, 3], [2, 3])
    assert contents(only_nccl.session) == expected([], [3, 4, 5])
    assert contents(only_gpu.session) == expected([3, 4], [])
    assert contents(restarted.session) == expected([7, 8], [7, 8])
    for window in (both, only_gpu, restarted):
        (plane,) = window.session.space.planes_starting("/device:GPU:")
        assert "H100" in plane.stats["gpu_device_name"]
        assert not window.session.processes[0].get("counts")
    # A kernel is labelled only for a capture that asked for the plugin.
    labels = [kernel.stats.get("collective_seq") for kernel in both.session.kernels()]
    assert sorted(label for label in labels if label is not None) == [1, 2]
    assert all("comm_id" not in kernel.stats for kernel in only_gpu.session.kernels())
    assert "CUPTI" not in neither.session.notes + only_nccl.session.notes


@pytest.mark.slow
def test_capture_waits_for_a_running_kernel_and_spoils_it_for_no_other(daemon):
    job = daemon.cuda_job(first=["init", "comm 7"], PLANETRACE_NCCL_ENDS="1")
    longer, shorter = Window(daemon), Window(daemon)
    job.do("kernel short 5 ; allreduce 1 ns=1500000000 ; sleep 20")
    shorter.close()
    job.do("sync ; comm-wait")
    longer.close()

    assert statuses(longer, shorter) == ["complete"] * 2
    for window, cut in ((shorter, "stop"), (longer, None)):
        *shorts, kernel = sorted(window.session.kernels(), key=lambda one: one.start_ps)
        (collective,) = window.session.space.events("AllReduce", "/host:CPU")
        assert len(shorts) == 5
        assert (kernel.stats.get("cut"), collective.stats.get("cut")) == (cut, cut)
    assert round(kernel.duration_ps / 1e9) == 1500


@pytest.mark.slow
def test_hung_kernel_is_the_loss_of_the_capture_that_stops_first(daemon):
    job = daemon.cuda_job(first=["init", "comm 7"], PLANETRACE_NCCL_ENDS="1")
    last, first, host_only = Window(daemon), Window(daemon), Window(daemon, "--no-gpu")
    job.do(f"kernel short 5 ; allreduce 1 {FOR_EVER} ; sleep 20")
    for window in (host_only, first, last):
        window.close()

    assert statuses(host_only, first, last) == ["complete", "partial", "complete"]
    assert "still running" in first.session.reasons
    assert [kernel.stats.get("cut") for kernel in last.session.kernels()].count("stop") == 1
    assert len(last.session.device_events("short")) == 5
    for window in (host_only, first, last):
        (collective,) = window.session.space.events("AllReduce", "/host:CPU")
        assert collective.stats["cut"] == "stop"


def scripted_cuda_job(rig):
    daemon = ScriptedDaemon(rig)
    return daemon, daemon.job(FAKE_CUDA_JOB, first=["init"], PLANETRACE_CUPTI=CUPTI)


@pytest.mark.slow
def test_capture_that_waits_for_its_window_costs_another_nothing(daemon):
    job = daemon.cuda_job()
    # It prepares at once, since it allows longer for that than it has to wait.
    waiting = ["capture", "--delay", "50s", "--prepare-timeout", "60s"]
    waiting += ["-o", daemon.rig.new_path("session")]
    with daemon.capture("--no-counters") as session:
        daemon.rig.start("waiting", [PLANETRACE, *waiting], daemon.environment)
        time.sleep(0.5)
        job.do(f"kernel short 5 ; kernel hung {FOR_EVER} ; kernel queued ; sleep 20")
    session.expect_complete()
    assert len(session.device_events("short")) == 5
    assert [kernel.stats["cut"] for kernel in session.device_events("hung")] == ["stop"]


def test_prepared_capture_is_told_of_work_that_was_forced_out_before_its_window(rig):
    daemon, job = scripted_cuda_job(rig)
    daemon.record(1, gpu=1)
    daemon.prepare(2, gpu=1)
    job.do(f"kernel short 5 ; kernel hung {FOR_EVER} ; kernel queued ; sleep 20")
    assert daemon.stop(1) == []
    daemon.start(2)
    job.do("sleep 300")
    daemon.record(3, gpu=1)
    assert any("run on into this window" in note for note in daemon.stop(2))


def test_capture_misses_nothing_if_the_last_other_stops_while_it_waits(rig):
    daemon, job = scripted_cuda_job(rig)
    daemon.record(1, gpu=1)
    daemon.record(2, gpu=1)
    job.do(f"kernel hung {FOR_EVER} ; sleep 20")
    daemon.send(Message.STOP, 1, keep_buffer=1)
    job.do("sleep 100")
    daemon.send(Message.STOP, 2, keep_buffer=1)
    for serial in (1, 2):
        daemon.expect(Message.STOPPED, serial)
        assert not any("missing" in note for note in daemon.notes(serial))


def test_records_that_find_no_room_are_no_loss_to_a_window_that_has_closed(rig):
    daemon, job = scripted_cuda_job(rig)
    daemon.record(1, gpu=1)
    daemon.record(2, gpu=1)
    daemon.close_window(1, at_start_of=2)
    # The agent needs three clock pairs to tell a record's time. Nobody reads the buffer.
    job.do("sleep 400 ; kernel k 20000 ns=1000 ; sync")
    wait_for(lambda: daemon.dropped(2) > 0, "drops")
    assert daemon.dropped(1) == 0


def test_capture_is_whole_although_the_gpu_never_rests(daemon):
    job = daemon.cuda_job()
    with daemon.capture("--no-counters"):
        job.do("spawn repeat 100000 kernel busy 2 ns=1000000 ; sleep 1")
        with daemon.capture("--no-counters") as session:
            job.do("kernel marked 7 stream=1 ; sync stream=1")
        job.process.kill()
    session.expect_complete()
    assert len(session.device_events("marked")) == 7


def test_losses_go_to_the_captures_that_they_touch(daemon):
    dropping = daemon.cuda_job(FAKE_CUPTI_DROP_EVERY="10")
    refused = daemon.cuda_job(FAKE_CUPTI_HELD="1")
    host_only, early = Window(daemon, "--no-gpu"), Window(daemon)
    dropping.do("kernel k 20 ; sync ; sleep 250")
    late = Window(daemon)
    dropping.do("kernel k 5 ; sync")
    for window in (late, host_only, early):
        window.close()

    def outcomes(job):
        sessions = [window.session for window in (host_only, early, late)]
        found = [p for one in sessions for p in one.processes if p["pid"] == job.process.pid]
        return [(process["status"], int(process.get("dropped", 0))) for process in found]

    assert outcomes(dropping) == [("complete", 0), ("partial", 2), ("complete", 0)]
    assert outcomes(refused) == [("complete", 0), ("partial", 0), ("partial", 0)]
    assert "another profiler holds CUPTI" in late.session.reasons
