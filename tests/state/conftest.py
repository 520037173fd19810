import pytest

from tests.support import Deployment
from tests.support.redis import RedisServer


@pytest.fixture(autouse=True)
def brisk_link(monkeypatch):
    monkeypatch.setattr("fastlb.state.link.BEAT_SECS", 0.05)
    monkeypatch.setattr("fastlb.state.link._RETRY_SECS", 0.02)


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def path(tmp_path):
    return tmp_path / "folder" / "state.db"


@pytest.fixture(params=["file", "redis"])
def store(request):
    """The options for each kind of store, such that two routers may use it at once."""
    if request.param == "file":
        return {"state": str(request.getfixturevalue("path")), "reuse_port": True}
    return {"state": request.getfixturevalue("redis").url}


@pytest.fixture
def run(store, deploy, cluster):
    """A context manager for a router with that store. It lists the workers that `like` does, or the given ones."""

    def start(prefill=0, decode=0, plain=0, like=None, **options):
        roles = (like.prefills, like.decodes, like.plains) if like else (prefill, decode, plain)
        return Deployment.start(cluster, *roles, **{"policy": "round_robin", "prometheus_port": 0} | store | options)

    return start
