"""Prefill and decode workers are paired like with like."""

import asyncio

import pytest

from tests.standin import Stall
from tests.support import is_whole, sampling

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


@pytest.mark.parametrize("difference", [{"version": "1.0.2"}, {"model": "/copy", "served_name": "standin/model"}])
async def test_workers_with_no_like_partner_are_paired_with_each_other(deploy, cluster, difference):
    cluster.files["/copy"] = "standin/model"
    pair = await deploy(1, [await cluster.start("decode", **difference)])
    assert is_whole(await pair.generate())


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


async def test_stray_worker_that_answers_first_does_not_decide_the_model(deploy, cluster, monkeypatch):
    monkeypatch.setattr("fastlb.router._FIRST_LOOK_SECS", 0.1)
    stray, stall = await cluster.start(model="other/model"), Stall()
    right = [await cluster.start() for _ in range(2)]
    for engine in right:
        engine.inject(stall, "/server_info")
    fleet = await deploy(0, 0, [stray, *right])
    stall.release()
    for engine in right:
        await fleet.health_becomes(engine, True)
    assert await fleet.is_out(stray, "other/model") and await fleet.share(stray) == 0


async def test_new_router_takes_a_switched_worker_in_its_present_role(deploy):
    first = await deploy(2, 1)
    body = {"worker_url": first.prefill.url, "new_role": "decode", "decode_cuda_graph_memory_gb": 0}
    await first.post("/pd_role_switch", body)
    second = await deploy(first.prefills, first.decodes, policy="round_robin")
    assert (await second.worker(first.prefill))["worker_type"] == "decode"
    assert await second.share(first.prefill) == 4
