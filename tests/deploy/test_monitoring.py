"""The dashboard and the alerts, on a real Prometheus that scrapes a router under load."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
import yaml

from perf.process import free_port
from tests.standin import Cut, Refuse
from tests.support import CHAT, GENERATE, STREAMED
from tests.support.redis import RedisServer

from .chart import CHART, render, the
from .prometheus import LABELS, Prometheus, eventually

pytestmark = pytest.mark.timeout(200)

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
ALERTS = CHART / "files/alerts.yaml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
SELECTOR = r"\w+{[^}]*}"
VARIABLES = {"$namespace": ".*", "$model": ".*", "$job": LABELS["job"], "$__rate_interval": "5s"}
TARGETS = [(panel["title"], target) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


def filled_in(query):
    return re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], query)


@asynccontextmanager
async def load(router):
    """Ten requests a second, whether or not earlier ones are answered."""

    async def send():
        for _ in range(1000):
            router.post("/generate", GENERATE)
            router.post("/generate", STREAMED)
            await asyncio.sleep(0.2)

    task = asyncio.create_task(send())
    try:
        yield
    finally:
        task.cancel()


def rule_files(folder):
    """The alerts as they are shipped, and as the chart renders them."""
    of_release = folder / "alerts.yaml"
    of_release.write_text(yaml.safe_dump(the("PrometheusRule", render(alerts={"enabled": True}))["spec"]))
    return [ALERTS, of_release]


async def alerts_become(prometheus, *names):
    """Both rule files must raise exactly these alerts. Returns their summaries."""
    alerts = []

    async def match():
        alerts[:] = await prometheus.alerts()
        raised = [alert["labels"]["alertname"] for alert in alerts]
        return set(raised) == set(names) and all(raised.count(name) >= 2 for name in names)

    try:
        await eventually(match)
    except AssertionError:
        pytest.fail(f"expected {names}, but Prometheus has {alerts}")
    return {alert["annotations"]["summary"] for alert in alerts}


@pytest.fixture
def store(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


async def test_each_trouble_raises_its_alert_and_every_query_has_data(store, deploy, tmp_path):
    (config := tmp_path / "fastlb.toml").touch()
    engine = {"token_delay": 0.005, "extra_load": {"max_total_num_tokens": 1000, "num_used_tokens": 420}}
    router = await deploy(1, 3, enable_igw=True, config=str(config), prometheus_port=0, state=store.url, engine=engine)
    async with Prometheus.run(tmp_path, router.router.metrics_url, rule_files(tmp_path)) as prometheus, load(router):
        # Neither a retry that succeeds nor a cordon is trouble.
        router.decode.inject(Refuse(500))
        await router.cordon(router.decodes[2])
        await eventually(lambda: prometheus.series("rate(smg_router_request_duration_seconds_count[5s]) > 0"))
        await alerts_become(prometheus)

        assert (await router.post("/pause_generation", {})).status == 200
        [summary] = await alerts_become(prometheus, "FastlbRequestsWait")
        assert "wait=hold" in summary
        assert (await router.post("/continue_generation", {})).status == 200

        await router.decodes[0].kill()
        assert await alerts_become(prometheus, "FastlbWorkerOut") == {f"{router.decodes[0].url} gets no requests."}

        await router.decodes[1].kill()
        store.kill()
        config.write_text("prot = 1")
        troubles = ("WorkerOut", "CannotServe", "RequestsFail", "StoreAway", "ConfigMistake")
        await alerts_become(prometheus, *(f"Fastlb{each}" for each in troubles))

        await check_queries(prometheus)
        await check_legends_and_variables(prometheus)
        [(_, hit_rates)] = await prometheus.series(filled_in(dict(TARGETS)["Cache hit rate"]["expr"]))
        assert 0.5 < max(hit_rates) <= 1  # Every request has the same prompt.


async def test_a_router_that_is_gone_raises_its_alert(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    async with Prometheus.run(tmp_path, f"http://{address}", rule_files(tmp_path)) as prometheus:
        assert f"{address} does not answer." in await alerts_become(prometheus, "FastlbRouterAway", "FastlbCannotServe")


async def test_the_numbers_are_those_of_what_the_sdks_did(deploy, brisk, tmp_path):
    """Each role is given a known load, and each kind of ending happens for the first time after the first scrape."""
    load = {"max_total_num_tokens": 1000, "num_used_tokens": 420, "total_prefill_busy_us": 0}
    router = await deploy(prometheus_port=0, engine={"token_delay": 0.022, "extra_load": load, "context_length": 200})
    roles = {role: {"target": {"name": role}, "max": 4} for role in ("prefill", "decode")}
    scalers = [
        each for each in render(autoscaling={"prometheus": "http://p", "roles": roles}) if "keda" in each["apiVersion"]
    ]
    async with (
        Prometheus.run(tmp_path, router.router.metrics_url, []) as prometheus,
        openai.AsyncOpenAI(base_url=router.url + "/v1", api_key="none") as chats,
        anthropic.AsyncAnthropic(base_url=router.url, api_key="none") as messages,
    ):

        async def chat():
            return [each async for each in await chats.chat.completions.create(**CHAT, max_tokens=8, stream=True)]

        async def now(query):
            [found] = (await prometheus.get("query", query=filled_in(query)))["result"]
            return float(found["value"][1])

        def rise(series):
            return now(f"sum(max_over_time({series}[1h]) - min_over_time({series}[1h]))")

        await eventually(lambda: prometheus.series("fastlb_ready == 1"))
        assert (await messages.messages.create(**CHAT, max_tokens=1))._request_id
        await asyncio.gather(*(chat() for _ in range(30)))
        router.decode.inject(Cut(after=3))
        with pytest.raises(openai.APIError):
            await chat()
        with pytest.raises(anthropic.APIStatusError):
            async for _ in await messages.messages.create(**CHAT, system="long " * 99, max_tokens=8, stream=True):
                pass
        await eventually(
            lambda: prometheus.series('smg_router_request_errors_total{error_type="validation_error"} > 0')
        )

        assert await rise('smg_router_request_errors_total{error_type="validation_error"}') == 1
        assert await rise('smg_router_request_errors_total{error_type!="validation_error"}') == 1
        assert await rise('fastlb_endings_total{cause="worker_failed"}') == 1
        assert await rise('fastlb_endings_total{cause="completed", phase!="control"}') == 31
        assert await rise("smg_router_requests_total") == 33 and await rise("fastlb_output_tokens_total") == 30 * 8 + 1
        assert await rise("fastlb_time_between_tokens_seconds_count") == 30
        assert await now("fastlb_time_between_tokens_seconds_sum") > 0
        assert await now(dict(TARGETS)["Failed"]["expr"].replace("$__rate_interval", "1h")) > 0
        queries = [trigger["metadata"]["query"] for each in scalers for trigger in each["spec"]["triggers"]]
        decode_backlog, decode_busy, _, prefill_busy = [await now(each) for each in queries]
        assert (decode_backlog, decode_busy, prefill_busy) == (0, pytest.approx(0.42), 0)


async def check_queries(prometheus):
    queries = [filled_in(target["expr"]) for _, target in TARGETS]
    queries += [rule["expr"] for rule in RULES if rule["alert"] != "FastlbRouterAway"]  # This router is still there.
    # Each selector is also run alone, since an `or` would hide one that matches nothing.
    selectors = {selector for query in queries for selector in re.findall(SELECTOR, query)}
    assert [query for query in [*queries, *selectors] if not await prometheus.series(query)] == []


async def check_legends_and_variables(prometheus):
    for title, target in TARGETS:
        for labels, _ in await prometheus.series(filled_in(target["expr"])):
            assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= labels.keys(), title
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled_in(variable["query"])).groups()
        expected = (LABELS | {"model": "standin/model"})[variable["name"]]
        assert await prometheus.get(f"label/{label}/values", **{"match[]": selector}) == [expected]


def test_a_releases_alerts_watch_only_its_own_routers():
    [group] = the("PrometheusRule", render("blue", alerts={"enabled": True}))["spec"]["groups"]
    selectors = [found for rule in group["rules"] for found in re.findall(SELECTOR, rule["expr"])]
    assert selectors and all('{namespace="serving", job="blue-fastlb"' in each for each in selectors)


def test_grafana_gets_the_dashboard_whole():
    config = the("ConfigMap", render(dashboard={"enabled": True}))
    assert config["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert json.loads(config["data"]["fastlb.json"]) == DASHBOARD
