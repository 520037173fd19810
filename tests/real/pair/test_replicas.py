"""Two routers on one store, in front of real engines."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from perf.process import free_port
from tests.support.redis import RedisServer
from tests.support.waiting import wait_until

from ..harness import client
from .test_answers import TEXT, generate, params


@contextmanager
def replica(redis, port, log):
    """Start a router, and wait until it listens. It is stopped as a supervisor would stop it."""
    flags = ["--pd-disaggregation", "--state", redis.url, "--reuse-port", "--port", port, "--prometheus-port", 0]
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", "fastlb", *map(str, flags)], stderr=output)
    try:
        wait_until(lambda: "Listening on" in log.read_text())
        yield
    finally:
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


def test_a_rolling_restart_under_load_fails_no_request(fleet, plain, tmp_path):
    path, body = generate(text=TEXT, **params(max_new_tokens=4))
    expected, ports, texts = plain.post(path, json=body).json()["text"], [free_port(), free_port()], []
    is_over = threading.Event()

    def load(port):
        with client(f"http://127.0.0.1:{port}") as http:
            while not is_over.is_set():
                texts.append(http.post(path, json=body).raise_for_status().json()["text"])

    with RedisServer(tmp_path) as redis, ExitStack() as new, ExitStack() as first, ExitStack() as second:
        for old, port in zip((first, second), ports, strict=True):
            old.enter_context(replica(redis, port, tmp_path / f"old-{port}"))
        with client(f"http://127.0.0.1:{ports[0]}") as one, client(f"http://127.0.0.1:{ports[1]}") as other:
            for role in ("prefill", "decode"):
                one.post("/workers", json={"url": fleet.urls(role)[0], "worker_type": role}).raise_for_status()
            wait_until(lambda: other.get("/readiness").is_success)
        with ThreadPoolExecutor(4) as pool:
            loads = [pool.submit(load, port) for port in ports * 2]
            try:
                for old, port in zip((first, second), ports, strict=True):
                    new.enter_context(replica(redis, port, tmp_path / f"new-{port}"))
                    old.close()
                served = len(texts)
                wait_until(lambda: len(texts) > served + 8 or any(each.done() for each in loads))
            finally:
                is_over.set()
        for each in loads:
            each.result()
    assert served and set(texts) == {expected}
