"""The order of the queue, against a plain search for the first waiter."""

from random import Random

import pytest

from fastlb.dispatch.queue import Queue, Waiter, order
from fastlb.dispatch.shares import Clock, Share

KEY = (0, 0.0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_first_is_the_least_in_order_however_the_shares_are_served(seed):
    rng, queue, clock = Random(seed), Queue(lambda waiter, wait: None), Clock()
    shares = [Share(name, class_, clock) for name in "abcde" for class_ in (1, 3)]
    for _ in range(2000):
        step, waiters = rng.random(), list(queue.places)
        if step < 0.45 or not waiters:
            queue.put(Waiter(rng.choice(shares)), rng.choice(["hold", "turn"]))
        elif step < 0.6:
            queue.remove(rng.choice(waiters))
        elif step < 0.65:
            queue.promote_starved([], float("inf"))
        else:
            first = queue.first(["hold", "turn"])
            assert order(first, KEY) == min(order(each, KEY) for each in waiters)
            line = queue.places[first].line
            assert first is next(each for each in queue.in_line(line) if each.share is first.share)
            queue.remove(first)
            first.share.charge(rng.randrange(1, 1000), True)
    assert queue.count("hold") + queue.count("turn") == sum(map(queue.count_of, shares)) == len(queue.places)


def test_a_refund_is_taken_off_later_charges_and_a_long_pause_ends_a_debt():
    clock = Clock()
    share = Share("a", 2, clock)
    share.weigh(2)
    for _ in range(2):
        share.open(0)
    share.charge(1000, True)
    share.close(-400, 1)
    share.charge(1000, True)
    assert (share.served, clock.served) == ((1000 + 600) / 2, 600 / 2)
    share.close(10**6, 3)
    share.open(60)
    assert share.served == clock.served
