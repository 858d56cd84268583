"""What the tables say, against what was put into the input."""

import base64
import json
import random
import shutil
import sys

import flight_dumps
import planetrace.tables
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from foreign_profiles import BASE_NS, HOSTILE_NAME, JAX_SAMPLE, kernel, span, write_trace
from harness import wait_for
from pythons import DEBIAN, python_job
from reports import report
from rig import ROOT
from table_inputs import TABLES, Space, change_manifest, rows_of, stored


def text_of(value):
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value)


@pytest.mark.parametrize("seed", range(4))
def test_every_event_of_a_random_xspace_comes_back(seed, tmp_path):
    dice, space, expected = random.Random(seed), Space(), []
    values = [0, -1, -(2**63), 2**64 - 1, 0.1, -2.5e-30, "", "é", HOSTILE_NAME, b"\0\xff"]
    for plane, device in (("/host:CPU", None), ("/device:GPU:3", "GPU:3")):
        for line in range(3):
            timestamp_ns = BASE_NS + dice.randrange(10**9)
            space.line(plane, line, f"Stream #{line}", timestamp_ns)
            for _ in range(dice.randrange(200)):
                name = dice.choice(["a", "b", "", HOSTILE_NAME, "x" * 5000])
                start_ps, ps = dice.randrange(10**10), dice.choice([0, 999, dice.randrange(10**9)])
                keys = dice.sample(["k", "l", "é", "a b"], dice.randrange(4))
                stats = {key: dice.choice([*values, dice.getrandbits(40)]) for key in keys}
                correlation = dice.choice([None, dice.getrandbits(32)])
                ids = [("correlation_id", correlation)] if correlation else []
                space.add(name, [*stats.items(), *ids], offset_ps=start_ps, duration_ps=ps)
                expected.append(
                    (device, line, f"Stream #{line}", name, timestamp_ns + start_ps // 1000)
                    + ((start_ps + ps) // 1000 - start_ps // 1000, correlation)
                    + ([(key, text_of(value)) for key, value in stats.items()],)
                )
    path = space.write(tmp_path / "random.xplane.pb")
    planetrace.tables.write(path, tmp_path / "tables")
    columns = "device thread_id thread name start_ns duration_ns correlation_id stats".split()
    for rows in (rows_of(path, "events"), stored(tmp_path / "tables", "events").to_pylist()):
        found = [tuple(row[column] for column in columns) for row in rows]
        assert sorted(found, key=repr) == sorted(expected, key=repr)


def test_repeated_keys_and_aggregates_make_valid_rows(tmp_path):
    space = Space()
    space.line("/host:CPU", 1, "main")
    space.add("twice", [("k", 1), ("k#2", "1"), ("k", "01")])
    space.add_stats(space.add("many", num_occurrences=7, duration_ps=9000), [("flops", 12)])
    rows = rows_of(space.write(tmp_path / "odd.xplane.pb"), "events")
    many, twice = sorted(rows, key=lambda row: row["name"])
    assert dict(twice["stats"]) == {"k#3": "1", "k#2": "1", "k": "01"}
    assert (many["start_ns"], many["duration_ns"]) == (None, 9)
    assert dict(many["stats"]) == {"num_occurrences": "7", "flops": "12"}


def test_all_inputs_have_one_schema_that_spark_can_read(simulated, tmp_path):
    planetrace.tables.write(JAX_SAMPLE, tmp_path / "tables")
    full, sparse = planetrace.tables.read(simulated), planetrace.tables.read(JAX_SAMPLE)
    assert list(full) == TABLES
    text = pa.string()
    plain = {pa.int32(), pa.int64(), pa.float64(), pa.bool_(), text}
    manual = (ROOT / "docs/tables.md").read_text()
    for table, reader in full.items():
        assert isinstance(reader, pa.RecordBatchReader)
        assert reader.schema == sparse[table].schema == stored(tmp_path / "tables", table).schema
        assert set(reader.schema.types) <= plain | {pa.list_(text), pa.map_(text, text)}
        assert all(f"`{name}`" in manual for name in reader.schema.names)
    assert stored(tmp_path / "tables", "samples").num_rows == 0
    with pytest.raises(KeyError, match="there are events, samples"):
        full["event"]


def test_times_are_on_the_common_clock(simulated, tmp_path):
    session = shutil.copytree(simulated, tmp_path / "session")

    def starts(**clock):
        change_manifest(session, lambda manifest: manifest["hosts"][0].update(clock=clock))
        tables = planetrace.tables.read(session, hosts=planetrace.tables.hosts(session)[0])
        return [tables[t].read_all()["start_ns"].to_pylist() for t in TABLES[:4]]

    raw = starts()
    reference_ns = raw[0][0] - 10**11
    corrected = starts(offset_ns=7_000_000_000, drift_ppb=50_000, reference_ns=reference_ns)
    for before, after in zip(raw, corrected, strict=True):
        expected = [ns - 7_000_000_000 - (ns - reference_ns) // 20_000 for ns in before]
        assert max(abs(a - b) for a, b in zip(after, expected, strict=True)) <= 1


def test_a_host_that_runs_ahead_and_its_gpu_each_have_their_own_step(tmp_path):
    events = []
    for step in range(1, 7):
        events += [
            span("user_annotation", f"ProfilerStep#{step}", 100 * step, 100),
            span("cpu_op", f"op {step}", 100 * step + 10, 50),
            span("cuda_runtime", "cudaLaunchKernel", 100 * step + 20, 5, correlation=step),
            kernel(f"kernel {step}", 1000 * step, 900, step),
        ]
    path = write_trace(tmp_path / "trace.json", [*events, span("cpu_op", "op after", 9000, 1)])
    steps = {row["name"]: row["step"] for row in rows_of(path, "events")}
    for step in range(1, 7):
        assert steps[f"op {step}"] == steps[f"kernel {step}"] == step
    assert steps["op after"] is None
    assert [row["duration_ns"] for row in rows_of(path, "steps")][1:] == [1_000_000] * 5


def test_threads_that_run_steps_at_once_go_by_their_own(tmp_path):
    space = Space()
    for thread in (1, 2):
        space.line("/host:CPU", thread, "server")
        stats = [("_r", 1), ("step_num", thread)]
        space.add("request", stats, offset_ps=thread * 1000, duration_ps=10**6)
        space.add("work", offset_ps=5000, duration_ps=1000)
    rows = rows_of(space.write(tmp_path / "server.xplane.pb"), "events")
    assert [row["step"] for row in rows] == [row["thread_id"] for row in rows] == [1, 1, 2, 2]


@pytest.mark.slow
def test_steps_and_collectives_go_on_past_the_limit_of_a_report(tmp_path):
    count, space = 200_010, Space()
    space.line("/host:CPU", 1, "main")
    space.add("step", [("_r", 1), ("step_num", 0)], duration_ps=2000)
    space.add("gloo:all_reduce", duration_ps=1000)
    step, collective = (type(event).FromString(event.SerializeToString()) for event in space.events)
    for number in range(1, count):
        step.offset_ps = collective.offset_ps = 2000 * number
        step.stats[1].int64_value = number
        space.events.extend((step, collective))
    tables = planetrace.tables.read(space.write(tmp_path / "long.xplane.pb"))
    for table in ("steps", "collectives"):
        assert tables[table].read_all()["step"].to_pylist() == list(range(count))
    assert tables.missing == []


def test_values_survive_the_ends_of_batches_and_parts(long_session, tmp_path):
    planetrace.tables.write(long_session, tmp_path / "tables")
    assert len(list((tmp_path / "tables/events").iterdir())) > 1
    events = stored(tmp_path / "tables", "events")
    assert events.num_rows == sum(row["events"] for row in rows_of(long_session, "processes"))
    assert pc.all(pc.equal(pc.subtract(events["pid"], 1000), events["rank"])).as_py()
    kernels = events.filter(pc.field("kind") == "compute")
    assert kernels.num_rows > 400_000

    def stat(key):
        return pc.map_lookup(kernels["stats"], key, "first")

    assert pc.replace_substring(stat("level 2"), "aten::", "kernel_of_") == kernels["name"]
    # A step has 300 launches, which are numbered from 1.
    assert pc.divide(pc.subtract(kernels["correlation_id"], 1), 300) == kernels["step"]
    ops = events.filter(pc.field("kind") == "op")
    numbers = pc.map_lookup(ops["stats"], "sequence_nr", "first").cast(pa.int64())
    assert pc.divide(pc.subtract(numbers, 1), 300) == ops["step"]


def test_flight_dumps_show_who_has_not_entered(tmp_path):
    rows = rows_of(flight_dumps.write(tmp_path / "dumps", flight_dumps.hung_job()), "collectives")
    assert sorted(row["rank"] for row in rows if row["is_open"]) == [0, 1, 3]
    assert [row["duration_ns"] for row in rows if not row["is_open"]] == [None] * 4 * 3
    assert len({(row["communicator"], row["sequence"]) for row in rows}) == 4
    assert {(row["group_ranks"], row["group_size"]) for row in rows} == {("0-3", 4)}


JOB = """
import planetrace, time
def rest():
    time.sleep(0.1)
for number in range(3):
    with planetrace.step(number), planetrace.scope("work", size=number):
        planetrace.counter("loss", number / 2)
        rest()
for name in (b"\\xfe!", b"\\xff!"):
    planetrace._agent._library.planetrace_instant(1, name, len(name), None, 0)
"""


def test_a_recorded_job_has_its_scopes_counters_and_stacks(rig):
    (script := rig.folder / "job.py").write_text(JOB)
    session = rig.record(sys.executable, script, RANK="0", WORLD_SIZE="1")
    session.expect_complete()
    rows = {table: rows_of(session.folder, table) for table in TABLES}

    work = [row for row in rows["events"] if row["name"] == "work"]
    assert [(row["kind"], row["step"], row["stats"]) for row in work] == [
        ("scope", number, [("size", str(number))]) for number in range(3)
    ]
    assert [row["name"] for row in rows["events"]].count("\ufffd!") == 2
    losses = [(row["step"], row["value"]) for row in rows["counters"] if row["name"] == "loss"]
    assert losses == [(0, 0), (1, 0.5), (2, 1)]
    resting = max(rows["samples"], key=lambda row: row["samples"] * (row["function"] == "rest"))
    assert (resting["file"], resting["line"], resting["state"]) == (str(script), 4, "blocked")
    assert [frame for frame in resting["stack"] if "job.py" in frame] == [
        "<module> (job.py:8)",
        "rest (job.py:4)",
    ]
    (process,) = rows["processes"]
    assert (process["rank"], process["role"], process["has_events"]) == (0, "rank", True)
    assert process["samples"] == sum(row["samples"] for row in rows["samples"])
    assert work[0]["pid"] == work[0]["thread_id"] == process["pid"]


def test_a_process_with_only_a_summary_has_its_steps(rig):
    daemon = rig.daemon("--history", "1min")
    job = python_job(daemon, DEBIAN, "import planetrace, time", RANK="0", WORLD_SIZE="1")
    wait_for(lambda: job.do("planetrace.enabled(planetrace.COARSE)") == "True", "the history")
    job.do("exec('for n in range(8):\\n with planetrace.step(n): time.sleep(0.02)')")
    folder = rig.new_path("evidence")
    result = daemon.client("why", "--last", "1min", "--detail", "suspects", "-o", folder)
    assert result.returncode == 0, result.stderr
    # Whether the events of a lone rank are fetched is up to `why`. Here they were not.
    change_manifest(folder, lambda m: m["hosts"][0]["stream"]["summary"].update(detail=[]))

    tables = planetrace.tables.read(folder)
    steps = tables["steps"].read_all()
    (reported,) = json.loads(report(rig, folder, "--view", "steps", "-f", "json"))["steps"]
    assert steps["step"].to_pylist() == list(range(8))
    assert pc.sum(steps["duration_ns"]).as_py() == pytest.approx(reported["total_ns"], abs=8)
    assert tables["processes"].read_all()["has_events"].to_pylist() == [False]
    with pytest.warns(planetrace.tables.PartialDataWarning, match="only a summary of 1 of"):
        assert set(tables["events"].read_all()["pid"].to_pylist()) <= {None}
