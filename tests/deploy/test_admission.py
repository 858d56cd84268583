"""One label adds the sidecar and the agent: the chart's policy, on a real API server."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from cluster import Namespace
from control_plane import CHART
from harness import wait_for
from pods import MANIFESTS, Pod, capture_jobs, children, example_template, needs_root, shared_folder

pytestmark = [pytest.mark.slow, needs_root]
RIGHTS = example_template()["spec"]["containers"][0]["securityContext"]


def bare_pod(name="train", label=None, containers=({},), **spec):
    labels = {"app": "train", **({"planetrace": label} if label else {})}
    usual = {"image": "trainer", "securityContext": RIGHTS}
    spec["containers"] = [{"name": f"c{i}", **usual, **one} for i, one in enumerate(containers)]
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def create(plane, where, pod, *flags):
    arguments = [*where, "create", "-f", "-", "-o", "json", *flags]
    return json.loads(plane.run("kubectl", *arguments, text=json.dumps(pod)))


def admitted(plane, where, pod):
    return create(plane, where, pod, "--dry-run=server")


def init_names(pod):
    return [container["name"] for container in pod["spec"].get("initContainers", [])]


@pytest.fixture(scope="module")
def labelled(plane):
    """A Restricted namespace with the label."""
    values = "--set=image.repository=mine,admission.enabled=true,imagePullSecrets[0].name=pull"
    plane.run("helm", "install", "planetrace", CHART, *plane.namespace("policy"), values)
    where = plane.namespace("labelled")
    plane.run("kubectl", "label", "namespace", "labelled", "planetrace=enabled")
    wait_for(lambda: init_names(admitted(plane, where, bare_pod())), "the policy", 60)
    return where


def start_pod(rig, image, manifest, **options):
    network = Namespace(rig, "--net")
    network.run("ip link set lo up")
    return Pod(rig, image, manifest, network, "127.0.0.1", **options)


def test_the_label_on_a_pod_or_its_namespace_decides(plane, labelled):
    plain = plane.namespace("unlabelled")
    added = ["planetrace-agent", "planetrace", "planetrace-preload-0"]
    for where, label, expected in [
        (plain, None, []),
        (plain, "enabled", added),
        (labelled, None, added),
        (labelled, "enabled", added),
        (labelled, "none", []),
    ]:
        assert init_names(admitted(plane, where, bare_pod(label=label))) == expected, (where, label)
    has_own = {**bare_pod(), "spec": example_template()["spec"]}
    assert init_names(admitted(plane, labelled, has_own)) == added[:2]


def test_what_the_pod_has_is_kept(plane, labelled):
    own = [{"name": "LD_PRELOAD", "value": "a.so"}, {"name": "NCCL_PROFILER_PLUGIN", "value": "b"}]
    in_the_way = {"volumeMounts": [{"name": "settings", "mountPath": "/etc"}]}
    pod = bare_pod(
        containers=[{"env": own}, in_the_way, {"image": "other"}],
        initContainers=[{"name": "fetch", "image": "trainer", "securityContext": RIGHTS}],
        volumes=[{"name": "settings", "emptyDir": {}}],
        imagePullSecrets=[{"name": "theirs"}],
    )
    spec = admitted(plane, labelled, pod)["spec"]
    first, second, third = spec["containers"]
    variables = {one["name"]: one["value"] for one in first["env"]}
    assert first["env"][:2] == own and len(variables) == len(first["env"])
    assert variables["PLANETRACE_DAEMON_UID"] == "65532"
    assert "env" not in second
    assert not {"LD_PRELOAD", "ASAN_OPTIONS"} & {one["name"] for one in third["env"]}
    images = [one["image"] for one in spec["initContainers"]]
    assert images == ["trainer", "mine:0.1.0", "mine:0.1.0", "trainer", "other"]
    assert [one["name"] for one in spec["imagePullSecrets"]] == ["theirs", "pull"]


def test_what_would_break_is_spared(plane, labelled):
    for kind in ("requests", "limits"):
        pod = bare_pod(resources={kind: {"cpu": "500m", "memory": "512Mi"}})
        assert init_names(admitted(plane, labelled, pod)) == []
    names = ["nvidia.com/gpumem", "volcano.sh/vgpu-number", "nvidia.com/gpu"]
    pod = bare_pod(containers=[{"resources": {"limits": {name: 1}}} for name in names])
    pod = admitted(plane, labelled, pod)
    assert init_names(pod) == ["planetrace-agent", "planetrace", "planetrace-preload-2"]
    assert ["env" in one for one in pod["spec"]["containers"]] == [False, False, True]


def test_a_daemon_set_spares_the_namespaces_that_refuse_a_host_path(plane, labelled):
    where = {level: plane.namespace(level, level) for level in ("privileged", "baseline")}
    values = "--set=image.repository=mine,admission.enabled=true,mode=daemonSet"
    text = plane.run("helm", "template", "nodes", CHART, values, "-s", "templates/admission.yaml")
    # With another label, so that the other tests' policy leaves these pods alone.
    text = text.replace("{planetrace: enabled}", "{planetrace: nodes}")
    plane.run("kubectl", "apply", "-f", "-", text=text)
    pod = bare_pod(label="nodes")
    wait_for(lambda: init_names(admitted(plane, where["privileged"], pod)), "the policy", 60)
    for strict in (where["baseline"], plane.namespace("restricted")):
        assert init_names(admitted(plane, strict, pod)) == []


def test_the_notes_say_where_pull_secrets_must_be(plane, labelled):
    assert "Copy the Secret pull" in plane.run("helm", "get", "notes", "planetrace", "-n", "policy")


def test_on_the_nodes_network_nobody_is_served_without_a_token(
    rig, plane, labelled, real_kube, image
):
    where = plane.namespace("host-network", "privileged")
    manifest = create(plane, where, bare_pod(label="enabled", hostNetwork=True))
    plane.mark_running(where, [manifest])
    pod = start_pod(rig, image, manifest, token=None)
    real_kube.route("train", f"netns {pod.network.pid}")
    job = pod.start_job()
    job.do("write 1")
    wait_for(lambda: "serves nobody" in pod.log.read_text(), "the daemon's reason")
    query = ("--selector", "app=train", *where, "--timeout", "30s")
    assert "no daemon listens" in rig.client("ps", *query).stderr

    pod.give_token("secret")
    wait_for(lambda: "asks for a token" in rig.client("ps", *query).stderr, "the daemon")
    plane.run(
        "kubectl", *where, *"create secret generic planetrace --from-literal=token=secret".split()
    )
    capture_jobs(rig, [job], *query)


@pytest.mark.parametrize("token", [None, "secret"])
def test_a_labelled_job_is_captured_and_keeps_its_preloads(
    rig, plane, labelled, real_kube, image, token
):
    name = f"with-token-{bool(token)}".lower()
    if token:
        secret = ["generic", "planetrace", f"--from-literal=token={token}"]
        plane.run("kubectl", *labelled, "create", "secret", *secret)
    else:
        plane.attempt("kubectl", *labelled, "delete", "secret", "planetrace")
    plane.run("kubectl", *labelled, "apply", "-f", MANIFESTS / "rbac.yaml")
    binding = f"create rolebinding {name} --role planetrace-capture --user alice"
    plane.run("kubectl", *labelled, *binding.split())
    manifest = bare_pod(name)
    manifest["metadata"]["labels"]["app"] = name
    manifest = create(plane, labelled, manifest)
    plane.mark_running(labelled, [manifest])
    images_own = shared_folder(rig, 0o755) / "ld.so.preload"
    images_own.write_text("libanl.so.1")
    pod = start_pod(
        rig, image, manifest, token=token,
        job_files={"/etc/ld.so.preload": images_own},
        job_variables={"LD_PRELOAD": "libresolv.so.2"},
    )  # fmt: skip
    real_kube.route(name, f"netns {pod.network.pid}")
    job = pod.start_job()
    query = ("--selector", f"app={name}", *labelled, "--context", "alice", "--timeout", "30s")
    capture_jobs(rig, [job], *query)
    maps = Path(f"/proc/{children(job.process.pid)[0]}/maps").read_text()
    assert all(name in maps for name in ("libanl.so", "libresolv.so", "/planetrace/libplanetrace"))
    wrong = rig.client("ps", *query, PLANETRACE_TOKEN="wrong")
    assert ("the token is wrong" in wrong.stderr) == bool(token)


@pytest.mark.parametrize("kind", ["glibc", "sanitized", "musl", "glibc2.28", "glibc2.17"])
def test_a_job_runs_in_any_image(rig, plane, labelled, image, conda_environment, kind):
    """It prints LD_PRELOAD, which Ray wants unset, and whether it has the agent."""
    folder = shared_folder(rig, 0o755)
    (folder / "job.c").write_text("""#include <dlfcn.h>
        #include <stdio.h>
        #include <stdlib.h>
        int main() { printf("%d %d", !!getenv("LD_PRELOAD"), !!dlsym(0, "planetrace_start")); }""")
    compiler, files = ["gcc"] + ["-fsanitize=address"] * (kind == "sanitized"), {}
    if kind == "musl":
        if not shutil.which("musl-gcc"):
            pytest.skip("no musl-gcc: run deploy/setup --slow")
        compiler, files = ["musl-gcc"], {"/usr/lib64": shared_folder(rig, 0o755)}
    elif kind.startswith("glibc2"):
        name = "glibc" if kind == "glibc2.28" else kind
        root = conda_environment(name) / "x86_64-conda-linux-gnu/sysroot"
        compiler += [f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64"]
        files = {"/usr/lib64": (root / "lib64").resolve()}
    subprocess.run([*compiler, folder / "job.c", "-ldl", "-o", folder / "job"], check=True)
    manifest = admitted(plane, labelled, bare_pod())
    variables = {"ASAN_OPTIONS": "detect_leaks=0"}
    pod = start_pod(rig, image, manifest, job_files=files, job_variables=variables)
    result = pod.run_job(folder / "job")
    has_agent = kind not in ("musl", "glibc2.17")
    assert (result.returncode, result.stdout, result.stderr) == (0, f"0 {has_agent:d}", "")
