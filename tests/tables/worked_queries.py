"""Checks the queries of docs/examples/queries against `planetrace report`, on any engine."""

import json
from collections import Counter

import pytest
from reports import report
from rig import ROOT

QUERIES = sorted((ROOT / "docs/examples/queries").glob("*.sql"))


def add_up(table, keys, *columns):
    sums = {column: Counter() for column in columns}
    for row in table:
        for column in columns:
            sums[column][tuple(row[key] for key in keys)] += row[column] or 0
    return [dict(one) for one in sums.values()]


def expect_same_times(ours, theirs):
    """Each is counts, then totals. Rounding may cost a nanosecond an event."""
    assert ours[0] == theirs[0]
    for key, count in theirs[0].items():
        assert ours[1][key] == pytest.approx(theirs[1][key], abs=count), key


def expect_totals_of_report(rig, inputs, results, exit_code=0):
    """`results` has the rows of each query, by the stem of its file."""

    def view(name):
        return json.loads(report(rig, *inputs, "--view", name, "-f", "json", exit_code=exit_code))

    summary = view("summary")
    counts = (["host"], "processes", "events", "dropped")
    assert add_up(results["hosts"], *counts) == add_up(summary["hosts"], *counts)

    expect_same_times(
        add_up(results["kernels"], ["name", "kind"], "calls", "total_ns"),
        add_up(view("kernels")["kernels"], ["name", "kind"], "count", "total_ns"),
    )
    expect_same_times(
        add_up(results["steps"], ["host", "pid"], "steps", "total_ns"),
        add_up(view("steps")["steps"], ["host", "pid"], "count", "total_ns"),
    )
    # NCCL's all-to-alls have no numbers. The report matches them by time, and the query does not.
    collectives = [r for r in view("collectives")["collectives"] if r["collective"] != "AllToAll"]
    expect_same_times(
        add_up(results["collectives"], ["name", "bytes"], "calls", "total_ns"),
        add_up(collectives, ["collective", "bytes"], "count", "total_ns"),
    )
    assert sum(row["times_last"] for row in results["late_ranks"]) == sum(
        row["count"] for row in collectives
    )
    assert sum(row["samples"] for row in results["lines"]) == summary["samples"]
