"""The response parser, against h11's opinion."""

from itertools import pairwise

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlb.http.chunks import are_whole_events, chunk
from fastlb.http.errors import FramingError
from fastlb.http.response import Response

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
payloads = st.lists(st.sampled_from([b"a", b"\r\n", b"\n\n", b"0\r\n\r\n", b"HTTP/1.1 200 OK", b"\xff"])).map(b"".join)


@st.composite
def responses(draw):
    case = draw(st.sampled_from([bytes.lower, bytes.upper, bytes.title]))
    space = draw(st.sampled_from([b"", b" ", b"  ", b"\t"]))
    status = draw(st.sampled_from([200, 204, 304, 400, 503]))
    framing = draw(st.sampled_from(["length", "chunks", "close"]))
    pieces = [] if status in (204, 304) else draw(st.lists(payloads.filter(bool), max_size=4))
    headers, body = [(b"x-other", b"content-length: 1")], b"".join(pieces)
    if framing == "length":
        headers.append((b"content-length", b"%d" % len(body)))
    elif framing == "chunks" and status not in (204, 304):
        headers.append((b"transfer-encoding", case(b"chunked")))
        size = draw(st.sampled_from([b"%x", b"%X", b"%04x", b"%x;name=value"]))
        body = b"".join(size % len(piece) + b"\r\n" + piece + b"\r\n" for piece in pieces)
        body += b"0\r\n" + draw(st.sampled_from([b"", b"x-trailer: 1\r\n"])) + b"\r\n"
    if draw(st.booleans()):
        headers.append((b"connection", case(b"close")))
    lines = b"".join(case(name) + b":" + space + value + b"\r\n" for name, value in draw(st.permutations(headers)))
    interim = draw(st.sampled_from([b"", b"HTTP/1.1 100 Continue\r\n\r\n"]))
    return interim + b"HTTP/1.1 %d%b\r\n" % (status, draw(st.sampled_from([b" OK", b" "]))) + lines + b"\r\n" + body


def by_h11(raw):
    """Status, body and whether the connection can be used again; None for a cut answer."""
    connection = h11.Connection(h11.CLIENT)
    connection.send(h11.Request(method="GET", target="/", headers=[("host", "x")]))
    connection.send(h11.EndOfMessage())
    connection.receive_data(raw)
    status, body, closed = None, b"", False
    try:
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                connection.receive_data(b"")
                closed = True
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                body += event.data
    except h11.RemoteProtocolError:
        return None
    return status, body, not closed and connection.their_state is h11.DONE


def by_ours(raw, cuts):
    response, edges = Response(), sorted({0, len(raw), *(cut % (len(raw) + 1) for cut in cuts)})
    try:
        body = b"".join(response.feed(raw[start:end]) for start, end in pairwise(edges))
        if not response.done:
            response.feed_eof()
    except FramingError:
        return None
    return response.status, body, response.keep_alive


@seeded
@given(responses(), st.lists(st.integers(0, 500)))
def test_agrees_with_h11_for_any_split(raw, cuts):
    assert by_ours(raw, cuts) == by_ours(raw, range(len(raw))) == by_h11(raw) is not None


@seeded
@given(responses(), st.integers(0, 500), st.lists(st.integers(0, 500)))
def test_agrees_with_h11_on_what_is_cut_short(raw, length, cuts):
    raw = raw[: length % len(raw)]
    assert by_ours(raw, cuts) == by_h11(raw)


@pytest.mark.parametrize(
    "raw",
    [
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 abc\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-length: -1\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: gzip\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n0x1\r\n",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\nab\r\n",
        b"HTTP/1.1 200 OK\r\nx: " + b"a" * 70_000,
    ],
    ids=lambda raw: repr(raw[-24:]),
)
def test_refuses_broken_framing_without_waiting_for_more(raw):
    with pytest.raises(FramingError):
        Response().feed(raw)


def test_stray_bytes_after_an_answer_end_the_connection():
    response = Response()
    assert response.feed(b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\nab") == b"a"
    assert response.done and not response.keep_alive


@seeded
@given(st.lists(st.tuples(payloads.filter(bool), st.sampled_from([b"", b"\n\n"])), min_size=1, max_size=4))
def test_only_reads_of_whole_events_are_passed_on_as_they_are(pieces):
    chunks = [chunk(b"".join(piece)) for piece in pieces]
    stream = b"".join(chunks) + b"0\r\n\r\n"
    whole = [b"".join(chunks[: at + 1]) for at, each in enumerate(chunks) if each.endswith(b"\n\n\r\n")]
    assert [stream[:end] for end in range(len(stream) + 1) if are_whole_events(stream[:end])] == whole


@pytest.mark.parametrize("line", [b"1a\r\n", b"1A\r\n", b"001a\r\n"])
def test_size_may_be_spelled_in_any_way(line):
    assert are_whole_events(line + b"x" * 24 + b"\n\n\r\n")


@pytest.mark.parametrize("line", [b"19\r\n", b"1b\r\n", b"1a\n\n", b"1a;b\r\n", b"\r\n", b"f" * 100 + b"\r\n"])
def test_other_size_lines_are_left_to_the_decoder(line):
    assert not are_whole_events(line + b"x" * 24 + b"\n\n\r\n")
