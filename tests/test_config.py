"""The file of --config: how it is read, and how a running router follows it."""

import asyncio

import pytest

from fastlb import RouterArgs
from fastlb.cli import make_parser
from fastlb.options import declared
from tests.standin import Hold
from tests.support import GENERATE, bearer, is_whole, request_bytes, until

FILE = """
port = 31000
Log_Level = "WARN"
max-buffered-bytes = 1e9
request-timeout-secs = "90"
api-key = ["old", "new"]
prefill = ["http://p:1", "http://p:2 8998", ["http://p:3", 8999]]
decode_urls = "http://d:1"
dp-aware = false
block-size = 16

[tenants."*"]
tokens_per_minute = 1_000

[tenants.chat]
keys = "k"
Max-Class = "Interactive"
"""


@pytest.fixture
def read(tmp_path):
    def resolve(text, *flags, encoding="utf-8"):
        (tmp_path / "f.toml").write_bytes(text.encode(encoding))
        return RouterArgs.from_cli_args(
            make_parser().parse_args(["--config", str(tmp_path / "f.toml"), *flags])
        ).resolved()

    return resolve


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_as_people_write_it(read, encoding, line_end):
    args = read(FILE.replace("\n", line_end), "--tenant-api-key", "CHAT:k2", encoding=encoding)
    assert (args.port, args.log_level, args.max_buffered_bytes, args.request_timeout_secs) == (31000, "warn", 10**9, 90)
    assert args.prefill_urls == [("http://p:1", None), ("http://p:2", 8998), ("http://p:3", 8999)]
    assert (args.earlier_api_keys, args.api_key, args.decode_urls, args.dp_aware) == (
        ["old"],
        "new",
        ["http://d:1"],
        False,
    )
    chat = args.tenants["chat"]
    assert (chat.keys, chat.max_class, chat.tokens_per_minute) == (["k", "k2"], "interactive", 1000)
    assert args.notices() == ["--block-size has no effect: it tunes another router's internals"]


def test_a_flag_wins_even_with_its_default(read):
    args = read(FILE, "--port", "30000", "--log-level", "info", "--api-key", "a", "--api-key", "b")
    assert (args.port, args.log_level, args.earlier_api_keys, args.api_key) == (30000, "info", ["a"], "b")


def test_every_option_can_be_set_by_its_flag(read):
    defaults = RouterArgs()
    values = {flag: getattr(defaults, name) for name, flag, _ in declared(RouterArgs) if flag and flag != "config"}
    text = "".join(
        f"{flag} = {str(value).lower() if isinstance(value, bool) else repr(value)}\n"
        for flag, value in values.items()
        if value is not None
    )
    assert read(text) == read("")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prot = 1", "prot is no option; is it port?"),
        ("port = 'x'", "port must be a whole number"),
        ("port = 70000", "port must be from 0 to 65535"),
        ("api-key = 12e3", "api-key must be a string"),
        ("prefill = ['http://p:1', 8998]", "prefill must be a string"),
        ("selector = {app.kubernetes.io = 'x'}", "selector.app must be a string"),
        ("port = [1]", "port must be a number"),
        ("port = 1\nPORT = 2", "PORT is given twice"),
        ("policy = 'best'", "policy must be one of"),
        ("state-format = 3", "state-format must be one of 1, 2"),
        ("reuse-port = 'no'", "reuse-port must be true or false"),
        ("worker-urls = ['ftp://x']", "--worker-urls"),
        ("config = 'other.toml'", "config cannot be set in a file"),
        ("api-key = SECRET", "it is not TOML"),
        ("enable-mesh = true", "fastlb has no enable-mesh"),
        ("tenant-rate-limit-config = 'x.yaml'", "tokens_per_minute"),
        ("tenant-api-key = 'SECRET'", "--tenant-api-key takes ID:KEY"),
        ("tenants = {a = 'SECRET'}", "tenants.a must be a table"),
        ("[tenants.a]\nwieght = 2", "tenants.a.wieght is no option; is it weight?"),
        ("[tenants.a]\nweight = 0", "tenants.a.weight must be from"),
        ("[tenants.a]\nweight = nan", "tenants.a.weight must be from"),
        ("[tenants.a]\nkeys = [' ']", "tenants.a.keys has a key that is empty"),
        ("[tenants.a]\nprivate_cache = true", "tenants.a.private_cache needs --cache-salt-key"),
        ("[tenants.a]\n[tenants.A]", "letter case"),
        ("[tenants.'*']\nkeys = ['SECRET']", "takes no keys"),
        ("api-key = 'SECRET'\n[tenants.a]\nkeys = ['SECRET']", "also the router's own"),
        ("[tenants.a]\nkeys = ['SECRET']\n[tenants.b]\nkeys = ['SECRET']", "also tenants.a's"),
    ],
)
def test_a_mistake_names_the_file_and_the_key_but_no_secret(read, text, words):
    with pytest.raises(ValueError, match=r"f\.toml") as caught:
        read(text)
    assert words in str(caught.value) and "SECRET" not in str(caught.value)


@pytest.mark.parametrize("flag", ["--priority-scheduler-config", "--tenant-rate-limit-config"])
def test_smgs_files_are_refused_with_the_way_to_say_the_same(flag, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args([flag, "x.yaml"])
    assert "[tenants.NAME]" in capsys.readouterr().err


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Writes the file as Kubernetes does, by swapping a link to its folder. Returns its path."""
    monkeypatch.setattr("fastlb.control.reload.POLL_SECS", 0.01)
    (tmp_path / "f.toml").symlink_to("..data/f.toml")

    def write(text):
        folder = tmp_path / f"..{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        (folder / "f.toml").write_text(text)
        (tmp_path / "..new").symlink_to(folder)
        (tmp_path / "..new").rename(tmp_path / "..data")
        return str(tmp_path / "f.toml")

    return write


async def test_a_running_router_takes_keys_limits_and_workers(deploy, cluster, mount, caplog):
    caplog.set_level("INFO")
    old, new = await cluster.start(), await cluster.start()
    own = "admin-api-key = 'admin'\n"
    fleet = await deploy(0, 0, 0, config=mount(f"{own}worker-urls = ['{old.url}']\ntenants.a.keys = ['k1']"))
    request = request_bytes("POST", "/generate", GENERATE, bearer("k1"))
    connection = await fleet.connect(request)
    assert is_whole(await connection.reply())
    hold = old.inject(Hold(after=2))
    running = fleet.generate(bearer("k1"))
    await hold.hit.wait()

    tenant = "[tenants.a]\nkeys = ['k2']\nmax_concurrent_requests = 1"
    mount(f"{own}worker-urls = ['{new.url}']\nmax-payload-size = 500\npolicy = 'random'\n{tenant}")
    await until(lambda: "need a restart: policy" in caplog.text)
    connection.send(request)
    assert (await connection.reply()).status == 401
    assert (await fleet.generate(bearer("k2"))).status == 429
    hold.release()
    assert is_whole(await running) and list(await fleet.workers()) == [new.url]
    assert is_whole(await fleet.generate(bearer("k2"))) and len(new.generations) == 1
    assert (await fleet.generate(bearer("k2"), text="x" * 500)).status == 413


@pytest.mark.parametrize("limit", ["max-concurrent-requests = 1", "rate-limit-tokens-per-second = 0.001"])
async def test_a_higher_limit_lets_the_waiting_in(deploy, mount, limit):
    fleet = await deploy(config=mount(limit))
    hold = fleet.decode.inject(Hold(after=2))
    running = fleet.generate()
    await hold.hit.wait()
    waiting = fleet.generate()
    await until(lambda: fleet.router._relay.admission.queue.places)
    mount("# No limit")
    assert is_whole(await waiting)
    hold.release()
    await running


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("api-key = 'new'\nprot = 1", "prot"),
        ("", "opens the router"),
        ("api-key = 'new'\ndecode = 'http://d:1'", "pd-"),
        ("api-key = 'new'\nworker-urls = 'grpc://127.0.0.1:1'", "--model-path"),
    ],
)
async def test_a_mistake_changes_nothing_and_shows(deploy, cluster, mount, caplog, text, words):
    fleet = await deploy(0, 0, 0, config=mount("api-key = 'old'"), prometheus_port=0)
    await fleet.add(await cluster.start())
    mount(text)
    await until(lambda: "Nothing was changed" in caplog.text)
    await asyncio.sleep(0.05)
    assert caplog.text.count("f.toml") == 1 and words in caplog.text and await fleet.metric("fastlb_config_ok") == 0
    assert [(await fleet.generate(key)).status for key in (bearer("old"), bearer("new"), None)] == [200, 401, 401]
    mount("api-key = ['new', 'old']")
    await until(lambda: fleet.metric("fastlb_config_ok"))
    assert is_whole(await fleet.generate(bearer("new")))
