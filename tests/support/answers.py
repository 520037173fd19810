"""Requests to send, and ways to compare what comes back."""

from tests.standin import model

MESSAGES = [{"role": "user", "content": "Say hi"}]
GENERATE = {"text": "The capital of France is"}
STREAMED = {**GENERATE, "stream": True}
CHAT = {"model": "m", "messages": MESSAGES}
BODIES = {
    "/generate": GENERATE,
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"model": "m", "prompt": "Once upon"},
    "/v1/responses": {"input": "Say hi"},
    "/v1/messages": {**CHAT, "max_tokens": 8},
    "/invocations": CHAT,
    "/vertex_generate": {"instances": [{"text": "one"}, {"text": "two"}]},
}
STREAMING_PATHS = [path for path in BODIES if path != "/vertex_generate"]
INCIDENTAL = {"id", "cached_tokens", "dp_rank"}  # these differ between two plain servers too


def sampling(**params):
    return {"sampling_params": params}


def expected_text(prompt=GENERATE["text"], weights="standin/model", tokens=8):
    """What a plain stand-in with these weights answers to /generate."""
    identity = model.digest(model.encode(prompt), None)
    return model.decode(model.sample(identity, None, weights, weights, i) for i in range(tokens))


def is_stream(reply):
    return reply.headers.get("content-type", "").startswith("text/event-stream")


def is_whole(reply, prompt=GENERATE["text"], weights="standin/model"):
    """Whether this is the full and right answer of /generate, streamed or not."""
    if reply.status != 200 or not reply.complete:
        return False
    if is_stream(reply) and reply.events[-1] != "[DONE]":
        return False
    result = reply.events[-2] if is_stream(reply) else reply.json
    return result.get("text") == expected_text(prompt, weights)


def essence(reply):
    """A reply without what is incidental: ids, and how a stream was cut into events and interleaved."""
    assert reply.complete, reply
    content = _fold(_stripped(reply.events)) if is_stream(reply) else _stripped(reply.json)
    return reply.status, reply.headers["content-type"].partition(";")[0], content


def _stripped(value):
    if isinstance(value, dict):
        return {key: _stripped(item) for key, item in value.items() if key not in INCIDENTAL}
    return [_stripped(item) for item in value] if isinstance(value, list) else value


def _fold(events):
    folded = {"done": [len(events) - i for i, event in enumerate(events) if event == "[DONE]"]}
    for event in filter(lambda event: event != "[DONE]", events):
        if "meta_info" in event:  # cumulative
            folded[event.get("index")] = event
        elif event.get("choices"):
            for choice in event["choices"]:
                folded[choice["index"]] = _joined(folded.get(choice["index"]), choice)
        elif "delta" in event:
            folded[event["type"]] = _joined(folded.get(event["type"]), event)
        else:
            folded.setdefault("others", []).append(event)
    return folded


def _joined(old, new):
    if old is None or new is None:
        return new if old is None else old
    if isinstance(old, dict):
        return {key: new[key] if key == "type" else _joined(old.get(key), new.get(key)) for key in old | new}
    return old + new if isinstance(old, str | list) else new


def error_message(reply, path="/generate"):
    """The message of an error, which must have the shape that this route of SGLang gives its errors."""
    assert reply.status >= 400 and reply.headers["content-type"].startswith("application/json"), reply
    body = reply.json
    if path in ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/invocations"):
        assert (body["object"], body["code"]) == ("error", reply.status)
        return body["message"]
    if path == "/v1/messages":
        assert body["type"] == "error" and body["error"]["type"]
    return body["error"]["message"]
