"""Many streams at once, of which some are aborted and some lose their client. `--streams 10000` is the full size."""

import asyncio
import resource
from collections import Counter, defaultdict
from functools import partial

import pytest

from perf import cores
from perf.process import free_port
from tests.standin import Hold
from tests.support import Client, expected_text, sampling, until
from tests.support.process import Command

TOKENS, WAVE = 12, 100
FATES = ["aborted", "left", "aborted late", "left late", *["whole"] * 36]


class RecordingHold(Hold):
    """Keeps what the engine wrote for each rid."""

    def __init__(self):
        super().__init__(after=3)
        self.written = defaultdict(bytes)

    async def on_write(self, call, data):
        self.written[call.json["rid"]] += data


@pytest.mark.timeout(600)
async def test_streams_arrive_whole_while_others_are_aborted_or_left(cluster, request, monkeypatch):
    count, metrics_port, outcomes = request.config.getoption("--streams"), free_port(), Counter()
    monkeypatch.setattr("tests.support.client.PATIENCE", 300)
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    at_once = min(count, descriptors // 2 - 5 * WAVE)
    prefill, decode = await cluster.start("prefill"), await cluster.start("decode", token_delay=0.005)
    flags = ["--pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url, "--log-level", "info"]
    flags += ["--stream-processes", 2, "--prometheus-port", metrics_port]

    async def lent(streams):
        async with Client(f"http://127.0.0.1:{metrics_port}") as metrics:
            return f"\nfastlb_streams_lent {streams}.0\n" in (await metrics.get("/metrics")).text

    def start(number):
        body = {"text": f"prompt {number}", "rid": f"<{number}>", "stream": True, "return_logprob": number % 3 == 0}
        return router.stream("/generate", body | sampling(max_new_tokens=TOKENS))

    async def finish(hold, number, reply):
        fate = FATES[number % len(FATES)]
        if fate.endswith("late"):
            await reply.read(events=3)
        if fate.startswith("left"):
            reply.close()
            return "left"
        if fate.startswith("aborted"):
            assert (await router.post("/abort_request", {"rid": f"<{number}>"})).status == 200
        *_, last, done = (await reply.read()).events
        reply.close()
        assert reply.complete and done == "[DONE]", (fate, done)
        text, reason = expected_text(f"prompt {number}", tokens=TOKENS), last["meta_info"]["finish_reason"]["type"]
        assert text.startswith(last["text"])
        assert reply.body == hold.written[f"<{number}>"]
        if reason == "abort":
            assert fate.startswith("aborted")
            return "aborted"
        assert fate != "aborted" and last["text"] == text
        return "whole"

    # The stand-in engine is slow, so only one wave makes tokens at a time. The others stay open meanwhile.
    async def start_wave(numbers):
        hold = decode.inject(RecordingHold(), times=len(numbers))
        return hold, dict(zip(numbers, await asyncio.gather(*map(start, numbers)), strict=True))

    async def finish_wave(hold, replies):
        early = [number for number in replies if FATES[number % len(FATES)] in ("aborted", "left")]
        outcomes.update(await asyncio.gather(*(finish(hold, number, replies.pop(number)) for number in early)))
        hold.release()
        outcomes.update(await asyncio.gather(*(finish(hold, *each) for each in replies.items())))

    async with Command.run(*flags) as router:
        await router.ready()
        for first in range(0, count, at_once):
            numbers = range(first, min(first + at_once, count))
            waves = [await start_wave(numbers[at : at + WAVE]) for at in range(0, len(numbers), WAVE)]
            await until(partial(lent, len(numbers)))
            for hold, replies in waves:
                await finish_wave(hold, replies)
        await until(lambda: lent(0))
        await until(lambda: all(call.answered or call.closed for call in decode.generations))
        assert not any(worker["load"] for worker in (await router.get("/workers")).json["workers"])
        assert "ERROR" not in router.output
    print(f"{dict(outcomes)}, with {at_once} streams at once")
    assert outcomes.total() == len(decode.generations) == count and outcomes["whole"] >= 0.9 * count


def test_the_measurement_gives_a_row_for_each_setting(capsys):
    cores.main(["--streams", "10", "--tokens", "5", "--rounds", "1", "--processes", "1"])
    assert [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[-2:]] == ["0", "1"]
