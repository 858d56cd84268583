"""What CUPTI gets wrong or cannot see when it attaches late, or again."""

import os
import signal
import time

import pytest
from harness import wait_for
from marks import slow
from pythons import DEBIAN, python_job
from rig import FAKES, PLANETRACE


def capture_graph_again(daemon, **knobs):
    job = daemon.cuda_job(first=["init", "graph-begin g", "kernel node 2", "graph-end"], **knobs)
    with daemon.capture() as first:
        job.do("push first ; graph-launch g ; pop ; sync")
    assert [kernel.stats["level 0"] for kernel in first.kernels()] == ["first"] * 2
    with daemon.capture() as session:
        job.do("repeat 3 push eager{i} ; kernel plain ; pop ; push graph{i} ; graph-launch g ; pop")
        job.do("sync")
    session.expect_complete()
    by_start = sorted(session.kernels(), key=lambda kernel: kernel.start_ps)
    return session, [kernel.stats.get("level 0") for kernel in by_start]


@pytest.mark.slow
def test_graph_has_its_scopes_in_later_captures_from_13_1_update_1(daemon):
    _, scopes = capture_graph_again(daemon, FAKE_CUPTI_VERSION="13.1.1")
    assert scopes == [f"{kind}{i}" for i in range(3) for kind in ("eager", "graph", "graph")]


def test_graph_launches_that_share_an_id_lend_no_scopes(daemon):
    session, scopes = capture_graph_again(daemon)
    assert scopes == [scope for i in range(3) for scope in (f"eager{i}", None, None)]
    assert not any("correlation_id" in node.stats for node in session.device_events("node"))
    assert session.processes[0]["counts"] == {"unjoined_device_events": "6"}
    assert any("13.1 Update 1" in note for note in session.processes[0]["notes"])


def test_graph_launch_with_the_id_of_another_call_leaves_that_call_its_kernel(daemon):
    _, scopes = capture_graph_again(daemon, FAKE_CUPTI_GRAPH_IDS="borrowed")
    assert scopes == [f"{kind}{i}" for i in range(3) for kind in ("eager", "graph", "graph")]


@pytest.mark.slow
def test_window_opens_once_earlier_work_has_drained(daemon):
    job = daemon.cuda_job(FAKE_CUDA_SPIN="1")
    # The job waits for a second of untraced work, and then keeps the GPU busy.
    job.do("kernel before ns=1000000000", "spawn sync ; kernel after 1000 ns=5000000")
    with daemon.capture() as session:
        pass
    session.expect_complete()
    first = min(session.kernels(), key=lambda kernel: kernel.start_ps)
    assert (first.name, first.stats["cut"][:5]) == ("after", "start")


@pytest.mark.parametrize(
    ("before_s", "lines", "cut"),
    [
        slow(3, ["kernel behind", "sync"], "start"),
        slow(3, ["sync"], "start"),
        (600, ["kernel behind", "sleep 50"], "start and stop"),
    ],
    ids=["kernel-behind-it", "wait-for-it", "hung"],
)
def test_work_from_before_the_capture_is_no_idle_time(daemon, before_s, lines, cut):
    job = daemon.cuda_job(first=["init", f"kernel before ns={before_s}000000000"])
    with daemon.capture() as session:
        job.do(*lines)
    (unseen,) = session.device_events("Work launched before the capture")
    assert unseen.stats["cut"] == cut
    assert session.exit_code == 3 and "launched before the capture" in session.reasons
    assert all(kernel.start_ps == unseen.end_ps for kernel in session.kernels())


def test_a_copy_that_has_not_begun_by_the_stop_is_not_shown_as_running(daemon):
    job = daemon.cuda_job()
    with daemon.capture() as session:
        job.do("copy dtod 4096", "kernel long ns=600000000000", "copy dtod 4096 3", "sleep 20")
    session.expect_complete()
    assert ["cut" in copy.stats for copy in session.device_events("MemcpyDToD")] == [False]
    assert session.processes[0]["counts"] == {"gpu_records_without_times": "3"}


# PyTorch brings the real CUPTI, which cannot drive the stand-in. So the steps are marked as in JAX.
STEP_MARKER = """
class StepTraceAnnotation:
    def __init__(self, name, step_num): pass
    def __exit__(self, *_): pass
"""
TRAINING_ON_NCCL = f"""
    import ctypes, time
    from jax._src.profiler import StepTraceAnnotation

    ctypes.CDLL("{FAKES}/libcuda.so.1").cuInit(0)
    all_reduce = ctypes.CDLL("{FAKES}/libnccl.so.2").FakeNcclAllReduce

    def train(steps):
        global step
        for number in range(steps):
            step = StepTraceAnnotation("step", step_num=number)
            all_reduce(1, 0, 2)
            time.sleep(0.01)
            if number < steps - 1:
                step.__exit__(None, None, None)
"""


def job_inside_a_step(daemon, **knobs):
    """It has one communicator with peers, and one of its own."""
    packages = daemon.rig.new_path("packages")
    (packages / "jax/_src").mkdir(parents=True)
    (packages / "jax/_src/profiler.py").write_text(STEP_MARKER)
    knobs |= {"PLANETRACE_CUPTI": str(FAKES / "cupti/libcupti.so.13"), "PYTHONPATH": str(packages)}
    job = python_job(daemon, DEBIAN, TRAINING_ON_NCCL, RANK="0", WORLD_SIZE="1", **knobs)
    job.do("all_reduce(9, 0, 1)", "train(3)")
    return job


def capture_one_collective(daemon, job):
    with daemon.capture("--prepare-timeout", "1s") as session:
        job.do("all_reduce(1, 0, 2)", "time.sleep(0.02)")
    return session


def test_with_two_communicators_cupti_does_not_attach_inside_a_step(daemon, tmp_path):
    log = tmp_path / "cupti.log"
    job = job_inside_a_step(daemon, FAKE_CUPTI_LOG=str(log))
    assert len(capture_one_collective(daemon, job).kernels()) == 1

    job.do("all_reduce(2, 0, 2)")
    calls = log.read_text()
    refused = capture_one_collective(daemon, job)
    assert refused.exit_code == 3 and "no step began in time" in refused.reasons
    assert log.read_text() == calls

    # An evaluation between two marked steps is no safer.
    job.do("step.__exit__(None, None, None)")
    assert "no step began in time" in capture_one_collective(daemon, job).reasons


def test_a_capture_that_is_given_up_before_a_step_begins_leaves_cupti_alone(daemon, tmp_path):
    log = tmp_path / "cupti.log"
    job = job_inside_a_step(daemon, FAKE_CUPTI_LOG=str(log))
    job.do("all_reduce(2, 0, 2)")

    def threads():
        return len(os.listdir(f"/proc/{job.process.pid}/task"))

    idle = threads()
    command = [PLANETRACE, "capture", "--no-samples", "--prepare-timeout", "10min"]
    command += ["-o", tmp_path / "session"]
    client, _ = daemon.rig.start("capture", command, daemon.environment)
    wait_for(lambda: threads() > idle, "the tracers")
    client.send_signal(signal.SIGINT)
    client.wait()
    wait_for(lambda: threads() == idle, "the tracers to end")
    job.do("train(3)")
    assert not log.exists()


def test_an_attach_between_two_marked_steps_cuts_the_later_one(daemon):
    job = job_inside_a_step(daemon)
    job.do("step.__exit__(None, None, None)")
    with daemon.capture() as session:
        job.do("train(3)")
    cuts = [step.stats.get("cut") for step in session.space.events("step")]
    assert cuts == ["delayed by planetrace", None, "stop"]


def test_the_next_step_waits_while_cupti_attaches_and_is_not_compared(daemon):
    job = job_inside_a_step(daemon, FAKE_CUPTI_ATTACH_MS="1100")
    job.do("all_reduce(2, 0, 2)")
    job.send("train(100_000)")
    with daemon.capture("--no-gpu") as around:
        with daemon.capture() as session:
            time.sleep(0.1)
    assert not session.reasons
    assert session.kernels() and "attaching CUPTI took" in session.notes
    held = max(around.space.events("step"), key=lambda step: step.duration_ps)
    assert held.duration_ps > 1.1e12 and held.stats["cut"] == "delayed by planetrace"
