"""A real Slurm of two nodes, from Debian's packages, in namespaces of its own."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import wait_for
from rig import BUILD

PACKAGES = BUILD / "slurm"
# The names resolve nowhere, as on clusters where only Slurm knows the addresses.
NODES = {"node1": "127.0.0.11", "node2": "127.0.0.12"}
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
PluginDir={plugins}
PlugStackConfig={folder}/plugstack.conf
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
# This leaves the machine's cgroups alone.
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,bf_interval=1,sched_interval=1
KillWait=1
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, rig):
        if not PACKAGES.exists():
            pytest.skip("no Slurm: run deploy/setup --slow")
        self.rig = rig
        self.folder = folder = Path(rig.enter_context(tempfile.TemporaryDirectory(prefix="pt-")))
        folder.chmod(0o755)
        plugins = next(PACKAGES.glob("usr/lib/*/slurm-wlm"))
        nodes = [
            f"NodeName={name} NodeHostname={name} NodeAddr={address} Port={7001 + i} CPUs=8"
            for i, (name, address) in enumerate(NODES.items())
        ]
        text = CONFIGURATION.format(folder=folder, plugins=plugins)
        (folder / "slurm.conf").write_text("\n".join([*nodes, text]))
        self.environment = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "PATH": f"{PACKAGES}/usr/bin:{PACKAGES}/usr/sbin:{BUILD}/bin:{os.environ['PATH']}",
        }
        # All its processes end with the first of their pid namespace.
        unshare = "unshare --net --uts --pid --fork --kill-child --mount-proc sh -c".split()
        # Slurm resolves no address on a machine that has only 127.0.0.1.
        network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost"
        script = f"{network} && echo in; sleep 900 & wait"
        holder, log = rig.start("namespaces", [*unshare, script])
        wait_for(log.read_text, "the namespaces")
        enter = f"-t {holder.pid} --net --uts --mount --pid=/proc/{holder.pid}/ns/pid_for_children"
        self.prefix = ["nsenter", *enter.split(), f"--wd={rig.folder}"]

        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, "munged")
        self.start("slurmctld-wlm", "-D")
        for name in NODES:
            (folder / name).mkdir()
            self.start("slurmd-wlm", "-D", "-N", name, "-d", PACKAGES / "usr/sbin/slurmstepd-wlm")
        wait_for(lambda: self.run("sinfo", "-hN", "-o%t").stdout.split() == ["idle"] * 2, "nodes")

    def start(self, *command):
        """Returns its log."""
        return self.rig.start(command[0], [*self.prefix, *command], self.environment)[1]

    def run(self, *command):
        return subprocess.run(
            [*self.prefix, *map(str, command)],
            env={**os.environ, **self.environment},
            capture_output=True,
            text=True,
        )

    def submit(self, *arguments):
        """The job's id. Its output goes to the rig's folder."""
        result = self.run("sbatch", "--parsable", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def cancel_all(self):
        self.run("scancel", "--me")
        wait_for(lambda: not self.run("squeue", "--noheader").stdout, "the jobs to end")
