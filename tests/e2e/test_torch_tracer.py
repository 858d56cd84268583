"""`--torch`, on real PyTorch: PyPI's newest, and two older builds from conda-forge."""

import collections
import itertools
import json
import subprocess
from pathlib import Path

import pytest
from harness import wait_for
from pythons import call_paths, interpreter, python_job, script, with_parents
from rig import PLANETRACE, ROOT
from xprof_tools import XProfRun

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(params=["pypi", "3.10", "3.13"], ids=["pypi", "2.1", "2.8"])
def python(request, frameworks_python):
    return frameworks_python if request.param == "pypi" else interpreter(request.param)


MODEL = """
    import threading
    import torch

    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(steps, optimizer=optimizer):
        for _ in range(steps):
            with torch.profiler.record_function("forward"):
                loss = model(torch.ones(2, 4)).relu().sum()
            loss.backward()
            optimizer.step()

    def on_thread(function):
        thread = threading.Thread(target=function)
        thread.start()
        thread.join()
"""


def lines_with(session, name):
    lines = session.space.plane("/host:CPU").lines
    return [line for line in lines if any(event.name == name for event in line.events)]


def test_record_has_operators_links_and_steps_from_the_import_on(rig, python):
    session = rig.record(python, script(rig, MODEL + "\n    train(4)"), flags=["--torch"])
    session.expect_complete()
    events = session.space.events
    assert len(events("aten::uniform_")) == 2
    [line] = lines_with(session, "aten::addmm")
    parents = [
        [p.name for p in outer] for e, outer in with_parents(line) if e.name == "aten::addmm"
    ]
    assert parents == [["forward", "aten::linear"]] + [["step", "forward", "aten::linear"]] * 3
    assert not any("shape" in event.stats for event in events())

    sources = [event for event in events() if "_p" in event.stats]
    forward_of = {event.stats["_p"]: event for event in sources}
    assert len(forward_of) == len(sources)
    pairs = collections.Counter()
    for backward in (event for event in events() if "forward_thread" in event.stats):
        forward = forward_of[backward.stats["_c"]]
        assert forward.stats["sequence_nr"] == backward.stats["sequence_nr"]
        assert forward.stats["torch_thread"] == backward.stats["forward_thread"]
        pairs[forward.name, backward.name] += 1
    assert pairs == {
        ("aten::t", "TBackward0"): 4,
        ("aten::addmm", "AddmmBackward0"): 4,
        ("aten::relu", "ReluBackward0"): 4,
        ("aten::sum", "SumBackward0"): 4,
    }

    steps, optimizer_steps = events("step"), events("Optimizer.step#SGD.step")
    assert [step.stats["step_num"] for step in steps] == [1, 2, 3, 4]
    for step, (before, last) in zip(steps, itertools.pairwise(optimizer_steps), strict=False):
        assert before.end_ps <= step.start_ps < last.start_ps < last.end_ps <= step.end_ps

    logdir = rig.new_path("logs")
    assert rig.client("export", session.folder, "--format", "xprof", "-o", logdir).returncode == 0
    rows = XProfRun(logdir).table("framework_op_stats")
    assert [row["occurrences"] for row in rows if row["type"] == "addmm"] == [4]


def test_a_running_job_is_captured_again_and_again(daemon, python):
    text = """
    import ctypes

    class Wrapper(torch.optim.Optimizer):
        def __init__(self):
            super().__init__(model.parameters(), {})

        def step(self):
            optimizer.step()

    class Watched(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            seen.append(str(function))

    class Many(torch.autograd.Function):
        @staticmethod
        def forward(context, *tensors):
            return tensors[0]

    def watch():
        seen.clear()
        sizes = {"dispatch_sizes_strides_policy": "sizes"}
        torch.ops.aten._assert_async(torch.Tensor._make_wrapper_subclass(Watched, (5,), **sizes))
        return seen

    def shapes():
        torch.ones(1, 2, 3, 4, 5, 6, dtype=torch.bfloat16).mul(torch.tensor(2, dtype=torch.int32))
        torch.nn.functional.linear(torch.ones(0, 7).double(), torch.ones(9, 7).double())
        torch.ones([1] * 64).clone()
        Many.apply(*[torch.ones(1)] * 1000)

    def with_profiler():
        with torch.profiler.profile() as profile:
            train(2)
        return sum(event.name == "aten::addmm" for event in profile.events())

    def has_callback():
        library = ctypes.CDLL(torch._C.__file__)
        return library._ZN2at18hasGlobalCallbacksEv() & 1

    seen = []
    wrapper = Wrapper()
    train(1, wrapper)
    """
    job = python_job(daemon, python, MODEL + text)
    assert "to be checked" in daemon.client("doctor", "--all").stdout
    with daemon.capture("--torch", "--python") as session:
        assert job.do("has_callback()") == "1"
        job.do("train(3, wrapper)", "on_thread(lambda: torch.ones(3).neg())")
    session.expect_complete()
    assert job.do("has_callback()") == "0"
    assert "which --torch can trace" in daemon.client("doctor", "--all").stdout
    steps = [(e.stats["step_num"], e.stats.get("cut")) for e in session.space.events("step")]
    assert steps == [(1, "start"), (2, None), (3, None), (4, "stop")]
    assert (
        len(session.space.events("aten::neg")) == 1 and len(lines_with(session, "aten::ones")) == 2
    )
    assert call_paths(session, "train")["train/backward"] == 3

    dispatched = job.do("watch()")
    with daemon.capture("--torch-shapes") as session:
        job.do("shapes()")
        assert job.do("watch()") == dispatched
    session.expect_complete()
    shape_of = {event.name: event.stats.get("shape") for event in session.space.events()}
    assert shape_of["aten::mul"] == "(bfloat16[1,2,3,4,5,6];int32[])"
    assert shape_of["aten::linear"] == "(double[0,7];double[9,7])"
    assert shape_of["aten::clone"] == f"(float[{','.join('1' * 64)}])"
    assert shape_of["Many"].endswith(";float[1];...)")
    assert shape_of["aten::ones"] is None

    with daemon.capture("--torch") as session:
        assert job.do("with_profiler()") == "2"
    assert len(session.space.events("aten::addmm")) == 2

    with daemon.capture("--torch") as session:
        job.do("train(1)")
        job.finish()
    session.expect_complete()


def test_the_jobs_own_steps_replace_the_optimizers(rig, frameworks_python):
    text = """
    import planetrace

    for number in (100, 101, 102):
        with planetrace.step(number):
            train(1)
    """
    path = str(ROOT / "tracer/python/package")
    session = rig.record(
        frameworks_python, script(rig, MODEL + text), flags=["--torch"], PYTHONPATH=path
    )
    numbers = [e.stats["step_num"] for e in session.space.events() if "step_num" in e.stats]
    assert numbers == [100, 101, 102]


def torchrun(python, folder, steps, *flags):
    """In a network of its own, since its store listens on every interface."""
    folder.mkdir()
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    launcher = [python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    job = [Path(__file__).with_name("ddp_job.py"), folder, str(steps), *flags]
    return [*isolated, "env", "GLOO_SOCKET_IFNAME=lo", *launcher, "--master-addr=127.0.0.1", *job]


def losses(folder, rank):
    path = folder / f"{rank}.losses"
    return path.read_text().split() if path.exists() else []


def test_a_profiler_with_stacks_that_stops_in_mid_capture_is_left_whole(daemon, python):
    text = MODEL + "\n    profiler = torch.profiler.profile(with_stack=True)"
    job = python_job(daemon, python, text)
    job.do("profiler.start()")
    with daemon.capture("--python") as session:
        job.do("train(2)", "profiler.stop()", "train(200)")
    assert job.do("train(2) or __import__('sys').getprofile()") == "None"
    assert session.exit_code == 0 or "with_stack" in session.reasons
    job.finish()


def test_a_capture_does_not_recompile_code_that_has_scopes(daemon, frameworks_python):
    text = """
    import planetrace, torch

    graphs = []

    @planetrace.scope
    def layer(x):
        planetrace.counter("sum", x.sum())
        return x * 2

    @planetrace.scope("outside")
    @torch.compile(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def model(x):
        with planetrace.scope("inside", n=1):
            return layer(x) + 1
    """
    job = python_job(
        daemon, frameworks_python, text, PYTHONPATH=str(ROOT / "tracer/python/package")
    )
    run = "model(torch.ones(2)).sum().item(), len(graphs)"
    assert job.do(run) == "(6.0, 1)"
    with daemon.capture() as session:
        assert job.do(run) == "(6.0, 1)"
        assert job.do("torch._dynamo.reset()", run) == "(6.0, 2)"
    assert len(session.space.events("outside")) == 2


def test_a_range_that_ends_out_of_order_closes_no_other(rig, python):
    text = """
    import torch
    a, b, c, d = (torch.profiler.record_function(name) for name in "abcd")
    for begun in (a, b):
        begun.__enter__()
    a.__exit__(None, None, None)
    with c, d:
        b.__exit__(None, None, None)
        torch.ones(1)
    """
    session = rig.record(python, script(rig, text), flags=["--torch"])
    [line] = lines_with(session, "aten::ones")
    [outer] = [outer for event, outer in with_parents(line) if event.name == "aten::ones"]
    assert [scope.name for scope in outer] == ["c", "d"]
    [a], [b], [d], [ones] = map(session.space.events, ["a", "b", "d", "aten::ones"])
    assert a.end_ps < d.start_ps < b.end_ps < ones.start_ps and "cut" not in b.stats


def usual_step(operators):
    """The counts that most steps have, from (start, end, name). Batches can arrive early."""
    ends = sorted(end for _, end, name in operators if name.startswith("Optimizer.step#"))
    steps = [
        collections.Counter(name for start, _, name in operators if after < start <= until)
        for after, until in itertools.pairwise(ends)
    ]
    assert len(steps) >= 10
    return max(steps, key=steps.count)


def test_a_torchrun_job_agrees_with_torch_profiler_and_learns_the_same(daemon, rig, python):
    captured, profiled, plain = (rig.folder / name for name in ("captured", "profiled", "plain"))
    command = [PLANETRACE, "run", "--", *torchrun(python, captured, 100_000)]
    launcher, log = rig.start("torchrun", command, daemon.environment)

    def wait_for_steps(count):
        goal = len(losses(captured, 1)) + count
        wait_for(lambda: len(losses(captured, 1)) >= goal or launcher.poll(), "steps", seconds=400)
        assert launcher.poll() is None, log.read_text()

    try:
        wait_for_steps(15)
        with daemon.capture("--torch", "--python") as session:
            wait_for_steps(30)
        wait_for_steps(5)
        steps = len(losses(captured, 1)) - 1
    finally:
        launcher.terminate()  # It ends its workers.
        launcher.wait()
    session.expect_complete()
    assert sorted(process["rank"] for process in session.processes) == [-1, 0, 0, 0, 1, 1, 1]

    subprocess.run(torchrun(python, plain, steps), check=True)
    subprocess.run(torchrun(python, profiled, 40, "--profile"), check=True)
    assert len(lines_with(session, "aten::randn")) == 4  # The loaders' workers.
    for rank in (0, 1):
        lines = lines_with(session, "aten::addmm") + lines_with(session, "gloo:all_reduce")
        events = [e for line in lines if f"rank {rank} " in line.display_name for e in line.events]
        assert losses(captured, rank)[:steps] == losses(plain, rank)
        trace = json.loads((profiled / f"{rank}.json").read_text())
        if isinstance(trace, dict):
            kinds = ("cpu_op", "user_annotation")
            trace = [event for event in trace["traceEvents"] if event.get("cat") in kinds]
        else:  # Without Kineto it lists operators alone, and one that calls its overload once.
            events = [
                event
                for before, event in itertools.pairwise(events)
                if before.name != event.name or event.end_ps > before.end_ps
            ]
        theirs = [(event["ts"], event["ts"] + event["dur"], event["name"]) for event in trace]
        ours = usual_step([(e.start_ps, e.end_ps, e.name) for e in events if e.name != "step"])
        assert ours == usual_step(theirs)
        assert ours["gloo:all_reduce"] == 1 and ours["AddmmBackward0"] == 2
