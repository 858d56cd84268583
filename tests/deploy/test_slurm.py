"""--slurm-job on a real Slurm. tests/e2e/test_slurm_jobs.py has stand-ins for the rest."""

import json
import re

import pytest
from cluster import make_certificates
from harness import wait_for
from pods import needs_root
from pythons import DEBIAN
from rig import ROOT, Rig
from slurm import NODES, Slurm

pytestmark = [pytest.mark.slow, needs_root]

# Both nodes are this machine, so a task picks its node's daemon by the node's name.
TASK = f"""#!/bin/sh
export PLANETRACE_RUNTIME_DIR={{folder}}/$SLURMD_NODENAME.run
export PYTHONPATH={ROOT}/tracer/python/package
exec "$@"
"""
SLEEP = f"{DEBIAN} -c 'import time; time.sleep(600)'"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("slurm")) as rig:
        slurm = Slurm(rig)
        task = rig.folder / "task"
        task.write_text(TASK.format(folder=slurm.folder))
        task.chmod(0o755)
        slurm.logs = [
            slurm.start(
                *("planetraced", "--name", name, "--listen", address, "--history", "1min"),
                *("--runtime-dir", slurm.folder / f"{name}.run"),
            )
            for name, address in NODES.items()
        ]
        wait_for(lambda: all("msg=ready" in log.read_text() for log in slurm.logs), "the daemons")
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()


def processes(slurm, *flags):
    """As `ps` lists them, each with its `host`."""
    hosts = json.loads(slurm.run("planetrace", "ps", "--json", *flags).stdout or "{}")
    return [{**p, "host": h["name"]} for h in hosts.get("hosts", []) for p in h["processes"]]


def await_processes(slurm, count, *flags):
    wait_for(lambda: len(processes(slurm, *flags)) == count, f"{count} processes", seconds=60)
    return processes(slurm, *flags)


def pids(listed):
    return {process["pid"] for process in listed}


def test_why_explains_the_named_job_and_never_touches_the_other(slurm):
    def submit(command):
        script = f"srun ./task planetrace run -- {command}"
        return slurm.submit("--nodes=2", "--ntasks-per-node=2", f"--wrap={script}")

    # Rank 2 of the example is slow. The other job stands still, which would be the first finding.
    ranks = "env RANK=$SLURM_PROCID WORLD_SIZE=4"
    train = f"{DEBIAN} -B {ROOT}/docs/examples/train.py {slurm.folder}/ranks.sock 10000"
    named, other = submit(f"sh -c 'exec {ranks} {train}'"), submit(SLEEP)
    await_processes(slurm, 8, *NODES.values())
    own, others = (await_processes(slurm, 4, "--slurm-job", job) for job in (named, other))
    assert {p["host"] for p in own} == {p["host"] for p in others} == set(NODES)
    assert not pids(own) & pids(others)

    result = slurm.run("planetrace", "why", "--slurm-job", named, "-f", "json", "-o", "evidence")
    assert result.returncode == 0, result.stderr
    finding = json.loads(result.stdout)["findings"][0]
    assert (finding["kind"], finding["ranks"]) == ("straggler", [2])
    stacks = slurm.run("planetrace", "stacks", "--slurm-job", named, "--json").stdout
    assert {pid for group in json.loads(stacks)["groups"] for pid in group["pids"]} == pids(own)

    session = json.loads((slurm.rig.folder / "evidence/session.json").read_text())
    assert pids(p for host in session["hosts"] for p in host["processes"]) == pids(own)
    prepared = re.findall(r" pids=\"?([\d,]+)", "".join(log.read_text() for log in slurm.logs))
    assert {int(pid) for some in prepared for pid in some.split(",")} == pids(own)


def test_why_explains_a_job_that_has_ended(slurm):
    die = f"{DEBIAN} -c 'import time; time.sleep(1); 1 / 0'"
    job = slurm.submit("--nodes=2", f"--wrap=srun ./task planetrace run -- {die}")
    state = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}"]
    wait_for(lambda: slurm.run(*state).stdout.strip() == "FAILED", "its end", seconds=60)
    result = slurm.run("planetrace", "why", "--slurm-job", job, "-f", "json")
    assert result.returncode == 0 and "is not running" in result.stderr, result.stderr
    assert json.loads(result.stdout)["findings"][0]["kind"] == "died"
    assert "ZeroDivisionError" in result.stdout


def test_a_task_is_known_without_an_agent_or_its_variables(slurm):
    scripts = [f"srun ./task env -u SLURM_JOB_ID planetrace run -- {SLEEP}", f"srun env -i {SLEEP}"]
    jobs = [slurm.submit("--nodelist=node1", f"--wrap={script}") for script in scripts]
    await_processes(slurm, 1, "--slurm-job", jobs[0])
    listed = [await_processes(slurm, 1, "--all", "--slurm-job", job)[0] for job in jobs]
    assert [process["no_agent"] for process in listed] == [False, True]


def test_an_arrays_tasks_are_named_one_by_one_or_all_at_once(slurm):
    array = slurm.submit("--array=1-3", f"--wrap=srun ./task planetrace run -- {SLEEP}")
    tasks = [await_processes(slurm, 1, "--slurm-job", f"{array}_{i}")[0] for i in (1, 2, 3)]
    assert len(pids(tasks)) == 3
    assert pids(processes(slurm, "--slurm-job", f"{array}_*")) == pids(tasks)
    own_id = re.match(r"slurm-(\d+)", tasks[0]["job"])[1]
    assert pids(processes(slurm, "--slurm-job", own_id)) == {tasks[0]["pid"]}
    result = slurm.run("planetrace", "ps", "--slurm-job", array)
    assert result.returncode == 2 and "is an array with 3 running tasks" in result.stderr


def test_a_heterogeneous_job_is_whole_unless_a_component_is_named(slurm):
    task = f"./task planetrace run -- {SLEEP}"
    (slurm.rig.folder / "het.sh").write_text(f"#!/bin/sh\nsrun {task} : {task}\n")
    job = slurm.submit("-n1", "--nodelist=node1", ":", "-n2", "--nodelist=node2", "het.sh")
    await_processes(slurm, 3, "--slurm-job", job)
    assert [p["host"] for p in processes(slurm, "--slurm-job", f"{job}+0")] == ["node1"]
    assert [p["host"] for p in processes(slurm, "--slurm-job", f"{job}+1")] == ["node2"] * 2


def submit_example(slurm, flags, *command):
    """On one node, since both are this machine and would share the script's port."""
    keys = make_certificates(slurm.rig.new_path("keys"))
    # This cluster has no GPUs.
    script = re.sub(r"#SBATCH --gpus.*\n", "", (ROOT / "deploy/slurm/train.sbatch").read_text())
    (slurm.rig.folder / "train.sbatch").write_text(script)
    export = f"--export=ALL,PLANETRACE_KEYS={keys}"
    return slurm.submit("--nodes=1", *flags, export, "train.sbatch", *command)


def test_the_example_script_prints_a_command_for_its_own_task_of_an_array(slurm):
    flags = ["--ntasks-per-node=1", "--array=1-2"]
    array = submit_example(slurm, flags, DEBIAN, "-c", "import time; time.sleep(600)")
    for task in (1, 2):
        output = slurm.rig.folder / f"slurm-{array}_{task}.out"
        wait_for(
            lambda output=output: output.exists() and "ready" in output.read_text(), "a daemon"
        )
        flags = re.search(r"To capture: planetrace capture (.*)", output.read_text())[1].split()
        assert flags[:2] == ["--slurm-job", f"{array}_{task}"]
        await_processes(slurm, 1, *flags)


def test_the_example_script_explains_a_failure_before_its_daemons_end(slurm):
    variables = f"RANK=$SLURM_PROCID WORLD_SIZE=4 PYTHONPATH={ROOT}/tracer/python/package"
    train = f"{DEBIAN} -B {ROOT}/docs/examples/train.py {slurm.folder}/crash.sock 100"
    daemon = 'until [ -S "$PLANETRACE_RUNTIME_DIR/client.sock" ]; do sleep 0.1; done'
    task = f"{daemon}; exec env FAULT=crash {variables} {train}"
    job = submit_example(slurm, ["--ntasks-per-node=4"], "sh", "-c", task)
    wait_for(lambda: not slurm.run("squeue", "--noheader").stdout, "the job to end", seconds=120)
    assert "ExitCode=1:0" in slurm.run("scontrol", "show", "job", job).stdout

    verdict = r"Rank 1 on \S+ raised ValueError: the shard has a bad checksum"
    output = (slurm.rig.folder / f"slurm-{job}.out").read_text()
    assert re.search(verdict, output)
    assert output.endswith("msg=stopping\n"), "the daemon ends cleanly, and Slurm adds no error"
    (session,) = slurm.rig.folder.glob(f"planetrace-{job}-*")
    assert re.match(verdict, slurm.run("planetrace", "why", session).stdout)
