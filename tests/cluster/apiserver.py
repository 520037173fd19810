"""A real kube-apiserver and etcd on loopback. There is no kubelet, so tests write each pod's status."""

import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx
import trustme
import yaml

from perf.process import free_port
from tests.deploy.chart import EXAMPLE
from tests.programs import program
from tests.support.waiting import wait_until

MANIFEST = list(yaml.safe_load_all(EXAMPLE.read_text()))


@dataclass
class ApiServer:
    port: int
    authority: Path
    admin: httpx.Client
    folder: Path

    def kubeconfig(self, token, port=None):
        cluster = {"server": f"https://127.0.0.1:{port or self.port}", "certificate-authority": str(self.authority)}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        return yaml.safe_dump(config)

    @property
    def admin_kubeconfig(self):
        return self.folder / "admin.kubeconfig"


@contextmanager
def running(command, folder):
    name, *flags = command.split()
    with (
        (folder / "log").open("ab") as log,
        subprocess.Popen([program(name), *flags], cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def running_controllers(server):
    """The controllers that make a Deployment's pods and keep its disruption budget."""
    command = f"""kube-controller-manager --kubeconfig {server.admin_kubeconfig.name} --leader-elect=false
        --secure-port 0 --controllers deployment,replicaset,disruption"""
    return running(command, server.folder)


@contextmanager
def running_apiserver(folder):
    port, store_port, peer_port = free_port(), free_port(), free_port()
    authority, token = trustme.CA(), secrets.token_hex()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    authority.private_key_pem.write_to_path(folder / "accounts.key")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    etcd = f"""etcd --data-dir etcd --listen-client-urls {store} --advertise-client-urls {store}
        --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"""
    # --min-request-timeout ends every watch within 4 s. This etcd is too old for the watch cache.
    apiserver = f"""kube-apiserver --etcd-servers {store} --watch-cache=false --min-request-timeout 2
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port}
        --tls-cert-file server.pem --tls-private-key-file server.pem
        --authorization-mode RBAC --token-auth-file tokens.csv --service-account-issuer fastlb-tests
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
        --endpoint-reconciler-type none --disable-admission-plugins ServiceAccount"""
    with ExitStack() as stack:
        stack.enter_context(running(etcd, folder))
        process = stack.enter_context(running(apiserver, folder))
        admin = httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=folder / "ca.pem"),
            trust_env=False,
            timeout=30,
        )
        stack.enter_context(admin)
        with suppress(AssertionError):  # The assertion below shows the log.
            wait_until(lambda: process.poll() is not None or _is_ready(admin), pause=0.2)
        assert _is_ready(admin), (folder / "log").read_text()[-3000:]
        server = ApiServer(port, folder / "ca.pem", admin, folder)
        server.admin_kubeconfig.touch(0o600)
        server.admin_kubeconfig.write_text(server.kubeconfig(token))
        yield server


def _is_ready(admin):
    with suppress(httpx.TransportError):
        return admin.get("/readyz").is_success


class Namespace:
    """A new namespace that holds the example manifest, unless it is given another."""

    def __init__(self, server, manifest=MANIFEST):
        self.server, self.name = server, f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        self.pods = f"/api/v1/namespaces/{self.name}/pods"
        self.warnings = [warning for item in manifest for warning in self.create(item).headers.get_list("warning")]

    @cached_property
    def token(self):
        """It has the rights of the service account `fastlb`, and no others."""
        path = f"/api/v1/namespaces/{self.name}/serviceaccounts/fastlb/token"
        return self.call("POST", path, {"spec": {}}).json()["status"]["token"]

    def call(self, method, path, body=None, **params):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self.server.admin.request(method, path, json=body, params=params, headers=headers)
        assert response.is_success, response.text
        return response

    def create(self, item):
        group = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
        scope = "" if item["kind"].startswith("Cluster") else f"/namespaces/{self.name}"
        return self.call("POST", f"{group}{scope}/{item['kind'].lower()}s", item, fieldValidation="Strict")

    def add_pod(self, name, ip, role, *, ready=True, annotations=None, app="sglang"):
        metadata = {"name": name, "labels": {"app": app, "role": role}, "annotations": annotations}
        spec = {"nodeName": "node", "containers": [{"name": "sglang", "image": "sglang"}]}
        self.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        self.set_status(name, phase="Running", podIP=ip, podIPs=[{"ip": ip}])
        self.set_ready(name, ready)

    def set_status(self, name, **status):
        self.call("PATCH", f"{self.pods}/{name}/status", {"status": status})

    def set_ready(self, name, ready):
        self.set_status(name, conditions=[{"type": "Ready", "status": str(ready)}])

    def edit_pod(self, name, **metadata):
        self.call("PATCH", f"{self.pods}/{name}", {"metadata": metadata})

    def delete_pod(self, name, grace_seconds=0):
        self.call("DELETE", f"{self.pods}/{name}", gracePeriodSeconds=grace_seconds)
