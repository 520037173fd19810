"""Every release must open what the earlier ones stored. Add to `stored/`, and never change what is there."""

import json
import shutil
from pathlib import Path

import pytest
from redis.asyncio import Redis

import fastlb
from fastlb.fleet import records
from fastlb.fleet.homes import key_of
from fastlb.fleet.ledger import Fence, Label, Process, SavedHolding, SavedLedger
from fastlb.formats.records import Home
from tests.support import Client

STORED = Path(__file__).with_name("stored")
ADDED, REMOVED = "http://127.0.0.1:1", "http://127.0.0.1:2"  # No worker answers there.
LAUNCH, NEW = Label("default", "/base"), Label("v1", "/new")
PROCESS = Process(ADDED, 1.5, LAUNCH, 1.5)
WHOLE = SavedHolding(PROCESS, NEW, NEW, NEW, None, None, frozenset(), True, True)
FENCED = WHOLE._replace(fault=Fence("it missed one", True), staged=NEW, stale=frozenset({None, "v0"}), member=False)
RECORDS = [
    (ADDED, records.Added("prefill", "10.0.0.1", 8998, "own-key")),
    (REMOVED, records.Removed()),
    (ADDED, records.Cordoned()),
    (ADDED, records.Switching("abc")),
    (ADDED, records.Condition(1.5, "decode", None, frozenset({"weights"}), "it refused", None)),
    ("poet", records.Adapter(b'{"lora_name":"poet"}', b"authorization: Bearer key\r\n")),
    (ADDED, records.StaleAdapters()),
    ("g", records.Group({ADDED: 1.5, REMOVED: "made-up-1"})),
    ("abc", records.Updating()),
    ("", records.Pause(frozenset({"generation"}), frozenset({1.5}))),
    ("", records.Weights(SavedLedger(3, (FENCED,), WHOLE))),
    ("", records.Tensors(frozenset({"lm_head.weight"}))),
]
HOME = Home(key_of("session"), ADDED, 1, 1798761600.0)


async def from_file(request):
    return shutil.copy(STORED / "format-1.db", request.getfixturevalue("tmp_path"))


async def from_redis(request):
    url, keys = request.getfixturevalue("redis").url, json.loads((STORED / "format-1.json").read_text())
    async with Redis.from_url(url) as client:
        await client.hset("fastlb:default:records", mapping=keys["fastlb:default:records"])
        await client.rpush("fastlb:default:homes", *keys["fastlb:default:homes"])
    return url


def test_every_kind_of_record_is_among_the_stored():
    assert {type(record) for _, record in RECORDS} == set(records.Record.__subclasses__())


@pytest.mark.parametrize("restore", [from_file, from_redis])
async def test_format_1_opens_whole(request, restore):
    args = fastlb.RouterArgs(port=0, pd_disaggregation=True, decode_urls=[REMOVED], state=await restore(request))
    async with fastlb.Router(args) as router, Client(router.url) as client:
        fleet = router._fleet
        assert [(name, fleet.records.get(type(record), name)) for name, record in RECORDS] == RECORDS
        assert fleet.homes.find(key_of("session")) == HOME
        (worker,) = (await client.get("/workers")).json["workers"]
        assert (worker["url"], worker["worker_type"], worker["cordoned"]) == (ADDED, "prefill", True)
