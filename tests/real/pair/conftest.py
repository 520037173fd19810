import subprocess

import pytest

from engine_launch.cpu.install import engine_python

from ..harness import client, engines, pair_router


@pytest.fixture(scope="package")
def has_mooncake():
    return subprocess.run([engine_python(), "-c", "import mooncake.engine"]).returncode == 0


@pytest.fixture(scope="package")
def fleet(has_mooncake):
    """On Mooncake, as most GPU fleets are, where its system libraries are there. The other fleets are on NIXL."""
    flags = ["--enable-pd-role-switch", "--enable-cache-report"]
    if has_mooncake:
        flags.append("--disaggregation-transfer-backend=mooncake_tcp")
    with engines(prefill=2, decode=1, plain=1, engine_flags=flags) as fleet:
        yield fleet


@pytest.fixture(scope="package")
def plain(fleet):
    with client(fleet.urls("plain")[0]) as http:
        yield http


@pytest.fixture(scope="module")
def routed(fleet):
    with pair_router(fleet) as http:
        yield http
