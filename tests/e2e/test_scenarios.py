"""The scoreboard's jobs as tests: the first finding is the planted fault. docs/scoreboard.md has
the method. Speedups of real jobs depend on the machine's load, so only the benchmark holds them."""

import dataclasses
import os

import pytest
from scoreboard import real, simulated
from scoreboard.scenarios import SCENARIOS
from scoreboard.scoring import Label, Result


def said(kind, *ranks, **more):
    return {"kind": kind, "ranks": list(ranks), **more}


SLOW = Label("slow GPU", "straggler", [3], speedup=1.5)
OTHER = Label("slow code", "straggler", [5], speedup=1.01)
STAGE = Label("heavy stage", "uneven_stages", stage=1)
DEATH = Label("death", "died", [7])
CIRCLE = Label("deadlock", "deadlock", [0], involved=[0, 1], exact=False)


@pytest.mark.parametrize(
    ("labels", "findings", "misses"),
    [
        ([], [said("exposed_communication")], []),
        ([], [said("straggler", 1)], ["first", "innocent", "extra"]),
        ([SLOW], [said("straggler", 3, speedup=1.6)], []),
        ([SLOW], [said("straggler", 3, speedup=1.7)], ["speedup"]),
        ([SLOW], [said("straggler", 3)], ["speedup"]),
        ([SLOW], [said("straggler", 3, speedup=1.5), said("straggler", 3)], ["extra"]),
        ([SLOW], [], ["first", "unfound"]),
        ([SLOW], [said("gpu_idle"), said("straggler", 3, speedup=1.5)], ["first"]),
        ([SLOW], [said("straggler", 3, 4)], ["first", "innocent", "unfound", "extra"]),
        ([SLOW, OTHER], [said("straggler", 3, 5)], []),
        ([SLOW, OTHER], [said("straggler", 3, speedup=1.5)], []),
        ([SLOW, DEATH], [said("straggler", 3, speedup=1.5), said("died", 7)], ["first"]),
        ([STAGE], [said("uneven_stages", stage=0)], ["first", "unfound", "extra"]),
        ([CIRCLE], [said("deadlock", 0, 1)], []),
        ([CIRCLE], [said("deadlock", 1)], ["first", "unfound", "extra"]),
    ],
)
def test_the_scoreboard_tells_right_from_wrong(labels, findings, misses):
    assert Result("job", labels, findings).misses() == misses


def test_a_seed_gives_the_same_job_again(tmp_path):
    truths = [simulated.write_session(1, tmp_path / name) for name in "ab"]
    assert truths[0] == truths[1] and truths[0]["labels"]
    assert (tmp_path / "a/host-1.chunks").read_bytes() == (
        tmp_path / "b/host-1.chunks"
    ).read_bytes()


def test_small_simulated_jobs_get_the_right_first_finding():
    results = list(simulated.score_jobs(20, most_ranks=32))
    assert len({label.kind for result in results for label in result.labels}) >= 5
    assert [str(result) for result in results if result.innocents] == []
    wrong = [str(result) for result in results if not result.first_is_right]
    assert len(wrong) <= 1, "\n".join(wrong)  # The target is 95%.


JOBS = SCENARIOS | {
    "busy_core_apart": dataclasses.replace(SCENARIOS["busy_core"], fault="busy_core_apart")
}


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("name", JOBS)
def test_why_names_the_planted_fault(name):
    cores = len(os.sched_getaffinity(0))
    if name.startswith("busy_core") and cores < 2:
        pytest.skip("needs two cores")
    for mode, result in real.run_scenario(JOBS[name]).items():
        if (name, mode, cores) == ("busy_core", "live", 2) and not result.findings:
            pytest.xfail("the scoreboard's known miss: its peers wait as long for the other core")
        if result.labels:
            assert result.first_is_right and not result.innocents, str(result)
            assert all(is_right for _, is_right in result.details()), result.findings
        else:
            assert not any(map(real.blames_code, result.findings)), str(result)


@pytest.mark.slow
@pytest.mark.alone
def test_a_busy_machine_gets_no_code_blamed():
    results = real.look_at_healthy_jobs(8, is_busy=True)
    assert len(results) == 8
    assert [str(one) for one in results if any(map(real.blames_code, one.findings))] == []
