"""Which events NCCL is asked for. The stand-in aborts where the real one would hang."""

import pytest

COLLECTIVES = 1 << 1
KERNEL_CHANNELS = 1 << 6
GRAPH = "graph-begin g ; allreduce 1 2 ; graph-end ; graph-launch g 3"
UNSAFE_CALLS = {
    "graph": GRAPH,
    "all-to-all": "alltoall 1",
    "send": "send 1 peer=1",
    "fused": "group-start ; allreduce 1 2 ; group-end",
}


def mask_of(job):
    return int(job.do("nccl-mask")) & (COLLECTIVES | KERNEL_CHANNELS)


@pytest.mark.parametrize(
    ("release", "setting", "asks_for_ends"),
    [(22602, "1", False), (22703, "1", False), (22809, "", True), (22809, "0", False)]
    + [(23007, "", True), (23102, "", False)],
)
def test_ends_are_asked_only_of_releases_that_can_tell(daemon, release, setting, asks_for_ends):
    job = daemon.cuda_job(
        first=["init", "comm 7", "allreduce 1 3"],
        FAKE_NCCL_RELEASE=str(release),
        PLANETRACE_NCCL_ENDS=setting,
    )
    assert mask_of(job) == 0
    with daemon.capture() as session:
        assert mask_of(job) == COLLECTIVES | KERNEL_CHANNELS * asks_for_ends
        job.do("allreduce 1", "comm-wait")
    assert mask_of(job) == 0
    assert ("collectives have no duration" in session.notes) != asks_for_ends


@pytest.mark.parametrize("call", UNSAFE_CALLS.values(), ids=UNSAFE_CALLS)
def test_ends_are_not_switched_on_after_an_unsafe_call(daemon, call):
    job = daemon.cuda_job(first=["init", "comm 7", call])
    assert job.do("nccl-mask") == "0"
    with daemon.capture() as session:
        assert mask_of(job) == COLLECTIVES
        job.do("allreduce 1 2", "sync")
    job.do("comm-destroy 7")
    assert "PLANETRACE_NCCL_ENDS=1" in session.notes


def test_ends_are_switched_off_only_after_the_first_unsafe_group(daemon):
    job = daemon.cuda_job(first=["init", "comm 7"])
    with daemon.capture():
        job.do("allreduce 1", "group-start", "send 1 peer=0")
    assert mask_of(job) == KERNEL_CHANNELS
    job.do("recv 1 peer=0", "allreduce 1", "group-end")
    assert job.do("nccl-mask") == "0"
    job.do("allreduce 1", "comm-destroy 7")


def test_graph_built_during_a_capture_keeps_ends_on_and_sequences_right(daemon):
    job = daemon.cuda_job(first=["init", "comm 7"])
    with daemon.capture():
        job.do("allreduce 1", GRAPH, "sync")
    assert mask_of(job) == KERNEL_CHANNELS
    job.do("graph-launch g 2", "allreduce 1", "sync")
    with daemon.capture() as session:
        job.do("allreduce 1", "sync")
    job.do("comm-destroy 7")
    assert [event.stats["collective_seq"] for event in session.space.events("AllReduce")] == [2]
