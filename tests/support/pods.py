"""Stands in for a cluster: kubectl's answers, and a kubelet that runs pod specs in namespaces."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml
from cluster import BEACON_JOB, two_machines
from harness import Job, wait_for
from rig import BUILD, ROOT

MANIFESTS = ROOT / "deploy/kubernetes"
# It starts the tools that set a container up, since the image may bring another libc.
LOADER = re.search(r"/\S+/ld-linux\S+", Path("/proc/self/maps").read_text())[0]
TOKEN = "not-a-real-token\n"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become other users")


def of_kind(text, kind):
    return next(one for one in yaml.safe_load_all(text) if one and one["kind"] == kind)


def example_template():
    return of_kind((MANIFESTS / "training.yaml").read_text(), "Job")["spec"]["template"]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def children(pid):
    stats = subprocess.run(["ps", "-o", "pid=", "--ppid", str(pid)], capture_output=True).stdout
    return [int(word) for word in stats.split()]


def shared_folder(rig, mode):
    folder = Path(rig.enter_context(tempfile.TemporaryDirectory(prefix="pt-")))
    folder.chmod(mode)
    return folder


def contained(command, uid, environment, mounts):
    """`command` as pid 1, with no capabilities, on a read-only root that has only /usr."""
    root = "--ro-bind /usr /usr --proc /proc --dev /dev --ro-bind /sys /sys".split()
    for name in ("bin", "lib", "lib64"):
        root += ["--symlink", f"usr/{name}", f"/{name}"]
    for source, target, read_only in mounts:
        # Or only root may enter its parents.
        root += ["--dir", target if Path(source).is_dir() else Path(target).parent]
        root += ["--ro-bind" if read_only else "--bind", source, target]
    environment = {"PATH": "/usr/local/bin:/usr/bin", **environment}
    return [
        *"bwrap --unshare-pid --unshare-ipc --as-pid-1 --cap-add ALL --chdir /".split(),
        *[
            *root,
            "--remount-ro",
            "/",
            LOADER,
            "/usr/bin/setpriv",
            f"--reuid={uid}",
            f"--regid={uid}",
        ],
        *"--clear-groups --no-new-privs --bounding-set=-all --inh-caps=-all".split(),
        *["--ambient-caps=-all", LOADER, "/usr/bin/env", "-i"],
        *[f"{name}={value}" for name, value in environment.items()],
        *command,
    ]


def start_group(rig, name, command, **options):
    """As rig.start, but the command's children are ended too: pid 1 would outlive bwrap."""
    process, log = rig.start(name, command, start_new_session=True, **options)
    rig.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
    return process, log


def start_job(rig, command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process, log = start_group(rig, "job", command, **pipes)
    job = Job(process)
    job.log = log
    return job


def build_image(folder):
    """What the Containerfile puts in /usr/local."""
    subprocess.run(["cmake", "--install", BUILD, "--prefix", folder], check=True)
    recipe = (ROOT / "deploy/container/Containerfile").read_text()
    for script in re.search(r"^COPY (deploy/.*) /usr/local/bin/$", recipe, re.M)[1].split():
        shutil.copy(ROOT / script, folder / "bin")
    compiler = re.search(r"^RUN (cc .*)$", recipe, re.M)[1].split()
    words = [w.replace("/source", str(ROOT)).replace("/staged", str(folder)) for w in compiler]
    subprocess.run([*words, "-Wall", "-Wextra", "-Werror"], check=True)
    folder.chmod(0o755)
    return folder


class FakeCluster:
    """Puts tests/fakes/kubectl on the PATH."""

    def __init__(self, rig, monkeypatch):
        self.folder = rig.new_path("cluster")
        (self.folder / "routes").mkdir(parents=True)
        (self.folder / "kubectl").symlink_to(ROOT / "tests/fakes/kubectl")
        self.pods = []
        self.set_token(TOKEN)
        monkeypatch.setenv("FAKE_CLUSTER", str(self.folder))
        monkeypatch.setenv("PATH", str(self.folder), prepend=":")

    def set_token(self, token):
        secrets = {"secret/planetrace": base64.b64encode(token.encode()).decode()}
        (self.folder / "secrets.json").write_text(json.dumps(secrets))

    def add_pod(self, name, status=None, spec=None, **metadata):
        metadata = {"name": name, "namespace": "default", "labels": {"app": "train"}, **metadata}
        spec = spec or example_template()["spec"]
        pod = {"metadata": metadata, "spec": spec, "status": status or {"phase": "Running"}}
        self.pods.append(pod)
        (self.folder / "pods.json").write_text(json.dumps(self.pods))
        return pod

    def route(self, name, route):
        (self.folder / "routes" / name).write_text(route)

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def forwards(self):
        """The pids of the port-forwards and proxies that still run."""
        calls = [line.split() for line in self.calls()]
        pids = [int(words[0]) for words in calls if {"port-forward", "proxy"} & set(words)]
        return [pid for pid in pids if is_alive(pid)]


class Pod:
    """Runs the init containers. Only the job's own image and command are replaced.

    `secrets` has the files of each volume. `job_files` and `job_variables` are the job's image's.
    """

    def __init__(
        self, rig, image, manifest, network, ip, token=TOKEN, node=None,
        secrets=None, job_files=None, job_variables=None,
    ):  # fmt: skip
        self.rig, self.image, self.network, self.token = rig, image, network, token
        self.job_files, self.job_variables = job_files or {}, job_variables or {}
        self.spec = manifest["spec"]
        self.fields = {
            f"metadata.{key}": manifest["metadata"][key] for key in ("name", "namespace")
        }
        self.fields["status.podIP"] = ip
        for kind in ("labels", "annotations"):
            for key, value in manifest["metadata"].get(kind, {}).items():
                self.fields[f"metadata.{kind}['{key}']"] = value
        self.volumes = {}
        for volume in self.spec["volumes"]:
            folder = node if "hostPath" in volume else shared_folder(rig, 0o777)
            self.volumes[volume["name"]] = folder
            for name, text in (secrets or {}).get(volume["name"], {}).items():
                (folder / name).write_text(text)
                (folder / name).chmod(0o644)
        if token and "planetrace-token" in self.volumes:
            self.give_token(token)
        for container in self.spec.get("initContainers", []):
            if container.get("restartPolicy") == "Always":
                self.start_daemon(container)
            else:
                subprocess.run(self._command(container, image), check=True)

    def give_token(self, token):
        path = self.volumes["planetrace-token"] / "token"
        path.write_text(token)
        path.chmod(0o644)

    def start_daemon(self, container=None):
        self._daemon = container or self._daemon
        self.daemon, self.log = start_group(
            self.rig, "sidecar", self._command(self._daemon, self.image)
        )
        wait_for(self.log.read_text, "the sidecar's first line")

    def signal_daemon_container(self, number):
        os.kill(children(self.daemon.pid)[0], number)
        return self.daemon.wait()

    def kill_daemon_alone(self):
        os.kill(children(children(self.daemon.pid)[0])[0], signal.SIGKILL)

    def start_job(self):
        return start_job(self.rig, self._job_command(BEACON_JOB))

    def run_job(self, program):
        return subprocess.run(self._job_command(program), capture_output=True, text=True)

    def _job_command(self, program):
        image = shared_folder(self.rig, 0o755)
        shutil.copy(program, image)
        words = {"command": [f"/usr/local/{program.name}"], "args": []}
        return self._command({**self.spec["containers"][0], **words}, image)

    def _command(self, container, image):
        is_jobs = container["image"] == self.spec["containers"][0]["image"]
        environment = dict(self.job_variables) if is_jobs else {}
        for variable in container.get("env", []):
            source = variable.get("valueFrom", {})
            if "fieldRef" in source:
                environment[variable["name"]] = self.fields[source["fieldRef"]["fieldPath"]]
            elif "secretKeyRef" not in source:
                environment[variable["name"]] = variable["value"]
            elif self.token:
                environment[variable["name"]] = self.token
        words = [
            re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], word)
            for word in container["command"] + container.get("args", [])
        ]
        mounts = [(image, "/usr/local", True)]
        if is_jobs:
            mounts += [(source, target, True) for target, source in self.job_files.items()]
        for mount in container.get("volumeMounts", []):
            if not mount["name"].startswith("kube-api-access"):
                source = self.volumes[mount["name"]] / mount.get("subPath", "")
                mounts.append((source, mount["mountPath"], mount.get("readOnly")))
        command = contained(words, container["securityContext"]["runAsUser"], environment, mounts)
        return ["nsenter", "-t", str(self.network.pid), "--net", *command]


def run_pods(rig, kube, image, manifests, **options):
    """Up to two pods, each with a network of its own that leads only to the other."""
    pods = []
    for manifest, network in zip(manifests, two_machines(rig), strict=False):
        pods.append(Pod(rig, image, manifest, network, f"10.77.0.{len(pods) + 1}", **options))
        kube.route(manifest["metadata"]["name"], f"netns {network.pid}")
    return pods


def await_jobs(rig, count, *arguments):
    def listed():
        hosts = json.loads(rig.client("ps", "--json", *arguments).stdout)["hosts"]
        return sum(len(host["processes"]) for host in hosts)

    wait_for(lambda: listed() == count, "the jobs")


def capture_jobs(rig, jobs, *arguments):
    """Expects a complete capture that holds what each job wrote."""
    await_jobs(rig, len(jobs), *arguments)
    with rig.capture(*arguments) as session:
        for job in jobs:
            job.do("write 100")
    session.expect_complete()
    assert len(session.space.events("numbered")) == 100 * len(jobs)
    return session
