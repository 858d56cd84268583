"""Reads an XSpace file with the standard library alone.

    space = xspace_reader.load("run.xplane.pb")
    for event in space.plane("/host:CPU").events():
        print(event.name, event.start_ps, event.duration_ps, event.stats)

It is stricter than other readers: a truncated field, a string that is not UTF-8 or an id with no
metadata raises ValueError.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

StatValue = int | float | str | bytes | None


@dataclass(slots=True)
class Event:
    """`start_ps` includes the line's timestamp. Where a key repeats, `stats` has its last value."""

    name: str
    display_name: str
    start_ps: int
    duration_ps: int
    stats: dict[str, StatValue]
    stat_types: dict[str, str]  # double, uint64, int64, str, bytes or ref

    @property
    def end_ps(self) -> int:
        return self.start_ps + self.duration_ps


@dataclass
class Line:
    id: int = 0
    display_id: int = 0
    name: str = ""
    display_name: str = ""
    timestamp_ns: int = 0
    events: list[Event] = field(default_factory=list)

    @property
    def holds_samples(self) -> bool:
        """Its slices are drawn from stack samples, which are not among a process's events."""
        return self.display_name.endswith(" (samples)")


@dataclass
class Plane:
    id: int = 0
    name: str = ""
    lines: list[Line] = field(default_factory=list)
    stats: dict[str, StatValue] = field(default_factory=dict)
    # Not among `lines`, since a busy machine adds its own pressure to any capture.
    fault_lines: list[Line] = field(default_factory=list)
    sample_lines: list[Line] = field(default_factory=list)

    def faults(self) -> list[Event]:
        return [event for line in self.fault_lines for event in line.events]

    def events(self, name: str | None = None) -> list[Event]:
        """The events of all `lines`, or only those called `name`."""
        return [e for line in self.lines for e in line.events if name in (None, e.name)]


@dataclass
class Space:
    planes: list[Plane] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    hostnames: list[str] = field(default_factory=list)

    def plane(self, name: str) -> Plane:
        """The one plane called `name`."""
        found = [plane for plane in self.planes if plane.name == name]
        if len(found) != 1:
            raise KeyError(f"{len(found)} planes {name!r} in {[p.name for p in self.planes]}")
        return found[0]

    def planes_starting(self, prefix: str) -> list[Plane]:
        return [plane for plane in self.planes if plane.name.startswith(prefix)]

    def events(self, name: str | None = None, plane_prefix: str = "") -> list[Event]:
        return [e for plane in self.planes_starting(plane_prefix) for e in plane.events(name)]


def load(path: str | Path, plane_stats: bool = True) -> Space:
    return parse(Path(path).read_bytes(), plane_stats)


def parse(data: bytes, plane_stats: bool = True) -> Space:
    space = Space()
    texts = {2: space.errors, 3: space.warnings, 4: space.hostnames}
    for number, value in _fields(data):
        if number == 1:
            space.planes.append(_plane(value, plane_stats))
        elif number in texts:
            texts[number].append(value.decode())
    return space


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while at < len(data):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    raise ValueError("truncated varint")


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        wire_type = tag & 7
        if wire_type == 0:
            value, at = _varint(data, at)
            yield tag >> 3, value
            continue
        if wire_type == 2:
            size, at = _varint(data, at)
        elif wire_type in (1, 5):
            size = 8 if wire_type == 1 else 4
        else:
            raise ValueError(f"unknown wire type {wire_type}")
        if at + size > len(data):
            raise ValueError("truncated field")
        yield tag >> 3, data[at : at + size]
        at += size


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def _lookup(table: dict, key: int, what: str):
    if key not in table:
        raise ValueError(f"{what} id {key} has no metadata")
    return table[key]


def _stat(data: bytes, names: dict[int, str]) -> tuple[str, str, StatValue]:
    key, kind, result = 0, "none", None
    for number, value in _fields(data):
        if number == 1:
            key = value
        elif number == 2:
            kind, result = "double", struct.unpack("<d", value)[0]
        elif number == 3:
            kind, result = "uint64", value
        elif number == 4:
            kind, result = "int64", _signed(value)
        elif number == 5:
            kind, result = "str", value.decode()
        elif number == 6:
            kind, result = "bytes", value
        elif number == 7:
            kind, result = "ref", _lookup(names, value, "string")
    return _lookup(names, key, "stat"), kind, result


def _event(data: bytes, origin_ps: int, event_names: dict, stat_names: dict) -> Event:
    scalars, stats, types = {}, {}, {}
    for number, value in _fields(data):
        if number == 4:
            key, kind, result = _stat(value, stat_names)
            stats[key], types[key] = result, kind
        else:
            scalars[number] = value
    name, display_name = _lookup(event_names, scalars.get(1, 0), "event")
    start_ps = origin_ps + _signed(scalars.get(2, 0))
    return Event(name, display_name, start_ps, _signed(scalars.get(3, 0)), stats, types)


def _line(data: bytes, event_names: dict, stat_names: dict) -> Line:
    fields = list(_fields(data))
    last = dict(fields)
    line = Line(
        id=_signed(last.get(1, 0)),
        display_id=_signed(last.get(10, 0)),
        name=last.get(2, b"").decode(),
        display_name=last.get(11, b"").decode(),
        timestamp_ns=_signed(last.get(3, 0)),
    )
    origin_ps = line.timestamp_ns * 1000
    line.events = [_event(v, origin_ps, event_names, stat_names) for n, v in fields if n == 4]
    return line


def _plane(data: bytes, has_stats: bool) -> Plane:
    fields = list(_fields(data))
    event_names, stat_names = {}, {}
    for number, value in fields:
        if number in (4, 5):
            entry = dict(_fields(value))
            metadata = dict(_fields(entry.get(2, b"")))
            key, name = entry.get(1, 0), metadata.get(2, b"").decode()
            if number == 4:
                event_names[key] = (name, metadata.get(4, b"").decode())
            else:
                stat_names[key] = name
    last = dict(fields)
    plane = Plane(id=_signed(last.get(1, 0)), name=last.get(2, b"").decode())
    for number, value in fields:
        if number == 3:
            line = _line(value, event_names, stat_names)
            if line.holds_samples:
                plane.sample_lines.append(line)
            elif line.name.startswith("Faults"):
                plane.fault_lines.append(line)
            else:
                plane.lines.append(line)
        elif number == 6 and has_stats:
            key, _, result = _stat(value, stat_names)
            plane.stats[key] = result
    return plane
