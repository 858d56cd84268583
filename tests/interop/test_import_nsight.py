"""Nsight Systems' SQLite exports, in every command that takes a stored input."""

import gzip
import json
import sqlite3
import subprocess

import pytest
from foreign_profiles import export, merge
from nsight_exports import ALL_REDUCE, DOMAIN, MARK, MS, START_END, START_NS, Export, global_id
from reports import report, rows, view
from rig import PLANETRACE


def events_of(rig, *inputs, exit_code=0):
    trace = json.loads(export(rig, "chrome", *inputs, exit_code=exit_code).read_text())
    return [event for event in trace["traceEvents"] if event["ph"] in "Xi"]


def ranks_of(rig, *inputs):
    """By pid."""
    _, hosts = merge(rig, *inputs)
    return {p["pid"]: p["rank"] for host in hosts for p in host["processes"]}


def kernel_totals(rig, *inputs):
    return {row["name"]: (row["count"], row["total_ns"]) for row in rows(rig, "kernels", *inputs)}


def node(pids, slow_pid=None, **environment):
    made = Export(**environment)
    for device, pid in enumerate(pids):
        made.train(pid, device, work_ms=9 if pid == slow_pid else 4, slowest_ms=9)
    return made


def test_every_view_has_the_exports_totals(rig):
    path = Export().train(41).write(rig.folder / "job.sqlite")
    totals = kernel_totals(rig, path)
    assert totals["gemm"] == (12, 48 * MS) and totals["MemcpyHToD"] == (12, 12 * MS)
    summary = view(rig, "summary", path)
    (process,) = summary["processes"]
    assert (summary["events"], process["pid"], process["host"]) == (12 * 10, 41, "node1")
    parts = [process[f"gpu_{part}_ns"] for part in ("compute", "communication", "copy")]
    assert parts == [48 * MS, 12 * MS, 12 * MS]
    (steps,) = rows(rig, "steps", path)
    assert (steps["count"], steps["steps_from"]) == (12, "numbered_range")
    scopes = rows(rig, "scopes", path)
    assert sum(row["device_ns"] for row in scopes if row["name"] == "forward") == 48 * MS
    ops = {row["name"]: row for row in rows(rig, "ops", path)}
    assert ops["aten::mm"]["count"] == 12
    assert "gemm" in report(rig, path, "--format", "html")
    session = rig.folder / "session"
    assert rig.client("merge", path, "-o", session).returncode == 0
    start_ns = int(json.loads((session / "session.json").read_text())["start_ns"])
    assert start_ns == START_NS + 100 * MS and kernel_totals(rig, session) == totals


def test_work_carries_its_launch_and_details(rig):
    made = Export().train(41, steps=2)
    made.launch(41, 200 * MS, "MEMSET", 201 * MS, 202 * MS, "cuMemsetD8_v2", bytes=64, memKind=2)
    made.add("TARGET_INFO_GPU", id=3, name="NVIDIA H100", smCount=132)
    made.add("TARGET_INFO_CUDA_DEVICE", gpuId=3, cudaId=0, pid=41)
    path = made.write(rig.folder / "job.sqlite")
    events = {event["name"]: event["args"] for event in events_of(rig, path) if "args" in event}
    gemm = events["gemm"]
    assert (gemm["level 1"], gemm["level 2"], gemm["step_num"]) == ("forward", "aten::mm", 11)
    assert gemm["nvtx_range"] == "forward" and "grid:8,0,0" in gemm["kernel_details"]
    assert events["MemcpyHToD"]["memcpy_details"].startswith("kind_src:pinned kind_dst:device")
    assert events["Memset"]["bytes"] == 64
    assert {"cudaLaunchKernel", "cuMemsetD8_v2"} <= events.keys()
    assert b"NVIDIA H100" in export(rig, "xspace", path).read_bytes()


@pytest.mark.parametrize("layout", ["one file", "a file a rank", "a file a node"])
def test_why_names_the_slow_rank(rig, layout):
    folder = rig.folder / "profiles"
    folder.mkdir()
    size = {"one file": 4, "a file a rank": 1, "a file a node": 2}[layout]
    for task in range(4 // size):
        slurm = dict(SLURM_PROCID=task, SLURM_NTASKS=4 // size, SLURM_STEP_ID=0)
        pids = range(40 + task * size, 40 + (task + 1) * size)
        node(pids, slow_pid=42, host=f"node{task}", **slurm).write(folder / f"report{task}.sqlite")
    assert ranks_of(rig, folder) == {40: 0, 41: 1, 42: 2, 43: 3}
    result = rig.client("why", folder, "--format", "json")
    assert result.returncode == 0, result.stderr
    finding = json.loads(result.stdout)["findings"][0]
    assert (finding["kind"], finding["ranks"]) == ("straggler", [2])
    assert "AllReduce" in report(rig, folder, "--view", "collectives")


def test_healthy_ranks_are_not_blamed(rig):
    findings = view(rig, "summary", node(range(40, 44)).write(rig.folder / "a.sqlite"))["findings"]
    assert [finding for finding in findings if finding["ranks"]] == []


def test_ranks_come_from_mpi_nccl_or_names(rig):
    with_mpi, with_nccl, with_titles = node([40, 41]), node([40, 41]), node([40, 41])
    with_titles.tables["PROCESSES"].clear()
    for pid, rank in ((40, 5), (41, 4)):
        with_mpi.add("MPI_RANKS", globalTid=global_id(pid, pid), rank=rank)
        for size, own in ((2, 0), (8, rank)):
            fields = {"NCCL communicator ID": size, "No. of ranks": size, "Rank": own}
            with_nccl.nccl_range(pid, "ncclCommInitRank", size, size + 1, 7, fields)
        with_titles.add("PROCESSES", globalPid=global_id(pid), name=f"train rank {rank}")
    for index, made in enumerate([with_mpi, with_nccl, with_titles]):
        assert ranks_of(rig, made.write(rig.folder / f"{index}.sqlite")) == {40: 5, 41: 4}
    files = [node([40 + rank]).write(rig.folder / f"job_rank{rank}.sqlite") for rank in (2, 3)]
    assert ranks_of(rig, *files) == {42: 2, 43: 3}


def test_a_loader_is_a_worker_and_the_environment_is_not_kept(rig):
    made = node([41], RANK=1, WORLD_SIZE=2, API_KEY="hunter2")
    made.range(77, "decode", 100 * MS, 101 * MS)
    path = made.write(rig.folder / "job.sqlite")
    _, hosts = merge(rig, path)
    processes = {p["pid"]: p for host in hosts for p in host["processes"]}
    assert [(p["role"], p["rank"]) for p in map(processes.get, (41, 77))] == [
        ("rank", 1),
        ("worker", 1),
    ]
    assert processes[41]["job"] == processes[77]["job"] and "hunter2" not in json.dumps(hosts)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("train#step_num={}#", 12),
        ("iteration", 12),
        ("ProfilerStep#{}, op_id = 1", 12),
        ("Optimizer.step#SGD.step, op_id = {}", 11),
        ("step", 0),
        ("layer {}", 0),
    ],
)
def test_steps_come_from_nvtx(rig, name, count):
    path = Export().train(41, name=name).write(rig.folder / "job.sqlite")
    assert view(rig, "summary", path)["processes"][0]["steps"] == count


def test_each_kind_of_nvtx_record(rig):
    made = Export()
    made.range(41, "NCCL", 1, None, DOMAIN)
    made.range(41, "never closed", 1 * MS, None)
    made.range(41, "mark", 2 * MS, None, MARK)
    made.range(41, "across threads", 3 * MS, 5 * MS, START_END)
    made.range(41, None, 4 * MS, 9 * MS, textId="registered")
    events = {e["name"]: e for e in events_of(rig, made.write(rig.folder / "job.sqlite"))}
    lengths = {name: event.get("dur", 0) for name, event in events.items()}
    assert lengths == {"never closed": 8000, "mark": 0, "across threads": 2000, "registered": 5000}
    assert events["never closed"]["args"]["cut"] == "stop"


@pytest.mark.parametrize("as_json", [False, True])
def test_nccls_arguments_reach_its_kernel(rig, as_json):
    made = Export()
    fields = {"NCCL communicator ID": 77, "Message size [bytes]": 4096}
    if as_json:
        made.range(41, "ncclAllReduce", MS, 2 * MS, jsonText=json.dumps(fields))
    else:
        made.nccl_range(41, "ncclAllReduce", MS, 2 * MS, 9, fields)
    made.kernel(41, MS + 1, ALL_REDUCE, 2 * MS, 3 * MS)
    (kernel,) = [
        e for e in events_of(rig, made.write(rig.folder / "a.sqlite")) if e["cat"] == "kernel"
    ]
    assert (kernel["args"]["comm_id"], kernel["args"]["collective_bytes"]) == (77, 4096)


def test_graphs_count_whole_or_by_node(rig):
    made = Export()
    made.launch(41, MS, "GRAPH_TRACE", 2 * MS, 5 * MS, "cudaGraphLaunch_v10000", graphId=2)
    made.kernel(41, 6 * MS, "node", 7 * MS, 8 * MS, call="cudaGraphLaunch_v10000", graphId=3)
    path = made.write(rig.folder / "job.sqlite")
    assert kernel_totals(rig, path) == {"CUDA graph 2": (1, 3 * MS), "node": (1, MS)}
    assert "--cuda-graph-trace=node" in report(rig, path)


@pytest.mark.parametrize(
    "without",
    [
        ["NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_RUNTIME"],
        ["PROCESSES", "TARGET_INFO_SESSION_START_TIME", "TARGET_INFO_SYSTEM_ENV"],
        ["globalPid", "contextId", "gridX", "srcKind", "eventType", "correlationId", "shortName"],
    ],
)
def test_other_versions_lack_tables_and_columns(rig, without):
    path = Export().train(41).write(rig.folder / "job.sqlite", without)
    assert kernel_totals(rig, path)["gemm"] == (12, 48 * MS)


def test_what_is_lost_or_not_read_is_said(rig):
    made = Export().train(41)
    made.add("OSRT_API", start=1, end=2, globalTid=global_id(41, 41), nameId="poll")
    made.add("DIAGNOSTIC_EVENT", severity=2, text="Not all CUDA events might have been collected.")
    text = report(rig, made.write(rig.folder / "whole.sqlite"))
    assert "not read: OSRT_API" in text and "Not all CUDA events" in text
    made.kernel(41, MS, "untimed", 0, 0)
    made.add("DIAGNOSTIC_EVENT", severity=2, text="7 CUPTI events were dropped.")
    result, (host,) = merge(rig, made.write(rig.folder / "lossy.sqlite"))
    assert result.returncode == 3 and "7 CUPTI events were dropped" in result.stderr
    assert int(host["processes"][0]["dropped"]) == 1


def test_gzipped_piped_and_oddly_named_files_are_read_and_left_alone(rig):
    folder = rig.folder / "a?mode=rw&b#%41"
    folder.mkdir()
    path = Export().train(41).write(folder / "job.sqlite")
    with sqlite3.connect(path) as database:
        database.execute("PRAGMA journal_mode = WAL")  # Any ordinary reader then makes files.
    database.close()
    content, written = path.read_bytes(), folder.stat().st_mtime_ns
    totals = kernel_totals(rig, path)
    assert (path.read_bytes(), folder.stat().st_mtime_ns) == (content, written)
    packed = folder / "job.sqlite.gz"
    packed.write_bytes(gzip.compress(content))
    assert kernel_totals(rig, packed) == kernel_totals(rig, folder) == totals
    command = [PLANETRACE, "report", "/dev/stdin"]
    assert b"gemm" in subprocess.run(command, input=content, capture_output=True).stdout


def test_views_and_computed_columns_are_not_run(rig):
    path = Export().train(41).write(rig.folder / "job.sqlite", ["NVTX_EVENTS", "gridX"])
    with sqlite3.connect(path) as database:
        database.executescript("""
            CREATE VIEW NVTX_EVENTS AS SELECT 1 AS start, 2 AS end, 'from a view' AS text;
            ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL ADD COLUMN gridX AS (123456);""")
    text = json.dumps(events_of(rig, path))
    assert "gemm" in text and "from a view" not in text and "123456" not in text


def test_bad_files_are_named_with_the_cause(rig):
    whole = Export().train(41).write(rig.folder / "whole.sqlite").read_bytes()
    with sqlite3.connect(rig.folder / "metrics.sqlite") as database:
        database.execute("CREATE TABLE runs (loss)")
    Export().write(rig.folder / "empty.sqlite")
    (rig.folder / "cut.sqlite").write_bytes(whole[:9000])
    (rig.folder / "cut.gz").write_bytes(gzip.compress(whole)[:-200])
    (rig.folder / "old.qdrep").write_bytes(bytes(range(256)))
    (rig.folder / "report1").write_bytes(b"NVIDIA Tegra Profiler Report 2024\0\1")
    for name, cause in {
        "metrics.sqlite": "an SQLite database that Nsight Systems did not write",
        "empty.sqlite": "with no CUDA or NVTX events",
        "cut.sqlite": f"cut short after 9,000 bytes of {len(whole):,}",
        "cut.gz": "gzip file that is cut short",
        "old.qdrep": f"nsys export --type sqlite {rig.folder}/old.qdrep",
        "report1": "nsys export --type sqlite",
    }.items():
        result = rig.client("report", rig.folder / name)
        assert result.returncode == 1 and name in result.stderr and cause in result.stderr


def test_a_folder_says_which_reports_lack_their_export(rig):
    folder = rig.folder / "profiles"
    folder.mkdir()
    for name in ("a", "b"):
        (folder / f"{name}.nsys-rep").write_bytes(b"\0")
    result = rig.client("why", folder)
    assert result.returncode == 1 and "nsys export --type sqlite" in result.stderr
    Export().train(41).write(folder / "a.sqlite")
    with sqlite3.connect(folder / "metrics.sqlite") as database:
        database.execute("CREATE TABLE runs (loss)")
    notes = " ".join(view(rig, "summary", folder)["notes"])
    assert "b.nsys-rep" in notes and "a.nsys-rep" not in notes and "metrics.sqlite" in notes
