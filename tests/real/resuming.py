"""Greedy streams, and all that a client learns from each."""

import json

import openai

PROMPT = "Here is a long story about a cat. Once upon a time"
WIDE = "Repeat: 猫猫猫😀猫猫猫😀猫猫猫😀猫猫猫😀猫猫猫😀猫猫猫😀"
MESSAGES = [{"role": "user", "content": "Tell me a long story about a cat."}]


def generate(http, headers=None, text=PROMPT, tokens=24, seen=None, **params):
    params = {"temperature": 0, "max_new_tokens": tokens} | params
    body = {"text": text, "sampling_params": params, "stream": True, "return_logprob": True, "logprob_start_len": 2}
    events = []
    with http.stream("POST", "/generate", json=body, headers=headers) as reply:
        for line in filter(None, reply.iter_lines()):
            events.append(line[6:] if line.endswith("[DONE]") else json.loads(line[6:]))
            (seen if seen is not None else []).append(line)
    assert events.pop() == "[DONE]" and len({each["meta_info"]["id"] for each in events}) == 1
    last, meta = events[-1], events[-1]["meta_info"]
    assert all(last["output_ids"][: len(each["output_ids"])] == each["output_ids"] for each in events)
    assert all(last["text"].startswith(each["text"]) for each in events)
    rows = [[row[1] for row in meta[f"{side}_token_logprobs"]] for side in ("input", "output")]
    counts = [meta.get(name) for name in ("prompt_tokens", "completion_tokens", "finish_reason", "weight_versions")]
    return last["text"], last["output_ids"], rows, counts


def _through_the_sdk(http, create, seen):
    chunks = []
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0) as sdk:
        for chunk in create(sdk, model="m", temperature=0, stream=True, stream_options={"include_usage": True}):
            chunks.append(chunk)
            (seen if seen is not None else []).append(chunk)
    assert len({each.id for each in chunks}) == 1
    choices, usage = [choice for each in chunks for choice in each.choices], chunks[-1].usage
    ends = [each.finish_reason for each in choices if each.finish_reason]
    return choices, (ends, usage.prompt_tokens, usage.completion_tokens, usage.reasoning_tokens)


def chat(http, headers=None, messages=MESSAGES, tokens=24, seen=None, **options):
    def create(sdk, **usual):
        return sdk.chat.completions.create(
            messages=messages, max_tokens=tokens, extra_headers=headers, **usual, **options
        )

    choices, ending = _through_the_sdk(http, create, seen)
    assert sum(bool(each.delta.role) for each in choices) == 1
    parts = ["".join(getattr(each.delta, name) or "" for each in choices) for name in ("reasoning_content", "content")]
    return parts, ending


def completion(http, headers=None, prompt=PROMPT, tokens=24, seen=None, **extra):
    def create(sdk, **usual):
        return sdk.completions.create(
            prompt=prompt, max_tokens=tokens, extra_headers=headers, extra_body=extra, **usual
        )

    choices, ending = _through_the_sdk(http, create, seen)
    ids = [token for each in choices for token in getattr(each, "token_ids", None) or ()]
    return "".join(each.text for each in choices), ids, ending
