"""Many hosts behind one relay or one kubectl."""

import json

import pytest
from fleet_in_pods import FleetInPods
from simulated_fleet import Fleet

JOB = ["--history", "0s", "--future", "5s", "--refuse", 2]
SIZES = [45, pytest.param(1250, marks=pytest.mark.slow)]


def capture_all(rig, fleet, *arguments):
    """Captures a fleet whose second host is dead, and returns the session's folder."""
    folder = rig.new_path("session")
    run = fleet.client("capture", "-d", "1s", "-o", folder, "--timeout", "60s", *arguments)
    hosts = json.loads((folder / "session.json").read_text())["hosts"]
    assert [host["name"] for host in hosts if host["status"] != "complete"] == [hosts[1]["name"]]
    assert (run.returncode, len(hosts)) == (3, len(fleet.hosts))
    assert run.peak_threads < 40
    return folder


@pytest.mark.parametrize("count", SIZES)
def test_hosts_behind_a_relay_take_no_threads(rig, count):
    fleet = Fleet(rig, "--hosts", count, *JOB)
    relay = rig.tcp_daemon("relay", "--relay-to", "127.1.0.0/16")
    capture_all(rig, fleet, "--via", relay.address)
    assert relay.log.read_text().count("msg=relaying") == count - 1


@pytest.mark.parametrize("count", SIZES)
def test_pods_take_no_threads_and_share_one_kubectl(rig, kube, count):
    fleet = FleetInPods(rig, kube, "--hosts", count, *JOB)
    folder = capture_all(rig, fleet)
    assert len(kube.calls()) == 4  # For the context, the pods, the token and the proxy.

    manifest = json.loads((folder / "session.json").read_text())
    for host in manifest["hosts"][2:]:
        host["stream"]["unfinished"] = True
    (folder / "session.json").write_text(json.dumps(manifest))
    rig.client("fetch", folder)
    assert len(kube.calls()) == 4 + 3 and not kube.forwards()
