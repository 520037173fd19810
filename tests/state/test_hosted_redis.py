"""Redis as hosted services run it: in cluster mode, with few rights, with an idle timeout, or stalling."""

import asyncio
from contextlib import ExitStack

import pytest
from redis import Redis

import fastlb
from tests.dispatch.support import prompt
from tests.support import is_whole, until
from tests.support.redis import RedisServer

from .support import field_becomes, meet, store_becomes

pytestmark = pytest.mark.parametrize("store", ["redis"], indirect=True)


@pytest.fixture(params=[1, 3], ids=["one shard", "three shards"])
async def shards(request, tmp_path):
    with ExitStack() as stack:
        servers = [RedisServer(tmp_path, cluster=True) for _ in range(request.param)]
        clients = [stack.enter_context(Redis.from_url(stack.enter_context(each).url)) for each in servers]
        for at, client in enumerate(clients):
            slots = range(at, 16384, len(clients))
            client.execute_command("CLUSTER", "ADDSLOTS", *slots)
            client.execute_command("CLUSTER", "MEET", "127.0.0.1", servers[0].port, servers[0].bus_port)
        await until(lambda: all(b"cluster_state:ok" in each.execute_command("CLUSTER", "INFO") for each in clients))
        yield servers


async def test_servers_in_cluster_mode_keep_and_share_everything(run, shards, cluster):
    late = await cluster.start()
    async with run(plain=2, state=shards[0].url) as first, run(like=first, state=shards[-1].url) as second:
        await meet(first, second)
        await first.add(late)
        await field_becomes(second, late, is_healthy=True)
        await second.cordon(late)
        await field_becomes(first, late, cordoned=True)
        session = (await first.post("/open_session", {"capacity_of_str_len": 99})).json
        await until(lambda: second.router._fleet.sessions.home_of(session))
    async with run(like=first, state=shards[0].url) as third:
        assert (await third.worker(late))["cordoned"] and third.router._fleet.sessions.home_of(session)
    assert sum(Redis.from_url(each.url).dbsize() > 0 for each in shards) >= min(len(shards), 2)


def user(redis, *rules):
    with Redis.from_url(redis.url) as client:
        client.execute_command("ACL", "SETUSER", "router", "on", ">secret", "~fastlb:*", "&fastlb:*", *rules)
    return redis.url.replace("//", "//router:secret@")


async def test_documented_rights_are_enough(run, redis):
    url = user(redis, "+@read", "+@write", "+@pubsub", "+@scripting", "+@connection", "+time")
    async with run(plain=2, state=url) as first, run(like=first, state=url) as second:
        await first.cordon(first.plain)
        await field_becomes(second, first.plain, cordoned=True)


async def test_user_that_may_not_ask_the_time_is_told_so(store, redis):
    url = user(redis, "+@read", "+@write", "+@pubsub", "+@scripting", "+@connection")
    with pytest.raises(ValueError, match="'time' command"):
        async with fastlb.Router(fastlb.RouterArgs(port=0, state=url)):
            pass


async def test_idle_timeout_drops_no_connection_that_matters(run, redis, caplog):
    with Redis.from_url(redis.url) as client:
        client.config_set("timeout", 1)
    async with run(plain=2, policy="cache_aware") as first, run(like=first, policy="cache_aware") as second:
        await meet(first, second)
        for seed in range(2):
            assert is_whole(await first.generate(text=prompt(seed)), prompt=prompt(seed))
            await asyncio.sleep(0.1 if seed else 2.3)
        await first.cordon(first.plain)
    assert "is away" not in caplog.text


async def test_gossip_does_not_pile_up_behind_a_connection_that_stalls(run, monkeypatch):
    async with run(plain=2, policy="cache_aware") as first, run(like=first, policy="cache_aware") as second:
        await meet(first, second)
        monkeypatch.setattr("fastlb.state.redis_store.TIMEOUT_SECS", 0.3)
        monkeypatch.setattr("fastlb.state.link._RETRY_SECS", 0.5)
        store, gossip = first.router._state._link.store, first.router._dispatchers.base.gossip
        store._outbox._writer.transport.pause_reading()
        await first.generate()
        await store_becomes(first, False)
        await first.generate()
        assert not gossip.take()
        await store_becomes(first, True)
