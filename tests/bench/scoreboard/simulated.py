"""Scores `planetrace report` on the sessions of simulated jobs."""

import itertools
import json
import subprocess
import tempfile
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


def score_seeds(first_seed, most_ranks):
    """Yields a result for each seed from the first on whose job is small enough."""
    for seed in itertools.count(first_seed):
        with tempfile.TemporaryDirectory() as scratch:
            session = Path(scratch) / f"seed-{seed}"
            if truth := write_session(seed, session, most_ranks):
                name = f"seed {seed}: {truth['size']} ranks, {truth['layout']}"
                labels = [Label(**label) for label in truth["labels"]]
                yield Result(name, labels, findings_in(session))
