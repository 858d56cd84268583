"""Cases that measure the launch rate with no agent, and with it idle, recording and done."""

import json
import statistics
import time
from collections.abc import Sequence

from cuda_cases import NODE, TICK
from harness import Job, Rig, expect

ROUNDS = 9
TARGET_PERCENT = 1.0


class Meter:
    """Times a job in turns with one that has no agent, so that drift in the machine cancels."""

    def __init__(self, rig: Rig, command: Sequence, launches: int, line: str = "") -> None:
        self.rig = rig
        self.launches = launches
        self.line = line or f"flood {TICK} {launches}"
        self.results: dict[str, dict[str, float]] = {}
        self.baseline = rig.job(command, agent=False)

    def measure(self, state: str, job: Job) -> None:
        self._seconds(job)  # Warms up.
        pairs = [(self._seconds(job), self._seconds(self.baseline)) for _ in range(ROUNDS)]
        self.results[state] = {
            "launches_per_s": round(self.launches / statistics.median(a for a, _ in pairs)),
            "slowdown_percent": round(100 * statistics.median(a / b - 1 for a, b in pairs), 2),
        }
        (self.rig.folder / "launch_rate.json").write_text(json.dumps(self.results, indent=2))

    def measure_agent(self, job: Job) -> None:
        self.measure("idle", job)
        with self.rig.capture() as session:
            self.measure("during", job)
        session.expect_complete()  # Losing events would be a cheap way to look fast.
        events = sum(int(process.get("events", 0)) for process in session.processes)
        expect(events >= ROUNDS * self.launches, f"the capture has only {events} events")
        self.measure("after", job)

    def slowdown(self, state: str) -> float:
        return self.results[state]["slowdown_percent"]

    def summary(self) -> str:
        return ", ".join(
            f"{state} {result['launches_per_s']}/s ({result['slowdown_percent']:+}%)"
            for state, result in self.results.items()
        )

    def expect_no_cost(self, *states: str) -> None:
        # Two processes with no agent differ too, and no smaller cost can be told from that.
        limit = TARGET_PERCENT + abs(self.slowdown("no agent"))
        slow = [state for state in states if self.slowdown(state) > limit]
        expect(not slow, f"{slow} over {limit:.2f}%: {self.summary()}")

    def _seconds(self, job: Job) -> float:
        start = time.perf_counter()
        job.do(self.line, "sync")
        return time.perf_counter() - start


def launch_rate(rig: Rig) -> str:
    """A CUDA program: within 1% of no agent when idle, afterwards and after teardown."""
    command = [rig.machine.workload]
    meter = Meter(rig, command, launches=50_000)
    meter.measure("no agent", rig.job(command, agent=False))
    job = rig.job(command)
    meter.measure_agent(job)
    with rig.capture("--cupti-teardown", busy=job):
        job.do(f"kernel {TICK} 1", "sync")
    meter.measure("after teardown", job)
    job.finish()
    meter.expect_no_cost("idle", "after", "after teardown")
    return meter.summary()


def graph_launch_rate(rig: Rig) -> str:
    """A graph of 1,000 nodes: within 1% of no agent when idle and afterwards."""
    command = [rig.machine.workload]
    meter = Meter(rig, command, launches=20_000, line="graph-launch g 20")
    other, job = rig.job(command, agent=False), rig.job(command)
    for each in (meter.baseline, other, job):
        each.do("graph-begin g", f"flood {NODE} 1000", "graph-end")
    meter.measure("no agent", other)
    meter.measure_agent(job)
    job.finish()
    meter.expect_no_cost("idle", "after")
    return meter.summary()


def torch_launch_rate(rig: Rig) -> str:
    """PyTorch: within 1% when idle and afterwards, and cheaper than torch.profiler during."""
    command = rig.machine.framework_job("torch")
    meter = Meter(rig, command, launches=10_000)
    other = rig.job(command, agent=False)
    meter.measure("no agent", other)
    meter.measure_agent(rig.job(command))
    other.do("profiler-start")  # Never stopped, since that spends long on parsing.
    meter.measure("torch.profiler", other)
    meter.expect_no_cost("idle", "after")
    cheaper = meter.slowdown("during") < meter.slowdown("torch.profiler")
    expect(cheaper, f"slower than torch.profiler: {meter.summary()}")
    return meter.summary()
