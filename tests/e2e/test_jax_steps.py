"""Every capture has a JAX loop's steps and compilations."""

import pytest
from pythons import python_job
from reports import rows

pytestmark = pytest.mark.slow

LOOPS = """
    import threading
    import jax, jax.numpy as jnp, numpy as np

    @jax.jit
    def augment(x):
        return x + 1

    @jax.jit
    def train_step(weights, x):
        return weights - augment(x).sum()

    @jax.jit
    def eval_step(x):
        return x.sum()

    def train(sizes):
        for size in sizes:
            x = augment(augment(np.ones(size, "f")))
            float(train_step(np.float32(0), x))
            eval_step(np.ones(2, "f")), eval_step(np.ones(2, "f"))

    def annotated(count):
        for i in np.arange(count):
            with jax.profiler.StepTraceAnnotation("train", step_num=50 + i):
                train([2])

    def serve(count):
        for _ in range(count):
            eval_step(np.ones(2, "f"))

    def eager(count):
        for _ in range(count):
            jnp.sin(jnp.ones(2))

    def on_thread(function, argument):
        thread = threading.Thread(target=function, args=[argument])
        thread.start()
        thread.join()

    on_thread(train, [2])
"""


def test_steps_come_from_annotations_or_else_from_the_jitted_step(daemon, frameworks_python):
    job = python_job(daemon, frameworks_python, LOOPS, JAX_PLATFORMS="cpu")

    def steps_in(line):
        with daemon.capture() as session:
            job.do(f"on_thread({line})")
        events = [e for e in session.space.events() if "step_num" in e.stats]
        whole = [event for event in events if "cut" not in event.stats]
        return session, [(e.name, e.stats["origin"], e.stats["step_num"]) for e in whole]

    session, steps = steps_in("annotated, 3")
    session.expect_complete()
    assert steps == [("train", "marker", number) for number in (50, 51, 52)]
    assert [row["count"] for row in rows(daemon.rig, "steps", session.folder)] == [3]
    assert session.space.events("compilation") == []

    session, steps = steps_in("train, [2, 2, 3, 3]")
    assert steps == [("train_step", "jit", number) for number in (1, 2, 3)]
    stages = [(e.stats["function"], e.stats["stage"]) for e in session.space.events("compilation")]
    expected = ["tracing", "lowering", "XLA"]
    assert stages == [(name, stage) for name in ("augment", "train_step") for stage in expected]

    assert steps_in("serve, 7")[1] == [("eval_step", "jit", number) for number in (4, 5, 6)]
    assert steps_in("serve, 3")[1] == steps_in("eager, 10")[1] == []
