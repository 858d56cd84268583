"""`planetrace capture xla://...`, against a stand-in server and against JAX's and TensorFlow's."""

import json
import signal
import subprocess

import pytest
from cluster import BEACON_JOB, Namespace, capture_briefly, closed_port, start_capture
from harness import wait_for
from rig import PLANETRACE, PLANETRACED
from tensorflow_protocol import StandInServer, decode
from xprof_tools import XProfRun

JAX_JOB = """
import itertools, time, jax, jax.numpy as jnp
jax.profiler.start_server(9999)
train = jax.jit(lambda x: jnp.tanh(x @ x))
train(jnp.ones((64, 64))).block_until_ready()
print("serving", flush=True)
for step in itertools.count():
    with jax.profiler.TraceAnnotation("step", wall_ns=time.time_ns()):
        train(jnp.ones((64, 64))).block_until_ready()
    time.sleep(0.01)
"""
TENSORFLOW_JOB = """
import time, tensorflow as tf
tf.profiler.experimental.server.start(9999)
print("serving", flush=True)
while True:
    with tf.profiler.experimental.Trace("work"):
        time.sleep(0.01)
"""


def wall_ns_of(session, event):
    return (
        session.space.plane("Task Environment").stats["profile_start_time"] + event.start_ps // 1000
    )


def test_a_server_with_a_wrong_clock_shares_the_window_of_a_daemon(rig):
    daemon = rig.tcp_daemon("node", PLANETRACE_TOKEN="sesame")
    daemon.job(BEACON_JOB, first=["beat 5000"])
    server = StandInServer(rig, clock_lead_ns=3600 * 10**9, padding=20 << 20)
    hosts = [daemon.address, f"xla://{server.address}"]
    session = capture_briefly(rig, *hosts, "-d", "500ms", "--python", PLANETRACE_TOKEN="sesame")
    host = session.hosts[1]
    assert (host["name"], host["status"]) == ("trainer-xla", "complete")
    assert int(host["processes"][0]["events"]) == 1
    (tick,) = session.space.events("tick")
    bound_ns = int(host["clock"]["error_bound_ns"]) + int(host["clock"]["wall_error_bound_ns"])
    assert abs(wall_ns_of(session, tick) - server.true_tick_ns) <= bound_ns + 10**6 < 10**9
    assert session.space.events("beacon")
    (options,) = [o for o in (decode(request[4]) for request in server.requests) if o.get(2)]
    assert (options[4], options[7], options[9]) == (1, 1, 500)
    assert "sesame" not in str(server.metadata)


def test_an_interrupt_ends_the_servers_profile_and_keeps_it(rig):
    session = start_capture(rig, "-d", "200s", f"xla://{StandInServer(rig).address}")
    session.process.send_signal(signal.SIGINT)
    assert session.process.wait() == 0
    assert session.space.events("tick")


def test_an_error_inside_the_profile_makes_it_partial(rig):
    server = StandInServer(rig, padding=1000, errors=["CUPTI is busy", "no device"])
    session = capture_briefly(rig, f"xla://{server.address}")
    (host,) = session.hosts
    assert (session.exit_code, host["status"]) == (3, "partial")
    assert "CUPTI is busy" in host["reason"] and "no device" in host["reason"]
    assert session.space.events("tick")


def test_a_relay_reaches_it_and_ps_lists_it(rig):
    relay = rig.tcp_daemon("relay", "--relay-to", "127.0.0.1")
    result = rig.client("ps", "--via", relay.address, f"xla://{StandInServer(rig).address}")
    assert result.returncode == 0 and "XLA profiler server" in result.stdout
    assert "All is well" in rig.client("doctor", f"xla://{StandInServer(rig).address}").stdout


def test_each_failure_has_its_reason_and_costs_only_that_host(rig):
    daemon = rig.tcp_daemon("node")
    daemon.job(BEACON_JOB, first=["beat 5000"])
    reasons = {
        StandInServer(rig, can_return=False).address: "only write a profile to its own disk",
        StandInServer(rig, failure="Another profiling session active.").address: "Another prof",
        closed_port(rig): "jax.profiler.start_server",
        daemon.address: "leave out xla://",
    }
    session = capture_briefly(rig, daemon.address, *(f"xla://{address}" for address in reasons))
    assert session.exit_code == 3 and session.hosts[0]["status"] == "complete"
    for host, reason in zip(session.hosts[1:], reasons.values(), strict=True):
        assert host["status"] == "failed" and reason in host["reason"]
    assert session.space.events("beacon")
    result = rig.client("capture", "xla://localhost")
    assert result.returncode == 2 and "needs its port" in result.stderr


def serve_alone(rig, python, script):
    """These servers listen on every interface, so they get a network of their own."""
    network = Namespace(rig, "--net")
    network.run("ip link set lo up")
    (rig.folder / "job").mkdir()
    command = [*network.prefix, python, "-c", script]
    job, log = rig.start("job", command, {"JAX_PLATFORMS": "cpu"}, cwd=rig.folder / "job")
    wait_for(lambda: "serving" in log.read_text() or job.poll() is not None, "the job", 240)
    assert job.poll() is None, log.read_text()
    return network


@pytest.mark.slow
def test_a_real_jax_server_gives_host_events_and_hlo(rig, frameworks_python):
    network = serve_alone(rig, frameworks_python, JAX_JOB)
    daemon = rig.tcp_daemon("node", command=[*network.prefix, PLANETRACED])
    daemon.job(BEACON_JOB, first=["beat 5000"])
    logdir = rig.new_path("logdir")
    arguments = ["-d", "2s", "--logdir", logdir, daemon.address, "xla://127.0.0.1:9999"]
    session = start_capture(rig, *arguments, prefix=network.prefix)
    assert session.process.wait() == 0, session.log.read_text()
    clock = session.hosts[1]["clock"]
    bound_ns = int(clock["error_bound_ns"]) + int(clock["wall_error_bound_ns"]) + 10**5
    steps = session.space.events("step")
    assert abs(min(wall_ns_of(session, e) - e.stats["wall_ns"] for e in steps)) <= bound_ns
    beacons = [event.start_ps for event in session.space.events("beacon")]
    assert sum(min(beacons) <= step.start_ps <= max(beacons) for step in steps) > len(steps) / 2
    assert "graph_viewer" in json.dumps(XProfRun(logdir, "*-xla").tools())
    assert not list((rig.folder / "job").iterdir())


@pytest.mark.slow
def test_a_real_tensorflow_server_returns_its_profile_or_the_reason(rig, frameworks_python):
    network = serve_alone(rig, frameworks_python, TENSORFLOW_JOB)
    command = [PLANETRACE, "capture", "-d", "200ms", "-o", rig.new_path("session")]
    result = subprocess.run(
        [*network.prefix, *command, "xla://127.0.0.1:9999"], capture_output=True, text=True
    )
    assert result.returncode == 0 or "only write a profile to its own disk" in result.stderr
    assert not list((rig.folder / "job").iterdir())
