"""Signals, failed writes, permissions and progress, as any Unix tool has them."""

import contextlib
import json
import os
import pty
import select
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
from cluster import BEACON_JOB, SmallDisk
from foreign_profiles import TF_SAMPLE, span, write_trace
from harness import wait_for
from rig import PLANETRACE

# Each writes under the folder `out`. The session has two hosts.
WRITERS = [
    "export session -o out/logs",
    "export session -f xspace --max-file-size 100KB -o out/t.xplane.pb",
    "export session -f perfetto -o out/t.pftrace",
    "export session -f chrome -o out/t.json",
    "export session -f chrome --per-rank -o out/ranks",
    "report session -o out/r.html",
    "merge session -o out/merged",
]
ACL = "system.posix_acl_access"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for rank, count in enumerate((10, 20_000)):
        events = [span("cpu_op", f"op {i}", 10 * i, 5, n=i * i) for i in range(count)]
        write_trace(folder / f"r{rank}.json", events, rank)
    subprocess.run([PLANETRACE, "merge", *folder.iterdir(), "-o", folder / "session"], check=True)
    return folder / "session"


@pytest.fixture(autouse=True)
def workplace(monkeypatch, tmp_path, stored):
    monkeypatch.setenv("PLANETRACE_RUNTIME_DIR", "/nonexistent/planetrace")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.chdir(tmp_path)
    os.mkdir("scratch")
    os.symlink(stored, "session")
    before = os.umask(0o022)
    yield
    os.umask(before)


def shell(line, setup=":"):
    command = ["env", "--default-signal", "bash", "-c", f'{setup}; exec "$0" {line}', PLANETRACE]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def start(rig, *arguments, **options):
    return rig.start("client", ["env", "--default-signal", PLANETRACE, *arguments], **options)


def leftovers():
    return os.listdir("scratch") + (["out"] if os.path.exists("out") else [])


def mode_of(path):
    return os.stat(path).st_mode & 0o777


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("command", ["report", "merge", "export"])
def test_a_signal_in_mid_import_leaves_nothing(rig, command, number):
    arguments = [command, TF_SAMPLE, "/dev/stdin", "-o", "out/a"]
    process, log = start(rig, *arguments, stdin=subprocess.PIPE)
    wait_for(lambda: os.listdir("scratch"), "the import")
    process.send_signal(number)
    assert (process.wait(), leftovers(), log.read_text()) == (-number, [], "")


def test_a_signal_in_mid_export_keeps_the_old_files_and_no_draft_is_public(rig):
    os.mkdir("ranks")
    Path("ranks/rank-0.json").write_text("old")
    os.chmod("ranks/rank-0.json", 0o600)
    os.mkfifo("ranks/rank-1.json")  # Nobody reads it, so the export stops there.
    process, _ = start(rig, "export", "session", "-f", "chrome", "--per-rank", "-o", "ranks")
    wait_for(lambda: len(os.listdir("ranks")) == 3, "the draft")
    assert [mode_of(draft) for draft in Path("ranks").glob(".*")] == [0o600]
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    assert sorted(os.listdir("ranks")) == ["rank-0.json", "rank-1.json"]
    assert Path("ranks/rank-0.json").read_text() == "old"


@pytest.mark.parametrize("line", WRITERS)
def test_a_signal_in_mid_write_leaves_all_or_nothing(rig, line):
    process, _ = start(rig, *line.split())
    while process.poll() is None and not os.path.exists("out"):
        pass
    process.send_signal(signal.SIGINT)
    assert process.wait() in (0, -signal.SIGINT)
    left = {path.relative_to("out") for path in Path("out").rglob("*")}
    shutil.rmtree("out", ignore_errors=True)
    assert rig.client(*line.split()).returncode == 0
    assert left in (set(), {path.relative_to("out") for path in Path("out").rglob("*")})


def test_a_closed_pipe_ends_it_quietly_unless_that_signal_is_ignored(rig):
    arguments = ["export", TF_SAMPLE, "-f", "chrome", "-o", "-"]
    process, log = start(rig, *arguments, stdout=subprocess.PIPE)
    process.stdout.close()
    assert (process.wait(), leftovers(), log.read_text()) == (-signal.SIGPIPE, [], "")
    command = ["env", "--ignore-signal=PIPE", PLANETRACE, *arguments]
    process, log = rig.start("client", command, stdout=subprocess.PIPE)
    process.stdout.close()
    assert (process.wait(), leftovers()) == (1, []) and "Broken pipe" in log.read_text()


def test_under_nohup_a_hangup_changes_nothing(rig):
    command = [
        "env",
        "--ignore-signal=HUP",
        PLANETRACE,
        "merge",
        TF_SAMPLE,
        "/dev/stdin",
        "-o",
        "out",
    ]
    process, _ = rig.start("client", command, stdin=subprocess.PIPE)
    wait_for(lambda: os.listdir("scratch"), "the import")
    process.send_signal(signal.SIGHUP)
    process.communicate(TF_SAMPLE.read_bytes())
    assert (process.returncode, leftovers()) == (0, ["out"])


@pytest.mark.unsanitized
@pytest.mark.parametrize("starter", ["run", "record -o recorded"])
@pytest.mark.parametrize(
    "given", ["", "--ignore-signal=PIPE,XFSZ,INT,HUP --block-signal=TERM,USR1"]
)
def test_a_job_gets_the_signals_that_its_starter_got(starter, given):
    def masks(*prefix):
        command = ["env", "--default-signal", *given.split(), *prefix, "cat", "/proc/self/status"]
        lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        # Signals 32 and 33 belong to the C library.
        found = [line.split() for line in lines if line.startswith(("SigBlk", "SigIgn"))]
        return {name: int(mask, 16) & ~(3 << 31) for name, mask in found}

    assert masks(PLANETRACE, *starter.split(), "--") == masks() != {}


def test_a_job_gets_a_closed_stream_closed():
    assert shell("run -- test ! -e /proc/self/fd/1 >&-").returncode == 0


@pytest.mark.parametrize("line", WRITERS)
def test_a_limit_on_file_size_is_a_reason_and_leaves_nothing(line):
    result = shell(line, "ulimit -f 8")
    assert (result.returncode, leftovers()) == (1, []) and "File too large" in result.stderr


def test_a_full_disk_is_a_reason_and_leaves_nothing(rig):
    disk = SmallDisk(rig, "8k").path
    for line in WRITERS:
        result = shell(line.replace("out/", f"{disk}/out/"))
        assert (result.returncode, os.listdir(disk)) == (1, []), line
        assert "No space left" in result.stderr


@pytest.mark.parametrize(("target", "reason"), [("/dev/full", "No space"), ("&-", "Bad file")])
def test_standard_output_that_takes_nothing_is_a_failure(daemon, monkeypatch, target, reason):
    daemon.job(BEACON_JOB)
    monkeypatch.setenv("PLANETRACE_RUNTIME_DIR", str(daemon.runtime_dir))
    lines = ["--help", "--version", "ps --help", "completion bash", "ps", "ps --json", "doctor"]
    lines += ["run --print-env", f"report {TF_SAMPLE}", f"export {TF_SAMPLE} -f chrome -o t.json"]
    for line in lines:
        result = shell(f"{line} >{target}")
        assert result.returncode == 1 and f"standard output: {reason}" in result.stderr, line
    assert json.loads(Path("t.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    "line", ["export -f chrome", "export -f xspace", "export -f pprof", "report"]
)
def test_a_private_file_stays_private_also_behind_a_link(line):
    os.symlink("real", "link")
    assert shell(f"{line} {TF_SAMPLE} -o link").returncode == 0 and mode_of("real") == 0o644
    for name, mode in (("real", 0o600), ("link", 0o640)):
        os.chmod("real", mode)
        assert shell(f"{line} {TF_SAMPLE} -o {name}").returncode == 0
        assert os.path.islink("link") and mode_of("real") == mode


def test_further_parts_of_a_private_file_are_private():
    Path("t.pb").touch(0o600)
    assert shell("export session -f xspace --max-file-size 100KB -o t.pb").returncode == 0
    assert {mode_of(path) for path in Path().glob("t-part*.pb")} == {0o600}


@needs_root
def test_owner_group_and_acl_are_handed_on_and_no_other_acl_creeps_in():
    def acl(*entries):
        return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)

    # The owner and one other user may read, and the group may not.
    one_reader = acl((1, 6, -1), (2, 4, 61002), (4, 0, -1), (16, 4, -1), (32, 0, -1))
    os.mkdir("out")
    for name in ("out/shared", "out/plain"):
        Path(name).touch(0o640)
        os.chown(name, 61001, 61003)
    try:
        os.setxattr("out/shared", ACL, one_reader)
    except OSError:
        pytest.skip("this file system has no ACLs")
    os.setxattr("out", "system.posix_acl_default", one_reader)
    for name in ("out/shared", "out/plain"):
        assert shell(f"report {TF_SAMPLE} -o {name}").returncode == 0
        info = os.stat(name)
        assert (info.st_uid, info.st_gid, mode_of(name)) == (61001, 61003, 0o640)
    assert os.getxattr("out/shared", ACL) == one_reader and ACL not in os.listxattr("out/plain")


@needs_root
def test_a_group_that_cannot_be_kept_shuts_all_out_and_a_read_only_file_stays():
    powerless = [
        "setpriv",
        "--bounding-set=-all",
        "--clear-groups",
        PLANETRACE,
        "report",
        TF_SAMPLE,
    ]
    Path("theirs").touch(0o640)
    os.chown("theirs", 0, 61003)
    subprocess.run([*powerless, "-o", "theirs"], check=True)
    assert mode_of("theirs") == 0o600
    Path("kept").touch(0o444)
    result = subprocess.run([*powerless, "-o", "kept"], capture_output=True, text=True)
    assert "Permission denied" in result.stderr and os.path.getsize("kept") == 0


def test_dev_stdout_appends_and_gets_nothing_but_the_result():
    Path("log").write_text("first\n")
    os.chmod("log", 0o600)
    assert shell(f"export {TF_SAMPLE} -f chrome -o /dev/stdout >>log").returncode == 0
    first, rest = Path("log").read_text().split("\n", 1)
    assert first == "first" and json.loads(rest)["traceEvents"] and mode_of("log") == 0o600


@pytest.mark.parametrize(
    "line",
    [
        "export session -o gs://bucket/logs",
        "export session -f chrome -o S3://bucket/t.json",
        "export session -o gs:/bucket/logs",
        "report session -o hdfs://node:8020/r.html",
        "report session --baseline s3://bucket/old",
        "report gs://bucket/logs",
        "merge session -o abfss://data@account/run",
        "capture -o gs://bucket/run",
        "capture --logdir=gs://bucket/logs",
        "record --logdir gs://bucket/logs -- touch ran",
        "fetch session --logdir file:///logs",
    ],
)
def test_an_address_is_no_path(line):
    result = shell(line)
    assert result.returncode == 2 and "only local files" in result.stderr, result.stderr
    assert sorted(os.listdir()) == ["scratch", "session"]


def test_a_colon_in_a_local_name_is_no_address():
    assert shell(f"merge {TF_SAMPLE} -o run:1/at:12:30").returncode == 0


def test_a_capture_that_never_began_leaves_none_of_its_folders(rig):
    assert rig.client("capture", "-o", "out/a/b").returncode == 1 and leftovers() == []


def test_long_work_shows_progress_on_a_terminal_alone(rig):
    def export_slowly(stderr):
        """The reader of the output takes its time, so the work is long on any machine."""
        arguments = ["export", "session", "-f", "chrome", "--per-rank", "-o", "ranks"]
        process, log = start(rig, *arguments, environment={"TERM": "xterm"}, **stderr)
        with open("ranks/rank-0.json") as first:
            first.read()
        time.sleep(0.6)
        with open("ranks/rank-1.json") as second:
            second.read()
        assert process.wait() == 0
        return log.read_text()

    os.mkdir("ranks")
    for rank in range(2):
        os.mkfifo(f"ranks/rank-{rank}.json")
    assert "Reading" not in export_slowly({})
    screen, terminal = pty.openpty()
    export_slowly({"stderr": terminal})
    shown = ""
    while select.select([screen], [], [], 0)[0]:
        shown += os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert "% of " in shown and "] Reading session" in shown
    assert shown.rsplit("Reading session", 1)[1].startswith("\x1b[K\r\x1b[K")


@pytest.mark.parametrize("on_terminal", [False, True])
@pytest.mark.parametrize(
    ("tool", "flags"),
    [("squeue", "--slurm-job 7"), ("kubectl", "-l app=a"), ("kubectl", "-l app=a --context c")],
)
def test_a_tool_that_hangs_is_ended_and_named(rig, tool, flags, on_terminal):
    sleep = "exec sleep 600" if on_terminal else "sleep 600 & echo $! >pid; wait"
    Path(tool).write_text(f"#!/bin/sh\necho $$ >pid; {sleep}\n")
    os.chmod(tool, 0o755)
    screen, terminal = pty.openpty()
    command = ["setsid", "-w", *["-c"] * on_terminal, PLANETRACE, "ps", "--timeout", "200ms"]
    path = {"PATH": f"{os.getcwd()}:{os.environ['PATH']}"}
    process, log = rig.start("ps", command + flags.split(), path, stdin=terminal)
    assert process.wait(30) == 1 and f"{tool} did not finish within 400 ms" in log.read_text()
    os.close(screen)
    os.close(terminal)

    def has_ended():
        with contextlib.suppress(OSError):
            return " Z " in Path(f"/proc/{Path('pid').read_text().strip()}/stat").read_text()
        return True

    wait_for(has_ended, "the tool to end")
