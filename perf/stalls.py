"""The cases of `perf.scale --only stalls`: whatever could hold the loop, or fill the memory."""

import asyncio
import base64
import json
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perf.report import figure, table, verdict
from perf.rig.bulk import Rig, rig
from perf.rig.measure import BadAnswers
from perf.rig.processes import cpu_seconds
from perf.rig.scenarios import CHAT, of_size

TARGET_MS = 100
FULL_SIZE = 64 * 10**6
_DONE = b"data: [DONE]\n\n"
_ROW = b"[-1.2345678901234567,12345,null]"
_EXPERTS: dict[str, Any] = {"text": "a", "return_routed_experts": True}
_LOGPROBS: dict[str, Any] = {"text": "a", "return_logprob": True, "logprob_start_len": 0}


@dataclass(frozen=True)
class Row:
    case: str
    stall_ms: float
    peak_mib: float
    target_mib: int | None = None
    note: str = ""

    def cells(self) -> list[str]:
        met = self.stall_ms < TARGET_MS and self.peak_mib < (self.target_mib or float("inf"))
        target = f"{TARGET_MS} ms" + (f", {self.target_mib} MiB" if self.target_mib else "")
        return [self.case, figure(self.stall_ms), figure(self.peak_mib), f"{target} {verdict(met)}", self.note]


class Cases:
    """Each method is a group of cases with a fresh router. All sizes and counts shrink with `share`, for tests."""

    def __init__(self, share: float) -> None:
        self._share, self._size = share, int(FULL_SIZE * share)
        self._mb = f"{self._size / 1e6:g} MB"

    def _count(self, full: int) -> int:
        return max(int(full * self._share), 2)

    async def unread_log(self) -> AsyncIterator[Row]:
        async with rig({}, stderr=subprocess.PIPE) as router, asyncio.timeout(120):
            for _ in range(self._count(5000)):
                await router.call("/health", head=b"x-request-id: %b\r\n" % (b"=" * 200))
            stall, peak, began = await router.stall_ms(), router.peak_mib, time.monotonic()
            router.process.terminate()
            await asyncio.to_thread(router.process.wait)
        yield Row("Nobody reads standard error", stall, peak, note=f"stops in {time.monotonic() - began:.1f} s")

    async def merged_stream(self) -> AsyncIterator[Row]:
        rows, count = _repeated(_ROW, 32_768), self._count(2000)
        prefill = _event(_item(b'"input_token_logprobs":' + rows)) + _DONE
        async with rig({"prefill": prefill, "decode": _event(_item(b'"a":1')) * count + _DONE}) as router:
            await _expect(router, "/generate", _LOGPROBS | {"stream": True}, count * len(rows), 4 * self._share)
            yield await _row(
                router, f"32,768 prompt logprobs in each of {count:,} events, to a client that pauses", 150
            )

    async def unread_answers(self) -> AsyncIterator[Row]:
        answer, count = _item(b'"output_token_logprobs":' + _filled(_ROW, 20 * 10**6)), self._count(80)
        async with rig({"decode": answer}) as router:
            pause = 4 * self._share
            await asyncio.gather(
                *(_expect(router, "/generate", {"text": "a"}, len(answer), pause) for _ in range(count))
            )
            yield await _row(router, f"{count} answers of 20 MB that nobody reads yet", 400)

    async def scrapes(self) -> AsyncIterator[Row]:
        series = [f'sglang:m{at // 20}{{model_name="rig",tp_rank="0",le="{at % 20}"}} {at}.0\n' for at in range(880)]
        settings = "".join(f',"setting_{at}":"value"' for at in range(600))
        answers = {
            "/metrics": "".join(series).encode(),
            "/server_info": f'{settings},"internal_states":[{{"a":1{settings}}}]'.encode(),
            "/v1/loads": json.dumps({"loads": [{f"count_{at}": at for at in range(60)}] * 8}).encode(),
        }
        for workers in (self._count(32) * 2, self._count(128) * 2):
            async with rig(answers, workers // 2) as router:
                for path, source in (("/engine_metrics", "/metrics"), ("/server_info",) * 2, ("/v1/loads",) * 2):
                    await _expect(router, path, None, workers * len(answers[source]) // 2)
                    yield await _row(router, f"{path} with {workers} workers")

    async def operations(self) -> AsyncIterator[Row]:
        pairs, held = self._count(512), self._count(4000)
        rank = {"num_used_tokens": 1, "max_total_num_tokens": 9, "num_running_reqs": 0, "total_prefill_busy_us": 0}
        async with rig({"/v1/loads?include=core,disagg,queues": _json({"loads": [rank]})}, pairs) as router:
            await asyncio.sleep(6 * self._share)  # A worker's figures need two readings.
            yield await _row(router, f"Starting with {2 * pairs:,} workers")
            for path, reader in (("/status", "fastlb status"), ("/metrics", "The status page")):
                began, size = time.monotonic(), (await router.call(path)).size
                note = f"{size / 1000:,.0f} KB in {time.monotonic() - began:.2f} s"
                yield await _row(router, f"{reader} with {2 * pairs:,} workers", note=note)
        async with rig({}) as router, asyncio.timeout(120):
            await router.call("/pause_generation", b"{}")
            waiting = [asyncio.create_task(router.call("/generate", b'{"text":"%d"}' % each)) for each in range(held)]
            while json.loads((await router.call("/get_load")).start)["load"] < held:
                await asyncio.sleep(0.05)
            await router.call("/continue_generation", b"{}")
            await asyncio.gather(*waiting)
            yield await _row(router, f"Holding {held:,} requests, and sending them")

    async def tenants(self) -> AsyncIterator[Row]:
        count = self._count(5000)
        tables = [f'[tenants.t{each}]\nkeys = ["key-{each}"]\ntokens_per_minute = 99999\n' for each in range(count)]
        with tempfile.TemporaryDirectory() as folder:
            (config := Path(folder) / "fastlb.toml").write_text("".join(tables[:-1]))
            async with rig({}, flags=["--config", str(config)]) as router, asyncio.timeout(60):
                config.write_text("".join(tables))
                while not await _is_served(router, b"x-api-key: key-%d\r\n" % (count - 1)):
                    await asyncio.sleep(0.05)
                yield await _row(router, f"Reloading a config file of {count:,} tenants")
                await router.call("/metrics")
                yield await _row(router, f"The status page with {count:,} tenants")

    async def merges(self) -> AsyncIterator[Row]:
        size, prompts = self._size, self._count(16_384)
        half = _item(b'"routed_experts":"%b"' % base64.b64encode(bytes(size * 3 // 8 + 1)))
        rows, each = _filled(_ROW, size), _filled(_ROW, size // prompts)
        batch = _repeated(_item(b'"input_token_logprobs":' + each), prompts), _repeated(_item(b'"a":1'), prompts)
        short, long = _item(b'"input_token_logprobs":[]'), _item(b'"output_token_logprobs":' + rows)
        cases = {
            "routed experts": (_EXPERTS, half, half),
            "routed experts, streamed": (_EXPERTS | {"stream": True}, _event(half) + _DONE, _event(half) + _DONE),
            "output logprobs in one event": (_LOGPROBS | {"stream": True}, _event(short) + _DONE, _event(long) + _DONE),
            "prompt logprobs": (_LOGPROBS, _item(b'"input_token_logprobs":' + rows), short),
            "output logprobs": (_LOGPROBS, short, long),
            f"logprobs of {prompts:,} prompts": (_LOGPROBS | {"text": ["a"] * prompts}, *batch),
        }
        answers: dict[str, bytes] = {}
        async with rig(answers) as router:
            for name, (request, answers["prefill"], answers["decode"]) in cases.items():
                await _expect(router, "/generate", request, size * 0.95)
                yield await _row(router, f"Merging {self._mb} of {name}")

    async def joins(self) -> AsyncIterator[Row]:
        token = b'{"token":"word","bytes":[119,111,114,100],"logprob":-1.2345678901234567,"top_logprobs":[]}'
        shape = b'{"choices":[{"index":0,"logprobs":{"content":%b}}],"metadata":{"weight_version":"1"}}'
        answers, samples = {"decode": shape % _filled(token, self._size // 8)}, self._count(1024)
        async with rig(answers) as router:
            await _expect(router, CHAT, {"messages": [], "n": 8}, self._size * 0.95)
            yield await _row(router, f"Joining {self._mb} of a chat with n = 8")
            answers["decode"] = _event(_item(b'"a":1')) * (self._size // 8 // 1000) + _DONE
            request = {"text": "a", "stream": True, "sampling_params": {"n": 8}}
            await _expect(router, "/generate", request, 8 * (len(answers["decode"]) - len(_DONE)))
            yield await _row(router, f"Joining a burst of {self._size // 1000:,} events with n = 8")
            long_events = {
                "/generate": (request | {"sampling_params": {"n": 2}}, _item(b'"output_token_logprobs":%b'), _ROW),
                CHAT: ({"messages": [], "stream": True, "n": 2}, shape, token),
            }
            for path, (request, event, item) in long_events.items():
                answers["decode"] = _event(event % _filled(item, self._size)) + _DONE
                await _expect(router, path, request, 2 * self._size)
                yield await _row(router, f"Joining two events of {self._mb} each from {path}")
            answers["decode"] = _item(b'"output_token_logprobs":' + _filled(_ROW, self._size // samples))
            await _expect(router, "/generate", {"text": "a", "sampling_params": {"n": samples}}, self._size * 0.95)
            yield await _row(router, f"Joining {self._mb} with n = {samples:,}")

    async def bodies(self) -> AsyncIterator[Row]:
        size, prompts = self._size, self._count(16_384)
        ids = _repeated(_filled(b"12345", size // prompts), prompts)
        texts = _repeated(b'"%b"' % (b"a" * (size // prompts)), prompts)
        cases = {
            "a chat": (CHAT, of_size("chat", size).body),
            "token ids": ("/generate", of_size("ids", size).body),
            f"{prompts:,} prompts of token ids": ("/generate", b'{"input_ids":%b}' % ids),
            f"{prompts:,} prompts of text": ("/generate", b'{"text":%b}' % texts),
            "text for /v1/tokenize": ("/v1/tokenize", b'{"prompt":%b}' % texts),
        }
        async with rig({}) as router:
            for name, (path, body) in cases.items():
                await router.call(path, body)
                yield await _row(router, f"A body with {self._mb} of {name}")
            chunks = b'9\r\n{"text":"\r\n%b2\r\n"}\r\n0\r\n\r\n' % (b"1\r\na\r\n" * (count := self._count(10**6)))
            await router.call("/generate", chunks, head=b"transfer-encoding: chunked\r\n")
            yield await _row(router, f"A body in {count:,} chunks")

    async def calls(self) -> AsyncIterator[Row]:
        # The requests to abort are never answered, so the prefill queue would keep most of them from the workers.
        async with rig({}, flags=["--disable-prefill-queue"]) as router:
            before, count = router.workers.connections, self._count(1000)
            for _ in range(count):
                await router.call("/v1/tokenize", b'{"prompt":"a"}')
            note = f"{router.workers.connections - before} new connections to workers"
            yield await _row(router, f"{count:,} calls of /v1/tokenize", note=note)
            for live in (self._count(250), self._count(4000)):
                yield await self._aborts(router, live)

    async def _aborts(self, router: Rig, live: int) -> Row:
        rids, held, running = [f"hold-{live}-{at}" for at in range(live)], router.workers.held, []
        async with asyncio.timeout(120):
            for count, rid in enumerate(rids, 1):
                running.append(asyncio.create_task(router.call("/generate", _json({"rid": rid, "text": "a"}))))
                while router.workers.held < held + 2 * count - (100 if count < live else 0):
                    await asyncio.sleep(0.001)
        await router.stall_ms()
        before, aborted = cpu_seconds(router.process), rids[:200]
        for rid in aborted:
            await router.call("/abort_request", b'{"rid":"%b"}' % rid.encode())
        note = f"{figure((cpu_seconds(router.process) - before) / len(aborted) * 1e6)} µs of CPU each"
        row = await _row(router, f"Aborts by rid among {live:,} requests", note=note)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        return row


GROUPS: list[Callable[[Cases], AsyncIterator[Row]]] = [
    *(Cases.unread_log, Cases.merged_stream, Cases.unread_answers, Cases.scrapes, Cases.operations, Cases.tenants),
    *(Cases.merges, Cases.joins, Cases.bodies, Cases.calls),
]


async def report(share: float) -> str:
    rows = [row.cells() for group in GROUPS async for row in group(Cases(share))]
    return table(["case", "longest stall, CPU ms", "peak MiB so far", "target", "also"], rows)


async def _row(router: Rig, case: str, target_mib: int | None = None, note: str = "") -> Row:
    return Row(case, await router.stall_ms(), router.peak_mib, target_mib, note)


async def _expect(router: Rig, path: str, request: object, least: float, pause: float = 0) -> None:
    answer = await router.call(path, None if request is None else _json(request), pause=pause)
    if answer.size < least or (answer.start.startswith(b"data:") and not answer.end.endswith(_DONE)):
        raise BadAnswers(f"{path} gave {answer.size:,} bytes of at least {least:,.0f}, ending in {answer.end!r}")


async def _is_served(router: Rig, head: bytes) -> bool:
    try:
        return bool(await router.call("/generate", b'{"text":"a"}', head=head))
    except BadAnswers:
        return False


def _json(document: object) -> bytes:
    return json.dumps(document).encode()


def _item(members: bytes) -> bytes:
    start = b'"finish_reason":{"type":"length"},"completion_tokens":1,"weight_version":"1"'
    return b'{"text":"a","meta_info":{%b,%b}}' % (start, members)


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def _repeated(item: bytes, count: int) -> bytes:
    return b"[%b%b]" % ((item + b",") * (count - 1), item)


def _filled(item: bytes, size: int) -> bytes:
    return _repeated(item, size // (len(item) + 1) + 1)
