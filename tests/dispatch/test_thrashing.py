"""When the hold for memory begins and ends, on a clock that the tests move."""

import pytest

from fastlb.dispatch.thrashing import Thrashing

ROOM, TOKENS, NEW = 700_000, 20_000, 1000


class Worker:
    def __init__(self):
        self.thrashing, self.now = Thrashing(decodes=True), 0.0

    def run(self, seconds, turns=1, hit=False, deep=True, gap=3.0, output=300, returns=True):
        """Serve this many turns a second. Returns whether the hold is on afterwards."""
        for _ in range(seconds):
            for _ in range(turns):
                if returns:
                    self.thrashing.returned(gap)
                cached = (TOKENS - NEW) * hit
                self.thrashing.ended(TOKENS, cached, output, (TOKENS - NEW - cached) * returns, 30.0)
            self.now += 1
            self.thrashing.sweep(True, deep, self.thrashing.is_holding, ROOM, self.now)
        return self.thrashing.is_holding


def test_hold_begins_after_a_lasting_queue_and_stays_while_it_pays():
    worker = Worker()
    assert not worker.run(5) and worker.run(25)
    assert worker.run(600, turns=4, hit=True, deep=False)


@pytest.mark.parametrize(
    "traffic",
    [{"deep": False}, {"hit": True}, {"returns": False}, {"gap": 28.0}, {"output": 20_000}],
    ids=["no queue", "it fits", "nothing returns", "long pauses", "long answers"],
)
def test_no_hold_where_nothing_is_gained(traffic):
    worker = Worker()
    worker.run(60, **traffic | {"deep": False})
    assert not worker.run(600, **traffic)


def test_hold_that_does_not_pay_ends_and_stays_off():
    worker = Worker()
    assert worker.run(30)
    assert not worker.run(90, hit=True, deep=False)
    assert not worker.run(200) and worker.run(120)
