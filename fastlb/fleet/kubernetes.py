"""Finds workers among a cluster's pods: list, watch, and start over every minute or on any error."""

import asyncio
import functools
import logging
import os
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, cast

from lightkube import ALL_NS, ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.operators import in_
from lightkube.resources.core_v1 import Pod

from ..args import RouterArgs
from ..http.address import Address
from ..roles import Role
from . import registry

log = logging.getLogger("fastlb.fleet")

Wanted = dict[str, registry.Pod]  # The key is the worker's URL.

RELIST_SECS = 60.0  # A watch on a dead connection reports nothing, not even an error.
FIRST_RETRY_SECS, LONGEST_RETRY_SECS = 0.25, 10.0
PAGE_SIZE = 50  # Each page is decoded on the loop that relays tokens.
LABEL = re.compile(r"([a-z0-9.-]+/)?[\w.-]+=[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class _Worker:
    uid: str
    pod: str
    model: str | None
    created: float
    url: str
    role: Role
    bootstrap_port: int | None
    ready: bool


class PodDiscovery:
    """Calls `on_change` with all running pods that match the selectors, ready or not, whenever they change."""

    def __init__(self, args: RouterArgs, on_change: Callable[[Wanted], None]) -> None:
        self._args = args
        self._on_change = on_change
        self._selectors = _selectors(args)
        self._client = _client()
        self._by_uid: dict[str, list[_Worker]] = {}
        self._reported: dict[str, _Worker] = {}  # by URL
        self._in_touch = False

    async def run(self) -> None:
        """Follows the cluster until cancelled. While its API cannot be read, the known workers stay."""
        pause, last_problem = FIRST_RETRY_SECS, None
        try:
            while True:
                try:
                    await self._watch(await self._list())
                    pause, last_problem = FIRST_RETRY_SECS, None
                except Exception as error:
                    problem = _explain(error)
                    if problem != last_problem or pause == LONGEST_RETRY_SECS:
                        log.warning("cannot follow Kubernetes pods; known workers stay: %s", problem)
                    self._in_touch, last_problem = False, problem
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, LONGEST_RETRY_SECS)
        finally:
            await self._client.close()

    async def _list(self) -> str:
        """Reports the present pods and returns their resource version."""
        pods = self._client.list(Pod, chunk_size=PAGE_SIZE, **self._scope())
        self._by_uid = {workers[0].uid: workers async for pod in pods if (workers := self._workers(pod))}
        if not self._in_touch:
            log.info("Kubernetes lists %d running pods that match the selectors", len(self._by_uid))
        self._in_touch = True
        self._report()
        return pods.resourceVersion

    async def _watch(self, version: str) -> None:
        watch = self._client.watch(Pod, resource_version=version, **self._scope())
        with suppress(TimeoutError):
            async with asyncio.timeout(RELIST_SECS), aclosing(cast(AsyncGenerator[tuple[str, Pod], None], watch)):
                async for change, pod in watch:
                    assert pod.metadata and pod.metadata.uid
                    self._by_uid.pop(pod.metadata.uid, None)
                    if change != "DELETED" and (workers := self._workers(pod)):
                        self._by_uid[pod.metadata.uid] = workers
                    self._report()

    def _scope(self) -> dict[str, Any]:
        """One watch serves all roles, so that a pod is never seen in two. The server filters by their common keys."""
        selectors = self._selectors.values()
        keys = set.intersection(*map(set, selectors))
        labels = {key: in_(sorted({selector[key] for selector in selectors})) for key in keys}
        namespace = self._args.service_discovery_namespace or ALL_NS
        return {"namespace": namespace, "labels": labels, "fields": {"status.phase": "Running"}}

    def _workers(self, pod: Pod) -> list[_Worker]:
        meta, status = pod.metadata, pod.status
        assert meta and meta.uid and meta.creationTimestamp and status
        labels = (meta.labels or {}).items()
        role = next((role for role, selector in self._selectors.items() if selector.items() <= labels), None)
        ready = any(condition.type == "Ready" and condition.status == "True" for condition in status.conditions or ())
        if not (role and status.podIP) or meta.deletionTimestamp:  # A terminating pod is still Ready.
            return []
        args, annotations, name = self._args, meta.annotations or {}, str(meta.name)
        listed = _ports(annotations.get(args.worker_ports_annotation), name, "worker ports")
        ports = list(dict.fromkeys(listed)) or [args.service_discovery_port]
        annotation = annotations.get(args.bootstrap_port_annotation) if role == "prefill" else None
        given = _ports(annotation, name, "bootstrap port")  # One port cannot serve several workers.
        bootstrap = dict(zip(ports, given, strict=True)) if len(given) == len(ports) else {}
        source, _, key = (args.model_id_from or "").partition(":")
        model = {"namespace": meta.namespace, "label": dict(labels).get(key), "annotation": annotations.get(key)}.get(
            source
        )
        model, created = " ".join((model or "").split()) or None, meta.creationTimestamp.timestamp()
        urls = {port: str(Address("http", status.podIP, port)) for port in ports}
        return [_Worker(meta.uid, name, model, created, urls[port], role, bootstrap.get(port), ready) for port in ports]

    def _report(self) -> None:
        every = [worker for workers in self._by_uid.values() for worker in workers]
        oldest_first = sorted(every, key=lambda worker: (worker.created, worker.uid))
        present = {worker.url: worker for worker in oldest_first}  # An address belongs to its newest pod.
        for hidden in (worker for worker in every if present[worker.url] is not worker):
            _warn_of_clash(hidden.pod, present[hidden.url].pod, hidden.url, self._args.worker_ports_annotation)
        replaced = {url for url, old in self._reported.items() if url in present and present[url].uid != old.uid}
        for workers in ({url: worker for url, worker in present.items() if url not in replaced}, present):
            if workers != self._reported:
                pods = {
                    url: registry.Pod(each.role, each.bootstrap_port, each.ready, each.model)
                    for url, each in workers.items()
                }
                self._on_change(pods)
                self._reported = workers


def _selectors(args: RouterArgs) -> dict[Role, dict[str, str]]:
    """The selectors come in order of precedence."""
    roles: dict[Role, dict[str, str]]
    roles = {"prefill": args.prefill_selector, "decode": args.decode_selector, "regular": args.selector}
    selectors = {role: selector for role, selector in roles.items() if selector}
    for label in (f"{key}={value}" for selector in selectors.values() for key, value in selector.items()):
        if not LABEL.fullmatch(label):
            raise ValueError(f"{label!r} is not a Kubernetes label: selectors take KEY=VALUE only")
    return selectors


def _client() -> AsyncClient:
    """As for kubectl, KUBECONFIG wins over a pod's own service account."""
    path = os.environ.get("KUBECONFIG")
    try:
        return AsyncClient(KubeConfig.from_file(path) if path else KubeConfig.from_env())
    except Exception as error:  # lightkube passes on whatever YAML, a missing key or a bad certificate raises.
        source = f"KUBECONFIG ({path})" if path else "a pod's service account or ~/.kube/config"
        # YAML's errors quote the file, which holds credentials.
        cause = error if isinstance(error, ConfigError | OSError) else f"it is malformed ({type(error).__name__})"
        raise ValueError(f"--service-discovery found no usable cluster configuration in {source}: {cause}") from None


@functools.lru_cache(1024)  # The cache makes sure that each mistake is logged once.
def _ports(annotation: str | None, pod_name: str, what: str) -> tuple[int, ...]:
    if annotation is None:
        return ()
    with suppress(ValueError):
        ports = tuple(map(int, annotation.replace(",", " ").split()))
        if ports and all(0 < port < 65536 for port in ports):
            return ports
    log.warning("pod %s: the %s annotation %r is ignored, since it is no list of ports", pod_name, what, annotation)
    return ()


@functools.lru_cache(1024)
def _warn_of_clash(hidden: str, newer: str, url: str, annotation: str) -> None:
    advice = f"on the host's network, give each its own port in the annotation {annotation}"
    log.warning("The pods %s and %s both have %s, so only the second serves: %s", hidden, newer, url, advice)


def _explain(error: Exception) -> str:
    problem = f"{type(error).__name__}: {error}"
    if isinstance(error, ApiError) and error.status.code == 403:
        problem += " (grant list and watch on pods: a Role with --service-discovery-namespace, else a ClusterRole)"
    return problem
