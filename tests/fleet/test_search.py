"""A router that keeps no state finds sessions and stored responses by asking the workers."""

import asyncio

import pytest

from tests.standin import Stall
from tests.support import bearer, error_message, is_whole


@pytest.fixture
async def routers(deploy):
    """Two routers that know nothing of each other, before the same workers."""
    first = await deploy(0, 0, 3, policy="round_robin")
    return first, await deploy(0, 0, first.plains, policy="round_robin")


async def test_stored_responses_are_found(routers):
    first, second = routers
    names = [(await first.post("/v1/responses", {"input": "hi"})).json["id"] for _ in range(6)][::-1]
    for name in names[:3]:
        assert (await second.get(f"/v1/responses/{name}")).json["id"] == name
    for name in names[3:]:
        assert (await second.post("/v1/responses", {"input": "and?", "previous_response_id": name})).status == 200


async def test_sessions_are_found_and_each_is_sought_once(routers):
    first, second = routers
    for _ in range(3):
        name = (await first.post("/open_session", {"capacity_of_str_len": 99})).json
        strangers = {each: len(each.generations) for each in first.plains if name not in each.sessions}
        replies = await asyncio.gather(*(second.generate(session_params={"id": name}) for _ in range(4)))
        assert all(map(is_whole, replies))
        assert all(len(each.generations) <= seen + 1 for each, seen in strangers.items())


async def test_what_no_worker_holds_gets_a_workers_own_refusal(routers):
    router, _ = routers
    assert "does not exist" in error_message(await router.generate(session_params={"id": "none"}))
    reply = await router.post("/v1/responses", {"input": "?", "previous_response_id": "resp_ \r\n/.."})
    assert "not found" in error_message(reply)


async def test_a_silent_worker_does_not_delay_what_another_holds(routers, monkeypatch):
    monkeypatch.setattr("fastlb.fleet.sessions.ASK_SECS", 600)
    first, second = routers
    path = f"/v1/responses/{(await first.post('/v1/responses', {'input': 'hi'})).json['id']}"
    next(each for each in first.plains if not each.responses).inject(Stall(), path)
    assert (await second.get(path)).status == 200


async def test_the_search_uses_the_clients_key(deploy):
    first = await deploy(0, 0, 3, engine={"api_key": "k"}, policy="round_robin")
    names = [(await first.post("/v1/responses", {"input": "hi"}, bearer("k"))).json["id"] for _ in range(3)]
    second = await deploy(0, 0, first.plains)
    for name in reversed(names):
        assert (await second.get(f"/v1/responses/{name}", bearer("wrong"))).status == 401
        assert (await second.get(f"/v1/responses/{name}", bearer("k"))).status == 200


async def test_unknown_ids_cost_no_new_lineup(deploy):
    fleet = await deploy(0, 0, 3)
    lineup = fleet.router._fleet.lineup
    for number in range(5):
        assert (await fleet.get(f"/v1/responses/resp_{number}")).status == 404
    assert fleet.router._fleet.lineup is lineup
