import base64
import gc
import random
from collections import Counter

import pytest

from fastlb.policies import CacheAware, PolicyOptions, Prompt, Target
from fastlb.policies.cache_aware import placer
from fastlb.policies.cache_aware.account import Account
from fastlb.policies.cache_aware.prefix_index import Prefix

from .rig import Clock, Rig, chat, text

DOCUMENT = text("document", 20_000)


def rig_for(workers=4, cache_tokens=0, decodes=False, clock=None, **options):
    return Rig(
        CacheAware(PolicyOptions(**options), "regular" if decodes else "prefill", clock or Clock()),
        workers,
        cache_tokens,
    )


def follows_up(rig, warm, queued=0):
    """Whether the next turn on DOCUMENT goes to `warm`, when that much work is queued there."""
    rig.hold(text("queued", queued), [warm])
    return rig.send(chat(DOCUMENT, text("turn", 500))) is warm


def alive(kind):
    gc.collect()
    return sum(type(thing) is kind for thing in gc.get_objects())


@pytest.mark.parametrize("size", [60, 100, 300, 1000, 5000, 300_000])
def test_each_chat_stays_where_it_is_warm(size):
    rig = rig_for()
    chats = [[text(seed, size)] for seed in range(6)]
    homes = [rig.send(chat(*messages)) for messages in chats]
    assert set(homes) == set(rig.targets)
    for turn in range(8):
        for messages, home in zip(chats, homes, strict=True):
            messages.append(text(turn, size))
            assert rig.send(chat(*messages)) is home


@pytest.mark.parametrize("size", [20, 200, 3000])
def test_a_lone_chat_never_moves(size):
    rig = rig_for()
    turns = [text(turn, size) for turn in range(40)]
    assert len({rig.send(chat(text("first", 200), *turns[:count])) for count in range(40)}) == 1


def test_token_ids_match_by_prefix():
    rig = rig_for()
    ids = random.Random(0).sample(range(150_000), 600)
    assert len({rig.send(str(ids[:count]).encode(), token_ids=True) for count in (200, 400, 600)}) == 1


def test_scopes_share_nothing():
    rig = rig_for()
    homes = {scope: rig.send(DOCUMENT, scope=scope) for scope in (b"", b"lora", b"salt")}
    assert len(set(homes.values())) == 3
    assert {scope: rig.send(DOCUMENT, scope=scope) for scope in reversed(homes)} == homes


@pytest.mark.parametrize("system_size", [3000, 10_000, 50_000])
@pytest.mark.parametrize("question_size", [12, 400])
def test_chats_on_one_system_prompt_spread_out_and_stay(system_size, question_size):
    rig = rig_for()
    system = text("system", system_size)
    questions = [text(seed, question_size) for seed in range(60)]
    homes = [rig.send(chat(system, question)) for question in questions]
    assert min(homes.count(target) for target in rig.targets) >= 8
    for question, home in reversed(list(zip(questions, homes, strict=True))):
        assert rig.send(chat(system, question, text(question, 600))) is home


def test_copies_of_one_prompt_share_one_prefill():
    rig = rig_for()
    assert len({rig.hold(DOCUMENT) for _ in range(16)}) == 1


def test_a_burst_on_one_document_leaves_a_busy_fleet_alone():
    rig = rig_for()
    for seed in range(4):
        rig.hold(text(seed, 5000))
    assert len({rig.hold(chat(DOCUMENT, text(seed, 100))) for seed in range(16)}) == 1


def test_a_prefix_that_keeps_prompts_waiting_gets_another_holder():
    rig = rig_for(workers=2)
    warm = rig.send(chat(DOCUMENT))
    rig.hold(text("queued", 70_000), [warm])
    rig.hold(text("other", 10), rig.but(warm))
    homes = [rig.send(chat(DOCUMENT, text(seed, 300))) for seed in range(6)]
    assert homes[0] is warm
    assert warm not in homes[3:]


@pytest.mark.parametrize(("queued", "stays"), [(60_000, True), (200_000, False)])
def test_a_turn_waits_for_its_cache_only_so_long(queued, stays):
    rig = rig_for()
    assert follows_up(rig, rig.send(chat(DOCUMENT)), queued) == stays


def test_only_uncached_work_counts_and_only_until_prefill_ends():
    rig = rig_for(workers=2)
    warm = rig.send(chat(DOCUMENT))
    assert rig.hold(chat(DOCUMENT, b"short")) is warm
    cold = rig.start(text(1, 5000))
    assert rig.send(text(2, 100)) is warm
    rig.policy.prefilled(*cold)
    assert rig.send(text(3, 100)) is cold[0]


def test_plain_workers_count_running_requests_too():
    rig = rig_for(decodes=True)
    long = rig.start(text("long", 200_000))
    rig.policy.prefilled(*long)
    for seed in range(30):
        rig.policy.prefilled(*rig.start(text(seed, 100)))
    assert Counter(target.load for target in rig.targets) == {1: 1, 10: 3}
    rig.policy.finished(*long)
    assert rig.send() is long[0]


@pytest.mark.parametrize(("threshold", "stays"), [(0.3, True), (0.99, False)])
def test_a_match_under_the_cache_threshold_counts_at_face_value(threshold, stays):
    rig = rig_for(cache_threshold=threshold)
    assert follows_up(rig, rig.send(chat(DOCUMENT)), 30_000) == stays


@pytest.mark.parametrize(("absolute", "relative", "stays"), [(64, 1.5, True), (4, 1.5, False), (4, 2.5, True)])
def test_both_balance_thresholds_together_override_the_cache(absolute, relative, stays):
    rig = rig_for(balance_abs_threshold=absolute, balance_rel_threshold=relative)
    warm = rig.send(chat(DOCUMENT))
    for target in rig.targets:
        target.load = 20 if target is warm else 10
    assert follows_up(rig, warm) == stays


@pytest.mark.parametrize(("max_tree_size", "stays"), [(60_000, True), (40_000, False)])
def test_max_tree_size_is_how_much_each_worker_is_remembered_for(max_tree_size, stays):
    rig = rig_for(max_tree_size=max_tree_size)
    warm = rig.send(chat(DOCUMENT))
    rig.send(text(1, 50_000), [warm])
    assert follows_up(rig, warm) == stays


@pytest.mark.parametrize(
    ("filler", "queued", "stays"),
    [(text(1, 50_000), 0, True), (text(1, 50_000), 60_000, False), (base64.b64encode(text(1, 50_000)), 60_000, True)],
    ids=["idle", "busy", "busy after an image"],
)
def test_a_prefix_that_has_probably_been_evicted_is_worth_less(filler, queued, stays):
    rig = rig_for(cache_tokens=10_000)
    warm, _ = busy = rig.start(text("queued", queued))
    rig.send(chat(DOCUMENT), [warm])
    rig.send(filler, [warm])
    assert follows_up(rig, warm) == stays
    rig.end(*busy)


def test_forget_drops_one_workers_cache_but_not_its_queue():
    rig = rig_for(workers=2)
    flushed, kept = rig.send(chat(DOCUMENT)), rig.send(text(1, 5000))
    running = rig.start(text(2, 100), [flushed])
    rig.policy.forget(flushed)
    assert rig.send(chat(DOCUMENT)) is kept
    rig.end(*running)
    assert rig.send(text(1, 5000)) is kept
    assert rig.send(text(3, 5000)) is rig.send(text(3, 5000)) is flushed


def test_a_worker_that_sits_out_a_retry_stays_warm():
    rig = rig_for()
    rig.send()
    for target in rig.targets:
        rig.policy.forget(target)
    warm = rig.send(chat(DOCUMENT))
    rig.send(among=rig.but(warm))
    assert follows_up(rig, warm)


def test_a_prefix_with_many_holders_goes_to_a_holder():
    rig = rig_for(workers=64)
    holders = rig.targets[::2]
    for target in holders:
        rig.send(DOCUMENT, [target])
    for target in rig.targets[1::4]:
        rig.send(among=[target])
    for target in rig.targets[3::4]:
        rig.hold(among=[target])
    assert {rig.send(DOCUMENT) for _ in range(10)} <= set(holders)


@pytest.mark.parametrize("seed", range(5))
def test_samples_that_share_their_bytes_go_where_copies_would(seed, monkeypatch):
    monkeypatch.setattr(placer, "MAX_MARKS", 100)

    def choices(same_or_copy):
        rng, rig = random.Random(seed), rig_for()
        for _ in range(200):
            content = DOCUMENT[: rng.choice([3000, 9000, rng.randrange(20_000)])]
            for scope in rng.choices([b"", b"salt"], [9, 1], k=6):
                yield rig.policy.choose(rig.targets, Prompt(same_or_copy(content), scope)).url

    assert list(choices(lambda content: content)) == list(choices(memoryview))


def test_no_prompt_is_kept_after_its_prefill():
    rig, body = rig_for(), bytearray(DOCUMENT)
    rig.send(body)
    rig.send(body)
    body.clear()  # raises while any view of it lives
    assert not body


def test_the_index_is_bounded_and_keeps_what_is_used(monkeypatch):
    monkeypatch.setattr(placer, "MAX_MARKS", 1000)
    before = alive(Prefix)
    rig = rig_for()
    warm = rig.send(DOCUMENT)
    for seed in range(5000):
        rig.send(text(seed, 300))
        if seed % 50 == 0:
            assert rig.send(DOCUMENT) is warm
    assert alive(Prefix) - before < 500


def test_the_eviction_interval_paces_the_release_of_memory():
    clock, before = Clock(), alive(Prefix)
    rig = rig_for(clock=clock, max_tree_size=1000, eviction_interval_secs=60)
    for seed in range(500):
        rig.send(text(seed, 300))
    assert alive(Prefix) - before == 500
    for seed in range(500, 550):
        clock.now += 5
        rig.send(text(seed, 300))
    assert alive(Prefix) - before < 50


def test_removed_workers_leave_nothing_behind():
    before = alive(Account)
    rig = rig_for()
    for number in range(300):
        passing = Target(f"passing{number}")
        running = rig.start(DOCUMENT, [passing])
        rig.policy.forget(passing)
        rig.send(DOCUMENT)
        rig.end(*running)
    assert alive(Account) - before < 10


@pytest.mark.parametrize("decodes", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_no_work_is_left_over_whatever_happens(seed, decodes, monkeypatch):
    monkeypatch.setattr(placer, "MAX_MARKS", 300)
    rng, rig, running = random.Random(seed), rig_for(20, cache_tokens=5000, decodes=decodes), []
    for _ in range(1500):
        if rng.random() < 0.05:
            rig.policy.forget(rng.choice(rig.targets))
        among = rng.sample(rig.targets, rng.randint(1, 20)) if rng.random() < 0.2 else rig.targets
        running.append(rig.start(DOCUMENT[: rng.randrange(20_000)] + text(rng.randrange(9), rng.randrange(900)), among))
        assert running[-1][0] in among
        while running and rng.random() < 0.45:
            rig.end(*running.pop(rng.randrange(len(running))))
    for request in running:
        rig.end(*request)
    assert {rig.send() for _ in rig.targets} == set(rig.targets)
