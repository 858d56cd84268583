#!/usr/bin/env python3
"""Measures what planetrace costs a job, beside the floor and beside real peers.

tests/bench/overhead.py [--no-peers] [PART...]     after deploy/setup --slow

The parts are scopes, daemon, wait, memory and kernels. The peers listen on every interface, so it
all runs in network and mount namespaces of its own.
"""

import argparse
import contextlib
import os
import re
import signal
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent / "support"), str(HERE.parent / "gpu")]

from harness import Job  # noqa: E402
from rig import BUILD, ROOT, SCRIPTED_JOB, Rig, cpu_seconds, memory_mib  # noqa: E402

TRACY = Path(os.environ.get("PLANETRACE_TRACY", BUILD / "conda/tracy"))
FRAMEWORKS_PYTHON = os.environ.get(
    "PLANETRACE_FRAMEWORKS_PYTHON", BUILD / "venv-frameworks/bin/python"
)
ROUNDS = 40
OURS = ["static", "dynamic", "nvtx"]
PEERS = ["tracy-static", "tracy-dynamic", "lttng-static", "lttng-dynamic"]


def show(label, value):
    print(f"{label:52} {value}", flush=True)


def flood(job, events):
    """Writes at full speed, in bursts that fit the buffer."""
    for _ in range(events // 150_000):
        job.do("flood 50000")
        time.sleep(0.04)


def expect_no_drops(session):
    session.expect_complete()
    return sum(int(process["events"]) for process in session.processes)


def build_with_peers(rig):
    program = rig.folder / "scope_cost"
    includes = [ROOT, ROOT / "tracer/include", TRACY / "include/tracy", TRACY / "include"]
    includes += (BUILD / "cuda-include-dirs.txt").read_text().split(";")
    command = ["g++", "-std=c++20", "-O2", "-DWITH_PEERS", "-DTRACY_ENABLE"]
    command += [*(f"-I{folder}" for folder in includes), HERE / "scope_cost.cc", "-o", program]
    for folder in (BUILD / "lib", TRACY / "lib"):
        command += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run([*command, "-lplanetrace", "-lTracyClient", "-llttng-ust", "-ldl"], check=True)
    return program


def drain_tracy():
    """Reads Tracy's stream and throws it away, since conda-forge has no server for it."""
    header = (TRACY / "include/tracy/common/TracyProtocol.hpp").read_text()
    version = int(re.search(r"ProtocolVersion = (\d+)", header)[1])
    with socket.create_connection(("127.0.0.1", 8086)) as client, contextlib.suppress(OSError):
        client.sendall(b"TracyPrf" + struct.pack("<I", version))
        assert client.recv(1) == b"\1", "Tracy refused the handshake"
        while client.recv(1 << 20):
            pass


def time_cases(job, events, pause_us, cases):
    job.process.stdin.write(f"{ROUNDS} {events} {pause_us} {' '.join(cases)}\n".encode())
    times = defaultdict(list)
    while (line := job.process.stdout.readline().decode().split()) != ["done"]:
        times[line[0]].append(float(line[1]))
    return times


def show_cases(state, times):
    for case, rounds in times.items():
        ratios = sorted(ns / floor for ns, floor in zip(rounds, times["floor"], strict=True))
        low, middle, high = statistics.quantiles(ratios)
        nanoseconds = statistics.median(rounds)
        show(
            f"{case}, {state}",
            f"{nanoseconds:6.1f} ns  {middle:5.2f} x floor ({low:.2f} to {high:.2f})",
        )


def scopes(rig, peers):
    def lttng(*arguments):
        subprocess.run(["lttng", "--quiet", *arguments], check=True)

    cases = ["floor", *OURS, *(PEERS if peers else [])]
    if peers:
        os.environ["LTTNG_HOME"] = str(rig.folder)
        sessiond, _ = rig.start("lttng", ["lttng-sessiond", "--no-kernel", "--group=root"])
        rig.callback(lambda: (sessiond.terminate(), sessiond.wait()))
        time.sleep(1)
    daemon = rig.daemon()
    job = daemon.job(build_with_peers(rig) if peers else BUILD / "tests/scope_cost")
    # This build of Tracy has no off.
    show_cases("off", time_cases(job, 1_000_000, 0, [c for c in cases if "tracy" not in c]))
    if peers:
        threading.Thread(target=drain_tracy, daemon=True).start()
        lttng("create", "bench", f"--output={rig.folder}/lttng")
        lttng("enable-channel", "--userspace", "--subbuf-size=4M", "--num-subbuf=8", "channel")
        lttng("enable-event", "--userspace", "--channel=channel", "bench:*")
        lttng("start")
        time.sleep(3)
    with daemon.capture() as session:
        show_cases("on", time_cases(job, 50_000, 40_000, cases))
    assert expect_no_drops(session) == ROUNDS * 50_000 * len(OURS)


def daemon_speed(rig, peers):
    daemon = rig.daemon()
    job = daemon.job()
    with daemon.capture("--no-counters") as session:
        before = cpu_seconds(daemon.process.pid)
        flood(job, 60_000_000)
    took = cpu_seconds(daemon.process.pid) - before
    events = expect_no_drops(session)
    show(
        "daemon, shared memory to client", f"{events / took / 1e6:.1f} million events a CPU second"
    )
    size = sum(file.stat().st_size for file in session.folder.glob("*.chunks"))
    show("  their size", f"{size / events:.2f} bytes an event")


def wait(rig, peers):
    daemon = rig.daemon()
    job = daemon.job()
    with daemon.capture() as session:
        flood(job, 1_950_000)
        job.do("flood 16667")
        closed = time.monotonic()
        session.process.send_signal(signal.SIGINT)
        session.process.wait()
        ours = time.monotonic() - closed
    show(f"wait after the window, {expect_no_drops(session):,} events", f"{ours:.3f} s")
    if peers:
        command = [FRAMEWORKS_PYTHON, HERE / "jax_stop_job.py", rig.folder / "jax", "2000000"]
        theirs, added_mib = map(float, subprocess.check_output(command).split())
        show("  JAX's profiler", f"{theirs:.1f} s, {theirs / ours:.0f} times ours")
        show("  memory that it added to the job", f"{added_mib:.0f} MiB")


def memory(rig, peers):
    daemon = rig.daemon("--listen", "127.0.0.1:0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    cuda = daemon.cuda_job(first=["init", "flood k 100000", "sync"])
    bare = Job(rig.start("bare", [cuda.process.args[-1]], **pipes)[0])
    bare.do("init", "flood k 100000", "sync")
    base = memory_mib(bare.process.pid)
    show("memory added to a CUDA job, idle", f"{memory_mib(cuda.process.pid) - base:.1f} MiB")
    time.sleep(1)
    before = cpu_seconds(daemon.process.pid)
    time.sleep(20)
    share = (cpu_seconds(daemon.process.pid) - before) / 20
    show("idle daemon", f"{memory_mib(daemon.process.pid):.1f} MiB, {share:.3%} of a core")
    job = daemon.job(SCRIPTED_JOB)
    with daemon.capture():
        cuda.do("flood k 1000000 rate=300000", "sync")
        job.do("unique 1000000")
    show(
        "memory added to it at the peak", f"{memory_mib(cuda.process.pid, 'VmHWM') - base:.1f} MiB"
    )
    time.sleep(1)
    show("  after the capture", f"{memory_mib(cuda.process.pid) - base:.1f} MiB")
    show("idle daemon after the capture", f"{memory_mib(daemon.process.pid):.1f} MiB")


def kernels(rig, peers):
    daemon = rig.daemon()
    job = daemon.cuda_job()
    with daemon.capture() as session:
        before = cpu_seconds(daemon.process.pid)
        job.do("repeat 8000 push layer{i} ; flood _Z4gemmPf 1000 rate=300000 ; pop", "sync")
    took = cpu_seconds(daemon.process.pid) - before
    expect_no_drops(session)
    assert not session.processes[0]["counts"]
    report = rig.client("report", session.folder, "--view", "kernels", "--format", "csv")
    assert ",8000000," in report.stdout, report.stdout
    peak = memory_mib(daemon.process.pid, "VmHWM")
    show("8 million kernels, all delivered and joined", f"daemon at {peak:.0f} MiB")
    show("  with their two calls each", f"{8 / took:.2f} million a CPU second")


PARTS = {
    "scopes": scopes,
    "daemon": daemon_speed,
    "wait": wait,
    "memory": memory,
    "kernels": kernels,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(PARTS))
    parser.add_argument("--no-peers", action="store_true", help="needs only deploy/setup --tests")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated and not options.no_peers:
        mounts = "mount -t tmpfs none /run && mount -t tmpfs none /dev/shm"
        setup = f'ip link set lo up && {mounts} && exec "$@"'
        isolate = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", setup, "sh"]
        os.execvp("unshare", [*isolate, sys.executable, *sys.argv, "--isolated"])
    os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1")
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
            PARTS[part](rig, not options.no_peers)


if __name__ == "__main__":
    main()
