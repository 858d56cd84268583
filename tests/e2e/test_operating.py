"""The daemon's metrics and logs."""

import http.client
import re
import shlex
import socket
import subprocess

import pytest
from cluster import closed_port
from prometheus_client.parser import text_string_to_metric_families
from rig import PLANETRACED


@pytest.fixture
def metered(rig):
    daemon = rig.daemon("--metrics-listen", "127.0.0.1:0", "--max-spool-size", "1GiB")
    daemon.port = int(re.search(r'metrics" address=\S+:(\d+)', daemon.log.read_text())[1])
    return daemon


def ask(daemon, method, path):
    connection = http.client.HTTPConnection("127.0.0.1", daemon.port)
    connection.request(method, path)
    return connection.getresponse()


def scrape(daemon):
    response = ask(daemon, "GET", "/metrics")
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    families = text_string_to_metric_families(response.read().decode())
    return {s.name.removeprefix("planetrace_"): s.value for f in families for s in f.samples}


def test_metrics_follow_a_capture(metered):
    idle = dict(agents=0, captures_running=0, captures_total=0, events_total=0, spool_bytes=0)
    idle.update(dropped_events_total=0, spool_limit_bytes=2**30, history_bytes=0, build_info=1)
    assert scrape(metered) == idle
    job = metered.job()
    with metered.capture("--buffer-size", "256KiB") as session:
        job.do("known 4 100000")
        assert scrape(metered)["captures_running"] == 1
    (process,) = session.processes
    events, dropped = int(process["events"]), int(process["dropped"])
    assert events + dropped == 800_000
    counts = dict(agents=1, captures_total=1, events_total=events, dropped_events_total=dropped)
    assert scrape(metered) == {**idle, **counts}


def test_other_requests_and_silent_callers_do_not_disturb_it(metered):
    address = ("127.0.0.1", metered.port)
    with socket.create_connection(address), socket.create_connection(address) as garbled:
        garbled.sendall(b"not http\r\n\r\n")
        assert b" 400 " in garbled.recv(100)
        assert ask(metered, "GET", "/other").status == 404
        assert ask(metered, "POST", "/metrics").status >= 400
        assert scrape(metered)["agents"] == 0
        metered.process.terminate()
        assert metered.process.wait() == 0


def test_a_taken_port_is_an_error(rig, tmp_path):
    command = [PLANETRACED, "--runtime-dir", tmp_path / "run", "--exit-with-stdin"]
    command += ["--metrics-listen", closed_port(rig)]
    result = subprocess.run(command, input="", capture_output=True, text=True)
    assert result.returncode == 1 and "Address already in use" in result.stderr


def test_every_log_line_is_logfmt_whatever_a_caller_is_called(daemon):
    daemon.job()
    with daemon.capture(USER='a "b"\nlevel=error'):
        pass
    lines = daemon.log.read_text().splitlines()
    records = [dict(word.split("=", 1) for word in shlex.split(line)) for line in lines]
    assert all(list(record)[:3] == ["time", "level", "msg"] for record in records)
    assert [(record["level"], record["msg"]) for record in records] == [
        ("info", message) for message in ("ready", "capture prepared", "capture finished")
    ]
