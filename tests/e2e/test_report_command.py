import csv
import gzip
import io
import itertools
import json
import subprocess

import pytest
from foreign_profiles import HOSTILE_NAME, TF_SAMPLE, export, kernel, span, write_ranks, write_trace
from reports import report, rows, view
from rig import PLANETRACE

VIEWS = ["summary", "ops", "kernels", "scopes", "code", "steps", "stragglers", "collectives"]


@pytest.fixture
def traces(tmp_path):
    return write_ranks(tmp_path / "traces")


@pytest.mark.parametrize("name", VIEWS)
def test_csv_and_json_hold_the_same_rows(rig, traces, name):
    for baseline in ([], ["--baseline", traces]):
        table = view(rig, name, traces, *baseline)["processes" if name == "summary" else name]
        text = report(rig, traces, *baseline, "--view", name, "--format", "csv")
        lines = list(csv.DictReader(io.StringIO(text)))
        assert len(lines) == len(table) > 0
        for line, row in zip(lines, table, strict=True):
            assert list(line) == list(row)
            for key, value in row.items():
                if isinstance(value, int | float):
                    assert float(line[key]) == pytest.approx(value, abs=1e-3)
                else:
                    assert line[key] == (value or "")
                assert "change" not in key or not value


def test_the_summary_is_the_default(rig, traces):
    text = report(rig, traces)
    assert "2 hosts, 2 processes" in text
    assert "GPUs are idle for 53% of the time" in text
    assert "no clock bound is known" in text


def test_json_names_jobs_roles_and_what_was_checked(rig, tmp_path):
    steps = [span("user_annotation", f"ProfilerStep#{i}", 100 * i, 100) for i in range(6)]
    traces = [write_trace(tmp_path / f"rank{rank}.json", steps, rank=rank) for rank in range(2)]
    result = view(rig, "summary", *traces)
    [job] = result["jobs"]
    assert (job["world_size"], job["uncaptured_ranks"]) == (2, [])
    assert [(p["job"], p["role"]) for p in result["processes"]] == [(job["job"], "rank")] * 2
    assert result["verdict"].startswith("Nothing stands out.")
    text = report(rig, *traces)
    subjects = [line.split(":")[0] for line in result["checked"] + result["not_checked"]]
    assert subjects == [
        *["Stragglers", "Slow steps", "Slow links"],
        "Idle GPUs, and exposed communication and copies",
        *["Data loading", "Recompilation", "Growing memory", "Hangs"],
    ]
    assert len(result["checked"]) == 2
    assert all(line in text for line in result["checked"] + result["not_checked"])

    assert view(rig, "summary", traces[0])["jobs"][0]["uncaptured_ranks"] == [[1, 1]]
    assert "Nothing stands out" not in report(rig, traces[0])


@pytest.mark.parametrize("has_steps", [True, False])
def test_the_pause_between_a_profilers_windows_is_no_time_of_the_job(rig, tmp_path, has_steps):
    for window, rank in itertools.product(range(2), range(2)):
        events = []
        for step in range(6):
            t, work = 60_000_000 * window + 1000 * step, 900 if rank == 1 else 500
            if has_steps:
                events.append(
                    span("user_annotation", f"ProfilerStep#{20 + 8 * window + step}", t, 1000)
                )
            events.append(span("cpu_op", "aten::mm", t, 5))
            events.append(kernel("gemm", t, work, 2 * step + 1))
            events.append(kernel("ncclKernel_AllReduce", t + work, 1000 - work, 2 * step + 2))
        write_trace(tmp_path / f"node_{rank}.{window}.pt.trace.json", events, rank=rank)
    result = view(rig, "summary", *sorted(tmp_path.glob("*.json")))
    assert [(p["steps"], p["gpu_idle_ns"]) for p in result["processes"]] == [
        (12 * has_steps, 0)
    ] * 2
    kinds = [(finding["kind"], finding.get("rank")) for finding in result["findings"]]
    assert kinds == [("straggler", 1), ("exposed_communication", None)]


def test_one_operator_is_nothing_to_judge(rig, tmp_path):
    trace = write_trace(tmp_path / "t.json", [span("cpu_op", "aten::mm", 0, 5)])
    assert "too little to judge" in report(rig, trace)


@pytest.mark.parametrize("format", ["text", "json", "csv", "html"])
@pytest.mark.parametrize(
    "redirection, reason",
    [(">/dev/full", "No space"), ("-o /dev/full", "No space"), (">&-", "standard output")],
)
def test_a_failed_write_gives_its_reason(traces, format, redirection, reason):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", PLANETRACE, "report", traces, "-f", format]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert reason in result.stderr


def test_an_empty_view_says_what_to_capture(rig):
    assert "unless it has --no-samples" in report(rig, TF_SAMPLE, "--view", "code")
    assert "two processes" in report(rig, TF_SAMPLE, "--view", "stragglers")


def test_the_output_name_chooses_the_format(rig, traces, tmp_path):
    assert report(rig, traces, "--view", "ops", "-o", tmp_path / "ops.JSON.gz") == ""
    assert json.loads(gzip.decompress((tmp_path / "ops.JSON.gz").read_bytes()))["ops"]


def test_names_stay_text(rig, tmp_path):
    names = [HOSTILE_NAME, " @SUM(1)", "-2+3", 'a,"b"', "\t=1"]
    trace = write_trace(tmp_path / "t.json", [span("cpu_op", n, i, 1) for i, n in enumerate(names)])
    assert [row["name"] for row in rows(rig, "ops", trace)] == names
    assert "\x1b" not in report(rig, trace, "--view", "scopes")
    lines = csv.DictReader(io.StringIO(report(rig, trace, "--view", "ops", "--format", "csv")))
    assert [line["name"] for line in lines] == [
        "'=1+1 \"</script>\\ \\x1b[31m é\\x0a",
        "' @SUM(1)",
        "'-2+3",
        'a,"b"',
        "\\x09=1",
    ]
    assert report(rig, trace, "--format", "html").count("</script>") == 3


def test_a_tree_10000_deep(rig, tmp_path):
    depth = 10_000
    calls = [span("python_function", "r.py(1): down", i, 2 * (depth - i)) for i in range(depth)]
    trace = write_trace(tmp_path / "deep.json", calls)
    deepest = rows(rig, "code", trace, "--baseline", trace)[-1]
    assert (deepest["depth"], deepest["total_ns"]) == (depth - 1, 2000)
    assert "[9999] r.py:1 down" in report(rig, trace, "--view", "code", "--top", "0")
    assert "r.py:1 down" in report(rig, trace, "--format", "html")
    assert b"r:down" in gzip.decompress(export(rig, "pprof", trace).read_bytes())


def test_outputs_grow_no_faster_than_a_tree_is_deep(rig, tmp_path):
    def sizes(depth):
        calls = [span("cpu_op", f"level {i}", i, 2 * (depth - i)) for i in range(depth)]
        trace = write_trace(tmp_path / f"{depth}.json", calls)
        flags = [trace, "--view", "scopes", "--top", "0", "--format"]
        outputs = [report(rig, *flags, format) for format in ("text", "json", "csv", "html")]
        outputs.append(gzip.decompress(export(rig, "pprof", trace).read_bytes()))
        return [len(output) for output in outputs]

    for shallow, deep in zip(sizes(1500), sizes(4500), strict=True):
        assert deep < 4 * shallow


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--show", "("], "not a regular expression"),
        (["--rank", "3-1"], "like 3 or 0,8-15"),
        (["--from", "2s", "--to", "1s"], "later than --from"),
        (["--view", "ops", "--order-by", "speed"], "it has name, on, count"),
        (["--view", "ops", "--each-step"], "--view steps"),
        (["--min-time", "5"], "write 5ms"),
    ],
)
def test_wrong_usage_is_explained(rig, flags, message):
    result = rig.client("report", TF_SAMPLE, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_bad_inputs_are_named_and_harm_nothing(rig, tmp_path):
    good = write_trace(tmp_path / "good.json")
    empty = tmp_path / "empty.json"
    empty.touch()
    for arguments, exit_code in (
        ([empty], 1),
        ([good, "--baseline", empty], 1),
        ([good, empty], 3),
    ):
        result = rig.client("report", *arguments)
        assert result.returncode == exit_code
        assert "empty.json" in result.stderr
    assert "Missing" in result.stdout
    report(rig, good, "-o", good, exit_code=2)
    assert "traceEvents" in good.read_text()
