import pytest

from perf.report import Results, markdown
from perf.rig.measure import Measurement


def took(cpu_us, router_busy=1.0, load_busy=0.5):
    return Measurement(cpu_us, 1e6 / cpu_us, 1, 2, 3, 4, router_busy, load_busy)


def rows(runs):
    text = markdown(Results("", {"chat_small": runs}))
    return [[cell.strip() for cell in line.split("|")[2:-1]] for line in text.splitlines() if "| chat_small" in line]


@pytest.mark.parametrize(
    ("smg", "expected"),
    [(took(100), ["2.00", "6 MISSED"]), (took(900), ["8.00", "6 met"]), ("status 500", ["8.00", "6 met"])],
)
def test_the_ratio_is_against_the_cheaper_rust_peer_whose_answers_were_whole(smg, expected):
    cpu, _ = rows({"fastlb": took(50), "sglang-router": took(400), "smg": smg, "mini-lb": took(60), "relay": took(9)})
    assert cpu[-2:] == expected


def test_a_router_that_was_not_saturated_is_starred():
    _, rates = rows({"fastlb": took(50, 0.6), "smg": took(50, 0.92, 0.99), "mini-lb": took(50, 0.98)})
    assert ["*" in cell for cell in rates] == [True, True, False]


@pytest.mark.parametrize(("router", "fatal"), [("smg", False), ("fastlb", True)])
def test_failures_are_listed_and_only_fastlbs_are_fatal(router, fatal):
    results = Results("", {"tokens": {router: "incomplete answer"}})
    assert f"- {router}, tokens: incomplete answer" in markdown(results)
    assert results.fastlb_failed() == fatal
