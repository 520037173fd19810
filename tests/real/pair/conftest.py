import pytest

from ..harness import client, engines, pair_router


@pytest.fixture(scope="package")
def fleet():
    with engines(prefill=2, decode=1, plain=1, engine_flags=["--enable-cache-report"]) as fleet:
        yield fleet


@pytest.fixture(scope="package")
def plain(fleet):
    with client(fleet.urls("plain")[0]) as http:
        yield http


@pytest.fixture(scope="module")
def routed(fleet):
    with pair_router(fleet) as http:
        yield http
