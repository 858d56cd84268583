"""A real API server, etcd, Job controller, kubectl and Helm, on loopback."""

import base64
import json
import os
import socket
import subprocess

from harness import wait_for
from rig import ROOT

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
            --feature-gates=MutatingAdmissionPolicy=true
            --runtime-config=admissionregistration.k8s.io/v1beta1=true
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
