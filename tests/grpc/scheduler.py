"""A stand-in for SGLang 0.5.23's gRPC scheduler service, with the habits of the real one that matter to a router."""

import asyncio
import itertools
import json

import grpc
from google.protobuf.struct_pb2 import Struct
from smg_grpc_proto import sglang_scheduler_pb2 as pb
from smg_grpc_proto import sglang_scheduler_pb2_grpc as service
from smg_grpc_proto.generated import common_pb2

from .vocabulary import EOS, SIZE, ids

ANSWER = "Hé 𠮷, ok"
CONTEXT = 4096
_starts = itertools.count(1)


def logprob(token):
    return -token / 64


def top(token, count):
    tokens = [(token + rank) % SIZE for rank in range(count)]
    return {"values": map(logprob, tokens), "token_ids": tokens}


def struct(fields):
    message = Struct()
    message.update(fields)
    return message


class Scheduler(service.SglangSchedulerServicer):
    def __init__(self, role="null", rooms=None, model=None, **settings):
        self.role, self.settings, self.model = role, settings, model or {}
        self.output = [*ids(ANSWER), EOS]  # whatever the prompt
        self.end_token = EOS
        self.stall_after = None  # tokens
        self.go_on = asyncio.Event()
        self.failure = None  # (after how many tokens, status code)
        self.healthy, self.port, self.sent = True, 0, 0
        self.requests, self.running, self.aborted, self.flushes = [], set(), [], []
        self._rooms = rooms

    @property
    def url(self):
        return f"grpc://127.0.0.1:{self.port}"

    async def start(self):
        self._server, self._started = grpc.aio.server(), next(_starts)
        service.add_SglangSchedulerServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        await self._server.start()
        return self

    async def stop(self, grace=None):
        await self._server.stop(grace)

    async def Generate(self, request, context):
        self.requests.append(request)
        self.running.add(request.request_id)  # as in the real one, a cancelled call does not always end it
        if self.role != "null":
            await self._meet(request.disaggregated_params)
        output, ending = self._plan(request.sampling_params)
        step = request.sampling_params.stream_interval or 1
        cuts = sorted({0, min(1, len(output)), *range(1, len(output), step), len(output)})
        for start, end in list(itertools.pairwise(cuts)) or [(0, 0)]:
            if self.failure and start >= self.failure[0]:
                self.running.discard(request.request_id)
                await context.abort(self.failure[1], "as planned")
            if self.stall_after is not None and start >= self.stall_after:
                await self.go_on.wait()
            chunk = {"token_ids": output[start:end], "cached_tokens": 1, **self._scores(request, output, start, end)}
            yield pb.GenerateResponse(chunk=chunk)
            self.sent = end
        self.running.discard(request.request_id)
        yield pb.GenerateResponse(complete={"output_ids": output[start:], **ending})

    async def _meet(self, peer):
        assert peer.bootstrap_room > 0
        room = self._rooms.setdefault((peer.bootstrap_host, peer.bootstrap_port, peer.bootstrap_room), {})
        assert self.role not in room
        room[self.role] = True
        both = room.setdefault("both", asyncio.Event())
        if len(room) == 3:
            both.set()
        await both.wait()

    def _plan(self, params):
        limit = params.max_new_tokens if params.HasField("max_new_tokens") else CONTEXT
        output = self.output[: min(limit, 1) if self.role == "prefill" else limit]
        for at, token in enumerate(output):
            text = bytes(each for each in output[: at + 1] if each < 256) if params.stop else b""
            for stop in params.stop:
                if stop.encode() in text:
                    return output[: at + 1], {"finish_reason": "stop", "matched_stop_str": stop}
            if token in (self.end_token, *params.stop_token_ids) and not params.ignore_eos:
                return output[: at + 1], {"finish_reason": "stop", "matched_token_id": token}
        return output, {"finish_reason": "length"}

    def _scores(self, request, output, start, end):
        if not request.return_logprob:
            return {}
        new, count, asked = output[start:end], request.top_logprobs_num, request.token_ids_logprob
        rows = {"token_logprobs": map(logprob, new), "token_ids": new}
        rows["top_logprobs"] = [top(token, count) for token in new if count]
        rows["token_ids_logprobs"] = [{"values": map(logprob, asked), "token_ids": asked} for _ in new if asked]
        if start or request.logprob_start_len < 0 or self.role == "decode":
            return {"output_logprobs": rows}
        prompt = request.tokenized.input_ids[request.logprob_start_len :]
        inputs = {"token_logprobs": [{}, *({"value": logprob(token)} for token in prompt[1:])], "token_ids": prompt}
        inputs["top_logprobs"] = [{}, *(top(token, count) for token in prompt[1:])] if count else []
        return {"output_logprobs": rows, "input_logprobs": inputs}

    async def Embed(self, request, context):
        return pb.EmbedResponse(embedding=[token / 2 for token in request.tokenized.input_ids])

    async def Abort(self, request, context):
        self.aborted.append(request.request_id)
        self.running.discard(request.request_id)
        return pb.AbortResponse(success=True)

    async def HealthCheck(self, request, context):
        return pb.HealthCheckResponse(healthy=self.healthy)

    async def FlushCache(self, request, context):
        self.flushes.append(request.timeout_s)
        return common_pb2.FlushCacheResponse(success=not self.running, message="busy")

    async def GetLoads(self, request, context):
        return pb.GetLoadsResponse(loads=[{"num_running_reqs": len(self.running), "gen_throughput": 2.5}])

    async def GetModelInfo(self, request, context):
        model = {"model_path": "tiny", "is_generation": True, "max_req_input_len": CONTEXT - 6}
        model |= {name: json.dumps(each) if isinstance(each, dict) else each for name, each in self.model.items()}
        return pb.GetModelInfoResponse(max_context_length=9000, vocab_size=128256, **model)  # both wrong, as the real

    async def GetServerInfo(self, request, context):
        settings = {"disaggregation_mode": self.role, "disaggregation_bootstrap_port": 8998, "dp_size": 1}
        settings |= {"random_seed": 7, "api_key": "hush", "watchdog_timeout": float("inf"), "lora_paths": [None]}
        return pb.GetServerInfoResponse(
            server_args=struct(settings | self.settings),
            scheduler_info=struct({"max_total_num_tokens": 9000}),
            sglang_version="0.5.23",
            start_time={"seconds": self._started},
        )
