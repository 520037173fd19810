"""Who may do what, and which key workers get."""

import logging

import pytest

from tests.standin import Refuse
from tests.standin.routes import ADMIN_FORCED, ADMIN_OPTIONAL
from tests.support import BODIES, GENERATE, Client, bearer, error_message, is_whole, request_bytes
from tests.support.process import in_own_network

API_KEY, ADMIN_KEY, WORKER_KEY = "api-s3cret", "admin-s3cret", "worker-s3cret"
MEMBERSHIP = ["/workers", "/add_worker", "/remove_worker", "/register", "/workers/x/readmit", "/workers/x/generate"]
METHODS = {"/hicache/storage-backend": "PUT", "/unified-cache/external-linker": "PUT", "/list_external_corpora": "GET"}
RELAYED = [
    {"x-forwarded-for": "127.0.0.1"},
    {"Forwarded": "for=127.0.0.1"},
    {"x-real-ip": "127.0.0.1"},
    {"via": "1.1 proxy"},
    {"origin": "http://localhost"},
    {"origin": "null"},
    {"user-agent": "Mozilla/5.0"},
    {"sec-fetch-site": "cross-site"},  # an <img> tag sends no Origin
]
REMOTE = RELAYED[0]


def admin_call(router, headers=None):
    return router.post("/start_profile", None, headers)


@pytest.mark.parametrize("headers", [bearer(API_KEY), {"x-api-key": API_KEY}, {"Authorization": f"bearer  {API_KEY}"}])
async def test_api_key_lets_a_client_in_and_workers_get_it(deploy, headers):
    pair = await deploy(api_key=API_KEY, engine={"api_key": API_KEY})
    assert is_whole(await pair.generate(headers))


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"authorization": ""},
        bearer(""),
        bearer(API_KEY[:-1]),
        bearer(f"{API_KEY}x"),
        bearer("é"),
        {"x-api-key": "no"},
    ],
)
async def test_without_the_api_key_nothing_reaches_a_worker(deploy, headers):
    pair = await deploy(api_key=API_KEY)
    assert (await pair.generate(headers)).status == 401
    assert not pair.decode.generations


@pytest.mark.parametrize("path", BODIES)
async def test_401_has_the_routes_own_shape(deploy, path):
    assert error_message(await (await deploy(api_key=API_KEY)).post(path, BODIES[path]), path)


async def test_key_is_checked_on_each_request_of_a_connection(deploy):
    connection = await (await deploy(api_key=API_KEY)).send("/generate", GENERATE, bearer(API_KEY))
    assert is_whole(await connection.reply())
    connection.send(request_bytes("POST", "/generate", GENERATE, bearer(API_KEY.upper())))
    assert (await connection.reply()).status == 401


@pytest.mark.parametrize(
    ("path", "status"),
    [
        *((path, 200) for path in ("/health", "/health_generate", "/liveness", "/readiness", "/ready")),
        *((path, 401) for path in ("/v1/models", "/server_info", "/workers", "/get_loads", "/flush_cache")),
    ],
)
async def test_only_probes_are_open(deploy, path, status):
    pair = await deploy(api_key=API_KEY, engine={"api_key": API_KEY})
    assert (await pair.get(path)).status == status


async def test_admin_key_opens_ordinary_routes_and_workers_get_the_key_that_they_want(deploy):
    keys = {"api_key": API_KEY, "admin_key": ADMIN_KEY}
    pair = await deploy(api_key=API_KEY, admin_api_key=ADMIN_KEY, engine=keys)
    own_path = f"/workers/{(await pair.worker(pair.decode))['id']}"
    paths = ["/generate", "/tokenize", "/flush_cache", "/abort_request", "/start_profile", "/pause_generation"]
    for path in (*paths, f"{own_path}/tokenize", f"{own_path}/continue_generation", f"{own_path}/flush_cache"):
        assert (await pair.post(path, {**GENERATE, "rid": "x"}, bearer(ADMIN_KEY))).status == 200, path


async def test_worker_with_only_an_api_key_gets_that_on_optional_routes(deploy):
    pair = await deploy(api_key=API_KEY, admin_api_key=ADMIN_KEY, engine={"api_key": API_KEY})
    assert (await pair.post("/flush_cache", None, bearer(ADMIN_KEY))).status == 200


@pytest.mark.parametrize("own_key", [ADMIN_KEY, None])
async def test_workers_admin_key_is_set_apart(deploy, own_key):
    pair = await deploy(admin_api_key=own_key, worker_admin_api_key=WORKER_KEY, engine={"admin_key": WORKER_KEY})
    assert (await admin_call(pair, pair.admin)).status == 200
    assert (await admin_call(pair, bearer(WORKER_KEY) | REMOTE)).status == (401 if own_key else 403)


async def test_routers_own_admin_key_never_reaches_workers_that_have_another(deploy):
    pair = await deploy(admin_api_key=ADMIN_KEY, worker_admin_api_key=WORKER_KEY)
    for path in ("/generate", "/tokenize", "/flush_cache"):
        assert (await pair.post(path, GENERATE, bearer(ADMIN_KEY))).status == 200
    assert not [call for engine in pair.engines for call in engine.calls if ADMIN_KEY in str(call.headers)]


async def test_worker_without_an_admin_key_keeps_its_403(deploy):
    assert (await admin_call(await deploy(engine={"strict_admin": True}))).status == 403


async def test_with_an_admin_key_admin_routes_want_it_even_from_this_machine(deploy):
    router = await deploy(0, 0, api_key=API_KEY, admin_api_key=ADMIN_KEY, admin_allow=["127.0.0.0/8"])
    for path in sorted({*ADMIN_FORCED, *ADMIN_OPTIONAL, *MEMBERSHIP}):
        method = METHODS.get(path, "POST")
        assert (await router.request(method, path, {}, bearer(API_KEY))).status == 401, path
        assert (await router.request(method, path, {}, bearer(ADMIN_KEY) | REMOTE)).status not in (401, 403), path


async def test_without_an_admin_key_admin_routes_refuse_a_remote_caller(deploy):
    router = await deploy(0, 0)
    for path in sorted({*ADMIN_FORCED, *MEMBERSHIP}):
        reply = await router.request(METHODS.get(path, "POST"), path, {}, REMOTE)
        assert reply.status == 403 and "--admin-api-key" in reply.text and "--admin-allow" in reply.text, path


@pytest.mark.parametrize("headers", RELAYED)
async def test_relayed_requests_and_web_pages_are_never_trusted(deploy, headers):
    pair = await deploy(admin_allow=["0.0.0.0/0"], cors_allowed_origins=["*"])
    assert (await admin_call(pair, headers)).status == 403
    assert (await pair.delete(f"/workers/{(await pair.worker(pair.decode))['id']}", headers)).status == 403
    assert is_whole(await pair.generate(headers))


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/start_profile/", 403),
        ("/%73tart_profile", 403),
        ("//start_profile", 404),
        ("/v1/models/../../start_profile", 404),
    ],
)
async def test_other_spellings_of_an_admin_path_are_no_way_in(pair, path, status):
    assert (await pair.get(path, REMOTE)).status == status
    assert not pair.prefill.calls_to("/start_profile")


@pytest.mark.parametrize(
    ("host", "version"), [("llm.example.com", "1.1"), ("localhost:8443", "1.1"), ("[oops", "1.1"), ("localhost", "1.0")]
)
async def test_local_proxy_that_adds_no_header_is_not_trusted(pair, host, version):
    connection = await pair.connect(request_bytes("POST", "/start_profile", {}, {"host": host}, version))
    assert (await connection.reply()).status == 403


async def test_remote_caller_may_flush_and_abort(pair):
    for path in ("/flush_cache", "/abort_request"):
        assert (await pair.post(path, {"rid": "x"}, REMOTE)).status == 200


async def test_trusted_caller_still_needs_the_api_key(deploy):
    pair = await deploy(api_key=API_KEY)
    assert [(await admin_call(pair, headers)).status for headers in ({}, bearer(API_KEY))] == [401, 200]


@pytest.mark.parametrize(("listening", "calling"), [("::1", "[::1]"), ("127.0.0.1", "localhost")])
async def test_caller_on_this_machine_is_trusted(deploy, listening, calling):
    pair = await deploy(host=listening)
    async with Client(f"http://{calling}:{pair.url.rpartition(':')[2]}") as client:
        assert (await admin_call(client)).status == 200


def test_callers_from_other_networks():
    """Runs the router and its callers in two network namespaces of their own."""
    statuses, log = in_own_network("tests.control.other_network")
    assert statuses == {"this machine": 200, "allowed network": 200, "other network": 403}
    assert log.count("--admin-allow 10.3.0.1") == 1


async def test_keys_and_networks_from_the_environment(deploy, monkeypatch):
    values = {"API_KEY": API_KEY, "ADMIN_API_KEY": f"{ADMIN_KEY}\n", "WORKER_ADMIN_API_KEY": WORKER_KEY}
    for name, value in (values | {"ADMIN_ALLOW": "10.0.0.0/8, 10.1.2.3"}).items():
        monkeypatch.setenv(f"FASTLB_{name}", value)
    pair = await deploy(engine={"api_key": API_KEY, "admin_key": WORKER_KEY})
    assert (await pair.generate()).status == 401
    assert (await admin_call(pair, bearer(ADMIN_KEY))).status == 200
    assert pair.router.args.admin_allow == ["10.0.0.0/8", "10.1.2.3/32"]


async def test_keys_appear_in_no_reply_and_no_log(deploy, caplog):
    caplog.set_level(logging.DEBUG)
    keys = {"api_key": API_KEY, "admin_api_key": ADMIN_KEY, "worker_admin_api_key": WORKER_KEY}
    pair = await deploy(
        **keys, log_level="debug", prometheus_port=0, engine={"api_key": API_KEY, "admin_key": WORKER_KEY}
    )
    own_path = f"/workers/{(await pair.worker(pair.decode))['id']}"
    pair.decode.inject(Refuse(500))
    replies = [await pair.generate(bearer(key)) for key in (API_KEY, WORKER_KEY)]
    for path in ("/server_info", "/get_server_info", "/workers", "/model_info", f"{own_path}/server_info"):
        replies.append(await pair.get(path, bearer(ADMIN_KEY)))
        assert replies[-1].status == 200
    seen = [*(reply.text for reply in replies), str(await pair.samples()), caplog.text, repr(pair.router.args)]
    assert not [text for text in seen if "s3cret" in text]


async def test_workers_key_that_the_router_does_not_know_is_removed_too(deploy):
    pair = await deploy(engine={"admin_key": WORKER_KEY})
    assert "s3cret" not in (await pair.get("/server_info")).text


PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, content-type"}


@pytest.mark.parametrize(
    ("origins", "allowed"),
    [([], False), (["https://other.example"], False), (["https://App.example/"], True), (["*"], True)],
)
async def test_cors(deploy, origins, allowed):
    pair, origin = await deploy(cors_allowed_origins=origins, api_key=API_KEY), {"origin": "https://app.example"}
    preflight = await pair.request("OPTIONS", "/generate", None, origin | PREFLIGHT)
    keyed = origin | bearer(API_KEY)
    replies = [await pair.generate(keyed), await pair.generate(keyed, stream=True), await pair.generate(origin)]
    for reply in (preflight, *replies, await pair.get("/v1/models", keyed)):
        assert (reply.headers.get("access-control-allow-origin") in ("*", origin["origin"])) is allowed
    if allowed:
        assert preflight.status == 200 and "authorization" in preflight.headers["access-control-allow-headers"]


async def test_workers_open_cors_does_not_leak_through(pair):
    pair.decode.inject(Refuse(400, headers=[("access-control-allow-origin", "*")]))
    assert "access-control-allow-origin" not in (await pair.generate({"origin": "https://app.example"})).headers


async def test_body_sent_to_an_open_route_takes_no_buffer_from_those_with_the_key(deploy):
    pair = await deploy(api_key=API_KEY, max_buffered_bytes=100_000)
    await pair.send("/health", b"x" * 99_999, {"content-length": 100_000}, "GET")
    await pair.get("/health")
    assert is_whole(await pair.generate(bearer(API_KEY)))


async def test_open_routes_tell_no_worker_address_to_a_caller_without_the_key(deploy):
    pair = await deploy(api_key=API_KEY)
    await pair.decode.kill()
    reply = await pair.get("/health_generate")
    assert reply.status == 503 and pair.decode.url not in reply.text
