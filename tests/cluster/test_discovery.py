import asyncio
import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from fastlb.args import RouterArgs
from fastlb.fleet import kubernetes
from fastlb.fleet.kubernetes import PodDiscovery
from fastlb.fleet.registry import Pod
from tests.support import until

pytestmark = pytest.mark.timeout(200)

PORT = "sglang.ai/bootstrap-port"
PREFILL, DECODE, REGULAR = (Pod(role, None, ready=True) for role in ("prefill", "decode", "regular"))


def url(host):
    return f"http://127.0.0.{host}:8000"


def arguments(namespace, **changes):
    defaults = {
        "pd_disaggregation": True,
        "service_discovery": True,
        "service_discovery_port": 8000,
        "service_discovery_namespace": namespace.name,
        "prefill_selector": {"app": "sglang", "role": "prefill"},
        "decode_selector": {"app": "sglang", "role": "decode"},
    }
    return RouterArgs(**defaults | changes).resolved()


class Reports(list):
    async def reach(self, wanted):
        with suppress(AssertionError):  # The assertion below shows the difference.
            await until(lambda: self[-1:] == [wanted])
        assert self[-1:] == [wanted]


@asynccontextmanager
async def following(namespace, **changes):
    reports = Reports()
    task = asyncio.create_task(PodDiscovery(arguments(namespace, **changes), reports.append).run())
    try:
        yield reports
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def test_finds_only_matching_pods_of_its_namespace(namespace):
    namespace.add_pod("prefill", "127.0.0.2", "prefill", annotations={PORT: "9001"})
    namespace.add_pod("decode", "127.0.0.3", "decode", annotations={PORT: "9002"})
    namespace.add_pod("loading", "127.0.0.4", "decode", ready=False)
    namespace.add_pod("other-app", "127.0.0.5", "decode", app="web")
    namespace.add_pod("other-role", "127.0.0.6", "trainer")
    type(namespace)(namespace.server).add_pod("elsewhere", "127.0.0.7", "decode")
    async with following(namespace) as reports:
        await reports.reach({url(2): Pod("prefill", 9001, True), url(3): DECODE, url(4): Pod("decode", None, False)})
    assert len(reports) == 1


@pytest.mark.parametrize(
    "end",
    [
        lambda namespace: namespace.delete_pod("pod"),
        lambda namespace: namespace.delete_pod("pod", grace_seconds=300),
        lambda namespace: namespace.set_status("pod", phase="Failed"),
        lambda namespace: namespace.edit_pod("pod", labels={"role": None}),
    ],
    ids=["deleted", "terminating", "failed", "unlabelled"],
)
async def test_a_pod_joins_and_leaves(namespace, end):
    namespace.add_pod("stays", "127.0.0.2", "prefill")
    async with following(namespace) as reports:
        await reports.reach({url(2): PREFILL})
        namespace.add_pod("pod", "127.0.0.3", "decode")
        await reports.reach({url(2): PREFILL, url(3): DECODE})
        end(namespace)
        await reports.reach({url(2): PREFILL})


async def test_reports_each_change_once_and_nothing_else(namespace):
    namespace.add_pod("pod", "127.0.0.2", "decode")
    async with following(namespace) as reports:
        await reports.reach({url(2): DECODE})
        namespace.edit_pod("pod", annotations={"note": "no change"})
        namespace.edit_pod("pod", labels={"role": "prefill"})
        namespace.edit_pod("pod", annotations={PORT: " 9001\n"})
        await reports.reach({url(2): Pod("prefill", 9001, True)})
    assert reports == [{url(2): DECODE}, {url(2): PREFILL}, {url(2): Pod("prefill", 9001, True)}]


@pytest.mark.parametrize("text", ["", "http", "0", "70000", "90\nforged line"])
async def test_a_bad_bootstrap_annotation_is_named_and_left_to_the_worker(namespace, caplog, text):
    namespace.add_pod("pod", "127.0.0.2", "prefill", annotations={"example.com/port": text})
    async with following(namespace, bootstrap_port_annotation="example.com/port") as reports:
        await reports.reach({url(2): PREFILL})
    assert f"pod pod: the bootstrap port annotation {text!r}" in caplog.text


async def test_pods_on_one_host_are_told_apart_by_their_ports_or_reported(namespace, caplog):
    ports = "smg.ai/worker-ports"
    namespace.add_pod("two", "127.0.0.2", "prefill", annotations={ports: "8001, 8002", PORT: "9001,9002"})
    namespace.add_pod("one", "127.0.0.2", "decode", annotations={ports: "8003"})
    for name in ("hidden", "newer"):
        namespace.add_pod(name, "127.0.0.3", "decode")
    at = "http://127.0.0.2:800{}".format
    async with following(namespace) as reports:
        prefills = {at(each): Pod("prefill", 9000 + each, True) for each in (1, 2)}
        await reports.reach(prefills | {at(3): DECODE, url(3): DECODE})
    [warning] = [each for each in caplog.messages if "both have" in each]
    assert all(word in warning for word in ("hidden", "newer", url(3), ports))


@pytest.mark.parametrize(("source", "model"), [("Namespace", None), ("label:app", "sglang"), ("annotation:m", "llama")])
async def test_a_pods_model_can_come_from_its_metadata(namespace, source, model):
    namespace.add_pod("pod", "127.0.0.2", "decode", annotations={"m": " llama\n"})
    async with following(namespace, enable_igw=True, model_id_from=source) as reports:
        await reports.reach({url(2): Pod("decode", None, True, model or namespace.name)})


async def test_ipv6(namespace):
    namespace.add_pod("pod", "fd00::5", "decode")
    async with following(namespace) as reports:
        await reports.reach({"http://[fd00::5]:8000": DECODE})


@pytest.mark.parametrize(
    ("changes", "roles"),
    [
        ({"selector": {"app": "sglang"}}, [PREFILL, DECODE, REGULAR]),
        ({"selector": {"role": "plain"}, "decode_selector": {"tier": "d"}}, [PREFILL, DECODE, REGULAR]),
        (
            {"selector": {"app": "sglang"}, "pd_disaggregation": False, "prefill_selector": {}, "decode_selector": {}},
            [REGULAR] * 3,
        ),
    ],
    ids=["overlapping", "no key in common", "plain mode"],
)
async def test_plain_workers(namespace, changes, roles):
    for host, role in enumerate(["prefill", "decode", "plain"], 2):
        namespace.add_pod(role, f"127.0.0.{host}", role)
    namespace.edit_pod("decode", labels={"tier": "d"})
    async with following(namespace, **changes) as reports:
        await reports.reach({url(host): role for host, role in enumerate(roles, 2)})


async def test_lists_in_pages(namespace, monkeypatch):
    monkeypatch.setattr(kubernetes, "PAGE_SIZE", 2)
    for host in range(2, 7):
        namespace.add_pod(f"pod-{host}", f"127.0.0.{host}", "decode")
    async with following(namespace) as reports:
        await reports.reach({url(host): DECODE for host in range(2, 7)})
    assert len(reports) == 1


async def test_an_outage_keeps_the_workers_and_its_changes_are_caught_up(namespace, link, caplog):
    namespace.add_pod("stays", "127.0.0.2", "prefill")
    namespace.add_pod("goes", "127.0.0.3", "decode")
    namespace.add_pod("replaced", "127.0.0.4", "decode")
    async with following(namespace) as reports:
        await reports.reach({url(2): PREFILL, url(3): DECODE, url(4): DECODE})
        link.cut()
        before = link.connections
        namespace.delete_pod("goes")
        namespace.delete_pod("replaced")
        namespace.add_pod("replaced", "127.0.0.4", "decode")
        await until(lambda: link.connections >= before + 2)
        assert len(reports) == 1
        assert "known workers stay" in caplog.text
        link.up = True
        await reports.reach({url(2): PREFILL, url(4): DECODE})
    assert reports[1:] == [{url(2): PREFILL}, {url(2): PREFILL, url(4): DECODE}]


async def test_starts_while_the_api_is_down(namespace, link):
    namespace.add_pod("pod", "127.0.0.2", "decode")
    link.cut()
    async with following(namespace) as reports:
        await until(lambda: link.connections >= 2)
        link.up = True
        await reports.reach({url(2): DECODE})


async def test_a_watch_that_goes_silent_is_replaced(namespace, link, monkeypatch):
    monkeypatch.setattr(kubernetes, "RELIST_SECS", 1)
    namespace.add_pod("pod", "127.0.0.2", "decode")
    async with following(namespace) as reports:
        await reports.reach({url(2): DECODE})
        link.go_silent()
        namespace.delete_pod("pod")
        await reports.reach({})


async def test_goes_on_when_the_server_ends_a_watch(namespace, caplog):
    caplog.set_level("INFO", "httpx2")
    async with following(namespace) as reports:
        await until(lambda: caplog.text.count("watch=true") >= 2)
        namespace.add_pod("pod", "127.0.0.2", "decode")
        await reports.reach({url(2): DECODE})
    assert "cannot follow" not in caplog.text


async def test_cancelling_closes_its_connections(namespace, link):
    namespace.add_pod("pod", "127.0.0.2", "decode")
    async with following(namespace) as reports:
        await reports.reach({url(2): DECODE})
        assert not link.idle
    await until(lambda: link.idle)


async def test_all_namespaces_need_a_cluster_role_and_the_log_says_so(namespace, caplog):
    other = type(namespace)(namespace.server)
    namespace.add_pod("pod", "127.0.0.2", namespace.name)
    other.add_pod("pod", "127.0.0.3", namespace.name)
    selectors = {"decode_selector": {"role": namespace.name}, "prefill_selector": {}}
    async with following(namespace, service_discovery_namespace=None, **selectors) as reports:
        await until(lambda: "else a ClusterRole" in caplog.text)
        assert not reports
        common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": namespace.name}}
        rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]
        namespace.create({**common, "kind": "ClusterRole", "rules": rules})
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": namespace.name}
        account = {"kind": "ServiceAccount", "name": "fastlb", "namespace": namespace.name}
        namespace.create({**common, "kind": "ClusterRoleBinding", "roleRef": role, "subjects": [account]})
        await reports.reach({url(2): DECODE, url(3): DECODE})
    assert namespace.token not in caplog.text


@pytest.mark.parametrize("content", [None, "", "clusters: []\ncontexts: []", "users: [{token: hunter2"])
async def test_an_unusable_configuration_is_refused_without_quoting_it(namespace, content):
    path = Path(os.environ["KUBECONFIG"])
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(ValueError, match="no usable cluster configuration in KUBECONFIG") as refusal:
        PodDiscovery(arguments(namespace), print)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("selector", [{"role!": "decode"}, {"role": "(a"}, {"role": "a=b"}])
async def test_a_selector_that_no_label_can_match_is_refused(namespace, selector):
    with pytest.raises(ValueError, match="is not a Kubernetes label"):
        PodDiscovery(arguments(namespace, decode_selector=selector), print)
