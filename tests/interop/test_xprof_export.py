"""The XSpace exports, as the real XProf and JAX read them."""

import json
import shutil
import subprocess

import pytest
import xspace_reader
from foreign_profiles import (
    JAX_SAMPLE,
    TF_SAMPLE,
    TORCH_SAMPLE,
    export,
    kernel,
    write_ranks,
    write_trace,
    xspace_class,
)
from rig import BUILD, PLANETRACE
from xprof_tools import XProfRun


def events_in(session):
    processes = json.loads((session / "session.json").read_text())["hosts"][0]["processes"]
    return sum(int(process["events"]) for process in processes)


@pytest.mark.parametrize("sample", [JAX_SAMPLE, TF_SAMPLE], ids=["jax", "tf"])
def test_xprof_sees_in_the_export_what_it_sees_in_the_original(rig, sample):
    original = XProfRun(shutil.copy(sample, rig.folder / "vm.xplane.pb"))
    exported = XProfRun(export(rig, "xprof", sample))

    def ops(run):
        keys = ("operation", "occurrences", "total_time", "total_self_time")
        return sorted([row[key] for key in keys] for row in run.table("framework_op_stats"))

    def drawn(run):
        return sorted(
            (e["thread"], e["name"], e["ts"], e.get("dur", 0)) for e in run.trace_events()
        )

    assert exported.tools() == original.tools()
    assert exported.steps() == original.steps() != []
    assert ops(exported) == ops(original)
    assert drawn(exported) == drawn(original)


def test_xprof_has_steps_ops_and_memory_for_a_pytorch_trace(rig):
    logdir = export(rig, "xprof", TORCH_SAMPLE)
    run = XProfRun(logdir)
    assert [step["stepTimeMs"] for step in run.steps()][:2] == [12.303012, 11.543]
    ops = {row["operation"]: row for row in run.table("framework_op_stats")}
    products = xspace_reader.load(run.files[0]).events("aten::mm")
    assert ops["aten/mm"]["occurrences"] == len(products) > 0
    assert ops["aten/mm"]["total_time"] == pytest.approx(sum(e.duration_ps for e in products) / 1e6)
    assert "cpu" in run.json("memory_profile")["memoryProfilePerAllocator"]


@pytest.mark.parametrize("format", ["xprof", "xspace"])
def test_xprof_charges_each_ranks_kernels_to_its_steps(rig, format):
    ranks = write_ranks(rig.folder / "ranks")
    run = XProfRun(
        export(rig, format, ranks, name="all.xplane.pb" if format == "xspace" else "logs")
    )
    gemm = [row for row in run.table("kernel_stats") if row["kernel_name"] == "gemm"]
    assert {row["op_name"] for row in gemm} == {"aten/mm"}
    assert [sum(row[key] for row in gemm) for key in ("occurrences", "total_duration_us")] == [
        8,
        800,
    ]
    assert run.steps()
    for step in run.steps():
        assert step["deviceComputeTimeMs"] == pytest.approx(0.3)
        assert step["deviceCollectivesTimeMs"] == pytest.approx(0.15)
    assert any("no bound is known" in message for message in run.diagnostics())


def test_more_than_500_gpus_need_a_file_per_host(rig):
    folder = rig.folder / "hosts"
    folder.mkdir()
    for host, cards in enumerate([250, 250, 1]):
        events = [kernel("k", 1, 1, card) for card in range(cards)]
        for card, event in enumerate(events):
            event["args"]["device"] = card
        write_trace(folder / f"{host}.json", events, rank=host)
    full = xspace_reader.load(export(rig, "xspace", folder / "0.json", folder / "1.json"))
    assert sorted(plane.id for plane in full.planes_starting("/device:GPU:")) == list(range(500))
    refused = rig.client("export", folder, "--format", "xspace", "-o", rig.folder / "all.pb")
    assert refused.returncode == 1 and not list(rig.folder.glob("all.pb*"))
    assert "at most 500 GPUs" in refused.stderr and "--format xprof" in refused.stderr
    assert len(XProfRun(export(rig, "xprof", folder)).files) == 3


@pytest.mark.slow
def test_jax_reads_the_export(rig, frameworks_python):
    script = """if True:
        import json, sys, jax.profiler
        planes = jax.profiler.ProfileData.from_file(sys.argv[1]).planes
        print(json.dumps(sorted(
            [p.name, l.name, e.name, e.start_ns, e.duration_ns, repr(list(e.stats))]
            for p in planes for l in p.lines for e in l.events)))"""

    def read(path):
        return json.loads(subprocess.check_output([frameworks_python, "-c", script, path]))

    assert read(export(rig, "xspace", JAX_SAMPLE)) == read(JAX_SAMPLE) != []
    ranks = read(export(rig, "xspace", write_ranks(rig.folder / "ranks")))
    assert {event[0] for event in ranks if event[2] == "gemm"} == {"/device:GPU:0", "/device:GPU:1"}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_profile_past_2_gib_is_split_into_files_that_protobuf_reads(rig):
    session, logdir = rig.folder / "session", rig.folder / "logs"
    rig.callback(shutil.rmtree, logdir)
    subprocess.run([BUILD / "tests/synthetic_session", session, "54000000"], check=True)
    # The kernel counts a parent's memory into its child's peak, so the parent must be small.
    measured = ["/usr/bin/time", "--format=%M", "--output", peak_kib := rig.new_path("peak")]
    exporter, log = rig.start("export", [*measured, PLANETRACE, "export", session, "-o", logdir])
    assert exporter.wait() == 0 and "split by time" in log.read_text()
    assert int(peak_kib.read_text()) < 512 << 10
    parts = list(logdir.rglob("*.xplane.pb"))
    sizes = [part.stat().st_size for part in parts]
    assert sum(sizes) > 2**31 > max(sizes)

    def count(part):
        """Plane by plane: as one message it would take tens of GiB."""
        plane_class = type(xspace_class()().planes.add())
        fields = xspace_reader._fields(memoryview(part.read_bytes()))
        planes = (plane_class.FromString(data) for number, data in fields if number == 1)
        return sum(len(line.events) for plane in planes for line in plane.lines)

    assert sum(map(count, parts)) == events_in(session)


def test_many_ranks_fold_into_sorted_lines_across_parts(rig):
    session, logdir = rig.folder / "session", rig.folder / "logs"
    subprocess.run([BUILD / "tests/synthetic_session", session, "600000"], check=True)
    assert rig.client("export", session, "-o", logdir, "--max-file-size", "20MiB").returncode == 0
    counts = []
    for part in logdir.rglob("*.xplane.pb"):
        planes = xspace_class().FromString(part.read_bytes()).planes
        lines = [[e.offset_ps for e in line.events] for plane in planes for line in plane.lines]
        assert len(lines) == 16 and all(starts == sorted(starts) for starts in lines)
        counts.append(sum(map(len, lines)))
    assert len(counts) == 2 and sum(counts) == events_in(session)
