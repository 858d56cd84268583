"""Which processes and jobs there are among imported files, however they are split or joined."""

import gzip
import json
import shutil

import pytest
from foreign_profiles import JAX_SAMPLE, TF_SAMPLE, kernel, merge, span

T = 1_700_000_000_000_000


def rank_events(rank, start=0, pid=None, first_step=0, device=0):
    """Two steps in which an operator named after the rank launches a kernel of rank + 1 us."""
    pid, events = pid or 100 + rank, []
    for n in range(2):
        t = T + start + 100 * n + rank
        launched = kernel("k", t + 20, rank + 1, n + 1)
        launched["pid"] = launched["args"]["device"] = device
        events += [
            span("user_annotation", f"ProfilerStep#{first_step + n}", t, 90, pid, pid),
            span("cpu_op", f"aten::op{rank}", t + 1, 9, pid, pid),
            span("cuda_runtime", "cudaLaunchKernel", t + 2, 1, pid, pid, correlation=n + 1),
            launched,
        ]
    return events


def write(path, events, rank=None, world=2):
    info = {} if rank is None else dict(distributedInfo=dict(rank=rank, world_size=world))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**info, "traceEvents": events}))
    return path


def processes(rig, *inputs):
    result, hosts = merge(rig, *inputs)
    assert result.returncode == 0, result.stderr
    return [{**process, "host": host["name"]} for host in hosts for process in host["processes"]]


def device_us(rig, path):
    ops = json.loads(rig.client("report", path, "-f", "json", "--view", "ops").stdout)["ops"]
    return {row["name"]: row["total_ns"] / 1000 for row in ops if row["on"] == "device"}


def prefixed(events, prefix):
    return [{**event, "pid": f"[{prefix}] {event['pid']}"} for event in events]


def by_time(events):
    return sorted(events, key=lambda event: event["ts"])


MERGED = {
    "prefix": (
        by_time(prefixed(rank_events(0), "TP00") + prefixed(rank_events(1), "TP01")),
        [0, 1],
    ),
    "two prefixes": (
        prefixed(rank_events(1), "TP00-PP01") + prefixed(rank_events(0), "TP00-PP00"),
        [0, 1],
    ),
    "joined, with one device number": (rank_events(0) + rank_events(1), [-1, -1]),
    "sorted by time": (by_time(rank_events(0) + rank_events(1, device=1)), [-1, -1]),
}


@pytest.mark.parametrize("form", MERGED)
def test_ranks_merged_into_one_file_keep_their_own_kernels(rig, form):
    events, ranks = MERGED[form]
    path = write(rig.folder / "merged.json", events)
    found = processes(rig, path)
    assert [(p["pid"], p["rank"], p["role"]) for p in found] == [
        (100 + n, rank, "rank") for n, rank in enumerate(ranks)
    ]
    assert found[0]["job"] == found[1]["job"]
    assert device_us(rig, path) == {"aten::op0": 2, "aten::op1": 4}


def test_gzip_files_joined_with_cat_are_a_trace_each(rig):
    traces = [write(rig.folder / f"{r}.json", rank_events(r, pid=1), r) for r in range(2)]
    both = rig.folder / "both.json.gz"
    both.write_bytes(b"".join(gzip.compress(path.read_bytes()) for path in traces))
    assert [(p["rank"], p["events"]) for p in processes(rig, both)] == [(0, "8"), (1, "8")]


def test_loader_in_a_ranks_trace_is_its_worker(rig):
    events = [span("cpu_op", "aten::stack", T + n, 1, 55, 55) for n in range(20)] + rank_events(0)
    found = processes(rig, write(rig.folder / "t.json", events, rank=0, world=1))
    assert {p["pid"]: (p["rank"], p["role"], p["job"]) for p in found} == {
        100: (0, "rank", "imported-1-rank"),
        55: (0, "worker", "imported-1-rank"),
    }


def test_windows_of_a_rank_are_one_process_and_a_second_run_is_not(rig):
    folder = rig.folder / "out"
    for rank in range(2):
        for window in range(2):
            events = rank_events(rank, start=1000 * window, first_step=10 * window)
            write(folder / f"iteration_{window}/rank{rank}_trace.json", events, rank)
    gap = {"nanoseconds between its windows": "810000"}
    found = processes(rig, folder, folder)
    assert [(p["rank"], p["events"], p["counts"]) for p in found] == [
        (r, "16", gap) for r in (0, 1)
    ]
    for rank in range(2):
        write(folder / f"iteration_0/again{rank}.json", rank_events(rank, start=5000), rank)
    jobs = [process["job"] for process in processes(rig, folder)]
    assert sorted(jobs) == ["imported-2-ranks"] * 2 + ["imported-2-ranks-2"] * 2


def test_second_profiler_in_a_process_starts_its_steps_over_but_not_its_ids(rig):
    for window in range(2):
        backward = span("cpu_op", "MmBackward0", T + 1000 * window, 1, 100, Sequence_number=window)
        write(rig.folder / f"out/{window}.json", [backward, *rank_events(0, 1000 * window)], 0)
    assert [process["events"] for process in processes(rig, rig.folder / "out")] == ["18"]


def test_later_window_may_use_the_same_correlation_ids(rig):
    write(rig.folder / "out/a.json", rank_events(0), 0, world=1)
    write(rig.folder / "out/b.json", rank_events(1, 1000, pid=100, first_step=5), 0, world=1)
    assert len(processes(rig, rig.folder / "out")) == 1
    assert device_us(rig, rig.folder / "out") == {"aten::op0": 2, "aten::op1": 4}


def test_output_folder_gives_each_ranks_trace_and_passes_over_the_rest(rig):
    folder = rig.folder / "out"
    for rank in range(2):
        write(folder / f"profile/rank_{rank}/trace.json", rank_events(rank))
    write(folder / ".ipynb_checkpoints/trace.json", rank_events(5))
    (folder / "config.json").write_text('{"name": "run", "layers": [{"id": 1}]}')
    (folder / "profile/metrics.json").write_text('[{"step": 1, "loss": 0.5}]')
    (folder / "vocabulary.json").write_text('["a", ["b", 1]]')
    assert [(p["host"], p["rank"], p["role"]) for p in processes(rig, folder)] == [
        ("rank_0-trace", 0, "rank"),
        ("rank_1-trace", 1, "rank"),
    ]
    assert "passed over 3 JSON files" in merge(rig, folder)[0].stderr


def test_jobs_are_told_apart_and_ranks_imported_one_by_one_are_not(rig):
    folder = rig.folder / "out"
    for name, world in (("a", 2), ("b", 2), ("c", 3)):
        for rank in range(world):
            events = rank_events(rank, pid=ord(name) * 10 + rank)
            write(folder / f"rank{rank}/{name}.json", events, rank, world)
    jobs = {(p["pid"] // 10, p["job"], p["world_size"]) for p in processes(rig, folder)}
    assert len(jobs) == len({job for _, job, _ in jobs}) == 3

    for rank in range(2):
        rig.client("merge", folder / f"rank{rank}/a.json", "-o", rig.folder / f"alone{rank}")
    joined = processes(rig, rig.folder / "alone0", rig.folder / "alone1")
    assert joined[0]["job"] == joined[1]["job"]


def test_profiles_with_no_rank_that_one_machine_took_apart_are_no_peers(rig):
    found = processes(rig, JAX_SAMPLE, TF_SAMPLE)
    assert [process["role"] for process in found] == ["other", "other"]
    assert found[0]["job"] != found[1]["job"]


def test_hosts_of_a_jax_run_that_stopped_in_different_seconds_are_one_job(rig):
    runs = rig.folder / "logs/plugins/profile"
    for time, host in (("11_00_00", "old"), ("12_00_59", "a"), ("12_01_00", "b")):
        (runs / f"2026_01_01_{time}").mkdir(parents=True)
        shutil.copy(JAX_SAMPLE, runs / f"2026_01_01_{time}/{host}.xplane.pb")
    found = processes(rig, rig.folder / "logs")
    assert sorted((p["host"], p["job"], p["role"]) for p in found) == [
        ("a", "imported-xla", "rank"),
        ("b", "imported-xla", "rank"),
    ]


def test_pause_between_windows_with_no_steps_is_not_idle(rig):
    for n in range(2):
        launch = span("cuda_runtime", "cudaLaunchKernel", T + 9000 * n, 1, correlation=n)
        write(rig.folder / f"out/{n}.json", [launch, kernel("gemm", T + 9000 * n, 1000, n)], 0, 1)
    report = json.loads(rig.client("report", rig.folder / "out", "-f", "json").stdout)
    assert len(report["processes"]) == 1
    assert [row["share"] for row in report["gpu_time"]] == [1, 0, 0, 0]
