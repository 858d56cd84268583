import pytest
from rig import PLANETRACE, ROOT
from table_inputs import simulate, synthesize


@pytest.fixture(autouse=True)
def package(monkeypatch):
    monkeypatch.setenv("PLANETRACE_PROGRAM", str(PLANETRACE))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tracer/python/package"))


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """A session of several hosts, with kernels, collectives and samples. Copy it to change it."""
    return simulate(tmp_path_factory.mktemp("simulated") / "session")


@pytest.fixture(scope="session")
def long_session(tmp_path_factory):
    """One host with enough events for two parts."""
    return synthesize(tmp_path_factory.mktemp("long") / "session", 1_300_000)
