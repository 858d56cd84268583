"""Runs TraceML, Holistic Trace Analysis and fr_trace on the real jobs, and says what each said."""

import json
import os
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


def last_words(command, count):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = [line.strip() for line in result.stdout.splitlines() if line.strip()]
    return lines[-count:]


def ask_traceml(rig, scenario):
    launcher = [PYTHON, PACKAGES / "bin/traceml", "run"]
    flags = ["--mode=summary", f"--nproc-per-node={scenario.ranks}", f"--master-port={free_port()}"]
    environment = {"SCOREBOARD_PEER": "traceml", "PYTHONPATH": str(PACKAGES)}
    job = RunningJob(rig, scenario, launcher, environment, [*flags, "--args"])
    job.wait_until_training()
    job.process.wait(timeout=300)
    summaries = list(job.folder.glob("logs/*/final_summary.json"))
    assert summaries, job.log.read_text()
    summary = json.loads(summaries[0].read_text())
    parts = {"verdict": summary["primary_diagnosis"]}
    parts.update({name: summary[name]["diagnosis"] for name in ("step_memory", "process")})
    return [f"{name}: {part['status']}. {part['summary']}" for name, part in parts.items()]


def ask_hta(rig, scenario):
    job = RunningJob(rig, scenario, [PYTHON], {"SCOREBOARD_PEER": "hta"})
    job.process.wait(timeout=300)
    assert len(list(job.folder.glob("traces/*"))) == scenario.ranks, job.log.read_text()
    return last_words([PYTHON, "-c", ASK_HTA, job.folder / "traces"], 2)


def ask_fr_trace(rig, scenario):
    job = RunningJob(rig, scenario, [PYTHON], {"SCOREBOARD_PEER": "fr_trace"})
    job.wait_until_training()
    job.tell("strike")
    time.sleep(HANG_SECONDS)
    job.tell("dump")
    traces = job.folder / "traces"
    wait_for(lambda: len(list(traces.iterdir())) == scenario.ranks, "the flight recorders' dumps")
    tool = "torch.distributed.flight_recorder.fr_trace"
    lines = last_words([PYTHON, "-m", tool, traces, "--prefix", "rank_"], 200)
    return [line[:160] for line in lines if not line.startswith(("File ", "Collective stack"))][:24]


def peers_for(scenario):
    """The tools that are meant for such a job."""
    if scenario.script != "data_parallel.py" or scenario.kind == "died":
        return {}
    if scenario.is_fatal:
        return {"fr_trace": ask_fr_trace} if scenario.ranks > 1 else {}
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
