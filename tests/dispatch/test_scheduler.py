"""The scheduler alone, on a clock that the tests move."""

import gc
import random
from math import inf

import pytest

from fastlb.policies import Prompt, Target, Traits
from fastlb.policies.cache_aware.job import Job
from perf.prefill_queue import PrefillQueue
from tests.policies.rig import Clock, chat, text

CHUNK = 1000
SPEED = 10_000  # tokens a second


class Queue(PrefillQueue):
    """`sent` has the prompts in the order in which they went."""

    def __init__(self, workers=1, cache_tokens=0, **traits):
        self.clock, self.sent, self.flying, self.among = Clock(), [], {}, {}
        super().__init__(self.clock)
        traits = Traits(**{"chunk": CHUNK} | traits)
        self.offer(tuple(Target(f"w{at}", cache_tokens=cache_tokens, traits=traits) for at in range(workers)))

    def offer(self, targets):
        self.targets = targets
        self.scheduler.offer(targets)

    def submit(self, prompt):
        if target := super().submit(self.among.get(prompt) or self.targets, prompt):
            self.sent.append(prompt)
            self.flying[prompt] = target

    def arrive(self, content, among=None, **fields):
        prompt = Prompt(content, **fields)
        self.among[prompt] = among
        self.submit(prompt)
        self.wait(0)
        return prompt

    def wait(self, seconds):
        self.clock.now += seconds
        self.scheduler.sweep()
        while prompt := self.due():
            self.submit(prompt)

    def reply(self, prompt, tokens=0, cached=0, failed=False):
        if not failed:
            prompt.note_reply(tokens, cached)
        target = self.flying.pop(prompt)
        self.placer.prefilled(prompt)
        self.wait(0)
        return target

    def serve(self, content, tokens=0, cached=0, seconds=0.01, **fields):
        prompt = self.arrive(content, **fields)
        self.wait(seconds)
        return self.reply(prompt, tokens, cached)

    def learn_speed(self):
        for target in self.targets:
            prompts = [self.arrive(text((target.url, at).__repr__(), 4000), (target,)) for at in range(10)]
            for prompt in prompts:
                self.wait(1074 / SPEED)
                self.reply(prompt)
        self.sent.clear()
        return self

    def drain(self):
        while self.flying:
            self.reply(next(iter(self.flying)))
        assert not self.waiting


def test_an_idle_fleet_adds_no_wait():
    queue = Queue(workers=4).learn_speed()
    prompts = [queue.arrive(text(seed, 400_000)) for seed in range(4)]
    assert queue.sent == prompts and len(set(queue.flying.values())) == 4


def test_the_shortest_goes_first():
    queue = Queue().learn_speed()
    busy, long, short, middle = (queue.arrive(text(size, size)) for size in (40_000, 30_000, 4000, 12_000))
    assert queue.sent == [busy]
    queue.drain()
    assert queue.sent == [busy, short, middle, long]


def test_work_that_is_cached_counts_as_short():
    queue = Queue().learn_speed()
    queue.serve(chat(text("history", 80_000)))
    _, cold, turn = (
        queue.arrive(each) for each in (text(0, 40_000), text(1, 20_000), chat(text("history", 80_000), b"?"))
    )
    queue.drain()
    assert queue.sent.index(turn) < queue.sent.index(cold)


@pytest.mark.parametrize("scale", [1, 0.01], ids=["real time", "100 times faster"])
def test_a_worker_gets_its_next_request_just_before_it_runs_dry(scale, monkeypatch):
    monkeypatch.setitem(globals(), "SPEED", SPEED / scale)
    queue = Queue().learn_speed()
    start = queue.clock.now
    queue.arrive(text(0, 40_000))  # 10,000 tokens are 11,064 of work.
    waiting = queue.arrive(text(1, 8000))
    assert 0.9 < (queue.scheduler.wake_at - start) * SPEED / 11_064 < 1
    queue.wait(queue.scheduler.wake_at - start + 1e-9)
    assert waiting in queue.flying


def test_a_long_prompt_is_not_overtaken_for_ever():
    queue = Queue().learn_speed()
    queue.arrive(text("busy", 16_000))
    long = queue.arrive(text("long", 40_000))
    for seed in range(70):
        queue.arrive(text(seed, 4000))
        if seed > 8:
            queue.wait(1074 / SPEED)
            queue.reply(next(iter(queue.flying)))
    assert 30 < queue.sent.index(long) < 60


@pytest.mark.parametrize("knows_speed", [False, True])
def test_stalled_requests_never_close_a_worker_for_good(knows_speed):
    queue = Queue().learn_speed() if knows_speed else Queue()
    prompts = [queue.arrive(text(seed, 40_000)) for seed in range(8)]
    assert len(queue.sent) < 3
    while queue.waiting:
        assert queue.scheduler.wake_at < inf
        queue.wait(queue.scheduler.wake_at - queue.clock.now + 1e-6)
    assert queue.sent == prompts


@pytest.mark.parametrize("traits", [{"shortest_first": True}, {"pooled": True}], ids=str)
def test_some_engines_are_never_held_for(traits):
    queue = Queue(**traits).learn_speed()
    assert [queue.arrive(text(seed, 40_000)) for seed in range(20)] == queue.sent


@pytest.mark.parametrize(
    ("traits", "order"),
    [
        ({}, [1, None, 5]),
        ({"priority_sign": -1}, [5, 1, None]),
        ({"priority_sign": 1}, [1, 5, None]),
        ({"priority_sign": -1, "default_priority": 3}, [5, None, 1]),
    ],
    ids=str,
)
def test_priority_orders_the_queue_as_it_does_the_engines(traits, order):
    queue = Queue(**traits).learn_speed()
    queue.arrive(text("busy", 40_000))
    for priority, size in ((5, 30_000), (None, 20_000), (1, 10_000)):
        queue.arrive(text(size, size), priority=priority)
    queue.drain()
    assert [prompt.priority for prompt in queue.sent[1:]] == order


@pytest.mark.parametrize("failed", [False, True])
@pytest.mark.parametrize("question", [0, 300])
def test_siblings_wait_for_the_first_copy_however_it_ends(failed, question):
    queue = Queue()
    group = [queue.arrive(chat(text("document", 8000), text(seed, question))) for seed in range(8)]
    assert queue.sent == group[:1]
    queue.reply(group[0], failed=failed)
    assert set(queue.sent) == set(group)


@pytest.mark.parametrize(
    ("traits", "fields", "size"),
    [({"caches": False}, {}, 8000), ({"pooled": True}, {}, 8000), ({}, {"recomputes": True}, 8000), ({}, {}, 600)],
    ids=["no cache", "ranks behind one URL", "prompt logprobs", "a short prompt"],
)
def test_copies_that_would_gain_nothing_do_not_wait(traits, fields, size):
    queue = Queue(**traits)
    assert [queue.arrive(text(0, size), **fields) for _ in range(4)] == queue.sent


def test_siblings_do_not_wait_for_a_stalled_copy():
    queue = Queue().learn_speed()
    group = [queue.arrive(text(0, 8000)) for _ in range(4)]
    queue.wait(0.5)
    assert queue.sent == group[:1]
    queue.wait(3)
    assert queue.sent == group


def test_nothing_is_held_for_less_than_a_tick_of_the_loop():
    queue = Queue().learn_speed()
    first, second = (queue.arrive(text(seed, 40_000)) for seed in range(2))
    queue.wait(queue.scheduler.wake_at - queue.clock.now - 0.0015)
    assert queue.sent == [first]
    queue.wait(0.001)
    assert queue.sent == [first, second]


def test_siblings_wait_longer_for_a_worker_whose_speed_is_unknown():
    queue = Queue()
    group = [queue.arrive(text(0, 2000)) for _ in range(4)]
    queue.wait(15)
    assert queue.sent == group[:1]
    queue.wait(15)
    assert queue.sent == group


def test_held_prompts_leave_a_worker_that_is_out():
    queue = Queue(workers=2).learn_speed()
    first, *siblings = (queue.arrive(text(0, 8000)) for _ in range(4))
    queue.offer(tuple(target for target in queue.targets if target is not queue.flying[first]))
    queue.wait(0.3)
    queue.reply(siblings[0])
    assert {queue.flying[each] for each in siblings[1:]} == set(queue.targets)


def test_tokens_are_learned_for_each_kind_of_prompt():
    """Once text is known to be dense, a shorter text is more work than a longer list of ids."""
    queue = Queue().learn_speed()
    for seed in range(100):
        queue.serve(text(seed, 20_000), tokens=15_000, seconds=1.7)
    queue.arrive(text("busy", 40_000))
    dense, ids = queue.arrive(text("dense", 10_000)), queue.arrive(b"[%b1]" % (b"12345," * 4000), token_ids=True)
    queue.drain()
    assert queue.sent[-2:] == [ids, dense]


@pytest.mark.parametrize(("reported", "true"), [(400_000, 50_000), (10_000, 50_000), (0, 50_000)])
def test_the_size_of_a_cache_is_learned(reported, true):
    queue, rng, last_use, written = Queue(cache_tokens=reported), random.Random(0), {}, 0
    for _ in range(400):
        seed = rng.randrange(30)
        hit = written - last_use.get(seed, -inf) <= true
        written += 0 if hit else 4000
        last_use[seed] = written
        queue.serve(text(seed, 16_000), tokens=4000, cached=3999 if hit else 0)
    assert true / 1.5 < queue.placer.ranking.order[0].capacity < true * 1.5


def test_an_engine_that_reports_no_hits_keeps_its_size():
    queue = Queue(cache_tokens=100_000)
    for _ in range(20):
        queue.serve(text(0, 16_000), tokens=4000, cached=0)
    assert queue.placer.ranking.order[0].capacity == 100_000


def test_the_backlog_is_the_time_to_work_it_off():
    queue = Queue(workers=2)
    assert queue.scheduler.backlog_secs() is None
    assert queue.learn_speed().scheduler.backlog_secs() == 0
    for seed in range(100):
        queue.arrive(text(seed, 4000))
    assert queue.scheduler.backlog_secs() == pytest.approx(100 * 1074 / SPEED / 2, rel=0.1)


@pytest.mark.parametrize("seed", range(12))
def test_every_prompt_goes_once_and_nothing_is_left_over(seed):
    def jobs():
        gc.collect()
        return sum(type(thing) is Job for thing in gc.get_objects())

    before, rng = jobs(), random.Random(seed)
    queue, prompts, withdrawn = Queue(workers=5, priority_sign=-1).learn_speed(), [], set()
    everyone = queue.targets
    for _ in range(600):
        roll = rng.random()
        if roll < 0.5:
            content = text(rng.randrange(20), rng.choice([300, 8000, 60_000])) + text(rng.random(), rng.randrange(400))
            among = tuple(rng.sample(everyone, 2)) if rng.random() < 0.1 else None
            prompts.append(queue.arrive(content, among, priority=rng.choice([None, None, 1])))
        elif roll < 0.8 and queue.flying:
            queue.reply(rng.choice(list(queue.flying)), rng.choice([0, 3000]), 500, failed=rng.random() < 0.2)
        elif roll < 0.88 and queue.waiting:
            withdrawn.add(prompt := rng.choice(list(queue.waiting)))
            queue.withdraw(prompt)
        elif roll < 0.9:
            queue.offer(tuple(rng.sample(everyone, rng.randint(1, 5))))
            queue.placer.forget(rng.choice(everyone))
        elif roll < 0.905:
            queue.scheduler.send_all()
            queue.wait(0)
            assert not queue.waiting
        queue.wait(rng.random() / 20)
        assert queue.scheduler.wake_at > queue.clock.now
        assert queue.flying or not queue.waiting
    queue.drain()
    assert sorted(map(id, queue.sent)) == sorted(id(each) for each in prompts if each not in withdrawn)
    assert not any(account.work or account.pace.flying for account in queue.placer.ranking.accounts.values())
    assert jobs() == before


@pytest.mark.parametrize(("theirs", "delay"), [(1000, 0.1), (10**6, 0)])
def test_an_open_worker_is_left_for_a_moment_to_a_replica_with_an_earlier_job(theirs, delay):
    alone, queue, told = Queue().learn_speed(), Queue().learn_speed(), []
    queue.scheduler.share(told.append)
    for each in (alone, queue):
        each.wait(1)
        each.arrive(text(0, 40_000))
        each.wait(0.1)
        waiting = each.arrive(text(1, 8000))
    queue.scheduler.hear("other", (0, theirs))
    queue.wait(0)
    assert told[-1].key == (0, pytest.approx(4 * 2104, rel=0.01))
    assert queue.scheduler.wake_at - alone.scheduler.wake_at == pytest.approx(delay)
    queue.wait(queue.scheduler.wake_at - queue.clock.now)
    assert waiting in queue.flying and told[-1].key is None
