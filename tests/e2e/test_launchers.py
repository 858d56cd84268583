"""Jobs, roles and ranks under real launchers, with two jobs of one size at once."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from harness import wait_for
from launched_job import RANKS
from pythons import DEBIAN, script
from rig import PLANETRACE

pytestmark = [pytest.mark.slow, pytest.mark.unsanitized, pytest.mark.timeout(900)]

JOB = Path(__file__).with_name("launched_job.py")
SLOW_RANK = 1
PATIENCE = 800
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", RANKS]
# What srun sets for the one task that starts Ray on a node.
UNDER_SRUN = dict(SLURM_JOB_ID="7", SLURM_STEP_ID="0", SLURM_PROCID="0", SLURM_NTASKS="1")


class Node:
    """Namespaces with only loopback, since these launchers listen on all addresses, and Ray looks
    for clouds. All of its processes end with it."""

    def __init__(self, rig):
        self.rig = rig
        self.daemon = rig.daemon("--history", "1min")
        alone = "unshare --map-root-user --net --uts --pid --fork --kill-child --mount-proc".split()
        setup = "ip link set lo up && hostname localhost && echo in; sleep 1800 & wait"
        holder, log = rig.start("node", [*alone, "sh", "-c", setup])
        wait_for(log.read_text, "the node")
        assert log.read_text() == "in\n"
        self.prefix = ["nsenter", "-t", holder.pid, "--preserve-credentials", "-U", "-n", "-u"]
        self.prefix += ["-m", f"--pid=/proc/{holder.pid}/ns/pid_for_children"]
        # Short enough for sockets.
        scratch = tempfile.TemporaryDirectory(prefix="pt-", ignore_cleanup_errors=True)
        self.environment = {
            **self.daemon.environment,
            **dict.fromkeys(("TMPDIR", "RAY_TMPDIR"), rig.enter_context(scratch)),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_register_timeout_seconds": str(PATIENCE),
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(PATIENCE),
        }
        self.launches = []

    def run(self, *command, **environment):
        run = [*self.prefix, PLANETRACE, "run", "--", *command]
        self.launches.append(self.rig.start("launch", run, {**self.environment, **environment}))
        return self.launches[-1][1]

    def wait_for(self, condition, what):
        def holds():
            for process, log in self.launches:
                assert not process.poll(), log.read_text()
            return condition()

        wait_for(holds, what, PATIENCE)

    def train_twice(self, kind, launcher_of):
        """Returns the names of both jobs, once each process is what its framework says it is. The
        first job has a slow rank. `launcher_of` gives a command from a port that is free."""
        folders = [self.rig.new_path("job") for _ in range(2)]
        for port, folder, slow in zip((29501, 29502), folders, ([SLOW_RANK], []), strict=True):
            folder.mkdir()
            self.run(*launcher_of(port), JOB, kind, folder, *slow)
        self.wait_for(lambda: all(len(declared(f)) == 2 * RANKS for f in folders), "the loaders")
        everyone = declared(folders[0]) | declared(folders[1])
        wait_for(lambda: everyone.keys() <= self.processes().keys(), "the agents")
        processes = self.processes()
        keys = ("role", "rank", "local_rank", "world_size")
        assert {pid: [processes[pid][key] for key in keys] for pid in everyone} == everyone
        assert {pid for pid, p in processes.items() if p["role"] == "rank"} <= everyone.keys()
        (first,), (second,) = ({processes[pid]["job"] for pid in declared(f)} for f in folders)
        assert first != second
        return first, second

    def processes(self):
        return {process["pid"]: process for process in self.daemon.processes()}

    def jobs_of(self, role):
        return sorted(p["job"] for p in self.processes().values() if p["role"] == role)

    def expect_straggler(self, job):
        result = self.daemon.client("why", "-d", "12s", "--format", "json")
        assert result.returncode == 0, result.stderr
        findings = json.loads(result.stdout)["findings"]
        named = [(f["job"], f["ranks"]) for f in findings if f["kind"] == "straggler"]
        assert named == [(job, [SLOW_RANK])], findings


def declared(folder):
    return {int(path.stem): json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.fixture
def node(rig):
    node = Node(rig)
    yield node
    print(node.daemon.client("ps").stdout)


@pytest.fixture
def mpirun():
    if not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed: run deploy/setup --slow")
    return MPIRUN


def test_torchrun(node, frameworks_python):
    torchrun = [frameworks_python, "-m", "torch.distributed.run", "--nproc-per-node", RANKS]
    jobs = node.train_twice("torchrun", lambda port: [*torchrun, "--master-port", port])
    assert node.jobs_of("launcher") == sorted(jobs)
    node.expect_straggler(jobs[0])


def test_mpirun(node, mpirun, frameworks_python):
    jobs = node.train_twice("mpirun", lambda _: [*mpirun, frameworks_python])
    node.expect_straggler(jobs[0])


def test_mpirun_with_no_framework(node, mpirun):
    for _ in range(2):
        node.run(*mpirun, DEBIAN, "-c", "import signal; signal.pause()")
    node.wait_for(lambda: len(node.processes()) == 2 * RANKS, "the ranks")
    jobs = {}
    for p in node.processes().values():
        jobs.setdefault(p["job"], set()).add((p["role"], p["rank"], p["local_rank"]))
    assert list(jobs.values()) == [{("rank", rank, rank) for rank in range(RANKS)}] * 2


@pytest.mark.parametrize("through", ["torchrun", "mpirun"])
def test_accelerate(node, frameworks_python, through, request):
    launch = [frameworks_python, "-m", "accelerate.commands.launch", "--num_processes", RANKS]
    if through == "mpirun":
        request.getfixturevalue("mpirun")
        hosts = script(node.rig, f"localhost slots={RANKS}\n", "hosts")
        launch += ["--cpu", "--mpirun_hostfile", hosts]
        node.environment.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    else:
        launch.append("--multi_gpu")  # It only chooses torchrun. The job asks for the CPU.
    jobs = node.train_twice("accelerate", lambda port: [*launch, "--main_process_port", port])
    assert node.jobs_of("launcher") == sorted(jobs)


def test_lightning_whose_first_rank_starts_the_others(node, frameworks_python):
    jobs = node.train_twice("lightning", lambda _: [frameworks_python])
    assert not node.jobs_of("launcher")
    node.expect_straggler(jobs[0])


def start_ray(node, python):
    """As on a node of a Slurm job. The command ends, and leaves Ray running."""
    flags = "--head --include-dashboard=false --num-cpus=5 --object-store-memory=100000000"
    node.run(python.with_name("ray"), "start", *flags.split(), **UNDER_SRUN)
    node.wait_for(lambda: node.launches[-1][0].poll() == 0, "Ray")


def test_ray_train_twice_in_one_cluster(node, frameworks_python):
    start_ray(node, frameworks_python)
    jobs = node.train_twice("ray_train", lambda _: [frameworks_python])
    node.expect_straggler(jobs[0])


ACTORS = """
    import json, os, signal, sys, ray

    @ray.remote
    class Actor:
        def pid(self):
            return os.getpid()

    if sys.argv[1] == "own":
        ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=80 << 20)
    else:
        ray.init("auto")
    actors = [Actor.remote() for _ in range(2)]
    print("pids", json.dumps([os.getpid(), *ray.get([a.pid.remote() for a in actors])]), flush=True)
    signal.pause()
"""


def start_actors_twice(node, python, cluster):
    """Returns the processes of each job: its driver, and then its actors."""
    logs = [node.run(python, script(node.rig, ACTORS), cluster) for _ in range(2)]
    node.wait_for(lambda: all("pids [" in log.read_text() for log in logs), "the actors")
    pids = [json.loads(log.read_text().split("pids ")[1].splitlines()[0]) for log in logs]
    wait_for(lambda: {*pids[0], *pids[1]} <= node.processes().keys(), "the agents")
    processes = node.processes()
    assert {(p["role"], p["rank"]) for p in processes.values()} == {("other", -1)}
    return [[processes[pid] for pid in of_job] for of_job in pids]


def test_ray_actors_belong_to_the_driver_that_started_ray(node, frameworks_python):
    jobs = start_actors_twice(node, frameworks_python, "own")
    (first,), (second,) = ({process["job"] for process in job} for job in jobs)
    assert first != second and set(node.jobs_of("other")) == {first, second}


def test_rays_processes_do_not_take_the_rank_of_the_task_that_started_it(node, frameworks_python):
    start_ray(node, frameworks_python)
    start_actors_twice(node, frameworks_python, "shared")
