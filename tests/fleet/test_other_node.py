"""What shows only with a worker on another machine, which a network namespace stands for."""

import socket

import pytest

from fastlb.fleet.connect import TCP_OPTIONS
from tests.support.process import in_own_network


@pytest.fixture(scope="module")
def report():
    return in_own_network("tests.fleet.other_node")[0]


def test_stream_from_a_node_that_vanishes_ends_with_an_error(report):
    """The run has a user timeout of 2 s."""
    assert report["complete"] is False and "decode worker failed" in report["last"]["error"]["message"]
    assert report["seconds"] < 10
    assert TCP_OPTIONS[socket.TCP_USER_TIMEOUT] / 1000 + TCP_OPTIONS[socket.TCP_KEEPINTVL] < 30


def test_decode_on_another_node_is_not_sent_to_its_own_localhost(report):
    assert report["bootstrap_host"] == "10.1.0.1"
