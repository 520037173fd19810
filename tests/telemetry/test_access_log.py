"""Request ids, and the line that each request leaves."""

import asyncio
import json
import logging
import re
import signal
import sys
from datetime import datetime

import pytest

from tests.standin import FailInside, Fault, Hold, Refuse, Reset
from tests.support import GENERATE, STREAMED, Deployment, request_bytes, sampling, until
from tests.support.process import Command


@pytest.fixture
def lines(caplog):
    """Returns the access log's lines so far, but for those of the tests' own polling."""
    caplog.set_level(logging.INFO, "fastlb")

    def read():
        text = "\n".join(record.getMessage() for record in caplog.records if record.name == "fastlb.access")
        return [line for line in text.splitlines() if "/workers" not in line]

    return read


@pytest.fixture
async def pair(lines, deploy):
    return await deploy()


def fields(line):
    return dict(re.findall(r" (\w+)=(\S+)", line))


@pytest.mark.parametrize("given", [None, "mine-1"])
@pytest.mark.parametrize("body", [GENERATE, STREAMED, GENERATE | sampling(n=2)], ids=["whole", "streamed", "n"])
async def test_one_request_id_across_client_and_every_leg(deploy, body, given):
    pair = await deploy()
    pair.decode.inject(Refuse(503, headers=[("x-request-id", "the worker's own")]))
    name = (await pair.post("/generate", body, {"X-Request-ID": given})).headers["x-request-id"]
    assert name == (given or name)
    assert {call.headers["x-request-id"] for engine in pair.engines for call in engine.generations} == {name}


async def test_requests_of_one_connection_get_different_ids(deploy):
    connection = await (await deploy()).connect(request_bytes("POST", "/generate", GENERATE) * 2)
    assert (await connection.reply()).headers["x-request-id"] != (await connection.reply()).headers["x-request-id"]


@pytest.mark.parametrize("path", ["/health", "/nowhere", "/workers", "/v1/models", "/generate"])
async def test_every_reply_has_one_request_id(deploy, path):
    reply = await (await deploy()).get(path, {"x-request-id": "mine"})
    assert [value for name, value in reply.header_list if name == "x-request-id"] == ["mine"]


async def test_request_id_headers(deploy):
    pair = await deploy(request_id_headers=["X-Job", "x-task"])
    headers = {"x-request-id": "ignored", "x-task": "task"}
    assert (await pair.generate(headers)).headers["x-request-id"] == "task"
    assert (await pair.generate(headers | {"x-job": "job"})).headers["x-request-id"] == "job"


async def test_line_says_who_served(pair, lines):
    reply = await pair.generate()
    (line,) = await until(lines)
    served = {"id": reply.headers["x-request-id"], "prefill": pair.prefill.url, "decode": pair.decode.url}
    assert "POST /generate status=200" in line and fields(line).items() >= served.items()


@pytest.mark.parametrize(
    ("leg", "fault", "leaves", "by", "phase"),
    [
        ("prefill", Hold, True, "client", "prefill"),
        ("decode", lambda: Hold(after=3), True, "client", "stream"),
        ("prefill", Reset, False, "worker", "prefill"),
        ("decode", lambda: Refuse(400), False, "worker", "prefill"),
        ("decode", lambda: FailInside(after=4), False, "worker", "stream"),
        ("decode", lambda: Hold(after=3), False, "router", "stream"),
    ],
    ids=["left early", "left late", "reset", "refused", "failed inside the stream", "timed out"],
)
async def test_line_says_who_ended_it_and_in_which_phase(deploy, lines, leg, fault, leaves, by, phase):
    timeout = 0.8 if by == "router" else 60
    pair = await deploy(engine={"token_delay": 0.005}, disable_retries=True, request_timeout_secs=timeout)
    fault = getattr(pair, leg).inject(fault())
    connection = await pair.send("/generate", STREAMED)
    await (connection.head() if phase == "stream" else fault.hit.wait())
    if leaves:
        connection.close()
    (line,) = await until(lines)
    assert (fields(line)["ended_by"], fields(line)["phase"]) == (by, phase)


async def test_clients_text_forges_no_line_and_no_field(pair, lines):
    forged = 'x" ended_by=nobody \x85 \t id=forged'
    await pair.get("/a%0D%0Aforged%20ended_by=nobody?secret=1", {"x-request-id": forged})
    (line,) = await until(lines)
    assert line.isprintable() and "secret" not in line
    assert (line.count("ended_by="), line.count(" id=")) == (1, 1)


async def test_last_lines_are_written_to_the_log_dir_at_the_stop(cluster, tmp_path):
    async with Deployment.start(cluster, log_dir=str(tmp_path)) as pair:
        await pair.generate({"x-request-id": "the-last"})
    assert "id=the-last" in (tmp_path / "fastlb.log").read_text()


async def test_log_level_above_info_turns_it_off(cluster, lines):
    async with Deployment.start(cluster, log_level="warning") as pair:
        await pair.generate()
    assert not lines()


async def slow_request(pair, body):
    """Its time goes to the queue, and then to prefill, and then to decode: 120 ms to each."""
    running = pair.decode.inject(Hold(after=3))
    await pair.stream("/generate", STREAMED)
    holds = [running, pair.prefill.inject(Hold()), pair.decode.inject(Hold(after=3))]
    answer = pair.post("/generate", body, {"x-request-id": "slow"})
    await until(lambda: pair.router._relay.admission.queue.places)
    for hold in holds:
        await hold.hit.wait()
        await asyncio.sleep(0.12)
        hold.release()
    await answer


@pytest.mark.parametrize("body", [GENERATE, STREAMED], ids=["whole", "streamed"])
async def test_line_says_where_the_time_went(deploy, lines, body):
    await slow_request(await deploy(max_concurrent_requests=1), body)
    (line,) = await until(lambda: [fields(line) for line in lines() if "id=slow" in line])
    queued, first_token, total = (int(line[name]) for name in ("queued_ms", "ttft_ms", "ms"))
    assert min(queued, first_token - queued, total - first_token) >= 50 and line["tries"] == "1"


async def test_unstreamed_answer_of_a_plain_worker_has_no_first_token(deploy, lines):
    await (await deploy(0, 0, 1)).generate()
    (line,) = await until(lines)
    assert " tries=1 queued_ms=0 ttft_ms=- " in line


async def test_each_failed_try_is_logged_with_its_worker_and_cause(pair, lines, caplog):
    pair.prefill.inject(Refuse(500, b"it\nbroke: id=forged"))
    pair.decode.inject(Fault())
    pair.decode.inject(Refuse(503))
    assert (await pair.generate({"x-request-id": "mine"})).status == 200
    (line,) = await until(lines)
    failed = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    failed = [each for each in failed if each.startswith("A try failed")]
    assert [each.partition(" detail=")[0] for each in failed] == [
        f"A try failed: id=mine try=1 role=prefill worker={pair.prefill.url} cause=error status=500",
        f"A try failed: id=mine try=2 role=decode worker={pair.decode.url} cause=busy status=503",
    ]
    assert failed[0].endswith(r'detail="it\nbroke: id\u003dforged"') and fields(line)["tries"] == "3"


async def test_refusal_is_no_warning_since_it_may_quote_the_prompt(pair, caplog):
    pair.decode.inject(Refuse(400, b"the prompt"))
    await pair.generate()
    assert "the prompt" not in caplog.text


async def test_every_line_of_the_json_log_is_an_object(cluster, tmp_path):
    prefill, decode = await cluster.start("prefill"), await cluster.start("decode")
    noisy = "import logging, signal; from fastlb.cli import main;"
    noisy += "signal.signal(signal.SIGUSR1, lambda *_: logging.getLogger('lib').error('odd', exc_info=KeyError(7)));"
    flags = ["--pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url, "--log-dir", tmp_path]
    async with Command.run(*flags, "--log-format", "json", program=(sys.executable, "-c", noisy + "main()")) as router:
        router.url = (await until(lambda: re.search(r'Listening on (http://[^"\s]+)', router.output)))[1]
        decode.inject(Refuse(500, b"two\nlines"))
        await router.post("/generate", STREAMED, {"x-request-id": 'a "b" \xe9'})
        await router.get('/no"where')
        router.process.send_signal(signal.SIGUSR1)
        await until(lambda: "odd" in router.output)
        router.process.terminate()
        await router.exit_code()
    log = [json.loads(line) for line in router.output.splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo and line["level"] and line["logger"] for line in log)
    failed, served = (line for line in log if line.get("id") == r'a "b" \xe9')
    assert (
        failed.items() >= {"level": "WARNING", "worker": decode.url, "cause": "error", "detail": "two\nlines"}.items()
    )
    assert served.items() >= {"path": "/generate", "status": 200, "tries": 2, "decode": [decode.url]}.items()
    assert served["queued_ms"] <= served["ttft_ms"] <= served["ms"]
    assert [line["status"] for line in log if line.get("path") == '/no"where'] == [404]
    assert [line["exception"] for line in log if line["logger"] == "lib"] == ["KeyError: 7"]
    assert served in map(json.loads, (tmp_path / "fastlb.log").read_text().splitlines())
