"""A pod that turns unready stays a member: it gets no new requests, and the router keeps what it knows of it."""

import asyncio

import pytest

from tests.support import stays_pending, until

from .test_manifest import PROMPT, deployed, pair, until_workers  # noqa: F401

pytestmark = pytest.mark.timeout(200)


async def listed(client):
    return (await client.get("/workers")).json()["workers"]


async def turn_unready(namespace, client, *pods):
    async def noticed():
        return sum(each["reason"] == "its pod is not ready" for each in await listed(client)) == len(pods)

    for pod in pods:
        namespace.set_ready(pod, False)
    await until(noticed)


async def test_a_continue_reaches_pods_that_a_pause_made_unready(namespace, pair):  # noqa: F811
    async with deployed(namespace, pair[0].port) as client:
        await until_workers(client, *pair)
        assert (await client.post("/pause_generation", json={})).status_code == 200
        held = asyncio.create_task(client.post("/generate", json=PROMPT))
        await turn_unready(namespace, client, "prefill", "decode")

        assert (await client.post("/continue_generation", json={})).status_code == 200
        assert [len(engine.calls_to("/continue_generation")) for engine in pair] == [1, 1]
        late = asyncio.create_task(client.post("/generate", json=PROMPT))
        assert await stays_pending(held, late)
        assert not any(engine.generations for engine in pair)

        for pod in ("prefill", "decode"):
            namespace.set_ready(pod, True)
        assert [(await each).json()["meta_info"]["completion_tokens"] for each in (held, late)] == [8, 8]


@pytest.mark.parametrize("version", [{}, {"weight_version": "1"}], ids=["unlabelled", "labelled"])
async def test_a_readiness_flap_after_an_update_fences_nobody(namespace, pair, version):  # noqa: F811
    async with deployed(namespace, pair[0].port) as client:
        await until_workers(client, *pair)
        update = await client.post("/update_weights_from_disk", json={"model_path": "standin/trained", **version})
        assert update.status_code == 200
        before = (await client.post("/generate", json=PROMPT)).json()

        await turn_unready(namespace, client, "decode")
        assert (await client.post("/generate", json=PROMPT)).status_code == 503
        namespace.set_ready("decode", True)
        await until_workers(client, *pair)

        assert [each["fenced"] for each in await listed(client)] == [False, False]
        after = (await client.post("/generate", json=PROMPT)).json()
        assert after["text"] == before["text"]
        assert after["meta_info"]["weight_version"] == before["meta_info"]["weight_version"] != "default"
