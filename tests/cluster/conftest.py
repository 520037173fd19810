import pytest

from tests.support.link import Link

from .apiserver import Namespace, running_apiserver


@pytest.fixture(scope="session")
def apiserver(tmp_path_factory):
    with running_apiserver(tmp_path_factory.mktemp("apiserver")) as server:
        yield server


@pytest.fixture
def namespace(apiserver):
    return Namespace(apiserver)


@pytest.fixture(autouse=True)
async def link(namespace, tmp_path, monkeypatch):
    """Every test has a KUBECONFIG that names the tests' own server, so none can reach a real cluster."""
    async with Link(namespace.server.port) as link:
        (tmp_path / "kubeconfig").write_text(namespace.server.kubeconfig(namespace.token, link.port))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        yield link
