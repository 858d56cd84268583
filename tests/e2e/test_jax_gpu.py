"""JAX on a GPU: XLA's annotations, its profiler and PGLE, against the stand-ins of tests/fakes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from marks import slow
from rig import BUILD, FAKE_CUDA_JOB, FAKES, PLANETRACE, memory_mib

CUPTI = str(FAKES / "cupti/libcupti.so.13")
SHARING = {"FAKE_CUPTI_VERSION": "13.3", "FAKE_CUDA_DRIVER_VERSION": "13030"}
OLD_XLA = "load-framework old/xla_cuda_plugin.so"
NEW_XLA = "load-framework new/xla_cuda_plugin.so"
# With XLA loaded, a capture waits this long for a sign of work on the GPU, halved.
BRIEFLY = ("--prepare-timeout", "1s")
PROGRAM = "xla-push XlaModule:#prefix=jit(step)/jit(main),hlo_module=jit_step,program_id=3#"


def thunk(title, line):
    return f"xla-push Thunk:#{title}# ; {line} ; xla-pop"


def profile(job, how=""):
    """The kernels that the job's own profiler sees, of 5."""
    return int(job.do(f"profiler-start {how}".strip(), "kernel own 5", "sync", "profiler-stop"))


def ops_of(session):
    return {kernel.name: kernel.stats["tf_op"] for kernel in session.kernels()}


def test_xla_keeps_its_annotations_and_kernels_name_their_ops(daemon):
    job = daemon.cuda_job()
    assert job.do(PROGRAM) == "1"
    with daemon.capture() as session:
        assert job.do(PROGRAM) == "1"
        job.do(thunk("name=mlp/add,hlo_op=fusion.3", "kernel loop_add_fusion_3"), "sync")
    assert ops_of(session) == {"loop_add_fusion_3": "loop_add_fusion_3:loop_add_fusion"}


def test_flag_gives_full_op_paths_however_large_the_program(daemon):
    job = daemon.job(
        PLANETRACE, "run", "--xla-ops", FAKE_CUDA_JOB, first=["init"], PLANETRACE_CUPTI=CUPTI
    )
    before = memory_mib(job.process.pid)
    job.do("xla-compile 60000")  # 170 MB of dumps, and 5 MB of titles.
    assert memory_mib(job.process.pid) - before < 16
    job.do("graph-begin g", "kernel loop_tanh_fusion", "kernel input_reduce_fusion_2", "graph-end")
    with daemon.capture() as session:
        assert job.do(PROGRAM) == "0"
        job.do(thunk("name=mlp/dot_general,hlo_op=gemm_fusion.1,unique_hlo_op_id=9", "kernel a"))
        job.do(thunk("name=mlp/transpose[permutation=(1, 0)],hlo_op=fusion.2", "kernel b"))
        job.do(thunk("hlo_op=copy.17", "kernel c"), thunk("name=,hlo_op=fusion.4", "kernel d"))
        job.do(thunk("hlo_op=command_buffer", "graph-launch g"), "xla-pop", "sync")
    main = "jit(step)/jit(main)"
    assert ops_of(session) == {
        "a": f"{main}/mlp/dot_general:dot_general",
        "b": f"{main}/mlp/transpose[permutation=(1, 0)]:transpose",
        "c": f"{main}/copy.17:copy",
        "d": f"{main}/fusion.4:fusion",
        "loop_tanh_fusion": f"{main}/command_buffer/loop_tanh_fusion:loop_tanh_fusion",
        "input_reduce_fusion_2": f"{main}/command_buffer/input_reduce_fusion_2:input_reduce_fusion",
    }
    stats = session.device_events("a")[0].stats
    assert (stats["level 0"], stats["level 1"]) == ("jit_step", "mlp/dot_general")
    assert stats["hlo_instruction"] == "gemm_fusion.1" and "hlo_op" not in stats


def test_record_has_the_flag_too(rig):
    lines = ["init", PROGRAM, thunk("name=mlp/tanh,hlo_op=fusion", "kernel k"), "sync"]
    session = rig.record(FAKE_CUDA_JOB, *lines, flags=["--xla-ops"], PLANETRACE_CUPTI=CUPTI)
    assert ops_of(session) == {"k": "jit(step)/jit(main)/mlp/tanh:tanh"}


@pytest.fixture
def real_xla_plugin(frameworks_python):
    """A folder with the CUDA plugin for the slow suite's JAX."""
    if shutil.which("ptxas") is None:
        pytest.skip("XLA needs a CUDA toolkit's ptxas")
    ask = "from importlib.metadata import version; print(version('jaxlib'))"
    version = subprocess.check_output([frameworks_python, "-c", ask], text=True).strip()
    folder = BUILD / f"real-xla-{version}"
    if not (folder / "jax_plugins").exists():
        wheels = [f"jax-cuda13-{part}=={version}" for part in ("pjrt", "plugin")]
        pip = [frameworks_python, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", folder, *wheels], check=True)
    return folder


@pytest.mark.slow
def test_real_xla_gives_titles_only_with_the_flag(daemon, frameworks_python, real_xla_plugin):
    def kept_strings(*flags):
        job = [frameworks_python, Path(__file__).with_name("xla_compile_job.py")]
        settings = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(real_xla_plugin)}
        result = daemon.client("run", *flags, "--", *job, **settings)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    assert not any(text.startswith("Thunk:") for text in kept_strings())
    kept = kept_strings("--xla-ops")
    assert not any("f32[256" in text for text in kept)

    program = next(text for text in kept if text.startswith("XlaModule:") and "program_id" in text)
    title = next(text for text in kept if text.startswith("Thunk:") and "tanh," in text)
    job = daemon.cuda_job(PLANETRACE_XLA_OPS="1")
    with daemon.capture() as session:
        job.do(f"xla-push {program}", f"xla-push {title}", "kernel k", "sync")
    assert ops_of(session)["k"].endswith("jit(step)/mlp/tanh:tanh")


@pytest.mark.parametrize(
    ("xla", "knobs"),
    [
        slow(OLD_XLA, SHARING),
        (NEW_XLA, SHARING),
        slow(NEW_XLA, {**SHARING, "FAKE_CUDA_DRIVER_VERSION": "13000"}),
        slow(NEW_XLA, {**SHARING, "XLA_FLAGS": "--xla_gpu_enable_cupti_multi_subscriber=false"}),
        slow(NEW_XLA, {"FAKE_CUPTI_VERSION": "13.2"}),
    ],
    ids=["old-xla", "new-xla", "old-driver", "sharing-off", "old-cupti"],
)
def test_captures_and_xlas_profiler_take_turns(daemon, xla, knobs):
    job = daemon.cuda_job(first=["init", xla], **knobs)
    for _ in range(2):
        with daemon.capture(*BRIEFLY) as session:
            job.do("push scope", "kernel ours 3", "sync", "pop")
        session.expect_complete()
        assert [kernel.stats["level 0"] for kernel in session.kernels()] == ["scope"] * 3
        assert profile(job) == 5


@pytest.mark.parametrize("how", ["scoped", slow("scoped-alone")])
def test_capture_follows_a_job_to_the_scoped_api(daemon, how):
    job = daemon.cuda_job(first=["init", "load-framework libkineto.so"], **SHARING)
    assert profile(job, how) == 5
    with daemon.capture() as session:
        job.do("push scope", "kernel ours 3", "sync", "pop")
    session.expect_complete()
    assert [kernel.stats["level 0"] for kernel in session.kernels()] == ["scope"] * 3
    assert profile(job, how) == 5


@pytest.mark.slow
def test_pgle_shares_cupti_where_it_can(daemon):
    job = daemon.cuda_job(first=["init", NEW_XLA], JAX_ENABLE_PGLE="true", **SHARING)
    with daemon.capture(*BRIEFLY) as session:
        assert profile(job) == 5
        job.do("profiler-start", "kernel slow ns=2500000000")
    # The end of the capture did not force out the record of the kernel that was still running.
    assert job.do("sync", "profiler-stop") == "1"
    assert len(session.device_events("own")) == 5


@pytest.mark.parametrize(("value", "kernels"), [("True", 0), slow("1", 0), slow("false", 3)])
def test_cupti_is_left_to_pgle_where_it_cannot_be_shared(daemon, value, kernels):
    job = daemon.cuda_job(first=["init", OLD_XLA], JAX_ENABLE_PGLE=value)
    with daemon.capture(*BRIEFLY) as session:
        job.do("push scope", "kernel ours 3", "sync", "pop")
        assert kernels > 0 or profile(job) == 5
    assert len(session.kernels()) == kernels and len(session.space.events("scope")) == 1
    assert ("PGLE" in session.reasons) == (kernels == 0)


def check_pgle_set_in_python(daemon, python, jax, is_set_first):
    script = Path(__file__).with_name("pgle_job.py")
    job = daemon.job(python, script, FAKES, jax, first=["wait"], JAX_PLATFORMS="cpu")
    if is_set_first:
        job.do("enable-pgle")
    with daemon.capture(*BRIEFLY) as session:
        job.do("enable-pgle", "compile")
        assert job.do("profile") == "0"
    assert session.exit_code == 3 and "PGLE" in session.reasons
    job.finish()


@pytest.mark.parametrize("is_set_first", [slow(True), False], ids=["before", "in-mid-capture"])
def test_pgle_that_python_turns_on_is_noticed(daemon, is_set_first):
    check_pgle_set_in_python(daemon, sys.executable, "stand-in", is_set_first)


@pytest.mark.slow
def test_pgle_is_noticed_in_the_real_jax(daemon, frameworks_python):
    check_pgle_set_in_python(daemon, frameworks_python, "real", is_set_first=False)


def test_advice_does_not_name_a_setting_that_the_jobs_own_cupti_overrules(daemon):
    knobs = {"FAKE_CUPTI_FAIL": "cuptiSubscribe_v2:0:15"}
    found, loaded = daemon.cuda_job(**knobs), daemon.cuda_job(first=["init", "load-cupti"], **knobs)
    with daemon.capture() as session:
        found.do("mark hello")
    reasons = {process["pid"]: process["reason"] for process in session.processes}
    assert "PLANETRACE_CUPTI" in reasons[found.process.pid]
    assert "PLANETRACE_CUPTI" not in reasons[loaded.process.pid]
    assert all("memory is full" in reason for reason in reasons.values())


@pytest.mark.parametrize("release", [slow("13.2"), "13.3"])
def test_client_that_traces_without_subscribing_keeps_its_kernels(daemon, release):
    job = daemon.cuda_job(first=["init", OLD_XLA], FAKE_CUPTI_VERSION=release)
    job.do("profiler-start unsubscribed", "kernel own 2")
    with daemon.capture() as session:
        job.do("mark hello", "kernel own 2", "sync")
    assert job.do("kernel own", "sync", "profiler-stop") == "5"
    assert session.exit_code == 3 and "another profiler holds CUPTI" in session.reasons


@pytest.mark.slow
def test_the_real_jax_profiler_gets_cupti_in_mid_capture(daemon, frameworks_python):
    command = [frameworks_python, Path(__file__).with_name("pgle_job.py"), FAKES, "real"]
    settings = {"JAX_PLATFORMS": "cpu", "TRACE_FOLDER": str(daemon.rig.folder)}
    job = daemon.job(*command, first=["wait"], **settings)
    with daemon.capture(*BRIEFLY) as session:
        assert job.do("trace") == "0"
    assert session.exit_code == 3 and "jax.profiler" in session.reasons
