"""Streams that go through a stream process equal a plain server's."""

import pytest

from fastlb.streams.loan import Loan

from ..answers import same_answer
from ..harness import pair_router
from .test_answers import IDS, OTHER, TEXT, chat, generate, params, streamed

SHAPES = {
    "text batch": generate(text=[TEXT, OTHER], **params(max_new_tokens=8)),
    "output logprobs": generate(input_ids=IDS, return_logprob=True, top_logprobs_num=2, **params(max_new_tokens=8)),
    "chat logprobs": chat(logprobs=True, max_tokens=8),
}


@pytest.fixture(scope="module")
def lending(fleet):
    with pair_router(fleet, stream_processes=1) as http:
        yield http


@pytest.mark.parametrize("name", SHAPES)
def test_stream(plain, lending, monkeypatch, name):
    forwarded, end = [], Loan.end
    monkeypatch.setattr(Loan, "end", lambda loan, returned: (forwarded.append(returned[4]), end(loan, returned)))
    path, body = SHAPES[name]
    same_answer(plain, lending, path, streamed(body))
    assert any(forwarded)
