import pytest

from fastlb.relay.buffers import content_of, cut_at_event


@pytest.mark.parametrize(("ending", "delimiter"), [(b"\n\n", b"\n\n"), (b"\r\n\r\n", b"\n\n"), (b"\n", b"\n")])
@pytest.mark.parametrize("size", range(1, 12))
def test_events_are_handed_on_whole_and_as_soon_as_they_end(ending, delimiter, size):
    stream = ending.join([b"data: 1", b"data: 1234567890", b"d", b"data: unfinished"])
    output, unfinished = b"", b""
    for at in range(0, len(stream), size):
        whole, unfinished = cut_at_event(unfinished, stream[at : at + size], delimiter)
        output += whole
        events, last, rest = stream[: at + size].rpartition(ending)
        assert (output, content_of(unfinished)) == (events + last, rest)
