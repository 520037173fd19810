"""Large documents are read by other means than small ones, with the same result."""

import base64
import json

import pytest
from msgspec import Raw

from fastlb.protocol import events
from fastlb.protocol.bodies import BadRequestError
from fastlb.protocol.dialects import DIALECTS, read_request
from fastlb.protocol.experts import joined_rows
from fastlb.protocol.faults import ABORTED, WINDOW, fault_in, label_in
from fastlb.protocol.steps import LARGE
from fastlb.protocol.values import MAX_PROMPTS, batch_items

ROWS = [[-0.5, 1, None]] * (LARGE // 10)


def dumps(document):
    return json.dumps(document, separators=(",", ":")).encode()


def stream_of(*documents):
    return b"".join(events.event(b"", dumps(each)) for each in documents) + events.DONE_EVENT


def output_of(steps):
    pieces = list(steps)
    assert max(map(len, pieces)) <= LARGE + 8
    return b"".join(pieces)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("prompt_size", [0, 1, 2, 3, LARGE, LARGE + 1, LARGE + 2])
@pytest.mark.parametrize("later_size", [0, 1, 2, LARGE])
def test_rows_are_joined_at_every_alignment(prompt_size, later_size, repeats):
    prompt, later = ((bytes(range(256)) * 4097)[:size] for size in (prompt_size, later_size))
    given = (Raw(b'"%b"' % base64.b64encode(rows)) for rows in (prompt, bytes(prompt_size * repeats) + later))
    assert output_of(joined_rows(*given, repeats)) == b'"%b"' % base64.b64encode(prompt + later)


def test_escaped_rows_are_joined():
    assert output_of(joined_rows(Raw(rb'"\/w=="'), Raw(rb'"\u002fw=="'), False)) == b'"//8="'


@pytest.mark.parametrize("streamed", [False, True])
def test_large_merge_comes_in_small_pieces(streamed):
    dialect, info, _ = read_request(DIALECTS["generate"], b'{"text":"a"}')
    prompt, output = {"input_token_logprobs": ROWS}, {"output_token_logprobs": ROWS, "empty": {}}
    spell, merge = stream_of if streamed else dumps, dialect.merge(info, False)
    assert not output_of(merge.read_prefill(spell({"meta_info": prompt}), streamed))
    merged = output_of((merge.events if streamed else merge.whole)(spell({"text": "é", "meta_info": output})))
    assert merged == spell({"text": "é", "meta_info": output | prompt})


def test_large_join_comes_in_small_pieces():
    dialect, info, _ = read_request(DIALECTS["chat"], b'{"n":2}')
    answer = {"choices": [{"index": 0, "logprobs": ROWS}], "sglext": {"output_ids": [[1, 2]]}}
    assert json.loads(output_of(dialect.join(info).whole([dumps(answer)] * 2))) == {
        "choices": [{"index": index, "logprobs": ROWS} for index in (0, 1)],
        "sglext": {"spec_tokens_details": [], "output_ids": [[1, 2]] * 2},
    }


@pytest.mark.parametrize(
    ("reason", "status"),
    [
        ("abort", ABORTED),
        ({"type": "abort", "message": 'a "}" b', "status_code": 503}, 503),
        ({"type": "stop", "matched": "abort"}, None),
        (None, None),
    ],
)
@pytest.mark.parametrize("gap", [0, *range(WINDOW - 32, WINDOW + 1, 4)])
def test_reason_and_label_are_found_in_the_middle(reason, status, gap):
    meta = {"a_": "x" * gap, "finish_reason": reason, "weight_version": "7"}
    document = {"text": '"finish_reason":"abort"' + "x" * LARGE, "meta_info": meta, "tokens": ["abort", "x" * LARGE]}
    for fault in (fault_in(dumps(document), False), fault_in(stream_of(document), True)):
        assert (fault and fault.status) == status
    assert label_in(dumps(document)) == b"7"


def test_error_event_is_found_after_a_large_one():
    assert fault_in(stream_of({"text": "x" * LARGE}, {"error": {"code": 503}}), True).status == 503


@pytest.mark.parametrize("last", [[1], [], [[1], [2]], 7, "a]"], ids=str)
@pytest.mark.parametrize("indent", [None, 1])
def test_large_batch_of_ids_is_split_as_a_parser_would(last, indent):
    batch = [list(range(30_000))] * 3 + [last]
    assert [json.loads(bytes(each)) for each in batch_items(Raw(json.dumps(batch, indent=indent)))] == batch


def test_too_many_lists_of_ids_are_refused():
    assert len(batch_items(Raw(dumps([[123456] * 4] * MAX_PROMPTS)))) == MAX_PROMPTS
    with pytest.raises(BadRequestError):
        batch_items(Raw(dumps([[123456] * 4] * (MAX_PROMPTS + 1))))


@pytest.mark.parametrize(("dialect", "name"), [("generate", "input_ids"), ("openai", "input")])
def test_token_ids_are_found_after_other_long_fields(dialect, name):
    ids = [12345] * LARGE
    _, info, body = read_request(DIALECTS[dialect], dumps({"user": "x" * 5000, name: ids, "stream": True}))
    assert (info.stream, info.token_ids, bytes(body.prompt)) == (True, True, dumps(ids))


def test_large_batch_of_texts_is_counted():
    texts = ["a]," * 100 + "b" * 5000] * 300
    _, info, body = read_request(DIALECTS["generate"], dumps({"text": texts, "stream": True}))
    assert (info.stream, info.size, bytes(body.prompt)) == (True, 300, dumps(texts))
