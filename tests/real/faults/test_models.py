"""Two models behind one router: a pair on the first checkpoint, and a plain server of the original model."""

from engine_launch import SMALL_MODEL

from ..answers import answer, assert_same
from ..harness import client, engines, pair_router
from .support import in_background, post, roll_out

SEVERAL = {"enable_igw": True, "model_aliases": {"small:135m": SMALL_MODEL}}
CHAT = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 6, "temperature": 0}


def test_each_answers_as_its_own_server_while_the_other_is_updated(fleet, trio, plain, checkpoints, expected):
    plain.load(0, "default")
    paired, updated = str(checkpoints / "0"), {"model_path": str(checkpoints / "1"), "weight_version": "1"}
    with (
        engines(prefill=0, decode=0, plain=1) as second,
        client(second.workers[0].url) as own,
        pair_router(fleet, worker_urls=[second.workers[0].url], **SEVERAL) as http,
    ):
        assert {card["id"] for card in http.get("/v1/models").json()["data"]} == {paired, SMALL_MODEL}
        for name, server in ((paired, plain.http), (SMALL_MODEL, own)):
            for body in (CHAT | {"model": name}, CHAT | {"model": name, "stream": True}):
                assert_same(answer(http, "/v1/chat/completions", body), answer(server, "/v1/chat/completions", body))
        post(http, "/v1/responses", model="small:135m", input="Name a river.", max_output_tokens=4, store=False)
        assert roll_out(http, model=paired) == expected[0]

        its_own = roll_out(own)
        post(http, f"/pause_generation?model={paired}")
        with in_background(post, http, f"/update_weights_from_disk?model={paired}", **updated) as update:
            assert roll_out(http, model=SMALL_MODEL) == its_own
            update.result(timeout=120)
        assert roll_out(http, model=SMALL_MODEL) == its_own
        post(http, f"/continue_generation?model={paired}")
        assert roll_out(http, model=paired) == expected[1] != its_own
