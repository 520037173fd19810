"""The search for a rate, against fleets whose capacity is known."""

import math
from array import array
from collections import Counter
from dataclasses import replace

import pytest

from perf.load import text
from perf.load.result import FIRST, Result, Tally
from perf.load.search import Limits, Search
from perf.streaming import Stream

LIMITS = Limits({FIRST: 1000}, 99)


def result(seconds, failures=0):
    streams = [Stream(0, ended=seconds + 1, arrivals=array("d", [seconds]))] * (200 - failures)
    return Result.of(Tally(streams, Counter(refused=failures)), 60, 1)


def search(fleet, first_rate=1):
    found = Search(LIMITS, first_rate, math.inf)
    while rate := found.next_rate():
        found.add(rate, fleet(rate))
        assert len(found.steps) < 30
    return found


@pytest.mark.parametrize("capacity", [0.3, 1, 7.7, 5000])
@pytest.mark.parametrize("first_rate", [1, 100])
def test_it_comes_within_a_tenth_from_either_side(capacity, first_rate):
    found = search(lambda rate: result(0.5 if rate <= capacity else 2), first_rate)
    assert capacity / 1.1 < found.best.rate <= capacity
    assert text.headline(found) == f"The highest rate that held is {found.best.rate:g} requests/s."


def test_one_unlucky_step_does_not_end_it():
    unlucky = {2: result(5)}
    assert search(lambda rate: unlucky.pop(rate, result(0.5 if rate <= 50 else 2))).best.rate > 45


def test_one_request_in_a_hundred_may_fail():
    assert [LIMITS.missed(result(0.5, failures)) for failures in (2, 3)] == [[], ["failures"]]


@pytest.mark.parametrize(
    ("trouble", "advice"),
    [
        ({"client_busy": 0.95}, "95% busy"),
        ({"client_lag_ms": 900}, "900 ms late"),
        ({"waited_for_connection": 9}, "--concurrency"),
    ],
)
def test_the_load_generator_is_blamed_only_for_a_step_that_failed(trouble, advice):
    found = search(lambda rate: result(0.5) if rate <= 8 else replace(result(2), **trouble))
    report = text.of_search(found, 60)
    assert "is 8 requests/s, but the load generator may have been the limit" in report and advice in report
    assert search(lambda rate: replace(result(0.5), **trouble) if rate <= 8 else result(2)).client_limit is None
