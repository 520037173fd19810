"""Engines whose answers can be continued. Each token names its place in the answer, so a lost or doubled one shows."""

import re

import orjson

from perf.replay.trace import prompt_text

from .workers import Process

_CONTENT = re.compile(rb'"content":"([^"]*)"')


class ResumingProcess(Process):
    def __init__(self, worker, engine):
        super().__init__(worker, engine)
        self._told = {}  # Each job's client has this many of its tokens.

    def _carried(self, body):
        if "input_ids" in body:
            return len(body["input_ids"]) - self._record(body).ask.request.tokens
        return len(body["messages"][-1]["content"].split()) if body.get("continue_final_message") else 0

    def request_in(self, body):
        request = super().request_in(body)
        return request._replace(output_tokens=request.output_tokens - self._carried(body))

    def serve(self, connection, path, body):
        if self.worker.fault == "freezes" or path not in ("/tokenize", "/detokenize"):
            super().serve(connection, path, body)
        elif path == "/detokenize":
            connection.reply({"text": ""})
        elif body.get("add_special_tokens", True):
            asked = (each.ask.request for each in self.worker.run.open if not each.ask.is_chat)
            counts = (each.tokens for each in asked if prompt_text(each).decode() == body["prompt"])
            connection.reply({"tokens": [0] * next(counts, 0)})
        else:
            connection.reply({"tokens": [0] * len(body["prompt"].split())})

    def answer(self, body, job):
        answer, carried = super().answer(body, job), self._carried(body)
        if not body["stream"]:
            return answer
        counts = answer.get("meta_info") or answer["usage"]
        counts["prompt_tokens"] += carried
        end = carried + counts["completion_tokens"]
        if "meta_info" in answer:
            return answer | {"text": answer["text"] + " ", "output_ids": list(range(carried, end))}
        [choice], weights = answer["choices"], ".".join(job.weights)
        text = "".join(f" {place}.{weights}" for place in range(self._told.get(job, carried), end))
        self._told[job] = end
        return answer | {
            "choices": [{"index": 0, "delta": {"content": text}, "finish_reason": choice["finish_reason"]}]
        }


def places_in(record):
    """The places that the tokens of a whole stream of one sample name."""
    data = record.call.data
    if record.ask.is_chat:
        return [int(word.partition(b".")[0]) for word in b"".join(_CONTENT.findall(data)).split()]
    at = data.rindex(b"data: {")
    return orjson.loads(data[at + 6 : data.index(b"\n", at)])["output_ids"]
