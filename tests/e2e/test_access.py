"""Who gets in, what they see, and where a relay goes."""

import json
import os
import shutil
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

import grpc
import pytest
import xspace_reader
from cluster import (
    BEACON_JOB,
    capture_briefly,
    closed_port,
    make_certificates,
    raw_call,
    two_machines,
)
from harness import wait_for
from rig import AGENT, PLANETRACE, PLANETRACED


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("keys"))


@pytest.fixture(scope="module")
def other_keys(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("other-keys"))


def serve_tls(keys):
    return ["--tls-cert", keys / "daemon.pem", "--tls-key", keys / "daemon.key"]


def trust(keys):
    return ["--tls-ca", keys / "ca.pem", "--tls-name", "planetrace"]


def identity(keys):
    return ["--tls-cert", keys / "alice.pem", "--tls-key", keys / "alice.key"]


def refusal(result):
    assert result.returncode == 1, result.stderr
    return result.stderr


def test_a_token_is_needed_and_never_shown(rig, keys, other_keys):
    token = (keys / "token").read_text().strip()
    daemon = rig.tcp_daemon("a", "--token-file", keys / "token")
    daemon.job(BEACON_JOB, first=["beat 300"])
    assert "asks for a token" in refusal(rig.client("ps", daemon.address))
    for wrong in (token[:-1], token + "0", (other_keys / "token").read_text()):
        assert "wrong" in refusal(rig.client("ps", daemon.address, PLANETRACE_TOKEN=wrong))
    assert "token" in refusal(capture_briefly(rig, daemon.address).result)

    saved_on_windows = rig.new_path("token")
    saved_on_windows.write_bytes(b"\xef\xbb\xbf" + token.encode() + b"\r\n")
    assert rig.client("ps", daemon.address, "--token-file", saved_on_windows).returncode == 0
    session = capture_briefly(rig, daemon.address, PLANETRACE_TOKEN=token, USER="alice")
    assert session.exit_code == 0
    log = daemon.log.read_text()
    assert "msg=refused" in log and "alice@" in log
    assert token[:16] not in log + (session.folder / "session.json").read_text()


def test_every_method_asks_for_the_token(rig, keys):
    daemon = rig.tcp_daemon("a", "--token-file", keys / "token", "--relay-to", "127.0.0.1")
    api = (Path(__file__).parents[2] / "proto/profiler.proto").read_text()
    methods = [line.split()[1].split("(")[0] for line in api.splitlines() if " rpc " in line]
    assert len(methods) >= 10
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in methods:
            with pytest.raises(grpc.RpcError) as refused:
                list(channel.stream_stream(f"/planetrace.v1.Profiler/{method}")(iter([b""])))
            assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED, method


def test_each_wrong_certificate_is_refused(rig, keys, other_keys):
    daemon = rig.tcp_daemon("a", *serve_tls(keys), "--tls-client-ca", keys / "ca.pem")
    daemon.job(BEACON_JOB, first=["beat 300"])
    wrong_name = ["--tls-ca", keys / "ca.pem", "--tls-name", "other"]
    mismatched = ["--tls-cert", keys / "alice.pem", "--tls-key", keys / "daemon.key"]
    as_daemon = serve_tls(keys)
    for flags, hint in [
        ([], "--tls-ca"),
        (trust(keys), "--tls-cert"),
        (trust(keys) + identity(other_keys), "--tls-cert"),
        (trust(keys) + as_daemon, "--tls-cert"),
        (trust(keys) + mismatched, "--tls-key"),
        (trust(other_keys) + identity(keys), "--tls-ca"),
        (wrong_name + identity(keys), "--tls-name"),
    ]:
        assert hint in refusal(rig.client("ps", daemon.address, *flags)), flags
    assert capture_briefly(rig, daemon.address, *trust(keys), *identity(keys)).exit_code == 0
    assert "certificate=alice" in daemon.log.read_text()
    assert "TLS" in refusal(rig.client("ps", rig.tcp_daemon("plain").address, *trust(keys)))


def test_a_failure_to_connect_is_explained_through_a_relay_too(rig, keys, other_keys):
    daemon = rig.tcp_daemon("a", *serve_tls(keys))
    via = ["--via", rig.tcp_daemon("relay", "--relay-to", "127.0.0.1").address, "--via-no-tls"]
    for flags, hint in [
        ([], "if the daemon serves TLS"),
        (trust(other_keys), "handshake failed"),
        (["--tls-ca", keys / "ca.pem"], "for another name"),
    ]:
        for route in ([], via):
            assert hint in refusal(rig.client("ps", daemon.address, *route, *flags)), route


def test_a_key_of_another_certificate_stops_the_daemon(rig, keys):
    flags = ["--listen", "127.0.0.1:0", "--tls-cert", keys / "daemon.pem", "--tls-key"]
    command = [PLANETRACED, "--runtime-dir", rig.new_path("run"), *flags, keys / "alice.key"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert "belongs to --tls-cert" in refusal(result)


def test_a_wildcard_serves_both_families(rig):
    machine, _ = two_machines(rig)
    command = [*machine.prefix, PLANETRACED]
    port = rig.daemon("--listen", "0.0.0.0:0", "--insecure", command=command).address.split(":")[1]
    hosts = ["10.77.0.1", "127.0.0.1"] + ["::1"] * Path("/proc/net/if_inet6").exists()
    subprocess.run([*machine.prefix, PLANETRACE, "ps", "--port", port, *hosts], check=True)


def test_a_certificate_may_name_its_own_host(rig):
    pem, key = rig.new_path("own.pem"), rig.new_path("own.key")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own"
    names = ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    subprocess.run([*new.split(), *names, "-keyout", key, "-out", pem], check=True)
    address = rig.tcp_daemon("a", "--tls-cert", pem, "--tls-key", key).address
    by_name = address.replace("127.0.0.1", "localhost")
    assert rig.client("ps", address, by_name, "--tls-ca", pem).returncode == 0


def test_flags_that_would_let_strangers_in_are_refused(rig, keys):
    machine, _ = two_machines(rig)
    token = ["--token-file", keys / "token"]
    for flags, hint in [
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--listen", "10.77.0.1:0", *serve_tls(keys)], "--token-file"),
        (["--listen", "10.77.0.1:0", *token], "in clear"),
        (["--listen", "10.77.0.1:0", "--insecure", *token], "in clear"),
        (["--listen", "127.0.0.1:0", "--all-users"], "--token-file"),
        (["--listen", "127.0.0.1:0", "--tls-cert", keys / "daemon.pem"], "--tls-key"),
    ]:
        command = [*machine.prefix, PLANETRACED, "--runtime-dir", rig.new_path("run"), *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert (result.returncode, hint in result.stderr) == (2, True), (flags, result.stderr)
    assert "any local user" in rig.tcp_daemon("a").log.read_text()


def test_a_token_does_not_leave_the_machine_in_clear(rig, keys):
    near, far = two_machines(rig)
    # Whatever answers at that address shows what it was sent.
    spy = (
        "import socket; s = socket.create_server(('10.77.0.2', 7431)); print('up', flush=True)\n"
        "c = s.accept()[0]; c.sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])); got = b''\n"
        "while b'ListProcesses' not in got: got += c.recv(65536)\n"
        "print(got, flush=True)"
    )
    _, seen = rig.start("spy", [*far.prefix, "python3", "-c", spy])
    wait_for(seen.read_text, "the listener")
    ps = [*near.prefix, PLANETRACE, "ps", "--token-file", keys / "token"]
    subprocess.run([*ps, "10.77.0.2"], capture_output=True)
    assert "ListProcesses" in seen.read_text() and "authorization" not in seen.read_text()

    flags = ["--listen", "10.77.0.2:0", *serve_tls(keys), "--token-file", keys / "token"]
    daemon = rig.daemon(*flags, command=[*far.prefix, PLANETRACED])
    assert subprocess.run([*ps, daemon.address, *trust(keys)], capture_output=True).returncode == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_users_see_their_own_processes(rig, keys):
    shared = Path(rig.enter_context(tempfile.TemporaryDirectory(prefix="pt-")))
    shared.chmod(0o755)
    for program in (PLANETRACE, AGENT, BEACON_JOB):
        shutil.copy(program, shared)

    def as_user(uid):
        return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]

    def uids_seen(daemon, *flags, uid=0):
        command = [*as_user(uid), shared / "planetrace", "ps", "--json", *flags]
        listing = subprocess.check_output(command, env={**os.environ, **daemon.environment})
        return sorted(p["uid"] for p in json.loads(listing)["hosts"][0]["processes"])

    def daemon_with_jobs(*flags):
        daemon = rig.tcp_daemon("a", *flags)
        daemon.runtime_dir.chmod(0o755)
        environment = {**daemon.environment, "LD_LIBRARY_PATH": str(shared)}
        for uid in (0, 61001, 61002):
            rig.start(
                "job", [*as_user(uid), shared / "beacon_job"], environment, stdin=subprocess.PIPE
            )
        wait_for(lambda: len(uids_seen(daemon)) == 3, "the jobs")
        return daemon

    daemon = daemon_with_jobs()
    assert uids_seen(daemon, uid=61001) == [61001]
    assert uids_seen(daemon, uid=61003) == []
    assert uids_seen(daemon, daemon.address) == [0, 61001, 61002]
    assert uids_seen(daemon, daemon.address, uid=61001) == [61001]
    daemon = daemon_with_jobs("--sidecar")
    assert uids_seen(daemon, daemon.address) == [0, 61001, 61002]
    daemon = daemon_with_jobs("--all-users", "--token-file", keys / "token")
    assert uids_seen(daemon, daemon.address, "--token-file", keys / "token") == [0, 61001, 61002]


def test_a_relay_carries_tls_end_to_end(rig, keys):
    token = ["--token-file", keys / "token"]
    relay = rig.tcp_daemon("relay", "--relay-to", "127.0.0.0/8", *token)
    hosts = [rig.tcp_daemon(name, *serve_tls(keys), *token) for name in "ab"]
    jobs = [host.job(BEACON_JOB) for host in hosts]
    via = ["--via", relay.address, "--via-no-tls", *trust(keys)]
    addresses = [host.address for host in hosts]
    with rig.capture(*via, *token, *addresses) as session:
        for job in jobs:
            job.do("noise 500")
    assert session.exit_code == 0, session.log.read_text()
    assert len(session.space.events("noise")) == 1000
    assert session.hosts[0]["stream"]["via"] == relay.address
    assert relay.log.read_text().count("msg=relaying") == 2
    assert "token" in refusal(rig.client("ps", *via, *addresses))


def test_a_relay_goes_only_where_it_was_told(rig):
    host = rig.tcp_daemon("host")
    port = host.address.split(":")[1]
    for flags, hint in [
        ([], "does not relay"),
        (["--relay-to", "127.0.0.2/32,::1"], "outside the networks"),
        (["--relay-to", "127.0.0.1", "--relay-ports", int(port) - 1], "--relay-ports"),
    ]:
        relay = rig.tcp_daemon("relay", *flags)
        assert hint in refusal(rig.client("ps", "--via", relay.address, host.address))

    relay = rig.tcp_daemon("relay", "--relay-to", "::1", "--relay-to", "127.0.0.1")
    result = rig.client("ps", "--via", relay.address, "--dns", f"localhost:{port}", "--json")
    assert "host" in [one["name"] for one in json.loads(result.stdout)["hosts"]]
    assert "refused" in refusal(rig.client("ps", "--via", relay.address, closed_port(rig)))
    assert "relay" in refusal(rig.client("ps", "--via", closed_port(rig), host.address))


def test_the_peer_port_answers_only_to_the_secret(rig):
    daemon = rig.tcp_daemon("a", "--peer-listen", "127.0.0.1:0")
    prepared = dict(xspace_reader._fields(raw_call(rig, daemon, "Prepare")(b"\x08\x01\x12\x01s")))
    peer = dict(xspace_reader._fields(prepared[4]))
    host, port = peer[1].decode().split(":")
    with socket.socket(type=socket.SOCK_DGRAM) as asker:
        asker.connect((host, int(port)))
        asker.settimeout(30)
        secret = peer[2]
        for nonce, shown in enumerate(
            [b"", secret[:-1], secret + b"x", bytes(len(secret)), secret]
        ):
            asker.send(struct.pack("<QQ", nonce, 0) + shown)
        nonce, time_ns = struct.unpack("<Qq", asker.recv(1000))
    assert nonce == 4 and time_ns > 0
