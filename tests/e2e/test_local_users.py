"""Users of one machine who reach a daemon over loopback, with no credentials."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from cluster import BEACON_JOB, Namespace, make_certificates
from harness import wait_for
from rig import AGENT, PLANETRACE, PLANETRACED

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

ALICE, BOB, NOBODY = 61001, 61002, 65534
EVERYONE = [0, ALICE, BOB]
SYSTEM_PYTHON = "/usr/bin/python3"  # The tests' own may lie in a folder that only root can enter.
# Carries connections to a port, as sshd does for the user who has logged in.
TUNNEL = """
import socket, sys, threading
def carry(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    ends = listener.accept()[0], socket.create_connection((sys.argv[1], int(sys.argv[2])))
    for pair in ends, ends[::-1]:
        threading.Thread(target=carry, args=pair).start()
"""
SCRAPE = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("GET", "/metrics", headers={"Authorization": sys.argv[2]})
print(connection.getresponse().read().decode())
"""
# Runs a command for which the kernel has no netlink sockets, as in a sandbox.
WITHOUT_NETLINK = """
import ctypes, os, platform, struct, sys
SOCKET = {"x86_64": 41, "aarch64": 198}[platform.machine()]
LOAD, EQUALS, RETURN, AF_NETLINK, ALLOW, EAFNOSUPPORT = 0x20, 0x15, 6, 16, 0x7FFF0000, 0x50061
code = [(LOAD, 0, 0, 0), (EQUALS, 0, 3, SOCKET), (LOAD, 0, 0, 16), (EQUALS, 0, 1, AF_NETLINK),
        (RETURN, 0, 0, EAFNOSUPPORT), (RETURN, 0, 0, ALLOW)]
words = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in code))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0
assert prctl(22, 2, struct.pack("HP", len(code), ctypes.addressof(words))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def as_user(uid):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


@pytest.fixture(scope="module")
def shared():
    """A folder with the programs, which every user may use."""
    with tempfile.TemporaryDirectory(prefix="pt-") as name:
        for program in (PLANETRACE, PLANETRACED, AGENT, BEACON_JOB):
            shutil.copy(program, name)
        os.chmod(name, 0o777)
        yield Path(name)


class Machine:
    def __init__(self, rig, shared):
        self.rig, self.shared = rig, shared

    def client(self, uid, *arguments, prefix=()):
        command = [*prefix, *as_user(uid), self.shared / "planetrace", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    def uids_seen(self, uid, *arguments, prefix=()):
        result = self.client(uid, "ps", "--json", *arguments, prefix=prefix)
        assert result.returncode == 0, result.stderr
        return sorted(p["uid"] for p in json.loads(result.stdout)["hosts"][0]["processes"])

    def daemon(self, *flags, listen="127.0.0.1:0", users=EVERYONE, **options):
        daemon = self.rig.daemon("--listen", listen, *flags, **options)
        daemon.runtime_dir.chmod(0o755)
        for uid in users:
            self.start_job(as_user(uid), daemon.environment)
        wait_for(lambda: len(daemon.processes()) == len(users), "the jobs")
        return daemon

    def start_job(self, prefix, environment):
        environment = {**environment, "LD_LIBRARY_PATH": str(self.shared)}
        command = [*prefix, self.shared / "beacon_job"]
        self.rig.start("job", command, environment, stdin=subprocess.PIPE)

    def daemon_of_alice(self, *prefix):
        """Returns its process and address, once it has a job of hers."""
        folder = Path(tempfile.mkdtemp(dir=self.shared))
        os.chown(folder, ALICE, ALICE)
        environment = {"PLANETRACE_RUNTIME_DIR": str(folder)}
        command = [*as_user(ALICE), *prefix, self.shared / "planetraced", "--listen", "127.0.0.1:0"]
        process, log = self.rig.start("daemon", command, environment)
        wait_for(lambda: "msg=ready" in log.read_text(), "the daemon")
        self.start_job(as_user(ALICE), environment)
        ps = [*as_user(ALICE), self.shared / "planetrace", "ps"]
        wait_for(lambda: subprocess.check_output(ps, env={**os.environ, **environment}), "the job")
        return process, re.search(r"msg=listening address=(\S+)", log.read_text())[1]

    def tunnel(self, uid, host, port):
        _, log = self.rig.start("tunnel", [*as_user(uid), SYSTEM_PYTHON, "-c", TUNNEL, host, port])
        wait_for(log.read_text, "the tunnel")
        return f"127.0.0.1:{log.read_text().strip()}"


@pytest.fixture
def machine(rig, shared):
    return Machine(rig, shared)


def logged_address(daemon, what):
    return re.search(rf'{what}" address=(\S+)', daemon.log.read_text())[1]


@pytest.mark.parametrize(
    "prefix", [[], [SYSTEM_PYTHON, "-c", WITHOUT_NETLINK]], ids=["diag", "proc"]
)
@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0", "[::ffff:127.0.0.3]:0"])
def test_each_user_sees_their_own(machine, listen, prefix):
    if listen == "[::1]:0" and "00000001 " not in Path("/proc/net/if_inet6").read_text():
        pytest.skip("this machine has no IPv6 loopback address")
    daemon = machine.daemon(listen=listen, command=[*prefix, PLANETRACED])
    assert machine.uids_seen(0, daemon.address) == EVERYONE
    assert machine.uids_seen(ALICE, daemon.address) == [ALICE]
    assert machine.uids_seen(NOBODY, daemon.address) == []


def test_a_tunnel_has_the_rights_of_its_user_in_either_family(machine):
    daemon = machine.daemon("--sidecar")
    port = daemon.address.split(":")[1]
    for host in ("127.0.0.1", "::ffff:127.0.0.1"):
        assert machine.uids_seen(0, machine.tunnel(BOB, host, port)) == [BOB]


def test_a_users_daemon_shows_nothing_to_another_user(machine):
    _, address = machine.daemon_of_alice()
    assert [machine.uids_seen(uid, address) for uid in (ALICE, 0, BOB)] == [[ALICE], [ALICE], []]
    folder = machine.shared / "bobs"
    assert machine.client(BOB, "capture", address, "-d", "50ms", "-o", folder).returncode == 1
    assert "beacon_job" not in (folder / "session.json").read_text()


def test_a_caller_who_has_hung_up_does_not_pass_for_root(machine):
    """The kernel shows a closed socket as root's. Its request must not be served as that."""
    daemon = machine.daemon("--metrics-listen", "127.0.0.1:0", users=[0])
    script = """if True:
        import socket, sys
        def frame(kind, flags, stream, data):
            return len(data).to_bytes(3, "big") + bytes([kind, flags, 0, 0, 0, stream]) + data
        headers = {":method": "POST", ":scheme": "http", ":authority": "a", "te": "trailers",
                   ":path": "/planetrace.v1.Profiler/Prepare", "content-type": "application/grpc"}
        block = b"".join(bytes([0, len(k)]) + k.encode() + bytes([len(v)]) + v.encode()
                         for k, v in sorted(headers.items()))
        with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as one:
            one.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n" + frame(4, 0, 0, b"")
                        + frame(1, 4, 1, block) + frame(0, 1, 1, bytes(5)))"""
    daemon.process.send_signal(signal.SIGSTOP)
    port = daemon.address.split(":")[1]
    subprocess.run([*as_user(BOB), SYSTEM_PYTHON, "-c", script, port], check=True)
    daemon.process.send_signal(signal.SIGCONT)
    assert machine.uids_seen(0, daemon.address) == [0]
    assert "capture prepared" not in daemon.log.read_text()


def test_a_relay_does_not_lend_its_user(machine, tmp_path):
    token = ["--token-file", make_certificates(tmp_path / "keys") / "token"]
    token[1] = shutil.copy(token[1], machine.shared)
    os.chmod(token[1], 0o644)
    relay = machine.daemon("--relay-to", "127.0.0.0/8,::1", users=[])
    guarded_relay = machine.daemon("--relay-to", "127.0.0.0/8", *token, users=[])
    open_host, guarded_host = machine.daemon(), machine.daemon(*token, users=[ALICE])
    assert machine.uids_seen(0, "--via", relay.address, open_host.address) == EVERYONE
    for via in ([relay.address], [guarded_relay.address, *token]):
        result = machine.client(BOB, "ps", "--via", *via, open_host.address)
        assert (result.returncode, result.stdout) == (1, "") and "on behalf of" in result.stderr
    assert machine.uids_seen(BOB, "--via", relay.address, guarded_host.address, *token) == [ALICE]
    result = machine.client(
        BOB, "ps", "--via", relay.address, "[::1]:" + relay.address.split(":")[1]
    )
    assert "use 127.0.0.1" in result.stderr


def test_tensorflows_service_follows_the_rule(machine):
    import grpc
    from tensorflow_protocol import SERVICE, encode

    daemon = machine.daemon("--tensorflow-listen", "127.0.0.1:0")
    pids = {p["uid"]: str(p["pid"]) for p in daemon.processes()}
    tunnel = machine.tunnel(ALICE, *logged_address(daemon, "tensorflow").split(":"))
    with grpc.insecure_channel(tunnel, [("grpc.enable_http_proxy", 0)]) as channel:
        channel.unary_unary(f"/{SERVICE}/Profile")(encode({4: {9: 50}, 6: b"run", 9: 1}))
    assert re.findall(r" pids=(\S+)", daemon.log.read_text()) == [pids[ALICE]]


def test_metrics_follow_the_rule_unless_the_token_is_shown(machine):
    daemon = machine.daemon("--metrics-listen", "127.0.0.1:0", PLANETRACE_TOKEN="made-up")

    def scrape(uid, authorization=""):
        command = [SYSTEM_PYTHON, "-c", SCRAPE, logged_address(daemon, "metrics"), authorization]
        text = subprocess.check_output([*as_user(uid), *command], text=True)
        return int(re.search(r"^planetrace_agents (\d+)", text, re.M)[1]), "events_total" in text

    assert scrape(0) == scrape(BOB, "Bearer made-up") == (3, True)
    assert scrape(BOB) == scrape(BOB, "Bearer wrong") == (1, False)
    assert scrape(NOBODY) == (0, False)


def test_root_reaches_a_pod_whose_user_namespace_has_no_number_for_it(machine, rig):
    Namespace(rig, "--net")  # Skips the test where there can be none.
    in_pod = ["unshare", "-r", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    process, address = machine.daemon_of_alice(*in_pod)
    as_kubelet = ["nsenter", "-t", str(process.pid), "--net"]
    assert machine.uids_seen(0, address, prefix=as_kubelet) == [0]


def test_a_user_namespace_on_the_machines_network_trusts_no_stranger(machine, rig):
    Namespace(rig, "--net")
    _, address = machine.daemon_of_alice("unshare", "-r")
    assert machine.uids_seen(ALICE, address) == [0]
    result = machine.client(BOB, "ps", address)
    assert (result.returncode, result.stdout) == (1, "") and "user namespace" in result.stderr
