"""`planetrace why` on real processes. tests/client has its choices and its text."""

import concurrent.futures
import json
import signal
import subprocess
import threading
import time

import grpc
import pytest
from cluster import closed_port
from harness import wait_for
from pythons import DEBIAN, python_job, script
from reports import report
from rig import PLANETRACE, ROOT

PACKAGE = str(ROOT / "tracer/python/package")
JOB = """
import ctypes, itertools, threading, time
import planetrace

numbers = itertools.count()

def refresh_credentials():
    time.sleep(1.5)

def train(count, seconds=0.02, stall_at=None):
    for number in itertools.islice(numbers, count):
        with planetrace.step(number):
            time.sleep(seconds)
            if number == stall_at:
                refresh_credentials()

def start_native_thread(name):
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
    libc.pthread_setname_np(thread, name)

def go_on(seconds=0.02):
    threading.Thread(target=train, args=(10**6, seconds), daemon=True).start()
"""


def start_job(daemon, **environment):
    return python_job(daemon, DEBIAN, JOB, PYTHONPATH=PACKAGE, **environment)


def await_recording(job):
    wait_for(lambda: job.do("planetrace.enabled(planetrace.COARSE)") == "True", "the history")


def why(client, *arguments, exit_code=0):
    result = client.client("why", *arguments, "--format", "json")
    assert result.returncode == exit_code, result.stderr
    return json.loads(result.stdout), result.stderr


def start_ranks(rig, daemons):
    """The example job, in which rank 2 is slow, with its four ranks spread over the daemons."""
    meeting = daemons[0].runtime_dir / "ranks.sock"
    for rank in range(4):
        command = [DEBIAN, "-B", ROOT / "docs/examples/train.py", meeting, "1000"]
        daemon = daemons[rank * len(daemons) // 4]
        daemon.job(*command, RANK=str(rank), WORLD_SIZE="4", PYTHONPATH=PACKAGE)


def test_a_death_is_found_with_no_process_left_and_the_session_says_the_same(rig):
    daemon = rig.daemon("--history", "1min")
    job = start_job(daemon, RANK="0", WORLD_SIZE="1")
    await_recording(job)
    job.do("train(5)")
    job.process.kill()
    job.process.wait()
    wait_for(lambda: not daemon.processes(), "the daemon to notice")
    folder = rig.new_path("evidence")
    answer, log = why(daemon, "-o", folder, exit_code=3)  # It may have lost its last events.
    assert (answer["findings"][0]["kind"], answer["findings"][0]["ranks"]) == ("died", [0])
    assert "Reading the history" in log and "Recording" not in log
    assert answer == json.loads(report(rig, folder, "--format", "json", exit_code=3))
    assert answer == why(rig, folder, exit_code=3)[0]
    text = rig.client("why", folder).stdout
    assert text.startswith(answer["findings"][0]["summary"][:40]) and "SIGKILL" in text
    assert rig.client("why", folder, "-f", "csv").stdout == report(
        rig, folder, "-f", "csv", exit_code=3
    )
    assert "<html" in rig.client("why", folder, "-f", "html").stdout.lower()
    assert rig.client("why", folder, "-d", "1s").returncode == 2
    assert daemon.client("why", "-o", folder).returncode == 1
    assert answer == why(rig, folder, exit_code=3)[0]


def test_with_nothing_to_look_at_it_gives_the_reason_and_the_cure(rig):
    folder = rig.new_path("evidence")
    results = {
        "start planetraced": rig.client("why", PLANETRACE_RUNTIME_DIR=str(rig.new_path("none"))),
        "keeps no history": rig.daemon().client("why", "-o", folder),
        "no process is connected": rig.daemon("--history", "1min").client("why", "-o", folder),
    }
    for reason, result in results.items():
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        assert reason in result.stderr and "planetrace run" in result.stderr
    assert not folder.exists()
    assert rig.client("why", rig.new_path("no-such-session")).returncode == 1
    assert rig.client("why", "-d", "0s").returncode == 2


def test_when_no_named_host_answers_it_points_to_doctor(rig):
    result = rig.client("why", closed_port(rig))
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert "no host answers. `planetrace doctor`" in result.stderr
    assert "planetrace run" not in result.stderr


def test_a_job_that_ended_well_is_found_by_its_pid(rig):
    daemon = rig.daemon("--history", "1min")
    job = start_job(daemon)
    await_recording(job)
    job.do("train(12)")
    job.process.stdin.close()
    assert job.process.wait() == 0
    wait_for(lambda: not daemon.processes(), "the daemon to notice")
    folder = rig.new_path("evidence")
    answer, log = why(daemon, "--pid", job.process.pid, "-o", folder)
    assert answer["step_time"][0]["count"] == 12 and "Recording" not in log
    assert sorted(path.name for path in folder.iterdir()) == ["host-0.chunks", "session.json"]


@pytest.mark.slow
def test_a_pid_that_is_nowhere_does_not_cost_the_answer_for_another(rig):
    daemon = rig.daemon("--history", "1min")
    job = start_job(daemon)
    await_recording(job)
    job.do("train(12)")
    folder = rig.new_path("evidence")
    absent = 2**22 + 1  # No pid is that high.
    job.process.stdin.close()
    job.process.wait()
    wait_for(lambda: not daemon.processes(), "the daemon to notice")
    answer, _ = why(daemon, "--pid", f"{job.process.pid},{absent}", "-o", folder, exit_code=3)
    assert answer["step_time"][0]["count"] == 12
    assert (folder / "session.json").exists()


def test_a_folder_with_a_damaged_trace_is_no_host(rig):
    folder = rig.new_path("work") / "localhost"
    folder.mkdir(parents=True)
    (folder / "rank0.json").write_text('{"traceEvents": [{')
    command = [PLANETRACE, "why", folder.name]
    result = subprocess.run(command, cwd=folder.parent, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and "rank0.json" in result.stderr


def test_ctrl_c_ends_the_look_and_leaves_nothing(rig):
    daemon = rig.daemon()
    start_job(daemon).do("go_on(30)")
    scratch = rig.new_path("tmp")
    scratch.mkdir()
    environment = {**daemon.environment, "TMPDIR": str(scratch)}
    process, log = rig.start("why", [PLANETRACE, "why"], environment)
    wait_for(lambda: "Recording 1 process" in log.read_text(), "the look")
    assert list(scratch.iterdir())
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0, log.read_text()
    assert "Looked at:" in log.read_text()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("command", ["why", "why --detail suspects", "stacks"])
def test_ctrl_c_during_a_look_at_the_past_leaves_no_capture_on_the_daemon(rig, command):
    daemon = rig.tcp_daemon("node", "--history", "1min")
    start_job(daemon)
    channel = rig.enter_context(grpc.insecure_channel(daemon.address))
    is_reading, is_over = threading.Event(), threading.Event()

    class StallsDownloads(grpc.GenericRpcHandler):
        def service(self, call):
            def forward(requests, _):
                if call.method.endswith("/Read"):
                    is_reading.set()
                    is_over.wait()
                else:
                    yield from channel.stream_stream(call.method)(requests)

            return grpc.stream_stream_rpc_method_handler(forward)

    proxy = grpc.server(concurrent.futures.ThreadPoolExecutor(8), [StallsDownloads()])
    address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
    proxy.start()
    rig.callback(proxy.stop, None)
    rig.callback(is_over.set)
    process, log = rig.start("why", [PLANETRACE, *command.split(), address], {})
    wait_for(is_reading.is_set, "the download")
    assert list(daemon.runtime_dir.rglob("*.chunks"))
    process.send_signal(signal.SIGINT)
    assert process.wait() == -signal.SIGINT, log.read_text()
    assert not list(daemon.runtime_dir.rglob("*.chunks"))


def test_the_answer_from_the_history_stands_if_the_look_is_given_up(rig):
    daemon = rig.daemon("--history", "1min")
    job = start_job(daemon)
    await_recording(job)
    job.do("train(5)")
    folder = rig.new_path("evidence")
    process, log = rig.start("why", [PLANETRACE, "why", "-o", folder], daemon.environment)
    wait_for(lambda: "Recording 1 process" in log.read_text(), "the look")
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        process.send_signal(signal.SIGINT)
        wait_for(lambda: "Stopping" in log.read_text(), "the first Ctrl-C")
        process.send_signal(signal.SIGINT)
        time.sleep(0.3)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert process.wait() == 3, log.read_text()
    assert "the look from now on: interrupted" in log.read_text()
    assert json.loads(report(rig, folder, "-f", "json"))["step_time"][0]["count"] == 5


def test_hosts_with_and_without_a_history_are_judged_together(rig):
    daemons = [rig.tcp_daemon("old", "--history", "1min"), rig.tcp_daemon("new")]
    start_ranks(rig, daemons)
    lost = closed_port(rig)
    folder = rig.new_path("evidence")
    answer, _ = why(rig, *(daemon.address for daemon in daemons), lost, "-o", folder, exit_code=3)
    first = answer["findings"][0]
    assert (first["kind"], first["ranks"], first["host"]) == ("straggler", [2], "new")
    assert "read_shard" in first["summary"]
    assert [host["status"] for host in answer["hosts"]].count("complete") == 2
    assert len(answer["missing"]) == 1
    text = report(rig, folder, exit_code=3)
    parts = ["Where a step goes", "Findings", "Mending it", "Advice:", "Not checked:", "\nHosts"]
    assert sorted(parts, key=text.index) == parts


@pytest.mark.slow
@pytest.mark.parametrize("beside_host_without_history", [False, True])
def test_a_past_stall_is_found(rig, beside_host_without_history):
    daemons = [rig.tcp_daemon("a", "--history", "1min")]
    job = start_job(daemons[0])
    await_recording(job)
    job.do("train(250, stall_at=50)")
    if beside_host_without_history:
        daemons.append(rig.tcp_daemon("b"))
        start_job(daemons[1]).do("go_on()")
    job.process.stdin.write(b"train(10**6)\n")
    answer, log = why(rig, *(daemon.address for daemon in daemons))
    stalls = [finding for finding in answer["findings"] if finding["kind"] == "slow_steps"]
    assert "refresh_credentials" in json.dumps(stalls)
    assert ("Recording" in log) == beside_host_without_history


@pytest.mark.slow
def test_a_young_history_gets_a_look_too(rig):
    daemon = rig.daemon("--history", "1min")
    start_ranks(rig, [daemon])
    answer, log = why(daemon)
    assert "The history holds" in log and "Recording 4 processes" in log
    assert answer["findings"][0]["ranks"] == [2]


@pytest.mark.slow
def test_long_steps_get_a_longer_look(rig):
    daemon = rig.daemon()
    start_job(daemon).do("go_on(1.2)")
    answer, _ = why(daemon)
    assert 10 <= answer["step_time"][0]["count"] < 20


@pytest.mark.slow
def test_a_hung_job_is_not_waited_for(rig):
    daemon = rig.daemon()
    start_job(daemon).do("go_on(10**4)")
    answer, _ = why(daemon)
    assert answer["duration_ns"] < 30e9


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--history", "1min"), None])
def test_a_process_with_no_agent_is_read_from_outside(rig, flags):
    path = script(rig, "import time\nprint(flush=True)\ntime.sleep(100)")
    process, _ = rig.start("job", [DEBIAN, path], stdout=subprocess.PIPE)
    process.stdout.readline()
    client, alone = (rig, ["--no-daemon"]) if flags is None else (rig.daemon(*flags), [])
    answer, _ = why(client, "--pid", process.pid, *alone)
    assert [row["pid"] for row in answer["processes"]] == [process.pid]
    assert answer["samples"] > 0


@pytest.mark.slow
def test_a_job_with_threads_of_the_cuda_driver_gets_a_look_beside_its_history(rig):
    daemon = rig.daemon("--history", "1min")
    job = start_job(daemon)
    await_recording(job)
    job.do("start_native_thread(b'cuda-EvtHandlr')")  # Only that stands in for the driver.
    job.do("train(550)", "go_on()")  # With under 10 s of steps, it looks for that reason.
    answer, log = why(daemon)
    assert "uses a GPU" in log and "Recording 1 process on 1 host for 3 s" in log
    assert answer["step_time"][0]["count"] > 550
