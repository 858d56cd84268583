"""run, record, ps, capture, doctor, merge and planetraced, as they are typed."""

import concurrent.futures
import json
import os
import pty
import re
import signal
import subprocess

import grpc
import pytest
from cluster import BEACON_JOB, capture_briefly, closed_port, raw_call
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from harness import Session, wait_for
from rig import AGENT, PLANETRACE, PLANETRACED


@pytest.fixture(autouse=True)
def no_other_daemon(monkeypatch, tmp_path):
    monkeypatch.setenv("PLANETRACE_RUNTIME_DIR", "/nonexistent/planetrace")
    monkeypatch.chdir(tmp_path)


def beating_host(rig, name, **environment):
    daemon = rig.tcp_daemon(name)
    daemon.job(BEACON_JOB, first=["beat 300"], **environment)
    return daemon


def listed(result):
    assert result.returncode == 0, result.stderr
    return [host["name"] for host in json.loads(result.stdout)["hosts"]]


def test_run_becomes_its_command(rig):
    process, log = rig.start("run", [PLANETRACE, "run", "--", "sh", "-c", "echo $$; exit 7"])
    assert (process.wait(), log.read_text()) == (7, f"{process.pid}\n")
    assert rig.client("run", "echo", "--print-env", "--", "[a]").stdout == "--print-env -- [a]\n"
    assert rig.client("run", "--", "/nonexistent").returncode == 127


@pytest.mark.unsanitized
def test_run_keeps_the_users_variables(rig):
    theirs = {"LD_PRELOAD": "libm.so.6", "NCCL_PROFILER_PLUGIN": "mine.so", "ASAN_OPTIONS": "a=1"}
    result = rig.client("run", "--print-env", **theirs)
    variables = dict(line.split("=", 1) for line in result.stdout.splitlines())
    assert variables["LD_PRELOAD"] == f"libm.so.6:{AGENT.resolve()}"
    assert variables["CUDA_INJECTION64_PATH"] == str(AGENT.resolve())
    assert variables["ASAN_OPTIONS"] == "a=1:verify_asan_link_order=0"
    assert "NCCL_PROFILER_PLUGIN" not in variables and "mine.so" in result.stderr
    assert rig.client("run", "--print-env", **{**theirs, **variables}).stdout == result.stdout
    assert "PLANETRACE_AGENT" in rig.client("run", "true", PLANETRACE_AGENT="/nonexistent").stderr


def test_record_has_the_first_event_and_passes_failure_on(rig):
    session = rig.record("sh", "-c", f"echo write 50 | {BEACON_JOB}; exit 9")
    assert session.exit_code == 9
    assert len(session.space.events("numbered")) == 50
    session = rig.record("true")
    assert session.exit_code == 1 and "the command used no" in session.reasons
    session = rig.record("/nonexistent")
    assert session.exit_code == 127 and not session.folder.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_record_passes_signals_on(rig, number):
    session = Session(rig, rig.new_path("session"))
    command = [
        "env",
        "--default-signal",
        PLANETRACE,
        "record",
        "-o",
        session.folder,
        "--",
        BEACON_JOB,
    ]

    process, log = rig.start("record", command, stdin=subprocess.PIPE, bufsize=0)
    process.stdin.write(b"write 5\n")
    wait_for(lambda: "ok" in log.read_text(), "the job")
    process.send_signal(number)
    assert process.wait() == 128 + number
    assert len(session.space.events("numbered")) == 5


def test_twins_stay_apart_and_one_daemon_is_captured_once(rig):
    first, second = beating_host(rig, "twin"), beating_host(rig, "twin")
    hosts = f"{first.address},{second.address},{first.address.replace('127.0.0.1', 'localhost')}"
    proxies = dict.fromkeys(
        ["http_proxy", "https_proxy", "grpc_proxy"], f"http://{closed_port(rig)}"
    )
    assert listed(rig.client("ps", hosts, "--json", **proxies)) == ["twin", "twin-2"]
    session = capture_briefly(rig, hosts, no_proxy="", **proxies)
    assert session.exit_code == 0, session.result.stderr
    assert [host["name"] for host in session.hosts] == ["twin", "twin-2"]


def test_hosts_come_from_files_slurm_and_dns(rig, tmp_path):
    a, b, c = (rig.tcp_daemon(name).address for name in "abc")
    (tmp_path / "hosts").write_bytes(f"\ufeff# nodes\r\n\r\n{a} slots=8\r\n".encode())
    (tmp_path / "squeue").write_text(
        '#!/bin/sh\ncase "$*" in *--jobs=7) echo "127.0.0.[1]";; *--jobs=8) echo;; *) exit 1;; esac'
    )
    (tmp_path / "squeue").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    sources = ["--hosts-file", "hosts", "--slurm-job", "7", "--port", b.split(":")[1], "--dns", c]
    assert listed(rig.client("ps", "--json", *sources, **path)) == ["a", "b", "c"]
    assert "pending" in rig.client("ps", "--slurm-job", "8", **path).stderr
    assert rig.client("ps", "--slurm-job", "9; touch hacked", **path).returncode == 1
    assert not (tmp_path / "hacked").exists()


def test_filters_pick_processes(rig):
    hosts = [beating_host(rig, f"h{rank}", RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
    addresses = [host.address for host in hosts]
    assert " 1/2 " in rig.client("ps", *addresses).stdout
    pid = hosts[1].processes()[0]["pid"]
    for flags in (["--rank", "1"], ["--pid", pid, "--command", "beac.n"]):
        session = capture_briefly(rig, *addresses, *flags)
        assert session.exit_code == 0, session.result.stderr
        assert [p["rank"] for p in session.processes if int(p["events"]) > 0] == [1]
        assert "rank 1" in session.result.stdout
    session = capture_briefly(rig, *addresses, "--rank", "1-3,9")
    assert [p["rank"] for p in session.processes] == [1]
    assert session.exit_code == 3 and "no host has rank 2, 3, 9:" in session.result.stderr
    assert capture_briefly(rig, *addresses, "--command", "nobody").exit_code == 1


def test_tables_list_processes_by_rank_whenever_they_started(rig):
    a, b = (rig.tcp_daemon(name) for name in "ab")
    for daemon, rank in [(a, 10), (a, 2), (b, 3), (b, 0)]:
        daemon.job(RANK=str(rank), WORLD_SIZE="11")
    assert re.findall(r"(\d+)/11", rig.client("ps", a.address, b.address).stdout) == [
        "0",
        "2",
        "3",
        "10",
    ]
    table = rig.client("capture", a.address, "-d", "10ms", "-o", rig.new_path("session")).stdout
    assert re.findall(r"rank (\d+)", table) == ["2", "10"]


def test_merge_keeps_clocks_and_counts_a_host_once(rig):
    first, second = (capture_briefly(rig, beating_host(rig, name).address) for name in "ab")
    merged = Session(rig, rig.new_path("merged"))
    inputs = [first.folder, second.folder, first.folder]
    assert rig.client("merge", *inputs, "-o", merged.folder).returncode == 0
    for host, source in zip(merged.hosts, (first, second), strict=True):
        clock = source.hosts[0]["clock"]
        assert host["clock"]["offset_ns"] == clock["offset_ns"]
        assert host["clock"]["error_bound_ns"] == clock["wall_error_bound_ns"] != "0"
    beacons = [len(session.space.events("beacon")) for session in (first, second, merged)]
    assert beacons[0] + beacons[1] == beacons[2] > 0


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("capture -d 2M", "unclear"),
        ("capture -d 0", "more than 0"),
        ("capture --at 2001-01-01T00:00:00Z", "has passed"),
        ("capture --at soon", "not a time"),
        ("capture --at 23:59:59 --delay 1s", "not both"),
        ("capture --rank 3-1", "--rank"),
        ("capture --command (", "regular expression"),
        ("ps gpu[0-99999999]", "limit"),
        ("ps ,", "empty"),
        ("run", "needs a command"),
        ("record", "CMD"),
        ("fetch a b", "one"),
    ],
)
def test_wrong_usage_is_explained(rig, tmp_path, arguments, hint):
    result = rig.client(*arguments.split())
    assert (result.returncode, hint in result.stderr) == (2, True), result.stderr
    assert not list(tmp_path.iterdir())


def test_a_session_is_never_overwritten_nor_left_empty(rig, tmp_path):
    daemon = beating_host(rig, "a")
    session = capture_briefly(rig, daemon.address)
    before = (session.folder / "session.json").read_bytes()
    assert "never overwritten" in rig.client("capture", daemon.address, "-o", session.folder).stderr
    assert (session.folder / "session.json").read_bytes() == before
    failed = capture_briefly(rig)
    assert failed.exit_code == 1 and "start planetraced" in failed.result.stderr
    assert not failed.folder.exists()

    command = [PLANETRACE, "capture", daemon.address, "--delay", "9s", "-o", "never"]
    process, log = rig.start("capture", command)
    wait_for(lambda: "Waiting" in log.read_text(), "the wait")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 1 and not (tmp_path / "never").exists()
    assert capture_briefly(rig, daemon.address).exit_code == 0


def test_progress_is_live_only_on_a_terminal(rig):
    daemon = beating_host(rig, "node\x1b[2J")
    assert "\x1b" not in capture_briefly(rig, daemon.address).result.stderr
    screen, terminal = pty.openpty()
    command = [PLANETRACE, "capture", daemon.address, "-d", "500ms", "-o", "live"]
    process, _ = rig.start("capture", command, {"TERM": "xterm"}, stderr=terminal)
    assert process.wait() == 0
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert "of 0.5 s" in shown and "\x1b[J" in shown and "\x1b[2J" not in shown


def test_doctor_names_the_cure(rig, daemon):
    result = rig.client("doctor")
    assert result.returncode == 1 and "start planetraced" in result.stdout
    result = daemon.client("doctor", CUDA_INJECTION64_PATH="other.so")
    assert result.returncode == 3
    assert "planetrace run" in result.stdout and "other.so" in result.stdout
    job = daemon.job(BEACON_JOB)
    result = daemon.client("doctor", "--all")
    assert result.returncode == 0 and f"pid {job.process.pid}" in result.stdout


def test_two_daemons_share_no_folder_or_port(rig, tmp_path):
    first = rig.tcp_daemon("a")
    own = ["--runtime-dir", first.runtime_dir / "second"]
    for flags, hint in [
        (["--runtime-dir", first.runtime_dir], "its own --runtime-dir"),
        ([*own, "--spool-dir", first.runtime_dir / "spool"], "its own --spool-dir"),
        ([*own, "--listen", first.address], "Address already in use"),
    ]:
        result = subprocess.run([PLANETRACED, *flags], capture_output=True, text=True, timeout=30)
        assert (result.returncode, hint in result.stderr) == (1, True), result.stderr
    assert first.client("ps").returncode == 0
    first.process.terminate()
    assert first.process.wait() == 0 and not (first.runtime_dir / "client.sock").exists()


def test_health_reflection_and_the_message_limit(rig):
    daemon = rig.tcp_daemon("a")
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.SERVING
        assert "planetrace.v1.Profiler" in ProtoReflectionDescriptorDatabase(channel).get_services()
    with pytest.raises(grpc.RpcError) as refused:
        raw_call(rig, daemon, "ListProcesses")(bytes(2 << 20))
    assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_newer_protocol_is_explained_both_ways(rig, daemon):
    version_2 = b"\x08\x02"
    with pytest.raises(grpc.RpcError, match="upgrade the daemon"):
        raw_call(rig, daemon, "Prepare")(version_2)

    newer = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    methods = {"ListProcesses": grpc.unary_unary_rpc_method_handler(lambda *_: version_2)}
    service = grpc.method_handlers_generic_handler("planetrace.v1.Profiler", methods)
    newer.add_generic_rpc_handlers([service])
    address = f"127.0.0.1:{newer.add_insecure_port('127.0.0.1:0')}"
    newer.start()
    rig.callback(newer.stop, None)
    assert "upgrade the client" in rig.client("ps", address).stderr
    assert "protocol" in capture_briefly(rig, address).result.stderr
