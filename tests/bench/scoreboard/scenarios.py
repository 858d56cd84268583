"""The real jobs, each with the finding that it should give."""

from dataclasses import dataclass

from .scoring import FATAL_KINDS, Label


@dataclass
class Scenario:
    fault: str
    label: Label | None = None
    script: str = "data_parallel.py"
    size: int = 4  # Its ranks.
    seconds: float = 5  # It runs for this long before it is asked about.
    is_mendable: bool = False  # Its speedup is measured.
    is_over: bool = False  # Only a history can show it.

    @property
    def kind(self):
        return self.label.kind if self.label else None

    @property
    def is_fatal(self):
        return self.kind in FATAL_KINDS


def faulty(fault, kind, ranks=(), cause="", function="", involved=(), **options):
    label = Label(fault, kind, [*ranks], [*involved], cause=cause, function=function)
    return Scenario(fault, label, **options)


def slow(*arguments, **options):
    return faulty(*arguments, is_mendable=True, **options)


def fatal(*arguments, **options):
    return faulty(*arguments, seconds=1.5, **options)


DEADLOCK = Label("deadlock", "deadlock", [0], involved=[0, 1, 2], exact=False)
PIPELINE = {"script": "pipeline.py", "size": 6}
HEALTHY = [
    Scenario("with_workers"),
    Scenario("computing", size=2),
    Scenario("three_ranks", size=3),
    Scenario("even_stages", **PIPELINE),
]
FAULTY = [
    slow("slow_code", "straggler", [1], "code", "normalize_text"),
    slow("slow_loader", "straggler", [0], "loader", "decode_record"),
    slow("gil", "straggler", [2], "gil", "compress_logs"),
    slow("busy_core", "straggler", [3], "cpu_contention"),
    slow("uneven_lengths", "uneven_work"),
    slow("gc", "slow_steps", [], "gc", involved=range(4), seconds=8),
    slow("periodic_stall", "slow_steps", [2], function="export_weights"),
    faulty("past_stall", "slow_steps", [1], function="renew_lease", seconds=4, is_over=True),
    faulty("leak", "memory_growth", [2], "memory", seconds=8),
    slow("slow_rank", "straggler", [2], function="verify_checksums", **PIPELINE),
    Scenario(
        "heavy_stage", Label("heavy_stage", "uneven_stages", stage=2), is_mendable=True, **PIPELINE
    ),
    slow("slow_loaders", "data_loading", [], "loader", "decode_record", size=1),
    slow(
        "new_shapes", "recompilation", [], "compile", "apply_update", script="jax_loop.py", size=1
    ),
    faulty(
        "cold_index", "slow_calls", function="rebuild_index", script="threaded_server.py", size=1
    ),
    fatal("absent", "absent", [0], function="await_upload"),
    fatal("mismatch", "mismatch", [3]),
    Scenario("deadlock", DEADLOCK, seconds=1.5),
    fatal("standstill", "stalled", function="await_upload", size=1),
    fatal("exception", "died", [1], function="look_up_label"),
    fatal("crash", "died", [3]),
]
SCENARIOS = {scenario.fault: scenario for scenario in [HEALTHY[0], HEALTHY[-1], *FAULTY]}
