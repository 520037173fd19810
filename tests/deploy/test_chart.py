"""What the chart renders, and routers that are started from it. tests/cluster installs it on an API server."""

import argparse
import re
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest
import trustme
import yaml

from fastlb import RouterArgs
from tests.support import GENERATE, bearer, until
from tests.support.process import Command
from tests.support.redis import RedisServer

from .chart import CHART, EXAMPLE, LOOPBACK, HelmError, as_started, helm, pod_spec, render, the

STORE = "redis://redis.store:6379/0"


def options(**values):
    """What the router makes of the rendered arguments."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    RouterArgs.add_cli_args(parser)
    flags, _ = as_started(pod_spec(render(**values)))
    return RouterArgs.from_cli_args(parser.parse_args(flags)).resolved()


@asynccontextmanager
async def started(flags, env):
    """The container's router as a process on loopback."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        async with Command.run(*flags, *LOOPBACK) as router:
            yield router


def test_the_example_manifest_is_current():
    rendered = yaml.safe_load_all(helm("template", "fastlb", CHART))
    assert list(yaml.safe_load_all(EXAMPLE.read_text())) == list(rendered), "run `make docs`"


def test_helm_finds_no_fault():
    everything = {name: {"enabled": True} for name in ("serviceMonitor", "alerts", "dashboard")}
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, **everything)


def test_the_selector_is_that_of_the_first_manifest_so_that_it_can_be_upgraded():
    deployment = the("Deployment", render(podLabels={"app": "mine", "team": "a"}))["spec"]
    assert deployment["selector"] == {"matchLabels": {"app": "fastlb"}}
    assert {"app": "fastlb", "team": "a"}.items() <= deployment["template"]["metadata"]["labels"].items()


def test_the_pod_outlives_the_delay_and_the_grace_period():
    shutdown = {"delaySeconds": 20, "graceSeconds": 1_000_000}
    pod = pod_spec(render(shutdown=shutdown))
    assert pod["containers"][0]["lifecycle"] == {"preStop": {"sleep": {"seconds": 20}}}
    assert options(shutdown=shutdown).shutdown_grace_period_secs == 1_000_000
    assert pod["terminationGracePeriodSeconds"] == 1_000_025


def test_a_fleet_of_plain_workers():
    args = options(discovery={"prefill": "", "decode": "", "plain": "app=llm, tier=a", "port": 8000})
    assert (args.selector, args.pd_disaggregation) == ({"app": "llm", "tier": "a"}, False)
    assert (args.service_discovery_namespace, args.service_discovery_port) == ("serving", 8000)


def test_arguments_reach_the_router_as_written():
    args = options(host="::", args=["--max-payload-size", 100_000_000, "--cache-threshold", 0.5, "--log-dir=a: #b"])
    assert (args.max_payload_size, args.cache_threshold, args.log_dir) == (100_000_000, 0.5, "a: #b")
    assert args.host == args.prometheus_host == "::"


def test_without_discovery_the_pod_has_no_rights():
    objects = render(discovery={"enabled": False})
    assert not {"Role", "RoleBinding"} & {each["kind"] for each in objects}
    assert pod_spec(objects)["automountServiceAccountToken"] is False


def test_a_secret_of_keys_that_is_named_must_exist():
    [container] = pod_spec(render(keysSecret="keys"))["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": "keys", "optional": False}}]


@pytest.mark.parametrize(
    ("values", "is_warned"),
    [({}, False), ({"replicas": 2}, True), ({"replicas": 2, "state": {"url": STORE}}, False)],
    ids=["one", "two", "two with a store"],
)
def test_replicas_without_a_store_are_told_what_they_lose(values, is_warned):
    assert ("lowers the cache hit rate" in helm("template", "fastlb", CHART, **values)) == is_warned


def test_releases_get_their_own_names_in_a_store():
    assert options(release="blue", state={"url": STORE}).state_name == "serving.blue"
    assert options(state={"url": STORE, "name": "shared"}).state_name == "shared"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": ""}, "deploy/Dockerfile"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"discovery": {"prefill": "", "decode": ""}}, "needs a selector"),
        ({"state": {"url": "/var/fastlb.db"}}, "must start with redis://"),
        ({"state": {"url": "redis://:hunter2/x@redis"}}, "use state.passwordSecret"),
        ({"state": {"url": "rediss://redis?password=hunter2"}}, "use state.passwordSecret"),
        ({"state": {"passwordSecret": "redis"}}, "need state.url"),
    ],
)
def test_wrong_values_are_refused_with_their_cause(values, cause):
    with pytest.raises(HelmError, match=cause) as refusal:
        render(**values)
    assert "hunter2" not in str(refusal.value)


def test_the_service_monitor_finds_the_metrics_of_unready_pods_on_no_public_port():
    objects = render("blue", serviceMonitor={"enabled": True}, service={"type": "LoadBalancer"})
    monitor = the("ServiceMonitor", objects)["spec"]
    [endpoint] = monitor["endpoints"]
    services = [each for each in objects if each["kind"] == "Service"]
    [scraped] = [each for each in services if endpoint["port"] in [port["name"] for port in each["spec"]["ports"]]]
    assert monitor["selector"]["matchLabels"].items() <= scraped["metadata"]["labels"].items()
    assert (scraped["spec"]["clusterIP"], scraped["spec"]["publishNotReadyAddresses"]) == ("None", True)
    assert scraped["metadata"]["labels"][monitor["jobLabel"]] == "blue-fastlb"  # The alerts select this job.


async def test_a_router_takes_its_workers_and_tenants_from_the_mounted_secret(cluster, tmp_path):
    engine, pod = await cluster.start(), pod_spec(render(discovery={"enabled": False}, configSecret="teams"))
    [volume] = [each["name"] for each in pod["volumes"] if each.get("secret") == {"secretName": "teams"}]
    [mount] = [each["mountPath"] for each in pod["containers"][0]["volumeMounts"] if each["name"] == volume]
    (tmp_path / "fastlb.toml").write_text(f"worker-urls = '{engine.url}'\ntenants.chat.keys = ['key']")
    flags, env = as_started(pod)
    async with started([flag.replace(mount, str(tmp_path)) for flag in flags], env) as router:
        await router.ready()
        assert [(await router.post("/generate", GENERATE, key)).status for key in (None, bearer("key"))] == [401, 200]


async def test_a_router_with_listed_workers_keys_and_tls_passes_its_probes(cluster, tmp_path):
    engine, authority = await cluster.start(), trustme.CA()
    pod = pod_spec(render(discovery={"enabled": False}, args=["--worker-urls", engine.url], tlsSecret="certificate"))
    [container] = pod["containers"]
    [volume] = [each for each in pod["volumes"] if each.get("secret") == {"secretName": "certificate"}]
    [mount] = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume["name"]]
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    issued.private_key_pem.write_to_path(tmp_path / "tls.key")

    flags, env = as_started(pod, secrets={"fastlb": {"FASTLB_API_KEY": "key"}})
    async with started([flag.replace(mount, str(tmp_path)) for flag in flags], env) as router:
        router.url = (await until(lambda: re.search(r"Listening on (https://\S+)\n", router.output)))[1]
        router.ssl = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        assert (await router.post("/generate", GENERATE)).status == 401
        assert (await router.post("/generate", GENERATE, bearer("key"))).status == 200
        for name in ("startupProbe", "livenessProbe", "readinessProbe"):
            probe = container[name]["httpGet"]
            assert (probe["scheme"], (await router.get(probe["path"])).status) == ("HTTPS", 200)


async def test_replicas_share_their_workers_through_a_store_whose_password_stays_hidden(cluster, tmp_path):
    engine, password = await cluster.start(), "a/b@c#d%41+="
    async with AsyncExitStack() as stack:
        store = stack.enter_context(RedisServer(tmp_path, "--requirepass", password))
        state = {"url": store.url, "passwordSecret": "redis"}
        pod = pod_spec(render(replicas=2, state=state, discovery={"enabled": False}))
        flags, env = as_started(pod, secrets={"redis": {"redis-password": password}})
        first, second = [await stack.enter_async_context(started(flags, env)) for _ in range(2)]
        await first.listening()

        async def adds_the_worker():  # A router listens before it has reached its store.
            return (await first.post("/workers", {"url": engine.url})).status == 202

        await until(adds_the_worker)
        await second.ready()
        assert (await second.post("/generate", GENERATE)).status == 200
        assert password not in Path(f"/proc/{second.process.pid}/cmdline").read_text() + second.output
