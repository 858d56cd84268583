"""Which steps a PyTorch trace has, and what the GPUs' shares of them are."""

import random

import pytest
from foreign_profiles import export, kernel, merge, span, write_trace
from reports import rows, view

T = 10**9
FETCH = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def note(name, t, us):
    return span("user_annotation", name, T + t, us)


def backward(t):
    return span("cpu_op", "MmBackward0", T + t, 10, tid=42, Sequence_number=t, Fwd_thread_id=1)


def optimizer(t, name="SGD", us=10):
    return note(f"Optimizer.step#{name}.step", t, us)


def operator(t, us=10):
    return span("cpu_op", "aten::mm", T + t, us)


def launch(t, us=950, device=0):
    work = kernel("gemm", T + t + 20, us, t + 1)
    work["pid"] = work["args"]["device"] = device
    return [span("cuda_runtime", "cudaLaunchKernel", T + t + 2, 1, correlation=t + 1), work]


def scheduled(count, content, start=0, first=0):
    """ProfilerSteps of a millisecond, each with the events `content(its start)`."""
    starts = enumerate(range(start, start + 1000 * count, 1000), first)
    return [e for n, t in starts for e in [note(f"ProfilerStep#{n}", t, 1000), *content(t)]]


def training(t):
    return [note(FETCH, t, 1), operator(t + 1), *launch(t), backward(t + 500), optimizer(t + 900)]


def trace(rig, events):
    return write_trace(rig.new_path("trace.json"), events)


def steps_us(rig, *inputs):
    return [row["total_ns"] / 1000 for row in rows(rig, "steps", *inputs, "--each-step")]


def gpu_summary(rig, *inputs):
    """The kinds of finding, the idle share and the notes."""
    result = view(rig, "summary", *inputs)
    [idle] = [row["share"] for row in result["gpu_time"] if row["part"] == "idle"]
    return [finding["kind"] for finding in result["findings"]], round(idle, 2), result["notes"]


SHUTDOWNS = {
    "nothing": (training, []),
    "saving": (training, [operator(8100), *launch(8100, us=5)]),
    "no optimizer": (lambda t: [*launch(t), backward(t + 5)], launch(8100, us=5)),
    "inference": (lambda t: [operator(t + 1), *launch(t)], [note(FETCH, 8001, 5)]),
    "only launches": (launch, [span("cuda_runtime", "cudaDeviceSynchronize", T + 8001, 5)]),
}


@pytest.mark.parametrize("us", [200, 500_000])
@pytest.mark.parametrize("form", SHUTDOWNS)
def test_a_last_profiler_step_that_holds_the_shutdown_is_no_step(rig, form, us):
    content, shutdown = SHUTDOWNS[form]
    path = trace(rig, [*scheduled(8, content), note("ProfilerStep#8", 8000, us), *shutdown])
    assert steps_us(rig, path) == steps_us(rig, export(rig, "chrome", path)) == [1000] * 8
    assert gpu_summary(rig, path)[:2] == ([], 0.05)


def test_a_slow_last_step_that_trains_is_a_step(rig):
    events = [*scheduled(8, training), note("ProfilerStep#8", 8000, 50_000), *training(8000)]
    assert sorted(gpu_summary(rig, trace(rig, events))[0]) == ["gpu_idle", "slow_steps"]


@pytest.mark.parametrize("count", [2, 6])
def test_a_last_step_that_only_accumulates_gradients_is_a_step(rig, count):
    events = scheduled(count, lambda t: training(t)[: None if t % 2000 == 0 else -1])
    assert steps_us(rig, trace(rig, events)) == [1000] * count


def unscheduled(count, updates, start=0):
    """A second of start-up, iterations of a millisecond, and a second of shutdown."""
    events = [operator(start, 10**6), operator(start + 10**6 + 1000 * count, 10**6)]
    for t in range(start + 10**6, start + 10**6 + 1000 * count, 1000):
        events += [*training(t)[:-1], *updates(t)]
    return events


UPDATES = {
    "one": lambda t: [optimizer(t + 900)],
    "two classes": lambda t: [optimizer(t + 900), optimizer(t + 920, "Adam")],
    "three of a class": lambda t: [optimizer(t + 900 + 20 * i) for i in range(3)],
    "wrapped": lambda t: [optimizer(t + 900, "Zero", 50), optimizer(t + 910)],
    "closure": lambda t: [optimizer(t + 400, "LBFGS", 500)],
    "GAN": lambda t: [optimizer(t + 600), backward(t + 700), optimizer(t + 980)],
}


@pytest.mark.parametrize("form", UPDATES)
def test_without_a_schedule_the_optimizer_gives_a_step_an_iteration(rig, form):
    path = trace(rig, unscheduled(10, UPDATES[form]))
    assert steps_us(rig, path) == [1000] * 9
    assert gpu_summary(rig, path)[:2] == ([], 0.05)


def test_any_optimizers_in_any_order_give_steps_of_one_iteration(rig):
    for seed in range(8):
        rng = random.Random(seed)
        names, count = rng.choices(["SGD", "Adam", "Muon"], k=rng.randint(1, 4)), rng.randint(1, 7)

        def updates(t, names=names):
            return [optimizer(t + 900 + 20 * i, name) for i, name in enumerate(names)]

        events = unscheduled(count, updates)
        rng.shuffle(events)
        assert steps_us(rig, trace(rig, events)) == [1000] * (count - 1), seed


def test_found_steps_go_on_in_a_later_window(rig):
    paths = [trace(rig, unscheduled(4, UPDATES["one"], start)) for start in (0, 10**7)]
    assert [row["step"] for row in rows(rig, "steps", *paths, "--each-step")] == [0, 1, 2, 4, 5, 6]
    assert gpu_summary(rig, *paths)[:2] == ([], 0.05)


def test_a_gpu_that_works_in_no_step_is_idle(rig):
    events = [*launch(0, us=2), *scheduled(6, lambda t: [operator(t)], start=5000)]
    assert gpu_summary(rig, trace(rig, events))[:2] == (["gpu_idle"], 1)


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize("touched_at", [950, 2500])
def test_a_gpu_that_is_only_touched_beside_a_busy_one_is_left_out(rig, touched_at, has_steps):
    events = scheduled(60, lambda t: launch(t, device=1), start=1000) + launch(touched_at, us=2)
    events = [e for e in events if has_steps or e["cat"] != "user_annotation"]
    kinds, idle, notes = gpu_summary(rig, trace(rig, events))
    assert (kinds, idle) == ([], 0.05)
    assert any("leaves out 1 GPU" in line and "/device:GPU:0" in line for line in notes)


def test_a_gpu_with_little_work_counts(rig):
    events = scheduled(6, lambda t: launch(t, device=1) + launch(t + 1, us=50))
    assert gpu_summary(rig, trace(rig, events))[:2] == (["gpu_idle"], 0.5)


def test_a_kernel_with_a_negative_duration_is_dropped(rig):
    result, [host] = merge(rig, trace(rig, launch(0) + launch(1000, us=-5)))
    [process] = host["processes"]
    assert (result.returncode, process["events"], process["dropped"]) == (3, "3", "1")
    assert "no usable time" in process["reason"]
