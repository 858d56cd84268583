"""A real API server, etcd, Job controller, kubectl and Helm, on loopback. There is no kubelet."""

import base64
import json
import os
import shutil
import socket
import subprocess

import pytest
import yaml
from harness import wait_for
from pods import (
    MANIFESTS,
    Pod,
    capture_jobs,
    example_template,
    needs_root,
    of_kind,
    run_pods,
    shared_folder,
)
from rig import ROOT, Rig

pytestmark = [pytest.mark.slow, needs_root]
CHART = ROOT / "deploy/helm/planetrace"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


class ControlPlane:
    """The contexts are `admin`, and `alice`, who starts with no rights."""

    def __init__(self, rig, tools):
        self.tools, folder = tools, rig.folder
        self.environment = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}
        etcd, port = f"http://127.0.0.1:{free_port()}", free_port()
        self._write_credentials(folder, port)
        flags = [f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://127.0.0.1:{free_port()}"]
        flags += [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
        rig.start("etcd", [tools / "etcd", *flags])
        flags = f"""--etcd-servers={etcd} --cert-dir={folder} --secure-port={port}
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --service-cluster-ip-range=10.78.0.0/24 --token-auth-file={folder}/users
            --authorization-mode=RBAC --service-account-issuer=test
            --service-account-key-file={folder}/key
            --service-account-signing-key-file={folder}/key"""
        rig.start("apiserver", [tools / "kube-apiserver", *flags.split()])
        wait_for(lambda: self.attempt("kubectl", "get", "--raw=/readyz").stdout, "the server", 120)
        flags = "--controllers=job,serviceaccount --secure-port=0 --leader-elect=false".split()
        manager = [tools / "kube-controller-manager", f"--kubeconfig={folder}/kubeconfig", *flags]
        rig.start("controllers", manager)

    @staticmethod
    def _write_credentials(folder, port):
        subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)
        tokens = {name: os.urandom(16).hex() for name in ("admin", "alice")}
        users = f"{tokens['admin']},admin,1,system:masters\n{tokens['alice']},alice,2\n"
        (folder / "users").write_text(users)
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
        config = {
            "current-context": "admin",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": tokens[name]}} for name in tokens],
            "contexts": [{"name": n, "context": {"cluster": "test", "user": n}} for n in tokens],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

    def attempt(self, tool, *arguments, text=""):
        command = [self.tools / tool, *arguments]
        return subprocess.run(
            command, env=self.environment, input=text, capture_output=True, text=True
        )

    def run(self, tool, *arguments, text=""):
        result = self.attempt(tool, *arguments, text=text)
        assert result.returncode == 0 and "PodSecurity" not in result.stderr, result.stderr
        return result.stdout

    def namespace(self, name, level="restricted"):
        self.run("kubectl", "create", "namespace", name)
        labels = [f"pod-security.kubernetes.io/{mode}={level}" for mode in ("enforce", "warn")]
        self.run("kubectl", "label", "namespace", name, *labels)
        return ("-n", name)

    def pods(self, where, count):
        def listed():
            return json.loads(self.run("kubectl", *where, "get", "pods", "-o", "json"))["items"]

        wait_for(lambda: len(listed()) == count, "the Job's pods", 120)
        return listed()

    def mark_running(self, where, pods):
        for pod in pods:
            patch = ["--subresource=status", "-p", '{"status": {"phase": "Running"}}']
            self.run("kubectl", *where, "patch", "pod", pod["metadata"]["name"], *patch)

    def token(self, where):
        path = "jsonpath={.data.token}"
        encoded = self.run("kubectl", *where, "get", "secret", "planetrace", "-o", path)
        return base64.b64decode(encoded).decode()


@pytest.fixture(scope="module")
def plane(tmp_path_factory, conda_environment):
    with Rig(tmp_path_factory.mktemp("plane")) as rig:
        yield ControlPlane(rig, conda_environment("kubernetes") / "bin")


@pytest.fixture
def real_kube(plane, kube, monkeypatch):
    (kube.folder / "real").symlink_to(plane.tools / "kubectl")
    for name, value in plane.environment.items():
        monkeypatch.setenv(name, value)
    return kube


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
        assert pod.get(field, False) == is_on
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
