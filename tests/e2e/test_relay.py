"""A relay with many connections, some of which stall."""

import os
import queue
import random
import signal
import socket
import time

import grpc
import pytest
from cluster import BEACON_JOB, Proxy, raw_call, start_capture, stream_size
from harness import wait_for
from rig import memory_mib


def field(number, data):
    """A protobuf field of bytes."""
    size, header = len(data), [number << 3 | 2]
    while size >= 128:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes([*header, size]) + data


def data_of(response):
    return response[next(i for i in range(1, 6) if response[i] < 128) + 1 :]


class Relayed:
    """One Relay call, and the socket that it has reached."""

    def __init__(self, rig, relay_call, listener, host="127.0.0.1"):
        self.requests = queue.Queue()
        self.requests.put(field(1, f"{host}:{listener.getsockname()[1]}".encode()))
        self.responses = relay_call(iter(self.requests.get, None), timeout=120)
        rig.callback(self.requests.put, None)
        assert next(self.responses) == b""
        self.far = rig.enter_context(listener.accept()[0])

    def receive(self, size):
        data = b""
        while len(data) < size:
            data += data_of(next(self.responses))
        return data


@pytest.fixture
def relay(rig):
    return rig.tcp_daemon("relay", "--relay-to", "127.0.0.1")


@pytest.fixture
def connect(rig, relay):
    listener = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
    call = raw_call(rig, relay, "Relay", "stream_stream")
    return lambda *host: Relayed(rig, call, listener, *host)


def count(pid, what):
    return len(os.listdir(f"/proc/{pid}/{what}"))


def test_connections_take_no_threads_and_leave_nothing_behind(relay, connect):
    pid = relay.process.pid
    connect().responses.cancel()
    threads, descriptors = count(pid, "task"), count(pid, "fd")
    connections = [connect("localhost" if i % 2 else "127.0.0.1") for i in range(200)]
    for i, one in enumerate(connections):
        one.requests.put(field(2, b"to %d" % i))
        one.far.sendall(b"from %03d" % i)
    for i, one in enumerate(connections):
        assert (one.far.recv(99), one.receive(8)) == (b"to %d" % i, b"from %03d" % i)
    assert count(pid, "task") < threads + 20
    for one in connections[:100]:
        one.far.close()
        assert next(one.responses) == b""
    for one in connections:
        one.responses.cancel()
    wait_for(lambda: count(pid, "fd") <= descriptors, "the sockets to close")


def test_a_connection_that_is_not_read_holds_up_no_other_and_loses_nothing(relay, connect):
    stalled, lively = connect(), connect()
    before = memory_mib(relay.process.pid)
    block, sent = random.Random(1).randbytes(1 << 20), 0
    stalled.far.settimeout(0.5)
    with pytest.raises(TimeoutError):
        while sent < 256 << 20:
            sent += stalled.far.send(block[sent % len(block) :])
    assert memory_mib(relay.process.pid) < before + 32
    lively.far.sendall(b"hello")
    assert lively.receive(5) == b"hello"
    assert stalled.receive(sent) == (block * (sent // len(block) + 1))[:sent]


@pytest.mark.slow
def test_a_relay_stops_while_it_carries_connections(relay, connect):
    open_one = connect()
    relay.process.terminate()
    assert relay.process.wait(60) == 0 and open_one.far.recv(1) == b""
    with pytest.raises(grpc.RpcError):
        next(open_one.responses)


def test_a_frozen_host_holds_up_no_other_behind_the_same_relay(rig, relay):
    daemons = [rig.tcp_daemon(name) for name in ("lively", "frozen")]
    job, _ = (daemon.job(BEACON_JOB) for daemon in daemons)
    hosts = [daemon.address for daemon in daemons]
    session = start_capture(rig, "--via", relay.address, *hosts, "-d", "200s", "--timeout", "60s")
    daemons[1].process.send_signal(signal.SIGSTOP)
    job.do("noise 3000")
    wait_for(lambda: stream_size(session) > 2 << 20, "the lively host's data")
    daemons[1].process.send_signal(signal.SIGCONT)
    session.process.send_signal(signal.SIGINT)
    assert session.process.wait() == 0


@pytest.mark.slow
def test_a_link_to_the_relay_that_dies_in_silence_is_replaced_once_for_all(rig, relay):
    daemons = [rig.tcp_daemon(f"host-{i}") for i in range(4)]
    jobs = [daemon.job(BEACON_JOB) for daemon in daemons]
    link = Proxy(rig, relay)
    hosts = [daemon.address for daemon in daemons]
    with rig.capture("--via", link.address, *hosts, "--timeout", "3s") as session:
        stuck = queue.Queue()

        def swallow(data):
            link.alter_answer = lambda data: data
            stuck.put(True)
            time.sleep(300)

        link.alter_answer = swallow
        stuck.get(timeout=30)
        jobs[0].do("noise 2000")
        wait_for(lambda: stream_size(session) > 1 << 20, "data over a new link")
        wait_for(lambda: relay.log.read_text().count("msg=relaying") >= 8, "every host's return")
    session.expect_complete()
    assert link.connections == 2
