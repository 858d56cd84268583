"""A default capture's samples in every view and export, read by the tools that they are for."""

import csv
import io
import json
import re
import subprocess
import sys

import perfetto_reader
import pytest
import xspace_reader
from foreign_profiles import export
from reports import report, rows
from rig import Rig
from test_report_page import browse
from xprof_tools import XProfRun

JOB = """\
import threading, time

def watchdog():
    while True:
        time.sleep(100)

def read_shard():
    time.sleep(0.03)

def wrap(depth):
    return wrap(depth - 1) if depth else read_shard()

threading.Thread(target=watchdog, daemon=True).start()
for _ in range(30):
    wrap(60)
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("samples")) as rig:
        (rig.folder / "job.py").write_text(JOB)
        session = rig.record(sys.executable, rig.folder / "job.py")
        session.expect_complete()
        yield session


def test_text_opens_on_the_work_and_marks_estimates(rig, session):
    text = report(rig, session.folder, "--view", "code")
    assert re.search(r"~\d.* \(\+6\d\) job.py:7 read_shard  \[line 8\b", text)
    assert "watchdog" not in text and re.search(r"only idles? \w+ folded away: --idle", text)
    assert "job.py:3 watchdog" in report(rig, session.folder, "--view", "code", "--idle")


def test_json_and_csv_keep_every_frame(rig, session):
    code = rows(rig, "code", session.folder)
    assert sum(row["name"].endswith(" wrap") for row in code) == 61
    (leaf,) = [row for row in code if row["name"].endswith(" read_shard")]
    assert (leaf["source"], leaf["origin"]) == ("samples", "job")
    assert leaf["count"] is leaf["p50_ns"] is leaf["max_ns"] is None
    assert next(iter(leaf["lines_ns"])) == "8" and leaf["blocked_ns"] > 0
    text = report(rig, session.folder, "--view", "code", "--format", "csv")
    table = list(csv.DictReader(io.StringIO(text)))
    assert [row["name"] for row in table] == [row["name"] for row in code]
    assert table[leaf["id"]]["lines_ns"].startswith(f"8={leaf['lines_ns']['8']}")


def test_timelines_hold_every_sample(rig, session):
    expected = sum(int(process["samples"]) for process in session.processes)
    slices = perfetto_reader.load(export(rig, "perfetto", session.folder)).slices
    slices = [one for one in slices if one.category == "stack_sample"]
    assert all(one.path[-1].endswith("(samples)") for one in slices)
    assert sum(one.args.get("samples", 0) for one in slices) == expected
    assert {one.args["line"] for one in slices if one.name == "read_shard (job.py:8)"} == {8}

    events = json.loads(export(rig, "chrome", session.folder).read_text())["traceEvents"]
    names = sorted(event["name"] for event in events if event.get("cat") == "stack_sample")
    assert names == sorted(one.name for one in slices)

    lines = (
        xspace_reader.load(export(rig, "xspace", session.folder)).plane("/host:CPU").sample_lines
    )
    assert names == sorted(e.name for line in lines for e in line.events)


def test_xprof_draws_samples_and_counts_no_op_or_step(rig, session):
    run = XProfRun(export(rig, "xprof", session.folder))
    drawn = [event for event in run.trace_events() if event["name"] == "read_shard (job.py:8)"]
    assert drawn and all(event["thread"].endswith("(samples)") and event["dur"] for event in drawn)
    assert {row["type"] for row in run.table("framework_op_stats")} <= {"IDLE"}
    assert run.steps() == []


def test_page_marks_samples_and_tells_the_line(rig, session):
    script = """
        const frame = all(".frame").find((e) => e.textContent === "job.py:7 read_shard");
        frame.dispatchEvent(new MouseEvent("mousemove"));
        click("#tables .choices button", "code");
        return [texts("#tip")[0], texts("#flame .hint")[0], texts("td").join(" ")];"""
    tip, hint, cells = browse(rig, [session.folder], script)
    assert re.search(r"\n~\d.*\n\d+ samples: .*\nlines 8: ", tip) and "count" not in tip
    assert "estimated from samples" in hint
    assert "~" in cells and "watchdog" not in cells


@pytest.mark.slow
def test_pprof_has_running_lines_and_tags(rig, session):
    def pprof(*flags, export_flags=()):
        path = rig.new_path("code.pb.gz")
        rig.client("export", session.folder, "--format", "pprof", "-o", path, *export_flags)
        return subprocess.check_output(["go", "tool", "pprof", *flags, path], text=True)

    top = pprof("-top", "-lines", "-tagfocus=source=samples")
    assert re.search(r"job:read_shard \S*job.py:8\n", top) and "watchdog" not in top
    assert "blocked" in pprof("-tags")
    assert "job:watchdog" in pprof("-top", export_flags=["--idle"])
