"""NCCL's profiler plugin, against the stand-in NCCL of tests/fakes."""

import shutil

import pytest
from marks import slow
from rig import FAKES

OTHER_PLUGIN = FAKES / "frameworks/libnccl-profiler.so"


def stats_of_kernels(session, *keys):
    kernels = sorted(session.kernels(), key=lambda kernel: kernel.start_ps)
    return [tuple(kernel.stats.get(key) for key in keys) for kernel in kernels]


@pytest.mark.parametrize(
    ("version", "mode"),
    [(2, ""), slow(3, ""), slow(4, ""), (5, ""), (5, "CALLBACK_THREAD"), slow(5, "NONBLOCKING")],
)
def test_collectives_carry_their_communicator_and_sequence(daemon, version, mode):
    job = daemon.cuda_job(
        first=["init", "comm 11 rank=1 ranks=4", "comm 22 rank=0 ranks=2", "allreduce 8 3 comm=11"],
        FAKE_NCCL_VERSION=str(version),
        **({f"FAKE_NCCL_{mode}": "1"} if mode else {}),
    )
    with daemon.capture() as session:
        job.do("allreduce 256 2 comm=11", "kernel other", "allgather 4 comm=22", "sync", "sleep 50")

    # The capture as a whole lacks the communicator's other ranks.
    assert session.processes[0]["status"] == "complete"
    kernels = sorted(session.kernels(), key=lambda kernel: kernel.start_ps)
    keys = ("comm_id", "collective", "collective_seq", "comm_rank", "collective_bytes")
    numbers = [None] * 3 if version == 2 else [3, 4, 0]  # 2.24's differ from rank to rank.
    assert [tuple(kernel.stats.get(key) for key in keys) for kernel in kernels] == [
        (11, "AllReduce", numbers[0], 1, 1024),
        (11, "AllReduce", numbers[1], 1, 1024),
        (None,) * 5,
        (22, "AllGather", numbers[2], 0, 32 if version >= 4 else None),
    ]
    assert [kernel.stats.get("dtype") for kernel in kernels] == ["float32"] * 2 + [None, "float32"]
    assert kernels[0].stats.get("comm_size") == (4 if version >= 4 else None)
    assert session.processes[0]["rank"] == (1 if version >= 4 else -1)


def test_unreported_nccl_kernel_is_counted_and_takes_no_other_identity(daemon):
    job = daemon.cuda_job(first=["init", "comm 11"])
    with daemon.capture() as session:
        job.do("kernel ncclSymkDevKernel_AllReduce", "allreduce 5 type=Unknown", "sync")
    symmetric, reported = sorted(session.kernels(), key=lambda kernel: kernel.start_ps)
    assert "comm_id" not in symmetric.stats and reported.stats["collective_bytes"] == 5
    assert "dtype" not in reported.stats
    assert session.processes[0]["counts"] == {"unidentified_collectives": "1"}


@pytest.mark.parametrize(
    ("release", "knobs", "numbers"),
    [
        slow(22809, {}, [0, 1]),
        (22902, {}, [None, None]),
        slow(23007, {"FAKE_NCCL_CALLBACK_THREAD": "1"}, [None, None]),
        slow(23102, {}, [0, 1]),
    ],
)
def test_broadcast_has_its_own_identity_where_nccl_hides_it(daemon, release, knobs, numbers):
    job = daemon.cuda_job(first=["init", "comm 7 rank=1"], FAKE_NCCL_RELEASE=str(release), **knobs)
    with daemon.capture() as session:
        job.do("repeat 2 broadcast 10 ; allreduce 100", "sync", "sleep 50")
    keys = ("collective", "collective_seq", "collective_bytes", "comm_id", "comm_rank")
    assert stats_of_kernels(session, *keys) == [
        ("Broadcast", numbers[0], 40, 7, 1),
        ("AllReduce", 0, 400, 7, 1),
        ("Broadcast", numbers[1], 40, 7, 1),
        ("AllReduce", 1, 400, 7, 1),
    ]
    assert "_lt" not in session.space.events("AllReduce")[0].stats


@pytest.mark.parametrize("version", [slow(4), 5])
def test_unreported_kernel_takes_neither_neighbours_identity(daemon, version):
    job = daemon.cuda_job(first=["init", "comm 7"], FAKE_NCCL_VERSION=str(version))
    with daemon.capture() as session:
        job.do("allreduce 1 ; kernel ncclDevKernel_Broadcast_RING_LL ; allreduce 1", "sync")
    assert stats_of_kernels(session, "collective_seq") == [(0,), (None,), (1,)]
    assert session.processes[0]["counts"] == {"unidentified_collectives": "1"}


@pytest.mark.parametrize("version", [slow(4), 5])
def test_replayed_collective_repeats_no_sequence_number(daemon, version):
    job = daemon.cuda_job(first=["init", "comm 7"], FAKE_NCCL_VERSION=str(version))
    with daemon.capture() as session:
        job.do("allreduce 1", "graph-begin g", "allreduce 2", "graph-end", "graph-launch g 3")
        job.do("allreduce 3 2", "sync")
    reports = sorted(session.space.events("AllReduce"), key=lambda event: event.start_ps)
    numbers = [event.stats.get("collective_seq") for event in reports]
    # Before v5 nothing tells a replay from the call that follows it.
    assert numbers == ([0, None, None, None, 1, 2] if version == 5 else [0, 1, None, None, None, 2])
    sizes = [size for (size,) in stats_of_kernels(session, "collective_bytes")]
    assert sizes == [4, None, None, None, 12, 12]


def test_size_is_that_of_the_whole_buffer(daemon):
    job = daemon.cuda_job(first=["init", "comm 7 ranks=8"])
    with daemon.capture() as session:
        job.do("allreduce 80 ; allgather 10 ; reducescatter 10 ; alltoall 10", "sync")
    assert stats_of_kernels(session, "collective_bytes") == [(320,)] * 4


def group(*operations):
    return " ; ".join(["group-start", *operations, "group-end"])


def exchange(*peers):
    return [f"{kind} 5 peer={peer}" for peer in peers for kind in ("send", "recv")]


@pytest.mark.parametrize(
    ("version", "mode"), [slow(3, ""), slow(4, ""), (5, ""), slow(5, "CALLBACK_THREAD")]
)
def test_all_to_all_is_told_from_a_pipelines_transfers(daemon, version, mode):
    job = daemon.cuda_job(
        first=["init", "comm 2 rank=1 ranks=2", "comm 4 rank=1 ranks=4"],
        FAKE_NCCL_VERSION=str(version),
        **({f"FAKE_NCCL_{mode}": "1"} if mode else {}),
    )
    labels = {
        "alltoall 5": "AllToAll",
        "alltoall 5 comm=2": "AllToAll",
        group(*exchange(0, 2, 3)): "AllToAll" if version >= 4 else "Send",
        group(*exchange(0, 2, 0, 2)): "Send",
        group("send 5 peer=1", *(f"recv 5 peer={peer}" for peer in range(4))): "Send",
        "recv 5 peer=0": "Recv",
    }
    with daemon.capture() as session:
        job.do(*labels, "sync", "sleep 50")
    assert [label for (label,) in stats_of_kernels(session, "collective")] == list(labels.values())


@pytest.mark.parametrize("name", ["libnccl-profiler.so", slow("libnccl-net.so")])
def test_jobs_own_plugin_is_not_displaced(daemon, tmp_path, name):
    shutil.copy(OTHER_PLUGIN, tmp_path / name)
    first = ["init", "comm 7"]
    job = daemon.cuda_job(first=first, LD_LIBRARY_PATH=str(tmp_path))
    ours = daemon.cuda_job(first=first, LD_LIBRARY_PATH=str(tmp_path), PLANETRACE_NCCL_PLUGIN="1")
    with daemon.capture() as session:
        job.do("allreduce 1", "sync")
        ours.do("allreduce 2", "sync")
    assert "the other plugin has communicator 7" in job.log.read_text()
    assert "other plugin" not in ours.log.read_text()
    assert stats_of_kernels(session, "collective_bytes") == [(None,), (8,)]
    (process,) = (one for one in session.processes if one["pid"] == job.process.pid)
    assert any("plugin of its own" in note for note in process["notes"])


def test_plugin_named_in_nccls_own_file_is_left_to_it(rig, tmp_path):
    (tmp_path / ".nccl.conf").write_text(
        "# NCCL_PROFILER_PLUGIN=no\r\nNCCL_PROFILER_PLUGIN=mine\r\n"
    )
    result = rig.client("run", "--print-env", HOME=str(tmp_path))
    assert "NCCL_PROFILER_PLUGIN" not in result.stdout
    assert "already set to mine and stays so" in result.stderr
