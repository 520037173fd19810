"""What a trainer or an operator does to an engine directly, and what they see through the router."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.support.waiting import wait_until

from ..harness import client

SCHEDULER = "sglang::scheduler"  # An engine gives its scheduler process this title.
STEPS = 3  # There are this many checkpoints. The engines are launched from checkpoint 0.
PROMPTS = ["The capital of France is", "Once upon a time", "One, two, three,", "Dear friend,"]


class Engine:
    """One real engine, reached without the router."""

    def __init__(self, worker, admin_key, checkpoints):
        self.worker, self.url, self.http = worker, worker.url, client(worker.url, admin_key)
        self._checkpoints = checkpoints

    def post(self, path, **body):
        return post(self.http, path, **body)

    def load(self, step, version):
        self.post("/update_weights_from_disk", model_path=str(self._checkpoints / str(step)), weight_version=version)

    def reset(self):
        self.post("/abort_request", abort_all=True)
        self.post("/continue_generation")
        self.flush()
        self.load(0, "default")

    def flush(self):
        """Only an idle engine flushes its cache."""
        wait_until(lambda: self.http.get("/flush_cache").is_success)

    @property
    def version(self):
        return self.http.get("/model_info").json()["weight_version"]

    @property
    def loads(self):
        [rank] = self.http.get("/v1/loads").json()["loads"]
        return rank

    @property
    def requests(self):
        """How many generation requests the engine has answered, by its own log."""
        return self.worker.log_path.read_text().count("POST /generate ")

    def pids(self, title):
        """Those of the engine's processes whose command line holds `title`."""
        commands, launch = _commands(), "\0".join(self.worker.spec.command)
        [group] = {os.getpgid(pid) for pid, command in commands.items() if command.startswith(launch)}
        return [pid for pid, command in commands.items() if title in command and os.getpgid(pid) == group]

    @contextmanager
    def frozen(self, title):
        pids = self.pids(title)
        assert pids
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)


def _commands():
    """The tests have a PID namespace of their own, so they have started every process that they can see."""
    return {int(path.parent.name): path.read_text() for path in Path("/proc").glob("[0-9]*/cmdline")}


def post(http, path, **body):
    reply = http.post(path, json=body)
    assert reply.is_success, f"{path}: {reply.status_code} {reply.text}"
    return reply


def on_each(items, action):
    """Act on all at once, as a trainer does."""
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(action, items))


def request(prompt=PROMPTS[0], tokens=8, **fields):
    return {
        "text": prompt,
        "sampling_params": {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True},
    } | fields


def generate(http, prompt=PROMPTS[0], **fields):
    """The answer, or the last event of its stream."""
    reply = post(http, "/generate", **request(prompt, **fields))
    return last_event(reply.text.splitlines()) if fields.get("stream") else reply.json()


def last_event(lines):
    *_, last, done = [line.removeprefix("data: ") for line in lines if line]
    assert done == "[DONE]" and "error" not in json.loads(last), last
    return json.loads(last)


def roll_out(http, **fields):
    """The tokens for all prompts, which are sent at once."""
    return on_each(PROMPTS, lambda prompt: generate(http, prompt, **fields)["output_ids"])


def status(http, engine):
    """The router's word on an engine."""
    return next(each for each in http.get("/workers").json()["workers"] if each["url"] == engine.url)


def reason(http, engine):
    return status(http, engine)["reason"] or ""


@contextmanager
def in_background(function, *arguments, **options):
    """The future of a call. Nothing waits for it at the end, so a test that fails does not hang on it."""
    pool = ThreadPoolExecutor(1)
    try:
        yield pool.submit(function, *arguments, **options)
    finally:
        pool.shutdown(wait=False)
