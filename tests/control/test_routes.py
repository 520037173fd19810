"""Every other route of an SGLang server: one worker, sticky, every worker, or one named worker."""

import pytest

from fastlb.protocol.routes import ROUTES
from tests.standin import Hold, Refuse, Stall
from tests.standin.routes import ANY_ROLE_ROUTES, SCORING_ROUTES, TEXT_ROUTES, UNPAIRED_ROUTES
from tests.support import GENERATE, STREAMED, error_message, is_whole, until

READ_ONLY = {"/api/tags", "/get_hicache_l3_cache_layout", "/openapi.json", "/docs", "/redoc", "/list_external_corpora"}
ONE_OF_ANY = sorted({*ANY_ROLE_ROUTES, "/get_weights_by_name", "/list_external_corpora"})
TO_ALL = [
    *(("POST", path) for path in sorted(TEXT_ROUTES)),
    *(
        ("POST", path)
        for path in ("/configure_logging", "/slow_down", "/add_external_corpus", "/remove_external_corpus")
    ),
    *((method, "/hicache/storage-backend") for method in ("PUT", "DELETE")),
    *((method, "/unified-cache/external-linker") for method in ("PUT", "DELETE")),
    ("GET", "/start_profile"),
]
NAMED_ONLY = [
    *("/update_weights_from_tensor", "/update_weights_from_ipc", "/load_lora_adapter_from_tensors"),
    *("/plugin_weight_update", "/checkpoint/prepare", "/checkpoint/restore", "/scale_elastic_ep"),
    *("/init_weights_send_group_for_remote_instance", "/send_weights_to_remote_instance"),
]
BODY = {"input": "hello"}


def call(router, path):
    return router.get(path) if path in READ_ONLY else router.post(path, BODY)


def called(router, path):
    return [engine for engine in router.engines for _ in engine.calls_to(path)]


async def through(router, engine, path):
    return f"/workers/{(await router.worker(engine))['id']}{path}"


@pytest.mark.parametrize("path", sorted(UNPAIRED_ROUTES))
async def test_route_that_pairs_cannot_serve_goes_to_a_plain_worker(deploy, path):
    fleet = await deploy(1, 1, 1)
    assert (await fleet.post(path, BODY)).json["served_by"] == fleet.plain.url
    assert fleet.plain.calls_to(path)[0].json == BODY


@pytest.mark.parametrize("path", sorted(UNPAIRED_ROUTES - SCORING_ROUTES))
async def test_without_a_plain_worker_the_error_says_so(pair, path):
    reply = await pair.post(path, BODY)
    assert reply.status == 400 and "plain" in reply.text


@pytest.mark.parametrize("path", sorted(SCORING_ROUTES))
async def test_without_a_plain_worker_prefill_scores_alone(pair, path):
    assert (await pair.post(path, BODY)).json["served_by"] == pair.prefill.url


async def test_invocations_with_input_are_embeddings(deploy):
    fleet = await deploy(1, 1, 1)
    assert (await fleet.post("/invocations", BODY)).json["served_by"] == fleet.plain.url


async def test_generation_goes_to_the_pair_and_not_to_the_plain_worker_beside_it(deploy):
    fleet = await deploy(1, 1, 1)
    for _ in range(4):
        assert is_whole(await fleet.generate())
    assert not fleet.plain.generations


@pytest.mark.parametrize("path", ["/v1/audio/transcriptions", "/generate_from_file"])
async def test_upload_is_passed_on_as_it_is(deploy, path):
    router, body = await deploy(0, 0, 1), b"--edge\r\n\r\n\xff\x00\r\n--edge--\r\n"
    assert (await router.post(path, body, {"content-type": "multipart/form-data; boundary=edge"})).status == 200
    (got,) = router.plain.calls_to(path)
    assert (got.body, got.headers["content-type"]) == (body, "multipart/form-data; boundary=edge")


async def test_ollama_stream_arrives_line_by_line(deploy):
    class Lines(Stall):
        async def on_request(self, call):
            call.start_stream("application/x-ndjson")
            await call.write(b'{"done":false}\n')
            await self.wait()
            await call.write(b'{"done":true}\n')
            call.end()
            return True

    router = await deploy(0, 0, 1)
    lines = router.plain.inject(Lines(), "/api/generate")
    reply = await (await router.send("/api/generate", {"prompt": "hi"})).head()
    assert (await reply.connection.next_event()).data == b'{"done":false}\n'
    lines.release()
    assert (await reply.read()).body == b'{"done":true}\n'


@pytest.mark.parametrize("path", ONE_OF_ANY)
async def test_route_without_generation_goes_to_one_worker_of_any_role(pair, path):
    assert (await call(pair, path)).json["path"] == path
    assert len(called(pair, path)) == 1


@pytest.mark.parametrize("path", ["/tokenize", "/v1/embeddings"])
async def test_one_worker_route_survives_a_dead_worker(deploy, path):
    fleet = await deploy(0, 0, 2)
    await fleet.plain.kill()
    for _ in range(4):
        assert (await fleet.post(path, BODY)).status == 200


async def test_websocket_is_refused_clearly(deploy):
    router = await deploy(0, 0, 1)
    reply = await router.get("/v1/realtime", {"connection": "Upgrade", "upgrade": "websocket"})
    assert reply.status == 501 and "websocket" in reply.text.lower()


@pytest.mark.parametrize(("method", "path"), TO_ALL)
async def test_fan_out_reaches_every_worker_and_answers_like_one(deploy, reference, method, path):
    fleet = await deploy(1, 1, 1)
    reply, expected = await fleet.request(method, path, BODY), await reference.request(method, path, BODY)
    assert called(fleet, path) == fleet.engines
    assert all((got.method, got.json) == (method, BODY) for each in fleet.engines for got in each.calls_to(path))
    assert (reply.status, reply.headers["content-type"]) == (200, expected.headers["content-type"])
    assert reply.body == expected.body if path in TEXT_ROUTES else reply.json.keys() == expected.json.keys()


async def test_fan_out_passes_its_query_on(pair):
    await pair.post("/set_trace_level?level=2")
    assert [each.calls_to("/set_trace_level")[0].query for each in pair.engines] == [{"level": "2"}] * 2


async def test_fan_out_failure_names_each_worker_that_failed_and_why(deploy):
    fleet = await deploy(2, 2)
    fleet.prefill.inject(Refuse(400, {"success": False, "message": "no such corpus"}), "/remove_external_corpus")
    await fleet.decode.kill()
    reply = await fleet.post("/remove_external_corpus", BODY)
    assert reply.status == 502 and reply.json["success"] is False
    assert [each.url in reply.json["message"] for each in fleet.engines] == [True, False, True, False]
    assert "no such corpus" in reply.json["message"]


async def test_set_internal_state_reports_a_rank_that_refused(pair):
    pair.decode.inject(Refuse(200, [False]), "/set_internal_state")
    reply = await pair.post("/set_internal_state", {"server_args": {}})
    assert (reply.status, reply.json) == (200, [True, False])


async def test_weights_checker_returns_each_workers_result(pair):
    pair.decode.inject(
        Refuse(200, {"success": True, "ranks": [], "per_engine_checksum": "odd-one"}), "/weights_checker"
    )
    reply = await pair.post("/weights_checker", {"action": "checksum"})
    assert reply.json["success"] and "odd-one" in reply.text and '"all"' in reply.text


@pytest.mark.parametrize("path", NAMED_ONLY)
async def test_route_about_one_instance_points_to_the_workers_own_path(pair, path):
    reply = await pair.post(path, BODY)
    assert reply.status == 400 and "/workers/" in reply.text
    assert not called(pair, path)


@pytest.mark.parametrize(("method", "path"), [("POST", "/checkpoint/prepare"), ("GET", "/checkpoint/status")])
async def test_workers_own_path_reaches_that_worker_only(pair, method, path):
    reply = await pair.request(method, await through(pair, pair.decode, f"{path}?a=b%20c"), BODY)
    assert reply.json["served_by"] == pair.decode.url and called(pair, path) == [pair.decode]
    (got,) = pair.decode.calls_to(path)
    assert (got.method, got.target, got.json) == (method, f"{path}?a=b%20c", BODY)


async def test_workers_own_path_reaches_routes_that_the_router_does_not_know(pair):
    reply = await pair.get(await through(pair, pair.decode, "/brand/new"))
    assert (reply.status, reply.json) == (404, {"detail": "Not Found"})


async def test_escapes_in_a_path_stay_text(pair):
    for path in (await through(pair, pair.decode, "/a%20b%0dx:%20y"), "/v1/models/a%20b%0dx:%20y"):
        assert (await pair.get(path)).status == 404
    assert sum(got.path.endswith("/a b\rx: y") for each in pair.engines for got in each.calls) == 3


async def test_workers_own_path_streams(deploy):
    router = await deploy(0, 0, 1)
    router.plain.inject(Hold(after=3))
    (await router.stream(await through(router, router.plain, "/generate"), STREAMED)).close()
    await until(lambda: router.plain.generations[0].closed)


async def test_unknown_workers_path_is_a_404(pair):
    assert (await pair.get("/workers/nobody/server_info")).status == 404


@pytest.mark.parametrize("name", [None, "mine"])
async def test_session_sticks_to_its_worker(deploy, name):
    fleet = await deploy(0, 0, 3, policy="round_robin")
    session = (await fleet.post("/open_session", {"capacity_of_str_len": 99, "session_id": name})).json
    (home,) = (engine for engine in fleet.plains if session in engine.sessions)
    for _ in range(3):
        assert await fleet.served_by({**GENERATE, "session_params": {"id": session}}) is home
    assert (await fleet.post("/close_session", {"session_id": session})).status == 200
    assert not home.sessions


async def test_session_name_cannot_be_opened_twice(deploy):
    fleet = await deploy(0, 0, 2, policy="round_robin")
    body = {"capacity_of_str_len": 99, "session_id": "mine"}
    assert [(await fleet.post("/open_session", body)).status for _ in range(2)] == [200, 400]


async def test_session_beside_a_pd_fleet_lives_on_the_plain_worker(deploy):
    fleet = await deploy(1, 1, 1)
    session = (await fleet.post("/open_session", {"capacity_of_str_len": 99})).json
    assert is_whole(await fleet.generate(session_params={"id": session}))


async def test_session_of_a_removed_worker_is_an_error(deploy):
    fleet = await deploy(0, 0, 2)
    session = (await fleet.post("/open_session", {"capacity_of_str_len": 99})).json
    await fleet.remove(next(engine for engine in fleet.plains if engine.sessions))
    assert error_message(await fleet.generate(session_params={"id": session}))


@pytest.mark.parametrize("stream", [False, True])
async def test_stored_response_sticks_to_its_worker(deploy, stream):
    fleet = await deploy(0, 0, 3, policy="round_robin")
    reply = await fleet.post("/v1/responses", {"input": "hi", "stream": stream})
    name = (reply.events[-1]["response"] if stream else reply.json)["id"]
    for _ in range(3):
        assert (await fleet.get(f"/v1/responses/{name}")).json["id"] == name
        assert (await fleet.post(f"/v1/responses/{name}/cancel")).status == 200
        assert (await fleet.post("/v1/responses", {"input": "and?", "previous_response_id": name})).status == 200


async def test_unknown_stored_response_is_a_404(deploy):
    assert (await (await deploy(0, 0, 2)).get("/v1/responses/resp_unknown")).status == 404


@pytest.mark.parametrize("by", ["role", "worker"])
async def test_fan_out_can_be_filtered(pair, by):
    value = "decode" if by == "role" else (await pair.worker(pair.decode))["id"]
    assert (await pair.post(f"/slow_down?{by}={value}", BODY)).status == 200
    assert called(pair, "/slow_down") == [pair.decode]
    assert (await pair.post(f"/slow_down?{by}=nobody", BODY)).status == 404


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/open_session", {"capacity_of_str_len": 99}),
        ("/generate", {**GENERATE, "session_params": {"id": "mine"}}),
        ("/generate", {**GENERATE, "sampling_params": {"beam_width": 2}}),
        ("/v1/responses", {"input": "and?", "previous_response_id": "resp_1"}),
    ],
)
async def test_request_that_only_a_plain_worker_can_serve_says_so(pair, path, body):
    assert "plain worker" in error_message(await pair.post(path, body))


async def test_hidden_states_come_from_a_plain_worker_where_there_is_one(deploy):
    fleet = await deploy(1, 1, 1)
    assert await fleet.served_by({**GENERATE, "return_hidden_states": True}, among=fleet.engines) is fleet.plain


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"x":%b,"new_version":"1"}' % (b"9" * 30), b'{"x":%b}' % (b"[" * 400 + b"]" * 400)],
    ids=["empty", "list", "huge number", "deep"],
)
async def test_no_control_route_fails_or_hangs_on_an_odd_body(deploy, body):
    router = await deploy(0, 0, 1)
    router.plain.inject(Refuse(400), "*", times=None)
    for route in ROUTES:
        reply = await router.request(route.methods[-1], route.path.format(id="a", path="b"), body)
        assert reply.status != 500, route
    router.plain.heal()
    assert is_whole(await router.generate())
