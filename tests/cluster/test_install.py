"""`helm install` on a real API server, whose controllers make the pods."""

import os
from pathlib import Path

import pytest

from tests.deploy.chart import CHART, helm
from tests.support.waiting import wait_until

from .apiserver import Namespace, running_controllers
from .test_manifest import PROMPT, deployed, pair, until_workers  # noqa: F401

pytestmark = pytest.mark.timeout(200)


@pytest.fixture
def home(apiserver):
    """An empty namespace for the release, which refuses pods that break the restricted standard."""
    home = Namespace(apiserver, manifest=[])
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    home.call("PATCH", f"/api/v1/namespaces/{home.name}", {"metadata": {"labels": labels}})
    return home


def install(home, **values):
    """Returns what helm prints."""
    words = ("upgrade", "--install", "fastlb", CHART, f"--namespace={home.name}")
    return helm(*words, kubeconfig=home.server.admin_kubeconfig, **values)


def pods_of(home, service):
    selector = home.call("GET", f"/api/v1/namespaces/{home.name}/services/{service}").json()["spec"]["selector"]
    labels = ",".join(map("=".join, selector.items()))
    return [pod["metadata"]["name"] for pod in home.call("GET", home.pods, labelSelector=labels).json()["items"]]


def test_two_replicas_are_behind_the_services_and_a_drain_takes_only_one(apiserver, home):
    def may_be_evicted():
        budget = f"/apis/policy/v1/namespaces/{home.name}/poddisruptionbudgets/fastlb"
        return home.call("GET", budget).json()["status"]["disruptionsAllowed"]

    def evict(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        return apiserver.admin.post(f"{home.pods}/{pod}/eviction", json=eviction).status_code

    with running_controllers(apiserver):
        assert "WARNING: the 2 replicas have no store" in install(home, replicas=2)
        wait_until(lambda: len(pods_of(home, "fastlb")) == 2)
        pods = pods_of(home, "fastlb-pods")
        for pod in pods:
            home.set_status(pod, phase="Running")
            home.set_ready(pod, True)
        wait_until(may_be_evicted)
        assert [evict(pod) for pod in pods] == [201, 429]


async def test_a_release_finds_workers_in_another_namespace(apiserver, home, namespace, pair):  # noqa: F811
    install(home)
    install(home, discovery={"namespace": namespace.name}, dashboard={"enabled": True})
    deployment = home.call("GET", f"/apis/apps/v1/namespaces/{home.name}/deployments/fastlb").json()
    Path(os.environ["KUBECONFIG"]).write_text(apiserver.kubeconfig(home.token))
    async with deployed(home, pair[0].port, deployment["spec"]["template"]["spec"]) as client:
        await until_workers(client, *pair)
        assert (await client.post("/generate", json=PROMPT)).status_code == 200
    assert apiserver.admin.get(home.pods, headers={"Authorization": f"Bearer {home.token}"}).status_code == 403
