"""`why` from the daemons' summaries. tests/client/scan has what a summary holds."""

import json

import pytest
from pythons import DEBIAN
from reports import report
from rig import ROOT
from scoreboard import summaries

PACKAGE = str(ROOT / "tracer/python/package")


def start_ranks(daemon, count):
    """The example job, in which rank 2 is slow."""
    command = [DEBIAN, "-B", ROOT / "docs/examples/train.py", daemon.runtime_dir / "s", "1000"]
    for rank in range(count):
        daemon.job(*command, RANK=str(rank), WORLD_SIZE=str(count), PYTHONPATH=PACKAGE)


def first_finding(text):
    finding = json.loads(text)["findings"][0]
    return finding["kind"], finding["ranks"], finding["summary"].split()[-1]


@pytest.mark.parametrize("flags", [(), ("--history", "1min")])
def test_a_real_daemon_sums_up_a_job_and_gives_the_suspects_events(rig, flags):
    daemon = rig.daemon(*flags)
    start_ranks(daemon, 4)
    folder = rig.new_path("evidence")
    why = daemon.client("why", "--detail", "suspects", "-o", folder, "-f", "json")
    assert why.returncode == 0, why.stderr
    assert first_finding(why.stdout) == ("straggler", [2], "read_shard")
    assert "Fetching the events of" in why.stderr
    manifest = json.loads((folder / "session.json").read_text())
    host = manifest["hosts"][0]
    slow = next(process["id"] for process in host["processes"] if process["rank"] == 2)
    assert manifest["format_version"] == 2 and slow in host["stream"]["summary"]["detail"]
    stored = json.loads(report(rig, folder, "--format", "json"))
    assert stored["findings"] == json.loads(why.stdout)["findings"]
    assert not list(daemon.runtime_dir.rglob("*.chunks")), "the daemon's captures are released"


@pytest.mark.parametrize("kept", [summaries.KEPT_OF_FEW, summaries.KEPT_OF_MANY])
def test_simulated_jobs_get_the_verdict_of_all_their_events(kept):
    pairs = list(summaries.compare_jobs(16, most_ranks=32, max_kept=kept))
    assert len({label.kind for _, result in pairs for label in result.labels}) >= 4
    assert [(result.name, both.difference()) for both, result in pairs if both.difference()] == []
    assert [str(result) for _, result in pairs if result.innocents] == []


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kept", [summaries.KEPT_OF_FEW, summaries.KEPT_OF_MANY])
def test_many_simulated_jobs_get_the_verdict_of_all_their_events(kept):
    pairs = list(summaries.compare_jobs(100, most_ranks=512, max_kept=kept, first_seed=100))
    assert [(result.name, both.difference()) for both, result in pairs if both.difference()] == []
    assert [str(result) for _, result in pairs if result.innocents] == []
    assert sum(result.first_is_right for _, result in pairs) >= 90
    assert sum(both.summary_bytes for both, _ in pairs) < 1000 * sum(
        both.rank_steps for both, _ in pairs
    )
