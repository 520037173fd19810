"""Request ids, and the line that each request leaves."""

import logging
import re

import pytest

from tests.standin import FailInside, Hold, Refuse, Reset
from tests.support import GENERATE, STREAMED, Deployment, request_bytes, sampling, until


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
