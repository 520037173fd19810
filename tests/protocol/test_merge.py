"""Merging by bytes gives what parse, edit, print would, whatever the text holds."""

import base64
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastlb.protocol import events
from fastlb.protocol.dialects import DIALECTS, read_request
from fastlb.protocol.faults import ABORTED, fault_in

from .documents import seeded, spelled, texts

entries = st.tuples(st.floats(-20, 0), st.integers(0, 9), st.none() | texts).map(list)


def read(dialect, data):
    return read_request(DIALECTS[dialect], data)


def merge_for(request, prefill, streamed, repeats):
    dialect, info, _ = request
    merge = dialect.merge(info, repeats)
    assert not b"".join(merge.read_prefill(prefill, streamed))
    return SimpleNamespace(
        whole=lambda answer: b"".join(merge.whole(answer)), events=lambda stream: b"".join(merge.events(stream))
    )


@st.composite
def answers(draw):
    """What prefill, decode and a plain server say to one prompt."""
    prompt = [[-0.123456789, 1, None]] * draw(st.sampled_from([0, 200])) + draw(st.lists(entries, max_size=2))
    first, later, text = [draw(entries)], [draw(entries)], draw(texts)
    output = [[-0.987654321, 2, None]] * draw(st.sampled_from([0, 200])) + draw(st.lists(entries, max_size=1))
    ids = [7] * draw(st.sampled_from([0, 1000]))  # These push the logprobs far from the start.

    def answer(prompt, rows):
        meta = {"id": text, "input_token_logprobs": prompt, "input_top_logprobs": [prompt] if prompt else []}
        meta |= {"output_token_logprobs": output, "output_token_ids_logprobs": rows, "completion_tokens": len(rows)}
        return {"text": text, "output_ids": ids, "meta_info": meta}

    return answer(prompt, [first]), answer([], [None, later]), answer(prompt, [first, later])


def stream_of(documents):
    return b"".join(b"data: %b\n\n" % json.dumps(document).encode() for document in documents) + events.DONE_EVENT


@seeded
@given(st.data(), answers())
def test_one_answer(data, three):
    prefill, decode, plain = three
    merge = merge_for(read("generate", b'{"text":"a"}'), data.draw(spelled(prefill)), False, False)
    assert json.loads(merge.whole(data.draw(spelled(decode)))) == plain


@seeded
@given(st.lists(answers(), min_size=1, max_size=3))
def test_a_batch_by_position_and_its_stream_by_index(batch):
    prefill, decode, plain = zip(*batch, strict=True)
    request = read("generate", json.dumps({"text": ["a"] * len(batch)}).encode())
    merge = merge_for(request, json.dumps(prefill).encode(), False, False)
    assert json.loads(merge.whole(json.dumps(decode).encode())) == list(plain)

    prefill, decode, plain = (
        [each | {"index": at} for at, each in enumerate(side)] for side in (prefill, decode, plain)
    )
    merged = merge_for(request, stream_of(prefill[::-1]), True, False).events(stream_of(decode))
    *documents, last = (data for _, data in events.split(merged))
    assert ([json.loads(document) for document in documents], last) == (plain, events.DONE)


@pytest.mark.parametrize(
    ("decode_rows", "repeats", "rows"),
    [(b"DDDD", False, b"PPPPDDDD"), (b"junkDDDD", True, b"PPPPDDDD"), (None, False, b"PPPP")],
)
def test_routed_experts_are_joined_as_bytes(decode_rows, repeats, rows):
    def answer(rows):
        experts = {"routed_experts": base64.b64encode(rows).decode()} if rows else {}
        return {"meta_info": {"finish_reason": {"type": "length"}, **experts}}

    merge = merge_for(read("generate", b"{}"), json.dumps(answer(b"PPPP")).encode(), False, repeats)
    assert json.loads(merge.whole(json.dumps(answer(decode_rows)).encode())) == answer(rows)


@pytest.mark.parametrize(
    ("document", "status"),
    [
        ({"text": "abort", "meta_info": {"id": "error", "finish_reason": None}}, None),
        ({"error": None, "output": [{"text": "error"}]}, None),
        ({"error": {"message": "no", "code": 400}}, 400),
        ({"type": "error", "error": {"type": "overloaded_error", "message": "no"}}, 503),
        ({"type": "response.failed", "response": {"error": {"code": "server_error", "message": "no"}}}, 500),
        ([{"meta_info": {}}, {"meta_info": {"finish_reason": {"type": "abort", "status_code": 500}}}], 500),
        ({"meta_info": {"finish_reason": {"type": "abort", "status_code": None}}}, ABORTED),
        ({"choices": [{"finish_reason": "abort"}]}, ABORTED),
    ],
)
@pytest.mark.parametrize("padding", ["", "1" * 5000, "b" * 5000], ids=len)
def test_failures_inside_a_200_are_told_from_text(document, status, padding):
    if "abort" in str(document):
        document = [padding, document]
    for fault in (fault_in(json.dumps(document).encode(), False), fault_in(stream_of([document]), True)):
        assert (fault and fault.status) == status


ABORTED_META = {"completion_tokens": 0, "finish_reason": {"type": "abort"}}
ABORTED_CHOICE = {"choices": [{"index": 0, "finish_reason": "abort"}], "usage": {"completion_tokens": 0}}
ROWS = {"routed_experts": "AAAA"}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("dialect", "prefill", "decode"),
    [
        ("generate", {"meta_info": ROWS}, {"meta_info": ABORTED_META}),
        ("chat", {"choices": [{"index": 0}], "sglext": ROWS}, ABORTED_CHOICE),
    ],
)
def test_abort_with_no_output_carries_no_routed_experts(dialect, prefill, decode, streamed):
    spell = (lambda document: stream_of([document])) if streamed else lambda document: json.dumps(document).encode()
    merge = merge_for(read(dialect, b'{"text":"a"}'), spell(prefill), streamed, False)
    merged = (merge.events if streamed else merge.whole)(spell(decode))
    assert b"abort" in merged and b"routed_experts" not in merged
