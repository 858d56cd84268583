"""Pods with hostNetwork, which share their node's ports."""

import concurrent.futures
import json
import signal

import grpc
import pytest
from cluster import BEACON_JOB, Namespace, capture_briefly
from harness import wait_for
from pods import TOKEN, Pod, await_jobs, capture_jobs, example_template, needs_root

SELECTOR = ("--selector", "app=train")


def add_pod(kube, name, spec=None, **metadata):
    spec = {**(spec or example_template()["spec"]), "hostNetwork": True}
    return kube.add_pod(name, spec=spec, **metadata)


@pytest.fixture
def start_on_node(rig, kube, image):
    node = Namespace(rig, "--net")
    node.run("ip link set lo up")

    def start(name, **metadata):
        kube.route(name, f"netns {node.pid}")
        pod = Pod(rig, image, add_pod(kube, name, **metadata), node, "127.0.0.1")
        wait_for(lambda: "msg=ready" in pod.log.read_text(), "the daemon")
        return pod

    return start


@needs_root
def test_each_pod_of_a_node_gets_its_own_data(rig, kube, way, start_on_node):
    stranger = start_on_node("stranger", labels={"app": "other"}).start_job()
    jobs = [start_on_node(name).start_job() for name in ("b", "a")]
    await_jobs(rig, 2, *SELECTOR)
    with rig.capture(*SELECTOR) as session:
        for job, count in zip([stranger, *jobs], (1, 20, 300), strict=True):
            job.do(f"write {count}")
    session.expect_complete()
    assert [host["pod"] for host in session.hosts] == ["default/b", "default/a"]
    fewer, more = (int(host["processes"][0]["events"]) for host in session.hosts)
    assert more - fewer == 280 and len(session.space.events("numbered")) == 320
    assert {host["clock"]["method"] for host in session.hosts} == {"reference", "peer"}
    capture_jobs(rig, [stranger], "--selector", "app=other")


@needs_root
def test_a_pod_whose_daemon_is_down_does_not_get_its_neighbours(rig, kube, start_on_node):
    job = start_on_node("a").start_job()
    start_on_node("b").signal_daemon_container(signal.SIGTERM)
    await_jobs(rig, 1, *SELECTOR)
    job.do("beat 1000")
    session = capture_briefly(rig, *SELECTOR)
    a, b = session.hosts
    assert (session.exit_code, a["status"], b["status"]) == (3, "complete", "failed")
    assert "daemon of another pod" in b["reason"] and not b["processes"]


def test_a_daemon_that_does_not_know_its_pod_stands_for_no_other(rig, kube):
    spec = example_template()["spec"]
    sidecar = spec["initContainers"][1]
    sidecar["args"] = [word for word in sidecar["args"] if not word.startswith("--pod")]
    daemon = rig.tcp_daemon("a", "--sidecar", PLANETRACE_TOKEN=TOKEN)
    daemon.job(BEACON_JOB).do("beat 1000")
    for name in ("b", "a"):
        add_pod(kube, name, spec, labels={"app": "train", "is": name})
        kube.route(name, daemon.address.split(":")[1])
    session = capture_briefly(rig, *SELECTOR)
    assert session.exit_code == 3
    assert [host["status"] for host in session.hosts] == ["failed", "complete"]
    assert "named a, is not known to be its own" in rig.client("ps", "-l", "is=b").stderr


def test_a_daemon_that_could_be_any_pods_serves_one_with_a_warning_and_never_two(rig, kube):
    spec = {"containers": [{"name": "job", "ports": [{"name": "planetrace", "containerPort": 1}]}]}
    daemon = rig.tcp_daemon("the-node")
    for name in ("a", "b"):
        add_pod(kube, name, spec, labels={"app": "train", "is": name})
        kube.route(name, daemon.address.split(":")[1])
    alone = rig.client("ps", "-l", "is=a")
    assert alone.returncode == 0 and "may be another pod's" in alone.stderr
    assert "warning  pods: the daemon of a may be" in rig.client("doctor", "-l", "is=a").stdout
    assert rig.client("doctor", *SELECTOR).stdout.count("with --pod NAMESPACE/NAME") == 2
    hosts = json.loads(rig.client("ps", "--json", *SELECTOR).stdout)["hosts"]
    assert [host["status"] for host in hosts] == ["failed", "failed"]


def spec_with(listen, has_pod_flag=True):
    spec = example_template()["spec"]
    sidecar = spec["initContainers"][1]
    dropped = ("--listen",) if has_pod_flag else ("--listen", "--pod")
    kept = [word for word in sidecar["args"] if not word.startswith(dropped)]
    sidecar["args"] = [*kept, f"--listen={listen}"]
    return spec


@pytest.mark.parametrize(
    ("code", "has_pod_flag"),
    [("UNAUTHENTICATED", True), ("FAILED_PRECONDITION", False), ("UNIMPLEMENTED", False)],
)
def test_another_holder_of_the_port_is_not_sent_the_token(rig, kube, code, has_pod_flag):
    calls = []

    def refuse(_, context):
        context.set_trailing_metadata([("grpc-status-details-bin", b"a challenge")])
        context.abort(grpc.StatusCode[code], "not yours")

    class Holder(grpc.GenericRpcHandler):
        def service(self, call):
            calls.append(call.invocation_metadata)
            return grpc.unary_unary_rpc_method_handler(refuse)

    holder = grpc.server(concurrent.futures.ThreadPoolExecutor(1), [Holder()])
    add_pod(kube, "a", spec_with("127.0.0.1:7431", has_pod_flag))
    kube.route("a", str(holder.add_insecure_port("127.0.0.1:0")))
    holder.start()
    rig.callback(holder.stop, None)
    folder = rig.new_path("session")
    folder.mkdir()
    stream = {"file": "host-0.chunks", "capture_id": "1", "unfinished": True}
    hosts = [{"name": "a", "address": "k8s://default/a:7431", "stream": stream}]
    (folder / "session.json").write_text(json.dumps({"format_version": 1, "hosts": hosts}))
    for command, environment in [
        (("ps", *SELECTOR), {}),
        (("ps", *SELECTOR), {"PLANETRACE_TOKEN": TOKEN}),
        (("fetch", folder), {}),
    ]:
        calls.clear()
        result = rig.client(*command, **environment)
        reason = "is no planetraced" if code == "UNIMPLEMENTED" else "not yours"
        assert result.returncode == 1 and reason in result.stderr
        assert calls and TOKEN.strip() not in str(calls)
        assert ("Proof " in str(calls)) == has_pod_flag


def test_a_daemon_that_takes_no_proof_is_told_to_be_upgraded(rig, kube):
    # Without the flag that its manifest has, it gives no challenge, like one of an earlier release.
    daemon = rig.tcp_daemon("a", "--sidecar", PLANETRACE_TOKEN=TOKEN)
    kube.route("a", daemon.address.split(":")[1])
    add_pod(kube, "a", spec_with(daemon.address))
    result = rig.client("ps", *SELECTOR)
    assert result.returncode == 1 and "give the sidecar this client's release" in result.stderr


def test_a_proof_of_the_token_opens_the_daemon_only_on_the_port_that_was_dialled(rig, kube):
    daemon = rig.tcp_daemon("a", "--sidecar", "--pod=default/a", PLANETRACE_TOKEN=TOKEN)
    kube.route("a", daemon.address.split(":")[1])
    add_pod(kube, "a", spec_with(daemon.address))
    assert rig.client("ps", *SELECTOR).returncode == 0
    assert "token is wrong" in rig.client("ps", *SELECTOR, PLANETRACE_TOKEN="other").stderr

    # Now the route stands for a holder of the pod's port that passes all on to the daemon.
    kube.pods.clear()
    add_pod(kube, "a", spec_with("127.0.0.1:7431"))
    assert "token is wrong" in rig.client("ps", *SELECTOR).stderr
