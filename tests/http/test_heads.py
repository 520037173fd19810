"""A head that resembles an earlier one skips the parser, and must still be read as the parser would read it."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from fastlb.http.errors import HttpError
from fastlb.http.request import HeadReader, _forms, recognise
from tests.support import GENERATE

FIELDS = [(b"Host", b"a"), (b"Connection", b"keep-alive"), (b"traceparent", b"00-1"), (b"Expect", b"nothing")]
FRAMINGS = [(b"Content-Length", b"2"), (b"content-length", b"2"), (b"transfer-encoding", b"chunked")]
FACTS = ("method", "target", "headers", "names", "keep_alive", "expects_continue", "chunked", "length", "size")
pieces = [b"1", b"0", b"9" * 10, b" ", b"\t", b"-", b",", b":", b"\r", b"\n", b"\0", b"\x7f", b"\xff", b"close"]
values = st.lists(st.sampled_from([*pieces, b"chunked", b"100-continue", b"upgrade"]), max_size=3).map(b"".join)


def written(fields):
    return b"POST /a?b HTTP/1.1\r\n%b\r\n" % b"".join(b"%b: %b\r\n" % field for field in fields)


def facts(head):
    return [getattr(head, name) for name in FACTS]


def parsed(raw):
    reader = HeadReader()
    with suppress(HttpError):
        if reader.feed(raw) is not None:
            return facts(reader.head)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(FRAMINGS), st.data())
def test_a_recognised_head_is_what_the_parser_would_make_of_it(framing, data):
    _forms.clear()
    usual = data.draw(st.permutations([*FIELDS, framing]))
    parsed(written(usual))
    place = data.draw(st.integers(0, len(usual) - 1))
    for value in data.draw(st.lists(values, min_size=3, max_size=6)):
        raw = written([*usual[:place], (usual[place][0], value), *usual[place + 1 :]]) + b"{}"
        known, read = recognise(raw), parsed(raw)
        assert known is None or facts(known) == read
        assert known is None or recognise(raw[: known.size - 1]) is None


def test_values_that_have_varied_once_need_no_parser_again():
    _forms.clear()
    heads = [written([(b"traceparent", b"00-%d" % 9**n), (b"Content-Length", b"%d" % 9**n)]) for n in range(3)]
    parsed(heads[0])
    assert recognise(heads[0]) and not recognise(heads[1])
    parsed(heads[1])
    parsed(written(FIELDS))  # Another kind of client calls the same route.
    head = recognise(heads[2])
    assert (head.headers[b"traceparent"], head.length) == (b"00-81", 81)
    assert head.template.match(heads[2].replace(b": 81", b": 7")) == (head.size - 1, 7)


def test_the_memory_for_earlier_heads_is_bounded():
    for number in range(2000):
        parsed(b"GET /%d HTTP/1.1\r\nx-%d: a\r\n\r\n" % (number // 20, number))
    assert 0 < len(_forms) <= 64 and max(map(len, _forms.values())) == 8


async def test_heads_that_differ_only_in_values_are_each_judged_and_forwarded_as_they_are(deploy):
    pair = await deploy(api_key="right", cors_allowed_origins=["http://a"])
    for id, key, origin in (("1", "right", "a"), ("2", "wrong", "a"), ("3", "right", "b"), ("4", "right", "a")):
        for name, value in (("authorization", f"Bearer {key}"), ("x-api-key", key)):
            headers = {name: value, "origin": f"http://{origin}", "x-request-id": id, "baggage": f"n={id}"}
            reply = await pair.post("/generate", GENERATE, headers)
            assert (reply.status, reply.headers["x-request-id"]) == (200 if key == "right" else 401, id)
            assert ("access-control-allow-origin" in reply.headers) == (origin == "a")
    assert [call.headers["baggage"] for call in pair.decode.generations] == [f"n={id}" for id in "113344"]
