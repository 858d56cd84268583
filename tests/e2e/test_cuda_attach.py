"""What CUPTI gets wrong or cannot see when it attaches late, or again."""

import pytest
from marks import slow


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
