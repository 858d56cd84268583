"""`planetrace watch` on real processes. tests/client/watch has its rules, in simulated time."""

import json
import signal
from pathlib import Path

import pytest
from harness import wait_for
from pythons import DEBIAN, python_job
from rig import PLANETRACE, ROOT

JOB = """
import itertools, threading, time
import planetrace

numbers = itertools.count()

def train(count, stall=0):
    for _ in range(count):
        with planetrace.step(next(numbers)):
            time.sleep(0.02 + stall)

def validate_batch(message):
    time.sleep(0.5)
    raise ValueError(message)

def log_metrics():
    with planetrace.step(next(numbers)):
        threading.Event().wait()
"""


class Watch:
    def __init__(self, daemon, *flags):
        rig = self.rig = daemon.rig
        self.folder, self.output = rig.new_path("incidents"), rig.new_path("output")
        command = [PLANETRACE, "watch", "-o", self.folder, "--json", *flags]
        with open(self.output, "w") as output:
            self.process, self.log = rig.start("watch", command, daemon.environment, stdout=output)
        self.await_log("Watching")

    def await_log(self, text):
        wait_for(lambda: text in self.log.read_text(), text)

    def incidents(self, count, seconds=30):
        wait_for(lambda: self.output.read_text().count("\n") >= count, "incidents", seconds)
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait() == 0
        return self.incidents(0)

    def functions(self, incident):
        report = self.rig.client("report", incident["session"], "--view", "code", "-f", "json")
        return [row["name"].rpartition(" ")[2] for row in json.loads(report.stdout)["code"]]


@pytest.fixture
def daemon(rig):
    return rig.daemon("--history", "1min")


def rank(daemon, number=0):
    environment = {"PYTHONPATH": str(ROOT / "tracer/python/package"), "MASTER_ADDR": "node"}
    job = python_job(daemon, DEBIAN, JOB, RANK=str(number), WORLD_SIZE="2", **environment)
    wait_for(lambda: job.do("planetrace.enabled(planetrace.COARSE)") == "True", "the history")
    job.do("train(10)")
    return job


def test_a_death_is_saved_once_and_its_text_reaches_a_command_only_as_data(daemon):
    heard, planted = daemon.rig.new_path("heard"), daemon.rig.new_path("planted")
    hook = f'printf "%s\\n" "$PLANETRACE_RANK" "$PLANETRACE_SUMMARY" > {heard}; echo noise; exit 4'
    watch = Watch(daemon, "--exec", hook)
    victim, culprit = rank(daemon, 0), rank(daemon, 1)
    message = f"$(touch {planted})'\""
    culprit.send(f"validate_batch({message!r})")
    culprit.process.wait()
    victim.process.kill()
    watch.await_log("--exec exited with 4")
    watch.await_log("1 repeat")
    (incident,) = watch.stop()
    assert (incident["kind"], incident["rank"], incident["step"]) == ("death", 1, 10)
    assert f"raised ValueError: {message}" in incident["summary"]
    assert "validate_batch" in watch.functions(incident)
    assert heard.read_text() == f"1\n{incident['summary']}\n" and not planted.exists()
    assert json.loads((Path(incident["session"]) / "incident.json").read_text())["repeats"] == 1


def test_each_life_of_a_restarted_job_gets_its_own_finding(daemon):
    watch = Watch(daemon)
    for life, number in enumerate([0, 1], 1):
        ranks = [rank(daemon, 0), rank(daemon, 1)]
        culprit = ranks.pop(number)
        culprit.send(f"validate_batch('in life {life}')")
        culprit.process.wait()
        ranks[0].process.terminate()
        finding = watch.incidents(life)[-1]["finding"]
        assert finding.startswith(f"Rank {number}") and f"ValueError: in life {life}" in finding


@pytest.mark.slow
def test_a_slow_step_does_not_get_the_finding_of_an_earlier_lifes_death(daemon):
    watch = Watch(daemon)
    rank(daemon).send("validate_batch('in life 1')")
    watch.incidents(1)
    # For some seconds after a death, whatever happens counts as its consequence.
    rank(daemon).do("train(450)", "train(1, stall=1.5)", "train(1)")
    slow = watch.incidents(2)[-1]
    assert slow["kind"] == "slow_step" and "ValueError" not in (slow["finding"] or "")


def test_it_outlasts_its_daemon_and_keeps_to_its_size(daemon):
    watch = Watch(daemon, "--max-size", "1")
    (watch.folder / "mine").mkdir()
    first = rank(daemon)
    first.do("train(1, stall=1.5)", "train(1)")
    (slow,) = watch.incidents(1)
    assert (slow["kind"], slow["step"], slow["rank"]) == ("slow_step", 10, None)
    first.finish()

    daemon.process.kill()
    daemon.process.wait()
    watch.await_log("trying again")
    daemon.start()
    watch.await_log("answers again")
    rank(daemon).process.kill()
    death = watch.incidents(2)[1]
    assert death["kind"] == "death"
    assert sorted(watch.folder.iterdir()) == [Path(death["session"]), watch.folder / "mine"]


@pytest.mark.slow
def test_a_hang_is_saved_with_its_line(daemon):
    watch = Watch(daemon)
    rank(daemon).send("log_metrics()")
    (incident,) = watch.incidents(1, seconds=90)
    assert (incident["kind"], incident["step"]) == ("hang", 10)
    assert "log_metrics" in watch.functions(incident)


def test_without_a_history_it_fails_and_names_the_flag(rig):
    result = rig.daemon().client("watch", "-o", rig.new_path("incidents"))
    assert result.returncode == 1 and "--history" in result.stderr


def test_a_folder_that_cannot_be_written_fails_at_once(daemon):
    file = daemon.rig.new_path("file")
    file.touch()
    result = daemon.client("watch", "-o", file)
    assert result.returncode == 1 and str(file) in result.stderr
