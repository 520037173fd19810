import base64
import re

import pytest

from ..answers import answer, same_answer
from ..harness import router
from ..pair.test_answers import LOGPROBS, OTHER, TEXT, chat, completions, generate, params, streamed

ROW_BYTES = 2 * 2 * 4  # A row has two layers with two experts each, as int32.
SHAPES = {
    "single": generate(text=TEXT),
    "batch": generate(text=[TEXT, OTHER]),
    "n": generate(text=TEXT, **params(n=2)),
    "one new token": generate(text=TEXT, **params(max_new_tokens=1)),
    "from the middle": generate(text=TEXT, routed_experts_start_len=2),
    "with logprobs": generate(text=TEXT, **LOGPROBS),
    "chat": chat(),
    "chat n": chat(n=2),
    "completions": completions(),
}


@pytest.fixture(scope="module")
def routed(fleet):
    with router(fleet) as http:
        yield http


def same_experts(plain, routed, path, body):
    content = same_answer(plain, routed, path, {**body, "return_routed_experts": True})
    found = re.findall(r"'routed_experts': '([^']+)'", str(content))
    assert found
    return base64.b64decode(found[0])


@pytest.mark.parametrize("name", SHAPES)
def test_reply(plain, routed, name):
    same_experts(plain, routed, *SHAPES[name])


@pytest.mark.parametrize("name", SHAPES)
def test_stream(plain, routed, name):
    path, body = SHAPES[name]
    same_experts(plain, routed, path, streamed(body))


def test_completions_batch(plain, routed):
    same_experts(plain, routed, *completions(prompt=[TEXT, OTHER]))


def test_a_streamed_batch_never_joins_the_rows_of_two_prompts(plain, routed):
    """Each server reports the prompt that it happened to answer first."""
    alone = [completions(prompt=prompt, return_routed_experts=True) for prompt in (TEXT, OTHER)]
    whole = [plain.post(path, json=body).json()["sglext"] for path, body in alone]
    for _ in range(12):
        reply = answer(routed, *completions(prompt=[TEXT, OTHER], return_routed_experts=True, stream=True))
        if reply["status"] == 200:
            assert reply["content"]["others"][0]["sglext"] in whole
        else:
            assert reply["status"] == 400 and "return_routed_experts" in str(reply["content"])


def test_chat_meta_info(plain, routed):
    same_experts(plain, routed, *chat(return_meta_info=True, n=2))


def test_every_token_but_the_last_has_a_row(plain, routed):
    assert len(same_experts(plain, routed, *generate(input_ids=[5, 6, 7, 8]))) == (4 + 3 - 1) * ROW_BYTES
