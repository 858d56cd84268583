"""Hosts, links, disks and clients that fail in mid-capture."""

import signal
import threading
import time

import xspace_reader
from cluster import (
    BEACON_JOB,
    Proxy,
    SmallDisk,
    capture_briefly,
    closed_port,
    raw_call,
    reread,
    start_capture,
    stream_size,
    two_machines,
)
from harness import Session, wait_for
from rig import PLANETRACE, PLANETRACED

BRISK = ("--timeout", "2s")


def host_with_job(rig, name="a", *flags, **options):
    daemon = rig.tcp_daemon(name, *flags, **options)
    return daemon, daemon.job(BEACON_JOB)


def statuses(session):
    return {host["name"]: host["status"] for host in session.hosts}


def deliver(session, job):
    """Writes events, and waits until some have reached the client's disk."""
    job.do("noise 5000")
    wait_for(lambda: stream_size(session) > 3 << 20, "the first chunks")


def test_dead_and_hung_hosts_do_not_hold_up_the_rest(rig):
    good, job = host_with_job(rig, "good")
    hung = rig.tcp_daemon("hung")
    hung.process.send_signal(signal.SIGSTOP)
    dead = closed_port(rig)
    with rig.capture(dead, hung.address, good.address, "--timeout", "1s") as session:
        job.do("write 10")
    assert session.exit_code == 3
    assert statuses(session) == {dead: "failed", hung.address: "failed", "good": "complete"}
    assert "refused" in session.hosts[0]["reason"] and "hung" in session.hosts[1]["reason"]
    assert len(session.space.events("numbered")) == 10
    assert rig.client("ps", dead, good.address).returncode == 3


def test_the_window_opens_without_a_silent_host_which_joins_late(rig):
    (good, good_job), (late, late_job) = host_with_job(rig, "good"), host_with_job(rig, "late")
    late.process.send_signal(signal.SIGSTOP)
    session = start_capture(rig, good.address, late.address, "-d", "1h")
    good_job.do("write 10")
    time.sleep(1.2)  # Less would only be worth a note.
    late.process.send_signal(signal.SIGCONT)
    wait_for(lambda: reread(session).hosts[1].get("stream"), "the late host")
    late_job.do("write 5")
    session.process.send_signal(signal.SIGINT)
    assert session.process.wait() == 3
    session = reread(session)
    assert statuses(session) == {"good": "complete", "late": "partial"}
    assert "late" in session.processes[1]["reason"]
    assert len(session.space.events("numbered")) == 15


def test_a_host_that_answers_late_still_gives_its_past(rig):
    (good, _), (late, job) = (host_with_job(rig, name, "--history", "1min") for name in "ab")
    job.do("write 5")
    late.process.send_signal(signal.SIGSTOP)
    session = Session(rig, rig.new_path("session"))
    command = [PLANETRACE, "capture", good.address, late.address, "--last", "1min"]
    process, log = rig.start("capture", [*command, "-o", session.folder])
    wait_for(lambda: "no answer from" in log.read_text(), "the window")
    late.process.send_signal(signal.SIGCONT)
    assert process.wait() == 0, log.read_text()
    assert int(session.processes[1]["samples"]) + int(session.processes[1]["events"]) > 0


def test_hosts_that_die_hang_restart_or_stop_keep_what_arrived(rig):
    hosts = {
        name: host_with_job(rig, name) for name in ("dies", "hangs", "restarts", "stops", "ok")
    }
    addresses = [daemon.address for daemon, _ in hosts.values()]
    with rig.capture(*addresses, *BRISK) as session:
        for _, job in hosts.values():
            job.do("noise 5000")
        streams = list(session.folder.glob("*.chunks"))
        wait_for(lambda: all(path.stat().st_size > 3 << 20 for path in streams), "the first chunks")
        hosts["dies"][0].process.kill()
        hosts["hangs"][0].process.send_signal(signal.SIGSTOP)
        hosts["stops"][0].process.terminate()
        assert hosts["stops"][0].process.wait() == 0
        hosts["restarts"][0].process.kill()
        hosts["restarts"][0].process.wait()
        rig.daemon("--listen", addresses[2])
    assert session.exit_code == 3
    assert list(statuses(session).values()) == ["partial"] * 4 + ["complete"]
    reasons = [host["reason"] for host in session.hosts]
    assert "refused" in reasons[0] and "hung" in reasons[1] and "restarted" in reasons[2]
    assert reasons[3]
    counts = [int(process["events"]) for process in session.processes]
    assert counts[3:] == [5000, 5000] and min(counts) > 0
    assert len(session.space.events("noise")) == sum(counts)


def test_killed_and_stopped_jobs_are_named(rig):
    daemon, killed = host_with_job(rig)
    stopped = daemon.job(BEACON_JOB)
    stopped.process.send_signal(signal.SIGSTOP)
    with rig.capture(daemon.address, "--prepare-timeout", "1s") as session:
        killed.do("write 100")
        killed.process.kill()
        killed.process.wait()
    assert session.exit_code == 3
    for process in session.processes:
        assert process["status"] != "complete" and process["reason"], process
    assert len(session.space.events("numbered")) == 100


def test_a_link_cut_in_mid_download_gives_the_same_bytes(rig):
    near, far = two_machines(rig)
    far.run("tc qdisc add dev wire root tbf rate 8mbit burst 16kb latency 50ms")
    daemon = rig.daemon("--listen", "10.77.0.2:0", "--insecure", command=[*far.prefix, PLANETRACED])
    job = daemon.job(BEACON_JOB)
    session = start_capture(rig, daemon.address, "-d", "1h", *BRISK, prefix=near.prefix)

    capture_id = reread(session).hosts[0]["stream"]["capture_id"].encode()
    request = bytes([10, len(capture_id)]) + capture_id
    answers = raw_call(rig, daemon, "Read", "unary_stream")(request)
    pieces = []
    witness = threading.Thread(
        target=lambda: pieces.extend(dict(xspace_reader._fields(a)).get(2, b"") for a in answers)
    )
    witness.start()
    job.do("noise 1500")
    wait_for(lambda: stream_size(session) > 200_000, "the download")
    far.run("ip link set wire down")
    wait_for(lambda: "trying again" in session.log.read_text(), "the client to notice")
    size_at_cut = stream_size(session)
    far.run("ip link set wire up")
    wait_for(lambda: stream_size(session) > size_at_cut, "the download to resume")
    session.process.send_signal(signal.SIGINT)
    assert session.process.wait() == 0, session.log.read_text()
    witness.join()
    assert size_at_cut < 1_400_000
    assert (session.folder / "host-0.chunks").read_bytes() == b"".join(pieces)
    assert len(session.space.events("noise")) == 1500


def test_damage_on_the_way_is_fetched_again_through_a_relay(rig):
    daemon, job = host_with_job(rig)
    link = Proxy(rig, rig.tcp_daemon("relay", "--relay-to", "127.0.0.1"))
    damaged = []

    def damage(data):
        if len(data) < 8000 or len(damaged) == 3:
            return data
        damaged.append(len(data))
        return data[:4000] + bytes([data[4000] ^ 1]) + data[4001:]

    with rig.capture("--via", link.address, daemon.address) as session:
        link.alter_answer = damage
        deliver(session, job)
        link.cut()
        job.do("noise 1000")
        link.is_down = False
    assert (session.exit_code, len(damaged)) == (0, 3), session.log.read_text()
    assert len(session.space.events("noise")) == 6000


def test_fetch_finishes_after_the_client_died(rig):
    daemon, job = host_with_job(rig)
    session = start_capture(rig, daemon.address, "-d", "3s")
    job.do("write 1000")
    assert "still writing" in rig.client("fetch", session.folder).stderr
    session.process.kill()
    session.process.wait()
    job.do("noise 100")
    unfinished = rig.client("export", session.folder, "-o", rig.new_path("logdir"))
    assert unfinished.returncode == 3 and "planetrace fetch" in unfinished.stderr

    for _ in range(2):
        assert rig.client("fetch", session.folder).returncode == 0
    assert statuses(session) == {"a": "complete"}
    assert len(session.space.events("numbered") + session.space.events("noise")) == 1100
    assert not list((daemon.runtime_dir / "spool").iterdir())


def test_a_second_interrupt_leaves_the_rest_to_fetch(rig):
    daemon, job = host_with_job(rig)
    link = Proxy(rig, daemon)
    with rig.capture(link.address, "--timeout", "1h") as session:
        job.do("write 1000")
        link.cut()
        session.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Stopping" in session.log.read_text(), "the first interrupt")
    assert "planetrace fetch" in session.log.read_text()
    link.is_down = False
    assert rig.client("fetch", session.folder).returncode == 0
    assert len(session.space.events("numbered")) == 1000


def test_a_capture_ends_when_its_client_is_gone_and_its_spool_expires(rig):
    daemon, job = host_with_job(rig, "a", "--spool-expiry", "500ms")
    job.do("beat 1000")
    session = start_capture(rig, daemon.address, "-d", "1h", "--timeout", "1s")
    session.process.kill()
    assert capture_briefly(rig, daemon.address).exit_code == 0
    wait_for(lambda: not list((daemon.runtime_dir / "spool").iterdir()), "the spool to expire")
    assert capture_briefly(rig, daemon.address).exit_code == 0
    assert "expired" in rig.client("fetch", session.folder).stderr


def test_a_full_disk_at_the_client_leaves_a_session_that_fetch_completes(rig):
    daemon, job = host_with_job(rig)
    disk = SmallDisk(rig, "6m")
    session = start_capture(rig, daemon.address, "-d", "1h", folder=disk.path / "run")
    job.do("noise 8000")
    session.process.send_signal(signal.SIGINT)
    assert session.process.wait() == 3
    assert "No space left" in session.hosts[0]["reason"]
    exported = rig.new_path("cut.xplane.pb")
    assert rig.client("export", session.folder, "-f", "xspace", "-o", exported).returncode == 3
    arrived = len(xspace_reader.load(exported).events("noise"))
    assert 0 < arrived == int(session.processes[0]["events"])

    disk.grow("64m")
    assert rig.client("fetch", session.folder).returncode == 0
    assert len(reread(session).space.events("noise")) == 8000


def test_a_full_disk_at_the_daemon_is_accounted_for(rig):
    daemon, job = host_with_job(rig, "a", "--spool-dir", SmallDisk(rig, "256k").path / "spool")
    with rig.capture(daemon.address) as session:
        job.do("noise 2000")
    assert session.exit_code == 3
    assert "space" in session.reasons or "full" in session.reasons
    (process,) = session.processes
    assert len(session.space.events("noise")) == int(process["events"])
    assert int(process["events"]) + int(process["dropped"]) == 2000


def test_a_capture_may_be_larger_than_the_spool(rig):
    daemon, job = host_with_job(rig, "a", "--max-spool-size", "12MiB")
    with rig.capture(daemon.address) as session:
        for round in range(1, 5):
            job.do("noise 4000")
            wait_for(lambda n=round: stream_size(session) > n * 3_800_000, "the download")
            time.sleep(0.3)
    assert session.exit_code == 0, session.log.read_text()
    assert int(session.processes[0]["events"]) == 16000


def test_a_restarted_daemon_hands_over_its_spool_but_not_a_wrong_clock(rig):
    daemon, job = host_with_job(rig)
    link = Proxy(rig, daemon)
    with rig.capture(link.address, rig.tcp_daemon("other").address) as session:
        link.cut()
        job.do("noise 5000")
        (spool,) = daemon.runtime_dir.glob("spool/*.chunks")
        wait_for(lambda: spool.stat().st_size > 3 << 20, "the spool")
        daemon.process.kill()
        daemon.process.wait()
        rig.daemon("--listen", daemon.address, "--runtime-dir", daemon.runtime_dir)
        link.is_down = False
    host = session.hosts[0]
    assert host["status"] == "partial" and "restarted" in host["reason"]
    assert abs(int(host["clock"]["offset_ns"])) <= int(host["clock"]["error_bound_ns"]) < 10**9
    assert len(session.space.events("noise")) == int(host["processes"][0]["events"]) > 0
