"""Runs TraceML, Holistic Trace Analysis and fr_trace on the real jobs, and says what each said."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

from harness import wait_for
from rig import BUILD, ROOT

from .real import HANG_SECONDS, new_rig
from .running import PYTHON, RunningJob, free_port

# A folder of its own, since PyTorch behaves differently once it can import TraceML's pynvml.
PACKAGES = BUILD / "peers"
REQUIREMENTS = ROOT / "tests/requirements-peers.txt"
IN_NAMESPACE = "SCOREBOARD_IN_NAMESPACE"
FR_TRACE_VERDICT = re.compile("sequence number|group info|collective: |missing ranks|Culprit|Error")

ASK_HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
print("potential stragglers:", TraceAnalysis(trace_dir=sys.argv[1]).get_potential_stragglers())
"""


def install():
    copy = PACKAGES / REQUIREMENTS.name
    if copy.exists() and copy.read_text() == REQUIREMENTS.read_text():
        return
    flags = ["--quiet", "--no-deps", "--upgrade", "--target", PACKAGES, "-r", REQUIREMENTS]
    subprocess.run([PYTHON, "-m", "pip", "install", *flags], check=True)
    shutil.copy(REQUIREMENTS, copy)


def leave_the_network():
    """Starts this command again in a network namespace that has only loopback."""
    if os.environ.get(IN_NAMESPACE):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    install()
    command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
    os.execvpe(command[0], command, {**os.environ, IN_NAMESPACE: "1"})


def output_of(command):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def ask_traceml(rig, scenario):
    launcher = [PYTHON, PACKAGES / "bin/traceml", "run"]
    flags = ["--mode=summary", f"--nproc-per-node={scenario.size}", f"--master-port={free_port()}"]
    environment = {"SCOREBOARD_PEER": "traceml", "PYTHONPATH": str(PACKAGES)}
    job = RunningJob(rig, scenario, launcher, environment, [*flags, "--args"])
    job.wait_until_training()
    job.process.wait(timeout=300)
    summaries = list(job.folder.glob("logs/*/final_summary.json"))
    assert summaries, job.log.read_text()
    summary = json.loads(summaries[0].read_text())
    verdict, process = summary["primary_diagnosis"], summary["process"]["diagnosis"]
    culprit = (summary["step_time"]["diagnosis"].get("evidence") or {}).get("culprit_rank")
    return [
        f"{verdict['status']}, culprit {culprit}: {verdict['summary']}",
        f"processes {process['status']}: {process['summary']}",
    ]


def ask_hta(rig, scenario):
    job = RunningJob(rig, scenario, [PYTHON], {"SCOREBOARD_PEER": "hta"})
    job.process.wait(timeout=300)
    assert len(list(job.folder.glob("traces/*"))) == scenario.size, job.log.read_text()
    return output_of([PYTHON, "-c", ASK_HTA, job.folder / "traces"]).splitlines()[-1:]


def ask_fr_trace(rig, scenario):
    job = RunningJob(rig, scenario, [PYTHON], {"SCOREBOARD_PEER": "fr_trace"})
    job.wait_until_training()
    job.tell("strike")
    time.sleep(HANG_SECONDS)
    job.tell("dump")
    traces = job.folder / "traces"
    wait_for(lambda: len(list(traces.iterdir())) == scenario.size, "the flight recorders' dumps")
    tool = "torch.distributed.flight_recorder.fr_trace"
    lines = output_of([PYTHON, "-m", tool, traces, "--prefix", "rank_"]).splitlines()
    # One line for each collective that it complains of, without its sizes and stack.
    kept = "; ".join(line.strip() for line in lines if FR_TRACE_VERDICT.search(line))
    return re.split(r"; (?=Not all ranks|Collective sequence)", kept) if kept else lines[-1:]


def peers_for(scenario):
    """The tools that are meant for such a job."""
    if scenario.script != "data_parallel.py" or scenario.kind == "died":
        return {}
    if scenario.is_fatal:
        return {"fr_trace": ask_fr_trace} if scenario.size > 1 else {}
    # HTA looks for stragglers in NCCL's kernels, so one job is enough to show what it says of gloo.
    return {"traceml": ask_traceml, **({"hta": ask_hta} if scenario.fault == "slow_code" else {})}


def print_answers(scenario, tools):
    print(scenario.label or f"{scenario.fault}: healthy")
    peers = peers_for(scenario)
    if not peers:
        print("    none of them applies")
    for name, ask in peers.items():
        if name in tools:
            with new_rig() as rig:
                print("\n".join(f"    {name:9}{line}" for line in ask(rig, scenario)))
