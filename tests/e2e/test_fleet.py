"""The real client against many simulated hosts: see tests/fleet/fleet.h."""

import json
import os
import pty
import select
import signal
import termios

import pytest
from harness import wait_for
from simulated_fleet import Fleet

BRIEF = ("--history", "2s", "--future", "4s")
FAULTS = (
    "slow-gpu slow-code slow-loader hot-host busy-host heavy-stage gc-pauses periodic-stall "
    "single-stall slow-link absent-rank mismatch deadlock stalled-collective death"
).split()


def capture(fleet, *arguments):
    """Returns the run, and the hosts of its session."""
    folder = fleet.rig.new_path("session")
    run = fleet.client("capture", "-o", folder, *arguments)
    return run, json.loads((folder / "session.json").read_text())["hosts"]


def assert_right(fleet, run):
    score = fleet.score(run.json)
    assert score.first_is_right and not score.innocents, str(score)


def test_why_finds_the_slow_gpu_through_delay_and_skew(rig):
    job = ("--fault", "slow-gpu", "--step", "300ms", "--history", "12s", "--future", "8s")
    fleet = Fleet(rig, "--hosts", 12, *job, "--skew", "1h", "--drift", 100, "--delay", "10ms")
    run = fleet.client("why", "-f", "json")
    assert run.returncode == 0 and "no kernels" in run.stderr
    assert_right(fleet, run)
    assert run.json["findings"][0]["cause"] == "gpu"


@pytest.mark.parametrize("flags", [("--delay", "20ms"), ("--peer-listen",)])
def test_clocks_are_measured_within_their_bounds(rig, flags):
    fleet = Fleet(rig, "--hosts", 5, *BRIEF, "--skew", "1h", "--drift", 100, *flags)
    run, hosts = capture(fleet, "-d", "100ms")
    assert run.returncode == 0, run.stderr
    errors, bounds = [], []
    at_ns = int(hosts[0]["clock"]["reference_ns"]) - int(hosts[0]["clock"]["offset_ns"])
    for host, truth in zip(hosts, fleet.hosts, strict=True):
        clock = host["clock"]
        ahead_ns = truth["skew_ns"] + round(truth["drift"] * (at_ns - fleet.truth["epoch_ns"]))
        since_ns = at_ns + ahead_ns - int(clock["reference_ns"])
        errors.append(int(clock["offset_ns"]) + clock["drift_ppb"] * since_ns / 1e9 - ahead_ns)
        bounds.append(int(clock["error_bound_ns"]))
    assert 0 <= min(bounds) and max(bounds) < 10**9
    for error, bound in zip(errors, bounds, strict=True):
        assert abs(error - errors[0]) <= bound + bounds[0]


def test_lost_hosts_cost_only_their_own_data(rig):
    fleet = Fleet(rig, "--hosts", 20, *BRIEF, "--refuse", "2,3,4,5,6", "--die", 9)
    run, hosts = capture(fleet, "-d", "1500ms", "--timeout", "3s")
    assert run.returncode == 3
    lost = [number for number, host in enumerate(hosts, 1) if host["status"] != "complete"]
    assert lost == [2, 3, 4, 5, 6, 9]
    assert "gpu[0001,0007-0008,0010-0020]  112 processes  complete" in run.stdout
    assert run.stderr.count("connection refused; is") <= 3
    assert "127.1.0.[2-6]:" in run.stderr and "gpu0009 ranks 64-71: partial" in run.stderr


@pytest.mark.slow
def test_why_answers_without_the_hosts_that_hang(rig):
    job = ("--fault", "slow-gpu", "--rank", 9, "--history", "30s")
    fleet = Fleet(rig, "--hosts", 24, *job, "--hang", 20, "--freeze", 22)
    run = fleet.client("why", "-f", "json", "--timeout", "3s")
    assert run.returncode == 3
    assert_right(fleet, run)
    missing = "\n".join(run.json["missing"])
    assert fleet.hosts[19]["address"] in missing and "gpu0022 rank 175" in missing


def test_stacks_and_why_do_not_wait_out_the_timeout_of_a_hung_host(rig):
    fleet = Fleet(rig, "--hosts", 3, "--fault", "absent-rank", "--history", "1min", "--hang", 2)
    for command in ("stacks", "why"):
        run = fleet.client(command, "--timeout", "5s")
        assert run.returncode == 3
        # That is a ping's patience. The whole timeout would be named otherwise.
        said = run.stdout + run.stderr
        assert f"no answer from {fleet.hosts[1]['address']} within 1" in said, said


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_terminal_that_is_stopped_does_not_stop_the_capture(rig, term):
    fleet = Fleet(rig, "--hosts", 2, *BRIEF)
    screen, terminal = pty.openpty()
    rig.callback(os.close, screen)
    rig.callback(os.close, terminal)
    termios.tcflow(terminal, termios.TCOOFF)
    folder = rig.new_path("session")
    arguments = ("capture", "-d", "300ms", "-o", folder)
    process, _ = fleet.start(*arguments, stderr=terminal, environment={"TERM": term})

    def is_whole():
        manifest = folder / "session.json"
        hosts = json.loads((manifest.exists() and manifest.read_text()) or "{}").get("hosts", [])
        return [host["status"] for host in hosts] == ["complete"] * 2

    wait_for(is_whole, "the whole session")
    termios.tcflow(terminal, termios.TCOON)
    assert process.wait() == 0
    assert b"Recording 16 processes" in os.read(screen, 1 << 16)


def test_many_hosts_take_few_lines_and_no_more_threads(rig):
    fleet = Fleet(rig, "--hosts", 60, *BRIEF, "--fault", "absent-rank", "--rank", 77)
    stacks = fleet.client("stacks")
    assert stacks.returncode == 0 and not stacks.stderr
    assert "rank 77 (pid 4005 on gpu0010), unlike the other 479" in stacks.stdout
    assert "ranks 0-76,78-479 (on gpu[0001-0060])" in stacks.stdout
    assert fleet.client("ps").stdout.splitlines()[1].split()[:5] == (
        ["gpu[0001-0060]", "480", "simulated", "rank", "0-479/480"]
    )
    assert len(fleet.client("ps", "--json").json["hosts"]) == 60
    assert fleet.client("doctor").stdout.splitlines() == [
        "gpu[0001-0060]: 480 processes",
        "  ok       clock, daemon, history",
        "All is well.",
    ]
    many, hosts = capture(fleet, "--last", "1min")
    assert many.returncode == 0 and len(many.stdout.splitlines()) == 4 and len(hosts) == 60
    assert many.stderr == "gpu[0001-0060]: note: its history reaches back only 2 s\n"
    few, _ = capture(Fleet(rig, "--hosts", 2, *BRIEF, "--delay", "20ms"), "--last", "1min")
    # gRPC starts some of its own as they are needed, up to a number for each core.
    assert many.peak_threads < few.peak_threads + 20


def test_a_report_folds_what_is_missing_and_its_json_does_not(rig):
    fleet = Fleet(rig, "--hosts", 2, "--fault", "death", "--history", "1min")
    run = fleet.client("why", "-f", "json")
    assert_right(fleet, run)
    assert sum("it was killed" in line for line in run.json["missing"]) == 7
    assert run.stderr.count("it was killed") == 1
    assert "gpu0001 ranks 0-4,6-7: partial: it was killed" in fleet.client("why").stdout


@pytest.mark.parametrize("command", ["ps", "stacks"])
def test_a_terminal_is_shown_how_many_hosts_have_answered(rig, command):
    fleet = Fleet(rig, "--hosts", 3, *BRIEF, "--hang", 2)
    screen, terminal = pty.openpty()
    rig.callback(os.close, screen)
    rig.callback(os.close, terminal)
    fleet.start(command, "--timeout", "1min", stderr=terminal, environment={"TERM": "xterm"})
    shown = b""
    while b" of 3 hosts] " not in shown:
        assert select.select([screen], [], [], 30)[0], shown
        shown += os.read(screen, 1 << 16)


@pytest.mark.slow
def test_watch_saves_the_hang_of_a_fleet(rig):
    job = ("--fault", "absent-rank", "--rank", 21, "--history", "1min")
    fleet = Fleet(rig, "--hosts", 20, *job, "--without-history", "15,16,17,18,19,20")
    process, log = fleet.start("watch", "-o", rig.new_path("incidents"))
    wait_for(lambda: "Rank 21 on gpu0003" in log.read_text(), "the finding")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    assert "gpu[0015-0020]: its daemon keeps no history" in log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_why_names_each_fault(rig, fault):
    # The first of two stages has time to spare, so moving its extra work would give nothing back.
    rank = ("--rank", 127) if fault == "heavy-stage" else ()
    fleet = Fleet(rig, "--hosts", 16, "--fault", fault, *rank, "--history", "1min", "--skew", "1s")
    assert_right(fleet, fleet.client("why", "-f", "json"))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--history", "0"), ("--without-history", "2", "--gloo")])
def test_why_looks_live_at_hosts_with_no_history(rig, flags):
    fleet = Fleet(rig, "--hosts", 12, "--fault", "slow-code", "--step", "500ms", *flags)
    run = fleet.client("why", "-f", "json")
    assert run.returncode == 0 and "to see 10 steps" in run.stderr
    assert_right(fleet, run)


@pytest.mark.slow
def test_a_thousand_ranks_take_under_forty_threads(rig):
    fleet = Fleet(rig, "--hosts", 125, "--fault", "slow-gpu", "--history", "30s", "--future", "10s")
    run = fleet.client("why", "-f", "json")
    assert run.returncode == 0 and run.peak_threads < 40
    assert_right(fleet, run)
