"""The example manifest on a real API server, and a router started with its arguments and its rights."""

import argparse
import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from fastlb import Router, RouterArgs
from tests.deploy.chart import LOOPBACK, as_started, pod_spec
from tests.standin import Hold
from tests.support import until

from .apiserver import MANIFEST

pytestmark = pytest.mark.timeout(200)

[CONTAINER] = pod_spec(MANIFEST)["containers"]
LIVENESS, READINESS = (CONTAINER[probe]["httpGet"]["path"] for probe in ("livenessProbe", "readinessProbe"))
PROMPT = {"text": "hello", "sampling_params": {"max_new_tokens": 8}}


@asynccontextmanager
async def deployed(namespace, worker_port, pod=None):
    """A client of the pod's router, or else of the manifest's, moved to loopback."""
    parser = argparse.ArgumentParser()
    RouterArgs.add_cli_args(parser)
    flags, _ = as_started(pod or pod_spec(MANIFEST), namespace.name)
    flags += [*LOOPBACK, f"--service-discovery-port={worker_port}", "--shutdown-grace-period-secs=1"]
    async with (
        Router(RouterArgs.from_cli_args(parser.parse_args(flags))) as router,
        httpx.AsyncClient(base_url=router.url, trust_env=False, timeout=30) as client,
    ):
        yield client


async def until_status(client, path, status):
    async def reached():
        return (await client.get(path)).status_code == status

    await until(reached)


async def until_workers(client, *engines):
    async def reached():
        workers = (await client.get("/workers")).json()["workers"]
        return {each["url"] for each in workers if each["is_healthy"]} == {engine.url for engine in engines}

    await until(reached)


@pytest.fixture
async def pair(cluster, namespace):
    prefill = await cluster.start("prefill", host="127.0.0.2")
    decode = await cluster.start("decode", host="127.0.0.3", port=prefill.port)
    annotations = {"sglang.ai/bootstrap-port": str(prefill.bootstrap_port)}
    namespace.add_pod("prefill", prefill.host, "prefill", annotations=annotations)
    namespace.add_pod("decode", decode.host, "decode")
    return prefill, decode


async def test_passes_strict_validation_and_the_restricted_pod_standard(namespace):
    assert namespace.warnings == []


async def test_its_role_may_only_list_and_watch_pods(namespace):
    review = {"spec": {"namespace": namespace.name}}
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    answer = namespace.server.admin.post(path, json=review, headers={"Authorization": f"Bearer {namespace.token}"})
    rules = [rule for rule in answer.json()["status"]["resourceRules"] if "" in rule["apiGroups"]]
    assert rules == [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]


async def test_probes_follow_the_pods(namespace, pair):
    prefill, decode = pair
    namespace.set_ready("decode", False)
    async with deployed(namespace, prefill.port) as client:
        await until_workers(client, prefill)
        assert [(await client.get(path)).status_code for path in (LIVENESS, READINESS)] == [200, 503]
        namespace.set_ready("decode", True)
        await until_status(client, READINESS, 200)
        assert (await client.post("/generate", json=PROMPT)).json()["meta_info"]["completion_tokens"] == 8
        sent = decode.generations[0].json
        assert (sent["bootstrap_host"], sent["bootstrap_port"]) == (prefill.host, prefill.bootstrap_port)
        namespace.delete_pod("decode")
        await until_status(client, READINESS, 503)
        assert (await client.get(LIVENESS)).status_code == 200


async def test_a_terminating_pod_finishes_its_stream_and_gets_no_more(namespace, cluster, pair):
    prefill, old = pair
    new = await cluster.start("decode", host="127.0.0.4", port=prefill.port)
    old.inject(hold := Hold(after=4))
    async with deployed(namespace, prefill.port) as client:
        await until_workers(client, prefill, old)
        stream = asyncio.create_task(client.post("/generate", json={**PROMPT, "stream": True}))
        await hold.hit.wait()
        namespace.delete_pod("decode", grace_seconds=300)
        namespace.add_pod("successor", new.host, "decode")
        await until_workers(client, prefill, new)
        for _ in range(5):
            assert (await client.post("/generate", json=PROMPT)).status_code == 200
        hold.release()
        events = (await stream).text
    assert events.endswith("data: [DONE]\n\n") and '"error"' not in events
    assert (len(old.generations), len(new.generations)) == (1, 5)


async def test_a_new_pod_at_an_old_address_is_read_afresh(namespace, link, pair):
    prefill, decode = pair
    async with deployed(namespace, prefill.port) as client:
        await until_workers(client, prefill, decode)
        link.cut()
        namespace.delete_pod("prefill")
        await prefill.restart(bootstrap_port=9555)
        namespace.add_pod("prefill", prefill.host, "prefill")
        link.up = True

        async def reread():
            return any(each.get("bootstrap_port") == 9555 for each in (await client.get("/workers")).json()["workers"])

        await until(reread)
        await until_status(client, READINESS, 200)
        assert (await client.post("/generate", json=PROMPT)).status_code == 200
        assert decode.generations[-1].json["bootstrap_port"] == 9555


async def test_serves_while_the_api_is_unreachable(namespace, link, pair):
    async with deployed(namespace, pair[0].port) as client:
        await until_workers(client, *pair)
        link.cut()
        before = link.connections
        await until(lambda: link.connections >= before + 2)
        assert (await client.get(READINESS)).status_code == 200
        assert (await client.post("/generate", json=PROMPT)).status_code == 200
