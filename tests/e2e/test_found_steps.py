"""Every capture finds the steps and phases of a real PyTorch loop, however it is written.

Importing PyTorch is slow, so the tests share one job. Most run their loop on a thread of its own,
which counts its steps from 0.
"""

import itertools
import subprocess
from pathlib import Path

import pytest
from harness import Job, wait_for
from pythons import interpreter
from reports import rows, view
from rig import AGENT, Rig

LOOPS = Path(__file__).with_name("training_loops.py")
ITERATIONS = 12
PAUSE_PS = 4 * 10**9
PHASES = ["loading", "forward", "backward", "optimizer"]


@pytest.fixture(
    scope="module",
    params=["pypi", *(pytest.param(v, marks=pytest.mark.slow) for v in ("3.10", "3.13"))],
)
def python(request, frameworks_python):
    return frameworks_python if request.param == "pypi" else interpreter(request.param)


@pytest.fixture(scope="module")
def job(python, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("loops")) as rig:
        daemon = rig.daemon()
        job = daemon.job(python, LOOPS, first=["None"])
        job.daemon, job.rig = daemon, rig
        yield job


def capture(job, line, *flags):
    with job.daemon.capture(*flags) as session:
        job.do(line)
    session.expect_complete()
    return session


def steps_of(session):
    return [event for event in session.space.events() if "step_num" in event.stats]


def whole(events):
    return [event for event in events if "cut" not in event.stats]


def numbers_of(steps):
    return [step.stats["step_num"] for step in steps]


def inside(session, step, *names):
    events = [event for name in names for event in session.space.events(name)]
    events = [e for e in events if step.start_ps <= e.start_ps and e.end_ps <= step.end_ps]
    return sorted(events, key=lambda event: event.start_ps)


def test_each_whole_step_holds_one_iteration(job):
    shapes = ["two_classes", "one_class", "alternating", "every_third", "wrapped", "accumulating"]
    for shape in [*shapes, "in_a_mode", "rare_one_first"]:
        session = capture(job, f"on_thread(run, {shape}, {ITERATIONS})", "--torch")
        starts = [event.start_ps for event in session.space.events("iteration")]
        steps = session.space.events("step")
        held = [sum(step.start_ps <= ps < step.end_ps for ps in starts) for step in whole(steps)]
        assert held == [1] * (ITERATIONS - (2 if shape == "rare_one_first" else 1)), shape
        assert all(a.end_ps <= b.start_ps for a, b in itertools.pairwise(steps)), shape
        assert numbers_of(steps) == list(range(1, ITERATIONS + 1)), shape


@pytest.mark.parametrize("closure", [False, True])
def test_a_default_capture_has_each_steps_phases_and_no_operator(job, closure):
    session = capture(job, f"on_thread(train, 6, {closure})")
    assert not any(event.name.startswith("aten::") for event in session.space.events())
    steps = whole(steps_of(session))
    assert numbers_of(steps) == [1, 2, 3, 4, 5]
    for step in steps:
        phases = inside(session, step, *PHASES)
        order = ["loading", "optimizer", "forward", "backward"] if closure else PHASES
        assert [phase.name for phase in phases] == order
        lengths = {phase.name: phase.duration_ps for phase in phases}
        assert all(lengths[name] >= (i + 1) * PAUSE_PS for i, name in enumerate(PHASES[:3]))
        assert step.stats["origin"] == "optimizer"


def test_a_capture_shows_the_step_and_phase_that_a_job_hangs_in(job):
    thread = int(job.do("hang()").split()[-1])
    sessions = {"start and stop": capture(job, "None"), "start": capture(job, "release()")}
    for cut, session in sessions.items():
        [backward] = session.space.events("backward")
        step = steps_of(session)[0]
        assert step.stats["step_num"] == 2 and step.stats["cut"] == backward.stats["cut"] == cut
        lines = session.space.plane("/host:CPU").lines
        assert [line.id for line in lines if step in line.events] == [thread]
    assert [step.stats["cut"] for step in steps_of(session)] == ["start", "exit"]


def test_a_loop_with_no_optimizer_gets_steps_from_its_batches(job):
    session = capture(job, "on_thread(infer, 8)")
    assert steps_of(session) == []
    assert [row["count"] for row in rows(job.rig, "steps", session.folder)] == [8]


@pytest.mark.parametrize(
    ("line", "flags", "origin", "numbers"),
    [
        ("marked, 'train#step_num={}#', 5", [], "marker", range(100, 105)),
        ("marked, 'train#step_num={}#', 5", ["--torch"], "marker", range(100, 105)),
        ("marked, 'iteration {}', 6", [], "numbered_range", range(103, 106)),
        ("marked, 'layer {}', 6", [], None, []),
    ],
)
def test_the_jobs_own_markers_give_its_steps(job, line, flags, origin, numbers):
    steps = steps_of(capture(job, f"on_thread({line})", *flags))
    assert numbers_of(steps) == list(numbers) and whole(steps) == steps
    assert all(step.stats["origin"] == origin for step in steps)


def test_the_profilers_ranges_are_steps_where_there_is_no_optimizer(job):
    session = capture(job, "on_thread(profiled, 4)", "--torch")
    ranges = [e.name for e in session.space.events() if e.name.startswith("ProfilerStep#")]
    steps = whole(steps_of(session))
    assert len(steps) == 4 and ranges == [f"ProfilerStep#{n}" for n in numbers_of(steps)]


def test_a_range_that_was_never_exited_does_not_hide_later_steps(job):
    assert len(whole(steps_of(capture(job, "on_thread(abandon_a_range)")))) >= 2


@pytest.mark.slow
def test_the_job_cannot_tell(job, python):
    plain = subprocess.run([python, LOOPS], input="observe()\n", capture_output=True, text=True)
    with job.daemon.capture():
        seen = job.do("observe()")
    assert "run_backward" in seen and plain.stdout.strip().endswith(seen.strip())


# The main thread's step stays open from here on, and so is in every later capture.
def test_numbers_count_from_the_jobs_start_and_loading_is_reported(job):
    job.do("train(5)")
    session = capture(job, "train(8)")
    steps = steps_of(session)
    assert numbers_of(steps) == list(range(5, 14))
    assert [step.stats.get("cut") for step in steps] == ["start", *[None] * 7, "stop"]
    job.do("train(3)")
    session = capture(job, "[(time.sleep(0), infer(20), first.step()) for _ in range(6)] and None")
    assert numbers_of(whole(steps_of(session))) == list(range(17, 22))
    findings = view(job.rig, "summary", session.folder)["findings"]
    [loading] = [finding for finding in findings if finding["kind"] == "data_loading"]
    assert "DataLoader" in str(loading)


@pytest.mark.slow
def test_a_capture_names_compilations_and_causes_none(job):
    assert job.do("run_compiled(2)").endswith("1")
    with job.daemon.capture() as session:
        assert job.do("run_compiled(2, 2, 3, 3)").endswith("2")
    session.expect_complete()
    [compilation] = session.space.events("compilation")
    assert compilation.stats["compiler"] == "torch.compile"
    assert compilation.stats["function"].startswith("training_loops.py:")
    assert compilation.stats["function"].endswith(" compiled")
    if job.do("torch.__version__").startswith("2.1."):
        return  # It gives no reasons, and torch.compile takes the ranges out of its optimizers.
    assert "size mismatch" in compilation.stats["reason"]
    holding = [len(inside(session, step, "compilation")) for step in whole(steps_of(session))]
    assert holding == [0, 1, 0]


@pytest.mark.slow
def test_an_agent_that_is_loaded_late_counts_from_its_first_capture(daemon, frameworks_python):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process, _ = daemon.rig.start("job", [frameworks_python, LOOPS], daemon.environment, **pipes)
    job = Job(process)
    job.do("train(3)", f"__import__('ctypes').CDLL('{AGENT}')")
    daemon.wait_until_listed(process.pid)
    with daemon.capture() as session:
        job.do("train(20), __import__('gc').collect()")
    steps = steps_of(session)
    assert steps[0].stats["step_num"] == 1 and steps[0].stats["counted_from"] == "capture"
    assert session.space.events("garbage collection")
    job.finish()


WORKERS = """
import os, sys, time, torch

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return os.getpid()

if __name__ == "__main__":
    loaders = [
        iter(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method))
        for method in ("fork", "spawn", "forkserver")
    ]
    workers = [int(next(loader)) for loader in loaders]
    for line in sys.stdin:
        print("ok", eval(line), flush=True)
"""


@pytest.mark.slow
def test_loader_workers_are_sampled_with_their_rank(daemon, frameworks_python):
    path = daemon.rig.new_path("workers.py")
    path.write_text(WORKERS)
    job = daemon.job(frameworks_python, path, first=["None"], RANK="1", WORLD_SIZE="2")
    workers = [int(pid) for pid in job.do("' '.join(map(str, workers))").split()[-3:]]
    wait_for(lambda: set(workers) <= {p["pid"] for p in daemon.processes()}, "the workers")
    with daemon.capture("--rank", "1") as session:
        job.do("[time.sleep(0.25) for _ in torch.utils.data.DataLoader([1, 2])]")
    job.finish()  # A forkserver's workers would outlive a job that is killed.
    session.expect_complete()
    processes = {process["pid"]: process for process in session.processes}
    assert (processes[job.process.pid]["role"], processes[job.process.pid]["rank"]) == ("rank", 1)
    for pid in workers:
        assert (processes[pid]["role"], processes[pid]["rank"]) == ("worker", 1)
        assert int(processes[pid]["samples"]) > 0
