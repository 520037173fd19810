"""Command lines and addresses that people use with sglang-router and smg."""

import argparse
import asyncio
import shlex
import socket

import pytest

import fastlb
from fastlb.cli import make_parser
from tests.support import GENERATE, STREAMED, Client, is_whole, until
from tests.support.process import answers, in_own_network

# These have the flags of the named projects' manifests and launchers, with other names and addresses.
PUBLIC = {
    "smg's chart": """--host 0.0.0.0 --port 30000 --policy cache_aware --worker-urls http://a:1 grpc://b:1
        --cache-threshold 0.3 --balance-abs-threshold 64 --balance-rel-threshold 1.5 --eviction-interval 120
        --max-tree-size 67108864 --block-size 16 --max-payload-size 536870912 --request-timeout-secs 1800
        --max-concurrent-requests -1 --queue-size 100 --queue-timeout-secs 60 --retry-max-retries 5
        --retry-initial-backoff-ms 50 --retry-max-backoff-ms 30000 --retry-backoff-multiplier 1.5
        --retry-jitter-factor 0.2 --cb-failure-threshold 10 --cb-success-threshold 3 --cb-timeout-duration-secs 60
        --cb-window-duration-secs 120 --health-failure-threshold 3 --health-success-threshold 2
        --health-check-timeout-secs 5 --health-check-interval-secs 60 --health-check-endpoint /health
        --prometheus-port 29000 --log-level info --log-json --enable-trace --otlp-traces-endpoint a:4317""",
    "ome, pairs": """--host 0.0.0.0 --port 8080 --pd-disaggregation --policy power_of_two --service-discovery
        --service-discovery-namespace a --service-discovery-port 8080
        --prefill-selector 'component=engine ome.io/inferenceservice=a'
        --decode-selector 'component=decoder ome.io/inferenceservice=a'""",
    "ome, plain": """--host 0.0.0.0 --port 8080 --service-discovery --service-discovery-namespace a
        --service-discovery-port 8080 --selector 'component=engine ome.io/inferenceservice=a'
        --request-id-headers opc-request-id --log-json --disable-retries --disable-circuit-breaker""",
    "rbg": """--log-level debug --pd-disaggregation --host 0.0.0.0 --port 8000 --prefill http://p-0.s-p:8000 34000
        --decode http://d-0.s-d:8000 --policy random --prometheus-host 0.0.0.0 --prometheus-port 9090""",
    "srt-slurm": """--pd-disaggregation --prefill grpc://a:1 30001 --prefill http://b:1 --decode http://c:1
        --host 0.0.0.0 --port 8000 --policy cache_aware""",
}


def read(line):
    return fastlb.RouterArgs.from_cli_args(make_parser().parse_args(shlex.split(line))).resolved()


def without_effect(args):
    return [notice.partition(" has no effect")[0] for notice in args.notices()]


@pytest.mark.parametrize("source", PUBLIC)
def test_public_command_line_is_taken(source):
    assert without_effect(read(PUBLIC[source])) == ["--block-size"] * ("--block-size" in PUBLIC[source])


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("--eviction-interval 7", "eviction_interval_secs", 7),
        ("--ca-cert-path a --ca-cert-path=b", "ca_cert_paths", ["a", "b"]),
        ("--worker-url a:1", "worker_urls", ["http://a:1"]),
        ("--pd", "pd_disaggregation", True),
        ("--model a", "model_path", "a"),
        ("--spill-abs-threshold 7", "balance_abs_threshold", 7),
        ("--prefill a:1 --decode b:1", "pd_disaggregation", True),
        ("--service-discovery --prefill-selector a=p --decode-selector a=d", "pd_disaggregation", True),
        ("--worker-urls HTTP://A/Team/m-1/", "worker_urls", ["http://a:80/Team/m-1"]),
    ],
)
def test_other_spelling(line, field, value):
    assert getattr(read(line), field) == value


def test_tuning_flags_each_get_one_notice():
    args = read("--upstream-http2 --backend sglang --block-size 1 --block-size=2 --routing-key-headers a b --port 1")
    assert without_effect(args) == ["--upstream-http2", "--backend", "--block-size", "--routing-key-headers"]
    assert args.port == 1


def test_a_trainer_may_give_tuning_flags_and_attributes_and_keeps_its_own():
    parser = argparse.ArgumentParser()
    for flag in ("--block-size", "--model", "--state"):
        parser.add_argument(flag, default="the trainer's")
    fastlb.RouterArgs.add_cli_args(parser, use_router_prefix=True)
    args = fastlb.RouterArgs.from_cli_args(parser.parse_args(["--router-cache-ttl-secs", "1"]), use_router_prefix=True)
    args.worker_stall_secs = 1
    assert without_effect(args.resolved()) == ["--cache-ttl-secs", "--worker-stall-secs"]
    assert args.model_path is None and args.state is None


@pytest.mark.parametrize(("line", "said"), [("--admin=hunter2", "could match"), ("--jwt-iss hunter2", "--jwt-issuer")])
def test_a_refused_abbreviation_is_named_without_its_value(line, said, capsys):
    with pytest.raises(SystemExit):
        read(line)
    assert said in (message := capsys.readouterr().err) and "hunter2" not in message


def test_a_worker_url_that_looks_like_an_sdks_gets_a_notice():
    assert "http://a:1/v1/v1/chat" in read("--worker-urls http://a:1/v1/").notices()[0]


async def test_workers_behind_an_ingress_that_routes_by_path(cluster):
    engines = {role: await cluster.start(role) for role in ("prefill", "decode")}

    async def copy(reader, writer, edit):
        while data := await reader.read(2**16):
            writer.write(edit(data))
        writer.close()

    async def ingress(reader, writer):
        first = await reader.read(2**16)
        for role, engine in engines.items():
            if (prefix := b" /team/%b/" % role.encode()) in first:
                theirs = await asyncio.open_connection("127.0.0.1", engine.port)
                theirs[1].write(first.replace(prefix, b" /"))
                up = copy(reader, theirs[1], lambda data, prefix=prefix: data.replace(prefix, b" /"))
                await asyncio.gather(up, copy(theirs[0], writer, bytes), return_exceptions=True)
        writer.close()

    async with await asyncio.start_server(ingress, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/team"
        args = read(f"--port 0 --prometheus-port 0 --prefill {url}/prefill --decode {url}/decode/")
        async with fastlb.Router(args) as router, Client(router.url) as client:
            await until(lambda: answers(router.url))
            for body in (GENERATE, STREAMED, GENERATE | {"padding": "x" * 2**15}):
                assert is_whole(await client.post("/generate", body))
            assert (await client.post("/flush_cache")).status == 200
            workers = (await client.get("/workers")).json["workers"]
            assert [worker["url"] for worker in workers] == [f"{url}/prefill", f"{url}/decode"]
            assert (await client.get(f"/workers/{workers[0]['id']}/model_info")).status == 200


async def test_connect_timeout_bounds_the_wait_for_a_worker_that_does_not_accept():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        args = read(
            f"--port 0 --prometheus-port 0 --connect-timeout 0.05 --worker-urls 127.0.0.1:{full.getsockname()[1]}"
        )
        async with fastlb.Router(args) as router, Client(router.url) as client:
            # Entering waits for the first try, but not for as long as the default timeout.
            assert "cannot connect: timed out" in (await client.get("/workers")).text


def test_the_unspecified_ipv6_address_serves_both_families_and_trusts_local_callers():
    assert in_own_network("tests.http.dual_stack")[0] == [[200, 202, 200]] * 4
