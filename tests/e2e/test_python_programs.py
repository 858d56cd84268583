"""Any Python program and its children can be captured, and behave as they did."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import wait_for
from pythons import (
    DEBIAN,
    build_library,
    call_paths,
    minor_version,
    python_job,
    script,
)
from rig import AGENT, FAKES, PLANETRACE, Job


def test_idle_children_are_listed_with_the_ranks_that_they_give_themselves(daemon, rig, python):
    text = """
    import multiprocessing, os, sys

    def task():
        pass

    def serve(rank, pipe):
        os.environ.update(RANK=str(rank), WORLD_SIZE="3")
        pipe.send(os.getpid())
        while pipe.recv():
            pipe.send(task())

    if __name__ == "__main__":
        pipes = []
        for rank, method in enumerate(["fork", "spawn", "forkserver"]):
            ours, theirs = multiprocessing.Pipe()
            context = multiprocessing.get_context(method)
            context.Process(target=serve, args=(rank, theirs), daemon=True).start()
            pipes.append(ours)
        for line in sys.stdin:
            print("ok", eval(line), flush=True)
    """

    def ranks():
        return {process["pid"]: process["rank"] for process in daemon.processes()}

    job = daemon.job(python, script(rig, text))
    pids = eval(job.do("[pipe.recv() for pipe in pipes]"))
    try:
        wait_for(lambda: [ranks().get(pid) for pid in pids] == [0, 1, 2], "the three ranks")
        with daemon.capture("--python") as session:
            job.do("[(pipe.send(True), pipe.recv()) for pipe in pipes]")
        session.expect_complete()
        assert call_paths(session, "serve")["serve/task"] == 3
    finally:
        job.finish()


def test_a_child_forked_in_mid_capture_has_its_own_calls(rig, python):
    text = """
    import os

    def in_child():
        pass

    def forks():
        if (child := os.fork()) == 0:
            in_child()
            os._exit(0)
        os.waitpid(child, 0)

    forks()
    """
    session = rig.record(python, script(rig, text), flags=["--python"])
    session.expect_complete()
    assert len(session.processes) == 2
    paths = call_paths(session, "forks")
    assert (paths["forks"], paths["forks/in_child"], paths["forks/<built-in> waitpid"]) == (2, 1, 1)


def run_both_ways(daemon, command, **environment):
    """Returns what the command printed, which must be the same with and without the agent."""
    environment = {**os.environ, **daemon.environment, **environment}
    plain, traced = (
        subprocess.run([*prefix, *command], env=environment, capture_output=True, text=True)
        for prefix in ([], [PLANETRACE, "run", "--"])
    )
    assert (traced.returncode, traced.stdout, traced.stderr) == (0, plain.stdout, plain.stderr)
    return traced.stdout


def test_fork_warns_of_the_jobs_threads_and_not_of_the_agents(daemon, rig, python):
    text = """
    import os, threading, warnings

    def warnings_of(fork):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            filters = list(warnings.filters)
            if fork() == 0:
                os._exit(warnings.filters != filters)
            assert os.wait()[1] == 0 and warnings.filters == filters
        return len(caught)

    print(warnings_of(os.fork), warnings_of(lambda: os.forkpty()[0]))
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    print(warnings_of(os.fork))
    """
    printed = run_both_ways(daemon, [python, script(rig, text)])
    assert printed.split() == ["0", "0", str(int(minor_version(python) >= 12))]
    # Here the warnings module has not been imported.
    run_both_ways(daemon, [python, "-Sc", "import os; os.fork() and os.wait()"])


def test_the_jobs_own_site_path_and_preload_keep_working(daemon, rig, python):
    (rig.folder / "sitecustomize.py").write_text("print('customized')")
    library = build_library(rig, "libanswer.so", b"int answer(void) { return 42; }")
    text = """
    import sys
    print(sorted(sys.modules), sys.path, sys.flags)
    import ctypes
    print(ctypes.CDLL(None).answer())
    """
    command = [python, "-X", "dev", script(rig, text)]
    printed = run_both_ways(daemon, command, PYTHONPATH=str(rig.folder), LD_PRELOAD=str(library))
    assert printed.startswith("customized\n") and printed.endswith("\n42\n")


def test_an_isolated_interpreter_can_be_captured(rig, python):
    session = rig.record(python, "-ISc", "def f(): pass\nf()", flags=["--python"])
    assert call_paths(session, "f") == {"f": 1}


def test_shells_and_other_programs_keep_their_one_thread(daemon, rig):
    text = """
    import os, subprocess

    def count_threads():
        print(len(os.listdir("/proc/self/task")), flush=True)

    subprocess.run("ls /proc/$$/task | wc -l; ls /proc/self/task | wc -l", shell=True)
    subprocess.run("true", preexec_fn=count_threads)
    """
    assert run_both_ways(daemon, [DEBIAN, script(rig, text)]).split() == ["1", "1", "1"]


def test_an_agent_that_is_loaded_late_still_traces(daemon, rig, python):
    text = f"""
    import ctypes, sys
    ctypes.CDLL({str(AGENT)!r})

    def f():
        pass

    for line in sys.stdin:
        print("ok", f(), flush=True)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    job = Job(rig.start("job", [python, script(rig, text)], daemon.environment, **pipes)[0])
    daemon.wait_until_listed(job.process.pid)
    with daemon.capture("--python") as session:
        job.do("")
        job.finish()
    session.expect_complete()
    assert call_paths(session, "f") == {"f": 1}


def test_a_program_that_starts_in_mid_capture_joins_it(daemon, python):
    python_job(daemon, DEBIAN)
    with daemon.capture("--python") as session:
        job = python_job(daemon, python, "import time\ndef f(): time.sleep(0.5)")
        wait_for(lambda: len(daemon.processes()) == 2, "both")
        job.do("f()")
    session.expect_complete()
    assert call_paths(session, "f")["f"] == 1


def test_python_that_is_loaded_in_mid_capture_is_traced_once_all_captures_have_ended(daemon):
    library = next(Path("/usr/lib").glob("*/libpython3.*.so.1"), None)
    if library is None:
        pytest.skip("there is no shared libpython")
    job = daemon.cuda_job()
    with daemon.capture("--python") as outer:
        job.do(f"load-framework {os.path.relpath(library, FAKES.resolve() / 'frameworks')}")
        with daemon.capture("--python") as inner:
            pass
    with daemon.capture("--python") as later:
        pass
    for session in (inner, outer):
        assert "once every capture with --python has ended" in session.reasons
    assert "loaded in mid-capture" not in later.reasons
