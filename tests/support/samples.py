"""Reads the stack samples of a session straight from its streams, as docs/sessions.md describes
them, with none of the product's code.

    samples = samples_of(session, pid=job.process.pid)
    assert share(samples, lambda sample: "train" in sample.functions) > 0.5
"""

import collections
import ctypes
import json
import struct
from dataclasses import dataclass
from pathlib import Path

from xspace_reader import _fields, _signed, _varint

RUNNING = "running"
WAITING_FOR_CORE = "waiting for a core"
WAITING_FOR_GIL = "waiting for the GIL"
BLOCKED = "blocked"

SAMPLE_LINE = 14
TEXT_KINDS = (4, 5, 6)


@dataclass(frozen=True)
class Frame:
    kind: str  # "python", "native" or "unknown".
    function: str
    file: str
    first_line: int
    line: int


@dataclass
class Sample:
    """One row: `count` samples in a row that found the same. Times are on the host's clock."""

    pid: int
    thread_id: int
    thread: str
    state: str
    start_ns: int
    end_ns: int
    count: int
    system_call: str
    gil_holder: int
    frames: tuple  # The outermost first.

    @property
    def python_frames(self):
        return [frame for frame in self.frames if frame.kind == "python"]

    @property
    def functions(self):
        """The Python ones, without their classes, which 3.10 does not know."""
        return [frame.function.rpartition(".")[2] for frame in self.python_frames]


def samples_of(session, pid=None, thread=None):
    """`session` may also be a folder. `thread` is an id, or the last name that a thread had."""
    folder = Path(getattr(session, "folder", session))
    samples = []
    for host in json.loads((folder / "session.json").read_text())["hosts"]:
        pids = {int(process["id"]): int(process["pid"]) for process in host.get("processes", [])}
        if "file" not in host.get("stream", {}):
            continue
        names = {}
        of_host = []
        for process_id, chunk in _chunks(folder / host["stream"]["file"]):
            if process_id in pids and pid in (None, pids[process_id]):
                of_host += _samples(chunk, pids[process_id], names)
        for sample in of_host:
            sample.thread = names.get((sample.pid, sample.thread_id), "")
        samples += of_host
    samples = [sample for sample in samples if thread in (None, sample.thread, sample.thread_id)]
    return sorted(samples, key=lambda sample: sample.start_ns)


def count(samples):
    return sum(sample.count for sample in samples)


def seconds(samples):
    return sum(sample.end_ns - sample.start_ns for sample in samples) / 1e9


def share(samples, holds):
    """Of the time that they stand for."""
    return seconds(filter(holds, samples)) / seconds(samples)


def _message(data):
    fields = collections.defaultdict(list)
    for number, value in _fields(data):
        fields[number].append(value)
    return fields


def _one(message, number, default=0):
    return message[number][-1] if message[number] else default


def _packed(message, number):
    data, at, numbers = b"".join(message[number]), 0, []
    while at < len(data):
        value, at = _varint(data, at)
        numbers.append(value)
    return numbers


def _zigzag(value):
    return value >> 1 ^ -(value & 1)


def _decompress(data):
    zstd = ctypes.CDLL("libzstd.so.1")
    zstd.ZSTD_getFrameContentSize.restype = zstd.ZSTD_decompress.restype = ctypes.c_size_t
    size = zstd.ZSTD_getFrameContentSize(data, ctypes.c_size_t(len(data)))
    plain = ctypes.create_string_buffer(size)
    written = zstd.ZSTD_decompress(plain, ctypes.c_size_t(size), data, ctypes.c_size_t(len(data)))
    assert written == size
    return plain.raw


def _chunks(path):
    """Those that hold no events, as chunks of samples and of new names do."""
    data, at = path.read_bytes(), 0
    while at < len(data):
        magic, header_size, chunk_size, _ = struct.unpack_from("<4sIII", data, at)
        assert magic == b"PTFR"
        chunk_at = at + 16 + header_size
        header = _message(data[at + 16 : chunk_at])
        at = chunk_at + chunk_size
        if _one(header, 6) == 0:
            yield _one(header, 2), _message(_decompress(data[chunk_at:at]))


def _first_uses(codes):
    new = 0
    for code in codes:
        yield code - 1 if code else new
        new += code == 0


def _stacks(table):
    texts = [text.decode() for text in table[1]]
    pairs = zip(_packed(table, 3), _packed(table, 4), strict=True)
    used = [texts[index] for index in _first_uses(code for pair in pairs for code in pair)]
    columns = (_packed(table, 2), used[0::2], used[1::2], _packed(table, 5), _packed(table, 6))
    frames = [
        Frame(("python", "native", "unknown")[kind], name, file, first, first + _zigzag(line))
        for kind, name, file, first, line in zip(*columns, strict=True)
    ]
    stacks = [()]
    for back, frame in zip(_packed(table, 7), _first_uses(_packed(table, 8)), strict=True):
        stacks.append((*stacks[-1 - back], frames[frame]))
    return stacks


def _named_stats(chunk):
    """Each row's name and stats."""
    strings = [text.decode() for text in chunk[4]]
    names = [_one(_message(kind), 1, b"").decode() for kind in chunk[6]]
    shapes = [
        list(zip(_packed(shape, 1), _packed(shape, 2), strict=True))
        for shape in map(_message, chunk[7])
    ]
    shape_of_type = collections.defaultdict(int)
    rows = []
    for kind, code in zip(_packed(chunk, 10), _packed(chunk, 11), strict=True):
        shape_of_type[kind] = code - 1 if code else shape_of_type[kind]
        rows.append((kind, shape_of_type[kind]))

    changes = map(_zigzag, _packed(chunk, 14))
    uses = collections.Counter(shape for _, shape in rows)
    columns = [
        [iter([next(changes) for _ in range(uses[index])]) for _ in shape]
        for index, shape in enumerate(shapes)
    ]
    last_of_type, last_of_shape = {}, {}
    for kind, shape in rows:
        last_shape, values = last_of_type.get(kind, (None, None))
        if last_shape != shape:
            values = last_of_shape.get(shape, [0] * len(shapes[shape]))
        values = [last + next(column) for last, column in zip(values, columns[shape], strict=True)]
        last_of_type[kind], last_of_shape[shape] = (shape, values), values
        stats = {
            strings[key]: strings[value] if stat_kind in TEXT_KINDS else value
            for (key, stat_kind), value in zip(shapes[shape], values, strict=True)
        }
        yield names[kind], stats


def _samples(chunk, pid, thread_names):
    runs = [run for run in map(_message, chunk[8]) if _one(run, 7) == SAMPLE_LINE]
    if not runs:
        return
    stacks = _stacks(_message(_one(chunk, 15, b"")))
    rows = zip(_named_stats(chunk), _packed(chunk, 12), _packed(chunk, 13), strict=True)
    unit_ps = _one(chunk, 9)
    for run in runs:
        thread_id, anchor_ns = _one(run, 1), _signed(_one(run, 5))
        if name := _one(run, 2, b"").decode():
            thread_names[pid, thread_id] = name
        start = end = -((1 << 61) // unit_ps)
        for _ in range(_one(run, 8)):
            (state, stats), gap, duration = next(rows)
            start = (start if gap & 1 else end) + (gap >> 1)
            end = start + duration
            yield Sample(
                pid=pid,
                thread_id=thread_id,
                thread="",
                state=state,
                start_ns=anchor_ns + start * unit_ps // 1000,
                end_ns=anchor_ns + end * unit_ps // 1000,
                count=stats.get("samples", 1),
                system_call=stats.get("system_call", ""),
                gil_holder=stats.get("gil_holder", 0),
                frames=stacks[stats.get("stack", 0)],
            )
