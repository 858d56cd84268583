"""Links, disks, certificates and raw calls for the cluster tests, each private to one test."""

import contextlib
import functools
import queue
import random
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest
from harness import Session, wait_for
from rig import BUILD, PLANETRACE

BEACON_JOB = BUILD / "tests/beacon_job"
SKEWED_DAEMON = BUILD / "tests/skewed_daemon"


def capture_briefly(rig, *arguments, **environment):
    """A whole capture, of 50 ms unless told otherwise. The session also has `result`."""
    session = Session(rig, rig.new_path("session"))
    duration = [] if "-d" in arguments else ["-d", "50ms"]
    command = ["capture", *duration, "-o", session.folder, *arguments]
    session.result = rig.client(*command, **environment)
    session.exit_code = session.result.returncode
    return session


def recall(rig, last, *arguments, **environment):
    """A capture of the past. The session also has `result`."""
    session = Session(rig, rig.new_path("session"))
    command = ["capture", "--last", last, "-o", session.folder, *arguments]
    session.result = rig.client(*command, **environment)
    session.exit_code = session.result.returncode
    return session


def start_capture(rig, *arguments, prefix=(), folder=None, environment=None):
    """Returns once it records. The session also has `process` and `log`."""
    session = Session(rig, folder or rig.new_path("session"))
    command = [*prefix, PLANETRACE, "capture", "-o", session.folder, *arguments]
    session.process, session.log = process, log = rig.start("capture", command, environment)
    wait_for(lambda: "Recording" in log.read_text() or process.poll() is not None, "Recording")
    assert "Recording" in log.read_text(), log.read_text()
    return session


def reread(session):
    return Session(session.rig, session.folder)


def stream_size(session):
    return (session.folder / "host-0.chunks").stat().st_size


def closed_port(rig):
    """An address that refuses connections, and that nobody else can take meanwhile."""
    holder = rig.enter_context(socket.socket())
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


def raw_call(rig, daemon, method, kind="unary_unary"):
    """One of the daemon's methods over its Unix socket, on bytes."""
    import grpc

    options = [("grpc.default_authority", "localhost")]
    target = f"unix:{daemon.runtime_dir}/client.sock"
    channel = rig.enter_context(grpc.insecure_channel(target, options))
    return getattr(channel, kind)(f"/planetrace.v1.Profiler/{method}")


class Proxy:
    """A TCP link to a daemon that can be slow one way, be cut, or alter what it carries."""

    def __init__(self, rig, daemon, delay_out=0.0, delay_back=0.0):
        host, port = daemon.address.rsplit(":", 1)
        self._target = (host, int(port))
        self._delays = (delay_out, delay_back)
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_down = False
        self.connections = 0
        self.alter_answer = lambda data: data
        rig.callback(self._close)
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_down = True
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def _close(self):
        self._sockets.append(self._listener)
        self.cut()
        for one in self._sockets:
            one.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self.is_down:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                self.connections += 1
                self._carry(near, far, self._delays[0], lambda data: data)
                self._carry(far, near, self._delays[1], lambda data: self.alter_answer(data))

    @staticmethod
    def _carry(source, sink, delay, alter):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        on_the_way = queue.Queue()

        def receive():
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    on_the_way.put((time.monotonic() + delay * random.uniform(1, 1.2), alter(data)))
            on_the_way.put(None)

        def deliver():
            with contextlib.suppress(OSError):
                for due, data in iter(on_the_way.get, None):
                    time.sleep(max(0, due - time.monotonic()))
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_RDWR)

        for work in (receive, deliver):
            threading.Thread(target=work, daemon=True).start()


class Namespace:
    """`prefix` runs a command inside. `kind` is "--net" or "--mount"."""

    def __init__(self, rig, kind, beside=None):
        if subprocess.run(["unshare", "-r", kind, "true"], capture_output=True).returncode != 0:
            pytest.skip("this machine does not let its users make namespaces")
        start = [*beside.prefix, "unshare"] if beside else ["unshare", "-r"]
        holder, log = rig.start("namespace", [*start, kind, "sh", "-c", "echo in; exec sleep 900"])
        wait_for(log.read_text, "the namespace")
        self.pid = holder.pid
        self.prefix = ["nsenter", "-t", str(self.pid), "-U", "--preserve-credentials", kind]

    def run(self, *lines):
        for line in lines:
            subprocess.run([*self.prefix, *line.split()], check=True)


def two_machines(rig):
    """Two network namespaces, 10.77.0.1 and 10.77.0.2, joined by `wire` and to nothing else."""
    near = Namespace(rig, "--net")
    far = Namespace(rig, "--net", beside=near)
    near.run(f"ip link add wire type veth peer name wire netns {far.pid}")
    for number, machine in enumerate((near, far), 1):
        machine.run(
            f"ip address add 10.77.0.{number}/24 dev wire",
            "ip link set wire up",
            "ip link set lo up",
        )
    return near, far


class SmallDisk:
    def __init__(self, rig, size):
        self._mount = rig.new_path("disk")
        self._mount.mkdir()
        self._namespace = Namespace(rig, "--mount")
        self._namespace.run(f"mount -t tmpfs -o size={size} small {self._mount}")
        self.path = Path(f"/proc/{self._namespace.pid}/root{self._mount}")

    def grow(self, size):
        self._namespace.run(f"mount -o remount,size={size} {self._mount}")


@functools.cache
def _recipe():
    manual = (Path(__file__).parents[2] / "docs/security.md").read_text()
    return manual.split("## Certificates")[1].split("```sh\n")[1].split("```")[0]


def make_certificates(folder):
    """Follows the manual's recipe: ca.pem, daemon.pem, daemon.key, alice.pem, alice.key, token."""
    folder.mkdir(exist_ok=True)
    subprocess.run(["bash", "-ec", _recipe()], cwd=folder, check=True, capture_output=True)
    return folder
