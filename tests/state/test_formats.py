"""Every release must open what the earlier ones stored. Add to `stored/`, and never change what is there."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest
from redis import Redis

import fastlb
from fastlb.fleet.homes import key_of
from fastlb.formats import records
from tests.support import Client, until

from .support import ADAPTER, LOAD, PAUSE, becomes, field_becomes, meet, under_load

STORED = Path(__file__).with_name("stored")
ADDED, REMOVED = "http://127.0.0.1:1", "http://127.0.0.1:2"  # No worker answers there.
LAUNCH, NEW = ("default", "/base"), ("v1", "/new")
WHOLE = records.SavedProcess((ADDED, 1.5, LAUNCH, 1.5), NEW, NEW, NEW, None, None, frozenset(), True, True)
FENCED = WHOLE._replace(fence=("it missed one", True, False), staged=NEW, stale=frozenset({None, "v0"}), member=False)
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
    ("", records.Weights(records.SavedLedger(3, (FENCED,), WHOLE))),
    ("", records.Tensors(frozenset({"lm_head.weight"}))),
]
HOME = records.Home(key_of("session"), ADDED, 1, 1798761600.0)


@pytest.fixture(autouse=True)
def soon_settled(monkeypatch):
    monkeypatch.setattr("fastlb.state.link.LIVE_SECS", 0.5)
    monkeypatch.setattr("fastlb.fleet.fleet.Fleet.note_ledger", lambda fleet: None)  # The samples' ledger is made up.


def restore(store, format):
    """Fill a store with the sample of this format."""
    if not store["state"].startswith("redis"):
        Path(store["state"]).parent.mkdir()
        shutil.copy(STORED / f"format-{format}.db", store["state"])
        return
    keys = json.loads((STORED / f"format-{format}.json").read_text())
    with Redis.from_url(store["state"]) as client:
        client.hset("fastlb:default:records", mapping=keys["fastlb:default:records"])
        client.rpush("fastlb:default:homes", *keys["fastlb:default:homes"])


def content(store):
    """The format that a store is marked with, and the keys of its rows."""
    if not store["state"].startswith("redis"):
        with closing(sqlite3.connect(store["state"])) as file:
            keys = {key for (key,) in file.execute("SELECT key FROM records")}
            return file.execute("PRAGMA user_version").fetchone()[0], keys
    with Redis.from_url(store["state"], decode_responses=True) as client:
        rows = client.hgetall("fastlb:default:records")
    return int(rows.pop("epoch")[0]), set(rows)


@asynccontextmanager
async def opening_whole(store, **options):
    args = fastlb.RouterArgs(port=0, pd_disaggregation=True, decode_urls=[REMOVED], state=store["state"], **options)
    async with fastlb.Router(args) as router, Client(router.url) as client:
        registry = router._registry
        assert [(name, registry.records.get(type(record), name)) for name, record in RECORDS] == RECORDS
        assert registry.homes.find(key_of("session")) == HOME
        (worker,) = (await client.get("/workers")).json["workers"]
        assert (worker["url"], worker["worker_type"], worker["cordoned"]) == (ADDED, "prefill", True)
        yield


def test_every_kind_of_record_is_among_the_stored():
    assert {type(record) for _, record in RECORDS} == set(records.Record.__subclasses__())


@pytest.mark.parametrize("format", [1, 2])
async def test_each_format_opens_whole(store, format):
    restore(store, format)
    async with opening_whole(store, state_format=format):
        assert content(store)[0] == format


async def test_store_is_migrated_and_can_be_taken_back(store):
    restore(store, 1)
    original = content(store)
    async with opening_whole(store):
        await until(lambda: content(store)[0] == 2)
    assert len(content(store)[1]) == len(original[1]) and "Adapter poet" not in content(store)[1]
    async with opening_whole(store, state_format=1):
        assert content(store) == original


KILLED_AT_A_STATEMENT = """
import asyncio, os, sqlite3, sys, fastlb
from fastlb.state import link
link.LIVE_SECS, link.BEAT_SECS, connect, seen = 0, 0.01, sqlite3.connect, []

def trace(statement):
    seen.extend([statement] if seen or "user_version = 2" in statement else [])
    if statement.startswith(sys.argv[2]) and seen:
        os.kill(os.getpid(), 9)

def traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(trace)
    connection.execute("PRAGMA cache_spill = 1")  # Changes then reach the file before the commit.
    return connection

sqlite3.connect, fastlb.fleet.fleet.Fleet.note_ledger = traced, lambda fleet: None
fastlb.serve(port=0, pd_disaggregation=True, state=sys.argv[1])
"""


@pytest.mark.parametrize(("statement", "format"), [("DELETE", 1), ("INSERT", 1), ("COMMIT", 1), ("PRAGMA data_v", 2)])
@pytest.mark.parametrize("store", ["file"], indirect=True)  # In Redis the whole migration is one script.
async def test_migration_that_is_killed_loses_nothing(store, statement, format):
    restore(store, 1)
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_A_STATEMENT, store["state"], statement], timeout=30)
    assert killed.returncode == -signal.SIGKILL and content(store)[0] == format
    async with opening_whole(store):
        await until(lambda: content(store)[0] == 2)


async def test_format_stays_until_the_last_router_of_format_1_has_stopped(run, store, cluster):
    late = await cluster.start()
    async with run(plain=1, state_format=1) as old:
        assert (await old.post(LOAD, ADAPTER)).status == 200
        starting = run(like=old)
        new = await starting.__aenter__()
        await meet(old, new)
        async with under_load(old, new):
            await new.add(late)
            assert (await new.post(LOAD, ADAPTER | {"lora_name": "a b"})).status == 200
            await field_becomes(old, late, is_healthy=True)
        format, keys = content(store)
        assert format == 1 and {"Adapter poet", "Adapter a b"} <= keys
    try:
        async with under_load(new):
            await becomes(lambda: new.metric("fastlb_state_format"), 2)
        format, keys = content(store)
        assert format == 2 and {"Adapter:standin/model poet", "Adapter:standin/model a b", f"Added {late.url}"} <= keys
        async with run(like=new, state_format=1) as back:
            await becomes(lambda: new.metric("fastlb_state_format"), 1)
            assert content(store)[0] == 1 and (await back.generate(lora_path="a b")).status == 200
    finally:
        await starting.__aexit__(None, None, None)


async def test_records_follow_the_name_of_the_model(run, store, cluster):
    async with run(plain=1) as router:
        assert (await router.post(PAUSE, {})).status == 200
        await until(lambda: "Pause:standin/model " in content(store)[1])
        await router.remove(router.plain)
        await router.add(await cluster.start(model="an other: model"))
        await until(lambda: {key for key in content(store)[1] if "Pause" in key} == {"Pause:an%20other%3A%20model "})
