"""`planetrace stacks` on jobs with an agent, and on the same jobs without one."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import wait_for
from stacks import (
    RANKS,
    main_groups,
    python_functions,
    reads_from_outside,
    settled_stacks,
    stacks,
    start_python,
)

HOLDS_GIL = """
import ctypes, os, threading, time
def victim():
    while True: time.sleep(0.001)
threading.Thread(target=victim, name="victim \\x1b[31m", daemon=True).start()
def hog():
    libc = ctypes.PyDLL(None)
    libc.write(1, b".", 1); libc.pause()
hog()
"""


@pytest.mark.parametrize(
    "has_agent", [True, pytest.param(False, marks=reads_from_outside)], ids=["agent", "outside"]
)
def test_like_ranks_are_grouped_and_the_odd_one_comes_first(rig, daemon, has_agent):
    job = start_python(rig, RANKS, daemon if has_agent else None, processes=9)
    roles = ["launcher"] + ["rank"] * 4 + ["worker"] * 4
    if has_agent:
        wait_for(lambda: sorted(p["role"] for p in daemon.processes()) == roles, "the roles")
    chosen = [] if has_agent else ["--command", job.pattern]
    answer = settled_stacks(daemon.client, *chosen)

    odd, waiting = main_groups(answer, "rank")
    assert answer["groups"][0] == odd and (odd["odd"], waiting["odd"]) == (True, False)
    assert (odd["ranks"], waiting["ranks"], len(waiting["pids"])) == ([2], [0, 1, 3], 3)
    assert (odd["job"], odd["state"], odd["system_call"]) == ("node1:29500", "blocked", "read")
    lines = [(f["function"], f["line"]) for f in odd["frames"] if f["kind"] == "python"]
    assert lines == [("<module>", 16), ("train", 10), ("log_metrics", 4), ("stand", 3)]
    (workers,) = main_groups(answer, "worker")
    assert workers["ranks"] == [0, 1, 2, 3] and "load" in python_functions(workers)
    assert [group["pids"] for group in main_groups(answer, "launcher")] == [[job.pid]]
    assert [(g["thread"], g["ranks"]) for g in answer["groups"] if g["idle"]] == [
        ("pool-*", [0, 1, 2, 3])
    ]
    assert {p["no_agent"] for p in answer["hosts"][0]["processes"]} == {not has_agent}

    text = daemon.client("stacks", *chosen).stdout
    assert text.index("rank 2 (pid") < text.index("log_metrics") < text.index("ranks 0-1,3 (pids")
    assert "4 idle threads" in text and "queue.py" not in text
    assert "queue.py" in daemon.client("stacks", "--idle", *chosen).stdout
    one = stacks(daemon.client, "--rank", 2, *chosen)
    assert sorted(p["role"] for p in one["hosts"][0]["processes"]) == ["rank", "worker"]


def test_it_names_who_holds_the_gil_for_good_and_prints_no_control_character(rig, daemon):
    start_python(rig, HOLDS_GIL, daemon)

    def states():
        return [(g["state"], g["gil_holder"]) for g in stacks(daemon.client)["groups"]]

    wait_for(lambda: states() == [("blocked", ""), ("waiting for the GIL", "MainThread")], "GIL")
    # A thread that waits for the GIL wakes every 5 ms, so a look may find it on its way to a core.
    wait_for(lambda: "which MainThread holds" in daemon.client("stacks").stdout, "the text")
    text = daemon.client("stacks").stdout
    assert "victim" in text and "\x1b" not in text


def test_it_leaves_nothing_behind_and_disturbs_no_capture(rig, daemon):
    job = daemon.job()
    scratch = rig.new_path("scratch")
    scratch.mkdir()
    with daemon.capture() as session:
        result = daemon.client("stacks", TMPDIR=str(scratch))
    assert result.returncode == 0 and f"pid {job.process.pid}" in result.stdout
    assert session.exit_code == 0 and int(session.processes[0]["samples"]) > 0
    assert not list(scratch.iterdir()) and not list((daemon.runtime_dir / "spool").iterdir())
    assert "SAMPLES" in session.log.read_text()
    last_line = session.log.read_text().splitlines()[-1]
    assert last_line.index("planetrace report") < last_line.index("xprof")


def test_a_flood_of_scopes_does_not_matter_and_a_capture_still_gets_its_buffer(rig, daemon):
    daemon.job(first=["start-writers 2 200"])
    with ThreadPoolExecutor(2) as pool:
        looks = [pool.submit(stacks, daemon.client) for _ in range(4)]
        with daemon.capture("--buffer-size", "16MiB") as session:
            pass
    assert all(sum(len(g["threads"]) for g in look.result()["groups"]) == 3 for look in looks)
    assert "its buffer has" not in session.log.read_text()


@reads_from_outside
def test_a_stopped_process_is_read_from_outside_and_stays_stopped(rig, daemon):
    job = start_python(rig, daemon=daemon)
    os.kill(job.pid, signal.SIGSTOP)
    status = Path(f"/proc/{job.pid}/status")
    wait_for(lambda: "T (stopped)" in status.read_text(), "the job to stop")
    answer = stacks(daemon.client)
    assert python_functions(answer["groups"][0]) == ["<module>", "stand"]
    assert "read from outside" in " ".join(answer["hosts"][0]["processes"][0]["notes"])
    assert "T (stopped)" in status.read_text()


def test_no_stack_has_a_reason_and_a_missing_host_makes_it_partial(rig):
    daemon = rig.tcp_daemon("node1")
    result = daemon.client("stacks")
    assert (result.returncode, result.stdout) == (1, "")
    assert "no process is connected" in result.stderr
    start_python(rig, daemon=daemon)
    gone = rig.tcp_daemon("node2")
    gone.process.terminate()
    gone.process.wait()
    answer = stacks(rig.client, daemon.address, gone.address, exit_code=3)
    assert [group["hosts"] for group in answer["groups"]] == [["node1"]]
    assert "refused" in answer["hosts"][1]["reason"]
    assert rig.client("stacks", "--no-daemon").returncode == 2
