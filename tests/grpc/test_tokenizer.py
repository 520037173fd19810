"""Finding the tokenizer, and text in and out of it."""

import asyncio
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastlb
from fastlb.grpc import source
from fastlb.grpc.detokenizer import Detokenizer, StopFilter
from fastlb.grpc.tokenizer import Tokenizer
from tests.support import until

from . import vocabulary
from .scheduler import ANSWER
from .vocabulary import BOS, EOS, ids

TEXTS = st.text("ab é𠮷", max_size=12)
quickly = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module", params=[vocabulary.byte_level, vocabulary.sentencepiece])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(request.param(tmp_path_factory.mktemp("tokenizer")), None)


@quickly
@given(prompt=TEXTS, pieces=st.lists(TEXTS, max_size=3))
def test_output_is_whole_characters_with_their_spaces(tokenizer, prompt, pieces):
    detokenizer = Detokenizer(tokenizer, ids(f"{prompt}a"), skip_special=True)
    steps = [detokenizer.add(token) for piece in pieces for token in [*ids(piece), EOS]]
    assert list(filter(None, steps)) == list("".join(pieces))
    assert detokenizer.rest() == ""


def test_bytes_that_are_no_character_do_not_swallow_the_text_after_them(tokenizer):
    detokenizer = Detokenizer(tokenizer, ids("a"), skip_special=True)
    assert [detokenizer.add(token) for token in [0xFF, *ids("ab"), 0xC3]] == ["", "\ufffda", "b", ""]
    assert detokenizer.rest() == "\ufffd"


@quickly
@given(text=st.text("abc", max_size=20), stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_no_part_of_a_stop_string_is_let_out(text, stops):
    stop_filter, out = StopFilter(stops, keep_stop=False), ""
    for end, letter in enumerate(text, 1):
        out += stop_filter.add(letter)
        if stop := next((stop for stop in stops if stop in text[:end]), None):
            assert (stop_filter.matched, out) == (stop, text[: text.index(stop)])
            return
        assert out + stop_filter.held == text[:end]
        assert not stop_filter.held or any(stop.startswith(stop_filter.held) for stop in stops)


@pytest.mark.parametrize(("config", "prefix"), [({}, [BOS]), ({"add_bos_token": False}, [])])
def test_llama_tokenizers_add_what_their_config_says(tmp_path, config, prefix):
    tokenizer = Tokenizer(vocabulary.byte_level(tmp_path, tokenizer_class="LlamaTokenizerFast", **config), None)
    assert tokenizer.encode("a", 9) == [*prefix, *ids("a")]
    assert tokenizer.encode("a", 9, add_special=False) == ids("a")


async def test_the_models_config_gives_its_vocabulary_and_its_end_tokens(start, tmp_path):
    folder = vocabulary.byte_level(tmp_path)
    (folder / "config.json").write_text('{"text_config": {"vocab_size": 150000}, "limit": Infinity}')
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{ord("!")}]}}')
    front = await start(options={"model_path": str(folder)})
    front.worker.output, front.worker.end_token = [140_000, *ids("a!")], ord("!")
    events = await front.events("/generate", {"input_ids": [149_999]})
    assert [event["text"] for event in events] == ["", "a", "a"]
    assert (await front.post("/generate", {"input_ids": [150_000]})).status == 400


def test_where_a_models_template_is_found(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    folder = vocabulary.byte_level(tmp_path, chat_template=named)
    assert Tokenizer(folder, None).template.render({}) == "usual"
    (folder / "chat_template.jinja").write_text("{% for part in message['content'] | reverse %}{% endfor %}")
    assert Tokenizer(folder, None).template.reads_parts


async def test_a_model_without_a_template_says_what_to_do(start, tmp_path):
    front = await start(options={"tokenizer_path": str(vocabulary.byte_level(tmp_path, chat_template=None))})
    reply = await front.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}]})
    assert reply.status == 400 and "--chat-template" in reply.text


SLOW = "slow " * 500  # A short prompt is encoded at once.


async def test_tokenizing_holds_up_no_one_and_serves_both_legs(start, monkeypatch):
    front = await start("prefill", "decode")
    encode, calls, arrivals, go_on = Tokenizer.encode, [], [], threading.Event()
    encode_all = Tokenizer.encode_all

    def slow_encode(self, text, *rest):
        calls.append(text)
        assert text != SLOW or go_on.wait(10)
        return encode(self, text, *rest)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    monkeypatch.setattr(Tokenizer, "encode_all", lambda *args: arrivals.append(args) or encode_all(*args))
    slow = front.post("/generate", {"text": SLOW})
    await until(lambda: len(arrivals) == 2)
    assert (await front.json("/generate", {"text": "quick"}))["text"] == ANSWER
    go_on.set()
    assert (await slow).json["text"] == ANSWER
    assert calls.count(SLOW) == 1


async def test_a_download_holds_up_nothing_and_is_tried_again(start, model_folder, monkeypatch, caplog):
    online = threading.Event()

    def download(name, allow_patterns):
        if not online.is_set():
            raise OSError("the hub is down")
        return model_folder

    monkeypatch.setattr(source, "snapshot_download", download)
    monkeypatch.setattr(source, "_RETRY_SECS", 0)
    front = await start(options={"model_path": "some/model"}, wait=False)
    await until(lambda: "--model-path 'some/model': the hub is down" in caplog.text)
    online.set()
    await front.healthy_workers_become(1)


async def test_bad_options_stop_the_start(model_folder, tmp_path):
    (tmp_path / "broken.jinja").write_text("\n{% if %}")
    good = {"model_path": str(model_folder)}
    for options, words in [
        ({}, "--model-path or --tokenizer-path"),
        ({"model_path": "/no/such/folder"}, "neither a folder nor a hub name"),
        (good | {"tokenizer_path": str(tmp_path)}, "--tokenizer-path .* no usable tokenizer.*tokenizer.json"),
        (good | {"chat_template": "chatml"}, "--chat-template 'chatml' is no file"),
        (good | {"chat_template": str(tmp_path / "broken.jinja")}, "line 2"),
    ]:
        with pytest.raises(ValueError, match=words):
            async with fastlb.Router(fastlb.RouterArgs(port=0, worker_urls=["grpc://127.0.0.1:9"], **options)):
                await asyncio.sleep(0)


def test_the_extra_is_needed_only_for_grpc_workers():
    hide = "import sys; sys.modules.update(dict.fromkeys(['grpc', 'tokenizers', 'jinja2'])); import fastlb.cli as c"
    flags = ["--port", "0", "--worker-urls", "grpc://127.0.0.1:9"]
    ran = subprocess.run([sys.executable, "-c", f"{hide}; c.main()", *flags], capture_output=True, text=True)
    assert ran.returncode and "pip install '.[grpc]'" in ran.stderr and "Traceback" not in ran.stderr
