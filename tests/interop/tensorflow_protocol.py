"""tensorflow.ProfilerService by its field numbers, apart from the project's own .proto file."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from foreign_profiles import xspace_class
from xspace_reader import _fields as fields_of

SERVICE = "tensorflow.ProfilerService"


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def encode(fields):
    """A message from its field numbers and their integers, bytes or messages."""
    encoded = b""
    for number, value in fields.items():
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            data = encode(value) if isinstance(value, dict) else value
            encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def decode(message):
    return dict(fields_of(message))


class StandInServer:
    """Acts as XLA's server does. Each profile has one event, `tick`, 10 ms after its start."""

    def __init__(self, rig, clock_lead_ns=0, can_return=True, padding=0, failure=None, errors=()):
        self._errors = errors
        self.requests = []
        self.metadata = []
        self._settings = (clock_lead_ns, can_return, padding, failure)
        self._terminated = threading.Event()
        self._space = xspace_class()
        methods = {"Profile": self._profile, "Terminate": self._terminate}
        handlers = {name: grpc.unary_unary_rpc_method_handler(f) for name, f in methods.items()}
        handler = grpc.method_handlers_generic_handler(SERVICE, handlers)
        server = grpc.server(ThreadPoolExecutor(4), [handler])
        self.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        rig.callback(server.stop, 0)
        rig.callback(self._terminated.set)

    def _terminate(self, request, context):
        if decode(request)[1] == self.requests[-1][6]:
            self._terminated.set()
        return b""

    def _profile(self, request, context):
        lead_ns, can_return, padding, failure = self._settings
        request = decode(request)
        options = decode(request[4])
        self.requests.append(request)
        self.metadata += context.invocation_metadata()
        if not can_return:
            context.abort(grpc.StatusCode.INTERNAL, f"{request[5].decode()}; Not a directory")
        time.sleep(max(0, options.get(8, 0) - time.time_ns() - lead_ns) / 1e9)
        start_ns = time.time_ns() + lead_ns
        space = self._space(hostnames=["trainer"])
        if options.get(2):
            if failure:
                context.abort(grpc.StatusCode.INTERNAL, failure)
            self._terminated.wait(options[9] / 1000)
            space.errors.extend(self._errors)
            self.true_tick_ns = start_ns - lead_ns + 10**7
            host = space.planes.add(name="/host:CPU")
            host.event_metadata[1].name = "tick"
            host.event_metadata[1].metadata = bytes(padding)
            host.lines.add(id=1).events.add(metadata_id=1, offset_ps=10**10, duration_ps=1000)
        environment = space.planes.add(name="Task Environment")
        environment.stat_metadata[1].name = "profile_start_time"
        environment.stats.add(metadata_id=1, uint64_value=start_ns)
        return encode({8: space.SerializeToString()})
