import asyncio

import pytest

from tests.standin import FailInside, Hold, Refuse, Stall
from tests.support import BODIES, GENERATE, STREAMED, sampling, stays_pending, until


@pytest.fixture
async def pair(deploy):
    return await deploy(prometheus_port=0)


async def test_metrics_are_off_unless_a_port_is_given(deploy):
    assert (await deploy()).router.metrics_url is None


async def test_prometheus_host(deploy):
    pair = await deploy(prometheus_port=0, prometheus_host="::1")
    assert pair.router.metrics_url.startswith("http://[::1]:") and await pair.samples()


async def test_requests_are_counted_under_the_peers_names(pair):
    await pair.generate()
    await pair.generate(stream=True)
    await pair.post("/generate", b"{bad")
    route = {"method": "POST", "path": "/generate"}
    assert await pair.metric("smg_http_requests_total", **route) == 3
    assert await pair.metric("smg_http_request_duration_seconds_count", **route) == 3
    assert [await pair.metric("smg_http_responses_total", status_code=code) for code in ("200", "400")] == [2, 1]
    assert await pair.metric("smg_worker_selection_total", worker_type="prefill", policy="cache_aware") == 2


async def test_worker_gauges(deploy):
    fleet = await deploy(1, 2, prometheus_port=0)
    dead, alive = fleet.decodes
    await dead.kill()
    await fleet.health_becomes(dead, False)
    alive.inject(Hold(after=3))
    await fleet.stream("/generate", STREAMED)
    assert [await fleet.metric("smg_worker_health", worker=each.url) for each in (dead, alive)] == [0, 1]
    assert await fleet.metric("smg_worker_requests_active", worker=alive.url) == 1
    assert await fleet.metric("smg_worker_pool_size", worker_type="decode") == 2


async def test_removed_worker_leaves_the_metrics(pair):
    await pair.generate()
    await pair.remove(pair.decode)
    assert pair.decode.url not in str(await pair.samples())


async def test_time_to_first_token_is_taken_at_the_first_event(pair):
    waiting, _ = pair.prefill.inject(Hold()), pair.decode.inject(Hold(after=3))
    connection = await pair.send("/generate", STREAMED)
    await waiting.hit.wait()
    await asyncio.sleep(0.05)
    waiting.release()
    await connection.head()
    assert await pair.metric("fastlb_time_to_first_token_seconds_count") == 1
    assert await pair.metric("fastlb_time_to_first_token_seconds_sum") > 0.04


async def test_queue_wait(deploy):
    pair = await deploy(prometheus_port=0, max_concurrent_requests=1)
    hold = pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    queued = pair.generate()
    await until(lambda: pair.metric("fastlb_requests_queued"))
    assert await stays_pending(queued) and await pair.metric("fastlb_waiting", wait="queue") == 1
    hold.release()
    await queued
    assert await pair.metric("fastlb_queue_wait_seconds_sum", wait="queue") > 0.05


async def test_retries_and_endings_by_cause(pair):
    pair.decode.inject(Refuse(503), times=2)
    await pair.generate()
    pair.decode.inject(Hold(after=3))
    (await pair.stream("/generate", STREAMED)).close()
    await pair.settled()
    assert await pair.metric("fastlb_retries_total") == 2
    assert await pair.metric("fastlb_endings_total", cause="client_left", phase="stream") == 1


async def test_duration_buckets(deploy):
    pair = await deploy(prometheus_port=0, prometheus_duration_buckets=[77, 1e-9])
    await pair.generate()
    name = "smg_http_request_duration_seconds_bucket"
    buckets = {float(each.labels["le"]): each.value for each in await pair.samples() if each.name == name}
    assert buckets == {1e-9: 0, 77: 1, float("inf"): 1}


async def test_clients_text_makes_no_label(pair):
    for method, path in [("GET", '/forged"}'), ("GET", "/v1/models/forged"), ("PROPFIND", "/generate?forged")]:
        await pair.request(method, path, None, {"x-request-id": "forged"})
    await pair.post("/generate", {**GENERATE, "model": "forged"})
    assert not [sample for sample in await pair.samples() if "forged" in str(sample) or "PROPFIND" in str(sample)]


async def test_waiting_for_a_worker_that_is_being_read_is_no_retry(pair):
    stall = pair.decode.inject(Stall(), "/v1/loads", times=None)
    for connection in list(pair.decode.connections):
        connection.reset()
    await stall.hit.wait()
    answer = pair.generate()
    assert await stays_pending(answer)
    stall.release()
    assert (await answer).status == 200 and await pair.metric("fastlb_retries_total") == 0


@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions"])
async def test_error_event_in_one_of_several_samples_is_counted_as_a_failure(deploy, path):
    pair = await deploy(prometheus_port=0, engine={"token_delay": 0.01})
    pair.decode.inject(FailInside(after=4))
    await pair.post(path, BODIES[path] | {"stream": True, "n": 2} | sampling(n=2))
    assert await pair.metric("fastlb_endings_total", cause="worker_failed", phase="stream") == 1


# sglang-router 0.3.2 gives these labels to a /generate on a pair, but takes the model from the request.
ROUTED = {"router_type": "http", "backend_type": "pd", "connection_mode": "http", "model": "standin/model"}
PEERS_LABELS = {
    "smg_router_requests_total": {*ROUTED, "endpoint", "streaming"},
    "smg_router_request_duration_seconds_count": {*ROUTED, "endpoint"},
    "smg_router_request_errors_total": {*ROUTED, "endpoint", "error_type"},
    "smg_worker_retries_total": {"worker_type", "endpoint"},
    "smg_worker_retries_exhausted_total": {"worker_type", "endpoint"},
    "smg_worker_cb_transitions_total": {"worker", "from", "to"},
    "smg_worker_health_checks_total": {"worker_type", "result"},
    "smg_worker_pool_size": {"worker_type", "connection_mode", "model"},
    "smg_worker_selection_total": {"worker_type", "connection_mode", "model", "policy"},
    "smg_http_rate_limit_total": {"result"},
}


async def test_labels_are_the_peers(pair):
    pair.decode.inject(Refuse(400))
    await pair.generate()
    assert {each.name: {*each.labels} for each in await pair.samples() if each.name in PEERS_LABELS} == PEERS_LABELS


async def test_generation_is_counted_by_endpoint_and_timed_only_if_it_completes(pair):
    await pair.generate()
    await pair.request("PUT", "/generate", STREAMED)
    await pair.post("/v1/chat/completions", BODIES["/v1/chat/completions"])
    pair.decode.inject(Refuse(400))
    await pair.generate()
    await pair.get("/health")
    generate = ROUTED | {"endpoint": "generate"}
    assert await pair.metric("smg_router_requests_total") == 4
    assert await pair.metric("smg_router_requests_total", **generate, streaming="false") == 2
    assert await pair.metric("smg_router_requests_total", **ROUTED, endpoint="chat") == 1
    assert await pair.metric("smg_router_request_duration_seconds_count", **generate) == 2
    assert await pair.metric("smg_router_request_errors_total", **generate, error_type="validation_error") == 1


async def test_retries_count_under_the_role_that_failed(deploy):
    pair = await deploy(prometheus_port=0, retry_max_retries=3)
    pair.prefill.inject(Refuse(500), times=3)
    assert (await pair.generate()).status == 500
    for name, count in [("smg_worker_retries_total", 2), ("smg_worker_retries_exhausted_total", 1)]:
        assert await pair.metric(name, worker_type="prefill", endpoint="generate") == count == await pair.metric(name)


async def test_breakers_transitions_and_why_a_worker_is_out(deploy):
    breaker = {"cb_failure_threshold": 2, "cb_success_threshold": 1, "cb_timeout_duration_secs": 600}
    fleet = await deploy(0, 0, 2, prometheus_port=0, policy="round_robin", **breaker)
    sick, dead = fleet.plains
    sick.inject(Refuse(500), times=2)
    await fleet.share(sick, 8)
    assert await fleet.metric("fastlb_worker_out", worker=sick.url, reason="failing") == 1
    assert [await fleet.metric("fastlb_workers", state=state) for state in ("serving", "failing")] == [1, 1]
    await dead.kill()
    await until(lambda: fleet.metric("fastlb_workers", worker_type="regular", state="down"))
    await fleet.share(sick, 2)
    transitions = [each for each in await fleet.samples() if each.name == "smg_worker_cb_transitions_total"]
    assert {tuple(each.labels[name] for name in ("worker", "from", "to")): each.value for each in transitions} == {
        (sick.url, "closed", "open"): 1,
        (sick.url, "open", "half_open"): 1,
        (sick.url, "half_open", "closed"): 1,
        (dead.url, "closed", "open"): 0,
    }


async def test_health_checks_are_counted_and_outlive_their_worker(deploy):
    pair = await deploy(prometheus_port=0, health_check_interval_secs=0.02)
    pair.decode.inject(Refuse(500), "/health", times=2)

    async def failures():
        return await pair.metric("smg_worker_health_checks_total", worker_type="decode", result="failure") == 2

    await until(failures)
    await until(lambda: pair.metric("smg_worker_health_checks_total", worker_type="prefill", result="success"))
    await pair.remove(pair.decode)
    assert await failures()


async def test_admission_counts_each_request_once(deploy):
    pair = await deploy(prometheus_port=0, max_concurrent_requests=1, queue_size=1, queue_timeout_secs=0.3)
    pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED | sampling(n=2))
    assert [reply.status for reply in await asyncio.gather(pair.generate(), pair.generate())] == [429, 429]
    assert [await pair.metric("smg_http_rate_limit_total", result=each) for each in ("allowed", "rejected")] == [1, 2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/generate", "/v1/chat/completions"])
async def test_hit_rate_is_what_prefill_reports(pair, path, stream):
    text = "word " * 200
    body = {"text": text} if path == "/generate" else {"model": "m", "messages": [{"role": "user", "content": text}]}
    await pair.post(path, body | {"stream": stream})
    await pair.settled()
    tokens = await pair.metric("fastlb_prompt_tokens_total")
    assert tokens >= 200 and await pair.metric("fastlb_cached_tokens_total") == 0
    await pair.post(path, body | {"stream": stream})
    await pair.settled()
    assert await pair.metric("fastlb_prompt_tokens_total") == 2 * tokens
    assert 0.9 * tokens < await pair.metric("fastlb_cached_tokens_total") <= tokens


async def test_backlog_grows_where_requests_wait(brisk, pair):
    backlogs = {each.labels["role"]: each.value for each in await pair.samples() if "backlog" in each.name}
    assert backlogs == {"prefill": 0, "decode": 0, "regular": 0}
    hold, pair.decode.extra_load = pair.decode.inject(Hold()), {"num_waiting_reqs": 1}
    answer = pair.generate()
    await until(lambda: pair.metric("fastlb_backlog_seconds", role="decode"))
    hold.release()
    await answer


async def test_wait_for_decodes_memory_is_decodes_backlog_and_an_idle_replica_has_none(brisk, deploy):
    busy = await deploy(prometheus_port=0)
    idle = await deploy(busy.prefills, busy.decodes, prometheus_port=0)
    holds = [engine.inject(Hold(), times=None) for engine in busy.engines]
    busy.prefill.extra_load = {"num_waiting_reqs": 4, "disaggregation": {"prefill_bootstrap_queue_reqs": 4}}
    busy.decode.extra_load = {"num_running_reqs": 4, "num_waiting_reqs": 4}
    answers = [busy.generate() for _ in range(8)]
    await until(lambda: busy.metric("fastlb_backlog_seconds", role="decode"))
    assert await busy.metric("fastlb_backlog_seconds", role="decode") < 30
    assert await busy.metric("fastlb_backlog_seconds", role="prefill") == 0
    assert await idle.metric("fastlb_backlog_seconds") == 0
    for hold in holds:
        hold.release()
    await asyncio.gather(*answers)
