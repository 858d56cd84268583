"""Compares the verdict from summaries with that from all events."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rig import BUILD

from .scoring import Label, Result
from .simulated import write_session

# What each process keeps in a job of 8 ranks, and in one of 10,000.
KEPT_OF_FEW = 187_500
KEPT_OF_MANY = 150


def verdict(findings):
    return [(one["kind"], one["ranks"], one.get("stage"), one["cause"]) for one in findings]


@dataclass
class Both:
    from_events: list
    from_summaries: list
    summary_bytes: int
    rank_steps: int
    in_detail: int

    def difference(self):
        """Empty if both name the same faults, with gains that are within 1% of each other."""
        if verdict(self.from_events) != verdict(self.from_summaries):
            return f"{verdict(self.from_events)} became {verdict(self.from_summaries)}"
        for whole, summed in zip(self.from_events, self.from_summaries, strict=True):
            gains = [one.get("speedup") or 1 for one in (whole, summed)]
            if max(gains) > 1.01 * min(gains):
                return f"the speedup of {whole['kind']}, {gains[0]}, became {gains[1]}"
        return ""


def judge_both_ways(session, max_kept):
    with tempfile.TemporaryDirectory() as scratch:
        command = [BUILD / "tests/both_verdicts", session, str(max_kept), scratch]
        figures = json.loads(subprocess.check_output(command))
        reports = [Path(scratch, name).read_text() for name in ("events.json", "summaries.json")]
    return Both(*(json.loads(report)["findings"] for report in reports), **figures)


def compare_jobs(count, most_ranks, max_kept, first_seed=1):
    """Yields, for each simulated job, both verdicts and the score of the one from summaries."""
    seed = first_seed - 1
    while count > 0:
        seed += 1
        with tempfile.TemporaryDirectory() as scratch:
            truth = write_session(seed, Path(scratch, "job"), most_ranks)
            if truth is None:
                continue
            both = judge_both_ways(Path(scratch, "job"), max_kept)
        count -= 1
        name = f"seed {seed}: {truth['size']} ranks, {truth['layout']}"
        labels = [Label(**label) for label in truth["labels"]]
        yield both, Result(name, labels, both.from_summaries)
