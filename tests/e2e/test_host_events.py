"""The tracing API and NVTX, from a real job through a real daemon to an exported XSpace."""

import collections
import subprocess

import pytest
from harness import wait_for
from rig import AGENT, PLANETRACE, SCRIPTED_JOB


def traced(session):
    """The job's own events, without the daemon's counters."""
    lines = session.space.plane("/host:CPU").lines
    return [event for line in lines if line.name != "_counters_" for event in line.events]


def only(session, name):
    (event,) = session.space.events(name)
    return event


def contains(outer, inner):
    return outer.start_ps <= inner.start_ps and inner.end_ps <= outer.end_ps


def test_two_daemons_return_exactly_what_was_written(rig):
    daemons = [rig.tcp_daemon("node-a"), rig.tcp_daemon("node-b")]
    shapes = {0: (3, 2000), 1: (1, 10), 2: (8, 300)}
    jobs = [daemons[rank // 2].job(RANK=str(rank), WORLD_SIZE="3") for rank in shapes]
    for job in jobs:
        job.do("known 2 50")
    with rig.capture(*(daemon.address for daemon in daemons)) as session:
        written = [int(jobs[rank].do("known {} {}".format(*shapes[rank]))) for rank in shapes]

    session.expect_complete()
    assert [host["name"] for host in session.hosts] == ["node-a", "node-b"]
    counts = [(p["rank"], int(p["events"]), int(p["dropped"])) for p in session.processes]
    assert counts == [(rank, written[rank], 0) for rank in shapes]
    assert len(traced(session)) == sum(written)
    lines = {line.display_name: line for line in session.space.plane("/host:CPU").lines}
    for rank, (threads, count) in shapes.items():
        for thread in range(threads):
            label = f"rank {rank} (pid {jobs[rank].process.pid}) worker {thread}"
            events = lines[f"{session.hosts[rank // 2]['name']} {label}"].events
            outer, inner = events[0::2], events[1::2]
            assert [e.stats for e in outer] == [{"thread": thread, "i": i} for i in range(count)]
            assert all(
                b.name == "inner" and contains(a, b) for a, b in zip(outer, inner, strict=True)
            )


def test_every_part_of_the_api_arrives(daemon):
    job = daemon.job()
    with daemon.capture() as session:
        job.do("tour-api")

    session.expect_complete()
    step = only(session, "train")
    assert step.stats == {"step_num": 7, "_r": 1}
    assert set(step.stat_types.values()) == {"int64"}
    typed = only(session, "typed")
    assert typed.stats == {"int": -3, "uint": 4, "real": 0.5, "text": "a,b"}
    assert list(typed.stat_types.values()) == ["int64", "uint64", "double", "ref"]
    assert only(session, "request 42").stats == {"user": "ada", "size": 3}
    assert only(session, "late").stats == {"rows": 9}
    assert only(session, "queue").stats == {"value": 2.5}
    assert only(session, "handed over").duration_ps == 0
    assert only(session, "handed over").stats["_p"] == only(session, "taken up").stats["_c"]
    assert only(session, "range").end_ps >= only(session, "taken up").start_ps
    assert not session.space.events("detail")


def test_level_picks_the_scopes(daemon):
    job = daemon.job()
    found = {}
    for level in (1, 3):
        with daemon.capture("--level", level) as session:
            job.do("tour-api")
        found[level] = {event.name for event in traced(session)}
    assert found[1] == {"train"}
    assert {"train", "typed", "detail"} <= found[3]


def test_nvtx_keeps_what_was_registered_before_the_capture(daemon):
    job = daemon.job(first=["register-nvtx"])
    with daemon.capture() as session:
        job.do("tour-nvtx")

    session.expect_complete()
    wide, registered = only(session, "wide 世😀"), only(session, "registered é")
    assert registered.stats == {"domain": "library", "category": "io"}
    assert wide.end_ps <= only(session, "between").start_ps <= registered.end_ps
    assert only(session, "with payload").stats == {"payload": 1.5}
    first, second = only(session, "first"), only(session, "second")
    assert first.start_ps <= second.start_ps <= first.end_ps <= second.end_ps
    assert len(traced(session)) == 7
    assert "named by NVTX" in {line.name for line in session.space.plane("/host:CPU").lines}


def test_odd_names_lose_no_event(daemon):
    job = daemon.job()
    with daemon.capture() as session:
        written = int(job.do("odd-names"))

    session.expect_complete()
    names = collections.Counter(event.name for event in traced(session))
    assert names.total() == written
    for name in ("bad \ufffd\ufffd bytes", '"quoted"\nand\ttabbed', "item #3", "a#b#", "x" * 65536):
        assert names[name] == 2
    assert int(session.processes[0]["counts"]["shortened_texts"]) > 0


def test_unbalanced_scopes_are_shown_cut_and_marked(daemon):
    job = daemon.job(first=["push older", "begin older"])
    with daemon.capture() as session:
        job.do("pop", "pop", "end", "push whole", "pop", "push-on-short-thread abandoned")
        job.do("push hangs", "begin hangs")
    with daemon.capture() as later:
        job.do("begin new", "push new", "pop", "end", "pop", "end")

    session.expect_complete()
    marks = sorted((event.name, event.stats.get("cut", "")) for event in traced(session))
    assert marks == [("abandoned", "exit"), ("hangs", "stop"), ("hangs", "stop"), ("whole", "")]
    assert len({event.end_ps for event in session.space.events("hangs")}) == 1
    assert [(event.name, event.stats) for event in traced(later)] == [("new", {})] * 2


def test_monotonic_clock_serves_where_the_counter_cannot(rig):
    daemon = rig.daemon(PLANETRACE_CLOCK="monotonic")
    job = daemon.job()
    with daemon.capture() as session:
        written = int(job.do("steps 5")) + int(job.do("flood 5"))
    session.expect_complete()
    assert len(traced(session)) == written
    assert all(event.duration_ps >= 1e9 for event in session.space.events("train"))


def test_agent_finds_a_daemon_that_starts_after_it(daemon):
    daemon.process.terminate()
    assert daemon.process.wait() == 0
    job = daemon.job(first=["known 1 1"], listed=False)
    for _ in range(2):
        daemon.start()
        daemon.wait_until_listed(job.process.pid)
        with daemon.capture() as session:
            job.do("known 1 5")
        assert len(traced(session)) == 10
        daemon.process.kill()
        daemon.process.wait()


def test_process_that_starts_in_mid_capture_joins(daemon):
    with daemon.capture() as session:
        job = daemon.job()
        wait_for(lambda: job.do("is-recording") == "1", "the job to record")
        job.do("known 1 5")
    session.expect_complete()
    assert len(traced(session)) == 10


def test_empty_results_each_say_why(daemon):
    nobody = daemon.client("capture", "-d", "50ms", "-o", daemon.rig.new_path("session"))
    assert nobody.returncode == 1
    assert "planetrace run" in nobody.stdout + nobody.stderr
    daemon.job()
    with daemon.capture("--no-samples") as idle:
        pass
    assert idle.exit_code == 3
    assert "no events" in idle.hosts[0]["reason"]


def test_record_sees_a_command_from_start_to_exit(rig):
    session = rig.record(SCRIPTED_JOB, "known 2 10", "fork 3", "trace-at-exit")
    session.expect_complete()
    names = collections.Counter(event.name for event in traced(session))
    assert names == {
        "outer": 20,
        "inner": 20,
        "across the fork": 1,
        "in the child": 4,
        "static destructor": 1,
    }
    assert rig.record(SCRIPTED_JOB, "known 1 1", "exit 9").exit_code == 9


def test_shell_under_run_gets_no_thread():
    command = [PLANETRACE, "run", "--", "sh", "-c", "ls /proc/$$/task; exit 5"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, len(result.stdout.split())) == (5, 1)


@pytest.mark.unsanitized
def test_agent_needs_only_libc_and_exports_the_pinned_names():
    def run(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    needed = [
        line.split()[-1] for line in run("objdump", "-p", AGENT).splitlines() if "NEEDED" in line
    ]
    # Before glibc 2.34, libc came in these three parts.
    libc = {"libc.so.6", "libdl.so.2", "libpthread.so.0"}
    assert set(needed) <= libc
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", AGENT).splitlines()}
    api = "active_level begin begin_named begin_with counter end end_with instant name_thread"
    api += " new_flow range_end range_start scope_to_range start"
    assert exported >= {f"planetrace_{name}" for name in api.split()}
    assert {name for name in exported if not name.startswith("planetrace_")} == {
        "InitializeInjection",
        "InitializeInjectionNvtx2",
        "InitializeInjectionNvtxExtension",
        "__asan_default_options",
        "_exit",
        *(
            f"cupti{call}@libcupti.so.{major}"
            for call in "ActivityDisable ActivityEnable ActivityRegisterCallbacks Subscribe".split()
            for major in (12, 13)
        ),
        # Each version's own name is a symbol too.
        *("PLANETRACE", "libcupti.so.12", "libcupti.so.13"),
        "capset",
        "close_range",
        "setns",
        "unshare",
        *(f"ncclProfiler_v{version}" for version in range(2, 6)),
    }
