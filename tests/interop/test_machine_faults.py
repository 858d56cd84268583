"""The machine's faults, planted in a root folder and in a stand-in NVML, up to each export."""

import json
import threading
import time

import perfetto_reader
import pytest
from foreign_profiles import export
from rig import FAKES, PLANETRACED
from xprof_tools import XProfRun

# Long enough for a first reading, and for a span of pressure.
SETTLE_SECONDS = 1.2
PORT = "sys/class/infiniband/mlx5_0/ports/1"


class Host:
    """A daemon whose /proc, /sys, /dev and NVML are the test's, and one job on card 1."""

    def __init__(self, rig):
        self.root = rig.new_path("root")
        for name in ("dev/kmsg", "nvml"):
            self.write(name, "")
        self.daemon = rig.daemon(
            *("--host-root", self.root),
            LD_LIBRARY_PATH=str(FAKES / "nvml"),
            FAKE_NVML_FAULTS=str(self.root / "nvml"),
            FAKE_NVML_PROCESSES=str(self.root / "holders"),
        )
        self.job = self.daemon.cuda_job(first=["push start", "pop"])
        self.write("holders", f"1 {self.job.process.pid}\n")
        self.write(f"proc/{self.job.process.pid}/cgroup", "0::/job\n")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)

    def append(self, name, *lines):
        with open(self.root / name, "a") as file:
            file.write("".join(f"{line}\n" for line in lines))


@pytest.fixture
def host(rig):
    return Host(rig)


def faults_of(session):
    return [fault for plane in session.space.planes for fault in plane.faults()]


def identities(faults):
    return {(fault.name, fault.stats["source"], fault.stats.get("reason")) for fault in faults}


def test_gpu_faults_are_events_and_old_errors_and_idleness_are_not(host):
    host.append("nvml", "xid 0 48", "field 0 3 0 9000", "field 1 4 0 2", "link 0 3 0")
    host.append("nvml", "throttle 0 1")
    with host.daemon.capture() as session:
        host.job.do("push work", "pop")
        time.sleep(SETTLE_SECONDS)
        host.append("nvml", "field 1 4 0 5", "field 1 163 2 40", "link 1 0 0", "throttle 1 64")
        host.append("nvml", *["xid 1 94"] * 30, "lost 0 1")
        host.append("dev/kmsg", "4,1,1,-;NVRM: Xid (PCI:0000:1a:00): 79, pid=1, it fell")
    session.expect_complete()
    faults = faults_of(session)
    assert identities(faults) == {
        ("GPU ECC error", "GPU 1", "uncorrected"),
        ("NVLink error", "GPU 1 link 2", "CRC"),
        ("NVLink down", "GPU 1 link 0", None),
        ("GPU throttled", "GPU 1", "hardware thermal limit"),
        ("GPU Xid error", "GPU 1", "a memory error was contained to one program"),
        ("GPU Xid error", "GPU 0", "the GPU fell off the bus"),
        ("GPU fell off the bus", "GPU 0", None),
    }
    assert [f.stats["count"] for f in faults if f.name == "GPU ECC error"] == [3]
    assert sum(f.stats["count"] for f in faults if f.stats.get("xid") == 94) == 30
    assert all(fault.stats["gpu_in_use"] == fault.stats["gpu"] for fault in faults)
    assert int(session.processes[0]["events"]) == 1


def test_a_kill_for_memory_is_found_although_it_ends_the_job(host):
    host.write("sys/fs/cgroup/job/memory.events", "oom 3\noom_kill 3\n")
    with host.daemon.capture() as session:
        host.job.do("push work", "pop")
        time.sleep(SETTLE_SECONDS)
        host.write("sys/fs/cgroup/job/memory.events", "oom 4\noom_kill 4\n")
        host.job.process.kill()
    (kill,) = faults_of(session)
    assert (kill.name, kill.stats["source"], kill.stats["count"]) == (
        "out-of-memory kill",
        "cgroup /job",
        1,
    )


def test_faults_reach_each_export_and_the_report(rig, host):
    done = threading.Event()

    def stall():
        while not done.wait(0.02):
            microseconds = time.monotonic_ns() // 2000
            host.write("proc/pressure/memory", f"some avg10=0 total={microseconds}\n")
            host.write("sys/fs/cgroup/job/cpu.stat", f"throttled_usec {microseconds}\n")

    threading.Thread(target=stall).start()
    rig.callback(done.set)
    host.write(f"{PORT}/counters/link_downed", "2\n")
    host.append("nvml", "throttle 0 4")
    with host.daemon.capture() as session:
        host.job.do("push work", "pop")
        time.sleep(SETTLE_SECONDS)
        host.write(f"{PORT}/counters/link_downed", "5\n")
    done.set()
    session.expect_complete()
    names = {"memory pressure", "CPU throttled", "InfiniBand link flap", "GPU throttled"}
    faults = faults_of(session)
    assert {fault.name for fault in faults} == names
    assert all((fault.duration_ps == 0) == ("count" in fault.stats) for fault in faults)

    def on_fault_lines(trace_events):
        lines = {
            (event["pid"], event["tid"])
            for event in trace_events
            if event.get("name") == "thread_name" and "Faults" in event["args"]["name"]
        }
        timed = [event for event in trace_events if event.get("ph") in ("X", "i")]
        return {event["name"] for event in timed if (event["pid"], event["tid"]) in lines}

    chrome = json.loads(export(rig, "chrome", session.folder).read_text())
    assert on_fault_lines(chrome["traceEvents"]) == names
    xprof = XProfRun(export(rig, "xprof", session.folder))
    assert on_fault_lines(xprof.json("trace_viewer@", resolution=8000)["traceEvents"]) == names
    slices = perfetto_reader.load(export(rig, "perfetto", session.folder)).slices
    assert {one.name for one in slices if "Faults" in one.path[-1]} == names

    report = json.loads(rig.client("report", session.folder, "--format", "json").stdout)
    rows = {row["fault"]: row for row in report["faults"]}
    assert set(rows) == names and report["faults"][0]["fault"] == "InfiniBand link flap"
    assert rows["InfiniBand link flap"]["count"] == 3
    assert rows["GPU throttled"]["concerns"] == "maybe another job"
    assert f"pid {host.job.process.pid}" in rows["CPU throttled"]["concerns"]
    throttled_ps = sum(fault.duration_ps for fault in faults if fault.name == "CPU throttled")
    assert rows["CPU throttled"]["lasted_ns"] == pytest.approx(throttled_ps / 1000, rel=0.01)
    text = rig.client("report", session.folder).stdout
    assert all(name in text for name in names)


def test_a_root_that_does_not_exist_is_refused(rig):
    process, log = rig.start("daemon", [PLANETRACED, "--host-root", rig.new_path("missing")])
    assert process.wait() == 2
    assert "--host-root" in log.read_text() and "missing" in log.read_text()
