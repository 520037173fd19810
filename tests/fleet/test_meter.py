import pytest

from fastlb.fleet.meter import Meter
from fastlb.fleet.report import Report


def busy(role, rank_at):
    meter = Meter()
    for second in range(0, 300, 2):
        rank = {"max_total_num_tokens": 1000, "max_running_requests": 10} | rank_at(second)
        meter.read(Report.of({"loads": [rank, rank]}, None, second), role)
    return meter.busy


@pytest.mark.parametrize(("role", "expected"), [("prefill", 0.3), ("decode", 0.6), ("regular", 0.6)])
@pytest.mark.parametrize("full", [{"num_used_tokens": 600, "num_running_reqs": 1}, {"num_running_reqs": 6}])
def test_a_worker_is_as_busy_as_the_fullest_thing_that_its_role_needs(role, expected, full):
    assert busy(role, lambda second: full | {"total_prefill_busy_us": second * 300_000}) == pytest.approx(expected)


def test_long_steps_that_are_reported_at_their_end_still_count_in_full():
    assert busy("prefill", lambda second: {"total_prefill_busy_us": second // 6 * 6_000_000}) > 0.85
