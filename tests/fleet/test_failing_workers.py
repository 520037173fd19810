"""A worker that answers, but badly, is judged against its peers. The flags are the defaults."""

import asyncio
import itertools

import pytest

from tests.standin import Cut, FailInside, Fault, Refuse, Stall
from tests.support import CHAT, GENERATE, error_message, is_whole, sampling, until

SLOW = {"token_delay": 0.002}  # A healthy worker then takes longer than one that fails, as real ones do.


async def crowd(fleet, requests, clients=32, **fields):
    """Returns how many requests did not get their whole answer."""
    numbers, failures = iter(range(requests)), []

    async def client():
        for number in numbers:
            reply = await fleet.generate(text=f"prompt {number}", **fields)
            failures.append(not is_whole(reply, f"prompt {number}"))

    await asyncio.gather(*(client() for _ in range(clients)))
    return sum(failures)


class Sometimes(Fault):
    """Fails every third stream in its middle."""

    def __init__(self):
        super().__init__()
        self.turns = itertools.cycle([True, False, False])

    async def on_request(self, call):
        call.fault = FailInside(after=3) if next(self.turns) else Fault()


class CutAfterFirstToken(Fault):
    async def on_request(self, call):
        call.fault = Cut(after=1)


@pytest.mark.parametrize(
    "fault", [CutAfterFirstToken, lambda: FailInside(after=3), Sometimes], ids=["cut", "event", "rate"]
)
@pytest.mark.parametrize("counts", [(1, 4, 0), (0, 0, 4)], ids=["decode", "plain"])
async def test_worker_that_breaks_its_streams_is_out_after_a_few(deploy, caplog, counts, fault):
    fleet = await deploy(*counts, engine=SLOW)
    sick = fleet.decode or fleet.plain
    sick.inject(fault(), times=None)
    assert await crowd(fleet, 320, stream=True) < 30
    assert await fleet.is_out(sick, "it failed") and f"{sick.url} is out: its circuit breaker" in caplog.text
    assert len(await fleet.healthy()) == len(fleet.engines) - 1


async def test_error_event_after_long_events_counts_too(deploy):
    fleet = await deploy(0, 0, 2, engine=SLOW, policy="round_robin", cb_failure_threshold=2)
    fleet.plain.inject(FailInside(after=4), times=None)
    await fleet.share(fleet.plain, 4, text="x" * 500, stream=True, return_logprob=True, logprob_start_len=0)
    assert await fleet.is_out(fleet.plain, "it failed")


@pytest.mark.parametrize("fault", [CutAfterFirstToken, Sometimes], ids=["always", "often"])
async def test_if_all_workers_are_equally_bad_none_is_blamed(deploy, fault):
    fleet = await deploy(1, 4, engine=SLOW)
    for decode in fleet.decodes:
        decode.inject(fault(), times=None)
    await crowd(fleet, 240, stream=True)
    assert await fleet.healthy() == fleet.engines


async def test_time_out_grows_and_a_trial_risks_only_a_few_requests(deploy):
    fleet = await deploy(0, 0, 2, engine=SLOW, cb_timeout_duration_secs=0.2, cb_failure_threshold=2)
    fleet.plain.inject(Refuse(500), times=None)
    await until(lambda: _served_while(fleet, fleet.is_out(fleet.plain, "it failed")))
    gaps = []
    for _ in range(2):
        seen = len(fleet.plain.generations)
        await until(lambda seen=seen: _served_while(fleet, None) if len(fleet.plain.generations) == seen else True)
        assert len(fleet.plain.generations) - seen <= 3
        gaps.append(fleet.plain.generations[seen].time - fleet.plain.generations[seen - 1].time)
    assert gaps[0] > 0.15 and gaps[1] > 0.35


async def _served_while(fleet, question):
    assert await crowd(fleet, 8) == 0
    return question and await question


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("role", ["prefill", "decode", "plain"])
async def test_worker_that_refuses_what_its_peers_accept_is_taken_out(deploy, role, stream):
    fleet = await deploy(*((0, 0, 4) if role == "plain" else (4, 4, 0)), engine=SLOW)
    sick = getattr(fleet, role)
    sick.inject(FailInside(400) if stream else Refuse(400), times=None)
    assert await crowd(fleet, 160, clients=8, stream=stream) <= 4  # These come before it is doubted.
    assert await fleet.is_out(sick, "it failed")
    assert len(await fleet.healthy()) == len(fleet.engines) - 1


@pytest.mark.parametrize("status", [400, 503])
@pytest.mark.parametrize("policy", ["cache_aware", "power_of_two"])
async def test_worker_that_fails_fast_gets_no_more_than_its_share(deploy, policy, status):
    fleet = await deploy(0, 0, 4, engine=SLOW, policy=policy, disable_circuit_breaker=True, disable_retries=True)
    fleet.plain.inject(Refuse(status), times=None)
    await crowd(fleet, 240, clients=16)
    assert len(fleet.plain.generations) <= 240 / 4 + 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("counts", [(3, 3, 0), (0, 0, 3)], ids=["pairs", "plain"])
async def test_a_clients_own_bad_requests_take_no_worker_out(deploy, counts, stream):
    fleet = await deploy(*counts, engine={"context_length": 30})
    for turn in range(90):
        assert "context length" in (await fleet.generate(text="x" * 99, stream=stream)).text
        if turn % 30 == 29:
            assert is_whole(await fleet.generate())
    assert await fleet.healthy() == fleet.engines
    assert sum(len(engine.generations) for engine in fleet.decodes + fleet.plains) < 90 * 1.5


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_failed_handshakes_are_retried_and_blamed_on_the_worker_that_they_share(deploy, role, stream):
    fleet = await deploy(2, 2, policy="round_robin")
    sick = getattr(fleet, role)
    sick.bootstrap_blocked = True

    async def is_out():
        assert await crowd(fleet, 8, stream=stream) == 0
        return await fleet.is_out(sick, "it failed")

    await until(is_out, patience=8)
    assert await fleet.healthy() == [engine for engine in fleet.engines if engine is not sick]


class Poison(Fault):
    """Fails the streams of one client after their first token."""

    async def on_request(self, call):
        if b"poison" in call.body:
            call.fault = FailInside(500, "Grammar accept_token failed", after=2)


@pytest.mark.parametrize("form", ["equal", "alike", "unrelated"])
@pytest.mark.parametrize("counts", [(2, 4, 0), (0, 0, 4)], ids=["pairs", "plain"])
async def test_one_clients_streams_that_fail_take_nobody_out(deploy, caplog, counts, form):
    fleet = await deploy(*counts, engine=SLOW)
    for engine in fleet.decodes + fleet.plains:
        engine.inject(Poison(), times=None)
    for burst in range(4):
        texts = {"equal": "poison " * 99, "alike": "poison " * 99 + "{at}", "unrelated": "{burst} {at} poison"}
        bad = [fleet.generate(text=texts[form].format(at=at, burst=burst), stream=True) for at in range(16)]
        assert await crowd(fleet, 32, clients=8, stream=True) == 0
        assert all("Grammar" in reply.text for reply in await asyncio.gather(*bad))
    assert "is out" not in caplog.text


async def test_failures_take_out_no_more_than_a_third_of_a_role(deploy):
    fleet = await deploy(0, 0, 7, engine=SLOW)
    for engine in fleet.plains[:3]:
        engine.inject(CutAfterFirstToken(), times=None)
    await crowd(fleet, 600, stream=True)
    assert len(await fleet.healthy()) == 5 and set(fleet.plains[3:]) <= set(await fleet.healthy())


class NoTransfer(Fault):
    """Prefill reports each transfer to one decode engine as failed."""

    def __init__(self, decode):
        super().__init__()
        self.decode = decode

    async def on_request(self, call):
        def has_room(engine):
            return any(each.json["bootstrap_room"] == call.json["bootstrap_room"] for each in engine.generations[::-1])

        await asyncio.sleep(0.01)
        await until(lambda: any(has_room(each) for each in self.decode.cluster.engines if each.role == "decode"))
        if has_room(self.decode):
            call.fault = FailInside(500, "Prefill transfer failed for request: Decode instance could be dead")


@pytest.mark.parametrize("has_breaker", [True, False])
@pytest.mark.parametrize("prefills", [1, 3])
async def test_decode_worker_that_cannot_receive_is_out_or_else_avoided(deploy, caplog, prefills, has_breaker):
    fleet = await deploy(prefills, 4, engine=SLOW, disable_circuit_breaker=not has_breaker)
    for engine in fleet.prefills:
        engine.inject(NoTransfer(fleet.decode), times=None)
    assert await crowd(fleet, 120, clients=8) == 0
    tries = len(fleet.decode.generations)
    assert tries <= 120 // 4 + 8  # It never got more than its share, and what was under way.
    assert await crowd(fleet, 120, clients=8) == 0
    assert len(fleet.decode.generations) - tries <= (0 if has_breaker else 2)
    assert await fleet.healthy() == [each for each in fleet.engines if each is not fleet.decode or not has_breaker]
    assert caplog.text.count("is out") == has_breaker


@pytest.mark.parametrize("is_full", [True, False])
async def test_bootstrap_that_times_out_blames_nobody_while_decode_reports_a_queue(deploy, is_full):
    timeout = "Prefill bootstrap failed with exception Request 1 timed out after 300.0s in KVPoll.Bootstrapping"
    fleet = await deploy(2, 1, engine={"extra_load": {"num_waiting_reqs": 99} if is_full else {}}, policy="round_robin")
    fleet.prefill.inject(FailInside(500, timeout), times=None)
    assert await crowd(fleet, 40, clients=1) == 0
    assert await fleet.healthy() == (fleet.engines if is_full else fleet.engines[1:])


async def test_handshake_that_always_fails_is_an_error_and_no_abort(deploy):
    pair = await deploy(retry_max_retries=2)
    pair.prefill.bootstrap_blocked = True
    reply = await pair.post("/v1/chat/completions", CHAT)
    assert reply.status == 500 and "handshake" in reply.text


class Die(Fault):
    async def on_request(self, call):
        self.dying = asyncio.create_task(call.connection.engine.kill())
        await asyncio.Future()


@pytest.mark.parametrize("warm", [False, True], ids=["new connections", "pooled connections"])
@pytest.mark.parametrize("role", ["prefills", "decodes", "plains"])
async def test_request_that_kills_its_workers_kills_only_two(deploy, role, warm):
    fleet = await deploy(*((0, 0, 6) if role == "plains" else (6, 6, 0)), policy="round_robin")
    await crowd(fleet, 12 * warm)
    for engine in getattr(fleet, role):
        engine.inject(Die())
    reply = await fleet.generate()
    assert reply.status == 502 and "died" in error_message(reply)
    assert sum(not engine.alive for engine in fleet.engines) == 2


NOT_FOR_PAIRS = [
    ("/generate", {"return_logprob": True, "top_logprobs_num": 129}, "128 top logprobs"),
    ("/generate", {"text": ["a", "b"], "return_logprob": True, "top_logprobs_num": [1, 129]}, "128 top logprobs"),
    ("/v1/chat/completions", {"logprobs": True, "top_logprobs": 129}, "128 top logprobs"),
    ("/v1/chat/completions", {"logprobs": "true", "top_logprobs": "129"}, "128 top logprobs"),
    ("/v1/completions", {"prompt": "a", "logprobs": 129}, "128 top logprobs"),
    ("/generate", {"return_indexer_topk": True}, "return_indexer_topk"),
    ("/generate", {"return_hidden_states": True}, "return_hidden_states"),
    ("/generate", {"return_hidden_states": "last", **sampling(max_new_tokens=1)}, "return_hidden_states"),
    ("/v1/chat/completions", {"return_hidden_states": "last", "max_tokens": 1}, "return_hidden_states"),
    ("/generate", {"return_routed_experts": True}, "Before SGLang 0.5.22"),
    ("/v1/messages", {"max_tokens": 8}, "Before SGLang 0.5.22"),
    ("/v1/responses", {"input": "hi", "store": False}, "Before SGLang 0.5.20"),
]


@pytest.mark.parametrize(("path", "fields", "why"), NOT_FOR_PAIRS)
async def test_what_a_pair_would_answer_wrongly_goes_to_a_plain_worker_or_is_refused(
    deploy, cluster, path, fields, why
):
    pair, body = await deploy(engine={"version": "0.5.16"}), GENERATE | CHAT | fields
    reply = await pair.post(path, body)
    assert reply.status == 400 and why in error_message(reply, path)
    await pair.add(await cluster.start())
    assert (await pair.post(path, body)).status == 200
    assert not pair.prefill.generations


@pytest.mark.parametrize("fields", [{"return_sampling_mask": True}, {"return_hidden_states": "last"}])
async def test_what_only_some_pairs_can_answer_prefers_a_plain_worker(deploy, fields):
    fleet = await deploy(1, 1, 1)
    assert await fleet.served_by(GENERATE | fields, among=fleet.plains + fleet.prefills) is fleet.plain
    await fleet.remove(fleet.plain)
    assert is_whole(await fleet.generate(**fields))


@pytest.mark.parametrize(("info", "count"), [({}, 128), ({"disaggregation_max_top_logprobs_num": 256}, 256)])
async def test_pair_serves_as_many_top_logprobs_as_its_engines_allow(deploy, info, count):
    pair = await deploy(engine={"extra_info": info})
    assert is_whole(await pair.generate(return_logprob=True, top_logprobs_num=count))
    assert (await pair.generate(return_logprob=True, top_logprobs_num=count + 1)).status == 400


async def test_session_of_the_radix_cache_is_closed_on_every_worker(pair):
    assert (await pair.post("/close_session", {"session_id": "mine"})).status == 200
    assert all(engine.calls_to("/close_session") for engine in pair.engines)


async def test_prefill_workers_that_are_cut_off_together_take_no_decode_worker_out(deploy, caplog):
    fleet = await deploy(9, 6, engine=SLOW)
    for engine in fleet.prefills[:3]:
        engine.bootstrap_blocked = True
    assert await crowd(fleet, 120, clients=8) == 0
    assert not any(f"{engine.url} is out" in caplog.text for engine in fleet.decodes)


@pytest.mark.parametrize("size", [2, 8])
async def test_error_that_peers_gave_to_a_bad_request_does_not_shield_a_worker_that_gives_it_to_all(deploy, size):
    fleet = await deploy(0, 0, size, engine=SLOW)
    for engine in fleet.plains:
        engine.inject(Refuse(500, "Internal Server Error"), times=None)
    assert (await fleet.generate(text="bad")).status == 500
    for engine in fleet.plains[1:]:
        engine.heal()
    assert await crowd(fleet, 200, clients=8) == 0
    assert await fleet.healthy() == fleet.plains[1:]


async def test_retries_give_a_shaky_worker_no_more_than_its_share(deploy):
    fleet = await deploy(0, 0, 2, engine=SLOW, disable_circuit_breaker=True, retry_initial_backoff_ms=0)
    fleet.plain.inject(Refuse(500), times=None)
    assert await crowd(fleet, 200, clients=8) == 0
    assert len(fleet.plain.generations) <= 200 // 2 + 8


@pytest.mark.parametrize("ranks", [1, 4])
async def test_shaky_worker_gets_its_whole_share_of_a_burst(deploy, ranks):
    fleet = await deploy(0, 0, 2, engine={"dp_size": ranks}, disable_circuit_breaker=True, retry_initial_backoff_ms=0)
    shaky = fleet.plain
    shaky.inject(Refuse(500), times=None)
    assert await crowd(fleet, 20, clients=1) == 0
    shaky.heal()
    before = [len(engine.generations) for engine in fleet.plains]
    stalls = [engine.inject(Stall(), times=None) for engine in fleet.plains]
    burst = asyncio.create_task(crowd(fleet, 40, clients=40))
    await until(lambda: sum(len(engine.generations) for engine in fleet.plains) == sum(before) + 40)
    assert 16 <= len(shaky.generations) - before[0] <= 20
    for stall in stalls:
        stall.release()
    assert await burst == 0
