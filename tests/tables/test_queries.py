"""The worked queries on real DuckDB and real Spark, against the report."""

import json
import subprocess

import duckdb
import planetrace.tables
import pytest
from foreign_profiles import JAX_SAMPLE, TF_SAMPLE, TORCH_SAMPLE, write_ranks
from rig import ROOT
from table_inputs import TABLES, contents, run, simulate
from worked_queries import QUERIES, expect_totals_of_report


def answers(database):
    return {query.stem: fetch(database, query.read_text()) for query in QUERIES}


def fetch(database, sql):
    result = database.sql(sql)
    return [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]


def open_parquet(folder):
    database = duckdb.connect()
    for table in TABLES:
        database.read_parquet(f"{folder}/{table}/*.parquet").create_view(table)
    return database


def test_duckdb_agrees_with_the_report_on_a_cluster(rig, simulated, tmp_path):
    result = run(simulated, "-o", tmp_path / "tables")
    assert (result.returncode, result.stderr) == (0, "")
    results = answers(open_parquet(tmp_path / "tables"))
    assert all(results.values())
    assert len(results["hosts"]) > 1
    expect_totals_of_report(rig, [simulated], results)


@pytest.mark.parametrize(
    "inputs",
    [[ROOT / "tests/data/session-v1"], [JAX_SAMPLE], [TORCH_SAMPLE], [TF_SAMPLE, JAX_SAMPLE], []],
    ids=["first release", "xspace", "pytorch", "several", "folder"],
)
def test_duckdb_agrees_with_the_report_on_every_input(rig, inputs, tmp_path):
    inputs = inputs or [write_ranks(tmp_path / "traces")]
    assert planetrace.tables.write(inputs, tmp_path / "tables") == []
    expect_totals_of_report(rig, inputs, answers(open_parquet(tmp_path / "tables")))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3, 4, 17, 21, 22, 26])
def test_duckdb_agrees_with_the_report_on_other_jobs(rig, seed, tmp_path):
    session = simulate(tmp_path / "session", seed)
    exit_code = run(session, "-o", tmp_path / "tables").returncode
    expect_totals_of_report(rig, [session], answers(open_parquet(tmp_path / "tables")), exit_code)


def test_duckdb_joins_streams_and_reads_their_maps(tmp_path):
    tables = planetrace.tables.read(write_ranks(tmp_path / "traces"))
    database = duckdb.connect()
    for table in ("events", "steps"):
        database.register(table, tables[table])
    sql = """SELECT steps.rank, step, events.start_ns - steps.start_ns, stats['collective_seq']
             FROM events JOIN steps USING (host, process_id, step)
             WHERE kind = 'communication' ORDER BY ALL"""
    expected = [(rank, step, 700_000, str(step)) for rank in range(2) for step in range(1, 5)]
    assert database.sql(sql).fetchall() == expected


def test_launches_are_matched_within_their_process(tmp_path):
    planetrace.tables.write(write_ranks(tmp_path / "traces"), tmp_path / "tables")
    launches = {row["name"]: row for row in answers(open_parquet(tmp_path / "tables"))["launches"]}
    assert launches["gemm"] == {"name": "gemm", "calls": 8, "mean_queued_ns": 40_000}


ON_SPARK = """
import json, sys
from pathlib import Path
from pyspark.sql import SparkSession
from spark_tables import load_tables

session, folder, answers, *queries = map(Path, sys.argv[1:])
spark = (
    SparkSession.builder.master("local[2]")
    .config("spark.driver.bindAddress", "127.0.0.1")
    .config("spark.driver.host", "127.0.0.1")
    .config("spark.ui.enabled", "false")
    .config("spark.sql.shuffle.partitions", "2")
    .getOrCreate()
)
assert load_tables(spark, session, folder) == []
texts = {query.stem: query.read_text() for query in queries}
texts["nested"] = open("nested.sql").read()
rows = {name: [row.asDict() for row in spark.sql(sql).collect()] for name, sql in texts.items()}
answers.write_text(json.dumps(rows))
for table in spark.catalog.listTables():
    spark.table(table.name).write.format("noop").mode("append").save()  # Reads every column.
"""
NESTED = """
SELECT (SELECT sum(CAST(stats['collective_seq'] AS BIGINT)) FROM events) AS numbers,
       (SELECT max(array_to_string(stack, ';')) FROM samples) AS stack
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_spark_converts_the_hosts_and_agrees_with_the_report(
    rig, simulated, tmp_path, frameworks_python, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tracer/python/package:{ROOT}/docs/examples")
    monkeypatch.setenv("PYSPARK_PYTHON", str(frameworks_python))
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    (tmp_path / "nested.sql").write_text(NESTED.replace("array_to_string", "array_join"))
    folder, output = tmp_path / "by spark", tmp_path / "answers.json"
    command = [frameworks_python, "-c", ON_SPARK, simulated, folder, output, *QUERIES]
    subprocess.run(command, check=True, cwd=tmp_path)

    results = json.loads(output.read_text())
    assert all(results.values())
    expect_totals_of_report(rig, [simulated], results)
    assert results["nested"] == fetch(open_parquet(folder), NESTED)
    assert all(results["nested"][0].values())
    planetrace.tables.write(simulated, tmp_path / "whole")
    assert contents(folder) == contents(tmp_path / "whole")


@pytest.mark.slow
def test_pandas_takes_every_table(rig, simulated, frameworks_python):
    script = """
import sys, planetrace.tables
frames = {name: t.read_pandas() for name, t in planetrace.tables.read(sys.argv[1]).items()}
assert frames["events"]["start_ns"].dtype == "int64"
assert frames["samples"]["samples"].sum() == frames["processes"]["samples"].sum() > 0
"""
    subprocess.run([frameworks_python, "-c", script, simulated], check=True)
