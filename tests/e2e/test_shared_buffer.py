"""Real tracers stop and start inside one buffer, as captures come and go."""

import time
from pathlib import Path

import pytest
from harness import wait_for
from pythons import function_of, interpreter, python_job
from scripted_daemon import (
    BEGIN,
    END,
    NAMES_RELEASED,
    NAMES_RETIRED,
    TRACER_STOPPED,
    WIDE_BEGIN,
    Message,
    ScriptedDaemon,
    Track,
)


@pytest.fixture
def daemon(rig):
    return ScriptedDaemon(rig)


def begins(records, track):
    return [r for r in records if r.type in (BEGIN, WIDE_BEGIN) and r.track == track]


def calls(records, *functions):
    found = [(function_of(record), record.depth) for record in begins(records, Track.PYTHON)]
    return [call for call in found if call[0] in functions]


def state_of(job):
    return Path(f"/proc/{job.process.pid}/stat").read_text().rpartition(") ")[2][0]


WAITING_THREAD = """
    import threading
    arrived, never = threading.Lock(), threading.Lock()
    def waits():
        arrived.release()
        never.acquire()
    def called(): pass
    arrived.acquire(), never.acquire()
    threading.Thread(target=waits, daemon=True).start()
    arrived.acquire()
"""


def test_each_python_run_is_like_the_first(daemon, python):
    job = python_job(daemon, python, WAITING_THREAD)
    daemon.record(0)
    runs, writers = [], set()
    # More runs than the buffer has chunks, so one that kept a chunk would cause drops.
    for serial in range(1, 100):
        daemon.record(serial % 60 + 1, python=1)
        job.do("called()")
        assert daemon.stop(serial % 60 + 1) == []
        job.do("called()")
        records = daemon.drain()
        assert sum(record.type == TRACER_STOPPED for record in records) == 1
        runs.append(sorted(calls(records, "waits", "called")))
        writers |= {record.writer for record in begins(records, Track.PYTHON)}
    assert runs == [[("called", 3), ("waits", 3)]] * 99
    assert len(writers) == 2
    assert daemon.stop(0) == []


def test_a_restart_leaves_the_writer_of_a_thread_that_kept_the_gil_alone(daemon, python):
    text = """
    import ctypes
    read, byte = ctypes.PyDLL(None).read, ctypes.create_string_buffer(1)
    def called(): pass
    def hog():
        print("ok", flush=True)
        read(0, byte, 1)
        called()
    """
    job = python_job(daemon, python, text)
    daemon.record(0)
    daemon.record(1, python=1)
    job.do("hog()")
    wait_for(lambda: state_of(job) == "S", "the job to block")
    writers = []
    for serial in (1, 2, 3):
        records = begins(daemon.drain(), Track.PYTHON)
        writers += [record.writer for record in records if function_of(record) == "hog"]
        daemon.stop(serial)
        daemon.record(serial + 1, python=1)
    first, second, third = writers
    assert first != second == third

    daemon.drain()
    job.do("")
    records = begins(daemon.drain(), Track.PYTHON)
    assert [(r.writer, r.depth) for r in records if function_of(r) == "called"] == [(second, 3)]


def test_python_records_nothing_while_it_is_only_prepared(daemon, python):
    job = python_job(daemon, python, WAITING_THREAD)
    daemon.record(0)
    daemon.record(1, python=1)
    daemon.prepare(2, python=1)
    job.do("called()")
    daemon.stop(1)
    job.do("called()")
    assert len(calls(daemon.drain(), "called")) == 1
    daemon.start(2)
    job.do("called()")
    assert sorted(calls(daemon.drain(), "waits", "called")) == [("called", 3), ("waits", 3)]


def test_python_names_stay_right_as_the_table_turns(daemon, python):
    text = """
    import itertools
    numbers = itertools.count()
    def steady(): abs(1)
    def batch():
        for number in itertools.islice(numbers, 260):
            name = f"new_{number}_" + "x" * 170
            exec(f"def {name}(): steady()\\n{name}()", dict(steady=steady))
    """
    job = python_job(daemon, python, text)
    daemon.record(0, python=1)
    for period in range(4):
        job.do("batch()")
        wait_for(lambda period=period: daemon.get(NAMES_RETIRED) > period, "the next period")
        names = [function_of(record) for record in begins(daemon.drain(), Track.PYTHON)]
        numbers = [int(name.split("_")[1]) for name in names if name.startswith("new_")]
        assert numbers == list(range(260 * period, 260 * (period + 1)))
        assert names.count("steady") == names.count("<built-in> abs") == 260
        daemon.release_names()
    assert daemon.get(NAMES_RELEASED) == 4


def test_a_lasting_note_reaches_a_later_capture_of_that_tracer_alone(daemon):
    daemon.job()
    daemon.record(0, python=1, torch=1)
    daemon.record(1)
    daemon.record(2, python=1)
    daemon.record(3, torch=1)
    assert daemon.stop(1) == []
    assert daemon.stop(2) == ["no Python calls, since the process does not run Python"]
    assert daemon.stop(3) == ["no operators, since the process does not use PyTorch"]
    assert len(daemon.stop(0)) == 2


def test_nvtx_stays_paired_between_captures(daemon):
    job = daemon.job(first=["push before", "pop"])
    daemon.record(0)
    job.do("push outer", "push ends-between")
    daemon.stop(0)
    job.do("pop", "push unrecorded")
    daemon.record(1)
    job.do("pop", "push inner", "pop", "pop")
    records = [(r.name or r.type, r.depth) for r in daemon.drain() if r.track == Track.NVTX]
    between = [("ends-between", 1), (END, 1), (END, 1)]
    assert records == [("outer", 0), *between, ("inner", 1), (END, 1), (END, 0)]


def test_a_new_rank_waits_for_a_second_capture(daemon):
    job = python_job(daemon, interpreter("debian"), "import os\ndef first(): pass")
    daemon.record(0)
    (daemon.runtime_dir / "capturing").touch()
    job.send("os.putenv('RANK', '3'), first()")
    assert daemon.expect(Message.HELLO)["rank"] == "3"
    # Neither another capture's orders nor the answer to an earlier hello lets the job go on.
    daemon.record(2)
    daemon.stop(2)
    daemon.send(Message.IDLE, daemon.last_hello - 1)
    time.sleep(0.1)
    daemon.record(1, python=1)
    daemon.send(Message.IDLE, daemon.last_hello)
    job.await_answer("first()")
    # On a starved machine the job may not wait long enough, and must then say so.
    notes = daemon.stop(1)
    assert len(calls(daemon.drain(), "first")) == 1 or "slow to join" in notes[0]


@pytest.mark.slow
def test_torch_and_steps_follow_the_union(daemon, frameworks_python):
    text = """
    import torch
    weights = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.1)
    def train():
        for _ in range(3):
            weights.relu().sum().backward()
            optimizer.step()
    train()
    """
    job = python_job(daemon, frameworks_python, text)

    def train():
        job.do("train()")
        records = daemon.drain()
        relus = [r for r in begins(records, Track.TORCH) if r.name == "aten::relu"]
        steps = [(record.args[""], record.depth) for record in begins(records, Track.STEPS)]
        return [(record.args.get("shape"), record.depth) for record in relus], steps

    daemon.record(0)
    daemon.record(1, torch=1, training=1)
    assert train() == ([(None, 0)] * 3, [(4, 0), (5, 0), (6, 0)])
    daemon.record(2, torch=1, torch_shapes=1)
    assert train() == ([("(float[3])", 0)] * 3, [(7, 0), (8, 0), (9, 0)])
    daemon.stop(2)
    assert train()[0] == [(None, 0)] * 3
    job.do("(stale := torch.profiler.record_function('stale')).__enter__() and None")
    daemon.stop(1)
    assert train() == ([], [])

    daemon.record(3, torch=1, training=1)
    job.do("(fresh := torch.profiler.record_function('fresh')).__enter__() and None")
    job.do("stale.__exit__(None, None, None)")
    assert train() == ([(None, 1)] * 3, [(16, 0), (17, 0), (18, 0)])
    assert daemon.stop(3) == []
