"""The daemon as a tensorflow.ProfilerService."""

import re
import subprocess
import sys
import time

import grpc
import pytest
import xspace_reader
from cluster import BEACON_JOB
from harness import wait_for
from rig import PLANETRACED
from tensorflow_protocol import SERVICE, decode, encode
from xprof_tools import XProfRun

STEPS = "repeat 3 push step#step_num={i},_r=1# ; kernel _Z4gemmPf 10 ns=20000 ; sync ; pop"
# What XProf's capture button runs.
XPROF_CAPTURE = """
import sys
from xprof.convert import _pywrap_profiler_plugin
_pywrap_profiler_plugin.trace(sys.argv[1], sys.argv[2], "", True, 300, 1, {"host_tracer_level": 2})
"""
TENSORFLOW_CAPTURE = """
import sys
import tensorflow as tf
tf.profiler.experimental.client.trace("grpc://" + sys.argv[1], sys.argv[2], 300)
"""


class Service:
    def __init__(self, rig, *flags, **environment):
        self.daemon = rig.daemon("--tensorflow-listen", "127.0.0.1:0", *flags, **environment)
        self.address = re.search(r'tensorflow" address=(\S+)', self.daemon.log.read_text())[1]
        channel = rig.enter_context(grpc.insecure_channel(self.address))
        self.profile = channel.unary_unary(f"/{SERVICE}/Profile")
        self.terminate = channel.unary_unary(f"/{SERVICE}/Terminate")

    def begin(self, job):
        """Returns the call of a long profile, once its window is open."""
        call = self.profile.future(encode({4: {9: 200_000}, 6: b"run", 9: 1}))
        wait_for(lambda: job.do("is-recording") == "1", "the capture")
        time.sleep(0.3)  # Agents start a little before the window.
        return call

    def refusal(self, request, **options):
        with pytest.raises(grpc.RpcError) as error:
            self.profile(encode(request), **options)
        return error.value.code(), error.value.details()

    def is_idle(self):
        return not list((self.daemon.runtime_dir / "spool").glob("*.chunks"))


def capture_with(python, script, service, logdir):
    command = [python, "-c", script, service.address, logdir]
    return subprocess.run(command, capture_output=True, text=True)


def expect_profile_of_beacon(rig, python, script):
    service = Service(rig)
    service.daemon.job(BEACON_JOB, first=["beat 5000"])
    logdir = rig.new_path("logdir")
    result = capture_with(python, script, service, logdir)
    assert result.returncode == 0, result.stderr
    assert any(event["name"] == "beacon" for event in XProfRun(logdir).trace_events())
    assert service.is_idle()


def test_xprofs_capture_gets_a_profile(rig):
    expect_profile_of_beacon(rig, sys.executable, XPROF_CAPTURE)


@pytest.mark.slow
def test_tensorflows_client_gets_a_profile(rig, frameworks_python):
    expect_profile_of_beacon(rig, frameworks_python, TENSORFLOW_CAPTURE)


def test_xprofs_capture_fails_when_there_is_no_job(rig):
    service = Service(rig)
    result = capture_with(sys.executable, XPROF_CAPTURE, service, rig.new_path("logdir"))
    assert result.returncode != 0 and "No trace event" in result.stderr
    assert "planetrace run" in service.daemon.log.read_text()


def test_several_processes_fold_into_what_xprof_understands(rig):
    service = Service(rig)
    plain = service.daemon.job()
    cards = ["0", "1", "1"]
    ranks = [service.daemon.cuda_job(CUDA_VISIBLE_DEVICES=card) for card in cards]
    plain.do("begin older")
    call = service.begin(plain)
    plain.do("known 2 50")
    for rank in ranks:
        rank.do(STEPS)
    service.terminate(encode({1: b"run"}))
    path = rig.new_path("run") / "host.xplane.pb"
    path.parent.mkdir()
    path.write_bytes(decode(call.result())[8])

    space = xspace_reader.load(path)
    assert not space.warnings
    host = space.plane("/host:CPU")
    assert len(host.events("outer")) == len(host.events("inner")) == 100
    for plane in space.planes:
        assert len({line.id for line in plane.lines}) == len(plane.lines)
        for line in plane.lines:
            order = [(event.start_ps, -event.duration_ps) for event in line.events]
            assert order == sorted(order) and order[0][0] >= 0
    launches = {e.stats["correlation_id"]: e for e in host.events() if "correlation_id" in e.stats}
    gpus = space.planes_starting("/device:GPU:")
    kernels = [(gpu.id, e) for gpu in gpus for e in gpu.events() if "kernel_details" in e.stats]
    assert len(gpus) == 2
    assert len({kernel.stats["correlation_id"] for _, kernel in kernels}) == 90
    assert all(launches[k.stats["correlation_id"]].stats["device_id"] == id for id, k in kernels)
    run = XProfRun(path)
    assert sum(row["occurrences"] for row in run.table("kernel_stats")) == 90
    assert run.steps()


def test_the_requests_folder_is_never_written(rig, tmp_path):
    service = Service(rig)
    service.daemon.job(BEACON_JOB, first=["beat 5000"])
    start_ns = time.time_ns() + 700_000_000
    folder = str(tmp_path / "asked").encode()
    reply = service.profile(encode({1: 50, 4: {8: start_ns, 10: folder}, 5: folder, 6: b"run"}))
    file = decode(decode(reply)[6])
    assert file[1] == b"xplane.pb"
    window = xspace_reader.parse(file[2]).plane("Task Environment").stats
    assert window["profile_start_time"] >= start_ns
    assert window["profile_stop_time"] - window["profile_start_time"] == 50_000_000
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize("scopes, ends_by_itself", [(2_000, False), (50_000, True)])
def test_a_profile_past_the_limit_names_our_client(rig, scopes, ends_by_itself):
    service = Service(rig, "--tensorflow-max-reply", "64KiB")
    job = service.daemon.job()
    call = service.begin(job)
    job.do(f"known 1 {scopes}")
    if not ends_by_itself:
        service.terminate(encode({1: b"run"}))
    assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "planetrace capture" in call.details()
    assert service.is_idle()


def test_a_profile_outlasts_other_calls_and_ends_when_its_caller_leaves(rig):
    service = Service(rig)
    job = service.daemon.job()
    call = service.begin(job)
    service.terminate(encode({1: b"another run"}))
    assert service.profile(encode({1: 50}))
    assert job.do("is-recording") == "1"
    call.cancel()
    wait_for(service.is_idle, "the capture to be dropped")
    assert job.do("is-recording") == "0"


def test_a_delayed_profile_leaves_the_daemon_free_until_then(rig):
    service = Service(rig)
    delayed = service.profile.future(encode({1: 50, 4: {8: time.time_ns() + 1000 * 10**9}}))
    for _ in range(2):
        assert service.profile(encode({1: 50}))
    assert delayed.cancel()


def test_senseless_times_are_refused(rig):
    service = Service(rig)
    for request in [{}, {1: 2**63}, {1: 50, 4: {8: 2**64 - 1}}]:
        assert service.refusal(request)[0] == grpc.StatusCode.INVALID_ARGUMENT
    assert service.is_idle()


def test_the_rules_of_access_are_those_of_listen(rig):
    service = Service(rig, PLANETRACE_TOKEN="sesame")
    assert service.refusal({1: 50})[0] == grpc.StatusCode.UNAUTHENTICATED
    assert service.profile(encode({1: 50}), metadata=[("authorization", "Bearer sesame")])
    for flags in (["0.0.0.0:0"], ["127.0.0.1:0", "--all-users"]):
        command = [PLANETRACED, "--exit-with-stdin", "--tensorflow-listen", *flags]
        result = subprocess.run(command, input="", capture_output=True, text=True)
        assert result.returncode == 2 and "--token-file" in result.stderr
