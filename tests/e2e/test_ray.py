"""Ray under `planetrace run` has the allocators that it has without."""

import json
import subprocess
import tempfile

import pytest
from pythons import script
from rig import PLANETRACE

pytestmark = [pytest.mark.slow, pytest.mark.unsanitized]

JOB = """
import json, os, psutil, ray

def libraries(pid):
    maps = open(f"/proc/{pid}/maps").read()
    return [name for name in ("libjemalloc", "libplanetrace") if name in maps]

ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
found = {child.name(): libraries(child.pid) for child in psutil.Process().children()}
found["worker"] = ray.get(ray.remote(lambda: libraries("self")).remote())
found["preload"] = os.environ.get("LD_PRELOAD")
print(json.dumps(found))
"""


def test_its_servers_keep_jemalloc_and_its_workers_get_the_agent_alone(rig, frameworks_python):
    # Ray listens on all addresses, so it gets a network of its own, and its processes end with it.
    alone = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c".split()
    setup = 'ip link set lo up && export RAY_USAGE_STATS_ENABLED=0 RAY_TMPDIR="$0" && "$@"'
    folder = rig.enter_context(
        tempfile.TemporaryDirectory(prefix="pt-")
    )  # Short enough for sockets.
    command = [*alone, setup, folder, PLANETRACE, "run", "--", frameworks_python, script(rig, JOB)]
    found = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    assert found["raylet"] == found["gcs_server"] == ["libjemalloc", "libplanetrace"]
    assert found["worker"] == ["libplanetrace"]
    assert found["preload"].endswith("/libplanetrace.so") and ":" not in found["preload"]
