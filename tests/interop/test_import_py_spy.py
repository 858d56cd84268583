"""py-spy's raw and speedscope output, in the code view and in every command that takes an input."""

import gzip
import json
import subprocess
import sys

import pytest
from foreign_profiles import export, merge, write_trace
from reports import report, rows, view

TICK_NS = 10_000_000
RAW = (
    "<module> (train.py:30);step (train.py:12);Linear.forward (torch/nn/linear.py:9) 60\n"
    "<module> (train.py:30);step (train.py:14) 30\n"
    " 2\n"
    "<module> (train.py:29);load (my data (v2)/io.py:4);inflate (libz.so.1);0x7f12 (libz.so.1) 10\n"
)
TOTALS = {"<module>": 100, "step": 90, "Linear.forward": 60, "load": 10}


def speedscope(unit="seconds", weight=0.002, **changes):
    frames = [dict(name=name, file="/job/train.py", line=3) for name in ("main", "step", "load")]
    samples = [[0, 1]] * 30 + [[0, 2]] * 10
    profile = dict(type="sampled", name='Thread 41 "MainThread"', unit=unit, samples=samples)
    profiles = [profile | dict(weights=[weight] * 40) | changes]
    schema = "https://www.speedscope.app/file-format-schema.json"
    return json.dumps({"$schema": schema, "profiles": profiles, "shared": dict(frames=frames)})


def saved(rig, content, name="profile"):
    path = rig.new_path(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def time_ns(code, function):
    return sum(row["total_ns"] for row in code if row["name"].split()[-1] == function)


def test_raw_stacks_fill_the_code_view_at_the_assumed_rate(rig):
    path = saved(rig, RAW)
    whole = view(rig, "code", path)
    code = whole["code"]
    assert {name: time_ns(code, name) / TICK_NS for name in TOTALS} == TOTALS
    (step,) = [row for row in code if row["name"].endswith(" step")]
    assert step["lines_ns"] == {"12": 60 * TICK_NS, "14": 30 * TICK_NS}
    assert any("inflate" in row["name"] for row in code)
    assert (whole["samples"], whole["events"]) == (102, 0)
    assert "assume py-spy's 100 samples a second" in " ".join(whole["notes"])


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + RAW.replace("\n", "\r\n"),
        RAW.replace("\n", "\r"),
        RAW.rstrip(),
        "\n# from node 3\npy-spy> Sampling process 100 times a second.\n"
        + RAW.replace("\n", " \n\n"),
        RAW.replace(") ", ")\t"),
        gzip.compress(RAW.encode()),
    ],
    ids=["Windows", "CR", "no last newline", "remarks", "tabs", "gzip"],
)
def test_stacks_as_people_save_them(rig, content):
    assert rows(rig, "code", saved(rig, content)) == rows(rig, "code", saved(rig, RAW))


def test_a_first_stack_may_be_long_or_another_tools(rig):
    deep = "recurse (a/long/path/to/the/job.py:3);" * 150 + "leaf (job.py:1) 7\n"
    assert view(rig, "code", saved(rig, deep))["samples"] == 7
    assert view(rig, "code", saved(rig, "[unknown];main;work 5\nmain 1\n"))["samples"] == 6


@pytest.mark.parametrize(
    ("unit", "weight", "each_ns"),
    [("seconds", 0.002, 2e6), ("microseconds", 50, 5e4), ("none", 1, TICK_NS)],
)
def test_speedscope_gives_its_own_times(rig, unit, weight, each_ns):
    whole = view(rig, "code", saved(rig, speedscope(unit, weight)))
    assert [time_ns(whole["code"], f) for f in ("step", "load")] == [30 * each_ns, 10 * each_ns]
    assert ("assume" in " ".join(whole["notes"])) == (unit == "none")


def test_speedscope_may_be_rewritten_with_its_keys_in_any_order(rig):
    file = json.loads(speedscope())
    turned = json.dumps(dict(reversed(file.items())), indent=16).replace("\n", "\r\n")
    del file["$schema"]
    expected = rows(rig, "code", saved(rig, speedscope()))
    for text in ("\ufeff" + turned, json.dumps(file, sort_keys=True, indent=16)):
        assert rows(rig, "code", saved(rig, text)) == expected


def test_processes_are_told_apart_and_their_arguments_left_out(rig):
    parent = 'process 40:"python launch.py --token hunter2"'
    text = f"{parent};thread (40): MainThread;wait (launch.py:3) 5\n"
    text += (
        f'{parent};process 41:"python train.py "a;b"";thread (0x7F3A): Thread-1 (f);f (t.py:1) 7\n'
    )
    path = saved(rig, text)
    _, hosts = merge(rig, path)
    found = [(p["pid"], p["command"], int(p["samples"])) for h in hosts for p in h["processes"]]
    assert found == [(40, "python launch.py", 5), (41, "python train.py", 7)]
    trace = export(rig, "chrome", path).read_text()
    assert "Thread-1 (f)" in trace and "hunter2" not in trace


def test_a_folder_has_a_file_for_each_rank_and_nobody_is_blamed(rig):
    folder = rig.folder / "spy"
    folder.mkdir()
    for rank in range(3):
        (folder / f"rank{rank}.txt").write_text(RAW + f"<module> (train.py:31) {rank + 1}\n")
    (folder / "rank3.json").write_text(speedscope())
    (folder / "log.txt").write_text("epoch 1; loss 2\nepoch 2; loss 1\n")
    _, hosts = merge(rig, folder)
    assert sorted(host["processes"][0]["rank"] for host in hosts) == [0, 1, 2, 3]
    result = rig.client("why", folder, "--format", "json")
    assert result.returncode == 0 and json.loads(result.stdout)["findings"] == []
    assert b"Linear.forward" in gzip.decompress(
        export(rig, "pprof", folder, name="a.gz").read_bytes()
    )
    write_trace(folder / "trace.json")
    assert "gemm" in report(rig, folder)


def test_long_stays_are_no_hang_since_their_order_is_made_up(rig):
    waiting = "<module> (t.py:3);all_reduce (torch/distributed/distributed_c10d.py:9) 6000\n"
    paths = [rig.folder / f"rank{rank}.txt" for rank in range(3)]
    for path, text in zip(paths, [waiting, waiting, "<module> (t.py:2) 6000\n"], strict=True):
        path.write_text(RAW + text)
    summary = view(rig, "summary", *paths)
    assert summary["findings"] == summary["checked"] == []


@pytest.mark.parametrize(
    ("content", "exit_code", "cause"),
    [
        (RAW[:-30], 3, "is cut short in line 4"),
        (RAW + "Segmentation fault\n" + RAW, 3, "1 line with no stack and count, from line 5"),
        (RAW[:50], 1, "is cut short in line 1"),
        ("a (a.py:1) 99999999999\n", 1, "neither counts of samples nor times"),
        (speedscope()[:300], 1, "speedscope profile that is cut short after 300 bytes"),
        (speedscope().replace("[0, 2]", "[0 2]"), 1, "speedscope profile that is damaged at byte"),
        (speedscope().replace("[0, 2]", "[0, 3]"), 3, "10 samples with no weight, or with a frame"),
        (speedscope("bytes"), 1, "in bytes, which is no time"),
        (speedscope(type="evented"), 1, "only sampled ones are read"),
        (speedscope(samples=[]), 1, "needs --idle"),
        ('<?xml version="1.0"?><svg version="1.1">', 1, "give py-spy --format speedscope"),
        ("epoch 1\nepoch 2\n", 1, "plain text"),
    ],
    ids=range(12),
)
def test_bad_files_are_named_with_the_cause(rig, content, exit_code, cause):
    result, _ = merge(rig, saved(rig, content))
    assert result.returncode == exit_code and cause in result.stderr, result.stderr


JOB = """
import subprocess, sys, threading, time, zlib
def squeeze():
    end = time.thread_time() + 0.7
    while time.thread_time() < end:
        zlib.compress(b"x" * 100_000)
def nap():
    time.sleep(0.7)
child = len(sys.argv) == 1 and subprocess.Popen([sys.executable, __file__, "--token=hunter2"])
threading.Thread(target=nap, name="napper").start()
squeeze()
if child:
    child.wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("format", ["raw", "speedscope"])
@pytest.mark.parametrize(
    "flags",
    [
        "--threads",
        "--subprocesses",
        "--native",
        "--function",
        "--nolineno",
        "--idle --threads --subprocesses --full-filenames",
    ],
)
def test_the_real_py_spy(rig, frameworks_python, format, flags):
    job, path = saved(rig, JOB, "job.py"), rig.new_path("profile")
    spy = [frameworks_python.with_name("py-spy"), "record", "-f", format, "-o", path]
    # Its exit code is 1 whenever it reaps the job before it means to.
    said = subprocess.run([*spy, *flags.split(), "--", sys.executable, job], capture_output=True)
    assert path.exists(), said.stderr
    if format == "raw":
        stacks = [line.rsplit(" ", 1) for line in path.read_text().splitlines()]
        stacks = [(stack, int(count)) for stack, count in stacks]
    else:
        file = json.loads(path.read_text())
        names = [frame["name"] + " (" for frame in file["shared"]["frames"]]
        samples = [sample for profile in file["profiles"] for sample in profile["samples"]]
        stacks = [(";".join(names[index] for index in sample), 1) for sample in samples]
    whole = view(rig, "code", path, "--idle", "--top", "0")
    assert whole["samples"] == sum(count for _, count in stacks)
    for function in ("squeeze", "nap"):
        count = sum(count for stack, count in stacks if f"{function} (" in stack)
        assert time_ns(whole["code"], function) == count * TICK_NS
        assert count > 0 or (function == "nap" and "--idle" not in flags)
    names = " ".join(row["name"] for row in whole["code"])
    assert "process " not in names and "thread (" not in names
    assert ("deflate" in names) == ("--native" in flags)
    _, hosts = merge(rig, path)
    assert len(hosts) == (2 if "--subprocesses" in flags else 1)
    assert "hunter2" not in json.dumps(hosts)
