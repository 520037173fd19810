"""MiniLB's endpoints, in its shapes but without its silence about failures."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.standin import Hold, Refuse, Stall
from tests.support import STREAMED, is_whole, until


@pytest.fixture
async def fleet(deploy):
    return await deploy(2, 2)


async def test_health_is_an_empty_200_whatever_the_workers_do(pair):
    await pair.decode.kill()
    reply = await pair.get("/health")
    assert (reply.status, reply.body) == (200, b"")


@pytest.mark.parametrize(("method", "path"), [("GET", "/health_generate"), ("POST", "/flush_cache")])
async def test_every_worker_is_called_at_once(fleet, method, path):
    stalls = [engine.inject(Stall(), path) for engine in fleet.engines]
    answer = fleet.request(method, path)
    await until(lambda: all(stall.hit.is_set() for stall in stalls))
    for stall in stalls:
        stall.release()
    assert (await answer).status == 200


@pytest.mark.parametrize("path", ["/health_generate", "/flush_cache"])
async def test_each_failing_worker_is_named_with_its_reason(fleet, path):
    fleet.prefill.inject(Refuse(500, "scheduler is gone"), path, times=None)
    fleet.decode.inject(Refuse(500, "out of memory"), path, times=None)
    reply = await fleet.get(path)
    assert reply.status == (503 if path == "/health_generate" else 500)
    assert all(
        word in reply.text for word in (fleet.prefill.url, fleet.decode.url, "scheduler is gone", "out of memory")
    )


@pytest.mark.parametrize("path", ["/health_generate", "/flush_cache"])
async def test_dead_worker_is_reported(fleet, path):
    await fleet.decode.kill()
    reply = await fleet.get(path)
    assert reply.status >= 500 and fleet.decode.url in reply.text
    assert fleet.decodes[1].url not in reply.text


@pytest.mark.parametrize(("path", "listed"), [("/server_info", "internal_states"), ("/v1/loads", "loads")])
async def test_report_covers_the_workers_that_answer_and_names_the_others(fleet, path, listed):
    whole = (await fleet.get(path)).json
    assert "failed_workers" not in whole
    fleet.prefill.inject(Refuse(500, "scheduler is gone"), path, times=None)
    await fleet.decode.kill()
    reply = await fleet.get(path)
    assert reply.status == 200 and 0 < len(reply.json[listed]) < len(whole[listed])
    assert {each["url"] for each in reply.json["failed_workers"]} == {fleet.prefill.url, fleet.decode.url}


async def test_report_fails_if_no_worker_answers(pair):
    for engine in pair.engines:
        await engine.kill()
    reply = await pair.get("/server_info")
    assert reply.status == 502 and all(engine.url in reply.text for engine in pair.engines)


async def test_models_are_the_union_of_the_workers_lists(deploy, cluster):
    fleet = await deploy(0, 0, [await cluster.start(lora_paths=names) for names in [(), ("a", "b"), ("b", "c"), ()]])
    await fleet.plains[-1].kill()
    for _ in range(3):
        assert [card["id"] for card in (await fleet.get("/v1/models")).json["data"]] == ["standin/model", "a", "b", "c"]


async def test_health_generate_without_workers_fails(deploy):
    assert (await (await deploy(0, 0)).get("/health_generate")).status == 503


@pytest.mark.parametrize("timeout", ["2.5", "0", "1000000"])
async def test_flush_passes_its_timeout_on(fleet, timeout):
    assert (await fleet.post(f"/flush_cache?timeout={timeout}")).status == 200
    assert all(float(each.calls_to("/flush_cache")[0].query["timeout"]) == float(timeout) for each in fleet.engines)


async def test_bare_flush_waits_for_idle_for_under_30_seconds(pair):
    hold = pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    answer = pair.post("/flush_cache")
    (call,) = await until(lambda: pair.decode.calls_to("/flush_cache"))
    assert 0 < float(call.query["timeout"]) < 30
    hold.release()
    assert (await answer).status == 200


async def test_flush_that_a_busy_worker_refuses_is_a_400(pair):
    pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    reply = await pair.post("/flush_cache?timeout=0.01")
    assert reply.status == 400 and "Timed out waiting for idle" in reply.text


@pytest.mark.parametrize("timeout", ["soon", "-1", "nan", "1%0d%0ax:%20y"])
async def test_senseless_flush_timeout_is_a_400(pair, timeout):
    assert (await pair.post(f"/flush_cache?timeout={timeout}")).status == 400


@pytest.mark.parametrize("path", ["/server_info", "/get_server_info"])
async def test_server_info_has_minilbs_shape(deploy, path):
    fleet = await deploy(1, 2, engine={"dp_size": 2})
    info = (await fleet.get(path)).json
    assert [len(info[key]) for key in ("prefill", "decode", "internal_states")] == [1, 2, 4]
    assert {state["disaggregation_mode"] for state in info["internal_states"]} == {"decode"}
    assert info["prefill"][0]["disaggregation_bootstrap_port"] == fleet.prefill.bootstrap_port


async def test_server_info_without_a_decode_has_a_placeholder_state(deploy):
    info = (await (await deploy(1, 0)).get("/server_info")).json
    assert info["internal_states"] == [{"last_gen_throughput": 0.0, "avg_spec_accept_length": None}]


async def test_server_info_of_plain_workers_reads_like_one_servers(deploy):
    info = (await (await deploy(0, 0, 2)).get("/server_info")).json
    assert info["model_path"] == "standin/model"
    assert info["internal_states"][0]["effective_max_running_requests_per_dp"] == 64


@pytest.mark.parametrize("path", ["/model_info", "/get_model_info", "/v1/models", "/v1/models/standin/model"])
async def test_model_description_is_a_workers(deploy, reference, path):
    fleet = await deploy(2, 1)
    await fleet.prefill.kill()
    for _ in range(3):
        got, expected = (await fleet.get(path)).json, (await reference.get(path)).json
        assert got | {"disaggregation_mode": None} == expected | {"disaggregation_mode": None}


async def test_unknown_model_keeps_the_workers_404(pair):
    reply = await pair.get("/v1/models/other/model")
    assert (reply.status, reply.json["error"]["code"]) == (404, "model_not_found")


@pytest.mark.parametrize("path", ["/model_info", "/v1/models"])
async def test_model_description_without_workers_is_a_503(deploy, path):
    assert (await (await deploy(0, 0)).get(path)).status == 503


async def test_engine_metrics_are_joined_and_labelled(fleet):
    await fleet.decode.kill()
    families = list(text_string_to_metric_families((await fleet.get("/engine_metrics")).text))
    assert sorted(family.name for family in families) == ["process_open_fds", "sglang:num_running_reqs"]
    for family in families:
        labelled = sorted(sample.labels["worker_addr"] for sample in family.samples)
        assert labelled == sorted(engine.url for engine in fleet.engines if engine.alive)


async def test_loads_of_every_rank_in_one_servers_shape(deploy):
    fleet = await deploy(0, 0, 2, engine={"dp_size": 2})
    assert [load["num_running_reqs"] for load in (await fleet.get("/v1/loads")).json["loads"]] == [0] * 4


@pytest.mark.parametrize("path", ["/ping", "/ready"])
async def test_engines_probe_routes(deploy, path):
    routers = await deploy(), await deploy(0, 0)
    assert [reply.status for reply in await asyncio.gather(*(each.get(path) for each in routers))] == [200, 503]


async def test_old_workers_are_read_by_the_old_names(deploy):
    pair = await deploy(engine={"version": "0.5.0"})
    assert is_whole(await pair.generate())
    assert (await pair.get("/model_info")).json["model_path"] == "standin/model"
    assert (await pair.get("/server_info")).json["decode"][0]["version"] == "0.5.0"


async def test_model_info_that_the_workers_fail_is_a_502(pair):
    for engine in pair.engines:
        engine.inject(Refuse(500), "/model_info", times=None)
    assert (await pair.get("/model_info")).status == 502


async def test_old_get_load_counts_the_requests(pair):
    pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    assert (await pair.get("/get_load")).json == {"load": 1}


async def test_loads_in_prometheus_format(pair):
    text = (await pair.get("/v1/loads?format=prometheus")).text
    assert all(f'worker_addr="{engine.url}"' in text for engine in pair.engines)


async def test_client_that_leaves_closes_the_calls_made_for_it(pair):
    stall = pair.decode.inject(Stall(), "/health_generate")
    answer = pair.get("/health_generate")
    await stall.hit.wait()
    answer.cancel()
    await until(lambda: pair.decode.calls_to("/health_generate")[0].closed)
