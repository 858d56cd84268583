"""Who a process is: its job, its role, its rank, and what is kept of its command line."""

import json
import socket
import subprocess
import sys
import textwrap

import pytest
from harness import wait_for
from pythons import ANSWER_LINES, DEBIAN, python_job, script
from rig import SCRIPTED_JOB

HOST = socket.gethostname()


def identity(process):
    return process["role"], process["rank"], process["world_size"]


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


def listed(daemon, pid):
    return next((process for process in daemon.processes() if process["pid"] == pid), None)


def test_each_launchers_variables_give_the_rank_and_the_job(daemon):
    batch = "ENVIRONMENT=BATCH SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0"
    launches = {
        "RANK=3 WORLD_SIZE=8 LOCAL_RANK=1": (3, 8, 1, "world-of-8"),
        "RANK=3 MASTER_ADDR=gpu1 MASTER_PORT=29500": (3, 0, -1, "gpu1:29500"),
        "RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=5": (0, 0, -1, f"localhost:5@{HOST}"),
        f"{batch} RANK=5 TORCHELASTIC_RUN_ID=a MASTER_ADDR=h MASTER_PORT=1": (
            *(5, 0, -1),
            "slurm-7/a/h:1",
        ),
        batch: (0, 1, 0, "slurm-7"),
        f"{batch} SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 PMIX_RANK=0": (0, 4, 0, "slurm-7/2"),
        f"{batch} PMIX_RANK=2 PMIX_NAMESPACE=n": (2, 0, -1, "slurm-7/n"),
        f"{batch} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=n": (
            *(2, 4, -1),
            "slurm-7/n",
        ),
        "PBS_JOBID=9.pbs PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_APID=x": (3, 0, 1, "pbs-9.pbs/x"),
        "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0": (1, 2, 0, "world-of-2"),
        "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2": (1, 2, -1, "world-of-2"),
        "HOROVOD_RANK=1 HOROVOD_SIZE=2": (1, 2, -1, "world-of-2"),
        "PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2": (1, 2, -1, "world-of-2"),
        "LSB_JOBID=4 JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2": (1, 2, -1, "lsf-4"),
        "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_ID=f1": (1, 2, -1, "f1"),
        "ALPS_APP_PE=6": (6, 0, -1, "world"),
        "LWS_WORKER_INDEX=1 LWS_GROUP_SIZE=2 LWS_LEADER_ADDRESS=l": (1, 2, -1, "l"),
        "RAY_RAYLET_PID=9 SLURM_PROCID=1 RANK=2 LOCAL_RANK=0": (2, 0, 0, "world"),
        "RANK=junk JOB_COMPLETION_INDEX=2": (2, 0, -1, "world"),
    }
    jobs = {text: daemon.job(**variables(text)) for text in launches}
    processes = {process["pid"]: process for process in daemon.processes()}
    keys = ("rank", "world_size", "local_rank", "job")
    for text, job in jobs.items():
        process = processes[job.process.pid]
        assert (process["role"], *map(process.get, keys)) == ("rank", *launches[text]), text


def test_a_worker_of_ray_does_not_take_the_rank_of_its_pod_or_task(daemon):
    for inherited in ("SLURM_PROCID=1", "LWS_WORKER_INDEX=1", "JOB_COMPLETION_INDEX=1"):
        daemon.job(RAY_RAYLET_PID="9", **variables(inherited))
    assert [identity(process) for process in daemon.processes()] == [("other", -1, 0)] * 3


def test_processes_with_no_rank_are_jobs_of_their_own(daemon):
    daemon.job()
    daemon.job()
    first, second = daemon.processes()
    assert identity(first) == identity(second) == ("other", -1, 0)
    assert first["job"] and first["job"] != second["job"]


FAMILY = """
    import os, subprocess, sys

    def start(code="", **variables):
        '''Returns the pids of a child, and of any that it forks, which wait for this one's end.'''
        # One write for each line, or the lines of a parent and its child could be mixed.
        say_pid = "os.write(1, b'%d%c' % (os.getpid(), 10))"
        source = f"import os, sys; {code}; {say_pid}; sys.stdin.read()"
        child = subprocess.Popen(
            [sys.executable, "-c", source.replace("; ;", ";")],
            env={**os.environ, **variables}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        children.append(child)
        return [int(child.stdout.readline()) for _ in range(1 + ("fork" in code))]

    children = []
"""


def start_child(job, arguments=""):
    return sorted(json.loads(job.do(f"start({arguments})")))


def identities(daemon, *pids):
    for pid in pids:
        daemon.wait_until_listed(pid)
    processes = {process["pid"]: process for process in daemon.processes()}
    assert len({processes[pid]["job"] for pid in pids}) == 1
    return [identity(processes[pid]) for pid in pids]


def test_a_launcher_its_ranks_and_their_workers_also_after_a_daemons_restart(daemon):
    job = python_job(daemon, DEBIAN, FAMILY, **variables("SLURM_PROCID=1 SLURM_NTASKS=2"))
    helper = start_child(job)
    rank_and_worker = start_child(job, "'os.fork()', RANK='1', WORLD_SIZE='4'")
    pids = [job.process.pid, *helper, *rank_and_worker]
    expected = [("launcher", -1, 0), ("other", -1, 0), ("rank", 1, 4), ("worker", 1, 4)]
    assert identities(daemon, *pids) == expected
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert identities(daemon, *pids) == expected
    with daemon.capture("--rank", "1") as session:
        pass
    assert sorted(process["pid"] for process in session.processes) == rank_and_worker


def test_a_parent_that_sets_each_rank_in_turn_is_a_launcher(daemon):
    job = python_job(daemon, DEBIAN, FAMILY, WORLD_SIZE="2")
    ranks = []
    for rank in "01":
        job.do(f"os.environ.update(RANK='{rank}')")
        ranks += start_child(job)
    expected = [("launcher", -1, 0), ("rank", 0, 2), ("rank", 1, 2)]
    wait_for(lambda: identities(daemon, job.process.pid, *ranks) == expected, "the roles")


def test_a_rank_that_starts_its_peers_stays_a_rank(daemon):
    job = python_job(daemon, DEBIAN, FAMILY, RANK="0", WORLD_SIZE="2")
    pids = [job.process.pid, *start_child(job, "RANK='1'"), *start_child(job)]
    assert identities(daemon, *pids) == [("rank", 0, 2), ("rank", 1, 2), ("worker", 0, 2)]


def test_a_helper_that_has_only_an_outer_launchers_rank_is_a_worker(daemon):
    job = python_job(daemon, DEBIAN, FAMILY, **variables("SLURM_PROCID=1 RANK=11 WORLD_SIZE=16"))
    pids = [job.process.pid, *start_child(job, "RANK=''")]
    assert identities(daemon, *pids) == [("rank", 11, 16), ("worker", 11, 16)]


def test_a_helper_from_before_its_parent_set_a_rank_is_a_worker_to_a_later_daemon(daemon):
    job = python_job(daemon, DEBIAN, FAMILY, **variables("SLURM_PROCID=1 SLURM_NTASKS=2"))
    pids = [job.process.pid, *start_child(job)]
    job.do("os.environ.update(RANK='1', WORLD_SIZE='2')")
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert identities(daemon, *pids) == [("rank", 1, 2), ("worker", 1, 2)]


def test_a_variable_that_is_taken_back_gives_no_rank(daemon):
    job = python_job(daemon, DEBIAN, "import os", SLURM_PROCID="1", RANK="0")
    job.do("os.environ.pop('RANK')")
    wait_for(lambda: daemon.processes()[0]["rank"] == 1, "Slurm's rank")


def test_ranks_learned_in_mid_capture_join_and_miss_nothing(daemon):
    text = """
    import os
    def work(): pass
    def start(rank):
        if os.fork() == 0:
            os.environ.update(WORLD_SIZE="8", RANK=str(rank))
            work()
            os._exit(0)
        os.wait()
    """
    job = python_job(daemon, DEBIAN, text)
    with daemon.capture("--rank", "5", "--python") as session:
        job.do("[start(rank) for rank in (5, 4, 5, 5)]")
    session.expect_complete()
    assert [identity(process) for process in session.processes] == [("rank", 5, 8)] * 3
    assert sum(event.name.endswith(" work") for event in session.space.events()) == 3


def test_pytorchs_own_rank_wins_over_the_schedulers(rig, frameworks_python):
    text = f"""
    import torch, torch.distributed as dist, torch.multiprocessing as mp

    def work(rank):
        dist.init_process_group("gloo", "file://{rig.folder}/store", rank=rank, world_size=2)
        list(torch.utils.data.DataLoader([0], num_workers=1))
        dist.barrier()
        dist.destroy_process_group()

    mp.start_processes(work, nprocs=2, start_method="fork")
    """
    environment = variables("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=1 GLOO_SOCKET_IFNAME=lo")
    session = rig.record(frameworks_python, script(rig, text), **environment)
    assert "Traceback" not in session.result.stderr
    assert sorted(map(identity, session.processes)) == [
        ("launcher", -1, 0),
        *((role, rank, 2) for role in ("rank", "worker") for rank in range(2)),
    ]
    assert {p["job"] for p in session.processes} == {f"slurm-7/file://{rig.folder}/store"}


@pytest.mark.slow
def test_jaxs_own_rank_is_seen(daemon, frameworks_python):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    jobs = [python_job(daemon, frameworks_python, "import jax", RANK="9") for _ in range(2)]
    for rank, job in enumerate(jobs):
        call = f"initialize('{address}', 2, {rank}, [0], coordinator_bind_address='{address}')"
        job.process.stdin.write(f"jax.distributed.{call}\n".encode())
    assert [job.process.stdout.readline() for job in jobs] == [b"ok None\n"] * 2
    pids = [job.process.pid for job in jobs]
    expected = [("rank", 0, 2), ("rank", 1, 2)]
    wait_for(lambda: [identity(listed(daemon, pid)) for pid in pids] == expected, "JAX's ranks")
    assert identities(daemon, *pids) == expected


def test_a_new_title_is_listed_and_can_be_chosen(daemon):
    text = """
    import ctypes
    def set_title(title):
        start = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value
        size = len(open("/proc/self/cmdline", "rb").read())
        ctypes.memmove(start, title.ljust(size, b"\\0"), size)
    """
    path = script(daemon.rig, textwrap.dedent(text) + ANSWER_LINES)
    job = daemon.job(DEBIAN, path, "made-up-secret")
    job.do("set_title(b'engine: main [made-up-secret]')")
    wait_for(lambda: daemon.processes()[0]["command"] == "engine: main [", "the title's start")
    job.do("set_title(b'engine: worker 3')")
    wait_for(lambda: daemon.processes()[0]["command"] == "engine: worker 3", "the title")
    assert "engine: worker 3" in daemon.client("ps", "--command", "worker 3$").stdout


def test_the_command_filter_sees_the_end_of_a_long_command_line(daemon):
    waits = [DEBIAN, "-c", "input()", *["x" * 100_000] * 5]
    jobs = [daemon.job(*waits, f"--run={name}") for name in ("first", "second")]

    def chosen():
        result = daemon.client("ps", "--json", "--command", "x --run=second$")
        return [p["pid"] for p in json.loads(result.stdout)["hosts"][0].get("processes", [])]

    wait_for(lambda: chosen() == [jobs[1].process.pid], "the whole command line")


def files_and_exports(rig, folder):
    """Everything that can be made of a session, and the session itself, decompressed."""
    made = rig.new_path("made")
    made.mkdir()
    for form in ("chrome", "perfetto", "xspace", "pprof"):
        rig.client("export", folder, "--format", form, "-o", made / form)
    for form in ("text", "json", "html"):
        rig.client("report", folder, "--format", form, "-o", made / form)
    rig.client("merge", folder, "-o", made / "merged")
    paths = [path for path in made.rglob("*") if path.is_file()]
    assert len(paths) >= 9
    return subprocess.run(["gzip", "-dcf", *paths], capture_output=True, check=True).stdout


def test_arguments_are_kept_only_on_request(daemon):
    rig = daemon.rig
    path = script(rig, "import sys\nfor line in sys.stdin: print('ok', flush=True)")
    job = daemon.job(DEBIAN, "-u", path, "--key=made-up-secret", "made-up-secret")
    with daemon.capture("--python") as session:
        job.do("")
    assert session.processes[0]["command"] == f"{DEBIAN} {path}"
    shown = "".join(
        daemon.client(*words.split()).stdout for words in ("ps", "ps --json", "doctor --all")
    )
    stored = (session.folder / "session.json").read_text() + daemon.log.read_text()
    assert "made-up-secret" not in shown + stored
    assert b"made-up-secret" not in files_and_exports(rig, session.folder)

    whole = f"{DEBIAN} -u {path} --key=made-up-secret made-up-secret"
    assert whole in daemon.client("ps", "--arguments").stdout
    with daemon.capture("--python", "--arguments") as session:
        job.do("")
    assert session.processes[0]["command"] == whole
    assert whole.encode() in files_and_exports(rig, session.folder)


def test_an_old_sessions_arguments_do_not_spread(rig):
    folder = rig.record(SCRIPTED_JOB, "known 1 5").folder
    manifest = json.loads((folder / "session.json").read_text())
    (process,) = manifest["hosts"][0]["processes"]
    del process["role"], process["job"]
    process["command"] = f"{sys.executable} train.py --key made-up-secret"
    (folder / "session.json").write_text(json.dumps(manifest))
    everything = files_and_exports(rig, folder)
    assert b"train.py" in everything and b"made-up-secret" not in everything
