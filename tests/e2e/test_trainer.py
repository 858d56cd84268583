"""The job that the product is for: Hugging Face's Trainer under torchrun, on two hosts."""

import collections
import os
import re
import shlex
import signal
from pathlib import Path

import pytest
from harness import wait_for
from reports import view
from rig import PLANETRACE
from xprof_tools import XProfRun


def start_on_two_hosts(rig, python, daemons):
    """In a network of its own, since torchrun's store listens on every interface."""
    nodes = []
    # The first host knows the meeting point as localhost, as in many tutorials.
    for node, (daemon, master) in enumerate(zip(daemons, ["localhost", "192.0.2.1"], strict=True)):
        words = ["env", f"PLANETRACE_RUNTIME_DIR={daemon.runtime_dir}", PLANETRACE, "run", "--"]
        words += [python, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
        words += [f"--master-addr={master}", Path(__file__).with_name("trainer_job.py"), rig.folder]
        nodes.append(shlex.join(map(str, words)))
    network = "ip link set lo up && ip address add 192.0.2.1/32 dev lo"
    command = ["unshare", "-rn", "sh", "-c", f"{network} && {{ {' & '.join(nodes)} & wait; }}"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    launcher, log = rig.start("torchrun", command, environment, start_new_session=True)
    rig.callback(os.killpg, launcher.pid, signal.SIGTERM)
    return log


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_each_of_its_steps_is_one_step_and_xprof_opens_the_result(rig, frameworks_python):
    daemons = [rig.tcp_daemon(f"node-{node}") for node in range(2)]
    log = start_on_two_hosts(rig, frameworks_python, daemons)

    def steps_done():
        return max(map(int, re.findall(r"step (\d+)\n", log.read_text())), default=0)

    wait_for(lambda: steps_done() >= 5, "the first steps", seconds=400)
    logdir = rig.folder / "logs"
    before = steps_done()
    with rig.capture(*(d.address for d in daemons), "--torch", "--logdir", logdir) as session:
        goal = steps_done() + 22
        wait_for(lambda: steps_done() >= goal, "more steps", seconds=200)
    taken = steps_done() - before
    session.expect_complete()

    roles = collections.Counter((p["role"], p["rank"]) for p in session.processes)
    assert roles == {("launcher", -1): 2, **{(r, n): 1 for r in ("rank", "worker") for n in (0, 1)}}
    assert {p["job"] for p in session.processes} == {"192.0.2.1:29500"}
    steps = view(rig, "steps", session.folder)["steps"]
    assert [row["rank"] for row in steps] == [0, 1]
    assert all(20 <= row["count"] <= taken for row in steps)
    overview = XProfRun(logdir).overview()
    assert overview["host_count"] == "2" and float(overview["steptime_ms_average"]) > 0
