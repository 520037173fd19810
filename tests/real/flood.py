"""Chats beside a flood on real engines, through the openai SDK. It takes minutes, so it runs only when it is named."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

import openai
import pytest

from engine_launch import SMALL_MODEL

from .harness import client, engines, router

SLOTS, FLOOD_THREADS, FLOOD_TOKENS = 8, 24, 200
TENANTS = {"tenant_api_key": ["chat:key-chat", "batch:key-batch"], "prometheus_port": 29999}


def ask(sdk, question, tokens, **options):
    messages = [{"role": "user", "content": question}]
    more = {"max_tokens": tokens, "temperature": 0, "extra_body": {"ignore_eos": True}}
    return sdk.chat.completions.create(model=SMALL_MODEL, messages=messages, **more, **options)


def chat(sdk, count):
    """The time to each first token, and each usage."""
    waits, usages = [], []
    for number in range(count):
        began = time.monotonic()
        chunks = ask(sdk, f"What is {number} and {began}?", 4, stream=True, stream_options={"include_usage": True})
        stamped = [(time.monotonic(), chunk) for chunk in chunks]
        waits.append(next(at for at, chunk in stamped if chunk.choices and chunk.choices[0].delta.content) - began)
        usages.append(stamped[-1][1].usage)
        time.sleep(0.5)
    return waits, usages


def beside_a_flood(fleet, count, threads, flood_headers, **options):
    """Returns the chats' 95th percentile. Each tenant's tokens must be the same in the metrics as in its answers."""
    with router(fleet, **options) as http, ThreadPoolExecutor(FLOOD_THREADS) as pool:
        sdks = {
            name: openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=f"key-{name}") for name in ("chat", "batch")
        }
        is_over = threading.Event()

        def flood(number):
            usages = []
            while not is_over.is_set():
                question = f"Story {number}.{len(usages)}"
                usages.append(
                    ask(sdks["batch"], question, FLOOD_TOKENS + 5 * number, extra_headers=flood_headers).usage
                )
            return usages

        warm_up, floods = chat(sdks["chat"], 1)[1], pool.map(flood, range(threads))
        time.sleep(3)
        waits, usages = chat(sdks["chat"], count)
        is_over.set()
        seen = {"chat": warm_up + usages, "batch": [usage for each in floods for usage in each]}
        with client("http://127.0.0.1:29999") as metrics:
            counts = dict(line.rsplit(" ", 1) for line in metrics.get("/metrics").text.splitlines())
    for name, usages in seen.items() if "tenant_api_key" in options else ():
        counted = [
            float(counts[f'fastlb_tenant_{kind}_tokens_total{{tenant="{name}"}}']) for kind in ("prompt", "output")
        ]
        assert counted == [sum(each.prompt_tokens for each in usages), sum(each.completion_tokens for each in usages)]
    return quantiles(waits, n=20, method="inclusive")[-1]


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("roles", [{"prefill": 0, "decode": 0, "plain": 1}, {"prefill": 1, "decode": 1}], ids=str)
def test_chats_pass_a_flood_of_bulk_and_the_counts_are_the_engines(roles):
    with engines(**roles, engine_flags=["--max-running-requests", str(SLOTS)]) as fleet:
        alone = beside_a_flood(fleet, 20, 0, {}, **TENANTS)
        with_bulk = beside_a_flood(fleet, 40, FLOOD_THREADS, {"x-smg-priority": "bulk"}, **TENANTS)
        unclassed = beside_a_flood(fleet, 2, FLOOD_THREADS, {}, prometheus_port=29999)
    print(f"\n{roles}: {alone:.2f} s alone, {with_bulk:.2f} s beside bulk, {unclassed:.2f} s with no classes")
    assert with_bulk < unclassed
