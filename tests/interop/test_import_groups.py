"""The groups and peers of the collectives in PyTorch's traces."""

import json

import pytest
from foreign_profiles import export, kernel, span

T = 1_700_000_000_000_000


def stats_of(rig, cases, rank=1, world_size=128, on_kernel=True):
    """The stats of a kernel with each set of arguments, which an export must not change."""
    events = []
    for i, args in enumerate(cases):
        work = kernel("ncclDevKernel_SendRecv", T + 100 * i + 20, 10, i + 1)
        operator = span("cpu_op", "record_param_comms", T + 100 * i, 10)
        launch = span("cuda_runtime", "cudaLaunchKernel", T + 100 * i + 1, 2)
        launch["args"] = {"correlation": i + 1}
        (work if on_kernel else operator).setdefault("args", {}).update(args)
        events += [operator, launch, work]
    path = rig.folder / "trace.json"
    info = {} if rank is None else {"rank": rank, "world_size": world_size}
    path.write_text(json.dumps({"traceEvents": events, "distributedInfo": info}))
    results = []
    for _ in range(2):
        path.write_text(export(rig, "chrome", path).read_text())
        kernels = [
            e for e in json.loads(path.read_text())["traceEvents"] if e.get("cat") == "kernel"
        ]
        keys = "peer comm_rank group group_ranks dtype collective_seq".split()
        results.append([{k: e["args"][k] for k in keys if k in e["args"]} for e in kernels])
    assert results[0] == results[1]
    return results[0]


def collective(name, ranks="[1, 5, 9, 13]", size=4):
    return {
        "Collective name": name,
        "Process Group Name": "7",
        "Process Group Ranks": ranks,
        "Group size": size,
        "dtype": "BFloat16",
        "Seq": 3,
    }


@pytest.mark.parametrize("on_kernel", [True, False])
def test_a_transfer_has_its_peer_and_its_own_rank_in_the_group(rig, on_kernel):
    cases = [
        collective("send") | {"Rank": 1, "Dst Rank": 5},  # As PyTorch writes them.
        collective("recv") | {"Rank": 1, "Src Rank": 5},
        collective("send") | {"Dst Rank": 5},
        collective("recv") | {"Rank": 1},
        collective("send") | {"Rank": 0, "Dst Rank": 1},  # Its own rank, and an index.
        collective("allreduce") | {"Rank": 0},
    ]
    group = {"comm_rank": 0, "group": "7", "group_ranks": "1,5,9,13", "dtype": "bfloat16"}
    expected = [group | {"peer": 1}] * 5 + [group | {"collective_seq": 3}]
    assert stats_of(rig, cases, on_kernel=on_kernel) == expected


def test_a_trace_with_no_rank_still_names_its_peers(rig):
    cases = [collective("send") | {"Rank": 2, "Dst Rank": end} for end in (9, 3)]
    found = [(stats["peer"], stats.get("comm_rank")) for stats in stats_of(rig, cases, rank=None)]
    assert found == [(2, None), (3, 2)]


def test_a_shortened_list_is_completed_only_if_its_spacing_is_confirmed(rig):
    odd, every = (", ".join(str(rank) for rank in ranks) for ranks in (range(1, 59, 2), range(30)))
    cases = [
        collective("allreduce", f"[{odd}, ..., 127]", 64),
        collective("allreduce", f"[{odd}, ..., 125]", 64),
        collective("allreduce", f"[{odd}, ...]", 64),
        collective("allreduce", f"[{odd}, ...]", 64) | {"Global rank stride": 2},
        collective("allreduce", f"[{every}, ...]", 128),
        collective("allreduce", "[]", 128),
    ]
    found = [stats.get("group_ranks") for stats in stats_of(rig, cases)]
    assert found == ["1-127:2", None, None, "1-127:2", "0-127", "0-127"]
