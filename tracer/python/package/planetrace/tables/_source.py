"""The inputs, opened once, from which any number of decoders can then read."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable

from planetrace.tables._decoder import Decoder, TablesError

Inputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Hosts = str | Iterable[str] | None


def paths_of(inputs: Inputs) -> list[str]:
    """Absolute, since a table may be read after a change of directory."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    paths = [os.fspath(path) for path in given]
    if not paths:
        raise ValueError("no input is given")
    # An address stays as it is, for the program to say why it cannot be read.
    return [path if "://" in path else os.path.abspath(path) for path in paths]


class Source:
    def __init__(self, inputs: Inputs, hosts: Hosts) -> None:
        self.paths = paths_of(inputs)
        self.hosts = [hosts] if isinstance(hosts, str) else list(hosts or ())
        if hosts is not None and not (self.hosts and all(self.hosts)):
            raise ValueError("no host is named: leave `hosts` out to choose all of them")
        self.first = Decoder(self.paths, self.hosts)
        self._others: weakref.WeakSet[Decoder] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._is_closed = False

    def open_decoder(self) -> Decoder:
        if self._is_closed:
            raise TablesError("the tables have been closed")
        decoder = Decoder([self.first.copy] if self.first.copy else self.paths, self.hosts)
        with self._lock:
            self._others.add(decoder)
        if self._is_closed:
            decoder.close()
        if decoder.parts != self.first.parts or (
            not self.first.copy and decoder.fingerprint != self.first.fingerprint
        ):
            decoder.close()
            raise TablesError(f"{self.paths[0]} has changed since it was opened")
        return decoder

    def summary_note(self) -> str:
        if not self.first.summarized:
            return ""
        return (
            f"the input has only a summary of {self.first.summarized} of its processes: "
            "they have steps and collectives, but no events, samples or counters"
        )

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            others = list(self._others)
        for decoder in (*others, self.first):
            decoder.close()
