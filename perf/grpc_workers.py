"""What a request and a token cost each router in front of gRPC workers, for which it also tokenizes and detokenizes.

The router has one core. Two plain stand-in schedulers and 32 clients share another, in this process. They are written
in Python and cannot saturate a router, so this gives CPU and no throughput. Needs the `grpc` extra.
"""

import argparse
import asyncio
import os
import statistics
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import grpc
import orjson
import uvloop
from smg_grpc_proto import sglang_scheduler_pb2 as pb  # type: ignore[import-untyped]
from smg_grpc_proto import sglang_scheduler_pb2_grpc as service

from perf.options import names_from, positive
from perf.process import Process, RouterError, free_port, router_process
from perf.report import figure, table
from perf.rig.fleet import router_command
from perf.rig.processes import ROUTER_CORE, WORKERS_CORE, cpu_seconds, hardware, on_core
from perf.rig.scenarios import Scenario, chat
from perf.streaming import Connection, RequestFailed, call

CLIENTS = 32
STEP_SECS = 0.01
ROUTERS = ("fastlb", "smg")  # With gRPC workers, sglang-router starts only if it can download a vocabulary.
SCENARIOS = (
    chat("1 KB chat", CLIENTS),
    chat("32 KB chat", CLIENTS, 32_000, 9),
    chat("streams of 100 tokens, at 100 a second", CLIENTS, tokens=100, streamed=True),
)
_TOKEN = 100  # This is one printable character in the usual vocabularies.
_CONTEXT = 2**20


class Scheduler(service.SglangSchedulerServicer):  # type: ignore[misc]
    def __init__(self, model: str) -> None:
        self._model = model

    async def Generate(self, request: Any, context: object) -> AsyncIterator[Any]:
        count, prompt = request.sampling_params.max_new_tokens, len(request.tokenized.input_ids)
        for made in range(1, count + 1) if request.stream else ():
            chunk = {"token_ids": [_TOKEN], "prompt_tokens": prompt, "completion_tokens": made}
            yield pb.GenerateResponse(request_id=request.request_id, chunk=chunk)
            await asyncio.sleep(STEP_SECS if made < count else 0)
        end = {"output_ids": [_TOKEN] * count, "prompt_tokens": prompt, "completion_tokens": count}
        yield pb.GenerateResponse(request_id=request.request_id, complete=end | {"finish_reason": "length"})

    async def HealthCheck(self, request: object, context: object) -> Any:
        return pb.HealthCheckResponse(healthy=True)

    async def Abort(self, request: object, context: object) -> Any:
        return pb.AbortResponse(success=True)

    async def GetLoads(self, request: object, context: object) -> Any:
        return pb.GetLoadsResponse(loads=[{"num_running_reqs": 0}])

    async def GetModelInfo(self, request: object, context: object) -> Any:
        names = {"model_path": self._model, "tokenizer_path": self._model, "served_model_name": "rig"}
        return pb.GetModelInfoResponse(is_generation=True, max_req_input_len=_CONTEXT, **names)

    async def GetServerInfo(self, request: object, context: object) -> Any:
        settings = {"disaggregation_mode": "null", "dp_size": 1, "context_length": _CONTEXT}
        return pb.GetServerInfoResponse(server_args=settings, sglang_version="0.5.23", start_time={"seconds": 1})


async def run(model: str, names: Sequence[str], rounds: int, seconds: float) -> list[list[str]]:
    async with AsyncExitStack() as stack:
        server = grpc.aio.server()
        service.add_SglangSchedulerServicer_to_server(Scheduler(model), server)
        urls = [f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}" for _ in range(2)]
        await server.start()
        stack.push_async_callback(server.stop, None)
        routers = []
        for name in names:
            port, metrics_port = free_port(), free_port()
            command = [*router_command(name, port, metrics_port), "--model-path", model, "--worker-urls", *urls]
            router = stack.enter_context(router_process(name, on_core(ROUTER_CORE, command)))
            await asyncio.to_thread(router.wait_until, partial(_serves, port))
            routers.append((router.process, port))
        rows = []
        for scenario in SCENARIOS:
            turns = [[await _cpu_us(*router, scenario, seconds) for router in routers] for _ in range(rounds)]
            rows.append([scenario.about, scenario.unit, *map(figure, map(statistics.median, zip(*turns, strict=True)))])
        return rows


def _serves(port: int) -> bool:
    try:
        return bool(call(port, SCENARIOS[0].path, SCENARIOS[0].body))
    except RequestFailed:
        return False


async def _cpu_us(router: Process, port: int, scenario: Scenario, seconds: float) -> float:
    """No two prompts are alike, so a cache of tokenized prompts saves nothing."""
    loop, before = asyncio.get_running_loop(), cpu_seconds(router)
    deadline = loop.time() + seconds

    async def client() -> int:
        tokens = 0
        with Connection(f"127.0.0.1:{port}", None, 60) as connection:
            while not tokens or loop.time() < deadline:
                body = scenario.body.replace(b"@@@@@@@@", os.urandom(4).hex().encode())
                if scenario.streamed:
                    got = (await connection.stream(scenario.path, body, 0)).tokens
                else:
                    got = orjson.loads(await connection.fetch(scenario.path, body))["usage"]["completion_tokens"]
                if got != scenario.tokens:
                    raise RequestFailed(f"an answer has {got} of {scenario.tokens} tokens")
                tokens += got
        return tokens

    counts = await asyncio.gather(*(client() for _ in range(scenario.connections)))
    return (cpu_seconds(router) - before) * 1e6 / sum(counts)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m perf.grpc_workers", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a folder with a model's tokenizer.json and chat template")
    parser.add_argument("--routers", type=names_from(ROUTERS), default=ROUTERS, help="routers, with commas")
    parser.add_argument("--rounds", type=positive(int), default=5, help="default: %(default)s")
    parser.add_argument("--seconds", type=positive(float), default=1, help="of each run (default: %(default)s)")
    options = parser.parse_args(argv)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {WORKERS_CORE})
    try:
        rows = uvloop.run(run(options.model, options.routers, options.rounds, options.seconds))
    except (RouterError, RequestFailed) as error:
        sys.exit(str(error))
    finally:
        os.sched_setaffinity(0, cores)
    print(f"{hardware()}. CPU in microseconds.\n\n{table(['scenario', 'per', *options.routers], rows)}")


if __name__ == "__main__":
    main()
