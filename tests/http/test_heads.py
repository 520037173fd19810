"""A head that resembles an earlier one skips the parser, and must still be read as the parser would read it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fastlb.http.errors import HttpError
from fastlb.http.request import HeadReader, _shapes
from tests.support import GENERATE

FIELDS = [(b"Host", b"a"), (b"Connection", b"keep-alive"), (b"traceparent", b"00-1"), (b"Expect", b"nothing")]
FRAMINGS = [(b"Content-Length", b"2"), (b"content-length", b"2"), (b"transfer-encoding", b"chunked")]
pieces = [b"1", b"0", b"9" * 10, b" ", b"\t", b"-", b",", b":", b"\r", b"\n", b"\0", b"\x7f", b"\xff", b"close"]
values = st.lists(st.sampled_from([*pieces, b"chunked", b"100-continue", b"upgrade"]), max_size=3).map(b"".join)


def written(fields):
    return b"POST /a?b HTTP/1.1\r\n%b\r\n" % b"".join(b"%b: %b\r\n" % field for field in fields)


def reading(raw):
    reader = HeadReader()
    try:
        end = reader.feed(raw)
    except HttpError as error:
        return error.message
    names = ("method", "target", "headers", "names", "keep_alive", "expects_continue", "chunked", "length")
    return end, [getattr(reader.head, name) for name in names]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(FRAMINGS), st.data())
def test_an_earlier_head_never_changes_how_a_later_one_is_read(framing, data):
    earlier = [*FIELDS, framing]
    later, names = list(earlier), st.sampled_from([name for name, _ in FIELDS + FRAMINGS])
    for place in data.draw(st.sets(st.integers(0, len(later) - 1), max_size=2)):
        later[place] = data.draw(st.just(later[place][0]) | names), data.draw(values)
    for first, second in ((earlier, later), (later, earlier)):
        _shapes.clear()
        alone = reading(written(second))
        _shapes.clear()
        reading(written(first))
        assert reading(written(second)) == alone


def test_the_memory_for_earlier_heads_is_bounded():
    for number in range(1000):
        reading(b"GET /%d HTTP/1.1\r\nhost: a\r\n\r\n" % number)
    assert 0 < len(_shapes) <= 128


async def test_heads_that_differ_only_in_values_are_each_judged_and_forwarded_as_they_are(deploy):
    pair = await deploy(api_key="right", cors_allowed_origins=["http://a"])
    for id, key, origin in (("1", "right", "a"), ("2", "wrong", "a"), ("3", "right", "b"), ("4", "right", "a")):
        for name, value in (("authorization", f"Bearer {key}"), ("x-api-key", key)):
            headers = {name: value, "origin": f"http://{origin}", "x-request-id": id, "baggage": f"n={id}"}
            reply = await pair.post("/generate", GENERATE, headers)
            assert (reply.status, reply.headers["x-request-id"]) == (200 if key == "right" else 401, id)
            assert ("access-control-allow-origin" in reply.headers) == (origin == "a")
    assert [call.headers["baggage"] for call in pair.decode.generations] == [f"n={id}" for id in "113344"]
