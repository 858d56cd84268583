"""Cases with a CUDA program whose every kernel and copy is known."""

import collections
import struct
import subprocess
import time

from harness import GPU_PLANE, Job, Rig, Session, expect
from machine import Skip

TICK = "_Z4TickPi"
NODE = "_Z4NodePi"
SPIN = "_Z4Spiny"
COPIES = ["copy htod 4096 3", "copy dtoh 4096 4", "copy dtod 4096 5", "memset 4096 6"]
COPY_COUNTS = {"MemcpyHToD": 3, "MemcpyDToH": 4, "MemcpyDToD": 5, "Memset": 6}


def _expect_counts(session: Session, expected: dict[str, int]) -> None:
    session.expect_complete()
    copies = [e for e in session.device_events() if e.name.startswith(("Memcpy", "Memset"))]
    events = session.kernels() + copies
    found = dict(collections.Counter(event.name for event in events))
    expect(found == expected, f"{session.folder.name} has {found}, not {expected}")
    expect(all(event.duration_ps > 0 for event in events), "a device event has no duration")


def _expect_scope(session: Session, scope: str) -> None:
    found = {kernel.stats.get("level 0") for kernel in session.kernels()}
    expect(found == {scope}, f"the kernels' scopes are {found}, not {scope}")


def _capture_known_work(rig: Rig, job: Job, number: int, *flags: str, busy: bool = False) -> None:
    job.do(f"kernel {NODE} 50", "sync")  # Outside the window, so it must not show.
    with rig.capture(*flags, busy=job if busy else None) as session:
        job.do(f"push round{number}", f"kernel {TICK} {1000 + number}", "pop", *COPIES, "sync")
    _expect_counts(session, {"Tick(int*)": 1000 + number, **COPY_COUNTS})
    _expect_scope(session, f"round{number}")


def _capture_graph(rig: Rig, *flags: str) -> str:
    job = rig.job([rig.machine.workload])
    job.do("graph-begin g", f"kernel {NODE} 7", "graph-end", "graph-launch g 1", "sync")
    joined = []
    for number in range(3):
        with rig.capture(*flags, busy=job) as session:
            for launch in range(10):
                job.do(f"push replay{launch}", "graph-launch g 1", "pop")
            job.do("sync")
        _expect_counts(session, {"Node(int*)": 70})
        kernels = sorted(session.kernels(), key=lambda kernel: kernel.start_ps)
        scopes = [kernel.stats.get("level 0") for kernel in kernels]
        # An old CUPTI's wrong ids may cost a kernel its scope, but must never give it another's.
        may_lack = "13.1 Update 1" in session.notes
        for index, scope in enumerate(scopes):
            is_right = scope == f"replay{index // 7}" or (scope is None and may_lack)
            expect(is_right, f"node {index} of capture {number} has the scope {scope}")
        joined.append(sum(scope is not None for scope in scopes))
        job.do("graph-launch g 1", "sync")
    job.finish()
    return f"of 70 nodes, {joined} have their scope"


def counts(rig: Rig) -> None:
    """Exact kernel and copy counts, and each kernel's scope, over 20 captures in a row."""
    job = rig.job([rig.machine.workload])
    for number in range(20):
        _capture_known_work(rig, job, number)
    job.finish()


def overlap(rig: Rig) -> None:
    """A capture that stops inside another is whole, and costs the other no running kernel's end."""
    job = rig.job([rig.machine.workload])
    with rig.capture("--no-gpu") as host_only:
        with rig.capture() as outer:
            job.do(f"kernel {NODE} 50", "sync")
            with rig.capture() as inner:
                job.do(f"kernel {TICK} 1000", f"kernel {SPIN} 1 ns=1000000000")
                time.sleep(0.05)
            job.do("sync", f"kernel {NODE} 20", "sync")
        # CUPTI attaches again while the process goes on being recorded.
        _capture_known_work(rig, job, 0)
    job.finish()
    spin = "Spin(unsigned long long)"
    _expect_counts(inner, {"Tick(int*)": 1000, spin: 1})
    _expect_counts(outer, {"Tick(int*)": 1000, spin: 1, "Node(int*)": 70})
    _expect_counts(host_only, {})
    (whole,) = outer.device_events(spin)
    expect("cut" not in whole.stats, "the inner capture's stop took a kernel's end")


def graph(rig: Rig) -> str:
    """A graph built before the first capture shows every node in each of three captures."""
    return _capture_graph(rig)


def teardown(rig: Rig) -> None:
    """--cupti-teardown loses nothing, whether the job is busy or idle at the stop."""
    job = rig.job([rig.machine.workload])
    for number, busy in enumerate([True, True, False, True]):
        _capture_known_work(rig, job, number, "--cupti-teardown", busy=busy)
    job.finish()


def teardown_graph(rig: Rig) -> str:
    """An old graph survives --cupti-teardown and the next attach."""
    return _capture_graph(rig, "--cupti-teardown")


def visible_devices(rig: Rig) -> None:
    """Two jobs that each see their card as device 0 get one plane for each card."""
    workload = rig.machine.workload
    cards = [rig.machine.gpus[-1], rig.machine.gpus[0]]
    jobs = [rig.job([workload], CUDA_VISIBLE_DEVICES=card) for card in cards]
    with rig.capture() as session:
        jobs[0].do(f"kernel {TICK} 11", "sync")
        jobs[1].do(f"kernel {NODE} 22", "sync")
    _expect_counts(session, {"Tick(int*)": 11, "Node(int*)": 22})
    planes = session.space.planes_starting(GPU_PLANE)
    used = [p for p in planes if p.events("Tick(int*)") or p.events("Node(int*)")]
    expect(len(used) == len(set(cards)), f"cards {cards} gave {len(used)} planes")
    for plane in used:
        for stat in ("gpu_device_name", "clock_rate", "core_count", "memory_bandwidth"):
            expect(plane.stats.get(stat), f"{plane.name} lacks {stat}")
    for job in jobs:
        job.finish()


def peer_copy(rig: Rig) -> None:
    """Copies between two GPUs."""
    rig.machine.need_gpus(2)
    job = rig.job([rig.machine.workload])
    try:
        job.do("copy peer 4096 1", "sync")
    except AssertionError as error:
        if "not supported" in str(error):
            raise Skip("the GPUs have no peer access") from error
        raise
    with rig.capture() as session:
        job.do("copy peer 4096 9", "sync")
    _expect_counts(session, {"MemcpyP2P": 9})
    job.finish()


def record(rig: Rig) -> None:
    """`record` attaches inside cuInit, and has exact counts and the GPU's description."""
    session = Session(rig, rig.folder / "session")
    job = [rig.machine.workload, "init", f"kernel {TICK} 100", *COPIES, "sync"]
    result = rig.client("record", "-o", session.folder, "--", *job)
    expect(result.returncode == 0, f"record exited with {result.returncode}: {result.stderr}")
    session.exit_code = result.returncode
    _expect_counts(session, {"Tick(int*)": 100, **COPY_COUNTS})
    (plane,) = session.space.planes_starting(GPU_PLANE)
    expect(plane.stats.get("gpu_device_name"), f"{plane.name} has no device record")


def fixtures(rig: Rig) -> str:
    """Saves CUPTI's buffers for a known job, without the agent."""
    job = [rig.machine.workload, "init", f"kernel {TICK} 10", *COPIES, "malloc a 4096", "free a"]
    job += ["graph-begin g", f"kernel {NODE} 3", "graph-end", "graph-launch g 2", "sync"]
    path = rig.folder / "recording"
    environment = {
        **rig.environment,
        "CUDA_INJECTION64_PATH": str(rig.machine.recorder),
        "RECORDER_CUPTI": str(rig.machine.cupti),
        "RECORDER_OUTPUT": str(path),
    }
    subprocess.run(job, env=environment, stdout=subprocess.DEVNULL, check=True)
    data = path.read_bytes()
    found = (data.count(TICK.encode()), data.count(NODE.encode()))
    expect(found == (10, 6), f"the recording names {found} kernels, not (10, 6)")
    (version,) = struct.unpack_from("<I", data, 12)
    return f"{path.rename(rig.folder / f'cupti-{version}.rec')}, {len(data)} bytes"


def long_kernel(rig: Rig) -> str:
    """Attaching waits for no kernel, and one that is running is no idle time."""
    seconds = rig.machine.spin_seconds
    job = rig.job([rig.machine.workload])
    job.do(f"kernel {SPIN} 1 ns={seconds * 10**9}")
    start = time.monotonic()
    with rig.capture() as attached:
        job.do(f"kernel {TICK} 1")
        time.sleep(0.1)
    took = time.monotonic() - start
    job.do("sync")
    _capture_known_work(rig, job, 0)
    job.finish()
    expect(took < seconds, f"a capture during a kernel of {seconds} s took {took:.1f} s")
    expect(attached.device_events("Work launched before the capture"), "the GPU looks idle")
    return f"the capture took {took:.1f} s"


def stop_in_kernel(rig: Rig) -> str:
    """Stopping waits for no kernel. One that is running is cut, and what waits for it is absent."""
    seconds = rig.machine.spin_seconds
    job = rig.job([rig.machine.workload])
    with rig.capture() as stopped:
        job.do(f"kernel {SPIN} 1 ns={seconds * 10**9}", *COPIES)
        time.sleep(0.1)
        start = time.monotonic()
    took = time.monotonic() - start
    expect(took < seconds - 0.1, f"the stop waited {took:.1f} s for the kernel")
    cuts = [kernel.stats.get("cut") for kernel in stopped.kernels()]
    expect(cuts == ["stop"], f"the running kernel is shown as {cuts}: {stopped.notes}")
    early = [name for name in COPY_COUNTS if stopped.device_events(name)]
    expect(not early, f"{early} are shown, though they wait for the kernel")
    job.do("sync")
    _capture_known_work(rig, job, 0)
    job.finish()
    return f"the stop took {took:.1f} s"


def building_graph(rig: Rig) -> None:
    """Attaching and stopping while a stream builds a graph spoil neither."""
    job = rig.job([rig.machine.workload])
    job.do("graph-begin g", f"kernel {NODE} 2")
    with rig.capture() as session:
        job.do(f"kernel {NODE} 3", "graph-end", "graph-launch g 2", "sync")
        job.do("graph-begin h", f"kernel {TICK} 1")
    _expect_counts(session, {"Node(int*)": 10})
    job.do(f"kernel {TICK} 1", "graph-end", "graph-launch h 1", "sync")
    job.finish()


def stream_ids(rig: Rig) -> None:
    """The driver's id of a stream is CUPTI's, so a name given through NVTX finds its line."""
    job = rig.job([rig.machine.workload])
    drivers_id = int(job.do("name-stream compute", "stream-id"))
    with rig.capture() as session:
        job.do(f"kernel {TICK} 1", "sync")
    (plane,) = session.space.planes_starting(GPU_PLANE)
    (line,) = (line for line in plane.lines if line.name.startswith("Stream"))
    expect(line.id == drivers_id, f"CUPTI calls stream {drivers_id} {line.id}")
    expect(line.display_name.endswith(" compute"), f"the stream is called {line.display_name!r}")
    job.finish()


def full_memory(rig: Rig) -> str:
    """With the GPU's memory nearly full the job goes on, and the capture is whole or says why."""
    job = rig.job([rig.machine.workload])
    job.do(f"kernel {TICK} 1", "sync", f"fill-memory {4 << 20}")
    with rig.capture() as session:
        job.do(f"kernel {TICK} 1000", "sync")
    job.do(f"kernel {TICK} 1", "sync")
    job.finish()
    if session.exit_code == 0:
        _expect_counts(session, {"Tick(int*)": 1000})
        return "complete"
    expect("memory" in session.reasons or "MB" in session.reasons, f"the reason: {session.reasons}")
    return f"partial ({session.reasons})"
