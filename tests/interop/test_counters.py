"""The daemon's counters, from the real /proc and a stand-in NVML, up to the real XProf."""

import json
import os
import socket
import time

import pytest
from rig import FAKES
from xprof_tools import XProfRun

STEPS = "repeat 3 push step#step_num={i},_r=1# ; kernel _Z4gemmPf 10 ns=20000 ; sync ; pop"
ENOUGH_SECONDS = 0.8


def nvml_daemon(rig, **knobs):
    return rig.daemon(LD_LIBRARY_PATH=str(FAKES / "nvml"), FAKE_CUDA_CARDS="4", **knobs)


def series_of(plane):
    series = {}
    for line in plane.lines:
        for event in line.events if line.name == "_counters_" else ():
            series.setdefault(event.name, []).append(event.stats["value"])
    return series


def capture(daemon, job, *lines, flags=()):
    with daemon.capture(*flags) as session:
        for line in lines:
            job.do(line)
        time.sleep(ENOUGH_SECONDS)
    session.expect_complete()
    return session


def xprof_of(rig, session):
    logdir = rig.new_path("logdir")
    assert rig.client("export", session.folder, "--format", "xprof", "-o", logdir).returncode == 0
    return XProfRun(logdir)


def drawn_counters(run):
    """The names of the counter tracks of the viewer that XProf's page uses."""
    events = run.json("trace_viewer@", resolution=8000)["traceEvents"]
    return {event["name"] for event in events if event.get("ph") == "C"}


def test_a_used_card_has_its_counters_and_the_others_do_not_count(rig):
    daemon = nvml_daemon(
        rig, FAKE_NVML_THROTTLE="5", FAKE_NVML_UNSUPPORTED="nvmlDeviceGetClockInfo"
    )
    job = daemon.cuda_job(FAKE_CUDA_CARDS="4", CUDA_VISIBLE_DEVICES="2")
    session = capture(daemon, job, STEPS)
    (plane,) = session.space.planes_starting("/device:")
    assert plane.name == "/device:GPU:2"
    assert plane.stats["gpu_uuid"].endswith("0002") and plane.stats["core_count"] > 0
    assert len(session.kernels()) == 30
    assert {name: set(values) for name, values in series_of(plane).items()} == {
        "utilization (%)": {82},
        "memory activity (%)": {42},
        "memory used (MiB)": {3072},
        "power (W)": {302},
        "temperature (C)": {62},
        "throttled by power cap": {1},
    }

    run = xprof_of(rig, session)
    assert {"power (W)", "CPU (%)", "resident memory (MiB)"} <= drawn_counters(run)
    assert int(run.overview()["device_core_count"]) == 1
    assert len(run.steps()) == 3
    assert [row["occurrences"] for row in run.table("kernel_stats")] == [30]
    assert not any("(" in row["operation"] for row in run.table("framework_op_stats"))


@pytest.mark.parametrize(
    "knobs, has_activity",
    [({}, True), ({"FAKE_CUDA_MIG": "1"}, True), ({"PLANETRACE_GPM": "0"}, False)],
)
def test_sm_and_tensor_activity_come_from_a_card_with_gpm(rig, knobs, has_activity):
    daemon = nvml_daemon(rig, FAKE_NVML_GPM="1", **knobs)
    job = daemon.cuda_job(FAKE_CUDA_CARDS="4", CUDA_VISIBLE_DEVICES="2", **knobs)
    (plane,) = capture(daemon, job, STEPS).space.planes_starting("/device:")
    expected = {
        "SM activity (%)": {12},
        "SM occupancy (%)": {17},
        "tensor activity (%)": {27},
        "memory bandwidth (%)": {52},
    }
    found = {name: set(values) for name, values in series_of(plane).items() if name in expected}
    assert found == (expected if has_activity else {})


def test_a_job_with_no_gpu_work_stays_a_cpu_job(rig, tmp_path):
    daemon = nvml_daemon(rig, FAKE_NVML_PROCESSES=str(tmp_path / "holders"))
    job = daemon.cuda_job(first=["push start", "pop"])
    (tmp_path / "holders").write_text(f"1 {job.process.pid}\n3 {os.getpid()}\n")
    session = capture(daemon, job, "push work", "pop")
    assert session.space.planes_starting("/device:") == []
    series = series_of(session.space.plane("/host:CPU"))
    assert {name[:5] for name in series if name.startswith("GPU")} == {"GPU 1"}
    assert set(series["GPU 1 SM clock (MHz)"]) == {1980}
    assert xprof_of(rig, session).overview()["device_type"] == "CPU"


def test_the_real_proc_gives_memory_and_traffic_which_are_not_events(daemon):
    job = daemon.cuda_job(first=["push start", "pop"])
    with daemon.capture() as session, socket.socket(type=socket.SOCK_DGRAM) as loop:
        loop.bind(("127.0.0.1", 0))
        job.do("push work", "pop")
        for _ in range(80):
            loop.sendto(bytes(60_000), loop.getsockname())
            time.sleep(ENOUGH_SECONDS / 80)
        with open(f"/proc/{job.process.pid}/statm") as statm:
            resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    session.expect_complete()
    series = series_of(session.space.plane("/host:CPU"))
    assert series["resident memory (MiB)"][-1] == pytest.approx(resident, rel=0.1)
    assert max(series["network lo sent (MiB/s)"]) > 0
    assert int(session.processes[0]["events"]) == 1


def test_no_counters_leaves_them_out(rig):
    daemon = nvml_daemon(rig)
    session = capture(daemon, daemon.cuda_job(), STEPS, flags=["--no-counters"])
    assert session.kernels()
    assert not any(series_of(plane) for plane in session.space.planes)


def test_a_hanging_nvml_costs_only_its_own_counters(rig):
    daemon = nvml_daemon(rig, FAKE_NVML_HANG="nvmlDeviceGetPowerUsage")
    session = capture(daemon, daemon.cuda_job(), STEPS, "sleep 600")
    assert "GPU counters are incomplete" in json.dumps(session.hosts[0]["notes"])
    assert "CPU (%)" in series_of(session.space.plane("/host:CPU"))
    daemon.process.terminate()
    assert daemon.process.wait() == 0


@pytest.mark.parametrize(
    "knobs, finding",
    [
        ({}, "NVML shows 4 GPUs, driver 580.65.06"),
        ({"FAKE_NVML_UNSUPPORTED": "nvmlInit_v2"}, "Driver Not Loaded, so there are no GPU"),
        ({"FAKE_NVML_HANG": "nvmlInit_v2"}, "NVML does not answer"),
    ],
)
def test_doctor_says_what_nvml_does(rig, knobs, finding):
    assert finding in nvml_daemon(rig, **knobs).client("doctor", "--all").stdout


def test_mig_instance_has_its_own_memory_and_its_cards_power(rig):
    daemon = nvml_daemon(rig, FAKE_CUDA_MIG="1")
    job = daemon.cuda_job(FAKE_CUDA_CARDS="4", CUDA_VISIBLE_DEVICES="2", FAKE_CUDA_MIG="1")
    session = capture(daemon, job, STEPS)
    (plane,) = session.space.planes_starting("/device:")
    assert plane.stats["gpu_uuid"] == "MIG-fa4ec0da-0000-4000-8000-000000020002"
    assert len(session.kernels()) == 30
    series = {name: set(values) for name, values in series_of(plane).items()}
    assert (series["memory used (MiB)"], series["power (W)"]) == ({200}, {302})
    assert "utilization (%)" not in series
