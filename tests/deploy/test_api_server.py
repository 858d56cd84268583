"""The manifests, the chart and the rights, on a real API server."""

import json
import os
import shutil
import subprocess

import pytest
import yaml
from cluster import BEACON_JOB, closed_port, make_certificates, two_machines
from control_plane import CHART
from harness import wait_for
from pods import (
    MANIFESTS,
    Pod,
    await_jobs,
    capture_jobs,
    example_template,
    needs_root,
    of_kind,
    run_pods,
    shared_folder,
)
from rig import PLANETRACE, ROOT

pytestmark = [pytest.mark.slow, needs_root]


def capture_as_alice(rig, plane, kube, image, where, manifests):
    plane.mark_running(where, manifests)
    pods = run_pods(rig, kube, image, manifests, token=plane.token(where))
    query = ("--selector", "app=train", *where, "--context", "alice", "--timeout", "30s")
    session = capture_jobs(rig, [pod.start_job() for pod in pods], *query)
    assert [host["name"] for host in session.hosts] == [m["metadata"]["name"] for m in manifests]


def grant_by_hand(plane, where):
    plane.run(
        "kubectl", *where, "create", "secret", "generic", "planetrace", "--from-literal=token=t"
    )
    plane.run("kubectl", *where, "apply", "-f", MANIFESTS / "rbac.yaml")
    binding = "create rolebinding planetrace-capture --role planetrace-capture --user alice"
    plane.run("kubectl", *where, *binding.split())


def test_the_plain_manifest_is_admitted_and_the_role_is_needed(rig, plane, real_kube):
    where = plane.namespace("plain")
    plane.run("kubectl", *where, "apply", "-f", MANIFESTS / "training.yaml")
    pods = plane.pods(where, 4)
    refused = plane.attempt("kubectl", *where, "run", "unrestricted", "--image=trainer")
    assert "violates PodSecurity" in refused.stderr

    def complaints():
        return rig.client("ps", "-l", "app=train", *where, "--context", "alice").stderr

    assert 'cannot list resource "pods"' in complaints()
    grant_by_hand(plane, where)
    assert complaints().count("the pod is pending") == 4
    plane.mark_running(where, pods[:1])
    without_forward = '[{"op": "remove", "path": "/rules/1"}]'
    plane.run(
        "kubectl", *where, "patch", "role/planetrace-capture", "--type=json", "-p", without_forward
    )
    assert 'resource "pods/portforward"' in complaints()


def test_the_component_adds_a_working_sidecar_to_a_job(rig, plane, real_kube, image, tmp_path):
    where = plane.namespace("component")
    job = of_kind((MANIFESTS / "training.yaml").read_text(), "Job")
    job["spec"].update(completions=2, parallelism=2)
    spec = job["spec"]["template"]["spec"]
    del spec["initContainers"], spec["volumes"], spec["containers"][0]["volumeMounts"]
    spec["containers"][0]["env"] = [{"name": "LD_PRELOAD", "value": "libm.so.6"}]
    spared = {**job, "metadata": {"name": "spared", "labels": {"planetrace": "none"}}}
    (tmp_path / "jobs.yaml").write_text(json.dumps(job) + "\n---\n" + json.dumps(spared))
    kustomization = {
        "resources": ["jobs.yaml"],
        "components": [os.path.relpath(MANIFESTS / "component", tmp_path)],
        "images": [{"name": "planetrace", "newName": "mine/planetrace"}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(kustomization))
    jobs = list(yaml.safe_load_all(plane.run("kubectl", "kustomize", tmp_path)))
    jobs.remove(spared)
    plane.run("kubectl", *where, "apply", "-f", "-", text=yaml.safe_dump_all(jobs))

    pods = plane.pods(where, 2)
    assert pods[0]["spec"]["initContainers"][1]["image"].startswith("mine/planetrace:")
    assert pods[0]["spec"]["containers"][0]["env"][0]["value"].startswith("libm.so.6:/planetrace/")
    grant_by_hand(plane, where)
    capture_as_alice(rig, plane, real_kube, image, where, pods)


def test_the_chart_installs_a_job_that_alice_captures(rig, plane, real_kube, image):
    where = plane.namespace("chart")
    values = "image.repository=mine,job.image=trainer,daemon.uid=1000650000,daemon.port=7500"
    values += ",rbac.subjects[0].kind=User,rbac.subjects[0].name=alice"
    plane.run("helm", "lint", "--strict", CHART, "--set", values)
    assert "--selector app=train" in plane.run(
        "helm", "install", "train", CHART, *where, "--set", values
    )
    token = plane.token(where)
    plane.run("helm", "upgrade", "train", CHART, *where, "--set", values)
    assert plane.token(where) == token
    capture_as_alice(rig, plane, real_kube, image, where, plane.pods(where, 2))


def test_the_chart_agrees_with_the_plain_manifests(plane):
    assert (
        "image.repository" in plane.attempt("helm", "template", CHART, "--set=job.image=a").stderr
    )
    text = plane.run("helm", "template", CHART, "--set=image.repository=planetrace,job.image=a")
    containers = of_kind(text, "Job")["spec"]["template"]["spec"]["initContainers"]
    for container in containers:
        del container["imagePullPolicy"]
    assert containers == example_template()["spec"]["initContainers"]
    plain = of_kind((MANIFESTS / "rbac.yaml").read_text(), "Role")
    assert of_kind(text, "Role")["rules"] == plain["rules"]


@pytest.mark.parametrize(
    "mode, kind, field",
    [("sidecar", "Job", "shareProcessNamespace"), ("daemonSet", "DaemonSet", "hostPID")],
)
def test_the_chart_reads_processes_only_on_request(plane, mode, kind, field):
    where = plane.namespace(f"reads-{kind.lower()}", "privileged")
    for is_on in (False, True):
        values = [f"--set=image.repository=a,job.image=b,mode={mode}"]
        values += ["--set=daemon.readProcesses=true"] * is_on
        text = plane.run("helm", "template", "train", CHART, *where, *values)
        plane.run("kubectl", *where, "apply", "--dry-run=server", "-f", "-", text=text)
        pod = of_kind(text, kind)["spec"]["template"]["spec"]
        *others, daemon = pod["initContainers" if mode == "sidecar" else "containers"]
        rights = daemon["securityContext"]
        assert pod.get(field, False) == (is_on or mode == "daemonSet")
        assert rights["capabilities"].get("add", []) == ["SYS_PTRACE", "DAC_OVERRIDE"] * is_on
        assert (rights["runAsUser"] == 0) == (is_on or mode == "daemonSet")
        assert ("--read-any-process" in daemon["args"]) == (is_on and mode == "daemonSet")
        assert all("add" not in other["securityContext"]["capabilities"] for other in others)


def test_another_chart_can_include_the_sidecar(plane, tmp_path):
    manual = (ROOT / "docs/kubernetes.md").read_text().split("### In a chart of your own")[1]
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/pod.yaml").write_text(
        "kind: Pod\n" + manual.split("```yaml\n")[1].split("```")[0]
    )
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: mine, version: 1.0.0}")
    shutil.copytree(CHART, tmp_path / "charts/planetrace")
    text = plane.run("helm", "template", tmp_path, "--set=planetrace.image.repository=mine")
    assert of_kind(text, "Pod")["spec"]["initContainers"][1]["image"].startswith("mine:0.")


def test_the_daemon_set_serves_the_pods_of_its_node(rig, plane, kube, image):
    where = plane.namespace("per-node", "privileged")
    values = "--set=image.repository=mine,job.image=trainer,mode=daemonSet"
    plane.run("helm", "install", "train", CHART, *where, values)
    text = plane.run("kubectl", *where, "get", "daemonset", "train", "-o", "yaml")
    template = of_kind(text, "DaemonSet")["spec"]["template"]
    owner = {"ownerReferences": [{"kind": "DaemonSet"}], "labels": template["metadata"]["labels"]}
    manifest = kube.add_pod("x7k2p", spec={**template["spec"], "nodeName": "gpu-1"}, **owner)
    node = shared_folder(rig, 0o755)
    (daemon,) = run_pods(rig, kube, image, [manifest], node=node)
    daemon.start_daemon(daemon.spec["containers"][0])
    pods = [Pod(rig, image, one, daemon.network, "", node=node) for one in plane.pods(where, 2)]
    session = capture_jobs(rig, [pod.start_job() for pod in pods], "--selector", "app=planetrace")
    assert [host["name"] for host in session.hosts] == ["gpu-1"]


def test_the_chart_serves_tls_beyond_loopback(rig, plane, kube, image, tmp_path):
    values = "--set=image.repository=a,job.image=b,daemon.listen=0.0.0.0"
    assert "needs TLS" in plane.attempt("helm", "template", CHART, values).stderr
    text = plane.run("helm", "template", CHART, values, "--set=daemon.tls.secretName=keys")
    spec = of_kind(text, "Job")["spec"]["template"]["spec"]
    index = {"batch.kubernetes.io/job-completion-index": "0"}
    manifest = kube.add_pod("a", spec=spec, annotations=index)
    keys = make_certificates(tmp_path)
    files = {"tls.crt": keys / "daemon.pem", "tls.key": keys / "daemon.key"}
    secrets = {"planetrace-tls": {name: path.read_text() for name, path in files.items()}}
    near, far = two_machines(rig)
    pod = Pod(rig, image, manifest, near, "10.77.0.1", secrets=secrets)
    kube.route("a", f"netns {near.pid}")
    trust = ["--tls-ca", keys / "ca.pem", "--tls-name", "planetrace"]
    pod.start_job()
    await_jobs(rig, 1, "--selector", "app=train", *trust)
    token = ["--token-file", pod.volumes["planetrace-token"] / "token"]
    subprocess.run([*far.prefix, PLANETRACE, "ps", "10.77.0.1", *trust, *token], check=True)


def test_many_pods_share_one_real_kubectl(rig, plane, real_kube, tmp_path):
    """Real from the client to the API server's call to the kubelet."""
    where = plane.namespace("many")
    keys = make_certificates(tmp_path)
    kubelet = [
        ROOT / "tests/fakes/pod_streams",
        "kubelet",
        keys / "daemon.pem",
        keys / "daemon.key",
    ]
    log = rig.start("kubelet", kubelet)[1]
    wait_for(log.read_text, "the kubelet's port")
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": int(log.read_text())}},
    }
    objects = [{"kind": "Node", "metadata": {"name": "gpu-1"}, "status": status}]
    spec, jobs = {**example_template()["spec"], "nodeName": "gpu-1"}, []
    for name in [f"train-{i}" for i in range(10)] + ["deaf"]:
        labels = {"app": "deaf" if name == "deaf" else "train"}
        objects += [{"kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}]
        address = closed_port(rig)
        if name != "deaf":
            daemon = rig.tcp_daemon(name, "--sidecar", PLANETRACE_TOKEN="t")
            address = daemon.address
            jobs.append(daemon.job(BEACON_JOB))
        real_kube.route(name, address.split(":")[1])
    text = yaml.safe_dump_all({"apiVersion": "v1", **one} for one in objects)
    plane.run("kubectl", *where, "create", "-f", "-", text=text)
    plane.mark_running(where, objects[1:])
    grant_by_hand(plane, where)

    query = ("-l", "app=train", *where, "--context", "alice", "--timeout", "30s")
    await_jobs(rig, len(jobs), *query)
    with rig.capture(*query) as session:
        jobs[0].do("noise 5000")
        assert len(real_kube.forwards()) == 1
    session.expect_complete()
    assert len(session.hosts) == 10 and len(session.space.events("noise")) == 5000
    assert "logs deaf -c planetrace" in rig.client("ps", *query, "-l", "app=deaf").stderr
    without_forward = '[{"op": "remove", "path": "/rules/1"}]'
    plane.run(
        "kubectl", *where, "patch", "role/planetrace-capture", "--type=json", "-p", without_forward
    )
    assert 'cannot get resource "pods/portforward"' in rig.client("ps", *query).stderr
    assert not real_kube.forwards()
