"""What --python costs a real job is said, and is no finding."""

import json

import pytest
from pythons import python_job

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

# The worker needs half a step for a batch, until each of its calls is traced.
HIDDEN_LOADER = """
    import time
    import torch

    def tokenize(_):
        return len("".join(letter.lower() for letter in "x" * 20_000))

    batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, collate_fn=tokenize))
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])

    # By the clock, since on a busy machine the worker gets only a part of a core.
    next(batches)
    start = time.monotonic()
    for _ in range(40):
        next(batches)
    step_seconds = 2 * (time.monotonic() - start) / 40

    def train(steps):
        for _ in range(steps):
            next(batches)
            time.sleep(step_seconds)
            optimizer.step()
"""


def test_a_loader_that_only_the_tracer_makes_slow_is_no_finding(daemon, rig, frameworks_python):
    job = python_job(daemon, frameworks_python, HIDDEN_LOADER)
    job.do("train(5)")
    with daemon.capture("--python") as session:
        job.do("train(20)")
    job.finish()
    report = json.loads(rig.client("report", session.folder, "--format", "json").stdout)
    assert any(note.startswith("--python stretched the steps by") for note in report["notes"])
    assert "data_loading" not in [finding["kind"] for finding in report["findings"]], report
