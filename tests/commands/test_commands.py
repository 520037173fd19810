"""`fastlb status`, `drain`, `uncordon`, `add` and `remove`, as real commands."""

import json
import signal
import sys

import pytest

from fastlb.formats.gossip import LoadAsked
from perf.process import free_port
from tests.standin import Hold
from tests.support import STREAMED, is_whole, until
from tests.support.process import Command
from tests.support.redis import RedisServer

KEY = {"admin_api_key": "secret"}
FULL = {"max_total_num_tokens": 1000, "num_used_tokens": 420}


def started(*words):
    return Command.start(sys.executable, "-m", "fastlb", *words)


async def run(*words, code=0):
    async with started(*words) as command:
        assert await command.exit_code() == code, command.output
        return command.output


@pytest.fixture
async def replicas(deploy, tmp_path):
    with RedisServer(tmp_path) as store:
        first = await deploy(1, 1, state=store.url)
        second = await deploy(first.prefills, first.decodes, state=store.url)
        await until(lambda: first.router._state.has_replicas and second.router._state.has_replicas)
        yield first, second


async def test_status_shows_each_worker_and_what_waits(deploy, brisk):
    fleet = await deploy(1, 2, engine={"extra_load": FULL, "label": "v7\x1b[2J"}, **KEY)
    await fleet.generate()
    await fleet.generate()
    await fleet.decodes[1].kill()
    await fleet.post("/pause_generation", {}, fleet.admin)
    held = fleet.generate()
    await until(lambda: fleet.router._relay.live)
    text = await run("status", fleet.url, "--key", "secret")
    rows = {
        line.split()[0]: line.split() for line in text.splitlines() if line.startswith("http") and "out" not in line
    }
    assert rows[fleet.prefill.url][1:3] == ["prefill", "serving"] and rows[fleet.prefill.url][6:9] == [
        "42%",
        "48%",
        r"v7\x1b[2J",
    ]
    assert rows[fleet.decode.url][4:7] == ["0", "42%", "42%"] and rows[fleet.decodes[1].url][2] == "down"
    assert f"{fleet.decodes[1].url} is out: it does not answer" in text and "\x1b" not in text
    assert "standin/model: held" in text and "1 of 2 decode" in text and "Waiting: 1 for a pause" in text
    await fleet.post("/continue_generation", {}, fleet.admin)
    assert is_whole(await held)


async def test_status_lists_each_model_and_watch_outlasts_a_change(deploy, cluster):
    fleet = await deploy(0, 0, [await cluster.start(served_name=name) for name in "ab"], enable_igw=True)
    async with started("status", "--watch", "--json", fleet.url) as command:
        await until(lambda: "\n" in command.output)
        await fleet.cordon(fleet.plain)
        await until(lambda: '"state": "cordoned"' in command.output and command.output.endswith("\n"))
        command.process.send_signal(signal.SIGINT)
        assert await command.exit_code() == 0
    first, *_, last = [
        {each["name"]: each["workers"][0] for each in json.loads(line)["models"]}
        for line in command.output.splitlines()
    ]
    assert last["a"]["since"] > first["a"]["since"] and last["b"]["since"] == first["b"]["since"]


async def test_drain_returns_only_when_no_replica_has_a_request_there(replicas):
    first, second = replicas
    hold, worker = first.decode.inject(Hold(after=3)), f"127.0.0.1:{first.decode.port}"
    reply = await second.stream("/generate", STREAMED)
    assert "(load 0); its replicas: " in await run("status", first.url)
    async with started("drain", first.url, worker) as command:
        await until(lambda: "1 request left" in command.output)
        assert command.process.returncode is None and (await second.worker(first.decode))["cordoned"]
        hold.release()
        assert await command.exit_code() == 0 and "is drained" in command.output
    assert is_whole(await reply.read())
    assert "serves again" in await run("uncordon", second.url, (await first.worker(first.decode))["id"][:8].upper())
    await first.health_becomes(first.decode, True)


async def test_the_engines_word_stands_in_for_a_replica_that_does_not_answer(replicas, brisk, monkeypatch):
    first, second = replicas
    monkeypatch.setattr("fastlb.control.status.ANSWER_SECS", 0.1)
    second.router._dispatchers.base.gossip.listen(LoadAsked, lambda *_: None)
    hold = first.decode.inject(Hold(after=3))
    reply = await second.stream("/generate", STREAMED)
    assert "a replica cannot be asked" in await run("drain", first.url, first.decode.url, "--timeout", "1", code=1)
    hold.release()
    await reply.read()
    assert json.loads((await run("drain", first.url, first.decode.url, "--json")).splitlines()[-1])["drained"]


async def test_a_deadline_moves_what_runs(deploy, monkeypatch):
    fleet = await deploy(0, 0, 2)
    monkeypatch.setenv("FASTLB_URL", fleet.url)
    holds = {each: each.inject(Hold(after=3)) for each in fleet.plains}
    reply = fleet.generate()
    [engine] = await until(lambda: [each for each, hold in holds.items() if hold.hit.is_set()])
    for each in fleet.plains:
        each.heal()
    assert "is drained" in await run("drain", engine.url, "--deadline", "0.2")
    assert is_whole(await reply)


async def test_add_and_remove(deploy, cluster, monkeypatch):
    fleet, engine = await deploy(**KEY), await cluster.start("decode")
    monkeypatch.setenv("FASTLB_ADMIN_API_KEY", "secret")
    address = fleet.url.removeprefix("http://")
    assert await run("add", address, "--role", "Decode", engine.url) == f"{engine.url}: Added.\n"
    assert (await fleet.worker(engine))["worker_type"] == "decode"
    assert json.loads(await run("remove", address, engine.url + "/", "--json"))["status"] == "accepted"
    assert engine.url not in await fleet.workers()


async def test_each_mistake_gets_one_sentence(deploy):
    fleet = await deploy(prometheus_port=0, **KEY)
    mistakes = {
        "wants its admin key": ["status", fleet.url],
        "does not answer": ["status", f"127.0.0.1:{free_port()}"],
        "the main port": ["status", fleet.router.metrics_url],
        "no worker named": ["remove", fleet.url, "127.0.0.1:1", "--key=secret"],
        "prefill": ["add", fleet.url, fleet.prefill.url, "--role=decode", "--key=secret"],
    }
    for words, command in mistakes.items():
        output = await run(*command, code=1)
        assert words in output and output.count("\n") == 1, output


async def test_a_drain_fails_if_its_cordon_is_lifted(pair):
    hold = pair.decode.inject(Hold(after=3))
    reply = await pair.stream("/generate", STREAMED)
    async with started("drain", pair.url, pair.decode.url) as command:
        await until(lambda: "1 request left" in command.output)
        await pair.cordon(pair.decode, "uncordon")
        assert await command.exit_code() == 1 and "no longer cordoned" in command.output
    hold.release()
    await reply.read()
