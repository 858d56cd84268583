"""Hosts with wrong clocks, judged by beacons that carry this machine's true time."""

import itertools
import json
import signal
import statistics
import time
from datetime import datetime, timezone

import pytest
import xspace_reader
from cluster import (
    BEACON_JOB,
    SKEWED_DAEMON,
    Proxy,
    capture_briefly,
    recall,
    start_capture,
    two_machines,
)
from rig import PLANETRACED

SKEWS = [(5_000_000, 0), (-2_000_000_000, 30_000), (3_600_000_000_000, 0)]
PEERS = ("--peer-listen", "127.0.0.1:0")


def skewed_hosts(rig, flags_of_each):
    daemons = []
    for rank, ((offset, drift), flags) in enumerate(zip(SKEWS, flags_of_each, strict=True)):
        skew = {"SKEW_OFFSET_NS": str(offset), "SKEW_DRIFT_PPB": str(drift)}
        daemons.append(rig.tcp_daemon(f"host{rank}", *flags, command=[SKEWED_DAEMON], **skew))
        daemons[-1].job(BEACON_JOB, first=["beat 300"])
    return daemons


def beacons_by_host(rig, session):
    logdir = rig.new_path("logdir")
    assert rig.client("export", session.folder, "-o", logdir).returncode == 0
    beacons = []
    for host in session.hosts:
        (path,) = logdir.rglob(f"{host['name']}.xplane.pb")
        events = [e for e in xspace_reader.load(path).events("beacon") if "after" in e.stats]
        assert len(events) > 20
        beacons.append(sorted(events, key=lambda event: event.start_ps))
    return beacons


def errors_ns(beacons):
    """Exported minus true time, near the start, in the middle and near the end of the window."""
    first, last = beacons[0].stats["before"], beacons[-1].stats["before"]
    errors = []
    for part in (0, 0.5, 1):
        true_ns = first + part * (last - first)
        near = sorted(beacons, key=lambda event: abs(event.stats["before"] - true_ns))[:15]
        errors.append(
            statistics.median(
                e.start_ps // 1000 - (e.stats["before"] + e.stats["after"]) // 2 for e in near
            )
        )
    return errors


def misalignment_ns(rig, session):
    """The worst of any two hosts. Also checks each pair against its stated bound."""
    errors = [errors_ns(beacons) for beacons in beacons_by_host(rig, session)]
    bounds = [int(host["clock"]["error_bound_ns"]) for host in session.hosts]
    worst = 0
    for a, b in itertools.combinations(range(len(errors)), 2):
        apart = max(abs(x - y) for x, y in zip(errors[a], errors[b], strict=True))
        assert apart <= bounds[a] + bounds[b], (errors, bounds)
        worst = max(worst, apart)
    return worst


def methods(session):
    return sorted(host["clock"]["method"] for host in session.hosts)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([PEERS, (), PEERS], ["peer", "peer", "reference"]), ([(), (), ()], ["client"] * 3)],
)
def test_wrong_and_stepping_clocks_line_up_within_the_bound(rig, flags, expected):
    daemons = skewed_hosts(rig, flags)
    session = start_capture(rig, "-d", "1s", *(daemon.address for daemon in daemons))
    daemons[0].process.send_signal(signal.SIGUSR1)
    assert session.process.wait() == 0, session.log.read_text()
    assert methods(session) == expected
    offsets = [int(host["clock"]["offset_ns"]) for host in session.hosts]
    assert offsets[2] - offsets[1] == pytest.approx(3602e9, abs=1e8)
    misalignment_ns(rig, session)
    assert "±" in session.log.read_text()


def test_the_past_of_wrong_clocks_lines_up_within_the_bound(rig):
    daemons = skewed_hosts(rig, [(*PEERS, "--history", "1min")] * 3)
    time.sleep(2)
    session = recall(rig, "2s", *(daemon.address for daemon in daemons))
    session.expect_complete()
    misalignment_ns(rig, session)


@pytest.mark.slow
@pytest.mark.parametrize("delays", [None, (0.045, 0.005)], ids=["direct", "uneven-50ms"])
def test_alignment_and_window_targets(rig, delays):
    daemons = skewed_hosts(rig, [PEERS] * 3)
    links = [Proxy(rig, daemon, *delays) for daemon in daemons] if delays else daemons
    session = capture_briefly(rig, "-d", "5s", *(link.address for link in links))
    assert session.exit_code == 0, session.result.stderr
    worst = misalignment_ns(rig, session)
    # A window opened after the beacon that it missed, and before the first one that it has.
    firsts = [beacons[0].stats for beacons in beacons_by_host(rig, session)]
    spread = max(first["previous"] for first in firsts) - min(first["after"] for first in firsts)
    at_most = max(first["after"] for first in firsts) - min(first["previous"] for first in firsts)
    bounds = [host["clock"]["error_bound_ns"] for host in session.hosts]
    print(f"misaligned by {worst} ns, bounds {bounds}, openings at most {at_most} ns apart")
    assert worst <= 20_000
    assert spread <= 1_000_000
    drifts = [host["clock"]["drift_ppb"] for host in session.hosts]
    assert drifts[1] - drifts[0] == pytest.approx(30_000, abs=4000)


def test_a_host_that_cannot_reach_the_reference_is_probed_from_the_client(rig):
    near, far = two_machines(rig)
    daemons = [
        rig.tcp_daemon("a", "--peer-listen", "127.0.0.1:0", command=[*near.prefix, PLANETRACED]),
        rig.tcp_daemon("b", command=[*near.prefix, PLANETRACED]),
        rig.daemon("--listen", "10.77.0.2:0", "--insecure", command=[*far.prefix, PLANETRACED]),
    ]
    for daemon in daemons:
        daemon.job(BEACON_JOB, first=["beat 300"])
    session = start_capture(rig, "-d", "300ms", *(d.address for d in daemons), prefix=near.prefix)
    assert session.process.wait() == 0, session.log.read_text()
    assert [host["clock"]["method"] for host in session.hosts] == ["reference", "peer", "client"]
    assert "no answer over UDP" in session.log.read_text()
    misalignment_ns(rig, session)


def test_at_and_delay_place_the_window(rig, daemon):
    daemon.job(BEACON_JOB, first=["beat 300"])

    def window(*flags):
        session = capture_briefly(rig, *flags, **daemon.environment)
        assert session.exit_code == 0, session.result.stderr
        manifest = json.loads((session.folder / "session.json").read_text())
        return int(manifest["start_ns"]), int(manifest["stop_ns"])

    at = int(time.time()) + 3
    start, stop = window("--at", f"{datetime.fromtimestamp(at, timezone.utc):%Y-%m-%dT%H:%M:%SZ}")
    assert (start, stop - start) == (at * 10**9, 50_000_000)
    asked = time.time_ns()
    assert window("--delay", "400ms")[0] >= asked + 400_000_000
