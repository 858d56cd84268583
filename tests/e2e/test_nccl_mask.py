"""Which events NCCL is asked for. The stand-in aborts where the real one would hang."""

import random

COLLECTIVES = 1 << 1
KERNEL_CHANNELS = 1 << 6
GRAPH = "graph-begin g ; allreduce 1 2 ; graph-end ; graph-launch g 3"
UNSAFE_CALLS = [GRAPH, "alltoall 1", "send 1 peer=1", "group-start ; allreduce 1 2 ; group-end"]


def mask_of(job):
    return int(job.do("nccl-mask")) & (COLLECTIVES | KERNEL_CHANNELS)


def notes_of(session, job):
    (process,) = (one for one in session.processes if one["pid"] == job.process.pid)
    return " ".join(process.get("notes", []))


def test_ends_are_asked_only_of_releases_that_can_tell(daemon):
    asks_for_ends = {
        ("22602", "1"): False,
        ("22703", "1"): False,
        ("22809", ""): True,
        ("22809", "0"): False,
        ("23007", ""): True,
        ("23102", ""): False,
    }
    jobs = {
        (release, setting): daemon.cuda_job(
            first=["init", "comm 7"], FAKE_NCCL_RELEASE=release, PLANETRACE_NCCL_ENDS=setting
        )
        for release, setting in asks_for_ends
    }
    assert [mask_of(job) for job in jobs.values()] == [0] * len(jobs)
    with daemon.capture("--no-gpu") as session:
        for case, job in jobs.items():
            assert mask_of(job) == COLLECTIVES | KERNEL_CHANNELS * asks_for_ends[case], case
            job.do("allreduce 1", "comm-wait")
    for case, job in jobs.items():
        assert mask_of(job) == 0
        assert ("have no duration" in notes_of(session, job)) != asks_for_ends[case], case


def test_ends_are_not_switched_on_after_an_unsafe_call(daemon):
    jobs = [daemon.cuda_job(first=["init", "comm 7", call]) for call in UNSAFE_CALLS]
    assert [job.do("nccl-mask") for job in jobs] == ["0"] * len(jobs)
    with daemon.capture("--no-gpu") as session:
        for job in jobs:
            assert mask_of(job) == COLLECTIVES
            job.do("allreduce 1 2", "comm-destroy 7")
    assert all("PLANETRACE_NCCL_ENDS=1" in notes_of(session, job) for job in jobs)


def test_no_order_of_calls_and_captures_leaves_nccl_waiting(daemon):
    choices = random.Random(1)
    calls = ["allreduce 1 3 comm=7", "broadcast 1 comm=8"] * 5 + UNSAFE_CALLS
    jobs = [daemon.cuda_job(first=["init", "comm 7", "comm 8"]) for _ in range(8)]

    def make_calls():
        for job in jobs:
            job.do(*choices.choices(calls, k=2))

    for _ in range(3):
        with daemon.capture("--no-gpu", "--no-counters"):
            make_calls()
        make_calls()
    for job in jobs:
        job.do("comm-destroy 7", "comm-destroy 8")
        job.finish()


def test_ends_are_switched_off_only_after_the_first_unsafe_group(daemon):
    job = daemon.cuda_job(first=["init", "comm 7"])
    with daemon.capture("--no-gpu"):
        job.do("allreduce 1", "group-start", "send 1 peer=0")
    assert mask_of(job) == KERNEL_CHANNELS
    job.do("recv 1 peer=0", "allreduce 1", "group-end")
    assert job.do("nccl-mask") == "0"
    job.do("allreduce 1", "comm-destroy 7")


def test_graph_built_during_a_capture_keeps_ends_on_and_sequences_right(daemon):
    job = daemon.cuda_job(first=["init", "comm 7"])
    with daemon.capture("--no-gpu") as first:
        job.do("allreduce 1", GRAPH, "sync")
    assert "stay on for the life of the job" in first.notes
    assert mask_of(job) == KERNEL_CHANNELS
    job.do("graph-launch g 2", "allreduce 1", "sync")
    with daemon.capture() as session:
        job.do("allreduce 1", "sync")
    job.do("comm-destroy 7")
    assert [event.stats["collective_seq"] for event in session.space.events("AllReduce")] == [2]
