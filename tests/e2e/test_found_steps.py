"""`--torch` finds one step for each iteration of a real training loop, however it is written."""

import itertools

import pytest
from pythons import interpreter, python_job

ITERATIONS = 12
LOOPS = """
    import torch

    class Wrapper(torch.optim.Optimizer):
        def __init__(self, *inner):
            super().__init__(model.parameters(), {})
            self.inner = inner

        def step(self):
            for optimizer in self.inner:
                optimizer.step()

    model = torch.nn.Linear(4, 4)
    first, second = (torch.optim.SGD([weights], lr=0.01) for weights in model.parameters())
    other_class = torch.optim.Adam(model.parameters())
    wrapper = Wrapper(first, second)

    def backward():
        model(torch.ones(4)).sum().backward()

    def two_classes(i):
        backward(), first.step(), other_class.step()

    def one_class(i):
        backward(), first.step(), first.zero_grad(), second.step()

    def alternating(i):
        for optimizer in (first, second):
            backward(), optimizer.step()

    def every_third(i):
        backward(), first.step()
        if i % 3 == 0:
            second.step()

    def rare_one_first(i):
        backward()
        if i % 3 == 0:
            second.step()
        first.step()

    def wrapped(i):
        backward(), wrapper.step()

    def accumulating(i):
        backward(), backward(), backward(), first.step()

    def run(iteration, count):
        for i in range(count):
            with torch.profiler.record_function("iteration"):
                pass
            iteration(i)
"""
SHAPES = ["two_classes", "one_class", "alternating", "every_third", "wrapped", "accumulating"]


@pytest.mark.parametrize(
    "version", ["pypi", *(pytest.param(v, marks=pytest.mark.slow) for v in ("3.10", "3.13"))]
)
def test_each_whole_step_holds_one_iteration(daemon, frameworks_python, version):
    job = python_job(
        daemon, frameworks_python if version == "pypi" else interpreter(version), LOOPS
    )
    for shape in [*SHAPES, "rare_one_first"]:
        with daemon.capture("--torch") as session:
            job.do(f"run({shape}, {ITERATIONS})")
        session.expect_complete()
        starts = [event.start_ps for event in session.space.events("iteration")]
        steps = session.space.events("step")
        whole = [step for step in steps if "cut" not in step.stats]
        held = [sum(step.start_ps <= ps < step.end_ps for ps in starts) for step in whole]
        assert held == [1] * (ITERATIONS - (1 if shape in SHAPES else 2)), shape
        assert all(a.end_ps <= b.start_ps for a, b in itertools.pairwise(steps)), shape
