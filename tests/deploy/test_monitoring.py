"""The jobs' metrics, and the dashboard and alert rules that read them."""

import json
import re
import subprocess
import urllib.request

import pytest
import yaml
from harness import wait_for
from prometheus_client.parser import text_string_to_metric_families
from pythons import python_job
from rig import BUILD, ROOT

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
JOB_NAME = 'a "quoted\\ name'
JOB = """
import time, torch

weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], 0.1)

class Slow(torch.utils.data.Dataset):
    __len__ = lambda self: 12
    __getitem__ = lambda self, index: time.sleep(0.05) or torch.ones(1)

def train():
    for batch in torch.utils.data.DataLoader(Slow()):
        (weight * batch).sum().backward()
        optimizer.step()
"""


def scrape(daemon):
    address = re.search(r'msg="serving metrics" address=(\S+)', daemon.log.read_text())[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"http://{address}/metrics").read().decode()


def samples_of(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def promtool(*arguments, **options):
    path = BUILD / "prometheus/usr/bin/promtool"
    if not path.exists():
        pytest.skip("no promtool: run deploy/setup --slow")
    result = subprocess.run([path, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def metrics_of_a_job(rig, python):
    daemon = rig.daemon("--history", "1min", "--metrics-listen", "127.0.0.1:0")
    job = python_job(daemon, python, JOB, RANK="0", WORLD_SIZE="1", TORCHELASTIC_RUN_ID=JOB_NAME)
    job.do("train()")
    wait_for(lambda: re.search(r"job_step\{.* 11\n", scrape(daemon)), "the last step")
    text = scrape(daemon)
    name = daemon.processes()[0]["job"]
    job.finish()
    wait_for(lambda: "planetrace_job_" not in scrape(daemon), "the job's metrics to go")
    return name, text


def test_a_job_has_the_metrics_that_the_dashboard_and_the_rules_read(rig, frameworks_python):
    name, text = metrics_of_a_job(rig, frameworks_python)
    of_job = [s for s in samples_of(text) if s.labels.get("job_name") == name]
    values = {
        s.labels.get("phase", s.name.removeprefix("planetrace_job_")): s.value for s in of_job
    }
    assert JOB_NAME in name
    assert (values["ranks"], values["step"]) == (1, 11)
    assert min(values["step_seconds"], values["usual_step_seconds"]) >= 0.05
    phases = [values[phase] for phase in ("loading", "forward", "backward", "optimizer")]
    assert min(phases) > 0 and sum(phases) <= 1.001
    used = set(re.findall(r"planetrace_\w+", ALERTS.read_text() + " ".join(QUERIES)))
    assert used <= {sample.name for sample in samples_of(text)}


@pytest.mark.slow
def test_promtool_accepts_the_metrics(rig, frameworks_python):
    promtool("check", "metrics", input=metrics_of_a_job(rig, frameworks_python)[1])


@pytest.mark.slow
def test_the_rules_fire_when_they_should():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", ROOT / "tests/deploy/alerts_test.yaml")


@pytest.mark.slow
def test_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"query{i}", "expr": query} for i, query in enumerate(QUERIES)]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml")
