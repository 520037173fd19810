"""What is particular to a state file."""

import random
import sqlite3
from contextlib import closing

import pytest

import fastlb
from tests.control.trainer import Trainer
from tests.support import is_whole, stays_pending, until
from tests.support.process import Command

from .support import ADAPTER, CONTINUE, LOAD, PAUSE, store_becomes, urls


@pytest.fixture
def store(path):
    return {"state": str(path)}


@pytest.fixture
async def written(run, cluster, path):
    """A file that holds one added worker, with its key."""
    async with run() as router:
        await router.add(await cluster.start(api_key="own-key"), api_key="own-key")
    return path


async def refusal(path):
    with pytest.raises(ValueError, match="cannot use --state") as caught:
        async with fastlb.Router(fastlb.RouterArgs(port=0, state=str(path))):
            pass
    return str(caught.value)


async def test_kill_just_after_an_answer_loses_nothing(cluster, path):
    kept, cordoned = await cluster.start(), await cluster.start()
    async with Command.run("--state", path) as first:
        await first.listening()
        ids = [(await first.post("/workers", {"url": each.url})).json["worker_id"] for each in (kept, cordoned)]
        for route, body in ((LOAD, ADAPTER), (f"/workers/{ids[1]}/cordon", {}), (PAUSE, {})):
            assert (await first.post(route, body)).status == 200
        first.process.kill()
    await kept.restart()
    async with Command.run("--state", path) as second:
        await second.listening()
        held = second.post("/generate", {"text": "Hi", "lora_path": "poet"})
        assert await stays_pending(held)
        assert (await second.post(CONTINUE, {})).status == 200
        assert (await held).status == 200 and kept.generations and not cordoned.generations


async def test_nothing_is_written_without_the_flag(deploy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    router = await deploy()
    await router.cordon(router.decode)
    await Trainer(router).must(LOAD, **ADAPTER)
    assert not list(tmp_path.iterdir())


async def test_second_router_is_refused_unless_it_takes_over(run, cluster, path):
    late = await cluster.start()
    async with run(plain=1) as first:
        assert "another router uses it" in await refusal(path)
        await first.add(late)
        async with run(like=first, reuse_port=True) as second:
            assert late.url in await urls(second)


async def test_only_its_owner_can_read_the_keys(written, run):
    assert b"own-key" in written.read_bytes()
    assert not any(each.stat().st_mode & 0o077 for each in (written.parent, *written.parent.iterdir()))
    written.chmod(0o644)
    async with run():
        assert not written.stat().st_mode & 0o077


def execute(statement):
    def damage(path):
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute(statement)

    return damage


def edit(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (execute("PRAGMA user_version = 3"), "format 3, which a newer fastlb wrote"),
        (execute("PRAGMA application_id = 7"), "no state file"),
        (execute("DROP TABLE homes"), "no such table"),
        (execute("INSERT INTO homes (home) VALUES (x'5b')"), "damaged"),
        (edit(lambda data: b"workers: []\n" * 20), "no state file"),
        (edit(lambda data: b"\n"), "no state file"),
        (edit(lambda data: data[: len(data) // 2]), "damaged"),
        (edit(lambda data: data[:4096] + random.Random(0).randbytes(len(data) - 4096)), "damaged"),
        (edit(lambda data: data.replace(b"own-key", b"odd-key")), "fails its checksum"),
    ],
)
async def test_file_that_cannot_be_used_is_refused_and_left_as_it_is(written, damage, cause):
    damage(written)
    before = written.read_bytes()
    assert cause in await refusal(written)
    assert written.read_bytes() == before


@pytest.mark.parametrize("address", ["http://127.0.0.1:6379", "localhost:6379", "redis:6379/0"])
async def test_address_that_is_neither_a_path_nor_redis(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "redis://" in await refusal(address)
    assert not list(tmp_path.iterdir())


async def test_file_that_is_deleted_under_the_router_is_written_again(run, cluster, path):
    async with run() as first:
        await first.add(await cluster.start())
        path.unlink()
        await until(path.exists)
        await store_becomes(first, True)
    async with run() as second:
        assert is_whole(await second.generate())
