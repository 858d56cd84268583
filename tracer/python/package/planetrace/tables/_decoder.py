"""Runs `planetrace tables`, which does all the work on rows. client/tables has the other side."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from planetrace.tables._arrow import pa
from planetrace.tables._columns import Column, batch_of

TABLES = ("events", "samples", "steps", "collectives", "counters", "processes")
_PROTOCOL = 1


class TablesError(Exception):
    """The input cannot be read, or the output is taken. The message says why."""


class Part(NamedTuple):
    """Some processes of one host. It is converted without a look at any other part."""

    host: int
    number: int


def _find_program() -> str:
    if chosen := os.environ.get("PLANETRACE_PROGRAM"):
        return chosen
    package = Path(__file__).resolve().parents[1]
    beside = [package / "bin"]  # In a wheel.
    if package.match("lib/python3/dist-packages/planetrace"):
        beside.append(package.parents[3] / "bin")
    if package.match("tracer/python/package/planetrace"):
        beside.append(package.parents[3] / "build/bin")
    for folder in (*beside, None):
        if program := shutil.which("planetrace", path=folder):
            return program
    raise TablesError("cannot find the planetrace program: put it on PATH or in PLANETRACE_PROGRAM")


def _stop(owner: int, child: subprocess.Popen[bytes], link: socket.socket, log: IO[bytes]) -> None:
    if os.getpid() != owner:  # This is a forked copy, and its parent still reads.
        return
    with contextlib.suppress(OSError):  # It may have ended already.
        link.shutdown(socket.SHUT_RDWR)  # The child then removes its scratch files, and ends.
    child.wait()
    link.close()
    log.close()


class Decoder:
    """One child process with the inputs open. It ends with this object, or with this process."""

    def __init__(self, inputs: Sequence[str], hosts: Sequence[str]) -> None:
        self._program = _find_program()
        self._log = tempfile.TemporaryFile()
        self._link, far_end = socket.socketpair()
        self._link.settimeout(None)
        with far_end:
            far_end.settimeout(None)
            self._child = subprocess.Popen(
                [self._program, "tables", *(f"--host={host}" for host in hosts), "--", *inputs],
                stdout=far_end.fileno(),
                stderr=self._log,
                close_fds=False,  # An input may be a shell's <(pipe).
                start_new_session=True,  # Ctrl-C in a notebook must not end the other readers.
            )
        self.close = weakref.finalize(self, _stop, os.getpid(), self._child, self._link, self._log)
        try:
            contents, _ = self._receive_message()
            if contents["protocol"] != _PROTOCOL:
                raise TablesError(f"{self._program} is of another release than this package")
        except BaseException:
            self.close()
            raise
        self.hosts: list[str] = contents["hosts"]  # All, also those that were not asked for.
        self.file_names: list[str] = contents["file_names"]
        self.parts = [Part(i, n) for i, count in enumerate(contents["parts"]) for n in range(count)]
        self.columns = {
            table: [Column(*words.split()) for words in contents[table]] for table in TABLES
        }
        self.fingerprint: int = contents["fingerprint"]
        self.copy: str = contents["copy"]  # A session of the imported inputs, while this lives.
        self.cores: int = contents["cores"]  # Fewer than the machine's under a CPU limit.
        self.summarized: int = contents["summarized"]  # So many processes have only a summary.
        self.notes: list[str] = contents["notes"]
        self.missing: list[str] = contents["missing"]

    def batches(
        self, part: Part, tables: Sequence[str], missing: list[str], *, keep_dictionaries: bool
    ) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Read it to its end before asking for more. What turns out to be lost joins `missing`."""
        try:
            self._link.sendall(f"{part.host} {part.number} {' '.join(tables)}\n".encode())
        except OSError:
            raise self._failure() from None
        while True:
            message, buffers = self._receive_message()
            if "table" not in message:
                missing += message["missing"]
                return
            table = message["table"]
            yield table, batch_of(self.columns[table], buffers, keep_dictionaries=keep_dictionaries)

    def _receive_message(self) -> tuple[dict[str, Any], list[pa.Buffer]]:
        size = int.from_bytes(self._receive(4).to_pybytes(), "little")
        message = json.loads(self._receive(size).to_pybytes())
        starts = [0]
        for size in message["buffers"]:
            starts.append(starts[-1] + size + -size % 8)
        body = self._receive(starts.pop())
        return message, list(map(body.slice, starts, message["buffers"]))

    def _receive(self, size: int) -> pa.Buffer:
        buffer = pa.allocate_buffer(size)
        free = memoryview(buffer)
        while free:
            try:
                count = self._link.recv_into(free, 0, socket.MSG_WAITALL)
            except OSError:
                count = 0
            if count == 0:
                raise self._failure()
            free = free[count:]
        return buffer

    def _failure(self) -> TablesError:
        if not self.close.alive:
            return TablesError("the tables have been closed")
        code = self._child.wait()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().removeprefix("planetrace: ")
        how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
        return TablesError(said or f"{self._program} {how}")
