"""Dumps like those of PyTorch's flight recorder, made to order."""

import json
import os
import pickle

from foreign_profiles import export

T0 = 1_700_000_000 * 10**9
MS = 10**6
FRAMES = [
    {"name": "c10d::record", "filename": "??", "line": 0},
    {"name": "all_reduce", "filename": "/lib/torch/distributed/distributed_c10d.py", "line": 9},
    {"name": "step", "filename": "/job/train.py", "line": 12},
    {"name": "<module>", "filename": "/job/train.py", "line": 40},
]


class Recorder:
    """One rank's. It numbers entries and keeps statuses as ProcessGroupNCCL does."""

    def __init__(self, rank, groups, backend="nccl", now_ns=T0):
        self.rank, self.backend, self.now_ns = rank, backend, now_ns
        self.groups = {name: ranks for name, ranks in groups.items() if rank in ranks}
        self.counts = {name: [0, 0] for name in self.groups}
        self.entries, self.statuses = [], {}

    def call(self, name, group="0", done=True, same_number=False, **changes):
        is_p2p = changes.pop("is_p2p", name.startswith(("send", "recv")))
        counts, local_id = self.counts[group], 2 * list(self.groups).index(group)
        counts[is_p2p] += not same_number
        self.now_ns += MS
        entry = {
            "frames": FRAMES,
            "record_id": len(self.entries),
            "pg_id": local_id,
            "process_group": (group, self.describe(group)),
            "thread_name": "python",
            "thread_id": "1403",
            "collective_seq_id": counts[0],
            "p2p_seq_id": counts[1],
            "profiling_name": f"{self.backend}:{name}",
            "time_created_ns": self.now_ns,
            "input_sizes": [[2, 3]],
            "input_dtypes": ["Float"],
            "output_sizes": [[2, 3]],
            "output_dtypes": ["Float"],
            "state": "completed" if done else "scheduled",
            "time_discovered_completed_ns": self.now_ns + MS // 2 if done else None,
            "retired": done,
            "timeout_ms": 60_000,
            "is_p2p": is_p2p,
        }
        self.entries.append(entry | changes)
        status = self.statuses.setdefault(str(local_id), {"last_completed_collective": -1})
        status["last_enqueued_collective"] = counts[is_p2p]
        if done:
            status["last_completed_collective"] = counts[is_p2p]

    def batch(self, names, group="0", done=True, end="coalesced"):
        for i, name in enumerate(names):
            self.call(name, group, done=False, same_number=i > 0)
        is_p2p = self.entries[-1]["is_p2p"]
        self.call(end, group, done, same_number=True, is_p2p=is_p2p, input_sizes=[])

    def describe(self, group):
        return "default_pg" if group == "0" else "undefined"

    def dump(self, only_open=False, ring=2000):
        config = {
            name: {"name": name, "desc": self.describe(name), "ranks": str(list(ranks))}
            for name, ranks in self.groups.items()
        }
        entries = [e for e in self.entries[-ring:] if not only_open or e["state"] != "completed"]
        return dict(version="2.10", pg_config=config, pg_status=self.statuses, entries=entries)


def job(size=4, steps=3, groups=None, **options):
    """Ranks that have finished some all-reduces in each of their groups."""
    recorders = [Recorder(r, {"0": range(size)} | (groups or {}), **options) for r in range(size)]
    for recorder in recorders:
        for group in list(recorder.groups) * steps:
            recorder.call("all_reduce", group)
    return recorders


def hung_job(absent=2, **options):
    recorders = job(**options)
    for recorder in recorders:
        if recorder.rank != absent:
            recorder.call("all_reduce", done=False)
    return recorders


def write(folder, recorders, after_s=None, change=lambda dump: dump, **options):
    """Each file is dated `after_s` after its last entry, or else looks like a much later copy."""
    folder.mkdir(parents=True, exist_ok=True)
    for recorder in recorders:
        path = folder / f"_dump_{recorder.rank}"
        path.write_bytes(pickle.dumps(change(recorder.dump(**options)), 2))
        if after_s is not None:
            os.utime(path, ns=(recorder.now_ns + int(after_s * 1e9),) * 2)
    return folder


def events_by_rank(rig, *inputs):
    """Each event's stats, with its `name` and its `seconds`."""
    trace = json.loads(export(rig, "chrome", *inputs).read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in trace if e["name"] == "process_name"}
    ranks = {}
    for e in sorted((e for e in trace if e["ph"] != "M"), key=lambda e: e["ts"]):
        rank = int(names[e["pid"]].split(" rank ")[1].split()[0])
        stats = e["args"] | {"name": e["name"], "seconds": e.get("dur", 0) / 1e6}
        ranks.setdefault(rank, []).append(stats)
    return ranks


def calls(events, *keys):
    return [tuple(e.get(key) for key in keys) for e in events if e["name"] != "group progress"]


def progress(events):
    """The last that it entered and the last that it finished, by group."""
    reports = [e for e in events if e["name"] == "group progress"]
    return {e["group"]: (e.get("last_entered"), e.get("last_finished")) for e in reports}
