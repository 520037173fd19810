"""OpenTelemetry traces, as an OTLP receiver gets them."""

import asyncio
import socket
import sys

import pytest

from tests.standin import FailInside, Hold, Refuse
from tests.support import GENERATE, STREAMED, Deployment, bearer, is_whole, sampling, stays_pending, until
from tests.support.process import Command

from .collector import Collector

MINE = {"x-request-id": "mine"}
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    with Collector.run() as collector:
        yield collector


@pytest.fixture
def traced(collector, deploy):
    return lambda *counts, **more: deploy(*counts, enable_trace=True, otlp_traces_endpoint=collector.endpoint, **more)


async def spans_of(collector, id="mine"):
    request = await until(lambda: collector.request(id))
    return request, collector.children(request)


@pytest.mark.parametrize("body", [GENERATE, STREAMED], ids=["whole", "streamed"])
async def test_each_leg_is_a_child_of_the_request_and_the_parent_of_its_engine(traced, collector, body):
    pair = await traced()
    assert is_whole(await pair.post("/generate", body, MINE))
    request, legs = await spans_of(collector)
    assert (request.service, request.name, request.parent, request.failed) == ("fastlb", "POST /generate", "", False)
    assert request.attributes.items() >= {"http.response.status_code": 200, "fastlb.tries": 1}.items()
    assert [leg.name for leg in legs] == ["prefill", "decode"]
    for leg, engine in zip(legs, pair.engines, strict=True):
        assert engine.generations[0].headers["traceparent"].startswith(f"00-{request.trace}-{leg.id}-")
        assert leg.attributes == {"fastlb.worker": engine.url, "fastlb.try": 1}
        assert request.start <= leg.start < leg.end <= request.end


async def test_prefill_span_ends_when_prefill_does(traced, collector):
    pair = await traced()
    pair.decode.inject(Hold(after=3))
    reply = await pair.stream("/generate", STREAMED, MINE)
    await until(lambda: collector.spans)
    assert [span.name for span in collector.spans] == ["prefill"]
    reply.close()
    request, legs = await spans_of(collector)
    assert (request.attributes["fastlb.cause"], request.failed, len(legs)) == ("client_left", False, 2)


async def test_clients_trace_is_continued(traced, collector):
    fleet = await traced(0, 0, 1)
    await fleet.generate(MINE | {"Traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "sglang-trace-level=1"})
    request, (leg,) = await spans_of(collector)
    assert (request.trace, request.parent, leg.name) == (TRACE, PARENT, "regular")
    got = fleet.plain.generations[0].headers
    assert (got["traceparent"], got["tracestate"]) == (f"00-{TRACE}-{leg.id}-01", "sglang-trace-level=1")


async def test_trace_that_the_client_does_not_sample_is_not_sampled_anywhere(traced, collector):
    pair = await traced()
    await pair.generate({"traceparent": f"00-{TRACE}-{PARENT}-00"})
    await pair.generate(MINE | {"traceparent": "not \xe9 valid"})
    request, _ = await spans_of(collector)
    assert {span.trace for span in collector.spans} == {request.trace} and not request.parent
    version, trace, _, flags = pair.decode.generations[0].headers["traceparent"].split("-")
    assert (version, trace, flags) == ("00", TRACE, "00")


async def test_wait_in_the_queue_has_a_span(traced, collector):
    pair = await traced(max_concurrent_requests=1)
    hold = pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    queued = pair.generate(MINE)
    await until(lambda: pair.router._relay.admission.queue.places)
    assert await stays_pending(queued)
    hold.release()
    _, (wait, prefill, _) = await spans_of(collector)
    assert (wait.name, wait.attributes) == ("queue", {"fastlb.wait": "queue"})
    assert wait.start + 0.05 < wait.end <= prefill.start


async def test_failed_try_is_marked_and_the_request_is_not(traced, collector):
    fleet = await traced(0, 0, 1)
    fleet.plain.inject(Refuse(503))
    await fleet.generate(MINE)
    request, children = await spans_of(collector)
    assert [(each.name, each.failed) for each in children] == [("regular", True), ("queue", False), ("regular", False)]
    assert (children[0].attributes["error.type"], children[2].attributes["fastlb.try"]) == ("busy", 2)
    assert not request.failed


async def test_stream_that_breaks_is_marked(traced, collector):
    pair = await traced(engine={"token_delay": 0.005})
    pair.decode.inject(FailInside(after=4))
    await pair.post("/generate", STREAMED, MINE)
    request, (prefill, decode) = await spans_of(collector)
    assert (request.failed, prefill.failed, decode.failed) == (True, False, True)


async def test_every_sample_has_its_own_legs(traced, collector):
    pair = await traced()
    await pair.generate(MINE, **sampling(n=3))
    _, children = await spans_of(collector)
    parents = [call.headers["traceparent"].split("-")[2] for engine in pair.engines for call in engine.generations]
    assert sorted(parents) == sorted(span.id for span in children if span.name != "queue") and len(parents) == 6


async def test_spans_hold_no_prompt_and_no_key(traced, collector):
    pair = await traced(api_key="secret-key")
    pair.decode.inject(Refuse(500, {"error": {"message": "cannot serve secret-prompt"}}))
    headers = MINE | bearer("secret-key") | {"x-smg-routing-key": "secret-user", "baggage": "a=secret"}
    assert (await pair.post("/generate?secret", {"text": "secret-prompt"}, headers)).status == 200
    await spans_of(collector)
    assert b"secret" not in collector.received


async def test_last_spans_are_sent_at_the_stop(cluster, collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "gateway")
    monkeypatch.setattr("fastlb.telemetry.tracing._LAST_SPANS_SECS", 30)
    async with Deployment.start(
        cluster, enable_trace=True, otlp_traces_endpoint=f"http://{collector.endpoint}"
    ) as pair:
        await pair.generate(MINE)
    assert collector.request("mine").service == "gateway"


async def test_collector_that_never_answers_holds_up_no_request_and_no_stop(cluster, monkeypatch):
    for name, value in {"BSP_MAX_QUEUE_SIZE": 8, "BSP_MAX_EXPORT_BATCH_SIZE": 2, "EXPORTER_OTLP_TIMEOUT": 600}.items():
        monkeypatch.setenv(f"OTEL_{name}", str(value))
    engine = await cluster.start()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        flags = ["--enable-trace", "--otlp-traces-endpoint", f"127.0.0.1:{mute.getsockname()[1]}"]
        async with Command.run("--worker-urls", engine.url, *flags) as router:
            await router.ready()
            for _ in range(20):
                assert is_whole(await router.post("/generate", GENERATE))
            router.process.terminate()
            async with asyncio.timeout(15):
                assert await router.exit_code() == 0
    assert "Traceback" not in router.output


@pytest.mark.parametrize(
    ("variables", "has_flag", "arrives"),
    [
        ({"ENDPOINT": "http://{}"}, False, True),
        ({"TRACES_ENDPOINT": "{}", "INSECURE": "true"}, False, True),
        ({"ENDPOINT": "{}", "INSECURE": "false"}, False, False),
        ({"ENDPOINT": "http://127.0.0.1:1", "PROTOCOL": "http/protobuf"}, True, True),
        ({"HEADERS": "key=secret"}, True, False),
        ({"INSECURE": "false"}, True, False),
    ],
)
async def test_the_standard_variables_hold_and_the_tls_that_they_ask_for(
    cluster, collector, monkeypatch, variables, has_flag, arrives
):
    """The collector speaks no TLS, so only plaintext arrives."""
    monkeypatch.setattr("fastlb.telemetry.tracing._LAST_SPANS_SECS", 2 if arrives else 0.5)
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value.format(collector.endpoint))
    flag = {"otlp_traces_endpoint": collector.endpoint} if has_flag else {}
    async with Deployment.start(cluster, enable_trace=True, **flag) as pair:
        await pair.generate()
    assert bool(collector.spans) == arrives


async def test_another_protocol_is_refused_by_name(deploy, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    with pytest.raises(ValueError, match="http/protobuf"):
        await deploy(enable_trace=True)


async def test_without_the_flag_the_sdk_is_not_even_imported(cluster):
    program = (sys.executable, "-X", "importtime", "-m", "fastlb")
    async with Command.run("--worker-urls", (await cluster.start()).url, program=program) as router:
        await router.ready()
        assert is_whole(await router.post("/generate", GENERATE))
    assert "fastlb.front.entry" in router.output and "opentelemetry" not in router.output
