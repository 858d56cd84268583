"""--selector, with real daemons behind a stand-in kubectl."""

import json
import os
import signal
import subprocess

import pytest
from cluster import (
    BEACON_JOB,
    capture_briefly,
    closed_port,
    make_certificates,
    reread,
    start_capture,
    stream_size,
)
from harness import wait_for
from pods import TOKEN, example_template


def running_pod(rig, kube, name, **options):
    daemon = rig.tcp_daemon("not-the-pod", "--sidecar", PLANETRACE_TOKEN=TOKEN)
    kube.add_pod(name, **options)
    kube.route(name, daemon.address.split(":")[1])
    return daemon.job(BEACON_JOB)


def hosts_listed(result):
    return {host["name"]: host for host in json.loads(result.stdout)["hosts"]}


def test_pods_are_found_by_labels_namespace_and_context(rig, kube):
    running_pod(rig, kube, "a")
    running_pod(rig, kube, "b", labels={"app": "eval"})
    on_node = {**example_template()["spec"], "nodeName": "gpu-7"}
    running_pod(
        rig, kube, "c", namespace="ml", spec=on_node, ownerReferences=[{"kind": "DaemonSet"}]
    )

    result = rig.client("ps", "--json", "-l", "app=train", "-l", "app=eval", "-l", "app=train")
    assert result.returncode == 0 and list(hosts_listed(result)) == ["a", "b"]
    assert sum("secret/" in call for call in kube.calls()) == 1
    result = rig.client(
        "doctor", "--all", "--selector", "app=train", "-n", "ml", "--context", "other"
    )
    assert result.returncode == 0 and "gpu-7 (k8s://ml/c:7431@other)" in result.stdout
    assert "--context=other --namespace=ml port-forward" in kube.calls()[-1]
    assert not kube.forwards()


def test_each_pod_that_is_missing_has_a_reason(rig, kube, way):
    running_pod(rig, kube, "good").do("beat 1000")
    full = {"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu"}
    kube.add_pod("queued", {"phase": "Pending", "conditions": [full]})
    for name, phase, reason in [("pull", "Pending", "ErrImagePull"), ("oom", "Running", "BackOff")]:
        state = {"name": "planetrace", "state": {"waiting": {"reason": reason}}}
        kube.add_pod(name, {"phase": phase, "initContainerStatuses": [state]})
    kube.add_pod("bare", spec={"containers": [{"name": "train"}]})
    kube.add_pod("over", {"phase": "Failed", "reason": "Evicted"})
    kube.add_pod("deleted")
    kube.add_pod("deaf")
    kube.route("deaf", closed_port(rig).split(":")[1])

    session = capture_briefly(rig, "--selector", "app=train", "-d", "500ms")
    assert session.exit_code == 3
    hosts = {host["name"]: host for host in session.hosts}
    assert hosts.pop("good")["status"] == "complete"
    for name, words in {
        "queued": "pending (Insufficient nvidia.com/gpu)",
        "pull": "pending (ErrImagePull)",
        "oom": "container planetrace is not running (BackOff)",
        "bare": "no planetrace sidecar",
        "over": "ended as Failed (Evicted)",
        "deleted": 'pods "deleted" not found',
        "deaf": "logs deaf -c planetrace",
    }.items():
        assert hosts[name]["status"] == "failed" and words in hosts[name]["reason"]


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_broken_or_hung_forward_is_replaced_and_the_download_resumes(rig, kube, way, fault):
    job = running_pod(rig, kube, "a")
    with rig.capture("--selector", "app=train", "--timeout", "4s") as session:
        job.do("noise 2000")
        wait_for(lambda: stream_size(session) > 1 << 20, "the first chunks")
        (first,) = kube.forwards()
        os.kill(first, fault)
        job.do("noise 3000")
        wait_for(lambda: stream_size(session) > 4 << 20, "the later chunks")
    session.expect_complete()
    assert len(session.space.events("noise")) == 5000
    assert not kube.forwards()


def test_a_killed_client_leaves_no_forward_and_fetch_finds_the_pod(rig, kube, way):
    job = running_pod(rig, kube, "a", namespace="ml")
    session = start_capture(rig, "--selector", "app=train", "-n", "ml", "-d", "2s")
    job.do("write 1000")
    (group,) = kube.forwards()
    session.process.kill()

    def group_is_gone():
        states = subprocess.run(
            ["ps", "-eo", "pgid=,state="], capture_output=True, text=True
        ).stdout
        return all(line.split()[0] != str(group) or "Z" in line for line in states.splitlines())

    wait_for(group_is_gone, "kubectl and its watcher to end")
    assert rig.client("fetch", session.folder).returncode == 0
    assert len(reread(session).space.events("numbered")) == 1000
    namespace = "--namespace=ml " if way == "port-forward" else ""
    assert f"--context=arn:aws/ml@1 {namespace}{way}" in kube.calls()[-1]


def test_ctrl_c_at_a_terminal_spares_the_forward(rig, kube, way):
    job = running_pod(rig, kube, "a")
    session = start_capture(rig, "--selector", "app=train", "-d", "200s", prefix=["setsid"])
    job.do("write 10")
    os.killpg(session.process.pid, signal.SIGINT)
    assert session.process.wait() == 0
    assert sum(f" {way} " in call for call in kube.calls()) == 1


def test_a_dead_node_costs_its_own_pod_alone(rig, kube):
    for i in range(9):
        kube.add_pod(f"dead-{i}")
        kube.route(f"dead-{i}", "silent")
    running_pod(rig, kube, "good")
    hosts = hosts_listed(rig.client("ps", "--json", "-l", "app=train", "--timeout", "3s"))
    assert len(hosts.pop("good")["processes"]) == 1
    assert ["node is down" in host["reason"] for host in hosts.values()] == [True] * 9
    assert sum(" proxy " in call for call in kube.calls()) == 1


def test_a_pod_that_serves_tls_is_reached_too(rig, kube, way, tmp_path):
    keys = make_certificates(tmp_path)
    flags = ["--tls-cert", keys / "daemon.pem", "--tls-key", keys / "daemon.key"]
    daemon = rig.tcp_daemon("a", "--sidecar", *flags, PLANETRACE_TOKEN=TOKEN)
    kube.add_pod("a")
    kube.route("a", daemon.address.split(":")[1])
    trust = ["--tls-ca", keys / "ca.pem", "--tls-name", "planetrace"]
    assert rig.client("ps", "-l", "app=train", *trust).returncode == 0
    assert "if the daemon serves TLS" in rig.client("ps", "-l", "app=train").stderr


def test_a_user_who_may_not_read_the_secret_brings_the_token(rig, kube):
    running_pod(rig, kube, "a")
    kube.set_token("")
    assert "asks for a token" in rig.client("ps", "-l", "app=train").stderr
    kube.set_token("stale")
    assert rig.client("ps", "-l", "app=train", PLANETRACE_TOKEN=TOKEN).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["-l", "app=$(false) x'"], 1, "no pod matches app=$(false) x' in the current namespace"),
        (["-l", "app=train", "-n", "ml"], 1, "in the namespace ml"),
        (["-l", "app=train", "--context", "typo"], 1, 'context "typo" does not exist'),
        (["-l", ""], 2, "--selector is empty"),
        (["-n", "ml"], 2, "need --selector"),
    ],
)
def test_a_wrong_query_is_explained(rig, kube, arguments, code, words):
    kube.add_pod("a")
    result = rig.client("ps", *arguments)
    assert result.returncode == code and words in result.stderr


def test_a_wrong_number_of_kubectls_and_a_missing_or_garbled_kubectl_are_explained(rig, kube):
    kube.add_pod("a")
    result = rig.client("ps", "-l", "app=train", PLANETRACE_MAX_KUBECTLS="many")
    assert result.returncode == 2 and "not a number of pods" in result.stderr

    kubectl = kube.folder / "kubectl"
    kubectl.unlink()
    assert "needs kubectl" in rig.client("ps", "-l", "a=b", PATH=str(kube.folder)).stderr
    kubectl.symlink_to("/bin/echo")
    assert "list of pods in JSON" in rig.client("ps", "-l", "a=b").stderr
