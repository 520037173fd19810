"""Prefill and decode workers are paired like with like."""

import asyncio

import pytest

from tests.standin import NO_CACHE, Stall
from tests.support import is_whole, sampling, until

NEW = {
    "version": {"version": "1.0.2"},
    "checkpoint": {"model": "/new", "served_name": "standin/model"},
    "label": {"model": "/new", "served_name": "standin/model", "label": "v2"},
    "label alone": {"label": "v2"},
}


def pairs(cluster):
    """Each prefill and decode engine that have shared a room."""
    rooms = {}
    for engine in cluster.engines:
        for call in engine.generations:
            rooms.setdefault(call.json["bootstrap_room"], set()).add(engine)
    return {frozenset(engines) for engines in rooms.values()}


async def ask(fleet, count=12):
    replies = await asyncio.gather(*(fleet.generate(text=f"prompt {number}") for number in range(count)))
    assert {reply.status for reply in replies} == {200}


@pytest.mark.parametrize("policy", ["cache_aware", "random"])
@pytest.mark.parametrize("change", NEW)
async def test_rolling_upgrade_never_crosses_while_a_like_partner_exists(deploy, cluster, change, policy):
    fleet = await deploy(policy=policy)
    old = frozenset(fleet.engines)
    await fleet.add(decode := await cluster.start("decode", **NEW[change]))
    await ask(fleet)
    assert pairs(cluster) == {old} and await fleet.is_out(decode, "no prefill worker is like it")
    await fleet.add(prefill := await cluster.start("prefill", **NEW[change]))
    await ask(fleet, 40)
    await fleet.remove(fleet.decode)
    await ask(fleet)
    assert pairs(cluster) == {old, frozenset((prefill, decode))}


COPY = {"model": "/copy", "served_name": "standin/model"}


@pytest.mark.parametrize(
    "difference",
    [
        {"version": "1.0.2"},
        {"model": "standin/model/", "served_name": "standin/model"},
        {"extra_info": {"page_size": 1.0, "disaggregation_transfer_backend": "mooncake_tcp"}},
        {"extra_info": {"speculative_algorithm": "EAGLE"}},
    ],
    ids=str,
)
async def test_workers_with_no_like_partner_are_paired_if_the_engine_may_accept_it(deploy, cluster, difference):
    cluster.files["standin/model/"] = "standin/model"
    pair = await deploy(1, [await cluster.start("decode", **difference)])
    assert is_whole(await pair.generate())


async def test_two_checkpoints_under_one_name_are_never_paired(deploy, cluster, caplog):
    pair = await deploy(1, [await cluster.start("decode", **COPY)])
    reply = await pair.generate()
    assert (reply.status, (await pair.get("/readiness")).status) == (503, 503)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    for text in (reply.text, (await pair.worker(pair.prefill))["reason"], " ".join(warnings)):
        assert "--weight-version" in text and "--same-weights standin/model /copy" in text


@pytest.mark.parametrize("paths", [["standin/model", "/copy"], ["/copy/,standin/model"]])
async def test_the_router_can_be_told_which_paths_hold_the_same_weights(deploy, cluster, paths):
    cluster.files["/copy"] = "standin/model"
    decodes = [await cluster.start("decode", **each) for each in (COPY, NEW["checkpoint"])]
    fleet = await deploy(1, decodes, same_weights=paths)
    assert is_whole(await fleet.generate())
    assert await fleet.healthy() == [fleet.prefill, decodes[0]]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("page_size", 64),
        ("kv_cache_dtype", "fp8_e4m3"),
        ("kv_cache_dtype", "fp8_e5m2"),
        ("kv_cache_dtype", "bf16"),
        ("disaggregation_transfer_backend", "nixl"),
        ("disaggregation_decode_allocation_policy", "prefill_complete"),
        ("disaggregation_max_top_logprobs_num", 256),
        ("sampling_mask_max_tokens", 64),
        ("dsv4_attn_backend", "trtllm"),
        ("speculative_algorithm", "DFLASH"),
    ],
)
async def test_what_the_engine_refuses_to_transfer_between_is_never_paired(deploy, cluster, setting, value):
    fleet = await deploy(policy="random")
    old = frozenset(fleet.engines)
    await fleet.add(prefill := await cluster.start("prefill", extra_info={setting: value}))
    assert await fleet.is_out(prefill, f"its --{setting.replace('_', '-')} is {value}")
    await fleet.add(decode := await cluster.start("decode", extra_info={setting: value}))
    await ask(fleet, 40)
    await fleet.remove(decode)
    await fleet.remove(fleet.prefill)
    assert (await fleet.generate()).status == 503
    assert pairs(cluster) == {old, frozenset((prefill, decode))}


async def test_one_label_makes_a_model_under_several_paths_one_cohort(deploy, cluster):
    cluster.files["/copy"] = "standin/model"
    paths = [{}, {"model": "/copy", "served_name": "standin/model"}]
    decodes = [await cluster.start("decode", label="v1", **each) for each in paths]
    fleet = await deploy(1, decodes, engine={"label": "v1"}, policy="round_robin")
    assert await fleet.share(decodes[1]) == 4


async def test_samples_of_one_request_stay_in_one_cohort(deploy, cluster):
    prefills, decodes = [
        [await cluster.start(role, **each) for each in ({}, NEW["label"])] for role in ("prefill", "decode")
    ]
    fleet = await deploy(prefills, decodes, policy="round_robin")
    for _ in range(3):
        assert len({sample["text"] for sample in (await fleet.generate(**sampling(n=5))).json}) == 1


async def test_first_listed_worker_names_the_model_though_others_are_more_and_answer_sooner(
    deploy, cluster, monkeypatch
):
    monkeypatch.setattr("fastlb.router._FIRST_LOOK_SECS", 0.1)
    right, strays = await cluster.start(), [await cluster.start(model="other/model") for _ in range(2)]
    stall = right.inject(Stall(), "/server_info")
    fleet = await deploy(0, 0, [right, *strays])
    stall.release()
    await fleet.health_becomes(right, True)
    assert all([await fleet.is_out(stray, "other/model") for stray in strays]) and await fleet.share(right) == 8


async def test_workers_of_another_model_that_were_added_while_down_outvote_nobody(deploy, cluster):
    fleet, strays = await deploy(0, 0, 1), [await cluster.start(model="other/model") for _ in range(2)]
    for stray in strays:
        await stray.kill()
        await fleet.add(stray)
        await stray.start()
        await until(lambda stray=stray: fleet.is_out(stray, "other/model"))
    assert await fleet.share(fleet.plain) == 8


async def test_model_changes_once_no_live_worker_serves_it_and_then_stays(deploy, cluster):
    fleet, other = await deploy(0, 0, 2), await cluster.start(model="other/model")
    for engine in fleet.plains:
        await engine.kill()
        await until(lambda engine=engine: fleet.is_out(engine, "does not answer"))
    await fleet.add(other)
    assert await fleet.share(other) == 8
    await fleet.plain.start()
    await until(lambda: fleet.is_out(fleet.plain, "the fleet serves 'other/model'"))
    assert await fleet.share(other) == 8


async def test_new_router_takes_a_switched_worker_in_its_present_role(deploy):
    first = await deploy(2, 1, engine=NO_CACHE)
    body = {"worker_url": first.prefill.url, "new_role": "decode", "decode_cuda_graph_memory_gb": 0}
    await first.post("/pd_role_switch", body)
    second = await deploy(first.prefills, first.decodes, policy="round_robin")
    assert (await second.worker(first.prefill))["worker_type"] == "decode"
    assert await second.share(first.prefill) == 4
