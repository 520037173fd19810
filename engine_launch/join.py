"""`--join`: what comes before the engines load, and after they have served."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing

from engine_launch.args import LaunchArgs, LaunchError
from engine_launch.engines import Site, worker_address
from engine_launch.heir import Heir, Will
from engine_launch.members import Members, at_each
from engine_launch.ports import is_abandoned
from engine_launch.process import log
from engine_launch.remote import RemoteRouter
from fastlb import RouterArgs
from fastlb.fleet.connect import is_loopback
from fastlb.http.address import Address

# Of the router's options, only these mean something to a machine that joins.
JOIN_OPTIONS = {
    "api_key",
    "admin_api_key",
    "worker_admin_api_key",
    "ca_cert_paths",
    "config",
    "given_flags",
    "log_dir",
    "log_level",
    "shutdown_grace_period_secs",
}


class Joiner:
    def __init__(self, args: LaunchArgs, options: RouterArgs) -> None:
        self._args = args
        self._access = options.admin_api_key or options.api_key, options.ca_cert_paths
        self._routers = [RemoteRouter(url, *self._access) for url in args.routers]

    async def check(self) -> str:
        """Check that joining can work, before anything is fetched or loaded. Returns the address for the workers."""
        outcome = await at_each(self._routers, self._check)
        hosts = outcome.insist().values()
        for error in outcome.failures.values():
            log.warning("%s. The workers will join it when it does", error)
        return min(hosts, key=is_loopback)  # A router on this machine can reach the others' address too.

    @asynccontextmanager
    async def membership(self, site: Site) -> AsyncIterator[Members]:
        """The routers lose what earlier launches have left here. However the block ends, they lose these workers."""
        members, ours = Members(self._routers), [spec.url for spec in site.specs]
        with ExitStack() as held:
            host = Address.parse(ours[0]).host
            dead = [url for url in members.notes.cordoned if is_abandoned(Address.parse(url), host, held)]
            (await members.remove(ours + dead)).insist()  # This also shows whether the routers take our changes.
        will = Will([router.url for router in self._routers], *self._access, ours)
        with closing(Heir(will, site.ports.tenancies)) as heir:
            try:
                await members.expect(site.specs)
                yield members
            finally:
                await members.leave(ours)
                heir.dismiss()

    async def _check(self, router: RemoteRouter) -> str:
        args, name = self._args, self._args.served_name
        peers = [each for each in await router.workers() if each["model_id"] == name]
        if not peers and (theirs := await router.only_model()) not in (None, name):
            raise LaunchError(
                f"{router.url} serves the model {theirs!r}, not {name!r}: give it --enable-igw to serve both or, if"
                f" they are the same, add `-- --served-model-name {theirs}` here"
            )
        host = worker_address(args.worker_host or await asyncio.to_thread(router.own_address))
        if (args.counts["prefill"] or args.counts["decode"]) and not is_loopback(host):
            for peer in peers:
                if peer["worker_type"] != "regular" and is_loopback(Address.parse(peer["url"]).host):
                    raise LaunchError(
                        f"the router's worker {peer['url']} is on loopback, so no cache could move between it and"
                        " this machine: start it with --worker-host"
                    )
        return host
