"""One streamed answer, and a command to try next."""

import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engine_launch.args import LaunchError
from fastlb.commands.client import Client
from fastlb.telemetry.access import LOGGER

PATH = "/v1/chat/completions"
QUESTION = "In one sentence, what is a load balancer?"


def chat(model: str, question: str) -> dict[str, Any]:
    # The request is greedy, because the small default model often strays when it samples.
    return {"model": model, "messages": [{"role": "user", "content": question}], "max_tokens": 48, "temperature": 0}


@contextmanager
def access_lines_held() -> Iterator[None]:
    """The router logs its requests only after the block, since it shares the terminal with the answer."""
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    LOGGER.addFilter(hold)
    try:
        yield
    finally:
        LOGGER.removeFilter(hold)
        for record in held:
            LOGGER.handle(record)


def stream_answer(client: Client, model: str) -> None:
    print(f"\n> {QUESTION}", flush=True)
    with client.open("POST", PATH, chat(model, QUESTION) | {"stream": True}) as response:
        if response.status != 200:
            raise LaunchError(f"the demo request got {response.status}: {response.read().decode()}")
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise LaunchError(f"the demo request failed: {event['error']}")
                for choice in event["choices"]:
                    print(choice["delta"].get("content") or "", end="", flush=True)
    print("\n", flush=True)


def curl_line(url: str, model: str, *, keyed: bool) -> str:
    body = json.dumps(chat(model, "What is the capital of France?"))
    line = shlex.join(["curl", url + PATH, "-H", "Content-Type: application/json", "-d", body])
    return f'{line} -H "Authorization: Bearer $FASTLB_API_KEY"' if keyed else line
