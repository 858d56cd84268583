"""Sessions that lack something, which no command may call complete."""

import json
import os
import shutil
import signal

import pytest
from cluster import BEACON_JOB, Proxy, capture_briefly, reread, stream_size
from harness import Session, wait_for


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


HARMS = {
    "bad chunk": lambda data: flip(data, len(data) // 2),
    "bad header": lambda data: flip(data, 18),
    "cut": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "padded": lambda data: data + bytes(100),
    "doubled": lambda data: data + data,
}


def warnings_of(folder):
    return json.loads((folder / "session.json").read_text())["warnings"]


def test_every_harm_to_a_stream_makes_every_command_partial(rig):
    whole = rig.record("sh", "-c", f"echo noise 50 | {BEACON_JOB}")
    assert rig.client("fetch", whole.folder).returncode == 0
    for name, harm in {**HARMS, "missing": None}.items():
        harmed, merged = Session(rig, rig.new_path("harmed")), rig.new_path("merged")
        stream = shutil.copytree(whole.folder, harmed.folder) / "host-0.chunks"
        if harm:
            stream.write_bytes(harm(stream.read_bytes()))
        else:
            stream.unlink()
        for command in (["fetch"], ["merge", "-o", merged]):
            result = rig.client(*command, harmed.folder)
            assert result.returncode == 3 and "host-0.chunks" in result.stderr, (name, command)
        assert any("host-0.chunks" in line for line in warnings_of(merged)), name
        assert rig.client("merge", merged, "-o", rig.new_path("again")).returncode == 3, name
        if name in ("padded", "doubled"):
            assert len(harmed.space.events("noise")) == 50


def interrupted_capture(rig, events, arrived_bytes):
    """A session left to `fetch`, and its stream. `events` come before the cut, and again after."""
    daemon = rig.tcp_daemon("a")
    job, link = daemon.job(BEACON_JOB), Proxy(rig, daemon)
    with rig.capture(link.address, "--timeout", "1h") as session:
        job.do(f"noise {events}")
        wait_for(lambda: stream_size(session) > arrived_bytes, "the first chunks")
        (spool,) = daemon.runtime_dir.glob("spool/*.chunks")
        wait_for(lambda: arrived_bytes < 1 << 20 or not any(spool.read_bytes()[:4]), "a release")
        link.cut()
        job.do(f"noise {events}")
        session.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Stopping" in session.log.read_text(), "the first interrupt")
    link.is_down = False
    return session, session.folder / "host-0.chunks"


@pytest.mark.parametrize("harm", ["bad chunk", "doubled", "padded"])
def test_fetch_mends_what_the_daemon_still_has(rig, harm):
    session, stream = interrupted_capture(rig, 500, 100_000)
    stream.write_bytes(HARMS[harm](stream.read_bytes()))
    os.chmod(session.folder / "session.json", 0o600)
    result = rig.client("fetch", session.folder)
    assert result.returncode == 0, result.stderr
    assert len(reread(session).space.events("noise")) == 1000
    assert (session.folder / "session.json").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(session.folder)) == ["host-0.chunks", "session.json"]


def test_fetch_gets_the_rest_where_the_damaged_part_is_gone(rig):
    session, stream = interrupted_capture(rig, 5000, 3 << 20)
    stream.write_bytes(stream.read_bytes()[:1000])
    result = rig.client("fetch", session.folder)
    assert result.returncode == 3 and "is damaged" in result.stderr, result.stderr
    assert 0 < len(reread(session).space.events("noise")) < 10_000


def test_ranks_that_nobody_captured_are_named_until_a_merge_brings_them(rig):
    job = {"WORLD_SIZE": "6", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    job["TORCHELASTIC_RUN_ID"] = "run7"
    hosts = [rig.tcp_daemon(name) for name in "ab"]
    for rank in range(6):
        hosts[rank not in (0, 2)].job(BEACON_JOB, first=["beat 300"], RANK=str(rank), **job)
    first, second = (capture_briefly(rig, host.address) for host in hosts)
    assert first.exit_code == 3 and "captured ranks 1, 3-5 of 6:" in first.result.stderr
    assert second.exit_code == 3 and "captured ranks 0, 2 of 6:" in warnings_of(second.folder)[0]
    assert rig.client("fetch", first.folder).returncode == 3
    merged = rig.client("merge", first.folder, second.folder, "-o", rig.new_path("merged"))
    assert merged.returncode == 0, merged.stderr
    assert capture_briefly(rig, *(host.address for host in hosts)).exit_code == 0
    pid = hosts[0].processes()[0]["pid"]
    for chosen in (["--rank", "0,2"], ["--pid", pid], ["--command", "beacon"]):
        assert capture_briefly(rig, hosts[0].address, *chosen).exit_code == 0
