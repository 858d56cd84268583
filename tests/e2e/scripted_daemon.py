"""Plays the daemon to one real agent, a message at a time, and reads its raw records (tracer/abi).

A test can thus order what a real daemon would only by chance, and see what a converter hides.
"""

import collections
import enum
import mmap
import os
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

from harness import Job
from rig import PLANETRACE, SCRIPTED_JOB

Message = enum.IntEnum(
    "Message", "HELLO IDLE REFUSE PREPARE PREPARED START STOP STOPPED INSPECT FINDINGS MORE STARTED"
)
Track = enum.IntEnum("Track", "SCOPES NVTX TORCH PYTHON STEPS", start=0)
BEGIN, END, WIDE_BEGIN, WIDE_END, TRACER_STOPPED = 1, 2, 16, 17, 27
SAMPLER_START, SAMPLE_TICK, THREAD_SAMPLE = 48, 49, 51
Record = collections.namedtuple("Record", "type track depth ticks writer name args")

BUFFER_BYTES, HEADER_BYTES, ACCOUNTS = 2 << 20, 16384, 64
SMALL, LARGE = 4 << 10, 128 << 10
SMALL_CHUNKS, NAMES_AT, NAMES_BYTES = 64, 24576, 128 << 10
LARGE_AT = NAMES_AT + NAMES_BYTES + SMALL_CHUNKS * SMALL
CHUNKS = SMALL_CHUNKS + (BUFFER_BYTES - LARGE_AT) // LARGE
# Offsets in a Header.
STOP_TICKS, HEARTBEAT, NAMES_RELEASED, FREE_CHUNKS, DROPPED = 72, 80, 88, 128, 192
STARTED_TICKS, NAMES_RETIRED, NOTES = 392, 408, 512


class ScriptedDaemon:
    def __init__(self, rig):
        self.rig = rig
        self.runtime_dir = Path(rig.enter_context(tempfile.TemporaryDirectory(prefix="pt-")))
        self._memfd = os.memfd_create("buffer")
        rig.callback(os.close, self._memfd)
        os.ftruncate(self._memfd, BUFFER_BYTES + ACCOUNTS * HEADER_BYTES)
        self._memory = mmap.mmap(self._memfd, 0)
        self.set(FREE_CHUNKS, CHUNKS)
        self._read_bytes = [0] * CHUNKS
        self._has_sent_buffer = False
        self.last_hello = 0

    def job(self, *command, first=(), **environment):
        """As rig.Daemon's."""
        environment["PLANETRACE_RUNTIME_DIR"] = str(self.runtime_dir)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(str(self.runtime_dir / "agent.sock"))
            listener.listen()
            command = [PLANETRACE, "run", "--", *(command or [SCRIPTED_JOB])]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            job = Job(self.rig.start("job", command, environment, **pipes)[0])
            for line in first:  # Some jobs start their agent only here.
                job.do(line)
            self._socket = self.rig.enter_context(listener.accept()[0])
        assert self.expect(Message.HELLO)["accounts"] == str(ACCOUNTS)
        self.send(Message.IDLE, self.last_hello)
        return job

    def get(self, offset):
        return struct.unpack_from("I", self._memory, offset)[0]

    def set(self, offset, value):
        struct.pack_into("I", self._memory, offset, value)

    def send(self, kind, serial=0, fds=(), **fields):
        text = "".join(f"{key}={value}\0" for key, value in fields.items())
        socket.send_fds(self._socket, [struct.pack("IIQ", kind, 1, serial) + text.encode()], fds)
        self.set(HEARTBEAT, self.get(HEARTBEAT) + 1)

    def expect(self, kind, serial=0):
        """The fields of the next message, but for a repeated hello that nobody asks for."""
        while True:
            data = self._socket.recv(8192)
            got, _, got_serial = struct.unpack_from("IIQ", data)
            if got == Message.HELLO:
                self.last_hello, got_serial = got_serial, 0
            if got == kind or got != Message.HELLO:
                break
        fields = dict(field.split("=", 1) for field in data[16:].decode().split("\0")[:-1])
        assert (got, got_serial, fields.get("error")) == (kind, serial, None)
        return fields

    def _account_at(self, serial):
        return BUFFER_BYTES + serial % ACCOUNTS * HEADER_BYTES

    def prepare(self, serial, **fields):
        """Its window holds all time."""
        at = self._account_at(serial)
        self._memory[at : at + HEADER_BYTES] = bytes(HEADER_BYTES)
        struct.pack_into("Q", self._memory, at + STOP_TICKS, 2**64 - 1)
        fields = {"level": 2, "timeout_ms": 60000, "account": serial % ACCOUNTS, **fields}
        fds = [] if self._has_sent_buffer else [self._memfd]
        self._has_sent_buffer = True
        self.send(Message.PREPARE, serial, fds, buffer_bytes=BUFFER_BYTES, **fields)
        self.expect(Message.PREPARED, serial)

    def start(self, serial):
        self.send(Message.START, serial)
        self.expect(Message.STARTED, serial)

    def record(self, serial, **fields):
        self.prepare(serial, **fields)
        self.start(serial)

    def stop(self, serial):
        """Keeps the buffer. Returns the capture's notes, once it has checked that none was lost."""
        self.send(Message.STOP, serial, keep_buffer=1)
        self.expect(Message.STOPPED, serial)
        assert self.dropped(serial) == 0
        return self.notes(serial)

    def close_window(self, serial, at_start_of):
        """Makes it end when another capture started."""
        ticks = struct.unpack_from("Q", self._memory, self._account_at(at_start_of) + STARTED_TICKS)
        struct.pack_into("Q", self._memory, self._account_at(serial) + STOP_TICKS, *ticks)

    def dropped(self, serial):
        return self.get(self._account_at(serial) + DROPPED)

    def notes(self, serial):
        at = self._account_at(serial)
        notes = [note for note in range(at + NOTES, at + HEADER_BYTES, 512) if self.get(note)]
        return [self._memory[note + 4 : note + 512].split(b"\0")[0].decode() for note in notes]

    def drain(self):
        """What is new, in the order of time. No thread may take a chunk meanwhile."""
        records = []
        for chunk in range(CHUNKS):
            header = HEADER_BYTES + 64 * chunk
            state, length, writer = struct.unpack_from("III", self._memory, header)
            start = NAMES_AT + NAMES_BYTES + chunk * SMALL
            if chunk >= SMALL_CHUNKS:
                start = LARGE_AT + (chunk - SMALL_CHUNKS) * LARGE
            while self._read_bytes[chunk] < length:
                record, size = self._record_at(start + self._read_bytes[chunk], writer)
                records.append(record)
                self._read_bytes[chunk] += size
            if state >= 3:
                self._read_bytes[chunk] = 0
                struct.pack_into("II", self._memory, header, 0, 0)
                self.set(FREE_CHUNKS, self.get(FREE_CHUNKS) + 1)
        return sorted(records, key=lambda record: record.ticks)

    def release_names(self):
        """Wipes the half that the agent has retired, if it has. Drain first."""
        period = self.get(NAMES_RELEASED)
        if self.get(NAMES_RETIRED) > period:
            half = NAMES_AT + period % 2 * NAMES_BYTES // 2
            self._memory[half : half + NAMES_BYTES // 2] = bytes(NAMES_BYTES // 2)
            self.set(NAMES_RELEASED, period + 1)

    def _name_of(self, name_id):
        at = NAMES_AT + 16 * name_id
        return self._memory[at + 4 : at + 4 + self.get(at)].decode()

    def _record_at(self, at, writer):
        kind, track, depth, value, ticks = struct.unpack_from("BBHIQ", self._memory, at)
        if kind < WIDE_BEGIN:
            name = self._name_of(value) if kind == BEGIN else ""
            return Record(kind, track, depth, ticks, writer, name, {}), 16
        if kind >= SAMPLER_START:
            body = {"body": self._memory[at + 16 : at + value]}
            return Record(kind, track, depth, ticks, writer, "", body), value
        name, is_id, count = struct.unpack_from("IHH", self._memory, at + 24)
        at += 32
        if is_id:
            name = self._name_of(name)
        else:
            name, at = self._memory[at : at + name].decode(), at + (name + 7) // 8 * 8
        args = {}
        for _ in range(count):
            _, key_size, text_size, bits = struct.unpack_from("HHIQ", self._memory, at)
            text = self._memory[at + 16 : at + 16 + key_size + text_size].decode()
            args[text[:key_size]] = text[key_size:] or bits
            at += 16 + (key_size + text_size + 7) // 8 * 8
        return Record(kind, track, depth, ticks, writer, name, args), value
