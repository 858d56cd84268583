"""Cases with unmodified PyTorch and JAX jobs."""

from harness import Job, Rig, Session, expect

STEPS = 20
TRAIN = f"train {STEPS}"


def _expect_training(session: Session) -> str:
    session.expect_complete()
    kernels = session.kernels()
    expect(len(kernels) >= 3 * STEPS, f"{STEPS} steps gave {len(kernels)} kernels")
    expect(len(session.device_events("MemcpyHToD")) >= STEPS, "the batches' copies are missing")
    launches = {e.stats.get("correlation_id") for e in session.space.events(None, "/host:CPU")}
    if "13.1 Update 1" in session.notes:  # That CUPTI's ids for graphs are wrong.
        kernels = [kernel for kernel in kernels if "cuda_graph_id" not in kernel.stats]
    orphans = sum(k.stats.get("correlation_id", -1) not in launches for k in kernels)
    expect(orphans == 0, f"{orphans} of {len(kernels)} kernels have no launch call")
    return f"{len(session.kernels())} kernels"


def _expect_training_or_reason(session: Session) -> str:
    """CUPTI serves one profiler at a time, so ours may lose, but never in silence."""
    if session.exit_code == 0:
        return _expect_training(session)
    expect(session.reasons, "the capture is partial and gives no reason")
    return f"partial ({session.reasons})"


def _capture_training(rig: Rig, job: Job) -> Session:
    with rig.capture() as session:
        job.do(TRAIN)
    return session


def _train_twice(rig: Rig, framework: str) -> str:
    job = rig.job(rig.machine.framework_job(framework))
    notes = [_expect_training(_capture_training(rig, job)) for _ in range(2)]
    job.do(TRAIN)
    job.finish()
    return ", then ".join(notes)


def _profile_with_own(job: Job) -> int:
    return int(job.do("profiler-start", TRAIN, "profiler-stop", "profiler-count"))


def _profile_after_capture(rig: Rig, framework: str) -> str:
    job = rig.job(rig.machine.framework_job(framework))
    note = _expect_training(_capture_training(rig, job))
    expect(_profile_with_own(job) > 0, f"{framework}.profiler saw no kernels after our capture")
    job.finish()
    return note


def _capture_inside_profile(rig: Rig, framework: str) -> str:
    job = rig.job(rig.machine.framework_job(framework))
    alone = _profile_with_own(job)
    job.do("profiler-start")
    session = _capture_training(rig, job)
    theirs = int(job.do("profiler-stop", "profiler-count"))
    job.finish()
    expect(theirs >= alone * 0.95, f"{framework}.profiler saw {theirs} events, and {alone} alone")
    return _expect_training_or_reason(session)


def torch_training(rig: Rig) -> str:
    """Two captures of PyTorch training."""
    return _train_twice(rig, "torch")


def jax_training(rig: Rig) -> str:
    """Two captures of JAX training."""
    return _train_twice(rig, "jax")


def torch_profiler_before(rig: Rig) -> str:
    """torch.profiler works beside an idle agent, and again after we capture."""
    job = rig.job(rig.machine.framework_job("torch"))
    expect(_profile_with_own(job) > 0, "torch.profiler saw no kernels beside an idle agent")
    note = _expect_training_or_reason(_capture_training(rig, job))
    expect(_profile_with_own(job) > 0, "torch.profiler saw no kernels after our capture")
    job.finish()
    return note


def torch_profiler_after(rig: Rig) -> str:
    """torch.profiler works when its first use follows our capture."""
    return _profile_after_capture(rig, "torch")


def torch_profiler_around(rig: Rig) -> str:
    """We capture while torch.profiler runs, and it keeps all its kernels."""
    return _capture_inside_profile(rig, "torch")


def torch_profiler_inside(rig: Rig) -> str:
    """torch.profiler starts inside our capture, and has its kernels then and later."""
    job = rig.job(rig.machine.framework_job("torch"))
    with rig.capture() as session:
        theirs = _profile_with_own(job)
    later = _profile_with_own(job)
    job.finish()
    expect(theirs >= later * 0.95 > 0, f"torch.profiler saw {theirs} events, and later {later}")
    return _expect_training_or_reason(session)


def jax_op_names(rig: Rig) -> str:
    """JAX's kernels are ops of their own, and with --xla-ops they have their program's path."""
    found = []
    for flags in ([], ["--xla-ops"]):
        job = rig.job(rig.machine.framework_job("jax"), flags=flags)
        session = _capture_training(rig, job)
        job.finish()
        _expect_training(session)
        found.append({kernel.stats.get("tf_op", "") for kernel in session.kernels()})
    plain, full = found
    expect(len(plain) >= 3 and "" not in plain, f"by default the ops are {plain}")
    expect(len(full) >= 3 and any("step" in op for op in full), f"with the flag they are {full}")
    return f"{min(plain)}, or {max(full)}"


def jax_profiler_before_after(rig: Rig) -> str:
    """jax.profiler has its kernels and their op names beside an idle agent, and after a capture."""
    job = rig.job(rig.machine.framework_job("jax"))
    expect(_profile_with_own(job) > 0, "jax.profiler saw no named kernels beside an idle agent")
    note = _expect_training(_capture_training(rig, job))
    expect(_profile_with_own(job) > 0, "jax.profiler saw no named kernels after our capture")
    job.finish()
    return note


def jax_profiler_after(rig: Rig) -> str:
    """jax.profiler works when its first use follows our capture."""
    return _profile_after_capture(rig, "jax")


def jax_profiler_around(rig: Rig) -> str:
    """We capture while jax.profiler runs, and it keeps all its kernels."""
    return _capture_inside_profile(rig, "jax")


def jax_profiler_inside(rig: Rig) -> str:
    """jax.profiler starts inside our capture, and the job survives."""
    job = rig.job(rig.machine.framework_job("jax"))
    with rig.capture() as session:
        theirs = _profile_with_own(job)
    later = _profile_with_own(job)
    job.finish()
    return f"ours: {_expect_training_or_reason(session)}; theirs: {theirs} kernels, later {later}"


def jax_pgle(rig: Rig) -> str:
    """Profile-guided scheduling, turned on in a capture, gets its profile and does not raise."""
    job = rig.job(rig.machine.framework_job("jax"))
    with rig.capture() as session:
        job.do("enable-pgle", TRAIN)
    job.finish()
    return _expect_training_or_reason(session)


def torch_operators(rig: Rig) -> str:
    """With --torch each kernel has its operator and its step, and compiled ones are told apart."""
    job = rig.job(rig.machine.framework_job("torch"))
    with rig.capture("--torch") as session:
        job.do(TRAIN)
    _expect_training(session)
    kernels = session.kernels()
    bare = [kernel.name for kernel in kernels if "level 0" not in kernel.stats]
    expect(not bare, f"{len(bare)} kernels have no operator, such as {bare[:1]}")
    steps = {kernel.stats.get("step_num") for kernel in kernels} - {None}
    expect(len(steps) >= STEPS - 1, f"{STEPS} steps were found as {len(steps)}")
    job.finish()
    return f"{len({kernel.stats['tf_op'] for kernel in kernels})} operators"


def torch_compiled(rig: Rig) -> str:
    """With --torch a Triton kernel has its compiled region, and nothing is compiled again."""
    job = rig.job(rig.machine.framework_job("torch"))
    compilations = job.do("run-compiled")
    with rig.capture("--torch") as session:
        expect(job.do("run-compiled") == compilations, "the capture caused a recompilation")
    job.finish()
    ops = {k.stats["tf_op"] for k in session.kernels() if k.name.startswith("triton_")}
    expect(ops and all("Compiled" in op and "triton_" in op for op in ops), f"the ops are {ops}")
    return min(ops)
