"""Peeking and splicing give what parse, edit, print would."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw
from pydantic import TypeAdapter, ValidationError

from fastlb.protocol import samples
from fastlb.protocol.bodies import BadRequestError
from fastlb.protocol.dialects import DIALECTS, read_request
from fastlb.protocol.fields import ROUTER_OWNED
from fastlb.protocol.values import integer, is_true

from .documents import seeded, spelled, texts, values

MANY = list(range(1000))
EDITS, ROOM = b',"bootstrap_room":7', {"bootstrap_room": 7}
extras = st.dictionaries(texts | st.sampled_from(ROUTER_OWNED), values, max_size=4)


def read(dialect, data):
    return read_request(DIALECTS[dialect], data)[1:]


def info_of(dialect, **document):
    return read(dialect, json.dumps(document).encode())[0]


def sent(body, edits):
    return json.loads(bytes(body.prefix) + body.tail(edits))


def neutralised(document):
    return {key: None if key in ROUTER_OWNED else value for key, value in document.items()}


@seeded
@given(st.data(), st.sampled_from(["generate", "chat", "completions", "responses", "messages"]), extras)
def test_splicing_equals_parse_edit_print(data, dialect, document):
    document |= data.draw(st.sampled_from([{}, {"text": "a"}, {"input_ids": MANY}, {"prompt": [MANY, MANY]}]))
    _, body = read(dialect, data.draw(spelled(document)))
    assert sent(body, EDITS) == neutralised(document) | ROOM
    assert sent(body, b"") == neutralised(document)


@seeded
@given(st.data(), extras | st.none(), st.sampled_from([{}, {"instances": [{"text": "a"}]}]))
def test_vertex_gets_the_fields_inside_its_parameters(data, parameters, document):
    document = document if parameters is None else document | {"parameters": parameters}
    _, body = read("vertex", data.draw(spelled(document)))
    assert sent(body, EDITS) == document | {"parameters": neutralised(parameters or {}) | ROOM}


@seeded
@given(st.data(), st.sampled_from([MANY, [MANY], [MANY, MANY, [1]], [1], [[1], [2]]]), texts)
def test_token_ids_are_found_among_decoys(data, ids, text):
    document = {"a": {"input_ids": [MANY] * 5}, "b": [text, MANY], "input_ids": ids}
    kept = data.draw(st.sets(st.sampled_from("ab")))
    info, body = read("generate", data.draw(spelled({key: document[key] for key in (*sorted(kept), "input_ids")})))
    batch = isinstance(ids[0], list)
    assert (json.loads(bytes(body.prompt)), info.batch, info.size) == (ids, batch, len(ids) if batch else 1)


def test_the_last_duplicate_decides_the_shape():
    info, _ = read("generate", b'{"input_ids": %b, "input_\\u0069ds": [1]}' % json.dumps([MANY, MANY]).encode())
    assert not info.room_list


@pytest.mark.parametrize(
    ("dialect", "document", "room_list"),
    [
        ("generate", {"text": ["a"]}, True),
        ("generate", {"text": "a", "input_ids": [[1], [2]]}, False),
        ("generate", {"text": None, "input_ids": [[1], [2]]}, True),
        ("generate", {"text": []}, False),
        ("generate", {"input_embeds": [[0.5]]}, False),
        ("generate", {"input_embeds": [[[0.5]]]}, True),
        ("completions", {"prompt": [1, 2]}, False),
        ("completions", {"prompt": ["a", "b"]}, True),
        ("completions", {"prompt": ["1", 2]}, False),
        ("chat", {"messages": [], "text": ["a", "b"]}, False),
        ("vertex", {"instances": [{"input_ids": 5}]}, False),
    ],
)
def test_rooms_are_listed_only_for_what_is_surely_a_batch(dialect, document, room_list):
    assert info_of(dialect, **document).room_list == room_list


@pytest.mark.parametrize(("n", "count"), [(2, 2), ("2", 2), (" 2 ", 2), (2.0, 2), (2.5, 1), (True, 1), (None, 1)])
def test_n_is_read_as_the_engine_reads_it(n, count):
    assert info_of("chat", n=n).samples == count


@pytest.mark.parametrize(
    ("dialect", "document", "merges"),
    [
        ("generate", {"return_logprob": False, "logprob_start_len": 0, "return_routed_experts": False}, False),
        ("generate", {"return_logprob": True}, False),
        ("generate", {"return_logprob": True, "logprob_start_len": -1}, False),
        ("generate", {"return_logprob": [False, True], "logprob_start_len": 0}, True),
        ("generate", {"return_logprob": True, "token_ids_logprob": [1]}, True),
        ("generate", {"return_logprob": True, "sampling_params": [{}, {"max_new_tokens": 0}]}, True),
        ("completions", {"echo": "Yes", "logprobs": "1"}, True),
        ("completions", {"echo": True, "logprobs": 0}, False),
        ("chat", {"logprobs": True}, False),
        ("chat", {"return_routed_experts": 1}, True),
    ],
)
def test_only_what_needs_a_merge_gets_one(dialect, document, merges):
    assert info_of(dialect, **document).merges == merges


def test_samples_get_the_engines_seeds_and_rids_of_their_own():
    document = {"text": "a", "rid": "r", "sampling_params": {"n": 3, "sampling_seed": 1, "top_k": 5}}
    info, body = read("generate", json.dumps(document).encode())
    edits = [DIALECTS["generate"].sample_edits(body.fields, index) + samples.own_rids(info)[0] for index in range(3)]
    copies = [sent(body, each) for each in edits]
    seeds = [1, -7046029254386353130, 4354685564936845355]
    assert [copy["sampling_params"] for copy in copies] == [{"n": 1, "sampling_seed": s, "top_k": 5} for s in seeds]
    assert len({copy["rid"] for copy in copies}) == 3
    assert all(copy["rid"].startswith("r") for copy in copies)  # Trainers abort at the engines by this prefix.


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"text": "a"', b'{"a":1}}', b'{"a":' + b"[" * 99_999, b'{"rid":"\xff"}']
)
def test_what_is_no_json_object_is_refused(body):
    with pytest.raises(BadRequestError):
        read("generate", body)


NUMBERS = ["1", "1.0", "1.00", "1e0", "10E-1", "0", "0.0", "-0", "2", "2.0", "2e1", "-3", "true", "false"]
TEXTS = ["1", "0", "02", "+2", "-2", " 2 ", "2.0", "2.00", "1_0", "True", "YES", "on", "no", r"\u0031", r"\u0074rue"]
SPELLINGS = NUMBERS + [f'"{text}"' for text in TEXTS]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("kind", "reader"), [(bool, is_true), (int, integer)])
def test_values_are_read_as_pydantic_reads_them(spelling, kind, reader):
    try:
        expected = TypeAdapter(kind).validate_python(json.loads(spelling))
    except ValidationError:
        expected = False if kind is bool else None
    assert reader(Raw(spelling.encode())) == expected
    assert kind is int or is_true(Raw(f"[ false,\n {spelling} ]".encode())) == expected


def test_adapter_is_found_behind_an_escaped_colon():
    plain, escaped = (read("chat", b'{"model":"base%bpoet"}' % colon)[0] for colon in (b":", rb"\u003a"))
    assert (escaped.needs.adapters, escaped.scope) == ({"poet"}, plain.scope)


@pytest.mark.parametrize("text", [r"\ud83d", r"a \uD83D b", r"\ude00", r"\ud83d\ude00\ud83d\n"])
def test_half_a_surrogate_pair_is_named(text):
    with pytest.raises(BadRequestError, match="half a surrogate pair"):
        read("generate", f'{{"text":"{text}"}}'.encode())


@pytest.mark.parametrize("text", [r"\ud83d\ude00", r"\\ud83d a", r"\ud83d"])
def test_body_that_is_cut_off_is_called_truncated(text):
    with pytest.raises(BadRequestError, match="truncated"):
        read("generate", f'{{"text":"{text}'.encode())
