"""The workers have keys that are not the router's: their clients have them, or they were added with them."""

import pytest

from tests.standin import Hold
from tests.support import GENERATE, STREAMED, bearer, error_message, is_whole

API_KEY = "api-s3cret"


@pytest.mark.parametrize("path", ["/generate", "/tokenize", "/flush_cache", "/start_profile"])
async def test_without_a_key_of_its_own_the_router_passes_the_clients_on(deploy, path):
    router = await deploy(0, 0, 1, engine={"api_key": API_KEY})
    assert (await router.post(path, GENERATE, bearer(API_KEY))).status == 200
    assert (await router.post(path, GENERATE, bearer("wrong"))).status == 401


@pytest.mark.parametrize("strangers", [0, 1])
async def test_pair_whose_key_only_the_client_has_does_not_hang(deploy, strangers):
    """The router cannot read the bootstrap port, and with none decode would look for prefill at its own."""
    pair = await deploy(engine={"api_key": API_KEY})
    refused = [pair.generate(bearer("wrong")) for _ in range(strangers)]
    assert is_whole(await pair.generate(bearer(API_KEY)))
    assert [(await reply).status for reply in refused] == [401] * strangers


async def test_pair_with_a_given_bootstrap_port_takes_the_clients_key(deploy, cluster):
    prefill = await cluster.start("prefill", api_key=API_KEY)
    listed = [(prefill.url, prefill.bootstrap_port)]
    pair = await deploy([prefill], prefill_urls=listed, engine={"api_key": API_KEY})
    assert is_whole(await pair.generate(bearer(API_KEY)))


@pytest.mark.parametrize("key", ["api_key", "admin_key"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/abort_request", {"abort_all": True}),
        ("/update_weight_version", {"new_version": "v1"}),
        ("/update_weights_from_disk", {"model_path": "/new", "abort_all_requests": True}),
    ],
)
async def test_caller_whom_the_workers_refuse_aborts_nothing(deploy, key, path, body):
    router = await deploy(0, 0, 1, engine={key: API_KEY}, max_concurrent_requests=1)
    hold = router.plain.inject(Hold(after=3))
    running, queued = await router.stream("/generate", STREAMED, bearer(API_KEY)), router.generate(bearer(API_KEY))
    assert (await router.post(path, body)).status == 401
    hold.release()
    assert is_whole(await running.read()) and is_whole(await queued)


async def test_restarted_worker_gets_its_adapters_back_with_the_clients_key(deploy):
    pair = await deploy(engine={"api_key": API_KEY})
    await pair.generate(bearer(API_KEY))
    await pair.post("/load_lora_adapter", {"lora_name": "poet", "lora_path": "/poet"}, bearer(API_KEY))
    await pair.decode.restart()
    assert (await pair.generate(bearer(API_KEY), lora_path="poet")).status == 200


@pytest.mark.parametrize("routers_key", [None, "routers"])
async def test_worker_gets_the_key_that_it_was_added_with_and_nobody_else_does(deploy, cluster, caplog, routers_key):
    caplog.set_level("DEBUG", "fastlb")
    pair = await deploy(1, 0, api_key=routers_key, engine={"api_key": routers_key})
    decode = await cluster.start("decode", api_key=API_KEY, extra_info={"note": API_KEY})
    replies = [await pair.add(decode, api_key=API_KEY + "\n"), await pair.add(decode)]
    client, path = bearer(routers_key or "anything"), replies[0].json["location"]
    assert is_whole(await pair.generate(client))
    for each in ("/workers", path, "/server_info", path + "/server_info", "/flush_cache", "/v1/models"):
        replies.append(await pair.get(each, client))
    assert all(reply.status < 300 and API_KEY not in reply.text for reply in replies)
    assert API_KEY not in caplog.text + str([call.headers for call in pair.prefill.calls])


async def test_wrong_key_is_refused_and_leaves_a_member_its_own(deploy, cluster):
    router, engine = await deploy(0, 0), await cluster.start(api_key=API_KEY)
    for members in (0, 1):
        reply = await router.post("/workers", {"url": engine.url, "api_key": "wrong"})
        assert "refuses the api_key" in error_message(reply)
        assert len(await router.workers()) == members
        await router.add(engine, **{} if members else {"api_key": API_KEY})
    assert is_whole(await router.generate())


async def test_key_cannot_add_a_header(deploy, cluster):
    router, engine = await deploy(0, 0), await cluster.start()
    reply = await router.post("/workers", {"url": engine.url, "api_key": "a\r\nx-more: b"})
    assert "line break" in error_message(reply) and not engine.calls
