"""Which events NCCL is asked for. The stand-in aborts where the real one would hang."""

import random

COLLECTIVES = 1 << 1
KERNEL_CHANNELS = 1 << 6
GRAPH = "graph-begin g ; allreduce 1 2 ; graph-end ; graph-launch g 3"
# Each of these puts NCCL's two counts of work apart, or may.
AWKWARD_CALLS = [
    GRAPH,
    "graph-launch g 2",
    "alltoall 1",
    "send 1 peer=1",
    "group-start ; send 1 peer=0 ; recv 1 peer=0 ; group-end",
    "group-start ; allreduce 1 2 ; broadcast 1 ; group-end",
]


def mask_of(job):
    return int(job.do("nccl-mask"))


def test_kernel_channels_are_asked_for_always_or_never(daemon):
    always = {
        ("22602", "1"): 0,
        ("22703", "1"): 0,
        ("22809", ""): 0,
        ("22809", "0"): 0,
        ("22809", "1"): KERNEL_CHANNELS,
        ("23102", "1"): KERNEL_CHANNELS,
    }
    jobs = {
        (release, setting): daemon.cuda_job(
            first=["init", "comm 7"], FAKE_NCCL_RELEASE=release, PLANETRACE_NCCL_ENDS=setting
        )
        for release, setting in always
    }
    assert {case: mask_of(job) for case, job in jobs.items()} == always
    with daemon.capture("--no-gpu"):
        for case, job in jobs.items():
            job.do(GRAPH, "comm 8")
            assert mask_of(job) & (COLLECTIVES | KERNEL_CHANNELS) == COLLECTIVES | always[case]
    assert {case: mask_of(job) for case, job in jobs.items()} == always


def test_no_order_of_calls_and_captures_leaves_nccl_waiting(daemon):
    choices = random.Random(1)
    calls = ["allreduce 1 3 comm=7", "allreduce 1 comm=8", "broadcast 1 comm=8", *AWKWARD_CALLS]
    first = ["init", "comm 7", "comm 8", GRAPH]
    jobs = [daemon.cuda_job(first=first, PLANETRACE_NCCL_ENDS=ends) for ends in ("", "1") * 3]

    def make_calls():
        """It begins by ending a group and ends by beginning one, so groups span each switch."""
        for job in jobs:
            job.do("recv 1 peer=0 ; allreduce 1 ; group-end")
            job.do(*choices.sample(calls, k=5), "group-start ; send 1 peer=0")

    for job in jobs:
        job.do("group-start ; send 1 peer=0")
    for _ in range(3):
        with daemon.capture("--no-gpu", "--no-counters"):
            make_calls()
        make_calls()
    assert [mask_of(job) for job in jobs] == [0, KERNEL_CHANNELS] * 3
    for job in jobs:
        job.do("recv 1 peer=0 ; group-end", "comm-destroy 7", "comm-destroy 8")
        job.finish()


def test_replays_leave_sequence_numbers_alike_with_and_without_ends(daemon):
    jobs = [daemon.cuda_job(first=["init", "comm 7"], PLANETRACE_NCCL_ENDS=e) for e in ("", "1")]
    with daemon.capture("--no-gpu"):
        for job in jobs:
            job.do("allreduce 1", GRAPH, "sync")
    for job in jobs:
        job.do("graph-launch g 2", "allreduce 1", "sync")
    with daemon.capture("--no-gpu") as session:
        for job in jobs:
            job.do("allreduce 1", "sync")
    assert [event.stats["collective_seq"] for event in session.space.events("AllReduce")] == [2, 2]
