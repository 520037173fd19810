"""The OpenAI and Anthropic routes, each a translation to and from a native request."""

import uuid
from contextlib import aclosing

from . import model, speller
from .faults import Failure
from .native import DONE, event, finish, flat_error, raise_if_failed
from .scheduler import Invalid, Job

PASSED_ON = (
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank", "disagg_prefill_dp_rank"),
    *("rid", "lora_path", "return_routed_experts", "routed_experts_start_len", "session_params"),
)
CREATED = 1767225600


def truthy(value):
    """A boolean as pydantic reads it."""
    return value.lower() in ("1", "true", "yes", "on", "t", "y") if isinstance(value, str) else bool(value)


class Dialect:
    required = None  # the field that holds the prompt
    limit_field = "max_tokens"

    def __init__(self, engine, call):
        self.engine, self.call, self.body = engine, call, call.json
        self.reported = {}  # how many tokens of each sequence the client has

    @classmethod
    async def serve(cls, engine, call):
        self = cls(engine, call)
        try:
            if not call.headers.get("content-type", "").lower().startswith("application/json"):
                raise Invalid("Unsupported Media Type: Only 'application/json' is allowed")
            if self.required not in self.body:
                raise Invalid(f"{self.required}: Field required")
            self.job = Job(engine, call, self.native())
            if truthy(self.body.get("stream")):
                return await self._stream()
            await call.reply(self.whole(await finish(self.job)))
        except Invalid as error:
            await call.reply(self.error(str(error), 400), 400)
        except Failure as failure:
            await call.reply(self.error(failure.message, failure.status), failure.status)

    async def _stream(self):
        await self._write(self.opening())
        try:
            async with aclosing(self.job.run()) as gossip:
                async for sequence in gossip:
                    raise_if_failed(sequence)
                    await self._write(self.events(sequence, self.reported.get(sequence, 0)))
                    self.reported[sequence] = len(sequence.output)
            await self._write(self.closing())
        except Failure as failure:
            await self._write(self.error_events(failure))
        self.call.end()

    async def _write(self, events):
        for data in events:
            self.call.start_stream()
            await self.call.write(data)

    def native(self):
        body = self.body
        try:
            params = {"n": 1 if body.get("n") is None else int(body["n"])}
        except (TypeError, ValueError):
            raise Invalid("n: Input should be a valid integer") from None
        limit = body.get("max_completion_tokens") or body.get(self.limit_field)
        params |= {"max_new_tokens": limit, "temperature": body.get("temperature")}
        params["sampling_seed"] = None if body.get("seed") is None else int(body["seed"])
        fields = {name: body.get(name) for name in PASSED_ON} | self.prompt() | {"sampling_params": params}
        if "x-data-parallel-rank" in self.call.headers:
            fields["routed_dp_rank"] = int(self.call.headers["x-data-parallel-rank"])
        if adapter := str(body.get("model")).partition(":")[2]:
            fields["lora_path"] = adapter
        return fields

    def prompt(self):
        return {"text": repr([self.body.get(name) for name in ("tools", "system", "instructions", self.required)])}

    def opening(self):
        return []

    def usage(self):
        sequences = self.job.sequences
        prompt = sum(len(sequence.prompt) for sequence in sequences[:: self.job.n])
        return prompt, sum(len(sequence.output[: sequence.limit]) for sequence in sequences)


class OpenAI(Dialect):
    error = staticmethod(flat_error)

    def error_events(self, failure):
        return [event({"error": flat_error(failure.message, failure.status)}), *self.closing()]

    def envelope(self, kind, choices, sequence=None):
        rid = (sequence or self.job.sequences[0]).rid
        return {"id": rid, "object": kind, "created": CREATED, "model": self.body.get("model"), "choices": choices}

    def whole(self, sequences):
        reply = self.envelope(self.kind, [self.choice(sequence) for sequence in sequences])
        if (sglext := self.sglext()) and int(self.body.get("n") or 1) > 1:
            sglext["sglext"]["spec_tokens_details"] = []
        return reply | self.usage_field() | {"metadata": {"weight_version": self.engine.weight_version}} | sglext

    def closing(self):
        if sglext := self.sglext():
            yield event(self.envelope(self.chunk_kind, []) | {"usage": None} | sglext)
        if truthy((self.body.get("stream_options") or {}).get("include_usage")):
            yield event(self.envelope(self.chunk_kind, []) | self.usage_field())
        yield DONE

    def chunk(self, sequence, choice):
        return event(self.envelope(self.chunk_kind, [choice], sequence) | {"usage": None})

    def usage_field(self):
        prompt, completion = self.usage()
        counts = {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}
        return {"usage": counts | {"prompt_tokens_details": None, "reasoning_tokens": 0}}

    def sglext(self):
        experts = self.job.sequences[0].result()["meta_info"].get("routed_experts")
        found = {"routed_experts": experts} if experts else {}
        kv = self.job.sequences[0].kv
        if truthy(self.body.get("return_cached_tokens_details")) and kv and kv.cached_tokens:
            found["cached_tokens_details"] = {"device": kv.cached_tokens, "host": 0}
        return {"sglext": found} if found else {}

    @staticmethod
    def ending(sequence):
        return {"finish_reason": sequence.finish_reason and sequence.finish_reason["type"], "matched_stop": None}


class Completions(OpenAI):
    required = "prompt"
    kind = chunk_kind = "text_completion"

    def prompt(self):
        prompt, top = self.body["prompt"], self.body.get("logprobs")
        if self.body.get("max_tokens") == 0:
            raise Invalid("max_tokens must be positive")
        is_text = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], str))
        return {
            "text" if is_text else "input_ids": prompt,
            "return_logprob": top is not None,
            "top_logprobs_num": int(top or 0),
            "logprob_start_len": 0 if truthy(self.body.get("echo")) and top else -1,
            "return_text_in_logprobs": True,
        }

    def choice(self, sequence, since=0):
        result = sequence.result(since)
        text, meta, logprobs = result["text"], result["meta_info"], None
        if truthy(self.body.get("echo")) and not since:
            text = model.decode(sequence.prompt) + text
        if "output_token_logprobs" in meta:
            sides = ["output"] if since else ["input", "output"]
            entries = [entry for side in sides for entry in meta[f"{side}_token_logprobs"]]
            tops = [row for side in sides for row in meta.get(f"{side}_top_logprobs", [])]
            logprobs = {
                "text_offset": [-1] * len(entries),
                "token_logprobs": [entry[0] for entry in entries],
                "tokens": [entry[2] for entry in entries],
                "top_logprobs": [row and {piece: value for value, _, piece in row} for row in tops],
            }
        ids = {"token_ids": result["output_ids"]} | ({} if since else {"prompt_token_ids": sequence.prompt})
        choice = {"index": sequence.index, "text": text, "logprobs": logprobs} | self.ending(sequence)
        return choice | (ids if self.body.get("return_token_ids") else {})

    def events(self, sequence, since):
        return [self.chunk(sequence, self.choice(sequence, since))]


class Chat(OpenAI):
    required = "messages"
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def prompt(self):
        wanted = truthy(self.body.get("logprobs"))
        prompt = {"text": templated(self.engine, self.body)} if self.engine.spells else super().prompt()
        return prompt | {"return_logprob": wanted, "return_text_in_logprobs": True}

    def deltas(self, sequence, since):
        if not self.engine.reasons:
            return {"content": sequence.result(since)["text"]}
        begun = speller.decode(sequence.prompt).partition(speller.ANSWER.decode())[2]
        if speller.CLOSE in begun:
            return {"content": sequence.result(since)["text"]}
        earlier, now = (
            speller.parsed(speller.text_of(sequence.prompt, output), speller.OPEN in begun)
            for output in (sequence.output[:since], sequence.output)
        )
        return {name: now[at][len(earlier[at]) :] for at, name in enumerate(("reasoning_content", "content"))}

    @staticmethod
    def logprobs(result):
        entries = result["meta_info"].get("output_token_logprobs")
        return entries and {"content": [{"token": text, "logprob": p, "top_logprobs": []} for p, _, text in entries]}

    def choice(self, sequence):
        result = sequence.result()
        message = {"role": "assistant", "content": result["text"], "reasoning_content": None, "tool_calls": None}
        choice = {"index": sequence.index, "message": message, "logprobs": self.logprobs(result)}
        meta = {"meta_info": result["meta_info"]} if self.body.get("return_meta_info") else {}
        return choice | self.ending(sequence) | meta

    def events(self, sequence, since):
        def chunk(delta, logprobs=None, finish_reason=None, matched_stop=None):
            choice = {"index": sequence.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
            return self.chunk(sequence, choice | {"matched_stop": matched_stop})

        result = sequence.result(since)
        if sequence not in self.reported:
            yield chunk({"role": "assistant", "content": ""})
        for name, text in self.deltas(sequence, since).items():
            if text:
                yield chunk({name: text}, self.logprobs(result))
        if self.body.get("user") == "calls a tool" and len(sequence.output) == 3:
            yield chunk({"tool_calls": [{"index": 0, "id": "call_1", "function": {"name": "f", "arguments": ""}}]})
        if sequence.finish_reason:
            yield chunk({}, **self.ending(sequence))


def templated(engine, body):
    messages, begun = body["messages"], ""
    if body.get("continue_final_message"):
        messages, begun = messages[:-1], messages[-1]["content"]
    return repr([body.get("tools"), messages]) + speller.ANSWER.decode() + speller.OPEN * engine.opens_reasoning + begun


def named(kind, **fields):
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


class Responses(Dialect):
    required, limit_field = "input", "max_output_tokens"

    def native(self):
        self.id = self.body.get("request_id") or f"resp_{uuid.uuid4().hex}"
        previous = self.body.get("previous_response_id")
        if previous and previous not in self.engine.responses:
            raise Invalid(f"Response with id '{previous}' not found.")
        return super().native() | {"rid": self.id}

    def error(self, message, status):
        return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": status}}

    def response(self, status, **fields):
        head = {"id": self.id, "object": "response", "created_at": CREATED, "model": self.body.get("model")}
        return head | {"output": [], "status": status, "error": None} | fields

    def whole(self, sequences):
        content = [{"type": "output_text", "text": sequences[0].result()["text"], "annotations": []}]
        usage = dict(zip(("input_tokens", "output_tokens"), self.usage(), strict=True))
        output = [{"type": "message", "role": "assistant", "content": content}]
        reply = self.response("completed", output=output, usage=usage)
        if self.engine.role == "plain" and self.body.get("store", True):
            self.engine.responses[self.id] = reply
        return reply

    def opening(self):
        return [named(f"response.{kind}", response=self.response("in_progress")) for kind in ("created", "in_progress")]

    def events(self, sequence, since):
        return [named("response.output_text.delta", delta=sequence.result(since)["text"])]

    def closing(self):
        return [named("response.completed", response=self.whole(self.job.sequences))]

    def error_events(self, failure):
        error = {"code": "server_error", "message": failure.message}
        return [named("response.failed", response=self.response("failed", error=error))]


class Messages(Dialect):
    required = "messages"

    def error(self, message, status):
        kind = "invalid_request_error" if status == 400 else "api_error"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def message(self, content, stop_reason):
        usage = dict(zip(("input_tokens", "output_tokens"), self.usage(), strict=True))
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "content": content}
        return head | {"model": self.body.get("model"), "stop_reason": stop_reason, "usage": usage}

    def whole(self, sequences):
        return self.message([{"type": "text", "text": sequences[0].result()["text"]}], "max_tokens")

    def opening(self):
        return [named("message_start", message=self.message([], None))]

    def events(self, sequence, since):
        if sequence not in self.reported:
            yield named("content_block_start", index=0, content_block={"type": "text", "text": ""})
        yield named(
            "content_block_delta", index=0, delta={"type": "text_delta", "text": sequence.result(since)["text"]}
        )

    def closing(self):
        yield named("content_block_stop", index=0)
        yield named("message_delta", delta={"stop_reason": "max_tokens"}, usage={"output_tokens": self.usage()[1]})
        yield named("message_stop")

    def error_events(self, failure):
        return [named("error", error=self.error(failure.message, failure.status)["error"]), named("message_stop")]
