"""How a process ended, as a capture and the history tell it."""

import json
import signal
import subprocess
import time

import pytest
from harness import Session, wait_for
from pythons import DEBIAN, SUPPORTED, interpreter, python_job, script
from rig import BUILD, PLANETRACED

# Each child fails in its own way, and the parent prints how they exited.
FAILURES = """
import ctypes, multiprocessing, os, signal, sys, threading, traceback

class Wordy(Exception):
    def __str__(self):
        print("__str__ ran", flush=True)
        return "wordy"

def fail(message):
    raise ValueError(message)

def silent_hook():
    sys.excepthook = lambda *_: print("hook", sys.excepthook.__name__, flush=True)
    fail("silent_hook")

def exiting_hook():
    sys.excepthook = lambda *_: os._exit(7)
    fail("exiting_hook")

def killing_hook():
    sys.excepthook = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    fail("killing_hook")

def chained():
    try:
        try:
            {}["key"]
        except KeyError:
            fail("middle")
    except ValueError as error:
        raise RuntimeError("chained") from error

def printed():
    try:
        fail("printed")
    except ValueError:
        traceback.print_exc()
        sys.exit(5)

def forgiven():
    try:
        try:
            fail("forgiven")
        except ValueError as error:
            sys.last_value = error  # As pytest does.
            sys.exit(5)
    except SystemExit:
        pass

def in_thread():
    thread = threading.Thread(target=fail, args=["in_thread"])
    thread.start()
    thread.join()

def recurse():
    recurse()

def wordy():
    raise Wordy("wordy", Wordy())

def interrupted():
    raise KeyboardInterrupt

def import_failed():
    sys.last_value = ImportError("as PyErr_Print leaves it, with no traceback")
    sys.excepthook(ImportError, sys.last_value, None)

def forked_in_handler():
    try:
        fail("the parent's")
    except ValueError:
        if (pid := os.fork()) == 0:
            os._exit(6)
    print("CASE", "inherited", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), pid, flush=True)

class Subclass(multiprocessing.get_context("fork").Process):
    def run(self):
        fail("subclass")

def main():
    for name, case in {
        "plain": lambda: fail("bad \\udc80 label\\n" + "x" * 5000),
        "exit": lambda: sys.exit(3),
        "_exit": lambda: os._exit(260),
        "crash": lambda: ctypes.string_at(0),
        "exec": lambda: os.execv("/bin/true", ["true"]),
        **{
            function.__name__: function
            for function in (silent_hook, exiting_hook, killing_hook, chained, printed, forgiven,
                             in_thread, recurse, wordy, interrupted, import_failed,
                             forked_in_handler)
        },
    }.items():
        if (pid := os.fork()) == 0:
            return case()
        print("CASE", name, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), pid, flush=True)
    spawned = multiprocessing.get_context("spawn").Process(target=fail, args=["spawned"], name="p")
    handled = multiprocessing.get_context("fork").Process(target=printed)
    for name, process in {"subclass": Subclass(), "spawned": spawned, "handled": handled}.items():
        process.start()
        process.join()
        print("CASE", name, process.exitcode, process.pid, flush=True)

if __name__ == "__main__":
    main()
"""

RANK = """
import os, sys, time

def load_batch():
    print("ok", flush=True)
    time.sleep(60)

def hang_after_raising():
    sys.excepthook = lambda *_: time.sleep(60)
    raise ValueError("bad label")
"""


def how(exit):
    return exit.get("code") if not exit.get("signal") else -exit["signal"]


def without_pids(output):
    return [line.rpartition(" ")[0] if "CASE" in line else line for line in output.splitlines()]


@pytest.mark.parametrize("python", SUPPORTED)
def test_each_way_of_failing_is_told_and_the_job_is_unchanged(rig, python):
    command = [interpreter(python), script(rig, FAILURES)]
    session = rig.record(*command)
    alone = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert without_pids(session.result.stdout) == without_pids(alone.stdout)
    assert alone.stderr in session.result.stderr

    by_pid = {process["pid"]: process.get("exit") for process in reversed(session.processes)}
    exits = {}
    for line in session.result.stdout.splitlines():
        if line.startswith("CASE"):
            _, name, status, pid = line.split()
            exit = exits[name] = by_pid[int(pid)]
            # An older kernel forgets a signal once the parent has waited for the process.
            assert name == "exec" or how(exit) == int(status) or how(exit) is None and status < "0"
    assert exits.pop("exec") is None
    raised = {name: exit["exception"] for name, exit in exits.items() if exit.get("exception")}
    plain = raised.pop("plain")
    assert plain.startswith("ValueError: bad \\udc80 label\nxxx") and len(plain) < 2000
    assert raised.pop("recurse").startswith("RecursionError: ")
    named = ("silent_hook", "exiting_hook", "killing_hook", "printed", "subclass", "spawned")
    assert raised == {
        **{name: f"ValueError: {name}" for name in named},
        "handled": "ValueError: printed",
        "chained": "RuntimeError: chained",
        "wordy": "Wordy: wordy, <Wordy>",
        "interrupted": "KeyboardInterrupt",
    }
    assert exits["spawned"]["traceback"].endswith("line 9, in fail\nValueError: spawned\n")
    chain = exits["chained"]["traceback"]
    assert chain.index("KeyError: 'key'") < chain.index("middle") < chain.index("RuntimeError")
    assert "frames left out" in exits["recurse"]["traceback"]
    assert exits["recurse"]["traceback"].splitlines()[-1].startswith("RecursionError")
    manifest = json.loads((session.folder / "session.json").read_text())
    times = [manifest["start_ns"], exits["plain"]["exception_time_ns"], exits["plain"]["time_ns"]]
    assert sorted(times, key=int) == times and int(times[-1]) < int(manifest["stop_ns"])


@pytest.mark.slow
def test_torch_spawn_catches_the_exception_but_it_is_told(rig):
    python = BUILD / "venv-frameworks/bin/python"
    if not python.exists():
        pytest.skip("no PyTorch: run deploy/setup")
    job = """
    import torch.multiprocessing
    def train(index):
        raise ValueError("bad label")
    if __name__ == "__main__":
        torch.multiprocessing.start_processes(train, start_method="fork")
    """
    exits = [p["exit"] for p in rig.record(python, script(rig, job)).processes]
    (child,) = [exit for exit in exits if exit.get("exception") == "ValueError: bad label"]
    assert child["code"] == 1 and "in train" in child["traceback"]


def rank(daemon, number, **environment):
    ranks = {"RANK": str(number), "WORLD_SIZE": "2", "MASTER_ADDR": "node"}
    return python_job(daemon, DEBIAN, RANK, **ranks, **environment)


def past(daemon):
    session = Session(daemon.rig, daemon.rig.new_path("session"))
    session.exit_code = daemon.client("capture", "--last", "1min", "-o", session.folder).returncode
    return session


def findings(session):
    report = session.rig.client("report", session.folder, "-f", "json")
    return json.loads(report.stdout)["findings"]


def await_end(daemon, job):
    """Leaves it a zombie, whose status every kernel shows."""
    wait_for(lambda: all(p["pid"] != job.process.pid for p in daemon.processes()), "its end")


def test_the_first_to_be_killed_is_named_with_its_last_stack(rig):
    daemon = rig.daemon("--history", "1min")
    victim, culprit = rank(daemon, 0), rank(daemon, 1)
    culprit.do("load_batch()")
    wait_for(lambda: "load_batch" in daemon.client("stacks").stdout, "a sample")
    time.sleep(0.3)
    culprit.process.send_signal(signal.SIGKILL)
    await_end(daemon, culprit)
    victim.process.send_signal(signal.SIGTERM)
    await_end(daemon, victim)
    session = past(daemon)
    assert session.exit_code == 3 and "it was killed by SIGKILL during" in session.reasons
    (died,) = findings(session)
    assert (died["kind"], died["ranks"]) == ("died", [1])
    assert died["summary"].endswith("was killed by SIGKILL")
    evidence = "\n".join(died["evidence"])
    assert "job.py:5 load_batch" in evidence and "followed by rank 0" in evidence

    merged = Session(rig, rig.new_path("merged"))
    rig.client("merge", session.folder, "-o", merged.folder)
    assert findings(merged) == [died]


def test_an_exception_is_told_while_the_process_hangs_in_its_hook(rig):
    daemon = rig.daemon()
    job = rank(daemon, 1)
    job.send("hang_after_raising()")
    wait_for(lambda: "exit" in daemon.processes()[0], "the exception")
    with daemon.capture() as session:
        pass
    (died,) = findings(session)
    assert died["summary"].endswith("raised ValueError: bad label") and died["ranks"] == [1]
    assert "had not ended" in died["evidence"][0] and job.process.poll() is None


def test_an_exception_at_a_prompt_ends_nothing(rig):
    (process,) = rig.record("sh", "-c", f"echo 1/0 | {DEBIAN} -i").processes
    assert process["exit"]["code"] == 0 and not process["exit"].get("exception")


@pytest.mark.parametrize(
    ("listing", "counter"),
    [("0::/job", "job/memory.events"), ("4:memory:/job", "memory/job/memory.oom_control")],
)
def test_one_fresh_kill_in_the_cgroup_explains_one_death(rig, listing, counter):
    root = rig.new_path("root")
    counter = root / "sys/fs/cgroup" / counter
    counter.parent.mkdir(parents=True)
    counter.write_text("oom_kill_disable 0\noom_kill 4\n")
    (root / "proc").mkdir()
    (root / "proc/vmstat").write_text("oom_kill 4\n")
    daemon = rig.daemon("--host-root", root)
    plant = f'mkdir {root}/proc/$$; echo {listing} > {root}/proc/$$/cgroup; exec "$@"'
    command = ["sh", "-c", plant, "sh", DEBIAN, "-c", "input()"]
    jobs = [daemon.job(*command) for _ in range(3)]
    with daemon.capture() as session:
        time.sleep(0.5)  # For a first reading of the host's faults.
        for job in jobs:
            if job is jobs[1]:
                counter.write_text("oom_kill_disable 0\noom_kill 5\n")
                (root / "proc/vmstat").write_text("oom_kill 5\n")
            job.process.send_signal(signal.SIGKILL)
            await_end(daemon, job)
        time.sleep(0.5)
    exits = [process["exit"] for process in session.processes]
    assert [exit["signal"] for exit in exits] == [signal.SIGKILL] * 3
    assert [exit.get("out_of_memory", False) for exit in exits] == [False, True, False]
    assert "killed for lack of memory" in session.reasons
    (died,) = [one for one in findings(session) if "lack of memory" in one["summary"]]
    assert "its host had a fault: out-of-memory kill on host" in died["evidence"][-1]


def test_a_daemon_that_sees_no_pids_has_the_jobs_word_and_guesses_nothing(rig):
    apart = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not make a pid namespace")
    daemon = rig.daemon(command=(*apart, PLANETRACED))
    exits, execs, killed = (rank(daemon, number) for number in range(3))
    with daemon.capture() as session:
        exits.send("sys.exit(9)")
        execs.send("os.execv('/bin/cat', ['cat'])")
        killed.process.kill()
        wait_for(lambda: not daemon.processes(), "their ends")
    exits, execs, killed = sorted(session.processes, key=lambda process: process["rank"])
    assert exits["exit"]["code"] == 9 and "exit" not in execs
    assert how(killed["exit"]) is None and "the kernel did not tell" in killed["reason"]
