import os
from pathlib import Path

import pytest
from pythons import SUPPORTED, interpreter
from rig import BUILD, Rig

# Or TensorFlow, JAX and XProf may ask a cloud metadata address where they are.
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1")
# Or each job that imports PyTorch compiles it again, which takes ten seconds.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A sanitizer's runtime must be loaded first in an interpreter that is to load a sanitized agent.
if runtime := os.environ.get("PLANETRACE_TEST_PRELOAD"):
    os.environ["LD_PRELOAD"] = runtime


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow suites")
    parser.addoption("--seed", default="1", help="for the stress tests' random choices")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow suite: run tests/run --slow"))


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def daemon(rig):
    return rig.daemon()


@pytest.fixture(params=SUPPORTED)
def python(request):
    return interpreter(request.param)


@pytest.fixture(scope="session")
def frameworks_python():
    """An interpreter that has PyTorch, and with --slow also tests/requirements-slow.txt."""
    return Path(
        os.environ.get("PLANETRACE_FRAMEWORKS_PYTHON", BUILD / "venv-frameworks/bin/python")
    )
