"""The dumps of PyTorch's flight recorder as inputs."""

import gzip
import json
import os
import pickle
import subprocess

import pytest
from flight_dumps import MS, T0, Recorder, calls, events_by_rank, hung_job, job, progress, write
from foreign_profiles import export, merge
from reports import view

ENDED = "lost end"
HANGS = {"absent", "mismatch", "deadlock", "stalled"}


def verdict(rig, *inputs):
    return [(f["kind"], f["ranks"]) for f in view(rig, "summary", *inputs)["findings"]]


def ranks_by_job(hosts):
    jobs = {}
    for host in hosts:
        jobs.setdefault(host["processes"][0]["job"], []).append(host["processes"][0]["rank"])
    return {name: sorted(ranks) for name, ranks in jobs.items()}


def test_entries_become_collectives_with_their_stats(rig):
    ranks = job(steps=0, groups={"5": [1, 3]})
    for recorder in ranks[1], ranks[3]:
        gathered = dict(output_sizes=[[4, 3]], output_dtypes=["BFloat16"], duration_ms=1.5)
        recorder.call("_all_gather_base", "5", **gathered)
    ranks[3].call("send 1->0", "5")
    ranks[3].call("all_reduce_barrier", done=False)
    events = events_by_rank(rig, write(rig.folder / "dumps", ranks, after_s=5))
    gather, send, barrier = events[3][:3]
    assert gather == events[1][0] | {"comm_rank": 1}
    assert gather == {
        "name": "all_gather",
        "collective": "all_gather",
        "seconds": 0,
        "cut": ENDED,
        "comm_id": send["comm_id"],
        "collective_seq": 1,
        "group": "5",
        "group_ranks": "1,3",
        "comm_rank": 1,
        "comm_size": 2,
        "collective_bytes": 24,
        "dtype": "bfloat16",
        "duration_ms": 1.5,
        "call_site": "/job/train.py:12 step",
        "frames": "/job/train.py:40 <module>\n/job/train.py:12 step\n"
        "/lib/torch/distributed/distributed_c10d.py:9 all_reduce",
    }
    assert (send["name"], send["peer"], send["collective_seq"]) == ("send", 0, 1)
    assert (barrier["name"], barrier["cut"], barrier["seconds"]) == ("barrier", "stop", 5)
    assert barrier["comm_id"] != send["comm_id"]
    assert progress(events[3]) == {"0": (1, 0), "5": (1, 1)}


def as_json(dump, **options):
    return json.dumps(dump, **options).encode()


SPELLINGS = {
    "nccl_trace_rank_{}": lambda dump: pickle.dumps(dump, 3),
    "_dump_{}.gz": lambda dump: gzip.compress(pickle.dumps(dump, 4)),
    "rank{}_step20.pkl": lambda dump: pickle.dumps(dump, 5),
    "rank_{}/dump": lambda dump: pickle.dumps(dump, 2),
    "trace_{}.json": lambda dump: as_json(dump, sort_keys=True),
    "fr.{}": lambda dump: b"\xef\xbb\xbf" + as_json(dump, indent=2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_any_name_and_encoding_gives_the_same_events(rig, name):
    ranks, folder = hung_job(), rig.folder / "other"
    for recorder in ranks:
        path = folder / name.format(recorder.rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(SPELLINGS[name](recorder.dump()))
    (folder / "fault.log").write_text("rank 2")
    (folder / "weights_1.pkl").write_bytes(pickle.dumps(os.getcwd))
    assert events_by_rank(rig, folder) == events_by_rank(rig, write(rig.folder / "dumps", ranks))


def test_content_gives_the_rank_where_the_name_does_not(rig):
    ranks = job(groups={"1": [0, 1], "2": [1, 2], "3": [2, 3]})
    ranks[0].call("send 0->3")
    folder = write(rig.folder / "dumps", ranks)
    for rank in range(4):
        (folder / f"_dump_{rank}").rename(folder / f"pid_{5000 + rank}")
    result, hosts = merge(rig, folder)
    assert [host["processes"][0]["rank"] for host in hosts] == [0, 1, 2, -1]
    assert "pid_5003: nothing gives this dump's rank" in result.stderr


@pytest.mark.parametrize("naming", ["counted", "hashed", "hooked"])
def test_a_dump_with_no_entries_shows_its_progress_by_its_statuses(rig, naming):
    first, second = ("b3", "a7") if naming == "hashed" else ("9", "10")
    ranks = job(groups={first: [0, 1], second: [1, 2]})
    ranks[0].call("broadcast", first, done=False)
    ranks[1].call("all_reduce", second)
    ranks[2].call("all_reduce", second)
    if naming == "hashed":
        ranks = job(groups={first: [0, 1], second: [0, 1]})
        ranks[0].call("broadcast", first, done=False)
    for status in (s for r in ranks for s in r.statuses.values() if naming == "hooked"):
        status.update({key: number - 1 for key, number in status.items()})
    folder = write(rig.folder / "dumps", ranks, only_open=True)
    events = events_by_rank(rig, folder)
    assert (progress(events[0])[first], progress(events[1])[first]) == ((4, 3), (3, 3))
    assert verdict(rig, folder) == [("absent", [1])]


@pytest.mark.parametrize("lists_groups", [True, False])
def test_a_rank_that_hangs_before_its_first_collective_is_named(rig, lists_groups):
    def change(dump):
        return dump if dump["entries"] or lists_groups else dump | {"pg_config": {}}

    folder = write(rig.folder / "dumps", hung_job(steps=0), change=change)
    (finding,) = view(rig, "summary", folder)["findings"]
    assert (finding["kind"], finding["ranks"]) == ("absent", [2])
    assert "planetrace stacks" not in finding["advice"]


def test_a_rank_whose_recorder_was_off_is_not_behind(rig):
    ranks = hung_job(absent=2)
    ranks[1] = Recorder(1, {"0": range(4)})
    assert verdict(rig, write(rig.folder / "dumps", ranks)) == [("absent", [2])]


def test_threads_past_the_limit_share_a_line_and_lose_no_entry(rig):
    recorder = Recorder(0, {"0": [0]})
    for thread in range(1500):
        recorder.call("all_reduce", thread_id=thread)
    trace = export(rig, "chrome", write(rig.folder / "dumps", [recorder])).read_text()
    events = [e for e in json.loads(trace)["traceEvents"] if e["name"] == "all_reduce"]
    assert (len(events), len({e["tid"] for e in events})) == (1500, 1025)


@pytest.mark.slow
def test_a_dump_with_too_many_names_is_refused(rig):
    entries = [{"profiling_name": f"{n:0512}", "time_created_ns": T0} for n in range(132_000)]
    folder = write(rig.folder / "dumps", job(size=2))
    (folder / "_dump_1").write_bytes(pickle.dumps({"entries": entries}))
    assert "_dump_1 is past the limit of 64" in merge(rig, folder)[0].stderr


def test_a_status_that_counts_transfers_is_not_taken_for_collectives(rig):
    ranks = job(size=2)
    for _ in range(20):
        ranks[0].call("send 0->1")
        ranks[1].call("recv 1<-0")
    ranks[0].call("barrier", done=False)
    folder = write(rig.folder / "dumps", ranks, only_open=True)
    events = events_by_rank(rig, folder)
    assert calls(events[0], "cut", "seconds") == [("stop", 60)]
    assert progress(events[1]) == {"0": (None, None)}
    assert verdict(rig, folder) == [("absent", [1])]


def test_a_wrapped_ring_numbers_no_transfers_and_loses_nothing(rig):
    ranks = job(size=2, steps=10)
    ranks[0].call("send 0->1")
    folder = write(rig.folder / "dumps", ranks, ring=3)
    expected = [("all_reduce", 9), ("all_reduce", 10), ("send", None)]
    assert calls(events_by_rank(rig, folder)[0], "name", "collective_seq") == expected
    result, hosts = merge(rig, folder)
    assert result.returncode == 0
    assert int(hosts[0]["processes"][0]["counts"]["entries before the ring's oldest"]) == 8


@pytest.mark.parametrize("only_open", [False, True])
def test_the_parts_of_a_batch_take_the_state_of_its_end(rig, only_open):
    ranks = job(size=3, steps=0, groups={"1": [0, 1]})
    ranks[1].batch(["send 1->2", "recv 1<-0"])
    ranks[1].batch(["send 1->2"])
    ranks[1].batch(["_broadcast_oop"] * 2, "1", done=False, end="ALLGATHER_coalesced")
    ranks[1].batch(["send 1->0", "recv 1<-2"], done=False)
    events = events_by_rank(rig, write(rig.folder / "dumps", ranks, only_open=only_open))
    assert calls(events[1], "name", "peer", "cut") == [
        ("send", 2, ENDED),
        ("recv", 0, ENDED),
        ("send", 2, ENDED),
        ("all_gather", None, "stop"),
        ("send", 0, "stop"),
        ("recv", 2, "stop"),
    ]


def as_version_1(dump):
    keep = "pg_id profiling_name time_created_ns input_sizes state retired frames".split()
    entries = [{k: e[k] for k in keep} | {"seq_id": e["record_id"] + 1} for e in dump["entries"]]
    return {"version": "1.4", "pg_config": {0: [0, 1, 2, 3]}, "entries": entries}


def as_older_gloo(dump):
    """It sees no ends, and lists only its newest group, with no name."""
    unseen = {"state": "scheduled", "time_discovered_completed_ns": None}
    config = {"": {"name": "", "desc": "", "ranks": "[0, 1]"}}
    return dump | {"pg_config": config, "entries": [e | unseen for e in dump["entries"]]}


@pytest.mark.parametrize("change", [as_version_1, as_older_gloo])
def test_older_versions_name_the_absent_rank_too(rig, change):
    folder = write(rig.folder / "dumps", hung_job(backend="gloo"), change=change)
    found = calls(events_by_rank(rig, folder)[0], "collective_seq", "cut", "group_ranks")
    assert found == [(1, ENDED, "0-3"), (2, ENDED, "0-3"), (3, ENDED, "0-3"), (4, "stop", "0-3")]
    assert verdict(rig, folder) == [("absent", [2])]


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_an_entry_that_timed_out_is_aborted(rig, backend):
    ranks = hung_job(backend=backend)
    for recorder in ranks:
        recorder.entries[-1]["retired"] = True
    change = as_older_gloo if backend == "gloo" else dict
    folder = write(rig.folder / "dumps", ranks, after_s=61, change=change)
    assert calls(events_by_rank(rig, folder)[0], "cut", "seconds")[-1] == ("abort", 61)
    assert verdict(rig, folder) == [("absent", [2])]


@pytest.mark.parametrize("ring", [2000, 4])
def test_a_transfer_with_no_known_end_is_open_if_its_other_half_is_missing(rig, ring):
    ranks = job(size=2, backend="ucc")
    for recorder, name, count in (ranks[0], "send 0->1", 3), (ranks[1], "recv 1<-0", 4):
        for _ in range(count):
            recorder.call(name, done=False, retired=True)
    events = events_by_rank(rig, write(rig.folder / "dumps", ranks, ring=ring))
    assert calls(events[0], "cut")[-2:] == [(ENDED,), (ENDED,)]
    assert calls(events[1], "cut")[-2:] == [(ENDED,), ("stop",)]


def test_missing_dumps_are_named_and_no_other_rank_is_blamed(rig):
    ranks = hung_job(size=8, absent=2)
    folder = write(rig.folder / "dumps", [r for r in ranks if r.rank not in (2, 5, 6)])
    result, _ = merge(rig, folder)
    assert (result.returncode, "no dump of ranks 2,5-6 of 8" in result.stderr) == (0, True)
    found = verdict(rig, folder)
    assert found[0][0] in HANGS and set(found[0][1]) <= {2, 5, 6}


def running_job(sign):
    ranks, after_s = hung_job(), None
    if sign == "fresh files":
        after_s = 0.2
    elif sign == "its usual pause":
        ranks, after_s = job(steps=0), 30
        for recorder in ranks:
            for step in range(5):
                recorder.now_ns += 20_000 * MS
                if step < 4 or recorder.rank != 2:
                    recorder.call("all_reduce", done=step < 4)
    elif sign == "one rank further":
        ranks[0] = job(steps=4)[0]
    else:
        for recorder in ranks:
            recorder.entries[2]["retired"] = False
    return ranks, after_s


@pytest.mark.parametrize(
    "sign", ["fresh files", "its usual pause", "one rank further", "an end not yet retired"]
)
def test_a_running_job_is_no_hang(rig, sign):
    folder = write(rig.folder / "dumps", *running_job(sign))
    assert verdict(rig, folder) == []
    assert "the job " in merge(rig, folder)[0].stderr
    assert {e["seconds"] for events in events_by_rank(rig, folder).values() for e in events} == {0}


def test_copied_files_are_taken_as_written_at_the_timeout_and_that_is_said(rig):
    folder = write(rig.folder / "dumps", hung_job())
    assert calls(events_by_rank(rig, folder)[0], "seconds")[-1] == (60,)
    assert "cp -p" in merge(rig, folder)[0].stderr


def test_a_dump_left_by_an_earlier_run_is_another_job(rig):
    folder = write(rig.folder / "dumps", job(steps=40, now_ns=T0 - 3_600_000 * MS))
    write(folder, hung_job(absent=2)[:3])
    result, hosts = merge(rig, folder)
    assert ranks_by_job(hosts) == {"dumped-4-ranks": [0, 1, 2], "dumped-2-4-ranks": [3]}
    assert "no dump of rank 3 of 4" in result.stderr
    assert verdict(rig, folder) == [("absent", [2])]


def test_a_wrong_clock_splits_no_job(rig):
    ranks = hung_job()
    ranks[0] = hung_job(now_ns=T0 - 3_600_000 * MS)[0]
    folder = write(rig.folder / "dumps", ranks)
    assert ranks_by_job(merge(rig, folder)[1]) == {"dumped-4-ranks": [0, 1, 2, 3]}
    assert verdict(rig, folder) == [("absent", [2])]


def test_runs_in_several_folders_are_judged_apart(rig):
    write(rig.folder / "dumps/try_1", hung_job(absent=1), only_open=True)
    write(rig.folder / "dumps/try_2", hung_job(absent=3, now_ns=T0 + 900_000 * MS), only_open=True)
    assert list(ranks_by_job(merge(rig, rig.folder / "dumps")[1]).values()) == [[0, 1, 2, 3]] * 2
    assert sorted(verdict(rig, rig.folder / "dumps")) == [("absent", [1]), ("absent", [3])]


def test_a_dump_in_both_encodings_counts_once(rig):
    folder = write(rig.folder / "dumps", ranks := hung_job())
    for recorder in ranks:
        (folder / f"_dump_{recorder.rank}.json").write_bytes(as_json(recorder.dump()))
    assert ranks_by_job(merge(rig, folder)[1]) == {"dumped-4-ranks": [0, 1, 2, 3]}


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_bad_dump_is_named_and_left_out(rig):
    ranks = hung_job(size=8, absent=0)
    folder = write(rig.folder / "dumps", ranks)
    sound = (folder / "_dump_1").read_bytes()
    bad = {
        "is cut short after 900 bytes": sound[:900],
        "is empty": b"",
        "is a pickle that would run code (GLOBAL": pickle.dumps(MakesFolder(rig.folder / "ran"), 2),
        "is data of some other kind": pickle.dumps({"weights": [1.0]}),
        "is damaged at byte 12": b'{"entries": ?, "pg_config": {}}',
        "is a gzip file that is cut short": gzip.compress(sound)[:-20],
    }
    for rank, content in enumerate(bad.values(), start=2):
        (folder / f"_dump_{rank}").write_bytes(content)
    result, hosts = merge(rig, folder)
    assert (result.returncode, len(hosts), (rig.folder / "ran").exists()) == (3, 2, False)
    for rank, words in enumerate(bad, start=2):
        assert f"_dump_{rank} {words}" in result.stderr


def test_an_entry_with_no_time_is_counted_as_dropped(rig):
    recorder = Recorder(0, {"0": [0]})
    for time_ns in T0, None, T0 + 1, 5, T0 + 2:
        recorder.call("all_reduce", time_created_ns=time_ns)
    result, hosts = merge(rig, write(rig.folder / "dumps", [recorder]))
    assert (result.returncode, int(hosts[0]["processes"][0]["dropped"])) == (3, 2)


REAL_JOB = """
import multiprocessing, os, pathlib, sys, threading, time
import torch, torch.distributed as dist
import torch._inductor.codecache  # Or the first dump imports it, and makes its step a slow one.
from torch._C import _distributed_c10d as c10d

def dump(name, rank):
    forms = {"pickle": c10d._dump_fr_trace(), "json": c10d._dump_fr_trace_json(),
             "open": c10d._dump_fr_trace(onlyActive=True)}
    for form, content in forms.items():
        folder = pathlib.Path(sys.argv[1], f"{name}-{form}")
        folder.mkdir(exist_ok=True)
        (folder / f"rank_{rank}").write_bytes(content)

def work(rank, together):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=3)
    pair, ones = dist.new_group([1, 2]), torch.ones(6)
    together.wait()
    for step in range(20):
        if rank > 0:
            dist.all_reduce(ones, group=pair)
        pending = dist.all_reduce(ones, async_op=True)
        if step == 10 + rank:
            dump("running", rank)
        pending.wait()
        time.sleep(0.2)  # Steps with no work at all would be as uneven as the scheduler is.
    waits = {0: lambda: dist.recv(ones, 1), 1: lambda: dist.all_reduce(ones, group=pair)}
    if rank in waits:
        threading.Thread(target=waits[rank], daemon=True).start()
    time.sleep(5)
    dump("hung", rank)
    together.wait()
    os._exit(0)

together = multiprocessing.Barrier(3)
for rank in range(3):
    multiprocessing.Process(target=work, args=(rank, together)).start()
"""


@pytest.mark.slow
def test_what_the_installed_pytorch_writes(rig, frameworks_python):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "32"}
    command = [frameworks_python, "-c", REAL_JOB, rig.folder]
    subprocess.run(command, env=environment, check=True, timeout=300)
    for form in "pickle", "json", "open":
        assert verdict(rig, rig.folder / f"running-{form}") == []
        assert verdict(rig, rig.folder / f"hung-{form}") == [("absent", [2])]
    events = events_by_rank(rig, rig.folder / "hung-pickle")
    keys = "name", "cut", "collective_seq", "group_ranks", "collective_bytes", "call_site"
    waited = ("all_reduce", "stop", 21, "1-2", 24, "<string>:27 <lambda>")
    assert calls(events[1], *keys)[-1] == waited
    assert calls(events[0], "name", "peer", "cut")[-1] == ("recv", 1, "stop")
    assert progress(events[2]) == {"0": (20, 20), "1": (20, 20)}
