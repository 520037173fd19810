"""A tenant reaches only its own requests, sessions, stored responses and cache."""

import asyncio

import pytest

from tests.dispatch.support import is_aborted
from tests.standin import Hold
from tests.support import BODIES, CHAT, GENERATE, STREAMED, bearer, error_message, essence, is_whole, until

from .support import A, B, decoder, occupy, two_tenants

PRIVATE = two_tenants({"private_cache": True}, {"private_cache": True}, cache_salt_key="secret")
either_fleet = pytest.mark.parametrize("roles", [(0, 0, 1), (1, 1, 0)], ids=["plain", "pair"])


@either_fleet
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", GENERATE | {"rid": "mine"}),
        ("/generate", {"text": ["a", "b"], "rid": ["mine", "mine too"]}),
        ("/v1/chat/completions", CHAT | {"rid": "mine"}),
        ("/v1/responses", {"input": "hi", "request_id": "mine"}),
    ],
)
async def test_workers_know_a_rid_by_another_name_and_the_client_sees_its_own(
    deploy, reference, roles, path, body, stream
):
    fleet, body = await deploy(*roles, **two_tenants()), body | {"stream": stream}
    reply, expected = await fleet.post(path, body, A), await reference.post(path, body)
    assert essence(reply) == essence(expected) and b'"mine"' in reply.body
    assert "mine" not in decoder(fleet).generations[0].json.values()
    assert fleet.router._tenants.named("a").namespace.own("").encode() not in reply.body


@either_fleet
@pytest.mark.parametrize("asked", [{"rid": "same"}, {"abort_all": True}])
async def test_an_abort_ends_only_the_callers_requests(deploy, roles, asked):
    fleet = await deploy(*roles, **two_tenants(admin_api_key="admin"))
    (_, own), (hold, other) = await occupy(fleet, A, rid="same"), await occupy(fleet, B, rid="same")
    theirs = decoder(fleet).generations[1].json["rid"]
    for body in (asked, {"rid": theirs}, {"rid": theirs[:3]}):
        assert (await fleet.post("/abort_request", body, A)).status == 200
    assert is_aborted(await own) and (await own).json["meta_info"]["id"] == "same"
    hold.release()
    assert is_whole(await other, "runs")


@either_fleet
async def test_a_stream_is_aborted_by_the_engines_id_but_only_by_its_tenant(deploy, roles):
    fleet = await deploy(*roles, **two_tenants())
    decoder(fleet).inject(Hold(after=2))
    stream = await fleet.stream("/generate", STREAMED, A)
    asked = {"rid": stream.events[0]["meta_info"]["id"]}
    await fleet.post("/abort_request", asked, B)
    assert not decoder(fleet).calls_to("/abort_request")
    await fleet.post("/abort_request", asked, A)
    assert (await stream.read()).events[-2]["meta_info"]["finish_reason"]["type"] == "abort"


async def test_abort_all_of_a_tenant_ends_its_unnamed_requests_and_the_operators_ends_all(deploy):
    fleet = await deploy(**two_tenants())
    (_, own), (_, other) = await occupy(fleet, A), await occupy(fleet, B)
    await fleet.post("/abort_request", {"abort_all": True}, A)
    assert is_aborted(await own) and not other.done()
    await fleet.post("/abort_request", {"abort_all": True}, bearer("own"))
    assert is_aborted(await other)


@pytest.mark.parametrize("fields", [{}, {"request_id": "resp_mine"}])
async def test_a_stored_response_is_found_only_by_its_tenant_on_any_router(deploy, fields):
    fleet = await deploy(0, 0, 2, **two_tenants())
    other = await deploy(0, 0, fleet.plains, **two_tenants())
    id = (await fleet.post("/v1/responses", {"input": "hi"} | fields, A)).json["id"]
    [stored] = [name for engine in fleet.plains for name in engine.responses]
    assert id == fields.get("request_id", stored)
    for router in (fleet, other):
        assert (await router.get(f"/v1/responses/{id}", A)).json["id"] == id
        for name in (id, stored):
            assert (await router.get(f"/v1/responses/{name}", B)).status == 404
            assert (await router.post(f"/v1/responses/{name}/cancel", None, B)).status == 404
    for headers, reaches in ((A, True), (B, False)):
        await other.post("/v1/responses", {"input": "more", "previous_response_id": id}, headers)
        sent = [call.json for engine in fleet.plains for call in engine.generations]
        assert (stored in [each.get("previous_response_id") for each in sent]) == reaches
        for engine in fleet.plains:
            engine.calls.clear()


@pytest.mark.parametrize("body", [{}, {"session_id": "mine"}])
async def test_a_session_is_continued_and_closed_only_by_its_tenant(deploy, body):
    fleet = await deploy(0, 0, 2, **two_tenants())
    name = (await fleet.post("/open_session", body, A)).json
    [known] = [each for engine in fleet.plains for each in engine.sessions]
    assert name == body.get("session_id", known)
    for each in (name, known):
        assert (await fleet.generate(B, session_params={"id": each})).status == 400
        await fleet.post("/close_session", {"session_id": each}, B)
    first = (await fleet.generate(A, session_params={"id": name})).json["meta_info"]["id"]
    holder = await fleet.served_by(GENERATE | {"session_params": {"id": name, "rid": first}}, headers=A)
    assert holder.generations[-1].json["session_params"] == {"id": known, "rid": holder.generations[-2].json["rid"]}
    await fleet.post("/close_session", {"session_id": name}, A)
    assert not holder.sessions


@pytest.mark.parametrize("path", BODIES)
async def test_private_salt_is_the_same_on_both_legs_and_all_routers_and_differs_otherwise(deploy, path):
    fleet = await deploy(**PRIVATE)
    replica, stranger = [
        await deploy(fleet.prefills, fleet.decodes, **PRIVATE | {"cache_salt_key": key}) for key in ("secret", "other")
    ]

    async def salt(router, headers, **fields):
        body = BODIES[path] | ({"parameters": fields} if "vertex" in path else fields)
        assert (await router.post(path, body, headers)).status == 200
        sent = [each.generations[-1].json for each in fleet.engines]
        [same] = {each.get("parameters", each).get("cache_salt") for each in sent}
        return same

    own = await salt(fleet, A)
    assert own and own == await salt(replica, A)
    others = [await salt(fleet, B), await salt(fleet, B, cache_salt=own), await salt(stranger, A)]
    assert len({own, *others, await salt(fleet, A, cache_salt="x")}) == 5
    assert await salt(fleet, bearer("own"), cache_salt="x") == "x"


@pytest.mark.parametrize(
    ("path", "version"),
    [("/v1/embeddings", "1.0.1"), ("/api/chat", "1.0.1"), ("/v1/messages", "0.5.23"), ("/generate", "0.5.10")],
)
async def test_what_cannot_carry_the_salt_is_refused(deploy, path, version):
    fleet = await deploy(0, 0, 1, engine={"version": version}, **PRIVATE)
    reply = await fleet.post(path, BODIES.get(path, {"input": "hi"}), A)
    assert reply.status == 400 and "private" in error_message(reply, path) and not fleet.plain.calls_to(path)


async def test_a_private_tenant_uses_only_the_workers_that_take_the_salt(deploy, cluster):
    old, new = await cluster.start(version="0.5.23"), await cluster.start()
    fleet = await deploy(0, 0, [old, new], policy="round_robin", **PRIVATE)
    await asyncio.gather(*[fleet.post("/v1/messages", BODIES["/v1/messages"], A) for _ in range(4)])
    await until(lambda: len(new.generations) == 4)
    await new.kill()
    assert (await fleet.post("/v1/messages", BODIES["/v1/messages"], A)).status == 503 and not old.generations
