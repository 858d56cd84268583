"""Traces that state no rank, and exports of a capture that was not whole."""

import json

import pytest
from foreign_profiles import export, kernel, merge, span, write_ranks
from reports import report, view


def write_unranked(folder, names, slow=None):
    """Peers that compute and then all-reduce, with no distributedInfo."""
    for i, name in enumerate(names):
        work, events = 9000 if name == slow else 3000, []
        for step in range(8):
            t = 1_700_000_000_000_000 + 10_000 * step
            events += [
                span("user_annotation", f"ProfilerStep#{50 + step}", t, 10_000, 70 + i),
                kernel("gemm", t, work, 2 * step + 1),
                kernel("ncclDevKernel_AllReduce", t + work, 10_000 - work, 2 * step + 2),
            ]
        path = folder / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"traceEvents": events}))
    return folder


@pytest.mark.parametrize("as_logdir", [False, True])
def test_hosts_with_no_rank_are_compared(rig, as_logdir):
    folder = write_unranked(rig.folder / "traces", ["ash", "elm", "fir", "oak"], slow="fir")
    findings = view(rig, "summary", export(rig, "xprof", folder) if as_logdir else folder)
    assert [f["host"] for f in findings["findings"] if f["kind"] == "straggler"] == ["fir"]


NAMED_RANKS = [
    {"qlora_llama_rank64": None},
    {"svd_rank16": None},
    {"rank64_adapter": None},
    {"qlora_llama_rank8": None, "qlora_llama_rank64": None},
    {"qlora_llama_rank0": 0, "qlora_llama_rank1": 1},
    {"rank5": 5},
    {"rank_5/trace": 5},
    {"job_rank8": 8, "job_rank24": 24},
    {"ash_rank0.1712": 0, "elm_rank3.1713": 3},
]


@pytest.mark.parametrize("ranks", NAMED_RANKS, ids=" ".join)
def test_a_name_gives_a_rank_only_if_it_is_clear_and_never_a_world(rig, ranks):
    result = view(rig, "summary", write_unranked(rig.folder / "traces", ranks))
    assert [process.get("rank") for process in result["processes"]] == list(ranks.values())
    assert [(job.get("world_size"), job["uncaptured_ranks"]) for job in result["jobs"]] == [
        (None, [])
    ]


def test_ranks_from_names_are_compared(rig):
    folder = write_unranked(rig.folder / "traces", ["a_rank2", "a_rank4", "a_rank6"], "a_rank4")
    findings = view(rig, "summary", folder)["findings"]
    assert [f["rank"] for f in findings if f["kind"] == "straggler"] == [4]


def cut_second_rank(rig):
    folder = write_ranks(rig.folder / "traces")
    path = folder / "worker1.pt.trace.json"
    trace = json.loads(path.read_text())
    path.write_text(json.dumps({"baseTimeNanoseconds": 0, **trace})[:-2000])
    return folder


@pytest.mark.parametrize("format", ["chrome", "xspace", "xprof"])
def test_the_export_of_a_partial_capture_stays_partial(rig, format):
    source = cut_second_rank(rig)
    report(rig, export(rig, format, source / "worker0.pt.trace.json"))
    for _ in range(2):
        source = export(rig, format, source, exit_code=3)
        missing = json.loads(report(rig, source, "-f", "json", exit_code=3))["missing"]
        assert any("worker1.pt.trace.json is cut short" in line for line in missing)


@pytest.mark.parametrize("options", [["-f", "xprof"], ["-f", "chrome", "--per-rank"]])
def test_only_the_file_of_the_partial_host_is_partial(rig, options):
    output = rig.folder / "out"
    assert rig.client("export", cut_second_rank(rig), *options, "-o", output).returncode == 3
    assert [host["status"] for host in merge(rig, output)[1]] == ["complete", "partial"]


def test_every_file_tells_of_an_input_that_was_lost(rig):
    (rig.folder / "empty.json").touch()
    inputs = write_ranks(rig.folder / "traces"), rig.folder / "empty.json"
    hosts = merge(rig, export(rig, "xprof", *inputs, exit_code=3))[1]
    assert ["empty.json" in host["reason"] for host in hosts] == [True, True]
