"""Who a tenant is, what it may call, its limits, and what it is charged."""

import asyncio
import json

import pytest

from fastlb.protocol.routes import ROUTES
from tests.standin import Hold, Refuse
from tests.standin.wire import Call
from tests.support import BODIES, CHAT, GENERATE, STREAMED, bearer, error_message, is_whole, sampling, until

from .support import A, B, enqueue, occupy, two_tenants

OWN = bearer("own")


def named(name):
    return {"x-smg-tenant-id": name}


async def tokens_of(fleet, tenant="a"):
    kinds = ("prompt", "cached", "output")
    return [await fleet.metric(f"fastlb_tenant_{kind}_tokens_total", tenant=tenant) for kind in kinds]


async def test_each_key_works_and_only_the_last_api_key_reaches_workers(deploy, caplog):
    caplog.set_level("DEBUG")
    fleet = await deploy(api_key=["old", "new"], tenant_api_key=["a:key-1", " A : key:2 "], engine={"api_key": "new"})
    for headers in (bearer("old"), bearer("new"), bearer("key-1"), {"x-api-key": "key:2"}):
        assert is_whole(await fleet.generate(headers))
    assert [(await fleet.generate(headers)).status for headers in (None, bearer("a"))] == [401, 401]
    await until(lambda: caplog.text.count("tenant=a\n") == 2)
    assert "key-1" not in caplog.text + repr(fleet.router.args)
    assert not [call for each in fleet.engines for call in each.calls if "key" in str(list(call.headers.values()))]


async def test_with_only_tenants_keys_a_caller_needs_one_and_workers_get_none(deploy):
    fleet = await deploy(tenant_api_key=["a:key-a"], admin_api_key="admin")
    assert (await fleet.generate()).status == 401 and (await fleet.get("/health")).status == 200
    assert is_whole(await fleet.generate(A))
    assert "authorization" not in fleet.decode.generations[0].headers


@pytest.mark.parametrize("headers", [A, OWN | named("c")], ids=["key", "header"])
async def test_a_tenant_can_call_nothing_that_changes_the_fleet_or_names_a_worker(deploy, headers):
    fleet = await deploy(**two_tenants(trust_tenant_header=True))
    closed = [route for route in ROUTES if route.access in ("optional", "admin") and route.path != "/abort_request"]
    closed += [route for route in ROUTES if route.handler in ("server_info", "loads", "engine_loads", "engine_metrics")]
    statuses = {(await fleet.request(each.methods[0], each.path, None, headers)).status for each in closed}
    assert statuses == {403}
    assert (
        (await fleet.get("/v1/models", headers)).status == (await fleet.post("/flush_cache", None, OWN)).status == 200
    )


async def test_the_header_counts_only_if_trusted_and_only_configured_names_are_labels(deploy, caplog):
    caplog.set_level("INFO")
    fleet = await deploy(**two_tenants(trust_tenant_header=True))
    for headers in (OWN | named("A"), OWN | named('x" tenant=a'), B | named("a"), OWN):
        assert is_whole(await fleet.generate(headers))
    assert (await fleet.generate(named("a"))).status == 401
    assert [(await fleet.generate(OWN | named(name))).status for name in ("", "a, b", "x" * 129)] == [400] * 3
    counts = {each.labels["tenant"]: each.value for each in await fleet.samples() if "tenant_requests_t" in each.name}
    assert counts == {"a": 1, "b": 1, "*": 2}
    await until(lambda: 'tenant="x\\" tenant\\u003da"' in caplog.text)
    untrusting = await deploy(**two_tenants())
    await untrusting.generate(OWN | named("a"))
    assert await untrusting.metric("fastlb_tenant_requests_total", tenant="*") == 1


@pytest.mark.parametrize("path", BODIES)
async def test_limit_on_requests_is_the_tenants_own(deploy, path):
    fleet = await deploy(**two_tenants(a={"max_concurrent_requests": 1}))
    hold, running = await occupy(fleet, A)
    reply = await fleet.post(path, BODIES[path], A)
    assert reply.status == 429 and reply.headers["retry-after"] == "1" and "at once" in error_message(reply, path)
    assert (await fleet.post(path, BODIES[path], B)).status == 200
    hold.release()
    assert is_whole(await running, "runs") and is_whole(await fleet.generate(A))
    assert await fleet.metric("fastlb_tenant_refusals_total", tenant="a", limit="requests") == 1


async def test_limit_on_tokens_says_when_to_come_back(deploy):
    fleet = await deploy(**two_tenants(a={"tokens_per_minute": 60}))
    used = (await fleet.generate(A, **sampling(max_new_tokens=100))).json["meta_info"]
    reply = await fleet.generate(A)
    excess = used["prompt_tokens"] + used["completion_tokens"] - 60
    assert reply.status == 429 and excess - 5 <= int(reply.headers["retry-after"]) <= excess + 1
    assert is_whole(await fleet.generate(B))


async def test_each_unlisted_tenant_has_the_limits_of_the_rest_and_is_forgotten_when_idle(deploy, monkeypatch, brisk):
    monkeypatch.setattr("fastlb.front.tenants._MOST_UNLISTED", 3)
    fleet = await deploy(trust_tenant_header=True, tenants={"*": {"max_concurrent_requests": 1}})
    hold, running = await occupy(fleet, named("busy"))
    for name in "vwxyz":
        assert is_whole(await fleet.generate(named(name)))
    await until(lambda: "v" not in fleet.router._tenants._by_name)
    assert (await fleet.generate(named("busy"))).status == 429
    hold.release()
    await running


async def test_a_flood_leaves_others_their_places_and_their_buffers(deploy):
    fleet = await deploy(**two_tenants(max_concurrent_requests=1, queue_size=4, max_buffered_bytes=100_000))
    hold, running = await occupy(fleet, A)
    tasks = [running, *await enqueue(fleet, "x" * 30_000, A)]
    reply = await fleet.generate(A, text="x" * 30_000)
    assert reply.status == 429 and "--max-buffered-bytes" in error_message(reply)
    for _ in range(3):
        tasks += await enqueue(fleet, "small", A)
    assert (await fleet.generate(A)).status == 429
    tasks += await enqueue(fleet, "y" * 30_000, B)
    hold.release()
    assert {reply.status for reply in await asyncio.gather(*tasks)} == {200}
    assert fleet.router._tenants.named("a").budget.buffered == 0


@pytest.mark.parametrize("roles", [(0, 0, 1), (1, 1, 0)], ids=["plain", "pair"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", GENERATE),
        ("/generate", STREAMED),
        ("/generate", {"text": ["one", "and two"]}),
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/chat/completions", CHAT | {"stream": True, "stream_options": {"include_obfuscation": False}}),
        ("/v1/chat/completions", CHAT | {"n": 3}),
        ("/v1/completions", {"model": "m", "prompt": ["one", "and two"], "stream": True}),
        ("/v1/completions", {"model": "m", "prompt": ["one", "and two"]}),
    ],
)
async def test_a_tenant_is_charged_what_the_engine_counts(deploy, reference, roles, path, body):
    fleet = await deploy(*roles, **two_tenants())
    assert (await fleet.post(path, body, A)).status == 200
    whole = (await reference.post(path, body | {"stream": False})).json
    counts = [each.get("usage") or each["meta_info"] for each in (whole if isinstance(whole, list) else [whole])]
    prompt, _, output = await tokens_of(fleet)
    assert [prompt, output] == [sum(each[name] for each in counts) for name in ("prompt_tokens", "completion_tokens")]
    assert await tokens_of(fleet, "b") == [0, 0, 0]


async def test_a_cut_stream_is_charged_an_estimate_and_a_refusal_nothing(deploy):
    fleet = await deploy(**two_tenants())
    fleet.decode.inject(Refuse(400))
    assert (await fleet.generate(B)).status == 400
    fleet.decode.inject(Hold(after=2))
    stream = await fleet.stream("/generate", STREAMED | {"text": "word " * 800}, A)
    await asyncio.sleep(0.2)
    stream.close()
    await fleet.settled()
    prompt, _, output = await tokens_of(fleet)
    assert prompt == 4000 and output >= 6 and await tokens_of(fleet, "b") == [0, 0, 0]
    assert await fleet.metric("fastlb_tenant_requests_active") == 0


async def test_json_log_has_the_tenant_and_its_tokens(deploy, caplog):
    caplog.set_level("INFO")
    fleet = await deploy(**two_tenants(log_format="json"))
    meta = (await fleet.generate(A | {"x-smg-priority": "bulk"})).json["meta_info"]
    [line] = await until(lambda: [each for each in "\n".join(caplog.messages).splitlines() if '"/generate"' in each])
    counts = {"prompt_tokens": meta["prompt_tokens"], "cached_tokens": 0, "output_tokens": meta["completion_tokens"]}
    assert (counts | {"tenant": "a", "class": "bulk"}).items() <= json.loads(line).items()


@pytest.mark.parametrize("roles", [(0, 0, 1), (1, 1, 0)], ids=["plain", "pair"])
async def test_a_prompt_counts_once_whatever_its_samples_or_its_route(deploy, roles):
    fleet = await deploy(*roles, **two_tenants())
    await fleet.generate(A, **sampling(n=3))
    assert (await tokens_of(fleet))[::2] == [len(GENERATE["text"]), 3 * 8]
    usage = (await fleet.post("/v1/messages", BODIES["/v1/messages"], OWN)).json["usage"]
    await fleet.post("/v1/messages", BODIES["/v1/messages"] | {"stream": True}, B)
    assert (await tokens_of(fleet, "b"))[::2] == [usage["input_tokens"], usage["output_tokens"]]


async def test_a_burst_is_stopped_by_what_its_answers_may_take(deploy):
    fleet = await deploy(**two_tenants(a={"tokens_per_minute": 1000}))
    hold = fleet.decode.inject(Hold(after=2), times=None)
    burst = [fleet.post("/v1/chat/completions", CHAT | {"max_tokens": 300}, A) for _ in range(10)]
    await until(lambda: sum(each.done() for each in burst) == 6)
    hold.release()
    assert sorted(reply.status for reply in await asyncio.gather(*burst)) == [200] * 4 + [429] * 6


async def test_a_tenant_is_not_told_which_workers_have_failed(deploy):
    fleet = await deploy(**two_tenants())
    await fleet.decode.kill()
    await fleet.prefill.kill()
    own, tenants = [await fleet.post("/close_session", {"session_id": "x"}, key) for key in (OWN, A)]
    assert own.status == tenants.status == 502 and "127.0.0.1" in own.text and "127.0.0.1" not in tenants.text


@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions"])
async def test_a_client_that_leaves_at_the_last_event_has_had_a_whole_answer(deploy, monkeypatch, path):
    async def write_and_stall(call, data, write=Call.write):
        await write(call, data)
        if data.endswith(b"[DONE]\n\n"):
            await asyncio.Event().wait()

    monkeypatch.setattr(Call, "write", write_and_stall)
    fleet = await deploy(0, 0, 1, engine={"token_delay": 0.01}, **two_tenants())
    stream = await fleet.stream(path, BODIES[path] | {"stream": True}, A)
    while stream.events[-1] != "[DONE]":
        await stream.read(len(stream.events) + 1)
    stream.close()
    await until(lambda: fleet.metric("fastlb_endings_total", cause="completed", phase="done"))
    assert (await tokens_of(fleet))[2] == 8
