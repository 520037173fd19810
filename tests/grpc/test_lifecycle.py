"""Aborts, failures, deaths and restarts, and what workers say about themselves."""

import asyncio
import gc
import os

import pytest
from grpc import StatusCode

from fastlb.http.client import ClientConnection
from tests.support import stays_pending, until

from .scheduler import ANSWER
from .vocabulary import ids

BODY = {"text": "ab"}
STREAM = BODY | {"stream": True}


def open_sockets():
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return sum(os.path.realpath(path).rpartition("/")[2].startswith("socket:") for path in paths)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_aborts_every_sample(front, stream):
    front.worker.stall_after = 1
    body = {"text": ["a", "b"], "sampling_params": {"n": 2}, "stream": stream}
    connection = await front.send("/generate", body)
    await until(lambda: len(front.worker.running) == 4)
    connection.close()
    await until(lambda: len(front.worker.aborted) == 4 and not front.worker.running)


async def test_finished_requests_need_no_abort(plain):
    await plain.events("/generate", BODY)
    await plain.get("/health_generate")
    assert not plain.worker.aborted


async def test_an_abort_ends_only_that_request_and_keeps_its_output(front):
    front.worker.stall_after = 3
    doomed = await front.stream("/generate", STREAM | {"rid": "job"}, events=3)
    other = await front.stream("/generate", STREAM | {"rid": "job-2"}, events=3)
    assert (await front.post("/abort_request", {"rid": "job"})).status == 200
    *_, last, done = (await doomed.read()).events
    assert (last["text"], last["meta_info"]["finish_reason"]["type"], done) == ("Hé", "abort", "[DONE]")
    front.worker.go_on.set()
    assert (await other.read()).events[-2]["text"] == ANSWER


async def test_abort_all(plain):
    plain.worker.stall_after = 0
    asked = plain.post("/v1/completions", {"prompt": ["a", "b"]})
    await until(lambda: len(plain.worker.running) == 2)
    await plain.post("/abort_request", {"abort_all": True})
    assert [choice["finish_reason"] for choice in (await asked).json["choices"]] == ["abort"] * 2


@pytest.mark.parametrize(
    ("code", "status", "retried"),
    [
        (StatusCode.INVALID_ARGUMENT, 400, False),
        (StatusCode.FAILED_PRECONDITION, 400, False),
        (StatusCode.NOT_FOUND, 404, False),
        (StatusCode.RESOURCE_EXHAUSTED, 429, True),
        (StatusCode.INTERNAL, 500, True),
        (StatusCode.UNAVAILABLE, 503, True),
        (StatusCode.DEADLINE_EXCEEDED, 504, True),
    ],
)
async def test_statuses(start, code, status, retried):
    front = await start(options={"retry_max_retries": 2})
    front.worker.failure = (0, code)
    reply = await front.post("/generate", STREAM)
    assert (reply.status, reply.json["error"]["message"]) == (status, "as planned")
    assert (len(front.worker.requests) > 1) == retried


async def test_a_failure_in_a_stream_is_its_last_event(front):
    front.worker.failure = (1, StatusCode.INTERNAL)
    reply = await front.post("/v1/completions", {"prompt": "a", "stream": True})
    error = reply.events[-2]["error"]
    assert (error["code"], error["message"], reply.events[-1]) == (500, "as planned", "[DONE]")


async def test_a_failed_prefill_is_retried_on_another_in_a_new_room(start):
    front = await start("prefill", "prefill", "decode", options={"policy": "round_robin"})
    broken = front.schedulers[0]
    broken.failure, front.worker.stall_after = (0, StatusCode.INTERNAL), 0
    asked = [front.post("/generate", BODY) for _ in range(2)]
    await until(lambda: len(front.schedulers[1].requests) == 2 and broken.requests)
    front.worker.go_on.set()
    assert [(await each).json["text"] for each in asked] == [ANSWER] * 2
    rooms = [call.disaggregated_params.bootstrap_room for call in front.worker.requests]
    assert len(rooms) == len(set(rooms)) > 2


async def test_a_death_and_a_restart_are_noticed(plain):
    worker = plain.worker
    worker.stall_after = 1
    reply = await plain.stream("/generate", STREAM)
    await worker.stop()
    assert "error" in str((await reply.read()).events[-2:])
    await plain.healthy_workers_become(0)

    worker.stall_after, worker.model = None, {"weight_version": "second"}
    worker.running.clear()
    await worker.start()
    await plain.healthy_workers_become(1)
    assert (await plain.json("/generate", BODY))["meta_info"]["weight_version"] == "second"


async def test_a_worker_that_stops_gracefully_finishes_its_streams(plain):
    plain.worker.stall_after = 1
    reply = await plain.stream("/generate", STREAM)
    stopping = asyncio.create_task(plain.worker.stop(grace=30))
    await plain.healthy_workers_become(0)
    plain.worker.go_on.set()
    assert (await reply.read()).events[-2]["text"] == ANSWER
    await stopping


async def test_a_removed_worker_keeps_no_socket(start):
    front = await start(options={"worker_urls": []}, wait=False)
    gc.collect()
    before = open_sockets()
    assert (await front.post("/workers", {"url": front.worker.url})).status == 202
    await front.healthy_workers_become(1)
    await front.json("/generate", BODY)
    assert open_sockets() > before
    [worker] = (await front.get("/workers")).json["workers"]
    await front.delete(f"/workers/{worker['id']}")
    await until(lambda: open_sockets() <= before)


async def test_a_slow_reader_holds_the_stream_back(plain):
    """Its events would add up to gigabytes, since each repeats all earlier ones."""
    plain.worker.output = ids("a") * 4000
    body = STREAM | {"sampling_params": {"max_new_tokens": 4000}, "return_logprob": True, "top_logprobs_num": 250}
    connection = await plain.send("/generate", body)
    await until(lambda: plain.worker.sent)
    sent = 0
    while sent != plain.worker.sent:
        sent = plain.worker.sent
        assert await stays_pending(asyncio.Future())
    connections = [each for each in gc.get_objects() if issubclass(type(each), ClientConnection)]
    assert sum(each.transport.get_write_buffer_size() for each in connections) < 2**22
    connection.close()


async def test_information(plain):
    info = (await plain.get("/server_info")).json
    expected = {"version": "0.5.23", "served_model_name": "tiny", "random_seed": 7, "max_total_num_tokens": 9000}
    assert info.items() >= expected.items() and isinstance(info["dp_size"], int)
    assert info["internal_states"][0]["last_gen_throughput"] == 2.5
    assert "hush" not in str(info)
    assert (await plain.get("/model_info")).json["model_path"] == "tiny"
    [card] = (await plain.get("/v1/models")).json["data"]
    assert card["id"] == "tiny" and (await plain.get("/v1/models/tiny")).json == card
    assert (await plain.get("/v1/models/other")).status == 404
    assert (await plain.get("/v1/loads")).json["loads"][0]["num_running_reqs"] == 0


async def test_what_the_router_polls_is_answered_as_by_an_http_worker(start):
    front = await start("prefill", "decode", model={"weight_version": "step-7"})
    for worker in (await front.get("/workers")).json["workers"]:
        base = f"/workers/{worker['id']}"
        assert (await front.get(f"{base}/ready")).status == 200
        expected = {"model_path": "tiny", "weight_version": "step-7", "disaggregation_mode": worker["worker_type"]}
        assert (await front.get(f"{base}/model_info")).json.items() >= expected.items()
        loads = (await front.get(f"{base}/v1/loads?include=core")).json
        assert loads["process_start_time"] > 0 and loads["loads"][0]["num_running_reqs"] == 0
    assert not any(each.requests for each in front.schedulers)


@pytest.mark.parametrize("path", ["/begin_weight_update", "/end_weight_update"])
async def test_a_weight_update_session_is_refused_and_holds_nothing(front, path):
    reply = await front.post(path, {})
    assert reply.status == 400 and f"gRPC workers do not serve {path}" in reply.text
    await front.json("/generate", BODY)


async def test_health_is_the_schedulers(start):
    front = await start(options={"health_check_interval_secs": 0.02})
    assert (await front.get("/health_generate")).status == 200
    front.worker.healthy = False
    assert (await front.get("/health_generate")).status == 503
    await front.healthy_workers_become(0)


async def test_flush(front):
    assert (await front.post("/flush_cache?timeout=1.5")).status == 200
    assert [each.flushes for each in front.schedulers] == [[1.5]] * len(front.schedulers)
    front.worker.stall_after = 1
    reply = await front.stream("/generate", STREAM)
    assert (await front.post("/flush_cache")).status == 400
    reply.close()


async def test_a_refused_pause_holds_nothing(plain):
    assert "do not serve" in (await plain.post("/pause_generation", {})).text
    await plain.json("/generate", BODY)


async def test_streams_that_share_turns_of_the_loop_keep_every_event_in_its_place(plain):
    async def client(prompts):
        for _ in range(40):
            events = await asyncio.wait_for(plain.events("/generate", {"text": ["a"] * prompts}), 20)
            for index in range(prompts):
                texts = [event["text"] for event in events if event["index"] == index]
                assert texts == sorted(texts) and texts[-1] == ANSWER

    await asyncio.gather(client(1), client(2))
