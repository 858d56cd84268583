"""How long a collective lasts on the NCCL line, against the stand-in NCCL of tests/fakes."""

import json

from rig import FAKE_CUDA_JOB, PLANETRACE
from scripted_daemon import ScriptedDaemon

MS = 10**9  # In picoseconds.
FOR_EVER = "ns=600000000000"
ENDS = {"PLANETRACE_NCCL_ENDS": "1"}


def collectives_of(session, communicator):
    events = session.space.events(None, "/host:CPU")
    found = [event for event in events if event.stats.get("comm_id") == communicator]
    return sorted(found, key=lambda event: event.start_ps)


def start_of(session, mark):
    (event,) = session.space.events(mark)
    return event.start_ps


def test_collective_lasts_until_its_last_channel_ends_with_no_cupti(daemon):
    modes = {1: {}, 2: {"FAKE_NCCL_CALLBACK_THREAD": "1"}, 3: {"FAKE_NCCL_NONBLOCKING": "1"}}
    jobs = {
        number: daemon.cuda_job(
            first=["init", f"comm {number}", "allreduce 1 70"],
            PLANETRACE_CUPTI="/none",
            **ENDS,
            **knobs,
        )
        for number, knobs in modes.items()
    }
    with daemon.capture("--no-gpu", "--no-counters") as session:
        for number, job in jobs.items():
            job.do(f"mark before{number} ; allreduce 1 2 ns=40000000 ; comm-wait")
            job.do(f"mark after{number}")

    assert [(one["status"], int(one["events"])) for one in session.processes] == [
        ("complete", 4)
    ] * 3
    for number in jobs:
        first, second = collectives_of(session, number)
        before_ps = start_of(session, f"before{number}")
        assert first.end_ps > before_ps + 39 * MS and second.end_ps > before_ps + 79 * MS
        assert first.end_ps <= second.end_ps <= start_of(session, f"after{number}")
        assert [event.stats["collective_seq"] for event in (first, second)] == [70, 71]
        assert not {"cut", "_range", "_lt"} & {*first.stats, *second.stats}


def test_only_a_collective_that_is_truly_unfinished_is_cut(daemon):
    work = {
        "hung": ({}, f"allreduce 1 ; comm-wait ; allreduce 1 2 {FOR_EVER}"),
        "aborted": ({}, f"allreduce 1 {FOR_EVER} ; comm-abort 1"),
        "no channels": ({}, f"allreduce 1 symmetric=1 {FOR_EVER}"),
        "transfer": ({}, f"send 1 peer=1 {FOR_EVER}"),
        "one channel missed": ({"FAKE_NCCL_SKIP_WORK": "1"}, "allreduce 1 ; comm-wait"),
        "all channels missed": (
            {"FAKE_NCCL_SKIP_WORK": "1", "FAKE_NCCL_SKIP_CHANNELS": "4"},
            "allreduce 1 2 ; comm-wait",
        ),
        "fused": ({}, f"group-start ; allreduce 1 ; allgather 1 {FOR_EVER} ; group-end ; sleep 50"),
    }
    jobs = [
        daemon.cuda_job(first=["init", f"comm {number}"], **ENDS, **knobs)
        for number, (knobs, _) in enumerate(work.values())
    ]
    with daemon.capture("--no-gpu") as session:
        for job, (_, line) in zip(jobs, work.values(), strict=True):
            job.do(line)

    shown = {
        name: [(e.duration_ps > 0, e.stats.get("cut")) for e in collectives_of(session, number)]
        for number, name in enumerate(work)
    }
    ended, unknown, unfinished = (True, None), (False, None), (True, "stop")
    assert shown == {
        "hung": [ended, unfinished, unfinished],
        "aborted": [(True, "abort")],
        "no channels": [unknown],
        "transfer": [unknown],
        "one channel missed": [ended],
        "all channels missed": [unknown, ended],
        "fused": [ended, unfinished],
    }


def test_flag_gives_ends_beside_transfers(daemon):
    first = ["init", "comm 1", "comm 2", "alltoall 1 comm=1"]
    job = daemon.job(PLANETRACE, "run", "--nccl-ends", FAKE_CUDA_JOB, first=first)
    with daemon.capture("--no-gpu") as session:
        job.do("allreduce 1 comm=1 ; allreduce 1 comm=2 ; comm-wait")
    lasts = [[event.duration_ps > 0 for event in collectives_of(session, one)] for one in (1, 2)]
    assert lasts == [[False], [True]]


def test_record_has_the_flag_too(rig):
    lines = ["init", "comm 1", "allreduce 1", "comm-wait"]
    session = rig.record(FAKE_CUDA_JOB, *lines, flags=["--nccl-ends", "--no-gpu"])
    assert [event.duration_ps > 0 for event in collectives_of(session, 1)] == [True]


def test_note_names_the_flag_where_nothing_tells_the_end(daemon):
    cases = {
        "plain": ({}, "allreduce 1"),
        "no CUPTI": ({"PLANETRACE_CUPTI": "/none", "FAKE_CUPTI_HELD": "1"}, "allreduce 1"),
        "flag": (ENDS, "allreduce 1"),
        "flag, old NCCL": ({**ENDS, "FAKE_NCCL_VERSION": "4"}, "allreduce 1"),
        "no collective": ({}, "send 1 peer=1"),
    }
    jobs = {name: daemon.cuda_job(first=["init", "comm 1"], **cases[name][0]) for name in cases}
    with daemon.capture() as with_gpu, daemon.capture("--no-gpu") as without_gpu:
        for name, job in jobs.items():
            job.do(cases[name][1], "sync", "comm-wait")

    def told(session):
        notes = {one["pid"]: " ".join(one.get("notes", [])) for one in session.processes}
        return [name for name, job in jobs.items() if "--nccl-ends" in notes[job.process.pid]]

    assert told(with_gpu) == ["no CUPTI"]
    assert told(without_gpu) == ["plain", "no CUPTI", "flag, old NCCL"]


def test_daemon_that_gives_out_no_accounts_gets_no_arguments_that_it_would_show(rig):
    def hidden_arguments(**fields):
        daemon = ScriptedDaemon(rig)
        job = daemon.job(FAKE_CUDA_JOB, first=["init", "comm 1"], **ENDS)
        daemon.record(1, nccl=1, **fields)
        job.do("allreduce 1", "comm-wait")
        (collective,) = (record for record in daemon.drain() if "comm_id" in record.args)
        return {key for key in collective.args if key.startswith("_")}

    assert hidden_arguments() == {"_range", "_lt"}
    assert hidden_arguments(account=-1) == set()


def test_rank_that_is_alone_has_no_collectives(daemon):
    job = daemon.cuda_job(first=["init", "comm 1 ranks=1"])
    with daemon.capture() as session:
        job.do("allreduce 1 ; sync")
    session.expect_complete()
    assert collectives_of(session, 1) == [] and len(session.device_events("MemcpyDToD")) == 1


def test_collectives_time_is_counted_once_and_not_as_the_hosts(daemon):
    job = daemon.cuda_job(first=["init", "comm 1"], **ENDS)
    with daemon.capture() as session:
        job.do("push queue ; allreduce 1 3 ns=20000000 ; pop ; sync ; comm-wait")

    rows = collectives_of(session, 1)
    kernels = sorted(session.kernels(), key=lambda kernel: kernel.start_ps)
    assert all(row.end_ps > kernel.end_ps - MS for row, kernel in zip(rows, kernels, strict=True))
    assert all("_range" not in kernel.stats for kernel in kernels)
    # They overlap each other and outlast their scope, so they cannot be on the thread's own line.
    (host,) = session.space.planes_starting("/host:CPU")
    lines = [line for line in host.lines if any(event in rows for event in line.events)]
    assert all("(NCCL)" in line.display_name for line in lines)
    assert sum(len(line.events) for line in lines) == 3

    def view(name):
        result = daemon.client("report", session.folder, "--view", name, "--format", "json")
        return json.loads(result.stdout)[name]

    assert [(row["count"], round(row["total_ns"] / 1e6)) for row in view("kernels")] == [(3, 60)]
    assert "AllReduce" not in json.dumps(view("scopes"))
