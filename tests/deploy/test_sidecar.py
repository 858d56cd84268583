"""The example's own commands, variables and mounts, run as a kubelet would."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from harness import wait_for
from pods import MANIFESTS, TOKEN, capture_jobs, children, example_template, needs_root, run_pods
from rig import AGENT, ROOT

SELECTOR = ("--selector", "app=train")


@needs_root
def test_two_pods_are_captured_also_after_their_sidecars_restart(rig, kube, image):
    pods = run_pods(rig, kube, image, [kube.add_pod(f"train-{i}") for i in range(2)])
    jobs = [pod.start_job() for pod in pods]
    session = capture_jobs(rig, jobs, *SELECTOR)
    assert [host["name"] for host in session.hosts] == ["train-0", "train-1"]
    assert {host["clock"]["method"] for host in session.hosts} == {"reference", "peer"}
    assert [(process["pid"], process["uid"]) for process in session.processes] == [(1, 1000)] * 2
    for process, uid in [(jobs[0].process, 1000), (pods[0].daemon, 65532)]:
        status = Path(f"/proc/{children(process.pid)[0]}/status").read_text()
        assert f"Uid:\t{uid}\t" in status and not re.search(r"Cap\w+:\t0*[1-9a-f]", status)

    with rig.capture(*SELECTOR, "--timeout", "3s") as broken:
        pods[0].signal_daemon_container(signal.SIGKILL)
        pods[1].kill_daemon_alone()
        for job in jobs:
            job.do("write 100000")
    assert broken.exit_code != 0
    pods[0].start_daemon()
    capture_jobs(rig, jobs, *SELECTOR)

    for pod, job in zip(pods, jobs, strict=True):
        job.finish()
        assert job.log.read_text() == ""
        assert pod.signal_daemon_container(signal.SIGTERM) == 0
        assert "msg=stopping" in pod.log.read_text()


@pytest.mark.slow
@needs_root
def test_a_death_is_explained_in_the_log_that_outlives_the_sidecar(rig, kube, image):
    rank = {"RANK": "0", "WORLD_SIZE": "1"}
    (pod,) = run_pods(rig, kube, image, [kube.add_pod("train-0")], job_variables=rank)
    job = pod.start_job()
    capture_jobs(rig, [job], *SELECTOR)
    os.kill(children(job.process.pid)[0], signal.SIGKILL)
    job.process.wait()
    assert pod.signal_daemon_container(signal.SIGTERM) == 0
    assert "Rank 0 on train-0 was killed" in pod.log.read_text()


@needs_root
def test_without_its_secret_the_sidecar_stays_up_and_shut(rig, kube, image):
    (pod,) = run_pods(rig, kube, image, [kube.add_pod("train-0")], token=None)
    job = pod.start_job()
    job.do("write 10")
    wait_for(lambda: "starts again" in pod.log.read_text(), "the daemon to give up")
    assert pod.daemon.poll() is None and "/etc/planetrace/token" in pod.log.read_text()
    assert "no daemon listens" in rig.client("ps", *SELECTOR).stderr
    pod.give_token(TOKEN)
    capture_jobs(rig, [job], *SELECTOR)


def test_an_agent_that_cannot_be_copied_does_not_fail_the_pod(tmp_path):
    script = ROOT / "deploy/container/planetrace-copy-agent"
    result = subprocess.run([script, tmp_path / "missing"], capture_output=True, text=True)
    assert result.returncode == 0 and "without the agent" in result.stderr


def test_the_example_sets_what_run_sets_and_has_the_components_sidecar(rig):
    spec = example_template()["spec"]
    variables = {one["name"]: one["value"] for one in spec["containers"][0]["env"]}
    printed = rig.client("run", "--print-env", LD_PRELOAD="", ASAN_OPTIONS="").stdout
    printed = printed.replace(str(AGENT.resolve()), "/planetrace/libplanetrace.so").replace("'", "")
    assert dict(line.split("=", 1) for line in printed.split()).items() <= variables.items()

    patch = yaml.safe_load((MANIFESTS / "component/sidecar.yaml").read_text())
    patch = patch["spec"]["template"]["spec"]
    assert spec["initContainers"] == patch["initContainers"]
    assert spec["volumes"][:-1] == patch["volumes"]


def test_the_images_and_the_chart_have_the_programs_version(rig):
    version = rig.client("--version").stdout.split()[1]
    chart = yaml.safe_load((ROOT / "deploy/helm/planetrace/Chart.yaml").read_text())
    assert chart["appVersion"] == version
    for container in example_template()["spec"]["initContainers"]:
        assert container["image"] == f"planetrace:{version}"
