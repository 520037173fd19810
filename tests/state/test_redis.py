"""What is particular to Redis: it may be away, and it carries the replicas' gossip."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import trustme
from redis.asyncio import Redis

import fastlb
from fastlb.state.redis_store import RedisStore
from fastlb.state.state import State
from tests.dispatch.support import SMALL_STEPS, decoding, held, is_aborted, is_finished, prompt, queueing
from tests.standin import Hold
from tests.support import bearer, error_message, is_whole, stays_pending, until
from tests.support.link import Link
from tests.support.process import Command
from tests.support.redis import RedisServer

from .support import becomes, field_becomes, meet, store_becomes, under_load, urls


@pytest.fixture
def store(redis):
    return {"state": redis.url}


def lose_a_cancellation(monkeypatch, owner, method):
    """The next call of the method waits for a cancellation, and then goes on, as the Redis client may."""
    real, waits = getattr(owner, method), asyncio.Event()

    async def once(*arguments):
        setattr(owner, method, real)
        waits.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        return await real(*arguments)

    monkeypatch.setattr(owner, method, once)
    return waits


async def test_router_stops_although_the_client_loses_a_cancellation(run, redis, monkeypatch):
    async with asyncio.timeout(10), run(1, 1):
        waits = lose_a_cancellation(monkeypatch, RedisStore, "connect")
        redis.kill()
        await waits.wait()


async def test_router_reconnects_although_the_client_loses_a_cancellation(run, redis, monkeypatch):
    waits = lose_a_cancellation(monkeypatch, State, "broadcast")
    async with run(1, 1) as router, Redis.from_url(redis.url) as admin:
        await waits.wait()
        await admin.client_kill_filter(_type="pubsub")
        await store_becomes(router, 0)
        await store_becomes(router, 1)


async def test_home_that_is_being_saved_at_a_shutdown_is_not_lost(run, redis, monkeypatch):
    real, is_saving = RedisStore.save, asyncio.Event()

    async def never_done(*_):
        monkeypatch.setattr(RedisStore, "save", real)
        is_saving.set()
        await asyncio.Future()

    async with run(plain=3, policy="manual") as first:
        await first.served_by(headers={"x-smg-routing-key": "earlier"})
        await until(lambda: not first.router._state._link._unsaved_homes)
        monkeypatch.setattr(RedisStore, "save", never_done)
        await first.served_by(headers={"x-smg-routing-key": "last"})
        await is_saving.wait()
    async with run(like=first, policy="manual") as second:
        assert len(second.router._registry.homes.by_key) == 2


async def test_store_that_is_killed_and_comes_back_empty_fails_no_request(run, redis, cluster, caplog):
    caplog.set_level("INFO", "fastlb.state")
    added, refused = await cluster.start("decode"), await cluster.start("decode")
    async with run(1, 1, policy="cache_aware") as first, run(like=first, policy="cache_aware") as second:
        await first.add(added)
        await field_becomes(second, added, is_healthy=True)
        async with under_load(first, second):
            redis.kill()
            for router in (first, second):
                await store_becomes(router, False)
            reply = await first.post("/workers", {"url": refused.url, "worker_type": "decode"})
            assert reply.status == 503 and "Nothing was changed" in error_message(reply)
            redis.start()
            for router in (first, second):
                await store_becomes(router, True)
        assert "is away" in caplog.text and "is back" in caplog.text
        await second.cordon(added)
        await field_becomes(first, added, cordoned=True)
    async with run(like=first) as third:
        assert await urls(third) == {first.prefill.url, first.decode.url, added.url}


async def test_store_that_hangs_holds_no_request(run, redis, monkeypatch):
    monkeypatch.setattr("fastlb.state.redis_store.TIMEOUT_SECS", 0.3)
    async with run(1, 1, policy="cache_aware") as first, run(like=first, policy="cache_aware") as second:
        await meet(first, second)
        redis.process.send_signal(signal.SIGSTOP)
        async with under_load(first, second):
            await store_becomes(first, False)
        redis.process.send_signal(signal.SIGCONT)
        await store_becomes(first, True)


async def test_old_copy_of_the_store_brings_no_removed_worker_back(run, redis, cluster):
    gone = await cluster.start()
    async with run(plain=1) as first:
        await first.add(gone)
        async with Redis.from_url(redis.url) as client:
            await client.save()
        await first.remove(gone)
        redis.kill()
        await store_becomes(first, False)
        redis.start()
        await store_becomes(first, True)
        async with run(like=first) as second:
            assert await urls(first) == await urls(second) == {first.plain.url}


async def test_router_that_starts_while_the_store_is_away_serves_no_removed_worker(run, redis, cluster, monkeypatch):
    monkeypatch.setattr("fastlb.state.link.LIVE_SECS", 1.5)
    added = await cluster.start()
    async with run(plain=1) as first:
        await first.add(added)
        await first.remove(first.plain)
        redis.kill()
        async with run(like=first) as second:
            waiting = second.generate()
            readiness = await second.get("/readiness")
            assert readiness.status == 503 and "state has not been read" in readiness.text
            assert await stays_pending(waiting)
            redis.start()
            await store_becomes(second, True)
            await field_becomes(second, added, is_healthy=True)
            assert is_whole(await waiting) and (await second.get("/readiness")).status == 200
    assert not first.plain.generations


async def test_router_serves_its_listed_workers_if_the_store_stays_away(run, redis):
    redis.kill()
    async with run(plain=1, replica_timeout_secs=0.3) as router:
        assert is_whole(await router.generate()) and (await router.get("/readiness")).status == 200


async def test_fleets_in_one_store_know_nothing_of_each_other(run, redis, cluster):
    late = await cluster.start()
    async with run(plain=1) as first, run(state_name="other") as named, run(state=f"{redis.url}/1") as numbered:
        await first.add(late)
        for router in (first, named, numbered):
            await meet(router)
        assert not await urls(named) and not await urls(numbered)


async def test_conversations_keep_their_workers_and_only_hashes_travel(run, redis):
    options = {"policy": "cache_aware"}
    async with Redis.from_url(redis.url) as client, client.pubsub() as tap:
        await tap.psubscribe("*")
        async with run(4, 1, **options) as first, run(like=first, **options) as second:
            await meet(first, second)
            homes, heard = [], []
            for turn in range(1, 4):
                for seed in range(4):
                    speaker, listener = (first, second) if (turn + seed) % 2 else (second, first)
                    index = listener.router._dispatchers.base.matcher.choosers["prefill"].placer._index
                    size = index.size
                    homes.append(await speaker.served_by({"text": prompt(seed, 3000 * turn)}))
                    await until(lambda index=index, size=size: index.size > size)
            assert homes == homes[:4] * 3
        while message := await tap.get_message(timeout=0.05):
            heard.append(message["data"])
    traffic = b"".join(each for each in heard if isinstance(each, bytes))
    assert first.prefill.url.encode() in traffic and prompt(0, 12).encode() not in traffic


async def test_replica_that_is_killed_stops_counting_as_load(run, redis, cluster, monkeypatch):
    monkeypatch.setattr("fastlb.state.redis_store.LIVE_SECS", 1.5)
    async with run(1, 1, policy="cache_aware") as survivor:
        flags = ("--prefill", survivor.prefill.url, "--decode", survivor.decode.url, "--state", redis.url)
        placer = survivor.router._dispatchers.base.matcher.choosers["prefill"].placer
        async with Command.run(*flags) as doomed:
            await doomed.ready()
            await becomes(lambda: survivor.metric("fastlb_state_replicas"), 2)
            survivor.prefill.inject(Hold())
            lost = doomed.post("/generate", {"text": prompt(0)})
            await until(lambda: any(account.work for account in placer.ranking.accounts.values()))
            sibling = survivor.generate(text=prompt(0))
            await until(lambda: held(survivor))
            doomed.process.kill()
            await asyncio.gather(lost, return_exceptions=True)
        assert is_finished(await sibling)
        await meet(survivor)


@pytest.mark.parametrize("variable", ["FASTLB_STATE", "FASTLB_STATE_PASSWORD"])
async def test_password_stays_out_of_the_log_and_the_command_line(tmp_path, monkeypatch, variable):
    with RedisServer(tmp_path, "--requirepass", "p@ss/word") as redis:
        is_url = variable == "FASTLB_STATE"
        monkeypatch.setenv(variable, redis.url.replace("//", "//:p%40ss%2Fword@") if is_url else "p@ss/word\n")
        async with Command.run("--log-level", "debug", *(() if is_url else ("--state", redis.url))) as command:
            await command.listening()
            redis.kill()
            await until(lambda: "is away" in command.output)
            shown = command.output + Path(f"/proc/{command.process.pid}/cmdline").read_text()
    assert "is loaded" in shown and "p@ss" not in shown and "p%40ss" not in shown


@pytest.mark.parametrize(("url", "cause"), [("//:hunter2@", "password"), ("//:hun/ter2@", "percent-encoded")])
async def test_bad_password_stops_the_start_and_is_not_quoted(tmp_path, url, cause):
    with RedisServer(tmp_path, "--requirepass", "right") as redis, pytest.raises(ValueError, match=cause) as caught:
        async with fastlb.Router(fastlb.RouterArgs(port=0, state=redis.url.replace("//", url))):
            pass
    assert "ter2" not in str(caught.value)


async def test_tls_is_verified(deploy, tmp_path):
    authority, pem, ca = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    flags = ("--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no")
    with RedisServer(tmp_path, *flags, tls=True) as redis:
        url = f"rediss://127.0.0.1:{redis.port}"
        for state, is_up in ((url, False), (f"{url}?ssl_ca_certs={ca}", True)):
            router = await deploy(0, 0, 1, state=state, prometheus_port=0)
            assert await router.metric("fastlb_state_store_up") == is_up


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [("epoch", "3 abc", "format 3, which a newer fastlb wrote"), ("Added http://w", "5 {", "damaged")],
)
async def test_content_that_cannot_be_used_is_refused_and_left_as_it_is(redis, field, value, cause):
    async with Redis.from_url(redis.url) as client:
        await client.hset("fastlb:default:records", field, value)
        with pytest.raises(ValueError, match=cause):
            async with fastlb.Router(fastlb.RouterArgs(port=0, state=redis.url)):
                pass
        assert await client.hget("fastlb:default:records", field) == value.encode()


UPDATE = {"model_path": "/new", "weight_version": "2"}


@pytest.mark.parametrize("ending", ["forced", "waited for", "back and stopped"])
@pytest.mark.parametrize("is_emptied", [False, True], ids=["kept", "emptied"])
async def test_replica_that_has_lost_the_store_is_waited_for(run, redis, monkeypatch, ending, is_emptied):
    for module in ("link", "redis_store"):
        monkeypatch.setattr(f"fastlb.state.{module}.LIVE_SECS", 0.5)
    patience = 3 if ending == "waited for" else 300
    async with Link(redis.port) as link, run(1, 1, replica_timeout_secs=patience) as first:
        async with run(like=first, state=f"redis://127.0.0.1:{link.port}") as second:
            await meet(first, second)
            link.cut()
            if is_emptied:
                redis.kill()
                await store_becomes(first, 0)
                redis.start()
                await store_becomes(first, 1)
            await meet(first)
            reply = await first.post("/update_weights_from_disk", UPDATE)
            assert reply.status == 409 and "--replica-timeout-secs" in reply.text and "force" in reply.text
            assert is_whole(await second.generate())
            if ending == "back and stopped":
                link.up = True
                await meet(first, second)
                assert (await first.post("/update_weights_from_disk?force=true", UPDATE)).status == 409
        if ending == "forced":
            assert (await first.post("/pause_generation?force=true", {})).status == 200

        async def update():
            return (await first.post("/update_weights_from_disk", UPDATE)).status

        await becomes(update, 200)


@pytest.mark.parametrize("running", [(1, 1), (2, 0)])
@pytest.mark.parametrize("everywhere", [True, False])
async def test_replicas_prove_an_abort_all_together(run, monkeypatch, running, everywhere):
    monkeypatch.setattr("fastlb.policies.cache_aware.pace.BLIND_SECS", 60.0)
    options = {"policy": "cache_aware"}
    async with run(2, 1, engine=SMALL_STEPS, **options) as first, run(like=first, **options) as second:
        await meet(first, second)
        holds, tasks = [engine.inject(Hold(), times=None) for engine in first.prefills], []
        for at, sender in enumerate([first] * running[0] + [second] * running[1]):
            tasks.append(sender.generate(text=prompt(at), rid=f"r{at}."))
            for each in (first, second):
                accounts = each.router._dispatchers.base.matcher.choosers["prefill"].placer.ranking.accounts.values()
                await until(lambda accounts=accounts: sum(bool(account.work) for account in accounts) == len(tasks))
        waiting = [each.generate(text=prompt(10 + at)) for at, each in enumerate([first, second] * 3)]
        await until(lambda: held(first) == held(second) == 3 and len(first.decode.jobs) == 2)
        for engine in first.engines if everywhere else [first.prefill]:
            engine.abort_all()
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(waiting, timeout=1)
        for hold in holds:
            hold.release()
        assert set(map(is_aborted, await asyncio.gather(*waiting))) == {everywhere}
        await asyncio.gather(*tasks)


async def test_abort_that_one_replica_relayed_is_no_evidence_for_another(run, cluster, monkeypatch):
    monkeypatch.setattr("fastlb.policies.cache_aware.pace.BLIND_SECS", 60.0)
    options = {"policy": "cache_aware"}
    async with run(1, 1, engine=SMALL_STEPS, **options) as first, run(like=first, **options) as second:
        await meet(first, second)
        holds, others = await decoding(second, 2)
        hold, running, waiting = await queueing(second, 10)
        await first.add(await cluster.start("decode", **SMALL_STEPS))
        path = f"/workers/{(await first.worker(first.decode))['id']}/abort_request"
        assert (await first.post(path, {"abort_all": True})).status == 200
        assert all(map(is_aborted, await asyncio.gather(*others, running)))
        await asyncio.sleep(0.3)
        for each in [*holds, hold]:
            each.release()
        assert not any(map(is_aborted, await asyncio.gather(*waiting)))


@pytest.mark.parametrize("engine", [{}, {"api_key": "clients-key"}], ids=["no key", "only clients have the key"])
@pytest.mark.parametrize("asked", [{"rid": "mine"}, {"abort_all": True}], ids=["rid", "all"])
async def test_abort_at_one_replica_reaches_the_request_at_another(run, engine, asked):
    key = bearer("clients-key")
    async with run(1, 1, engine=engine) as first, run(like=first) as second:
        await meet(first, second)
        assert is_whole(await first.generate(key))
        first.decode.inject(Hold(after=2))
        running = second.generate(key, rid="mine")
        await until(lambda: first.decode.jobs and not first.prefill.jobs)
        assert (await first.post("/abort_request", asked, key)).status == 200
        async with asyncio.timeout(3):  # A replica ends the request itself only later.
            assert is_aborted(await running)


@pytest.mark.parametrize("asked", [{"rid": "mine"}, {"abort_all": True}], ids=["rid", "all"])
async def test_abort_at_one_replica_reaches_a_request_that_waits_at_another(run, asked):
    async with run(1, 1) as first:
        await first.post("/pause_generation", {})
        async with run(like=first) as second:
            await meet(first, second)
            waiting = second.generate(rid="mine")
            await becomes(lambda: second.metric("fastlb_requests_held"), 1)
            assert (await first.post("/abort_request", asked)).status == 200
            assert is_aborted(await waiting) and not first.prefill.generations


async def test_abort_that_cannot_reach_the_replicas_says_so(run, redis):
    async with run(1, 1) as first, run(like=first) as second:
        await meet(first, second)
        redis.kill()
        await store_becomes(first, False)
        reply = await first.post("/abort_request", {"rid": "theirs"})
        assert reply.status == 503 and "not at its replicas" in error_message(reply)


async def test_abort_that_a_replica_sent_on_to_its_workers_ends_no_later_request(run):
    async with run(plain=1) as first, run(like=first) as second:
        await meet(first, second)
        hold = first.plain.inject(Hold())
        nameless = second.generate()
        await hold.hit.wait()
        assert (await first.post("/abort_request", {"rid": "late"})).status == 200
        await until(lambda: first.plain.calls_to("/abort_request"))
        assert is_whole(await first.generate(rid="late"))
        hold.release()
        assert is_whole(await nameless)
