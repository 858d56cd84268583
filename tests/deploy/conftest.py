import pytest
from control_plane import ControlPlane
from pods import FakeCluster, build_image
from rig import BUILD, Rig


@pytest.fixture
def kube(rig, monkeypatch):
    return FakeCluster(rig, monkeypatch)


@pytest.fixture(params=["port-forward", "proxy"])
def way(request, monkeypatch):
    """The kubectl command that carries the connections, however few the pods are."""
    if request.param == "proxy":
        monkeypatch.setenv("PLANETRACE_MAX_KUBECTLS", "0")
    return request.param


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="session")
def conda_environment():
    def find(name):
        if not (BUILD / "conda" / name).exists():
            pytest.skip(f"no {name} environment: install micromamba, then run deploy/setup --slow")
        return BUILD / "conda" / name

    return find


@pytest.fixture(scope="session")
def plane(tmp_path_factory, conda_environment):
    with Rig(tmp_path_factory.mktemp("plane")) as rig:
        yield ControlPlane(rig, conda_environment("kubernetes") / "bin")


@pytest.fixture
def real_kube(plane, kube, monkeypatch):
    (kube.folder / "real").symlink_to(plane.tools / "kubectl")
    for name, value in plane.environment.items():
        monkeypatch.setenv(name, value)
    return kube
