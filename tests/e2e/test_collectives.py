"""Collectives in a default capture, on real PyTorch and gloo."""

import time
from pathlib import Path

import pytest
from harness import wait_for
from marks import slow
from pythons import interpreter, python_job
from reports import view
from rig import FAKES, Rig

pytestmark = pytest.mark.timeout(600)


def start_ranks(daemon, python, **environment):
    command = [python, Path(__file__).with_name("gloo_ranks.py"), daemon.rig.new_path("store")]
    job = daemon.job(*command, first=["None"], GLOO_SOCKET_IFNAME="lo", **environment)
    wait_for(lambda: {0, 1, 2} <= {p.get("rank") for p in daemon.processes()}, "the ranks")
    return job


@pytest.fixture(scope="module", params=["pypi", slow("3.10"), slow("3.13")])
def ranks(request, tmp_path_factory, frameworks_python):
    """One job serves all the tests of a PyTorch. Python 3.10 has PyTorch 2.1, and 3.13 has 2.8."""
    python = frameworks_python if request.param == "pypi" else interpreter(request.param)
    with Rig(tmp_path_factory.mktemp("gloo")) as rig:
        daemon = rig.daemon()
        job = start_ranks(daemon, python)
        job.daemon = daemon
        job.torch = {"3.10": "2.1", "3.13": "2.8"}.get(request.param, "newest")
        yield job


def job_rank(event):
    """Of an event whose group's members are given one by one, or as one range."""
    first, dash, last = event.stats["group_ranks"].partition("-")
    members = range(int(first), int(last) + 1) if dash else first.split(",")
    return int(members[event.stats["comm_rank"]])


def collectives_of(session, rank):
    events = [
        e for plane in session.space.planes for e in plane.events() if "collective" in e.stats
    ]
    return sorted((e for e in events if job_rank(e) == rank), key=lambda event: event.start_ps)


def stats_of(events, *keys):
    return [tuple(event.stats.get(key) for key in keys) for event in events]


def hangs_in(ranks, session):
    findings = view(ranks.daemon.rig, "stragglers", session.folder)["findings"]
    return [(finding["kind"], finding.get("rank")) for finding in findings]


def test_each_collective_has_its_group_number_size_and_type(ranks):
    ranks.do("me.every_collective()")
    with ranks.daemon.capture() as session:
        ranks.do("me.every_collective()")
    assert session.exit_code == 0, session.reasons

    expected = [
        ("all_reduce", 20, "float32"),
        ("broadcast", 7, "uint8"),
        ("reduce", 24, "float64"),
        ("all_gather", 48, "int64"),
        ("gather", 16, "int64"),
        ("scatter", 16, "int64"),
        ("all_to_all", 12, "float16"),
        ("barrier", None, None),
    ]
    first = collectives_of(session, 0)
    for rank in range(3):
        events = collectives_of(session, rank)
        assert len(events) == (8 if rank == 1 else 9)
        assert stats_of(events[:8], "collective", "collective_bytes", "dtype") == expected
        assert set(stats_of(events[:8], "group", "group_ranks", "comm_size")) == {("0", "0-2", 3)}
        keys = ("comm_id", "collective_seq", "group")
        assert stats_of(events, *keys) == stats_of(first, *keys)[: len(events)]
        assert all(event.duration_ps > 0 and "cut" not in event.stats for event in events)
        assert not any(key.startswith("_") for event in events for key in event.stats)
    numbers = [event.stats["collective_seq"] for event in first]
    assert numbers[0] > 8 and numbers[:8] == list(range(numbers[0], numbers[0] + 8))
    assert stats_of(first[8:], "group_ranks", "comm_size", "collective_seq") == [("0,2", 2, 2)]
    assert first[8].stats["comm_id"] != first[0].stats["comm_id"]


def test_numbers_agree_between_captures_that_start_at_different_moments(ranks):
    with ranks.daemon.capture("--rank", "0") as early:
        ranks.do("me.sum(3), me.transfer()")
        with ranks.daemon.capture("--rank", "2") as late:
            ranks.do("me.sum(2), me.transfer()")
    sender, receiver = collectives_of(early, 0), collectives_of(late, 2)
    assert len(sender) == 7 and len(receiver) == 3
    keys = ("comm_id", "collective_seq", "collective_bytes")
    assert stats_of(sender[-3:], *keys) == stats_of(receiver, *keys)
    ends = [sender[-1], receiver[-1]]
    assert stats_of(ends, "collective", "peer", "collective_seq", "cut") == [
        ("send", 1, 2, None),
        ("recv", 0, 2, None),
    ]
    assert all(event.duration_ps > 0 for event in ends)


def test_what_cpp_issues_is_seen_and_operators_do_not_count_it_again(ranks):
    ranks.do("me.train(), me.train()")  # DDP lays out its buckets anew in the second step.
    with ranks.daemon.capture("--torch") as session:
        ranks.do("[me.train() for _ in range(12)]")
    events = collectives_of(session, 1)
    assert stats_of(events, "collective", "collective_bytes") == [("all_reduce", 60)] * 12
    assert sum(len(plane.events("gloo:all_reduce")) for plane in session.space.planes) == 3 * 12
    compared = view(ranks.daemon.rig, "stragglers", session.folder)["stragglers"]
    assert len(compared) == 3 and all(0 < row["compared"] <= 12 for row in compared)


def test_sharded_collectives_keep_the_name_that_the_job_used(ranks):
    if ranks.torch == "2.1":
        pytest.skip("PyTorch 2.1 has neither on gloo")
    with ranks.daemon.capture() as session:
        ranks.do("me.shard()")
    assert stats_of(collectives_of(session, 2), "collective", "collective_bytes") == [
        ("reduce_scatter", 24),
        ("all_gather", 24),
    ]


@pytest.mark.slow
def test_compiled_collectives_are_seen_and_nothing_is_compiled_again(ranks):
    if ranks.torch == "2.1":
        pytest.skip("the test's function is beyond the compiler of PyTorch 2.1")
    assert ranks.do("me.run_compiled()") == str([(6.0, 1)] * 3)
    with ranks.daemon.capture() as session:
        assert ranks.do("me.run_compiled()") == str([(6.0, 1)] * 3)
    events = collectives_of(session, 0)
    assert stats_of(events, "collective", "collective_bytes") == [("all_reduce", 44)]


def test_exceptions_reach_the_job_and_a_failed_collective_is_cut(ranks):
    assert ranks.do("me.refused()") == str([True] * 3)
    if ranks.torch != "newest":
        pytest.skip("this PyTorch ignores the timeout of a single collective")
    with ranks.daemon.capture() as session:
        ranks.do("dist.barrier()")
        assert ranks.do("me.time_out()") == str([None, True, None])
        ranks.do("dist.barrier()")
    assert stats_of(collectives_of(session, 1), "collective", "cut") == [
        ("barrier", None),
        ("all_reduce", "abort"),
        ("barrier", None),
    ]


def test_a_hang_that_began_before_the_capture_names_the_absent_rank(ranks):
    ranks.do("rank == 1 or setattr(me, 'work', dist.all_reduce(torch.ones(5), async_op=True))")
    for _ in range(2):
        with ranks.daemon.capture() as session:
            time.sleep(0.7)
        (first,), (last,) = collectives_of(session, 0), collectives_of(session, 2)
        number = first.stats["collective_seq"]
        keys = ("collective", "collective_seq", "collective_bytes", "cut")
        assert stats_of([first, last], *keys) == [("all_reduce", number, 20, "start and stop")] * 2
        assert collectives_of(session, 1) == []
    assert first.stats["open_before_ns"] > 0.7e9
    progress = [e for plane in session.space.planes for e in plane.events("group progress")]
    absent = [e for e in progress if job_rank(e) == 1 and e.stats["group"] == "0"]
    assert set(stats_of(absent, "last_entered", "last_finished")) == {(number - 1, number - 1)}
    assert hangs_in(ranks, session) == [("absent", 1)]

    with ranks.daemon.capture() as session:
        ranks.do("me.sum() if rank == 1 else me.work.wait()")
    assert stats_of(collectives_of(session, 0), "collective_seq", "cut") == [(number, "start")]


def test_only_the_peer_is_blamed_for_a_receive_that_hangs(ranks):
    with ranks.daemon.capture() as session:
        ranks.do("rank == 0 and setattr(me, 'work', dist.irecv(torch.ones(1), 2))")
        time.sleep(0.7)
    assert stats_of(collectives_of(session, 0), "collective", "peer", "cut") == [
        ("recv", 2, "stop")
    ]
    assert hangs_in(ranks, session) == [("absent", 2)]
    ranks.do("me.work.wait() if rank == 0 else rank == 2 and dist.send(torch.ones(1), 0)")


def test_groups_that_are_made_again_are_not_taken_for_the_old_ones(ranks):
    with ranks.daemon.capture() as session:
        ranks.do(f"me.start_again('{ranks.daemon.rig.new_path('store')}')")
        ranks.do("rank == 2 or dist.barrier(me.ends)")
    last = collectives_of(session, 0)[-1]
    assert stats_of([last], "collective", "group_ranks", "collective_seq") == [
        ("barrier", "0-1", 1)
    ]


@pytest.mark.slow
def test_a_job_can_keep_the_agent_out_of_gloo(daemon, frameworks_python):
    job = start_ranks(daemon, frameworks_python, PLANETRACE_DISTRIBUTED="0")
    with daemon.capture() as session:
        assert job.do("me.sum()") == str([3.0] * 3)
    assert session.exit_code == 0 and collectives_of(session, 0) == []
    assert "no collectives of gloo, since the job has PLANETRACE_DISTRIBUTED=0" in session.notes


# The "fake" backend moves no data and needs no peers. The job then calls the stand-in NCCL itself,
# as ProcessGroupNCCL would have done from inside the collective.
NCCL_BEHIND_PYTORCH = f"""
    import ctypes
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=8, world_size=64, store=FakeStore())
    eighths = dist.new_group(list(range(0, 64, 8)))
    ctypes.CDLL("{FAKES}/libcuda.so.1").cuInit(0)
    nccl = ctypes.CDLL("{FAKES}/libnccl.so.2")

    def all_reduce(group, communicator, rank, ranks):
        if group is not None:
            dist.all_reduce(torch.ones(1), group=group)
        nccl.FakeNcclAllReduce(communicator, rank, ranks)
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", [4, 5])
def test_nccl_collectives_have_the_group_that_pytorch_called(daemon, frameworks_python, version):
    job = python_job(daemon, frameworks_python, NCCL_BEHIND_PYTORCH, FAKE_NCCL_VERSION=str(version))
    job.do("all_reduce(eighths, 11, 1, 8)")
    with daemon.capture("--no-gpu") as session:
        job.do("all_reduce(None, 22, 1, 8)")  # Of another library, though it is shaped alike.
        job.do("all_reduce(eighths, 11, 1, 8)", "all_reduce(None, 22, 1, 8)")
        job.do("all_reduce(eighths, 33, 1, 2)")  # As one that PyTorch makes for a pair of ranks.
        job.do("all_reduce(dist.group.WORLD, 44, 8, 64)")
    events = sorted(session.space.events("AllReduce"), key=lambda event: event.start_ps)
    assert stats_of(events, "comm_id", "group", "group_ranks", "dtype") == [
        (22, None, None, "bfloat16"),
        (11, "1", "0-56:8", "bfloat16"),
        (22, None, None, "bfloat16"),
        (33, None, None, "bfloat16"),
        (44, "0", "0-63", "bfloat16"),
    ]
