"""Scores `planetrace report` on the sessions of simulated jobs."""

import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import BUILD, PLANETRACE

from .scoring import Label, Result

SIMULATOR = BUILD / "tests/simulated_job"
MOST_RANKS = 4096


def write_session(seed, folder, most_ranks=MOST_RANKS):
    """Returns the truth about the job, or None if it is too large."""
    command = [SIMULATOR, str(seed), str(most_ranks), folder]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output) if output else None


def findings_in(session):
    command = [PLANETRACE, "report", session, "--format", "json"]
    report = subprocess.run(command, capture_output=True, text=True)
    if report.returncode not in (0, 3):  # A death makes a capture partial.
        raise RuntimeError(
            f"the report of {session} exited with {report.returncode}: {report.stderr}"
        )
    return json.loads(report.stdout)["findings"]


def score_seed(seed, most_ranks):
    with tempfile.TemporaryDirectory() as scratch:
        session = Path(scratch) / f"seed-{seed}"
        truth = write_session(seed, session, most_ranks)
        if truth is None:
            return None
        name = f"seed {seed}: {truth['size']} ranks, {truth['layout']}"
        return Result(name, [Label(**label) for label in truth["labels"]], findings_in(session))


def score_jobs(count, most_ranks, first_seed=1):
    """Yields the results of the first `count` jobs that are small enough, two at a time."""
    with ThreadPoolExecutor(2) as pool:
        while count > 0:
            seeds = range(first_seed, first_seed + count)
            first_seed += count
            for result in filter(None, pool.map(score_seed, seeds, [most_ranks] * len(seeds))):
                count -= 1
                yield result
