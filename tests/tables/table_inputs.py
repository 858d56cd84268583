"""Inputs for the tests of tables, and ways to convert them."""

import json
import subprocess
import sys

import planetrace.tables
import pyarrow.parquet as pq
from foreign_profiles import xspace_class
from rig import BUILD

TABLES = ["events", "samples", "steps", "collectives", "counters", "processes"]
COMMAND = [sys.executable, "-m", "planetrace.tables"]


def simulate(folder, seed=7):
    subprocess.run([BUILD / "tests/simulated_job", str(seed), "64", folder], check=True)
    return folder


def synthesize(folder, events):
    subprocess.run([BUILD / "tests/synthetic_session", folder, str(events)], check=True)
    return folder


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def rows_of(inputs, table):
    return planetrace.tables.read(inputs)[table].read_all().to_pylist()


def stored(folder, table):
    return pq.read_table(folder / table)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def change_manifest(session, change):
    path = session / "session.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


class Space:
    """An XSpace that is written by protobuf's own code."""

    def __init__(self):
        self.space = xspace_class()()
        self.ids = {}

    def line(self, plane_name, id, name, timestamp_ns=1_790_000_000_000_000_000):
        planes = [plane for plane in self.space.planes if plane.name == plane_name]
        self.plane = planes[0] if planes else self.space.planes.add(name=plane_name)
        self.events = self.plane.lines.add(id=id, name=name, timestamp_ns=timestamp_ns).events

    def _id_of(self, table, name):
        id = self.ids.setdefault(name, len(self.ids) + 1)
        table[id].id, table[id].name = id, name
        return id

    def add_stats(self, owner, stats):
        fields = {int: "int64_value", float: "double_value", str: "str_value", bytes: "bytes_value"}
        for key, value in stats:
            is_large = isinstance(value, int) and value >= 2**63
            field = "uint64_value" if is_large else fields[type(value)]
            id = self._id_of(self.plane.stat_metadata, key)
            owner.stats.add(metadata_id=id, **{field: value})

    def add(self, name, stats=(), **fields):
        event = self.events.add(metadata_id=self._id_of(self.plane.event_metadata, name), **fields)
        self.add_stats(event, stats)
        return self.plane.event_metadata[event.metadata_id]

    def write(self, path):
        path.write_bytes(self.space.SerializeToString())
        return path
