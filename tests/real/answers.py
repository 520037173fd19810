"""Replies in a form that is equal when the answers are, whatever the ids, times, caches and cuts between events."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

DONE = {"done": True}
VOLATILE = {
    *("id", "item_id", "created", "created_at", "sequence_number", "e2e_latency", "response_sent_to_client_ts"),
    *("cached_tokens", "cached_tokens_details", "prompt_tokens_details", "cache_read_input_tokens", "dp_rank"),
}


def answer(http, path, body, method="POST"):
    reply = http.request(method, path, json=body)
    media_type = reply.headers["content-type"].partition(";")[0]
    content = fold(reply.text) if media_type == "text/event-stream" else stable(reply.json())
    return {"status": reply.status_code, "type": media_type, "content": content}


def same_answer(plain, routed, path, body, status=200):
    """Ask both at once, and return the answer that they must agree on."""
    with ThreadPoolExecutor() as pool:
        expected, seen = pool.map(lambda http: answer(http, path, body), (plain, routed))
    assert expected["status"] == status, expected
    assert_same(seen, expected)
    return seen["content"]


def assert_same(seen, expected):
    seen, expected = leaves(seen), leaves(expected)
    differences = [
        f"{path}: {seen.get(path, 'absent')}, expected {expected.get(path, 'absent')}"
        for path in expected | seen
        if seen.get(path) != pytest.approx(expected.get(path), abs=1e-3)
    ]
    assert not differences, "\n".join(differences[:20])


def leaves(value, path=""):
    if value and isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, item in items for name, leaf in leaves(item, f"{path}/{key}").items()}
    return {path: value if isinstance(value, float) else repr(value)}


def stable(value):
    if isinstance(value, dict):
        return {key: stable(item) for key, item in value.items() if key not in VOLATILE}
    return [stable(item) for item in value] if isinstance(value, list) else value


def fold(stream):
    assert stream.endswith("\n\n"), f"the stream was cut: {stream[-200:]!r}"
    items, choices, others = {}, {}, []
    for block in stream.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        assert DONE not in others, f"an event follows [DONE]: {block}"
        event = DONE if fields["data"] == "[DONE]" else stable(json.loads(fields["data"]))
        if "event" in fields:
            add_named_event(others, fields["event"], event)
        elif "meta_info" in event:
            add_cumulative_event(items, event)
        elif event.get("choices"):
            for choice in event["choices"]:
                envelope = {key: value for key, value in event.items() if key != "choices"}
                index = choice.pop("index")
                choices[index] = {**envelope, "choice": joined(choices.get(index, {}).get("choice"), choice)}
        else:
            others.append(event)
    return {"items": items, "choices": choices, "others": others}


def add_named_event(events, name, event):
    """The responses and messages streams: a run of deltas becomes one."""
    if name.endswith("delta") and events and events[-1]["name"] == name:
        holder, key = (events[-1], "delta") if isinstance(event["delta"], str) else (events[-1]["delta"], "text")
        holder[key] += event["delta"] if key == "delta" else event["delta"]["text"]
    else:
        events.append({"name": name, **event})


def add_cumulative_event(items, event):
    """/generate: the last event of an item holds it all, and every earlier one must agree with it."""
    if earlier := items.get(event.get("index")):
        assert event["output_ids"][: len(earlier["output_ids"])] == earlier["output_ids"]
        for key, value in event["meta_info"].items():
            if key.startswith("input_"):
                assert earlier["meta_info"][key] == value, f"{key} differs between events"
    items[event.get("index")] = event


def joined(earlier, later):
    """OpenAI deltas: text and lists add up, so a repeated role or finish_reason shows."""
    if earlier is None or later is None:
        return earlier if later is None else later
    if isinstance(later, dict):
        return {key: joined(earlier.get(key), later.get(key)) for key in {**earlier, **later}}
    return earlier + later if isinstance(later, str | list) else later
