"""PyTorch's own profiler comes first. A stand-in for Kineto plays it, linked against CUPTI."""

import subprocess

import pytest
from pythons import DEBIAN

KINETO = ["init", "load-framework libkineto.so"]
# Kineto subscribed until August 2026.
each_kineto = pytest.mark.parametrize("start", ["profiler-start", "profiler-start unsubscribed"])


@each_kineto
def test_capture_leaves_a_running_profiler_alone(daemon, start):
    job = daemon.cuda_job(first=[*KINETO, start, "kernel own 2"])
    with daemon.capture() as session:
        job.do("mark hello", "kernel own 2", "sync")
    assert job.do("kernel own", "sync", "profiler-stop") == "5"
    assert session.exit_code == 3 and "another profiler holds CUPTI" in session.reasons

    with daemon.capture() as session:
        job.do("kernel ours 3", "sync")
    assert (session.exit_code, len(session.kernels())) == (0, 3)


@each_kineto
def test_capture_makes_way_for_a_profiler_that_starts(daemon, start):
    job = daemon.cuda_job(first=KINETO)
    with daemon.capture() as session:
        job.do("kernel ours 3", "sync", start, "kernel own 4", "mark later", "sync")
    assert job.do("kernel own", "sync", "profiler-stop") == "5"
    assert [kernel.name for kernel in session.kernels()] == ["ours"] * 3
    assert session.space.events("later")
    assert session.exit_code == 3 and "a profiler of its own" in session.reasons


def test_profiler_gets_its_buffer_callbacks_back(daemon):
    job = daemon.cuda_job(first=[*KINETO, "profiler-start unsubscribed", "profiler-stop"])
    with daemon.capture("--cupti-teardown") as session:
        job.do("kernel ours 3", "sync")
    assert (session.exit_code, len(session.kernels())) == (0, 3)
    assert job.do("profiler-start registered", "kernel own 5", "sync", "profiler-stop") == "5"


def test_a_job_without_cupti_does_not_seem_to_have_it(daemon):
    asks = "import ctypes; print(hasattr(ctypes.CDLL(None), 'cuptiSubscribe'))"
    assert daemon.client("run", "--", DEBIAN, "-c", asks).stdout == "False\n"


def test_a_profiler_reaches_the_cupti_that_it_was_linked_to(daemon):
    folder = daemon.rig.folder

    def build(name, source, *flags):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", *flags, "-o", folder / name]
        subprocess.run(command, input=source, text=True, check=True)

    for major in (12, 13):
        name = f"libcupti.so.{major}"
        source = f"int cuptiActivityEnable(int kind) {{ return {major}; }}"
        build(name, source, f"-Wl,-soname,{name},--default-symver")
    source = "int cuptiActivityEnable(int); int start(void) { return cuptiActivityEnable(10); }"
    build("profiler.so", source, folder / "libcupti.so.13", f"-Wl,-rpath,{folder}")
    job = f"import ctypes as c; c.CDLL('{folder}/libcupti.so.12', c.RTLD_GLOBAL);"
    job += f"print(c.CDLL('{folder}/profiler.so').start())"
    assert daemon.client("run", "--", DEBIAN, "-c", job).stdout == "13\n"
