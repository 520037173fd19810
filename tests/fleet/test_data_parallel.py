"""Stand-ins flag a decode leg that waits on another prefill rank than the one that computed."""

from collections import Counter

import pytest

from tests.standin import FailInside, Fault
from tests.support import BODIES, GENERATE, essence, is_whole, sampling

both_modes = pytest.mark.parametrize("mode", ["dp_aware", "test_external_dp_routing"])


@pytest.fixture
def ranked(deploy, cluster):
    """Prefill has three ranks and decode two."""

    async def start(**options):
        prefill, decode = await cluster.start("prefill", dp_size=3), await cluster.start("decode", dp_size=2)
        return await deploy([prefill], [decode], disable_retries=True, **options)

    return start


def ranks(engine):
    return [call.json.get("routed_dp_rank") for call in engine.generations]


@pytest.mark.parametrize("options", [{"dp_aware": False}, {"version": "0.5.9"}], ids=str)
async def test_when_the_workers_choose_their_ranks(deploy, options):
    engine = {"dp_size": 2, "version": options.get("version", "1.0.1")}
    pair = await deploy(engine=engine, dp_aware=options.get("dp_aware"))
    assert is_whole(await pair.generate())
    assert ranks(pair.prefill) == ranks(pair.decode) == [None]


async def test_by_default_each_rank_is_a_target_and_the_list_has_plain_urls(ranked):
    pair = await ranked(policy="round_robin")
    replies = [await pair.generate() for _ in range(6)]
    assert Counter(ranks(pair.prefill)) == {0: 2, 1: 2, 2: 2}
    assert Counter(reply.json["meta_info"]["dp_rank"] for reply in replies) == {0: 3, 1: 3}
    assert list(await pair.workers()) == [engine.url for engine in pair.engines]


async def test_by_default_a_batch_is_spread_over_the_ranks(ranked):
    pair = await ranked()
    reply = await pair.generate(text=["a", "b", "c", "d"])
    assert {answer["meta_info"]["dp_rank"] for answer in reply.json} == {0, 1}


@pytest.mark.parametrize("dp_aware", [None, False])
async def test_a_plain_worker_gets_the_rank_that_the_client_names(deploy, dp_aware):
    router = await deploy(0, 0, 1, engine={"dp_size": 3}, dp_aware=dp_aware)
    replies = [await router.generate(routed_dp_rank=rank, data_parallel_rank=rank) for rank in (2, 2, 0)]
    assert [reply.json["meta_info"]["dp_rank"] for reply in replies] == [2, 2, 0]
    assert router.plain.generations[0].json["data_parallel_rank"] == 2
    assert (await router.generate(routed_dp_rank=3)).status == 400


async def test_dp_aware_on_plain_workers(deploy):
    router = await deploy(0, 0, 1, engine={"dp_size": 3}, dp_aware=True, policy="round_robin")
    for _ in range(3):
        assert is_whole(await router.generate(routed_dp_rank=0))
    assert sorted(ranks(router.plain)) == [0, 1, 2]


@both_modes
@pytest.mark.parametrize("stream", [False, True])
async def test_room_and_rank_fields_agree(ranked, mode, stream):
    pair = await ranked(policy="random", **{mode: True})
    for _ in range(40):
        assert is_whole(await pair.generate(stream=stream, routed_dp_rank=7, disagg_prefill_dp_rank=7))
    for prefill, decode in zip(pair.prefill.generations, pair.decode.generations, strict=True):
        rank = prefill.json["routed_dp_rank"]
        assert prefill.json["bootstrap_room"] % 3 == rank
        assert prefill.json["disagg_prefill_dp_rank"] == decode.json["disagg_prefill_dp_rank"] == rank
    assert len(set(ranks(pair.prefill))) > 1 and set(ranks(pair.decode)) == {0, 1}


@both_modes
async def test_every_room_of_a_batch_maps_to_the_chosen_rank(ranked, mode):
    pair = await ranked(**{mode: True})
    assert (await pair.generate(text=["a", "b", "c", "d"])).status == 200
    sent = pair.prefill.generations[0].json
    assert len(set(sent["bootstrap_room"])) == 4
    assert {room % 3 for room in sent["bootstrap_room"]} == {sent["routed_dp_rank"]}


@both_modes
@pytest.mark.parametrize(
    ("path", "body"),
    [
        *BODIES.items(),
        ("/generate", GENERATE | sampling(n=3)),
        ("/generate", {"input_ids": [[1, 2], [3]]}),
        ("/generate", {"input_ids": [1, 2]}),
        ("/generate", {"text": ["one"]}),
        ("/v1/completions", {"prompt": ["one", "two"], "n": 2}),
        ("/v1/completions", {"prompt": [1, 2]}),
    ],
)
async def test_answers_equal_a_plain_servers(ranked, reference, mode, path, body):
    pair = await ranked(**{mode: True})
    assert essence(await pair.post(path, body)) == essence(await reference.post(path, body))


async def test_prompt_stays_on_the_rank_where_it_is_warm(ranked):
    pair = await ranked()
    for i in range(4):
        await pair.generate(text="a long shared start " * 100 + str(i))
    assert len(set(ranks(pair.prefill))) == 1


async def test_external_routing_reports_a_worker_that_ignores_its_rank(ranked):
    class WrongRank(Fault):
        async def on_request(self, call):
            call.json["routed_dp_rank"] ^= 1

    pair = await ranked(test_external_dp_routing=True)
    pair.decode.inject(WrongRank())
    reply = await pair.generate()
    assert reply.status == 500 and "DP rank mismatch" in reply.text


async def test_fan_out_calls_a_worker_once_whatever_its_ranks(ranked):
    pair = await ranked(dp_aware=True)
    await pair.post("/flush_cache")
    assert [len(engine.calls_to("/flush_cache")) for engine in pair.engines] == [1, 1]


@pytest.mark.parametrize("dp_aware", [None, True])
@pytest.mark.parametrize("counts", [(1, 1, 0), (0, 0, 1)], ids=["pair", "plain"])
async def test_no_rank_is_named_on_an_engine_whose_ranks_may_change(deploy, counts, dp_aware):
    elastic = {"dp_size": 4, "extra_info": {"elastic_ep_backend": "mooncake"}}
    fleet = await deploy(*counts, engine=elastic, dp_aware=dp_aware)
    for engine in fleet.engines:
        engine.dp_size = 3
    for at in range(8):
        assert is_whole(await fleet.generate(text=f"prompt {at}"), f"prompt {at}")
    named = {key for engine in fleet.engines for call in engine.generations for key in call.json if "rank" in key}
    assert not named


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("role", ["prefill", "decode", "plain"])
@pytest.mark.parametrize(
    ("message", "is_retried"),
    [("DP rank 2 is not active.", True), ("No active DP workers are available for routing.", True), ("Aborted", False)],
)
async def test_an_abort_is_retried_only_if_it_names_an_inactive_rank(deploy, role, stream, message, is_retried):
    fleet = await deploy(*((0, 0, 1) if role == "plain" else (1, 1, 0)))
    (engine := getattr(fleet, role)).inject(FailInside(None, message))
    reply = await fleet.generate(stream=stream)
    assert len(engine.generations) == 1 + is_retried
    assert is_whole(reply) if is_retried else '"type":"abort"' in reply.text


async def test_a_rank_that_stays_inactive_is_an_error_and_no_empty_answer(deploy):
    fleet = await deploy(0, 0, 1)
    fleet.plain.inject(FailInside(None, "DP rank 2 is not active."), times=None)
    reply = await fleet.generate(stream=True)
    assert reply.status == 502 and "not active" in reply.text
