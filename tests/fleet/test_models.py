"""Several models behind one router."""

import asyncio
import json

import pytest

from tests.front.support import ONE_SLOT, A, of_class, two_tenants
from tests.standin import Hold
from tests.support import BODIES, CHAT, GENERATE, error_message, is_whole, stays_pending, until

FORM = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\n%b\r\n--x--\r\n'


@pytest.fixture
def two(deploy, cluster):
    """The model "paired" has a pair, and "plain" a plain worker."""

    async def start(engine=None, **options):
        pair = [[await cluster.start(role, model="paired", **engine or {})] for role in ("prefill", "decode")]
        plain = [await cluster.start(model="plain", **engine or {})]
        return await deploy(*pair, plain, **{"enable_igw": True, "prometheus_port": 0} | options)

    return start


async def serves(fleet, name, weights=None):
    return is_whole(await fleet.generate(model=name), weights=weights or name)


async def ids(fleet):
    return [card["id"] for card in (await fleet.get("/v1/models")).json["data"]]


@pytest.mark.parametrize("path", BODIES)
async def test_the_name_chooses_on_every_route_and_a_wrong_one_is_refused_in_its_shape(two, path):
    fleet = await two()
    for name, engine in (("paired", fleet.decode), ("plain", fleet.plain)):
        assert await fleet.served_by(BODIES[path] | {"model": name}, path, among=[fleet.decode, fleet.plain]) is engine
    unknown = await fleet.post(path, BODIES[path] | {"model": "gpt-4o"})
    assert unknown.status == 404 and unknown.json.get("error", unknown.json)["code"] == "model_not_found"
    unnamed = await fleet.post(path, BODIES[path] | {"model": None})
    assert unnamed.status == 400 and all(name in error_message(unnamed, path) for name in ("paired", "plain"))


async def test_the_name_is_read_as_json_would_and_in_any_letter_case(two):
    fleet, text = await two(), json.dumps(GENERATE)[1:-1].encode()
    for member in (rb'"mod\u0065l" : "pl\u0061in"', b'"model":"paired","model":"plain"', b'"model":" Plain "'):
        assert is_whole(await fleet.post("/generate", b"{%b,%b}" % (member, text)), weights="plain")
    assert is_whole(await fleet.post("/generate?model=paired", GENERATE), weights="paired")
    assert (await fleet.generate(model=7)).status == 400
    assert (await fleet.post("/v1/audio/transcriptions", FORM % b"plain")).json["served_by"] == fleet.plain.url
    assert (await fleet.post("/v1/audio/transcriptions", FORM % b"other")).status == 404


async def test_with_one_model_no_name_is_needed_and_without_the_flag_the_reason_names_it(deploy, cluster):
    fleet = await deploy(enable_igw=True)
    assert is_whole(await fleet.generate()) and (await fleet.post("/pause_generation", {})).status == 200
    assert (await fleet.post("/continue_generation", {})).status == 200
    single = await deploy()
    reply = await single.post("/workers", {"url": (await cluster.start(model="other")).url})
    assert reply.status == 400 and "--enable-igw" in reply.text


@pytest.mark.parametrize(
    ("naming", "names"),
    [
        ({}, ["third"]),
        ({"model_id": "given"}, ["given", "third"]),
        ({"models": [{"id": "given", "aliases": ["too:8b"]}]}, ["given", "too:8b", "third"]),
        ({"labels": {"served_model_name": "given"}}, ["given"]),
    ],
)
async def test_an_added_worker_brings_its_model_and_its_policy(two, cluster, naming, names):
    fleet, third = await two(), await cluster.start(model="third")
    await fleet.add(third, **naming | {"labels": naming.get("labels", {}) | {"policy": "Round-Robin"}})
    assert (await fleet.worker(third))["model_id"] == names[0] and names[0] in await ids(fleet)
    for name in names:
        assert await serves(fleet, name, "third") and "lora_path" not in third.generations[-1].json
        assert (await fleet.post("/v1/responses", {"input": "hi", "model": name})).status == 200
        assert third.generations[-1].json["model"] == "third"
    assert await fleet.metric("smg_worker_selection_total", model=names[0], policy="round_robin") == 2 * len(names)
    await fleet.remove(third)
    assert (await fleet.generate(model=names[0])).status == 503 and names[0] not in await ids(fleet)


async def test_aliases_and_policies_from_flags(two):
    fleet = await two(model_aliases={"gpt-4o": "plain", "later": "absent"}, model_policies={"plain": "random"})
    assert (await fleet.post("/v1/chat/completions", CHAT | {"model": "gpt-4o"})).json["model"] == "gpt-4o"
    assert await fleet.metric("smg_worker_selection_total", model="plain", policy="random") == 1
    assert (await fleet.get("/v1/models/gpt-4o")).json["id"] == "plain"
    assert (await fleet.generate(model="later")).status == 503


async def test_adapters_belong_to_one_model_and_have_their_own_names(two):
    fleet = await two(engine={"extra_info": {"enable_lora": True}})
    load = {"lora_name": "sql", "lora_path": "/sql"}
    assert (await fleet.post("/load_lora_adapter", load)).status == 400
    assert (await fleet.post("/load_lora_adapter?model=plain", load)).status == 200
    assert sorted(await ids(fleet)) == ["paired", "plain", "sql"] and not fleet.decode.adapters
    for name in ("sql", "plain:sql"):
        assert (await fleet.generate(model=name)).status == 200
        assert (await fleet.post("/v1/chat/completions", CHAT | {"model": name})).status == 200
        native, chat = (call.json for call in fleet.plain.generations[-2:])
        assert (native["lora_path"], chat["model"]) == ("sql", "plain:sql")
    await fleet.post("/load_lora_adapter?model=paired", load)
    assert (await fleet.generate(model="sql")).status == 400 and (
        await fleet.generate(model="paired:sql")
    ).status == 200


async def test_a_pause_or_an_update_holds_only_its_model(two):
    fleet, update = await two(), {"model_path": "paired-2", "weight_version": "2"}
    for path in ("/pause_generation", "/update_weights_from_disk", "/release_memory_occupation"):
        assert "paired" in error_message(await fleet.post(path, update))
    hold = fleet.plain.inject(Hold(after=2))
    running = fleet.generate(model="plain")
    await hold.hit.wait()
    assert (await fleet.post("/pause_generation?model=paired", {})).status == 200
    held = fleet.generate(model="paired")
    assert (await fleet.post("/update_weights_from_disk?model=paired", update)).status == 200
    assert await serves(fleet, "plain") and await stays_pending(held)
    assert [(await fleet.get(path)).status for path in ("/ready", "/ready?model=paired")] == [200, 503]
    await fleet.post("/continue_generation?model=paired", {})
    hold.release()
    assert is_whole(await held, weights="paired-2") and is_whole(await running, weights="plain")
    assert await fleet.healthy() == fleet.engines and not fleet.plain.calls_to("/pause_generation")


async def test_a_dead_model_leaves_the_router_ready_and_a_worker_follows_its_new_model(two):
    fleet = await two()
    await fleet.plain.kill()
    assert (await fleet.generate(model="plain")).status == 503 and await serves(fleet, "paired")
    assert [(await fleet.get(path)).status for path in ("/readiness", "/readiness?model=plain")] == [200, 503]
    assert [await fleet.metric("fastlb_model_ready", model=name) for name in ("paired", "plain")] == [1, 0]
    assert sorted(await ids(fleet)) == ["paired", "plain"]
    await fleet.plain.start(model="new")
    await until(lambda: serves(fleet, "new"))
    assert (await fleet.generate(model="plain")).status == 503


async def test_a_worker_that_is_down_at_the_start_joins_its_model_later(deploy, cluster):
    early, late = await cluster.start(model="early"), await cluster.start(model="late")
    await late.kill()
    fleet = await deploy(0, 0, [late, early], enable_igw=True)
    assert await serves(fleet, "early") and (await fleet.worker(late))["model_id"] == "unknown"
    assert "not yet said" in (await fleet.generate(model="late")).text
    await late.start()
    await until(lambda: serves(fleet, "late"))


async def test_calls_to_workers_take_the_model(two):
    fleet = await two()
    assert (await fleet.post("/flush_cache?model=plain")).status == 200 and not fleet.decode.calls_to("/flush_cache")
    assert (await fleet.post("/flush_cache")).status == 200 and fleet.decode.calls_to("/flush_cache")
    assert (await fleet.post("/flush_cache?model=other")).status == 404
    assert (await fleet.post("/tokenize", {"model": "plain"})).json["served_by"] == fleet.plain.url
    assert (await fleet.post("/tokenize", {})).status == (await fleet.get("/model_info")).status == 400
    assert (await fleet.get("/model_info?model=paired")).json["model_path"] == "paired"
    assert (await fleet.get("/server_info?model=plain")).json["model_path"] == "plain"
    assert (await fleet.get("/workers?model=paired")).json["total"] == 2
    assert is_whole(await fleet.post(f"/workers/{fleet.plain.url[7:]}/generate", GENERATE), weights="plain")


async def test_abort_all_can_be_for_one_model(two):
    fleet = await two()
    holds = [engine.inject(Hold(after=2)) for engine in (fleet.decode, fleet.plain)]
    paired, plain = fleet.generate(model="paired"), fleet.generate(model="plain")
    await asyncio.gather(*(hold.hit.wait() for hold in holds))
    await fleet.post("/abort_request?model=paired", {"abort_all": True})
    assert b"abort" in (await paired).body and await stays_pending(plain)
    await fleet.post("/abort_request", {"abort_all": True})
    assert b"abort" in (await plain).body


async def test_a_stored_response_is_found_without_its_model(deploy, cluster):
    engines = [await cluster.start(model=name) for name in "ab"]
    first, second = [await deploy(0, 0, engines, enable_igw=True) for _ in range(2)]
    id = (await first.post("/v1/responses", {"input": "hi", "model": "b"})).json["id"]
    assert [(await each.get(f"/v1/responses/{id}")).json["id"] for each in (first, second)] == [id, id]
    assert (await second.get("/v1/responses/resp_none")).status == 404


async def test_a_flood_waits_for_its_own_model_and_tenants_limits_span_all(two, caplog):
    caplog.set_level("INFO")
    fleet = await two(engine=ONE_SLOT, **two_tenants(a={"max_concurrent_requests": 4}))
    hold, bulk = fleet.plain.inject(Hold(after=2)), A | of_class("bulk")
    flood = [fleet.generate(bulk, model="plain") for _ in range(3)]
    await until(lambda: fleet.metric("fastlb_waiting", model="plain", wait="capacity"))
    assert is_whole(await fleet.generate(bulk, model="paired"), weights="paired")
    flood.append(fleet.generate(bulk, model="plain"))
    await until(lambda: len(fleet.router._relay.live) == 4)
    assert (await fleet.generate(A, model="paired")).status == 429
    hold.release()
    await asyncio.gather(*flood)
    counts = [await fleet.metric("smg_router_requests_total", model=name) for name in ("plain", "paired")]
    assert counts == [4, 1] and await fleet.metric("smg_http_responses_total", path="/generate", status_code="200") == 5
    await until(lambda: " model=paired " in caplog.text)


async def test_a_change_needs_a_name_while_a_workers_model_is_unknown(deploy, cluster):
    early, late = await cluster.start(model="early"), await cluster.start(model="late")
    await late.kill()
    fleet = await deploy(0, 0, [early, late], enable_igw=True)
    assert (await fleet.post("/update_weights_from_disk", {"model_path": "late-2"})).status == 400
    assert is_whole(await fleet.generate(), weights="early")


async def test_a_model_with_no_worker_is_not_answered_by_one_that_was_launched_from_it(deploy, cluster):
    fleet = await deploy(0, 0, 1, engine={"model": "base"}, enable_igw=True, model_aliases={"x": "BASE"})
    await fleet.add(await cluster.start(model="base"), model_id="policy")
    assert await serves(fleet, "x", "base")
    await fleet.remove(fleet.plain)
    assert (await fleet.generate(model="base")).status == 503


async def test_a_paused_worker_keeps_its_model_and_a_refused_one_leaves_none(two, cluster):
    fleet = await two()
    await fleet.post("/pause_generation?model=plain", {})
    for engine in (fleet.plain, await cluster.start("decode")):
        assert (await fleet.post("/workers", {"url": engine.url, "model_id": "other"})).status == 400
    assert (await fleet.generate(model="other")).status == 404
    assert not [each for each in await fleet.samples() if each.labels.get("model") == "other"]
