"""Crossing a long array gives what a parser gives."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastlb.protocol.arrays import GAP, cut_array
from fastlb.protocol.dialects import DIALECTS
from fastlb.protocol.fields import FIELD_NAMES, read_fields

from .documents import seeded, spelled, values

LONG = {"role": "user", "content": "word " * 1000}
# Each of these looks like the end of the array that holds it.
FALSE_ENDS = ["],", "] , ", "]},", '],"n":2,"x":[', "],\\", {"content": [1], "n": 2}, {"a": {"b": []}, "n": 2}]
messages = st.lists(st.sampled_from(FALSE_ENDS) | values, max_size=3)


def values_of(fields):
    return {name: bytes(getattr(fields, name)) for name in FIELD_NAMES}


@seeded
@given(st.data(), messages, messages, st.dictionaries(st.sampled_from(["n", "tools", "bootstrap_host", "x"]), values))
def test_fields_are_those_that_a_parser_finds(data, before, after, others):
    body = data.draw(spelled({"messages": [*before, LONG, *after], **others}))
    assert values_of(DIALECTS["chat"].peek(body)) == values_of(read_fields(body))


@pytest.mark.parametrize(
    "rest",
    [
        ',"messages":[1]',
        r',"\u006dessages":[1]',
        ' \r\n\t, \n"bootstrap_host":"a","tools":[{"b":1}]',
        r',"\u0062ootstrap_host":"a","tools":[]',
    ],
)
def test_no_field_hides_behind_the_array(rest):
    body = f'{{"messages":{json.dumps([LONG])}{rest}}}'.encode()
    assert values_of(DIALECTS["chat"].peek(body)) == values_of(read_fields(body))


@seeded
@given(st.data(), st.sampled_from(["a[0] = b['c']", 'print(a["b"], "c")\n', [{"type": "text", "text": "[x]"}]]))
def test_code_and_parts_are_crossed(data, content):
    document = {"model": "m", "messages": [{"content": content}, LONG, {"content": content}], "stop": ["]"]}
    rest, array = cut_array(data.draw(spelled(document)), "messages")
    assert json.loads(rest) == document | {"messages": json.loads(bytes(GAP))}
    assert json.loads(bytes(array)) == document["messages"]


def test_array_that_is_dense_with_brackets_is_left_to_the_parser():
    assert cut_array(json.dumps({"messages": ['a["b"]' * 1000]}).encode(), "messages") is None


def test_large_rest_is_not_copied():
    assert cut_array(json.dumps({"messages": [LONG], "image_data": "a" * 100_000}).encode(), "messages") is None
